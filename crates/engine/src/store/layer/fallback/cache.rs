//! Holds an instance's cached view of one Redis backend, and the changes that it made while Redis was unavailable. All
//! workers share the cache.

use std::{
    num::{NonZeroU32, NonZeroUsize},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicI64, AtomicU32, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;

use super::{
    in_flight_charges::InFlightChargeCounts,
    instance_events::InstanceEvent,
    last_seen_counters::LastSeenCounters,
    last_seen_counts::{BudgetSpendLowerBound, LastSeenCounts},
    local_counter::OutageCounter,
    retained_usage::UnsentRetainedUsage,
};
use crate::{
    limit::{Clock, Counter, ExpiringCounterState, ExpiringFlag, RawCounterState, Time},
    store::{Charge, ChargeReceipts, Key, expiring_map::ExpiringMap, report_live_key_eviction},
};

/// This many bans and captcha passes take about 40 megabytes. Captcha passes are evicted before bans.
const MAX_CACHED_BANS_AND_PASSES: usize = 262_144;
/// Events beyond this number are dropped. Other instances then learn of a change when they next read its key.
const MAX_UNPUBLISHED_INSTANCE_EVENTS: usize = 16_384;
/// Each instance polls Redis for events at this interval, or less often if there are many instances.
const MIN_SYNC_INTERVAL: Duration = Duration::from_millis(100);
const SYNC_INTERVAL_PER_INSTANCE: Duration = Duration::from_millis(5);
const MAX_SYNC_INTERVAL: Duration = Duration::from_secs(1);
/// A lifted ban is remembered for this long, which is longer than any instance takes to publish the ban itself.
const LIFTED_BAN_RETENTION: Duration = Duration::from_secs(5);

pub struct OutageCache {
    pub(super) tables: Mutex<OutageCacheTables>,
    /// Replies update these counters without locking `tables`, whose `last_seen_counts` reads them.
    last_seen_counters: Arc<LastSeenCounters>,
    pub(super) in_flight: InFlightChargeCounts,
    /// This is true while the tables hold a count or ban that Redis lacks. Otherwise, requests can skip the lock.
    pub(super) has_unsynced_changes: AtomicBool,
    /// Every ticket that was issued without Redis expires by this time. From then on, outcomes can skip the lock.
    pub(super) local_tickets_expire_at_micros: AtomicU64,
    pub(super) is_ban_sync_enabled: AtomicBool,
    pub(super) timed_out_or_overloaded_decisions: AtomicU64,
    /// Redis reported this number of instances in the latest heartbeat.
    pub(super) instances_reported_by_redis: AtomicU32,
    configured_instances: Option<NonZeroU32>,
    clock: Arc<dyn Clock>,
    /// Redis's clock is ahead of `clock` by this many microseconds.
    clock_offset_micros: AtomicI64,
}

pub(super) struct OutageCacheTables {
    pub last_seen_counts: LastSeenCounts,
    /// This map holds the bans and captcha passes that are active in Redis, each with the time it was last seen there.
    pub redis_bans_and_passes: ExpiringMap<(RawCounterState, Time)>,
    /// This map holds the time at which each recently lifted ban would have ended.
    lifted_ban_ends: ExpiringMap<u64>,
    pub local_counters: ExpiringMap<OutageCounter>,
    pub retained_usage: UnsentRetainedUsage,
    /// This map holds the bans and captcha passes that were set locally and have not been written to Redis yet.
    pub unsent_bans_and_passes: ExpiringMap<(Key, ExpiringCounterState)>,
    pub tickets: ExpiringMap<ChargeReceipts>,
    pub get_and_set_values: ExpiringMap<Vec<u8>>,
    /// These events have not been sent to the other instances yet.
    pub unpublished_events: Vec<InstanceEvent>,
}

/// Describes a counter's state after one call to Redis.
pub struct CounterSeenInRedis<'o> {
    pub charge: &'o Charge,
    pub counter: &'o Counter,
    /// This is true if the counter did not exist until the call created it.
    pub is_new: bool,
}

