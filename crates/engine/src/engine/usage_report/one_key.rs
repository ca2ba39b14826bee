//! Reports the usage of one key, whose counters are found by their names and need no scan.

use std::cmp::Reverse;

use super::{KeyUsage, KeyUsagePage, UsageReport, UsageReportError, window_choice::just_before};
use crate::{
    engine::InspectedCounter,
    limit::{PlanId, Time, WindowUsage},
    store::{COUNTERS_PER_PAGE, CounterAddress, Key, StoreError, StoredCounter},
};

/// At least this many windows are read, to learn the plan of a key that has not yet used the open one.
const WINDOWS_READ_FOR_PLAN: usize = 3;

impl<'d> UsageReport<'d> {
    /// Returns the rows of the key that `counters` name, with each limit's newest window first. The open window has a
    /// row even if nothing is used. A page has up to a thousand windows of each limit.
    pub async fn page_of_key(
        &self,
        counters: &[InspectedCounter<'d>],
        position: Option<&[u64]>,
    ) -> Result<KeyUsagePage<'d>, UsageReportError> {
        // The position has a time for each limit. The windows that start before it are still to be read.
        let mut bounds = position.map_or_else(|| vec![Time::NEVER.0; self.sets.len()], Vec::from);
        if bounds.len() != self.sets.len() {
            return Err(UsageReportError::UnknownPosition);
        }
        let (mut stored, mut unread) = (Vec::new(), Vec::new());
        for (set_index, bound) in bounds.iter_mut().enumerate().filter(|(_, bound)| **bound > 0) {
            let is_of_set =
                |counter: &&InspectedCounter<'_>| counter.key().limit_name() == self.sets[set_index].counter_prefix;
            let before = Time(std::mem::take(bound));
            if let Some(counter) = counters.iter().find(is_of_set) {
                let (starts, next_bound) = self.window_starts_before(set_index, before);
                stored.extend(self.read_key(set_index, counter.key(), &starts).await?);
                unread.push((set_index, counter));
                *bound = next_bound.0;
            }
        }

        let mut rows = Vec::new();
        for (set_index, counter) in unread {
            rows.extend(self.rows_of_limit(set_index, counter, &stored, position.is_none())?);
        }
        Ok(KeyUsagePage { rows, next_position: bounds.iter().any(|&bound| bound > 0).then_some(bounds) })
    }

    /// Returns the starts in the names of the next counters, and the bound of the following page, which is 0 if there
    /// is none.
    fn window_starts_before(&self, set_index: usize, bound: Time) -> (Vec<Option<Time>>, Time) {
        let set = &self.sets[set_index];
        let Some(calendar) = set.algorithm.calendar() else { return (vec![None], Time(0)) };
        let (mut starts, mut bound) = (Vec::new(), bound.min(set.window_starts.end));
        while starts.len() < WINDOWS_READ_FOR_PLAN
            || (set.window_starts.start < bound && starts.len() < COUNTERS_PER_PAGE)
        {
            bound = calendar.window(just_before(bound)).start;
            starts.push(Some(bound));
        }
        (starts, if set.window_starts.start < bound { bound } else { Time(0) })
    }

    /// Returns the key's counters that exist. While the secret is being changed, they may be under either digest.
    async fn read_key(
        &self,
        set_index: usize,
        key: &Key,
        starts: &[Option<Time>],
    ) -> Result<Vec<StoredCounter>, StoreError> {
        let keys = std::iter::once(key).chain(key.under_previous_secret());
        let address = |key: &Key, window_start| CounterAddress { key: key.clone(), window_start };
        let addresses: Vec<_> = keys.flat_map(|key| starts.iter().map(move |&start| address(key, start))).collect();
        let states = self.stores.read_stored_counters(&self.sets[set_index], &addresses).await?;
        let found = addresses.into_iter().zip(states).filter(|(_, state)| !state.is_empty());
        Ok(found.map(|(address, state)| StoredCounter { set_index, address, state }).collect())
    }

    fn rows_of_limit(
        &self,
        set_index: usize,
        inspected: &InspectedCounter<'d>,
        stored: &[StoredCounter],
        is_first_page: bool,
    ) -> Result<Vec<KeyUsage<'d>>, StoreError> {
        let (limit, mut effective) = (self.limits[set_index], inspected.limit_status.effective);
        if !inspected.is_plan_known {
            effective = effective.with_plan(self.latest_plan(set_index, stored)?);
        }
        let mut rows: Vec<KeyUsage<'d>> = Vec::new();
        let mut own = stored.iter().filter(|counter| counter.set_index == set_index);
        for counter in own.clone() {
            for usage in self.windows_of(counter)? {
                if (usage.used > 0 || limit.is_balance()) && self.is_chosen(usage.window, counter) {
                    rows.push(self.row(counter, usage, effective)?);
                }
            }
        }
        rows.sort_by_key(|row| Reverse(row.window.start));
        // One window is under both digests if instances with different secrets have counted in it.
        rows.dedup_by(|repeated, kept| {
            let is_same_window = repeated.window == kept.window;
            kept.used += if is_same_window { repeated.used } else { 0 };
            is_same_window
        });

        if is_first_page && rows.first().is_none_or(|newest| newest.window.end <= self.as_of) {
            // Only a counter that holds all of its windows can say which one is open.
            let state = own.find(|counter| counter.address.window_start.is_none()).map(|counter| counter.state.clone());
            let window_start = self.sets[set_index].algorithm.window(self.as_of).map(|window| window.start);
            let address = CounterAddress { key: inspected.key().clone(), window_start };
            let unused = StoredCounter { set_index, address, state: state.unwrap_or_default() };
            let window = self.open(&unused, effective)?.window();
            if self.is_chosen(window, &unused) {
                rows.insert(0, self.row(&unused, WindowUsage { window, used: 0, limit: None, plan: None }, effective)?);
            }
        }
        Ok(rows)
    }

    /// Returns the plan that the limit's open window has recorded. Without one, it returns that of the key's latest
    /// window under any limit whose table is by the same attribute.
    fn latest_plan(&self, set_index: usize, stored: &[StoredCounter]) -> Result<PlanId, StoreError> {
        let (attribute, mut recorded) = (self.limits[set_index].plan_attribute(), Vec::new());
        for counter in stored.iter().filter(|counter| self.limits[counter.set_index].plan_attribute() == attribute) {
            for WindowUsage { window, plan, .. } in self.windows_of(counter)? {
                let is_open = self.as_of < window.end;
                recorded.extend(
                    plan.map(|plan| ((is_open, is_open && counter.set_index == set_index, window.start), plan)),
                );
            }
        }
        Ok(recorded.into_iter().max_by_key(|&(rank, _)| rank).map(|(_, plan)| plan).unwrap_or_default())
    }
}
