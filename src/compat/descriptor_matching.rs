//! Matches a descriptor to a rule, and picks the values that name its counter and its metrics.

use smallvec::SmallVec;

use super::descriptor_tree::{DescriptorLevel, DescriptorNode, DescriptorRule};
use crate::frontend::proto::envoy::extensions::common::ratelimit::v3::rate_limit_descriptor::Entry;

pub struct DescriptorMatch<'a> {
    pub rule: &'a DescriptorRule,
    matched_entries: SmallVec<[MatchedDescriptorEntry<'a>; 4]>,
}

pub struct MatchedDescriptorEntry<'a> {
    request_entry: &'a Entry,
    pub config_node: &'a DescriptorNode,
    pub is_wildcard_match: bool,
}

/// Holds a descriptor entry's key and its value, which may be empty.
pub type KeyValuePair<'a> = (&'a [u8], &'a [u8]);

impl DescriptorLevel {
    /// Matches a request descriptor's entries against successive levels of the configured tree, without backtracking.
    /// Only the rule that the last entry reaches applies.
    pub fn find_match<'a>(&'a self, entries: &'a [Entry]) -> Option<DescriptorMatch<'a>> {
        let (mut level, mut steps) = (self, SmallVec::<[MatchedDescriptorEntry<'a>; 4]>::new());
        for entry in entries {
            let step = level.match_entry(entry)?;
            level = &step.config_node.children;
            steps.push(step);
        }
        Some(DescriptorMatch { rule: steps.last()?.config_node.rule.as_ref()?, matched_entries: steps })
    }

    /// Matches one entry. An exact value takes precedence over a wildcard, and a wildcard over a key with no value.
    pub fn match_entry<'a>(&'a self, entry: &'a Entry) -> Option<MatchedDescriptorEntry<'a>> {
        let by_value = |value: &[u8]| {
            Some(MatchedDescriptorEntry {
                request_entry: entry,
                config_node: self.by_key_and_value.get(&*entry.key)?.get(value)?,
                is_wildcard_match: false,
            })
        };
        let by_wildcard = || {
            let joined = (!self.wildcard_nodes.is_empty()).then(|| [&entry.key[..], b"_", &entry.value].concat())?;
            let node = self.wildcard_nodes.iter().find(|node| node.matches_as_wildcard(&entry.key, &joined))?;
            Some(MatchedDescriptorEntry { request_entry: entry, config_node: node, is_wildcard_match: true })
        };
        by_value(&entry.value).filter(|_| !entry.value.is_empty()).or_else(by_wildcard).or_else(|| by_value(b""))
    }
}

impl DescriptorNode {
    /// `joined` is the entry's key and value, with an underscore between them.
    pub fn matches_as_wildcard(&self, key: &[u8], joined: &[u8]) -> bool {
        (self.key.as_bytes() == key || self.key.contains('*'))
            && self.wildcard_pattern.as_ref().is_some_and(|pattern| pattern.matches(joined))
    }
}

impl<'a> MatchedDescriptorEntry<'a> {
    pub fn shares_counter(&self) -> bool {
        self.is_wildcard_match && self.config_node.wildcard_matches_share_counter
    }

    /// Returns the value or wildcard pattern as the configuration file has it.
    fn configured_value(&self) -> &'a [u8] {
        let name = self.config_node.joined_key_and_value.as_bytes();
        let after_key = name.strip_prefix(&*self.request_entry.key).and_then(|rest| rest.strip_prefix(b"_"));
        if self.is_wildcard_match { after_key.unwrap_or(name) } else { self.config_node.value.as_bytes() }
    }

    fn key_and_value(&self, from_request: bool) -> KeyValuePair<'a> {
        (
            &self.request_entry.key,
            if from_request && !self.shares_counter() { &self.request_entry.value } else { self.configured_value() },
        )
    }
}

impl<'a> DescriptorMatch<'a> {
    pub fn counter_key_pairs(&self) -> impl Iterator<Item = KeyValuePair<'a>> {
        self.matched_entries.iter().map(|step| step.key_and_value(true))
    }

    /// Returns a metric name that includes the request's descriptor values, or `None` if the rule's fixed name is used.
    pub fn detailed_metric_path(&self, domain: &[u8]) -> Option<Vec<u8>> {
        if self.rule.includes_all_values_in_metric {
            return Some(metric_path(
                domain,
                self.counter_key_pairs(),
                !self.matched_entries.iter().any(MatchedDescriptorEntry::shares_counter),
            ));
        }
        let pairs =
            self.matched_entries.iter().map(|step| step.key_and_value(step.config_node.includes_value_in_metric));
        self.matched_entries
            .iter()
            .any(|step| step.config_node.includes_value_in_metric)
            .then(|| metric_path(domain, pairs, false))
    }
}

/// Builds `DOMAIN.KEY_VALUE.KEY_VALUE`. A key with an empty value gets its underscore only with `keeps_underscore`.
pub fn metric_path<'a>(
    domain: &[u8],
    pairs: impl Iterator<Item = KeyValuePair<'a>>,
    keeps_underscore: bool,
) -> Vec<u8> {
    let mut path = domain.to_vec();
    for (key, value) in pairs {
        let separator: &[u8] = if keeps_underscore || !value.is_empty() { b"_" } else { b"" };
        path.extend([b".", key, separator, value].into_iter().flatten());
    }
    path.extend((path.len() == domain.len()).then_some(b'.'));
    path
}