impl OutageCache {
    /// Creates an empty cache. If `instances` is given, it overrides the number of instances that Redis reports.
    pub fn new(max_keys: NonZeroUsize, instances: Option<NonZeroU32>, clock: Arc<dyn Clock>) -> Arc<Self> {
        // A counter kept during a Redis outage takes several times the memory of a counter in the memory backend.
        let max_local_entries = max_keys.get().div_ceil(4);
        let last_seen_counters = Arc::<LastSeenCounters>::default();
        let tables = OutageCacheTables {
            last_seen_counts: LastSeenCounts::new(last_seen_counters.clone()),
            redis_bans_and_passes: ExpiringMap::new(MAX_CACHED_BANS_AND_PASSES, || {}),
            lifted_ban_ends: ExpiringMap::new(MAX_UNPUBLISHED_INSTANCE_EVENTS, || {}),
            local_counters: ExpiringMap::new(max_local_entries, report_live_key_eviction),
            retained_usage: UnsentRetainedUsage::new(max_local_entries),
            unsent_bans_and_passes: ExpiringMap::new(MAX_CACHED_BANS_AND_PASSES, report_live_key_eviction),
            tickets: ExpiringMap::new(max_local_entries, report_live_key_eviction),
            get_and_set_values: ExpiringMap::new(max_local_entries, report_live_key_eviction),
            unpublished_events: Vec::new(),
        };
        Arc::new(Self {
            tables: tables.into(),
            last_seen_counters,
            in_flight: InFlightChargeCounts::default(),
            has_unsynced_changes: false.into(),
            local_tickets_expire_at_micros: 0.into(),
            is_ban_sync_enabled: false.into(),
            timed_out_or_overloaded_decisions: 0.into(),
            instances_reported_by_redis: 1.into(),
            configured_instances: instances,
            clock,
            clock_offset_micros: 0.into(),
        })
    }

    /// Records that a policy can ban, so that the sync task scans Redis for active bans.
    pub fn enable_ban_sync(&self) {
        self.is_ban_sync_enabled.store(true, Relaxed);
    }

    pub fn has_unsynced_changes(&self) -> bool {
        self.has_unsynced_changes.load(Relaxed)
    }

    /// Returns the number of instances among which each limit is divided during an outage.
    pub(super) fn instance_count(&self) -> NonZeroU32 {
        self.configured_instances
            .or(NonZeroU32::new(self.instances_reported_by_redis.load(Relaxed)))
            .unwrap_or(NonZeroU32::MIN)
    }

    pub fn instances_counted_by_redis(&self) -> u32 {
        self.instances_reported_by_redis.load(Relaxed)
    }

    pub(super) fn sync_interval(&self) -> Duration {
        (SYNC_INTERVAL_PER_INSTANCE * self.instances_reported_by_redis.load(Relaxed))
            .clamp(MIN_SYNC_INTERVAL, MAX_SYNC_INTERVAL)
    }

    /// Returns how long an event takes to reach the other instances: one sync sends it, and a later sync fetches it.
    pub fn event_propagation_delay(&self) -> Duration {
        self.sync_interval() * 3
    }

    /// Returns an estimate of the current time on Redis's clock.
    pub(in crate::store) fn now(&self) -> Time {
        Time(self.clock.now().0.saturating_add_signed(self.clock_offset_micros.load(Relaxed)))
    }

    pub(super) fn count_timeout_or_overload(&self) {
        self.timed_out_or_overloaded_decisions.fetch_add(1, Relaxed);
    }

