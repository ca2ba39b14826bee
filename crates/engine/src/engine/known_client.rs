//! Describes a client by what an operator knows of it, in every form that a stored key or a block may have.
//!
//! An operator may know only some of a key's values, and a private value only by its digest. So a client is compared
//! with the names of keys, and not with requests.

use std::borrow::Cow;

use ipnet::IpNet;
use percent_encoding::percent_decode_str;

use super::{
    BlockCondition, ClientName, Engine,
    client_name::{LABEL_DIGEST_DIGITS, label_for_stored_pair},
    key_names::StoreKeyNamer,
};
use crate::{
    policy::{self, Rule},
    request::{
        AttributeId, AttributeKind, AttributeSchema, AttributeValue, DIGEST_HEX_DIGITS, NormalizedValue,
        RequestAttributes,
    },
    store::{Key, escape_name_for_key},
};

/// Says in which form an operator has given an attribute's value.
#[derive(Clone, Copy)]
pub enum GivenValue<'t> {
    Plain(&'t str),
    /// A key shows a value's whole digest, as in `#b2d902ef78395c86b1dfdf0fa5c4b3c5`.
    Digest(&'t str),
    /// A label shows only the start of the digest, as in `b***#b2d902ef`.
    DigestStart(&'t str),
    Network(IpNet),
}

impl<'t> GivenValue<'t> {
    pub fn parse(kind: AttributeKind, text: &'t str) -> Self {
        if kind == AttributeKind::Address {
            let network = text.contains('/').then(|| policy::parse_network(text).ok());
            return network.flatten().map_or(Self::Plain(text), Self::Network);
        }
        let is_hex = |digits: &str| digits.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'));
        let is_mask = |mask: &str| kind.is_private() && (mask.is_empty() || mask.contains("***"));
        match text.rsplit_once('#').filter(|(_, digits)| is_hex(digits)) {
            Some(("", digits)) if digits.len() == DIGEST_HEX_DIGITS => Self::Digest(digits),
            Some((mask, digits)) if digits.len() == LABEL_DIGEST_DIGITS && is_mask(mask) => Self::DigestStart(digits),
            _ => Self::Plain(text),
        }
    }

    /// Returns the value as a request would carry it. A digest has no such form, nor has a network of many clients.
    pub fn as_in_request(self, schema: &AttributeSchema) -> Option<Cow<'t, str>> {
        match self {
            Self::Plain(text) => Some(text.into()),
            Self::Digest(_) | Self::DigestStart(_) => None,
            Self::Network(network) => {
                let client_bits = if let IpNet::V4(_) = network { 32 } else { schema.client_ip.ipv6_prefix_len };
                (network.prefix_len() >= client_bits).then(|| network.addr().to_string().into())
            }
        }
    }
}

/// Says what an attribute's value describes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ValueScope {
    Client,
    /// Many clients have the value, as they have a number's prefix.
    Group,
    /// The value says what a request asks for, as a path does.
    Request,
}

impl ValueScope {
    pub fn of(schema: &AttributeSchema, id: AttributeId) -> Self {
        use AttributeKind::{Asn, Country, Host, Mailbox, Method, Path, PhonePrefix, PhoneType, TimeOfDay, Weekday};
        match schema[id].kind {
            Asn | Country | PhonePrefix | PhoneType | Mailbox => Self::Group,
            Method | Host | Path | TimeOfDay | Weekday => Self::Request,
            _ if schema.known_values.iter().any(|(known, _)| *known == id) => Self::Request,
            _ => Self::Client,
        }
    }
}

struct KnownValue {
    attribute: AttributeId,
    scope: ValueScope,
    /// This is false for a value that follows from another, such as a number's country.
    is_given: bool,
    label: String,
    /// Lists each `NAME=VALUE` that a key may have for the value: today's first, then those of the previous secret and
    /// of older releases. The list is never empty.
    stored_pairs: Vec<String>,
    /// If this is true, the pair and the digest are only the start of what is stored.
    is_shortened: bool,
    /// A block may name the value by any of these digests or networks.
    digests: Vec<String>,
    networks: Vec<IpNet>,
}

impl KnownValue {
    fn from_request(namer: StoreKeyNamer<'_>, attribute: AttributeId, value: &AttributeValue<'_>) -> Self {
        let keys = namer.current_and_legacy_keys("::", &[(attribute, value)]);
        let keys = keys.iter().flat_map(|key| std::iter::once(key).chain(key.under_previous_secret()));
        let mut known = Self {
            label: namer.client_name(&[(attribute, value)]).label,
            stored_pairs: keys.map(|key| key.attribute_values().into()).collect(),
            ..Self::from_stored_value(namer.schema, attribute, "")
        };
        let equivalents = namer.schema[attribute].kind.equivalents(&value.normalized);
        for form in std::iter::once(&value.normalized).chain(&equivalents) {
            match form {
                NormalizedValue::Address(address) => known.networks.push((*address).into()),
                NormalizedValue::Text(text) => {
                    let hashers = std::iter::once(namer.hasher).chain(namer.hasher.previous_secret_hasher());
                    known.digests.extend(hashers.map(|hasher| hasher.digest(text).as_ref().to_owned()));
                }
            }
        }
        known
    }

