//! Names the store keys by which instances agree to raise an alert only once. The names are a stored format.
//!
//! A new ceiling, such as an override's or another plan's, gives a window new levels. However, a level that has already
//! alerted in the window alerts again only when usage crosses it, not when the change moves it below the usage.

use std::time::Duration;

use super::AlertLevel;
use crate::{
    engine::LimitStatus,
    limit::{Time, TimeWindow, whole_micros},
    policy::EffectiveLimit,
    store::{CounterReading, Key},
};

/// A claim outlives its window by this long, so that a slow instance does not raise the alert again.
const CLAIM_GRACE_PERIOD: Duration = Duration::from_mins(10);
/// A balance has no window that ends, and its claims must not pile up for ever.
const BALANCE_CLAIM_LIFETIME: Duration = Duration::from_hours(90 * 24);
/// For a limit without windows, an instance asks this often in a period whether an alert may be raised again.
const CLAIMS_PER_PERIOD: u64 = 16;

/// Says for how long one alert stands for its level.
#[derive(Clone, Copy)]
pub(super) enum AlertSpan {
    Window(TimeWindow),
    SinceTopUp(Time),
    /// The limit has no windows, so the next alert comes one period later at the earliest.
    Period(Duration),
}

pub(super) struct AlertClaim {
    pub key: Key,
    /// This key records that the level was reached, under any ceiling.
    pub marker: Option<Key>,
    /// The alert is dropped as already raised if any of these keys exists.
    pub suppressed_by: Vec<Key>,
    pub lifetime: Duration,
}

impl AlertSpan {
    pub fn of(limit_status: &LimitStatus<'_>, reading: &CounterReading) -> Self {
        match limit_status.effective.period() {
            _ if limit_status.limit.is_balance() => Self::SinceTopUp(reading.window.start),
            Some(period) if reading.window == TimeWindow::ALWAYS => Self::Period(period.duration()),
            _ => Self::Window(reading.window),
        }
    }

    /// Returns a number that changes whenever a level may alert again.
    pub fn generation(self, now: Time) -> u64 {
        match self {
            Self::Window(TimeWindow { start, .. }) | Self::SinceTopUp(start) => start.0,
            Self::Period(period) => now.0 / (whole_micros(period) / CLAIMS_PER_PERIOD).max(1),
        }
    }

    /// Returns the time over which the usage in an alert has built up.
    pub fn window(self, now: Time) -> TimeWindow {
        match self {
            Self::Window(window) => window,
            Self::SinceTopUp(Time(0)) => TimeWindow { start: now, end: now },
            Self::SinceTopUp(start) => TimeWindow { start, end: now },
            Self::Period(period) => TimeWindow { start: Time(now.0.saturating_sub(whole_micros(period))), end: now },
        }
    }

    /// `is_crossed` says that usage has just crossed the level of this ceiling.
    pub fn claim(
        self,
        counter: &Key,
        limit_status: &LimitStatus<'_>,
        (level, ceiling): (AlertLevel, u64),
        is_crossed: bool,
        now: Time,
    ) -> AlertClaim {
        let name = level.stored_name();
        let (start, lifetime) = match self {
            Self::Window(window) => (window.start.unix_seconds(), window.end.duration_since(now) + CLAIM_GRACE_PERIOD),
            // Two top-ups may fall in one second.
            Self::SinceTopUp(time) => (time.0, BALANCE_CLAIM_LIFETIME),
            Self::Period(period) => (now.unix_seconds() - now.unix_seconds() % period.as_secs().max(1), period),
        };
        let key_under = |ceiling| counter.with_suffix(&format!("alert.{name}.{ceiling}.{start}"));
        let (marker, suppressed_by) = if let Self::Period(_) = self {
            let marker = counter.with_suffix(&format!("alert.{name}"));
            (Some(marker.clone()), vec![marker])
        } else if level == AlertLevel::Ceiling {
            (None, Vec::new())
        } else {
            let marker = counter.with_suffix(&format!("alert.{name}.{start}"));
            // An earlier release sets no marker, so its claim under the policy's ceiling counts as one.
            let earlier =
                || vec![marker.clone(), key_under(EffectiveLimit::without_overrides(limit_status.limit).amount())];
            (Some(marker.clone()), if is_crossed { Vec::new() } else { earlier() })
        };
        AlertClaim { key: key_under(ceiling), marker, suppressed_by, lifetime }
    }
}
