//! Turns the rules that apply to a request into charges.

use std::net::IpAddr;

use ipnet::IpNet;
use smallvec::SmallVec;

use super::{
    Domain,
    decision::{Draft, Refusal, Standing},
};
use crate::{
    limit::MAX_COUNT,
    policy::{CostSource, Flaw, IfMissing, KeyPart, Limit, Match, Rule, Selection},
    request::{AttributeId, Attributes, Cost, Datum, Digester, Origin, Request, Unusable, Value},
    store::{Charge, Effect, Key, KeyBuilder, Mode, Plan},
};

const MAX_COUNTERS: usize = 2048;
/// A longer value stands in its key as a digest.
const MAX_PLAIN_VALUE_BYTES: usize = 64;

/// One value for each part of a rule's key.
type KeyValues<'v, 'a> = SmallVec<[(AttributeId, &'v Value<'a>); 2]>;

pub struct Planner<'d, 'v, 'a> {
    domain: &'d Domain,
    request: &'a Request<'a>,
    attributes: &'v Attributes<'a>,
    digester: &'v Digester,
    charges: Vec<Charge>,
    draft: Draft<'d>,
}

impl<'d: 'a, 'v, 'a> Planner<'d, 'v, 'a> {
    /// The plan, and the decision as far as it is known without the store.
    pub fn plan(domain: &'d Domain, request: &'a Request<'a>, digester: &Digester) -> (Plan, Draft<'d>) {
        let policy = &domain.policy;
        let attributes = Attributes::new(&policy.schema, request);
        let draft = Draft::new(policy);
        let mut planner = Planner { domain, request, attributes: &attributes, digester, charges: Vec::new(), draft };

        match policy.select(&attributes) {
            Selection::Blocked => planner.draft.refuse(Refusal::blocked()),
            Selection::Doubtful(unusable) => planner.invalid(None, unusable.into()),
            Selection::Exempt => {}
            Selection::Rules(matches) => planner.add_rules(&matches),
        }
        if let Some(address) = attributes.address_in_use() {
            domain.observer.saw_address(policy, address);
        }

        let Planner { charges, draft, .. } = planner;
        let mode = match (request.dry_run, draft.is_refused()) {
            (true, _) => Mode::DryRun,
            (false, true) => Mode::Refused,
            (false, false) => Mode::Decide,
        };
        (Plan { charges, mode }, draft)
    }

    fn add_rules(&mut self, matches: &[Match<'v, 'a>]) {
        if self.request.costs.iter().any(|cost| cost.amount > MAX_COUNT) {
            return self.invalid(None, Flaw::Cost);
        }
        // Shadow rules go last, so that they take no room from the others.
        for shadow in [false, true] {
            for found in matches {
                if self.domain.policy.rules[found.rule].is_shadow() == shadow
                    && let Err(flaw) =
                        found.key.as_ref().map_err(|&flaw| flaw).and_then(|key| self.add_rule(found.rule, key))
                    && !shadow
                {
                    self.invalid(Some(found.rule), flaw);
                }
            }
        }
        if self.draft.is_refused() {
            self.keep_only_attempts();
        }
    }

    fn add_rule(&mut self, index: usize, key: &[KeyPart<'v, 'a>]) -> Result<(), Flaw> {
        let rule = &self.domain.policy.rules[index];
        let combinations = key.iter().fold(1_usize, |product, part| product.saturating_mul(part.values.len()));
        if combinations.saturating_mul(rule.limits.len()) > MAX_COUNTERS - self.charges.len() {
            return Err(Flaw::TooManyCounters);
        }

        let first_charge = self.charges.len();
        for limit in &rule.limits {
            for combination in 0..combinations {
                let values = nth_combination(key, combination);
                let part = Origin::common(values.iter().map(|(_, value)| value.origin));
                let cost = match self.cost(rule, limit, part) {
                    Err(_) if limit.shadow => continue,
                    cost => cost?,
                };
                let key = self.key(limit, &values);
                // Different IPv6 addresses may share a prefix, and so a counter.
                if combination > 0 && self.charges[first_charge..].iter().any(|charge| charge.key == key) {
                    continue;
                }
                self.charges.push(Charge {
                    key,
                    algorithm: limit.algorithm.clone(),
                    cost: cost.amount,
                    effect: match (cost.negative, limit.counts_attempts) {
                        (true, _) => Effect::GiveBack,
                        (false, true) => Effect::Attempt,
                        (false, false) => Effect::Charge,
                    },
                    enforced: !limit.shadow && !cost.negative,
                    refundable: self.domain.is_refundable(index, cost.negative),
                    on_store_error: limit.on_store_error,
                });
                self.draft.standings.push(Standing::new(index, rule, limit, part, cost.negative));
            }
        }
        Ok(())
    }

    fn cost(&self, rule: &Rule, limit: &Limit, part: usize) -> Result<Cost, Flaw> {
        let callers = self.request.cost(part);
        let amount = match limit.cost {
            CostSource::Caller => callers.amount,
            CostSource::Constant(amount) => amount,
            CostSource::Attribute(id) => match self.attributes.get(id)? {
                [] if rule.if_missing == IfMissing::Refuse => return Err(Flaw::Missing(id)),
                [] => callers.amount,
                [Value { datum: Datum::Text(digits), .. }] => Cost::parse(digits).amount,
                [_] => return Err(Flaw::Cost),
                _ => return Err(Unusable::Ambiguous(id).into()),
            },
        };
        if amount > MAX_COUNT {
            return Err(Flaw::Cost);
        }
        Ok(Cost { amount, ..callers })
    }

    fn key(&self, limit: &Limit, values: &KeyValues<'_, '_>) -> Key {
        let schema = &self.domain.policy.schema;
        let mut key = KeyBuilder::new(&limit.key_stem);
        for &(attribute, value) in values {
            let name = &schema[attribute].name;
            match value.datum {
                Datum::Address(address @ IpAddr::V4(_)) => key.value(name, address.to_string().as_bytes()),
                Datum::Address(address) => {
                    let network = IpNet::new(address, schema.client_ip.ipv6_prefix).unwrap_or_else(|_| address.into());
                    key.value(name, network.trunc().to_string().as_bytes());
                }
                Datum::Text(ref text) if text.len() > MAX_PLAIN_VALUE_BYTES => {
                    key.digest(name, self.digester.digest(text).as_ref());
                }
                Datum::Text(ref text) => key.value(name, text),
            }
        }
        key.finish()
    }

    fn invalid(&mut self, rule: Option<usize>, flaw: Flaw) {
        self.draft.refuse(Refusal::invalid(&self.domain.policy, rule, flaw));
    }

    /// An invalid request is refused whatever the store says, but is still an attempt.
    fn keep_only_attempts(&mut self) {
        let mut kept = self.charges.iter().map(|charge| charge.effect == Effect::Attempt);
        self.draft.standings.retain(|_| kept.next() == Some(true));
        self.charges.retain(|charge| charge.effect == Effect::Attempt);
    }
}

/// Counts through the choices of one value from each part, like an odometer.
fn nth_combination<'v, 'a>(key: &[KeyPart<'v, 'a>], mut index: usize) -> KeyValues<'v, 'a> {
    let choose = |part: &KeyPart<'v, 'a>| {
        let value = &part.values[index % part.values.len()];
        index /= part.values.len();
        (part.attribute, value)
    };
    key.iter().map(choose).collect()
}
