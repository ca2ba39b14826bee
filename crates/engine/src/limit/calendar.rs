//! Cuts time into fixed windows that follow a time zone's wall clock.

use std::{
    hash::{Hash, Hasher},
    sync::Arc,
};

use jiff::{Timestamp, civil::Date, tz::TimeZone};

use super::{Period, Time};

/// Covers the times from `start` up to, but not including, `end`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimeWindow {
    pub start: Time,
    pub end: Time,
}

impl TimeWindow {
    pub const ALWAYS: Self = Self { start: Time(0), end: Time(u64::MAX) };

    pub fn contains(self, time: Time) -> bool {
        (self.start..self.end).contains(&time)
    }

    pub fn intersection(self, other: Self) -> Self {
        Self { start: self.start.max(other.start), end: self.end.min(other.end) }
    }
}

/// Divides time into consecutive windows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum WindowCalendar {
    /// Windows follow the wall clock of `zone`.
    Local { period: Period, zone: TimeZone },
    /// Windows last this many seconds, which must be above zero, and are aligned to the Unix epoch.
    Epoch(u64),
    /// The inner calendar replaced an earlier one, as after a change of time zone. It applies once the windows that
    /// bridge the two calendars have ended.
    Changed(Arc<(CalendarTransition, WindowCalendar)>),
}

/// The hash leaves out the time zone, which cannot be hashed and is the same for all limits of a policy.
impl Hash for WindowCalendar {
    fn hash<H: Hasher>(&self, state: &mut H) {
        match self {
            Self::Local { period, .. } => period.hash(state),
            Self::Epoch(seconds) => seconds.hash(state),
            Self::Changed(change) => (change.0.end, &change.1).hash(state),
        }
    }
}

/// Bridges an old calendar and a new one with two windows. The first was running when the calendar changed, and the
/// second lasts from there until `end`, which is a boundary of the new calendar.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CalendarTransition {
    pub running_window: TimeWindow,
    pub end: Time,
}

impl CalendarTransition {
    /// Bridges the gap after the `running` window with one more window, which ends on whichever boundary of the `new`
    /// calendar makes it closest to one whole period long.
    pub fn between(running: TimeWindow, new: &WindowCalendar) -> Self {
        let next = new.window(running.end);
        let is_mostly_over = running.end.duration_since(next.start) > next.end.duration_since(running.end);
        Self { running_window: running, end: if is_mostly_over { new.window(next.end).end } else { next.end } }
    }
}

/// Weeks are aligned to 1970-01-05, the first Monday after the Unix epoch.
const FIRST_MONDAY_UNIX_SECONDS: i64 = 4 * Period::DAY_SECONDS.cast_signed();

impl WindowCalendar {
    /// Returns the window that contains `now`. Windows neither overlap nor leave gaps.
    pub fn window(&self, now: Time) -> TimeWindow {
        let second = now.unix_seconds().cast_signed();
        let bounds = match *self {
            Self::Local { period, ref zone } => LocalWindowFinder { zone }.window_bounds(second, period),
            Self::Epoch(length) => {
                let start = second - second % length.cast_signed();
                Some((start, start + length.cast_signed()))
            }
            Self::Changed(ref change) => {
                return match **change {
                    (CalendarTransition { running_window: running, .. }, _)
                        if (running.start..running.end).contains(&now) =>
                    {
                        running
                    }
                    (CalendarTransition { running_window: running, end }, _) if (running.end..end).contains(&now) => {
                        TimeWindow { start: running.end, end }
                    }
                    (_, ref calendar) => calendar.window(now),
                };
            }
        };
        let time = |second: i64| Time(second.max(0).cast_unsigned().saturating_mul(1_000_000));
        // Computing a window's start and end fails only if the clock is past the year 9999.
        bounds.map_or(TimeWindow::ALWAYS, |(start, end)| TimeWindow { start: time(start), end: time(end) })
    }
}

struct LocalWindowFinder<'z> {
    zone: &'z TimeZone,
}

impl LocalWindowFinder<'_> {
    fn window_bounds(&self, second: i64, period: Period) -> Option<(i64, i64)> {
        let now = Timestamp::from_second(second).ok()?;
        match period {
            Period::Seconds(length) if length <= Period::HOUR_SECONDS => {
                Some(self.bounds_up_to_an_hour(now, length.cast_signed()))
            }
            Period::Seconds(length) => self.bounds_by_wall_clock(now, length),
            Period::Months(months) => self.bounds_by_month(now, months.cast_signed()),
        }
    }

    /// Windows of up to an hour keep their real length, so an hour that daylight saving repeats is two windows. A
    /// change of the UTC offset always ends the current window.
    fn bounds_up_to_an_hour(&self, now: Timestamp, length: i64) -> (i64, i64) {
        let second = now.as_second();
        let start = second - self.local_seconds(now).rem_euclid(length);
        let just_after = Timestamp::from_second(second + 1).unwrap_or(now);
        let last_change = self.zone.preceding(just_after).next();
        let next_change = self.zone.following(now).next();
        (
            last_change.map_or(start, |change| start.max(change.timestamp().as_second())),
            next_change.map_or(start + length, |change| (start + length).min(change.timestamp().as_second())),
        )
    }

    /// Windows longer than an hour begin at wall-clock times, so a day may have 23 or 25 hours.
    fn bounds_by_wall_clock(&self, now: Timestamp, length: u64) -> Option<(i64, i64)> {
        let origin = if length.is_multiple_of(Period::WEEK_SECONDS) { FIRST_MONDAY_UNIX_SECONDS } else { 0 };
        let length = length.cast_signed();
        let estimated_index = (self.local_seconds(now) - origin).div_euclid(length);
        find_enclosing_bounds(now, estimated_index, |index| {
            let wall_clock = Timestamp::from_second(origin + index * length).ok()?;
            self.zone.to_timestamp(TimeZone::UTC.to_datetime(wall_clock)).ok()
        })
    }

    fn bounds_by_month(&self, now: Timestamp, months: i64) -> Option<(i64, i64)> {
        let today = self.zone.to_datetime(now);
        let estimated_index = (i64::from(today.year()) * 12 + i64::from(today.month()) - 1) / months;
        find_enclosing_bounds(now, estimated_index, |index| {
            let month = index * months;
            let first = Date::new((month / 12).try_into().ok()?, (month % 12 + 1).try_into().ok()?, 1);
            self.zone.to_timestamp(first.ok()?.into()).ok()
        })
    }

    fn local_seconds(&self, now: Timestamp) -> i64 {
        now.as_second() + i64::from(self.zone.to_offset(now).seconds())
    }
}

