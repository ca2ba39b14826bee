//! Works out what each budget has spent and leased, and who spends it, from the store and the instances' reports.

use std::{cmp::Reverse, collections::BTreeMap};

use foldhash::HashMap;
use tidegate_engine::{
    engine::{BudgetCounter, ClientName},
    limit::TimeWindow,
    store::{Key, LeaseReport},
};

use crate::admin::{
    AdminService,
    fleet::{FleetView, has_lease},
};
use crate::telemetry::ClientSpend;

const MAX_LISTED_SPENDERS: usize = 10;
/// One question reads about this many counters of the budgets that have a key, however many such budgets there are.
const MAX_READ_COUNTERS: usize = 4096;

#[derive(Clone, Copy)]
pub struct Spend {
    pub spent: u64,
    /// This is `None` for a budget with no `lease`.
    pub leased: Option<u64>,
}

impl Spend {
    /// Divides a counter's reading by the reports of its leases. Returns `None` if the counter has not been read.
    pub fn of(counter: &BudgetCounter<'_>, leases: &[&LeaseReport]) -> Option<Self> {
        let stored = counter.status.reading?.used;
        if !has_lease(counter) {
            return Some(Self { spent: stored, leased: None });
        }
        let spent = LeaseReport::spent_part(stored, window_of(counter)?, leases.iter().copied());
        Some(Self { spent, leased: Some(stored - spent) })
    }
}

/// A field is `None` if it is unknown.
pub struct BudgetSpend {
    pub total: Option<Spend>,
    pub spenders: Option<Vec<(ClientName, Spend)>>,
    pub has_all_spenders: bool,
}

impl AdminService {
    /// Returns the spend of each budget, in order. The budgets' shared counters must have just been read.
    pub async fn budget_spends(&self, budgets: &[BudgetCounter<'_>], fleet: &FleetView) -> Vec<BudgetSpend> {
        if budgets.iter().all(|budget| budget.status.reading.is_none()) {
            return budgets
                .iter()
                .map(|_| BudgetSpend { total: None, spenders: None, has_all_spenders: false })
                .collect();
        }
        let mut own_leases = self.fleet.lease_reports(budgets).await;
        let found = self.budget_key_search.find(&self.engine, &self.fleet.local.stores).await;
        let reported = group_by(fleet.spenders(), |spender| &spender.budget);
        let mut counters = candidate_counters(budgets, &reported, &found.keys);
        self.engine.read_budget_counters(&mut counters).await;
        own_leases.extend(self.fleet.lease_reports(&counters).await);

        let leases = group_by(fleet.leases().chain(&own_leases), |lease| &lease.counter);
        let counters = group_by(&counters, |counter| counter.key.limit_name());
        // Without the other instances' reports, their leases cannot be told from spending.
        let spend_of = |counter: &BudgetCounter<'_>| {
            Spend::of(counter, group(&leases, counter.key.name()))
                .filter(|spend| spend.leased.is_none() || fleet.store_error.is_none())
        };
        let spends = budgets.iter().map(|budget| {
            let (prefix, has_key) = (budget.key.name(), !budget.status.rule.key.is_empty());
            let spenders = window_of(budget).and_then(|window| {
                if !has_key {
                    // The instances' sums know nothing of refunds and resets, which may have emptied the budget.
                    let is_empty = budget.status.reading?.used == 0;
                    return Some(if is_empty {
                        Vec::new()
                    } else {
                        reported_spenders(group(&reported, prefix), window)
                    });
                }
                let spender = |counter: &&BudgetCounter<'_>| {
                    Some((name_of(&counter.key, group(&reported, prefix)), spend_of(counter)?))
                };
                group(&counters, prefix).iter().map(spender).collect()
            });
            BudgetSpend {
                total: spend_of(budget).filter(|_| !has_key),
                has_all_spenders: spenders.is_some() && !fleet.awaits_details() && (found.is_complete || !has_key),
                spenders: spenders.map(highest_first),
            }
        });
        spends.collect()
    }
}

type Groups<'t, T> = HashMap<&'t str, Vec<&'t T>>;

fn group_by<'t, T>(items: impl IntoIterator<Item = &'t T>, name: impl Fn(&'t T) -> &'t str) -> Groups<'t, T> {
    let mut groups = Groups::default();
    for item in items {
        groups.entry(name(item)).or_default().push(item);
    }
    groups
}

fn group<'g, 't, T>(groups: &'g Groups<'t, T>, name: &str) -> &'g [&'t T] {
    groups.get(name).map_or(&[], Vec::as_slice)
}

fn window_of(counter: &BudgetCounter<'_>) -> Option<TimeWindow> {
    counter.status.reading.map(|reading| reading.window)
}

/// Returns the counters that may be the highest of the budgets that have a key.
fn candidate_counters<'d>(
    budgets: &[BudgetCounter<'d>],
    reported: &Groups<'_, ClientSpend>,
    found: &[Key],
) -> Vec<BudgetCounter<'d>> {
    let found = group_by(found, Key::limit_name);
    let keys_per_budget = (MAX_READ_COUNTERS / (reported.len() + found.len()).max(1)).max(1);
    let mut counters = Vec::new();
    for budget in budgets.iter().filter(|budget| !budget.status.rule.key.is_empty()) {
        let mut reported = group(reported, budget.key.name()).to_vec();
        reported.sort_by_key(|spender| Reverse(spender.spent));
        let reported = reported.iter().filter_map(|spender| Key::from_operator_facing_id(&spender.counter));
        let found = group(&found, budget.key.name()).iter().copied().cloned();
        let keys = found.take(keys_per_budget).chain(reported.take(keys_per_budget));
        let distinct: BTreeMap<_, _> = keys.map(|key| (key.name().to_owned(), key)).collect();
        counters.extend(distinct.into_values().map(|key| budget.for_key(key)));
    }
    counters
}

/// Adds up what the instances have charged for each client in `window`.
fn reported_spenders(reported: &[&ClientSpend], window: TimeWindow) -> Vec<(ClientName, Spend)> {
    let mut sums = BTreeMap::new();
    for ClientSpend { label, key, spent, .. } in
        reported.iter().filter(|spender| spender.window_start == window.start.unix_seconds())
    {
        let new = || (ClientName { label: label.clone(), key: key.clone() }, Spend { spent: 0, leased: None });
        let (_, sum) = sums.entry(key).or_insert_with(new);
        sum.spent = sum.spent.saturating_add(*spent);
    }
    sums.into_values().collect()
}

fn highest_first(mut spenders: Vec<(ClientName, Spend)>) -> Vec<(ClientName, Spend)> {
    spenders.retain(|(_, spend)| spend.spent > 0 || spend.leased > Some(0));
    spenders.sort_by_key(|(_, spend)| Reverse(spend.spent));
    spenders.truncate(MAX_LISTED_SPENDERS);
    spenders
}

/// Names a counter's client. If no running instance has seen the client, a private value is known only by its digest.
fn name_of(counter: &Key, reported: &[&ClientSpend]) -> ClientName {
    let key = counter.attribute_values();
    let seen = reported.iter().find(|spender| spender.key == key);
    seen.map_or_else(|| ClientName::from_key(key), |seen| ClientName { label: seen.label.clone(), key: key.into() })
}
