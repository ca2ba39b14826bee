//! Applies what operators set on top of the policies: blocks, budget ceilings and the amounts of single keys.

use std::{borrow::Cow, sync::Arc};

use arc_swap::ArcSwap;
use foldhash::{HashMap, HashSet};
use ipnet::IpNet;
use parking_lot::{Mutex, RwLock};

use super::{BlockIndex, Domain, Engine, GivenValue, InspectedCounter, ValueScope};
use crate::{
    limit::Kind,
    policy::{BlockOrigin, EffectiveLimit, Limit, LimitOverrides, Policy, RuleSelection},
    request::{
        AttributeError, AttributeId, AttributeKind, AttributeSchema, KeyedHasher, NormalizedValue, RequestAttributes,
    },
    store::{Charge, ChargeEffect, ChargePlan, ChargePlanMode, Key},
};

/// At most this many overrides wait to be moved to the current secret. Others are noted at their client's next request.
const MAX_ROTATED_KEYS: usize = 2048;

/// Tests one request attribute against an operator's block. A text value may be private, so only its digest is kept.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum BlockCondition {
    Network(IpNet),
    Digest { attribute: String, digest: String },
}

impl BlockCondition {
    /// Returns whether many clients meet the condition, as they share a country or a wide network.
    pub fn is_shared(&self, schema: &AttributeSchema) -> bool {
        match self {
            Self::Network(network) => GivenValue::Network(*network).as_in_request(schema).is_none(),
            Self::Digest { attribute, .. } => {
                schema.find(attribute).is_none_or(|id| ValueScope::of(schema, id) != ValueScope::Client)
            }
        }
    }
}

/// Holds the overrides of all domains. They are kept apart from the policies, so that they survive a reload.
#[derive(Default)]
pub struct OperatorOverrides {
    /// Has only the domains with a block, so that requests to the others take no lock.
    blocks_by_domain: ArcSwap<HashMap<String, Arc<RwLock<BlockIndex>>>>,
    pub limits: LimitOverrides,
    /// Maps the old digest to the new one for each blocked value that has been seen since the secret was rotated.
    rotated_digests: Mutex<HashMap<String, String>>,
    /// Holds the keys that have been seen with an override under the previous secret.
    rotated_keys: Mutex<HashSet<Key>>,
}

/// Pairs a blocked value's digest under the previous secret with its digest under the current secret.
pub struct BlockedValueDigestChange {
    previous_digest: String,
    current_digest: String,
}

impl Engine {
    /// Returns the rules that apply to a request, unless an operator or the policy blocks the request.
    pub fn select_rules<'v, 'a>(
        &self,
        domain: &Domain,
        attributes: &'v RequestAttributes<'a>,
    ) -> RuleSelection<'v, 'a> {
        let (overrides, mut digest_changes) = (&self.domains.overrides, Vec::new());
        let selection = overrides.select_rules(&domain.policy, attributes, &self.hasher, &mut digest_changes);
        overrides.record_digest_changes(&digest_changes);
        selection
    }

    /// Resolves the numbers of one counter under the current overrides, and under the default plan.
    pub fn effective_limit<'d>(&self, limit: &'d Limit, key: &Key) -> EffectiveLimit<'d> {
        EffectiveLimit::without_overrides(limit).with_override_for(key, &self.domains.overrides.limits)
    }

    /// Rewrites the counter of a `rate` that has just been given this amount. Its key would otherwise expire when it
    /// has drained at the earlier rate. If the store fails, the client gains at most one burst.
    pub async fn extend_rate_expiry(&self, counter: &InspectedCounter<'_>, amount: u64) {
        let algorithm = &counter.charge.algorithm;
        if algorithm.kind() == Kind::Rate && amount > 0 {
            // The client's plan is not known, and a smaller burst than the plan's would cut its debt.
            let algorithm = algorithm.clone().with_amount(amount).for_peak_measurement();
            let charge = Charge { algorithm, effect: ChargeEffect::Add, cost: 0, ..counter.charge.clone() };
            let charge_plan = ChargePlan::from_charges(vec![charge], ChargePlanMode::Decide);
            self.store.apply(&charge_plan, self.background_store_deadline()).await.ok();
        }
    }
}

impl OperatorOverrides {
    /// Changes a domain's blocks. Callers must take turns.
    pub fn change_blocks(&self, domain: &str, change: impl FnOnce(&mut BlockIndex)) {
        let by_domain = self.blocks_by_domain.load();
        let blocks = by_domain.get(domain).cloned().unwrap_or_default();
        change(&mut blocks.write());
        let has_blocks = !blocks.read().is_empty();
        if has_blocks != by_domain.contains_key(domain) {
            let others = by_domain
                .iter()
                .filter(|(name, _)| *name != domain)
                .map(|(name, blocks)| (name.clone(), blocks.clone()));
            self.blocks_by_domain.store(Arc::new(others.chain(has_blocks.then(|| (domain.into(), blocks))).collect()));
        }
    }

    /// Returns `None` if the domain has no blocks.
    pub(super) fn with_blocks<T>(&self, policy: &Policy, read: impl FnOnce(&BlockIndex) -> T) -> Option<T> {
        self.blocks_by_domain.load().get(&policy.domain).map(|blocks| read(&blocks.read()))
    }

