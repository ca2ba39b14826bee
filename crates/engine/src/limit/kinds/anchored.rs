//! The kind of a `fixed` limit or a budget that has `starts`: a count in windows that begin at each key's own time.
//!
//! Only the stored state says which window is open, so all windows of a key share one value. The state is `[anchor]`,
//! followed by `[count, limit, plan, start, end]` for each window, newest first.

use std::{num::NonZeroU32, time::Duration};

use smallvec::{SmallVec, smallvec};

use super::fixed::add_to_count;
use crate::limit::{
    BillingCycle, CountedQuantity, LimitParameter, LimitReader, LuaLimitArguments, MAX_LIMIT_COUNT,
    MalformedCounterState, OutageChargeRefundMethod, PlanId, RawCounterState, RecordedLimit, RedisEncoding, RenewalDay,
    Time, TimeWindow, WindowUsage,
    kind_traits::{KindCounter, LimitKind},
    whole_micros,
};

/// The number of retained windows is capped because every decision reads them all.
const MAX_RETAINED_WINDOWS: u32 = 400;
/// A key's day is remembered for at least this long after its latest window.
const ANCHOR_LIFETIME: Duration = Duration::from_hours(366 * 24);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct AnchoredWindowLimit {
    pub amount: u64,
    pub plan: PlanId,
    pub period: Duration,
    /// Without a cycle, a window starts at the first request after the previous window.
    pub cycle: Option<BillingCycle>,
    /// This is the day that the request names. Without one, the stored day applies.
    pub renewal_day: Option<RenewalDay>,
    pub retention: Duration,
}

impl AnchoredWindowLimit {
    /// Returns how long the state is needed after its latest window has ended.
    fn lifetime_after_window(&self) -> Duration {
        // The window after a change of day lasts up to two periods, and starts where the stored one ended.
        self.cycle.as_ref().map_or(self.retention, |_| self.retention.max(ANCHOR_LIFETIME).max(3 * self.period))
    }
}

impl LimitKind for AnchoredWindowLimit {
    type Counter = AnchoredWindowCounter;

    const POLICY_KEY: &str = "fixed";
    const PARAMETERS: &[LimitParameter] = &[];
    const COUNTED_QUANTITY: CountedQuantity = CountedQuantity::Cost;

    fn read<R: LimitReader>(reader: &mut R) -> Result<Self, R::Error> {
        let (amount, period) = reader.value_as_quota()?;
        let cycle = BillingCycle::new(period, reader.time_zone()).filter(|_| reader.starts_on_a_given_day());
        if cycle.is_none() && reader.starts_on_a_given_day() {
            let help = "count by days, weeks, months or years, or write `starts: first_request`";
            return Err(reader.error(Some("starts"), "this period cannot start on a given day", help));
        }
        let retention = reader.positive_duration_parameter("retain")?.unwrap_or_default();
        if retention > period.duration() * MAX_RETAINED_WINDOWS {
            let message = format!("a limit with `starts` keeps at most {MAX_RETAINED_WINDOWS} ended windows");
            return Err(reader.error(Some("retain"), &message, "shorten `retain`, or remove `starts`"));
        }
        let plan = reader.plan().unwrap_or_default();
        Ok(Self { amount, plan, period: period.duration(), cycle, renewal_day: None, retention })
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

    fn counter_from_state(&self, state: &[u64], now: Time) -> Result<AnchoredWindowCounter, MalformedCounterState> {
        let (stored_anchor, windows) = decode(state)?;
        let mut windows: SmallVec<[CountedWindow; 1]> = windows.collect();
        let anchor = self.cycle.as_ref().map_or(0, |cycle| cycle.anchor(stored_anchor, self.renewal_day));
        let (limit, previous_end) =
            (RecordedLimit { amount: self.amount, plan: self.plan }, windows.first().map(|latest| latest.window.end));
        let is_started = previous_end.is_some_and(|end| now < end);
        if !is_started {
            let window = match &self.cycle {
                Some(cycle) => cycle.window(anchor, previous_end, now).ok_or(MalformedCounterState)?,
                None => TimeWindow { start: now, end: now + self.period },
            };
            windows.insert(0, CountedWindow { count: 0, limit, window });
        }
        Ok(AnchoredWindowCounter {
            current: windows.remove(0),
            ended: windows,
            is_started,
            anchor,
            has_new_anchor: stored_anchor != Some(anchor),
            limit,
            retention: self.retention,
            lifetime_after_window: self.lifetime_after_window(),
            now,
        })
    }

    fn lua_arguments(&self, now: Time) -> LuaLimitArguments {
        let durations = [self.retention, self.lifetime_after_window(), self.period].map(whole_micros);
        let mut arguments: LuaLimitArguments = std::iter::once(self.plan.0.into()).chain(durations).collect();
        if let Some(cycle) = &self.cycle {
            cycle.append_lua_arguments(self.renewal_day, now, &mut arguments);
        }
        arguments
    }

    fn redis_encoding(&self) -> RedisEncoding {
        RedisEncoding::List
    }

    fn for_local_fallback(&self, _instances: NonZeroU32) -> Self {
        self.clone()
    }

    fn outage_charge_refund_method(&self, _charged_at: Time, _now: Time) -> OutageChargeRefundMethod {
        // A window that the write-back has started does not contain the time of the charge.
        if self.cycle.is_some() { OutageChargeRefundMethod::Refund } else { OutageChargeRefundMethod::Credit }
    }

    fn for_peak_measurement(&self) -> Self {
        Self { amount: MAX_LIMIT_COUNT, retention: Duration::ZERO, ..self.clone() }
    }

    #[cfg(test)]
    fn from_random(numbers: crate::limit::RandomLimitNumbers) -> Self {
        use crate::limit::Period;

        let crate::limit::RandomLimitNumbers { amount, period, burst, extra_parameter_seed: seed } = numbers;
        let cycle_period = match period.as_secs() / Period::DAY_SECONDS {
            0 => Period::Seconds(period.as_secs()),
            1 => Period::Seconds(3 * Period::DAY_SECONDS),
            days => Period::Months(days.min(3600) / 30),
        };
        let cycle = BillingCycle::new(cycle_period, jiff::tz::TimeZone::get("America/Havana").unwrap());
        let date = seed.map(|seed| jiff::civil::date(2041, 2, 25) + jiff::Span::new().days((seed % 37).cast_signed()));
        let renewal_day = date.and_then(|date| cycle.as_ref()?.parse_renewal_day(date.to_string().as_bytes()));
        let retention = period * u32::try_from(burst % 3).unwrap();
        Self { amount, plan: numbers.plan(), period, cycle, renewal_day, retention }
    }

    fn retention(&self) -> Duration {
        self.retention
    }

    fn usage_by_window(&self, state: &[u64], _: Option<Time>) -> Result<Vec<WindowUsage>, MalformedCounterState> {
        let usage = |counted: CountedWindow| WindowUsage::new(counted.window, counted.count, counted.limit);
        Ok(decode(state)?.1.map(usage).collect())
    }
}

#[derive(Clone, Copy, Debug)]
struct CountedWindow {
    count: u64,
    limit: RecordedLimit,
    window: TimeWindow,
}

fn encode<'w>(anchor: u64, windows: impl Iterator<Item = &'w CountedWindow>) -> RawCounterState {
    let mut state: RawCounterState = smallvec![anchor];
    for &CountedWindow { count, limit, window } in windows {
        state.extend([count, limit.amount, limit.plan.0.into(), window.start.0, window.end.0]);
    }
    state
}

