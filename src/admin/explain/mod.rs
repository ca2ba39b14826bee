//! Implements `POST /v1/explain`, which shows a request's attributes, the rules that apply, and why the other rules do
//! not apply.

mod client;
mod rule_mismatch_reasons;
pub mod whole_request;

use std::{collections::BTreeSet, sync::Arc};

use tidegate_engine::{
    engine::{Decision, Domain, Engine, LimitStatus, Refusal, Verdict},
    policy::{Channel, InvalidRequestReason, OtpConfig, Policy, RuleSelection},
    request::{
        AttributeDefinition, AttributeError, AttributeId, AttributeKind, Body, Cost, Request, RequestAttributes,
        RequestField,
    },
};

use self::{client::PartialRequest, rule_mismatch_reasons::reason_not_applied};
use crate::admin::{
    AdminError, AdminService,
    api::{
        AttributeReadStatus, AttributeValues, CountSource, DecisionSummary, ExplainRequest, ExplainResponse,
        ExplainedAttribute, ExplainedCounter, ExplainedRule, LimitCounterRow,
    },
    client_selector,
    search::candidate_rules::{CandidateRule, may_be_left_out},
    search::client_reading::{ClientReading, values_for_request},
};

impl AdminService {
    pub async fn explain_request(&self, input: &ExplainRequest) -> Result<ExplainResponse, AdminError> {
        explain_request(&self.engine, &self.find_domain(&input.domain)?, input, Some(self)).await
    }
}

impl DecisionSummary {
    pub fn from_refusal(refusal: Option<&Refusal<'_>>) -> Self {
        Self {
            verdict: refusal.map_or(Verdict::Allow, |refusal| refusal.verdict).name().into(),
            rule: refusal.and_then(|refusal| refusal.rule).map(|(_, rule)| rule.name.clone()),
            message: refusal.map(|refusal| refusal.message.clone()),
            retry_after: refusal.and_then(|refusal| refusal.retry_after_secs),
        }
    }
}

/// Explains a request without charging any counter. `admin` is `None` if the engine's store is not the one that real
/// traffic uses.
pub async fn explain_request(
    engine: &Engine,
    domain: &Arc<Domain>,
    input: &ExplainRequest,
    admin: Option<&AdminService>,
) -> Result<ExplainResponse, AdminError> {
    let values = values_for_request(&domain.policy.schema, &input.attributes);
    let mut request = build_dry_run_request(input, &values)?;
    assume_text_message(&domain.policy, &mut request);
    let decision = engine.decide(domain, &request).await?;
    let counts = match admin {
        None => CountSource::None,
        Some(_) if decision.limit_statuses.iter().any(LimitStatus::is_counted_without_store) => CountSource::Local,
        Some(_) => CountSource::Store,
    };
    let (mut response, reading, skipped) = {
        let attributes = RequestAttributes::new(&domain.policy.schema, &request);
        let selection = engine.select_rules(domain, &attributes);
        let reading =
            ClientReading::from_request(engine, domain, input.attributes.clone(), &attributes, may_be_left_out);
        let skipped = skipped_rules(&decision, &selection, &attributes, &reading);
        (describe_decision(&decision, &selection, &request, &attributes, &reading, counts), reading, skipped)
    };
    let partial = PartialRequest { engine, admin, reading: &reading, request: &request, skipped };
    partial.complete(&mut response, decision.verdict()).await?;
    Ok(response)
}

/// Returns the rules that the input missed only because it leaves attributes out.
fn skipped_rules(
    decision: &Decision<'_>,
    selection: &RuleSelection<'_, '_>,
    attributes: &RequestAttributes<'_>,
    reading: &ClientReading,
) -> Vec<CandidateRule> {
    // No further attribute would mend a value that a limit cannot use.
    let has_unusable_value = match decision.refusal.as_ref().and_then(|refusal| refusal.invalid_reason) {
        Some(InvalidRequestReason::Unlisted(id)) => attributes.get(id).is_ok_and(|values| !values.is_empty()),
        Some(
            InvalidRequestReason::UnreadableDay(_)
            | InvalidRequestReason::InvalidCost
            | InvalidRequestReason::ModelCall(_)
            | InvalidRequestReason::UnusableAttribute(AttributeError::Ambiguous(_)),
        ) => true,
        _ => false,
    };
    if has_unusable_value || !matches!(selection, RuleSelection::Rules { .. }) {
        return Vec::new();
    }
    let decided: BTreeSet<_> = decision.limit_statuses.iter().map(|status| status.rule_index).collect();
    // A rule that refuses a request for a missing key also keeps the other rules from being tried.
    let was_skipped = |rule: &&CandidateRule| {
        !decided.contains(&rule.index) && (!rule.applies || decision.verdict() == Verdict::Invalid)
    };
    reading.candidate_rules.iter().filter(was_skipped).cloned().collect()
}

