//! Changes a balance once for each id, however often and wherever the change is repeated.
//!
//! Each id has a marker beside the balance, in the same shard. The marker is itself a balance, which never expires and
//! has room for exactly one charge. The change and that charge share a charge plan, so a store makes both or neither.

use std::{
    num::NonZeroU64,
    sync::Arc,
    time::{Duration, Instant},
};

use xxhash_rust::xxh3::xxh3_64;

use super::{
    AdminStore, Charge, ChargePlan, ChargePlanMode, CounterPlacement, CounterReading, Key, OnStoreError, RedisStore,
    StoreError, StoreStack, background_store_call_deadline, escape_name_for_key, layer::balance_transfer,
};
use crate::limit::{Algorithm, BalanceLimit, PlanId};

/// A lock outlasts its holder's deadline, after which the store charges nothing.
const LOCK_LIFETIME_MS: &str = "3000";
const LOCK_RETRY_DELAY: Duration = Duration::from_millis(10);

pub enum OnceOutcome {
    /// Holds the balance's reading after the change.
    Applied(CounterReading),
    /// The id was used before, by a change with this fingerprint.
    Repeated(NonZeroU64),
}

/// Holds one change to a balance. It goes straight to the backend, so no cache answers it and no fallback takes it.
pub struct OncePerId<'c> {
    store: Arc<dyn AdminStore>,
    redis: Option<&'c RedisStore>,
    change: Charge,
    id: &'c str,
    fingerprint: NonZeroU64,
}

impl StoreStack {
    /// The marker keeps `fingerprint`, by which a repeat is told from another change under the same id.
    pub fn once_per_id<'c>(&'c self, change: Charge, id: &'c str, fingerprint: NonZeroU64) -> OncePerId<'c> {
        let region = self.region_client.as_ref().filter(|_| change.placement == CounterPlacement::Region);
        let client = region.unwrap_or(&self.home_client);
        // Under any other setting, a reply that comes too late would have the marker refunded and the change kept.
        let change = Charge { enforced: true, on_store_error: OnStoreError::Error, ..change };
        OncePerId { store: client.store(), redis: client.redis(), change, id, fingerprint }
    }
}

impl OncePerId<'_> {
    pub async fn is_id_used(&self) -> Result<bool, StoreError> {
        let deadline = background_store_call_deadline();
        Ok(self.find_marker(&self.all_keys(deadline).await?, deadline).await?.is_some())
    }

    pub async fn apply(&self) -> Result<OnceOutcome, StoreError> {
        let deadline = background_store_call_deadline();
        let Some(redis) = self.redis.filter(|_| self.change.key.under_previous_secret().is_some()) else {
            return self.apply_unless_marked(deadline).await;
        };
        // While the secret is being replaced, instances mark an id under different keys, so they take turns.
        let hash = xxh3_64(self.id.as_bytes());
        let lock = Key::new_internal(&format!("credit:{hash:016x}"), hash.to_be_bytes()[0].into());
        while !redis.query_key("SET", &lock, &["", "NX", "PX", LOCK_LIFETIME_MS], deadline).await? {
            if Instant::now() + LOCK_RETRY_DELAY >= deadline {
                return Err(StoreError::Overloaded);
            }
            tokio::time::sleep(LOCK_RETRY_DELAY).await;
        }
        let outcome = self.apply_unless_marked(deadline).await?;
        redis.query_key::<()>("DEL", &lock, &[], deadline).await.ok();
        Ok(outcome)
    }

    async fn apply_unless_marked(&self, deadline: Instant) -> Result<OnceOutcome, StoreError> {
        if let Some(fingerprint) = self.find_marker(&self.all_keys(deadline).await?[1..], deadline).await? {
            return Ok(OnceOutcome::Repeated(fingerprint));
        }
        let charges = vec![self.change.clone(), self.marker_beside(&self.change.key)];
        match self.store.apply(&ChargePlan::from_charges(charges, ChargePlanMode::Decide), deadline).await?[..] {
            [Some(balance), Some(marker)] if marker.cost_fits => Ok(OnceOutcome::Applied(balance)),
            [_, Some(marker)] => NonZeroU64::new(marker.used).map(OnceOutcome::Repeated).ok_or(StoreError::Protocol),
            _ => Err(StoreError::Refused("it has no room for more balances and credits; raise --max-keys".into())),
        }
    }

    /// A marker stays under the key that the balance had when it was made. The current key comes first.
    async fn all_keys(&self, deadline: Instant) -> Result<Vec<Key>, StoreError> {
        match self.redis {
            Some(redis) => balance_transfer::all_keys_of(redis, &self.change.key, deadline).await,
            None => Ok(vec![self.change.key.clone()]),
        }
    }

    async fn find_marker(&self, balances: &[Key], deadline: Instant) -> Result<Option<NonZeroU64>, StoreError> {
        for balance in balances {
            let charge_plan = ChargePlan::from_charges(vec![self.marker_beside(balance)], ChargePlanMode::DryRun);
            let readings = self.store.apply(&charge_plan, deadline).await?;
            if let Some(fingerprint) = readings.iter().flatten().find_map(|marker| NonZeroU64::new(marker.used)) {
                return Ok(Some(fingerprint));
            }
        }
        Ok(None)
    }

    /// The suffix has a `#` of its own, so that a marker is not taken for a counter whose value ends with `=`.
    fn marker_beside(&self, balance: &Key) -> Charge {
        let (key, cost) =
            (balance.with_suffix(&format!("credit#{}", escape_name_for_key(self.id))), self.fingerprint.get());
        let algorithm = Algorithm::Balance(BalanceLimit { starting_amount: cost, plan: PlanId::DEFAULT });
        let Charge { on_store_error, placement, required_replicas, .. } = self.change;
        Charge {
            is_eviction_exempt: true,
            on_store_error,
            placement,
            required_replicas,
            ..Charge::new(key, algorithm, cost)
        }
    }
}
