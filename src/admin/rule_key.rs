//! Finds the counters that an operator names as `DOMAIN RULE ATTRIBUTE=VALUE…`.

use tidegate_engine::{
    engine::{ClientName, CountedKey, Domain, GivenValue, InspectedCounter},
    policy::{self, EffectiveLimit, Limit, Policy, Rule},
    request::{AttributeId, AttributeSchema, Cost, NormalizedValue, RequestAttributes},
};

use super::{
    AdminError, AdminService, api::AttributeValues, client_selector, search::client_reading::values_for_request,
};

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
        let schema = &domain.policy.schema;
        let request_values = values_for_request(schema, values);
        let request = client_selector::request_from_attributes(&request_values);
        let (rule_index, rule) = find_rule(&domain.policy, rule_name)?;
        let attributes = RequestAttributes::new(schema, &request);
        let named = require_values_or_digests(values, schema, &attributes)?;
        let key_ids = require_whole_key(rule, &named, schema)?;
        let selects_numbers =
            |id: AttributeId| rule.limits.iter().flat_map(Limit::number_attributes).any(|other| other == id);
        if let Some(&surplus) = named.iter().find(|&&id| !key_ids.contains(&id) && !selects_numbers(id)) {
            let surplus = &schema[surplus].name;
            return Err(AdminError::BadRequest(format!("{}; leave out `{surplus}`", describe_key(rule, schema))));
        }
        for limit in rule.limits.iter().filter(|limit| limit.number_attributes().any(|id| named.contains(&id))) {
            EffectiveLimit::for_request(limit, &attributes)
                .map_err(|reason| AdminError::BadRequest(reason.describe(schema)))?;
        }

        let mut counters = self.counters_keyed_by(domain, values, &attributes, &key_ids);
        counters.retain(|counter| counter.limit_status.rule_index == rule_index);
        for counter in &mut counters {
            counter.masked_key =
                ClientName::from_masked_values(&counter.masked_key, counter.key().attribute_values()).label;
        }
        Ok(RuleKeyCounters { rule, counters })
    }

    /// Returns the unread counters whose keys consist of attributes in `key_ids`. `attributes` belong to a request that
    /// carries [`values_for_request`].
    pub(super) fn counters_keyed_by<'d>(
        &self,
        domain: &'d Domain,
        values: &AttributeValues,
        attributes: &RequestAttributes<'_>,
        key_ids: &[AttributeId],
    ) -> Vec<InspectedCounter<'d>> {
        let schema = &domain.policy.schema;
        let given: Vec<_> = values.iter().filter_map(|(name, text)| Some((schema.find(name)?, &**text))).collect();
        if !given.iter().any(|&(id, text)| matches!(GivenValue::parse(schema[id].kind, text), GivenValue::Digest(_))) {
            return self.engine.find_counters(domain, attributes, key_ids);
        }
        let (client, mut counters) = (self.engine.know_client(schema, &given, attributes), Vec::new());
        let stored_pair = |&id: &AttributeId| client.stored_pair(id).filter(|_| key_ids.contains(&id));
        let cost = Cost { amount: 1, is_refund: false };
        for (rule_index, rule) in domain.policy.rules.iter().enumerate().filter(|(_, rule)| !rule.key.is_empty()) {
            let pairs: Option<Vec<_>> = rule.key.iter().map(|choices| choices.iter().find_map(stored_pair)).collect();
            if let Some(key) = pairs.map(|pairs| CountedKey { rule_index, values: pairs.join(",") }) {
                counters.extend(self.engine.counters_of_client(domain, &key, &client, attributes, cost));
            }
        }
        for counter in &mut counters {
            counter.masked_key = client.label_key(&counter.masked_key);
        }
        counters
    }
}

/// Returns the attribute in `named` that stands for each part of the rule's key.
pub(super) fn require_whole_key(
    rule: &Rule,
    named: &[AttributeId],
    schema: &AttributeSchema,
) -> Result<Vec<AttributeId>, AdminError> {
    let mut key_ids = Vec::new();
    for choices in &rule.key {
        let id = choices.iter().find(|id| named.contains(id)).ok_or_else(|| {
            let missing = schema.describe_alternatives(choices);
            AdminError::BadRequest(format!("{}, and `{missing}` is missing", describe_key(rule, schema)))
        })?;
        key_ids.push(*id);
    }
    Ok(key_ids)
}

fn describe_key(rule: &Rule, schema: &AttributeSchema) -> String {
    match &*rule.describe_key(schema) {
        "" => format!("the rule `{}` has no key", rule.name),
        key => format!("the rule `{}` counts by `{key}`", rule.name),
    }
}

/// Fails if a value keeps a space at either end, as a pasted name may. No header can carry that value, so a credit or an
/// override for it would not reach the customer.
pub(super) fn require_trimmed_values(values: &AttributeValues, schema: &AttributeSchema) -> Result<(), AdminError> {
    let request = client_selector::request_from_attributes(values);
    let attributes = RequestAttributes::new(schema, &request);
    let is_padded = |name: &&String| {
        let value = schema.find(name).and_then(|id| attributes.get(id).ok()?.first());
        matches!(value.map(|value| &value.normalized), Some(NormalizedValue::Text(text)) if text.trim_ascii() != &**text)
    };
    values.keys().find(is_padded).map_or(Ok(()), |name| {
        Err(AdminError::BadRequest(format!("the value of `{name}` begins or ends with a space; remove it")))
    })
}

/// Takes a value's whole digest in its place, as lists and exports show it. A shortened digest is refused, because
/// reading it as a value would name a client that does not exist.
pub(super) fn require_values_or_digests(
    values: &AttributeValues,
    schema: &AttributeSchema,
    attributes: &RequestAttributes<'_>,
) -> Result<Vec<AttributeId>, AdminError> {
    let require = |(name, text): (&String, &String)| {
        let id = client_selector::require_declared_attribute(name, schema)?;
        match GivenValue::parse(schema[id].kind, text) {
            GivenValue::Digest(_) => Ok(id),
            GivenValue::DigestStart(_) => Err(AdminError::BadRequest(format!(
                "the value of `{name}` is a masked label; give the value itself, or `#` and its whole digest"
            ))),
            GivenValue::Plain(_) | GivenValue::Network(_) => {
                client_selector::require_valid_attribute(name, schema, attributes)
            }
        }
    };
    values.iter().map(require).collect()
}
