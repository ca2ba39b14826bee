//! Defines the bodies of the routes that show and reset one client's counters.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize, de::Error};
use serde_json::{Number, Value};

use super::{BanRow, ClientRecords, Reason};

/// Maps attribute names to values as an operator typed them.
pub type AttributeValues = BTreeMap<String, String>;

/// Reads attributes whose values may be numbers, as a check's may.
pub(super) fn texts_or_numbers<'de, D: Deserializer<'de>>(deserializer: D) -> Result<AttributeValues, D::Error> {
    let to_text = |(name, value)| match value {
        Value::String(text) => Ok((name, text)),
        Value::Number(number) => Ok((name, number.to_string())),
        _ => Err(D::Error::custom(format_args!("the attribute `{name}` must be a string or a number"))),
    };
    BTreeMap::<String, Value>::deserialize(deserializer)?.into_iter().map(to_text).collect()
}

/// Names the client that `POST /v1/inspect` acts on.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a JSON object")]
pub struct ClientSelector {
    pub domain: String,
    #[serde(default, deserialize_with = "super::clients::texts_or_numbers")]
    pub attributes: AttributeValues,
}

#[derive(Serialize, Deserialize)]
pub struct InspectClientResponse {
    #[serde(flatten)]
    pub counters: ClientCounters,
    /// Holds what a search for the client finds in this domain. It is empty if no attribute was given.
    #[serde(flatten)]
    pub found: ClientRecords,
}

/// Lists the counters of the rules whose whole key the operator gave.
#[derive(Serialize, Deserialize)]
pub struct ClientCounters {
    pub domain: String,
    /// This is true if an operator or the policy's `block` list has blocked the client.
    pub blocked: bool,
    pub counters: Vec<LimitCounterRow>,
    pub incomplete: Vec<RuleMissingKeyAttributes>,
}

/// Describes one counter. The numbers are `None` while the store is down.
#[derive(Serialize, Deserialize)]
pub struct LimitCounterRow {
    pub rule: String,
    pub limit: String,
    pub key: String,
    pub used: Option<Number>,
    pub remaining: Option<Number>,
    /// This is also `None` for a balance.
    #[serde(rename = "reset")]
    pub seconds_to_reset: Option<u64>,
    #[serde(rename = "unlimited", default, skip_serializing_if = "std::ops::Not::not")]
    pub is_unlimited: bool,
    pub banned: bool,
    /// This is `None` if the client is not banned, or is banned forever.
    pub ban_ends_in: Option<u64>,
    /// For a `conversion` limit, this sentence says how the remainder comes about.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub arithmetic: Option<String>,
    #[serde(rename = "balance", default, skip_serializing_if = "std::ops::Not::not")]
    pub is_balance: bool,
}

impl LimitCounterRow {
    /// A balance that has just been topped up has used nothing, and still holds money.
    pub fn holds_anything(&self) -> bool {
        let is_zero = |amount: &Option<Number>| amount.as_ref().and_then(Number::as_f64) == Some(0.0);
        self.banned || !is_zero(&self.used) || (self.is_balance && !is_zero(&self.remaining))
    }
}

/// Names a rule that was skipped because its key needs more attributes than the operator gave.
#[derive(Serialize, Deserialize)]
pub struct RuleMissingKeyAttributes {
    pub rule: String,
    pub key: String,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a JSON object")]
pub struct ResetCountersRequest {
    pub domain: String,
    #[serde(default, deserialize_with = "super::clients::texts_or_numbers")]
    pub attributes: AttributeValues,
    /// If no rule is named, the client's counters are cleared in every rule, except for budgets, balances and
    /// retained quotas.
    pub rule: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<Reason>,
}

#[derive(Serialize, Deserialize)]
pub struct ResetCountersResponse {
    /// The cleared counters are reported with the values that they had before the reset.
    #[serde(flatten)]
    pub before: ClientCounters,
    #[serde(rename = "kept")]
    pub kept_budgets: Vec<LimitCounterRow>,
    /// A ban keyed by more attributes than the operator gave is lifted only if the reset names the ban's rule.
    #[serde(rename = "lifted")]
    pub lifted_bans: Vec<BanRow>,
    #[serde(rename = "standing")]
    pub remaining_bans: Vec<BanRow>,
}
