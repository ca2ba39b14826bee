//! Publishes how many requests and clients the shadow limits would refuse. Only domains and rules become labels.

use foldhash::HashMap;
use metrics::Counter;
use tidegate_engine::policy::Policy;

use super::ClientRefusals;
use crate::telemetry::zero_on_drop_gauge::ZeroOnDropGauge;

/// Returns a counter for each rule that has a shadow limit, by the rule's index.
pub fn refusal_counters(policy: &Policy) -> HashMap<usize, Counter> {
    let rules = policy.rules.iter().enumerate();
    let counters =
        rules.filter(|(_, rule)| rule.limits.iter().any(|limit| limit.is_shadow_mode)).map(|(index, rule)| {
            let labels = [("domain", policy.domain.clone()), ("rule", rule.name.clone())];
            (index, metrics::counter!("tidegate_shadow_refusals_total", &labels))
        });
    counters.collect()
}

/// Holds a gauge for each domain and rule that has lately had clients to refuse.
#[derive(Default)]
pub struct ShadowClientGauges(HashMap<[String; 2], ZeroOnDropGauge>);

impl ShadowClientGauges {
    pub fn update(&mut self, clients: &[ClientRefusals]) {
        let mut counts = HashMap::<_, u32>::default();
        for client in clients {
            *counts.entry([client.domain.clone(), client.rule.clone().unwrap_or_default()]).or_default() += 1;
        }
        self.0.retain(|names, _| counts.contains_key(names));
        for (names, count) in counts {
            let gauge = self.0.entry(names).or_insert_with_key(|[domain, rule]| {
                ZeroOnDropGauge(
                    metrics::gauge!("tidegate_shadow_clients", "domain" => domain.clone(), "rule" => rule.clone()),
                )
            });
            gauge.0.set(count);
        }
    }
}
