//! Explains a call to a descriptor tree, and reads a tree's counters. Neither changes a counter or a metric.

mod api;
mod inspect;
mod tree_walk;

use tidegate_engine::{
    engine::{MAX_COUNTERS_PER_REQUEST, StoreDown},
    policy::unknown_word_help,
    store::ChargePlanMode,
};

pub use self::api::*;
use self::tree_walk::{TreeWalk, describe_pairs, list_names};
use super::{
    DescriptorService,
    descriptor_counting::{DescriptorCharge, DescriptorUsage, DescriptorUsages, charge_descriptors},
    descriptor_tree::DescriptorLevel,
    service::{MatchedLimit, match_descriptor_limits, sent_pairs},
};
use crate::frontend::proto::envoy::{
    extensions::common::ratelimit::v3::RateLimitDescriptor, service::ratelimit::v3::RateLimitRequest,
};

#[derive(Debug, thiserror::Error)]
pub enum TreeError {
    #[error("no descriptor tree has the domain `{domain}`; {help}")]
    UnknownDomain { domain: String, help: String },
    #[error("give a descriptor, as its entries in order: KEY=VALUE KEY=VALUE")]
    NoDescriptors,
    #[error("a call with more than {MAX_COUNTERS_PER_REQUEST} descriptors is always refused")]
    TooManyDescriptors,
    #[error(transparent)]
    StoreDown(#[from] StoreDown),
}

impl DescriptorService {
    pub fn loaded_trees(&self) -> LoadedTrees {
        let config = self.state.config();
        let domains = config.iter().flat_map(|config| config.domains());
        LoadedTrees {
            domains: domains.map(|domain| String::from_utf8_lossy(domain).into_owned()).collect(),
            has_policies: !self.engine.domains.all().is_empty(),
        }
    }

    /// Shows how the call would be decided now. If the store is down, it still shows what matches.
    pub async fn explain(&self, TreeCall(call): &TreeCall) -> Result<TreeExplanation, TreeError> {
        let config = self.state.config();
        let root = self.check_call(call, config.as_ref().and_then(|config| config.domain_root(&call.domain)))?;
        if call.descriptors.is_empty() {
            return Err(TreeError::NoDescriptors);
        }
        let matched_limits = match_descriptor_limits(Some(root), &call.descriptors);
        let charges = self.build_charges(call, &matched_limits);
        let tried = self.try_charges(&charges).await.ok();

        let walks: Vec<_> = call.descriptors.iter().map(|sent| TreeWalk::new(root, &sent.entries)).collect();
        let notes: Vec<_> = walks
            .iter()
            .zip(&matched_limits)
            .map(|(walk, matched)| self.notes_on(walk, matched, &walks, &matched_limits))
            .collect();
        let mut usages = tried.iter().flat_map(|counted| &counted.per_descriptor);
        let mut descriptors = Vec::new();
        for (((sent, matched), walk), notes) in call.descriptors.iter().zip(&matched_limits).zip(walks).zip(notes) {
            let counter = self.describe_counter(call, sent, matched, &mut usages);
            descriptors.push(ExplainedDescriptor { entries: walk.entries, counter, effect: None, notes });
        }
        let decision = tried.as_ref().map_or(TreeDecision::Error, |counted| {
            for refusal in self.refusals(&matched_limits, &charges, counted) {
                descriptors[refusal.descriptor_index].effect =
                    Some(if refusal.is_shadow { DescriptorEffect::Shadow } else { DescriptorEffect::Reject });
            }
            if counted.is_request_refused && !self.state.options.shadow_mode {
                TreeDecision::Reject
            } else {
                TreeDecision::Allow
            }
        });
        Ok(TreeExplanation { decision, descriptors })
    }

