//! Holds the events that the database does not have yet, within a bound in bytes.
//!
//! With Redis, events wait in one stream for each shard of the OTP queues. They wait in memory with the memory store,
//! and so do refusals while Redis is down.

mod redis;

use std::{
    collections::VecDeque,
    error::Error,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
};

use parking_lot::Mutex;
use tidegate_engine::log_throttle::LogThrottle;

pub use self::redis::{Lease, RedisBacklogShard, StreamPage, shard_keys};

/// Stored keys depend on this number, also those of the queues of one-time codes, so it must never change.
pub const SHARD_COUNT: usize = 16;
/// An entry takes about this many bytes beyond its own length. `record_event.lua` has the same number.
const ENTRY_OVERHEAD: u64 = 32;
/// The backlog may take one part in this many of Redis's `maxmemory`.
const REDIS_MEMORY_DIVISOR: u64 = 4;

/// Holds what all threads of an instance know of the backlog.
pub struct Backlog {
    configured_max_bytes: u64,
    /// This is the configured bound, lowered to suit Redis's memory.
    max_bytes: AtomicU64,
    last_seen_bytes_by_shard: [AtomicU64; SHARD_COUNT],
    is_redis_up: AtomicBool,
    memory: Mutex<VecDeque<Vec<u8>>>,
    memory_bytes: AtomicU64,
}

impl Backlog {
    pub fn new(max_bytes: u64) -> Self {
        Self {
            configured_max_bytes: max_bytes,
            max_bytes: max_bytes.into(),
            last_seen_bytes_by_shard: Default::default(),
            is_redis_up: true.into(),
            memory: Mutex::default(),
            memory_bytes: 0.into(),
        }
    }

    pub fn max_bytes(&self) -> u64 {
        self.max_bytes.load(Relaxed)
    }

    pub fn max_shard_bytes(&self) -> u32 {
        (self.max_bytes() / SHARD_COUNT as u64).try_into().unwrap_or(u32::MAX)
    }

    /// `maxmemory` is 0 if Redis has no limit, or hides it.
    pub fn fit_to_redis_memory(&self, maxmemory: u64) {
        let share = if maxmemory == 0 { u64::MAX } else { maxmemory / REDIS_MEMORY_DIVISOR };
        self.max_bytes.store(share.min(self.configured_max_bytes), Relaxed);
    }

    pub fn redis_bytes(&self) -> u64 {
        self.last_seen_bytes_by_shard.iter().map(|bytes| bytes.load(Relaxed)).sum()
    }

    pub fn memory_bytes(&self) -> u64 {
        self.memory_bytes.load(Relaxed)
    }

    pub fn is_redis_up(&self) -> bool {
        self.is_redis_up.load(Relaxed)
    }

    pub fn set_redis_up(&self, is_up: bool) {
        self.is_redis_up.store(is_up, Relaxed);
    }

    /// Returns whether to record a thread's refusal with this sequence number.
    pub fn samples_in_refusal(&self, sequence: u64, goes_to_redis: bool) -> bool {
        let bytes = if goes_to_redis { self.redis_bytes() } else { self.memory_bytes() };
        refusal_sampling_interval(bytes, self.max_bytes()).is_some_and(|interval| sequence.is_multiple_of(interval))
    }

    pub fn append_in_memory(&self, mut entry: Vec<u8>) {
        entry.shrink_to_fit();
        let mut memory = self.memory.lock();
        if self.memory_bytes() + entry_size(&entry) > self.max_bytes() {
            return LossReason::BacklogFull.count(1);
        }
        self.memory_bytes.fetch_add(entry_size(&entry), Relaxed);
        memory.push_back(entry);
    }

    /// Removes the oldest entries from memory. They count toward the bound until [`Self::release_memory`].
    pub fn take_from_memory(&self, max_count: usize) -> Vec<Vec<u8>> {
        let mut memory = self.memory.lock();
        let count = memory.len().min(max_count);
        memory.drain(..count).collect()
    }

    pub fn release_memory(&self, written: &[Vec<u8>]) {
        self.memory_bytes.fetch_sub(written.iter().map(|entry| entry_size(entry)).sum(), Relaxed);
    }
}

fn entry_size(entry: &[u8]) -> u64 {
    entry.len() as u64 + ENTRY_OVERHEAD
}

/// Refusals may fill this much of a backlog. The rest is kept for the events of messages.
fn max_bytes_for_refusals(max_bytes: u64) -> u64 {
    max_bytes / 4 * 3
}

/// Returns N if one refusal in N is recorded, or `None` if none is. N is 1 until the backlog is half full, and then
/// doubles in ten steps.
fn refusal_sampling_interval(bytes: u64, max_bytes: u64) -> Option<u64> {
    let (start, end) = (max_bytes / 2, max_bytes_for_refusals(max_bytes));
    (bytes < end).then(|| bytes.checked_sub(start).map_or(1, |excess| 2 << (excess * 10 / (end - start))))
}

/// Says why an event is missing from the record.
#[derive(Clone, Copy)]
pub enum LossReason {
    Sampled,
    BacklogFull,
    /// The database refused the row, or the entry could not be decoded.
    Rejected,
}

impl LossReason {
    pub const ALL: [Self; 3] = [Self::Sampled, Self::BacklogFull, Self::Rejected];

    pub fn count(self, events: u64) {
        self.count_with_cause(events, None);
    }

    /// Adds to the metric, and logs the loss now and then.
    pub fn count_with_cause(self, events: u64, cause: Option<&dyn Error>) {
        static LOGS: [LogThrottle; 3] = [const { LogThrottle::every_ten_seconds() }; 3];
        let (reason, message) = match self {
            Self::Sampled => ("sampled", "the record's backlog is over half full, so refusals are being sampled"),
            Self::BacklogFull => ("backlog_full", "the record's backlog is full, so events are being lost"),
            Self::Rejected => ("rejected", "the record has skipped an event that it could not store"),
        };
        metrics::counter!("tidegate_record_dropped_total", "reason" => reason).increment(events);
        if events > 0 && LOGS[self as usize].should_log().is_some() {
            tracing::warn!(error = cause.map(tracing::field::display), "{message}");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn refusals_are_sampled_from_half_of_the_bound_and_stop_at_three_quarters() {
        let intervals = [0, 499, 500, 525, 749, 750, 2000].map(|bytes| refusal_sampling_interval(bytes, 1000));
        assert_eq!(intervals, [Some(1), Some(1), Some(2), Some(4), Some(1024), None, None]);
        assert_eq!(refusal_sampling_interval(0, 0), None);
    }
}
