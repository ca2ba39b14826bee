//! Adds up the engine's decisions during a replay, and builds the report from the totals.

use std::hash::BuildHasher;

use foldhash::quality::FixedState;
use tidegate_engine::{
    engine::{Decision, Verdict},
    limit::Time,
    policy::{EffectiveLimit, Limit, OverLimitAction, Policy, Rule},
    request::Request,
    store::Key,
};

use super::{
    frequent_keys::FrequentKeyTracker,
    key_sample::SampledMaximumsByKey,
    key_tags::KeyTagger,
    logged_request::LoggedRequest,
    missing_log_data::RuleMissingLogData,
    peak_usage::PeakUsageTracker,
    proxy_detection::ProxyDetector,
    read_problems::LogReadProblems,
    report::{KeyWithCount, LimitUsageReport, ReplayReport, RuleReplayReport},
    timeline::TimelineBuilder,
};

const MAX_TRACKED_REFUSED_KEYS: usize = 4096;
const TOP_REFUSED_KEY_COUNT: usize = 10;

pub struct ReplayStats {
    requests: u64,
    refused: u64,
    refused_without_rule: u64,
    out_of_order_requests: u64,
    timeline: TimelineBuilder,
    key_tagger: KeyTagger,
    proxy_detector: ProxyDetector,
    rules: Vec<RuleReplayStats>,
}

struct RuleReplayStats {
    requests: u64,
    refused: u64,
    shadow_mode_refusals: u64,
    tagged_requests: u64,
    refused_clients: SampledMaximumsByKey,
    most_refused_keys: FrequentKeyTracker<String>,
    /// Each limit has a tracker for each of its plans.
    peak_usage_by_limit: Vec<Vec<PeakUsageTracker>>,
}

impl ReplayStats {
    pub fn new(policy: &Policy, key_tagger: KeyTagger) -> Self {
        let new_rule_stats = |rule: &Rule| {
            let (top_refused, peaks) = (
                FrequentKeyTracker::new(MAX_TRACKED_REFUSED_KEYS),
                rule.limits
                    .iter()
                    .map(|limit| EffectiveLimit::of_each_plan(limit).map(PeakUsageTracker::new).collect())
                    .collect(),
            );
            RuleReplayStats {
                requests: 0,
                refused: 0,
                shadow_mode_refusals: 0,
                tagged_requests: 0,
                refused_clients: SampledMaximumsByKey::default(),
                most_refused_keys: top_refused,
                peak_usage_by_limit: peaks,
            }
        };
        Self {
            requests: 0,
            refused: 0,
            refused_without_rule: 0,
            out_of_order_requests: 0,
            timeline: TimelineBuilder::default(),
            key_tagger,
            proxy_detector: ProxyDetector::default(),
            rules: policy.rules.iter().map(new_rule_stats).collect(),
        }
    }

    pub fn record_decision(
        &mut self,
        decision: &Decision<'_>,
        request: &Request<'_>,
        entry: &LoggedRequest,
        now: Time,
    ) {
        let (policy, refusal) = (decision.policy, decision.refusal.as_deref());
        self.requests += 1;
        self.refused += u64::from(refusal.is_some());
        self.out_of_order_requests += u64::from(entry.time < now);
        self.timeline.count_request(now, refusal.is_some());
        self.proxy_detector.observe_request(&policy.schema, request, entry);
        match refusal.filter(|refusal| !refusal.is_caused_by_limit).map(|refusal| refusal.rule) {
            Some(Some((index, _))) => {
                let (stats, client) = (&mut self.rules[index], policy.describe_key(None, request));
                (stats.requests, stats.refused) = (stats.requests + 1, stats.refused + 1);
                return stats.record_refused_client(FixedState::default().hash_one(&client), || client);
            }
            Some(None) => return self.refused_without_rule += 1,
            None => {}
        }

        let mut charges = decision.charge_plan.charges.iter();
        for limit_statuses in decision.limit_statuses.chunk_by(|status, next| status.rule_index == next.rule_index) {
            let (rule, stats) = (limit_statuses[0].rule, &mut self.rules[limit_statuses[0].rule_index]);
            // A URL path that backends could parse in several ways may give one limit several keys, one for each way.
            let describe = |key_index: usize, key: &Key| {
                let description = policy.describe_keys(rule, request).into_iter().nth(key_index);
                let description = description.unwrap_or_else(|| policy.describe_key(Some(rule), request));
                self.key_tagger.tag(description, policy, rule, key)
            };
            let mut refused_key = None;
            for (index, (limit_status, charge)) in limit_statuses.iter().zip(&mut charges).enumerate() {
                let limit_index =
                    rule.limits.iter().position(|limit| std::ptr::eq(limit, limit_status.limit)).unwrap_or(0);
                let key_index = limit_statuses[..index]
                    .iter()
                    .filter(|earlier| std::ptr::eq(earlier.limit, limit_status.limit))
                    .count();
                let mut trackers = stats.peak_usage_by_limit[limit_index].iter_mut();
                if let Some(peaks) = trackers.find(|peaks| peaks.plan == charge.plan) {
                    peaks.record_usage(limit_status, charge, entry, now, || describe(key_index, &charge.key));
                }
                if limit_status.verdict() != Verdict::Allow {
                    let values = &charge.key.name()[charge.key.limit_name().len()..];
                    refused_key.get_or_insert_with(|| (FixedState::default().hash_one(values), key_index, &charge.key));
                }
            }
            let refuses = |shadow| {
                limit_statuses
                    .iter()
                    .any(|status| status.limit.is_shadow_mode == shadow && status.verdict() != Verdict::Allow)
            };
            stats.requests += 1;
            stats.refused += u64::from(refuses(false));
            stats.shadow_mode_refusals += u64::from(refuses(true));
            stats.tagged_requests += u64::from(
                limit_statuses
                    .iter()
                    .any(|status| matches!(status.limit.action, OverLimitAction::Tag) && status.is_exceeded()),
            );
            if let Some((identity, key_index, key)) = refused_key {
                // A rule with no key has one counter for everybody, so its clients are told apart by address.
                let address = rule.key.is_empty().then(|| policy.describe_key(None, request));
                let identity = address.as_ref().map_or(identity, |address| FixedState::default().hash_one(address));
                stats.record_refused_client(identity, || address.unwrap_or_else(|| describe(key_index, key)));
            }
        }
    }

