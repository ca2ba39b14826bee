//! Defines the bodies of the routes that report what each key has used.

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Number;

use super::AttributeValues;

/// `GET /v1/usage` takes these as query parameters, except for `attributes`.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a JSON object")]
pub struct UsageRequest {
    pub domain: String,
    pub rule: String,
    /// These name one key. Without them, the answer pages through all keys.
    #[serde(default, deserialize_with = "optional_attributes", skip_serializing_if = "Option::is_none")]
    pub attributes: Option<AttributeValues>,
    /// This is `current`, which is the default, or `previous`, `all`, a month, a day or a time.
    pub window: Option<String>,
    pub cursor: Option<String>,
}

fn optional_attributes<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<AttributeValues>, D::Error> {
    #[derive(Deserialize)]
    struct Given(#[serde(deserialize_with = "super::clients::texts_or_numbers")] AttributeValues);
    Ok(Option::deserialize(deserializer)?.map(|Given(values)| values))
}

#[derive(Serialize, Deserialize)]
pub struct UsagePage {
    /// Lists the attributes that the rule counts by, in the policy's order.
    pub key_attributes: Vec<String>,
    pub usage: Vec<UsageRow>,
    /// Each sentence says why a limit's windows are left out.
    pub notes: Vec<String>,
    #[serde(rename = "next")]
    pub next_cursor: Option<String>,
}

/// Says what one key used of one limit in one window.
#[derive(Serialize, Deserialize)]
pub struct UsageRow {
    /// A private or long value is `#` and its digest.
    pub attributes: AttributeValues,
    /// Lists the values as the store has them, so no two keys have the same text.
    pub key: String,
    pub limit_name: String,
    pub plan: Option<String>,
    pub used: Number,
    /// The limit and what remains of it are `None` if the key is unlimited.
    pub limit: Option<Number>,
    pub remaining: Option<Number>,
    /// A balance's window starts at its latest top-up, if it has had one, and has no end.
    pub window_start: Option<String>,
    pub window_end: Option<String>,
}
