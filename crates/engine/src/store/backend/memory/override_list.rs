//! Implements [`OverrideStore`] for the memory store. It loses no data, so a list's version is its sequence number.

use std::collections::{BTreeMap, VecDeque};

use foldhash::HashMap;
use parking_lot::MutexGuard;

use super::MemoryStore;
use crate::store::{
    AppliedOverrideChanges, OverrideChange, OverrideList, OverrideLogPage, OverrideLogPosition, OverridePage,
    OverrideStore, StoreFuture,
    override_list::{LOG_CAPACITY, PAGE_SIZE},
    ready_store_future,
};

#[derive(Default)]
pub(super) struct MemoryOverrideList {
    buckets: BTreeMap<usize, HashMap<Box<str>, Box<str>>>,
    log: VecDeque<OverrideChange>,
    latest_sequence: u64,
}

impl MemoryOverrideList {
    fn text(&self, list: OverrideList, id: &str) -> Option<&str> {
        self.buckets.get(&list.bucket_of(id))?.get(id).map(|text| &**text)
    }

    fn apply(&mut self, list: OverrideList, change: &OverrideChange) -> Option<String> {
        let bucket = self.buckets.entry(list.bucket_of(&change.id)).or_default();
        let previous = match change.text.as_deref() {
            Some(text) => bucket.insert(change.id.as_str().into(), text.into()),
            None => bucket.remove(change.id.as_str()),
        };
        if previous.as_deref() != change.text.as_deref() {
            if self.log.len() == LOG_CAPACITY {
                self.log.pop_front();
            }
            self.log.push_back(OverrideChange { expected_text: None, ..change.clone() });
            self.latest_sequence += 1;
        }
        previous.map(String::from)
    }
}

fn position_at(sequence: u64) -> OverrideLogPosition {
    OverrideLogPosition { sequence, version: if sequence == 0 { String::new() } else { sequence.to_string() } }
}

impl MemoryStore {
    fn override_list(&self, list: OverrideList) -> MutexGuard<'_, MemoryOverrideList> {
        self.overrides[list as usize].lock()
    }
}

impl OverrideStore for MemoryStore {
    fn overrides_version(&self, list: OverrideList) -> StoreFuture<'_, String> {
        ready_store_future(position_at(self.override_list(list).latest_sequence).version)
    }

    fn read_override<'a>(&'a self, list: OverrideList, id: &'a str) -> StoreFuture<'a, Option<String>> {
        ready_store_future(self.override_list(list).text(list, id).map(String::from))
    }

    fn read_overrides(&self, list: OverrideList, first_bucket: usize) -> StoreFuture<'_, OverridePage> {
        let mut page = OverridePage { buckets: first_bucket..list.bucket_count(), entries: Vec::new() };
        for (number, bucket) in self.override_list(list).buckets.range(first_bucket..) {
            page.entries.extend(bucket.iter().map(|(id, text)| (id.to_string(), text.to_string())));
            if page.entries.len() >= PAGE_SIZE {
                page.buckets.end = number + 1;
                break;
            }
        }
        ready_store_future(page)
    }

    fn read_override_log<'a>(
        &'a self,
        list: OverrideList,
        after: &'a OverrideLogPosition,
    ) -> StoreFuture<'a, OverrideLogPage> {
        let MemoryOverrideList { log, latest_sequence: latest, .. } = &*self.override_list(list);
        let unread = latest.checked_sub(after.sequence).and_then(|unread| usize::try_from(unread).ok());
        let first = unread.and_then(|unread| log.len().checked_sub(unread));
        let changes: Option<Vec<_>> = first.map(|first| log.range(first..).take(PAGE_SIZE).cloned().collect());
        let sequence = changes.as_ref().map_or(*latest, |changes| after.sequence + changes.len() as u64);
        let (position, has_more) = (position_at(sequence), sequence < *latest);
        ready_store_future(OverrideLogPage { changes, position, has_more })
    }

    fn change_overrides<'a>(
        &'a self,
        list: OverrideList,
        changes: &'a [OverrideChange],
    ) -> StoreFuture<'a, Option<AppliedOverrideChanges>> {
        let mut stored = self.override_list(list);
        let is_as_expected = changes.iter().all(|OverrideChange { id, expected_text, .. }| {
            expected_text.is_none() || stored.text(list, id) == expected_text.as_deref()
        });
        ready_store_future(is_as_expected.then(|| {
            let previous_texts = changes.iter().map(|change| stored.apply(list, change)).collect();
            AppliedOverrideChanges { sequence: stored.latest_sequence, previous_texts }
        }))
    }
}
