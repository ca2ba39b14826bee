//! Implements the rate-limit service for descriptor trees, in which each descriptor matches at most one limit.

use std::{sync::Arc, time::Instant};

use foldhash::HashSet;
use tidegate_engine::{
    engine::{Engine, MAX_COUNTERS_PER_REQUEST, StoreDown},
    limit::MAX_LIMIT_COUNT,
    log_throttle::LogThrottle,
    request::Cost,
    store::{ChargePlanMode, CounterPlacement},
};
use tonic::{Request, Response, Status};

use super::{
    DescriptorServiceState,
    descriptor_counting::{self, DescriptorCharge, DescriptorUsages, LimitEnforcement},
    descriptor_matching::{self, DescriptorMatch, KeyValuePair},
    descriptor_tree::{DescriptorLevel, DescriptorRule},
    quota::{DescriptorQuota, Unit},
    response,
    stats::RuleHitCounters,
};
use crate::{
    frontend::{
        self, DescriptorTreeCallHandler, RateLimitFuture,
        proto::envoy::{
            extensions::common::ratelimit::v3::RateLimitDescriptor,
            service::ratelimit::v3::{
                RateLimitRequest, RateLimitResponse, rate_limit_response::Code,
                rate_limit_service_server::RateLimitService,
            },
        },
    },
    telemetry::ActivityRecorder,
};

/// Serves rate-limit calls from descriptor trees. Each worker has its own instance.
pub struct DescriptorService {
    pub engine: Engine,
    pub state: Arc<DescriptorServiceState>,
    /// Says where the counters of per-second limits are stored, which may be a separate Redis.
    pub per_second_counter_placement: CounterPlacement,
    /// This is `None` if there is no list of the most refused clients to keep.
    pub activity: Option<Arc<ActivityRecorder>>,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum RateLimitCallError {
    #[error("rate limit domain must not be empty")]
    NoDomain,
    #[error("rate limit descriptor list must not be empty")]
    NoDescriptors,
    #[error("no rate limit configuration loaded")]
    NoConfiguration,
    #[error(transparent)]
    StoreDown(#[from] StoreDown),
}

/// Says which limit, if any, applies to a descriptor.
pub(super) enum MatchedLimit<'a> {
    Nothing,
    Unlimited,
    Rule(DescriptorMatch<'a>, DescriptorQuota),
    /// The descriptor carries its own limit, which overrides the configuration.
    Override(DescriptorQuota),
}

pub(super) struct DescriptorRefusal<'c> {
    pub descriptor_index: usize,
    pub charge: &'c DescriptorCharge,
    /// Shadow mode lets the call pass in spite of this descriptor.
    pub is_shadow: bool,
}

impl<'a> MatchedLimit<'a> {
    pub fn rule(&self) -> Option<&'a DescriptorRule> {
        if let Self::Rule(descriptor_match, _) = self { Some(descriptor_match.rule) } else { None }
    }

    pub fn quota(&self) -> Option<DescriptorQuota> {
        match *self {
            Self::Rule(_, quota) | Self::Override(quota) => Some(quota),
            Self::Nothing | Self::Unlimited => None,
        }
    }

    /// Returns the name by which operators see the limit.
    pub fn name_in(&self, domain: &str) -> &'a str {
        self.rule().map_or("override", |rule| rule.path_in(domain))
    }

    pub fn is_shadow_mode(&self) -> bool {
        self.rule().is_some_and(|rule| rule.shadow_mode)
    }

    pub fn is_in_quota_mode(&self, global_quota_mode: bool) -> bool {
        !matches!(self, Self::Unlimited) && (global_quota_mode || self.rule().is_some_and(|rule| rule.quota_mode))
    }
}

impl DescriptorService {
    pub(super) async fn decide(
        &self,
        request: &RateLimitRequest,
        deadline: Option<Instant>,
    ) -> Result<RateLimitResponse, RateLimitCallError> {
        let response = self.try_decide(request, deadline).await;
        response.inspect_err(|error| self.state.stats.count_error(matches!(error, RateLimitCallError::StoreDown(_))))
    }

