//! Tests which counters the limits of an edited policy continue.

use super::*;
use crate::{limit::TimeWindow, policy, test_support::parse_time};

const NOW: &str = "2030-03-10T20:00Z";

fn parse_policy(body: &str) -> Policy {
    let (loaded, diagnostics) =
        policy::parse_policy(&format!("domain: d\nattributes: {{ user: {{}}, plan: {{}} }}\n{body}"));
    loaded.unwrap_or_else(|| panic!("{diagnostics:#?}")).policy
}

fn policy_with_limits(limits: &str) -> Policy {
    parse_policy(&format!("rules: [{{ name: r, key: user, limits: [{limits}] }}]"))
}

/// Loads each version of a rule's limits in turn. Returns the last version's stored names without their `d:r:` prefix,
/// and the reason for each limit that starts from zero.
fn apply_limit_edits(versions: &[&str]) -> (Vec<String>, Vec<CounterResetReason>) {
    let mut changes = PolicyEditEffects::default();
    for limits in versions {
        let stored = serde_json::to_string(&changes.new_counter_names).unwrap();
        changes = serde_json::from_str::<DeclaredToStoredCounterNames>(&stored)
            .unwrap()
            .effects_of_edit(&policy_with_limits(limits), parse_time(NOW));
    }
    let names = changes.new_counter_names.active_entries().map(|entry| entry.stored["d:r:".len()..].to_owned());
    (names.collect(), changes.restarted_limits.iter().map(|fresh| fresh.reason).collect())
}

#[test]
fn a_limit_keeps_its_name_while_its_kind_period_and_unit_stay() {
    for (old, new, name) in [
        (
            "{ budget: 9/month, cost: 1 }",
            "{ budget: 9/month, cost: { by: plan, prices: { a: 2 } } }",
            "budget.1mo.cost",
        ),
        ("{ budget: 9/month }", "{ budget: 9/month, cost: { reported: usd }, action: tag }", "budget.1mo"),
        ("{ fixed: 9/day, shadow: true }", "{ fixed: 5/24h, cost: { from: plan } }", "fixed.1d.shadow"),
        ("{ sliding: 9/day, count: attempts }", "{ sliding: 9/day, action: ban, for: 1h }", "sliding.1d.attempts"),
        ("{ distinct: 9/day, of: plan }", "{ distinct: 9/day, of: plan, action: tag }", "distinct.1d.of=plan"),
        ("{ concurrent: 9, shadow: true }", "{ concurrent: 9 }", "concurrent.shadow"),
        (
            "{ fixed: 1k/day, cost: { reported: bytes_sent } }",
            "{ fixed: 1k/day, cost: { reported: bytes } }",
            "fixed.1d.reported=bytes_sent",
        ),
    ] {
        assert_eq!(apply_limit_edits(&[old, new]), (vec![name.into()], vec![]), "{new}");
    }
}

#[test]
fn another_kind_period_or_unit_starts_afresh() {
    for (old, new) in [
        ("{ fixed: 9/day }", "{ sliding: 9/day }"),
        ("{ fixed: 9/day }", "{ budget: 9/day }"),
        ("{ fixed: 9/day }", "{ fixed: 9/week }"),
        ("{ fixed: 9/day }", "{ fixed: 9/day, cost: { reported: tokens } }"),
        ("{ fixed: 9/day, cost: { reported: words } }", "{ fixed: 9/day, cost: { reported: tokens } }"),
        ("{ distinct: 9/day, of: plan }", "{ distinct: 9/day, of: ip }"),
    ] {
        assert_eq!(
            apply_limit_edits(&[old, new]),
            (apply_limit_edits(&[new]).0, vec![CounterResetReason::NewLimit]),
            "{new}"
        );
    }
}

