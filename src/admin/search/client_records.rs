//! Collects the counters, bans, blocks and code locks that concern one client of one domain.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashMap},
};

use futures_util::future::try_join_all;
use tidegate_engine::{
    engine::{BudgetCounter, CountedKey, InspectedCounter, Verdict},
    limit::WaitTime,
    policy::OverLimitAction,
    request::RequestAttributes,
    store::{Key, StoreError},
};

use super::{
    candidate_rules::CandidateRule,
    client_reading::{ClientReading, values_for_request},
    key_scan::KeyScan,
};
use crate::admin::{
    AdminError, AdminService,
    api::{ClientRecord, ClientRecords, RecordEffect, RecordKind},
    budgets::spend::Spend,
    client_selector,
    fleet::has_lease,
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
        self.records.retain(|ClientRecord { domain, id, rule, limit, .. }| {
            seen.insert((domain.clone(), id.clone().ok_or_else(|| (rule.clone(), limit.clone()))))
        });
        self.records.sort_by_key(|record| (Reverse(record.effect), record.is_shared, record.kind));
        self.is_complete &= are_complete && self.records.len() <= MAX_RECORDS;
        self.records.truncate(MAX_RECORDS);
    }
}

impl AdminService {
    pub async fn find_records(&self, reading: &ClientReading, scan: &KeyScan) -> Result<ClientRecords, AdminError> {
        let policy = reading.policy();
        let counters = self.engine.read_counters(self.counters_to_read(reading, scan)).await?;
        let labels = self.labels_of_bans(&counters).await?;
        let record = |key: &Key, counter: &InspectedCounter<'_>| {
            let values = key.attribute_values();
            ClientRecord {
                id: Some(key.operator_facing_id()),
                kind: RecordKind::Counter,
                domain: policy.domain.clone(),
                rule: Some(counter.limit_status.rule.name.clone()),
                limit: Some(counter.limit_status.effective.describe()),
                label: labels.get(values).cloned().unwrap_or_else(|| reading.client.label_key(values)),
                key: values.into(),
                used: None,
                leased: None,
                capacity: None,
                counts_requests_in_flight: false,
                ends_in: None,
                effect: None,
                depends_on: reading.deciding_attributes(counter.limit_status.rule_index),
                is_shared: reading.client.shares_key(values),
            }
        };
        let is_enforced = |counter: &InspectedCounter<'_>| {
            let status = &counter.limit_status;
            reading.is_subject_to(status)
                && reading.client.is_counted_under(status.rule, counter.key().attribute_values())
        };
        let mut records = self.block_records(reading);
        for counter in &counters {
            if let Some((ban, time_left)) = active_ban(counter) {
                let ban = as_ban(record(ban, counter), counter, time_left);
                records.push(ClientRecord { effect: ban.effect.filter(|_| is_enforced(counter)), ..ban });
            }
        }

        let refuses = |counter: &InspectedCounter<'_>| {
            is_enforced(counter) && counter.limit_status.verdict() != Verdict::Allow && active_ban(counter).is_none()
        };
        let shown: Vec<_> =
            counters.iter().filter(|counter| can_be_cleared(counter) || refuses(counter)).cloned().collect();
        let (times_until_empty, leases) =
            (self.engine.times_until_empty(&shown).await?, self.leased_amounts(&shown).await);
        for ((counter, empty_in), leased) in shown.iter().zip(times_until_empty).zip(leases) {
            let found = as_counter(record(counter.key(), counter), counter, empty_in, leased);
            records.push(ClientRecord { effect: found.effect.filter(|_| is_enforced(counter)), ..found });
        }
        let guesses = self.wrong_guess_records(reading).await?;
        records.extend(guesses.records);
        Ok(ClientRecords::from_unsorted(records, scan.is_complete && guesses.is_complete))
    }

    /// Returns the client's own counters, and those that all clients share under rules that the client may meet.
    fn counters_to_read<'r>(&self, reading: &'r ClientReading, scan: &KeyScan) -> Vec<InspectedCounter<'r>> {
        let ClientReading { domain, client, given, candidate_rules, .. } = reading;
        let policy = &domain.policy;
        let rules = (0..policy.rules.len()).filter(|&index| {
            !policy.rules[index].key.is_empty() || CandidateRule::find_in(candidate_rules, index).is_some()
        });
        let keys: BTreeSet<_> =
            rules.flat_map(|index| CountedKey::known_for(client, policy, index)).chain(scan.keys_of(reading)).collect();
        let values = values_for_request(&policy.schema, given);
        let request = client_selector::request_from_attributes(&values);
        let (attributes, cost) = (RequestAttributes::new(&policy.schema, &request), request.descriptor_cost(0));
        keys.iter().flat_map(|key| self.engine.counters_of_client(domain, key, client, &attributes, cost)).collect()
    }

    /// Returns how much of each counter is known to be only leased, or `None` for a limit with no `lease`.
    async fn leased_amounts(&self, counters: &[InspectedCounter<'_>]) -> Vec<Option<u64>> {
        let counters: Vec<_> = counters
            .iter()
            .map(|counter| BudgetCounter { status: counter.limit_status, key: counter.key().clone() })
            .collect();
        if !counters.iter().any(has_lease) {
            return vec![None; counters.len()];
        }
        let own_leases = self.fleet.lease_reports(&counters).await;
        let fleet = self.fleet.complete_view().await;
        let leased = |counter: &BudgetCounter<'_>| {
            let leases = fleet.leases().chain(&own_leases).filter(|lease| lease.counter == counter.key.name());
            Spend::of(counter, &leases.collect::<Vec<_>>())?.leased
        };
        counters.iter().map(leased).collect()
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

fn can_be_cleared(counter: &InspectedCounter<'_>) -> bool {
    // A balance that has just been topped up has used nothing, and still holds money.
    let status = &counter.limit_status;
    let holds_money = status.limit.is_balance() && status.reading.is_some_and(|reading| reading.remaining > 0);
    (counter.used() > 0 || holds_money) && !counter.key().is_shared_by_all_clients()
}

fn as_ban(record: ClientRecord, counter: &InspectedCounter<'_>, time_left: WaitTime) -> ClientRecord {
    let (kind, effect) = match time_left {
        _ if counter.limit_status.limit.is_shadow_mode => (RecordKind::Shadow, None),
        WaitTime::Never => (RecordKind::Ban, Some(RecordEffect::Block)),
        WaitTime::For(_) => (RecordKind::Ban, Some(RecordEffect::Ban)),
    };
    ClientRecord { kind, effect, ends_in: wait_seconds_if_finite(time_left), ..record }
}

fn as_counter(
    record: ClientRecord,
    counter: &InspectedCounter<'_>,
    empty_in: WaitTime,
    leased: Option<u64>,
) -> ClientRecord {
    let status = &counter.limit_status;
    let (limit, used) = (status.limit, counter.used() - leased.unwrap_or(0));
    // An instance that holds a lease still admits requests when the store has no more to lease.
    let full = status.reading.filter(|reading| !reading.cost_fits && leased.is_none_or(|leased| leased == 0));
    let effect = match limit.action {
        OverLimitAction::Reject => RecordEffect::Reject,
        OverLimitAction::Tag => RecordEffect::Tag,
        OverLimitAction::Challenge(_) => RecordEffect::Challenge,
        OverLimitAction::Ban { .. } => RecordEffect::Ban,
    };
    ClientRecord {
        id: record.id.filter(|_| can_be_cleared(counter) && !crate::admin::reset::is_billed(limit)),
        used: Some(limit.display_amount(used)),
        leased: leased.map(|leased| limit.display_amount(leased)),
        counts_requests_in_flight: limit.limits_concurrency(),
        capacity: status
            .reading
            .filter(|_| !status.effective.is_unlimited())
            .map(|reading| limit.display_amount(reading.capacity)),
        ends_in: wait_seconds_if_finite(full.map_or(empty_in, |reading| reading.retry_after)),
        effect: full.map(|_| effect),
        ..record
    }
}
