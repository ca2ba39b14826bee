//! Scans and reads the memory store's counters for usage reports.

use std::hash::BuildHasher;

use super::{MemoryStore, admin::key_from_name};
use crate::{
    limit::{RawCounterState, Time},
    store::{
        COUNTERS_PER_PAGE, CounterAddress, CounterPage, CounterScanCursor, CounterScanError, Key, StoredCounter,
        stored_counters::ScannedSets,
    },
};

/// A page ends after this much work, however few counters it has.
const MAX_ENTRIES_VISITED_PER_PAGE: usize = 100_000;

impl MemoryStore {
    /// Goes through each shard by ranges of its names' hashes. An entry's place in its table changes when another is
    /// removed, but its hash does not, so no counter is missed or repeated.
    pub(in crate::store) fn scan_counters(
        &self,
        sets: &ScannedSets<'_>,
        mut cursor: CounterScanCursor,
    ) -> Result<CounterPage, CounterScanError> {
        // The hasher's seed differs in each process.
        let server_id = self.hasher.hash_one(0_u8);
        if ![0, server_id].contains(&std::mem::replace(&mut cursor.server_id, server_id)) {
            return Err(CounterScanError::Interrupted);
        }
        let (mut counters, mut visited) = (Vec::new(), 0);
        while let Some(shard) = self.shards.get(cursor.finished_shards.trailing_ones() as usize) {
            if counters.len() >= COUNTERS_PER_PAGE / 2 || visited >= MAX_ENTRIES_VISITED_PER_PAGE {
                return Ok(CounterPage { counters, next_cursor: Some(cursor) });
            }
            let (prefix, now, shard) = (sets.common_prefix().as_bytes(), self.clock.now(), shard.lock());
            let tables = [&shard.counters, &shard.pinned_counters];
            let size: usize = tables.iter().map(|table| table.entries().count()).sum();
            let hashes =
                cursor.position..=cursor.position.saturating_add(u64::MAX / (size / COUNTERS_PER_PAGE + 1) as u64);
            let is_wanted = |name: &[u8]| name.starts_with(prefix) && hashes.contains(&self.hasher.hash_one(name));
            let entries = tables.into_iter().flat_map(|table| table.next_page(&mut 0, usize::MAX, now));
            let entries =
                entries.filter(|(name, _)| is_wanted(name)).map(|(name, state)| (name.to_vec(), state.clone()));
            let entries: Vec<_> = entries.collect();
            drop(shard);

            counters.extend(entries.into_iter().filter_map(|(name, state)| {
                let address = CounterAddress { key: key_from_name(&name), window_start: Key::window_start(&name) };
                Some(StoredCounter { set_index: sets.find(&address)?.0, address, state })
            }));
            (visited, cursor.position) = (visited + size, hashes.end().wrapping_add(1));
            if cursor.position == 0 {
                cursor.finished_shards = cursor.finished_shards << 1 | 1;
            }
        }
        Ok(CounterPage { counters, next_cursor: None })
    }

    pub(in crate::store) fn read_state(&self, address: &CounterAddress) -> RawCounterState {
        let (shard, key) = (&mut *self.shards[self.shard_index(&address.key)].lock(), address.stored_key());
        let mut tables = [&mut shard.pinned_counters, &mut shard.counters].into_iter();
        tables.find_map(|table| table.get_mut(key.name().as_bytes(), self.clock.now()).cloned()).unwrap_or_default()
    }

    /// Gives a retained counter the expiry that `expiry_of` returns for its state, and has it evicted last.
    pub(in crate::store) fn set_expiry(&self, address: &CounterAddress, expiry_of: impl Fn(&[u64]) -> Option<Time>) {
        let (shard, key) = (&mut *self.shards[self.shard_index(&address.key)].lock(), address.stored_key());
        let (name, now) = (key.name().as_bytes(), self.clock.now());
        for table in [&mut shard.pinned_counters, &mut shard.counters] {
            if let Some(state) = table.get_mut(name, now).cloned()
                && let Some(expires_at) = expiry_of(&state)
            {
                table.insert(name, state, expires_at, true, now);
            }
        }
    }
}
