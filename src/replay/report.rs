//! Defines the report of a replay, and formats it as JSON and as text.

use std::fmt;

use indexmap::IndexMap;
use jiff::Timestamp;
use serde::Serialize;
use serde_json::Number;

use super::{
    distinct_values::MAX_REMEMBERED_VALUES,
    missing_log_data::RuleMissingLogData,
    proxy_detection::SuspectedProxy,
    read_problems::{LogReadProblems, OutdatedLines, ParseGuessSummary},
    timeline::{RequestGroup, TrafficTimeline},
};

#[derive(Serialize)]
pub struct ReplayReport {
    pub(super) domain: String,
    pub requests: u64,
    pub(super) refused: u64,
    /// This many of the refused requests were refused by no rule, but by the `block` list or as invalid.
    pub(super) blocked: u64,
    /// This many requests were too far out of order, and so were counted at a later time.
    pub(super) late: u64,
    #[serde(flatten)]
    pub problems: LogReadProblems,
    pub(super) shared_address: Option<SuspectedProxy>,
    #[serde(rename = "unfed")]
    pub(super) missing_data: Vec<RuleMissingLogData>,
    pub(super) rules: Vec<RuleReplayReport>,
    pub(super) timeline: TrafficTimeline,
}

#[derive(Serialize)]
pub struct RuleReplayReport {
    pub name: String,
    pub key: String,
    pub requests: u64,
    pub refused: u64,
    pub shadow_refused: u64,
    pub tagged: u64,
    /// This counts the keys that were refused, or that a shadow limit would refuse. A rule with no key counts
    /// addresses.
    pub refused_clients: u64,
    pub top_refused: Vec<KeyWithCount>,
    pub limits: Vec<LimitUsageReport>,
}

#[derive(Serialize)]
pub struct LimitUsageReport {
    pub limit: String,
    /// The peaks are compared with this number, which is the limit or, for a rate, its burst plus one.
    pub capacity: Number,
    #[serde(rename = "unlimited", skip_serializing_if = "std::ops::Not::not")]
    pub is_unlimited: bool,
    /// This is `None` unless the limit is a rate above zero.
    pub burst: Option<u64>,
    /// This is true if a key had too many distinct values to count them exactly.
    pub estimated: bool,
    pub keys: u64,
    pub peak: IndexMap<&'static str, Number>,
    pub top: Vec<KeyWithCount>,
}

#[derive(Serialize)]
pub struct KeyWithCount {
    pub key: String,
    pub count: Number,
}

impl ReplayReport {
    pub(super) fn refused_percentage(&self) -> String {
        let tenths = (self.refused * 1000).checked_div(self.requests).unwrap_or(0);
        format!("{}.{}%", tenths / 10, tenths % 10)
    }

    pub(super) fn remarks(&self) -> Vec<String> {
        let LogReadProblems { unreadable, first_unreadable, unreadable_reason, guesses, .. } = &self.problems;
        let shared = self.shared_address.iter().map(|SuspectedProxy { address, requests, reason }| {
            let from = address.as_ref().map_or("addresses that may not be the clients'", String::as_str);
            format!("Warning: {requests} of {} requests come from {from}: {reason}.", self.requests)
        });
        let guesses = guesses
            .iter()
            .map(|ParseGuessSummary { guess, lines, first }| format!("Guessed lines: {lines}. In {first}, {guess}."));
        let counts = [
            (self.blocked > 0).then(|| format!("Refused by the block list: {}.", self.blocked)),
            (self.late > 0).then(|| format!("Too far out of order, and so counted late: {}.", self.late)),
            first_unreadable.as_ref().map(|first| format!("Unreadable lines: {unreadable}. The first is {first}")),
            unreadable_reason.as_ref().map(|reason| format!("It was not read because {reason}.")),
        ];
        let missing_data = self
            .missing_data
            .iter()
            .map(|RuleMissingLogData { rule, reason }| format!("Cannot feed {rule}: {reason}."));
        let counts = counts.into_iter().flatten().chain(self.remarks_on_stray_dates());
        shared.chain(guesses).chain(counts).chain(missing_data).collect()
    }

