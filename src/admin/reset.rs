//! Implements `POST /v1/reset`, which clears one client's counters and lifts its bans.

use futures_util::future::try_join_all;
use tidegate_engine::{
    engine::{ClientName, InspectedCounter},
    policy::{self, Limit, OtpConfig, Policy, Rule, RuleSelection},
    request::{RequestAttributes, RequestField},
    store::Key,
};

use super::{
    AdminError, AdminService,
    api::{
        BanRow, ChangeKind, ClientCounters, LimitCounterRow, RecordKind, ResetCountersRequest, ResetCountersResponse,
    },
    client_selector,
    history::OperatorChange,
    inspect::rules_missing_key_attributes,
    rule_key::require_whole_key,
};

const MAX_CONCURRENT_REMOVALS: usize = 256;

impl AdminService {
    /// Clears the client's counters. The response lists their earlier values, and the counters and bans that remain.
    pub(super) async fn reset_client_counters(
        &self,
        ResetCountersRequest { domain, attributes: values, rule, reason }: &ResetCountersRequest,
    ) -> Result<ResetCountersResponse, AdminError> {
        let (domain, mut request) = (self.find_domain(domain)?, client_selector::request_from_attributes(values));
        let (policy, schema) = (&domain.policy, &domain.policy.schema);
        let purpose = if let Some(name) = rule {
            resolve_otp_purpose(policy, name)?
        } else {
            client_selector::require_at_least_one_attribute(values)?;
            None
        };
        let is_chosen = |name: &str| rule.as_ref().is_none_or(|chosen| chosen == name);
        self.engine.set_request_time(&domain, &request);

        // Only counters keyed by the attributes that the operator gave are cleared. Counters keyed by a derived
        // attribute, such as a phone number's country, also count other clients.
        let (named_ids, blocked, client_label, key_parts, counters) = {
            let attributes = RequestAttributes::new(schema, &request);
            let named_ids = client_selector::require_all_attributes_valid(values, schema, &attributes)?;
            let blocked = matches!(self.engine.select_rules(&domain, &attributes), RuleSelection::Blocked(_));
            let client_label =
                attributes.describe(named_ids.iter().filter_map(|&id| Some((id, attributes.get(id).ok()?.first()?))));
            let key_parts = self.engine.single_attribute_keys(&domain, &attributes, &named_ids);
            let counters = self.engine.find_counters(&domain, &attributes, &named_ids);
            (named_ids, blocked, client_label, key_parts, counters)
        };
        let mut counters = self.engine.read_counters(counters).await?;
        let incomplete = rules_missing_key_attributes(policy, &named_ids, &counters);
        counters.retain(|counter| is_chosen(&counter.limit_status.rule.name));
        // A part of a key can still lift bans. For a billed limit it would look like a reset and clear nothing.
        if let Some(named) = policy.rules.iter().find(|other| rule.as_ref() == Some(&other.name))
            && counters.is_empty()
            && named.limits.iter().any(is_billed)
            && !named.has_banning_limit()
        {
            require_whole_key(named, &named_ids, schema)?;
        }
        let is_kept = |counter: &InspectedCounter<'_>| {
            let limit = counter.limit_status.limit;
            rule.is_none() && (limit.is_budget() || is_billed(limit))
        };
        let (kept, cleared): (Vec<_>, Vec<_>) = counters.into_iter().partition(is_kept);

        request
            .supplied_attributes
            .extend(purpose.map(|name| RequestField::new(OtpConfig::PURPOSE_ATTRIBUTE.as_bytes(), name.as_bytes())));
        let wrong_guesses = if rule.is_none() || purpose.is_some() {
            self.wrong_otp_guess_rows(policy, &request, true).await?
        } else {
            Vec::new()
        };
        self.engine.clear_counters(&cleared).await?;
        let ban_keys: Vec<_> = cleared.iter().flat_map(|counter| &counter.ban_keys).collect();
        for chunk in ban_keys.chunks(MAX_CONCURRENT_REMOVALS) {
            try_join_all(chunk.iter().map(|ban| self.remove_ban(ban))).await?;
        }

