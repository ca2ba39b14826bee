//! The rate-limit service for descriptor trees: each descriptor meets at most one limit.

use std::{sync::Arc, time::Instant};

use foldhash::HashSet;
use tonic::{Request, Response, Status};

use super::{
    Trees, answer,
    matching::{self, Found},
    stats::Hits,
    tally::{self, Claim, Say},
    tree::{Level, Rule},
    unit::{Quota, Unit},
};
use crate::{
    doors::{
        self, Answering, OtherDomains,
        proto::envoy::{
            extensions::common::ratelimit::v3::RateLimitDescriptor,
            service::ratelimit::v3::{
                RateLimitRequest, RateLimitResponse, rate_limit_response::Code,
                rate_limit_service_server::RateLimitService,
            },
        },
    },
    engine::{Engine, MAX_COUNTERS, StoreDown},
    limit::MAX_COUNT,
    request::Cost,
    store::Place,
    throttle::Throttle,
};

/// One worker's.
pub struct TreeDoor {
    pub engine: Engine,
    pub trees: Arc<Trees>,
    /// Where the limits of one second are counted.
    pub per_second: Place,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum CallError {
    #[error("rate limit domain must not be empty")]
    NoDomain,
    #[error("rate limit descriptor list must not be empty")]
    NoDescriptors,
    #[error("no rate limit configuration loaded")]
    NoConfiguration,
    #[error(transparent)]
    StoreDown(#[from] StoreDown),
}

/// What a descriptor meets.
pub(super) enum Applies<'a> {
    Nothing,
    Unlimited,
    Rule(Found<'a>, Quota),
    /// The descriptor's own limit.
    Override(Quota),
}

impl<'a> Applies<'a> {
    pub fn rule(&self) -> Option<&'a Rule> {
        if let Self::Rule(found, _) = self { Some(found.rule) } else { None }
    }

    pub fn quota(&self) -> Option<Quota> {
        match *self {
            Self::Rule(_, quota) | Self::Override(quota) => Some(quota),
            Self::Nothing | Self::Unlimited => None,
        }
    }

    pub fn is_shadow(&self) -> bool {
        self.rule().is_some_and(|rule| rule.shadow)
    }

    pub fn is_in_quota_mode(&self, all_are: bool) -> bool {
        !matches!(self, Self::Unlimited) && (all_are || self.rule().is_some_and(|rule| rule.quota_mode))
    }
}

impl TreeDoor {
    pub(super) async fn decide(
        &self,
        request: &RateLimitRequest,
        deadline: Option<Instant>,
    ) -> Result<RateLimitResponse, CallError> {
        let response = self.try_to_decide(request, deadline).await;
        response.inspect_err(|error| self.trees.stats.count_error(matches!(error, CallError::StoreDown(_))))
    }

    async fn try_to_decide(
        &self,
        request: &RateLimitRequest,
        deadline: Option<Instant>,
    ) -> Result<RateLimitResponse, CallError> {
        let Trees { behaviour, stats, .. } = &*self.trees;
        match (request.domain.len(), request.descriptors.len()) {
            (0, _) => return Err(CallError::NoDomain),
            (_, 0) => return Err(CallError::NoDescriptors),
            (_, ..=MAX_COUNTERS) => {}
            // An error would let the request pass.
            _ => return Ok(RateLimitResponse { overall_code: Code::OverLimit.into(), ..Default::default() }),
        }
        let forest = self.trees.forest().ok_or(CallError::NoConfiguration)?;
        let top = forest.top(&request.domain);
        if top.is_none() {
            doors::unknown_domains("rls").increment(1);
            stats.count_unknown_domain(&request.domain, request.descriptors.len());
        }
        let applying = find_limits(top, &request.descriptors);

        let (claims, hits) = self.claims(request, &applying);
        for (claim, hits) in claims.iter().zip(&hits) {
            hits.offer(claim.cost);
        }
        let tally = tally::count(&self.engine, &claims, behaviour.all_or_nothing, deadline).await?;
        let limited = applying.iter().filter(|applies| applies.quota().is_some());
        for (((claim, hits), count), applies) in claims.iter().zip(&hits).zip(&tally.counts).zip(limited) {
            hits.judge(claim, count.before, behaviour.near_ratio, applies.is_shadow());
        }
        if tally.is_refused && behaviour.shadow {
            stats.count_shadowed();
        }
        Ok(answer::response(request, &applying, &tally, behaviour))
    }

