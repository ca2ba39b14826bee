//! The store for one instance: counters in this process, up to a bound.

mod upkeep;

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

use super::{
    Call, Charge, Key, Listed, Plan, Readings, Receipts, Redeemed, Renewal, Renewing, Store, StoreError, ready,
    table::Table,
    transaction::{self, View},
};
use crate::{
    limit::{Algorithm, Clock, Counter, Mark, Record, Slots, State, Time},
    throttle::Throttle,
};

/// Many shards keep workers apart and each rehash short.
const MAX_SHARDS: usize = 64;
/// Large shards fill evenly, so that none evicts while the store is far from its bound.
const MIN_SHARD_SIZE: usize = 8192;
/// Vital counters, marks and tickets each get a quarter of a shard's size again, and at least this.
const MIN_RESERVE: usize = 4096;

type Few<T> = SmallVec<[T; 4]>;

/// Each kind of key has a bound of its own, so that a flood of one evicts none of the others.
struct Shard {
    counters: Table<State>,
    vital: Table<State>,
    marks: Table<State>,
    tickets: Table<Receipts>,
    notes: Table<Vec<u8>>,
}

impl Shard {
    fn new(size: usize) -> Self {
        let reserve = (size / 4).max(MIN_RESERVE);
        Self {
            counters: Table::new(size, report_eviction),
            vital: Table::new(reserve, report_eviction),
            marks: Table::new(reserve, report_eviction),
            tickets: Table::new(reserve, report_eviction),
            notes: Table::new(reserve, report_eviction),
        }
    }

    fn table_for(&mut self, charge: &Charge) -> &mut Table<State> {
        if charge.vital { &mut self.vital } else { &mut self.counters }
    }
}

pub struct MemoryStore {
    shards: Box<[Mutex<Shard>]>,
    hasher: RandomState,
    clock: Arc<dyn Clock>,
    /// The operators' list, and its version.
    list: Mutex<(Vec<Listed>, Option<String>)>,
    documents: Mutex<HashMap<String, String>>,
}

impl MemoryStore {
    pub fn new(max_keys: NonZeroUsize, clock: Arc<dyn Clock>) -> Self {
        let count = (max_keys.get() / MIN_SHARD_SIZE).clamp(1, MAX_SHARDS);
        let shards = (0..count).map(|_| Mutex::new(Shard::new(max_keys.get() / count))).collect();
        Self { shards, hasher: RandomState::default(), clock, list: Mutex::default(), documents: Mutex::default() }
    }

    fn apply_now(&self, plan: &Plan) -> Result<Readings, StoreError> {
        let keys = plan.charges.iter().map(|charge| &charge.key).chain(&plan.marks);
        let homes: Few<usize> = keys.map(|key| self.home(key)).collect();
        let (counter_homes, mark_homes) = homes.split_at(plan.charges.len());
        let mut locked = Locked::new(&self.shards, &homes);
        // Read under the locks, so that counters see time in the order of their changes.
        let now = self.clock.now();
        let malformed = |key: &Key| StoreError::Malformed(key.name().into());

        let mut names =
            Vec::with_capacity(plan.charges.iter().map(|charge| charge.key.name().len() + "@0123456789".len()).sum());
        let (mut spans, mut counters, mut marks) = (Few::new(), Few::new(), Vec::new());
        for (charge, &home) in plan.charges.iter().zip(counter_homes) {
            let start = names.len();
            charge.key.write_to(&mut names, charge.algorithm.window(now));
            let state = locked.shard(home).table_for(charge).read(&names[start..], now).map_or(&[][..], |state| state);
            counters.push(Counter::open(&charge.algorithm, state, now).map_err(|_| malformed(&charge.key))?);
            spans.push(start..names.len());
        }
        for (key, &home) in plan.marks.iter().zip(mark_homes) {
            let state = locked.shard(home).marks.read(key.name().as_bytes(), now).map_or(&[][..], |state| state);
            marks.push(Mark::open(state, now).map_err(|_| malformed(key))?);
        }

        let (passed, readings) = transaction::run(plan, View::in_order(&mut counters), View::in_order(&mut marks));

        for (index, span) in spans.into_iter().enumerate() {
            if let Some(Record { state, expires }) = counters[index].record() {
                let table = locked.shard(counter_homes[index]).table_for(&plan.charges[index]);
                table.write(&names[span], state, expires, counters[index].remaining() == 0, now);
            }
        }
        for ((key, mark), &home) in plan.marks.iter().zip(&marks).zip(mark_homes) {
            if let Some(Record { state, expires }) = mark.record() {
                locked.shard(home).marks.write(key.name().as_bytes(), state, expires, expires == Time::NEVER, now);
            }
        }
        drop(locked);
        if passed {
            self.issue_ticket(plan, &readings, now);
        }
        Ok(readings)
    }

