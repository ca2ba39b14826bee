//! Finds the rules and limits that need data which the log lacks, and disables them so that they refuse nothing for
//! that reason.

use serde::Serialize;
use tidegate_engine::{
    policy::{Condition, ConditionAlternative, CostSource, EffectiveLimit, IfKeyMissing, Limit, Policy, Rule},
    request::{AttributeId, AttributeSchema, AttributeSource, RequestAttributes},
};

use super::{
    log_field_roles::{LogFieldRole, LogFieldRoles},
    logged_request::LoggedRequest,
};

/// Explains why a replay could not run a rule, or could run only a part of it.
#[derive(Serialize)]
pub struct RuleMissingLogData {
    pub rule: String,
    pub reason: String,
}

/// Lists the attributes that the log provides.
struct AttributesAvailableInLog<'s> {
    schema: &'s AttributeSchema,
    attributes: Vec<AttributeId>,
    has_verified_codes: bool,
    has_tokens: bool,
}

pub fn disable_rules_missing_data(
    policy: &mut Policy,
    sample: &[LoggedRequest],
    policy_fields: &LogFieldRoles,
) -> Vec<RuleMissingLogData> {
    let (logged, mut missing_data) =
        (AttributesAvailableInLog::from_sample(&policy.schema, sample, policy_fields), Vec::new());
    for rule in &mut policy.rules {
        let mut reasons = Vec::new();
        if let Some(names) = logged.describe_data_rule_lacks(rule) {
            reasons.push(format!("the log has no {names}"));
            rule.when = Some(Condition::default());
        } else {
            for choices in rule.key.iter().filter(|choices| !logged.has(choices[0])) {
                reasons.push(format!(
                    "the log has no {}, so the key's next choice counts",
                    logged.schema[choices[0]].name
                ));
            }
            let has_data = |limit: &mut Limit| {
                let missing = logged.describe_data_limit_lacks(limit);
                reasons.extend(
                    missing
                        .iter()
                        .map(|missing| format!("`{}` is left out, since the log has no {missing}", limit.label)),
                );
                reasons.extend(missing.is_none().then(|| logged.describe_assumptions(limit)).into_iter().flatten());
                missing.is_none()
            };
            rule.limits.retain(has_data);
        }
        // A request may have had an attribute that the log does not record, so the rule skips lines that lack it.
        if rule
            .key
            .iter()
            .flatten()
            .copied()
            .chain(rule.limits.iter().filter_map(Limit::cost_attribute))
            .any(|id| !is_always_logged(logged.schema, id, sample))
        {
            rule.if_key_missing = IfKeyMissing::Skip;
        }
        missing_data.extend(reasons.into_iter().map(|reason| RuleMissingLogData { rule: rule.name.clone(), reason }));
    }
    missing_data
}

/// Returns whether the log shows the attribute whenever a request has it, so that its absence from a line is reliable.
fn is_always_logged(schema: &AttributeSchema, id: AttributeId, sample: &[LoggedRequest]) -> bool {
    let any = |shows: fn(&LoggedRequest) -> bool| sample.is_empty() || sample.iter().any(shows);
    let is_logged = |source: &AttributeSource| match *source {
        AttributeSource::Method => any(|entry| entry.has_field(LogFieldRole::Method)),
        AttributeSource::Clock => true,
        AttributeSource::PathAndQuery | AttributeSource::Routes | AttributeSource::RouteParameter(_) => {
            any(|entry| entry.has_field(LogFieldRole::RequestTarget))
        }
        AttributeSource::Query(_) => any(|entry| entry.log_includes_query),
        AttributeSource::Phone(parent) | AttributeSource::Email(parent) => is_always_logged(schema, parent, sample),
        _ => false,
    };
    !schema[id].sources.is_empty() && schema[id].sources.iter().all(is_logged)
}

impl<'s> AttributesAvailableInLog<'s> {
    fn from_sample(schema: &'s AttributeSchema, sample: &[LoggedRequest], policy_fields: &LogFieldRoles) -> Self {
        let (mut attributes, mut unseen): (Vec<_>, Vec<_>) =
            schema.iter().map(|(id, _)| id).partition(|&id| is_always_logged(schema, id, sample));
        for entry in sample {
            let request = entry.to_engine_request(policy_fields);
            let entry_attributes = RequestAttributes::new(schema, &request);
            attributes.extend(unseen.extract_if(.., |id| !entry_attributes.get(*id).is_ok_and(<[_]>::is_empty)));
        }
        // A database may know none of the sample's addresses, and still know later ones.
        if attributes.contains(&AttributeId::IP) {
            attributes
                .extend(unseen.into_iter().filter(|&id| matches!(schema[id].sources[..], [AttributeSource::Geoip(_)])));
        }
        Self {
            schema,
            attributes,
            has_verified_codes: sample.iter().any(|entry| entry.verifies_code),
            has_tokens: sample.iter().any(|entry| entry.token_fields().next().is_some()),
        }
    }

    fn has(&self, id: AttributeId) -> bool {
        self.attributes.contains(&id)
    }

    fn describe_data_rule_lacks(&self, rule: &Rule) -> Option<String> {
        let missing_in = |tests: &ConditionAlternative| tests.iter().map(|&(id, _)| id).find(|&id| !self.has(id));
        let missing_for_when = rule
            .when
            .as_ref()
            .and_then(|when| when.alternatives.iter().map(missing_in).collect::<Option<Vec<_>>>()?.pop());
        let missing_for_conditions = missing_for_when
            .or_else(|| rule.unless.alternatives.iter().find_map(missing_in))
            .map(|id| self.schema.describe_alternatives(&[id]));
        let missing_for_key = rule.key.iter().find(|choices| !choices.iter().any(|&id| self.has(id)));
        missing_for_key.map(|choices| self.schema.describe_alternatives(choices)).or(missing_for_conditions)
    }

    fn describe_data_limit_lacks(&self, limit: &Limit) -> Option<String> {
        match &limit.cost {
            _ if limit.limits_concurrency() => Some("requests in flight".into()),
            _ if limit.conversion_recipient().is_some() && !self.has_verified_codes => {
                Some("`verified` outcomes".into())
            }
            _ if limit.is_balance() && EffectiveLimit::of_each_plan(limit).all(|plan| plan.amount() == 0) => {
                Some("top-ups".into())
            }
            CostSource::Reported { name, .. } if !name.starts_with("bytes") => Some(name.to_string()),
            CostSource::Tokens(_) if !self.has_tokens => Some("tokens used".into()),
            _ => limit
                .cost_attribute()
                .or(limit.conversion_recipient())
                .into_iter()
                .chain(limit.plan_attribute().filter(|_| !limit.has_default_plan()))
                .find(|&id| !self.has(id))
                .map(|id| self.schema[id].name.clone()),
        }
    }

    /// Says how a limit that is replayed differs from the live one.
    fn describe_assumptions(&self, limit: &Limit) -> Vec<String> {
        let without = |missing: &str, effect| format!("the log has no {missing}, so `{}` {effect}", limit.label);
        let attributes = limit.number_attributes().filter(|&id| !self.has(id)).map(|id| {
            let is_plan = Some(id) == limit.plan_attribute();
            without(&self.schema[id].name, if is_plan { "has its default for all" } else { "follows the calendar" })
        });
        attributes.chain(limit.is_balance().then(|| without("top-ups", "has only its starting amount"))).collect()
    }
}
