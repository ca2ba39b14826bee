//! `distinct`: at most the limit of different values in any span of one period.
//!
//! State: `[time, value, time, value, …]`, each value's latest use, oldest first. A charge's cost
//! is the fingerprint of its value. The log keeps one entry more than the limit, which is all that
//! counted attempts need to show that it was passed.

use std::time::Duration;

use super::{Malformed, State, Time, counter::Meter};

/// Each decision reads the whole log.
pub const MAX_DISTINCT: u64 = 1000;

#[derive(Debug)]
pub struct Distinct {
    kept: usize,
    period: Duration,
    now: Time,
    log: Vec<(Time, u64)>,
}

impl Distinct {
    pub fn open(limit: u64, period: Duration, state: &[u64], now: Time) -> Result<Self, Malformed> {
        let (pairs, []) = state.as_chunks() else {
            return Err(Malformed);
        };
        let kept = usize::try_from(limit + 1).unwrap_or(usize::MAX);
        let newest = pairs[pairs.len().saturating_sub(kept)..].iter().map(|&[at, value]| (Time(at), value));
        Ok(Self { kept, period, now, log: newest.skip_while(|&(at, _)| at + period <= now).collect() })
    }

    fn position(&self, value: u64) -> Option<usize> {
        self.log.iter().position(|&(_, known)| known == value)
    }

    /// When at most `level` of `entries` will be left.
    fn thinned_to<'l>(&self, entries: impl DoubleEndedIterator<Item = &'l (Time, u64)>, level: u64) -> Time {
        let last_to_leave = entries.rev().nth(usize::try_from(level).unwrap_or(usize::MAX));
        last_to_leave.map_or(self.now, |&(at, _)| at + self.period)
    }
}

impl Meter for Distinct {
    fn used(&self) -> u64 {
        self.log.len() as u64
    }

    fn needs(&self, value: u64) -> u64 {
        self.position(value).is_none().into()
    }

    fn room_at(&self, value: u64, capacity: u64) -> Option<Time> {
        Some(self.thinned_to(self.log.iter().filter(|&&(_, other)| other != value), capacity.checked_sub(1)?))
    }

    fn charge(&mut self, value: u64) {
        let at = self.log.last().map_or(self.now, |&(last, _)| last.max(self.now));
        if let Some(leaving) = self.position(value).or((self.log.len() == self.kept).then_some(0)) {
            self.log.remove(leaving);
        }
        self.log.push((at, value));
    }

    fn give_back(&mut self, amount: u64) {
        self.log.truncate(self.log.len() - usize::try_from(amount).unwrap_or(0));
    }

    /// A value that has been used again since stays.
    fn refund(&mut self, value: u64, charged: Time) -> bool {
        let entry = self.position(value).filter(|&index| self.log[index].0 == charged);
        entry.map(|index| self.log.remove(index)).is_some()
    }

    fn falls_to(&self, level: u64) -> Time {
        self.thinned_to(self.log.iter(), level)
    }

    fn state(&self) -> State {
        self.log.iter().flat_map(|&(at, value)| [at.0, value]).collect()
    }
}
