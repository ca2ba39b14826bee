//! Reads an operator's values as one domain's client.

use std::{collections::BTreeSet, sync::Arc};

use tidegate_engine::{
    engine::{Domain, Engine, GivenValue, KnownClient, LimitStatus, ValueScope},
    policy::{Policy, Rule, RuleSelection},
    request::{AttributeId, AttributeKind, AttributeSchema, RequestAttributes, is_phone_prefix},
};

use super::candidate_rules::{CandidateRule, LeftOutTest};
use crate::admin::{api::AttributeValues, client_selector};

pub struct ClientReading {
    pub domain: Arc<Domain>,
    pub given: AttributeValues,
    pub client: KnownClient,
    /// Lists the phone number that each purpose of one-time codes would send to, by the purpose's index.
    pub code_recipients: Vec<Option<String>>,
    pub is_blocked_by_policy: bool,
    /// The client is on the policy's `allow` list.
    pub is_exempt: bool,
    pub candidate_rules: Vec<CandidateRule>,
}

impl ClientReading {
    /// Returns `None` unless the domain declares every name and can read every value.
    pub fn from_values(engine: &Engine, domain: &Arc<Domain>, given: AttributeValues) -> Option<Self> {
        let schema = &domain.policy.schema;
        let values = values_for_request(schema, &given);
        let request = client_selector::request_from_attributes(&values);
        engine.set_request_time(domain, &request);
        let reading =
            Self::from_request(engine, domain, given, &RequestAttributes::new(schema, &request), |_, _, _| true);
        reading.given.keys().all(|name| schema.find(name).is_some_and(|id| reading.client.has(id))).then_some(reading)
    }

    /// `attributes` belong to a request that carries [`values_for_request`], and perhaps headers and a body.
    pub fn from_request(
        engine: &Engine,
        domain: &Arc<Domain>,
        given: AttributeValues,
        attributes: &RequestAttributes<'_>,
        may_be_left_out: LeftOutTest,
    ) -> Self {
        let policy = &domain.policy;
        let by_id: Vec<_> =
            given.iter().filter_map(|(name, text)| Some((policy.schema.find(name)?, text.as_str()))).collect();
        let purposes = policy.otp.iter().flat_map(|codes| &codes.purposes);
        let number = |id| Some(attributes.get(id).ok()?.first()?.normalized.to_string());
        let client = engine.know_client(&policy.schema, &by_id, attributes);
        let selection = policy.select_rules(attributes);
        Self {
            domain: domain.clone(),
            candidate_rules: CandidateRule::find_all(policy, &selection, attributes, &client, may_be_left_out),
            client,
            is_exempt: matches!(selection, RuleSelection::Rules { exempt: true, .. }),
            code_recipients: purposes.map(|purpose| number(purpose.phone_attribute)).collect(),
            is_blocked_by_policy: matches!(selection, RuleSelection::Blocked(_)),
            given,
        }
    }

    pub fn policy(&self) -> &Policy {
        &self.domain.policy
    }

    pub fn all_rules(&self) -> Vec<&Rule> {
        self.policy().rules.iter().collect()
    }

    /// Returns whether the limit would be enforced on some request of the client.
    pub fn is_subject_to(&self, status: &LimitStatus<'_>) -> bool {
        let rule = CandidateRule::find_in(&self.candidate_rules, status.rule_index);
        !status.limit.is_shadow_mode
            && rule.is_some_and(|rule| rule.can_refuse_client(self.policy(), status, &self.client))
    }

    /// Names the attributes that the operator did not give, and that decide whether the rule applies to the client. A
    /// path or method is named only if it decides between the rule and one that replaces it.
    pub fn deciding_attributes(&self, rule_index: usize) -> Vec<String> {
        let (schema, rules) = (&self.policy().schema, &self.policy().rules);
        let Some(rule) = CandidateRule::find_in(&self.candidate_rules, rule_index) else { return Vec::new() };
        let own = rule.missing.iter().filter(|&&id| ValueScope::of(schema, id) != ValueScope::Request);
        let replacing = self.candidate_rules.iter().filter(|other| {
            rules[other.index].replaced_rules.contains(&rule_index)
                && other.missing.iter().all(|id| rule.missing.contains(id))
        });
        let ids: BTreeSet<_> = own.chain(replacing.flat_map(|other| &other.missing)).collect();
        ids.into_iter().map(|&id| schema[id].name.clone()).collect()
    }

    /// Returns the kind and the form of each value that the operator gave.
    pub fn given_forms(&self) -> impl Iterator<Item = (AttributeKind, GivenValue<'_>)> {
        let schema = &self.policy().schema;
        self.given.iter().filter_map(|(name, text)| {
            let kind = schema[schema.find(name)?].kind;
            Some((kind, GivenValue::parse(kind, text)))
        })
    }
}

/// Leaves out the digests and wide networks among the values, which no request carries.
pub fn values_for_request(schema: &AttributeSchema, given: &AttributeValues) -> AttributeValues {
    let values = given.iter().filter_map(|(name, text)| {
        let form = schema.find(name).map_or(GivenValue::Plain(text), |id| GivenValue::parse(schema[id].kind, text));
        Some((name.clone(), form.as_in_request(schema)?.into()))
    });
    values.collect()
}

/// Returns the attributes that a bare value may belong to. `blocked_names` lists those that operators' blocks use.
pub fn attributes_for_bare_value<'p>(
    policy: &'p Policy,
    blocked_names: impl Iterator<Item = &'p str>,
    text: &'p str,
) -> impl Iterator<Item = AttributeId> {
    let schema = &policy.schema;
    let counted = policy.rules.iter().flat_map(|rule| rule.key.iter().flatten().copied());
    // Any client can be blocked by these, and a number is found even if only its prefix is counted.
    let captcha_token = policy.challenge.as_ref().map(|challenge| challenge.token_attribute);
    let personal = schema
        .iter()
        .filter(|&(id, attribute)| id == AttributeId::IP || (attribute.kind.is_private() && Some(id) != captcha_token))
        .filter(|&(id, _)| ValueScope::of(schema, id) == ValueScope::Client);
    let used: BTreeSet<_> = counted
        .chain(personal.map(|(id, _)| id))
        .chain(policy.block_condition.tested_attributes())
        .chain(blocked_names.filter_map(|name| schema.find(name)))
        .collect();
    used.into_iter().filter(move |&id| looks_like_value_of(schema, id, text))
}

/// Most kinds can read any text, so a bare value must also have the shape of the attribute's values.
fn looks_like_value_of(schema: &AttributeSchema, id: AttributeId, text: &str) -> bool {
    match schema[id].kind {
        AttributeKind::Secret => true,
        _ if text.split_once(' ').is_some_and(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")) => false,
        AttributeKind::Path => text.starts_with('/'),
        AttributeKind::Host => text.contains('.') && !text.contains([' ', '@', '/']),
        AttributeKind::Country => text.len() == 2 && text.bytes().all(|letter| letter.is_ascii_alphabetic()),
        AttributeKind::PhonePrefix => is_phone_prefix(text.as_bytes()) || text.contains('#'),
        _ => ValueScope::of(schema, id) == ValueScope::Client,
    }
}
