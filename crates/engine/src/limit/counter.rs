//! A counter of any kind of limit: it has a capacity and a usage, and the usage falls as time passes.

use std::time::Duration;

use smallvec::SmallVec;

use super::{
    Algorithm, PlanId, Time, TimeWindow,
    kind_traits::KindCounter,
    kinds::{AnyCounter, dispatch},
};

/// Holds the numbers that a store keeps for a counter. Each kind defines the layout, and a new counter has none.
pub type RawCounterState = SmallVec<[u64; 3]>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExpiringCounterState {
    pub state: RawCounterState,
    /// From this time on, the state counts nothing.
    pub expires_at: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a stored value is not a counter of its kind")]
pub struct MalformedCounterState;

/// Says how long a client must wait for a cost to fit or a ban to end, if nothing else is charged meanwhile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum WaitTime {
    For(Duration),
    /// The cost is larger than the capacity, or the ban has no end.
    Never,
}

impl WaitTime {
    pub const NONE: Self = Self::For(Duration::ZERO);
}

/// Holds a stored counter that has been decoded and brought up to one moment, and tracks whether it has changed.
#[derive(Debug)]
pub struct Counter {
    inner: AnyCounter,
    limit_capacity: u64,
    now: Time,
    changed: bool,
}

impl Counter {
    pub fn from_state(algorithm: &Algorithm, state: &[u64], now: Time) -> Result<Self, MalformedCounterState> {
        Ok(Self {
            inner: AnyCounter::open(algorithm, state, now)?,
            limit_capacity: algorithm.capacity(),
            now,
            changed: false,
        })
    }

    pub fn now(&self) -> Time {
        self.now
    }

    pub fn used(&self) -> u64 {
        dispatch!(AnyCounter, &self.inner, counter => counter.used())
    }

    pub fn capacity(&self) -> u64 {
        dispatch!(AnyCounter, &self.inner, counter => counter.capacity()).unwrap_or(self.limit_capacity)
    }

    /// Returns the open window, or for a balance the time since its latest top-up. It is [`TimeWindow::ALWAYS`] for a
    /// kind that has no windows.
    pub fn window(&self) -> TimeWindow {
        dispatch!(AnyCounter, &self.inner, counter => counter.window())
    }

    pub fn recorded_plan(&self) -> Option<PlanId> {
        dispatch!(AnyCounter, &self.inner, counter => counter.recorded_plan())
    }

    /// Returns until when a store keeps the state.
    pub fn kept_until(&self) -> Time {
        dispatch!(AnyCounter, &self.inner, counter => counter.kept_until())
    }

    /// Returns whether the state holds anything that an empty one would lose, such as ended windows.
    pub fn is_worth_keeping(&self) -> bool {
        !self.is_empty() || dispatch!(AnyCounter, &self.inner, counter => counter.has_history())
    }

    /// Returns the unspent room that [`Self::earn`] has added, in the same units.
    pub fn earned(&self) -> u64 {
        dispatch!(AnyCounter, &self.inner, counter => counter.earned())
    }

    /// Returns whether the counter has neither usage nor earned room.
    pub fn is_empty(&self) -> bool {
        self.used() == 0 && self.earned() == 0
    }

    /// Returns how much charging `cost` would add to the usage.
    pub fn added_usage(&self, cost: u64) -> u64 {
        dispatch!(AnyCounter, &self.inner, counter => counter.added_usage(cost))
    }

    pub fn fits(&self, cost: u64) -> bool {
        self.used().saturating_add(self.added_usage(cost)) <= self.capacity()
    }

    pub fn remaining(&self) -> u64 {
        self.capacity().saturating_sub(self.used())
            + dispatch!(AnyCounter, &self.inner, counter => counter.earned_room())
    }

    pub fn time_until_fits(&self, cost: u64) -> WaitTime {
        if self.fits(cost) {
            return WaitTime::NONE;
        }
        self.wait_time_until(
            dispatch!(AnyCounter, &self.inner, counter => counter.time_when_fits(cost, self.capacity())),
        )
    }

    /// Returns how long a request of this cost must be delayed if it is charged now.
    pub fn delay_for_cost(&self, cost: u64) -> Duration {
        if !(1..=self.capacity()).contains(&cost) {
            return Duration::ZERO;
        }
        dispatch!(AnyCounter, &self.inner, counter => counter.delay_for_cost(cost))
    }

    /// Returns how long it takes until [`Self::delay_for_cost`] is at most `max_delay`.
    pub fn time_until_delay_falls_to(&self, cost: u64, max_delay: Duration) -> WaitTime {
        if self.delay_for_cost(cost) <= max_delay {
            return WaitTime::NONE;
        }
        self.wait_time_until(
            dispatch!(AnyCounter, &self.inner, counter => counter.time_when_delay_falls_to(cost, max_delay)),
        )
    }

    /// Returns how long it takes until the cost fits and would be delayed by at most `max_delay`.
    pub fn time_until_admitted(&self, cost: u64, max_delay: Option<Duration>) -> WaitTime {
        let wait = self.time_until_fits(cost);
        max_delay.map_or(wait, |max_delay| wait.max(self.time_until_delay_falls_to(cost, max_delay)))
    }

    /// Returns how long it takes until [`Self::remaining`] next grows.
    pub fn time_until_remaining_grows(&self) -> Duration {
        self.time_when_usage_falls_to(self.used().min(self.capacity()).saturating_sub(1)).duration_since(self.now)
    }

