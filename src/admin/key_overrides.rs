//! Implements `POST /v1/override` and `GET /v1/overrides`, which set, clear and list the amounts of single keys.

use std::sync::Arc;

use foldhash::HashMap;
use tidegate_engine::{
    engine::{ClientName, Domain, InspectedCounter, LimitStatus},
    limit::{Money, UNLIMITED, ceil_seconds},
    policy::{self, KeyAmountId, Limit, Rule},
    store::{Key, OverrideList},
};

use super::{
    AdminError, AdminService,
    api::{ChangeKind, OverrideRequest, OverrideResponse, OverrideRow, OverridesPage, Reason, amount_text},
    history::OperatorChange,
    inspect::wait_seconds_if_finite,
    limit_selector::select_limit,
    overrides::{KeyOverride, with_duration},
    rule_key::{RuleKeyCounters, find_rule, require_trimmed_values},
};

/// A page of the route ends once it has this many rows, or has read this many of the store's pages.
const ROWS_PER_PAGE: usize = 1000;
const MAX_STORE_PAGES_PER_PAGE: usize = 16;

impl AdminService {
    pub(super) async fn change_override(&self, request: &OverrideRequest) -> Result<OverrideResponse, AdminError> {
        let domain = self.find_domain(&request.domain)?;
        let found = self.find_rule_key(&domain, &request.rule, &request.attributes)?;
        require_trimmed_values(&request.attributes, &domain.policy.schema)?;
        if request.attributes.len() > found.rule.key.len() {
            let key = found.rule.describe_key(&domain.policy.schema);
            return Err(AdminError::BadRequest(format!("an override applies under every plan; give only `{key}`")));
        }
        match (&request.to, request.clear, &request.duration) {
            (Some(amount), false, _) => self.set_override(request, &found, &amount_text(amount)).await,
            (None, true, None) => self.clear_overrides(request, &found).await,
            _ => Err(AdminError::BadRequest("give either `to`, with or without `for`, or `clear: true`".into())),
        }
    }

    /// Returns a counter's override as the store has it, or `None` if none is in force.
    pub(super) async fn override_of(&self, counter: &InspectedCounter<'_>) -> Result<Option<OverrideRow>, AdminError> {
        let entry = self.override_sync.read_key_override(counter.key()).await?;
        Ok(entry.map(|entry| self.override_row(entry, Some((counter.limit_status.rule, counter.limit_status.limit)))))
    }

    async fn set_override(
        &self,
        request: &OverrideRequest,
        found: &RuleKeyCounters<'_>,
        amount: &str,
    ) -> Result<OverrideResponse, AdminError> {
        let counter = select_counter(found, request.limit.as_deref())?;
        let (key, limit) = (counter.key(), counter.limit_status.limit);
        let amount = limit.parse_amount(amount)?;
        let duration = request.duration.as_deref().map(str::trim).filter(|text| !text.eq_ignore_ascii_case("forever"));
        let duration = duration.map(policy::parse_duration).transpose()?;
        let ends_at = match duration {
            Some(duration) => Some(self.stores[0].current_time().await? + duration),
            None => None,
        };
        let entry = KeyOverride {
            counter: key.name().into(),
            amount,
            is_money: limit.counts_money(),
            ends_at_micros: ends_at.map(|time| time.0),
            reason: request.reason.clone().and_then(Reason::into_text),
            masked_key: key.has_hashed_value().then(|| counter.masked_key.clone()),
            secret_id: key.has_hashed_value().then(|| self.engine.hasher.secret_id()),
        };
        let in_policy = self.describe_amount_in_policy(found, key).await?;
        let before = self.override_sync.set_key_override(key, &entry).await?;
        self.engine.extend_rate_expiry(counter, amount).await;

        let row = |entry| self.override_row(entry, Some((found.rule, limit)));
        let (new, before) = (OverrideRow { ends_in: duration.map(ceil_seconds), ..row(entry) }, before.map(row));
        self.record_override(
            &new,
            before.as_ref().map_or(in_policy, OverrideRow::describe),
            Some(&new),
            request.reason.as_ref(),
        )
        .await?;
        let is_tripped = self.engine.domains.overrides.limits.budget_ceiling(limit) == Some(0);
        Ok(OverrideResponse { new: Some(new), before: before.into_iter().collect(), is_tripped })
    }

