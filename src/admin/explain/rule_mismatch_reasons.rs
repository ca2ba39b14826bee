//! Explains in words why a rule does not apply to a request.

use tidegate_engine::{
    policy::{BlockOrigin, Condition, InvalidRequestReason, Policy, Rule, RuleSelection},
    request::{AttributeId, RequestAttributes},
};

/// Returns why the policy's rule at `index` does not apply, or `None` if the rule applies.
pub fn reason_not_applied(
    policy: &Policy,
    index: usize,
    selection: &RuleSelection<'_, '_>,
    attributes: &RequestAttributes<'_>,
) -> Option<String> {
    let rule = &policy.rules[index];
    let matches = match selection {
        RuleSelection::Blocked(BlockOrigin::Operator) => return Some("an operator has blocked the request".into()),
        RuleSelection::Blocked(BlockOrigin::Policy) => return Some("the request is on the `block` list".into()),
        &RuleSelection::Undecidable(attribute_error) => {
            return Some(InvalidRequestReason::from(attribute_error).describe(&policy.schema));
        }
        RuleSelection::Rules { matches, .. } => matches,
    };
    let replaces_rule = |other: &&Rule| other.replaced_rules.contains(&index) && other.replaces_others(attributes);
    // Matches are sorted by rule index, so a binary search finds the rule's first match.
    let later_matches = &matches[matches.partition_point(|found| found.rule_index < index)..];
    let mut keys =
        later_matches.iter().take_while(|found| found.rule_index == index).map(|found| &found.key).peekable();
    if keys.peek().is_some() {
        return keys.find_map(|key| key.as_ref().err()).map(|invalid_reason| invalid_reason.describe(&policy.schema));
    }
    Some(match rule.key_for(attributes) {
        Ok(None) => describe_mismatch(policy, rule, attributes),
        Err(invalid_reason) => invalid_reason.describe(&policy.schema),
        Ok(Some(_)) => match policy.rules.iter().find(replaces_rule) {
            Some(other) => format!("`{}` replaces it", other.name),
            None => "the request is on the `allow` list".into(),
        },
    })
}

fn describe_mismatch(policy: &Policy, rule: &Rule, attributes: &RequestAttributes<'_>) -> String {
    let is_missing = |id: &AttributeId| attributes.get(*id).is_ok_and(<[_]>::is_empty);
    if let Some(when) = rule.when.as_ref().filter(|when| when.holds(attributes) == Ok(false)) {
        let name =
            |id: AttributeId| format!("{}{}", policy.schema[id].name, if is_missing(&id) { " (missing)" } else { "" });
        return format!(
            "`when` does not match {}",
            fewest_failing_attributes(when, attributes).into_iter().map(name).collect::<Vec<_>>().join(", ")
        );
    }
    match rule.key.iter().find(|choices| choices.iter().all(is_missing)) {
        Some(choices) if rule.unless.holds_in_every_path_interpretation(attributes) != Ok(true) => {
            format!("its key needs {}", policy.schema.describe_alternatives(choices))
        }
        _ => "`unless` matches".into(),
    }
}

/// Returns the attributes that fail to match, from the condition's alternative that has the fewest failures.
fn fewest_failing_attributes(condition: &Condition, attributes: &RequestAttributes<'_>) -> Vec<AttributeId> {
    let failures = condition.alternatives.iter().map(|tests| {
        let failing = tests.iter().filter(|(id, patterns)| patterns.matches_request(*id, attributes) == Ok(false));
        failing.map(|&(id, _)| id).collect::<Vec<_>>()
    });
    failures.min_by_key(Vec::len).unwrap_or_default()
}
