//! The policies in force, which a reload swaps as a whole.

use std::{
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use arc_swap::ArcSwap;
use foldhash::HashMap;

use super::{Alert, Decision, Standing, Verification, Verifier, budgets::Alerts, outcomes::OutcomeWatch};
use crate::{
    policy::{Limit, Policy, Rule},
    request::{AttributeId, Request},
    store::{Charge, Plan},
};

/// Hears of what happens in one domain. It runs on the request path, so it must not wait.
pub trait Observer: Send + Sync {
    /// `decision` is `None` where the store was down and the caller got an error.
    fn decided(&self, policy: &Policy, request: &Request<'_>, decision: Option<&Decision<'_>>, took: Duration);

    /// A rule has counted or tested this client address.
    fn saw_address(&self, policy: &Policy, address: IpAddr);

    /// A rule needed this attribute from a body that the door did not carry.
    fn missed_body(&self, policy: &Policy, attribute: AttributeId);

    fn verified(&self, policy: &Policy, verification: Verification);

    fn began_to_hold(&self, delay: Duration);

    fn ceased_to_hold(&self, hung_up: bool);

    /// So a request that needs a delay is refused.
    fn found_no_place_to_hold(&self);

    /// A request succeeded, but its outcome lacks this usage, so its estimate stands.
    fn missed_usage(&self, policy: &Policy, name: &str);

    fn read_budget(&self, policy: &Policy, standing: &Standing<'_>);

    /// No other instance raises the same alert.
    fn alert(&self, policy: &Policy, alert: &Alert);

    /// Whether any instance has lately been told an outcome, now that one is due.
    fn outcomes_arrive(&self, policy: &Policy, arrive: bool);
}

/// A policy in service.
pub struct Domain {
    pub policy: Policy,
    pub(super) observer: Arc<dyn Observer>,
    pub(super) verifier: Option<Box<dyn Verifier>>,
    pub(super) alerts: Alerts,
    pub(super) outcomes: OutcomeWatch,
    /// For each rule, whether a caller has given cost back to it.
    refunded: Box<[AtomicBool]>,
    /// The limits that outcomes settle, by their key stems.
    settled: HashMap<Box<str>, Place>,
    budgets: Vec<Place>,
    has_slots: bool,
}

/// The indices of a rule, and of a limit in it.
type Place = (usize, usize);

impl Domain {
    pub fn new(policy: Policy, observer: Arc<dyn Observer>, verifier: Option<Box<dyn Verifier>>) -> Self {
        let limits = || {
            let rules = policy.rules.iter().enumerate();
            rules.flat_map(|(rule, Rule { limits, .. })| {
                limits.iter().enumerate().map(move |(index, limit)| ((rule, index), limit))
            })
        };
        let settled = limits().filter(|(_, limit)| limit.settlement.is_some());
        Self {
            observer,
            verifier,
            alerts: Alerts::default(),
            outcomes: OutcomeWatch::default(),
            refunded: policy.rules.iter().map(|_| AtomicBool::new(false)).collect(),
            settled: settled.map(|(place, limit)| (limit.key_stem.as_str().into(), place)).collect(),
            budgets: limits().filter(|(_, limit)| limit.budget.is_some()).map(|(place, _)| place).collect(),
            has_slots: limits().any(|(_, limit)| limit.algorithm.has_slots()),
            policy,
        }
    }

    /// Nothing in a policy says which rules get negative hits, so the first one tells.
    pub(super) fn is_refunded(&self, rule: usize, refunded_now: bool) -> bool {
        if refunded_now {
            self.refunded[rule].store(true, Ordering::Relaxed);
        }
        self.refunded[rule].load(Ordering::Relaxed)
    }

    pub(super) fn settled_limit(&self, key_stem: &str) -> Option<&Limit> {
        self.settled.get(key_stem).map(|&(rule, limit)| &self.policy.rules[rule].limits[limit])
    }

    /// Each with its rule's index, and its rule.
    pub(super) fn budgets(&self) -> impl Iterator<Item = (usize, &Rule, &Limit)> {
        self.budgets
            .iter()
            .map(|&(index, limit)| (index, &self.policy.rules[index], &self.policy.rules[index].limits[limit]))
    }

    /// Takes note of what a decision means beyond its own request.
    pub(super) fn review(&self, plan: &Plan, decision: &Decision<'_>, request: &Request<'_>) {
        if decision.ticket.is_some() {
            self.outcomes.ticket_issued();
        }
        for (charge, standing) in plan.charges.iter().zip(&decision.standings) {
            if standing.limit.budget.is_some() {
                self.review_budget(charge, standing, || self.policy.describe_key(Some(standing.rule), request));
            }
        }
    }

    pub(super) fn review_budget(&self, charge: &Charge, standing: &Standing<'_>, describe_key: impl Fn() -> String) {
        self.observer.read_budget(&self.policy, standing);
        self.alerts.notice(charge, standing, describe_key);
    }
}

#[derive(Default)]
pub struct Domains(ArcSwap<HashMap<Box<[u8]>, Arc<Domain>>>);

impl Domains {
    pub fn replace(&self, domains: impl IntoIterator<Item = Arc<Domain>>) {
        let by_name = domains.into_iter().map(|domain| (domain.policy.domain.as_bytes().into(), domain));
        self.0.store(Arc::new(by_name.collect()));
    }

    pub fn get(&self, name: &[u8]) -> Option<Arc<Domain>> {
        self.0.load().get(name).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Domain>> {
        self.0.load().values().cloned().collect()
    }

    pub(super) fn any_has_slots(&self) -> bool {
        self.0.load().values().any(|domain| domain.has_slots)
    }

    /// The domain, if exactly one is loaded.
    pub fn sole(&self) -> Option<Arc<Domain>> {
        let domains = self.0.load();
        domains.values().next().filter(|_| domains.len() == 1).cloned()
    }
}
