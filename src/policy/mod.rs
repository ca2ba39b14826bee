//! A policy: checked when it is loaded, immutable afterwards. Only `yaml` knows the file format.

mod condition;
mod files;
mod matching;
mod problem;
mod rule;
mod yaml;

pub use condition::{Condition, Patterns};
pub use files::{DomainClaims, Loaded, list_files, load_file};
pub use matching::{Flaw, KeyPart, Match, Selection};
pub use problem::{FileProblem, Position, Problem, Severity};
pub use rule::{CostSource, IfMissing, Limit, Quota, Rule};
#[cfg(test)]
pub use yaml::parse;

use crate::request::Schema;

#[derive(Debug)]
pub struct Policy {
    pub domain: String,
    pub headers: HeaderStyle,
    pub schema: Schema,
    pub block: Condition,
    pub allow: Condition,
    pub rules: Vec<Rule>,
}

/// Which headers tell clients of their quota.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum HeaderStyle {
    #[default]
    None,
    Ietf,
    Legacy,
}
