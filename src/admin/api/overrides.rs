//! Defines the bodies of the routes that set, clear and list the overrides of single keys.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{AttributeValues, Reason};

/// Either sets one key's amount of a limit, or clears it.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a JSON object")]
pub struct OverrideRequest {
    pub domain: String,
    pub rule: String,
    #[serde(default, deserialize_with = "super::clients::texts_or_numbers")]
    pub attributes: AttributeValues,
    /// The amount is a number, or a text such as `1M` or `unlimited`.
    pub to: Option<Value>,
    #[serde(default)]
    pub clear: bool,
    /// A label or a part of one, such as `month`, selects one of the rule's limits.
    pub limit: Option<String>,
    /// An override with no duration lasts until it is cleared.
    #[serde(rename = "for")]
    pub duration: Option<String>,
    pub reason: Option<Reason>,
}

#[derive(Serialize, Deserialize)]
pub struct OverrideResponse {
    /// This is `None` after `clear`.
    #[serde(rename = "override")]
    pub new: Option<OverrideRow>,
    /// Lists the overrides that the call replaced or cleared.
    pub before: Vec<OverrideRow>,
    /// If this is true, the limit is a tripped budget, which refuses the key whatever its override.
    #[serde(rename = "tripped")]
    pub is_tripped: bool,
}

/// Holds one page of `GET /v1/overrides`, in no order. A page may be empty and still have a next one.
#[derive(Serialize, Deserialize)]
pub struct OverridesPage {
    pub overrides: Vec<OverrideRow>,
    #[serde(rename = "next")]
    pub next_cursor: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct OverrideRow {
    pub id: String,
    pub domain: String,
    pub rule: String,
    pub limit: String,
    /// The label has private values masked, and the key has them as digests.
    pub label: String,
    pub key: String,
    /// The amount is a number, or the text `unlimited`.
    pub to: Value,
    /// This is `None` for an override that lasts until it is cleared.
    pub ends_in: Option<u64>,
    pub reason: Option<String>,
    /// If this is true, the key was hashed with `TIDEGATE_PREVIOUS_SECRET`. The override stops working when that secret
    /// is removed, unless the client sends a request before then.
    pub needs_previous_secret: bool,
    /// This is true if no loaded policy has the limit any longer, so the override changes nothing.
    #[serde(rename = "unused")]
    pub is_unused: bool,
}

impl OverrideRow {
    pub fn amount_text(&self) -> String {
        amount_text(&self.to)
    }
}

/// Returns an amount as an operator would type it, whether the JSON has it as a number or as a text.
pub fn amount_text(amount: &Value) -> String {
    match amount {
        Value::String(text) => text.clone(),
        // JSON would write a small number with an exponent.
        Value::Number(number) if number.is_f64() => number.as_f64().unwrap_or_default().to_string(),
        other => other.to_string(),
    }
}
