//! Caches the well-used counters that Redis last returned to this instance, except budgets.
//!
//! Every worker offers every counter of every reply to this cache. So it is split into separately locked tables, and
//! a barely used counter takes no lock while its table is empty.

use std::{
    hash::BuildHasher,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use foldhash::fast::RandomState;
use parking_lot::Mutex;

use super::last_seen_counts::read_only_charge;
use crate::{
    limit::{Algorithm, Counter, ExpiringCounterState, RawCounterState, Time},
    store::{Charge, OnStoreError, expiring_map::ExpiringMap},
};

const TABLE_COUNT: usize = 8;
/// All tables together take about ten megabytes at this size. Exhausted counters are evicted last.
const MAX_SNAPSHOTS_PER_TABLE: usize = 32_768 / TABLE_COUNT;
/// A counter is not cached if its usage, multiplied by this number, is still below its limit.
pub const LOW_USAGE_LIMIT_DIVISOR: u64 = 10;

struct CounterSnapshot {
    algorithm: Algorithm,
    shard: usize,
    state: RawCounterState,
    seen_at: Time,
}

struct SnapshotTable {
    snapshots: ExpiringMap<CounterSnapshot>,
    next_to_refresh: usize,
}

/// The alignment keeps two tables' locks out of one cache line.
#[repr(align(128))]
struct LockedTable {
    table: Mutex<SnapshotTable>,
    may_have_snapshots: AtomicBool,
}

pub struct LastSeenCounters {
    tables: [LockedTable; TABLE_COUNT],
    hasher: RandomState,
}

impl Default for LastSeenCounters {
    fn default() -> Self {
        let table =
            || SnapshotTable { snapshots: ExpiringMap::new(MAX_SNAPSHOTS_PER_TABLE, || {}), next_to_refresh: 0 };
        Self {
            tables: std::array::from_fn(|_| LockedTable { table: table().into(), may_have_snapshots: false.into() }),
            hasher: RandomState::default(),
        }
    }
}

impl LastSeenCounters {
    pub fn observe(&self, charge: &Charge, counter: &Counter) {
        let (name, now, used) = (charge.key.name().as_bytes(), counter.now(), counter.used());
        let has_low_usage = used == 0 || used.saturating_mul(LOW_USAGE_LIMIT_DIVISOR) < counter.capacity();
        let is_barely_used = has_low_usage && counter.earned() == 0;
        let LockedTable { table, may_have_snapshots } = self.table_for(name);
        if is_barely_used && !may_have_snapshots.load(Relaxed) {
            return;
        }
        let snapshots = &mut table.lock().snapshots;
        let last_seen_at = snapshots.get_mut(name, now).map(|snapshot| snapshot.seen_at);
        // Replies on different connections can arrive out of order, so an older reply is ignored.
        if last_seen_at.is_some_and(|seen_at| seen_at > now) {
            return;
        }
        if is_barely_used {
            last_seen_at.and_then(|_| snapshots.take(name, now));
        } else if charge.on_store_error == OnStoreError::Local
            || (charge.on_store_error == OnStoreError::Allow && !charge.is_eviction_exempt)
        {
            let ExpiringCounterState { state, expires_at } = counter.snapshot();
            let snapshot =
                CounterSnapshot { algorithm: charge.algorithm.clone(), shard: charge.key.shard(), state, seen_at: now };
            snapshots.insert(name, snapshot, expires_at, counter.remaining() == 0, now);
        }
        may_have_snapshots.store(!snapshots.is_empty(), Relaxed);
    }

    /// Returns the last state seen for a counter, and when it was seen.
    pub fn state(&self, name: &[u8], now: Time) -> Option<(RawCounterState, Time)> {
        let snapshots = &mut self.table_for(name).table.lock().snapshots;
        snapshots.get_and_touch(name, now).map(|snapshot| (snapshot.state.clone(), snapshot.seen_at))
    }

    /// Discards what was observed of a counter at or before `cleared_at`.
    pub fn discard_up_to(&self, name: &[u8], cleared_at: Time) {
        let snapshots = &mut self.table_for(name).table.lock().snapshots;
        if snapshots.get_mut(name, cleared_at).is_some_and(|snapshot| snapshot.seen_at <= cleared_at) {
            snapshots.take(name, cleared_at);
        }
    }

    /// Visits up to `max_counters` counters. Returns read-only charges for those last seen before `stale_before`.
    pub fn stale_read_charges(&self, max_counters: usize, stale_before: Time, now: Time) -> Vec<Charge> {
        let mut charges = Vec::new();
        for LockedTable { table, .. } in &self.tables {
            let SnapshotTable { snapshots, next_to_refresh } = &mut *table.lock();
            let page = snapshots.next_page(next_to_refresh, max_counters / TABLE_COUNT, now);
            charges.extend(page.filter(|(_, snapshot)| snapshot.seen_at < stale_before).map(|(name, snapshot)| {
                Charge { is_eviction_exempt: false, ..read_only_charge(name, snapshot.shard, &snapshot.algorithm) }
            }));
        }
        charges
    }

    fn table_for(&self, name: &[u8]) -> &LockedTable {
        let [low_byte, ..] = self.hasher.hash_one(name).to_le_bytes();
        &self.tables[usize::from(low_byte) % TABLE_COUNT]
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::{limit::SlidingWindowLimit, store::Key};

    #[test]
    fn only_a_newer_reply_replaces_or_removes_a_snapshot() {
        let algorithm = Algorithm::Sliding(SlidingWindowLimit { amount: 100, period: Duration::from_hours(1) });
        let (charge, counters) =
            (Charge::new(Key::new_internal("k", 0), algorithm.clone(), 1), LastSeenCounters::default());
        let state_after = |state: &[u64], seen_at| {
            counters.observe(&charge, &Counter::from_state(&algorithm, state, Time(seen_at)).unwrap());
            counters.state(charge.key.name().as_bytes(), Time(30))
        };
        for (state, seen_at) in [(&[1, 90][..], 20), (&[1, 50], 10), (&[], 10)] {
            assert_eq!(state_after(state, seen_at), Some((RawCounterState::from_slice(&[1, 90]), Time(20))));
        }
        assert_eq!(state_after(&[1, 9], 25), None);
    }
}
