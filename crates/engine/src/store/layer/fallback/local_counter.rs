//! Tracks a counter that this instance has charged without Redis, until the charges are written back.

use std::{num::NonZeroU32, time::Duration};

use super::retained_usage::UnsentRetainedUsage;
use crate::{
    limit::{Algorithm, Counter, MalformedCounterState, RawCounterState, Time},
    store::{Charge, ChargeEffect, Key, OnStoreError, expiring_map::ExpiringMap},
};

/// After an outage longer than this, a write-back may be incomplete or applied twice.
pub const MAX_RECOVERABLE_OUTAGE: Duration = Duration::from_hours(7 * 24);

/// Holds the charges that write one counter back, and the time after which they must not be sent.
pub type ExpiringCharges = (Vec<Charge>, Time);

pub struct OutageCounter {
    key: Key,
    algorithm: Algorithm,
    is_eviction_exempt: bool,
    /// This is the state that Redis last returned for the counter, and the time of that reply.
    redis_state: (RawCounterState, Time),
    /// These local charges have been sent to Redis, but are not confirmed yet.
    sent_unconfirmed: RawCounterState,
    /// These local charges have not been sent yet. Concurrency slots are never sent, because only this instance can
    /// release them.
    unsent: RawCounterState,
    /// This is true if the counter was cleared locally and the clear has not been sent to Redis yet.
    has_unsent_clear: bool,
    changed_at: Time,
    /// This is true if the counter can trigger a ban, and an outcome reported to another instance may still clear it.
    pub relayed_outcome_may_clear: bool,
    /// This is the key of the ban that the counter triggered locally, if any.
    pub ban_key: Option<Key>,
}

/// Holds the counts of an [`OutageCounter`] at one point in time.
pub struct OutageCounts {
    /// This counter adds this instance's local charges to the last count seen in Redis.
    pub redis_plus_local_count: Counter,
    /// This counter assumes that every other instance has admitted as much as this instance. A cost that fits it is
    /// within this instance's share.
    pub fleet_estimate: Counter,
    /// This counter holds only the local charges that have not been sent to Redis.
    pub unsent: Counter,
}

impl OutageCounter {
    pub fn new(charge: &Charge, redis_state: (RawCounterState, Time), now: Time) -> Self {
        Self {
            key: charge.key.clone(),
            algorithm: charge.algorithm.clone(),
            is_eviction_exempt: charge.is_eviction_exempt,
            redis_state,
            sent_unconfirmed: RawCounterState::new(),
            unsent: RawCounterState::new(),
            has_unsent_clear: false,
            changed_at: now,
            relayed_outcome_may_clear: charge.needs_receipt && charge.ban.is_some(),
            ban_key: None,
        }
    }

    pub fn shard(&self) -> usize {
        self.key.shard()
    }

    /// Adopts the charge's limit, which may have changed in a policy reload.
    pub fn update_limit(&mut self, charge: &Charge) {
        self.algorithm.clone_from(&charge.algorithm);
    }

    pub fn counts_at(&self, instances: NonZeroU32, now: Time) -> Result<OutageCounts, MalformedCounterState> {
        let local_algorithm = self.algorithm.for_local_fallback(instances);
        let open_local = |state: &[u64]| Counter::from_state(&local_algorithm, state, now);
        let (sent, mut unsent) = (open_local(&self.sent_unconfirmed)?, open_local(&self.unsent)?);
        let with_local_charges = |multiplier: u64| {
            let mut counter = Counter::from_state(&self.algorithm, &self.redis_state.0, now)?;
            counter.merge(&sent, multiplier);
            counter.merge(&unsent, multiplier);
            Ok(counter)
        };
        let (known, estimate) = (with_local_charges(1)?, with_local_charges(instances.get().into())?);
        if unsent.is_empty() {
            unsent = open_local(&estimate.empty_state_queued_behind())?;
        }
        Ok(OutageCounts { redis_plus_local_count: known, fleet_estimate: estimate, unsent })
    }

    pub fn set_unsent(&mut self, unsent: &Counter) {
        if let Some(stored) = unsent.changed_state() {
            (self.unsent, self.changed_at) = (stored.state, unsent.now());
        }
    }

    pub fn clear(&mut self, now: Time) {
        self.discard_up_to(now);
        (self.redis_state.0, self.unsent, self.has_unsent_clear, self.changed_at) =
            (RawCounterState::new(), RawCounterState::new(), true, now);
    }

