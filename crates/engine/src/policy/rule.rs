//! Defines a rule, which says which requests its limits apply to and which attributes they are counted by.

use smallvec::SmallVec;

use super::{BandwidthLimit, Condition, Limit, OverLimitAction};
use crate::request::{AttributeId, AttributeSchema};

/// Lists what a rule counts requests by, such as `user|ip, route`. Each element lists alternative attributes, and uses
/// the first that the request has.
pub type RuleKey = SmallVec<[SmallVec<[AttributeId; 2]>; 2]>;

/// A rule stores its short lists and patterns inline, because with thousands of rules every pointer that is followed
/// causes a cache miss.
#[derive(Debug)]
pub struct Rule {
    pub name: String,
    /// A rule without a `when` condition matches every request.
    pub when: Option<Condition>,
    pub unless: Condition,
    pub key: RuleKey,
    pub if_key_missing: IfKeyMissing,
    /// The rules at these indices are skipped for requests that this rule applies to.
    pub replaced_rules: Vec<usize>,
    pub limits: SmallVec<[Limit; 1]>,
    pub bandwidth: Vec<BandwidthLimit>,
    /// A shadow rule only observes requests, and must not change any response.
    pub is_shadow_mode: bool,
}

impl Rule {
    /// Formats the rule's key in the policy's syntax, such as `user|ip, route`.
    pub fn describe_key(&self, schema: &AttributeSchema) -> String {
        self.key.iter().map(|choices| schema.describe_alternatives(choices)).collect::<Vec<_>>().join(", ")
    }

    pub fn has_banning_limit(&self) -> bool {
        self.limits.iter().any(|limit| matches!(limit.action, OverLimitAction::Ban { .. }))
    }

    pub fn has_budget(&self) -> bool {
        self.limits.iter().any(Limit::is_budget)
    }

    /// Returns whether the rule has a limit that counts even the requests on the policy's `allow` list.
    pub fn counts_money(&self) -> bool {
        self.limits.iter().any(Limit::counts_money)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum IfKeyMissing {
    #[default]
    Skip,
    Refuse,
}
