//! The two traits that each kind of limit implements: one for its numbers, and one for its counter.
//!
//! Methods have a default only where it means "this kind lacks the feature", so the compiler names every other
//! decision that a new kind has to make.

use std::{fmt::Debug, num::NonZeroU32, time::Duration};

use smallvec::SmallVec;

use super::{
    LimitParameter, LimitReader, LimitWarning, MalformedCounterState, PlanId, RawCounterState, Time, TimeWindow,
    WindowCalendar, WindowUsage,
};

/// Holds the parameters of one kind of limit, such as `fixed` or `rate`, and tells the policy, the stores and the
/// replay of access logs how to treat that kind.
pub(super) trait LimitKind: Clone {
    type Counter: KindCounter;

    /// This YAML key, such as `fixed`, selects the kind. It is also in counter names in Redis, so it must not change.
    const POLICY_KEY: &str;
    /// A policy rejects any key of a limit that is neither listed here nor an option common to all limits.
    const PARAMETERS: &[LimitParameter];
    const COUNTED_QUANTITY: CountedQuantity;

    fn read<R: LimitReader>(reader: &mut R) -> Result<Self, R::Error>;

    /// Returns the N of `N/PERIOD`, or of a plain `N`.
    fn amount(&self) -> u64;
    fn set_amount(&mut self, amount: u64);
    /// Returns the highest usage that the limit admits at one moment, including any burst.
    fn capacity(&self) -> u64;

    /// Decodes a stored state and brings it up to `now`. An empty `state` is a new counter.
    fn counter_from_state(&self, state: &[u64], now: Time) -> Result<Self::Counter, MalformedCounterState>;

    /// Returns the limit's parameters for the Redis script, which reads them from its `limit` array at index 3 onwards.
    fn lua_arguments(&self, now: Time) -> LuaLimitArguments;
    fn redis_encoding(&self) -> RedisEncoding;

    /// Returns the limit under which one of `instances` instances counts its own charges while Redis is down.
    fn for_local_fallback(&self, instances: NonZeroU32) -> Self;
    /// Returns how to refund a charge that was made during an outage and has since been written back to Redis.
    fn outage_charge_refund_method(&self, charged_at: Time, now: Time) -> OutageChargeRefundMethod;
    /// Returns the limit with the largest possible capacity, so that replaying a log measures each key's peak usage.
    fn for_peak_measurement(&self) -> Self;

    /// Builds a valid limit for the property test that compares the Rust with the Lua.
    #[cfg(test)]
    fn from_random(numbers: RandomLimitNumbers) -> Self;

    /// Returns a calendar if the kind keeps a separate counter for each of the calendar's windows.
    fn calendar(&self) -> Option<&WindowCalendar> {
        None
    }
    fn calendar_mut(&mut self) -> Option<&mut WindowCalendar> {
        None
    }

    /// Returns how long a window's count is kept after the window has ended.
    fn retention(&self) -> Duration {
        Duration::ZERO
    }

    /// Decodes the windows that a stored state holds, newest first. `window_start` is the one in the key's name.
    fn usage_by_window(
        &self,
        _state: &[u64],
        _window_start: Option<Time>,
    ) -> Result<Vec<WindowUsage>, MalformedCounterState> {
        Ok(Vec::new())
    }

    /// Returns how many units a leaky bucket drains per period, or `None` for other kinds. Lowering this rate means
    /// that the counters already stored must expire later.
    fn units_drained_per_period(&self) -> Option<u64> {
        None
    }

    /// Returns whether the limit delays some of the requests that it admits.
    fn can_delay(&self) -> bool {
        false
    }

    /// Returns how long a request's concurrency slot lasts if it is never released, or `None` if the kind has no slots.
    fn slot_lifetime(&self) -> Option<Duration> {
        None
    }

    /// Returns how long the ticket for reporting a request's outcome must stay valid under this limit, if the request
    /// takes `request_time` after any delay.
    fn min_ticket_lifetime(&self, request_time: Duration) -> Duration {
        request_time
    }

    fn likely_mistake(&self) -> Option<LimitWarning> {
        None
    }
}

/// Holds one counter's state at one moment. [`super::Counter`] wraps it and checks the preconditions stated here.
pub(super) trait KindCounter: Debug {
    /// The usage may exceed the capacity, if refused attempts count or the limit was lowered.
    fn used(&self) -> u64;
    /// Adds a cost above zero, whether or not it fits.
    fn charge(&mut self, cost: u64);
    /// Subtracts `amount` from the latest charges. The amount is never more than the usage.
    fn credit(&mut self, amount: u64);
    /// Undoes the charge made at `charged_at` if that charge still counts, and returns whether it did.
    fn refund(&mut self, cost: u64, charged_at: Time) -> bool;
    /// Adds the usage of `other`, multiplied by `multiplier`.
    fn merge(&mut self, other: &Self, multiplier: u64);
    /// Returns when the usage will have fallen to `level`, if nothing more is charged.
    fn time_when_usage_falls_to(&self, level: u64) -> Time;
    fn to_state(&self) -> RawCounterState;

    /// Returns the time from which the state is equivalent to an empty one.
    fn expires_at(&self) -> Time {
        self.time_when_usage_falls_to(0)
    }

    /// Adds a cost to the ended window that contains `spent_at`, and returns whether the state has that window.
    fn charge_ended_window(&mut self, _cost: u64, _spent_at: Time) -> bool {
        false
    }

