//! Applies each charge's `on_store_error` setting when Redis fails or times out.
//!
//! Redis's replies keep an [`OutageCache`] of counts and bans up to date. When Redis does not answer, an instance
//! continues from the cached counts, and admits its share of the remaining capacity. [`OutageCacheSync`] later writes
//! those admissions back to Redis.

mod cache;
mod cache_sync;
mod in_flight_charges;
mod instance_events;
mod last_seen_counters;
mod last_seen_counts;
mod local_counter;
mod local_decision;
mod local_tickets;
mod retained_usage;
mod write_back;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

pub(in crate::store) use self::{
    cache::CounterSeenInRedis, instance_events::InstanceEvent, last_seen_counts::BudgetSpendLowerBound,
};
pub use self::{cache::OutageCache, cache_sync::OutageCacheSync, instance_events::RelayedOutcome};
use crate::{
    log_throttle::LogThrottle,
    store::{
        ChargePlan, CounterReading, CounterReadings, Key, RedeemedTicket, Store, StoreError, StoreFuture,
        TicketRenewalFn, ready_store_future,
    },
};

pub struct OutageFallbackStore {
    /// This store settles the tickets that this process issued without Redis.
    ticket_store: LocalTicketStore,
}

/// Settles charges that were made in this process, whether or not they have been written back to Redis.
struct LocalTicketStore {
    primary: Arc<dyn Store>,
    cache: Arc<OutageCache>,
}

impl OutageFallbackStore {
    pub fn new(primary: Arc<dyn Store>, cache: Arc<OutageCache>) -> Self {
        Self { ticket_store: LocalTicketStore { primary, cache } }
    }
}

impl Store for OutageFallbackStore {
    fn apply<'a>(&'a self, charge_plan: &'a Arc<ChargePlan>, deadline: Instant) -> StoreFuture<'a, CounterReadings> {
        let LocalTicketStore { primary, cache } = &self.ticket_store;
        Box::pin(async move {
            if cache.refuses_by_unsynced_state(charge_plan) {
                return cache.decide_locally(charge_plan);
            }
            let in_flight = cache.in_flight.enter(charge_plan);
            let readings = primary.apply(charge_plan, deadline).await;
            drop(in_flight);
            readings.or_else(|error| {
                // Redis is up, and the layer above sends the charge plan again in parts.
                if error == StoreError::CrossSlot {
                    return Err(error);
                }
                report_store_error(&error, cache);
                cache.decide_locally(charge_plan)
            })
        })
    }

    fn redeem_ticket(&self, ticket: Key, deadline: Instant) -> StoreFuture<'_, Vec<RedeemedTicket<'_>>> {
        Box::pin(async move {
            let local = self.ticket_store.redeem_ticket(ticket.clone(), deadline).await?;
            if local.is_empty() { self.ticket_store.primary.redeem_ticket(ticket, deadline).await } else { Ok(local) }
        })
    }

    fn renew_ticket<'a>(
        &'a self,
        ticket: &'a Key,
        renewal: TicketRenewalFn<'a>,
        deadline: Instant,
    ) -> StoreFuture<'a, bool> {
        Box::pin(async move {
            Ok(self.ticket_store.renew_ticket(ticket, renewal, deadline).await?
                || self.ticket_store.primary.renew_ticket(ticket, renewal, deadline).await?)
        })
    }

    fn get_and_set<'a>(
        &'a self,
        key: &'a Key,
        value: &'a [u8],
        lifetime: Duration,
        deadline: Instant,
    ) -> StoreFuture<'a, Option<Vec<u8>>> {
        Box::pin(async move {
            match self.ticket_store.primary.get_and_set(key, value, lifetime, deadline).await {
                Err(_) => self.ticket_store.get_and_set(key, value, lifetime, deadline).await,
                previous => previous,
            }
        })
    }

    fn relay_outcome(&self, _ticket: &Key, outcome: RelayedOutcome) {
        self.ticket_store.cache.relay_outcome(outcome);
    }

    fn undo<'a>(
        &'a self,
        charge_plan: &'a ChargePlan,
        readings: &'a [Option<CounterReading>],
        deadline: Instant,
    ) -> StoreFuture<'a, ()> {
        if readings.iter().flatten().all(|reading| reading.is_fallback) {
            self.ticket_store.undo(charge_plan, readings, deadline)
        } else {
            self.ticket_store.primary.undo(charge_plan, readings, deadline)
        }
    }
}

impl Store for LocalTicketStore {
    /// Settles the charges locally, and refunds in Redis any part that was already written back. That part of the
    /// refund is lost if Redis is still unavailable.
    fn apply<'a>(&'a self, charge_plan: &'a Arc<ChargePlan>, deadline: Instant) -> StoreFuture<'a, CounterReadings> {
        Box::pin(async move {
            let (readings, redis_refunds) = self.cache.settle_local_charges(charge_plan)?;
            if !redis_refunds.charges.is_empty() {
                self.primary.apply(&redis_refunds, deadline).await.ok();
            }
            Ok(readings)
        })
    }

    fn redeem_ticket(&self, ticket: Key, _deadline: Instant) -> StoreFuture<'_, Vec<RedeemedTicket<'_>>> {
        ready_store_future(
            self.cache
                .redeem_ticket(&ticket)
                .map(|receipts| RedeemedTicket { receipts, store: self })
                .into_iter()
                .collect(),
        )
    }

    fn renew_ticket<'a>(
        &'a self,
        ticket: &'a Key,
        renewal: TicketRenewalFn<'a>,
        _deadline: Instant,
    ) -> StoreFuture<'a, bool> {
        ready_store_future(self.cache.renew_ticket(ticket, renewal))
    }

    fn get_and_set<'a>(
        &'a self,
        key: &'a Key,
        value: &'a [u8],
        lifetime: Duration,
        _deadline: Instant,
    ) -> StoreFuture<'a, Option<Vec<u8>>> {
        ready_store_future(self.cache.get_and_set(key, value, lifetime))
    }
}

fn report_store_error(error: &StoreError, cache: &OutageCache) {
    static LOG: LogThrottle = LogThrottle::every_ten_seconds();
    metrics::counter!("tidegate_store_errors_total", "cause" => error.cause_label()).increment(1);
    if matches!(error, StoreError::TimedOut | StoreError::Overloaded) {
        cache.count_timeout_or_overload();
    }
    if let Some(suppressed) = LOG.should_log() {
        tracing::warn!(%error, suppressed, "a decision fell back on `on_store_error`");
    }
}
