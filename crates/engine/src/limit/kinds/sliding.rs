//! The `sliding` kind of limit: the costs in any span of one period never sum to more than the amount.
//!
//! The state is `[time, amount, time, amount, …]`, a log of charges with the oldest first. Up to a limit of 64, every
//! charge keeps its own time. Above 64, the charges in one 64th of a period share an entry, which has the time of the
//! latest. That keeps the log short, and capacity may return slightly late but never early.

use std::{num::NonZeroU32, time::Duration};

use smallvec::{SmallVec, smallvec};

use crate::limit::{
    CountedQuantity, LimitParameter, LimitReader, LuaLimitArguments, MAX_LIMIT_COUNT, MalformedCounterState,
    OutageChargeRefundMethod, RawCounterState, RedisEncoding, Time,
    kind_traits::{KindCounter, LimitKind},
    whole_micros,
};

const BUCKETS_PER_PERIOD: u64 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SlidingWindowLimit {
    pub amount: u64,
    pub period: Duration,
}

impl LimitKind for SlidingWindowLimit {
    type Counter = SlidingWindowCounter;

    const POLICY_KEY: &str = "sliding";
    const PARAMETERS: &[LimitParameter] = &[];
    const COUNTED_QUANTITY: CountedQuantity = CountedQuantity::Cost;

    fn read<R: LimitReader>(reader: &mut R) -> Result<Self, R::Error> {
        let (amount, period) = reader.value_as_quota()?;
        Ok(Self { amount, period: period.duration() })
    }

    fn amount(&self) -> u64 {
        self.amount
    }

    fn set_amount(&mut self, amount: u64) {
        self.amount = amount;
    }

    fn capacity(&self) -> u64 {
        self.amount
    }

    fn counter_from_state(&self, state: &[u64], now: Time) -> Result<SlidingWindowCounter, MalformedCounterState> {
        let (pairs, []) = state.as_chunks() else {
            return Err(MalformedCounterState);
        };
        let unexpired = &pairs[pairs.iter().take_while(|&&[at, _]| Time(at) + self.period <= now).count()..];
        // The log gets room for one more entry, so that the next charge can be added without reallocating.
        let mut log = SmallVec::<[SlidingLogEntry; 2]>::with_capacity(unexpired.len() + 1);
        log.extend(unexpired.iter().map(|&[at, amount]| SlidingLogEntry { charged_at: Time(at), amount }));
        let total = log.iter().try_fold(0, |sum, entry| entry.amount.checked_add(sum)).ok_or(MalformedCounterState)?;
        Ok(SlidingWindowCounter { capacity: self.amount, period: self.period, now, log, total })
    }

    fn lua_arguments(&self, _now: Time) -> LuaLimitArguments {
        smallvec![whole_micros(self.period)]
    }

    fn redis_encoding(&self) -> RedisEncoding {
        RedisEncoding::Log { period: self.period }
    }

    fn for_local_fallback(&self, _instances: NonZeroU32) -> Self {
        *self
    }

    /// Redis logs a charge made during an outage under the time when it was copied back, so a refund that looks it up
    /// by its original time would find no entry.
    fn outage_charge_refund_method(&self, charged_at: Time, now: Time) -> OutageChargeRefundMethod {
        if charged_at + self.period <= now {
            OutageChargeRefundMethod::Expired
        } else {
            OutageChargeRefundMethod::Credit
        }
    }

    fn for_peak_measurement(&self) -> Self {
        Self { amount: MAX_LIMIT_COUNT, ..*self }
    }

    #[cfg(test)]
    fn from_random(numbers: crate::limit::RandomLimitNumbers) -> Self {
        Self { amount: numbers.amount, period: numbers.period }
    }
}

#[derive(Clone, Copy, Debug)]
struct SlidingLogEntry {
    charged_at: Time,
    amount: u64,
}

#[derive(Debug)]
pub struct SlidingWindowCounter {
    capacity: u64,
    period: Duration,
    now: Time,
    log: SmallVec<[SlidingLogEntry; 2]>,
    total: u64,
}

