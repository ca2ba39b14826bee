//! Collects the counters, bans, blocks and code locks that concern one client of one domain.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashMap},
};

use futures_util::future::try_join_all;
use tidegate_engine::{
    engine::{CountedKey, InspectedCounter, LimitStatus},
    limit::WaitTime,
    policy::OverLimitAction,
    store::{Key, StoreError},
};

use super::{client_reading::ClientReading, key_scan::KeyScan};
use crate::admin::{
    AdminError, AdminService,
    api::{ClientRecord, ClientRecords, RecordEffect, RecordKind},
    inspect::wait_seconds_if_finite,
};

const MAX_RECORDS: usize = 1000;

impl ClientRecords {
    pub fn from_unsorted(records: Vec<ClientRecord>, is_complete: bool) -> Self {
        let mut all = Self { records: Vec::new(), is_complete };
        all.extend(records, true);
        all
    }

    /// Adds records in their order of severity, each once, and drops the mildest of too many.
    pub fn extend(&mut self, records: impl IntoIterator<Item = ClientRecord>, are_complete: bool) {
        let mut seen = BTreeSet::new();
        self.records.extend(records);
        self.records.retain(|record| seen.insert((record.domain.clone(), record.id.clone())));
        self.records.sort_by_key(|record| (Reverse(record.effect), record.is_shared, record.kind));
        self.is_complete &= are_complete && self.records.len() <= MAX_RECORDS;
        self.records.truncate(MAX_RECORDS);
    }
}

impl AdminService {
    pub async fn find_records(&self, reading: &ClientReading, scan: &KeyScan) -> Result<ClientRecords, AdminError> {
        let policy = reading.policy();
        let keyed_rules = (0..policy.rules.len()).filter(|&index| !policy.rules[index].key.is_empty());
        let keys: BTreeSet<_> = keyed_rules
            .flat_map(|index| CountedKey::known_for(&reading.client, policy, index))
            .chain(scan.keys_of(reading))
            .collect();
        let counters = keys.iter().flat_map(|key| self.engine.counters_under(&reading.domain, key)).collect();
        let mut counters = self.engine.read_counters(counters).await?;

        let labels = self.labels_of_bans(&counters).await?;
        let record = |key: &Key, counter: &InspectedCounter<'_>| {
            let values = key.attribute_values();
            ClientRecord {
                id: Some(key.operator_facing_id()),
                kind: RecordKind::Counter,
                domain: policy.domain.clone(),
                rule: Some(counter.limit_status.rule.name.clone()),
                limit: Some(counter.limit_status.limit.describe()),
                label: labels.get(values).cloned().unwrap_or_else(|| reading.client.label_key(values)),
                key: values.into(),
                used: None,
                capacity: None,
                ends_in: None,
                effect: None,
                is_shared: reading.client.shares_key(values),
            }
        };
        let mut records = self.block_records(reading).await;
        for counter in &counters {
            records
                .extend(active_ban(counter).map(|(ban, time_left)| as_ban(record(ban, counter), counter, time_left)));
        }
        counters.retain(|counter| counter.used() > 0);
        for (counter, empty_in) in counters.iter().zip(self.engine.times_until_empty(&counters).await?) {
            records.push(as_counter(record(counter.key(), counter), &counter.limit_status, empty_in));
        }
        let guesses = self.wrong_guess_records(reading).await?;
        records.extend(guesses.records);
        Ok(ClientRecords::from_unsorted(records, scan.is_complete && guesses.is_complete))
    }

    /// Returns the stored labels of the counters' active bans, by the values in their keys.
    pub async fn labels_of_bans(
        &self,
        counters: &[InspectedCounter<'_>],
    ) -> Result<HashMap<String, String>, StoreError> {
        let mut reads = Vec::new();
        for counter in counters {
            if let Some((ban, _)) = active_ban(counter).filter(|(ban, _)| ban.has_hashed_value()) {
                let store = self.labels.store_for(counter.limit_status.limit.counter_placement);
                reads.push(self.labels.read(store, ban.name()));
            }
        }
        Ok(try_join_all(reads).await?.into_iter().flatten().map(|stored| (stored.key, stored.label)).collect())
    }
}

fn active_ban<'c>(counter: &'c InspectedCounter<'_>) -> Option<(&'c Key, WaitTime)> {
    Some((counter.ban_keys.first()?, counter.limit_status.reading?.ban_remaining?))
}

fn as_ban(record: ClientRecord, counter: &InspectedCounter<'_>, time_left: WaitTime) -> ClientRecord {
    let (kind, effect) = match time_left {
        _ if counter.limit_status.limit.is_shadow_mode => (RecordKind::Shadow, None),
        WaitTime::Never => (RecordKind::Ban, Some(RecordEffect::Block)),
        WaitTime::For(_) => (RecordKind::Ban, Some(RecordEffect::Ban)),
    };
    ClientRecord { kind, effect, ends_in: wait_seconds_if_finite(time_left), ..record }
}

fn as_counter(record: ClientRecord, status: &LimitStatus<'_>, empty_in: WaitTime) -> ClientRecord {
    let (limit, full) = (status.limit, status.reading.filter(|reading| !reading.cost_fits));
    let effect = match limit.action {
        OverLimitAction::Reject => RecordEffect::Reject,
        OverLimitAction::Tag => RecordEffect::Tag,
        OverLimitAction::Challenge(_) => RecordEffect::Challenge,
        OverLimitAction::Ban { .. } => RecordEffect::Ban,
    };
    ClientRecord {
        used: status.reading.map(|reading| limit.display_amount(reading.used)),
        capacity: Some(limit.display_amount(status.effective.algorithm().capacity())),
        ends_in: wait_seconds_if_finite(full.map_or(empty_in, |reading| reading.retry_after)),
        effect: (full.is_some() && !limit.is_shadow_mode).then_some(effect),
        ..record
    }
}
