//! Defines the body of `GET /v1/policy`.

use serde::Serialize;

#[derive(Serialize)]
pub struct PolicyPage {
    pub domains: Vec<PolicyDomain>,
    pub rules: Vec<PolicyRule>,
    /// This many rules contain the search text, on all pages together.
    pub total: usize,
}

#[derive(Serialize)]
pub struct PolicyDomain {
    pub name: String,
    pub digest: String,
    pub rule_count: usize,
    pub block: Option<String>,
    pub allow: Option<String>,
}

#[derive(Serialize)]
pub struct PolicyRule {
    pub domain: String,
    pub name: String,
    pub settings: Vec<PolicyRuleSetting>,
    pub limits: Vec<String>,
}

#[derive(Serialize)]
pub struct PolicyRuleSetting {
    pub name: String,
    pub value: String,
}