    /// Names the amount that a counter has without an override, under the plan that its key has recorded.
    async fn describe_amount_in_policy(&self, found: &RuleKeyCounters<'_>, key: &Key) -> Result<String, AdminError> {
        let has_plans = found.rule.limits.iter().any(|limit| limit.plan_attribute().is_some());
        let counters = found.counters.clone();
        let counters = if has_plans { self.engine.read_counters(counters).await? } else { counters };
        let statuses = counters.iter().filter(|counter| counter.key() == key).map(|counter| counter.limit_status);
        let describe = |LimitStatus { limit, effective, .. }| {
            format!(
                "{} ({})",
                limit.unit.format_limit(effective.amount_in_policy()),
                effective.plan_name().unwrap_or("policy")
            )
        };
        Ok(statuses.map(describe).collect())
    }

    async fn clear_overrides(
        &self,
        request: &OverrideRequest,
        found: &RuleKeyCounters<'_>,
    ) -> Result<OverrideResponse, AdminError> {
        let keys: Vec<_> = match request.limit.as_deref() {
            Some(wanted) => vec![select_counter(found, Some(wanted))?.key()],
            None => found.counters.iter().map(InspectedCounter::key).collect(),
        };
        let row = |entry: KeyOverride| {
            let limit = found.rule.limits.iter().find(|limit| limit.counter_prefix == entry.key().limit_name());
            self.override_row(entry, limit.map(|limit| (found.rule, limit)))
        };
        let before: Vec<_> = self.override_sync.clear_key_overrides(&keys).await?.into_iter().map(row).collect();
        if before.is_empty() {
            return Err(AdminError::NotFound("there is no override to clear; `tidegate overrides` lists them".into()));
        }
        let entries = before.iter().map(|row| self.record_override(row, row.describe(), None, request.reason.as_ref()));
        futures_util::future::join_all(entries).await.into_iter().collect::<Result<(), _>>()?;
        Ok(OverrideResponse { new: None, before, is_tripped: false })
    }

    /// Removes an override by its id, which works even if its limit is gone.
    pub(super) async fn lift_override(&self, id: KeyAmountId) -> Result<Option<OperatorChange>, AdminError> {
        let (removed, domains) = (self.override_sync.remove_key_override(id).await?, self.engine.domains.all());
        Ok(removed.map(|entry| {
            let limit = limits_by_prefix(&domains).get(entry.key().limit_name()).copied();
            let row = self.override_row(entry, limit);
            OperatorChange { before: Some(row.describe()), ..row.to_change(ChangeKind::Lift, None) }
        }))
    }

    pub(super) async fn list_overrides(
        &self,
        domain: Option<&str>,
        rule: Option<&str>,
        cursor: Option<&str>,
    ) -> Result<OverridesPage, AdminError> {
        if let (Some(domain), Some(rule)) = (domain.map(|name| self.find_domain(name)).transpose()?, rule) {
            find_rule(&domain.policy, rule)?;
        }
        let mut next =
            cursor.unwrap_or("0").parse().ok().filter(|&bucket| bucket < OverrideList::KeyAmounts.bucket_count());
        next.ok_or_else(|| AdminError::BadRequest("this cursor is not from a page of overrides".into()))?;

        let (domains, mut rows) = (self.engine.domains.all(), Vec::new());
        let limits = limits_by_prefix(&domains);
        let is_wanted = |row: &OverrideRow| {
            domain.is_none_or(|domain| domain == row.domain) && rule.is_none_or(|rule| rule == row.rule)
        };
        for _ in 0..MAX_STORE_PAGES_PER_PAGE {
            let Some(first_bucket) = next.filter(|_| rows.len() < ROWS_PER_PAGE) else {
                break;
            };
            let entries;
            (entries, next) = self.override_sync.key_overrides_from(first_bucket).await?;
            let row = |entry: KeyOverride| {
                let limit = limits.get(entry.key().limit_name()).copied();
                self.override_row(entry, limit)
            };
            rows.extend(entries.into_iter().map(row).filter(is_wanted));
        }
        Ok(OverridesPage { overrides: rows, next_cursor: next.map(|bucket| bucket.to_string()) })
    }

