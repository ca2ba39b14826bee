//! The `balance` kind of limit: money that starts at an amount, and that only top-ups and refunds raise.
//!
//! The state is `[spent, starting amount, plan, added, time of the latest top-up]`, and the balance is the starting
//! amount plus `added` less `spent`. A top-up first cancels `spent`, so the numbers stay small however long a customer
//! stays, and the usage is the share of the latest top-up that has gone.

use std::num::NonZeroU32;

use smallvec::smallvec;

use super::fixed::MAX_STORED_COUNT;
use crate::limit::{
    CountedQuantity, LimitParameter, LimitReader, LuaLimitArguments, MAX_LIMIT_COUNT, MalformedCounterState,
    OutageChargeRefundMethod, PlanId, RawCounterState, RecordedLimit, RedisEncoding, Time, TimeWindow, UNLIMITED,
    WindowUsage,
    kind_traits::{KindCounter, LimitKind},
};

/// With this cap a capacity stays below [`MAX_STORED_COUNT`], so a saturated count never fits.
const MAX_ADDED: u64 = 2 * MAX_LIMIT_COUNT;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BalanceLimit {
    pub starting_amount: u64,
    pub plan: PlanId,
}

impl BalanceLimit {
    /// Returns the starting amount of a stored balance. An edit of the policy neither gives nor takes money. A change of
    /// plan takes none, and gives what the new plan has beyond the old.
    fn start_after(&self, stored: RecordedLimit) -> u64 {
        match stored.amount.max(self.starting_amount) {
            UNLIMITED.. => self.starting_amount,
            _ if stored.plan == self.plan => stored.amount,
            higher => higher,
        }
    }
}

impl LimitKind for BalanceLimit {
    type Counter = BalanceCounter;

    const POLICY_KEY: &str = "balance";
    const PARAMETERS: &[LimitParameter] = &[];
    const COUNTED_QUANTITY: CountedQuantity = CountedQuantity::Cost;

    fn read<R: LimitReader>(reader: &mut R) -> Result<Self, R::Error> {
        if reader.has_period()? {
            let help = "write `balance: 10`; for money that comes back each period, use `budget`";
            return Err(reader.error(None, "a `balance` has no period", help));
        }
        Ok(Self { starting_amount: reader.value_as_amount()?, plan: reader.plan().unwrap_or_default() })
    }

    fn amount(&self) -> u64 {
        self.starting_amount
    }

    fn set_amount(&mut self, amount: u64) {
        self.starting_amount = amount;
    }

    fn capacity(&self) -> u64 {
        self.starting_amount
    }

    fn counter_from_state(&self, state: &[u64], now: Time) -> Result<BalanceCounter, MalformedCounterState> {
        let (stored, spent, added, topped_up_at) = match *state {
            [] => (None, 0, 0, 0),
            [spent, amount, plan, added, topped_up_at] => {
                (Some(RecordedLimit::from_state(amount, plan)), spent, added, topped_up_at)
            }
            _ => return Err(MalformedCounterState),
        };
        let in_policy = RecordedLimit { amount: self.starting_amount, plan: self.plan };
        Ok(BalanceCounter {
            spent,
            added,
            topped_up_at: Time(topped_up_at),
            start: RecordedLimit {
                amount: stored.map_or(in_policy.amount, |stored| self.start_after(stored)),
                ..in_policy
            },
            stored_start: stored,
            start_in_policy: in_policy,
            is_cleared: false,
            now,
        })
    }

    fn lua_arguments(&self, _now: Time) -> LuaLimitArguments {
        smallvec![self.plan.0.into()]
    }

    fn redis_encoding(&self) -> RedisEncoding {
        RedisEncoding::List
    }

    fn for_local_fallback(&self, _instances: NonZeroU32) -> Self {
        *self
    }

    fn outage_charge_refund_method(&self, _charged_at: Time, _now: Time) -> OutageChargeRefundMethod {
        OutageChargeRefundMethod::Refund
    }

    fn for_peak_measurement(&self) -> Self {
        Self { starting_amount: UNLIMITED, ..*self }
    }