    fn remarks_on_stray_dates(&self) -> impl Iterator<Item = String> {
        let left_out = self.problems.outdated.iter().map(|OutdatedLines { lines, first, first_time }| {
            let advice = if *lines > 1 { " If several logs were joined, give them as separate files." } else { "" };
            format!(
                "Lines dated over a day before earlier lines: {lines}. They are left out of all counts. The first is \
                 {first}, dated {}.{advice}",
                utc_date_and_time(*first_time).join(" ")
            )
        });
        let ends = [("before", self.timeline.before), ("after", self.timeline.after)];
        left_out.chain(ends.into_iter().filter_map(|(side, group)| {
            let RequestGroup { first, requests, refused } = group?;
            Some(format!(
                "Lines dated long {side} the rest: {requests}, of which {refused} refused. They count at their own \
                 time, and are left off the timeline. The first is dated {}.",
                utc_date_and_time(first).join(" ")
            ))
        }))
    }

    /// Returns the rules that were replayed, without those that the log had no data for.
    pub(super) fn replayed_rules(&self) -> impl Iterator<Item = &RuleReplayReport> {
        self.rules
            .iter()
            .filter(|rule| rule.requests > 0 || self.missing_data.iter().all(|missing| missing.rule != rule.name))
    }
}

impl RuleReplayReport {
    fn summary(&self) -> String {
        let others = [(self.shadow_refused, "refused in shadow"), (self.tagged, "tagged")];
        let others = others.iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!("; {count} {what}"));
        let Self { requests, refused, refused_clients, .. } = self;
        format!(
            "{requests} requests; {refused} refused{}; clients refused: {refused_clients}",
            others.collect::<Vec<_>>().concat()
        )
    }
}

impl LimitUsageReport {
    pub fn key_noun(&self) -> &'static str {
        if self.keys == 1 { "key" } else { "keys" }
    }

    /// Returns what a reader needs to know to understand the limit's numbers.
    pub fn explanations(&self) -> impl Iterator<Item = String> {
        let rate = self.burst.map(|burst| {
            format!(
                "A rate is measured against its burst, because use above the rate builds up a backlog. The peak is a \
                 key's largest backlog. There is room for {}: the burst of {burst}, plus the 1 that the rate itself \
                 admits.",
                self.capacity
            )
        });
        let estimate = format!("Peaks above {MAX_REMEMBERED_VALUES} are estimates, accurate to about 1%.");
        rate.into_iter().chain(self.estimated.then_some(estimate))
    }
}

/// Formats a Unix time as a date and a time of day, such as `1 Mar 2026` and `10:00:00 UTC`.
pub fn utc_date_and_time(unix_seconds: u64) -> [String; 2] {
    let time = Timestamp::from_second(unix_seconds.cast_signed()).unwrap_or_default();
    ["%-d %b %Y", "%H:%M:%S UTC"].map(|format| time.strftime(format).to_string())
}

impl fmt::Display for ReplayReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let keys = |top: &[KeyWithCount]| {
            let named = top.iter().filter(|key_count| !key_count.key.is_empty()).take(3);
            named.map(|KeyWithCount { key, count }| format!("{key} ({count})")).collect::<Vec<_>>().join(", ")
        };
        let Self { domain, requests, refused, .. } = self;
        write!(f, "{domain}: {requests} requests, {refused} refused ({})", self.refused_percentage())?;
        self.remarks().iter().try_for_each(|remark| write!(f, "\n{remark}"))?;
        for rule in self.replayed_rules() {
            write!(f, "\n\n{} [{}]: {}", rule.name, rule.key, rule.summary())?;
            if !rule.top_refused.is_empty() {
                write!(f, "\n  most refused: {}", keys(&rule.top_refused))?;
            }
            for limit in rule.limits.iter().filter(|limit| limit.keys > 0) {
                let peaks: Vec<_> = limit.peak.iter().map(|(name, peak)| format!("{name} {peak}")).collect();
                write!(
                    f,
                    "\n  {}: peak use of {} {}, against {}: {}",
                    limit.limit,
                    limit.keys,
                    limit.key_noun(),
                    if limit.is_unlimited { "no limit".into() } else { limit.capacity.to_string() },
                    peaks.join(", ")
                )?;
                if !rule.key.is_empty() {
                    write!(f, "\n    highest: {}", keys(&limit.top))?;
                }
                limit.explanations().try_for_each(|explanation| write!(f, "\n    {explanation}"))?;
            }
        }
        Ok(())
    }
}