    /// Returns the state without its ended windows.
    fn to_current_state(&self) -> RawCounterState {
        self.to_state()
    }

    /// Returns until when a store keeps the state, which is after [`Self::expires_at`] if ended windows are retained.
    fn kept_until(&self) -> Time {
        self.expires_at()
    }

    /// Returns whether the state is worth keeping even if it has no usage.
    fn has_history(&self) -> bool {
        false
    }

    /// Returns the capacity, if the state decides it rather than the limit.
    fn capacity(&self) -> Option<u64> {
        None
    }

    /// Returns the span of time that the usage belongs to.
    fn window(&self) -> TimeWindow {
        TimeWindow::ALWAYS
    }

    /// Returns the plan under which the counter was last changed, if the state records it.
    fn recorded_plan(&self) -> Option<PlanId> {
        None
    }

    /// Returns whether the stored state records another limit than the one that it was opened with.
    fn is_record_outdated(&self) -> bool {
        false
    }

    /// Records the limit that the counter was opened with. This follows every change.
    fn update_record(&mut self) {}

    /// Drops the whole state, and returns whether there was any. Returns `None` if a credit of the usage clears the kind.
    fn forget(&mut self) -> Option<bool> {
        None
    }

    /// Adds room beyond the capacity, in the kind's own units. Returns whether the kind can earn room.
    fn earn(&mut self, _amount: u64) -> bool {
        false
    }

    /// Returns the room that was earned and is still unspent, in the units of [`Self::earn`].
    fn earned(&self) -> u64 {
        0
    }

    /// Returns the cost that [`Self::earned`] can pay for.
    fn earned_room(&self) -> u64 {
        0
    }

    /// Returns whether a refund can change a counter that has no usage.
    fn refunds_without_usage(&self) -> bool {
        false
    }

    /// Returns how much charging `cost` would add to the usage.
    fn added_usage(&self, cost: u64) -> u64 {
        cost
    }

    /// Returns when `cost` will fit, or `None` if it never will.
    fn time_when_fits(&self, cost: u64, capacity: u64) -> Option<Time> {
        capacity.checked_sub(cost).map(|level| self.time_when_usage_falls_to(level))
    }

    /// Returns how long a request must wait before it proceeds. The cost is above zero and within the capacity.
    fn delay_for_cost(&self, _cost: u64) -> Duration {
        Duration::ZERO
    }

    /// Returns when the delay for `cost` will be at most `max_delay`, or `None` if it never will.
    fn time_when_delay_falls_to(&self, _cost: u64, _max_delay: Duration) -> Option<Time> {
        Some(Time(0))
    }

    /// Returns the costs to charge to an empty counter so that it ends up with the same usage as this one.
    fn costs_to_reproduce_usage(&self) -> Vec<u64> {
        Some(self.used()).filter(|&used| used > 0).into_iter().collect()
    }

    /// Returns the state of an empty counter that starts to drain only once this one has drained. This matters only for
    /// a leaky bucket.
    fn empty_state_queued_behind(&self) -> RawCounterState {
        RawCounterState::new()
    }

    /// Replaces the hash `old` of a counted distinct value with a new hash, and returns whether the counter held `old`.
    fn replace_fingerprint(&mut self, _old: u64, _new: u64) -> bool {
        false
    }
}

/// Says what a kind of limit counts, which decides where a charge's cost comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CountedQuantity {
    /// The limit sums the costs of requests.
    Cost,
    /// The limit counts different values of an attribute. A charge's cost is the fingerprint of one value.
    DistinctValues,
    /// The limit counts requests in flight. Each holds a slot until its outcome is reported.
    Slots,
    /// The limit counts messages whose codes have not been verified. Each request is one message.
    UnverifiedSends,
}

/// Says how a kind's Lua file stores a counter in Redis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RedisEncoding {
    /// A state of one number is stored as decimal text, so that `INCRBY` can change it. A longer one is a list.
    Integer,
    /// The state is stored as a MessagePack list.
    List,
    /// The state is stored as a MessagePack list, and its expiry is rounded up to a 64th of `period`.
    Log { period: Duration },
}

/// Says how to refund a charge whose time Redis does not know, because it was written back after an outage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OutageChargeRefundMethod {
    /// An ordinary refund works, because this kind of counter can undo a charge without knowing its exact time.
    Refund,
    /// An ordinary refund looks the charge up by its time and would miss it, so the latest charges are reduced instead.
    Credit,
    /// The local counter keeps the refund as earned room, which reaches Redis with the next write-back.
    WriteBack,
    /// The charge no longer counts, so nothing is refunded.
    Expired,
}

pub type LuaLimitArguments = SmallVec<[u64; 4]>;

/// Holds the random inputs from which a property test builds a limit. Each count is at most [`super::MAX_LIMIT_COUNT`].
#[cfg(test)]
#[derive(Clone, Copy, Debug)]
pub(crate) struct RandomLimitNumbers {
    pub amount: u64,
    pub period: Duration,
    pub burst: u64,
    /// A kind of limit that needs more than an amount, a period and a burst derives the rest from this random number.
    pub extra_parameter_seed: Option<u64>,
}

#[cfg(test)]
impl RandomLimitNumbers {
    pub(super) fn plan(self) -> PlanId {
        [PlanId::DEFAULT, PlanId(u32::MAX)][usize::from(self.burst % 2 == 1)]
    }
}