    /// Returns the root of the call's tree, or the reason why the call cannot be looked into.
    fn check_call<'t>(
        &self,
        call: &RateLimitRequest,
        root: Option<&'t DescriptorLevel>,
    ) -> Result<&'t DescriptorLevel, TreeError> {
        if call.descriptors.len() > MAX_COUNTERS_PER_REQUEST {
            return Err(TreeError::TooManyDescriptors);
        }
        root.ok_or_else(|| {
            let (domain, known) = (String::from_utf8_lossy(&call.domain).into_owned(), self.loaded_trees().domains);
            let help = if known.is_empty() {
                "none is loaded".into()
            } else {
                unknown_word_help(&domain, known.iter().map(String::as_str))
            };
            TreeError::UnknownDomain { domain, help }
        })
    }

    async fn try_charges(&self, charges: &[DescriptorCharge]) -> Result<DescriptorUsages, StoreDown> {
        let all_or_nothing = self.state.options.charges_all_or_nothing;
        charge_descriptors(&self.engine, charges, all_or_nothing, ChargePlanMode::DryRun, None).await
    }

    /// Describes the descriptor's counter if it has one, and then takes the next of `usages` as its count.
    fn describe_counter<'u>(
        &self,
        call: &RateLimitRequest,
        sent: &RateLimitDescriptor,
        matched: &MatchedLimit<'_>,
        usages: &mut impl Iterator<Item = &'u DescriptorUsage>,
    ) -> Option<TreeCounter> {
        let quota = matched.quota()?;
        Some(TreeCounter {
            rule: matched.name_in(&String::from_utf8_lossy(&call.domain)).into(),
            limit: format!("{}/{}", quota.requests_per_unit, quota.unit.as_str_name().to_ascii_lowercase()),
            shadow: matched.is_shadow_mode() || self.state.options.shadow_mode,
            key: match matched {
                MatchedLimit::Rule(found, _) => describe_pairs(found.counter_key_pairs()),
                _ => describe_pairs(sent_pairs(sent)),
            },
            count: usages.next().map(|usage| TreeCount {
                used: usage.stored,
                remaining: u64::from(quota.requests_per_unit).saturating_sub(usage.stored),
                reset: usage.seconds_to_reset,
                fits: !usage.is_over_limit,
            }),
        })
    }

    /// `walks` and `matched_limits` cover all of the call's descriptors.
    fn notes_on(
        &self,
        walk: &TreeWalk<'_>,
        matched: &MatchedLimit<'_>,
        walks: &[TreeWalk<'_>],
        matched_limits: &[MatchedLimit<'_>],
    ) -> Vec<String> {
        let options = &self.state.options;
        let mut notes = Vec::from_iter(match matched {
            MatchedLimit::Override(_) => Some("It carries its own `limit`, so the tree's limits do not apply.".into()),
            MatchedLimit::Rule(..) => (!walk.shared_wildcards.is_empty()).then(|| {
                let wildcards = list_names(walk.shared_wildcards.iter().map(String::as_str));
                format!("All values that match {wildcards} share one counter, by `share_threshold`.")
            }),
            _ => walk.reason_for_no_limit().or_else(|| describe_replacement(walk, walks, matched_limits)),
        });
        let (has_limit, is_in_quota_mode) = (matched.quota().is_some(), matched.is_in_quota_mode(options.quota_mode));
        let modes = [
            (matched.is_shadow_mode(), "Its limit has `shadow_mode`, so it counts and never refuses."),
            (has_limit && options.shadow_mode, "SHADOW_MODE is set, so it counts and never refuses."),
            (
                has_limit && is_in_quota_mode,
                "It is in quota mode, so it refuses only if all descriptors in that mode are over their limits.",
            ),
            (
                !has_limit && is_in_quota_mode,
                "QUOTA_MODE is set, so a descriptor with no limit lets the whole call pass.",
            ),
        ];
        notes.extend(modes.into_iter().filter(|&(holds, _)| holds).map(|(_, note)| note.into()));
        notes
    }
}

/// Names the descriptor whose limit replaces the one at the end of `walk`.
fn describe_replacement(
    walk: &TreeWalk<'_>,
    walks: &[TreeWalk<'_>],
    matched_limits: &[MatchedLimit<'_>],
) -> Option<String> {
    let name = &walk.rule()?.name;
    let index = walks.iter().zip(matched_limits).position(|(other, matched)| {
        !matches!(matched, MatchedLimit::Override(_))
            && other.rule().is_some_and(|rule| rule.replaced_rule_names.contains(name))
    })?;
    Some(format!("The limit of descriptor {} `replaces` its limit, `{}`.", index + 1, String::from_utf8_lossy(name)))
}
