//! Packs decisions into one call of the script. `lua/batch.lua` describes the arguments.

use std::{collections::hash_map::Entry, sync::Arc, time::Instant};

use foldhash::{HashMap, HashMapExt};
use rmp::encode::ByteBuf;
use tokio::sync::oneshot;

use super::{clock::StoreClock, keyspace::Keyspace};
use crate::{
    limit::{Algorithm, Time, Window, micros},
    store::{Charge, Effect, Key, Mode, Plan, Readings, StoreError},
};

pub struct Job {
    pub plan: Arc<Plan>,
    pub deadline: Instant,
    pub reply: oneshot::Sender<Result<Readings, StoreError>>,
}

pub struct Batch<'j> {
    pub jobs: &'j [Job],
    /// Each key once, with the index of its limit.
    pub keys: Vec<(&'j Key, usize)>,
    /// Each algorithm once, with its window if it has one.
    pub limits: Vec<(&'j Algorithm, Option<Window>)>,
    /// For each charge of each job in turn, the index of its key.
    pub slots: Vec<usize>,
}

impl<'j> Batch<'j> {
    /// These keep a script to about a millisecond. One plan is never split, whatever its size.
    pub const MAX_DECISIONS: usize = 512;
    const MAX_KEYS: usize = 512;
    const MAX_CHARGES: usize = 2048;

    /// The longest run of jobs, from the first, that makes one batch at the time `now`.
    pub fn of(jobs: &'j [Job], now: Time) -> Self {
        let mut batch = Self { jobs: &[], keys: Vec::new(), limits: Vec::new(), slots: Vec::new() };
        let mut slot_of = HashMap::with_capacity(jobs.len());
        for (index, job) in jobs.iter().enumerate() {
            let charges = &job.plan.charges;
            let full = batch.keys.len() + charges.len() > Self::MAX_KEYS
                || batch.slots.len() + charges.len() > Self::MAX_CHARGES;
            if (index > 0 && full) || !batch.add(charges, &mut slot_of, now) {
                break;
            }
            batch.jobs = &jobs[..=index];
        }
        batch
    }

    /// Adds all of the charges or none. The script opens each key under one limit, so a key whose
    /// limit has just been reloaded waits for the next batch.
    fn add(&mut self, charges: &'j [Charge], slot_of: &mut HashMap<&'j Key, usize>, now: Time) -> bool {
        let (keys_before, slots_before) = (self.keys.len(), self.slots.len());
        for charge in charges {
            let limit = self.limit_index(&charge.algorithm, now);
            let slot = match slot_of.entry(&charge.key) {
                Entry::Occupied(known) => *known.get(),
                Entry::Vacant(new) => {
                    self.keys.push((&charge.key, limit));
                    *new.insert(self.keys.len() - 1)
                }
            };
            if self.keys[slot].1 != limit {
                self.keys.truncate(keys_before);
                self.slots.truncate(slots_before);
                return false;
            }
            self.slots.push(slot);
        }
        true
    }

    fn limit_index(&mut self, algorithm: &'j Algorithm, now: Time) -> usize {
        self.limits.iter().position(|&(known, _)| known == algorithm).unwrap_or_else(|| {
            self.limits.push((algorithm, algorithm.window(now)));
            self.limits.len() - 1
        })
    }

    /// Appends the key count, the keys and the arguments of an `EVAL`.
    pub fn encode(&self, command: &mut redis::Cmd, keyspace: &Keyspace, clock: &StoreClock, given_time: Option<Time>) {
        command.arg(self.keys.len());
        let mut name = Vec::new();
        for &(key, limit) in &self.keys {
            name.clear();
            keyspace.write(&mut name, key, self.limits[limit].1);
            command.arg(name.as_slice());
        }

        let mut packed = Packer(ByteBuf::with_capacity(64 + 16 * self.slots.len()));
        let valid = self.limits.iter().filter_map(|&(_, window)| window).fold(Window::ALWAYS, Window::intersection);
        packed.list(&[given_time.unwrap_or_default().0, valid.start.0, valid.end.0.min(1 << 53)]);
        self.encode_limits(&mut packed);
        packed.begin_list(self.keys.len());
        for &(_, limit) in &self.keys {
            packed.index(limit);
        }
        self.encode_decisions(&mut packed, clock);
        command.arg(packed.0.as_slice());
    }

    fn encode_limits(&self, packed: &mut Packer) {
        packed.begin_list(self.limits.len());
        for &(algorithm, window) in &self.limits {
            let capacity = algorithm.capacity();
            match *algorithm {
                Algorithm::Fixed { .. } => packed.list(&[1, capacity, window.map_or(0, |window| window.end.0)]),
                Algorithm::Sliding { period, .. } => packed.list(&[2, capacity, micros(period)]),
                Algorithm::Rate { limit, period, .. } => packed.list(&[3, capacity, micros(period), limit]),
            }
        }
    }

    fn encode_decisions(&self, packed: &mut Packer, clock: &StoreClock) {
        packed.begin_list(3 * (self.jobs.len() + self.slots.len()));
        let mut slots = self.slots.iter();
        for job in self.jobs {
            packed.number(clock.deadline(job.deadline).0);
            packed.number(match job.plan.mode {
                Mode::Decide => 1,
                Mode::Refused => 2,
                Mode::DryRun => 3,
            });
            packed.number(job.plan.charges.len() as u64);
            for (charge, &slot) in job.plan.charges.iter().zip(&mut slots) {
                packed.index(slot);
                packed.number(charge.cost);
                packed.number(match (charge.effect, charge.enforced) {
                    (Effect::Charge, true) => 1,
                    (Effect::Attempt, true) => 2,
                    (Effect::Charge, false) => 3,
                    (Effect::Attempt, false) => 4,
                    (Effect::GiveBack, _) => 5,
                });
            }
        }
    }
}

/// Writes MessagePack, which Redis turns into Lua tables in C.
struct Packer(ByteBuf);

impl Packer {
    fn number(&mut self, number: u64) {
        rmp::encode::write_uint(&mut self.0, number).ok();
    }

    /// Lua counts from 1.
    fn index(&mut self, index: usize) {
        self.number(index as u64 + 1);
    }

    fn begin_list(&mut self, length: usize) {
        rmp::encode::write_array_len(&mut self.0, u32::try_from(length).unwrap_or(u32::MAX)).ok();
    }

    fn list(&mut self, numbers: &[u64]) {
        self.begin_list(numbers.len());
        for &number in numbers {
            self.number(number);
        }
    }
}
