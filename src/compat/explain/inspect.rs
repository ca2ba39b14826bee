//! Reads the counters of a descriptor, and those nested under it that need no further value.

use tidegate_engine::engine::MAX_COUNTERS_PER_REQUEST;

use super::{
    TreeCall, TreeError, TreeInspection,
    tree_walk::{TreeWalk, list_names},
};
use crate::{
    compat::{
        DescriptorService,
        descriptor_tree::{DescriptorLevel, DescriptorRule},
        service::match_descriptor_limits,
    },
    frontend::proto::envoy::{
        extensions::common::ratelimit::v3::{RateLimitDescriptor, rate_limit_descriptor::Entry},
        service::ratelimit::v3::RateLimitRequest,
    },
};

impl DescriptorService {
    /// With no descriptor, this reads the counters that all clients share.
    pub async fn inspect(&self, TreeCall(call): &TreeCall) -> Result<TreeInspection, TreeError> {
        let config = self.state.config();
        let root = self.check_call(call, config.as_ref().and_then(|config| config.domain_root(&call.domain)))?;
        let domain = String::from_utf8_lossy(&call.domain).into_owned();
        let mut found = FoundLimits { domain: &domain, descriptors: Vec::new(), left_out: Vec::new() };
        let mut notes = Vec::new();
        if call.descriptors.is_empty() {
            found.add_nested(root, &[]);
        }
        for sent in &call.descriptors {
            let walk = TreeWalk::new(root, &sent.entries);
            found.add(sent.clone());
            match walk.end {
                Ok(node) if node.children.nodes().next().is_some() => found.add_nested(&node.children, &sent.entries),
                _ => notes.extend(walk.reason_for_no_limit().filter(|_| sent.limit.is_none())),
            }
        }
        if !found.left_out.is_empty() {
            let rules = list_names(found.left_out.iter().map(String::as_str));
            notes.push(format!("These limits are left out, since they need more entries: {rules}."));
        }
        if found.descriptors.len() == MAX_COUNTERS_PER_REQUEST {
            notes.push(format!("The list stops at {MAX_COUNTERS_PER_REQUEST} limits. Give more entries."));
        }

        let call = RateLimitRequest { domain: call.domain.clone(), descriptors: found.descriptors, hits_addend: 1 };
        // Each descriptor is matched alone, so that no limit replaces another.
        let matched_limits: Vec<_> =
            call.descriptors.chunks(1).flat_map(|one| match_descriptor_limits(Some(root), one)).collect();
        let counted = self.try_charges(&self.build_charges(&call, &matched_limits)).await?;
        let mut usages = counted.per_descriptor.iter();
        let counters = call.descriptors.iter().zip(&matched_limits);
        let counters = counters.filter_map(|(sent, matched)| self.describe_counter(&call, sent, matched, &mut usages));
        Ok(TreeInspection { domain, counters: counters.collect(), notes })
    }
}

struct FoundLimits<'d> {
    domain: &'d str,
    descriptors: Vec<RateLimitDescriptor>,
    /// Names the limits whose counters depend on a value that was not given.
    left_out: Vec<String>,
}

impl FoundLimits<'_> {
    fn add(&mut self, descriptor: RateLimitDescriptor) {
        if self.descriptors.len() < MAX_COUNTERS_PER_REQUEST && !self.descriptors.contains(&descriptor) {
            self.descriptors.push(descriptor);
        }
    }

    /// Adds the limits in and under `level`, to which the entries in `path` lead.
    fn add_nested(&mut self, level: &DescriptorLevel, path: &[Entry]) {
        for node in level.nodes() {
            if node.value.is_empty() || (node.wildcard_pattern.is_some() && !node.wildcard_matches_share_counter) {
                let mut leave_out =
                    |rule: &DescriptorRule| self.left_out.extend(rule.quota.map(|_| rule.path_in(self.domain).into()));
                node.rule.iter().for_each(&mut leave_out);
                node.children.visit_rules(&mut leave_out);
                continue;
            }
            let entries = [path, &[Entry { key: node.key.clone().into(), value: node.value.clone().into() }]].concat();
            if node.rule.as_ref().is_some_and(|rule| rule.quota.is_some()) {
                self.add(RateLimitDescriptor { entries: entries.clone(), ..RateLimitDescriptor::default() });
            }
            self.add_nested(&node.children, &entries);
        }
    }
}
