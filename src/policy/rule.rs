//! Rules and their limits.

use super::Condition;
use crate::{
    limit::{Algorithm, Period},
    request::AttributeId,
    store::OnStoreError,
};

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
}

impl Rule {
    /// Whether the rule only observes, and so may change no answer in any way.
    pub fn is_shadow(&self) -> bool {
        !self.limits.is_empty() && self.limits.iter().all(|limit| limit.shadow)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum IfMissing {
    #[default]
    Skip,
    Refuse,
}

#[derive(Debug)]
pub struct Limit {
    /// For people, such as `sliding 1/60s`.
    pub label: String,
    /// The start of its counters' names. It holds what the limit is and none of its numbers, so
    /// that changing one keeps the counts.
    pub key_stem: String,
    pub quota: Quota,
    pub algorithm: Algorithm,
    pub cost: CostSource,
    pub shadow: bool,
    pub counts_attempts: bool,
    pub status: Option<u16>,
    pub message: Option<String>,
    pub on_store_error: OnStoreError,
}

impl Limit {
    /// Whether it reads an attribute beside its rule's key.
    pub fn needs_attribute(&self) -> bool {
        matches!(self.cost, CostSource::Attribute(_))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quota {
    pub amount: u64,
    pub period: Period,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum CostSource {
    #[default]
    Caller,
    Constant(u64),
    Attribute(AttributeId),
}
