//! Defines the store operations behind the admin API. None of them runs on the request path.

use std::time::Duration;

use super::{Key, OverrideStore, Store, StoreFuture, ready_store_future};
use crate::limit::{RawCounterState, Time, WaitTime};

/// A scan ends its page once it has found this many keys.
pub(super) const SCAN_PAGE_SIZE: usize = 200;

/// Marks where a scan resumes, as the index of a node or shard and the cursor within it.
pub type ScanCursor = (usize, u64);

pub struct BanPage {
    /// Each entry holds a ban's key and state. Some of the bans may already have ended.
    pub bans: Vec<(Key, RawCounterState)>,
    pub next_cursor: Option<ScanCursor>,
}

pub struct KeyPage {
    /// Each key is paired with the start of its window, if its counter has a fixed window.
    pub keys: Vec<(Key, Option<Time>)>,
    pub next_cursor: Option<ScanCursor>,
}

pub trait AdminStore: Store + OverrideStore {
    fn current_time(&self) -> StoreFuture<'_, Time>;

    /// Returns one page of a scan of all keys for bans. Each call does a bounded amount of work.
    fn find_bans(&self, from: ScanCursor) -> StoreFuture<'_, BanPage>;

    /// Returns one page of a scan for keys that start with `prefix`. Each call does a bounded amount of work.
    fn find_keys<'a>(&'a self, prefix: &'a str, from: ScanCursor) -> StoreFuture<'a, KeyPage>;

    /// Returns one page of a scan for the counters and bans whose names contain `text`. Each call does a bounded amount
    /// of work.
    fn find_keys_containing<'a>(&'a self, text: &'a str, from: ScanCursor) -> StoreFuture<'a, KeyPage>;

    /// Returns a ban's state, which is empty if no ban is stored.
    fn read_ban<'a>(&'a self, key: &'a Key) -> StoreFuture<'a, RawCounterState>;

    /// Stores the label of a ban or code lock. `record` is the name of the ban's key, or the locked recipient's id.
    fn write_label<'a>(&'a self, record: &'a str, label: &'a [u8], lifetime: WaitTime) -> StoreFuture<'a, ()>;

    fn read_label<'a>(&'a self, record: &'a str) -> StoreFuture<'a, Option<Vec<u8>>>;

    /// Deletes a ban with its label, or a captcha pass, and returns whether it existed.
    fn remove_ban_or_pass<'a>(&'a self, key: &'a Key) -> StoreFuture<'a, bool>;

    /// Returns the id of the secret that produced the digests in a ban's key, if that id was recorded.
    fn ban_secret_id<'a>(&'a self, _ban: &'a Key) -> StoreFuture<'a, Option<String>> {
        ready_store_future(None)
    }

    /// Returns how long it takes for every instance to learn that a ban was lifted or a counter was cleared.
    fn propagation_delay(&self) -> Duration {
        Duration::ZERO
    }

    /// Returns the document stored under `name`. A document is a string that by default never expires.
    fn read_document<'a>(&'a self, name: &'a str) -> StoreFuture<'a, Option<String>>;

    /// Atomically replaces a document with `new` if it still equals `old`, and returns whether it was replaced.
    fn replace_document<'a>(&'a self, name: &'a str, old: Option<&'a str>, new: &'a str) -> StoreFuture<'a, bool>;

    /// Works like [`Self::replace_document`], but lets a store that outlives the process forget the document after
    /// `lifetime`.
    fn replace_expiring_document<'a>(
        &'a self,
        name: &'a str,
        old: Option<&'a str>,
        new: &'a str,
        _lifetime: Duration,
    ) -> StoreFuture<'a, bool> {
        self.replace_document(name, old, new)
    }
}
