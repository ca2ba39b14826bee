//! Defines the bodies of the routes that set, list and lift bans and blocks.

use serde::{Deserialize, Serialize};

use super::AttributeValues;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a JSON object")]
pub struct BlockClientRequest {
    pub domain: String,
    pub attributes: AttributeValues,
    /// A block with no duration lasts until an operator removes the block.
    #[serde(rename = "for")]
    pub duration: Option<String>,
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
pub struct UnblockClientResponse {
    pub domain: String,
    pub key: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a JSON object")]
pub struct LiftBanRequest {
    pub id: String,
}

#[derive(Serialize)]
pub struct LiftBanResponse {
    pub id: String,
}

/// Holds one page of `GET /v1/bans`. The CLI sets `Row` to raw JSON, so that `--json` prints each row unchanged.
#[derive(Serialize, Deserialize)]
pub struct BansPage<Row = BanRow> {
    pub bans: Vec<Row>,
    #[serde(rename = "next")]
    pub next_cursor: Option<String>,
}

/// Describes a ban that a limit has set, or a block that an operator has set.
#[derive(Serialize, Deserialize)]
pub struct BanRow {
    pub id: String,
    pub kind: BanKind,
    pub domain: String,
    /// An operator's block has no rule.
    pub rule: Option<String>,
    pub key: String,
    /// This is `None` for a permanent ban or block.
    pub ends_in: Option<u64>,
    /// If this is true, the ban or block was hashed with `TIDEGATE_PREVIOUS_SECRET`. It stops working when that secret
    /// is removed, unless the client sends a request before then.
    pub needs_previous_secret: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BanKind {
    Ban,
    /// A limit in shadow mode recorded the ban, which refuses no request.
    Shadow,
    Block,
}
