//! Defines the body of `GET /v1/status`.

use serde::{Deserialize, Serialize};

#[derive(Serialize)]
pub struct StatusResponse {
    pub version: &'static str,
    pub store: StoreKind,
    /// This is false if the caller has sent the token that only reads.
    pub may_change: bool,
    pub domains: Vec<PolicyDomainStatus>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StoreKind {
    Memory,
    Redis,
}

#[derive(Serialize)]
pub struct PolicyDomainStatus {
    pub name: String,
    /// The count includes the rules that a long policy leaves out of `rules`.
    pub rule_count: usize,
    pub rules: Vec<RuleSummary>,
    pub most_refused: Vec<RefusalCount>,
    /// Lists the clients of shadow limits. They are apart, because scripts take each of `most_refused` as refused.
    pub would_refuse: Vec<RefusalCount>,
}

#[derive(Serialize)]
pub struct RuleSummary {
    pub name: String,
    pub key: String,
    pub limits: Vec<String>,
}

#[derive(Serialize)]
pub struct RefusalCount {
    pub rule: String,
    pub key: String,
    pub count: u64,
}