        // A ban keyed by more attributes than the operator gave, such as account plus IP address, may be on an
        // attacker. Such a ban is lifted only if the operator names its rule.
        let may_still_ban = |other: &Rule| {
            other.has_banning_limit()
                && other.key.iter().flatten().any(|id| named_ids.contains(id))
                && cleared.iter().all(|counter| counter.limit_status.rule.name != other.name)
        };
        let (mut lifted_bans, mut remaining_bans) = (Vec::new(), Vec::new());
        if policy.rules.iter().any(may_still_ban) {
            for (key, row) in self.find_client_bans(&policy.domain, &key_parts).await? {
                if rule.is_some() && row.rule == *rule {
                    self.remove_ban(&key).await?;
                    lifted_bans.push(row);
                } else {
                    remaining_bans.push(row);
                }
            }
        }
        let counters: Vec<_> = LimitCounterRow::from_counters(&cleared).chain(wrong_guesses).collect();
        let key = key_parts.iter().filter_map(|keys| Some(keys.first()?.attribute_values())).collect::<Vec<_>>();
        self.record_change(OperatorChange {
            rule: rule.clone(),
            client: Some(ClientName { label: client_label.clone(), key: key.join(",") }),
            before: describe_cleared(&counters, &lifted_bans),
            ..OperatorChange::new(ChangeKind::Reset, &policy.domain, reason.as_ref())
        })
        .await?;
        self.wait_for_other_instances().await;
        tracing::warn!(
            domain = policy.domain,
            key = client_label,
            rule,
            counters = cleared.len(),
            "an operator has reset a client"
        );
        Ok(ResetCountersResponse {
            before: ClientCounters { domain: policy.domain.clone(), blocked, counters, incomplete },
            kept_budgets: LimitCounterRow::from_counters(&kept).collect(),
            lifted_bans,
            remaining_bans,
        })
    }

    /// Returns the bans whose keys contain at least one of the client's attribute values and contradict none of them.
    async fn find_client_bans(&self, domain: &str, key_parts: &[Vec<Key>]) -> Result<Vec<(Key, BanRow)>, AdminError> {
        let belongs_to_client = |ban: &Key| {
            let agrees =
                |equivalents: &Vec<Key>| equivalents.iter().filter_map(|part| ban.matches_attribute(part)).max();
            let mut matches = key_parts.iter().filter_map(agrees).peekable();
            ban.domain() == domain.as_bytes() && matches.peek().is_some() && matches.all(|agrees| agrees)
        };
        let mut bans = Vec::new();
        for store in &self.stores {
            let (now, mut next) = (store.current_time().await?, Some((0, 0)));
            while let Some(from) = next {
                let page = store.find_bans(from).await?;
                for (key, state) in page.bans.into_iter().filter(|(key, _)| belongs_to_client(key)) {
                    if let Some(row) = BanRow::from_stored_ban(&key, &state, now) {
                        let row = self.describe_digests(&**store, &key, row).await?;
                        bans.push((key, row));
                    }
                }
                next = page.next_cursor;
            }
        }
        bans.retain(|(_, row)| row.kind == RecordKind::Ban);
        // A Redis scan may return the same key twice.
        bans.sort_by_key(|(key, _)| key.operator_facing_id());
        bans.dedup_by_key(|(key, _)| key.operator_facing_id());
        Ok(bans)
    }
}

/// Returns whether a customer is billed by the limit's counters, so that only a reset that names its rule clears them.
pub fn is_billed(limit: &Limit) -> bool {
    limit.is_balance() || limit.is_retained()
}

/// Says what a reset has cleared, for the history. Returns `None` if nothing was counted or banned.
fn describe_cleared(counters: &[LimitCounterRow], bans: &[BanRow]) -> Option<String> {
    let counters =
        counters.iter().filter_map(|row| Some(format!("{} {}: {}", row.rule, row.limit, row.describe_state()?)));
    let bans = bans.iter().map(|ban| format!("{} {}: banned", ban.rule.as_deref().unwrap_or_default(), ban.key));
    Some(counters.chain(bans).collect::<Vec<_>>().join("; ")).filter(|text| !text.is_empty())
}

impl LimitCounterRow {
    /// Returns `None` for a counter that has nothing to clear.
    pub(super) fn describe_state(&self) -> Option<String> {
        let (used, remaining) = (self.used.as_ref()?, self.remaining.as_ref()?);
        let ban = if self.banned { ", banned" } else { "" };
        self.holds_anything().then(|| format!("{used} used, {remaining} left{ban}"))
    }
}

/// Returns the one-time code purpose that a rule name of the form `codes.PURPOSE` refers to. Returns `None` for the
/// name of an ordinary rule, and fails for an unknown name.
fn resolve_otp_purpose<'p>(policy: &'p Policy, name: &str) -> Result<Option<&'p str>, AdminError> {
    let mut purposes = policy.otp.iter().flat_map(|codes| &codes.purposes).map(|purpose| purpose.name.as_str());
    let purpose = purposes.find(|&purpose| name.strip_prefix("codes.") == Some(purpose));
    let rules = policy.rules.iter().map(|rule| rule.name.as_str());
    if purpose.is_none() && !rules.clone().any(|rule| rule == name) {
        return Err(AdminError::NotFound(format!(
            "no rule is named `{name}`; {}",
            policy::unknown_word_help(name, rules)
        )));
    }
    Ok(purpose)
}
