//! Parses counts, money, byte sizes, durations and quotas in their common spellings.

use std::{ops::RangeInclusive, time::Duration};

use super::node::{YamlNode, suggest_spelling};
use crate::{
    limit::{MAX_LIMIT_COUNT, Money, Period, UNLIMITED},
    policy::{AmountUnit, Diagnostic, Quota},
};

/// Lists each time unit with its spellings. The first spelling is the symbol, and the second is the full name.
const PERIOD_UNITS: &[(Period, &[&str])] = &[
    (Period::Seconds(1), &["s", "second", "seconds", "sec", "secs"]),
    (Period::Seconds(Period::MINUTE_SECONDS), &["m", "minute", "minutes", "min", "mins"]),
    (Period::Seconds(Period::HOUR_SECONDS), &["h", "hour", "hours", "hr", "hrs"]),
    (Period::Seconds(Period::DAY_SECONDS), &["d", "day", "days"]),
    (Period::Seconds(Period::WEEK_SECONDS), &["w", "week", "weeks", "wk"]),
    (Period::Months(1), &["mo", "month", "months"]),
    (Period::Months(12), &["y", "year", "years", "yr"]),
];

/// These words may follow the count in a quota, as in NGINX's `10r/s`.
const REQUEST_UNIT_SUFFIXES: &[&str] = &["requests", "request", "reqs", "req", "r"];

/// Reads a count of requests written as `N/PERIOD`.
pub fn read_quota(node: &YamlNode) -> Result<Quota, Diagnostic> {
    let (amount, (period, _)) = read_limit_quota(node, AmountUnit::Count)?;
    Ok(Quota { amount, period })
}

/// Reads `N/PERIOD`, and returns the amount and the period with its canonical spelling.
pub fn read_limit_quota(node: &YamlNode, unit: AmountUnit) -> Result<(u64, (Period, String)), Diagnostic> {
    let text = node.trimmed_text("a quota such as `100/minute`")?;
    let per = text.to_ascii_lowercase().find(" per ").map(|at| (&text[..at], &text[at + " per ".len()..]));
    let Some((amount_text, period_text)) = text.split_once('/').or(per) else {
        return Err(node.error(format!("`{text}` is not a quota"), "write a count and a period, such as `100/minute`"));
    };
    let amount_text = amount_text.trim().to_ascii_lowercase();
    let without_suffix = REQUEST_UNIT_SUFFIXES.iter().find_map(|suffix| amount_text.strip_suffix(suffix));
    let amount = parse_limit_amount(node, without_suffix.unwrap_or(&amount_text), unit)?;
    Ok((amount, parse_positive_period(node, period_text)?))
}

/// Reads an amount, or `unlimited`.
pub fn read_limit_amount(node: &YamlNode, unit: AmountUnit) -> Result<u64, Diagnostic> {
    parse_limit_amount(node, node.trimmed_text("a number")?, unit)
}

pub fn is_unlimited(text: &str) -> bool {
    text.trim().eq_ignore_ascii_case("unlimited")
}

fn parse_limit_amount(node: &YamlNode, text: &str, unit: AmountUnit) -> Result<u64, Diagnostic> {
    if is_unlimited(text) { Ok(UNLIMITED) } else { parse_amount(node, text, unit) }
}

/// Reads a period such as `hour`, and returns it with its canonical spelling.
pub fn read_period(node: &YamlNode) -> Result<(Period, String), Diagnostic> {
    parse_positive_period(node, node.trimmed_text("a period such as `hour`")?)
}

pub fn read_count(node: &YamlNode) -> Result<u64, Diagnostic> {
    read_amount(node, AmountUnit::Count)
}

pub fn read_count_within(node: &YamlNode, range: RangeInclusive<u64>) -> Result<u64, Diagnostic> {
    let help = || format!("choose one from {} to {}", range.start(), range.end());
    Some(read_count(node).map_err(|error| Diagnostic { help: help(), ..error })?)
        .filter(|count| range.contains(count))
        .ok_or_else(|| node.error("this is out of range", help()))
}

