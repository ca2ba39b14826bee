//! Turns a key's usage into a row of the admin API.

use jiff::{Timestamp, tz::TimeZone};
use percent_encoding::percent_decode_str;
use serde_json::Number;
use tidegate_engine::{engine::KeyUsage, limit::Time, policy::Limit};

use crate::admin::api::UsageRow;

impl UsageRow {
    pub(super) fn new(usage: &KeyUsage<'_>, zone: &TimeZone) -> Self {
        let &KeyUsage { limit, ref key, window, used, allowed, plan } = usage;
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let pairs = key.attribute_values().split(',').filter_map(|pair| pair.split_once('='));
        let time = |time| (Time(1)..Time::NEVER).contains(&time).then(|| format_time(time, zone));
        Self {
            attributes: pairs.map(|(name, value)| (decode(name), decode(value))).collect(),
            key: key.attribute_values().into(),
            limit_name: limit.describe(),
            plan: plan.map(String::from),
            used: limit.display_amount(used),
            limit: allowed.map(|allowed| limit.display_amount(allowed)),
            remaining: allowed.map(|allowed| remaining_amount(limit, allowed, used)),
            window_start: time(window.start),
            window_end: time(window.end),
        }
    }
}

/// Only a balance goes below zero.
pub fn remaining_amount(limit: &Limit, allowed: u64, used: u64) -> Number {
    match allowed.checked_sub(used) {
        None if limit.is_balance() => negate(&limit.display_amount(used - allowed)),
        remaining => limit.display_amount(remaining.unwrap_or(0)),
    }
}

fn negate(amount: &Number) -> Number {
    let whole = amount.as_i64().map(|whole| Number::from(-whole));
    whole.or_else(|| Number::from_f64(-amount.as_f64()?)).unwrap_or_else(|| amount.clone())
}

/// Writes a time in RFC 3339, to the second and with the zone's offset.
pub(super) fn format_time(time: Time, zone: &TimeZone) -> String {
    let time = Timestamp::from_second(time.unix_seconds().cast_signed()).unwrap_or(Timestamp::MAX);
    match zone.to_offset(time) {
        offset if offset.is_zero() => time.to_string(),
        offset => time.display_with_offset(offset).to_string(),
    }
}