fn decode(state: &[u64]) -> Result<(Option<u64>, impl Iterator<Item = CountedWindow>), MalformedCounterState> {
    let (entries, []) = state.get(1..).unwrap_or_default().as_chunks() else {
        return Err(MalformedCounterState);
    };
    let windows = entries.iter().map(|&[count, amount, plan, start, end]| CountedWindow {
        count,
        limit: RecordedLimit::from_state(amount, plan),
        window: TimeWindow { start: Time(start), end: Time(end) },
    });
    Ok((state.first().copied(), windows))
}

#[derive(Debug)]
pub struct AnchoredWindowCounter {
    current: CountedWindow,
    ended: SmallVec<[CountedWindow; 1]>,
    /// The current window is stored only once something has been charged to it.
    is_started: bool,
    anchor: u64,
    has_new_anchor: bool,
    limit: RecordedLimit,
    retention: Duration,
    lifetime_after_window: Duration,
    now: Time,
}

impl AnchoredWindowCounter {
    fn stored_windows(&self) -> impl Iterator<Item = &CountedWindow> {
        self.is_started.then_some(&self.current).into_iter().chain(&self.ended)
    }
}

impl KindCounter for AnchoredWindowCounter {
    fn used(&self) -> u64 {
        self.current.count
    }

    fn charge(&mut self, cost: u64) {
        if !std::mem::replace(&mut self.is_started, true) {
            self.ended.retain(|ended| self.now < ended.window.end + self.retention);
        }
        self.current.count = add_to_count(self.current.count, cost);
    }

    fn credit(&mut self, amount: u64) {
        self.current.count -= amount;
    }

    fn refund(&mut self, cost: u64, charged_at: Time) -> bool {
        let mut stored = self.is_started.then_some(&mut self.current).into_iter().chain(&mut self.ended);
        let charged = stored.find(|counted| counted.window.contains(charged_at));
        charged.map(|counted| counted.count = counted.count.saturating_sub(cost)).is_some()
    }

    fn charge_ended_window(&mut self, cost: u64, spent_at: Time) -> bool {
        let ended = self.ended.iter_mut().find(|ended| ended.window.contains(spent_at));
        ended.map(|ended| ended.count = add_to_count(ended.count, cost)).is_some()
    }

    fn refunds_without_usage(&self) -> bool {
        true
    }

    /// A counter with no windows of its own takes over those of `other`, so that they move with it to a new key.
    fn merge(&mut self, other: &Self, multiplier: u64) {
        if !self.has_history() {
            (self.current.window, self.anchor) = (other.current.window, other.anchor);
            self.ended.clone_from(&other.ended);
        }
        if other.is_started {
            self.charge(other.current.count.saturating_mul(multiplier).min(MAX_LIMIT_COUNT));
        }
    }

    fn time_when_usage_falls_to(&self, _level: u64) -> Time {
        self.current.window.end
    }

    fn to_state(&self) -> RawCounterState {
        encode(self.anchor, self.stored_windows())
    }

    /// The latest window stays even if it has ended, because the next one starts from it.
    fn to_current_state(&self) -> RawCounterState {
        encode(self.anchor, self.stored_windows().take(1))
    }

    fn kept_until(&self) -> Time {
        self.stored_windows().next().map_or(self.now, |latest| latest.window.end + self.lifetime_after_window)
    }

    fn has_history(&self) -> bool {
        self.stored_windows().next().is_some()
    }

    fn window(&self) -> TimeWindow {
        self.current.window
    }

    fn recorded_plan(&self) -> Option<PlanId> {
        self.stored_windows().next().filter(|_| self.now < self.kept_until()).map(|latest| latest.limit.plan)
    }

    fn is_record_outdated(&self) -> bool {
        self.is_started && (self.has_new_anchor || self.current.limit != self.limit)
    }

    fn update_record(&mut self) {
        (self.current.limit, self.has_new_anchor) = (self.limit, false);
    }
}