pub fn read_amount(node: &YamlNode, unit: AmountUnit) -> Result<u64, Diagnostic> {
    parse_amount(node, node.trimmed_text("a number")?, unit)
}

pub fn read_bytes_per_second(node: &YamlNode) -> Result<u64, Diagnostic> {
    let text = node.trimmed_text("a rate such as `50k`")?;
    parse_amount(node, text.strip_suffix("/s").or(text.strip_suffix("/S")).unwrap_or(text), AmountUnit::Bytes)
}

/// Reads a whole percentage from 1 to 100, such as `80%`.
pub fn read_percentage(node: &YamlNode) -> Result<u8, Diagnostic> {
    let text = node.trimmed_text("a percentage")?;
    match text.strip_suffix(['%', '％']).map(|digits| digits.trim().parse()) {
        Some(Ok(percent @ 1..=100)) => Ok(percent),
        _ => Err(node.error(format!("`{text}` is not a whole percentage from 1 to 100"), "write it like `80%`")),
    }
}

/// Reads a duration. Unlike a quota's period, a duration may be zero and may be given in milliseconds.
pub fn read_duration(node: &YamlNode) -> Result<Duration, Diagnostic> {
    let text = node.trimmed_text("a duration such as `10m`")?;
    let millis = text.strip_suffix("ms").and_then(|digits| u32::try_from(parse_scaled_decimal(digits.trim(), 0)?).ok());
    match millis {
        Some(millis) => Ok(Duration::from_millis(millis.into())),
        None if text == "0" => Ok(Duration::ZERO),
        None if text.parse::<f64>().is_ok() => {
            Err(node.error(format!("`{text}` has no unit"), "write it like `500ms`, `90s` or `10m`"))
        }
        None => Ok(parse_period(node, text)?.0.duration()),
    }
}

pub fn read_positive_duration(node: &YamlNode) -> Result<Duration, Diagnostic> {
    Some(read_duration(node)?)
        .filter(|duration| !duration.is_zero())
        .ok_or_else(|| node.error("this cannot be zero", "write one like `10m`"))
}

fn parse_amount(node: &YamlNode, text: &str, unit: AmountUnit) -> Result<u64, Diagnostic> {
    let text = text.trim();
    let lower = text.to_ascii_lowercase();
    let (amount, max, expected, help) = match unit {
        // A decimal point needs a suffix such as `k`, because `1.000` means a thousand in some countries.
        AmountUnit::Count => (
            parse_decimal_amount(&lower, 0),
            "10^15",
            "a whole number of 0 or more",
            "write it as `1500`, `1_500` or `1.5k`; for less than one in a period, lengthen the period",
        ),
        // Money may not contain a comma, because `1,500` means one and a half in some countries.
        AmountUnit::Money => (
            parse_decimal_amount(&lower, Money::DECIMALS).filter(|_| !text.contains(',')),
            "10^9",
            "an amount with at most six decimals",
            "write it like `0.045` or `1_500`, with no comma or currency",
        ),
        AmountUnit::Bytes => (
            parse_byte_amount(&lower),
            "10^15",
            "a number of bytes",
            "write it like `512`, `50k` or `1.5M`; bits are not understood",
        ),
    };
    match amount {
        Some(amount) if amount <= u128::from(MAX_LIMIT_COUNT) => Ok(u64::try_from(amount).unwrap_or(MAX_LIMIT_COUNT)),
        Some(_) => {
            Err(node.error(format!("`{text}` is more than can be counted exactly"), format!("stay at or below {max}")))
        }
        None => Err(node.error(format!("`{text}` is not {expected}"), help)),
    }
}

/// Splits off a `k`, `m`, `g` or `t` suffix. Returns the number's text and the suffix as a power of a thousand.
fn split_magnitude_suffix(text: &str) -> (&str, u8) {
    let mut suffixes = (1..).zip(['k', 'm', 'g', 't']);
    suffixes.find_map(|(power, suffix)| Some((text.strip_suffix(suffix)?.trim_end(), power))).unwrap_or((text, 0))
}

