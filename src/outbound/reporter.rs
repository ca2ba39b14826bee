//! Counts and logs one domain's decisions.

use std::{net::IpAddr, sync::OnceLock, time::Duration};

use metrics::{Counter, Histogram};
use parking_lot::Mutex;

use super::address_watch::AddressWatch;
use crate::{
    engine::{Decision, Observer, Standing, Verdict},
    policy::{Policy, Rule},
    request::{AttributeId, Attributes, Datum, Request},
    throttle::Throttle,
};

/// A verdict, or one of the two other values of the `verdict` label.
#[derive(Clone, Copy, PartialEq)]
enum Label {
    Verdict(Verdict),
    /// A shadow limit would have refused.
    Shadow,
    /// The caller got an error.
    Error,
}

impl Label {
    const COUNT: usize = Verdict::COUNT + 2;
    const ALLOW: Self = Self::Verdict(Verdict::Allow);

    fn index_and_name(self) -> (usize, &'static str) {
        match self {
            Self::Verdict(verdict) => (verdict as usize, verdict.name()),
            Self::Shadow => (Verdict::COUNT, "shadow"),
            Self::Error => (Verdict::COUNT + 1, "error"),
        }
    }
}

/// Handles are made at first use: a look-up by labels costs as much as a decision, and a rule
/// that never applies should add no series.
#[derive(Default)]
struct Series([OnceLock<Counter>; Label::COUNT]);

impl Series {
    fn increment(&self, label: Label, register: impl FnOnce(&'static str) -> Counter) {
        let (index, name) = label.index_and_name();
        self.0[index].get_or_init(|| register(name)).increment(1);
    }
}

struct RuleReport {
    decisions: Series,
    log: Throttle,
}

pub struct Reporter {
    requests: Series,
    duration: Histogram,
    /// One for each rule, and a last one for decisions that no rule made.
    rules: Box<[OnceLock<Box<RuleReport>>]>,
    addresses: Mutex<AddressWatch>,
    address_warning: Throttle,
}

impl Reporter {
    pub fn new(policy: &Policy) -> Self {
        Self {
            requests: Series::default(),
            duration: metrics::histogram!("tidegate_decision_duration_seconds"),
            rules: (0..=policy.rules.len()).map(|_| OnceLock::new()).collect(),
            addresses: Mutex::default(),
            address_warning: Throttle::new(1, Duration::from_mins(10)),
        }
    }

    fn report_rule(&self, policy: &Policy, request: &Request<'_>, rule: Option<usize>, label: Label, reason: &str) {
        let report = self.rules[rule.unwrap_or(policy.rules.len())].get_or_init(|| {
            Box::new(RuleReport { decisions: Series::default(), log: Throttle::new(10, Duration::from_secs(10)) })
        });
        let rule = rule.map(|index| &policy.rules[index]);
        let (domain, name) = (policy.domain.as_str(), rule.map_or("", |rule| &rule.name));
        report.decisions.increment(label, |verdict| {
            let (domain, name) = (domain.to_owned(), name.to_owned());
            metrics::counter!("tidegate_decisions_total", "domain" => domain, "rule" => name, "verdict" => verdict)
        });

        let (_, verdict) = label.index_and_name();
        let request_id = Datum::Text(request.id.into());
        let key = || describe_key(policy, rule, request);
        if label == Label::ALLOW {
            tracing::debug!(domain, rule = name, verdict, key = key(), %request_id, "allowed");
        } else if let Some(suppressed) = report.log.admit() {
            let event = if label == Label::Shadow { "would refuse" } else { "refused" };
            tracing::info!(domain, rule = name, verdict, reason, key = key(), %request_id, suppressed, "{event}");
        }
    }
}

impl Observer for Reporter {
    fn decided(&self, policy: &Policy, request: &Request<'_>, decision: Option<&Decision<'_>>, took: Duration) {
        self.duration.record(took);
        let label = decision.map_or(Label::Error, |decision| Label::Verdict(decision.verdict()));
        self.requests.increment(label, |verdict| {
            metrics::counter!("tidegate_requests_total", "domain" => policy.domain.clone(), "verdict" => verdict)
        });
        let Some(decision) = decision else {
            return;
        };

        let report = |rule, label, reason| self.report_rule(policy, request, rule, label, reason);
        match &decision.refusal {
            Some(refusal) if refusal.verdict >= Verdict::Invalid => {
                return report(refusal.rule.map(|(index, _)| index), label, &refusal.message);
            }
            None if decision.standings.is_empty() => return report(None, label, ""),
            _ => {}
        }
        for standings in decision.standings.chunk_by(|one, next| one.rule_index == next.rule_index) {
            let rule = Some(standings[0].rule_index);
            let gravest = |shadow: bool| {
                let over =
                    |standing: &&Standing<'_>| standing.limit.shadow == shadow && standing.verdict() != Verdict::Allow;
                standings.iter().filter(over).max_by_key(|standing| standing.verdict())
            };
            match (gravest(false), gravest(true)) {
                (Some(over), _) => report(rule, Label::Verdict(over.verdict()), &over.limit.label),
                (None, Some(over)) => report(rule, Label::Shadow, &over.limit.label),
                (None, None) if decision.refusal.is_none() => report(rule, Label::ALLOW, ""),
                // Another rule refused, so this one neither passed nor stopped the request.
                (None, None) => {}
            }
        }
    }

    fn saw_address(&self, policy: &Policy, address: IpAddr) {
        // A sample may miss a request, so no worker waits for another.
        if let Some(address) = self.addresses.try_lock().and_then(|mut watch| watch.observe(address))
            && self.address_warning.admit().is_some()
        {
            tracing::warn!(
                domain = policy.domain,
                %address,
                "nearly all requests come from one private address; if it is a proxy, \
                 `client_ip.trusted_proxies` is probably missing and all clients share its limits"
            );
        }
    }
}

/// The rule's key values, or with no rule the client's address.
fn describe_key(policy: &Policy, rule: Option<&Rule>, request: &Request<'_>) -> String {
    let attributes = Attributes::new(&policy.schema, request);
    let parts = match rule.map(|rule| rule.key_for(&attributes)) {
        Some(Ok(Some(key))) => key.iter().map(|part| part.attribute).collect(),
        _ => vec![AttributeId::IP],
    };
    let describe = |id| Some(format!("{}={}", policy.schema[id].name, attributes.get(id).ok()?.first()?.datum));
    parts.into_iter().filter_map(describe).collect::<Vec<_>>().join(",")
}
