//! Corrects the budgets of an already allowed request, when its paid work is repeated or done at another price.

use std::{sync::Arc, time::Instant};

use super::{Domain, Engine, StoreDown, Verdict, decision::PendingDecision};
use crate::{
    limit::Time,
    policy::{CostSource, Limit, Rule},
    request::{Request, RequestAttributes},
    store::{Charge, ChargeEffect, ChargePlan, ChargePlanMode, CounterReadings},
};

/// Records the budget charges for repeating paid work, so that [`Engine::undo_charges`] can refund them.
pub struct RepeatedBudgetCharge {
    pub charge_plan: Arc<ChargePlan>,
    pub readings: CounterReadings,
}

#[derive(Debug, thiserror::Error)]
pub enum RepeatedChargeError {
    #[error("the budget of the rule `{0}` has no room")]
    BudgetExhausted(String),
    #[error("the request is blocked or invalid by now")]
    Refused,
    #[error(transparent)]
    StoreDown(#[from] StoreDown),
}

impl Domain {
    pub fn has_budgets(&self) -> bool {
        self.policy.rules.iter().any(Rule::counts_money)
    }

    /// Returns whether the request has every attribute that any budget's rule reads. If so, attributes that were
    /// omitted from the request cannot change what its budgets are charged.
    pub fn has_all_budget_attributes(&self, request: &Request<'_>) -> bool {
        let attributes = RequestAttributes::new(&self.policy.schema, request);
        let limits = self.policy.rules.iter().flat_map(|rule| rule.limits.iter().map(move |limit| (rule, limit)));
        limits.filter(|(_, limit)| limit.counts_money()).all(|(rule, limit)| {
            let conditions =
                rule.when.iter().chain([&rule.unless]).flat_map(|condition| &condition.alternatives).flatten();
            let mut needed_ids = conditions
                .map(|&(id, _)| id)
                .chain(rule.key.iter().flatten().copied())
                .chain(limit.cost_attribute())
                .chain(limit.number_attributes());
            needed_ids.all(|id| attributes.get(id).is_ok_and(|values| !values.is_empty()))
        })
    }
}

impl Engine {
    /// Charges the request's budgets again, all or none. Other limits are neither checked nor charged, and no outcome
    /// refunds the charges.
    pub async fn charge_budgets_again(
        &self,
        domain: &Domain,
        request: &Request<'_>,
    ) -> Result<RepeatedBudgetCharge, RepeatedChargeError> {
        self.charge_selected_budgets(domain, request, |_| true).await
    }

    /// Charges the request's `provider_price` on top of its first charge, because a dearer provider is about to be
    /// used.
    pub async fn charge_price_increase(
        &self,
        domain: &Domain,
        request: &Request<'_>,
    ) -> Result<RepeatedBudgetCharge, RepeatedChargeError> {
        self.charge_selected_budgets(domain, request, keeps_provider_price).await
    }

    /// Refunds the request's `provider_price` from its charge at `charged_at`, because a cheaper provider was used. If
    /// the store fails, the charge is kept.
    pub async fn refund_price_decrease(&self, domain: &Domain, request: &Request<'_>, charged_at: Time) {
        let (charges, _) = self.plan_budget_charges(domain, request, keeps_provider_price);
        let refunds = charges.into_iter().map(|charge| Charge {
            effect: ChargeEffect::Refund(charged_at),
            enforced: false,
            placement: charge.placement.with_leased_as_home(),
            required_replicas: 0,
            ..charge
        });
        let refunds = ChargePlan::from_charges(refunds.collect(), ChargePlanMode::Decide);
        self.apply(&refunds, Instant::now(), None).await.ok();
    }

    fn plan_budget_charges<'d>(
        &self,
        domain: &'d Domain,
        request: &Request<'_>,
        is_selected: fn(&Limit) -> bool,
    ) -> (Vec<Charge>, PendingDecision<'d>) {
        // Challenges count as solved, because the request already passed them and no client is present to solve
        // another.
        let (full_plan, mut pending) = self.plan_charges(domain, request, true);
        let is_selected_budget = |limit: &Limit| limit.counts_money() && is_selected(limit);
        let budgets = full_plan
            .charges
            .into_iter()
            .zip(&pending.limit_statuses)
            .filter(|(_, status)| is_selected_budget(status.limit));
        let charges =
            budgets.map(|(charge, _)| Charge { needs_receipt: false, captcha_pass: None, ..charge }).collect();
        pending.limit_statuses.retain(|limit_status| is_selected_budget(limit_status.limit));
        (charges, pending)
    }

    async fn charge_selected_budgets(
        &self,
        domain: &Domain,
        request: &Request<'_>,
        is_selected: fn(&Limit) -> bool,
    ) -> Result<RepeatedBudgetCharge, RepeatedChargeError> {
        let (charges, pending) = self.plan_budget_charges(domain, request, is_selected);
        if pending.is_refused() {
            return Err(RepeatedChargeError::Refused);
        }
        let charge_plan = ChargePlan::from_charges(charges, ChargePlanMode::Decide);
        let readings = self.apply(&charge_plan, Instant::now(), None).await?;
        let decision = pending.finish(&charge_plan, &readings)?;
        domain.record_decision(&decision, request);
        match decision.verdict() {
            Verdict::Allow => Ok(RepeatedBudgetCharge { charge_plan, readings }),
            Verdict::Unavailable => Err(StoreDown.into()),
            _ => Err(RepeatedChargeError::BudgetExhausted(decision.refusing_rule_name().unwrap_or_default().into())),
        }
    }
}

/// Returns whether a budget is charged the provider's price, and keeps that charge once the message is sent. A budget
/// that refunds it must not be corrected, because the outcome refunds exactly what was charged at first.
fn keeps_provider_price(budget: &Limit) -> bool {
    matches!(budget.cost, CostSource::Provider(_)) && !budget.is_refunded_when_verified()
}