    pub fn into_report(
        self,
        policy: &Policy,
        missing_data: Vec<RuleMissingLogData>,
        troubles: LogReadProblems,
    ) -> ReplayReport {
        let rule_report = |(rule, stats): (&Rule, RuleReplayStats)| RuleReplayReport {
            name: rule.name.clone(),
            key: rule.describe_key(&policy.schema),
            requests: stats.requests,
            refused: stats.refused,
            shadow_refused: stats.shadow_mode_refusals,
            tagged: stats.tagged_requests,
            refused_clients: stats.refused_clients.estimated_key_count(),
            top_refused: stats
                .most_refused_keys
                .most_frequent(TOP_REFUSED_KEY_COUNT)
                .into_iter()
                .map(|(count, key)| KeyWithCount { key, count: count.into() })
                .collect(),
            limits: rule
                .limits
                .iter()
                .zip(stats.peak_usage_by_limit)
                .flat_map(|(limit, plans)| plans.into_iter().map(|peaks| limit_report(limit, peaks)))
                .collect(),
        };
        let Self {
            requests,
            refused,
            refused_without_rule: blocked,
            out_of_order_requests: late,
            timeline,
            proxy_detector: shared_addresses,
            rules,
            ..
        } = self;
        let shared_address = shared_addresses.suspected_proxy(requests, &policy.schema);
        let rules = policy.rules.iter().zip(rules).map(rule_report).collect();
        ReplayReport {
            domain: policy.domain.clone(),
            requests,
            refused,
            blocked,
            late,
            problems: troubles,
            shared_address,
            missing_data,
            rules,
            timeline: timeline.finish(),
        }
    }
}

impl RuleReplayStats {
    fn record_refused_client(&mut self, identity: u64, describe: impl FnOnce() -> String) {
        self.refused_clients.record_max(identity, 0);
        self.most_refused_keys.add(identity, describe);
    }
}

fn limit_report(limit: &Limit, peaks: PeakUsageTracker) -> LimitUsageReport {
    let sorted = peaks.sampled_peaks.sorted_maximums();
    let percentile = |per_mille: usize| sorted.get((sorted.len() * per_mille).div_ceil(1000).max(1) - 1).copied();
    let highest = peaks.top_keys.first().map(|&(peak, ..)| peak);
    let percentiles = [
        ("p50", percentile(500)),
        ("p90", percentile(900)),
        ("p99", percentile(990)),
        ("p99.9", percentile(999)),
        ("max", highest),
    ];
    let effective = EffectiveLimit::without_overrides(limit).with_plan(peaks.plan);
    let algorithm = effective.algorithm();
    LimitUsageReport {
        limit: effective.describe(),
        is_unlimited: effective.is_unlimited(),
        capacity: limit.display_amount(algorithm.capacity()),
        burst: algorithm
            .units_drained_per_period()
            .filter(|_| !effective.is_unlimited())
            .and(algorithm.capacity().checked_sub(1)),
        estimated: peaks.has_estimated_peak,
        keys: peaks.sampled_peaks.estimated_key_count(),
        peak: percentiles.into_iter().filter_map(|(name, peak)| Some((name, limit.display_amount(peak?)))).collect(),
        top: peaks
            .top_keys
            .into_iter()
            .map(|(peak, _, key)| KeyWithCount { key, count: limit.display_amount(peak) })
            .collect(),
    }
}
