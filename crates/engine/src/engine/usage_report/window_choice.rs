//! Says which of a limit's windows a usage report covers, and whether the store still has them.

use std::{ops::Range, time::Duration};

use crate::limit::{Algorithm, Counter, Time, TimeWindow, WindowCalendar, whole_micros};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum WindowChoice {
    Current,
    /// This is the window just before the open one. A key that was idle in it has none, however much it used earlier.
    Previous,
    All,
    /// These windows were open at some time from the first moment up to the second.
    OpenBetween(Time, Time),
    /// These windows have their last moment in the span, so consecutive spans have each window exactly once.
    EndingBetween(Time, Time),
}

/// Says why a report lacks some or all of the chosen windows of a limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MissingWindows {
    /// A balance has only its present state.
    Balance,
    NotRetained,
    /// The windows that ended by this time are gone.
    Expired(Time),
}

impl WindowChoice {
    /// Returns the range in which the chosen windows of a calendar start.
    pub(super) fn starts_in(self, calendar: &WindowCalendar, retention: Duration, now: Time) -> Range<Time> {
        let (current, start_at) = (calendar.window(now), |time| calendar.window(time).start);
        match self {
            Self::Current => current.start..current.end,
            Self::Previous => start_at(just_before(current.start))..current.start,
            Self::All => start_at(earlier_by(now, retention))..current.end,
            Self::OpenBetween(from, until) => start_at(from)..until.min(current.end),
            Self::EndingBetween(from, until) => start_at(from)..start_at(until).min(current.end),
        }
    }

    /// Returns whether a window that `state` holds is chosen, for a limit that has no calendar.
    pub(super) fn includes(self, window: TimeWindow, algorithm: &Algorithm, state: &[u64], now: Time) -> bool {
        window.start <= now
            && match (self, algorithm) {
                (Self::All, _) => true,
                (Self::Current, _) => now < window.end,
                // A window that a first request opens need not follow on from the one before.
                (Self::Previous, Algorithm::Anchored(limit)) if limit.cycle.is_none() => {
                    (window.end..window.end + limit.period).contains(&now)
                }
                (Self::Previous, _) => {
                    Counter::from_state(algorithm, state, now).is_ok_and(|open| open.window().start == window.end)
                }
                (Self::OpenBetween(from, until), _) => window.start < until && from < window.end,
                (Self::EndingBetween(from, until), _) => (from..until).contains(&just_before(window.end)),
            }
    }

    /// Says why a store may, at `now`, have lost windows that were chosen at `chosen_at`.
    pub(super) fn missing_windows(self, algorithm: &Algorithm, chosen_at: Time, now: Time) -> Option<MissingWindows> {
        let retention = algorithm.retention();
        let earliest_end = match (self, algorithm) {
            (_, Algorithm::Fixed(limit)) => {
                limit.calendar.window(self.starts_in(&limit.calendar, retention, chosen_at).start).end
            }
            (Self::Current | Self::All, _) => return None,
            (Self::Previous, Algorithm::Anchored(limit)) => just_after(earlier_by(chosen_at, limit.period)),
            (Self::OpenBetween(from, _) | Self::EndingBetween(from, _), Algorithm::Anchored(_)) => just_after(from),
            _ => return Some(MissingWindows::Balance),
        };
        (earliest_end + retention <= now).then(|| match retention {
            Duration::ZERO => MissingWindows::NotRetained,
            _ => MissingWindows::Expired(earlier_by(now, retention)),
        })
    }
}

fn earlier_by(time: Time, duration: Duration) -> Time {
    Time(time.0.saturating_sub(whole_micros(duration)))
}

pub(super) fn just_before(time: Time) -> Time {
    Time(time.0.saturating_sub(1))
}

fn just_after(time: Time) -> Time {
    Time(time.0.saturating_add(1))
}
