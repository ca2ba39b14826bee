//! The Redis backends of `tidegate ratelimit`: the main Redis, and an optional second Redis for per-second limits.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tidegate_engine::{
    engine::Engine,
    limit::{Algorithm, FixedWindowLimit, WindowCalendar},
    store::{
        AdminStore, BackendConfig, Charge, ChargePlan, ChargePlanMode, CounterPlacement, Key, RedisConfigError,
        RedisConnectionConfig, StoreBuilder, StoreStack, TimeSource,
    },
};

use crate::compat::RatelimitSettings;

const REDIS_PROBE_TIMEOUT: Duration = Duration::from_secs(1);
/// envoyproxy/ratelimit's metrics use these names for the main Redis and the per-second Redis.
const REDIS_POOL_METRIC_NAMES: [&str; 2] = ["redis_pool", "redis_per_second_pool"];

pub struct RedisPools {
    /// The main Redis is this stack's `home_backend`, and the Redis for per-second limits is its `region_backend`.
    stack: StoreStack,
    timeout: Duration,
}

/// Checks that each Redis can make a decision, without changing any counter.
pub struct RedisHealthProbe {
    backends: Vec<Arc<dyn AdminStore>>,
    charge_plan: Arc<ChargePlan>,
}

impl RedisPools {
    pub fn start(settings: &RatelimitSettings) -> Result<Self, RedisConfigError> {
        let backend = |connection: &RedisConnectionConfig| BackendConfig::redis(connection.clone(), None);
        let builder = StoreBuilder {
            home_backend: backend(&settings.redis)?,
            region_backend: settings.per_second_redis.as_ref().map(backend).transpose()?,
            redis_timeout: settings.redis_timeout,
            // A Redis error is passed on with no local fallback, as in envoyproxy/ratelimit, so Envoy's failure mode
            // applies.
            omits_cache_fallback_and_leases: true,
            ..StoreBuilder::new(TimeSource::System)
        };
        Ok(Self { stack: builder.build(), timeout: settings.redis_timeout })
    }

    /// Creates one worker's engine, with new connections on the current runtime.
    pub fn build_worker_engine(&self) -> Engine {
        Engine::with_store(self.stack.connect_worker().store, self.timeout)
    }

    pub fn per_second_placement(&self) -> CounterPlacement {
        if self.stack.has_region_backend() { CounterPlacement::Region } else { CounterPlacement::Home }
    }

    pub fn build_health_probe(&self, key_prefix: String) -> RedisHealthProbe {
        let never_written = Key::verbatim(key_prefix + "tidegate_probe_");
        let read = Charge::new(never_written, Algorithm::Fixed(FixedWindowLimit::new(0, WindowCalendar::Epoch(1))), 0);
        RedisHealthProbe {
            backends: self.stack.backends(),
            charge_plan: ChargePlan::from_charges(vec![read], ChargePlanMode::Decide),
        }
    }
}

impl RedisHealthProbe {
    /// Returns each Redis's name in metrics, and whether that Redis made a decision in time.
    pub async fn check_all(&self) -> Vec<(&'static str, bool)> {
        let deadline = Instant::now() + REDIS_PROBE_TIMEOUT;
        let checks = REDIS_POOL_METRIC_NAMES.into_iter().zip(&self.backends);
        let checks = checks.map(async |(name, redis)| (name, redis.apply(&self.charge_plan, deadline).await.is_ok()));
        futures_util::future::join_all(checks).await
    }
}
