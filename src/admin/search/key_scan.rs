//! Scans the stores for the keys of which a client's value is only a part, within limits of time and size.

use std::{
    collections::{BTreeSet, HashSet},
    time::{Duration, Instant},
};

use futures_util::future::try_join_all;
use tidegate_engine::{
    engine::CountedKey,
    policy::Rule,
    store::{AdminStore, Key, StoreError},
};

use super::client_reading::ClientReading;
use crate::admin::AdminService;

/// No further page of a scan is started after this time.
pub const MAX_SCAN_TIME: Duration = Duration::from_secs(5);
/// Bans and counters each have this allowance, so that a flood of counters hides no ban.
const MAX_KEYS_OF_ONE_KIND: usize = 1000;

pub struct KeyScan {
    keys: HashSet<Key>,
    pub is_complete: bool,
}

impl KeyScan {
    /// Returns the scanned keys that concern the client.
    pub fn keys_of(&self, reading: &ClientReading) -> Vec<CountedKey> {
        let own = self.keys.iter().filter(|key| reading.client.is_in_key(key.attribute_values()));
        CountedKey::from_stored(reading.policy(), own)
    }
}

impl AdminService {
    /// Scans for each client's keys under the rules that `rules_of` returns. No store is asked unless one of those
    /// rules has a key that the client's values give only in part.
    pub async fn scan_for_keys<'r>(
        &self,
        readings: &'r [ClientReading],
        rules_of: impl Fn(&'r ClientReading) -> Vec<&'r Rule>,
    ) -> Result<KeyScan, StoreError> {
        let mut texts = BTreeSet::new();
        for reading in readings {
            texts.extend(rules_of(reading).into_iter().flat_map(|rule| reading.client.scan_texts(rule)));
        }
        self.scan_for_texts(&texts, readings).await
    }

    /// Scans for each client's keys, and tells the store no more of a value than its first character.
    pub async fn scan_by_first_character(&self, readings: &[ClientReading]) -> Result<KeyScan, StoreError> {
        let mut texts = BTreeSet::new();
        for reading in readings {
            let counted = reading.policy().rules.iter().flat_map(|rule| rule.key.iter().flatten());
            let pairs = counted.filter_map(|&attribute| reading.client.stored_pair(attribute));
            texts.extend(pairs.filter_map(|pair| pair.get(..=pair.find('=')? + 1)));
        }
        self.scan_for_texts(&texts, readings).await
    }

    async fn scan_for_texts(&self, texts: &BTreeSet<&str>, readings: &[ClientReading]) -> Result<KeyScan, StoreError> {
        let (deadline, mut scans) = (Instant::now() + MAX_SCAN_TIME, Vec::new());
        for store in &self.stores {
            scans.extend(texts.iter().map(|text| scan_store(&**store, text, readings, deadline)));
        }
        let scans = try_join_all(scans).await?;
        let is_complete = scans.iter().all(|scan| scan.is_complete);
        Ok(KeyScan { keys: scans.into_iter().flat_map(|scan| scan.keys).collect(), is_complete })
    }
}

async fn scan_store(
    store: &dyn AdminStore,
    text: &str,
    readings: &[ClientReading],
    deadline: Instant,
) -> Result<KeyScan, StoreError> {
    let (mut bans, mut counters, mut is_complete) = (HashSet::new(), HashSet::new(), true);
    let mut next = Some((0, 0));
    while let Some(from) = next.filter(|_| Instant::now() < deadline) {
        let page = store.find_keys_containing(text, from).await?;
        for (key, _) in page.keys {
            if readings.iter().any(|reading| reading.client.is_in_key(key.attribute_values())) {
                let kept = if key.is_ban() { &mut bans } else { &mut counters };
                is_complete &= kept.len() < MAX_KEYS_OF_ONE_KIND;
                kept.extend((kept.len() < MAX_KEYS_OF_ONE_KIND).then_some(key));
            }
        }
        next = page.next_cursor;
        // The memory store never waits, and this thread also answers the probes.
        tokio::task::yield_now().await;
    }
    bans.extend(counters);
    Ok(KeyScan { keys: bans, is_complete: is_complete && next.is_none() })
}
