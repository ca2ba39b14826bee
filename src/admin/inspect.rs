//! Implements `POST /v1/inspect`, which reports one client's counters and bans.

use tidegate_engine::{
    engine::{InspectedCounter, LimitStatus},
    limit::{WaitTime, ceil_seconds},
    policy::{Policy, RuleSelection},
    request::{AttributeId, RequestAttributes},
};

use super::{
    AdminError, AdminService,
    api::{
        ClientCounters, ClientRecords, ClientSelector, InspectClientResponse, LimitCounterRow, RuleMissingKeyAttributes,
    },
    client_selector,
    search::client_reading::ClientReading,
};

impl AdminService {
    pub(super) async fn inspect_client(&self, client: &ClientSelector) -> Result<InspectClientResponse, AdminError> {
        let (domain, request) =
            (self.find_domain(&client.domain)?, client_selector::request_from_attributes(&client.attributes));
        let (policy, schema) = (&domain.policy, &domain.policy.schema);
        self.engine.set_request_time(&domain, &request);
        let (named_ids, blocked, counters) = {
            let attributes = RequestAttributes::new(schema, &request);
            let named_ids = client_selector::require_all_attributes_valid(&client.attributes, schema, &attributes)?;
            // The report includes counters keyed by attributes derived from the given ones, such as a phone's country.
            let key_ids: Vec<_> = schema.iter().map(|(id, _)| id).filter(|_| !named_ids.is_empty()).collect();
            let blocked = matches!(self.engine.select_rules(&domain, &attributes), RuleSelection::Blocked(_));
            (named_ids, blocked, self.engine.find_counters(&domain, &attributes, &key_ids))
        };
        let counters = self.engine.read_counters(counters).await?;
        let wrong_guesses = self.wrong_otp_guess_rows(policy, &request, false).await?;
        let counters = ClientCounters {
            domain: policy.domain.clone(),
            blocked,
            counters: LimitCounterRow::from_counters(&counters).chain(wrong_guesses).collect(),
            incomplete: rules_missing_key_attributes(policy, &named_ids, &counters),
        };
        // The search comes last, because reading the counters moves them from a previous secret.
        let reading = ClientReading::from_values(&self.engine, &domain, client.attributes.clone());
        let found = match reading.filter(|_| !named_ids.is_empty()) {
            Some(reading) => {
                let scan = self.scan_for_keys(std::slice::from_ref(&reading), ClientReading::all_rules).await?;
                self.find_records(&reading, &scan).await?
            }
            None => ClientRecords::from_unsorted(Vec::new(), true),
        };
        Ok(InspectClientResponse { counters, found })
    }
}

impl LimitCounterRow {
    pub(super) fn from_counters(counters: &[InspectedCounter<'_>]) -> impl Iterator<Item = Self> {
        counters.iter().map(|InspectedCounter { limit_status, masked_key: key, .. }| Self::new(limit_status, key))
    }

    pub(super) fn new(status: &LimitStatus<'_>, key: &str) -> Self {
        let LimitStatus { rule, limit, effective, reading, .. } = *status;
        let ban = reading.and_then(|reading| reading.ban_remaining);
        Self {
            rule: rule.name.clone(),
            limit: effective.describe(),
            key: key.into(),
            used: reading.map(|reading| limit.display_amount(reading.used)),
            remaining: reading.map(|reading| limit.display_amount(reading.remaining)),
            seconds_to_reset: reading.filter(|_| !limit.is_balance()).map(|reading| ceil_seconds(reading.reset_after)),
            is_unlimited: effective.is_unlimited(),
            banned: ban.is_some(),
            ban_ends_in: ban.and_then(wait_seconds_if_finite),
            arithmetic: status.describe_conversion(),
        }
    }
}

/// Returns the wait in seconds, rounded up, or `None` if the wait never ends.
pub fn wait_seconds_if_finite(wait: WaitTime) -> Option<u64> {
    if let WaitTime::For(wait) = wait { Some(ceil_seconds(wait)) } else { None }
}

/// Returns the rules that could not be inspected because their keys need attributes that the operator did not give.
pub fn rules_missing_key_attributes(
    policy: &Policy,
    named_ids: &[AttributeId],
    found: &[InspectedCounter<'_>],
) -> Vec<RuleMissingKeyAttributes> {
    let skipped = policy.rules.iter().enumerate().filter(|&(index, rule)| {
        rule.key.iter().flatten().any(|id| named_ids.contains(id))
            && !rule.limits.is_empty()
            && found.binary_search_by_key(&index, |counter| counter.limit_status.rule_index).is_err()
    });
    skipped
        .map(|(_, rule)| RuleMissingKeyAttributes { rule: rule.name.clone(), key: rule.describe_key(&policy.schema) })
        .collect()
}
