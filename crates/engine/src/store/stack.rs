//! A running store stack: the state that all workers share, each worker's connections, and the background tasks.

use std::{num::NonZeroUsize, sync::Arc, time::Duration};

use futures_util::future::try_join_all;
use tokio::sync::{mpsc, watch};

use super::{
    AdminStore, AlertOutboxes, Charge, ChargePlan, ChargePlanMode, CounterReading, Key, LeaseReport, MemoryStore,
    OutageCache, OutageCacheSync, Outbox, RedisDeployment, RedisStore, RedisStoreUser, RelayedOutcome, Store,
    StoreBuilder, StoreError,
    backend::{memory::outbox::MemoryOutbox, redis::value_encoding},
    background_store_call_deadline,
    layer::lease::QuotaLeaseManager,
};
use crate::{
    limit::{Counter, TimeWindow},
    request::KeyedHasher,
};

const IDLE_LEASE_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// A starting instance waits at most this long to learn the number of instances and the active bans.
const STARTUP_CACHE_SYNC_TIMEOUT: Duration = Duration::from_secs(1);
/// A stopping instance tries for this long to write back the requests that it admitted while Redis was down.
const SHUTDOWN_WRITE_BACK_TIMEOUT: Duration = Duration::from_secs(3);

/// Holds the state of one backend that all workers share.
pub(super) enum BackendSharedByWorkers {
    Memory(Arc<MemoryStore>),
    Redis { deployment: Arc<RedisDeployment>, cache: Option<Arc<OutageCache>> },
}

/// Connects one Tokio runtime to one backend.
pub(super) enum BackendClient {
    Memory(Arc<MemoryStore>),
    Redis { redis: RedisStore, cache: Option<Arc<OutageCache>> },
}

impl BackendSharedByWorkers {
    /// Opens new connections, whose tasks run on the current runtime.
    pub fn connect(&self, user: RedisStoreUser) -> BackendClient {
        match self {
            Self::Memory(memory) => BackendClient::Memory(memory.clone()),
            Self::Redis { deployment, cache } => {
                BackendClient::Redis { redis: RedisStore::start(deployment, user), cache: cache.clone() }
            }
        }
    }
}

impl BackendClient {
    pub fn store(&self) -> Arc<dyn AdminStore> {
        match self {
            Self::Memory(memory) => memory.clone(),
            Self::Redis { redis, .. } => Arc::new(redis.clone()),
        }
    }

    pub fn redis(&self) -> Option<&RedisStore> {
        if let Self::Redis { redis, .. } = self { Some(redis) } else { None }
    }
}

/// Gives one worker its own connections to the backends.
pub struct WorkerStoreConnections {
    /// The engine sends its charge plans to this store, which is the top layer.
    pub store: Arc<dyn Store>,
    /// If the home backend is Redis, other data can share the worker's connections through this client.
    pub home_redis: Option<RedisStore>,
}

/// Holds the backends of one instance, and the state that their layers share. [`StoreBuilder::build`] creates it.
pub struct StoreStack {
    pub(super) builder: StoreBuilder,
    pub(super) home_backend: BackendSharedByWorkers,
    pub(super) region_backend: Option<BackendSharedByWorkers>,
    /// Background tasks and admin calls use `home_client` and `region_client`, which belong to no worker.
    pub(super) home_client: BackendClient,
    pub(super) region_client: Option<BackendClient>,
    pub(super) leases: Arc<QuotaLeaseManager>,
    /// The value becomes true at shutdown. Each [`OutageCacheSync`] task holds a receiver until it has finished.
    pub(super) stopping: watch::Sender<bool>,
}

impl StoreStack {
    /// Opens new connections on the current runtime, and stacks the layers over them.
    pub fn connect_worker(&self) -> WorkerStoreConnections {
        let connect = |backend: &BackendSharedByWorkers| backend.connect(RedisStoreUser::Worker);
        let (home, region) = (connect(&self.home_backend), self.region_backend.as_ref().map(connect));
        let store = self.builder.stack_layers(&home, region.as_ref(), &self.leases);
        WorkerStoreConnections { store, home_redis: home.redis().cloned() }
    }

    /// Opens an alert outbox for each backend, on the current runtime. Each call creates new memory outboxes.
    pub fn open_alert_outboxes(&self, max_keys: NonZeroUsize) -> AlertOutboxes {
        let outbox = |backend: &BackendSharedByWorkers| match backend.connect(RedisStoreUser::Background) {
            BackendClient::Redis { redis, .. } => Arc::new(redis) as Arc<dyn Outbox>,
            BackendClient::Memory(_) => Arc::new(MemoryOutbox::new(max_keys, self.builder.time_source.clock())),
        };
        let caches = self.clients().filter_map(|client| match client {
            BackendClient::Redis { cache, .. } => cache.clone(),
            BackendClient::Memory(_) => None,
        });
        AlertOutboxes {
            home: outbox(&self.home_backend),
            region: self.region_backend.as_ref().map(outbox),
            outage_caches: caches.collect(),
        }
    }

    /// Returns the backends without their layers: the home backend first, and then the region's if there is one.
    pub fn backends(&self) -> Vec<Arc<dyn AdminStore>> {
        self.clients().map(BackendClient::store).collect()
    }

    /// Returns whether the home backend is Redis, so that other instances can see the same counters.
    pub fn is_shared_between_instances(&self) -> bool {
        self.home_client.redis().is_some()
    }

    /// Returns the client of the home Redis that belongs to no worker.
    pub fn home_redis(&self) -> Option<RedisStore> {
        self.home_client.redis().cloned()
    }

