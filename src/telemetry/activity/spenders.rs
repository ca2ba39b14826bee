//! Adds up what the busiest clients charge to each budget in its current window.

use std::{cmp::Reverse, collections::BTreeMap, hash::BuildHasher, sync::Arc};

use foldhash::{HashMap, fast::FixedState};
use serde::{Deserialize, Serialize};
use tidegate_engine::{
    engine::{ClientName, Decision, LimitStatus},
    limit::{Time, TimeWindow},
    store::{Charge, ChargeEffect, Key},
};

use super::client_table::ClientTable;

/// A policy's budgets share this many entries in each worker.
const MAX_SPENDERS_PER_POLICY: usize = 8192;
const MAX_REPORTED_PER_BUDGET: usize = 20;
const MAX_REPORTED: usize = 500;
/// Naming a client is too slow to do for every allowed request. So beyond this many new clients in a second, a worker
/// takes up only one in [`FLOOD_SAMPLING`], and a heavy client misses its first few charges.
const MAX_NEW_SPENDERS_PER_SECOND: u64 = 1000;
const FLOOD_SAMPLING: u64 = 32;

pub(super) fn capacity_per_budget(budgets: usize) -> usize {
    (MAX_SPENDERS_PER_POLICY / budgets.max(1)).clamp(8, 512)
}

/// Describes a charge that a budget has counted.
pub(super) struct BudgetCharge<'d> {
    status: &'d LimitStatus<'d>,
    counter: &'d Key,
    amount: u64,
    at: Time,
}

impl<'d> BudgetCharge<'d> {
    pub fn of(decision: &Decision<'_>, status: &'d LimitStatus<'d>, charge: &'d Charge) -> Option<Self> {
        let reading = status.reading.as_ref().filter(|_| status.limit.is_budget())?;
        let is_kept = match charge.effect {
            ChargeEffect::Charge => decision.refusal.is_none(),
            effect => effect == ChargeEffect::Attempt,
        };
        let (amount, at) = (reading.cost_added_by_charge, reading.read_at);
        (is_kept && amount > 0).then_some(Self { status, counter: &charge.key, amount, at })
    }
}

/// Holds the counter that a client charges, and the client's name.
type Spender = Arc<(Key, ClientName)>;
/// Holds a spender, the start of its budget's window, and its charges in that window.
type SpenderEntry = (Spender, Time, u64);

#[derive(Default)]
pub(super) struct WorkerSpenders {
    by_counter_prefix: HashMap<String, (TimeWindow, ClientTable<(Spender, u64)>)>,
    /// Holds a second, and how many charges in it were by new clients.
    new_spenders: (u64, u64),
}

impl WorkerSpenders {
    pub fn add(&mut self, charge: &BudgetCharge<'_>, client: u64, capacity: usize, name: impl FnOnce() -> ClientName) {
        let (prefix, now) = (&charge.status.limit.counter_prefix, charge.at.unix_seconds());
        if self.by_counter_prefix.get(prefix).is_none_or(|(window, _)| window.end <= charge.at) {
            let window = charge.status.reading.map_or(TimeWindow::ALWAYS, |reading| reading.window);
            self.by_counter_prefix.insert(prefix.clone(), (window, ClientTable::default()));
        }
        let budget = self.by_counter_prefix.get_mut(prefix).filter(|(window, _)| window.start <= charge.at);
        let Some((_, spenders)) = budget else { return };
        if !spenders.contains(client) {
            let (second, count) = self.new_spenders;
            self.new_spenders = if now == second { (second, count + 1) } else { (now, 1) };
            // Sampling by a hash cannot fall in step with a pattern in the traffic.
            let is_sampled = FixedState::default().hash_one((client, count)).is_multiple_of(FLOOD_SAMPLING);
            if self.new_spenders.1 > MAX_NEW_SPENDERS_PER_SECOND && !is_sampled {
                return;
            }
        }
        let create = || (Arc::new((charge.counter.clone(), name())), 0);
        let (_, spent) = spenders.touch(client, now, capacity, |&(_, spent)| spent, create);
        *spent = spent.saturating_add(charge.amount);
    }

    pub fn forget_ended_windows(&mut self, now: Time) {
        self.by_counter_prefix.retain(|_, (window, _)| now < window.end);
    }

    pub fn entries(&self) -> Vec<SpenderEntry> {
        let entries = self.by_counter_prefix.values().flat_map(|(window, spenders)| {
            spenders.values().map(|(spender, spent)| (spender.clone(), window.start, *spent))
        });
        entries.collect()
    }
}

/// Says what one client has charged to one budget at one instance, before any refunds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClientSpend {
    /// This is the budget's counter prefix.
    pub budget: String,
    /// The budget's window started at this second.
    pub window_start: u64,
    /// This is the [`Key::operator_facing_id`] of the counter that the client charges.
    pub counter: String,
    pub label: String,
    pub key: String,
    pub spent: u64,
}

/// Adds up the workers' entries, and returns the highest spenders. Every budget's first comes before any one's second.
pub(super) fn highest_spenders(entries: &[SpenderEntry]) -> Vec<ClientSpend> {
    let mut budgets = BTreeMap::<_, BTreeMap<_, (&Spender, u64)>>::new();
    for (spender, window_start, spent) in entries.iter().filter(|(spender, ..)| !spender.1.key.is_empty()) {
        let clients = budgets.entry((spender.0.limit_name(), *window_start)).or_default();
        let (_, sum) = clients.entry(&spender.1.key).or_insert((spender, 0));
        *sum = sum.saturating_add(*spent);
    }
    let mut ranked = Vec::new();
    for ((_, window_start), clients) in budgets {
        let mut clients: Vec<_> = clients.into_values().collect();
        clients.sort_by_key(|&(_, spent)| Reverse(spent));
        ranked.extend((0..MAX_REPORTED_PER_BUDGET).zip(clients).map(|(rank, client)| (rank, window_start, client)));
    }
    ranked.sort_by_key(|&(rank, ..)| rank);
    let spenders = ranked.into_iter().take(MAX_REPORTED).map(|(_, window_start, (spender, spent))| {
        let (counter, ClientName { label, key }) = (&spender.0, spender.1.clone());
        let (budget, counter) = (counter.limit_name().into(), counter.operator_facing_id());
        ClientSpend { budget, window_start: window_start.unix_seconds(), counter, label, key, spent }
    });
    spenders.collect()
}
