//! Provides a bounded map whose entries expire.
//!
//! Each insertion of a new key advances a cursor over a few entries and removes those that have expired. Expired
//! entries are therefore removed as fast as new keys arrive, with no timer and no long pause.

use foldhash::fast::RandomState;
use indexmap::IndexMap;

use crate::limit::Time;

/// Each new key checks this many entries for expiry. Checking more than one lets the map shrink again.
const ENTRIES_PER_EXPIRY_SWEEP: usize = 3;
const EVICTION_SAMPLE_SIZE: usize = 8;

struct ExpiringEntry<V> {
    value: V,
    expires_at: Time,
    is_exhausted_counter: bool,
    last_used: Time,
}

pub struct ExpiringMap<V> {
    entries: IndexMap<Box<[u8]>, ExpiringEntry<V>, RandomState>,
    capacity: usize,
    /// The first entries, up to this many, are never evicted and do not count against the capacity.
    lasting_count: usize,
    sweep_cursor: usize,
    on_eviction: fn(),
}

impl<V> ExpiringMap<V> {
    /// Creates an empty map. `on_eviction` is called whenever an unexpired entry is evicted to make room.
    pub fn new(capacity: usize, on_eviction: fn()) -> Self {
        Self { entries: IndexMap::default(), capacity, lasting_count: 0, sweep_cursor: 0, on_eviction }
    }

    pub fn get_and_touch(&mut self, name: &[u8], now: Time) -> Option<&V> {
        match self.entries.get_mut(name) {
            Some(entry) if now < entry.expires_at => {
                entry.last_used = now;
                Some(&entry.value)
            }
            _ => None,
        }
    }

    pub fn get_mut(&mut self, name: &[u8], now: Time) -> Option<&mut V> {
        self.entries.get_mut(name).filter(|entry| now < entry.expires_at).map(|entry| &mut entry.value)
    }

    /// Returns whether the map has no entries. Expired entries count until they are removed.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Removes the expired entries, and the entries for which `keep` returns false. Lasting entries stay.
    pub fn retain(&mut self, now: Time, mut keep: impl FnMut(&[u8], &mut V) -> bool) {
        let mut lasting = 0..self.lasting_count;
        self.entries
            .retain(|name, entry| lasting.next().is_some() || (now < entry.expires_at && keep(name, &mut entry.value)));
    }