#[test]
fn limits_of_one_rule_keep_separate_counters() {
    let names = |versions: &[&str]| apply_limit_edits(versions).0;
    let tag_then_reject = "{ fixed: 3/day, action: tag, shadow: true }, { fixed: 9/day, shadow: true }";
    assert_eq!(
        names(&[tag_then_reject, "{ fixed: 9/day }, { fixed: 3/day, action: tag }"]),
        ["fixed.1d.shadow", "fixed.1d.tag.shadow"]
    );
    // The added limit needs another counter name, because the limit that changed to `action: tag` kept its old one.
    let versions =
        ["{ fixed: 9/day }", "{ fixed: 9/day, action: tag }", "{ fixed: 9/day, action: tag }, { fixed: 20/day }"];
    assert_eq!(
        apply_limit_edits(&versions),
        (vec!["fixed.1d".into(), "fixed.1d,2".into()], vec![CounterResetReason::NewLimit])
    );
}

#[test]
fn an_ambiguous_limit_starts_afresh_and_a_removed_one_can_come_back() {
    let two = "{ fixed: 3/day, action: tag }, { fixed: 9/day, action: ban, for: 1h }";
    assert_eq!(
        apply_limit_edits(&[two, "{ fixed: 9/day }"]),
        (vec!["fixed.1d".into()], vec![CounterResetReason::Ambiguous])
    );
    let versions =
        ["{ budget: 9/day }", "{ budget: 9/day, cost: 2 }", "{ fixed: 1/s }", "{ budget: 9/day, action: tag }"];
    assert_eq!(apply_limit_edits(&versions), (vec!["budget.1d".into()], vec![]));
}

#[test]
fn a_new_key_scope_or_rule_name_is_reported() {
    let names = DeclaredToStoredCounterNames::default()
        .effects_of_edit(&policy_with_limits("{ fixed: 9/day }"), parse_time(NOW))
        .new_counter_names;
    for (rule, reason) in [
        ("name: r, key: plan", CounterResetReason::NewKey),
        ("name: r, key: user, scope: region", CounterResetReason::NewKey),
        ("name: s, key: user", CounterResetReason::NewRule),
    ] {
        let changes = names.effects_of_edit(
            &parse_policy(&format!("rules: [{{ {rule}, limits: [{{ fixed: 9/day }}] }}]")),
            parse_time(NOW),
        );
        assert_eq!(changes.restarted_limits.iter().map(|fresh| fresh.reason).collect::<Vec<_>>(), [reason], "{rule}");
    }
}

#[test]
fn a_new_time_zone_lets_the_running_window_end_and_then_takes_over() {
    let daily =
        |zone: &str| parse_policy(&format!("timezone: {zone}\nrules: [{{ name: r, limits: [{{ budget: 9/day }}] }}]"));
    let recorded =
        DeclaredToStoredCounterNames::default().effects_of_edit(&daily("UTC"), parse_time(NOW)).new_counter_names;
    let found = DeclaredToStoredCounterNames::from_store_keys([(
        "d:r:budget.1d".into(),
        Some(parse_time("2030-03-10T00:00Z")),
    )]);
    for (zone, ends) in [
        ("Asia/Shanghai", ["2030-03-11T00:00Z", "2030-03-11T16:00Z", "2030-03-12T16:00Z"]),
        ("America/Bogota", ["2030-03-11T00:00Z", "2030-03-12T05:00Z", "2030-03-13T05:00Z"]),
    ] {
        for names in [&recorded, &found] {
            let mut policy = daily(zone);
            // Reloading the policy unchanged keeps the windows that bridge the old and the new time zone.
            names
                .effects_of_edit(&policy, parse_time(NOW))
                .new_counter_names
                .effects_of_edit(&policy, parse_time(NOW))
                .new_counter_names
                .apply_to(&mut policy);
            let mut start = parse_time("2030-03-10T00:00Z");
            for end in ends.map(parse_time) {
                assert_eq!(
                    policy.rules[0].limits[0].numbers.algorithm.window(start),
                    Some(TimeWindow { start, end }),
                    "{zone}"
                );
                start = end;
            }
        }
    }
}
