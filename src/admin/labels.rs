//! Stores and reads the labels that tell operators whose ban or code lock a digest stands for.
//!
//! A label's private values are already masked. It is still encrypted, because a masked number shows its last digits.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tidegate_engine::{
    engine::{NewRecordLabel, RecordLabelQueue},
    limit::WaitTime,
    store::{AdminStore, CounterPlacement, StoreError},
};
use tokio::sync::mpsc;

use crate::cipher::Cipher;

/// Stored labels depend on this key derivation context, so it must never change.
const CIPHER_KDF_CONTEXT: &str = "tidegate label cipher 1";
const MAX_CONCURRENT_WRITES: usize = 256;
const WRITE_RETRY_DELAY: Duration = Duration::from_millis(500);

/// Labels are stored as JSON, so these names must not change.
#[derive(Serialize, Deserialize)]
pub struct StoredLabel {
    pub domain: String,
    pub rule: String,
    pub label: String,
    pub key: String,
}

pub struct RecordLabels {
    /// The home store comes first, and any region's store last.
    stores: Vec<Arc<dyn AdminStore>>,
    cipher: Cipher,
}

impl RecordLabels {
    /// Starts the task that stores the labels in `queue`.
    pub fn start(
        queue: &RecordLabelQueue,
        stores: Vec<Arc<dyn AdminStore>>,
        secret: &[u8],
        previous_secret: Option<&[u8]>,
    ) -> Arc<Self> {
        let labels = Arc::new(Self { stores, cipher: Cipher::new(CIPHER_KDF_CONTEXT, secret, previous_secret) });
        tokio::spawn(labels.clone().write_queued(queue.open()));
        labels
    }

    /// Returns `None` if the record has no label, or one that neither secret decrypts.
    pub(super) async fn read(&self, store: &dyn AdminStore, record: &str) -> Result<Option<StoredLabel>, StoreError> {
        let stored = store.read_label(record).await?;
        let json = stored.and_then(|stored| self.cipher.decrypt(record.as_bytes(), &stored));
        Ok(json.and_then(|json| serde_json::from_slice(&json).ok()))
    }

    /// Returns the store that holds the records with this placement, and so their labels.
    pub(super) fn store_for(&self, placement: CounterPlacement) -> &dyn AdminStore {
        &*self.stores[if placement == CounterPlacement::Region { self.stores.len() - 1 } else { 0 }]
    }

    async fn write_queued(self: Arc<Self>, mut queue: mpsc::Receiver<NewRecordLabel>) {
        let mut batch = Vec::new();
        while queue.recv_many(&mut batch, MAX_CONCURRENT_WRITES).await > 0 {
            join_all(batch.iter().map(|label| self.write_when_store_is_up(label))).await;
            batch.clear();
        }
    }

    /// A ban that is set during an outage reaches the store afterwards, so its label waits too.
    async fn write_when_store_is_up(&self, new: &NewRecordLabel) {
        let (label, key) = (new.client.label.clone(), new.client.key.clone());
        let json = serde_json::to_vec(&StoredLabel { domain: new.domain.clone(), rule: new.rule.clone(), label, key });
        let Some(encrypted) = json.ok().and_then(|json| self.cipher.encrypt(new.record.as_bytes(), json).ok()) else {
            return;
        };
        let time_left = || match new.lifetime {
            WaitTime::For(lifetime) => lifetime.checked_sub(new.created_at.elapsed()).map(WaitTime::For),
            WaitTime::Never => Some(WaitTime::Never),
        };
        while let Some(lifetime) = time_left()
            && let Err(StoreError::Unreachable(_) | StoreError::TimedOut | StoreError::Overloaded) =
                self.store_for(new.placement).write_label(&new.record, &encrypted, lifetime).await
        {
            tokio::time::sleep(WRITE_RETRY_DELAY).await;
        }
    }
}
