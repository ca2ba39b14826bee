//! Defines the bodies of the routes that set, list and lift bans and blocks.

use serde::{Deserialize, Serialize};

use super::{AttributeValues, Reason, RecordKind};

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a JSON object")]
pub struct BlockClientRequest {
    pub domain: String,
    pub attributes: AttributeValues,
    /// A block with no duration lasts until an operator removes the block.
    #[serde(rename = "for")]
    pub duration: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<Reason>,
}

#[derive(Serialize, Deserialize)]
pub struct BlockClientResponse {
    pub domain: String,
    pub key: String,
    /// This is `None` for a permanent block.
    pub ends_in: Option<u64>,
    /// This is true if the operator named one IPv6 address and its whole network was blocked.
    #[serde(rename = "widened")]
    pub is_widened_to_network: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a JSON object")]
pub struct UnblockClientRequest {
    pub domain: String,
    #[serde(default, deserialize_with = "super::clients::texts_or_numbers")]
    pub attributes: AttributeValues,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<Reason>,
}

#[derive(Serialize, Deserialize)]
pub struct UnblockClientResponse {
    pub domain: String,
    pub key: String,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a JSON object")]
pub struct LiftRequest {
    pub id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<Reason>,
}

#[derive(Serialize, Deserialize)]
pub struct LiftResponse {
    pub id: String,
}

/// Holds one page of `GET /v1/bans`. The CLI sets `Row` to raw JSON, so that `--json` prints each row unchanged.
#[derive(Serialize, Deserialize)]
pub struct BansPage<Row = BanRow> {
    pub bans: Vec<Row>,
    #[serde(rename = "next")]
    pub next_cursor: Option<String>,
}

/// Describes a ban that a limit has set, a block that an operator has set, or a code lock.
#[derive(Serialize, Deserialize)]
pub struct BanRow {
    pub id: String,
    pub kind: RecordKind,
    pub domain: String,
    /// An operator's block has no rule.
    pub rule: Option<String>,
    /// The label is for people, and has private values masked.
    pub label: String,
    /// A ban's key has private values as digests, and a block's has them masked.
    pub key: String,
    /// This is `None` for a permanent ban or block.
    pub ends_in: Option<u64>,
    /// If this is true, the ban or block was hashed with `TIDEGATE_PREVIOUS_SECRET`. It stops working when that secret
    /// is removed, unless the client sends a request before then.
    pub needs_previous_secret: bool,
    /// This is true if the loaded policy no longer has the ban's rule or its `ban` action, so the ban refuses nothing.
    #[serde(rename = "unused")]
    pub is_unused: bool,
}
