//! Detects that outcomes are not arriving, and then keeps unused tickets from filling the store.
//!
//! While no instance receives outcomes, all instances together give ten tickets per second their full lifetime, and the
//! other tickets last one minute. Light traffic is therefore unaffected, and the outcome of a slow request can still
//! find its ticket, which lifts the restriction.

use std::{
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{Decision, Domain, Engine, LimitStatus, shared_flag::set_shared_flag};
use crate::{
    limit::{Algorithm, RateLimit, SlidingWindowLimit, WaitTime},
    policy::{OtpConfig, Policy, SettlementConfig},
    request::Request,
    store::{
        Charge, ChargeEffect, ChargePlan, ChargePlanMode, CounterReading, KeyBuilder, OnStoreError, escape_name_for_key,
    },
};

/// Some instance is expected to receive an outcome within this long after a ticket is issued.
const OUTCOME_DUE_AFTER: Duration = Duration::from_secs(10);
/// A counter in the store remembers for this long that some instance received a request's outcome. Instances share the
/// counter because all outcomes may go to a single instance.
const LAST_OUTCOME_RETENTION: Duration = Duration::from_mins(10);
/// Once a request's outcome is overdue and none has arrived for this long, only a few tickets a second keep their full
/// lifetime.
const OUTCOME_SILENCE_BEFORE_THROTTLING: Duration = Duration::from_secs(20);

const SHORT_TICKET_LIFETIME: Duration = Duration::from_mins(1);
/// While no outcomes arrive, full-lifetime tickets are rate-limited. A ticket counts once for each period of this
/// length in its lifetime, so that a longer `expire_after` uses no more memory.
const TICKET_LIFETIME_PER_QUOTA_UNIT: Duration = Duration::from_hours(1);
const TICKET_QUOTA_UNITS_PER_SECOND: u64 = 10;
/// An instance shortens new tickets once it has issued this many ticket-hours that the shared quota has not counted.
const MAX_UNCHARGED_TICKET_HOURS: u64 = 100;

#[derive(Default)]
pub struct OutcomeArrivalMonitor {
    has_issued_ticket: AtomicBool,
    has_received_outcome: AtomicBool,
    awaiting_outcome_since: Mutex<Option<Instant>>,
    throttles_long_lived_tickets: AtomicBool,
    /// Counts the ticket-hours that this instance has issued but not yet charged to the quota that all instances share.
    uncharged_ticket_hours: AtomicU64,
    /// Is true if a ticket has been shortened since the last check.
    has_shortened_ticket: AtomicBool,
}

impl OutcomeArrivalMonitor {
    pub fn record_outcome(&self) {
        set_shared_flag(&self.has_received_outcome);
    }

    /// Returns the lifetime for a request's ticket, or `None` if no limit depends on the request's outcome.
    pub fn ticket_lifetime(
        &self,
        policy: &Policy,
        request: &Request<'_>,
        limit_statuses: &[LimitStatus<'_>],
    ) -> Option<Duration> {
        let full = full_ticket_lifetime(limit_statuses)?;
        let is_over_quota = self.throttles_long_lived_tickets.load(Relaxed)
            && self.uncharged_ticket_hours.load(Relaxed) >= MAX_UNCHARGED_TICKET_HOURS;
        Some(if is_over_quota { short_ticket_lifetime(policy, request, limit_statuses).min(full) } else { full })
    }

    pub fn record_ticket(&self, decision: &Decision<'_>, request: &Request<'_>) {
        if !decision.settlement_configs().all(SettlementConfig::has_only_otp_outcomes) {
            set_shared_flag(&self.has_issued_ticket);
        }
        let Some((_, lifetime)) = decision
            .charge_plan
            .ticket_key_and_lifetime
            .as_ref()
            .filter(|_| self.throttles_long_lived_tickets.load(Relaxed))
        else {
            return;
        };
        if Some(*lifetime) < full_ticket_lifetime(&decision.limit_statuses) {
            set_shared_flag(&self.has_shortened_ticket);
        } else if *lifetime > short_ticket_lifetime(decision.policy, request, &decision.limit_statuses) {
            self.uncharged_ticket_hours
                .fetch_add(lifetime.as_secs().div_ceil(TICKET_LIFETIME_PER_QUOTA_UNIT.as_secs()), Relaxed);
        }
    }

    /// Copies the state of the monitor that a reload replaces, because a reload does not make outcomes arrive.
    pub fn inherit(&self, old: &Self) {
        *self.awaiting_outcome_since.lock() = *old.awaiting_outcome_since.lock();
        self.throttles_long_lived_tickets.store(old.throttles_long_lived_tickets.load(Relaxed), Relaxed);
        self.uncharged_ticket_hours.store(old.uncharged_ticket_hours.load(Relaxed), Relaxed);
    }

    /// Advances the wait for an outcome. Returns true, and ends the wait, if a ticket was issued and an outcome has
    /// since arrived or become overdue.
    fn end_outcome_wait_if_due(&self, has_received_outcome: bool, now: Instant) -> bool {
        let mut waiting_since = self.awaiting_outcome_since.lock();
        if self.has_issued_ticket.swap(false, Relaxed) {
            waiting_since.get_or_insert(now);
        }
        waiting_since
            .take_if(|since| has_received_outcome || now.saturating_duration_since(*since) >= OUTCOME_DUE_AFTER)
            .is_some()
    }
}

fn full_ticket_lifetime(limit_statuses: &[LimitStatus<'_>]) -> Option<Duration> {
    limit_statuses
        .iter()
        .filter_map(|limit_status| Some(limit_status.limit.settlement.as_ref()?.ticket_expires_after))
        .max()
}

/// Returns the shortened lifetime of a ticket, which still outlasts its concurrency slots and its request's delay. The
/// ticket of an OTP request is never shortened, because Tidegate settles that ticket itself.
fn short_ticket_lifetime(policy: &Policy, request: &Request<'_>, limit_statuses: &[LimitStatus<'_>]) -> Duration {
    if policy.otp.is_some()
        && request.supplied_attributes.iter().any(|field| field.name == OtpConfig::OPERATION_ATTRIBUTE.as_bytes())
    {
        return Duration::MAX;
    }
    let min_lifetimes = limit_statuses
        .iter()
        .map(|limit_status| limit_status.effective.algorithm().min_ticket_lifetime(SHORT_TICKET_LIFETIME));
    min_lifetimes.fold(SHORT_TICKET_LIFETIME, Duration::max)
}

impl Engine {
    pub(super) async fn check_outcome_arrival(&self, domain: &Domain, now: Instant) {
        let monitor = &domain.outcome_monitor;
        let has_received_outcome = monitor.has_received_outcome.swap(false, Relaxed);
        let is_due = monitor.end_outcome_wait_if_due(has_received_outcome, now);
        if !is_due && !has_received_outcome && !monitor.throttles_long_lived_tickets.load(Relaxed) {
            return;
        }
        let last_outcome_limit = Algorithm::Sliding(SlidingWindowLimit { amount: 1, period: LAST_OUTCOME_RETENTION });
        let charge =
            Charge { effect: ChargeEffect::Attempt, ..outcome_monitor_charge(domain, "heard", last_outcome_limit, 1) };
        let Some(reading) = self
            .apply_single_charge(
                charge,
                if has_received_outcome { ChargePlanMode::Decide } else { ChargePlanMode::DryRun },
            )
            .await
        else {
            return;
        };
        // The counter's `retry_after` runs until the latest outcome is forgotten, so it reveals that outcome's age.
        let outcomes_missing = reading.retry_after
            <= WaitTime::For(LAST_OUTCOME_RETENTION.saturating_sub(OUTCOME_SILENCE_BEFORE_THROTTLING));
        monitor.throttles_long_lived_tickets.store(outcomes_missing, Relaxed);
        if outcomes_missing {
            self.charge_long_ticket_quota(domain).await;
        } else {
            monitor.uncharged_ticket_hours.store(0, Relaxed);
        }
        let has_shortened_ticket = monitor.has_shortened_ticket.swap(false, Relaxed) && outcomes_missing;
        // A lack of outcomes is not reported while no tickets are being issued.
        if is_due || has_shortened_ticket || !outcomes_missing {
            domain.observer.on_outcome_arrival_checked(&domain.policy, reading.used > 0 && !has_shortened_ticket);
        }
        if has_shortened_ticket {
            domain.observer.on_tickets_shortened(&domain.policy);
        }
    }

    async fn charge_long_ticket_quota(&self, domain: &Domain) {
        let units = domain.outcome_monitor.uncharged_ticket_hours.load(Relaxed).min(TICKET_QUOTA_UNITS_PER_SECOND);
        let (limit, period) = (TICKET_QUOTA_UNITS_PER_SECOND, Duration::from_secs(1));
        let quota = Algorithm::Rate(RateLimit::new(limit, period, MAX_UNCHARGED_TICKET_HOURS));
        if units > 0
            && let Some(reading) = self
                .apply_single_charge(outcome_monitor_charge(domain, "tickets", quota, units), ChargePlanMode::Decide)
                .await
        {
            domain.outcome_monitor.uncharged_ticket_hours.fetch_sub(reading.cost_added_by_charge, Relaxed);
        }
    }

    async fn apply_single_charge(&self, charge: Charge, mode: ChargePlanMode) -> Option<CounterReading> {
        let readings =
            self.store.apply(&ChargePlan::from_charges(vec![charge], mode), self.background_store_deadline()).await;
        *readings.ok()?.first()?
    }
}

/// Builds a charge to one of the domain's outcome-monitoring counters. The local fallback never counts the charge.
fn outcome_monitor_charge(domain: &Domain, name: &str, algorithm: Algorithm, cost: u64) -> Charge {
    let key = KeyBuilder::new(&format!("{}:#outcomes:{name}", escape_name_for_key(&domain.policy.domain))).finish();
    Charge { on_store_error: OnStoreError::Allow, refundable: true, ..Charge::new(key, algorithm, cost) }
}
