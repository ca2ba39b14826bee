//! The `rate` kind of limit: a leaky bucket. It admits `burst + 1` units at once, and then `amount` per period. With
//! `delay_beyond`, only `delay_beyond + 1` units pass at once, and the rest of the burst is delayed.
//!
//! The state is `[debt, progress, drained_until]`. `debt` is the whole units still to drain at the time
//! `drained_until`, and `progress / period` is the fraction of the next unit that has drained. Nothing is rounded, so
//! the rate does not drift, and a debt in units keeps its meaning when the limit changes.

use std::{num::NonZeroU32, time::Duration};

use smallvec::smallvec;

use crate::limit::{
    CountedQuantity, LimitParameter, LimitReader, LimitWarning, LuaLimitArguments, MAX_LIMIT_COUNT,
    MalformedCounterState, OutageChargeRefundMethod, Period, RawCounterState, RedisEncoding, Time, UNLIMITED,
    kind_traits::{KindCounter, LimitKind},
    whole_micros,
};

/// A full bucket must drain within this time, which keeps a counter's expiry exact in Lua.
const MAX_DRAIN_TIME: Duration = Duration::from_secs(100 * 365 * Period::DAY_SECONDS);
const DELAY_BEYOND_PARAMETER: LimitParameter =
    LimitParameter { name: "delay_beyond", usage_hint: "on a `rate` that rejects", may_be_table: true };

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RateLimit {
    pub amount: u64,
    pub period: Duration,
    pub burst: u64,
    pub delay_beyond: Option<u64>,
    /// If this is true, `burst` follows `amount`, so that one period's units are admitted at once.
    pub holds_one_period: bool,
}

impl RateLimit {
    /// Returns a rate that delays nothing.
    pub const fn new(amount: u64, period: Duration, burst: u64) -> Self {
        Self { amount, period, burst, delay_beyond: None, holds_one_period: false }
    }

    fn max_undelayed_debt(&self) -> u64 {
        if self.amount == UNLIMITED { UNLIMITED } else { self.delay_beyond.unwrap_or(self.burst) + 1 }
    }
}

fn burst_of_one_period(amount: u64) -> u64 {
    if amount == UNLIMITED { 0 } else { amount.saturating_sub(1) }
}

impl LimitKind for RateLimit {
    type Counter = RateCounter;

    const POLICY_KEY: &str = "rate";
    const PARAMETERS: &[LimitParameter] = &[LimitParameter::BURST, DELAY_BEYOND_PARAMETER];
    const COUNTED_QUANTITY: CountedQuantity = CountedQuantity::Cost;

    fn read<R: LimitReader>(reader: &mut R) -> Result<Self, R::Error> {
        let (amount, period) = reader.value_as_quota()?;
        let period = period.duration();
        let written_burst = reader.amount_parameter(LimitParameter::BURST.name)?;
        // A model call costs thousands of tokens at once, so a bucket of one would admit none.
        let holds_one_period = written_burst.is_none() && reader.counts_tokens();
        let burst = if holds_one_period { burst_of_one_period(amount) } else { written_burst.unwrap_or(0) };
        let drain_micros = (u128::from(burst + 1) * period.as_micros()).checked_div(amount.into());
        if drain_micros > Some(MAX_DRAIN_TIME.as_micros()) {
            let message = "this burst would take over 100 years to drain";
            return Err(reader.error(Some(LimitParameter::BURST.name), message, "lower it, or raise the rate"));
        }
        let delay_beyond =
            if reader.may_delay() { reader.amount_parameter(DELAY_BEYOND_PARAMETER.name)? } else { None };
        Ok(Self { amount, period, burst, delay_beyond, holds_one_period })
    }

    fn amount(&self) -> u64 {
        self.amount
    }

    /// The burst is cut to what the new rate drains within [`MAX_DRAIN_TIME`].
    fn set_amount(&mut self, amount: u64) {
        let max_capacity = u128::from(amount) * MAX_DRAIN_TIME.as_micros() / self.period.as_micros();
        let burst = if self.holds_one_period { burst_of_one_period(amount) } else { self.burst };
        (self.amount, self.burst) = (amount, burst.min(saturating_u64(max_capacity).saturating_sub(1)));
    }

    /// Whatever the burst, a rate of zero admits nothing, and an unlimited rate admits everything.
    fn capacity(&self) -> u64 {
        if matches!(self.amount, 0 | UNLIMITED) { self.amount } else { self.burst + 1 }
    }

    fn counter_from_state(&self, state: &[u64], now: Time) -> Result<RateCounter, MalformedCounterState> {
        let (debt, progress, drained_until) = match *state {
            [] => (0, 0, now),
            [debt, progress, drained_until] => (debt, progress, Time(drained_until)),
            _ => return Err(MalformedCounterState),
        };
        let max_debt = self.capacity() + self.amount;
        let mut counter = RateCounter {
            units_per_period: self.amount,
            period_micros: whole_micros(self.period),
            max_debt,
            max_undelayed_debt: self.max_undelayed_debt(),
            debt: debt.min(max_debt),
            partial_drain_progress: progress,
            drained_until,
        };
        counter.drain_until(now);
        Ok(counter)
    }

    fn lua_arguments(&self, _now: Time) -> LuaLimitArguments {
        smallvec![whole_micros(self.period), self.amount, self.max_undelayed_debt()]
    }

    fn redis_encoding(&self) -> RedisEncoding {
        RedisEncoding::List
    }

    /// Each instance drains at its share of the rate, so that together they drain at the whole rate.
    fn for_local_fallback(&self, instances: NonZeroU32) -> Self {
        Self { period: self.period.saturating_mul(instances.get()), ..*self }
    }

    fn outage_charge_refund_method(&self, _charged_at: Time, _now: Time) -> OutageChargeRefundMethod {
        OutageChargeRefundMethod::Refund
    }

