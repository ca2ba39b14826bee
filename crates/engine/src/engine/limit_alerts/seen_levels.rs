//! Remembers the alert levels that this instance has queued, so that it queues each only once.
//!
//! Once a counter has reached a level, every later decision asks about that level. Those questions take no lock.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use foldhash::HashMap;
use parking_lot::Mutex;

/// The record is cleared at this size. Forgetting a level costs only an extra store call, which finds that its alert
/// was already raised.
const MAX_SEEN_ALERT_LEVELS: usize = 100_000;
const RECENT_LEVEL_SLOTS: usize = 256;

pub struct SeenAlertLevels {
    /// Maps the hash of each level to whether this instance saw usage cross that level.
    saw_crossing_by_hash: Mutex<HashMap<u64, bool>>,
    /// Each slot copies a recent entry of the map as [`pack`] encodes it, and is only written under the map's lock.
    recent: Box<[AtomicU64]>,
}

impl Default for SeenAlertLevels {
    fn default() -> Self {
        let recent = std::iter::repeat_with(AtomicU64::default).take(RECENT_LEVEL_SLOTS).collect();
        Self { saw_crossing_by_hash: Mutex::default(), recent }
    }
}

impl SeenAlertLevels {
    /// Records a level if it is new and `has_room` agrees, and returns whether it did. The first crossing of a level
    /// always counts as new, because the store may have dropped an earlier alert as a duplicate.
    pub fn insert(&self, level_hash: u64, is_crossed: bool, has_room: impl FnOnce() -> bool) -> bool {
        let slot = self.slot(level_hash);
        if [pack(level_hash, true), pack(level_hash, is_crossed)].contains(&slot.load(Relaxed)) {
            return false;
        }
        let mut levels = self.saw_crossing_by_hash.lock();
        if let Some(&was_crossed) = levels.get(&level_hash).filter(|&&was_crossed| was_crossed || !is_crossed) {
            slot.store(pack(level_hash, was_crossed), Relaxed);
            return false;
        }
        if !has_room() {
            return false;
        }
        if levels.len() == MAX_SEEN_ALERT_LEVELS {
            levels.clear();
        }
        levels.insert(level_hash, is_crossed);
        true
    }

    pub fn remove(&self, level_hash: u64) {
        let mut levels = self.saw_crossing_by_hash.lock();
        levels.remove(&level_hash);
        self.slot(level_hash).store(0, Relaxed);
    }

    fn slot(&self, level_hash: u64) -> &AtomicU64 {
        let [low_byte, ..] = level_hash.to_le_bytes();
        &self.recent[usize::from(low_byte) % RECENT_LEVEL_SLOTS]
    }
}

/// Replaces the hash's lowest bit, which the choice of slot already gives, with whether the level was crossed.
fn pack(level_hash: u64, is_crossed: bool) -> u64 {
    level_hash & !1 | u64::from(is_crossed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_level_is_new_until_it_is_recorded_and_again_when_it_is_first_crossed_or_removed() {
        let (levels, [level, same_slot]) = (SeenAlertLevels::default(), [0x107, 0x207]);
        assert!(!levels.insert(level, false, || false));
        let insert = |is_crossed| levels.insert(level, is_crossed, || true);
        assert_eq!([false, false, false, true, true, false].map(insert), [true, false, false, true, false, false]);
        assert_eq!([(); 2].map(|()| levels.insert(same_slot, true, || true)), [true, false]);
        assert!(!insert(true));
        levels.remove(level);
        assert!(insert(true));
    }
}