    /// Without `limit`, the row has the names that the rule and the limit have in the counter's name.
    fn override_row(&self, entry: KeyOverride, limit: Option<(&Rule, &Limit)>) -> OverrideRow {
        let counter = entry.key();
        let (stored_rule, values) = counter.rule_and_values();
        let stored_limit = || counter.limit_name().rsplit(':').next().unwrap_or_default().into();
        OverrideRow {
            id: KeyAmountId::of(&counter).to_string(),
            domain: String::from_utf8_lossy(&counter.domain()).into(),
            rule: limit.map_or(stored_rule, |(rule, _)| rule.name.clone()),
            limit: limit.map_or_else(stored_limit, |(_, limit)| limit.describe()),
            to: match entry.amount {
                UNLIMITED => "unlimited".into(),
                amount if entry.is_money => Money(amount).to_string().parse().unwrap_or_default(),
                amount => amount.into(),
            },
            ends_in: wait_seconds_if_finite(self.override_sync.time_left(&entry)),
            needs_previous_secret: entry.secret_id.is_some() && self.is_outdated_secret(entry.secret_id.as_deref()),
            is_unused: limit.is_none(),
            label: entry.masked_key.unwrap_or_else(|| ClientName::from_key(values).label),
            key: values.into(),
            reason: entry.reason,
        }
    }

    async fn record_override(
        &self,
        subject: &OverrideRow,
        before: String,
        after: Option<&OverrideRow>,
        reason: Option<&Reason>,
    ) -> Result<(), AdminError> {
        let (before, after) = (Some(before), after.map(OverrideRow::describe));
        let (OverrideRow { domain, rule, limit, label, .. }, to) = (subject, after.as_deref().unwrap_or("policy"));
        tracing::warn!(domain, rule, limit, key = label, to, "an operator has overridden a limit");
        self.record_change(OperatorChange { before, after, ..subject.to_change(ChangeKind::Override, reason) }).await
    }
}

impl OverrideRow {
    fn describe(&self) -> String {
        with_duration(&self.amount_text(), self.ends_in)
    }

    fn to_change(&self, kind: ChangeKind, reason: Option<&Reason>) -> OperatorChange {
        OperatorChange {
            rule: Some(self.rule.clone()),
            limit: Some(self.limit.clone()),
            client: (!self.key.is_empty()).then(|| ClientName { label: self.label.clone(), key: self.key.clone() }),
            ..OperatorChange::new(kind, &self.domain, reason)
        }
    }
}

impl KeyOverride {
    /// The key is only for reading the parts of its name, so its shard does not matter.
    fn key(&self) -> Key {
        Key::from_stored_name(self.counter.clone(), 0)
    }
}

fn limits_by_prefix(domains: &[Arc<Domain>]) -> HashMap<&str, (&Rule, &Limit)> {
    let rules = domains.iter().flat_map(|domain| &domain.policy.rules);
    rules.flat_map(|rule| rule.limits.iter().map(move |limit| (&*limit.counter_prefix, (rule, limit)))).collect()
}

/// Without `wanted`, selects among the rule's `fixed` limits and budgets if it has any, and never a balance if there is
/// another limit.
fn select_counter<'c, 'd>(
    RuleKeyCounters { rule, counters }: &'c RuleKeyCounters<'d>,
    wanted: Option<&str>,
) -> Result<&'c InspectedCounter<'d>, AdminError> {
    let rank = |limit: &Limit| wanted.is_none().then(|| (limit.has_windows(), !limit.is_balance()));
    let best = rule.limits.iter().map(rank).max();
    let candidates = counters.iter().filter(|counter| Some(rank(counter.limit_status.limit)) == best);
    let counter = select_limit(candidates.collect(), |counter| counter.limit_status.limit, wanted, "limit")?;
    if counter.limit_status.limit.is_balance() {
        return Err(AdminError::BadRequest("a balance takes no override; change it with `tidegate credit`".into()));
    }
    Ok(counter)
}
