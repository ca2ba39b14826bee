//! `fixed`: a count that starts again in each calendar window.
//!
//! State: `[count]`. Each window has its own key, so the state need not say which it belongs to.

use smallvec::smallvec;

use super::{MAX_COUNT, Malformed, State, Time, Window, counter::Meter};

/// Counted attempts stop here: past every limit, and a further cost is still exact in Lua.
const CEILING: u64 = 4 * MAX_COUNT;

#[derive(Debug)]
pub struct Fixed {
    count: u64,
    end: Time,
}

impl Fixed {
    pub fn open(window: Window, state: &[u64]) -> Result<Self, Malformed> {
        let count = match *state {
            [] => 0,
            [count] => count,
            _ => return Err(Malformed),
        };
        Ok(Self { count, end: window.end })
    }
}

impl Meter for Fixed {
    fn used(&self) -> u64 {
        self.count
    }

    fn charge(&mut self, cost: u64) {
        self.count = (self.count + cost).min(CEILING);
    }

    fn give_back(&mut self, amount: u64) {
        self.count -= amount;
    }

    fn falls_to(&self, _level: u64) -> Time {
        self.end
    }

    fn state(&self) -> State {
        smallvec![self.count]
    }
}
