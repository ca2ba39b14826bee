//! The `balance` kind of limit: money that starts at an amount, and that only top-ups and refunds raise.
//!
//! The state is `[spent, starting amount, plan, held, time of the latest top-up]`, and the balance is `held` less
//! `spent`. A top-up first settles `spent` against `held`, so the numbers stay small however long a customer stays, and
//! the usage is the share of the latest top-up that has gone. Under an unlimited plan, the starting amount is stored as
//! [`UNLIMITED`] plus the amount that the customer was given before.

use std::num::NonZeroU32;

use smallvec::smallvec;

use super::fixed::add_to_count;
use crate::limit::{
    CountedQuantity, LimitParameter, LimitReader, LuaLimitArguments, MAX_LIMIT_COUNT, MalformedCounterState,
    OutageChargeRefundMethod, PlanId, RawCounterState, RecordedLimit, RedisEncoding, Time, TimeWindow, UNLIMITED,
    WindowUsage,
    kind_traits::{KindCounter, LimitKind},
};

/// With this cap a capacity stays below the count at which [`add_to_count`] stops, so a saturated count never fits.
const MAX_HELD: u64 = 2 * MAX_LIMIT_COUNT;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BalanceLimit {
    pub starting_amount: u64,
    pub plan: PlanId,
}

impl BalanceLimit {
    /// Returns the starting amount of a stored balance. An edit of the policy neither gives nor takes money. A change of
    /// plan takes none, and gives what the new plan has beyond the old.
    fn start_after(&self, stored: RecordedLimit) -> u64 {
        match (self.starting_amount, stored.amount % UNLIMITED) {
            (UNLIMITED.., given) => UNLIMITED + given,
            _ if stored.plan == self.plan && stored.amount < UNLIMITED => stored.amount,
            (in_policy, given) => given.max(in_policy),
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
        let (stored, spent, held, topped_up_at) = match *state {
            [] => (None, 0, 0, 0),
            [spent, amount, plan, held, topped_up_at] => {
                (Some(RecordedLimit::from_state(amount, plan)), spent, held, topped_up_at)
            }
            _ => return Err(MalformedCounterState),
        };
        let in_policy = RecordedLimit { amount: self.starting_amount, plan: self.plan };
        let start = stored.map_or(in_policy.amount, |stored| self.start_after(stored));
        let newly_given = start % UNLIMITED - stored.map_or(0, |stored| stored.amount % UNLIMITED);
        Ok(BalanceCounter {
            spent,
            held: held.saturating_add(newly_given).min(MAX_HELD),
            topped_up_at: Time(topped_up_at),
            start: RecordedLimit { amount: start, ..in_policy },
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
        let usage = |stored: RecordedLimit| {
            let as_recorded = Self { starting_amount: stored.amount.min(UNLIMITED), plan: stored.plan };
            let amount = as_recorded.counter_from_state(state, Time(0))?.capacity().unwrap_or_default();
            Ok(WindowUsage::new(counter.window(), counter.spent, RecordedLimit { amount, ..stored }))
        };
        counter.stored_start.map(usage).into_iter().collect()
    }
}

#[derive(Debug)]
pub struct BalanceCounter {
    spent: u64,
    held: u64,
    topped_up_at: Time,
    start: RecordedLimit,
    /// This is `None` while the balance has no stored state.
    stored_start: Option<RecordedLimit>,
    start_in_policy: RecordedLimit,
    is_cleared: bool,
    now: Time,
}

impl BalanceCounter {
    /// Returns the starting amount that `held` has been given, which is never the unlimited one.
    fn given(&self) -> u64 {
        self.start.amount % UNLIMITED
    }

    /// Raises the balance, by lowering `spent` as far as it goes.
    fn raise(&mut self, amount: u64) {
        let cancelled = amount.min(self.spent);
        (self.spent, self.held) = (self.spent - cancelled, (self.held + (amount - cancelled)).min(MAX_HELD));
        self.is_cleared = false;
    }
}

impl KindCounter for BalanceCounter {
    fn used(&self) -> u64 {
        self.spent
    }

    fn capacity(&self) -> Option<u64> {
        Some(self.start.amount - self.given() + self.held)
    }

    fn charge(&mut self, cost: u64) {
        (self.spent, self.is_cleared) = (add_to_count(self.spent, cost), false);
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
        let held = std::mem::take(&mut self.held);
        self.raise(held + amount);
        self.topped_up_at = self.now;
        true
    }

    fn earned(&self) -> u64 {
        self.held.saturating_sub(self.given())
    }

    fn forget(&mut self) -> Option<bool> {
        (self.spent, self.topped_up_at, self.start) = (0, Time(0), self.start_in_policy);
        (self.held, self.is_cleared) = (self.given(), true);
        Some(self.stored_start.take().is_some())
    }

    /// A balance with no stored state takes over the start of `other`, so that it moves with it to a new key.
    fn merge(&mut self, other: &Self, multiplier: u64) {
        if self.stored_start.is_none() {
            (self.start, self.held, self.topped_up_at) = (other.start, other.given(), other.topped_up_at);
        }
        self.charge(other.spent.saturating_mul(multiplier));
        // Both were given a starting amount, and the sum may have only one.
        let held = self.held + other.held;
        self.held = held.saturating_sub(other.given()).min(MAX_HELD);
        self.charge(other.given().saturating_sub(held));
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
        smallvec![self.spent, self.start.amount, self.start.plan.0.into(), self.held, self.topped_up_at.0]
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