    async fn try_decide(
        &self,
        request: &RateLimitRequest,
        deadline: Option<Instant>,
    ) -> Result<RateLimitResponse, RateLimitCallError> {
        let DescriptorServiceState { options, stats, .. } = &*self.state;
        match (request.domain.len(), request.descriptors.len()) {
            (0, _) => return Err(RateLimitCallError::NoDomain),
            (_, 0) => return Err(RateLimitCallError::NoDescriptors),
            (_, ..=MAX_COUNTERS_PER_REQUEST) => {}
            // A call with too many descriptors is refused, because an error would let the request pass.
            _ => return Ok(RateLimitResponse { overall_code: Code::OverLimit.into(), ..Default::default() }),
        }
        let descriptor_config = self.state.config().ok_or(RateLimitCallError::NoConfiguration)?;
        let root = descriptor_config.domain_root(&request.domain);
        if root.is_none() {
            frontend::unknown_domain_counter("rls").increment(1);
            stats.count_unknown_domain(&request.domain, request.descriptors.len());
        }
        let matched_limits = match_descriptor_limits(root, &request.descriptors);

        let descriptor_charges = self.build_charges(request, &matched_limits);
        let hits = self.hit_counters(request, &matched_limits);
        for (descriptor_charge, hits) in descriptor_charges.iter().zip(&hits) {
            hits.add_total_hits(descriptor_charge.cost);
        }
        let counted = descriptor_counting::charge_descriptors(
            &self.engine,
            &descriptor_charges,
            options.charges_all_or_nothing,
            ChargePlanMode::Decide,
            deadline,
        )
        .await?;
        let limited = matched_limits.iter().filter(|matched| matched.quota().is_some());
        for (((descriptor_charge, hits), count), matched) in
            descriptor_charges.iter().zip(&hits).zip(&counted.per_descriptor).zip(limited)
        {
            hits.count_hits_against_limit(
                descriptor_charge,
                count.used_before_request,
                options.near_limit_ratio,
                matched.is_shadow_mode(),
            );
        }
        if counted.is_request_refused && options.shadow_mode {
            stats.count_shadow_mode_call();
        }
        if let Some(activity) = &self.activity {
            for refusal in self.refusals(&matched_limits, &descriptor_charges, &counted) {
                let domain = String::from_utf8_lossy(&request.domain);
                let rule = matched_limits[refusal.descriptor_index].name_in(&domain);
                activity.record_tree_refusal(&domain, rule, &refusal.charge.key, refusal.is_shadow);
            }
        }
        Ok(response::build_rate_limit_response(request, &matched_limits, &counted, options))
    }

    /// Returns the descriptors that refuse the call, and those that would if they were not in shadow mode.
    pub(super) fn refusals<'c>(
        &self,
        matched_limits: &[MatchedLimit<'_>],
        charges: &'c [DescriptorCharge],
        counted: &DescriptorUsages,
    ) -> Vec<DescriptorRefusal<'c>> {
        let options = &self.state.options;
        let limited = matched_limits.iter().enumerate().filter(|(_, matched)| matched.quota().is_some());
        let over = limited.zip(charges).zip(&counted.per_descriptor).filter(|(_, usage)| usage.is_over_limit);
        let over: Vec<_> = over.map(|(limit_and_charge, _)| limit_and_charge).collect();
        let in_quota_mode = |matched: &MatchedLimit<'_>| matched.is_in_quota_mode(options.quota_mode);
        let are_all_quotas_over = over.iter().filter(|((_, matched), _)| in_quota_mode(matched)).count()
            == matched_limits.iter().filter(|matched| in_quota_mode(matched)).count();
        let refusing = over.into_iter().filter(|((_, matched), charge)| {
            (are_all_quotas_over || !in_quota_mode(matched))
                && (matched.is_shadow_mode() || charge.enforcement != LimitEnforcement::None)
        });
        let refusals = refusing.map(|((descriptor_index, matched), charge)| DescriptorRefusal {
            descriptor_index,
            charge,
            is_shadow: options.shadow_mode || matched.is_shadow_mode(),
        });
        refusals.collect()
    }

    /// Returns the hit statistics of each descriptor that has a limit.
    fn hit_counters(
        &self,
        request: &RateLimitRequest,
        matched_limits: &[MatchedLimit<'_>],
    ) -> Vec<Arc<RuleHitCounters>> {
        let (stats, domain) = (&self.state.stats, &*request.domain);
        let counters =
            request.descriptors.iter().zip(matched_limits).filter_map(|(descriptor, matched)| match matched {
                MatchedLimit::Rule(descriptor_match, _) => Some(stats.counters_for_rule(descriptor_match, domain)),
                MatchedLimit::Override(_) => {
                    let path = descriptor_matching::metric_path(domain, sent_pairs(descriptor), false);
                    Some(stats.counters_for_limit_override(&path, domain))
                }
                MatchedLimit::Nothing | MatchedLimit::Unlimited => None,
            });
        counters.collect()
    }

    /// Returns the counter update for each descriptor that has a limit.
    pub(super) fn build_charges<'a>(
        &self,
        request: &'a RateLimitRequest,
        matched_limits: &[MatchedLimit<'a>],
    ) -> Vec<DescriptorCharge> {
        let DescriptorServiceState { options, key_format, .. } = &*self.state;
        let (domain, descriptors) = (&*request.domain, request.descriptors.iter().zip(matched_limits));
        let can_refuse = |(descriptor, matched): (&RateLimitDescriptor, &MatchedLimit<'_>)| {
            matched.quota().is_some() && !matched.is_shadow_mode() && !descriptor.is_negative_hits
        };
        let in_quota_mode = descriptors.clone().filter(|(_, matched)| matched.is_in_quota_mode(options.quota_mode));
        let quota_mode_enforcement = match in_quota_mode.clone().count() {
            _ if !in_quota_mode.clone().all(can_refuse) => LimitEnforcement::None,
            1 => LimitEnforcement::Individual,
            _ => LimitEnforcement::Joint,
        };

        let build_charge = |(descriptor, matched): (&'a RateLimitDescriptor, &MatchedLimit<'a>)| {
            let quota = matched.quota()?;
            let key = match matched {
                MatchedLimit::Rule(descriptor_match, _) => {
                    key_format.build_key(domain, descriptor_match.counter_key_pairs(), quota)
                }
                _ => key_format.build_key(domain, sent_pairs(descriptor), quota),
            };
            let amount = descriptor.hits_addend.map_or(request.hits_addend.max(1).into(), |hits| hits.value);
            let cost = Cost { amount: amount.min(MAX_LIMIT_COUNT), is_refund: descriptor.is_negative_hits };
            let enforcement = match (can_refuse((descriptor, matched)), matched.is_in_quota_mode(options.quota_mode)) {
                (false, _) => LimitEnforcement::None,
                (true, true) => quota_mode_enforcement,
                (true, false) => LimitEnforcement::Individual,
            };
            let placement =
                if quota.unit == Unit::Second { self.per_second_counter_placement } else { CounterPlacement::Home };
            Some(DescriptorCharge { key, quota, cost, enforcement, store_placement: placement })
        };
        descriptors.filter_map(build_charge).collect()
    }

    async fn handle_grpc(&self, call: &Request<RateLimitRequest>) -> Result<RateLimitResponse, Status> {
        let started = Instant::now();
        let response = self.decide(call.get_ref(), frontend::decision_deadline(call)).await;
        self.state.stats.record_call_latency(started.elapsed());
        response.map_err(|error| Status::unknown(error.to_string()))
    }
}

