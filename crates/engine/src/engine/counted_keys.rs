//! Reaches counters and bans by the values in their keys, for an operator who has no whole request to give.

use foldhash::HashMap;

use super::{
    Domain, Engine, InspectedCounter, KnownClient, Refusal, StoreDown, Verdict, costs, key_names::StoreKeyNamer,
    known_client::has_attributes_of_rule,
};
use crate::{
    limit::{Money, WaitTime},
    policy::{CostSource, Limit, OverLimitAction, Policy},
    request::{AttributeId, Cost, RequestAttributes},
    store::Key,
};

/// Names the counters and the ban that one rule has for one list of values.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct CountedKey {
    pub rule_index: usize,
    /// Lists the values as a store key has them. It is empty for a rule with no key.
    pub values: String,
}

impl CountedKey {
    /// Returns the rule and values of each stored counter or ban that the policy still uses.
    pub fn from_stored<'k>(policy: &Policy, keys: impl IntoIterator<Item = &'k Key>) -> Vec<Self> {
        let mut rules_by_prefix = HashMap::default();
        for (rule_index, rule) in policy.rules.iter().enumerate() {
            let prefixes = rule.limits.iter().flat_map(|limit| [Some(&*limit.counter_prefix), limit.ban_prefix()]);
            rules_by_prefix.extend(prefixes.flatten().map(|prefix| (prefix, rule_index)));
        }
        let counted = keys.into_iter().filter_map(|key| {
            let &rule_index = rules_by_prefix.get(key.limit_name())?;
            has_attributes_of_rule(key, &policy.rules[rule_index], &policy.schema)
                .then(|| Self { rule_index, values: key.attribute_values().into() })
        });
        counted.collect()
    }

    /// Returns the client's keys under one rule that need no scan.
    pub fn known_for(client: &KnownClient, policy: &Policy, rule_index: usize) -> impl Iterator<Item = Self> {
        client.whole_keys(&policy.rules[rule_index]).into_iter().map(move |values| Self { rule_index, values })
    }
}

impl Engine {
    /// Returns one unread counter for each limit of the key's rule. Each is tried with the least that a request costs.
    pub fn counters_under<'d>(&self, domain: &'d Domain, key: &CountedKey) -> Vec<InspectedCounter<'d>> {
        let counter = |limit: &'d Limit| {
            let bans = limit.ban_prefix().map(|prefix| Key::with_values(prefix, &key.values));
            let counter_key = Key::with_values(&limit.counter_prefix, &key.values);
            let mut counter = self.inspected_counter(domain, key.rule_index, limit, counter_key, bans.into_iter());
            counter.charge.cost = least_cost(limit);
            counter
        };
        domain.policy.rules[key.rule_index].limits.iter().map(counter).collect()
    }

    /// Works like [`Self::counters_under`], but tries each counter with the client's own price and captcha pass, as far
    /// as they are known.
    pub fn counters_of_client<'d>(
        &self,
        domain: &'d Domain,
        key: &CountedKey,
        client: &KnownClient,
        attributes: &RequestAttributes<'_>,
        cost: Cost,
    ) -> Vec<InspectedCounter<'d>> {
        let namer = StoreKeyNamer { schema: &domain.policy.schema, hasher: &self.hasher };
        let mut counters = self.counters_under(domain, key);
        for counter in &mut counters {
            counter.select_numbers(attributes);
            let InspectedCounter { limit_status: status, charge, pass_key, .. } = counter;
            if status.limit.cost_attribute().is_none_or(|id| client.has(id))
                && let Ok(Some(cost)) =
                    costs::cost_for_limit(&domain.policy, status.rule, status.limit, cost, attributes, namer)
            {
                charge.cost = cost.amount;
            }
            *pass_key = captcha_pass_key(status.limit, &charge.key, client);
        }
        counters
    }

    /// Returns how long each counter takes to become empty, if nothing more is charged.
    pub async fn times_until_empty(&self, counters: &[InspectedCounter<'_>]) -> Result<Vec<WaitTime>, StoreDown> {
        // A cost that takes the whole limit fits only once the counter is empty.
        let mut probes = counters.to_vec();
        for InspectedCounter { charge, pass_key, .. } in &mut probes {
            *pass_key = None;
            if charge.algorithm.counts_distinct_values() {
                charge.algorithm = charge.algorithm.clone().with_amount(1);
            } else {
                charge.cost = charge.algorithm.capacity();
            }
        }
        let time_until_empty = |InspectedCounter { limit_status: status, .. }| {
            status.reading.map(|reading| if status.limit.is_balance() { WaitTime::Never } else { reading.retry_after })
        };
        Ok(self.read_counters(probes).await?.into_iter().filter_map(time_until_empty).collect())
    }
}

impl InspectedCounter<'_> {
    /// Makes the counter read as a request would meet it: under its ban, and by the limit's `on_store_error`.
    pub fn into_enforced(mut self) -> Self {
        (self.charge.on_store_error, self.enforces_ban) = (self.limit_status.limit.on_store_error, true);
        self
    }
}

/// Returns the counter that refuses most severely, with its refusal. A client's own counter comes before one that all
/// clients share.
pub fn most_severe_refusal<'c, 'd>(
    counters: &'c [InspectedCounter<'d>],
) -> Option<(&'c InspectedCounter<'d>, Refusal<'d>)> {
    let refusing = counters.iter().filter(|InspectedCounter { limit_status: status, .. }| {
        !status.limit.is_shadow_mode && status.verdict() != Verdict::Allow
    });
    let counter = refusing.rev().max_by_key(|counter| {
        (counter.limit_status.verdict(), !counter.key().is_shared_by_all_clients(), counter.limit_status.retry_wait())
    })?;
    Some((counter, Refusal::from_limit(&counter.limit_status, counter.limit_status.retry_wait())))
}

/// A pass covers one counter for one address, so there is none unless the key or the client has an address.
fn captcha_pass_key(limit: &Limit, counter: &Key, client: &KnownClient) -> Option<Key> {
    matches!(limit.action, OverLimitAction::Challenge(duration) if !duration.is_zero()).then_some(())?;
    let mut pairs: Vec<_> = counter.attribute_values().split_terminator(',').collect();
    if !pairs.iter().any(|pair| pair.starts_with("ip=")) {
        pairs.push(client.stored_pair(AttributeId::IP)?);
    }
    Some(Key::with_values(&limit.counter_prefix, &pairs.join(",")).in_shard_of(counter).with_suffix("pass"))
}

fn least_cost(limit: &Limit) -> u64 {
    match &limit.cost {
        CostSource::Constant(amount) | CostSource::Reported { estimate: amount, .. } => *amount,
        CostSource::Prices(table) => {
            let listed = table.by_exact_value.values().chain(table.by_pattern.iter().map(|entry| &entry.1));
            listed.chain(&table.default).copied().filter(|&price| price > 0).min().unwrap_or(1)
        }
        CostSource::Provider(prices) => prices.lowest_price.max(1),
        _ if limit.counts_money() && !limit.counts_tokens() => Money::MICROS_PER_UNIT,
        _ => 1,
    }
}
