//! Defines a descriptor's quota and its time units. Windows are counted from the Unix epoch, and ignore the calendar.

pub use crate::frontend::proto::envoy::service::ratelimit::v3::rate_limit_response::rate_limit::Unit;
use tidegate_engine::limit::{Algorithm, FixedWindowLimit, Period, WindowCalendar};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DescriptorQuota {
    pub requests_per_unit: u32,
    pub unit: Unit,
    /// This is the unit's length in seconds, which is never 0.
    pub window_seconds: u64,
}

impl DescriptorQuota {
    pub fn new(amount: u32, unit: Unit) -> Option<Self> {
        let seconds = match unit {
            Unit::Unknown => return None,
            Unit::Second => 1,
            Unit::Minute => Period::MINUTE_SECONDS,
            Unit::Hour => Period::HOUR_SECONDS,
            Unit::Day => Period::DAY_SECONDS,
            Unit::Week => Period::WEEK_SECONDS,
            Unit::Month => 30 * Period::DAY_SECONDS,
            Unit::Year => 365 * Period::DAY_SECONDS,
        };
        Some(Self { requests_per_unit: amount, unit, window_seconds: seconds })
    }

    pub fn to_limit_algorithm(self) -> Algorithm {
        Algorithm::Fixed(FixedWindowLimit::new(
            self.requests_per_unit.into(),
            WindowCalendar::Epoch(self.window_seconds),
        ))
    }
}
