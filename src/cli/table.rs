//! Formats the admin API's responses as text tables for a terminal.

use std::{fmt::Display, time::Duration};

use serde_json::Number;

use crate::admin::api::{ExplainedCounter, LimitCounterRow};

const MAX_PADDED_COLUMN_WIDTH: usize = 200;

/// Replaces control characters with `?`, so that text from a client cannot send escape sequences to the terminal.
pub fn replace_control_characters(text: &str) -> String {
    text.replace(char::is_control, "?")
}

pub fn format_or_dash(value: Option<impl Display>) -> String {
    value.map_or_else(|| "-".into(), |value| value.to_string())
}

/// Formats a number of seconds such as `1h 30m`, and formats `None` as `forever`.
pub fn format_seconds(seconds: Option<u64>) -> String {
    let span = seconds.and_then(|seconds| jiff::SignedDuration::try_from(Duration::from_secs(seconds)).ok());
    span.map_or_else(|| "forever".into(), |span| format!("{span:#}"))
}

/// Aligns the rows in columns under the headings. Every cell is sanitized.
pub fn format_table<const N: usize>(headings: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    format_rows(&std::iter::once(headings.map(String::from)).chain(rows).map(Vec::from).collect::<Vec<_>>())
}

/// Aligns rows in as many columns as the first has. Every cell is sanitized.
pub fn format_rows(rows: &[Vec<String>]) -> String {
    let width =
        |column| rows.iter().filter_map(|row| Some(row.get::<usize>(column)?.chars().count())).max().unwrap_or(0);
    let widths: Vec<_> =
        (0..rows.first().map_or(0, Vec::len)).map(|column| width(column).min(MAX_PADDED_COLUMN_WIDTH)).collect();
    let format_row = |row: &Vec<String>| {
        let cells =
            row.iter().zip(&widths).map(|(cell, &width)| format!("{:width$}", replace_control_characters(cell)));
        cells.collect::<Vec<_>>().join("  ").trim_end().to_owned()
    };
    rows.iter().map(format_row).collect::<Vec<_>>().join("\n")
}

pub fn format_counters<'c>(counters: impl IntoIterator<Item = &'c LimitCounterRow>) -> String {
    format_table(["RULE", "LIMIT", "KEY", "USED", "LEFT", ""], counters.into_iter().map(|row| counter_cells(row, true)))
}

/// Marks each counter that has no room for the request. With `is_local`, the headings say whose counts they are.
pub fn format_explained_counters<'c>(counters: impl Iterator<Item = &'c ExplainedCounter>, is_local: bool) -> String {
    let [used, left] = if is_local { ["USED HERE", "LEFT HERE"] } else { ["USED", "LEFT"] };
    let rows = counters.map(|counter| counter_cells(&counter.row, counter.fits));
    format_table(["RULE", "LIMIT", "KEY", used, left, ""], rows)
}

fn counter_cells(counter: &LimitCounterRow, fits: bool) -> [String; 6] {
    let state = match (counter.banned, counter.used.as_ref().and_then(Number::as_f64)) {
        (true, _) => Some(format!("banned: {}", format_seconds(counter.ban_ends_in))),
        (false, None) => Some("the store is down".into()),
        (false, Some(0.0)) => None,
        (false, Some(_)) if counter.is_unlimited => None,
        (false, Some(_)) => {
            counter.seconds_to_reset.map(|seconds| format!("more in {}", format_seconds(Some(seconds))))
        }
    };
    let state = (!fits).then(|| "OVER".into()).into_iter().chain(state).collect::<Vec<String>>().join(", ");
    let used = format_or_dash(counter.used.as_ref());
    let remaining = if counter.is_unlimited { "unlimited".into() } else { format_or_dash(counter.remaining.as_ref()) };
    [counter.rule.clone(), counter.limit.clone(), counter.key.clone(), used, remaining, state]
}

pub fn format_spend(spent: Option<&serde_json::Number>, leased: Option<&serde_json::Number>) -> String {
    format_or_dash(spent) + &leased.map(|leased| format!(" (+{leased} leased)")).unwrap_or_default()
}
