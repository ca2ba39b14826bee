//! Holds a count for each recent second in which something happened.

use std::{collections::VecDeque, ops::RangeInclusive};

/// Each entry is a second and its count. The oldest comes first.
#[derive(Default)]
pub struct SecondCounts(VecDeque<(u64, u64)>);

impl SecondCounts {
    pub fn add(&mut self, second: u64, count: u64) {
        match self.0.binary_search_by_key(&second, |&(second, _)| second) {
            Ok(index) => self.0[index].1 += count,
            Err(index) => self.0.insert(index, (second, count)),
        }
    }

    /// Forgets the seconds outside the range. Later ones exist only after the clock has been set back.
    pub fn retain(&mut self, seconds: &RangeInclusive<u64>) {
        while self.0.pop_front_if(|(second, _)| *second < *seconds.start()).is_some() {}
        while self.0.pop_back_if(|(second, _)| *second > *seconds.end()).is_some() {}
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn within(&self, seconds: RangeInclusive<u64>) -> impl DoubleEndedIterator<Item = (u64, u64)> {
        self.0.iter().copied().filter(move |(second, _)| seconds.contains(second))
    }

    pub fn sum(&self, seconds: RangeInclusive<u64>) -> u64 {
        self.within(seconds).map(|(_, count)| count).sum()
    }
}
