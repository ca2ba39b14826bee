//! Turns a request into a charge plan.
//!
//! Planning is a pure function: it reads no clock, store or random source, and writes no shared state. Conditions
//! take the time from the request, and the store picks each counter's window by its own clock. The engine acts on the
//! returned [`ChargePlanningNotes`] and adds the ticket.

use std::{net::IpAddr, num::NonZeroU64};

use super::{
    LimitStatus, OperatorOverrides, Refusal,
    challenge::CaptchaToken,
    costs,
    decision::PendingDecision,
    key_names::{self, RuleKeyValues, StoreKeyNamer},
    overrides::BlockedValueDigestChange,
    request_client,
};
use crate::{
    limit::{MAX_LIMIT_COUNT, PlanId},
    policy::{
        CostSource, EffectiveLimit, InvalidRequestReason, Limit, OtpConfig, OverLimitAction, Policy, Rule, RuleKeyPart,
        RuleMatch, RuleSelection,
    },
    request::{
        AttributeError, AttributeId, Body, Cost, KeyedHasher, Request, RequestAttributes, RequestField,
        SourceDescriptors,
    },
    store::{Charge, ChargeBanLink, ChargeCaptchaPassLink, ChargeEffect, ChargePlan, ChargePlanMode, Key},
};

/// A request that would charge more counters than this is refused as invalid.
pub const MAX_COUNTERS_PER_REQUEST: usize = 2048;

pub struct PlannedRequest<'p> {
    pub charge_plan: ChargePlan,
    pub pending_decision: PendingDecision<'p>,
    pub notes: ChargePlanningNotes,
}

/// Holds facts found while working out a request's charges, which the engine keeps for warnings and later requests.
#[derive(Default)]
pub struct ChargePlanningNotes {
    /// Holds the client's address, if a rule used the address in a key or a condition.
    pub client_address: Option<IpAddr>,
    /// A rule needed this attribute from a request body that the frontend did not receive.
    pub attribute_needing_absent_body: Option<AttributeId>,
    /// The request has a negative cost for the rules with these indices.
    pub rules_with_negative_costs: Vec<usize>,
    pub digest_changes: Vec<BlockedValueDigestChange>,
}

/// Returns the request's charge plan, and the parts of its decision that are known without the store.
pub fn plan_request<'p>(
    policy: &'p Policy,
    request: &Request<'_>,
    overrides: &OperatorOverrides,
    hasher: &KeyedHasher,
    has_solved_captcha: bool,
) -> PlannedRequest<'p> {
    let attributes = RequestAttributes::new(&policy.schema, request);
    let mut planner = ChargePlanner {
        policy,
        overrides,
        request,
        attributes: &attributes,
        namer: StoreKeyNamer { schema: &policy.schema, hasher },
        has_solved_captcha,
        is_allow_listed: false,
        charge_plan: ChargePlan::default(),
        pending: PendingDecision::new(policy),
        notes: ChargePlanningNotes::default(),
    };
    match overrides.select_rules(policy, &attributes, hasher, &mut planner.notes.digest_changes) {
        RuleSelection::Blocked(_) => {
            let attribute = request_client::blocked_attribute(policy, overrides, &attributes, hasher);
            planner.pending.refuse(Refusal::blocked(attribute));
        }
        RuleSelection::Undecidable(attribute_error) => planner.refuse_as_invalid(None, attribute_error.into()),
        RuleSelection::Rules { matches, exempt } => {
            planner.is_allow_listed = exempt;
            planner.add_rules(&matches);
        }
    }
    planner.finish()
}

struct ChargePlanner<'d, 'v, 'a> {
    policy: &'d Policy,
    overrides: &'v OperatorOverrides,
    request: &'a Request<'a>,
    attributes: &'v RequestAttributes<'a>,
    namer: StoreKeyNamer<'v>,
    has_solved_captcha: bool,
    /// Is true if the request matches the policy's `allow` list, in which case only money is charged.
    is_allow_listed: bool,
    charge_plan: ChargePlan,
    pending: PendingDecision<'d>,
    notes: ChargePlanningNotes,
}

