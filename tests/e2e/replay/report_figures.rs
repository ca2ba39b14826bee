//! Tests the figures of a replay's report: peaks far above a limit, masked keys, and lines with a wrong date.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;
use tidegate_testkit::e2e::tidegate::run_tidegate_cli;

use super::{TWO_PER_MINUTE_POLICY, replay_log, replay_log_in_folder};

pub const YEAR: i64 = 365 * 86_400;
/// The logs start at 10:00 UTC on 1 March 2026.
const START: i64 = 1_772_359_200;

pub fn log_line(second: i64, client: &str, target: &str) -> String {
    format!("{}\n", json!({ "msec": START + second, "remote_addr": client, "request_uri": target, "status": 200 }))
}

/// Returns lines at ten a second, in which each of 250 clients is refused now and then by `sliding: 2/minute`.
pub fn steady_log(lines: i64) -> Vec<String> {
    (0..lines).map(|line| log_line(line / 10, &format!("198.51.100.{}", line % 250), "/")).collect()
}

fn policy_with_limit(key: &str, limit: &str) -> String {
    format!(
        "domain: d\nattributes: {{ q: {{ query: q }}, api_key: {{ query: key, type: secret }} }}\n\
         rules: [{{ name: r, key: [{key}], limits: [{{ {limit} }}] }}]"
    )
}

fn text_report(policy: &str, log: &str) -> String {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("policy.yaml"), policy).unwrap();
    fs::write(folder.path().join("log"), log).unwrap();
    run_tidegate_cli(folder.path(), &["replay", "--config", "policy.yaml", "log"]).1
}

/// Returns the figures that one more request, which is allowed, would not change.
fn refusals_and_timeline(report: &Value) -> Value {
    let (rule, timeline) = (&report["rules"][0], &report["timeline"]);
    let plotted = [&timeline["start"], &timeline["span_seconds"], &timeline["spans"]];
    json!([report["refused"], report["late"], rule["top_refused"], rule["limits"][0]["peak"], plotted])
}

#[test]
fn no_kind_of_limit_caps_a_peak() {
    let log: String = (0..3000).map(|value| log_line(0, "198.51.100.7", &format!("/?q={value}"))).collect();
    for limit in [
        "distinct: 5/hour, of: q",
        "distinct: 5/hour, of: q, action: ban, for: 1h",
        "sliding: 5/hour",
        "sliding: 5/hour, action: ban, for: 1h",
        "fixed: 5/hour",
        "fixed: 0/hour",
        "budget: 5/hour",
        "rate: 5/hour, burst: 2",
        "rate: 0/hour",
    ] {
        let usage = replay_log(&policy_with_limit("ip", limit), &log)["rules"][0]["limits"][0].take();
        let found = json!([usage["peak"]["p50"], usage["peak"]["max"], usage["top"][0]["count"], usage["estimated"]]);
        assert_eq!(found, json!([3000, 3000, 3000, false]), "{limit}");
    }
    let text = text_report(&policy_with_limit("ip", "distinct: 5/hour, of: q"), &log);
    assert!(text.contains("max 3000\n    highest: ip=198.51.100.7 (3000)"), "{text}");
}

#[test]
fn a_distinct_peak_follows_the_period_and_the_outcomes() {
    let log: String = (0..3000).map(|second| log_line(second, "198.51.100.7", &format!("/?q={second}"))).collect();
    for (options, peak) in [("", 1200), ("refund_on: 200", 1), ("reset_on: 200", 1)] {
        let report = replay_log(&policy_with_limit("ip", &format!("distinct: 5/20m, of: q, {options}")), &log);
        assert_eq!(report["rules"][0]["limits"][0]["peak"]["max"], peak, "{options}");
    }
}

#[test]
fn a_key_that_is_never_refused_has_no_peak_above_the_limit() {
    let log: String = (0..10).chain(3600..3610).map(|second| log_line(second, "198.51.100.7", "/")).collect();
    let report = replay_log(&policy_with_limit("ip", "sliding: 10/hour"), log);
    assert_eq!([&report["refused"], &report["rules"][0]["limits"][0]["peak"]["max"]], [0, 10]);
}

#[test]
fn a_huge_distinct_peak_is_called_an_estimate() {
    let log: String = (0..80_000).map(|value| log_line(0, "198.51.100.7", &format!("/?q={value}"))).collect();
    let text = text_report(&policy_with_limit("ip", "distinct: 5/hour, of: q"), &log);
    let peak: u64 = text.split_once("max ").unwrap().1.lines().next().unwrap().parse().unwrap();
    assert!((79_200..80_800).contains(&peak) && text.contains("Peaks above 65536 are estimates"), "{text}");
}

