//! Tracks the quota that an instance has leased from one counter, and decides when and how much more to lease.

use std::time::{Duration, Instant};

use crate::{
    limit::{TimeWindow, WaitTime},
    store::{Charge, ChargeEffect, CounterPlacement, CounterReading},
};

/// A reading that shows an exhausted counter is trusted for this long. The home store is then read again, because
/// other instances may have returned their leases.
const MAX_HOME_READING_AGE: Duration = Duration::from_secs(1);
/// An instance usually leases at most the unleased quota divided by this number, so that none hoards the last of it.
const MIN_CHUNKS_IN_UNLEASED_QUOTA: u64 = 4;
/// A lease that has not been used for this long is returned to the home store.
const LEASE_IDLE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LeaseCoverage {
    /// The lease covers the cost.
    Enough,
    /// The lease and the home store's unleased quota together do not cover the cost.
    Exhausted,
    /// The lease does not cover the cost, but the home store may have more quota.
    Unknown,
}

struct QuotaLease {
    window: Option<TimeWindow>,
    /// The lease expires at this time, which is never after the end of the counter's window.
    expires_at: Instant,
    unspent: u64,
    /// The shared counter's latest reading counts all leased quota as used, including what this instance holds.
    home_reading: CounterReading,
    read_at: Instant,
}

pub struct QuotaLeaseBalance {
    /// This charge supplies the counter's key, its limit and how much to lease at a time. A policy reload replaces it.
    charge_template: Charge,
    lease: Option<QuotaLease>,
    /// Requests of this total cost have waited for quota since this instance last asked to lease more.
    cost_awaiting_refill: u64,
    last_spent_at: Instant,
}

impl QuotaLeaseBalance {
    pub fn new(charge: &Charge, now: Instant) -> Self {
        Self { charge_template: charge.clone(), lease: None, cost_awaiting_refill: 0, last_spent_at: now }
    }

    /// Adopts the limit, lease size and replica count of `charge`, which change when the policy is reloaded.
    pub fn update_limit(&mut self, charge: &Charge) {
        if (&self.charge_template.algorithm, self.charge_template.placement, self.charge_template.required_replicas)
            != (&charge.algorithm, charge.placement, charge.required_replicas)
        {
            self.charge_template = charge.clone();
        }
    }

    pub fn coverage_of_cost(&self, cost: u64, now: Instant) -> LeaseCoverage {
        match self.active_lease(now) {
            Some(lease) if cost <= lease.unspent => LeaseCoverage::Enough,
            Some(lease)
                if now < lease.read_at + MAX_HOME_READING_AGE
                    && cost > lease.unspent + self.unleased_remainder(now) =>
            {
                LeaseCoverage::Exhausted
            }
            _ => LeaseCoverage::Unknown,
        }
    }

    /// Returns whether the home store has answered recently, and within the current window.
    pub fn has_fresh_home_reading(&self, now: Instant) -> bool {
        self.active_lease(now).is_some_and(|lease| now < lease.read_at + 2 * MAX_HOME_READING_AGE)
    }

    pub fn add_cost_awaiting_refill(&mut self, cost: u64) {
        self.cost_awaiting_refill = self.cost_awaiting_refill.saturating_add(cost);
    }

    /// Deducts `cost` from the lease. [`Self::coverage_of_cost`] must have returned [`LeaseCoverage::Enough`] for it.
    pub fn spend(&mut self, cost: u64, now: Instant) {
        if let Some(lease) = &mut self.lease {
            lease.unspent -= cost;
            self.last_spent_at = now;
        }
    }

    /// Adds an undone charge back to the lease, unless the charge was made in another window.
    pub fn undo_spend(&mut self, spent: &CounterReading) {
        let window = self.charge_template.algorithm.window(spent.read_at);
        if let Some(lease) = self.lease.as_mut().filter(|lease| lease.window == window) {
            lease.unspent += spent.cost_added_by_charge;
        }
    }

    pub fn needs_refill(&self, now: Instant) -> bool {
        self.active_lease(now)
            .is_some_and(|lease| self.unleased_remainder(now) > 0 && lease.unspent <= self.chunk_size(now) / 2)
    }

