//! `inspect` and `reset`: one client's counters and bans.

use serde::Serialize;
use serde_json::{Number, Value, json};

use super::{
    Admin, AdminError,
    subject::{self, Subject},
};
use crate::{
    engine::{Inspected, Standing},
    limit::{Wait, seconds_up},
    policy::{Policy, Selection},
    request::{AttributeId, Attributes},
};

impl Admin {
    pub(super) async fn inspect(&self, subject: &Subject) -> Result<Value, AdminError> {
        self.examine(subject, false).await
    }

    pub(super) async fn reset(&self, subject: &Subject) -> Result<Value, AdminError> {
        subject::require_some(&subject.attributes)?;
        self.examine(subject, true).await
    }

    /// Tells how things stood before any reset.
    async fn examine(&self, subject: &Subject, resets: bool) -> Result<Value, AdminError> {
        let (domain, request) = (self.domain(&subject.domain)?, subject::request_with(&subject.attributes));
        let (policy, schema) = (&domain.policy, &domain.policy.schema);
        let (named, blocked, shown, inspecting) = {
            let attributes = Attributes::new(schema, &request);
            let named = subject.attributes.keys().map(|name| subject::readable(name, schema, &attributes));
            let named = named.collect::<Result<Vec<_>, _>>()?;
            // A number's prefix and country have other clients too, so they are shown but not reset.
            let usable =
                if resets || named.is_empty() { named.clone() } else { schema.iter().map(|(id, _)| id).collect() };
            let blocked = matches!(self.engine.select(&domain, &attributes), Selection::Blocked(_));
            let shown =
                attributes.describe(named.iter().filter_map(|&id| Some((id, attributes.get(id).ok()?.first()?))));
            let inspecting = self.engine.counters_of(&domain, &attributes, &usable);
            (named, blocked, shown, inspecting)
        };
        let counters = self.engine.inspect(inspecting).await?;
        let guesses = self.guesses(policy, &request, resets).await?;
        if resets {
            self.engine.clear(&counters).await?;
            for mark in counters.iter().filter_map(|counter| counter.mark.as_ref()) {
                self.remove_ban(mark).await?;
            }
            tracing::warn!(
                domain = policy.domain,
                key = shown,
                counters = counters.len(),
                "an operator has reset a client"
            );
        }
        let rows: Vec<_> =
            counters.iter().map(|Inspected { standing, key, .. }| Row::of(standing, key)).chain(guesses).collect();
        Ok(
            json!({ "domain": policy.domain, "blocked": blocked, "counters": rows, "incomplete": incomplete(policy, &named, &counters) }),
        )
    }
}

/// One counter, as operators see it. The numbers are missing while the store is down.
#[derive(Serialize)]
pub struct Row {
    pub rule: String,
    pub limit: String,
    pub key: String,
    pub used: Option<Number>,
    pub remaining: Option<Number>,
    pub reset: Option<u64>,
    pub banned: bool,
    pub ban_ends_in: Option<u64>,
}

impl Row {
    pub fn of(&Standing { rule, limit, reading, .. }: &Standing<'_>, key: &str) -> Self {
        let ban = reading.and_then(|reading| reading.ban);
        Self {
            rule: rule.name.clone(),
            limit: limit.describe(),
            key: key.into(),
            used: reading.map(|reading| limit.figure(reading.used)),
            remaining: reading.map(|reading| limit.figure(reading.remaining)),
            reset: reading.map(|reading| seconds_up(reading.reset)),
            banned: ban.is_some(),
            ban_ends_in: ban.and_then(seconds_of),
        }
    }
}

pub fn seconds_of(wait: Wait) -> Option<u64> {
    if let Wait::For(wait) = wait { Some(seconds_up(wait)) } else { None }
}

/// The rules whose keys have one of the attributes, and need others too.
fn incomplete(policy: &Policy, named: &[AttributeId], found: &[Inspected<'_>]) -> Value {
    let missed = policy.rules.iter().enumerate().filter(|&(index, rule)| {
        rule.key.iter().flatten().any(|id| named.contains(id))
            && !rule.limits.is_empty()
            && found.binary_search_by_key(&index, |counter| counter.standing.rule_index).is_err()
    });
    missed.map(|(_, rule)| json!({ "rule": rule.name, "key": rule.describe_key(&policy.schema) })).collect()
}
