//! The `distinct` kind of limit: any span of one period holds at most `amount` different values.
//!
//! The state is `[time, value, uses, …]`, ordered by each value's latest use with the oldest first. A charge's cost is
//! the fingerprint of its value. The log holds at most `amount + 1` entries, which is enough to show that refused
//! attempts have exceeded the limit.

use std::{num::NonZeroU32, time::Duration};

use smallvec::smallvec;

use crate::limit::{
    CountedQuantity, LimitParameter, LimitReader, LuaLimitArguments, MalformedCounterState, OutageChargeRefundMethod,
    RawCounterState, RedisEncoding, Time, UNLIMITED,
    kind_traits::{KindCounter, LimitKind},
    whole_micros,
};

/// A `distinct` limit's amount is capped because every decision reads the whole list of values seen.
const MAX_DISTINCT_VALUES: u64 = 1000;
/// This placeholder stands for a value that another instance may have counted. No real fingerprint is 0.
const UNKNOWN_VALUE_FINGERPRINT: u64 = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DistinctLimit {
    pub amount: u64,
    pub period: Duration,
}

impl LimitKind for DistinctLimit {
    type Counter = DistinctCounter;

    const POLICY_KEY: &str = "distinct";
    const PARAMETERS: &[LimitParameter] = &[];
    const COUNTED_QUANTITY: CountedQuantity = CountedQuantity::DistinctValues;

    fn read<R: LimitReader>(reader: &mut R) -> Result<Self, R::Error> {
        let (amount, period) = reader.value_as_quota()?;
        if amount > MAX_DISTINCT_VALUES && amount != UNLIMITED {
            let message = format!("`distinct` remembers at most {MAX_DISTINCT_VALUES} values for each key");
            return Err(reader.error(None, &message, "shorten the period, or count requests with `sliding`"));
        }
        Ok(Self { amount, period: period.duration() })
    }

    fn amount(&self) -> u64 {
        self.amount
    }

    fn set_amount(&mut self, amount: u64) {
        self.amount = if amount == UNLIMITED { amount } else { amount.min(MAX_DISTINCT_VALUES) };
    }

    fn capacity(&self) -> u64 {
        self.amount
    }

    fn counter_from_state(&self, state: &[u64], now: Time) -> Result<DistinctCounter, MalformedCounterState> {
        let (entries, []) = state.as_chunks() else {
            return Err(MalformedCounterState);
        };
        let max_entries = usize::try_from(self.amount.min(MAX_DISTINCT_VALUES) + 1).unwrap_or(usize::MAX);
        let newest = entries[entries.len().saturating_sub(max_entries)..].iter();
        let newest = newest.map(|&[at, value, uses]| SeenDistinctValue {
            seen_at: Time(at),
            fingerprint: value,
            unrefunded_charges: uses,
        });
        let log = newest.skip_while(|entry| entry.seen_at + self.period <= now).collect();
        Ok(DistinctCounter { max_entries, period: self.period, now, seen_values: log })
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

    fn outage_charge_refund_method(&self, _charged_at: Time, _now: Time) -> OutageChargeRefundMethod {
        OutageChargeRefundMethod::Refund
    }

    /// The limit is left as it is, because no list of values is long enough. A replay counts the values itself.
    fn for_peak_measurement(&self) -> Self {
        *self
    }

    #[cfg(test)]
    fn from_random(numbers: crate::limit::RandomLimitNumbers) -> Self {
        Self { amount: numbers.amount % 6, period: numbers.period }
    }
}

#[derive(Clone, Copy, Debug)]
struct SeenDistinctValue {
    seen_at: Time,
    fingerprint: u64,
    /// This counts the value's charges that have not been refunded. Refunding the last one removes the entry.
    unrefunded_charges: u64,
}

impl SeenDistinctValue {
    fn merge(&mut self, same_value: Self) {
        self.seen_at = self.seen_at.max(same_value.seen_at);
        self.unrefunded_charges = self.unrefunded_charges.saturating_add(same_value.unrefunded_charges);
    }
}

#[derive(Debug)]
pub struct DistinctCounter {
    max_entries: usize,
    period: Duration,
    now: Time,
    seen_values: Vec<SeenDistinctValue>,
}

impl DistinctCounter {
    fn index_of_fingerprint(&self, value: u64) -> Option<usize> {
        self.seen_values.iter().position(|entry| entry.fingerprint == value)
    }

