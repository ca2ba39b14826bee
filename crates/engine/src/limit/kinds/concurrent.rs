//! The `concurrent` kind of limit: each request in flight holds a slot, and requests in the burst are delayed.
//!
//! The state is a log of when slots were taken, laid out as for `sliding`. A slot that is never released leaves the
//! log after `expire_after`. The log stays short because it only counts slots; tickets record who holds them.

use std::{num::NonZeroU32, time::Duration};

use smallvec::smallvec;

use super::sliding::{SlidingWindowCounter, SlidingWindowLimit};
use crate::limit::{
    CountedQuantity, LimitParameter, LimitReader, LimitWarning, LuaLimitArguments, MAX_LIMIT_COUNT,
    MalformedCounterState, OutageChargeRefundMethod, RawCounterState, RedisEncoding, Time,
    kind_traits::{KindCounter, LimitKind},
    whole_micros,
};

const DEFAULT_SLOT_LIFETIME: Duration = Duration::from_mins(5);
const DELAY_PARAMETER: LimitParameter = LimitParameter {
    name: "delay",
    usage_hint: "on a `concurrent` limit that rejects; a `rate` takes `delay_beyond`",
    may_be_table: false,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ConcurrencyLimit {
    pub amount: u64,
    pub burst: u64,
    /// A request is delayed by this much for each full `amount` of requests that are ahead of it.
    pub delay_per_batch_ahead: Duration,
    pub slot_expires_after: Duration,
}

impl ConcurrencyLimit {
    /// Returns a limit for renewing slots, which requests in flight must keep even if the real limit was lowered.
    pub fn unlimited(expire_after: Duration) -> Self {
        Self {
            amount: MAX_LIMIT_COUNT,
            burst: MAX_LIMIT_COUNT,
            delay_per_batch_ahead: Duration::ZERO,
            slot_expires_after: expire_after,
        }
    }
}

impl LimitKind for ConcurrencyLimit {
    type Counter = ConcurrencyCounter;

    const POLICY_KEY: &str = "concurrent";
    const PARAMETERS: &[LimitParameter] = &[LimitParameter::BURST, DELAY_PARAMETER];
    const COUNTED_QUANTITY: CountedQuantity = CountedQuantity::Slots;

    fn read<R: LimitReader>(reader: &mut R) -> Result<Self, R::Error> {
        if reader.has_period()? {
            let help = "write `concurrent: 10`; for a pace, use `rate`";
            return Err(reader.error(None, "`concurrent` has no period", help));
        }
        let delay = if reader.may_delay() { reader.duration_parameter(DELAY_PARAMETER.name)? } else { None };
        Ok(Self {
            amount: reader.value_as_amount()?,
            burst: reader.count_parameter(LimitParameter::BURST.name)?.unwrap_or(0),
            delay_per_batch_ahead: delay.unwrap_or_default(),
            slot_expires_after: reader.positive_duration_parameter("expire_after")?.unwrap_or(DEFAULT_SLOT_LIFETIME),
        })
    }

    fn amount(&self) -> u64 {
        self.amount
    }

    fn set_amount(&mut self, amount: u64) {
        self.amount = amount;
    }

    /// A limit of zero admits nothing, whatever its burst.
    fn capacity(&self) -> u64 {
        if self.amount == 0 { 0 } else { self.amount + self.burst }
    }

    fn counter_from_state(&self, state: &[u64], now: Time) -> Result<ConcurrencyCounter, MalformedCounterState> {
        let log = SlidingWindowLimit { amount: self.capacity(), period: self.slot_expires_after }
            .counter_from_state(state, now)?;
        Ok(ConcurrencyCounter { limit: *self, now, held_slots: log })
    }

    fn lua_arguments(&self, _now: Time) -> LuaLimitArguments {
        smallvec![whole_micros(self.slot_expires_after), self.amount, whole_micros(self.delay_per_batch_ahead)]
    }

    fn redis_encoding(&self) -> RedisEncoding {
        RedisEncoding::List
    }

    /// While Redis is down, another instance may be told that a request ended, and cannot free the slot held here. With
    /// several instances, slots therefore expire after one second.
    fn for_local_fallback(&self, instances: NonZeroU32) -> Self {
        if instances.get() > 1 { Self { slot_expires_after: Duration::from_secs(1), ..*self } } else { *self }
    }

    fn outage_charge_refund_method(&self, _charged_at: Time, _now: Time) -> OutageChargeRefundMethod {
        OutageChargeRefundMethod::Refund
    }

    /// The limit is left as it is, because access logs do not show how many requests were in flight.
    fn for_peak_measurement(&self) -> Self {
        *self
    }

    #[cfg(test)]
    fn from_random(numbers: crate::limit::RandomLimitNumbers) -> Self {
        let crate::limit::RandomLimitNumbers { amount, period, burst, extra_parameter_seed: extra } = numbers;
        let delay = period * u32::try_from(extra.unwrap_or(0) % 7).unwrap() / 10;
        Self { amount, burst, delay_per_batch_ahead: delay, slot_expires_after: period + Duration::from_millis(1) }
    }

    fn can_delay(&self) -> bool {
        self.burst > 0 && !self.delay_per_batch_ahead.is_zero()
    }

    fn slot_lifetime(&self) -> Option<Duration> {
        Some(self.slot_expires_after)
    }

    /// A slot is released by reporting the request's outcome with its ticket, so the ticket must last as long as the
    /// slot.
    fn min_ticket_lifetime(&self, request_time: Duration) -> Duration {
        self.slot_expires_after.max(request_time)
    }

    fn likely_mistake(&self) -> Option<LimitWarning> {
        let (message, help) = match (self.burst, self.delay_per_batch_ahead.is_zero()) {
            (1.., true) => ("with no `delay`, the burst only raises the limit", "add one such as `delay: 500ms`"),
            (0, false) => ("no request is delayed, since there is no `burst`", "add one"),
            _ if self.slot_expires_after <= self.delay_per_batch_ahead => {
                ("a slot would expire while its request still waits", "raise `expire_after`")
            }
            _ => return None,
        };
        Some(LimitWarning { message, help })
    }
}

#[derive(Debug)]
pub struct ConcurrencyCounter {
    limit: ConcurrencyLimit,
    now: Time,
    held_slots: SlidingWindowCounter,
}

impl KindCounter for ConcurrencyCounter {
    fn used(&self) -> u64 {
        self.held_slots.used()
    }

    fn delay_for_cost(&self, cost: u64) -> Duration {
        let delay_steps = (self.used() + cost - 1) / self.limit.amount;
        Duration::from_micros(delay_steps.saturating_mul(whole_micros(self.limit.delay_per_batch_ahead)))
    }

    fn time_when_delay_falls_to(&self, cost: u64, max_delay: Duration) -> Option<Time> {
        let delay_steps =
            whole_micros(max_delay).checked_div(whole_micros(self.limit.delay_per_batch_ahead)).unwrap_or(u64::MAX);
        self.time_when_fits(cost, delay_steps.saturating_add(1).saturating_mul(self.limit.amount))
    }

    fn charge(&mut self, cost: u64) {
        self.held_slots.charge(cost);
    }

    fn credit(&mut self, amount: u64) {
        self.held_slots.credit(amount);
    }

    /// Slots taken close together share a log entry with the time of the latest, so the slot to release is in the first
    /// entry at or after `taken_at`. That stays true when a policy reload changes how much time an entry covers.
    fn refund(&mut self, cost: u64, taken_at: Time) -> bool {
        self.now < taken_at + self.limit.slot_expires_after
            && self.held_slots.subtract_from_oldest(cost, |at| at >= taken_at)
    }

    fn merge(&mut self, other: &Self, multiplier: u64) {
        self.held_slots.merge(&other.held_slots, multiplier);
    }

    fn time_when_usage_falls_to(&self, level: u64) -> Time {
        self.held_slots.time_when_usage_falls_to(level)
    }

    fn to_state(&self) -> RawCounterState {
        self.held_slots.to_state()
    }
}
