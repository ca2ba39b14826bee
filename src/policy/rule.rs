//! Rules.

use super::{Bandwidth, Condition, Limit};
use crate::request::{AttributeId, Schema};

#[derive(Debug)]
pub struct Rule {
    pub name: String,
    /// Absent, the rule matches every request.
    pub when: Option<Condition>,
    pub unless: Condition,
    /// The key's parts. Each is the first of its attributes that the request has.
    pub key: Vec<Vec<AttributeId>>,
    pub if_missing: IfMissing,
    /// Indices of the rules that are skipped where this one applies.
    pub replaces: Vec<usize>,
    pub limits: Vec<Limit>,
    pub bandwidth: Option<Bandwidth>,
    /// The rule only observes, and so may change no answer in any way.
    pub shadow: bool,
}

impl Rule {
    /// As a policy writes it: `user|ip, route`.
    pub fn describe_key(&self, schema: &Schema) -> String {
        self.key.iter().map(|choices| schema.either(choices)).collect::<Vec<_>>().join(", ")
    }

    pub fn has_budget(&self) -> bool {
        self.limits.iter().any(|limit| limit.budget.is_some())
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum IfMissing {
    #[default]
    Skip,
    Refuse,
}
