//! Implements [`AdminStore`] for the memory store: documents, and searches for bans and keys.

use parking_lot::{MappedMutexGuard, MutexGuard};

use super::MemoryStore;
use crate::{
    limit::{RawCounterState, Time, WaitTime},
    store::{
        AdminStore, BanPage, ExpiringMap, Key, KeyPage, ScanCursor, StoreFuture, admin::SCAN_PAGE_SIZE,
        ready_store_future,
    },
};

impl AdminStore for MemoryStore {
    fn current_time(&self) -> StoreFuture<'_, Time> {
        ready_store_future(self.clock.now())
    }

    fn find_bans(&self, (first_shard, _): ScanCursor) -> StoreFuture<'_, BanPage> {
        let mut page = BanPage { bans: Vec::new(), next_cursor: None };
        for (index, shard) in self.shards.iter().enumerate().skip(first_shard) {
            if page.bans.len() >= SCAN_PAGE_SIZE {
                page.next_cursor = Some((index, 0));
                break;
            }
            let shard = shard.lock();
            let flags = shard
                .bans_and_passes
                .entries()
                .filter(|(name, _)| !name.ends_with(b"#pass"))
                .map(|(name, state)| (key_from_name(name), state.clone()));
            page.bans.extend(flags.filter(|(key, _)| key.is_ban()));
        }
        ready_store_future(page)
    }

    fn find_keys<'a>(&'a self, prefix: &'a str, (index, _): ScanCursor) -> StoreFuture<'a, KeyPage> {
        let key = |name: &[u8]| {
            let name_without_window = String::from_utf8_lossy(name).split('@').next().unwrap_or_default().into();
            (Key::from_stored_name(name_without_window, 0), Key::window_start(name))
        };
        let keys = self.shards.get(index).map(|shard| {
            let shard = shard.lock();
            let names = shard.counters.entries().chain(shard.pinned_counters.entries()).map(|(name, _)| name);
            names.filter(|name| name.starts_with(prefix.as_bytes())).map(key).collect()
        });
        ready_store_future(KeyPage {
            keys: keys.unwrap_or_default(),
            next_cursor: (index + 1 < self.shards.len()).then_some((index + 1, 0)),
        })
    }

    fn read_document<'a>(&'a self, name: &'a str) -> StoreFuture<'a, Option<String>> {
        ready_store_future(self.documents.lock().get(name).cloned())
    }

    fn replace_document<'a>(&'a self, name: &'a str, old: Option<&'a str>, new: &'a str) -> StoreFuture<'a, bool> {
        let mut documents = self.documents.lock();
        let is_unchanged = documents.get(name).map(String::as_str) == old;
        documents.extend(is_unchanged.then(|| (name.into(), new.into())));
        ready_store_future(is_unchanged)
    }

    fn find_keys_containing<'a>(&'a self, text: &'a str, (index, _): ScanCursor) -> StoreFuture<'a, KeyPage> {
        let finder = memchr::memmem::Finder::new(text);
        let keys = self.shards.get(index).map(|shard| {
            let shard = shard.lock();
            let tables = [&shard.counters, &shard.pinned_counters, &shard.bans_and_passes];
            let names = tables.into_iter().flat_map(ExpiringMap::entries).map(|(name, _)| name);
            let keys = names.filter(|name| finder.find(name).is_some());
            let keys = keys.map(|name| (key_from_name(name), Key::window_start(name)));
            keys.filter(|(key, _)| key.is_ban() || key.is_counter()).collect()
        });
        ready_store_future(KeyPage {
            keys: keys.unwrap_or_default(),
            next_cursor: (index + 1 < self.shards.len()).then_some((index + 1, 0)),
        })
    }

    fn read_ban<'a>(&'a self, key: &'a Key) -> StoreFuture<'a, RawCounterState> {
        let bans = &mut self.shards[self.shard_index(key)].lock().bans_and_passes;
        ready_store_future(bans.get_mut(key.name().as_bytes(), self.clock.now()).cloned().unwrap_or_default())
    }

    fn write_label<'a>(&'a self, record: &'a str, label: &'a [u8], lifetime: WaitTime) -> StoreFuture<'a, ()> {
        let now = self.clock.now();
        let expires_at = if let WaitTime::For(lifetime) = lifetime { now + lifetime } else { Time::NEVER };
        self.labels_for(record).insert(record.as_bytes(), label.into(), expires_at, expires_at == Time::NEVER, now);
        ready_store_future(())
    }

    fn read_label<'a>(&'a self, record: &'a str) -> StoreFuture<'a, Option<Vec<u8>>> {
        ready_store_future(self.labels_for(record).get_mut(record.as_bytes(), self.clock.now()).cloned())
    }

    fn remove_ban_or_pass<'a>(&'a self, key: &'a Key) -> StoreFuture<'a, bool> {
        let (name, now) = (key.name().as_bytes(), self.clock.now());
        self.labels_for(key.name()).take(name, now);
        ready_store_future(self.shards[self.shard_index(key)].lock().bans_and_passes.take(name, now).is_some())
    }
}

impl MemoryStore {
    fn labels_for(&self, record: &str) -> MappedMutexGuard<'_, ExpiringMap<Vec<u8>>> {
        MutexGuard::map(self.shards[self.shard_index(&Key::for_label_of(record))].lock(), |shard| &mut shard.labels)
    }
}

/// Parses a stored name. This store keeps no shard numbers, so the key gets the one that its values give it on Redis.
pub(super) fn key_from_name(name: &[u8]) -> Key {
    let name = String::from_utf8_lossy(name);
    let key = Key::from_stored_name(name.split('@').next().unwrap_or_default().into(), 0);
    let shard = Key::with_values(key.limit_name(), key.attribute_values());
    key.in_shard_of(&shard)
}