    /// Returns the charge that leases more quota: enough to cover `cost` together with the unspent quota.
    pub fn next_chunk_charge(&mut self, cost: u64, now: Instant) -> Charge {
        let shortfall = cost.saturating_sub(self.active_lease(now).map_or(0, |lease| lease.unspent));
        let wanted =
            self.chunk_size(now).max(std::mem::take(&mut self.cost_awaiting_refill).min(self.max_chunk_size()));
        self.home_store_charge(ChargeEffect::Charge, wanted.min(self.unleased_remainder(now)).max(shortfall))
    }

    pub fn add_chunk(&mut self, home_reading: CounterReading, requested_at: Instant, now: Instant) {
        let window = self.charge_template.algorithm.window(home_reading.read_at);
        let carried_over = self.lease.take().filter(|lease| lease.window == window).map_or(0, |lease| lease.unspent);
        self.lease = Some(QuotaLease {
            window,
            expires_at: requested_at + home_reading.reset_after,
            unspent: carried_over + home_reading.cost_added_by_charge,
            home_reading,
            read_at: now,
        });
    }

    pub fn unspent_in(&self, window: TimeWindow) -> u64 {
        self.lease.as_ref().filter(|lease| lease.window == Some(window)).map_or(0, |lease| lease.unspent)
    }

    pub fn is_idle(&self, now: Instant) -> bool {
        self.last_spent_at + LEASE_IDLE_TIMEOUT <= now
    }

    /// Returns the charge that refunds the unspent quota to the home store, or `None` if there is nothing to refund.
    pub fn unspent_quota_refund(&self, now: Instant) -> Option<Charge> {
        let lease = self.active_lease(now).filter(|lease| lease.unspent > 0)?;
        Some(Charge {
            required_replicas: 0,
            ..self.home_store_charge(ChargeEffect::Refund(lease.home_reading.read_at), lease.unspent)
        })
    }

    /// Returns the counter as this instance sees it, with the quota leased by other instances counted as used.
    pub fn reading(&self, cost: u64, check: LeaseCoverage, counted: u64, now: Instant) -> Option<CounterReading> {
        let lease = self.lease.as_ref()?;
        let (used, reset) =
            (lease.home_reading.used.saturating_sub(lease.unspent), lease.expires_at.saturating_duration_since(now));
        let capacity = self.charge_template.algorithm.capacity();
        let wait = match check {
            _ if cost > capacity => WaitTime::Never,
            LeaseCoverage::Enough => WaitTime::NONE,
            LeaseCoverage::Exhausted => WaitTime::For(reset),
            LeaseCoverage::Unknown => WaitTime::For(MAX_HOME_READING_AGE.min(reset)),
        };
        // The reading's time stays inside the lease's window, so that a later refund goes to the right counter.
        let at = lease.home_reading.read_at
            + now
                .saturating_duration_since(lease.read_at)
                .min(lease.home_reading.reset_after.saturating_sub(Duration::from_micros(1)));
        Some(CounterReading {
            cost_fits: check == LeaseCoverage::Enough,
            cost_added_by_charge: counted,
            used,
            remaining: capacity.saturating_sub(used),
            reset_after: reset,
            retry_after: wait,
            read_at: at,
            ..lease.home_reading
        })
    }

    fn active_lease(&self, now: Instant) -> Option<&QuotaLease> {
        self.lease.as_ref().filter(|lease| now < lease.expires_at)
    }

    /// Returns the quota that no instance has leased, according to the home store's latest reading.
    fn unleased_remainder(&self, now: Instant) -> u64 {
        self.charge_template
            .algorithm
            .capacity()
            .saturating_sub(self.active_lease(now).map_or(0, |lease| lease.home_reading.used))
    }

    fn max_chunk_size(&self) -> u64 {
        if let CounterPlacement::Leased(size) = self.charge_template.placement { size } else { 1 }
    }

    fn chunk_size(&self, now: Instant) -> u64 {
        self.max_chunk_size().min(self.unleased_remainder(now).div_ceil(MIN_CHUNKS_IN_UNLEASED_QUOTA))
    }

    fn home_store_charge(&self, effect: ChargeEffect, cost: u64) -> Charge {
        Charge {
            effect,
            cost,
            enforced: true,
            needs_receipt: false,
            placement: CounterPlacement::Home,
            ..self.charge_template.clone()
        }
    }
}