    /// A claim for each descriptor that has a limit, and the metrics that it counts in.
    fn claims<'a>(&self, request: &'a RateLimitRequest, applying: &[Applies<'a>]) -> (Vec<Claim>, Vec<Arc<Hits>>) {
        let Trees { behaviour, stats, naming, .. } = &*self.trees;
        let (domain, descriptors) = (&*request.domain, request.descriptors.iter().zip(applying));
        let can_refuse = |(descriptor, applies): (&RateLimitDescriptor, &Applies<'_>)| {
            applies.quota().is_some() && !applies.is_shadow() && !descriptor.is_negative_hits
        };
        let in_quota_mode = descriptors.clone().filter(|(_, applies)| applies.is_in_quota_mode(behaviour.quota_mode));
        let say_of_quotas = match in_quota_mode.clone().count() {
            _ if !in_quota_mode.clone().all(can_refuse) => Say::None,
            1 => Say::Alone,
            _ => Say::Together,
        };

        let claim = |(descriptor, applies): (&'a RateLimitDescriptor, &Applies<'a>)| {
            let quota = applies.quota()?;
            let sent = || descriptor.entries.iter().map(|entry| (&*entry.key, &*entry.value));
            let (key, hits) = match applies {
                Applies::Rule(found, _) => (naming.key(domain, found.counted(), quota), stats.of_rule(found, domain)),
                _ => (
                    naming.key(domain, sent(), quota),
                    stats.of_override(&matching::path(domain, sent(), false), domain),
                ),
            };
            let amount = descriptor.hits_addend.map_or(request.hits_addend.max(1).into(), |hits| hits.value);
            let cost = Cost { amount: amount.min(MAX_COUNT), negative: descriptor.is_negative_hits };
            let say = match (can_refuse((descriptor, applies)), applies.is_in_quota_mode(behaviour.quota_mode)) {
                (false, _) => Say::None,
                (true, true) => say_of_quotas,
                (true, false) => Say::Alone,
            };
            let place = if quota.unit == Unit::Second { self.per_second } else { Place::Home };
            Some((Claim { key, quota, cost, say, place }, hits))
        };
        descriptors.filter_map(claim).unzip()
    }

    async fn answer(&self, call: &Request<RateLimitRequest>) -> Result<RateLimitResponse, Status> {
        let started = Instant::now();
        let response = self.decide(call.get_ref(), doors::deadline(call)).await;
        self.trees.stats.count_call(started.elapsed());
        response.map_err(|error| Status::unknown(error.to_string()))
    }
}

fn find_limits<'a>(top: Option<&'a Level>, descriptors: &'a [RateLimitDescriptor]) -> Vec<Applies<'a>> {
    let mut replaced = HashSet::default();
    let mut find = |descriptor: &'a RateLimitDescriptor| {
        let Some(top) = top else {
            return Applies::Nothing;
        };
        if let Some(quota) = own_limit(descriptor) {
            return Applies::Override(quota);
        }
        let Some(found) = top.find(&descriptor.entries) else {
            return Applies::Nothing;
        };
        replaced.extend(&found.rule.replaces);
        found.rule.quota.map_or(Applies::Unlimited, |quota| Applies::Rule(found, quota))
    };
    let mut applying: Vec<_> = descriptors.iter().map(&mut find).collect();
    for applies in &mut applying {
        if applies.rule().is_some_and(|rule| replaced.contains(&rule.name)) {
            *applies = Applies::Nothing;
        }
    }
    applying
}

fn own_limit(descriptor: &RateLimitDescriptor) -> Option<Quota> {
    static LOG: Throttle = Throttle::occasional();
    let limit = descriptor.limit?;
    let quota = Quota::new(limit.requests_per_unit, limit.unit.try_into().unwrap_or_default());
    if quota.is_none()
        && let Some(suppressed) = LOG.admit()
    {
        tracing::warn!(suppressed, "a descriptor's own `limit` has no unit, so the configured limits apply");
    }
    quota
}

#[tonic::async_trait]
impl RateLimitService for TreeDoor {
    async fn should_rate_limit(&self, call: Request<RateLimitRequest>) -> Result<Response<RateLimitResponse>, Status> {
        self.answer(&call).await.map(Response::new)
    }
}

impl OtherDomains for TreeDoor {
    fn answer<'a>(&'a self, call: &'a Request<RateLimitRequest>) -> Option<Answering<'a>> {
        self.trees
            .forest
            .load()
            .as_ref()?
            .has(&call.get_ref().domain)
            .then(|| Box::pin(self.answer(call)) as Answering<'a>)
    }
}
