//! Says which client a refusal or a budget's charge belongs to, also when the rule has no key.
//!
//! A client is first known by a hash, which is cheap. Its name takes a second reading of the request, so a caller asks
//! for it only when the hash is new.

use std::hash::BuildHasher;

use foldhash::fast::FixedState;
use smallvec::{SmallVec, smallvec};

use super::{
    ClientName, Decision, LimitStatus, OperatorOverrides, Refusal, Verdict,
    key_names::{self, RuleKeyValues, StoreKeyNamer},
};
use crate::{
    policy::{ConditionAlternative, Limit, Policy, Rule, RuleSelection},
    request::{AttributeId, AttributeKind, AttributeSchema, KeyedHasher, NormalizedValue, Request, RequestAttributes},
    store::Key,
};

type AttributeIds = SmallVec<[AttributeId; 2]>;

pub struct RequestClient<'d> {
    /// Requests with the same hash are from the same client. One client may have several hashes.
    pub hash: u64,
    source: ClientSource<'d>,
}

enum ClientSource<'d> {
    Counter(&'d Rule, &'d Key),
    Attributes(AttributeIds),
}

impl<'d> RequestClient<'d> {
    fn from_counter((limit_status, key): (&LimitStatus<'d>, &'d Key)) -> Self {
        let hash = FixedState::default().hash_one(key.name().get(limit_status.limit.counter_prefix.len()..));
        Self { hash, source: ClientSource::Counter(limit_status.rule, key) }
    }

    /// Returns the client's name, which is empty if the request says nothing about its client.
    pub fn name(&self, policy: &Policy, request: &Request<'_>, hasher: &KeyedHasher) -> ClientName {
        let attributes = RequestAttributes::new(&policy.schema, request);
        let namer = StoreKeyNamer { schema: &policy.schema, hasher };
        let values = match &self.source {
            ClientSource::Attributes(ids) => first_values(ids, &attributes),
            ClientSource::Counter(rule, key) => {
                let parts = rule.key_for(&attributes).ok().flatten().unwrap_or_default();
                namer.find_values_of_key(&parts, key).unwrap_or_else(|| key_names::nth_key_value_combination(&parts, 0))
            }
        };
        namer.client_name(&values)
    }
}

impl Decision<'_> {
    /// Returns the key of the counter that refused the request, or the value that is blocked. If there is neither, the
    /// client is known by the key of another rule, or else by its address.
    pub fn refused_client(&self, request: &Request<'_>, hasher: &KeyedHasher) -> Option<RequestClient<'_>> {
        let refusal = self.refusal.as_deref()?;
        let has_refused = |limit_status: &LimitStatus<'_>| {
            refusal.rule.is_some_and(|(index, rule)| index == limit_status.rule_index && !rule.key.is_empty())
                && limit_status.verdict() == refusal.verdict
        };
        let counter = self.counters().find(|(limit_status, _)| has_refused(limit_status));
        Some(
            self.client_of(counter, request, hasher, |attributes| refused_attributes(self.policy, refusal, attributes)),
        )
    }

    /// Returns the index of each rule that has a shadow limit which would refuse the request, and the client, who is
    /// known as in [`Self::refused_client`]. It makes no difference whether another limit did refuse the request.
    pub fn shadow_refused_clients(
        &self,
        request: &Request<'_>,
        hasher: &KeyedHasher,
    ) -> SmallVec<[(usize, RequestClient<'_>); 1]> {
        let mut clients = SmallVec::<[(usize, RequestClient<'_>); 1]>::new();
        for (status, key) in self.counters() {
            if status.limit.is_shadow_mode
                && status.verdict() != Verdict::Allow
                && clients.last().is_none_or(|&(rule_index, _)| rule_index != status.rule_index)
            {
                let counter = (!status.rule.key.is_empty()).then_some((status, key));
                clients.push((
                    status.rule_index,
                    self.client_of(counter, request, hasher, |_| smallvec![AttributeId::IP]),
                ));
            }
        }
        clients
    }

    /// Returns the client that `counter` counts, or that another rule counts, or else that `fallback` identifies.
    fn client_of<'d>(
        &'d self,
        counter: Option<(&'d LimitStatus<'d>, &'d Key)>,
        request: &Request<'_>,
        hasher: &KeyedHasher,
        fallback: impl FnOnce(&RequestAttributes<'_>) -> AttributeIds,
    ) -> RequestClient<'d> {
        counter.or_else(|| self.client_counter()).map_or_else(
            || {
                let attributes = RequestAttributes::new(&self.policy.schema, request);
                let ids = fallback(&attributes);
                let key =
                    StoreKeyNamer { schema: &self.policy.schema, hasher }.key("", &first_values(&ids, &attributes));
                RequestClient { hash: key.stable_hash(), source: ClientSource::Attributes(ids) }
            },
            RequestClient::from_counter,
        )
    }

    /// Returns who spends the budget that has this status and counter: the counter's key, or the value that sets the
    /// price, or the key of another rule, or else the address.
    pub fn spender<'d>(&'d self, limit_status: &LimitStatus<'d>, counter: &'d Key) -> RequestClient<'d> {
        let counter = match limit_status.limit.price_attribute() {
            _ if !limit_status.rule.key.is_empty() => Some((limit_status, counter)),
            Some(_) => None,
            None => self.client_counter(),
        };
        counter.map_or_else(
            || RequestClient {
                hash: limit_status.spender_hash,
                source: ClientSource::Attributes(smallvec![spender_attribute(limit_status.limit)]),
            },
            RequestClient::from_counter,
        )
    }

    fn counters(&self) -> impl Iterator<Item = (&LimitStatus<'_>, &Key)> {
        self.limit_statuses.iter().zip(self.charge_plan.charges.iter().map(|charge| &charge.key))
    }

    fn client_counter(&self) -> Option<(&LimitStatus<'_>, &Key)> {
        self.counters().find(|(limit_status, _)| is_keyed_by_client(limit_status.rule, &self.policy.schema))
    }
}