pub(super) fn sent_pairs(descriptor: &RateLimitDescriptor) -> impl Iterator<Item = KeyValuePair<'_>> {
    descriptor.entries.iter().map(|entry| (&*entry.key, &*entry.value))
}

pub(super) fn match_descriptor_limits<'a>(
    root: Option<&'a DescriptorLevel>,
    descriptors: &'a [RateLimitDescriptor],
) -> Vec<MatchedLimit<'a>> {
    let mut replaced = HashSet::default();
    let mut find = |descriptor: &'a RateLimitDescriptor| {
        let Some(root) = root else {
            return MatchedLimit::Nothing;
        };
        if let Some(quota) = descriptor_limit_override(descriptor) {
            return MatchedLimit::Override(quota);
        }
        let Some(descriptor_match) = root.find_match(&descriptor.entries) else {
            return MatchedLimit::Nothing;
        };
        replaced.extend(&descriptor_match.rule.replaced_rule_names);
        descriptor_match.rule.quota.map_or(MatchedLimit::Unlimited, |quota| MatchedLimit::Rule(descriptor_match, quota))
    };
    let mut matched_limits: Vec<_> = descriptors.iter().map(&mut find).collect();
    for matched in &mut matched_limits {
        if matched.rule().is_some_and(|rule| replaced.contains(&rule.name)) {
            *matched = MatchedLimit::Nothing;
        }
    }
    matched_limits
}

fn descriptor_limit_override(descriptor: &RateLimitDescriptor) -> Option<DescriptorQuota> {
    static LOG: LogThrottle = LogThrottle::every_ten_seconds();
    let limit = descriptor.limit?;
    let quota = DescriptorQuota::new(limit.requests_per_unit, limit.unit.try_into().unwrap_or_default());
    if quota.is_none()
        && let Some(suppressed) = LOG.should_log()
    {
        tracing::warn!(suppressed, "a descriptor's own `limit` has no unit, so the configured limits apply");
    }
    quota
}

#[tonic::async_trait]
impl RateLimitService for DescriptorService {
    async fn should_rate_limit(&self, call: Request<RateLimitRequest>) -> Result<Response<RateLimitResponse>, Status> {
        self.handle_grpc(&call).await.map(Response::new)
    }
}

impl DescriptorTreeCallHandler for DescriptorService {
    fn handle<'a>(&'a self, call: &'a Request<RateLimitRequest>) -> Option<RateLimitFuture<'a>> {
        self.state
            .config
            .load()
            .as_ref()?
            .has_domain(&call.get_ref().domain)
            .then(|| Box::pin(self.handle_grpc(call)) as RateLimitFuture<'a>)
    }
}
