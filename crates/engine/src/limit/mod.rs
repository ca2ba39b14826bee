//! The counting algorithms, as pure functions of stored state, time and cost.
//!
//! This code is the specification. The Lua in `store/backend/redis/lua` repeats its state changes, and a property
//! test checks that both agree. Lua counts in doubles, so every stored number is an integer below 2^53.

mod algorithm;
mod billing_cycle;
mod calendar;
mod counter;
mod flag;
mod kind_traits;
mod kinds;
mod money;
mod period;
mod reader;
mod time;
mod window_usage;

pub use billing_cycle::{BillingCycle, RenewalDay};
pub use calendar::{CalendarTransition, TimeWindow, WindowCalendar};
pub use counter::{Counter, ExpiringCounterState, MalformedCounterState, RawCounterState, WaitTime};
pub use flag::{BanDurations, ExpiringFlag};
#[cfg(test)]
pub(crate) use kind_traits::RandomLimitNumbers;
pub use kind_traits::{CountedQuantity, LuaLimitArguments, OutageChargeRefundMethod, RedisEncoding};
pub use kinds::*;
pub use money::Money;
pub use period::Period;
pub use reader::{LimitParameter, LimitReader, LimitWarning};
pub use time::{Clock, ManualClock, SystemClock, Time, ceil_seconds, whole_micros};
use window_usage::RecordedLimit;
pub use window_usage::{PlanId, WindowUsage};

/// No limit, burst or cost may exceed this number, which keeps their sums exact in Lua.
pub const MAX_LIMIT_COUNT: u64 = 1_000_000_000_000_000;
/// A policy's `unlimited` stands for this amount, so that the limit still counts.
pub const UNLIMITED: u64 = MAX_LIMIT_COUNT;

#[cfg(test)]
mod property_tests;
