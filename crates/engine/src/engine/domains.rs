//! Holds the loaded policies and their runtime state. A reload replaces all policies at once.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use arc_swap::ArcSwap;
use foldhash::HashMap;

use super::{
    AlertSink, CaptchaVerifier, Decision, LimitStatus, Observer, OperatorOverrides,
    conversions::RecipientTicketKind,
    incidents::TrafficCounter,
    limit_alerts::{AlertWatcher, ReadingSource},
    missing_keys::MissingKeyDetector,
    observer::NoopObserver,
    outcome_monitor::OutcomeArrivalMonitor,
    planner::ChargePlanningNotes,
    shared_flag::set_shared_flag,
};
use crate::{
    policy::{Limit, Policy, Rule},
    request::Request,
    store::Charge,
};

/// Holds a loaded policy with its runtime state, observer and external services.
pub struct Domain {
    pub policy: Policy,
    pub(super) observer: Arc<dyn Observer>,
    pub(super) captcha_verifier: Option<Box<dyn CaptchaVerifier>>,
    pub(super) alert_sink: Option<Box<dyn AlertSink>>,
    pub(super) alert_watcher: AlertWatcher,
    pub(super) traffic: TrafficCounter,
    pub(super) missing_key_detector: MissingKeyDetector,
    pub(super) outcome_monitor: OutcomeArrivalMonitor,
    /// This list is empty unless the policy has a `conversion` limit.
    pub(super) recipient_ticket_kinds: Vec<RecipientTicketKind>,
    /// Each rule's flag is set once a request has had a negative cost for that rule.
    negative_cost_seen_by_rule: Box<[AtomicBool]>,
    /// Finds, by its counters' key prefix, each limit whose count depends on how a request turns out.
    outcome_dependent_limits: HashMap<Box<str>, RuleAndLimitIndex>,
    budgets: Vec<RuleAndLimitIndex>,
    has_concurrency_limits: bool,
}

/// Locates a limit by the index of its rule and its index within that rule.
type RuleAndLimitIndex = (usize, usize);

impl Domain {
    pub fn new(policy: Policy, observer: Arc<dyn Observer>, verifier: Option<Box<dyn CaptchaVerifier>>) -> Self {
        let limits = || {
            let rules = policy.rules.iter().enumerate();
            rules.flat_map(|(rule, Rule { limits, .. })| {
                limits.iter().enumerate().map(move |(index, limit)| ((rule, index), limit))
            })
        };
        let settled_limits = limits().filter(|(_, limit)| limit.settlement.is_some());
        Self {
            recipient_ticket_kinds: RecipientTicketKind::all_in(&policy),
            observer,
            captcha_verifier: verifier,
            alert_sink: None,
            alert_watcher: AlertWatcher::default(),
            traffic: TrafficCounter::new(&policy),
            missing_key_detector: MissingKeyDetector::new(&policy),
            outcome_monitor: OutcomeArrivalMonitor::default(),
            negative_cost_seen_by_rule: policy.rules.iter().map(|_| AtomicBool::new(false)).collect(),
            outcome_dependent_limits: settled_limits
                .map(|(limit_index, limit)| (limit.counter_prefix.as_str().into(), limit_index))
                .collect(),
            budgets: limits().filter(|(_, limit)| limit.is_budget()).map(|(limit_index, _)| limit_index).collect(),
            has_concurrency_limits: limits().any(|(_, limit)| limit.limits_concurrency()),
            policy,
        }
    }

    pub fn with_alert_sink(self, sink: Option<impl AlertSink + 'static>) -> Self {
        Self { alert_sink: sink.map(|sink| Box::new(sink) as _), ..self }
    }

    /// Creates a domain with no metrics, logs or captcha provider, for a policy that serves no live traffic.
    pub fn unobserved(policy: Policy) -> Self {
        Self::new(policy, Arc::new(NoopObserver), None)
    }

    pub(super) fn record_planning_notes(&self, notes: &ChargePlanningNotes) {
        for &rule in &notes.rules_with_negative_costs {
            set_shared_flag(&self.negative_cost_seen_by_rule[rule]);
        }
        if let Some(address) = notes.client_address {
            self.observer.on_client_address_used(&self.policy, address);
        }
        if let Some(attribute) = notes.attribute_needing_absent_body {
            self.observer.on_body_missing(&self.policy, attribute);
        }
    }

    /// Returns whether any request has had a negative cost for the rule. A policy does not declare which rules receive
    /// negative costs, so the engine learns that from traffic.
    pub(super) fn has_seen_negative_cost(&self, rule: usize) -> bool {
        self.negative_cost_seen_by_rule[rule].load(Ordering::Relaxed)
    }

