//! Keeps an instance's recent activity: its rates, its most refused clients, the clients that its shadow limits
//! would refuse, and its budgets' spenders.
//!
//! A decision writes only to its own worker's state. That state is indexed by names, so it outlives a policy reload.

mod client_table;
mod clock;
mod rates;
mod refusals;
mod second_counts;
mod shadow_metrics;
mod spenders;
mod tree_clients;

use std::{hash::BuildHasher, sync::Arc};

use foldhash::{HashMap, fast::FixedState};
use metrics::Counter;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tidegate_engine::{
    engine::Decision,
    policy::Policy,
    request::{KeyedHasher, Request},
    store::Key,
};

use self::{
    clock::StoreClock,
    rates::{InstanceRates, WorkerRates},
    refusals::WorkerRefusals,
    shadow_metrics::ShadowClientGauges,
    spenders::WorkerSpenders,
};
pub use self::{
    rates::{RateHistory, VerdictSeries},
    refusals::ClientRefusals,
    spenders::ClientSpend,
};
use super::{per_worker::PerWorker, verdict_counts::VerdictLabel};

/// Names the rule that a count belongs to.
struct RuleName {
    /// This hash of the two names is the same after a reload.
    id: u64,
    domain: String,
    rule: Option<String>,
    is_in_tree: bool,
}

impl RuleName {
    fn new(domain: &str, rule: Option<&str>) -> Arc<Self> {
        Self::in_policy_or_tree(domain, rule, false)
    }

    fn in_policy_or_tree(domain: &str, rule: Option<&str>, is_in_tree: bool) -> Arc<Self> {
        let id = FixedState::default().hash_one((domain, rule));
        Arc::new(Self { id, domain: domain.into(), rule: rule.map(String::from), is_in_tree })
    }
}

/// Each method reads the clock while it holds this state's lock. So no count can be added to a second that
/// [`ActivityRecorder::collect`] has seen end.
#[derive(Default)]
struct WorkerActivity {
    rates: WorkerRates,
    refusals: WorkerRefusals,
    /// These have a table of their own, so that they cannot push out real refusals.
    shadow_refusals: WorkerRefusals,
    spenders: WorkerSpenders,
}

/// Describes one instance's activity. Instances exchange it as JSON, so a new field needs a default.
#[derive(Default, Serialize, Deserialize)]
pub struct Activity {
    pub rates: RateHistory,
    pub refusals: Vec<ClientRefusals>,
    /// These are a list of their own, so that an older version does not take them for real refusals.
    #[serde(default)]
    pub shadow_refusals: Vec<ClientRefusals>,
    pub spenders: Vec<ClientSpend>,
}

pub struct ActivityRecorder {
    pub clock: StoreClock,
    hasher: KeyedHasher,
    workers: PerWorker<WorkerActivity>,
    rates: Mutex<InstanceRates>,
    shadow_gauges: Mutex<ShadowClientGauges>,
}

impl ActivityRecorder {
    pub fn new(hasher: KeyedHasher) -> Arc<Self> {
        let (workers, rates, shadow_gauges) = Default::default();
        Arc::new(Self { clock: StoreClock::start(), hasher, workers, rates, shadow_gauges })
    }

    /// Takes the workers' rates, and forgets what is out of date. Call this about once a second. Returns the current
    /// second, before which the rates are now complete.
    pub fn collect(&self) -> u64 {
        let (now, mut counts) = (self.clock.now(), Vec::new());
        let mut rates = self.rates.lock();
        for mut worker in self.workers.all() {
            worker.rates.drain_into(&mut counts);
            worker.spenders.forget_ended_windows(now);
        }
        rates.add(counts, now.unix_seconds());
        now.unix_seconds()
    }

    pub fn snapshot(&self) -> Activity {
        let now = self.collect();
        let spenders: Vec<_> = self.workers.all().flat_map(|worker| worker.spenders.entries()).collect();
        Activity {
            rates: self.rates.lock().history(self.clock.started_at().unix_seconds(), now),
            refusals: self.most_refused().into_iter().take(ClientRefusals::MAX_REPORTED).collect(),
            shadow_refusals: self
                .most_refused_in_shadow()
                .into_iter()
                .take(ClientRefusals::MAX_REPORTED_IN_SHADOW)
                .collect(),
            spenders: spenders::highest_spenders(&spenders),
        }
    }