fn parse_decimal_amount(text: &str, decimals: usize) -> Option<u128> {
    let (number, power) = split_magnitude_suffix(text);
    parse_scaled_decimal(number, 3 * usize::from(power) + decimals)
}

/// Parses a byte size in which `k` means 1,024. A fraction of a byte is rounded down.
fn parse_byte_amount(text: &str) -> Option<u128> {
    let without_suffix = ["bytes", "ib", "b"].iter().find_map(|unit| text.strip_suffix(unit)).unwrap_or(text);
    let (number, power) = split_magnitude_suffix(without_suffix.trim_end());
    let decimal_value = parse_scaled_decimal(number, 3 * usize::from(power))?;
    Some(decimal_value.saturating_mul(1024_u128.pow(power.into())) / 1000_u128.pow(power.into()))
}

/// Parses a decimal number and multiplies it by 10^`exponent`, saturating on overflow. Returns `None` if the text is
/// not a number or has more than `exponent` decimal places.
fn parse_scaled_decimal(number: &str, exponent: usize) -> Option<u128> {
    let (whole, decimals) = number.split_once('.').unwrap_or((number, ""));
    let mut groups = whole.split([',', ' ', '\'', '\u{a0}', '\u{202f}']);
    let first_group = groups.next()?;
    let starts_with_digit = number.trim_start_matches('.').starts_with(|digit: char| digit.is_ascii_digit());
    if !starts_with_digit || groups.clone().any(|group| group.len() != 3) || decimals.contains('_') {
        return None;
    }
    let padding = std::iter::repeat_n('0', exponent.checked_sub(decimals.len())?);
    let digits = first_group.chars().chain(groups.flat_map(str::chars)).chain(decimals.chars()).chain(padding);
    digits
        .filter(|&digit| digit != '_')
        .try_fold(0_u128, |sum, digit| Some(sum.saturating_mul(10).saturating_add(digit.to_digit(10)?.into())))
}

fn period_range_error(node: &YamlNode, text: &str) -> Diagnostic {
    node.error(format!("`{}` is out of range", text.trim()), "choose a time from a second to ten years")
}

fn parse_positive_period(node: &YamlNode, text: &str) -> Result<(Period, String), Diagnostic> {
    Some(parse_period(node, text)?)
        .filter(|(period, _)| !period.duration().is_zero())
        .ok_or_else(|| period_range_error(node, text))
}

fn parse_period(node: &YamlNode, text: &str) -> Result<(Period, String), Diagnostic> {
    let text = text.trim();
    let (digits, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '_').unwrap_or(text.len()));
    let unit = unit.trim_start();
    if unit == "M" {
        return Err(node.error("`M` could mean minutes or months", "write `minute` or `month`"));
    }
    let Some(&(unit_period, spellings)) =
        PERIOD_UNITS.iter().find(|(_, names)| names.iter().any(|n| n.eq_ignore_ascii_case(unit)))
    else {
        let help = suggest_spelling(unit, PERIOD_UNITS.iter().map(|(_, spellings)| spellings[1]));
        let general_help =
            "use `second`, `minute`, `hour`, `day`, `week`, `month`, `year`, or a whole count such as `90s`";
        return Err(node.error(format!("`{text}` is not a period"), help.unwrap_or_else(|| general_help.into())));
    };

    let multiplier = if digits.is_empty() {
        Some(1)
    } else {
        parse_scaled_decimal(digits, 0).and_then(|multiplier| u32::try_from(multiplier).ok())
    };
    let multiplier = u64::from(multiplier.unwrap_or(u32::MAX));
    let period = match unit_period {
        Period::Seconds(seconds) => Period::Seconds(seconds * multiplier),
        Period::Months(months) => Period::Months(months * multiplier),
    };
    if period.duration() > Period::MAX.duration() {
        return Err(period_range_error(node, text));
    }
    let spelling = match (digits, spellings[0]) {
        ("", "s") if unit.len() < "second".len() => "s".into(),
        ("", _) => spellings[1].into(),
        (_, symbol) => format!("{multiplier}{symbol}"),
    };
    Ok((period, spelling))
}
