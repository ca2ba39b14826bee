//! Tests what each feature of a policy does, under a clock that the tests move.
//!
//! Every test runs on a store stack from [`StoreBuilder`], as the server does. The stack's background tasks are not
//! started, so that nothing happens until a test asks for it.

use std::{
    num::{NonZeroU32, NonZeroUsize},
    sync::Arc,
    time::Duration,
};

use tidegate_testkit::{cluster::RedisCluster, redis::RedisServer};

use self::fake_services::FakeServices;
use super::{AlertDispatcher, Domain, Engine, ResponseHoldLimiter};
use crate::{
    limit::{Clock, Time, ceil_seconds},
    policy::{self, Bandwidth},
    request::{Cost, Request, RequestField},
    store::{AlertOutboxes, BackendConfig, Outbox, RedisUrl, StoreBuilder, StoreStack, TimeSource},
    test_support::ManualClock,
};

/// Turns each function `NAME` into three tests, one per backend: `NAME::memory`, `NAME::redis` and `NAME::cluster`.
macro_rules! on_every_store {
    ($(async fn $name:ident($engine:ident) $body:block)*) => {$(
        mod $name {
            use super::*;

            async fn run($engine: &mut TestEngine) $body

            #[tokio::test]
            async fn memory() {
                run(&mut TestEngine::on_memory()).await;
            }

            #[tokio::test]
            async fn redis() {
                run(&mut TestEngine::on_redis()).await;
            }

            #[tokio::test]
            async fn cluster() {
                run(&mut TestEngine::on_cluster()).await;
            }

            #[tokio::test]
            async fn sharded_endpoint() {
                run(&mut TestEngine::on_sharded_endpoint()).await;
            }
        }
    )*};
}

mod alerts;
mod budgets;
mod concurrency;
mod conditions;
mod conversion;
mod data_transfer_limits;
mod fake_services;
mod identities;
mod incidents;
mod limits;
mod llm;
mod local_time;
mod matching;
mod missing_keys;
mod outages;
mod outcomes;
mod over_limit_actions;
mod pacing;
mod plans;
mod quota_alerts;
mod shared_store;
mod sms_pumping;
mod usage_reports;

/// The timeout is long, so that a busy machine does not fail a test.
const STORE_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_MEMORY_STORE_KEYS: NonZeroUsize = NonZeroUsize::new(100_000).unwrap();

/// Wraps an engine with its stores, clock and fake outside services.
struct TestEngine {
    inner: Engine,
    store_stack: Arc<StoreStack>,
    clock: Arc<ManualClock>,
    redis: Option<RedisServer>,
    services: FakeServices,
    outbox: Arc<dyn Outbox>,
    /// Unless this is set, a decision by the local fallback fails the test, because it would hide a Redis error.
    expects_outage: bool,
}

/// Holds the parts of a decision that tests compare.
#[derive(Debug, Default)]
struct TestDecision {
    /// The summary lists the verdict, and then any rule, `retry_after` and tags: `reject api 60 #bulk`.
    summary: String,
    status: u16,
    message: String,
    remaining_per_limit: Vec<u64>,
    reset_seconds_per_limit: Vec<u64>,
    ticket: Option<String>,
    delay_ms: u128,
    bandwidth: Bandwidth,
}

impl PartialEq<&str> for TestDecision {
    fn eq(&self, summary: &&str) -> bool {
        self.summary == *summary
    }
}

impl TestEngine {
    fn on_memory() -> Self {
        Self::on_memory_with_max_keys(MAX_MEMORY_STORE_KEYS)
    }

    fn on_memory_with_max_keys(max_keys: NonZeroUsize) -> Self {
        Self::build(BackendConfig::Memory, max_keys, ManualClock::new())
    }

    fn on_redis() -> Self {
        let redis = RedisServer::start();
        let connected = Self::connect(&redis.url(), None, ManualClock::new());
        Self { redis: Some(redis), ..connected }
    }

    /// Starts a Redis Cluster of one node, which is enough to reject every script whose keys span hash slots.
    fn on_cluster() -> Self {
        let mut cluster = RedisCluster::start(1, false);
        let connected = Self::connect(&cluster.url(), None, ManualClock::new());
        Self { redis: cluster.nodes.pop(), ..connected }
    }

    fn on_sharded_endpoint() -> Self {
        let redis = tidegate_testkit::managed_redis::start_sharded_endpoint();
        let connected = Self::connect(&redis.url(), None, ManualClock::new());
        Self { redis: Some(redis), ..connected }
    }

    fn connect(redis_url: &str, instances: Option<NonZeroU32>, clock: Arc<ManualClock>) -> Self {
        let connection = redis_url.parse::<RedisUrl>().unwrap().into();
        Self::build(BackendConfig::redis(connection, instances).unwrap(), MAX_MEMORY_STORE_KEYS, clock)
    }

    fn build(home: BackendConfig, max_keys: NonZeroUsize, clock: Arc<ManualClock>) -> Self {
        let builder = StoreBuilder {
            home_backend: home,
            max_keys,
            redis_key_prefix: "tg:".into(),
            redis_timeout: STORE_TIMEOUT,
            ..StoreBuilder::new(TimeSource::simulated(clock.clone()))
        };
        Self::on_store_stack(Arc::new(builder.build()), clock)
    }

