//! Reads and prints the times that a case sets its clock to.

use jiff::{Timestamp, civil::DateTime, tz::TimeZone};
use tidegate_engine::{
    limit::Time,
    policy::{Diagnostic, YamlNode},
};

/// A case starts at this time in the policy's zone. It is noon on a Monday that begins a month and a year, so short
/// cases cross no window's end by accident.
pub const DEFAULT_START: &str = "2029-01-01 12:00";
/// The clock stays between the years 2000 and 2200, so that no window reaches beyond the times that counters hold.
const EARLIEST: Time = Time(946_684_800_000_000);
const LATEST: Time = Time(7_258_118_400_000_000);

/// Reads a date and time, which is in `zone` unless it has an offset.
pub fn read_time(node: &YamlNode, zone: &TimeZone) -> Result<Time, Diagnostic> {
    let text = node.trimmed_text("a date and time")?;
    let timestamp = text.parse::<Timestamp>().or_else(|_| zone.to_timestamp(text.parse::<DateTime>()?));
    let timestamp = timestamp.map_err(|_| {
        let help = "write it like `2029-01-06 23:30`, in the policy's zone, or `2029-01-06T23:30+01:00`";
        node.error(format!("`{text}` is not a date and time"), help)
    })?;
    require_in_range(node, Time(timestamp.as_microsecond().try_into().unwrap_or(0)))
}

pub fn require_in_range(node: &YamlNode, time: Time) -> Result<Time, Diagnostic> {
    let is_in_range = (EARLIEST..LATEST).contains(&time);
    is_in_range.then_some(time).ok_or_else(|| node.error("this time is out of range", "stay between 2000 and 2200"))
}

pub fn format_time(time: Time, zone: &TimeZone) -> String {
    time.to_timestamp().to_zoned_datetime(zone.clone()).strftime("%a %Y-%m-%d %H:%M:%S%.f %Z").to_string()
}
