//! Keeps this instance's copy of one list of overrides in step with the store.
//!
//! The follower reads the store's log of changes. It reads the list itself, a page at a time, only at the start and
//! when the log has a gap. It goes on reading the log between pages, so changes take effect during a long load too.

use std::{
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::try_join_all;
use serde::{Serialize, de::DeserializeOwned};
use tidegate_engine::{
    limit::{Time, WaitTime},
    log_throttle::LogThrottle,
    store::{AdminStore, OverrideChange, OverrideList, OverrideLogPosition, OverridePage, StoreError},
};

pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(250);
const MAX_CLOCK_READING_AGE: Duration = Duration::from_mins(1);
const LOAD_ATTEMPTS_AT_START: usize = 3;
/// One script removes this many ended entries in a few milliseconds.
const MAX_REMOVALS_PER_POLL: usize = 500;

/// An entry is stored as JSON, so its serialized names must not change.
pub trait StoredOverride: Serialize + DeserializeOwned {
    fn ends_at(&self) -> Time;

    /// Returns `None` once the entry has ended.
    fn time_left(&self, now: Time) -> Option<WaitTime> {
        match self.ends_at() {
            Time::NEVER => Some(WaitTime::Never),
            end => (end > now).then(|| WaitTime::For(end.duration_since(now))),
        }
    }

    fn parse(text: &str) -> Option<Self> {
        serde_json::from_str(text).ok()
    }

    fn to_change(&self, id: String) -> OverrideChange {
        OverrideChange::set(id, serde_json::to_string(self).unwrap_or_default())
    }
}

/// Holds what requests need of a list. An entry that has ended stays in it, without effect, until the store removes it.
pub trait OverrideCopy {
    type Entry: StoredOverride;
    const LIST: OverrideList;

    fn set(&self, id: String, entry: Option<Self::Entry>);

    fn replace_buckets(&self, buckets: Range<usize>, entries: impl Iterator<Item = (String, Self::Entry)>);

    fn set_time(&self, now: Time);

    fn ended_ids(&self, at_most: usize) -> Vec<String>;
}

pub struct OverrideFollower<C> {
    pub store: Arc<dyn AdminStore>,
    pub copy: C,
    /// Whoever changes the copy's entries holds this lock, so that changes are applied in the store's order.
    progress: tokio::sync::Mutex<Progress>,
    /// Pairs a reading of the store's clock with the local instant of that reading.
    clock_reading: parking_lot::Mutex<Option<(Time, Instant)>>,
}

#[derive(Default)]
struct Progress {
    /// This is `None` until the log has been read.
    position: Option<OverrideLogPosition>,
    log_read_at: Option<Instant>,
    /// While the list is being loaded, this is where its next page starts.
    next_bucket: Option<usize>,
}

impl<C: OverrideCopy> OverrideFollower<C> {
    pub fn new(store: Arc<dyn AdminStore>, copy: C) -> Self {
        Self { store, copy, progress: tokio::sync::Mutex::default(), clock_reading: parking_lot::Mutex::default() }
    }

    /// Loads the whole list, however long that takes, but gives up if the store does not answer within `timeout`.
    pub async fn load_at_start(&self, timeout: Duration) {
        for _ in 0..LOAD_ATTEMPTS_AT_START {
            let answer = tokio::time::timeout(timeout, self.store.overrides_version(C::LIST)).await;
            if !matches!(answer, Ok(Ok(_))) || self.catch_up().await.is_ok() {
                return;
            }
        }
    }

    /// Catches up with the store, and removes ended entries from it. While the store is down, the copy stays in force.
    pub async fn poll(&self) {
        static LOG: LogThrottle = LogThrottle::new(1, Duration::from_mins(1));
        // Other failures are not logged here, because the store itself reports an outage.
        if let Err(error @ StoreError::Refused(_)) = self.try_poll().await
            && LOG.should_log().is_some()
        {
            tracing::warn!(%error, "cannot keep blocks and overrides up to date; run `tidegate doctor`");
        }
    }

    async fn try_poll(&self) -> Result<(), StoreError> {
        let version = self.store.overrides_version(C::LIST).await?;
        self.read_clock_if_due().await?;
        if !self.progress.lock().await.is_complete_at(&version) {
            self.catch_up().await?;
        }
        self.remove_ended().await
    }

    /// Brings the copy up to date. A load that fails goes on from the same page at the next call.
    pub async fn catch_up(&self) -> Result<(), StoreError> {
        self.read_clock_if_due().await?;
        self.read_log(&mut *self.progress.lock().await).await?;
        loop {
            let mut progress = self.progress.lock().await;
            if progress.log_read_at.is_none_or(|read_at| read_at.elapsed() > POLL_INTERVAL) {
                self.read_log(&mut progress).await?;
            }
            let Some(first_bucket) = progress.next_bucket else {
                return Ok(());
            };
            let OverridePage { buckets, entries } = self.store.read_overrides(C::LIST, first_bucket).await?;
            progress.next_bucket = Some(buckets.end).filter(|&next| next < C::LIST.bucket_count());
            let entries = entries.into_iter().filter_map(|(id, text)| Some((id, C::Entry::parse(&text)?)));
            self.copy.replace_buckets(buckets, entries);
        }
    }

    /// Changes the store as [`change_overrides`](tidegate_engine::store::OverrideStore::change_overrides) does, and then
    /// the copy. Returns each change's previous entry, if it was in force.
    pub async fn change(&self, changes: &[OverrideChange]) -> Result<Option<Vec<Option<C::Entry>>>, StoreError> {
        self.read_clock_if_due().await?;
        let Some(applied) = self.store.change_overrides(C::LIST, changes).await? else {
            return Ok(None);
        };
        let mut progress = self.progress.lock().await;
        // Concurrent changes share one read of the log. If it fails, the change is still stored, and a poll finds it.
        if progress.position.as_ref().is_none_or(|position| position.sequence < applied.sequence) {
            self.read_log(&mut progress).await.ok();
        }
        Ok(Some(applied.previous_texts.iter().map(|text| self.parse_if_in_force(text.as_deref()?)).collect()))
    }

    pub fn parse_if_in_force(&self, text: &str) -> Option<C::Entry> {
        C::Entry::parse(text).filter(|entry| entry.ends_at() > self.now())
    }

    /// Estimates the time on the store's clock.
    pub fn now(&self) -> Time {
        self.clock_reading.lock().map_or(Time(0), |(time, read_at)| time + read_at.elapsed())
    }

    async fn read_clock_if_due(&self) -> Result<(), StoreError> {
        if self.clock_reading.lock().is_none_or(|(_, read_at)| read_at.elapsed() > MAX_CLOCK_READING_AGE) {
            let now = self.store.current_time().await?;
            *self.clock_reading.lock() = Some((now, Instant::now()));
            self.copy.set_time(now);
        }
        Ok(())
    }

    async fn read_log(&self, progress: &mut Progress) -> Result<(), StoreError> {
        // No list has this position, so a new instance loads the list instead of replaying its history.
        let unknown = OverrideLogPosition { sequence: 0, version: "unknown".into() };
        loop {
            let page = self.store.read_override_log(C::LIST, progress.position.as_ref().unwrap_or(&unknown)).await?;
            if page.changes.is_none() {
                if progress.position.is_some() {
                    tracing::info!(list = ?C::LIST, "the log of overrides has a gap, so they are loaded again");
                }
                progress.next_bucket = Some(0);
            }
            for OverrideChange { id, text, .. } in page.changes.into_iter().flatten() {
                self.copy.set(id, text.as_deref().and_then(C::Entry::parse));
            }
            (progress.position, progress.log_read_at) = (Some(page.position), Some(Instant::now()));
            if !page.has_more {
                return Ok(());
            }
        }
    }

    /// Removes some ended entries from the store, unless another instance removes or renews one of them meanwhile.
    async fn remove_ended(&self) -> Result<(), StoreError> {
        let mut removals = Vec::new();
        let progress = self.progress.lock().await;
        let ids = self.copy.ended_ids(MAX_REMOVALS_PER_POLL);
        let texts = try_join_all(ids.iter().map(|id| self.store.read_override(C::LIST, id))).await?;
        for (id, text) in ids.into_iter().zip(texts) {
            match text {
                Some(text) if self.parse_if_in_force(&text).is_some() => {}
                Some(text) => removals.push(OverrideChange::remove(id).if_text_is(text)),
                None => self.copy.set(id, None),
            }
        }
        drop(progress);
        if !removals.is_empty() {
            self.change(&removals).await?;
        }
        Ok(())
    }
}

impl Progress {
    fn is_complete_at(&self, version: &str) -> bool {
        self.next_bucket.is_none() && self.position.as_ref().is_some_and(|position| position.version == version)
    }
}