    /// Returns every tracked client, in the order of [`ClientRefusals::merge`].
    pub fn most_refused(&self) -> Vec<ClientRefusals> {
        let now = self.clock.now().unix_seconds();
        ClientRefusals::merge(self.workers.all().flat_map(|worker| worker.refusals.snapshot(now)))
    }

    /// Works like [`Self::most_refused`], for the clients that shadow limits would have refused.
    pub fn most_refused_in_shadow(&self) -> Vec<ClientRefusals> {
        let now = self.clock.now().unix_seconds();
        ClientRefusals::merge(self.workers.all().flat_map(|worker| worker.shadow_refusals.snapshot(now)))
    }

    /// Brings the gauges up to date. Call this before the metrics are read.
    pub fn flush_to_metrics(&self) {
        self.shadow_gauges.lock().update(&self.most_refused_in_shadow());
    }

    /// Counts a refusal by a descriptor tree's limit. The client is named by the values in the counter's key.
    pub fn record_tree_refusal(&self, domain: &str, rule: &str, counter: &Key, is_shadow: bool) {
        let (rule, values) = (RuleName::in_policy_or_tree(domain, Some(rule), true), counter.attribute_values());
        let mut worker = self.workers.own();
        let table = if is_shadow { &mut worker.shadow_refusals } else { &mut worker.refusals };
        let client = FixedState::default().hash_one(values);
        table.count(&rule, client, self.clock.now().unix_seconds(), || tree_clients::client_name(values, &self.hasher));
    }
}

/// Records the decisions of one loaded policy.
pub(super) struct PolicyActivity {
    recorder: Arc<ActivityRecorder>,
    rule_names: Vec<Arc<RuleName>>,
    no_rule: Arc<RuleName>,
    spenders_per_budget: usize,
    /// Maps the index of each rule that has a shadow limit to its metric.
    shadow_counters: HashMap<usize, Counter>,
}

impl PolicyActivity {
    pub fn new(policy: &Policy, recorder: Arc<ActivityRecorder>) -> Self {
        let budgets = policy.rules.iter().flat_map(|rule| &rule.limits).filter(|limit| limit.is_budget());
        Self {
            recorder,
            rule_names: policy.rules.iter().map(|rule| RuleName::new(&policy.domain, Some(&rule.name))).collect(),
            no_rule: RuleName::new(&policy.domain, None),
            spenders_per_budget: spenders::capacity_per_budget(budgets.count()),
            shadow_counters: shadow_metrics::refusal_counters(policy),
        }
    }

    pub fn record_request(&self, request: &Request<'_>, decision: Option<&Decision<'_>>, label: VerdictLabel) {
        let ActivityRecorder { clock, hasher, workers, .. } = &*self.recorder;
        let rule = self.rule_name(decision.and_then(|decision| Some(decision.refusal.as_ref()?.rule?.0)));
        let mut worker = workers.own();
        let now = clock.now().unix_seconds();
        worker.rates.count(rule, label.name(), now);
        let Some(decision) = decision else { return };

        if let Some(client) = decision.refused_client(request, hasher) {
            worker.refusals.count(rule, client.hash, now, || client.name(decision.policy, request, hasher));
        }
        if !self.shadow_counters.is_empty() {
            for (rule_index, client) in decision.shadow_refused_clients(request, hasher) {
                self.shadow_counters.get(&rule_index).inspect(|counter| counter.increment(1));
                let name = || client.name(decision.policy, request, hasher);
                worker.shadow_refusals.count(self.rule_name(Some(rule_index)), client.hash, now, name);
            }
        }
        for (status, charge) in decision.limit_statuses.iter().zip(&decision.charge_plan.charges) {
            if let Some(spend) = spenders::BudgetCharge::of(decision, status, charge) {
                let client = decision.spender(status, &charge.key);
                let name = || client.name(decision.policy, request, hasher);
                worker.spenders.add(&spend, client.hash, self.spenders_per_budget, name);
            }
        }
    }

    /// Counts a verdict that comes on top of the request's own, as a tag does.
    pub fn record_extra_verdict(&self, rule: Option<usize>, label: VerdictLabel) {
        let mut worker = self.recorder.workers.own();
        worker.rates.count(self.rule_name(rule), label.name(), self.recorder.clock.now().unix_seconds());
    }

    fn rule_name(&self, index: Option<usize>) -> &Arc<RuleName> {
        index.and_then(|index| self.rule_names.get(index)).unwrap_or(&self.no_rule)
    }
}
