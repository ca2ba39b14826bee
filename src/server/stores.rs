//! Stacks the store's layers for each worker.

use std::sync::Arc;

use tokio::runtime::Runtime;

use super::{Settings, StoreUrl};
use crate::{
    limit::SystemClock,
    store::{Fallback, MemoryStore, RecentRefusals, RedisSettings, RedisStore, Store},
};

pub struct Stores {
    /// All workers share it, whether it is the store or stands in for Redis.
    memory: Arc<MemoryStore>,
    redis: Option<RedisSettings>,
}

impl Stores {
    pub fn new(settings: &Settings) -> Self {
        let redis = match &settings.store {
            StoreUrl::Memory => {
                tracing::warn!(
                    max_keys = settings.max_keys,
                    "counting in memory: limits are per instance and start again at a restart; \
                     share them with --store redis://HOST:PORT"
                );
                None
            }
            StoreUrl::Redis(server) => {
                Some(RedisSettings { server: server.clone(), key_prefix: settings.key_prefix.clone(), clock: None })
            }
        };
        Self { memory: Arc::new(MemoryStore::new(settings.max_keys, Arc::new(SystemClock))), redis }
    }

    pub fn for_worker(&self, runtime: &Runtime) -> Box<dyn Store> {
        let _on_the_worker = runtime.enter();
        match self.redis.clone() {
            None => Box::new(self.memory.clone()),
            Some(redis) => {
                let shared = RecentRefusals::new(RedisStore::start(redis), Arc::new(SystemClock));
                Box::new(Fallback::new(shared, self.memory.clone()))
            }
        }
    }
}
