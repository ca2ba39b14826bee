//! Reads the `window` of a usage report.

use jiff::{
    Span, Timestamp,
    civil::{Date, DateTime},
    tz::TimeZone,
};
use tidegate_engine::{engine::WindowChoice, limit::Time};

use crate::admin::AdminError;

/// Reads a word, a month, a day or a time. Those without an offset are in `zone`.
pub fn parse_window_argument(text: &str, now: Time, zone: &TimeZone) -> Result<WindowChoice, AdminError> {
    choose_windows(&text.trim().to_ascii_lowercase(), now, zone).ok_or_else(|| {
        let help =
            "write `current`, `previous`, `all`, a month such as `2026-11`, a day such as `2026-11-30`, or a time";
        AdminError::BadRequest(format!("`{text}` names no window; {help}"))
    })
}

fn choose_windows(text: &str, now: Time, zone: &TimeZone) -> Option<WindowChoice> {
    let to_time = |time: Timestamp| Time(time.as_microsecond().try_into().unwrap_or(0));
    let start_of = |day: Date| zone.to_timestamp(day.into()).ok().map(to_time);
    let whole_day = |day: Date| Some(WindowChoice::OpenBetween(start_of(day)?, start_of(day.tomorrow().ok()?)?));
    let today = zone.to_datetime(Timestamp::from_microsecond(now.0.try_into().ok()?).ok()?).date();
    match text {
        "current" => Some(WindowChoice::Current),
        "previous" => Some(WindowChoice::Previous),
        "all" => Some(WindowChoice::All),
        "today" => whole_day(today),
        "yesterday" => whole_day(today.yesterday().ok()?),
        _ if text.contains(':') => {
            let time = text.parse().ok().or_else(|| zone.to_timestamp(text.parse::<DateTime>().ok()?).ok());
            time.map(to_time).map(|time| WindowChoice::OpenBetween(time, Time(time.0 + 1)))
        }
        _ => text.parse().ok().and_then(whole_day).or_else(|| {
            let first: Date = format!("{text}-01").parse().ok()?;
            Some(WindowChoice::EndingBetween(
                start_of(first)?,
                start_of(first.checked_add(Span::new().months(1)).ok()?)?,
            ))
        }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn months_days_and_times_are_read_in_the_policys_zone() {
        use WindowChoice::{EndingBetween, OpenBetween, Previous};
        let time = |text: &str| Time(text.parse::<Timestamp>().unwrap().as_microsecond().cast_unsigned());
        let (now, zone) = (time("2026-12-30T17:00Z"), TimeZone::get("Asia/Shanghai").unwrap());
        let moment = |text| OpenBetween(time(text), Time(time(text).0 + 1));
        for (text, expected) in [
            (" Previous ", Previous),
            ("2026-12", EndingBetween(time("2026-11-30T16:00Z"), time("2026-12-31T16:00Z"))),
            ("2026-12-01", OpenBetween(time("2026-11-30T16:00Z"), time("2026-12-01T16:00Z"))),
            ("yesterday", OpenBetween(time("2026-12-29T16:00Z"), time("2026-12-30T16:00Z"))),
            ("2026-12-01 09:30", moment("2026-12-01T01:30Z")),
            ("2026-12-01T09:30:00Z", moment("2026-12-01T09:30Z")),
        ] {
            assert_eq!(parse_window_argument(text, now, &zone).unwrap(), expected, "{text}");
        }
        for text in ["", "last", "2026", "2026-13", "2026-02-30", "9999-12", "25:00"] {
            let message = parse_window_argument(text, now, &zone).unwrap_err().to_string();
            assert!(message.starts_with(&format!("`{text}` names no window")), "{message}");
        }
    }
}