    pub(super) fn outcome_dependent_limit(&self, counter_prefix: &str) -> Option<&Limit> {
        self.indexed_outcome_dependent_limit(counter_prefix).map(|(_, limit)| limit)
    }

    pub(super) fn indexed_outcome_dependent_limit(&self, counter_prefix: &str) -> Option<(RuleAndLimitIndex, &Limit)> {
        let &(rule, limit) = self.outcome_dependent_limits.get(counter_prefix)?;
        Some(((rule, limit), &self.policy.rules[rule].limits[limit]))
    }

    /// Returns each budget limit together with its rule's index and its rule.
    pub(super) fn budgets(&self) -> impl Iterator<Item = (usize, &Rule, &Limit)> {
        self.budgets
            .iter()
            .map(|&(index, limit)| (index, &self.policy.rules[index], &self.policy.rules[index].limits[limit]))
    }

    /// Updates the domain's outcome monitor, missing-key detector, traffic counts and alerts from a decision.
    pub(super) fn record_decision(&self, decision: &Decision<'_>, request: &Request<'_>) {
        if decision.outcome_ticket.is_some() {
            self.outcome_monitor.record_ticket(decision, request);
        }
        self.missing_key_detector.observe(decision, request);
        self.count_decision(decision);
        for (charge, limit_status) in decision.charge_plan.charges.iter().zip(&decision.limit_statuses) {
            if limit_status.limit.alert_percentages.is_some() {
                let newly_used = limit_status.reading.map_or(0, |reading| reading.cost_added_by_charge);
                self.record_usage(charge, limit_status, newly_used, || {
                    self.policy.describe_key(Some(limit_status.rule), request)
                });
            }
        }
    }

    pub(super) fn record_usage(
        &self,
        charge: &Charge,
        limit_status: &LimitStatus<'_>,
        newly_used: u64,
        describe_key: impl Fn() -> String,
    ) {
        if limit_status.limit.is_budget() {
            self.observer.on_budget_reading(limit_status);
        }
        let source = ReadingSource::Use { newly_used };
        self.alert_watcher.observe(source, charge, limit_status, describe_key);
    }
}

#[derive(Default)]
pub struct Domains {
    by_name: ArcSwap<HashMap<Box<[u8]>, Arc<Domain>>>,
    pub overrides: OperatorOverrides,
    pub new_labels: super::RecordLabelQueue,
}

impl Domains {
    pub fn replace(&self, domains: impl IntoIterator<Item = Arc<Domain>>) {
        let by_name = domains.into_iter().map(|domain| (domain.policy.domain.as_bytes().into(), domain));
        self.flush_observers();
        for (name, old) in self.by_name.swap(Arc::new(by_name.collect())).iter() {
            if let Some(new) = self.get(name).filter(|new| !Arc::ptr_eq(new, old)) {
                new.alert_watcher.inherit(&old.alert_watcher);
                new.traffic.inherit(&old.traffic);
                new.outcome_monitor.inherit(&old.outcome_monitor);
            }
        }
    }

    pub fn get(&self, name: &[u8]) -> Option<Arc<Domain>> {
        self.by_name.load().get(name).cloned()
    }

    pub fn contains(&self, name: &[u8]) -> bool {
        self.by_name.load().contains_key(name)
    }

    pub fn all(&self) -> Vec<Arc<Domain>> {
        self.by_name.load().values().cloned().collect()
    }

    /// Returns a short digest that is the same on all instances that have loaded the same policies.
    pub fn policy_digest(&self) -> String {
        let domains = self.by_name.load();
        let mut digests: Vec<_> = domains.values().map(|domain| domain.policy.digest.as_str()).collect();
        digests.sort_unstable();
        match digests[..] {
            [only] => only.into(),
            _ => hex::encode(&blake3::hash(digests.join(",").as_bytes()).as_bytes()[..4]),
        }
    }

    pub fn flush_observers(&self) {
        self.all().iter().for_each(|domain| domain.observer.on_flush());
    }

    pub(super) fn has_concurrency_limits(&self) -> bool {
        self.by_name.load().values().any(|domain| domain.has_concurrency_limits)
    }

    /// Returns the only loaded domain, or `None` unless exactly one domain is loaded.
    pub fn single_domain(&self) -> Option<Arc<Domain>> {
        let domains = self.by_name.load();
        domains.values().next().filter(|_| domains.len() == 1).cloned()
    }
}
