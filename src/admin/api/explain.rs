//! Defines the bodies of `POST /v1/explain`.

use serde::{Deserialize, Serialize};

use super::{AttributeValues, LimitCounterRow};

/// Describes the request to explain by named attributes, by headers and a body, or by both.
#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default, expecting = "a JSON object")]
pub struct ExplainRequest {
    pub domain: String,
    pub attributes: AttributeValues,
    /// Each header is written as `Name: value`.
    pub headers: Vec<String>,
    pub body: Option<String>,
    pub cost: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub struct ExplainResponse {
    #[serde(flatten)]
    pub summary: DecisionSummary,
    /// If the input left out attributes on which the decision depends, this sentence says what was assumed.
    pub assumed: Option<String>,
    pub counts: CountSource,
    pub tags: Vec<String>,
    pub attributes: Vec<ExplainedAttribute>,
    #[serde(rename = "ignored")]
    pub undeclared_attributes: Vec<String>,
    pub rules: Vec<ExplainedRule>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CountSource {
    Store,
    /// The store is down, and the counts are this instance's alone.
    Local,
    /// The request was explained from policy files.
    None,
}

#[derive(Serialize, Deserialize)]
pub struct DecisionSummary {
    #[serde(rename = "decision")]
    pub verdict: String,
    pub rule: Option<String>,
    pub message: Option<String>,
    pub retry_after: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub struct ExplainedAttribute {
    pub name: String,
    pub value: Option<String>,
    pub state: AttributeReadStatus,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AttributeReadStatus {
    Read,
    Missing,
    Unreadable,
    Ambiguous,
}

#[derive(Serialize, Deserialize)]
pub struct ExplainedRule {
    pub name: String,
    pub applies: bool,
    #[serde(rename = "reason")]
    pub reason_not_applied: Option<String>,
    pub key: Option<String>,
    pub counters: Vec<ExplainedCounter>,
}

#[derive(Serialize, Deserialize)]
pub struct ExplainedCounter {
    #[serde(flatten)]
    pub row: LimitCounterRow,
    /// This is true if the counter has room for the explained request.
    pub fits: bool,
}