    fn issue_ticket(&self, plan: &Plan, readings: &Readings, now: Time) {
        let Some((key, lifetime)) = &plan.ticket else {
            return;
        };
        let tickets = &mut self.shards[self.home(key)].lock().tickets;
        tickets.write(key.name().as_bytes(), plan.receipts(readings, now), now + *lifetime, false, now);
    }

    fn redeem_now(&self, ticket: &Key) -> Option<Receipts> {
        self.shards[self.home(ticket)].lock().tickets.take(ticket.name().as_bytes(), self.clock.now())
    }

    fn renew_now(&self, ticket: &Key, terms: Renewing<'_>) -> Result<bool, StoreError> {
        let (name, home) = (ticket.name().as_bytes(), self.home(ticket));
        let Some(Renewal { lifetime, slots }) =
            self.shards[home].lock().tickets.read(name, self.clock.now()).map(terms)
        else {
            return Ok(false);
        };
        let homes: Few<usize> = slots.iter().map(|(key, ..)| self.home(key)).chain([home]).collect();
        let mut locked = Locked::new(&self.shards, &homes);
        let now = self.clock.now();
        // It may have been redeemed while no lock was held.
        let Some(receipts) = locked.shard(home).tickets.take(name, now) else {
            return Ok(false);
        };
        for ((key, amount, expire_after), &home) in slots.into_iter().zip(&homes) {
            let table = &mut locked.shard(home).counters;
            let state = table.read(key.name().as_bytes(), now).map_or(&[][..], |state| state);
            let mut counter = Counter::open(&Algorithm::Concurrent(Slots::unlimited(expire_after)), state, now)
                .map_err(|_| StoreError::Malformed(key.name().into()))?;
            counter.refund(amount, receipts.renewed);
            counter.charge(amount);
            if let Some(Record { state, expires }) = counter.record() {
                table.write(key.name().as_bytes(), state, expires, true, now);
            }
        }
        locked.shard(home).tickets.write(name, Receipts { renewed: now, ..receipts }, now + lifetime, false, now);
        Ok(true)
    }

    fn home(&self, key: &Key) -> usize {
        let [low_byte, next_byte, ..] = self.hasher.hash_one(key.name()).to_le_bytes();
        usize::from(u16::from_le_bytes([low_byte, next_byte])) % self.shards.len()
    }
}

impl Store for MemoryStore {
    fn apply<'a>(&'a self, plan: &'a Arc<Plan>, _deadline: Instant) -> Call<'a, Readings> {
        Box::pin(future::ready(self.apply_now(plan)))
    }

    fn redeem(&self, ticket: Key, _deadline: Instant) -> Call<'_, Vec<Redeemed<'_>>> {
        let redeemed = self.redeem_now(&ticket).map(|receipts| Redeemed { receipts, store: self });
        ready(redeemed.into_iter().collect())
    }

    fn renew<'a>(&'a self, ticket: &'a Key, terms: Renewing<'a>, _deadline: Instant) -> Call<'a, bool> {
        Box::pin(future::ready(self.renew_now(ticket, terms)))
    }

    fn swap<'a>(
        &'a self,
        key: &'a Key,
        note: &'a [u8],
        lifetime: Duration,
        _deadline: Instant,
    ) -> Call<'a, Option<Vec<u8>>> {
        let (notes, now) = (&mut self.shards[self.home(key)].lock().notes, self.clock.now());
        ready(notes.replace(key.name().as_bytes(), note.into(), now + lifetime, now))
    }
}

/// The shards that one plan touches. They are locked in ascending order, so plans cannot deadlock.
struct Locked<'a> {
    homes: Few<usize>,
    guards: Few<MutexGuard<'a, Shard>>,
}

impl<'a> Locked<'a> {
    fn new(shards: &'a [Mutex<Shard>], homes: &[usize]) -> Self {
        let mut homes = Few::from_slice(homes);
        homes.sort_unstable();
        homes.dedup();
        Self { guards: homes.iter().map(|&home| shards[home].lock()).collect(), homes }
    }

    fn shard(&mut self, home: usize) -> &mut Shard {
        &mut self.guards[self.homes.partition_point(|&locked| locked < home)]
    }
}

pub fn report_eviction() {
    static LOG: Throttle = Throttle::occasional();
    metrics::counter!("tidegate_memory_evictions_total").increment(1);
    if let Some(suppressed) = LOG.admit() {
        tracing::warn!(suppressed, "the memory store is full and forgot a live key; raise --max-keys");
    }
}
