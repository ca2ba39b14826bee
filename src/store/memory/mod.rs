//! The store for one instance: counters in this process, up to a bound.

mod table;

use std::{future, hash::BuildHasher, num::NonZeroUsize, sync::Arc, time::Instant};

use foldhash::fast::RandomState;
use parking_lot::{Mutex, MutexGuard};
use smallvec::SmallVec;

use self::table::Table;
use super::{Applying, Plan, Readings, Store, StoreError, transaction};
use crate::limit::{Clock, Counter};

/// Many tables keep workers apart and each rehash short.
const MAX_TABLES: usize = 64;
/// Large tables fill evenly, so that none evicts while the store is far from its bound.
const MIN_TABLE_SIZE: usize = 8192;

type Few<T> = SmallVec<[T; 4]>;

pub struct MemoryStore {
    tables: Box<[Mutex<Table>]>,
    hasher: RandomState,
    clock: Arc<dyn Clock>,
}

impl MemoryStore {
    pub fn new(max_keys: NonZeroUsize, clock: Arc<dyn Clock>) -> Self {
        let count = (max_keys.get() / MIN_TABLE_SIZE).clamp(1, MAX_TABLES);
        let tables = (0..count).map(|_| Mutex::new(Table::new(max_keys.get() / count))).collect();
        Self { tables, hasher: RandomState::default(), clock }
    }

    pub(super) fn apply_now(&self, plan: &Plan) -> Result<Readings, StoreError> {
        let homes: Few<usize> = plan.charges.iter().map(|charge| self.home(charge.key.name())).collect();
        let mut locked = Locked::new(&self.tables, &homes);
        // Read under the locks, so that counters see time in the order of their changes.
        let now = self.clock.now();

        let mut names = Few::new();
        let mut counters = Few::new();
        for (charge, &home) in plan.charges.iter().zip(&homes) {
            let mut name = Vec::with_capacity(charge.key.name().len() + "@0123456789".len());
            charge.key.write_to(&mut name, charge.algorithm.window(now));
            let counter = Counter::open(&charge.algorithm, locked.table(home).read(&name, now), now);
            counters.push(counter.map_err(|_| StoreError::Malformed(charge.key.name().into()))?);
            names.push(name);
        }

        let (_, readings) = transaction::run(plan, &mut counters, |index| index);

        for ((name, counter), &home) in names.into_iter().zip(&counters).zip(&homes) {
            if let Some(record) = counter.record() {
                locked.table(home).write(name, record, counter.remaining() == 0, now);
            }
        }
        Ok(readings)
    }

    fn home(&self, name: &str) -> usize {
        let [low_byte, next_byte, ..] = self.hasher.hash_one(name).to_le_bytes();
        usize::from(u16::from_le_bytes([low_byte, next_byte])) % self.tables.len()
    }
}

impl Store for MemoryStore {
    fn apply<'a>(&'a self, plan: &'a Arc<Plan>, _deadline: Instant) -> Applying<'a> {
        Box::pin(future::ready(self.apply_now(plan)))
    }
}

/// The tables that one plan touches. They are locked in ascending order, so plans cannot deadlock.
struct Locked<'a> {
    homes: Few<usize>,
    guards: Few<MutexGuard<'a, Table>>,
}

impl<'a> Locked<'a> {
    fn new(tables: &'a [Mutex<Table>], homes: &[usize]) -> Self {
        let mut homes = Few::from_slice(homes);
        homes.sort_unstable();
        homes.dedup();
        Self { guards: homes.iter().map(|&home| tables[home].lock()).collect(), homes }
    }

    fn table(&mut self, home: usize) -> &mut Table {
        &mut self.guards[self.homes.partition_point(|&locked| locked < home)]
    }
}
