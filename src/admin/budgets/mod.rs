//! Lists budgets, and overrides a budget's ceiling until its current window ends.

pub mod key_search;
pub mod spend;

use std::sync::Arc;

use futures_util::future::join_all;
use tidegate_engine::{
    engine::{Domain, LimitStatus},
    limit::{Time, ceil_seconds},
    policy::{self, EffectiveLimit, Limit, Policy},
};

use self::spend::BudgetSpend;
use crate::admin::{
    AdminError, AdminService,
    api::{BudgetsResponse, ChangeKind, SetBudgetCeilingRequest, SpendBudgetRow, SpenderRow},
    history::OperatorChange,
    limit_selector::select_limit,
    overrides::{BlockOrBudgetOverride, OverriddenClientOrBudget},
};

impl AdminService {
    pub async fn list_budgets(&self) -> BudgetsResponse {
        self.describe_budgets(&self.sorted_domains(), |_| true).await
    }

    async fn describe_budgets(&self, domains: &[Arc<Domain>], is_wanted: impl Fn(&Limit) -> bool) -> BudgetsResponse {
        let reads = join_all(domains.iter().map(|domain| self.engine.read_budgets(domain)));
        let (budgets, fleet) = tokio::join!(reads, self.fleet.view());
        let (policies, budgets): (Vec<_>, Vec<_>) = (domains.iter().zip(budgets))
            .flat_map(|(domain, budgets)| budgets.into_iter().map(|budget| (&domain.policy, budget)))
            .filter(|(_, budget)| is_wanted(budget.status.limit))
            .unzip();
        let spends = self.budget_spends(&budgets, &fleet).await;
        let rows = policies.into_iter().zip(&budgets).zip(spends);
        BudgetsResponse {
            budgets: rows.map(|((policy, budget), spend)| budget_row(policy, &budget.status, spend)).collect(),
        }
    }

    pub async fn set_budget_ceiling(&self, change: &SetBudgetCeilingRequest) -> Result<BudgetsResponse, AdminError> {
        let domain = self.find_domain(&change.domain)?;
        let limit = find_budget(&domain.policy, change)?;
        let target = OverriddenClientOrBudget::Budget(limit.counter_prefix.clone());
        let ceiling = (change.ceiling != "policy").then(|| policy::parse_money(&change.ceiling)).transpose()?;
        let (ceiling, label) = (ceiling.map(|money| money.0), format!("{} {}", change.rule, limit.label));
        let before = if ceiling.is_none() {
            self.override_sync.remove(|_, entry| entry.target == target).await?
        } else {
            let own_window_end = self.end_of_shared_window(&domain, limit).await;
            let build_override = |now: Time| {
                let in_policy = EffectiveLimit::without_overrides(limit);
                // Keys whose windows start on their own days have no common end, so their ceiling lasts one period.
                let after_one_period = in_policy.period().map(|period| now + period.duration());
                let calendar_end = in_policy.algorithm().window(now).map(|window| window.end);
                let ends_at_micros = calendar_end.or(own_window_end).or(after_one_period).map(|end| end.0);
                BlockOrBudgetOverride {
                    domain: change.domain.clone(),
                    target,
                    label,
                    created_at_micros: now.0,
                    ends_at_micros,
                    ceiling,
                    secret_id: None,
                }
            };
            self.override_sync.set(build_override).await?.1
        };
        let SetBudgetCeilingRequest { rule, reason, .. } = change;
        tracing::warn!(
            domain = change.domain,
            rule,
            limit = limit.label,
            ceiling = change.ceiling,
            "an operator has set a budget's ceiling"
        );
        let describe = |ceiling| limit.unit.format_limit(ceiling);
        let in_policy = || format!("{} (policy)", describe(EffectiveLimit::without_overrides(limit).amount()));
        self.record_change(OperatorChange {
            rule: Some(rule.clone()),
            limit: Some(limit.describe()),
            before: Some(before.and_then(|before| before.ceiling).map_or_else(in_policy, describe)),
            after: ceiling.map(describe),
            ..OperatorChange::new(ChangeKind::Budget, &change.domain, reason.as_ref())
        })
        .await?;
        Ok(self.describe_budgets(std::slice::from_ref(&domain), |budget| std::ptr::eq(budget, limit)).await)
    }

    /// Returns when the open window of a budget with no key ends.
    async fn end_of_shared_window(&self, domain: &Domain, limit: &Limit) -> Option<Time> {
        let mut statuses = self.engine.read_budgets(domain).await.into_iter().map(|budget| budget.status);
        let status = statuses.find(|status| std::ptr::eq(status.limit, limit) && status.rule.key.is_empty())?;
        Some(status.reading?.window.end)
    }
}

fn find_budget<'p>(policy: &'p Policy, change: &SetBudgetCeilingRequest) -> Result<&'p Limit, AdminError> {
    let with_budgets = policy.rules.iter().filter(|rule| rule.has_budget());
    let rule = with_budgets.clone().find(|rule| rule.name == change.rule).ok_or_else(|| {
        AdminError::NotFound(format!("no rule `{}` has a budget; `tidegate budgets` lists them", change.rule))
    })?;
    let budgets = rule.limits.iter().filter(|limit| limit.is_budget()).collect();
    select_limit(budgets, |limit| limit, change.limit.as_deref(), "budget")
}

fn budget_row(
    policy: &Policy,
    &LimitStatus { rule, limit, effective, reading, .. }: &LimitStatus<'_>,
    BudgetSpend { total, spenders, has_all_spenders }: BudgetSpend,
) -> SpendBudgetRow {
    let amount = |amount| limit.display_amount(amount);
    let spenders = spenders.map(|spenders| {
        let rows = spenders.into_iter().map(|(name, spend)| SpenderRow {
            label: name.label,
            key: name.key,
            spent: amount(spend.spent),
            leased: spend.leased.map(amount),
        });
        rows.collect()
    });
    SpendBudgetRow {
        domain: policy.domain.clone(),
        rule: rule.name.clone(),
        limit: limit.describe(),
        key: rule.describe_key(&policy.schema),
        spent: total.map(|total| amount(total.spent)),
        leased: total.and_then(|total| total.leased).map(amount),
        ceiling: amount(effective.amount()),
        policy_ceiling: Some(amount(EffectiveLimit::without_overrides(limit).amount())),
        spenders,
        spenders_complete: has_all_spenders,
        seconds_to_reset: reading.map(|reading| ceil_seconds(reading.reset_after)),
    }
}
