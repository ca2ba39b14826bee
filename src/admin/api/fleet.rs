//! Defines the body of `GET /v1/fleet`.

use serde::{Deserialize, Serialize};

use super::StoreKind;
use crate::telemetry::VerdictSeries;

#[derive(Serialize, Deserialize)]
pub struct FleetResponse {
    pub store: StoreKind,
    /// While the store cannot be read, the other fields cover only the instance that answers.
    pub store_error: Option<String>,
    pub instances: Vec<InstanceRow>,
    /// This many more instances use the store but send no report, as version 0.1.0 does.
    pub unreported_instances: usize,
    pub rates: Rates,
    /// The real refusals come first, and then those in shadow mode.
    pub most_refused: Vec<RefusedClientRow>,
}

#[derive(Serialize, Deserialize)]
pub struct InstanceRow {
    pub id: String,
    pub name: String,
    pub is_self: bool,
    pub version: String,
    pub policy_digest: String,
    pub state: InstanceState,
    /// The last report is this old, and the other fields are from that report.
    pub age: u64,
    pub uptime: u64,
    pub store_up: bool,
    pub reload_failed: bool,
    pub figures: InstanceFigures,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum InstanceState {
    Ready,
    Stopping,
    /// The instance has stopped reporting without shutting down.
    Silent,
}

/// Says whether the rates, refusals and spenders include an instance, or else why not.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum InstanceFigures {
    Included,
    Awaited,
    OtherSecret,
}

#[derive(Serialize, Deserialize)]
pub struct Rates {
    /// The last counted second ended this long ago.
    pub age: u64,
    /// Each series has this many counts.
    pub seconds: u64,
    pub series: Vec<VerdictSeries>,
}

#[derive(Serialize, Deserialize)]
pub struct RefusedClientRow {
    pub domain: String,
    pub rule: Option<String>,
    /// A shadow limit would have refused the client, and did not.
    #[serde(rename = "shadow", default)]
    pub is_shadow: bool,
    /// The rule is a descriptor tree's limit, so a search does not find the key.
    #[serde(rename = "tree", default)]
    pub is_in_tree: bool,
    pub label: String,
    pub key: String,
    pub last_10s: u64,
    pub last_5m: u64,
    /// The last refusal is this old.
    pub age: u64,
}
