//! The methods of [`Algorithm`]. Most forward to the limit's kind, and [`LimitKind`] documents their contracts.

use std::{num::NonZeroU32, time::Duration};

use super::{
    Algorithm, BillingCycle, ConversionLimit, CountedQuantity, Kind, LimitWarning, LuaLimitArguments,
    MalformedCounterState, OutageChargeRefundMethod, RedisEncoding, RenewalDay, Time, TimeWindow, WindowCalendar,
    WindowUsage, kind_traits::LimitKind, kinds::dispatch,
};

impl Algorithm {
    pub fn amount(&self) -> u64 {
        dispatch!(Self, self, limit => limit.amount())
    }

    pub fn with_amount(mut self, amount: u64) -> Self {
        dispatch!(Self, &mut self, limit => limit.set_amount(amount));
        self
    }

    pub fn capacity(&self) -> u64 {
        dispatch!(Self, self, limit => limit.capacity())
    }

    /// Returns whether the limit is a plain count per window. Budgets, capacity that an instance leases in advance, and
    /// the fast path of the Redis script work only with such limits.
    pub fn is_fixed_window(&self) -> bool {
        self.kind() == Kind::Fixed
    }

    pub fn has_concurrency_slots(&self) -> bool {
        self.kind().measure() == CountedQuantity::Slots
    }

    pub fn counts_distinct_values(&self) -> bool {
        self.kind().measure() == CountedQuantity::DistinctValues
    }

    pub fn as_conversion(&self) -> Option<&ConversionLimit> {
        if let Self::Conversion(limit) = self { Some(limit) } else { None }
    }

    /// Returns the cycle of a limit whose windows start on each key's own day.
    pub fn billing_cycle(&self) -> Option<&BillingCycle> {
        if let Self::Anchored(limit) = self { limit.cycle.as_ref() } else { None }
    }

    /// Sets the day that a request names. A limit without a billing cycle does not change.
    pub fn with_renewal_day(mut self, day: Option<RenewalDay>) -> Self {
        if let Self::Anchored(limit) = &mut self {
            limit.renewal_day = day;
        }
        self
    }

    pub fn retention(&self) -> Duration {
        dispatch!(Self, self, limit => limit.retention())
    }

    /// Returns the open and retained windows that a stored state holds, newest first. `window_start` is the one in the
    /// key's name. The list is empty for a kind that has no windows.
    pub fn usage_by_window(
        &self,
        state: &[u64],
        window_start: Option<Time>,
        now: Time,
    ) -> Result<Vec<WindowUsage>, MalformedCounterState> {
        let mut windows = dispatch!(Self, self, limit => limit.usage_by_window(state, window_start))?;
        windows.retain(|usage| now < usage.window.end + self.retention());
        Ok(windows)
    }

    /// Returns the calendar window that contains `now`, or `None` if the limit does not count in fixed windows.
    pub fn window(&self, now: Time) -> Option<TimeWindow> {
        self.calendar().map(|calendar| calendar.window(now))
    }

    pub fn calendar(&self) -> Option<&WindowCalendar> {
        dispatch!(Self, self, limit => limit.calendar())
    }

    pub fn calendar_mut(&mut self) -> Option<&mut WindowCalendar> {
        dispatch!(Self, self, limit => limit.calendar_mut())
    }

    pub fn units_drained_per_period(&self) -> Option<u64> {
        dispatch!(Self, self, limit => limit.units_drained_per_period())
    }

    pub fn can_delay(&self) -> bool {
        dispatch!(Self, self, limit => limit.can_delay())
    }

    pub fn slot_lifetime(&self) -> Option<Duration> {
        dispatch!(Self, self, limit => limit.slot_lifetime())
    }

    pub fn min_ticket_lifetime(&self, request_time: Duration) -> Duration {
        dispatch!(Self, self, limit => limit.min_ticket_lifetime(request_time))
    }

    pub fn likely_mistake(&self) -> Option<LimitWarning> {
        dispatch!(Self, self, limit => limit.likely_mistake())
    }

    pub fn lua_arguments(&self, now: Time) -> LuaLimitArguments {
        dispatch!(Self, self, limit => limit.lua_arguments(now))
    }

    pub fn redis_encoding(&self) -> RedisEncoding {
        dispatch!(Self, self, limit => limit.redis_encoding())
    }

    pub fn for_local_fallback(&self, instances: NonZeroU32) -> Self {
        dispatch!(Self, self, limit => limit.for_local_fallback(instances).into())
    }

    pub fn outage_charge_refund_method(&self, charged_at: Time, now: Time) -> OutageChargeRefundMethod {
        dispatch!(Self, self, limit => limit.outage_charge_refund_method(charged_at, now))
    }

    pub fn for_peak_measurement(&self) -> Self {
        dispatch!(Self, self, limit => limit.for_peak_measurement().into())
    }
}