    /// Opens new connections to the home Redis on the current runtime, for a thread that serves no requests.
    pub fn connect_home_redis(&self) -> Option<RedisStore> {
        self.home_backend.connect(RedisStoreUser::Background).redis().cloned()
    }

    /// Returns how many instances the home Redis counted at the last heartbeat, whatever `--replicas` says.
    pub fn instances_counted_by_home_store(&self) -> u32 {
        match &self.home_client {
            BackendClient::Redis { cache: Some(cache), .. } => cache.instances_counted_by_redis(),
            _ => 1,
        }
    }

    /// Describes this instance's lease on each counter. Each comes with a fresh reading and its window.
    pub async fn lease_reports(&self, counters: Vec<(&Key, CounterReading, TimeWindow)>) -> Vec<LeaseReport> {
        self.leases.reports(counters).await
    }

    /// Returns the counts of fixed windows from one of [`Self::backends`]. Unlike a charge plan, this leaves the outage
    /// cache alone, so reading every counter does not push out those that the instance needs.
    pub async fn peek_counts(&self, backend: usize, charges: Vec<Charge>) -> Result<Vec<u64>, StoreError> {
        let Some(client) = self.clients().nth(backend).filter(|_| !charges.is_empty()) else { return Ok(Vec::new()) };
        let deadline = background_store_call_deadline();
        let Some(redis) = client.redis() else {
            let charge_plan = ChargePlan::from_charges(charges, ChargePlanMode::DryRun);
            let readings = client.store().apply(&charge_plan, deadline).await?;
            return Ok(readings.iter().map(|reading| reading.map_or(0, |reading| reading.used)).collect());
        };
        let now = redis.current_time().await?;
        let counts = charges.iter().map(|charge| async move {
            let key = charge.key.with_window_start_suffix(charge.algorithm.window(now));
            // `MGET` takes a key of another type for a missing one, where `GET` would fail.
            let (count,): (Option<Vec<u8>>,) = redis.query_key("MGET", &key, &[], deadline).await?;
            let state = value_encoding::decode_counter(&charge.algorithm, count.as_deref());
            Ok(state
                .and_then(|state| Counter::from_state(&charge.algorithm, &state, now))
                .map_or(0, |counter| counter.used()))
        });
        try_join_all(counts).await
    }

    pub fn has_region_backend(&self) -> bool {
        self.region_backend.is_some()
    }

    pub fn has_redis(&self) -> bool {
        self.clients().any(|client| client.redis().is_some())
    }

    /// Tells the stack that a policy can ban, so that it loads the active bans from Redis for use in an outage.
    pub fn enable_ban_sync(&self) {
        for client in self.clients() {
            if let BackendClient::Redis { cache: Some(cache), .. } = client {
                cache.enable_ban_sync();
            }
        }
    }

    /// Starts the background tasks, and waits briefly to learn the number of instances and the active bans.
    ///
    /// The other instances count this instance from now on, so call this only once startup can no longer fail.
    /// `relayed_outcomes` receives the relayed outcomes that this instance should settle.
    pub async fn start_background_tasks(&self, relayed_outcomes: mpsc::Sender<RelayedOutcome>) {
        tokio::spawn(return_idle_leases(self.leases.clone()));
        let starting = watch::Sender::new(());
        for sync in self.new_outage_cache_syncs(&relayed_outcomes) {
            tokio::spawn(sync.run(starting.subscribe(), self.stopping.subscribe()));
        }
        for redis in self.clients().filter_map(BackendClient::redis) {
            tokio::spawn(redis.clone().watch_eviction_policy());
            tokio::spawn(redis.clone().watch_for_cluster_named_as_server());
        }
        if let Some(redis) = self.home_client.redis() {
            let hasher = &self.builder.hasher;
            let previous_id = hasher.previous_secret_hasher().map(KeyedHasher::secret_id);
            tokio::spawn(redis.clone().watch_for_secret_mismatch(hasher.secret_id(), previous_id));
        }
        tokio::time::timeout(STARTUP_CACHE_SYNC_TIMEOUT, starting.closed()).await.ok();
    }

    /// Waits for the lease refills that are under way. Each runs on a worker's runtime, which must outlive it.
    pub async fn await_lease_refills(&self) {
        self.leases.await_refills().await;
    }

    /// Returns the unspent leases, and writes back the counts that Redis lacks. Nothing may be charged afterwards.
    pub async fn shut_down(&self) {
        self.stopping.send_replace(true);
        let write_back = tokio::time::timeout(SHUTDOWN_WRITE_BACK_TIMEOUT, self.stopping.closed());
        _ = tokio::join!(self.leases.return_all(), write_back);
    }

    /// Creates, but does not start, the task that synchronizes each Redis backend with its outage cache.
    pub(crate) fn new_outage_cache_syncs(
        &self,
        relayed_outcomes: &mpsc::Sender<RelayedOutcome>,
    ) -> Vec<OutageCacheSync> {
        let syncs = self.clients().zip(["home", "region"]).filter_map(|(client, store_label)| {
            let BackendClient::Redis { redis, cache: Some(cache) } = client else { return None };
            Some(OutageCacheSync::new(cache.clone(), redis.clone(), store_label, relayed_outcomes.clone()))
        });
        syncs.collect()
    }

    fn clients(&self) -> impl Iterator<Item = &BackendClient> {
        std::iter::once(&self.home_client).chain(&self.region_client)
    }
}

async fn return_idle_leases(leases: Arc<QuotaLeaseManager>) {
    loop {
        tokio::time::sleep(IDLE_LEASE_CHECK_INTERVAL).await;
        leases.return_idle().await;
    }
}