    #[cfg(test)]
    fn from_random(numbers: crate::limit::RandomLimitNumbers) -> Self {
        Self { starting_amount: numbers.amount, plan: numbers.plan() }
    }

    fn usage_by_window(&self, state: &[u64], _: Option<Time>) -> Result<Vec<WindowUsage>, MalformedCounterState> {
        let counter = self.counter_from_state(state, Time(0))?;
        let capacity = |start: RecordedLimit| RecordedLimit { amount: start.amount + counter.added, ..start };
        let usage = |start| WindowUsage::new(counter.window(), counter.spent, Some(capacity(start)));
        Ok(counter.stored_start.map(usage).into_iter().collect())
    }
}

#[derive(Debug)]
pub struct BalanceCounter {
    spent: u64,
    added: u64,
    topped_up_at: Time,
    start: RecordedLimit,
    /// This is `None` while the balance has no stored state.
    stored_start: Option<RecordedLimit>,
    start_in_policy: RecordedLimit,
    is_cleared: bool,
    now: Time,
}

impl BalanceCounter {
    /// Raises the balance, by lowering `spent` as far as it goes.
    fn raise(&mut self, amount: u64) {
        let cancelled = amount.min(self.spent);
        (self.spent, self.added) = (self.spent - cancelled, (self.added + (amount - cancelled)).min(MAX_ADDED));
        self.is_cleared = false;
    }
}

impl KindCounter for BalanceCounter {
    fn used(&self) -> u64 {
        self.spent
    }

    fn capacity(&self) -> Option<u64> {
        Some(self.start.amount + self.added)
    }

    fn charge(&mut self, cost: u64) {
        (self.spent, self.is_cleared) = ((self.spent + cost).min(MAX_STORED_COUNT), false);
    }

    fn credit(&mut self, amount: u64) {
        self.raise(amount);
    }

    fn refund(&mut self, cost: u64, _charged_at: Time) -> bool {
        self.raise(cost);
        true
    }

    fn refunds_without_usage(&self) -> bool {
        true
    }

    fn earn(&mut self, amount: u64) -> bool {
        let added = std::mem::take(&mut self.added);
        self.raise(added + amount);
        self.topped_up_at = self.now;
        true
    }

    fn earned(&self) -> u64 {
        self.added
    }

    fn forget(&mut self) -> Option<bool> {
        (self.spent, self.added, self.topped_up_at, self.start) = (0, 0, Time(0), self.start_in_policy);
        self.is_cleared = true;
        Some(self.stored_start.take().is_some())
    }

    /// A balance with no stored state takes over the start of `other`, so that it moves with it to a new key.
    fn merge(&mut self, other: &Self, multiplier: u64) {
        if self.stored_start.is_none() {
            (self.start, self.topped_up_at) = (other.start, other.topped_up_at);
        }
        self.charge(other.spent.saturating_mul(multiplier).min(MAX_STORED_COUNT));
        self.added = (self.added + other.added).min(MAX_ADDED);
    }

    fn time_when_usage_falls_to(&self, _level: u64) -> Time {
        if self.stored_start.is_some() { Time::NEVER } else { self.now }
    }

    fn time_when_fits(&self, _cost: u64, _capacity: u64) -> Option<Time> {
        None
    }

    fn to_state(&self) -> RawCounterState {
        if self.is_cleared {
            return RawCounterState::new();
        }
        smallvec![self.spent, self.start.amount, self.start.plan.0.into(), self.added, self.topped_up_at.0]
    }

    fn has_history(&self) -> bool {
        self.stored_start.is_some()
    }

    fn window(&self) -> TimeWindow {
        TimeWindow { start: self.topped_up_at, end: Time::NEVER }
    }

    fn recorded_plan(&self) -> Option<PlanId> {
        self.stored_start.map(|start| start.plan)
    }

    fn is_record_outdated(&self) -> bool {
        self.stored_start.is_some_and(|stored| stored != self.start)
    }

    fn update_record(&mut self) {
        self.stored_start = (!self.is_cleared).then_some(self.start);
    }
}
