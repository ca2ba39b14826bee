//! The admin API's answers, for a terminal.

use std::time::Duration;

use serde_json::Value;

/// A value as text, with nothing in it that would steer a terminal.
pub fn cell(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) => text.replace(char::is_control, "?"),
        other => other.to_string(),
    }
}

pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// No number means forever.
pub fn time(seconds: &Value) -> String {
    let span = seconds.as_u64().and_then(|seconds| jiff::SignedDuration::try_from(Duration::from_secs(seconds)).ok());
    span.map_or_else(|| "forever".into(), |span| format!("{span:#}"))
}

pub fn table<const N: usize>(heads: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = std::iter::once(heads.map(String::from)).chain(rows).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells: Vec<_> = row.iter().zip(widths).map(|(cell, width)| format!("{cell:0$}", width.min(200))).collect();
        cells.join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

pub fn counters<'c>(counters: impl Iterator<Item = &'c Value>) -> String {
    let row = |counter: &Value| {
        let [rule, limit, key, used, remaining] =
            ["rule", "limit", "key", "used", "remaining"].map(|field| cell(&counter[field]));
        let state = match (counter["banned"] == true, counter["used"].as_f64()) {
            (true, _) => format!("banned: {}", time(&counter["ban_ends_in"])),
            (false, None) => "the store is down".into(),
            (false, Some(0.0)) => String::new(),
            (false, Some(_)) => format!("more in {}", time(&counter["reset"])),
        };
        [rule, limit, key, used, remaining, state]
    };
    table(["RULE", "LIMIT", "KEY", "USED", "LEFT", ""], counters.map(row))
}