    /// Advances `cursor` over up to `count` entries, and returns those that have not expired. A cursor that has reached
    /// the end restarts from the beginning.
    pub fn next_page(
        &self,
        cursor: &mut usize,
        count: usize,
        now: Time,
    ) -> impl Iterator<Item = (&[u8], &V)> + use<'_, V> {
        let first = if *cursor < self.entries.len() { *cursor } else { 0 };
        *cursor = (first + count).min(self.entries.len());
        let live = self.entries[first..*cursor].iter().filter(move |(_, entry)| now < entry.expires_at);
        live.map(|(name, entry)| (&**name, &entry.value))
    }

    /// Works like [`Self::retain`], but visits only up to `count` entries from `cursor`, and advances the cursor.
    pub fn retain_next_page(
        &mut self,
        cursor: &mut usize,
        count: usize,
        now: Time,
        mut keep: impl FnMut(&mut V) -> bool,
    ) {
        if *cursor >= self.entries.len() {
            *cursor = 0;
        }
        for _ in 0..count {
            let Some((_, entry)) = self.entries.get_index_mut(*cursor) else {
                return;
            };
            if *cursor < self.lasting_count || (now < entry.expires_at && keep(&mut entry.value)) {
                *cursor += 1;
            } else {
                self.entries.swap_remove_index(*cursor);
            }
        }
    }

    pub fn take(&mut self, name: &[u8], now: Time) -> Option<V> {
        if let Some(index) = self.entries.get_index_of(name).filter(|&index| index < self.lasting_count) {
            self.lasting_count -= 1;
            self.entries.swap_indices(index, self.lasting_count);
        }
        self.entries.swap_remove(name).filter(|entry| now < entry.expires_at).map(|entry| entry.value)
    }

    /// Stores an entry that only [`Self::take`] removes. The caller must bound [`Self::lasting_count`].
    pub fn insert_lasting(&mut self, name: &[u8], value: V, now: Time) {
        let entry = ExpiringEntry { value, expires_at: Time::NEVER, is_exhausted_counter: false, last_used: now };
        let (index, _) = self.entries.insert_full(name.into(), entry);
        if index >= self.lasting_count {
            self.entries.swap_indices(index, self.lasting_count);
            self.lasting_count += 1;
        }
    }

    pub fn lasting_count(&self) -> usize {
        self.lasting_count
    }

    /// Returns all entries, including expired entries that have not been removed yet.
    pub fn entries(&self) -> impl Iterator<Item = (&[u8], &V)> {
        self.entries.iter().map(|(name, entry)| (&**name, &entry.value))
    }

    pub fn insert(&mut self, name: &[u8], value: V, expires_at: Time, is_exhausted: bool, now: Time) {
        let entry = ExpiringEntry { value, expires_at, is_exhausted_counter: is_exhausted, last_used: now };
        if let Some(existing) = self.entries.get_mut(name) {
            *existing = entry;
            return;
        }
        self.remove_some_expired(now);
        if self.entries.len() - self.lasting_count >= self.capacity {
            self.evict(now);
        }
        self.entries.insert(name.into(), entry);
    }

    /// Stores `value`, and returns the previous value unless it had expired.
    pub fn replace(&mut self, name: &[u8], value: V, expires_at: Time, now: Time) -> Option<V> {
        let previous = self.take(name, now);
        self.insert(name, value, expires_at, false, now);
        previous
    }

    fn remove_some_expired(&mut self, now: Time) {
        for _ in 0..ENTRIES_PER_EXPIRY_SWEEP {
            if !(self.lasting_count..self.entries.len()).contains(&self.sweep_cursor) {
                self.sweep_cursor = self.lasting_count;
            }
            if self.entries.get_index(self.sweep_cursor).is_some_and(|(_, entry)| entry.expires_at <= now) {
                self.entries.swap_remove_index(self.sweep_cursor);
            } else {
                self.sweep_cursor += 1;
            }
        }
    }

    /// Evicts one of a few sampled entries. Exhausted counters are evicted last, so that a client cannot reset its own
    /// counter by flooding the map with new keys.
    fn evict(&mut self, now: Time) {
        let (first, count) = (self.lasting_count, self.entries.len() - self.lasting_count);
        let wrap = |index: usize| first + (index - first) % count;
        let candidates = (self.sweep_cursor..self.sweep_cursor + EVICTION_SAMPLE_SIZE).map(wrap);
        let victim = candidates.min_by_key(|&index| {
            let entry = &self.entries[index];
            (now < entry.expires_at, entry.is_exhausted_counter, entry.last_used)
        });
        self.sweep_cursor = wrap(self.sweep_cursor + EVICTION_SAMPLE_SIZE);
        let evicted = victim.and_then(|index| self.entries.swap_remove_index(index));
        if evicted.is_some_and(|(_, entry)| now < entry.expires_at) {
            (self.on_eviction)();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write(map: &mut ExpiringMap<u8>, name: &str, expires_at: u64, is_exhausted: bool, now: u64) {
        map.insert(name.as_bytes(), 1, Time(expires_at), is_exhausted, Time(now));
    }

    #[test]
    fn a_flood_of_new_keys_stays_bounded_and_spares_an_exhausted_counter() {
        let mut map = ExpiringMap::new(100, || {});
        write(&mut map, "exhausted", u64::MAX, true, 0);
        for now in 1..10_000 {
            write(&mut map, &now.to_string(), u64::MAX, false, now);
        }
        assert_eq!(map.entries.len(), 100);
        assert_eq!(map.get_and_touch(b"exhausted", Time(10_000)), Some(&1));
    }

    #[test]
    fn a_flood_evicts_no_lasting_entry() {
        let mut map = ExpiringMap::new(10, || {});
        for now in 0..1000 {
            write(&mut map, &now.to_string(), now + 50, false, now);
            map.insert_lasting(format!("lasting {}", now / 4).as_bytes(), 2, Time(now));
        }
        assert_eq!(map.take(b"lasting 7", Time(1000)), Some(2));
        (1000..2000).for_each(|now| write(&mut map, &now.to_string(), u64::MAX, false, now));
        assert_eq!((map.lasting_count(), map.entries().filter(|(_, value)| **value == 2).count()), (249, 249));
        assert_eq!(map.entries.len(), 259);
    }

    #[test]
    fn expired_entries_are_removed_as_new_keys_arrive() {
        let mut map = ExpiringMap::new(1_000_000, || {});
        for now in 0..10_000 {
            write(&mut map, &now.to_string(), now + 100, false, now);
        }
        assert!(map.entries.len() < 300, "{} entries", map.entries.len());
    }
}
