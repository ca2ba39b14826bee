//! The `conversion` kind of limit: a few unverified sends in any span of one period, and more for each verified send.
//!
//! A counter holds either outstanding sends or earned room, never both. A verification cancels the latest outstanding
//! sends, and what is left of it stays as room for one period. A send spends the latest room first. So the usage only
//! falls as time passes, as it does for every other kind.
//!
//! The state is a log in the format of `sliding`, in millionths of a send. A log of room ends in [`ROOM_MARKER`].

use std::{num::NonZeroU32, time::Duration};

use smallvec::smallvec;

use super::sliding::{SlidingWindowCounter, SlidingWindowLimit};
use crate::limit::{
    CountedQuantity, LimitParameter, LimitReader, LuaLimitArguments, MAX_LIMIT_COUNT, MalformedCounterState,
    OutageChargeRefundMethod, Period, RawCounterState, RedisEncoding, Time,
    kind_traits::{KindCounter, LimitKind},
    whole_micros,
};

/// A verification may earn a fraction of a send, so the log counts in these units.
const UNITS_PER_SEND: u64 = 1_000_000;
const MAX_SENDS: u64 = MAX_LIMIT_COUNT / UNITS_PER_SEND;
const ROOM_MARKER: u64 = 1;
const DEFAULT_AFTER: u64 = 20;
const DEFAULT_PERIOD: Period = Period::Seconds(Period::HOUR_SECONDS);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ConversionLimit {
    /// At least this share of the sends must be verified. It is from 1 to 100.
    pub percent: u8,
    /// This many sends need no verification. It is at least 1.
    pub after: u64,
    pub period: Duration,
}

impl ConversionLimit {
    /// Returns the amount for [`Counter::earn`](crate::limit::Counter::earn) when a send is verified. A send that the
    /// limit did not count, because a captcha let it through, is not given back.
    pub fn earned_by_verification(&self, was_counted: bool) -> u64 {
        // Rounding up makes three verifications at 30% worth ten whole sends.
        let sends_per_verification = (100 * UNITS_PER_SEND).div_ceil(self.percent.into());
        sends_per_verification - if was_counted { 0 } else { UNITS_PER_SEND }
    }

    /// Says in one sentence how a counter with this usage comes to have this much room.
    pub fn describe_room(&self, used: u64, remaining: u64) -> String {
        let Self { percent, after, .. } = *self;
        let earned = remaining.saturating_sub(after);
        let more = (f64::from(100 - percent) * 100.0 / f64::from(percent)).round() / 100.0;
        format!(
            "{after} free + {earned} earned - {used} unverified leaves room for {remaining}; \
             at {percent}%, each verified send cancels itself and earns {more} more."
        )
    }
}

impl LimitKind for ConversionLimit {
    type Counter = ConversionCounter;

    const POLICY_KEY: &str = "conversion";
    const PARAMETERS: &[LimitParameter] = &[
        LimitParameter { name: "after", usage_hint: "on `conversion`", may_be_table: true },
        LimitParameter { name: "per", usage_hint: "on `conversion`", may_be_table: false },
    ];
    const COUNTED_QUANTITY: CountedQuantity = CountedQuantity::UnverifiedSends;

    fn read<R: LimitReader>(reader: &mut R) -> Result<Self, R::Error> {
        let percent = reader.value_as_percentage()?;
        let (after, period) = reader.quota_parameters(("after", DEFAULT_AFTER), ("per", DEFAULT_PERIOD))?;
        if !(1..=MAX_SENDS).contains(&after) {
            let help = "choose how many sends need no verification, from 1 to 10^9";
            return Err(reader.error(Some("after"), "this is out of range", help));
        }
        Ok(Self { percent, after, period: period.duration() })
    }

    fn amount(&self) -> u64 {
        self.after
    }

    fn set_amount(&mut self, amount: u64) {
        self.after = amount.clamp(1, MAX_SENDS);
    }

    fn capacity(&self) -> u64 {
        self.after
    }

    fn counter_from_state(&self, state: &[u64], now: Time) -> Result<ConversionCounter, MalformedCounterState> {
        let (entries, holds_room) = match state {
            [entries @ .., ROOM_MARKER] if entries.len().is_multiple_of(2) => (entries, true),
            entries => (entries, false),
        };
        let uncapped = SlidingWindowLimit { amount: MAX_LIMIT_COUNT, period: self.period };
        Ok(ConversionCounter { log: uncapped.counter_from_state(entries, now)?, holds_room, period: self.period, now })
    }

