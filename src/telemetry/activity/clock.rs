//! Follows the store's clock without calling the store, so that all instances agree on where a second begins.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use tidegate_engine::limit::{Clock, SystemClock, Time, whole_micros};

pub struct StoreClock {
    origin: Instant,
    micros_at_origin: AtomicU64,
}

impl StoreClock {
    /// Starts at this machine's time.
    pub(super) fn start() -> Self {
        Self { origin: Instant::now(), micros_at_origin: SystemClock.now().0.into() }
    }

    pub fn started_at(&self) -> Time {
        Time(self.micros_at_origin.load(Relaxed))
    }

    pub fn uptime(&self) -> Duration {
        self.origin.elapsed()
    }

    pub fn now(&self) -> Time {
        self.started_at() + self.uptime()
    }

    /// Moves the clock as little as possible to agree with a store that read `time` between the two instants. A slow
    /// call therefore never makes the clock worse.
    pub fn adjust(&self, time: Time, sent_at: Instant, answered_at: Instant) {
        let origin_if_read_at = |at: Instant| time.0.saturating_sub(whole_micros(at.duration_since(self.origin)));
        let origin = self.started_at().0.max(origin_if_read_at(answered_at)).min(origin_if_read_at(sent_at));
        self.micros_at_origin.store(origin, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_clock_moves_only_when_the_store_contradicts_it() {
        let clock = StoreClock { origin: Instant::now(), micros_at_origin: 5000.into() };
        let adjusted = |time, sent, answered| {
            let at = |micros| clock.origin + Duration::from_micros(micros);
            clock.adjust(Time(time), at(sent), at(answered));
            clock.started_at().0
        };
        assert_eq!(adjusted(5150, 100, 900), 5000);
        assert_eq!(adjusted(9000, 1000, 1010), 7990);
        assert_eq!(adjusted(3000, 2000, 2010), 1000);
    }
}
