//! Applies the overrides that operators set for a domain on top of its policy: blocks and budget ceilings.

use std::{borrow::Cow, sync::Arc};

use foldhash::HashMap;
use ipnet::IpNet;
use parking_lot::Mutex;

use super::{Domain, Engine, GivenValue, ValueScope};
use crate::{
    policy::{BlockOrigin, EffectiveLimit, Limit, LimitOverrides, Policy, RuleSelection},
    request::{
        AttributeError, AttributeId, AttributeKind, AttributeSchema, IpAddressSet, KeyedHasher, NormalizedValue,
        RequestAttributes,
    },
    store::Key,
};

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

/// Maps the old digest to the new digest for each blocked value that has been seen since the secret was rotated.
pub type NewDigestsByOldDigest = Arc<Mutex<HashMap<String, String>>>;

/// Holds one domain's overrides. Blocks are indexed, so a request costs one lookup for each blocked attribute however
/// many blocks exist.
#[derive(Default)]
pub struct OperatorOverrides {
    blocked_networks: IpAddressSet,
    /// Indexes each block by the attribute name and digest of one of its conditions.
    pub(super) blocks_by_attribute: HashMap<String, HashMap<String, Vec<Vec<BlockCondition>>>>,
    pub(super) limits: LimitOverrides,
    rotated_digests: NewDigestsByOldDigest,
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
        self.domains.with_overrides(domain, |overrides| {
            let mut digest_changes = Vec::new();
            let selection = overrides.select_rules(&domain.policy, attributes, &self.hasher, &mut digest_changes);
            overrides.record_digest_changes(&digest_changes);
            selection
        })
    }

    /// Resolves the numbers of one counter under the domain's current overrides, and under the default plan.
    pub fn effective_limit<'d>(&self, domain: &Domain, limit: &'d Limit, key: &Key) -> EffectiveLimit<'d> {
        let in_policy = EffectiveLimit::without_overrides(limit);
        self.domains.with_overrides(domain, |overrides| in_policy.with_override_for(key, &overrides.limits))
    }
}

impl OperatorOverrides {
    /// Builds the index of overrides. A block matches a request if all of the block's conditions match.
    pub fn new(
        blocks: Vec<Vec<BlockCondition>>,
        ceilings: HashMap<String, u64>,
        new_digests: NewDigestsByOldDigest,
    ) -> Self {
        let mut overrides = Self {
            limits: LimitOverrides { budget_ceilings: ceilings },
            rotated_digests: new_digests,
            ..Self::default()
        };
        let mut networks = Vec::new();
        for conditions in blocks {
            match conditions.iter().max_by_key(|condition| matches!(condition, BlockCondition::Digest { .. })).cloned()
            {
                Some(BlockCondition::Digest { attribute, digest }) => {
                    overrides
                        .blocks_by_attribute
                        .entry(attribute)
                        .or_default()
                        .entry(digest)
                        .or_default()
                        .push(conditions);
                }
                Some(BlockCondition::Network(network)) => networks.push(network),
                None => {}
            }
        }
        Self { blocked_networks: networks.into_iter().collect(), ..overrides }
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
        match self.is_blocked(attributes, &policy.schema, hasher, digest_changes) {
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
        if !self.blocked_networks.is_empty() && any_address_matches(&|address| self.blocked_networks.contains(address))
        {
            return Ok(true);
        }
        for (attribute, by_digest) in &self.blocks_by_attribute {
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