    /// Returns the known minimum spend of each budget among `charges` that has one, with the charge's index.
    pub(in crate::store) fn minimum_spends<'c>(
        &self,
        charges: impl Iterator<Item = &'c Charge>,
        now: Time,
    ) -> Vec<(usize, BudgetSpendLowerBound)> {
        let mut tables = None;
        let indexed_minimum = |(index, charge): (usize, &Charge)| {
            Some((
                index,
                tables.get_or_insert_with(|| self.tables.lock()).last_seen_counts.minimum_spend(&charge.key, now)?,
            ))
        };
        let is_open_budget = |charge: &Charge| charge.is_budget() && charge.time_in_ended_window(now).is_none();
        charges.enumerate().filter(|(_, charge)| is_open_budget(charge)).filter_map(indexed_minimum).collect()
    }

    pub(in crate::store) fn observe_time(&self, now: Time) {
        self.clock_offset_micros.store(now.0.wrapping_sub(self.clock.now().0).cast_signed(), Relaxed);
    }

    /// Updates the cache from the reply to one Redis call. `cleared` lists the counters that the call deliberately
    /// reset.
    pub(in crate::store) fn observe<'o>(
        &self,
        counters: impl Iterator<Item = CounterSeenInRedis<'o>> + Clone,
        flags: impl Iterator<Item = (&'o Key, &'o ExpiringFlag)>,
        cleared: &[&Key],
        now: Time,
    ) {
        for key in cleared {
            let tables = &mut *self.tables.lock();
            tables.last_seen_counts.discard_up_to(key.name(), now);
            tables.queue_event(InstanceEvent::Cleared { key: key.name().into(), at: now.0 });
        }
        let mut budgets = Vec::new();
        for seen in counters.clone() {
            if seen.charge.is_budget() {
                budgets.push(seen);
            } else {
                self.last_seen_counters.observe(seen.charge, seen.counter);
            }
        }

        let tables = &mut *self.tables.lock();
        for CounterSeenInRedis { charge, counter, is_new } in budgets {
            if is_new {
                tables.queue_event(InstanceEvent::Created { key: charge.key.name().into(), at: now.0 });
            }
            tables.last_seen_counts.observe_budget(charge, counter);
        }
        if !tables.local_counters.is_empty() {
            for CounterSeenInRedis { charge, counter, .. } in counters {
                if let Some(local) = tables.local_counters.get_mut(charge.key.name().as_bytes(), now) {
                    local.record_redis_state(counter);
                }
            }
        }
        for (key, flag) in flags {
            tables.record_ban_or_pass(key, flag, now);
        }
    }

    /// Updates the cache with a ban or captcha pass that was read from or written to Redis outside a charge plan.
    pub(in crate::store) fn record_ban_or_pass(&self, key: &Key, flag: &ExpiringFlag) {
        self.tables.lock().record_ban_or_pass(key, flag, self.now());
    }

    /// Applies `event` to this cache and queues it for the other instances. Call this after changing Redis outside a
    /// charge plan.
    pub(in crate::store) fn announce(&self, event: InstanceEvent) {
        let mut tables = self.tables.lock();
        tables.apply_event(&event, self.now());
        tables.queue_event(event);
    }
}

impl OutageCacheTables {
    pub fn queue_event(&mut self, event: InstanceEvent) {
        // Client traffic can produce many `Created` and `Outcome` events, so they may fill only part of the queue.
        let max_queued = match event {
            InstanceEvent::Created { .. } => MAX_UNPUBLISHED_INSTANCE_EVENTS / 16,
            InstanceEvent::Outcome(_) => MAX_UNPUBLISHED_INSTANCE_EVENTS / 2,
            _ => MAX_UNPUBLISHED_INSTANCE_EVENTS,
        };
        if self.unpublished_events.len() < max_queued {
            self.unpublished_events.push(event);
        }
    }

    /// Requeues events that could not be sent, ahead of any newer events.
    pub fn requeue_events(&mut self, events: Vec<InstanceEvent>) {
        self.unpublished_events.splice(..0, events);
        self.unpublished_events.truncate(MAX_UNPUBLISHED_INSTANCE_EVENTS);
    }