impl<'d: 'a, 'v, 'a> ChargePlanner<'d, 'v, 'a> {
    fn add_rules(&mut self, matches: &[RuleMatch<'v, 'a>]) {
        if !self.is_allow_listed && self.request.descriptor_costs.iter().any(|cost| cost.amount > MAX_LIMIT_COUNT) {
            return self.refuse_as_invalid(None, InvalidRequestReason::InvalidCost);
        }
        let limit_counts = matches.iter().map(|rule_match| self.policy.rules[rule_match.rule_index].limits.len());
        let expected_charges = limit_counts.sum::<usize>().min(MAX_COUNTERS_PER_REQUEST);
        (self.charge_plan.charges, self.pending.limit_statuses) =
            (Vec::with_capacity(expected_charges), Vec::with_capacity(expected_charges));
        // Shadow rules are added last, so that they cannot use up `MAX_COUNTERS_PER_REQUEST` before the enforced rules.
        for shadow in [false, true] {
            for rule_match in matches {
                if self.policy.rules[rule_match.rule_index].is_shadow_mode == shadow {
                    match &rule_match.key {
                        Ok(key) => self.add_rule(rule_match.rule_index, key),
                        Err(invalid_reason) => self.refuse_as_invalid(Some(rule_match.rule_index), *invalid_reason),
                    }
                }
            }
        }
    }

    fn add_rule(&mut self, index: usize, key: &[RuleKeyPart<'v, 'a>]) {
        let rule = &self.policy.rules[index];
        let combinations = key.iter().fold(1_usize, |product, part| product.saturating_mul(part.values.len()));
        if combinations.saturating_mul(rule.limits.len()) > MAX_COUNTERS_PER_REQUEST - self.charge_plan.charges.len() {
            if !rule.is_shadow_mode {
                self.refuse_as_invalid(Some(index), InvalidRequestReason::TooManyCounters);
            }
            return;
        }

        let first_charge = self.charge_plan.charges.len();
        let exempt = self.is_allow_listed;
        for bandwidth in rule.bandwidth.iter().filter(|_| !exempt) {
            match bandwidth.for_request(self.attributes) {
                Ok(rates) => self.pending.bandwidth = self.pending.bandwidth.stricter(rates),
                Err(invalid_reason) => self.refuse_as_invalid(Some(index), invalid_reason),
            }
        }
        for limit in rule.limits.iter().filter(|limit| !exempt || limit.counts_money()) {
            if limit.conversion_recipient().is_some() && !self.may_be_send() {
                continue;
            }
            let in_policy = match EffectiveLimit::for_request(limit, self.attributes) {
                Ok(in_policy) => in_policy,
                Err(_) if limit.is_shadow_mode => continue,
                Err(invalid_reason) => {
                    self.refuse_as_invalid(Some(index), invalid_reason);
                    continue;
                }
            };
            for combination in 0..combinations {
                let values = key_names::nth_key_value_combination(key, combination);
                let part = SourceDescriptors::first_common_descriptor(values.iter().map(|(_, value)| value.origin));
                let key = self.namer.key(&limit.counter_prefix, &values);
                // Different IPv6 addresses may share a prefix, and therefore a counter, which must be charged only
                // once.
                if combination > 0 && self.charge_plan.charges[first_charge..].iter().any(|charge| charge.key == key) {
                    continue;
                }
                match costs::cost_for_limit(
                    self.policy,
                    rule,
                    limit,
                    self.request.descriptor_cost(part),
                    self.attributes,
                    self.namer,
                ) {
                    Ok(Some(cost)) => {
                        let waived = cost.is_refund
                            || (self.has_solved_captcha && matches!(limit.action, OverLimitAction::Challenge(_)));
                        let limit_status = LimitStatus {
                            descriptor_index: part,
                            is_enforcement_waived: waived,
                            ..LimitStatus::new(
                                index,
                                rule,
                                limit,
                                in_policy.with_override_for(&key, &self.overrides.limits),
                            )
                        };
                        self.add_charge(limit_status, key, cost, &values);
                    }
                    // Although the request is invalid, the rule's other limits still count it if they count refused
                    // attempts.
                    Err(invalid_reason) if !limit.is_shadow_mode => self.refuse_as_invalid(Some(index), invalid_reason),
                    Ok(None) | Err(_) => {}
                }
            }
        }
    }

    /// Returns false for a guess at one of Tidegate's own codes, and for a request with a negative cost.
    fn may_be_send(&self) -> bool {
        let says_verify = |field: &RequestField<'_>| {
            field.name == OtpConfig::OPERATION_ATTRIBUTE.as_bytes()
                && field.value == OtpConfig::VERIFY_OPERATION.as_bytes()
        };
        let is_guess = self.policy.otp.is_some() && self.request.supplied_attributes.iter().any(says_verify);
        !is_guess && !self.request.descriptor_costs.iter().any(|cost| cost.is_refund)
    }

    fn add_charge(&mut self, limit_status: LimitStatus<'d>, key: Key, cost: Cost, values: &RuleKeyValues<'_, '_>) {
        let LimitStatus { rule_index, rule, limit, effective, .. } = limit_status;
        if cost.is_refund && self.notes.rules_with_negative_costs.last() != Some(&rule_index) {
            self.notes.rules_with_negative_costs.push(rule_index);
        }
        let effect = match (cost.is_refund, limit.counts_refused_attempts) {
            (true, _) => ChargeEffect::Credit,
            (false, true) => ChargeEffect::Attempt,
            (false, false) => ChargeEffect::Charge,
        };
        let receipt = limit.settlement.is_some() && !cost.is_refund;
        let charge = Charge {
            ban: if effect == ChargeEffect::Attempt { self.add_ban_check(rule, limit, values) } else { None },
            captcha_pass: if cost.is_refund { None } else { self.plan_captcha_pass(limit, &key, values) },
            key,
            algorithm: effective.algorithm().into_owned(),
            cost: cost.amount,
            effect,
            enforced: !limit.is_shadow_mode
                && !limit_status.is_enforcement_waived
                && !matches!(limit.action, OverLimitAction::Tag),
            // A top-up can end a balance's refusal at any moment, as a refund can.
            refundable: receipt || limit.is_balance(),
            needs_receipt: receipt,
            plan: effective.plan(),
            price_row: match &limit.cost {
                CostSource::Tokens(cost) => cost.price_row_for(self.attributes).unwrap_or_default(),
                _ => PlanId::DEFAULT,
            },
            is_eviction_exempt: limit.counts_money(),
            on_store_error: limit.on_store_error,
            // A budget with a lowered ceiling bypasses the quota that regions have reserved in advance, because that
            // quota could be spent past the new ceiling.
            placement: if effect == ChargeEffect::Charge && !effective.is_lowered() {
                limit.counter_placement
            } else {
                limit.counter_placement.with_leased_as_home()
            },
            required_replicas: limit.required_replica_acks,
            previous_secret_fingerprint: self.fingerprint_under_previous_secret(limit),
        };
        self.charge_plan.charges.push(charge);
        self.pending.limit_statuses.push(limit_status);
    }

    fn fingerprint_under_previous_secret(&self, limit: &Limit) -> Option<NonZeroU64> {
        let (previous, CostSource::DistinctValue(id)) = (self.namer.for_previous_secret()?, &limit.cost) else {
            return None;
        };
        NonZeroU64::new(previous.fingerprint(*id, &self.attributes.get(*id).ok()?.first()?.normalized))
    }

    /// Returns the ban to check before a limit is charged. A limit that never bans checks the ban of another limit in
    /// its rule, so that no limit of the rule counts attempts during a ban.
    fn add_ban_check(&mut self, rule: &Rule, limit: &Limit, values: &RuleKeyValues<'_, '_>) -> Option<ChargeBanLink> {
        let (flag_stem, durations) = match &limit.action {
            OverLimitAction::Ban { durations: terms, flag_prefix: flag_stem } => (flag_stem, Some(terms.clone())),
            _ => rule.limits.iter().find_map(|other| match &other.action {
                OverLimitAction::Ban { flag_prefix: flag_stem, .. } if !other.is_shadow_mode => Some((flag_stem, None)),
                _ => None,
            })?,
        };
        let legacy_keys = self.namer.legacy_keys(flag_stem, values);
        Some(ChargeBanLink {
            ban_key_index: self.charge_plan.add_ban_with_legacy_keys(self.namer.key(flag_stem, values), legacy_keys),
            durations,
        })
    }

    /// Returns the captcha pass for a limit that challenges. A pass covers one counter for one client address, because
    /// other clients may share the rule's key. A request without an address gets no pass.
    fn plan_captcha_pass(
        &mut self,
        limit: &Limit,
        counter: &Key,
        values: &RuleKeyValues<'_, '_>,
    ) -> Option<ChargeCaptchaPassLink> {
        let OverLimitAction::Challenge(duration) = limit.action else {
            return None;
        };
        if duration.is_zero() {
            return None;
        }
        let counter_for_address = if values.iter().any(|&(id, _)| id == AttributeId::IP) {
            counter.clone()
        } else {
            let address = self.attributes.get(AttributeId::IP).ok()?.first()?;
            self.namer
                .key(&limit.counter_prefix, &[values, &[(AttributeId::IP, address)][..]].concat())
                .in_shard_of(counter)
        };
        Some(ChargeCaptchaPassLink {
            pass_key_index: self.charge_plan.add_ban_or_pass_key(counter_for_address.with_suffix("pass")),
            grant_for: self.has_solved_captcha.then_some(duration),
        })
    }

    fn refuse_as_invalid(&mut self, rule: Option<usize>, invalid_reason: InvalidRequestReason) {
        let invalid_reason = match invalid_reason {
            // The size of a prompt is the cause, whichever of its fields a rule reads first.
            InvalidRequestReason::UnusableAttribute(AttributeError::Unreadable(_))
                if self.policy.schema.llm.is_some() && self.request.body == Body::Truncated =>
            {
                InvalidRequestReason::BODY_TOO_LARGE
            }
            reason => reason,
        };
        self.pending.refuse(Refusal::invalid(self.policy, rule, invalid_reason));
    }

    fn finish(mut self) -> PlannedRequest<'d> {
        if self.pending.is_refused() {
            self.keep_only_attempt_charges();
        }
        self.charge_plan.mode = match (self.request.dry_run, self.pending.is_refused()) {
            (true, _) => ChargePlanMode::DryRun,
            (false, true) => ChargePlanMode::Refused,
            (false, false) => ChargePlanMode::Decide,
        };
        let charges = || self.charge_plan.charges.iter().zip(&self.pending.limit_statuses);
        let may_be_challenged = charges().any(|(charge, limit_status)| {
            charge.enforced && matches!(limit_status.limit.action, OverLimitAction::Challenge(_))
        });
        if may_be_challenged {
            let accepts_html = |accept: &[u8]| memchr::memmem::find(accept, b"text/html").is_some();
            self.pending.from_browser = self.request.headers_named("accept").any(|accept| accepts_html(accept.value));
            if self.charge_plan.mode == ChargePlanMode::Decide {
                self.pending.captcha_token =
                    CaptchaToken::from_attributes(self.policy, self.attributes, self.namer).map(Box::new);
            }
        }
        self.notes.client_address = self.attributes.client_address_if_read();
        self.notes.attribute_needing_absent_body = self.attributes.attribute_needing_unavailable_body();
        // This comes after the notes, which must cover only what the rules have read.
        request_client::hash_spenders(&mut self.pending.limit_statuses, self.attributes);
        self.pending.error_format = self.attributes.error_format();
        PlannedRequest { charge_plan: self.charge_plan, pending_decision: self.pending, notes: self.notes }
    }

    /// Keeps only the charges of limits that count refused attempts. An invalid request is refused whatever the store
    /// returns, but those limits still count it.
    fn keep_only_attempt_charges(&mut self) {
        let mut kept = self.charge_plan.charges.iter().map(|charge| charge.effect == ChargeEffect::Attempt);
        self.pending.limit_statuses.retain(|_| kept.next() == Some(true));
        self.charge_plan.charges.retain(|charge| charge.effect == ChargeEffect::Attempt);
    }
}

#[cfg(test)]
mod tests;
