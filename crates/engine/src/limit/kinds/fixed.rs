//! The `fixed` kind of limit: a count that starts again in each calendar window.
//!
//! The state is `[count]`, or `[count, plan]` if the limit has a table, or `[count, limit, plan]` if it has `retain`. Each
//! window has its own key, so the state need not name its window.

use std::{num::NonZeroU32, time::Duration};

use smallvec::smallvec;

use crate::limit::{
    CountedQuantity, LimitParameter, LimitReader, LuaLimitArguments, MAX_LIMIT_COUNT, MalformedCounterState,
    OutageChargeRefundMethod, PlanId, RawCounterState, RedisEncoding, Time, TimeWindow, WindowCalendar, WindowUsage,
    kind_traits::{KindCounter, LimitKind},
};

/// The count stops growing here. This is above every limit, and adding one more cost is still exact in Lua.
const MAX_STORED_COUNT: u64 = 4 * MAX_LIMIT_COUNT;

pub(super) fn add_to_count(count: u64, cost: u64) -> u64 {
    count.saturating_add(cost).min(MAX_STORED_COUNT)
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct FixedWindowLimit {
    pub amount: u64,
    pub calendar: WindowCalendar,
    pub retention: Duration,
    /// If this is set, counters record it.
    pub plan: Option<PlanId>,
}

impl FixedWindowLimit {
    pub fn new(amount: u64, calendar: WindowCalendar) -> Self {
        Self { amount, calendar, retention: Duration::ZERO, plan: None }
    }
}

impl LimitKind for FixedWindowLimit {
    type Counter = FixedWindowCounter;

    const POLICY_KEY: &str = "fixed";
    const PARAMETERS: &[LimitParameter] = &[];
    const COUNTED_QUANTITY: CountedQuantity = CountedQuantity::Cost;

    fn read<R: LimitReader>(reader: &mut R) -> Result<Self, R::Error> {
        let (amount, period) = reader.value_as_quota()?;
        let retention = reader.positive_duration_parameter("retain")?;
        Ok(Self {
            amount,
            calendar: WindowCalendar::Local { period, zone: reader.time_zone() },
            retention: retention.unwrap_or_default(),
            plan: reader.plan().or(retention.map(|_| PlanId::DEFAULT)),
        })
    }

    fn amount(&self) -> u64 {
        self.amount
    }

    fn set_amount(&mut self, amount: u64) {
        self.amount = amount;
    }

    fn capacity(&self) -> u64 {
        self.amount
    }

    fn counter_from_state(&self, state: &[u64], now: Time) -> Result<FixedWindowCounter, MalformedCounterState> {
        let (count, recorded) = decode(state)?;
        Ok(FixedWindowCounter {
            count,
            window: self.calendar.window(now),
            retention: self.retention,
            recorded,
            limit: self.plan.map(|plan| Record { plan, amount: (!self.retention.is_zero()).then_some(self.amount) }),
        })
    }

    fn lua_arguments(&self, now: Time) -> LuaLimitArguments {
        let TimeWindow { start, end } = self.calendar.window(now);
        let mut arguments: LuaLimitArguments = smallvec![end.0, start.0];
        arguments.extend(self.plan.into_iter().flat_map(|plan| [(end + self.retention).0, plan.0.into()]));
        arguments
    }

    fn redis_encoding(&self) -> RedisEncoding {
        RedisEncoding::Integer
    }

    fn for_local_fallback(&self, _instances: NonZeroU32) -> Self {
        self.clone()
    }

    fn outage_charge_refund_method(&self, _charged_at: Time, _now: Time) -> OutageChargeRefundMethod {
        OutageChargeRefundMethod::Refund
    }

    fn for_peak_measurement(&self) -> Self {
        Self::new(MAX_LIMIT_COUNT, self.calendar.clone())
    }

    #[cfg(test)]
    fn from_random(numbers: crate::limit::RandomLimitNumbers) -> Self {
        let period = crate::limit::Period::Seconds(numbers.period.as_secs());
        let zone = jiff::tz::TimeZone::get("America/New_York").unwrap();
        let plain = Self::new(numbers.amount, WindowCalendar::Local { period, zone });
        match numbers.extra_parameter_seed {
            Some(seed) if seed % 2 == 0 => Self { plan: Some(numbers.plan()), ..plain },
            Some(_) => Self { retention: numbers.period, plan: Some(numbers.plan()), ..plain },
            None => plain,
        }
    }

    fn calendar(&self) -> Option<&WindowCalendar> {
        Some(&self.calendar)
    }

    fn calendar_mut(&mut self) -> Option<&mut WindowCalendar> {
        Some(&mut self.calendar)
    }

    fn retention(&self) -> Duration {
        self.retention
    }

    fn usage_by_window(&self, state: &[u64], start: Option<Time>) -> Result<Vec<WindowUsage>, MalformedCounterState> {
        let (count, recorded) = decode(state)?;
        // The key's own start is kept, because an ended window may be from before a change of time zone.
        let usage = |start| WindowUsage {
            window: TimeWindow { start, ..self.calendar.window(start) },
            used: count,
            limit: recorded.and_then(|record| record.amount),
            plan: recorded.map(|record| record.plan),
        };
        Ok(start.filter(|_| !state.is_empty()).map(usage).into_iter().collect())
    }
}

/// Holds the limit under which a counter was last changed. Only the report of an ended window needs the amount.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Record {
    plan: PlanId,
    amount: Option<u64>,
}

