//! Stores the amounts that operators set for single keys. An instance copies only each one's id, amount and end, and
//! reads the rest from the store when an operator asks.

use std::{iter, ops::Range, sync::Arc};

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tidegate_engine::{
    engine::Domains,
    limit::Time,
    policy::{KeyAmount, KeyAmountId, KeyAmounts},
    store::{Key, OverrideChange, OverrideList, OverridePage, StoreError},
};

use super::{
    OperatorOverrideSync,
    follower::{OverrideCopy, StoredOverride},
};

const LIST: OverrideList = OverrideList::KeyAmounts;

/// Describes the amount that one counter has in place of its limit's.
#[derive(Clone, Serialize, Deserialize)]
pub struct KeyOverride {
    /// The counter's name, which has a private value only as its digest.
    pub counter: String,
    /// A budget's amount is in millionths.
    pub amount: u64,
    #[serde(rename = "money", default, skip_serializing_if = "std::ops::Not::not")]
    pub is_money: bool,
    #[serde(rename = "until", skip_serializing_if = "Option::is_none")]
    pub ends_at_micros: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// Shows the key's values with the private ones masked. It is `None` unless the counter's name has a digest.
    #[serde(rename = "shown", skip_serializing_if = "Option::is_none")]
    pub masked_key: Option<String>,
    /// Identifies the secret that made the digests in the counter's name, if it has any.
    #[serde(rename = "secret", skip_serializing_if = "Option::is_none")]
    pub secret_id: Option<String>,
}

impl StoredOverride for KeyOverride {
    fn ends_at(&self) -> Time {
        self.ends_at_micros.map_or(Time::NEVER, Time)
    }
}

/// Returns the ids under which a counter's override may be stored, that under the current secret first.
fn ids_of(key: &Key) -> impl Iterator<Item = String> {
    iter::once(key).chain(key.under_previous_secret()).map(|key| KeyAmountId::of(key).to_string())
}

impl OperatorOverrideSync {
    pub(in crate::admin) async fn read_key_override(&self, key: &Key) -> Result<Option<KeyOverride>, StoreError> {
        for id in ids_of(key) {
            let text = self.amounts.store.read_override(LIST, &id).await?;
            if let Some(entry) = text.and_then(|text| self.amounts.parse_if_in_force(&text)) {
                return Ok(Some(entry));
            }
        }
        Ok(None)
    }

    /// Returns the overrides in force in the page that starts at a bucket, and the bucket at which the next one starts.
    pub(in crate::admin) async fn key_overrides_from(
        &self,
        first_bucket: usize,
    ) -> Result<(Vec<KeyOverride>, Option<usize>), StoreError> {
        let OverridePage { buckets, entries } = self.amounts.store.read_overrides(LIST, first_bucket).await?;
        let entries = entries.into_iter().filter_map(|(_, text)| self.amounts.parse_if_in_force(&text));
        Ok((entries.collect(), Some(buckets.end).filter(|&next| next < LIST.bucket_count())))
    }

    /// Stores a counter's override, and returns the one that it replaces.
    pub(in crate::admin) async fn set_key_override(
        &self,
        key: &Key,
        entry: &KeyOverride,
    ) -> Result<Option<KeyOverride>, StoreError> {
        let mut ids = ids_of(key);
        let set = ids.next().map(|id| entry.to_change(id));
        Ok(self.change_amounts(set.into_iter().chain(ids.map(OverrideChange::remove))).await?.into_iter().next())
    }

    /// Removes the overrides of these counters, and returns those that were in force.
    pub(in crate::admin) async fn clear_key_overrides(&self, keys: &[&Key]) -> Result<Vec<KeyOverride>, StoreError> {
        self.change_amounts(keys.iter().copied().flat_map(ids_of).map(OverrideChange::remove)).await
    }

    pub(in crate::admin) async fn remove_key_override(
        &self,
        id: KeyAmountId,
    ) -> Result<Option<KeyOverride>, StoreError> {
        Ok(self.change_amounts([OverrideChange::remove(id.to_string())]).await?.pop())
    }

    fn change_amounts(
        &self,
        changes: impl IntoIterator<Item = OverrideChange>,
    ) -> impl Future<Output = Result<Vec<KeyOverride>, StoreError>> {
        let changes = Vec::from_iter(changes);
        async move { Ok(self.amounts.change(&changes).await?.into_iter().flatten().flatten().collect()) }
    }

    /// During a secret rotation, moves the overrides of recently seen clients to their keys under the current secret. A
    /// move that fails is retried after the client's next request.
    pub(super) async fn migrate_amounts_to_current_secret(&self) {
        join_all(self.domains.overrides.take_rotated_keys().iter().map(|key| self.migrate_amount(key))).await;
    }

    async fn migrate_amount(&self, key: &Key) -> Option<()> {
        let [new_id, old_id] = ids_of(key).collect::<Vec<_>>().try_into().ok()?;
        let old_text = self.amounts.store.read_override(LIST, &old_id).await.ok()??;
        let (counter, secret_id) = (key.name().into(), Some(self.hashing_secret_id.clone()));
        let moved = KeyOverride { counter, secret_id, ..KeyOverride::parse(&old_text)? };
        // Setting or clearing the override removes the old entry, so its text shows that neither has happened since.
        let changes = [moved.to_change(new_id), OverrideChange::remove(old_id).if_text_is(old_text)];
        self.amounts.change(&changes).await.ok().map(drop)
    }
}

pub(super) struct KeyAmountsCopy(pub Arc<Domains>);

impl KeyAmountsCopy {
    pub fn table(&self) -> &KeyAmounts {
        &self.0.overrides.limits.key_amounts
    }
}

impl OverrideCopy for KeyAmountsCopy {
    type Entry = KeyOverride;
    const LIST: OverrideList = LIST;

    fn set(&self, id: String, entry: Option<KeyOverride>) {
        match (id.parse(), entry) {
            (Ok(id), Some(entry)) => {
                self.table().insert(KeyAmount { id, amount: entry.amount, ends_at: entry.ends_at() });
            }
            (Ok(id), None) => self.table().remove(id),
            (Err(_), _) => {}
        }
    }

    fn replace_buckets(&self, buckets: Range<usize>, entries: impl Iterator<Item = (String, KeyOverride)>) {
        let entries = entries.filter_map(|(id, entry)| {
            Some(KeyAmount { id: id.parse().ok()?, amount: entry.amount, ends_at: entry.ends_at() })
        });
        self.table().replace_buckets(buckets, entries.collect());
    }

    fn set_time(&self, now: Time) {
        self.table().set_time(now);
    }

    fn ended_ids(&self, at_most: usize) -> Vec<String> {
        self.table().ended().take(at_most).map(|id| id.to_string()).collect()
    }
}
