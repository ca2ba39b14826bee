//! Defines the bodies of `POST /v1/search`.

use serde::{Deserialize, Serialize};
use serde_json::Number;

use super::{AttributeValues, RefusedClientRow};

#[derive(Serialize, Deserialize)]
#[serde(untagged, deny_unknown_fields, expecting = "give a JSON object with one text, named `query` or `key`")]
pub enum SearchRequest {
    /// A person typed this text.
    Typed { query: String },
    /// This is the `key` of a row in another response.
    Key { key: String },
}

#[derive(Serialize, Deserialize)]
pub struct SearchResult {
    /// Lists each way in which a domain could read the query.
    pub clients: Vec<FoundClient>,
    /// Lists what the running instances have refused these clients in the last five minutes, really or in shadow mode.
    pub refusals: Vec<RefusedClientRow>,
    #[serde(flatten)]
    pub found: ClientRecords,
}

#[derive(Serialize, Deserialize)]
pub struct FoundClient {
    pub domain: String,
    pub label: String,
    /// `POST /v1/block` and `POST /v1/explain` take these. They are `None` if the client cannot be blocked by them.
    pub attributes: Option<AttributeValues>,
    pub has_records: bool,
    /// `POST /v1/messages` takes these. They are `None` unless the instance has a record and codes go to the client.
    pub messages: Option<AttributeValues>,
    /// The client is on the policy's `allow` list, so only budgets and blocks apply.
    #[serde(rename = "exempt")]
    pub is_exempt: bool,
}

#[derive(Serialize, Deserialize)]
pub struct ClientRecords {
    /// Whatever refuses the client now comes first. A counter at zero, or one that all clients share, is listed
    /// only if it refuses the client.
    pub records: Vec<ClientRecord>,
    /// This is false if the search stopped at its limit of time or records.
    #[serde(rename = "complete")]
    pub is_complete: bool,
}

#[derive(Serialize, Deserialize)]
pub struct ClientRecord {
    /// `POST /v1/lift` takes this id. It is `None` for the policy's own `block`, and for a counter that is empty
    /// or that all clients share.
    pub id: Option<String>,
    pub kind: RecordKind,
    pub domain: String,
    pub rule: Option<String>,
    pub limit: Option<String>,
    pub label: String,
    pub key: String,
    pub used: Option<Number>,
    /// For a limit with a `lease`, instances are known to hold this much beyond `used`. Other leases count as used.
    pub leased: Option<Number>,
    pub capacity: Option<Number>,
    /// The counter holds requests in flight, so it has room again as soon as one of them ends.
    #[serde(rename = "in_flight")]
    pub counts_requests_in_flight: bool,
    /// The ban ends, or a full counter has room again, or another counter is empty, in this time. `None` means never.
    pub ends_in: Option<u64>,
    pub effect: Option<RecordEffect>,
    /// The effect holds only for some values of these attributes, which the search did not have.
    pub depends_on: Vec<String>,
    /// Other clients share this record, as they share a number's prefix or a blocked network.
    #[serde(rename = "shared")]
    pub is_shared: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RecordKind {
    Block,
    Ban,
    /// Wrong guesses at a one-time code have locked a phone number.
    Lock,
    /// A limit in shadow mode recorded the ban, which refuses no request.
    Shadow,
    Counter,
}

/// Says what a record does to the client's next request. The variants are ordered from least to most severe.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RecordEffect {
    Tag,
    Challenge,
    Reject,
    Ban,
    Block,
}