fn decode(state: &[u64]) -> Result<(u64, Option<Record>), MalformedCounterState> {
    match *state {
        [] => Ok((0, None)),
        [count] => Ok((count, None)),
        [count, plan] => Ok((count, Some(Record { plan: PlanId::from_state(plan), amount: None }))),
        [count, amount, plan] => Ok((count, Some(Record { plan: PlanId::from_state(plan), amount: Some(amount) }))),
        _ => Err(MalformedCounterState),
    }
}

#[derive(Debug)]
pub struct FixedWindowCounter {
    count: u64,
    window: TimeWindow,
    retention: Duration,
    recorded: Option<Record>,
    /// This is the limit to record with the next change.
    limit: Option<Record>,
}

impl KindCounter for FixedWindowCounter {
    fn used(&self) -> u64 {
        self.count
    }

    fn charge(&mut self, cost: u64) {
        self.count = add_to_count(self.count, cost);
    }

    fn credit(&mut self, amount: u64) {
        self.count -= amount;
    }

    /// A charge made in another window is not refunded here, because this window's count does not include it.
    fn refund(&mut self, cost: u64, charged_at: Time) -> bool {
        let still_counts = self.window.contains(charged_at);
        self.count -= if still_counts { cost.min(self.count) } else { 0 };
        still_counts
    }

    fn merge(&mut self, other: &Self, multiplier: u64) {
        self.charge(other.count.saturating_mul(multiplier).min(MAX_LIMIT_COUNT));
    }

    fn time_when_usage_falls_to(&self, _level: u64) -> Time {
        self.window.end
    }

    fn to_state(&self) -> RawCounterState {
        let mut state: RawCounterState = smallvec![self.count];
        if let Some(Record { plan, amount }) = self.recorded {
            state.extend(amount.into_iter().chain([plan.0.into()]));
        }
        state
    }

    fn kept_until(&self) -> Time {
        self.window.end + self.retention
    }

    fn window(&self) -> TimeWindow {
        self.window
    }

    fn recorded_plan(&self) -> Option<PlanId> {
        self.recorded.map(|limit| limit.plan)
    }

    fn is_record_outdated(&self) -> bool {
        self.limit.is_some() && self.recorded != self.limit && (self.recorded.is_some() || self.count > 0)
    }

    fn update_record(&mut self) {
        self.recorded = self.limit;
    }
}
