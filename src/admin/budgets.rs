//! Lists budgets, and raises or trips one for its present window.

use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Admin, AdminError,
    orders::{Order, Target},
};
use crate::{
    engine::Standing,
    limit::{Time, seconds_up},
    policy::{self, Limit, Policy},
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NewCeiling {
    domain: String,
    rule: String,
    /// Where the rule has several budgets: part of the one's label, such as `day`.
    limit: Option<String>,
    /// An exact decimal, where `0` trips the budget; or `policy`.
    ceiling: String,
}

impl Admin {
    pub(super) async fn budgets(&self) -> Value {
        let mut rows = Vec::new();
        for domain in self.domains() {
            rows.extend(
                self.engine.read_budgets(&domain).await.iter().map(|standing| describe(&domain.policy, standing)),
            );
        }
        json!({ "budgets": rows })
    }

    pub(super) async fn set_ceiling(&self, change: &NewCeiling) -> Result<Value, AdminError> {
        let domain = self.domain(&change.domain)?;
        let limit = find_budget(&domain.policy, change)?;
        let target = Target::Budget(limit.key_stem.clone());
        if change.ceiling == "policy" {
            self.orders.withdraw(|_, order| order.target == target).await?;
        } else {
            let (ceiling, shown) =
                (Some(policy::parse_money(&change.ceiling)?.0), format!("{} {}", change.rule, limit.label));
            let order = |now: Time| {
                let until = limit.algorithm.window(now).map(|window| window.end.0);
                Order { domain: change.domain.clone(), target, shown, given: now.0, until, ceiling, secret: None }
            };
            self.orders.give(order).await?;
        }
        let NewCeiling { rule, ceiling, .. } = change;
        tracing::warn!(
            domain = change.domain,
            rule,
            limit = limit.label,
            ceiling,
            "an operator has set a budget's ceiling"
        );
        let standings = self.engine.read_budgets(&domain).await;
        let changed = standings.iter().filter(|standing| std::ptr::eq(standing.limit, limit));
        Ok(json!({ "budgets": changed.map(|standing| describe(&domain.policy, standing)).collect::<Value>() }))
    }
}

fn find_budget<'p>(policy: &'p Policy, change: &NewCeiling) -> Result<&'p Limit, AdminError> {
    let with_budgets = policy.rules.iter().filter(|rule| rule.has_budget());
    let rule = with_budgets.clone().find(|rule| rule.name == change.rule).ok_or_else(|| {
        AdminError::NotFound(format!("no rule `{}` has a budget; `tidegate budgets` lists them", change.rule))
    })?;
    let budgets = rule.limits.iter().filter(|limit| limit.budget.is_some());
    let mut named =
        budgets.clone().filter(|limit| change.limit.as_ref().is_none_or(|part| limit.describe().contains(part)));
    named.next().filter(|_| named.next().is_none()).ok_or_else(|| {
        let labels: Vec<_> = budgets.map(Limit::describe).collect();
        AdminError::BadRequest(format!("name one budget with `limit`: {}", labels.join("; ")))
    })
}

fn describe(policy: &Policy, &Standing { rule, limit, amount, reading, .. }: &Standing<'_>) -> Value {
    json!({
        "domain": policy.domain,
        "rule": rule.name,
        "limit": limit.describe(),
        "key": rule.describe_key(&policy.schema),
        "spent": reading.filter(|_| rule.key.is_empty()).map(|reading| limit.figure(reading.used)),
        "ceiling": limit.figure(amount),
        "reset": reading.map(|reading| seconds_up(reading.reset)),
    })
}
