//! Gives the values of `NAME.local_time`: what the clocks show, as `HH:MM`, in each time zone of a phone number.

use std::borrow::Cow;

use jiff::{Timestamp, tz::TimeZone};

use super::time_zones_of;
use crate::limit::Time;

pub const MINUTES_PER_DAY: u16 = 24 * 60;
const UNKNOWN_TIME: &[u8] = b"unknown";

/// Returns the time in each of the number's zones, or the one value `unknown`.
pub fn local_times_of(e164: &[u8], now: Option<Time>) -> Vec<Cow<'static, [u8]>> {
    let now = now.map(Time::to_timestamp);
    match now.map(|now| (now, time_zones_of(e164))) {
        None | Some((_, [])) => vec![UNKNOWN_TIME.into()],
        Some((now, zones)) => zones.iter().map(|zone| format_minute(minute_of_day(zone, now))).collect(),
    }
}

/// Returns the minutes since midnight that a clock in the zone shows.
pub fn minute_of_day(zone: &TimeZone, now: Timestamp) -> u16 {
    let time = zone.to_datetime(now);
    u16::from(time.hour().cast_unsigned()) * 60 + u16::from(time.minute().cast_unsigned())
}

/// Normalizes a time that a caller supplies in place of the derived one.
pub fn normalize_time_of_day(raw: &[u8]) -> Option<Cow<'static, [u8]>> {
    if raw.trim_ascii().eq_ignore_ascii_case(UNKNOWN_TIME) {
        return Some(UNKNOWN_TIME.into());
    }
    Some(format_minute(parse_minute_of_day(str::from_utf8(raw).ok()?)? % MINUTES_PER_DAY))
}

pub fn format_minute(minute: u16) -> Cow<'static, [u8]> {
    format!("{:02}:{:02}", minute / 60, minute % 60).into_bytes().into()
}

/// Parses `H:MM` or `HH:MM`, from `0:00` to `24:00`, into minutes since midnight.
pub fn parse_minute_of_day(text: &str) -> Option<u16> {
    let (hour, minute) = text.trim().split_once([':', '：'])?;
    let number = |digits: &str, min_length| {
        let is_plain = (min_length..=2).contains(&digits.len()) && digits.bytes().all(|byte| byte.is_ascii_digit());
        digits.parse::<u16>().ok().filter(|_| is_plain)
    };
    match (number(hour, 1)?, number(minute, 2)?) {
        (hour @ 0..24, minute @ 0..60) | (hour @ 24, minute @ 0) => Some(hour * 60 + minute),
        _ => None,
    }
}
