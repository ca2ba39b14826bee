//! The memory store keeps a bounded number of counters in this process, for a single instance.

mod admin;
mod balances;
pub mod outbox;
mod override_list;
mod stored_counters;

use std::{
    future,
    hash::BuildHasher,
    num::NonZeroUsize,
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::{HashMap, fast::RandomState};
use parking_lot::{Mutex, MutexGuard};
use smallvec::SmallVec;

use crate::{
    limit::{
        Algorithm, Clock, ConcurrencyLimit, Counter, ExpiringCounterState, ExpiringFlag, Kind, RawCounterState, Time,
    },
    log_throttle::LogThrottle,
    store::{
        Charge, ChargePlan, ChargeReceipts, CounterReadings, Key, RedeemedTicket, Store, StoreError, StoreFuture,
        TicketRenewal, TicketRenewalFn,
        expiring_map::ExpiringMap,
        ready_store_future,
        transaction::{self, ReindexedSlice},
    },
};

/// More shards mean less lock contention between workers, and shorter pauses to rehash.
const MAX_SHARDS: usize = 64;
/// A shard is one separately locked part of the memory store. Large shards fill evenly, so none evicts keys while the
/// store as a whole is far from full.
const MIN_KEYS_PER_SHARD: usize = 8192;
/// Each table in a shard other than the main counter table, such as the one for bans and captcha passes, holds a
/// quarter as many keys as the main table, but at least this many.
const MIN_AUXILIARY_TABLE_KEYS: usize = 4096;

type InlineVec<T> = SmallVec<[T; 4]>;

/// A shard has a separately bounded table for each kind of key, so that a flood of one kind evicts no other kind.
struct MemoryShard {
    counters: ExpiringMap<RawCounterState>,
    pinned_counters: ExpiringMap<RawCounterState>,
    bans_and_passes: ExpiringMap<RawCounterState>,
    tickets: ExpiringMap<ChargeReceipts>,
    get_and_set_values: ExpiringMap<Vec<u8>>,
    labels: ExpiringMap<Vec<u8>>,
    /// `pinned_counters` holds up to this many balances and markers of credits, besides its budgets.
    max_balances: usize,
}

impl MemoryShard {
    fn new(size: usize) -> Self {
        let side_table_size = (size / 4).max(MIN_AUXILIARY_TABLE_KEYS);
        Self {
            counters: ExpiringMap::new(size, report_live_key_eviction),
            pinned_counters: ExpiringMap::new(side_table_size, report_live_key_eviction),
            bans_and_passes: ExpiringMap::new(side_table_size, report_live_key_eviction),
            tickets: ExpiringMap::new(side_table_size, report_live_key_eviction),
            get_and_set_values: ExpiringMap::new(side_table_size, report_live_key_eviction),
            labels: ExpiringMap::new(side_table_size, || {}),
            max_balances: size,
        }
    }

    fn table_for(&mut self, charge: &Charge) -> &mut ExpiringMap<RawCounterState> {
        if charge.is_eviction_exempt || charge.algorithm.kind() == Kind::Balance {
            &mut self.pinned_counters
        } else {
            &mut self.counters
        }
    }
}

pub struct MemoryStore {
    shards: Box<[Mutex<MemoryShard>]>,
    hasher: RandomState,
    clock: Arc<dyn Clock>,
    /// Holds one list for each kind of [`OverrideList`](crate::store::OverrideList).
    overrides: [Mutex<override_list::MemoryOverrideList>; 2],
    documents: Mutex<HashMap<String, String>>,
}

impl MemoryStore {
    pub fn new(max_keys: NonZeroUsize, clock: Arc<dyn Clock>) -> Self {
        let shard_count = (max_keys.get() / MIN_KEYS_PER_SHARD).clamp(1, MAX_SHARDS);
        let shards = (0..shard_count).map(|_| Mutex::new(MemoryShard::new(max_keys.get() / shard_count))).collect();
        Self {
            shards,
            hasher: RandomState::default(),
            clock,
            overrides: Default::default(),
            documents: Mutex::default(),
        }
    }

    fn apply_sync(&self, charge_plan: &ChargePlan) -> Result<CounterReadings, StoreError> {
        let keys = charge_plan.charges.iter().map(|charge| &charge.key).chain(&charge_plan.ban_and_pass_keys);
        let shard_indices: InlineVec<usize> = keys.map(|key| self.shard_index(key)).collect();
        let (counter_shards, flag_shards) = shard_indices.split_at(charge_plan.charges.len());
        let mut locked = LockedShards::new(&self.shards, &shard_indices);
        // The clock is read under the locks, so that successive changes to a counter see times in order.
        let now = self.clock.now();
        let malformed = |key: &Key| StoreError::Malformed(key.name().into());

        let mut names = Vec::with_capacity(
            charge_plan.charges.iter().map(|charge| charge.key.name().len() + "@0123456789".len()).sum(),
        );
        let (mut name_ranges, mut counters, mut flags) = (InlineVec::new(), InlineVec::new(), Vec::new());
        for (charge, &shard_index) in charge_plan.charges.iter().zip(counter_shards) {
            let start = names.len();
            let time = charge.time_in_ended_window(now).unwrap_or(now);
            charge.key.write_stored_name(&mut names, charge.algorithm.window(time));
            let state = locked
                .shard(shard_index)
                .table_for(charge)
                .get_and_touch(&names[start..], now)
                .map_or(&[][..], |state| state);
            counters.push(Counter::from_state(&charge.algorithm, state, time).map_err(|_| malformed(&charge.key))?);
            name_ranges.push(start..names.len());
        }
        for (key, &shard_index) in charge_plan.ban_and_pass_keys.iter().zip(flag_shards) {
            let state = locked
                .shard(shard_index)
                .bans_and_passes
                .get_and_touch(key.name().as_bytes(), now)
                .map_or(&[][..], |state| state);
            flags.push(ExpiringFlag::from_state(state, now).map_err(|_| malformed(key))?);
        }

        let (passed, mut readings) = transaction::apply_charge_plan(
            charge_plan,
            ReindexedSlice::in_order(&mut counters),
            ReindexedSlice::in_order(&mut flags),
        );

        for (index, charge) in charge_plan.charges.iter().enumerate() {
            if locked.shard(counter_shards[index]).lacks_room_for(charge, &counters[index]) {
                if !charge.may_go_uncounted() {
                    return Ok(CounterReadings::from_elem(None, readings.len()));
                }
                readings[index] = None;
            }
        }
        for (index, name_range) in name_ranges.into_iter().enumerate().filter(|&(index, _)| readings[index].is_some()) {
            let (charge, counter) = (&charge_plan.charges[index], &counters[index]);
            if let Some(ExpiringCounterState { state, .. }) = counter.changed_state() {
                if charge.algorithm.kind() == Kind::Balance {
                    locked.shard(counter_shards[index]).store_balance(&names[name_range], state, now);
                    continue;
                }
                let is_evicted_last = counter.remaining() == 0 || !charge.algorithm.retention().is_zero();
                let table = locked.shard(counter_shards[index]).table_for(charge);
                table.insert(&names[name_range], state, counter.kept_until(), is_evicted_last, now);
            }
        }
        for ((key, flag), &shard_index) in charge_plan.ban_and_pass_keys.iter().zip(&flags).zip(flag_shards) {
            if let Some(ExpiringCounterState { state, expires_at }) = flag.changed_state() {
                locked.shard(shard_index).bans_and_passes.insert(
                    key.name().as_bytes(),
                    state,
                    expires_at,
                    expires_at == Time::NEVER,
                    now,
                );
            }
        }
        drop(locked);
        if passed {
            self.issue_ticket(charge_plan, &readings, now);
        }
        Ok(readings)
    }

    fn issue_ticket(&self, charge_plan: &ChargePlan, readings: &CounterReadings, now: Time) {
        let Some((key, lifetime)) = &charge_plan.ticket_key_and_lifetime else {
            return;
        };
        let tickets = &mut self.shards[self.shard_index(key)].lock().tickets;
        tickets.insert(key.name().as_bytes(), charge_plan.receipts(readings, now), now + *lifetime, false, now);
    }

    fn redeem_sync(&self, ticket: &Key) -> Option<ChargeReceipts> {
        self.shards[self.shard_index(ticket)].lock().tickets.take(ticket.name().as_bytes(), self.clock.now())
    }

    fn renew_sync(&self, ticket: &Key, renewal_for: TicketRenewalFn<'_>) -> Result<bool, StoreError> {
        let (name, shard_index) = (ticket.name().as_bytes(), self.shard_index(ticket));
        let Some(TicketRenewal { lifetime, concurrency_slots: slots }) =
            self.shards[shard_index].lock().tickets.get_and_touch(name, self.clock.now()).map(renewal_for)
        else {
            return Ok(false);
        };
        let shard_indices: InlineVec<usize> =
            slots.iter().map(|(key, ..)| self.shard_index(key)).chain([shard_index]).collect();
        let mut locked = LockedShards::new(&self.shards, &shard_indices);
        let now = self.clock.now();
        // The ticket is looked up again, because its request's outcome may have removed it while no lock was held.
        let Some(receipts) = locked.shard(shard_index).tickets.take(name, now) else {
            return Ok(false);
        };
        for ((key, amount, expire_after), &shard_index) in slots.into_iter().zip(&shard_indices) {
            let table = &mut locked.shard(shard_index).counters;
            let state = table.get_and_touch(key.name().as_bytes(), now).map_or(&[][..], |state| state);
            let mut counter =
                Counter::from_state(&Algorithm::Concurrent(ConcurrencyLimit::unlimited(expire_after)), state, now)
                    .map_err(|_| StoreError::Malformed(key.name().into()))?;
            counter.refund(amount, receipts.slots_renewed_at);
            counter.charge(amount);
            if let Some(ExpiringCounterState { state, expires_at }) = counter.changed_state() {
                table.insert(key.name().as_bytes(), state, expires_at, true, now);
            }
        }
        locked.shard(shard_index).tickets.insert(
            name,
            ChargeReceipts { slots_renewed_at: now, ..receipts },
            now + lifetime,
            false,
            now,
        );
        Ok(true)
    }

    fn shard_index(&self, key: &Key) -> usize {
        let [low_byte, next_byte, ..] = self.hasher.hash_one(key.name()).to_le_bytes();
        usize::from(u16::from_le_bytes([low_byte, next_byte])) % self.shards.len()
    }
}

impl Store for MemoryStore {
    fn apply<'a>(&'a self, charge_plan: &'a Arc<ChargePlan>, _deadline: Instant) -> StoreFuture<'a, CounterReadings> {
        Box::pin(future::ready(self.apply_sync(charge_plan)))
    }

    fn redeem_ticket(&self, ticket: Key, _deadline: Instant) -> StoreFuture<'_, Vec<RedeemedTicket<'_>>> {
        let redeemed = self.redeem_sync(&ticket).map(|receipts| RedeemedTicket { receipts, store: self });
        ready_store_future(redeemed.into_iter().collect())
    }

    fn renew_ticket<'a>(
        &'a self,
        ticket: &'a Key,
        renewal_for: TicketRenewalFn<'a>,
        _deadline: Instant,
    ) -> StoreFuture<'a, bool> {
        Box::pin(future::ready(self.renew_sync(ticket, renewal_for)))
    }

    fn get_and_set<'a>(
        &'a self,
        key: &'a Key,
        value: &'a [u8],
        lifetime: Duration,
        _deadline: Instant,
    ) -> StoreFuture<'a, Option<Vec<u8>>> {
        let (values, now) = (&mut self.shards[self.shard_index(key)].lock().get_and_set_values, self.clock.now());
        ready_store_future(values.replace(key.name().as_bytes(), value.into(), now + lifetime, now))
    }
}

