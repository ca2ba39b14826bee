//! Reads counters as the backends hold them, for usage reports: all counters of some limits, or named ones.
//!
//! These reads bypass the layers. They charge nothing, leave the outage cache alone, and fail while a backend is down.

use std::ops::Range;

use futures_util::future::try_join_all;

use super::{CounterPlacement, Key, StoreError, StoreStack, stack::BackendClient};
use crate::limit::{Algorithm, Counter, RawCounterState, Time, TimeWindow};

/// A page of a scan has about this many counters.
pub const COUNTERS_PER_PAGE: usize = 1000;

/// Names the counters of one limit.
#[derive(Clone, Debug)]
pub struct CounterSet {
    pub counter_prefix: String,
    pub algorithm: Algorithm,
    pub placement: CounterPlacement,
    /// If each window has a key of its own, only the windows that start in this range belong to the set.
    pub window_starts: Range<Time>,
}

/// Locates one stored value.
#[derive(Clone, Debug)]
pub struct CounterAddress {
    pub key: Key,
    /// This is the start of the counter's window, if each window has a key of its own.
    pub window_start: Option<Time>,
}

pub struct StoredCounter {
    /// The counter belongs to the set at this index.
    pub set_index: usize,
    pub address: CounterAddress,
    pub state: RawCounterState,
}

pub struct CounterPage {
    pub counters: Vec<StoredCounter>,
    pub next_cursor: Option<CounterScanCursor>,
}

/// Marks where a scan resumes. It holds all of the scan's state, so any instance on the same store can go on.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CounterScanCursor {
    pub(super) is_in_region_store: bool,
    /// Each bit stands for a shard whose counters have all been returned.
    pub(super) finished_shards: u64,
    /// Each bit stands for a shard that is being scanned. It is 0 between two servers.
    pub(super) current_shards: u64,
    /// This identifies the server process that gave `position`, which means nothing to any other.
    pub(super) server_id: u64,
    pub(super) position: u64,
    /// These are hashes of the latest keys, which Redis may return again.
    pub(super) latest_keys: Vec<u64>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum CounterScanError {
    #[error(transparent)]
    Store(#[from] StoreError),
    /// To go on could miss counters, or repeat them.
    #[error("the store has restarted or failed over, or is moving keys between its nodes")]
    Interrupted,
}

impl CounterScanCursor {
    pub fn to_numbers(&self) -> Vec<u64> {
        let fixed =
            [self.is_in_region_store.into(), self.finished_shards, self.current_shards, self.server_id, self.position];
        [&fixed[..], &self.latest_keys].concat()
    }

    pub fn from_numbers(numbers: &[u64]) -> Option<Self> {
        let (&[region, finished_shards, current_shards, server_id, position], latest) = numbers.split_first_chunk()?;
        let (is_in_region_store, latest_keys) = (region != 0, latest.into());
        Some(Self { is_in_region_store, finished_shards, current_shards, server_id, position, latest_keys })
    }
}

impl CounterAddress {
    /// Returns a key whose name includes the window's start.
    pub(super) fn stored_key(&self) -> Key {
        let window = self.window_start.map(|start| TimeWindow { start, end: start });
        self.key.with_window_start_suffix(window)
    }
}

/// Holds the sets that one backend counts, each with its index among all sets of the scan.
pub(super) struct ScannedSets<'s>(Vec<(usize, &'s CounterSet)>);

impl ScannedSets<'_> {
    /// Returns the text with which every name in the sets starts.
    pub fn common_prefix(&self) -> &str {
        let mut prefixes = self.0.iter().map(|(_, set)| set.counter_prefix.as_str());
        let first = prefixes.next().unwrap_or_default();
        let shared = prefixes.map(|other| first.bytes().zip(other.bytes()).take_while(|(a, b)| a == b).count());
        &first[..first.floor_char_boundary(shared.min().unwrap_or(first.len()))]
    }

    /// Returns the set that has this counter.
    pub fn find(&self, CounterAddress { key, window_start }: &CounterAddress) -> Option<(usize, &CounterSet)> {
        let (index, set) = *self.0.iter().find(|(_, set)| set.counter_prefix == key.limit_name())?;
        let is_wanted = window_start.is_none_or(|start| set.window_starts.contains(&start)) && key.is_counter();
        is_wanted.then_some((index, set))
    }
}

