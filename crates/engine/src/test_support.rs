//! Provides the clock and the Redis backend that the engine's unit tests share.

use std::{sync::Arc, time::Duration};

pub use crate::limit::ManualClock;
use crate::{
    limit::Time,
    store::{RedisDeployment, RedisStore, RedisStoreUser, RedisUrl},
};

/// Parses a timestamp such as `2080-01-01T00:00Z`.
pub fn parse_time(text: &str) -> Time {
    Time(text.parse::<jiff::Timestamp>().unwrap().as_microsecond().cast_unsigned())
}

impl ManualClock {
    /// Creates a clock at midnight UTC on a Monday in 2080, so that a real Redis expires no key during the test.
    pub fn new() -> Arc<Self> {
        Arc::new(Self::starting_at(parse_time("2080-01-01T00:00Z")))
    }
}

/// Returns a Redis backend with no layers, for tests of that backend. Other tests use a `StoreBuilder`.
pub fn redis_store(url: &str, key_prefix: &str, clock: &Arc<ManualClock>) -> RedisStore {
    let config = url.parse::<RedisUrl>().unwrap().into();
    RedisStore::start(
        &RedisDeployment::start(config, key_prefix, Duration::from_secs(30), Some(clock.clone()), None),
        RedisStoreUser::Worker,
    )
}