/// Holds the locks of the shards that one operation touches. Locking in ascending order prevents deadlocks.
struct LockedShards<'a> {
    indices: InlineVec<usize>,
    guards: InlineVec<MutexGuard<'a, MemoryShard>>,
}

impl<'a> LockedShards<'a> {
    fn new(shards: &'a [Mutex<MemoryShard>], shard_indices: &[usize]) -> Self {
        let mut shard_indices = InlineVec::from_slice(shard_indices);
        shard_indices.sort_unstable();
        shard_indices.dedup();
        Self {
            guards: shard_indices.iter().map(|&shard_index| shards[shard_index].lock()).collect(),
            indices: shard_indices,
        }
    }

    fn shard(&mut self, shard_index: usize) -> &mut MemoryShard {
        &mut self.guards[self.indices.partition_point(|&locked| locked < shard_index)]
    }
}

/// Counts the eviction of a key that had not expired, and logs a throttled warning.
pub fn report_live_key_eviction() {
    static LOG: LogThrottle = LogThrottle::every_ten_seconds();
    metrics::counter!("tidegate_memory_evictions_total").increment(1);
    if let Some(suppressed) = LOG.should_log() {
        tracing::warn!(suppressed, "the memory store is full and forgot a live key; raise --max-keys");
    }
}
