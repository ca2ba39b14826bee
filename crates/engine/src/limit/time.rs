//! Time for the counting algorithms, which take it as an argument in whole microseconds and never read a clock.

use std::{
    fmt::Debug,
    ops::Add,
    sync::atomic::{AtomicU64, Ordering},
    time::{Duration, SystemTime},
};

use jiff::Timestamp;

/// Represents a moment on the store's clock, in microseconds since the Unix epoch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Time(pub u64);

impl Time {
    /// This is the largest integer that Lua holds exactly. A value that lasts until then is stored with no expiry.
    pub const NEVER: Self = Self((1 << 53) - 1);

    /// Returns the time elapsed since `earlier`, or zero if `earlier` is in fact later.
    pub fn duration_since(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0))
    }

    /// A time past the year 9999 becomes the latest that a timestamp can hold.
    pub fn to_timestamp(self) -> Timestamp {
        let timestamp = self.0.try_into().ok().and_then(|micros| Timestamp::from_microsecond(micros).ok());
        timestamp.unwrap_or(Timestamp::MAX)
    }

    pub fn unix_seconds(self) -> u64 {
        self.0 / 1_000_000
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(whole_micros(duration)))
    }
}

pub fn whole_micros(duration: Duration) -> u64 {
    u64::try_from(duration.as_micros()).unwrap_or(u64::MAX)
}

/// Rounds up to whole seconds, so that a client that waits that long has waited long enough.
pub fn ceil_seconds(duration: Duration) -> u64 {
    duration.as_secs() + u64::from(duration.subsec_nanos() > 0)
}

pub trait Clock: Debug + Send + Sync {
    fn now(&self) -> Time;
}

#[derive(Debug)]
pub struct SystemClock;

impl Clock for SystemClock {
    fn now(&self) -> Time {
        Time(SystemTime::UNIX_EPOCH.elapsed().map_or(0, whole_micros))
    }
}

/// Keeps the same time until it is set to another.
#[derive(Debug, Default)]
pub struct ManualClock(AtomicU64);

impl ManualClock {
    pub fn starting_at(start: Time) -> Self {
        Self(AtomicU64::new(start.0))
    }

    pub fn set(&self, now: Time) {
        self.0.store(now.0, Ordering::Relaxed);
    }
}

impl Clock for ManualClock {
    fn now(&self) -> Time {
        Time(self.0.load(Ordering::Relaxed))
    }
}
