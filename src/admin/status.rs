//! Reports the policies that this instance has loaded, the clients that it has refused most, and the whole fleet.

use tidegate_engine::{engine::Domain, policy::Limit};

use super::{
    AdminService,
    access_control::Access,
    api::{FleetResponse, PolicyDomainStatus, RefusalCount, RuleSummary, StatusResponse},
};
use crate::telemetry::ClientRefusals;

const MAX_LISTED_REFUSED_KEYS: usize = 20;
const MAX_LISTED_RULES: usize = 500;

impl AdminService {
    pub(super) fn status(&self, access: Access) -> StatusResponse {
        let activity = &self.fleet.local.activity;
        let (refusals, in_shadow) = (activity.most_refused(), activity.most_refused_in_shadow());
        StatusResponse {
            version: env!("CARGO_PKG_VERSION"),
            store: self.store_kind,
            may_change: access == Access::Change,
            domains: self.sorted_domains().iter().map(|domain| domain_status(domain, &refusals, &in_shadow)).collect(),
        }
    }

    pub(super) async fn fleet_status(&self) -> FleetResponse {
        self.fleet.view().await.to_response(self.store_kind)
    }
}

fn domain_status(domain: &Domain, refusals: &[ClientRefusals], in_shadow: &[ClientRefusals]) -> PolicyDomainStatus {
    let policy = &domain.policy;
    let rules = policy.rules.iter().take(MAX_LISTED_RULES).map(|rule| RuleSummary {
        name: rule.name.clone(),
        key: rule.describe_key(&policy.schema),
        limits: rule.limits.iter().map(Limit::describe).collect(),
    });
    let list = |clients: &[ClientRefusals], most| {
        let rows = clients.iter().filter(|client| client.domain == policy.domain).map(|client| RefusalCount {
            rule: client.rule.clone().unwrap_or_default(),
            key: client.label.clone(),
            count: client.last_5m,
        });
        rows.take(most).collect()
    };
    PolicyDomainStatus {
        name: policy.domain.clone(),
        rule_count: policy.rules.len(),
        rules: rules.collect(),
        most_refused: list(refusals, MAX_LISTED_REFUSED_KEYS),
        would_refuse: list(in_shadow, ClientRefusals::MAX_REPORTED_IN_SHADOW),
    }
}
