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

/// Allows one call. If it is the trial after a rest and is dropped unused, the next call is the trial.
pub struct Admission<'b> {
    breaker: &'b Breaker,
    /// The end of the rest that is over, and of the one that keeps other calls waiting.
    trial: Option<(Instant, Instant)>,
}

impl Admission<'_> {
    pub fn consume(mut self) {
        self.trial = None;
    }
}

impl Drop for Admission<'_> {
    fn drop(&mut self) {
        if let Some((over, extended)) = self.trial
            && let Some(end) = self.breaker.state.lock().rests_until.as_mut().filter(|end| **end == extended)
        {
            *end = over;
        }
    }
}

impl Breaker {
    pub fn new(rest: Duration) -> Self {
        Self { rest, state: Mutex::default() }
    }

    pub fn is_open(&self, now: Instant) -> bool {
        self.state.lock().rests_until.is_some_and(|end| now < end)
    }

    /// After a rest one call goes through, and the others wait to see how it fares.
    pub fn admit(&self, now: Instant) -> Option<Admission<'_>> {
        let trial = match &mut self.state.lock().rests_until {
            Some(end) if now < *end => return None,
            Some(end) => Some((std::mem::replace(end, now + self.rest), *end)),
            None => None,
        };
        Some(Admission { breaker: self, trial })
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
        let call = |at| breaker.admit(at).map(Admission::consume).is_some();
        assert_eq!(fail(4), 0);
        breaker.note_success();
        assert_eq!((fail(4), call(now)), (0, true));
        assert_eq!((fail(1), call(now)), (1, false));
        let unused = breaker.admit(now + rest).unwrap();
        assert!(!call(now + rest));
        drop(unused);
        assert_eq!([(); 2].map(|()| call(now + rest)), [true, false]);
        breaker.note_success();
        assert!(call(now + rest));
    }
}
