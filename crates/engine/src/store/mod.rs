//! Stores apply a charge plan atomically. They know counters and charges, and nothing of rules or requests.
//!
//! A backend keeps the counters, in memory or in Redis, and both backends behave alike. A layer wraps another store
//! and adds one behaviour. [`StoreBuilder`] stacks the layers over the backends.

mod admin;
mod backend;
mod builder;
mod charge_plan;
mod expiring_map;
mod key;
mod layer;
mod once_per_id;
mod outbox;
mod override_list;
mod stack;
mod stored_counters;
pub mod ticket;
mod time_source;
mod transaction;

use std::{
    pin::Pin,
    sync::Arc,
    time::{Duration, Instant},
};

pub use admin::{AdminStore, BanPage, KeyPage, ScanCursor};
pub use backend::memory::report_live_key_eviction;
pub use backend::redis::doctor;
pub use backend::redis::{
    InvalidRedisUrl, LuaScript, PasswordSource, RedisConfigError, RedisConnectionConfig, RedisStore, RedisTlsConfig,
    RedisUrl, is_every_redis_node_up,
};
pub use builder::{BackendConfig, StoreBuilder};
pub use charge_plan::{
    Charge, ChargeBanLink, ChargeCaptchaPassLink, ChargeEffect, ChargePlan, ChargePlanMode, ChargeReceipts,
    CounterPlacement, CounterReading, CounterReadings, OnStoreError, Receipt, TicketRenewal,
};
pub use expiring_map::ExpiringMap;
pub use key::{Key, KeyBuilder, escape_name_for_key};
pub use layer::{fallback::RelayedOutcome, lease::LeaseReport};
pub use once_per_id::{OnceOutcome, OncePerId};
pub use outbox::{AlertEnqueueResult, AlertOutboxes, NewAlert, Outbox, QueuedAlert};
pub use override_list::{
    AppliedOverrideChanges, OverrideChange, OverrideList, OverrideLogPage, OverrideLogPosition, OverridePage,
    OverrideStore,
};
pub use stack::{StoreStack, WorkerStoreConnections};
pub use stored_counters::{
    COUNTERS_PER_PAGE, CounterAddress, CounterPage, CounterScanCursor, CounterScanError, CounterSet, StoredCounter,
};
pub use time_source::TimeSource;

use self::{backend::memory::MemoryStore, layer::fallback::OutageCache};
pub(crate) use self::{
    backend::redis::{RedisDeployment, RedisStoreUser},
    layer::fallback::OutageCacheSync,
};

/// Store calls that no request waits for, such as refunds, get this long timeout so that a slow store completes them.
pub const BACKGROUND_STORE_CALL_TIMEOUT: Duration = Duration::from_secs(2);

/// Returns the deadline for a store call that no request waits for.
pub fn background_store_call_deadline() -> Instant {
    Instant::now() + BACKGROUND_STORE_CALL_TIMEOUT
}

pub type StoreFuture<'a, T> = Pin<Box<dyn Future<Output = Result<T, StoreError>> + Send + 'a>>;

/// Returns a store future that succeeds at once with `value`.
pub fn ready_store_future<'a, T: Send + 'a>(value: T) -> StoreFuture<'a, T> {
    Box::pin(std::future::ready(Ok(value)))
}

/// Computes, from the charges recorded under a ticket, the ticket's new lifetime and the concurrency slots to renew.
pub type TicketRenewalFn<'a> = &'a (dyn Fn(&ChargeReceipts) -> TicketRenewal + Sync);

/// Holds what one store had recorded for a ticket that has just been removed from it.
pub struct RedeemedTicket<'a> {
    pub receipts: ChargeReceipts,
    /// This store made the ticket's charges, so refunds and other settlements must go to it.
    pub store: &'a dyn Store,
}

pub trait Store: Send + Sync {
    /// Checks every charge of `charge_plan` and counts the charges that apply, in one atomic step. The store answers by
    /// `deadline`, and charges nothing after that time.
    fn apply<'a>(&'a self, charge_plan: &'a Arc<ChargePlan>, deadline: Instant) -> StoreFuture<'a, CounterReadings>;

    /// Removes a ticket from the store and returns the charges recorded under it. Every later caller gets an empty
    /// list.
    fn redeem_ticket(&self, ticket: Key, deadline: Instant) -> StoreFuture<'_, Vec<RedeemedTicket<'_>>>;

    /// Extends the lifetime of a ticket and its concurrency slots atomically. Returns whether the ticket exists.
    fn renew_ticket<'a>(
        &'a self,
        ticket: &'a Key,
        renewal: TicketRenewalFn<'a>,
        deadline: Instant,
    ) -> StoreFuture<'a, bool>;

    /// Stores `value` under `key` for `lifetime`, and returns the previous value.
    fn get_and_set<'a>(
        &'a self,
        key: &'a Key,
        value: &'a [u8],
        lifetime: Duration,
        deadline: Instant,
    ) -> StoreFuture<'a, Option<Vec<u8>>>;

    /// Queues an outcome that could not be settled now, to be retried or sent to the instance that holds its ticket.
    /// Only a store with a fallback layer relays outcomes; other stores drop them.
    fn relay_outcome(&self, _ticket: &Key, _outcome: RelayedOutcome) {}

    /// Refunds the charges of a charge plan that passed, and deletes its ticket. No client may hold that ticket yet.
    fn undo<'a>(
        &'a self,
        charge_plan: &'a ChargePlan,
        readings: &'a [Option<CounterReading>],
        deadline: Instant,
    ) -> StoreFuture<'a, ()> {
        Box::pin(async move {
            let refunds = charge_plan.undo_plan(readings);
            if !refunds.charges.is_empty() {
                self.apply(&refunds, deadline).await?;
            }
            if let Some((ticket, _)) = &charge_plan.ticket_key_and_lifetime {
                self.redeem_ticket(ticket.clone(), deadline).await?;
            }
            Ok(())
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StoreError {
    #[error("the store is unreachable: {0}")]
    Unreachable(Arc<str>),
    #[error("the store refused the call: {0}")]
    Refused(Arc<str>),
    #[error("the store did not answer in time")]
    TimedOut,
    #[error("too few replicas have confirmed the write")]
    Unreplicated,
    #[error("too many decisions are waiting for the store")]
    Overloaded,
    #[error("the key {0} holds something other than a counter of its kind; delete it")]
    Malformed(Arc<str>),
    /// Nothing was changed. The store now reports that it is sharded, and the caller may send the call again in parts.
    #[error("the store refused a call whose keys are in several shards")]
    CrossSlot,
    #[error("the store's answer makes no sense")]
    Protocol,
}

impl StoreError {
    /// Returns the value of the `cause` label that metrics use for this error.
    pub fn cause_label(&self) -> &'static str {
        match self {
            Self::Unreachable(_) => "unreachable",
            Self::Refused(_) | Self::CrossSlot => "refused",
            Self::TimedOut => "timeout",
            Self::Unreplicated => "unreplicated",
            Self::Overloaded => "overloaded",
            Self::Malformed(_) => "malformed",
            Self::Protocol => "protocol",
        }
    }
}
