//! Finds the counters that an operator names as `DOMAIN RULE ATTRIBUTE=VALUE…`.

use tidegate_engine::{
    engine::{Domain, InspectedCounter},
    policy::{self, EffectiveLimit, Limit, Policy, Rule},
    request::{AttributeId, RequestAttributes},
};

use super::{AdminError, AdminService, api::AttributeValues, client_selector};

pub(super) struct RuleKeyCounters<'d> {
    pub rule: &'d Rule,
    /// Holds one unread counter for each of the rule's limits, in the policy's order.
    pub counters: Vec<InspectedCounter<'d>>,
}

pub(super) fn find_rule<'p>(policy: &'p Policy, name: &str) -> Result<(usize, &'p Rule), AdminError> {
    policy.rules.iter().enumerate().find(|(_, rule)| rule.name == name).ok_or_else(|| {
        let help = policy::unknown_word_help(name, policy.rules.iter().map(|rule| rule.name.as_str()));
        AdminError::NotFound(format!("the domain `{}` has no rule `{name}`; {help}", policy.domain))
    })
}

impl AdminService {
    /// Requires a value for each part of the rule's key. Besides those, only the attribute of a limit's table or of its
    /// `starts` may be given, which then applies in place of the stored one.
    pub(super) fn find_rule_key<'d>(
        &self,
        domain: &'d Domain,
        rule_name: &str,
        values: &AttributeValues,
    ) -> Result<RuleKeyCounters<'d>, AdminError> {
        let (schema, request) = (&domain.policy.schema, client_selector::request_from_attributes(values));
        let (rule_index, rule) = find_rule(&domain.policy, rule_name)?;
        let attributes = RequestAttributes::new(schema, &request);
        let named = client_selector::require_all_attributes_valid(values, schema, &attributes)?;
        let counts_by = || match &*rule.describe_key(schema) {
            "" => format!("the rule `{rule_name}` has no key"),
            key => format!("the rule `{rule_name}` counts by `{key}`"),
        };

        let mut key_ids = Vec::new();
        for choices in &rule.key {
            let id = choices.iter().find(|id| named.contains(id)).ok_or_else(|| {
                let missing = schema.describe_alternatives(choices);
                AdminError::BadRequest(format!("{}, and `{missing}` is missing", counts_by()))
            })?;
            key_ids.push(*id);
        }
        let selects_numbers =
            |id: AttributeId| rule.limits.iter().flat_map(Limit::number_attributes).any(|other| other == id);
        if let Some(&surplus) = named.iter().find(|&&id| !key_ids.contains(&id) && !selects_numbers(id)) {
            return Err(AdminError::BadRequest(format!("{}; leave out `{}`", counts_by(), schema[surplus].name)));
        }
        for limit in rule.limits.iter().filter(|limit| limit.number_attributes().any(|id| named.contains(&id))) {
            EffectiveLimit::for_request(limit, &attributes)
                .map_err(|reason| AdminError::BadRequest(reason.describe(schema)))?;
        }

        let mut counters = self.engine.find_counters(domain, &attributes, &key_ids);
        counters.retain(|counter| counter.limit_status.rule_index == rule_index);
        Ok(RuleKeyCounters { rule, counters })
    }
}
