//! Reads what a step expects of a decision, and says how a decision differs from it.

use std::{collections::BTreeSet, time::Duration};

use tidegate_engine::{
    engine::{Decision, LimitStatus, Verdict},
    limit::whole_micros,
    policy::{self, Diagnostic, NodeValue, Policy, YamlNode},
};

use super::{read_rule, read_whole_number, read_with};

const NONE: &str = "none";

/// Names one fact about a decision. Its expected and its actual value are compared in the form in which they are shown.
struct Fact {
    key: &'static str,
    read: fn(&YamlNode, &Policy) -> Result<String, Diagnostic>,
    observe: fn(&Decision<'_>) -> String,
}

static FACTS: [Fact; 7] = [
    Fact { key: "verdict", read: |node, _| read_verdict(node), observe: |decision| decision.verdict().name().into() },
    Fact {
        key: "rule",
        read: |node, policy| Ok(format_rules([read_rule(node, policy)?.name.as_str()])),
        observe: |decision| format_rules(decision.refusing_rule_name()),
    },
    Fact { key: "tags", read: read_rules, observe: |decision| format_rules(decision.tagging_rule_names()) },
    Fact {
        key: "shadow",
        read: read_rules,
        observe: |decision| {
            let is_over = |status: &&LimitStatus<'_>| status.limit.is_shadow_mode && status.is_exceeded();
            format_rules(decision.limit_statuses.iter().filter(is_over).map(|status| status.rule.name.as_str()))
        },
    },
    Fact {
        key: "status",
        read: |node, _| Ok(read_whole_number(node)?.to_string()),
        observe: |decision| decision.status().to_string(),
    },
    Fact {
        key: "retry_after",
        read: |node, _| read_duration(node),
        observe: |decision| {
            let seconds = decision.refusal.as_ref().and_then(|refusal| refusal.retry_after_secs);
            format_duration(Duration::from_secs(seconds.unwrap_or(0)))
        },
    },
    Fact { key: "delay", read: |node, _| read_duration(node), observe: |decision| format_duration(decision.delay()) },
];

/// Holds at least one fact with its expected value.
pub struct Expectation(Vec<(&'static Fact, String)>);

impl Expectation {
    /// Reads a verdict, or a map of facts.
    pub fn read(node: &YamlNode, policy: &Policy) -> Result<Self, Diagnostic> {
        if !node.is_map() {
            return Ok(Self(vec![(&FACTS[0], read_verdict(node)?)]));
        }
        let fields = node.fields("`expect`", &FACTS.each_ref().map(|fact| fact.key))?;
        let given = FACTS.iter().filter_map(|fact| Some((fact, fields.get(fact.key)?)));
        let facts = given.map(|(fact, node)| Ok((fact, (fact.read)(node, policy)?)));
        Some(Self(facts.collect::<Result<_, Diagnostic>>()?))
            .filter(|expectation| !expectation.0.is_empty())
            .ok_or_else(|| node.error("this expects nothing", "name a `verdict`, a `rule` or `tags`"))
    }

    /// Returns a phrase for each fact that is not as expected.
    pub fn differences(&self, decision: &Decision<'_>) -> Vec<String> {
        let differences = self.0.iter().filter_map(|(Fact { key, observe, .. }, expected)| {
            let actual = observe(decision);
            (actual != *expected).then(|| format!("expected {key} {expected}, got {actual}"))
        });
        differences.collect()
    }
}

fn read_verdict(node: &YamlNode) -> Result<String, Diagnostic> {
    node.read_choice(&Verdict::ALL.map(|verdict| (verdict.name(), verdict.name()))).map(String::from)
}

fn read_rules(node: &YamlNode, policy: &Policy) -> Result<String, Diagnostic> {
    if matches!(node.value, NodeValue::Null(_)) {
        return Err(node.error("this has no value", "list the rules, or write `[]` for none"));
    }
    let names = node.items().iter().map(|item| Ok(read_rule(item, policy)?.name.as_str()));
    names.collect::<Result<Vec<_>, _>>().map(format_rules)
}

/// Sorts the names, because their order means nothing.
fn format_rules<'n>(names: impl IntoIterator<Item = &'n str>) -> String {
    let names: BTreeSet<_> = names.into_iter().map(|name| format!("`{name}`")).collect();
    if names.is_empty() { NONE.into() } else { Vec::from_iter(names).join(", ") }
}

fn read_duration(node: &YamlNode) -> Result<String, Diagnostic> {
    let zeros = [NONE, "0", "0s", "0ms"].map(|spelling| (spelling, Duration::ZERO));
    node.read_choice(&zeros).or_else(|_| read_with(node, "a duration", policy::parse_duration)).map(format_duration)
}

/// Rounds up to milliseconds, as the check API does. The result has one unit, so that it can be pasted into a case.
fn format_duration(duration: Duration) -> String {
    match whole_micros(duration).div_ceil(1000) {
        0 => NONE.into(),
        millis if millis.is_multiple_of(1000) => format!("{}s", millis / 1000),
        millis => format!("{millis}ms"),
    }
}
