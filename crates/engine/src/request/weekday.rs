//! Gives the values of `weekday`, which are the first three letters of the days' English names.

use jiff::{Timestamp, tz::TimeZone};

pub const WEEKDAYS: [&str; 7] = ["mon", "tue", "wed", "thu", "fri", "sat", "sun"];
const FULL_NAMES: [&str; 7] = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];

pub fn weekday_at(zone: &TimeZone, now: Timestamp) -> &'static str {
    WEEKDAYS[usize::from(zone.to_datetime(now).weekday().to_monday_zero_offset().cast_unsigned())]
}

/// Returns the index in [`WEEKDAYS`] of a day that is named by three or more of its first letters, in any case.
pub fn parse_weekday(text: &[u8]) -> Option<usize> {
    let text = Some(text.trim_ascii()).filter(|text| text.len() >= 3)?;
    let is_named =
        |name: &&str| name.as_bytes().get(..text.len()).is_some_and(|start| start.eq_ignore_ascii_case(text));
    FULL_NAMES.iter().position(is_named)
}
