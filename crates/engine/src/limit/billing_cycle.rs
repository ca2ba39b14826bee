//! Cuts time into windows that start on each customer's own day. `lua/anchored.lua` repeats this arithmetic.
//!
//! Days are numbered from 1970-01-01, and months from January 1970.

use std::{
    hash::{Hash, Hasher},
    time::Duration,
};

use jiff::{
    Span, Timestamp,
    civil::{Date, date},
    tz::TimeZone,
};

use super::{LuaLimitArguments, Period, Time, TimeWindow};

const DAY_SECONDS: i64 = Period::DAY_SECONDS.cast_signed();
const MAX_DAYS_IN_MONTH: i64 = 31;
const FIRST_MONDAY: i64 = 4;
const EPOCH: Date = date(1970, 1, 1);
/// A number with this many digits is a Unix time. Every time from 2001 to 2286 has them.
const UNIX_TIME_DIGITS: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum CycleLength {
    Days(i64),
    Months(i64),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BillingCycle {
    length: CycleLength,
    zone: TimeZone,
}

/// The hash leaves out the time zone, which cannot be hashed and is the same for all limits of a policy.
impl Hash for BillingCycle {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.length.hash(state);
    }
}

/// Holds the anchors that a request's date allows. An anchor is the day of the cycle on which windows start, counted
/// from 0 as if every month had 31 days.
///
/// The last day of a short month allows several anchors, so 28 February does not move a customer who renews on the 31st.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RenewalDay {
    first: u16,
    last: u16,
}

impl BillingCycle {
    /// Returns `None` unless the period is a whole number of days or months.
    pub(super) fn new(period: Period, zone: TimeZone) -> Option<Self> {
        let length = match period {
            Period::Months(months) => CycleLength::Months(months.cast_signed()),
            Period::Seconds(seconds) if seconds.is_multiple_of(Period::DAY_SECONDS) => {
                CycleLength::Days(seconds.cast_signed() / DAY_SECONDS)
            }
            Period::Seconds(_) => return None,
        };
        Some(Self { length, zone })
    }

    /// Reads a day of the month, a date, or a time in RFC 3339 or in Unix seconds. A cycle of days has no day of the
    /// month.
    pub fn parse_renewal_day(&self, text: &[u8]) -> Option<RenewalDay> {
        let text = str::from_utf8(text).ok()?.trim();
        let local_date = |time| self.zone.to_datetime(time).date();
        let date = match (text.bytes().all(|byte| byte.is_ascii_digit()), text.len(), self.length) {
            (true, ..=2, CycleLength::Months(_)) => Date::new(EPOCH.year(), 1, text.parse().ok()?).ok()?,
            (true, UNIX_TIME_DIGITS, _) => local_date(Timestamp::from_second(text.parse().ok()?).ok()?),
            _ => text.parse().map(local_date).or_else(|_| text.parse()).ok()?,
        };
        let (first, days_missing_from_month) = match self.length {
            CycleLength::Days(days) => (day_number(date).rem_euclid(days), 0),
            CycleLength::Months(months) => {
                let day = i64::from(date.day());
                let missing = if date == date.last_of_month() { MAX_DAYS_IN_MONTH - day } else { 0 };
                (month_number(date).rem_euclid(months) * MAX_DAYS_IN_MONTH + day - 1, missing)
            }
        };
        Some(RenewalDay { first: first.try_into().ok()?, last: (first + days_missing_from_month).try_into().ok()? })
    }

    /// Returns the anchor that a counter has after a request.
    pub(super) fn anchor(&self, stored: Option<u64>, requested: Option<RenewalDay>) -> u64 {
        match (stored, requested) {
            (Some(stored), Some(day)) if (day.first.into()..=day.last.into()).contains(&stored) => stored,
            (_, Some(day)) => day.first.into(),
            (stored, None) => stored.unwrap_or(self.calendar_anchor()),
        }
    }

    /// Returns the window that contains `now`, for a counter whose latest window ended at `previous_end`.
    ///
    /// The window after that one lasts at least a period, so a change of anchor never gives an extra window.
    pub(super) fn window(&self, anchor: u64, previous_end: Option<Time>, now: Time) -> Option<TimeWindow> {
        let anchor = i64::try_from(anchor).ok()?;
        let now_second = now.unix_seconds().cast_signed();
        let start_of = |cycle| self.midnight(self.start_day(anchor, cycle)?);
        if let Some(start) = previous_end {
            // Rounding to the nearest midnight makes up for any change of the zone's offset since then.
            let offset = i64::from(self.zone.to_offset(Timestamp::from_second(now_second).ok()?).seconds());
            let start_day = (start.unix_seconds().cast_signed() + offset + DAY_SECONDS / 2) / DAY_SECONDS;
            let earliest_end = self.one_period_after(start_day)?;
            let cycle = self.cycle_of_day(earliest_end)?;
            let end = start_of(cycle + i64::from(self.start_day(anchor, cycle)? < earliest_end))?;
            if now < end {
                return Some(TimeWindow { start, end });
            }
        }
        let mut cycle = self.cycle_of_day(now_second / DAY_SECONDS + 1)?;
        while start_of(cycle)? > now {
            cycle -= 1;
        }
        Some(TimeWindow { start: start_of(cycle)?, end: start_of(cycle + 1)? })
    }