#[test]
fn a_rate_is_explained_by_its_burst() {
    let (policy, log) = (policy_with_limit("ip", "rate: 50/s, burst: 100"), log_line(0, "192.0.2.1", "/").repeat(102));
    let report = replay_log(&policy, &log);
    let usage = &report["rules"][0]["limits"][0];
    assert_eq!([&report["refused"], &usage["capacity"], &usage["burst"], &usage["peak"]["max"]], [1, 101, 100, 102]);
    assert!(text_report(&policy, &log).contains("room for 101: the burst of 100, plus the 1 that the rate itself"));
}

#[test]
fn two_api_keys_have_tags_that_depend_on_the_log_but_not_on_the_limit() {
    let refused_keys = |limit: &str, second: i64| {
        let requests = |target, count| log_line(second, "192.0.2.1", target).repeat(count);
        let log = [requests("/?key=sk_1", 9), requests("/?key=sk_2", 8), requests("/", 7)].concat();
        let rule = replay_log(&policy_with_limit("api_key|ip", limit), log)["rules"][0].take();
        let keys = |rows: &Value| [0, 1, 2].map(|row| rows[row]["key"].as_str().unwrap().to_owned());
        assert_eq!(keys(&rule["top_refused"]), keys(&rule["limits"][0]["top"]));
        keys(&rule["top_refused"])
    };
    let keys = refused_keys("fixed: 1/hour", 0);
    assert!(keys[..2].iter().all(|key| key.strip_prefix("api_key=**** #").unwrap().len() == 8), "{keys:?}");
    assert_ne!(keys[0], keys[1]);
    assert_eq!(keys[2], "ip=192.0.2.1");
    assert_eq!(refused_keys("sliding: 5/minute", 0), keys);
    assert_ne!(refused_keys("fixed: 1/hour", 1)[0], keys[0]);
}

#[test]
fn a_line_with_a_wrong_year_changes_no_other_count_wherever_it_stands() {
    let lines = steady_log(12_000);
    let expected = refusals_and_timeline(&replay_log(TWO_PER_MINUTE_POLICY, lines.concat()));
    let off_timeline = |second: i64| json!({ "first": START + second, "requests": 1, "refused": 0 });
    let left_out = |first: &str| json!({ "lines": 1, "first": first, "first_time": START - YEAR });
    for (position, second, account) in [
        (0, YEAR, json!([12_001, null, off_timeline(YEAR), null])),
        (9000, YEAR, json!([12_001, null, off_timeline(YEAR), null])),
        (12_000, YEAR, json!([12_001, null, off_timeline(YEAR), null])),
        (0, -YEAR, json!([12_001, off_timeline(-YEAR), null, null])),
        (9000, -YEAR, json!([12_000, null, null, left_out("standard input:9001")])),
    ] {
        let mut lines = lines.clone();
        lines.insert(position, log_line(second, "198.51.100.7", "/"));
        let report = replay_log(TWO_PER_MINUTE_POLICY, lines.concat());
        let timeline = &report["timeline"];
        assert_eq!(json!([report["requests"], timeline["before"], timeline["after"], report["outdated"]]), account);
        assert_eq!(refusals_and_timeline(&report), expected, "{position}, {second}");
    }
}

#[test]
fn a_run_of_lines_dated_ahead_does_not_move_the_clock() {
    let mut lines = steady_log(12_000);
    let expected = refusals_and_timeline(&replay_log(TWO_PER_MINUTE_POLICY, lines.concat()));
    lines.splice(6000..6000, (0..500).map(|line| log_line(YEAR + 60 * line, "198.51.100.7", "/")));
    let report = replay_log(TWO_PER_MINUTE_POLICY, lines.concat());
    assert_eq!(refusals_and_timeline(&report), expected);
    assert_eq!(report["timeline"]["after"]["requests"], 500);
}

#[test]
fn a_line_dated_ahead_does_not_hold_back_its_file() {
    let (lines, folder) = (steady_log(12_000), TempDir::new().unwrap());
    let report_with = |first_line: &str| {
        for (name, parity) in [("a.log", 0), ("b.log", 1)] {
            let half: String = lines.iter().skip(parity).step_by(2).map(String::as_str).collect();
            fs::write(folder.path().join(name), [if parity == 0 { first_line } else { "" }, &half].concat()).unwrap();
        }
        refusals_and_timeline(&replay_log_in_folder(&folder, TWO_PER_MINUTE_POLICY, &["a.log", "b.log"], b""))
    };
    let expected = report_with("");
    assert_eq!(expected[1], 0);
    assert_eq!(report_with(&log_line(YEAR, "198.51.100.7", "/")), expected);
}

#[test]
fn a_log_with_its_newest_line_first_is_still_sorted() {
    let mut lines = steady_log(12_000);
    let expected = replay_log(TWO_PER_MINUTE_POLICY, lines.concat());
    lines.reverse();
    let report = replay_log(TWO_PER_MINUTE_POLICY, lines.concat());
    assert_eq!([&report["late"], &report["timeline"]], [&expected["late"], &expected["timeline"]]);
}
