//! Finds the most frequent keys of a stream, in bounded memory.

use std::cmp::Reverse;

use foldhash::HashMap;

/// Counts how often each key occurs. When a new key would exceed `capacity`, the less frequent half of the keys is
/// forgotten, so a count can be too low but never too high.
pub struct FrequentKeyTracker<T> {
    counts: HashMap<u64, (u64, T)>,
    capacity: usize,
}

impl<T: Clone + Ord> FrequentKeyTracker<T> {
    pub fn new(capacity: usize) -> Self {
        Self { counts: HashMap::default(), capacity }
    }

    /// Counts one occurrence of the key with the hash `key_hash`. `describe` is called only if that key is new.
    pub fn add(&mut self, key_hash: u64, describe: impl FnOnce() -> T) {
        if self.counts.len() >= self.capacity && !self.counts.contains_key(&key_hash) {
            let mut entries: Vec<_> = self.counts.drain().collect();
            entries.select_nth_unstable_by_key(self.capacity / 2, |&(_, (count, _))| Reverse(count));
            self.counts.extend(entries.into_iter().take(self.capacity / 2));
        }
        self.counts.entry(key_hash).or_insert_with(|| (0, describe())).0 += 1;
    }

    /// Returns up to `max_keys` keys with their counts, the most frequent first.
    pub fn most_frequent(&self, max_keys: usize) -> Vec<(u64, T)> {
        let mut entries: Vec<_> = self.counts.values().collect();
        entries.sort_unstable_by_key(|(count, key)| (Reverse(count), key));
        entries.into_iter().take(max_keys).cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_frequent_key_outlasts_a_flood_of_others() {
        let mut keys = super::FrequentKeyTracker::new(16);
        for index in 0..10_000 {
            let key = if index % 4 == 0 { 0 } else { index };
            keys.add(key, || key);
        }
        assert_eq!(keys.most_frequent(1), [(2500, 0)]);
        assert!(keys.counts.len() <= 16);
    }
}
