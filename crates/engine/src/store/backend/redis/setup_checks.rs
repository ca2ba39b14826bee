//! Warns about deployment mistakes that would silently weaken the limits.

use std::time::{Duration, Instant};

use foldhash::HashSet;
use futures_util::future::join_all;

use super::{
    RedisStore, connection::cluster_named_as_server, keyspace, node_health::RedisNodeHealth, url::RedisDeploymentKind,
};
use crate::{
    log_throttle::LogThrottle,
    store::{Key, Store, background_store_call_deadline},
};

const REDIS_SETUP_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// The hashing secret's id stays in Redis long enough for other instances to see it, but expires soon after its
/// instance stops.
const SECRET_ID_LIFETIME: Duration = Duration::from_secs(3);
/// The secret-mismatch metric stays set for this many checks, because an instance often reads its own secret's id back
/// from Redis even while another instance uses a different secret.
const CHECKS_TO_CLEAR_SECRET_MISMATCH: u32 = 30;

impl RedisStore {
    /// Reports instances that share this Redis but use a different secret, since they would count one phone number
    /// under different keys. Each instance repeatedly writes its secret's id to one key and checks the previous value.
    pub async fn watch_for_secret_mismatch(self, secret_id: String, previous_secret_id: Option<String>) {
        static LOG: LogThrottle = LogThrottle::new(1, Duration::from_mins(1));
        let key = Key::new_internal("secret", 0);
        let mut checks_since_mismatch = CHECKS_TO_CLEAR_SECRET_MISMATCH;
        loop {
            // Errors are ignored here, because the batchers already report when Redis is down.
            let stored_id = self
                .get_and_set(
                    &key,
                    secret_id.as_bytes(),
                    SECRET_ID_LIFETIME,
                    Instant::now() + REDIS_SETUP_CHECK_INTERVAL,
                )
                .await
                .ok()
                .flatten();
            checks_since_mismatch = checks_since_mismatch.saturating_add(1);
            if stored_id.is_some_and(|stored_id| {
                previous_secret_id.iter().chain([&secret_id]).all(|known| stored_id != known.as_bytes())
            }) {
                checks_since_mismatch = 0;
                if LOG.should_log().is_some() {
                    tracing::error!(
                        "another instance on this Redis has a different TIDEGATE_SECRET: they count phones, emails and \
                         secrets separately, which multiplies those limits; give all instances the same secret"
                    );
                }
            }
            metrics::gauge!("tidegate_secret_mismatch")
                .set(u8::from(checks_since_mismatch < CHECKS_TO_CLEAR_SECRET_MISMATCH));
            tokio::time::sleep(REDIS_SETUP_CHECK_INTERVAL).await;
        }
    }

    /// Reports the store as down if a plain URL names one node of a Redis Cluster. Such a node answers probes and
    /// serves its own slots, so it would otherwise look healthy while most decisions fail.
    pub async fn watch_for_cluster_named_as_server(self) {
        if self.deployment.config.url.kind != RedisDeploymentKind::Single {
            return;
        }
        let mut health = RedisNodeHealth::new(format!("the Cluster of {}", self.deployment.config.url));
        let misnamed = cluster_named_as_server();
        loop {
            if self.is_sharded() {
                let keys: Vec<_> = keyspace::probe_keys().collect();
                let replies = join_all(keys.iter().map(|key| self.get(key, background_store_call_deadline()))).await;
                if replies.iter().all(Result::is_ok) {
                    return;
                }
                if replies.iter().any(|reply| reply.as_ref().err() == Some(&misnamed)) {
                    health.record(Some(&misnamed));
                }
            }
            tokio::time::sleep(REDIS_SETUP_CHECK_INTERVAL).await;
        }
    }

    /// Warns about each primary whose `maxmemory-policy` evicts keys. A primary is checked once, when it first replies.
    pub async fn watch_eviction_policy(self) {
        let (mut discovery, mut checked) = (self.deployment.topology.discovered.subscribe(), HashSet::default());
        let mut info = redis::cmd("INFO");
        info.arg("memory");
        loop {
            let slot_map = discovery.borrow_and_update().clone().and_then(Result::ok);
            for (node, slot) in slot_map.iter().flat_map(|slot_map| slot_map.primaries()) {
                if !checked.contains(node)
                    && let Ok(memory) =
                        self.query::<redis::InfoDict>(slot, &info, Instant::now() + REDIS_SETUP_CHECK_INTERVAL).await
                {
                    checked.insert(node.clone());
                    if let Some(policy) =
                        memory.get::<String>("maxmemory_policy").filter(|policy| policy != "noeviction")
                    {
                        // Balances have no expiry, so only the `allkeys` policies evict them.
                        let lost =
                            if policy.starts_with("allkeys") { "counts, bans and balances" } else { "counts and bans" };
                        tracing::warn!(
                            address = %node,
                            policy,
                            "when it is full this Redis evicts keys, which drops {lost}; set `maxmemory-policy noeviction`"
                        );
                    }
                }
            }
            tokio::time::timeout(REDIS_SETUP_CHECK_INTERVAL, discovery.changed()).await.ok();
        }
    }
}