/// Describes the decision on the input as it stands.
fn describe_decision(
    decision: &Decision<'_>,
    selection: &RuleSelection<'_, '_>,
    request: &Request<'_>,
    attributes: &RequestAttributes<'_>,
    reading: &ClientReading,
    counts: CountSource,
) -> ExplainResponse {
    let policy = decision.policy;
    let rules = policy.rules.iter().enumerate().map(|(index, rule)| {
        let reason = reason_not_applied(policy, index, selection, attributes);
        let mut keys = policy.describe_keys(rule, request);
        if keys.is_empty() {
            keys.push(policy.describe_key(Some(rule), request));
        }
        let counters = rule.limits.iter().filter(|_| counts != CountSource::None).flat_map(|limit| {
            let limit_statuses =
                decision.limit_statuses.iter().filter(move |limit_status| std::ptr::eq(limit_status.limit, limit));
            limit_statuses.zip(&keys).map(|(limit_status, key)| ExplainedCounter {
                row: LimitCounterRow::new(limit_status, key),
                fits: !limit_status.is_exceeded(),
            })
        });
        let (applies, counters) = (reason.is_none(), counters.collect());
        ExplainedRule {
            name: rule.name.clone(),
            applies,
            reason_not_applied: reason,
            key: applies.then(|| keys.join(" and ")),
            counters,
        }
    });
    ExplainResponse {
        summary: DecisionSummary::from_refusal(decision.refusal.as_deref()),
        assumed: None,
        counts,
        tags: decision.tagging_rule_names().into_iter().map(String::from).collect(),
        attributes: policy
            .schema
            .iter()
            .filter(|(_, attribute)| policy.tests_time || attribute.kind != AttributeKind::TimeOfDay)
            .map(|(id, attribute)| explain_attribute(id, attribute, attributes, reading))
            .collect(),
        undeclared_attributes: policy.schema.undeclared_names(reading.given.keys().map(String::as_str)),
        rules: rules.collect(),
    }
}

fn build_dry_run_request<'i>(
    input: &'i ExplainRequest,
    values: &'i AttributeValues,
) -> Result<Request<'i>, AdminError> {
    let headers = input.headers.iter().map(|line| {
        let (name, value) =
            line.split_once(':').ok_or_else(|| AdminError::BadRequest("write each header as `Name: value`".into()))?;
        Ok(RequestField::new(name.trim().as_bytes(), value.trim().as_bytes()))
    });
    Ok(Request {
        headers: headers.collect::<Result<_, AdminError>>()?,
        body: input.body.as_ref().map_or(Body::None, |body| Body::Complete(body.as_bytes())),
        descriptor_costs: input.cost.map(Cost::new).into_iter().collect(),
        dry_run: true,
        ..client_selector::request_from_attributes(values)
    })
}

/// Reports how one attribute was read. Only secrets are masked, because the caller supplied the values.
fn explain_attribute(
    id: AttributeId,
    attribute: &AttributeDefinition,
    attributes: &RequestAttributes<'_>,
    reading: &ClientReading,
) -> ExplainedAttribute {
    let kind = if attribute.kind == AttributeKind::Secret { AttributeKind::Secret } else { AttributeKind::Text };
    let (value, state) = match attributes.get(id) {
        // A digest or a network is known to the explanation, although no request carries it.
        Ok([]) => match reading.client.stored_pair(id).and_then(|pair| pair.split_once('=')) {
            Some((_, stored)) => (Some(stored.into()), AttributeReadStatus::Read),
            None => (None, AttributeReadStatus::Missing),
        },
        Ok(values) => (
            Some(values.iter().map(|value| kind.mask(&value.normalized)).collect::<Vec<_>>().join(" or ")),
            AttributeReadStatus::Read,
        ),
        Err(AttributeError::Unreadable(_)) => (None, AttributeReadStatus::Unreadable),
        Err(AttributeError::Ambiguous(_)) => (None, AttributeReadStatus::Ambiguous),
    };
    ExplainedAttribute { name: attribute.name.clone(), value, state }
}

/// Gives a send that names no channel the one that a real send would get.
fn assume_text_message(policy: &Policy, request: &mut Request<'_>) {
    let value_of = |name: &str| {
        request.supplied_attributes.iter().find(|field| field.name == name.as_bytes()).map(|field| field.value)
    };
    if policy.otp.as_ref().is_some_and(|codes| !codes.has_own_channel_attribute)
        && value_of(OtpConfig::OPERATION_ATTRIBUTE) == Some(OtpConfig::SEND_OPERATION.as_bytes())
        && value_of(OtpConfig::CHANNEL_ATTRIBUTE).is_none()
    {
        let (name, value) = (OtpConfig::CHANNEL_ATTRIBUTE, Channel::Sms.name());
        request.supplied_attributes.push(RequestField::new(name.as_bytes(), value.as_bytes()));
    }
}