/// Sets [`LimitStatus::spender_hash`] while the planner still has the request's attributes.
pub(super) fn hash_spenders(limit_statuses: &mut [LimitStatus<'_>], attributes: &RequestAttributes<'_>) {
    for status in limit_statuses.iter_mut().filter(|status| status.limit.is_budget() && status.rule.key.is_empty()) {
        let value = attributes.get(spender_attribute(status.limit)).ok().and_then(<[_]>::first);
        status.spender_hash = value.map_or(0, |value| match &value.normalized {
            NormalizedValue::Text(text) => FixedState::default().hash_one(text),
            NormalizedValue::Address(address) => FixedState::default().hash_one(address),
        });
    }
}

/// Returns the attribute by which an operator or the policy blocks the client of a blocked request.
pub(super) fn blocked_attribute(
    policy: &Policy,
    overrides: &OperatorOverrides,
    attributes: &RequestAttributes<'_>,
    hasher: &KeyedHasher,
) -> Option<AttributeId> {
    let values = |id| attributes.get(id).unwrap_or_default().iter().map(|value| &value.normalized);
    let by_operator = overrides.with_blocks(policy, |blocks| {
        blocks.by_attribute.iter().find_map(|(name, by_digest)| {
        let is_blocked = |value: &NormalizedValue<'_>| {
            matches!(value, NormalizedValue::Text(text) if by_digest.contains_key(hasher.digest(text).as_ref()))
        };
        policy.schema.find(name).filter(|&id| values(id).any(is_blocked))
    })
    });
    by_operator.flatten().or_else(|| {
        let holds = |tests: &&ConditionAlternative| {
            tests.iter().all(|(id, patterns)| patterns.matches_request(*id, attributes) == Ok(true))
        };
        let tests = policy.block_condition.alternatives.iter().find(holds)?;
        tests.iter().map(|&(id, _)| id).find(|&id| identifies_client(id, &policy.schema) && values(id).next().is_some())
    })
}

fn refused_attributes(policy: &Policy, refusal: &Refusal<'_>, attributes: &RequestAttributes<'_>) -> AttributeIds {
    // An invalid request has no counters, so its keys are found by matching the rules again.
    let key_of_invalid_request = || {
        let RuleSelection::Rules { matches, .. } = policy.select_rules(attributes) else { return None };
        let mut keyed =
            matches.iter().filter(|found| is_keyed_by_client(&policy.rules[found.rule_index], &policy.schema));
        keyed.find_map(|found| Some(found.key.as_ref().ok()?.iter().map(|part| part.attribute).collect()))
    };
    let key = (refusal.verdict == Verdict::Invalid).then(key_of_invalid_request).flatten();
    key.unwrap_or_else(|| smallvec![refusal.blocked_attribute.unwrap_or(AttributeId::IP)])
}

fn spender_attribute(budget: &Limit) -> AttributeId {
    budget.price_attribute().unwrap_or(AttributeId::IP)
}

fn first_values<'v, 'a>(ids: &[AttributeId], attributes: &'v RequestAttributes<'a>) -> RuleKeyValues<'v, 'a> {
    ids.iter().filter_map(|&id| Some((id, attributes.get(id).ok()?.first()?))).collect()
}

fn is_keyed_by_client(rule: &Rule, schema: &AttributeSchema) -> bool {
    rule.key.iter().flatten().any(|&id| identifies_client(id, schema))
}

/// Returns false for an attribute that unrelated clients share, such as a route or a country.
fn identifies_client(id: AttributeId, schema: &AttributeSchema) -> bool {
    use AttributeKind::{Address, Email, Mailbox, Phone, Secret, Text};
    id != AttributeId::ROUTE && matches!(schema[id].kind, Text | Address | Secret | Email | Mailbox | Phone(_))
}
