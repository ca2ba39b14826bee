//! Defines the bodies of the routes that list budgets and change their ceilings.

use serde::{Deserialize, Serialize};
use serde_json::Number;

use super::Reason;

/// Overrides a budget's ceiling until the budget's current window ends.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a JSON object")]
pub struct SetBudgetCeilingRequest {
    pub domain: String,
    pub rule: String,
    /// If the rule has several budgets, a label or a part of one, such as `day`, selects the budget.
    pub limit: Option<String>,
    /// The ceiling is an exact decimal. `0` stops all spending, and `policy` restores the policy's ceiling.
    pub ceiling: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<Reason>,
}

#[derive(Serialize, Deserialize)]
pub struct BudgetsResponse {
    pub budgets: Vec<SpendBudgetRow>,
}

#[derive(Serialize, Deserialize)]
pub struct SpendBudgetRow {
    pub domain: String,
    pub rule: String,
    pub limit: String,
    pub key: String,
    /// The amount spent is `None` if each client has a separate budget, or if the store is down.
    pub spent: Option<Number>,
    /// Instances hold this much in leases, and it is not part of `spent`. It is `None` for a budget with no `lease`.
    pub leased: Option<Number>,
    pub ceiling: Number,
    /// Only an answer from version 0.1.0 lacks this field.
    pub policy_ceiling: Option<Number>,
    #[serde(rename = "reset")]
    pub seconds_to_reset: Option<u64>,
    /// The highest spenders come first. The list is `None` if the store is down.
    pub spenders: Option<Vec<SpenderRow>>,
    #[serde(default)]
    pub spenders_complete: bool,
}

#[derive(Serialize, Deserialize)]
pub struct SpenderRow {
    pub label: String,
    pub key: String,
    /// For a budget with a key, this is the stored count. Otherwise it is what running instances have charged.
    pub spent: Number,
    pub leased: Option<Number>,
}