    /// Returns the rules that apply to a request, unless an operator or the policy blocks the request. Blocks that
    /// matched only under the previous secret are appended to `digest_changes`.
    pub(super) fn select_rules<'v, 'a>(
        &self,
        policy: &Policy,
        attributes: &'v RequestAttributes<'a>,
        hasher: &KeyedHasher,
        digest_changes: &mut Vec<BlockedValueDigestChange>,
    ) -> RuleSelection<'v, 'a> {
        let is_blocked = |blocks: &BlockIndex| blocks.is_blocked(attributes, &policy.schema, hasher, digest_changes);
        match self.with_blocks(policy, is_blocked).unwrap_or(Ok(false)) {
            Ok(true) => RuleSelection::Blocked(BlockOrigin::Operator),
            Ok(false) => policy.select_rules(attributes),
            Err(attribute_error) => RuleSelection::Undecidable(attribute_error),
        }
    }

    pub(super) fn record_digest_changes(&self, changes: &[BlockedValueDigestChange]) {
        for BlockedValueDigestChange { previous_digest: old, current_digest: new } in changes {
            self.rotated_digests.lock().insert(old.clone(), new.clone());
        }
    }

    /// Notes the charges whose override is still stored under the previous secret, so that it can be moved.
    pub(super) fn record_rotated_keys(&self, charges: &[Charge]) {
        let has_override = |key: &Key| self.limits.key_amounts.amount_for(key.limit_name(), key).is_some();
        for Charge { key, .. } in
            charges.iter().filter(|charge| charge.key.under_previous_secret().is_some_and(has_override))
        {
            let mut keys = self.rotated_keys.lock();
            if keys.len() < MAX_ROTATED_KEYS {
                keys.insert(key.clone());
            }
        }
    }

    pub fn take_rotated_digests(&self) -> HashMap<String, String> {
        std::mem::take(&mut self.rotated_digests.lock())
    }

    pub fn take_rotated_keys(&self) -> HashSet<Key> {
        std::mem::take(&mut self.rotated_keys.lock())
    }
}

impl BlockIndex {
    /// Returns whether any block matches the request. An ambiguous attribute is an error, so that repeating a field
    /// cannot bypass a block. An unreadable value matches no block, because otherwise blocking one phone number would
    /// refuse every upload.
    fn is_blocked(
        &self,
        attributes: &RequestAttributes<'_>,
        schema: &AttributeSchema,
        hasher: &KeyedHasher,
        digest_changes: &mut Vec<BlockedValueDigestChange>,
    ) -> Result<bool, AttributeError> {
        // A block on a value also matches the equivalent forms of that value.
        let values_with_equivalents = |id: Option<AttributeId>| {
            let (kind, values) = match id.map(|id| (attributes.kind(id), attributes.get(id))) {
                Some((_, Err(ambiguous @ AttributeError::Ambiguous(_)))) => return Err(ambiguous),
                Some((kind, Ok(values))) => (kind, values),
                _ => (AttributeKind::Text, &[][..]),
            };
            Ok(values.iter().flat_map(move |value| {
                let equivalents = kind.equivalents(&value.normalized).into_iter().map(Cow::Owned);
                std::iter::once(Cow::Borrowed(&value.normalized)).chain(equivalents)
            }))
        };
        let digests_of = |normalized: &NormalizedValue<'_>| {
            let text = if let NormalizedValue::Text(text) = normalized { Some(text) } else { None };
            [Some(hasher), hasher.previous_secret_hasher()].map(|hasher| Some(hasher?.digest(text?)))
        };
        let mut has_digest = |normalized: &NormalizedValue<'_>, blocked_digest: &str| match digests_of(normalized) {
            [Some(new), Some(old)] if old.as_ref() == blocked_digest => {
                digest_changes.push(BlockedValueDigestChange {
                    previous_digest: blocked_digest.into(),
                    current_digest: new.as_ref().into(),
                });
                true
            }
            [new, _] => new.is_some_and(|new| new.as_ref() == blocked_digest),
        };
        let any_address_matches = |predicate: &dyn Fn(_) -> bool| {
            values_with_equivalents(Some(AttributeId::IP)).is_ok_and(|mut addresses| {
                addresses
                    .any(|normalized| matches!(*normalized, NormalizedValue::Address(address) if predicate(address)))
            })
        };
        let mut condition_matches = |condition: &BlockCondition| match condition {
            BlockCondition::Network(network) => Ok(any_address_matches(&|address| network.contains(&address))),
            BlockCondition::Digest { attribute, digest } => {
                Ok(values_with_equivalents(schema.find(attribute))?.any(|normalized| has_digest(&normalized, digest)))
            }
        };
        if self.has_networks() && any_address_matches(&|address| self.has_network_with(address)) {
            return Ok(true);
        }
        for (attribute, by_digest) in &self.by_attribute {
            let candidates = values_with_equivalents(schema.find(attribute))?
                .flat_map(|normalized| digests_of(&normalized))
                .flatten()
                .filter_map(|digest| by_digest.get(digest.as_ref()))
                .flatten();
            for conditions in candidates {
                if conditions
                    .iter()
                    .map(&mut condition_matches)
                    .collect::<Result<Vec<_>, AttributeError>>()?
                    .into_iter()
                    .all(|is_match| is_match)
                {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }
}
