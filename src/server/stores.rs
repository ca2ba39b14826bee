//! Stacks the store's layers for each worker.

use std::sync::Arc;

use tokio::runtime::Runtime;

use super::{Settings, StoreUrl};
use crate::{
    limit::SystemClock,
    request::Digester,
    store::{Fallback, MemoryStore, RecentRefusals, RedisSettings, RedisStore, Store, watch_secrets},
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
                let redis =
                    RedisSettings { server: server.clone(), key_prefix: settings.key_prefix.clone(), clock: None };
                let secret = Settings::secret();
                if secret.is_empty() {
                    tracing::warn!(
                        "TIDEGATE_SECRET is not set: whoever can read Redis can work out the phone numbers and \
                         emails behind its keys; give every instance the same long random one"
                    );
                }
                tokio::spawn(watch_secrets(redis.clone(), Digester::new(&secret).digest(b"").as_ref().into()));
                Some(redis)
            }
        };
        Self { memory: Arc::new(MemoryStore::new(settings.max_keys, Arc::new(SystemClock))), redis }
    }

    pub fn for_worker(&self, runtime: &Runtime) -> Arc<dyn Store> {
        let _on_the_worker = runtime.enter();
        match self.redis.clone() {
            None => self.memory.clone(),
            Some(redis) => {
                let shared = RecentRefusals::new(RedisStore::start(redis), Arc::new(SystemClock));
                Arc::new(Fallback::new(shared, self.memory.clone()))
            }
        }
    }
}
