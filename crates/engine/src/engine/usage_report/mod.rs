//! Reports what keys have used of their `fixed` limits, budgets and balances, a page at a time and without charging.

mod one_key;
mod window_choice;

pub use self::window_choice::{MissingWindows, WindowChoice};
use super::Engine;
use crate::{
    limit::{Counter, MalformedCounterState, Time, TimeWindow, UNLIMITED, WindowUsage},
    policy::{EffectiveLimit, Limit},
    store::{CounterScanCursor, CounterScanError, CounterSet, Key, StoreError, StoreStack, StoredCounter},
};

/// Says what one key used of one limit in one window.
#[derive(Clone, Debug)]
pub struct KeyUsage<'d> {
    pub limit: &'d Limit,
    pub key: Key,
    pub window: TimeWindow,
    pub used: u64,
    /// This is what an ended window recorded, or what is in force for the open one. It is `None` if unlimited.
    pub allowed: Option<u64>,
    pub plan: Option<&'d str>,
}

pub struct KeyUsagePage<'d> {
    pub rows: Vec<KeyUsage<'d>>,
    /// Only the same report, made as of the same time, can go on from this position.
    pub next_position: Option<Vec<u64>>,
}

#[derive(Debug, thiserror::Error)]
pub enum UsageReportError {
    #[error(transparent)]
    Scan(#[from] CounterScanError),
    #[error("a window of the report has become older than its `retain`")]
    WindowExpired,
    #[error("this cursor is not from a page of this report")]
    UnknownPosition,
}

impl From<StoreError> for UsageReportError {
    fn from(error: StoreError) -> Self {
        Self::Scan(error.into())
    }
}

pub struct UsageReport<'d> {
    engine: &'d Engine,
    stores: &'d StoreStack,
    choice: WindowChoice,
    /// Every page chooses its windows as of this time, so a report that runs past midnight keeps to them.
    as_of: Time,
    /// Each limit's counters are the set at the same index.
    limits: Vec<&'d Limit>,
    sets: Vec<CounterSet>,
    /// These limits have no rows, so that a part of a limit's windows is never taken for the whole.
    pub omitted_limits: Vec<(&'d Limit, MissingWindows)>,
}

impl Limit {
    /// Returns whether usage reports cover the limit.
    pub fn has_usage_report(&self) -> bool {
        self.has_windows() || self.is_balance()
    }

    /// Names the limit's counters in the chosen windows.
    pub fn counter_set(&self, choice: WindowChoice, now: Time) -> CounterSet {
        let algorithm = EffectiveLimit::without_overrides(self).algorithm().into_owned();
        let starts = algorithm.calendar().map(|calendar| choice.starts_in(calendar, algorithm.retention(), now));
        CounterSet {
            counter_prefix: self.counter_prefix.clone(),
            algorithm,
            placement: self.counter_placement,
            window_starts: starts.unwrap_or_default(),
        }
    }
}

impl<'d> UsageReport<'d> {
    /// Prepares a report on those of `limits` that have windows or a balance.
    pub fn new(
        engine: &'d Engine,
        stores: &'d StoreStack,
        limits: &'d [Limit],
        choice: WindowChoice,
        as_of: Time,
    ) -> Self {
        let (sets, omitted_limits) = (Vec::new(), Vec::new());
        let mut report = Self { engine, stores, choice, as_of, limits: Vec::new(), sets, omitted_limits };
        for limit in limits.iter().filter(|limit| limit.has_usage_report()) {
            let set = limit.counter_set(choice, as_of);
            if let Some(reason) = choice.missing_windows(&set.algorithm, as_of, as_of) {
                report.omitted_limits.push((limit, reason));
            } else {
                report.limits.push(limit);
                report.sets.push(set);
            }
        }
        report
    }

    /// Returns the counters that the report reads. The list is empty if every limit is omitted.
    pub fn counter_sets(&self) -> &[CounterSet] {
        &self.sets
    }

    /// Returns the rows of the next keys, in no order. A window in which a key used nothing has no row.
    pub async fn page_of_all_keys(&self, position: Option<&[u64]>) -> Result<KeyUsagePage<'d>, UsageReportError> {
        let cursor = position.map_or_else(|| Some(CounterScanCursor::default()), CounterScanCursor::from_numbers);
        let page = self.stores.scan_counters(&self.sets, cursor.ok_or(UsageReportError::UnknownPosition)?).await?;
        if position.is_some() {
            self.require_windows_retained().await?;
        }
        let mut rows = Vec::new();
        for counter in &page.counters {
            let limit = self.limits[counter.set_index];
            for usage in self.windows_of(counter)? {
                if (usage.used > 0 || limit.is_balance()) && self.is_chosen(usage.window, counter) {
                    let effective = self.engine.effective_limit(limit, &counter.address.key);
                    rows.push(self.row(counter, usage, effective.with_plan(usage.plan.unwrap_or_default()))?);
                }
            }
        }
        Ok(KeyUsagePage { rows, next_position: page.next_cursor.map(|cursor| cursor.to_numbers()) })
    }

    /// Fails if a retained window has expired since the report began, because later pages would lack it.
    async fn require_windows_retained(&self) -> Result<(), UsageReportError> {
        let now = self.stores.current_time().await?;
        let mut missing = self.sets.iter().map(|set| self.choice.missing_windows(&set.algorithm, self.as_of, now));
        let has_expired = missing.any(|missing| matches!(missing, Some(MissingWindows::Expired(_))));
        if has_expired { Err(UsageReportError::WindowExpired) } else { Ok(()) }
    }

    fn windows_of(&self, counter: &StoredCounter) -> Result<Vec<WindowUsage>, StoreError> {
        let algorithm = &self.sets[counter.set_index].algorithm;
        algorithm.usage_by_window(&counter.state, counter.address.window_start, self.as_of).map_err(malformed(counter))
    }

    fn is_chosen(&self, window: TimeWindow, counter: &StoredCounter) -> bool {
        let set = &self.sets[counter.set_index];
        match counter.address.window_start {
            Some(start) => set.window_starts.contains(&start),
            None => self.choice.includes(window, &set.algorithm, &counter.state, self.as_of),
        }
    }

    /// `effective` gives the numbers of an open window, and of an ended one that recorded none.
    fn row(
        &self,
        counter: &StoredCounter,
        WindowUsage { window, used, limit: recorded, plan }: WindowUsage,
        effective: EffectiveLimit<'d>,
    ) -> Result<KeyUsage<'d>, StoreError> {
        let limit = self.limits[counter.set_index];
        let (allowed, plan) = match recorded.zip(plan).filter(|_| window.end <= self.as_of) {
            Some((amount, plan)) => (Some(amount).filter(|&amount| amount != UNLIMITED), limit.plan_name(plan)),
            None if effective.is_unlimited() => (None, effective.plan_name()),
            None if limit.is_balance() => (Some(self.open(counter, effective)?.capacity()), effective.plan_name()),
            None => (Some(effective.amount()), effective.plan_name()),
        };
        Ok(KeyUsage { limit, key: counter.address.key.clone(), window, used, allowed, plan })
    }

    fn open(&self, counter: &StoredCounter, effective: EffectiveLimit<'d>) -> Result<Counter, StoreError> {
        Counter::from_state(&effective.algorithm(), &counter.state, self.as_of).map_err(malformed(counter))
    }
}

fn malformed(counter: &StoredCounter) -> impl FnOnce(MalformedCounterState) -> StoreError {
    |_| StoreError::Malformed(counter.address.key.name().into())
}
