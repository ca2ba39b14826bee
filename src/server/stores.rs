//! Stacks the store's layers for each worker.

use std::{
    num::NonZeroUsize,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{ServeError, Settings, store_settings::StoreSettings};
use crate::{
    codes::{MemoryVault, RedisVault, Vault},
    limit::SystemClock,
    request::Digester,
    store::{
        Access, Deployment, Fallback, Leases, Leasing, MemoryOutbox, MemoryStore, Outbox, Outboxes, RecentRefusals,
        RedisStore, Site, Split, StandIn, Store, Upkeep,
    },
};

const MIN_SECRET_BYTES: usize = 16;
const LEASE_REVIEW_INTERVAL: Duration = Duration::from_secs(1);

/// One store, as all workers share it.
struct Shared {
    /// `None` for memory.
    redis: Option<Arc<Deployment>>,
    memory: Arc<MemoryStore>,
    stand_in: Arc<StandIn>,
}

impl Shared {
    /// On the current runtime.
    fn connect(&self) -> Arc<dyn Upkeep> {
        match &self.redis {
            Some(redis) => Arc::new(RedisStore::start(redis)),
            None => self.memory.clone(),
        }
    }

    fn site(&self, primary: Arc<dyn Store>) -> Site {
        let sharded = self.redis.as_ref().is_some_and(|redis| redis.is_sharded());
        Site { store: Arc::new(Fallback { primary, stand_in: self.stand_in.clone() }), sharded }
    }
}

pub struct Stores {
    home: Shared,
    region: Option<Shared>,
    pub leases: Arc<Leases>,
    memory_vault: Arc<MemoryVault>,
    max_queued_codes: NonZeroUsize,
}

impl Stores {
    /// What runs beside the requests runs on the current runtime.
    pub fn start(settings: &StoreSettings) -> Result<Self, ServeError> {
        let (home, region) = (settings.home_access(), settings.region_access());
        let has_certificates = settings.store_ca.is_some() || settings.store_cert.is_some();
        if has_certificates && !home.iter().chain(&region).any(|access| access.url.uses_tls()) {
            return Err(ServeError::CertificatesWithoutTls);
        }
        let memory = Arc::new(MemoryStore::new(settings.max_keys, Arc::new(SystemClock)));
        let share = |access: Option<Access>, instances| {
            access.iter().try_for_each(Access::check)?;
            let redis =
                access.map(|access| Deployment::start(access, &settings.key_prefix, settings.store_timeout, None));
            let stand_in = Arc::new(StandIn::new(memory.clone(), instances, Arc::new(SystemClock)));
            Ok::<_, ServeError>(Shared { redis, memory: memory.clone(), stand_in })
        };
        let home = share(home, settings.replicas)?;
        let region_replicas = settings.region_replicas.unwrap_or(settings.replicas);
        let region = settings.region_store.as_ref().map(|_| share(region, region_replicas)).transpose()?;

        if let Some(redis) = region.as_ref().and_then(|region| region.redis.as_ref()).map(RedisStore::start) {
            tokio::spawn(async move { redis.watch_eviction().await });
        }
        let leases = Leases::new(watch_home(&home, settings));
        tokio::spawn(return_idle_leases(leases.clone()));
        let memory_vault = Arc::new(MemoryVault::new(settings.max_keys, settings.max_queued_codes));
        Ok(Self { home, region, leases, memory_vault, max_queued_codes: settings.max_queued_codes })
    }

    /// The home store, and then any region's, on the current runtime.
    pub fn for_upkeep(&self) -> Vec<Arc<dyn Upkeep>> {
        std::iter::once(&self.home).chain(&self.region).map(Shared::connect).collect()
    }

    /// The outboxes of the home store and of any region's, on the current runtime.
    pub fn outboxes(&self, max_keys: NonZeroUsize) -> Outboxes {
        let outbox = |store: &Shared| match &store.redis {
            Some(redis) => Arc::new(RedisStore::start(redis)) as Arc<dyn Outbox>,
            None => Arc::new(MemoryOutbox::new(max_keys, Arc::new(SystemClock))),
        };
        Outboxes { home: outbox(&self.home), region: self.region.as_ref().map(outbox) }
    }

    pub fn is_shared(&self) -> bool {
        self.home.redis.is_some()
    }

    /// The counters and the codes, which share connections. Their tasks run on the current runtime.
    pub fn for_worker(&self) -> (Arc<dyn Store>, Arc<dyn Vault>) {
        match self.home.redis.as_ref().map(RedisStore::start) {
            Some(redis) => {
                (self.layered(Arc::new(redis.clone())), Arc::new(RedisVault::new(redis, self.max_queued_codes)))
            }
            None => (self.layered(self.home.memory.clone()), self.memory_vault.clone()),
        }
    }

    fn layered(&self, home: Arc<dyn Store>) -> Arc<dyn Store> {
        if self.home.redis.is_none() && self.region.is_none() {
            return home;
        }
        let region = self.region.as_ref().map(|region| (region, region.connect() as Arc<dyn Store>));
        let near = region.as_ref().map_or(&home, |(_, near)| near).clone();
        let leasing = Arc::new(Leasing { leases: self.leases.clone(), home: home.clone(), near });
        let split = Split {
            home: self.home.site(home),
            region: region.map(|(region, store)| region.site(store)),
            leases: Site { sharded: true, ..self.home.site(leasing) },
        };
        Arc::new(RecentRefusals::new(split, Arc::new(SystemClock)))
    }
}

/// Warns of what would weaken the limits. Returns this thread's way to the home store.
fn watch_home(home: &Shared, settings: &StoreSettings) -> Arc<dyn Store> {
    let Some(redis) = &home.redis else {
        tracing::warn!(
            max_keys = settings.max_keys,
            "counting in memory: limits are per instance and start again at a restart; \
             share them with --store redis://HOST:PORT"
        );
        return home.memory.clone();
    };
    let secret = Settings::secret();
    if secret.is_empty() {
        tracing::warn!(
            "TIDEGATE_SECRET is not set: whoever can read Redis can work out the phone numbers and \
             emails behind its keys; give every instance the same long random one"
        );
    } else if secret.len() < MIN_SECRET_BYTES {
        tracing::warn!("TIDEGATE_SECRET is short enough to guess; make one with `openssl rand -hex 32`");
    }
    let (store, fingerprint) = (Arc::new(RedisStore::start(redis)), Digester::new(&secret).digest(b""));
    let watched = store.clone();
    tokio::spawn(async move { tokio::join!(watched.watch_secrets(fingerprint.as_ref()), watched.watch_eviction()) });
    store
}

async fn return_idle_leases(leases: Arc<Leases>) {
    loop {
        tokio::time::sleep(LEASE_REVIEW_INTERVAL).await;
        leases.return_idle(Instant::now()).await;
    }
}
