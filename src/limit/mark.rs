//! A mark: an expiring flag beside a counter. Bans and captcha passes are marks.
//!
//! State: `[until, strikes]`, where `strikes` counts the bans that are not yet forgotten.

use std::time::Duration;

use smallvec::smallvec;

use super::{Malformed, Record, Time, Wait};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct BanTerms {
    /// For the first offence, the second and so on. The last repeats. There is at least one.
    pub durations: Vec<Wait>,
    /// From a ban's end.
    pub forget_after: Duration,
}

#[derive(Debug)]
pub struct Mark {
    until: Time,
    strikes: u64,
    now: Time,
    /// Set once it has changed.
    expires: Option<Time>,
}

impl Mark {
    pub fn open(state: &[u64], now: Time) -> Result<Self, Malformed> {
        match *state {
            [] => Ok(Self { until: Time(0), strikes: 0, now, expires: None }),
            [until, strikes] => Ok(Self { until: Time(until), strikes, now, expires: None }),
            _ => Err(Malformed),
        }
    }

    /// How long it stands yet, if it does.
    pub fn remaining(&self) -> Option<Wait> {
        match self.until {
            Time::NEVER => Some(Wait::Never),
            until => (self.now < until).then(|| Wait::For(until.since(self.now))),
        }
    }

    pub fn extend(&mut self, duration: Duration) {
        self.stand_until(self.now + duration, Duration::ZERO);
    }

    /// What an offence now would cost.
    pub fn sentence(&self, terms: &BanTerms) -> Wait {
        let index = usize::try_from(self.strikes_with_this_one(terms).saturating_sub(1)).unwrap_or(usize::MAX);
        terms.durations.get(index).or(terms.durations.last()).copied().unwrap_or(Wait::Never)
    }

    pub fn ban(&mut self, terms: &BanTerms) {
        let until = match self.sentence(terms) {
            Wait::For(duration) => self.now + duration,
            Wait::Never => Time::NEVER,
        };
        self.strikes = self.strikes_with_this_one(terms);
        self.stand_until(until, terms.forget_after);
    }

    /// Takes on a mark that was set elsewhere, unless this one stands as long. Merging it again changes nothing.
    pub fn merge(&mut self, other: &Record) -> Result<(), Malformed> {
        let Self { until, strikes, .. } = Self::open(&other.state, self.now)?;
        if until > self.until {
            let is_further_ban = strikes > 0 && self.remaining().is_none();
            self.strikes = strikes.max(self.strikes + u64::from(is_further_ban));
            self.stand_until(until, other.expires.since(until));
        }
        Ok(())
    }

    /// Its state, which matters for as long as it stands.
    pub fn snapshot(&self) -> Record {
        Record { state: smallvec![self.until.0, self.strikes], expires: self.until }
    }

    /// What to store, if anything changed.
    pub fn record(&self) -> Option<Record> {
        self.expires.map(|expires| Record { expires, ..self.snapshot() })
    }

    fn strikes_with_this_one(&self, terms: &BanTerms) -> u64 {
        if self.now < self.until {
            // Another limit has just banned the same request.
            self.strikes
        } else if self.now < self.until + terms.forget_after {
            self.strikes + 1
        } else {
            1
        }
    }

    fn stand_until(&mut self, until: Time, kept_for: Duration) {
        self.until = self.until.max(until);
        self.expires = self.expires.max(Some((self.until + kept_for).min(Time::NEVER)));
    }
}