    fn for_peak_measurement(&self) -> Self {
        Self { amount: self.amount.max(1), burst: MAX_LIMIT_COUNT, ..*self }
    }

    #[cfg(test)]
    fn from_random(numbers: crate::limit::RandomLimitNumbers) -> Self {
        let crate::limit::RandomLimitNumbers { amount, period, burst, extra_parameter_seed: extra } = numbers;
        let max_capacity = saturating_u64(u128::from(amount) * u128::from(MAX_DRAIN_TIME.as_secs() / period.as_secs()));
        Self { delay_beyond: extra, ..Self::new(amount, period, burst.min(max_capacity.saturating_sub(1))) }
    }

    fn units_drained_per_period(&self) -> Option<u64> {
        Some(self.amount)
    }

    fn can_delay(&self) -> bool {
        self.amount != UNLIMITED && self.delay_beyond.is_some_and(|undelayed| undelayed < self.burst)
    }

    fn min_ticket_lifetime(&self, request_time: Duration) -> Duration {
        let Some(undelayed) = self.delay_beyond.filter(|_| self.amount > 0) else {
            return request_time;
        };
        let delayed_units = self.burst.saturating_sub(undelayed);
        let max_delay_seconds = self.period.as_secs().saturating_mul(delayed_units).div_ceil(self.amount);
        request_time.saturating_add(Duration::from_secs(max_delay_seconds))
    }

    fn likely_mistake(&self) -> Option<LimitWarning> {
        (self.delay_beyond >= Some(self.burst) && self.amount != UNLIMITED).then_some(LimitWarning {
            message: "no request is delayed, since `delay_beyond` is not below `burst`",
            help: "raise `burst`",
        })
    }
}

#[derive(Debug)]
pub struct RateCounter {
    units_per_period: u64,
    period_micros: u64,
    /// Counting refused attempts can fill the bucket up to this level: its capacity plus what drains in one period.
    max_debt: u64,
    /// A request is delayed if it fills the leaky bucket above this level.
    max_undelayed_debt: u64,
    debt: u64,
    partial_drain_progress: u64,
    drained_until: Time,
}

impl RateCounter {
    fn drain_until(&mut self, now: Time) {
        let elapsed = now.duration_since(self.drained_until).as_micros();
        let progress = elapsed * u128::from(self.units_per_period) + u128::from(self.partial_drain_progress);
        self.drained_until = self.drained_until.max(now);
        self.partial_drain_progress = saturating_u64(progress % u128::from(self.period_micros));
        self.reduce_debt(saturating_u64(progress / u128::from(self.period_micros)));
    }

    fn time_to_drain(&self, units: u64, progress: u64) -> Duration {
        if units == 0 {
            return Duration::ZERO;
        }
        let to_drain = u128::from(units) * u128::from(self.period_micros) - u128::from(progress);
        Duration::from_micros(saturating_u64(to_drain.div_ceil(u128::from(self.units_per_period))))
    }

    fn reduce_debt(&mut self, amount: u64) {
        self.debt = self.debt.saturating_sub(amount);
        if self.debt == 0 {
            self.partial_drain_progress = 0;
        }
    }
}

impl KindCounter for RateCounter {
    fn used(&self) -> u64 {
        self.debt
    }

    fn delay_for_cost(&self, cost: u64) -> Duration {
        self.time_to_drain((self.debt + cost).saturating_sub(self.max_undelayed_debt), self.partial_drain_progress)
    }

    fn time_when_delay_falls_to(&self, cost: u64, max_delay: Duration) -> Option<Time> {
        let delay_when_empty = self.time_to_drain(cost.saturating_sub(self.max_undelayed_debt), 0);
        (delay_when_empty <= max_delay)
            .then(|| self.drained_until + self.delay_for_cost(cost).saturating_sub(max_delay))
    }

    fn charge(&mut self, cost: u64) {
        self.debt = (self.debt + cost).min(self.max_debt);
    }

    fn credit(&mut self, amount: u64) {
        self.reduce_debt(amount);
    }

    /// A charge is not refunded once a full bucket would have drained, because the bucket then holds only later
    /// charges.
    fn refund(&mut self, cost: u64, charged_at: Time) -> bool {
        let drained = self.drained_until.duration_since(charged_at).as_micros() * u128::from(self.units_per_period)
            / u128::from(self.period_micros);
        let still_counts = drained < u128::from(self.max_debt - self.units_per_period);
        self.reduce_debt(if still_counts { cost } else { 0 });
        still_counts
    }

    /// The other counter may drain up to `multiplier` times more slowly, so the fraction of a unit that it has drained
    /// can amount to several whole units in this counter.
    fn merge(&mut self, other: &Self, multiplier: u64) {
        let debt =
            other.debt.saturating_mul(multiplier).saturating_sub(other.partial_drain_progress / self.period_micros);
        if self.debt == 0 {
            self.partial_drain_progress = other.partial_drain_progress % self.period_micros;
        }
        self.debt = self.debt.saturating_add(debt).min(self.max_debt);
    }

    /// The returned empty bucket starts to drain only when this bucket has fully drained.
    fn empty_state_queued_behind(&self) -> RawCounterState {
        smallvec![0, 0, self.time_when_usage_falls_to(0).0]
    }

    fn time_when_usage_falls_to(&self, level: u64) -> Time {
        self.drained_until + self.time_to_drain(self.debt.saturating_sub(level), self.partial_drain_progress)
    }

    fn to_state(&self) -> RawCounterState {
        smallvec![self.debt, self.partial_drain_progress, self.drained_until.0]
    }
}

fn saturating_u64(number: u128) -> u64 {
    u64::try_from(number).unwrap_or(u64::MAX)
}