    /// Appends the numbers that `lua/anchored.lua` describes. Lua has no time zones, so they include each change of the
    /// zone's offset that can affect a window around `now`.
    pub(super) fn append_lua_arguments(&self, day: Option<RenewalDay>, now: Time, arguments: &mut LuaLimitArguments) {
        let (months, days) = match self.length {
            CycleLength::Days(days) => (0, days),
            CycleLength::Months(months) => (months, 0),
        };
        let [first, last] = day.map_or([1, 0], |day| [day.first.into(), day.last.into()]);
        arguments.extend([months.cast_unsigned(), days.cast_unsigned(), self.calendar_anchor(), first, last]);

        let reach = Duration::from_hours((months * MAX_DAYS_IN_MONTH + days + 2).cast_unsigned() * 24);
        let timestamp = |second: u64| Timestamp::from_second(second.cast_signed()).unwrap_or(Timestamp::MAX);
        let from = timestamp(now.unix_seconds().saturating_sub(reach.as_secs()));
        let until = timestamp((now + 2 * reach).unix_seconds());
        let mut offset = i64::from(self.zone.to_offset(from).seconds());
        arguments.push((offset + DAY_SECONDS).cast_unsigned());
        for change in self.zone.following(from).take_while(|change| change.timestamp() < until) {
            let before = std::mem::replace(&mut offset, change.offset().seconds().into());
            // A wall-clock time that the change skips or repeats keeps the earlier offset.
            let wall_clock = change.timestamp().as_second() + before.max(offset);
            arguments.extend([wall_clock, offset + DAY_SECONDS].map(i64::cast_unsigned));
        }
    }

    /// Returns the anchor of a key that has never named a day. Its windows are those of a limit without `starts`.
    fn calendar_anchor(&self) -> u64 {
        match self.length {
            CycleLength::Days(days) if days % 7 == 0 => FIRST_MONDAY.cast_unsigned(),
            _ => 0,
        }
    }

    fn cycle_of_day(&self, day: i64) -> Option<i64> {
        Some(match self.length {
            CycleLength::Days(days) => day.div_euclid(days),
            CycleLength::Months(months) => month_number(date_of_day(day)?).div_euclid(months),
        })
    }

    fn start_day(&self, anchor: i64, cycle: i64) -> Option<i64> {
        match self.length {
            CycleLength::Days(days) => Some(cycle * days + anchor % days),
            CycleLength::Months(months) => {
                let in_january = date_of_day(anchor % MAX_DAYS_IN_MONTH)?;
                add_months(in_january, cycle * months + anchor / MAX_DAYS_IN_MONTH % months)
            }
        }
    }

    fn one_period_after(&self, day: i64) -> Option<i64> {
        match self.length {
            CycleLength::Days(days) => Some(day + days),
            CycleLength::Months(months) => add_months(date_of_day(day)?, months),
        }
    }

    fn midnight(&self, day: i64) -> Option<Time> {
        let second = self.zone.to_timestamp(date_of_day(day)?.into()).ok()?.as_second();
        Some(Time(0) + Duration::from_secs(second.try_into().ok()?))
    }
}

/// Returns the number of the day that lies some months after `date`. A short month gives its last day.
fn add_months(date: Date, months: i64) -> Option<i64> {
    date.checked_add(Span::new().try_months(months).ok()?).ok().map(day_number)
}

fn day_number(date: Date) -> i64 {
    date.duration_since(EPOCH).as_secs() / DAY_SECONDS
}

fn date_of_day(day: i64) -> Option<Date> {
    EPOCH.checked_add(Span::new().try_days(day).ok()?).ok()
}

