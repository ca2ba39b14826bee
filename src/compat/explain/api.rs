//! Defines the bodies of the routes under `/v1/trees`, which the server and the CLI share.

use serde::{Deserialize, Serialize};

use crate::{
    compat::json_endpoint::deserialize_request, frontend::proto::envoy::service::ratelimit::v3::RateLimitRequest,
};

/// Holds a rate-limit call, in the JSON that `POST /json` takes.
#[derive(Deserialize)]
#[serde(transparent)]
pub struct TreeCall(#[serde(deserialize_with = "deserialize_request")] pub(super) RateLimitRequest);

#[derive(Serialize, Deserialize)]
pub struct LoadedTrees {
    pub domains: Vec<String>,
    /// This is always false under `tidegate ratelimit`.
    pub has_policies: bool,
}

impl LoadedTrees {
    /// Without policies, an unknown domain is meant as a tree's too, and should get that error.
    pub fn covers(&self, domain: &str) -> bool {
        !self.has_policies || self.domains.iter().any(|known| known == domain)
    }
}

#[derive(Serialize, Deserialize)]
pub struct TreeExplanation {
    pub decision: TreeDecision,
    pub descriptors: Vec<ExplainedDescriptor>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TreeDecision {
    Allow,
    Reject,
    /// The store is down, so the call would fail.
    Error,
}

#[derive(Serialize, Deserialize)]
pub struct ExplainedDescriptor {
    pub entries: Vec<ExplainedEntry>,
    /// This is `None` if no limit counts the descriptor.
    pub counter: Option<TreeCounter>,
    pub effect: Option<DescriptorEffect>,
    /// These sentences say why no limit counts the descriptor, or what is special about its limit.
    pub notes: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DescriptorEffect {
    Reject,
    /// The descriptor would refuse the call if it were not in shadow mode.
    Shadow,
}

#[derive(Serialize, Deserialize)]
pub struct ExplainedEntry {
    /// The entry is written as `KEY=VALUE`.
    pub entry: String,
    /// This is the tree's entry that matches, as `KEY=VALUE` or, for any value, `KEY`.
    pub matches: Option<String>,
    /// These entries of the tree match too, but rank lower.
    pub passed_over: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct TreeCounter {
    pub rule: String,
    pub limit: String,
    pub shadow: bool,
    pub key: String,
    /// This is `None` if there is no store to read.
    pub count: Option<TreeCount>,
}

/// Describes a counter as it is stored, before any call that is being explained.
#[derive(Serialize, Deserialize)]
pub struct TreeCount {
    pub used: u64,
    pub remaining: u64,
    /// The window ends in this many seconds.
    pub reset: u64,
    /// The counter has room for the call.
    pub fits: bool,
}

#[derive(Serialize, Deserialize)]
pub struct TreeInspection {
    pub domain: String,
    pub counters: Vec<TreeCounter>,
    /// These sentences say why a descriptor has no counter, and which limits are left out.
    pub notes: Vec<String>,
}