    fn on_store_stack(stack: Arc<StoreStack>, clock: Arc<ManualClock>) -> Self {
        let holds = Arc::new(ResponseHoldLimiter::new(Duration::from_hours(1), 100));
        Self {
            inner: Engine {
                hold_limiter: holds,
                clock: clock.clone(),
                ..Engine::with_store(stack.connect_worker().store, STORE_TIMEOUT)
            },
            outbox: stack.open_alert_outboxes(NonZeroUsize::MIN).home,
            store_stack: stack,
            clock,
            redis: None,
            services: FakeServices::default(),
            expects_outage: false,
        }
    }

    /// Loads `yaml` as the policy of the domain `d`. A policy with no `attributes:` gets `user`, `plan` and `size`.
    fn load(&mut self, yaml: &str) {
        let indent = yaml.lines().nth(1).map_or(0, |line| line.len() - line.trim_start().len());
        let mut lines: Vec<_> = yaml.lines().map(|line| line.get(indent..).unwrap_or_default()).collect();
        lines.push("domain: d");
        if !yaml.contains("attributes:") {
            lines.push("attributes: { user: {}, plan: {}, size: {} }");
        }
        let (loaded, diagnostics) =
            policy::parse_with_providers(&lines.join("\n"), &[policy::SmsProviderType::FAKE_WEBHOOK]);
        let policy = loaded.unwrap_or_else(|| panic!("{diagnostics:#?}")).policy;
        let sink = policy.alert_webhooks.is_some().then(|| self.services.clone());
        let domain = Domain::new(policy, Arc::new(self.services.clone()), Some(Box::new(self.services.clone())));
        self.inner.domains.replace([Arc::new(domain.with_alert_sink(sink))]);
    }

    fn new_alert_dispatcher(&self) -> AlertDispatcher {
        AlertDispatcher::new(
            self.inner.clone(),
            AlertOutboxes { home: self.outbox.clone(), region: None, outage_caches: Vec::new() },
        )
    }

    /// Loads a policy with one rule, `r`, that has these limits and is keyed by `user`.
    fn load_limits(&mut self, limits: &str) {
        self.load(&format!("rules: [{{ name: r, key: [user], limits: [{limits}] }}]"));
    }

    fn advance_secs(&self, seconds: f64) {
        self.clock.set(self.clock.now() + Duration::from_secs_f64(seconds));
    }

    fn set_time(&self, now: Time) {
        self.clock.set(now);
    }

    async fn check(&self, attributes: &str) -> TestDecision {
        self.decide(request_with_attributes(attributes)).await
    }

    async fn check_with_cost(&self, attributes: &str, cost: Cost) -> TestDecision {
        self.decide(Request { descriptor_costs: [cost].into_iter().collect(), ..request_with_attributes(attributes) })
            .await
    }

    /// Makes concurrent requests, and returns how many are allowed.
    async fn count_allowed(&self, attributes: &str, requests: usize) -> usize {
        let decisions = futures_util::future::join_all((0..requests).map(|_| self.check(attributes))).await;
        decisions.iter().filter(|decision| **decision == "allow").count()
    }

    async fn decide(&self, request: Request<'_>) -> TestDecision {
        let domain = self.inner.domains.single_domain().unwrap();
        let Ok(mut decision) = self.inner.decide(&domain, &request).await else {
            return TestDecision { summary: "error".into(), ..TestDecision::default() };
        };
        let mut readings = decision.limit_statuses.iter().filter_map(|limit_status| limit_status.reading);
        assert!(self.expects_outage || !readings.any(|reading| reading.is_fallback), "Redis failed to decide");
        if let Some(hold) = decision.response_hold.take() {
            hold.wait().await;
        }
        let refusal = decision.refusal.as_ref();
        let summary_parts = [
            Some(decision.verdict().name().to_owned()),
            refusal.and_then(|refusal| Some(refusal.rule?.1.name.clone())),
            refusal.and_then(|refusal| Some(refusal.retry_after_secs?.to_string())),
        ];
        TestDecision {
            summary: summary_parts
                .into_iter()
                .flatten()
                .chain(decision.tagging_rule_names().iter().map(|tag| format!("#{tag}")))
                .collect::<Vec<_>>()
                .join(" "),
            status: decision.status(),
            message: refusal.map(|refusal| refusal.message.clone()).unwrap_or_default(),
            remaining_per_limit: decision
                .limit_statuses
                .iter()
                .filter_map(|limit_status| Some(limit_status.reading?.remaining))
                .collect(),
            reset_seconds_per_limit: decision
                .limit_statuses
                .iter()
                .filter_map(|limit_status| limit_status.time_until_reset().map(ceil_seconds))
                .collect(),
            ticket: decision.outcome_ticket.clone(),
            delay_ms: decision.delay().as_millis(),
            bandwidth: decision.bandwidth,
        }
    }
}

/// Returns a request whose caller supplies the attributes that are written as `name=value name=value …`.
fn request_with_attributes(attributes: &str) -> Request<'_> {
    Request { supplied_attributes: parse_request_fields(attributes), ..Request::default() }
}

fn parse_request_fields(pairs: &str) -> Vec<RequestField<'_>> {
    let pairs = pairs.split_whitespace().map(|pair| pair.split_once('=').unwrap());
    pairs.map(|(name, value)| RequestField::new(name.as_bytes(), value.as_bytes())).collect()
}
