//! Stores the overrides that operators set at run time: client blocks and budget ceilings. They live in the store that
//! all regions share. Each instance polls them into a local cache, so no request waits to read them.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use tidegate_engine::{
    engine::{BlockCondition, Domains, NewDigestsByOldDigest, OperatorOverrides},
    limit::{Time, WaitTime},
    store::{AdminStore, StoreError},
};
use tokio::sync::{Mutex, MutexGuard};

use super::AdminError;

const OVERRIDE_POLL_INTERVAL: Duration = Duration::from_millis(250);
/// The number of overrides is limited because every instance reads all overrides after each change. Longer block lists
/// belong in the policy.
const MAX_OPERATOR_OVERRIDES: usize = 10_000;

/// Describes one block or budget ceiling. Overrides are stored as JSON, so the serialized names must not change.
#[derive(Clone, Serialize, Deserialize)]
pub struct BlockOrBudgetOverride {
    pub domain: String,
    pub target: OverriddenClientOrBudget,
    /// The label describes the target to operators, with private values masked.
    #[serde(rename = "shown")]
    pub label: String,
    /// If several overrides have the same target, the one that was created last wins.
    #[serde(rename = "given")]
    pub created_at_micros: u64,
    #[serde(rename = "until")]
    pub ends_at_micros: Option<u64>,
    /// A budget's ceiling is in millionths of a currency unit. A block has no ceiling.
    pub ceiling: Option<u64>,
    /// Identifies the secret that the blocked client's attribute values were hashed with, if that secret is known.
    #[serde(rename = "secret", default, skip_serializing_if = "Option::is_none")]
    pub secret_id: Option<String>,
}

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OverriddenClientOrBudget {
    /// Matches a client by IP network and by other attributes. `digests` holds sorted pairs of an attribute's name and
    /// the keyed hash of its value.
    Client { network: Option<String>, digests: Vec<(String, String)> },
    /// Identifies a budget by the prefix that the store keys of its counters share.
    Budget(String),
}

/// Writes overrides to the store, and keeps the engine's copy of the overrides up to date.
pub struct OperatorOverrideSync {
    store: Arc<dyn AdminStore>,
    domains: Arc<Domains>,
    cache: Mutex<OperatorOverrideCache>,
    hashing_secret_id: String,
    digests_under_new_secret: NewDigestsByOldDigest,
}

struct OperatorOverrideCache {
    override_list_version: Option<String>,
    /// Each override is paired with its id, oldest first. The list may include expired overrides.
    overrides: Vec<(String, BlockOrBudgetOverride)>,
    /// Pairs a reading of the store's clock with the local instant of that reading, to estimate the store's time later.
    store_clock_reading: (Time, Instant),
    next_expiry_micros: Option<u64>,
}

impl OperatorOverrideSync {
    pub fn new(store: Arc<dyn AdminStore>, domains: Arc<Domains>, secret_id: String) -> Arc<Self> {
        let cache = OperatorOverrideCache {
            override_list_version: None,
            overrides: Vec::new(),
            store_clock_reading: (Time(0), Instant::now()),
            next_expiry_micros: None,
        };
        Arc::new(Self {
            store,
            domains,
            cache: Mutex::new(cache),
            hashing_secret_id: secret_id,
            digests_under_new_secret: NewDigestsByOldDigest::default(),
        })
    }