    fn from_stored_value(schema: &AttributeSchema, attribute: AttributeId, stored: &str) -> Self {
        let pair = format!("{}={stored}", escape_name_for_key(&schema[attribute].name));
        Self {
            attribute,
            scope: ValueScope::of(schema, attribute),
            is_given: false,
            label: label_for_stored_pair(&pair),
            stored_pairs: vec![pair],
            is_shortened: false,
            digests: stored.strip_prefix('#').map(String::from).into_iter().collect(),
            networks: Vec::new(),
        }
    }

    fn is_among(&self, forms: &[String], stored: &str) -> bool {
        forms.iter().any(|form| if self.is_shortened { stored.starts_with(form) } else { stored == form })
    }
}

pub struct KnownClient {
    values: Vec<KnownValue>,
}

impl Engine {
    /// Describes the client that has the `given` values. `attributes` belong to a request that carries those of them
    /// that a request can carry. A value that cannot be read is left out.
    pub fn know_client(
        &self,
        schema: &AttributeSchema,
        given: &[(AttributeId, &str)],
        attributes: &RequestAttributes<'_>,
    ) -> KnownClient {
        let namer = StoreKeyNamer { schema, hasher: &self.hasher };
        let values = schema.iter().filter_map(|(id, attribute)| {
            let read = || Some(KnownValue::from_request(namer, id, attributes.get(id).ok()?.first()?));
            let stored = |text: String| KnownValue::from_stored_value(schema, id, &text);
            let Some(&(_, text)) = given.iter().find(|(given_id, _)| *given_id == id) else {
                return read();
            };
            let value = match GivenValue::parse(attribute.kind, text) {
                GivenValue::Digest(digits) => stored(format!("#{digits}")),
                GivenValue::DigestStart(digits) => KnownValue { is_shortened: true, ..stored(format!("#{digits}")) },
                GivenValue::Network(network) => {
                    let mut value = read().unwrap_or_else(|| stored(network.to_string()));
                    value.networks.push(network);
                    value
                }
                GivenValue::Plain(text) => {
                    let mut value = read()?;
                    // The text may have been copied from a key, which escapes some characters.
                    if text.contains('%') && !attribute.kind.is_private() {
                        value.stored_pairs.extend(stored(text.into()).stored_pairs);
                    }
                    value
                }
            };
            Some(KnownValue { is_given: true, ..value })
        });
        KnownClient { values: values.collect() }
    }
}

impl KnownClient {
    pub fn has(&self, attribute: AttributeId) -> bool {
        self.value(attribute).is_some()
    }

    /// Returns whether any value belongs to one client alone.
    pub fn is_individual(&self) -> bool {
        self.values.iter().any(|value| value.scope == ValueScope::Client)
    }

    /// Names the client by the values that the operator gave.
    pub fn name(&self) -> ClientName {
        let given = || self.values.iter().filter(|value| value.is_given);
        ClientName {
            label: given().map(|value| value.label.as_str()).collect::<Vec<_>>().join(","),
            key: given().map(|value| value.stored_pairs[0].as_str()).collect::<Vec<_>>().join(","),
        }
    }

    /// Returns the `NAME=VALUE` that a key has today for one of the client's attributes.
    pub fn stored_pair(&self, attribute: AttributeId) -> Option<&str> {
        Some(&self.value(attribute)?.stored_pairs[0])
    }

    /// Returns each list of values under which `rule` may count the client, and which follows from what is known.
    pub fn whole_keys(&self, rule: &Rule) -> Vec<String> {
        rule.key.iter().fold(vec![String::new()], |starts, choices| {
            let values = choices.iter().filter_map(|&id| self.value(id)).filter(|value| !value.is_shortened);
            let extend = |pair: &String| {
                let join = |start: &String| if start.is_empty() { pair.clone() } else { format!("{start},{pair}") };
                starts.iter().map(join).collect::<Vec<_>>()
            };
            values.flat_map(|value| &value.stored_pairs).flat_map(extend).collect()
        })
    }