/// Returns the window boundaries on either side of `now`, in Unix seconds. The search starts at `estimated_index`,
/// which is off by one if a boundary lies in an hour that daylight saving skips or repeats.
fn find_enclosing_bounds(
    now: Timestamp,
    estimated_index: i64,
    boundary: impl Fn(i64) -> Option<Timestamp>,
) -> Option<(i64, i64)> {
    let mut index = estimated_index;
    loop {
        let (start, end) = (boundary(index)?, boundary(index + 1)?);
        if now < start {
            index -= 1;
        } else if now >= end {
            index += 1;
        } else {
            return Some((start.as_second(), end.as_second()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_support::parse_time;

    const HOUR: Period = Period::Seconds(Period::HOUR_SECONDS);
    const DAY: Period = Period::Seconds(Period::DAY_SECONDS);

    fn calendar(zone: &str, period: Period) -> WindowCalendar {
        WindowCalendar::Local { period, zone: TimeZone::get(zone).unwrap() }
    }

    #[test]
    fn windows_follow_the_local_calendar() {
        let week = Period::Seconds(Period::WEEK_SECONDS);
        #[rustfmt::skip]
        let cases = [
            ("Asia/Shanghai", DAY, "2040-03-01T15:59Z", "2040-02-29T16:00Z", "2040-03-01T16:00Z"),
            ("Asia/Kolkata", HOUR, "2040-03-01T10:10Z", "2040-03-01T09:30Z", "2040-03-01T10:30Z"),
            ("UTC", week, "2040-01-01T23:00Z", "2039-12-26T00:00Z", "2040-01-02T00:00Z"),
            ("UTC", Period::Months(1), "2040-02-29T12:00Z", "2040-02-01T00:00Z", "2040-03-01T00:00Z"),
            ("UTC", Period::Months(3), "2040-06-30T12:00Z", "2040-04-01T00:00Z", "2040-07-01T00:00Z"),
            ("Asia/Tokyo", Period::Months(12), "2040-12-31T15:00Z", "2040-12-31T15:00Z", "2041-12-31T15:00Z"),
            // These cases cover a day of 23 hours, a day of 25, and both occurrences of the repeated hour.
            ("America/New_York", DAY, "2026-03-08T12:00Z", "2026-03-08T05:00Z", "2026-03-09T04:00Z"),
            ("America/New_York", DAY, "2026-11-01T12:00Z", "2026-11-01T04:00Z", "2026-11-02T05:00Z"),
            ("America/New_York", HOUR, "2026-11-01T05:30Z", "2026-11-01T05:00Z", "2026-11-01T06:00Z"),
            ("America/New_York", HOUR, "2026-11-01T06:30Z", "2026-11-01T06:00Z", "2026-11-01T07:00Z"),
            // In Havana, daylight saving skips midnight in March and repeats it in November.
            ("America/Havana", DAY, "2024-03-10T05:00Z", "2024-03-10T05:00Z", "2024-03-11T04:00Z"),
            ("America/Havana", DAY, "2024-11-03T05:30Z", "2024-11-03T04:00Z", "2024-11-04T05:00Z"),
        ];
        for (zone, period, now, start, end) in cases {
            let expected = TimeWindow { start: parse_time(start), end: parse_time(end) };
            assert_eq!(calendar(zone, period).window(parse_time(now)), expected, "{zone} {period} at {now}");
        }
    }

    #[test]
    fn windows_cover_a_year_without_gaps_in_zones_with_unusual_daylight_saving() {
        for zone in ["Australia/Lord_Howe", "America/Havana", "America/Santiago", "Europe/Berlin"] {
            for minutes in [40, 60, 150, 360, 1440] {
                let calendar = calendar(zone, Period::Seconds(minutes * 60));
                let mut window = calendar.window(parse_time("2024-01-01T00:00Z"));
                while window.end < parse_time("2025-01-01T00:00Z") {
                    assert_eq!(calendar.window(Time(window.end.0 - 1)), window, "{zone} {minutes}m");
                    let next = calendar.window(window.end);
                    assert_eq!(next.start, window.end, "{zone} {minutes}m");
                    window = next;
                }
            }
        }
    }
}
