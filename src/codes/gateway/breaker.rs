//! Rests a provider that keeps failing.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

const FAILURES_IN_A_ROW: u32 = 5;

pub struct Breaker {
    rest: Duration,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    failures: u32,
    /// It stays set after a rest, until a call succeeds.
    rests_until: Option<Instant>,
}

impl Breaker {
    pub fn new(rest: Duration) -> Self {
        Self { rest, state: Mutex::default() }
    }

    pub fn is_open(&self, now: Instant) -> bool {
        self.state.lock().rests_until.is_some_and(|end| now < end)
    }

    /// After a rest one call goes through, and the others wait to see how it fares.
    pub fn admit(&self, now: Instant) -> bool {
        match &mut self.state.lock().rests_until {
            Some(end) if now < *end => return false,
            Some(end) => *end = now + self.rest,
            None => {}
        }
        true
    }

    pub fn note_success(&self) {
        *self.state.lock() = State::default();
    }

    /// Tells whether this was the failure that began the first rest.
    pub fn note_failure(&self, now: Instant) -> bool {
        let mut state = self.state.lock();
        state.failures = state.failures.saturating_add(1);
        if state.failures >= FAILURES_IN_A_ROW {
            state.rests_until = Some(now + self.rest);
        }
        state.failures == FAILURES_IN_A_ROW
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn five_failures_in_a_row_begin_a_rest_after_which_one_call_is_tried() {
        let (rest, now) = (Duration::from_secs(10), Instant::now());
        let breaker = Breaker::new(rest);
        let fail = |times| (0..times).filter(|_| breaker.note_failure(now)).count();
        assert_eq!(fail(4), 0);
        breaker.note_success();
        assert_eq!((fail(4), breaker.admit(now)), (0, true));
        assert_eq!((fail(1), breaker.admit(now)), (1, false));
        assert_eq!([(); 2].map(|()| breaker.admit(now + rest)), [true, false]);
        breaker.note_success();
        assert!(breaker.admit(now + rest));
    }
}