    /// Returns the texts by which a scan finds the client's other keys under `rule`. Most rules need no scan.
    pub fn scan_texts<'c>(&'c self, rule: &'c Rule) -> impl Iterator<Item = &'c str> {
        let is_unknown = |&id: &AttributeId| self.value(id).is_none_or(|value| value.is_shortened);
        rule.key.iter().enumerate().flat_map(move |(part, choices)| {
            let mut other_parts = rule.key.iter().enumerate().filter(|&(other, _)| other != part);
            let is_rest_unknown = other_parts.any(|(_, choices)| choices.iter().any(is_unknown));
            let values = choices.iter().filter_map(|&id| self.value(id));
            let values = values.filter(move |value| self.is_named_by(value) && (is_rest_unknown || value.is_shortened));
            values.flat_map(|value| &value.stored_pairs).map(String::as_str)
        })
    }

    /// Returns whether a key with this list of values concerns the client.
    pub fn is_in_key(&self, values: &str) -> bool {
        self.meets(values.split(',').map(|pair| self.compare_pair(pair)))
    }

    /// Returns whether `rule` would count a request with all of the client's values under this key. Where a part of a
    /// key has alternatives, such as `user|ip`, only the first that the client has counts.
    pub fn is_counted_under(&self, rule: &Rule, values: &str) -> bool {
        values.split(',').zip(&rule.key).all(|(pair, choices)| {
            let first_known = choices.iter().copied().find(|&id| self.has(id));
            first_known == self.compare_pair(pair).map(|(known, _)| known.attribute)
        })
    }

    /// Returns whether a block with these conditions concerns the client.
    pub fn is_in_block(&self, schema: &AttributeSchema, conditions: &[BlockCondition]) -> bool {
        self.meets(conditions.iter().map(|condition| self.compare_condition(schema, condition)))
    }

    /// Returns whether a key has none of the values that belong to this client alone.
    pub fn shares_key(&self, values: &str) -> bool {
        !values
            .split(',')
            .filter_map(|pair| self.compare_pair(pair))
            .any(|(known, _)| known.scope == ValueScope::Client)
    }

    /// Labels a key's list of values. A private value that is not the client's shows only the start of its digest.
    pub fn label_key(&self, values: &str) -> String {
        let label = |pair| match self.compare_pair(pair) {
            Some((known, true)) => known.label.clone(),
            _ => label_for_stored_pair(pair),
        };
        values.split(',').map(label).collect::<Vec<_>>().join(",")
    }

    fn value(&self, attribute: AttributeId) -> Option<&KnownValue> {
        self.values.iter().find(|value| value.attribute == attribute)
    }

    /// Returns whether the value is enough to tie a record to the client. A shared value is enough only if the operator
    /// has asked about nothing narrower.
    fn is_named_by(&self, value: &KnownValue) -> bool {
        value.scope == ValueScope::Client || (value.is_given && !self.is_individual())
    }

    /// Returns the client's value for the pair's attribute and whether the two agree, or `None` if it is unknown.
    fn compare_pair(&self, pair: &str) -> Option<(&KnownValue, bool)> {
        let name = &pair[..=pair.find('=')?];
        let known = self.values.iter().find(|value| value.stored_pairs[0].starts_with(name))?;
        Some((known, known.is_among(&known.stored_pairs, pair)))
    }

    fn compare_condition(&self, schema: &AttributeSchema, condition: &BlockCondition) -> Option<(&KnownValue, bool)> {
        match condition {
            BlockCondition::Network(blocked) => self.value(AttributeId::IP).map(|known| {
                (known, known.networks.iter().any(|network| blocked.contains(network) || network.contains(blocked)))
            }),
            BlockCondition::Digest { attribute, digest } => {
                self.value(schema.find(attribute)?).map(|known| (known, known.is_among(&known.digests, digest)))
            }
        }
    }

    /// A record concerns the client if no known value contradicts it, and if it either has a value that names the
    /// client or has only known values.
    fn meets<'c>(&self, comparisons: impl Iterator<Item = Option<(&'c KnownValue, bool)>>) -> bool {
        let (mut is_named, mut is_all_known) = (false, true);
        for comparison in comparisons {
            match comparison {
                Some((_, false)) => return false,
                Some((known, true)) => is_named |= self.is_named_by(known),
                None => is_all_known = false,
            }
        }
        is_named || is_all_known
    }
}

/// Returns whether a stored key has the attributes that `rule` counts by. An edit to the rule may have left others.
pub(super) fn has_attributes_of_rule(key: &Key, rule: &Rule, schema: &AttributeSchema) -> bool {
    let names = || key.attribute_values().split(',').filter_map(|pair| Some(pair.split_once('=')?.0));
    let is_choice = |name, choices: &[AttributeId]| {
        schema.find(&percent_decode_str(name).decode_utf8_lossy()).is_some_and(|id| choices.contains(&id))
    };
    names().count() == rule.key.len() && names().zip(&rule.key).all(|(name, choices)| is_choice(name, choices))
}
