//! Searches the store for the alerts that were dropped when more clients crossed a level than there was room for.
//!
//! The counters themselves show who has reached a level, so an instance needs to remember only which limits to search.

use std::{collections::VecDeque, iter};

use foldhash::HashSet;

use super::watcher::{MAX_PENDING_ALERTS, ReadingSource};
use crate::{
    engine::{ClientName, Domain, Engine, InspectedCounter, StoreDown},
    store::{AdminStore, CounterReading, Key, ScanCursor},
};

const MAX_PAGES_PER_TICK: usize = 32;
const FIRST_PAGE: ScanCursor = (0, 0);

/// Lists the counter prefixes of the limits to search, each with the page at which its search goes on.
#[derive(Default)]
pub(super) struct Sweeps(VecDeque<(String, ScanCursor)>);

impl Sweeps {
    /// A search that has begun may be past the dropped alert's counter, so it does not stand for a new one.
    pub fn request(&mut self, counter_prefix: &str) {
        if !self.0.iter().any(|(prefix, cursor)| prefix == counter_prefix && *cursor == FIRST_PAGE) {
            self.0.push_back((counter_prefix.into(), FIRST_PAGE));
        }
    }

    pub fn inherit(&mut self, mut old: Self) {
        self.0.append(&mut old.0);
    }
}

impl Engine {
    /// Goes on with the domain's searches for as long as their alerts have room.
    pub(in crate::engine) async fn sweep_for_alerts(&self, domain: &Domain, store: &dyn AdminStore) {
        let watcher = &domain.alert_watcher;
        for _ in 0..MAX_PAGES_PER_TICK {
            if watcher.per_client.queue.lock().len() >= MAX_PENDING_ALERTS / 2 {
                return;
            }
            let Some((prefix, cursor)) = watcher.sweeps.lock().0.pop_front() else { return };
            match self.sweep_page(domain, store, &prefix, cursor).await {
                Ok(Some(next)) => watcher.sweeps.lock().0.push_front((prefix, next)),
                Ok(None) => {}
                Err(StoreDown) => return watcher.sweeps.lock().0.push_front((prefix, cursor)),
            }
        }
    }

    async fn sweep_page(
        &self,
        domain: &Domain,
        store: &dyn AdminStore,
        prefix: &str,
        cursor: ScanCursor,
    ) -> Result<Option<ScanCursor>, StoreDown> {
        let Some((rule_index, limit)) =
            domain.policy.rules.iter().enumerate().find_map(|(index, rule)| {
                Some((index, rule.limits.iter().find(|limit| limit.counter_prefix == prefix)?))
            })
        else {
            return Ok(None);
        };
        let page = store.find_keys(&format!("{prefix}:"), cursor).await.map_err(|_| StoreDown)?;
        // A page may have one counter several times, in different windows.
        let keys: HashSet<_> = page.keys.into_iter().map(|(key, _)| key).collect();
        let counters = keys.into_iter().filter(Key::is_counter);
        let counters = counters.map(|key| self.inspected_counter(domain, rule_index, limit, key, iter::empty()));
        for counter in self.read_counters(counters.collect()).await? {
            let InspectedCounter { mut limit_status, charge, .. } = counter;
            // Without its plan, a counter's limit is not known. No request was refused, so only usage counts.
            let is_limit_known =
                |reading: &CounterReading| limit.plan_attribute().is_none() || reading.recorded_plan.is_some();
            limit_status.reading = limit_status
                .reading
                .filter(is_limit_known)
                .map(|reading| CounterReading { cost_fits: true, ..reading });
            let label = || ClientName::from_key(charge.key.attribute_values()).label;
            domain.alert_watcher.observe(ReadingSource::Sweep, &charge, &limit_status, label);
        }
        Ok(page.next_cursor)
    }
}