fn month_number(date: Date) -> i64 {
    i64::from(date.year() - EPOCH.year()) * 12 + i64::from(date.month()) - 1
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};
    use tidegate_testkit::seeded_proptest_config;

    use super::*;
    use crate::test_support::parse_time;

    const MONTH: Period = Period::Months(1);
    const WEEK: Period = Period::Seconds(Period::WEEK_SECONDS);

    fn cycle(zone: &str, period: Period) -> BillingCycle {
        BillingCycle::new(period, TimeZone::get(zone).unwrap()).unwrap()
    }

    fn anchor_of(cycle: &BillingCycle, stored: Option<u64>, text: &str) -> u64 {
        cycle.anchor(stored, Some(cycle.parse_renewal_day(text.as_bytes()).unwrap()))
    }

    #[test]
    fn windows_start_on_the_customers_day() {
        #[rustfmt::skip]
        let cases = [
            ("UTC", MONTH, "15", None, "2041-03-14T23:59Z", "2041-02-15T00:00Z", "2041-03-15T00:00Z"),
            ("UTC", MONTH, "31", None, "2041-03-01T00:00Z", "2041-02-28T00:00Z", "2041-03-31T00:00Z"),
            ("UTC", MONTH, "31", None, "2040-02-28T12:00Z", "2040-01-31T00:00Z", "2040-02-29T00:00Z"),
            ("Asia/Tokyo", MONTH, "2019-06-14T20:00:00Z", None, "2041-03-14T15:00Z", "2041-03-14T15:00Z", "2041-04-14T15:00Z"),
            ("UTC", MONTH, "1800000000", None, "2041-03-20T00:00Z", "2041-03-15T00:00Z", "2041-04-15T00:00Z"),
            ("UTC", Period::Months(12), "2024-02-29", None, "2041-02-28T00:00Z", "2041-02-28T00:00Z", "2042-02-28T00:00Z"),
            ("UTC", Period::Months(3), "2039-11-05", None, "2041-01-01T00:00Z", "2040-11-05T00:00Z", "2041-02-05T00:00Z"),
            ("UTC", WEEK, "2026-12-31", None, "2027-01-13T00:00Z", "2027-01-07T00:00Z", "2027-01-14T00:00Z"),
            // After a change of day, the next window is longer than a month, and then the new day applies.
            ("UTC", MONTH, "20", Some("2041-03-15T00:00Z"), "2041-03-21T00:00Z", "2041-03-15T00:00Z", "2041-04-20T00:00Z"),
            ("UTC", MONTH, "10", Some("2041-03-15T00:00Z"), "2041-04-11T00:00Z", "2041-03-15T00:00Z", "2041-05-10T00:00Z"),
            ("UTC", MONTH, "10", Some("2041-03-15T00:00Z"), "2041-05-10T00:00Z", "2041-05-10T00:00Z", "2041-06-10T00:00Z"),
        ];
        for (zone, period, day, previous_end, now, start, end) in cases {
            let cycle = cycle(zone, period);
            let window = cycle.window(anchor_of(&cycle, None, day), previous_end.map(parse_time), parse_time(now));
            assert_eq!(window, Some(TimeWindow { start: parse_time(start), end: parse_time(end) }), "{day} at {now}");
        }
    }

    #[test]
    fn the_last_day_of_a_short_month_keeps_a_later_stored_day() {
        let cycle = cycle("UTC", MONTH);
        let anchors = ["2041-02-28", "2041-04-30", "2040-02-28", "28"].map(|day| anchor_of(&cycle, Some(30), day));
        assert_eq!(anchors, [30, 30, 27, 27]);
    }

    #[test]
    fn other_text_is_no_renewal_day() {
        for text in ["", "0", "32", "-1", "1.5", "100", "soon", "2041-02-30", "15/01/2041", "1800000000000"] {
            assert_eq!(cycle("UTC", MONTH).parse_renewal_day(text.as_bytes()), None, "{text}");
        }
        assert_eq!(cycle("UTC", WEEK).parse_renewal_day(b"3"), None);
    }

    proptest! {
        #![proptest_config(seeded_proptest_config(200))]

        #[test]
        fn no_sequence_of_days_gives_a_window_shorter_than_a_month(steps in vec((0..31_u64, 0..2000_u64), 1..40)) {
            let cycle = cycle("America/Havana", MONTH);
            let mut previous = cycle.window(0, None, parse_time("2040-01-10T00:00Z")).unwrap();
            for (anchor, idle_hours) in steps {
                let now = previous.end + Duration::from_hours(idle_hours);
                let window = cycle.window(anchor, Some(previous.end), now).unwrap();
                prop_assert!(previous.end <= window.start && (window.start..window.end).contains(&now));
                let [start, end] = [window.start, window.end].map(|time| {
                    cycle.zone.to_datetime(Timestamp::from_second(time.unix_seconds().cast_signed()).unwrap()).date()
                });
                prop_assert!(day_number(end) >= add_months(start, 1).unwrap());
                previous = window;
            }
        }
    }
}
