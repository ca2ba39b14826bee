//! Defines the answer of `POST /v1/customer`, which takes a [`super::ClientSelector`].

use serde::Serialize;
use serde_json::Number;

use super::{AttributeValues, OverrideRow, UsageRow};

#[derive(Serialize)]
pub struct CustomerResponse {
    /// This is false if the store has no count, balance, override or ended window of the customer.
    #[serde(rename = "stored")]
    pub is_stored: bool,
    /// Has an entry for each attribute that a limit's table is by, unless the operator gave its value.
    pub plans: Vec<CustomerPlan>,
    pub limits: Vec<CustomerLimit>,
    /// This many more limits count by the customer.
    pub omitted: usize,
}

#[derive(Serialize)]
pub struct CustomerPlan {
    pub attribute: String,
    /// This is `None` for a table's default, and if the plan is not known.
    pub name: Option<String>,
    /// This is false if no counter has recorded the plan.
    #[serde(rename = "known")]
    pub is_known: bool,
}

/// An amount is `None` if it is unlimited.
#[derive(Serialize)]
pub struct CustomerLimit {
    pub domain: String,
    pub rule: String,
    /// `POST /v1/override` takes this name and these attributes. `POST /v1/credit` takes the attributes.
    pub limit: String,
    pub attributes: AttributeValues,
    /// Describes the limit with the customer's own numbers.
    pub own_limit: String,
    /// A search gives this id to the limit's counter, if `lift` may clear it.
    pub counter_id: String,
    pub label: String,
    pub key: String,
    pub is_balance: bool,
    /// For a balance, this is what was spent since the latest top-up.
    pub used: Number,
    pub capacity: Option<Number>,
    /// Only a balance goes below zero.
    pub remaining: Option<Number>,
    /// The customer has this amount without an override.
    pub policy_amount: Option<Number>,
    /// The open window ends in this time. It is `None` for a limit that has no windows.
    pub ends_in: Option<u64>,
    #[serde(rename = "override")]
    pub active_override: Option<OverrideRow>,
    /// Lists the open window, and then the latest ended ones that have any use. It is `None` without `retain`.
    pub windows: Option<Vec<UsageRow>>,
}