    /// Discards the counts that were last updated at or before `cleared_at`.
    pub fn discard_up_to(&mut self, cleared_at: Time) {
        if self.redis_state.1 <= cleared_at {
            self.redis_state = (RawCounterState::new(), cleared_at);
        }
        if self.changed_at <= cleared_at {
            (self.sent_unconfirmed, self.unsent) = (RawCounterState::new(), RawCounterState::new());
        }
    }

    pub fn record_redis_state(&mut self, in_redis: &Counter) {
        if self.redis_state.1 <= in_redis.now() && !self.has_unsent_clear {
            self.redis_state = (in_redis.current_snapshot().state, in_redis.now());
        }
    }

    /// Returns whether the counter has no changes left to write back to Redis.
    pub fn is_synced(&self, instances: NonZeroU32, now: Time) -> bool {
        self.counts_at(instances, now).ok().is_none_or(|counts| self.has_no_local_changes(&counts))
    }

    /// Marks the unsent changes as sent. Returns the charges that apply them in Redis, and the time when they expire.
    pub fn begin_sending(
        &mut self,
        retained_usage: &mut UnsentRetainedUsage,
        instances: NonZeroU32,
        now: Time,
    ) -> Option<ExpiringCharges> {
        let unsent = self.counts_at(instances, now).ok().filter(|_| !self.algorithm.has_concurrency_slots())?.unsent;
        retained_usage.remove(&self.key, &unsent);
        let retention = self.algorithm.retention();
        let add = if retention.is_zero() { ChargeEffect::Add } else { ChargeEffect::AddAt(now) };
        let clear = std::mem::take(&mut self.has_unsent_clear).then(|| self.write_back_charge(ChargeEffect::Clear, 0));
        let expires_at = if unsent.is_empty() {
            self.unsent_clear_expires_at(now)
        } else {
            // A clear must not reach a later window.
            unsent.snapshot().expires_at + if clear.is_none() { retention } else { Duration::ZERO }
        };
        let charges: Vec<_> = clear
            .into_iter()
            .chain(unsent.costs_to_reproduce_usage().into_iter().map(|cost| self.write_back_charge(add, cost)))
            .chain((unsent.earned() > 0).then(|| self.write_back_charge(ChargeEffect::Earn, unsent.earned())))
            .collect();
        (!charges.is_empty()).then(|| {
            self.sent_unconfirmed = std::mem::take(&mut self.unsent);
            (charges, expires_at)
        })
    }

    /// Copies the unsent count to where it outlasts its window, if the limit retains windows.
    pub fn copy_unsent_to(&self, retained_usage: &mut UnsentRetainedUsage, now: Time) {
        if !self.algorithm.retention().is_zero()
            && let Ok(unsent) = Counter::from_state(&self.algorithm, &self.unsent, now)
        {
            retained_usage.set(self.write_back_charge(ChargeEffect::AddAt(now), unsent.used()), &unsent);
        }
    }

    fn write_back_charge(&self, effect: ChargeEffect, cost: u64) -> Charge {
        Charge {
            effect,
            enforced: false,
            is_eviction_exempt: self.is_eviction_exempt,
            on_store_error: OnStoreError::Allow,
            ..Charge::new(self.key.clone(), self.algorithm.clone(), cost)
        }
    }

    /// Drops the sent charges. Call this once Redis has replied, because the count in its reply includes them.
    pub fn finish_sending(&mut self) {
        self.sent_unconfirmed.clear();
    }

    /// Stores the counter in `table` if it has changes that Redis lacks, and returns whether it was stored.
    pub fn store_if_unsynced(self, table: &mut ExpiringMap<Self>, instances: NonZeroU32, now: Time) -> bool {
        let Some(OutageCounts { fleet_estimate: estimate, unsent, .. }) =
            self.counts_at(instances, now).ok().filter(|counts| !self.has_no_local_changes(counts))
        else {
            return false;
        };
        let counted_until = estimate.snapshot().expires_at.max(unsent.snapshot().expires_at);
        let expires_at =
            if self.has_unsent_clear { counted_until.max(self.unsent_clear_expires_at(now)) } else { counted_until };
        table.insert(self.key.clone().name().as_bytes(), self, expires_at, estimate.remaining() == 0, now);
        true
    }

    fn has_no_local_changes(&self, counts: &OutageCounts) -> bool {
        !self.has_unsent_clear && self.sent_unconfirmed.is_empty() && counts.unsent.is_empty()
    }

    /// Returns the time after which a local clear no longer needs to be sent to Redis.
    fn unsent_clear_expires_at(&self, now: Time) -> Time {
        self.algorithm.window(now).map_or(now + MAX_RECOVERABLE_OUTAGE, |window| window.end)
    }
}