    /// Returns the time when enough of `entries` will have expired that at most `level` of them remain.
    fn time_when_entries_fall_to<'l>(
        &self,
        entries: impl DoubleEndedIterator<Item = &'l SeenDistinctValue>,
        level: u64,
    ) -> Time {
        let last_to_expire = entries.rev().nth(usize::try_from(level).unwrap_or(usize::MAX));
        last_to_expire.map_or(self.now, |entry| entry.seen_at + self.period)
    }
}

impl KindCounter for DistinctCounter {
    fn used(&self) -> u64 {
        self.seen_values.len() as u64
    }

    fn added_usage(&self, value: u64) -> u64 {
        self.index_of_fingerprint(value).is_none().into()
    }

    fn time_when_fits(&self, value: u64, capacity: u64) -> Option<Time> {
        Some(self.time_when_entries_fall_to(
            self.seen_values.iter().filter(|entry| entry.fingerprint != value),
            capacity.checked_sub(1)?,
        ))
    }

    fn charge(&mut self, value: u64) {
        let at = self.seen_values.last().map_or(self.now, |last| last.seen_at.max(self.now));
        let earlier_uses =
            self.index_of_fingerprint(value).map_or(0, |index| self.seen_values.remove(index).unrefunded_charges);
        if self.seen_values.len() == self.max_entries {
            self.seen_values.remove(0);
        }
        self.seen_values.push(SeenDistinctValue {
            seen_at: at,
            fingerprint: value,
            unrefunded_charges: earlier_uses + 1,
        });
    }

    fn credit(&mut self, amount: u64) {
        self.seen_values.truncate(self.seen_values.len() - usize::try_from(amount).unwrap_or(0));
    }

    fn refund(&mut self, value: u64, charged_at: Time) -> bool {
        let Some(index) = self.index_of_fingerprint(value).filter(|_| self.now < charged_at + self.period) else {
            return false;
        };
        if self.seen_values[index].unrefunded_charges > 1 {
            self.seen_values[index].unrefunded_charges -= 1;
        } else {
            self.seen_values.remove(index);
        }
        true
    }

    /// Each value that is new to this counter counts `multiplier` times, to estimate what other instances saw. The
    /// extra copies are placeholders, and are added only while there is room.
    fn merge(&mut self, other: &Self, multiplier: u64) {
        let mut new_entries = Vec::new();
        for &entry in &other.seen_values {
            match self.index_of_fingerprint(entry.fingerprint) {
                Some(index) => self.seen_values[index].merge(entry),
                None => new_entries.push(entry),
            }
        }
        self.seen_values.extend(&new_entries);
        let placeholders = new_entries.iter().flat_map(|&entry| {
            (1..multiplier).map(move |_| SeenDistinctValue { fingerprint: UNKNOWN_VALUE_FINGERPRINT, ..entry })
        });
        self.seen_values.extend(placeholders.take((self.max_entries - 1).saturating_sub(self.seen_values.len())));
        self.seen_values.sort_by_key(|entry| entry.seen_at);
        self.seen_values.drain(..self.seen_values.len().saturating_sub(self.max_entries));
    }

    fn costs_to_reproduce_usage(&self) -> Vec<u64> {
        self.seen_values.iter().map(|entry| entry.fingerprint).collect()
    }

    fn replace_fingerprint(&mut self, old: u64, new: u64) -> bool {
        let Some(index) = self.index_of_fingerprint(old) else {
            return false;
        };
        let renamed = SeenDistinctValue { fingerprint: new, ..self.seen_values.remove(index) };
        self.merge(&Self { seen_values: vec![renamed], ..*self }, 1);
        true
    }

    fn time_when_usage_falls_to(&self, level: u64) -> Time {
        self.time_when_entries_fall_to(self.seen_values.iter(), level)
    }

    fn to_state(&self) -> RawCounterState {
        self.seen_values
            .iter()
            .flat_map(|entry| [entry.seen_at.0, entry.fingerprint, entry.unrefunded_charges])
            .collect()
    }
}
