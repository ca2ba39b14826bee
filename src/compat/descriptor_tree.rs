//! Defines descriptor trees, the nested limits that envoyproxy/ratelimit's files configure. A tree is validated when it
//! is loaded and never changes afterwards.

use std::{
    fmt::Write,
    path::PathBuf,
    sync::{Arc, OnceLock},
};

use bytes::Bytes;
use foldhash::HashMap;
use indexmap::IndexMap;
use tidegate_engine::{
    policy::{Diagnostic, FileDiagnostic, SourcePosition},
    request::WildcardSet,
};

use super::{dynamic_metadata::MetadataFields, quota::DescriptorQuota, stats::RuleHitCounters};

type MapByBytes<T> = HashMap<Box<[u8]>, T>;

/// Holds the descriptors from one file or one xDS resource.
pub struct DescriptorTree {
    pub file: PathBuf,
    pub domain: String,
    pub domain_position: SourcePosition,
    pub(super) root: DescriptorLevel,
}

/// Holds one configured descriptor, with the descriptors nested under it.
pub struct DescriptorNode {
    pub file_position: SourcePosition,
    pub key: String,
    /// An empty value matches any value.
    pub value: String,
    /// A descriptor's name is its key, followed by an underscore and its value if it has one.
    pub joined_key_and_value: String,
    /// The name is compiled as a pattern if it contains a `*`.
    pub wildcard_pattern: Option<WildcardSet>,
    /// If this is set, all values that the pattern matches share one counter.
    pub wildcard_matches_share_counter: bool,
    pub includes_value_in_metric: bool,
    pub rule: Option<DescriptorRule>,
    pub children: DescriptorLevel,
}

pub struct DescriptorRule {
    /// A rule's metrics are named by the domain and the descriptors that lead to the rule, joined by dots.
    pub metric_path: String,
    /// A rule with no quota is unlimited.
    pub quota: Option<DescriptorQuota>,
    pub name: Bytes,
    pub replaced_rule_names: Vec<Bytes>,
    pub shadow_mode: bool,
    pub quota_mode: bool,
    pub includes_all_values_in_metric: bool,
    pub metadata: MetadataFields,
    /// The rule's hit metrics are looked up at first use and then cached here.
    pub hit_counters: OnceLock<Arc<RuleHitCounters>>,
}

/// Holds the sibling descriptors against which one entry of a request's descriptor is matched.
#[derive(Default)]
pub struct DescriptorLevel {
    by_name: IndexMap<String, Arc<DescriptorNode>>,
    /// The descriptors are indexed by key, and then by value.
    pub by_key_and_value: MapByBytes<MapByBytes<Arc<DescriptorNode>>>,
    /// The wildcard descriptors are kept in file order, since the first match wins.
    pub wildcard_nodes: Vec<Arc<DescriptorNode>>,
}

impl DescriptorRule {
    /// Returns the rule's path below its domain.
    pub fn path_in(&self, domain: &str) -> &str {
        self.metric_path.get(domain.len() + 1..).unwrap_or(&self.metric_path)
    }
}

impl DescriptorLevel {
    pub fn add(&mut self, node: Arc<DescriptorNode>) -> Result<(), Diagnostic> {
        self.check_not_duplicate(&node)?;
        let values = self.by_key_and_value.entry(node.key.as_bytes().into()).or_default();
        values.insert(node.value.as_bytes().into(), node.clone());
        self.wildcard_nodes.extend(node.wildcard_pattern.is_some().then(|| node.clone()));
        self.by_name.insert(node.joined_key_and_value.clone(), node);
        Ok(())
    }

    /// Duplicates are detected by the joined `KEY_VALUE` name, since two descriptors with one name would share
    /// counters.
    fn check_not_duplicate(&self, node: &DescriptorNode) -> Result<(), Diagnostic> {
        if self.by_name.contains_key(&node.joined_key_and_value) {
            let cause = format!("duplicate descriptor `{}`", node.joined_key_and_value);
            return Err(Diagnostic::error(node.file_position, cause, "merge the two, or remove one"));
        }
        Ok(())
    }

    /// Returns the descriptors in file order.
    pub(super) fn nodes(&self) -> impl Iterator<Item = &DescriptorNode> {
        self.by_name.values().map(|node| &**node)
    }

    pub(super) fn visit_rules(&self, visit: &mut impl FnMut(&DescriptorRule)) {
        for node in self.by_name.values() {
            node.rule.iter().for_each(&mut *visit);
            node.children.visit_rules(visit);
        }
    }
}

impl DescriptorTree {
    pub fn count_rules(&self) -> usize {
        let mut count = 0;
        self.root.visit_rules(&mut |_| count += 1);
        count
    }
}

/// Holds the descriptor trees of all domains.
pub struct DescriptorConfig {
    domains: IndexMap<Box<[u8]>, DescriptorLevel>,
    merges_same_domain_trees: bool,
}

impl DescriptorConfig {
    /// Creates an empty configuration. With `merges_domains`, several trees may have the same domain.
    pub fn new(merges_domains: bool) -> Self {
        Self { domains: IndexMap::new(), merges_same_domain_trees: merges_domains }
    }

    /// Adds a whole tree, or changes nothing if the tree conflicts with the configuration.
    pub fn add_tree(&mut self, tree: &DescriptorTree) -> Result<(), FileDiagnostic> {
        let in_file = |diagnostic| FileDiagnostic { file: tree.file.clone(), diagnostic };
        if self.has_domain(tree.domain.as_bytes()) && !self.merges_same_domain_trees {
            let cause = format!("duplicate domain `{}`", tree.domain);
            let help = "merge the files, or set MERGE_DOMAIN_CONFIG=true";
            return Err(in_file(Diagnostic::error(tree.domain_position, cause, help)));
        }
        let root = self.domains.entry(tree.domain.as_bytes().into()).or_default();
        tree.root.by_name.values().try_for_each(|node| root.check_not_duplicate(node)).map_err(in_file)?;
        tree.root.by_name.values().try_for_each(|node| root.add(node.clone())).map_err(in_file)
    }

    pub fn domain_count(&self) -> usize {
        self.domains.len()
    }

    pub fn has_domain(&self, domain: &[u8]) -> bool {
        self.domains.contains_key(domain)
    }

    pub(super) fn domain_root(&self, domain: &[u8]) -> Option<&DescriptorLevel> {
        self.domains.get(domain)
    }

    pub(super) fn domains(&self) -> impl Iterator<Item = &[u8]> {
        self.domains.keys().map(|domain| &**domain)
    }

    pub(super) fn visit_rules(&self, mut visit: impl FnMut(&DescriptorRule)) {
        self.domains.values().for_each(|root| root.visit_rules(&mut visit));
    }

    /// Returns the text that `/rlconfig` serves, which has a line for each rule.
    pub fn describe_rules(&self) -> String {
        let mut text = String::new();
        let describe =
            |DescriptorRule { metric_path: path, quota, shadow_mode: shadow, quota_mode, .. }: &DescriptorRule| {
                let (unit, amount) =
                    quota.map_or(("UNKNOWN", 0), |quota| (quota.unit.as_str_name(), quota.requests_per_unit));
                writeln!(
                    text,
                    "{path}: unit={unit} requests_per_unit={amount}, shadow_mode: {shadow}, quota_mode: {quota_mode}"
                )
                .ok();
            };
        self.visit_rules(describe);
        text
    }
}