    /// Counts a cost whether or not it fits, and returns the amount that a refund must undo.
    pub fn charge(&mut self, cost: u64) -> u64 {
        if cost > 0 {
            dispatch!(AnyCounter, &mut self.inner, counter => counter.charge(cost));
            self.note_change(true);
        }
        cost
    }

    /// Works like [`Self::charge`], except that a cost of 0 also marks a non-empty counter as changed. Storing the
    /// counter again then recomputes its expiry under the current limit.
    pub fn charge_and_refresh_expiry(&mut self, cost: u64) -> u64 {
        self.note_change(self.used() > 0);
        self.charge(cost)
    }

    /// Counts a cost in the ended window that contains `spent_at`, or in the open one if the state has no such window.
    pub fn charge_at(&mut self, cost: u64, spent_at: Time) {
        if cost > 0 && dispatch!(AnyCounter, &mut self.inner, counter => counter.charge_ended_window(cost, spent_at)) {
            self.note_change(true);
        } else {
            self.charge(cost);
        }
    }

    /// Lowers a balance. A top-up of nothing follows, so that the amount does not show as usage.
    pub fn take_back(&mut self, amount: u64) {
        if self.charge(amount) > 0 {
            dispatch!(AnyCounter, &mut self.inner, counter => counter.earn(0));
        }
    }

    /// Adds the usage of `other`, multiplied by `multiplier`. A counter of another kind adds nothing.
    pub fn merge(&mut self, other: &Self, multiplier: u64) {
        if other.is_worth_keeping() {
            self.inner.merge(&other.inner, multiplier);
            self.note_change(true);
        }
    }

    /// Returns the costs to charge to an empty counter so that it ends up with the same usage as this one.
    pub fn costs_to_reproduce_usage(&self) -> Vec<u64> {
        dispatch!(AnyCounter, &self.inner, counter => counter.costs_to_reproduce_usage())
    }

    /// Returns the state of an empty counter that starts to drain only once this one has drained. This matters only for
    /// a leaky bucket.
    pub fn empty_state_queued_behind(&self) -> RawCounterState {
        dispatch!(AnyCounter, &self.inner, counter => counter.empty_state_queued_behind())
    }

    /// Replaces the value hash `old` with `new` in a counter of distinct values. Other counters do not change.
    pub fn replace_distinct_fingerprint(&mut self, old: u64, new: u64) {
        self.changed |= dispatch!(AnyCounter, &mut self.inner, counter => counter.replace_fingerprint(old, new));
    }

    /// Tops up a balance, or gives a `conversion` counter room for more sends. Other kinds do not change.
    pub fn earn(&mut self, amount: u64) {
        let has_earned = amount > 0 && dispatch!(AnyCounter, &mut self.inner, counter => counter.earn(amount));
        self.note_change(has_earned);
    }

    /// Lowers the usage by up to `amount`, taking it off the most recent charges first.
    pub fn credit(&mut self, amount: u64) {
        let amount = amount.min(self.used());
        if amount > 0 {
            dispatch!(AnyCounter, &mut self.inner, counter => counter.credit(amount));
            self.note_change(true);
        }
    }

    /// Undoes the charge made at `charged_at`, if that charge still counts.
    pub fn refund(&mut self, cost: u64, charged_at: Time) {
        if cost > 0
            && (self.used() > 0 || dispatch!(AnyCounter, &self.inner, counter => counter.refunds_without_usage()))
        {
            let is_refunded = dispatch!(AnyCounter, &mut self.inner, counter => counter.refund(cost, charged_at));
            self.note_change(is_refunded);
        }
    }

    pub fn clear(&mut self) {
        match dispatch!(AnyCounter, &mut self.inner, counter => counter.forget()) {
            Some(had_state) => self.note_change(had_state),
            None => self.credit(u64::MAX),
        }
    }

    /// Lets a stored counter record the limit that has refused a charge, so that reports show a downgrade at once.
    pub fn record_refusing_limit(&mut self) {
        self.note_change(dispatch!(AnyCounter, &self.inner, counter => counter.is_record_outdated()));
    }

    /// Returns the state to store, or `None` if the counter has not changed since it was decoded.
    pub fn changed_state(&self) -> Option<ExpiringCounterState> {
        self.changed.then(|| self.snapshot())
    }

    pub fn snapshot(&self) -> ExpiringCounterState {
        dispatch!(AnyCounter, &self.inner, counter => {
            ExpiringCounterState { state: counter.to_state(), expires_at: counter.expires_at() }
        })
    }

    /// Works like [`Self::snapshot`], but leaves out ended windows, so that a cache of many counters stays small.
    pub fn current_snapshot(&self) -> ExpiringCounterState {
        dispatch!(AnyCounter, &self.inner, counter => {
            ExpiringCounterState { state: counter.to_current_state(), expires_at: counter.expires_at() }
        })
    }

    fn note_change(&mut self, has_changed: bool) {
        if has_changed {
            dispatch!(AnyCounter, &mut self.inner, counter => counter.update_record());
            self.changed = true;
        }
    }

    fn time_when_usage_falls_to(&self, level: u64) -> Time {
        dispatch!(AnyCounter, &self.inner, counter => counter.time_when_usage_falls_to(level))
    }

    fn wait_time_until(&self, time: Option<Time>) -> WaitTime {
        time.map_or(WaitTime::Never, |time| WaitTime::For(time.duration_since(self.now)))
    }
}
