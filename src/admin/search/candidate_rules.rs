//! Finds the rules that a client's requests may meet, when the operator has left attributes out, such as the path.

use std::collections::BTreeSet;

use tidegate_engine::{
    engine::{KnownClient, LimitStatus, ValueScope},
    policy::{Condition, OtpConfig, Policy, Rule, RuleSelection},
    request::{AttributeId, AttributeSchema, RequestAttributes},
};

/// Says whether the client's requests may have an attribute that the operator did not give.
pub type LeftOutTest = fn(&AttributeSchema, &KnownClient, AttributeId) -> bool;

#[derive(Clone)]
pub struct CandidateRule {
    pub index: usize,
    /// The rule would apply if the input had these attributes. One that it has only as a digest is not listed.
    pub missing: Vec<AttributeId>,
    /// The rule applies to the input as it stands.
    pub applies: bool,
    /// The client is on the policy's `allow` list, so only budgets apply.
    is_exempt: bool,
}

impl CandidateRule {
    /// Returns the rules in the policy's order.
    pub fn find_all(
        policy: &Policy,
        selection: &RuleSelection<'_, '_>,
        attributes: &RequestAttributes<'_>,
        client: &KnownClient,
        may_be_left_out: LeftOutTest,
    ) -> Vec<Self> {
        let &RuleSelection::Rules { exempt: is_exempt, .. } = selection else {
            return Vec::new();
        };
        let is_left_out = |id| {
            attributes.get(id).is_ok_and(<[_]>::is_empty)
                && (client.has(id) || may_be_left_out(&policy.schema, client, id))
        };
        let replacing = policy.rules.iter().filter(|rule| !rule.replaced_rules.is_empty());
        let replaced = replacing.filter(|rule| rule.replaces_others(attributes)).flat_map(|rule| &rule.replaced_rules);
        let replaced: BTreeSet<_> = replaced.collect();
        let enforced = policy.rules.iter().enumerate().filter(|(index, rule)| {
            !replaced.contains(index)
                && !rule.is_shadow_mode
                && !rule.limits.is_empty()
                && (!is_exempt || rule.counts_money())
        });
        let candidates = enforced.filter_map(|(index, rule)| {
            let mut missing = rule.attributes_needed(attributes, is_left_out)?;
            let applies = missing.is_empty();
            missing.retain(|&id| !client.has(id));
            Some(Self { index, missing, applies, is_exempt })
        });
        candidates.collect()
    }

    /// Finds a rule by its index in a list that is in the policy's order.
    pub fn find_in(candidates: &[Self], index: usize) -> Option<&Self> {
        candidates.get(candidates.binary_search_by_key(&index, |candidate| candidate.index).ok()?)
    }

    /// Returns whether a refusal by this limit would say anything about the client. A limit of zero closes a path to
    /// everybody, unless its rule picks out clients, as by their country. A balance that starts at zero is the client's
    /// own once it is stored.
    pub fn can_refuse_client(&self, policy: &Policy, status: &LimitStatus<'_>, client: &KnownClient) -> bool {
        let LimitStatus { limit, effective, reading, .. } = status;
        let is_closed = effective.amount_in_policy() == 0 && reading.is_none_or(|it| it.recorded_plan.is_none());
        (!self.is_exempt || limit.counts_money())
            && (!is_closed
                || self.missing.is_empty()
                || tests_client(&policy.rules[self.index], &policy.schema, client))
    }
}

/// An input with a path, or with the operation or purpose of a code, describes a request. It lacks only what every such
/// request has. Any other input describes just a client, and may lack anything.
pub fn may_be_left_out(schema: &AttributeSchema, client: &KnownClient, id: AttributeId) -> bool {
    const OF_EVERY_HTTP_REQUEST: &[&str] = &["ip", "method", "host"];
    const OF_EVERY_CODE_REQUEST: &[&str] = &["ip", OtpConfig::OPERATION_ATTRIBUTE, OtpConfig::PURPOSE_ATTRIBUTE];
    let has = |name: &&str| schema.find(name).is_some_and(|id| client.has(id));
    let name = schema[id].name.as_str();
    match (has(&"path"), OF_EVERY_CODE_REQUEST[1..].iter().any(has)) {
        (_, true) => OF_EVERY_CODE_REQUEST.contains(&name),
        (true, false) => OF_EVERY_HTTP_REQUEST.contains(&name),
        (false, false) => true,
    }
}

fn tests_client(rule: &Rule, schema: &AttributeSchema, client: &KnownClient) -> bool {
    let mut tested = rule.when.iter().chain([&rule.unless]).flat_map(Condition::tested_attributes);
    tested.any(|id| client.has(id) && ValueScope::of(schema, id) != ValueScope::Request)
}