impl StoreStack {
    /// Returns one page of the sets' counters. Each call does a bounded amount of work, and may find nothing. A counter
    /// that exists throughout the scan is on exactly one page.
    pub async fn scan_counters(
        &self,
        sets: &[CounterSet],
        cursor: CounterScanCursor,
    ) -> Result<CounterPage, CounterScanError> {
        let (regional, home): (Vec<_>, Vec<_>) =
            sets.iter().enumerate().partition(|(_, set)| self.is_counted_in_region_store(set.placement));
        let is_in_region_store = cursor.is_in_region_store || home.is_empty();
        let is_region_next = !is_in_region_store && !regional.is_empty();
        let sets = ScannedSets(if is_in_region_store { regional } else { home });
        let Some((_, set)) = sets.0.first() else { return Ok(CounterPage { counters: Vec::new(), next_cursor: None }) };
        let mut page = match self.client_for(set.placement) {
            BackendClient::Memory(memory) => memory.scan_counters(&sets, cursor)?,
            BackendClient::Redis { redis, .. } => redis.scan_counters(&sets, cursor).await?,
        };
        if page.next_cursor.is_none() && is_region_next {
            page.next_cursor = Some(CounterScanCursor { is_in_region_store: true, ..CounterScanCursor::default() });
        }
        Ok(page)
    }

    /// Returns the state of each of the set's counters at `addresses`. That of a missing counter is empty.
    pub async fn read_stored_counters(
        &self,
        set: &CounterSet,
        addresses: &[CounterAddress],
    ) -> Result<Vec<RawCounterState>, StoreError> {
        match self.client_for(set.placement) {
            BackendClient::Memory(memory) => Ok(addresses.iter().map(|address| memory.read_state(address)).collect()),
            BackendClient::Redis { redis, .. } => {
                let counters: Vec<_> = addresses.iter().map(|address| (address, &set.algorithm)).collect();
                redis.read_states(&counters).await
            }
        }
    }

    /// Returns the time on the home store's clock.
    pub async fn current_time(&self) -> Result<Time, StoreError> {
        self.home_client.store().current_time().await
    }

    /// Sets the expiry of one page of counters to what their sets' `retain` now asks for, and changes no value. Returns
    /// the cursor of the next page.
    pub async fn renew_retention(
        &self,
        sets: &[CounterSet],
        cursor: CounterScanCursor,
    ) -> Result<Option<CounterScanCursor>, CounterScanError> {
        let (CounterPage { counters, next_cursor }, now) =
            (self.scan_counters(sets, cursor).await?, self.current_time().await?);
        let renewals = counters.iter().map(|StoredCounter { set_index, address, .. }| async move {
            let CounterSet { algorithm, placement, .. } = &sets[*set_index];
            let time = address.window_start.unwrap_or(now);
            let expiry_of = |state: &[u64]| Some(Counter::from_state(algorithm, state, time).ok()?.kept_until());
            match self.client_for(*placement) {
                BackendClient::Memory(memory) => memory.set_expiry(address, expiry_of),
                BackendClient::Redis { redis, .. } => redis.set_expiry(address, algorithm, expiry_of).await?,
            }
            Ok::<_, StoreError>(())
        });
        try_join_all(renewals).await?;
        Ok(next_cursor)
    }

    fn is_counted_in_region_store(&self, placement: CounterPlacement) -> bool {
        placement == CounterPlacement::Region && self.has_region_backend()
    }

    fn client_for(&self, placement: CounterPlacement) -> &BackendClient {
        self.region_client.as_ref().filter(|_| placement == CounterPlacement::Region).unwrap_or(&self.home_client)
    }
}