    /// Polls the store once, and then keeps polling in a background task. While the store is down, the cached overrides
    /// still apply.
    pub async fn start_polling(self: &Arc<Self>, first_poll_timeout: Duration) {
        tokio::time::timeout(first_poll_timeout, self.poll()).await.ok();
        let sync = self.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(OVERRIDE_POLL_INTERVAL).await;
                sync.poll().await;
                sync.migrate_blocks_to_current_secret().await;
            }
        });
    }

    /// Returns each unexpired override with its id and its remaining time.
    pub(super) async fn active_overrides(&self) -> Vec<(String, BlockOrBudgetOverride, WaitTime)> {
        let cache = self.cache.lock().await;
        let time_left = |entry: &BlockOrBudgetOverride| {
            entry.ends_at_micros.map_or(WaitTime::Never, |ends_at_micros| {
                WaitTime::For(Time(ends_at_micros).duration_since(cache.estimated_store_time()))
            })
        };
        cache.active_overrides().map(|(id, entry)| (id.clone(), entry.clone(), time_left(entry))).collect()
    }

    /// Stores an override, replacing any other with the same target. `build_override` receives the store's current
    /// time.
    pub(super) async fn set(
        &self,
        build_override: impl FnOnce(Time) -> BlockOrBudgetOverride,
    ) -> Result<(), AdminError> {
        let entry = build_override(self.store.current_time().await?);
        let should_remove =
            |_: &str, old: &BlockOrBudgetOverride| (&old.domain, &old.target) == (&entry.domain, &entry.target);
        self.add_and_remove_overrides(&mut *self.refreshed_cache().await?, Some(&entry), should_remove).await.map(drop)
    }

    /// Removes the overrides that `should_remove` selects, and returns true if any of them had not yet expired.
    pub(super) async fn remove(
        &self,
        should_remove: impl Fn(&str, &BlockOrBudgetOverride) -> bool,
    ) -> Result<bool, AdminError> {
        self.add_and_remove_overrides(&mut *self.refreshed_cache().await?, None, should_remove).await
    }

    /// Returns the store key prefix of each budget whose ceiling an operator has overridden.
    pub async fn overridden_budget_prefixes(store: &dyn AdminStore) -> Result<Vec<String>, StoreError> {
        let overrides = store
            .list_overrides()
            .await?
            .into_iter()
            .filter_map(|(_, text)| serde_json::from_str::<BlockOrBudgetOverride>(&text).ok());
        Ok(overrides
            .filter_map(|entry| {
                if let OverriddenClientOrBudget::Budget(counter_prefix) = entry.target {
                    Some(counter_prefix)
                } else {
                    None
                }
            })
            .collect())
    }

    async fn refreshed_cache(&self) -> Result<MutexGuard<'_, OperatorOverrideCache>, StoreError> {
        let mut cache = self.cache.lock().await;
        self.reload(&mut cache).await?;
        Ok(cache)
    }

    async fn add_and_remove_overrides(
        &self,
        cache: &mut OperatorOverrideCache,
        new: Option<&BlockOrBudgetOverride>,
        should_remove: impl Fn(&str, &BlockOrBudgetOverride) -> bool,
    ) -> Result<bool, AdminError> {
        let was_active = cache.active_overrides().any(|(id, entry)| should_remove(id, entry));
        let removed_ids = cache
            .overrides
            .iter()
            .filter(|(id, entry)| should_remove(id, entry) || entry.has_ended(cache.estimated_store_time()));
        let removed_ids: Vec<_> = removed_ids.map(|(id, _)| id.clone()).collect();
        if new.is_some() && cache.overrides.len() - removed_ids.len() >= MAX_OPERATOR_OVERRIDES {
            return Err(AdminError::BadRequest(format!(
                "{MAX_OPERATOR_OVERRIDES} blocks stand already; put long lists in the policy's `block`"
            )));
        }
        let id = format!("{:016x}", getrandom::u64().unwrap_or(cache.estimated_store_time().0));
        let entry = new.map(|entry| (id.clone(), serde_json::to_string(entry).unwrap_or_default()));
        self.store.change_overrides(entry.as_ref(), &removed_ids, &id).await?;
        self.reload(cache).await?;
        Ok(was_active)
    }

    async fn poll(&self) {
        // A failed poll is not logged here, because the store itself reports an outage.
        let version = self.store.overrides_version().await;
        let mut cache = self.cache.lock().await;
        if version.is_ok_and(|version| version != cache.override_list_version) && self.reload(&mut cache).await.is_ok()
        {
            tracing::info!(
                orders = cache.active_overrides().count(),
                "the operators' blocks and ceilings have changed"
            );
        } else if cache.next_expiry_micros.is_some_and(|end| end <= cache.estimated_store_time().0) {
            self.publish_to_engine(&mut cache);
        }
    }

    /// During a secret rotation, rewrites the blocks of recently seen clients with digests from the current secret. A
    /// rewrite that fails is retried after the client's next request.
    async fn migrate_blocks_to_current_secret(&self) {
        let new_digests = std::mem::take(&mut *self.digests_under_new_secret.lock());
        if new_digests.is_empty() {
            return;
        }
        let Ok(mut cache) = self.refreshed_cache().await else {
            return;
        };
        for (id, entry) in cache.active_overrides().cloned().collect::<Vec<_>>() {
            let OverriddenClientOrBudget::Client { network, digests } = &entry.target else {
                continue;
            };
            let migrated =
                digests.iter().map(|(attribute, old)| Some((attribute.clone(), new_digests.get(old)?.clone())));
            if let Some(digests) = migrated.collect::<Option<Vec<_>>>().filter(|digests| !digests.is_empty()) {
                let target = OverriddenClientOrBudget::Client { network: network.clone(), digests };
                let new = BlockOrBudgetOverride { target, secret_id: Some(self.hashing_secret_id.clone()), ..entry };
                self.add_and_remove_overrides(&mut cache, Some(&new), |other_id, _| other_id == id).await.ok();
            }
        }
    }

    async fn reload(&self, cache: &mut OperatorOverrideCache) -> Result<(), StoreError> {
        // The version is read before the list, so that the next poll notices a change made between the two reads.
        let (version, entries, time) = (
            self.store.overrides_version().await?,
            self.store.list_overrides().await?,
            self.store.current_time().await?,
        );
        cache.overrides =
            entries.into_iter().filter_map(|(id, text)| Some((id, serde_json::from_str(&text).ok()?))).collect();
        cache.overrides.sort_by_key(|(_, entry)| entry.created_at_micros);
        (cache.override_list_version, cache.store_clock_reading) = (version, (time, Instant::now()));
        self.publish_to_engine(cache);
        Ok(())
    }

    fn publish_to_engine(&self, cache: &mut OperatorOverrideCache) {
        let mut by_domain = HashMap::<_, (Vec<_>, HashMap<_, _>)>::default();
        for (_, entry) in cache.active_overrides() {
            let (blocks, ceilings) = by_domain.entry(entry.domain.clone()).or_default();
            blocks.extend(entry.block_conditions());
            if let OverriddenClientOrBudget::Budget(counter_prefix) = &entry.target {
                ceilings.extend(entry.ceiling.map(|ceiling| (counter_prefix.clone(), ceiling)));
            }
        }
        let overrides = by_domain.into_iter().map(|(domain, (blocks, ceilings))| {
            (domain, OperatorOverrides::new(blocks, ceilings, self.digests_under_new_secret.clone()))
        });
        self.domains.replace_overrides(overrides.collect());
        cache.next_expiry_micros = cache.active_overrides().filter_map(|(_, entry)| entry.ends_at_micros).min();
    }
}

impl BlockOrBudgetOverride {
    /// Returns what a request must have for this block to refuse it, or `None` if the override is not a block.
    pub(super) fn block_conditions(&self) -> Option<Vec<BlockCondition>> {
        let OverriddenClientOrBudget::Client { network, digests } = &self.target else {
            return None;
        };
        let digests = digests.iter().cloned().map(|(attribute, digest)| BlockCondition::Digest { attribute, digest });
        Some(digests.chain(network.iter().flat_map(|network| network.parse()).map(BlockCondition::Network)).collect())
    }

    fn has_ended(&self, now: Time) -> bool {
        self.ends_at_micros.is_some_and(|ends_at_micros| ends_at_micros <= now.0)
    }
}

impl OperatorOverrideCache {
    fn estimated_store_time(&self) -> Time {
        self.store_clock_reading.0 + self.store_clock_reading.1.elapsed()
    }

    fn active_overrides(&self) -> impl Iterator<Item = &(String, BlockOrBudgetOverride)> {
        let now = self.estimated_store_time();
        self.overrides.iter().filter(move |(_, entry)| !entry.has_ended(now))
    }
}