    fn lua_arguments(&self, _now: Time) -> LuaLimitArguments {
        smallvec![whole_micros(self.period)]
    }

    fn redis_encoding(&self) -> RedisEncoding {
        RedisEncoding::Log { period: self.period }
    }

    fn for_local_fallback(&self, _instances: NonZeroU32) -> Self {
        *self
    }

    fn outage_charge_refund_method(&self, _charged_at: Time, _now: Time) -> OutageChargeRefundMethod {
        OutageChargeRefundMethod::WriteBack
    }

    fn for_peak_measurement(&self) -> Self {
        Self { after: MAX_SENDS, ..*self }
    }

    #[cfg(test)]
    fn from_random(numbers: crate::limit::RandomLimitNumbers) -> Self {
        Self { percent: 30, after: numbers.amount.clamp(1, MAX_SENDS), period: numbers.period }
    }
}

#[derive(Debug)]
pub struct ConversionCounter {
    log: SlidingWindowCounter,
    /// The log holds earned room if this is true, and outstanding sends otherwise.
    holds_room: bool,
    period: Duration,
    now: Time,
}

impl ConversionCounter {
    /// Sets `units` of room, or else of sends, against what the log holds. Returns the units that are left to log.
    fn offset(&mut self, units: u64, is_room: bool) -> u64 {
        let cancelled = if is_room == self.holds_room { 0 } else { units.min(self.log.used()) };
        self.log.credit(cancelled);
        if units > cancelled {
            self.holds_room = is_room;
        }
        units - cancelled
    }

    fn add(&mut self, units: u64, is_room: bool, at: Time) {
        let rest = self.offset(units, is_room);
        if rest > 0 {
            self.log.charge_at(rest, at);
        }
    }

    fn outstanding_units(&self) -> u64 {
        if self.holds_room { 0 } else { self.log.used() }
    }
}

impl KindCounter for ConversionCounter {
    fn used(&self) -> u64 {
        self.outstanding_units().div_ceil(UNITS_PER_SEND)
    }

    fn earned(&self) -> u64 {
        self.log.used() - self.outstanding_units()
    }

    fn earned_room(&self) -> u64 {
        self.earned() / UNITS_PER_SEND
    }

    fn added_usage(&self, cost: u64) -> u64 {
        cost.saturating_sub(self.earned_room())
    }

    fn charge(&mut self, cost: u64) {
        self.add(cost.min(MAX_SENDS) * UNITS_PER_SEND, false, self.now);
    }

    fn earn(&mut self, amount: u64) -> bool {
        self.add(amount, true, self.now);
        true
    }

    fn credit(&mut self, amount: u64) {
        self.log.credit(amount.saturating_mul(UNITS_PER_SEND).min(self.log.used()));
    }

    fn refunds_without_usage(&self) -> bool {
        true
    }

    /// A send that is no longer outstanding was paid for with room, and that room is given back. It joins the latest
    /// room, so that sending and refunding in turn cannot keep room from expiring.
    fn refund(&mut self, cost: u64, charged_at: Time) -> bool {
        if charged_at + self.period <= self.now {
            return false;
        }
        let (units, outstanding) = (cost.min(MAX_SENDS) * UNITS_PER_SEND, self.outstanding_units());
        if outstanding > 0 {
            self.log.refund(units, charged_at);
        }
        let latest_room_at = self.log.latest_time().filter(|_| self.holds_room);
        self.add(units - (outstanding - self.outstanding_units()), true, latest_room_at.unwrap_or(charged_at));
        true
    }

    fn merge(&mut self, other: &Self, multiplier: u64) {
        for (at, units) in other.log.entries() {
            let rest = self.offset(units.saturating_mul(multiplier), other.holds_room);
            if rest > 0 {
                self.log.insert(rest, at);
            }
        }
    }

    fn time_when_usage_falls_to(&self, level: u64) -> Time {
        if self.holds_room { self.now } else { self.log.time_when_usage_falls_to(level.saturating_mul(UNITS_PER_SEND)) }
    }

    fn expires_at(&self) -> Time {
        self.log.expires_at()
    }

    fn to_state(&self) -> RawCounterState {
        let mut state = self.log.to_state();
        state.extend((self.earned() > 0).then_some(ROOM_MARKER));
        state
    }
}
