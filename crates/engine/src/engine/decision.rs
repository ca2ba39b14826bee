//! Defines the decision on a request, and derives the decision from the store's counter readings.

use std::{sync::Arc, time::Duration};

use super::{LimitStatus, Refusal, ResponseHold, StoreDown, Verdict, challenge::CaptchaToken};
use crate::{
    llm::ErrorFormat,
    policy::{Bandwidth, OverLimitAction, Policy, SettlementConfig},
    store::{ChargePlan, CounterReading, OnStoreError, ticket},
};

pub struct Decision<'p> {
    pub policy: &'p Policy,
    /// The request is allowed if this field is `None`.
    pub refusal: Option<Box<Refusal<'p>>>,
    /// Holds one status for each counter that applied. The statuses of one rule are adjacent.
    pub limit_statuses: Vec<LimitStatus<'p>>,
    /// The charge plan has one charge for each entry of `limit_statuses`, in the same order.
    pub charge_plan: Arc<ChargePlan>,
    /// The caller returns the ticket with the request's outcome. The ticket must not reach the end user.
    pub outcome_ticket: Option<String>,
    /// The proxy enforces these bandwidth limits. A refused request has no bandwidth limits.
    pub bandwidth: Bandwidth,
    /// The frontend must wait out this delay before it responds. It is `None` unless the request sets
    /// [`can_hold_response`](crate::request::Request::can_hold_response).
    pub response_hold: Option<Box<ResponseHold>>,
}

impl<'p> Decision<'p> {
    pub fn verdict(&self) -> Verdict {
        self.refusal.as_ref().map_or(Verdict::Allow, |refusal| refusal.verdict)
    }

    /// Returns the name of the rule that refused the request, or `None` if no rule refused it.
    pub fn refusing_rule_name(&self) -> Option<&'p str> {
        self.refusal.as_ref()?.rule.map(|(_, rule)| rule.name.as_str())
    }

    /// Returns the HTTP status that the client should get.
    pub fn status(&self) -> u16 {
        self.refusal.as_ref().map_or(Verdict::Allow.default_http_status(), |refusal| refusal.status)
    }

    /// Returns the longest delay that any enforced limit requires, or zero if the request is refused.
    pub fn delay(&self) -> Duration {
        let enforced = self
            .limit_statuses
            .iter()
            .filter(|limit_status| self.refusal.is_none() && !limit_status.limit.is_shadow_mode);
        enforced.filter_map(|limit_status| Some(limit_status.reading?.delay)).max().unwrap_or_default()
    }

    /// Returns how the request's outcome will adjust each limit that depends on it, for example by a refund.
    pub fn settlement_configs(&self) -> impl Iterator<Item = &'p SettlementConfig> {
        self.limit_statuses.iter().filter_map(|limit_status| limit_status.limit.settlement.as_deref())
    }

    /// Returns the names of the rules that tagged the request, without duplicates.
    pub fn tagging_rule_names(&self) -> Vec<&'p str> {
        let adds_tag = |limit_status: &&LimitStatus<'p>| {
            matches!(limit_status.limit.action, OverLimitAction::Tag)
                && !limit_status.limit.is_shadow_mode
                && limit_status.is_exceeded()
        };
        let mut names: Vec<_> =
            self.limit_statuses.iter().filter(adds_tag).map(|limit_status| limit_status.rule.name.as_str()).collect();
        names.dedup();
        names
    }
}

/// Holds the parts of a decision that are known before the store returns its counter readings.
#[derive(Clone)]
pub(super) struct PendingDecision<'p> {
    policy: &'p Policy,
    refusal: Option<Box<Refusal<'p>>>,
    /// Holds one status for each charge of the charge plan, in the same order.
    pub limit_statuses: Vec<LimitStatus<'p>>,
    /// Holds the request's captcha token, if the request has one and a limit might challenge it.
    pub captcha_token: Option<Box<CaptchaToken>>,
    pub from_browser: bool,
    pub error_format: Option<ErrorFormat>,
    pub bandwidth: Bandwidth,
}

impl<'p> PendingDecision<'p> {
    pub fn new(policy: &'p Policy) -> Self {
        Self {
            policy,
            refusal: None,
            limit_statuses: Vec::new(),
            captcha_token: None,
            from_browser: false,
            error_format: None,
            bandwidth: Bandwidth::default(),
        }
    }

    pub fn is_refused(&self) -> bool {
        self.refusal.is_some()
    }

    /// Records a refusal, unless the request has already been refused for another reason.
    pub fn refuse(&mut self, refusal: Refusal<'p>) {
        self.refusal.get_or_insert_with(|| refusal.into());
    }

    /// Completes the decision with the counter readings. Fails if nothing refuses the request and an enforced limit
    /// with `on_store_error: error` has no reading.
    pub fn finish(
        self,
        charge_plan: &Arc<ChargePlan>,
        readings: &[Option<CounterReading>],
    ) -> Result<Decision<'p>, StoreDown> {
        let Self { policy, mut refusal, mut limit_statuses, from_browser, error_format, bandwidth, .. } = self;
        for (limit_status, &reading) in limit_statuses.iter_mut().zip(readings) {
            limit_status.set_reading(reading);
        }
        let enforced = || limit_statuses.iter().filter(|limit_status| !limit_status.limit.is_shadow_mode);

        let current_verdict = refusal.as_ref().map_or(Verdict::Allow, |refusal| refusal.verdict);
        let more_severe = enforced().filter(|limit_status| limit_status.verdict() > current_verdict);
        // `max_by_key` returns the last maximum, so reversing lets the first limit in the policy win a tie.
        if let Some(most_severe) =
            more_severe.rev().max_by_key(|limit_status| (limit_status.verdict(), limit_status.retry_wait()))
        {
            // The wait covers all enforced limits, because a limit that counted this attempt without refusing it may
            // now be full.
            let wait = enforced().map(LimitStatus::retry_wait).fold(most_severe.retry_wait(), Ord::max);
            refusal = Some(Refusal::from_limit(most_severe, wait).with_redirect(policy, from_browser).into());
        }
        if let Some(refusal) = &mut refusal {
            refusal.error_format = error_format;
            let mut charges = limit_statuses.iter().zip(&charge_plan.charges);
            if refusal.verdict == Verdict::Reject
                && let Some((limit_status, charge)) =
                    charges.find(|(status, charge)| status.can_never_fit_tokens(charge.cost))
            {
                refusal.reword_as_too_many_tokens(limit_status, charge.cost);
            }
        }
        if refusal.is_none() && enforced().any(|limit_status| limit_status.store_failed_with_mode(OnStoreError::Error))
        {
            return Err(StoreDown);
        }

        let has_receipts = || charge_plan.charges_with_receipts(readings).next().is_some();
        let ticket = charge_plan
            .ticket_key_and_lifetime
            .as_ref()
            .filter(|_| refusal.is_none() && has_receipts())
            .map(|(key, _)| ticket::ticket_text(key).into());
        let bandwidth = if refusal.is_none() { bandwidth } else { Bandwidth::default() };
        Ok(Decision {
            policy,
            refusal,
            limit_statuses,
            charge_plan: charge_plan.clone(),
            outcome_ticket: ticket,
            bandwidth,
            response_hold: None,
        })
    }
}