impl SlidingWindowCounter {
    /// Subtracts up to `amount` from the oldest entry whose time `matches`, and returns whether any entry matched.
    pub fn subtract_from_oldest(&mut self, amount: u64, matches: impl Fn(Time) -> bool) -> bool {
        let Some(index) = self.log.iter().position(|entry| matches(entry.charged_at)) else {
            return false;
        };
        let taken = amount.min(self.log[index].amount);
        self.total -= taken;
        self.log[index].amount -= taken;
        if self.log[index].amount == 0 {
            self.log.remove(index);
        }
        true
    }

    /// Adds a cost at the time `at`, or at the latest entry's time if that is later.
    pub fn charge_at(&mut self, cost: u64, at: Time) {
        let mut newest = SlidingLogEntry { charged_at: at, amount: 0 };
        if let Some(&last) = self.log.last() {
            newest.charged_at = newest.charged_at.max(last.charged_at);
            let bucket_of = self.time_to_bucket_fn();
            if bucket_of(last.charged_at) == bucket_of(newest.charged_at) {
                self.log.pop();
                newest.amount = last.amount;
                self.total -= last.amount;
            }
        }
        let ceiling = self.recorded_total_ceiling();
        newest.amount = (newest.amount + cost).min(ceiling + 1);
        self.total += newest.amount;
        self.log.push(newest);
        while self.total - self.log[0].amount > ceiling {
            self.total -= self.log.remove(0).amount;
        }
    }

    /// Adds an entry at its place in time, which may be before other entries.
    pub fn insert(&mut self, amount: u64, at: Time) {
        let amount = amount.min(self.recorded_total_ceiling() + 1);
        let index = self.log.partition_point(|entry| entry.charged_at <= at);
        self.log.insert(index, SlidingLogEntry { charged_at: at, amount });
        self.total = self.total.saturating_add(amount);
    }

    /// Returns each entry's time and amount, with the oldest first.
    pub fn entries(&self) -> impl Iterator<Item = (Time, u64)> {
        self.log.iter().map(|entry| (entry.charged_at, entry.amount))
    }

    pub fn latest_time(&self) -> Option<Time> {
        self.log.last().map(|entry| entry.charged_at)
    }

    /// Refused attempts and reported costs can push the total past the capacity, and a later refund must not erase that
    /// excess. So it is dropped only where the log has no buckets, and would otherwise grow without bound.
    fn recorded_total_ceiling(&self) -> u64 {
        if self.capacity <= BUCKETS_PER_PERIOD { self.capacity } else { self.capacity.max(MAX_LIMIT_COUNT) }
    }

    /// Returns a function that maps a time to its bucket. Charges in the same bucket share a log entry.
    fn time_to_bucket_fn(&self) -> impl Fn(Time) -> u64 + use<> {
        let width =
            if self.capacity <= BUCKETS_PER_PERIOD { 1 } else { whole_micros(self.period) / BUCKETS_PER_PERIOD };
        move |at| at.0 / width
    }
}

impl KindCounter for SlidingWindowCounter {
    fn used(&self) -> u64 {
        self.total
    }

    fn charge(&mut self, cost: u64) {
        self.charge_at(cost, self.now);
    }

    fn credit(&mut self, mut amount: u64) {
        self.total -= amount;
        while amount > 0
            && let Some(newest) = self.log.last_mut()
        {
            let taken = amount.min(newest.amount);
            amount -= taken;
            newest.amount -= taken;
            if newest.amount == 0 {
                self.log.pop();
            }
        }
    }

    fn refund(&mut self, cost: u64, charged_at: Time) -> bool {
        let bucket_of = self.time_to_bucket_fn();
        self.subtract_from_oldest(cost, |at| bucket_of(at) == bucket_of(charged_at))
    }

    /// Inserts the other counter's charges under their original times, so merging does not postpone their expiry.
    fn merge(&mut self, other: &Self, multiplier: u64) {
        for (at, amount) in other.entries() {
            self.insert(amount.saturating_mul(multiplier), at);
        }
    }

    fn time_when_usage_falls_to(&self, level: u64) -> Time {
        let mut still_used = self.total;
        let last_to_expire = self.log.iter().find(|entry| {
            still_used -= entry.amount;
            still_used <= level
        });
        last_to_expire.map_or(self.now, |entry| entry.charged_at + self.period)
    }

    fn to_state(&self) -> RawCounterState {
        self.log.iter().flat_map(|entry| [entry.charged_at.0, entry.amount]).collect()
    }
}