    fn record_ban_or_pass(&mut self, key: &Key, flag: &ExpiringFlag, now: Time) {
        let name = key.name().as_bytes();
        if flag.time_remaining().is_none() {
            self.redis_bans_and_passes.take(name, now);
            return;
        }
        let ExpiringCounterState { state, expires_at } = flag.snapshot();
        if let (&[until, strikes], true) = (&*state, flag.changed_state().is_some() && key.is_ban()) {
            self.queue_event(InstanceEvent::Banned { key: key.name().into(), until, strikes });
        }
        self.redis_bans_and_passes.insert(name, (state, now), expires_at, key.is_ban(), now);
    }

    /// Applies `event` to the tables. If the event shows that Redis lost a budget, returns a read-only charge that
    /// restores the budget.
    pub fn apply_event(&mut self, event: &InstanceEvent, now: Time) -> Option<Charge> {
        match *event {
            // The instance that set a ban may publish it after another instance has published its lifting.
            InstanceEvent::Banned { ref key, until, .. }
                if self.lifted_ban_ends.get_and_touch(key.as_bytes(), now) == Some(&until) => {}
            InstanceEvent::Banned { ref key, until, strikes } => {
                self.redis_bans_and_passes.insert(
                    key.as_bytes(),
                    (RawCounterState::from_slice(&[until, strikes]), now),
                    Time(until),
                    true,
                    now,
                );
            }
            InstanceEvent::Lifted { ref key, until } => {
                if let Some(until) = until {
                    self.lifted_ban_ends.insert(key.as_bytes(), until, now + LIFTED_BAN_RETENTION, false, now);
                }
                self.redis_bans_and_passes.take(key.as_bytes(), now);
                self.unsent_bans_and_passes.take(key.as_bytes(), now);
            }
            InstanceEvent::Cleared { ref key, at } => {
                self.last_seen_counts.discard_up_to(key, Time(at));
                if let Some(local) = self.local_counters.get_mut(key.as_bytes(), now) {
                    local.discard_up_to(Time(at));
                }
            }
            InstanceEvent::Outcome(_) => {}
            InstanceEvent::Created { ref key, at } => {
                return self.last_seen_counts.record_budget_creation(key, Time(at));
            }
        }
        None
    }

    /// Returns the state of a ban or captcha pass, whether it was set locally or cached from Redis.
    pub fn ban_or_pass_state(&mut self, key: &Key, now: Time) -> RawCounterState {
        let mut state_of = |key: &Key| {
            let name = key.name().as_bytes();
            let local = self.unsent_bans_and_passes.get_and_touch(name, now).map(|(_, stored)| stored.state.clone());
            // The state of a ban or captcha pass begins with its end time, so the greater state lasts longer.
            local.max(self.redis_bans_and_passes.get_and_touch(name, now).map(|(state, _)| state.clone()))
        };
        state_of(key).or_else(|| state_of(key.under_previous_secret()?)).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_support::ManualClock;

    #[test]
    fn a_ban_that_is_published_after_its_lifting_stays_lifted() {
        let cache = OutageCache::new(NonZeroUsize::MAX, None, ManualClock::new());
        let (key, now, mut tables) = (Key::new_internal("ban", 0), cache.now(), cache.tables.lock());
        let [lifted_end, later_end] = [1, 2].map(|hours| (now + Duration::from_hours(hours)).0);
        let banned = |until| InstanceEvent::Banned { key: key.name().into(), until, strikes: 1 };

        tables.apply_event(&InstanceEvent::Lifted { key: key.name().into(), until: Some(lifted_end) }, now);
        tables.apply_event(&banned(lifted_end), now);
        assert!(tables.ban_or_pass_state(&key, now).is_empty());
        tables.apply_event(&banned(later_end), now);
        assert_eq!(*tables.ban_or_pass_state(&key, now), [later_end, 1]);
    }
}
