//! Builds the store keys of counters, bans and captcha passes from a request's attribute values.

use std::net::IpAddr;

use ipnet::IpNet;
use smallvec::SmallVec;

use super::planner::MAX_COUNTERS_PER_REQUEST;
use crate::{
    policy::RuleKeyPart,
    request::{AttributeId, AttributeSchema, AttributeValue, KeyedHasher, NormalizedValue},
    store::{Key, KeyBuilder},
};

/// Holds one value for each attribute that a rule counts by, such as the user and the IP address.
pub type RuleKeyValues<'v, 'a> = SmallVec<[(AttributeId, &'v AttributeValue<'a>); 2]>;

#[derive(Clone, Copy)]
pub struct StoreKeyNamer<'n> {
    pub schema: &'n AttributeSchema,
    pub hasher: &'n KeyedHasher,
}

impl StoreKeyNamer<'_> {
    pub fn key(self, prefix: &str, values: &[(AttributeId, &AttributeValue<'_>)]) -> Key {
        let mut key = KeyBuilder::new(prefix);
        for &(id, AttributeValue { normalized, .. }) in values {
            self.append_value(
                &mut key,
                id,
                self.schema[id].kind.substitute_in_counter_keys(normalized).as_ref().unwrap_or(normalized),
            );
        }
        self.finish(key, |previous| previous.key(prefix, values))
    }

    /// Returns the keys that older releases used for these values, when equivalent spellings of a value were counted
    /// separately. The list is empty for most values.
    pub fn legacy_keys(self, prefix: &str, values: &[(AttributeId, &AttributeValue<'_>)]) -> Vec<Key> {
        if values.iter().all(|&(id, value)| self.schema[id].kind.legacy_ban_values(&value.normalized).is_empty()) {
            return Vec::new();
        }
        let mut combinations = vec![Vec::new()];
        for &(id, AttributeValue { normalized, .. }) in values {
            let kind = self.schema[id].kind;
            let canonical = kind.substitute_in_counter_keys(normalized).unwrap_or_else(|| normalized.clone());
            let partial_combinations = std::mem::take(&mut combinations);
            for form in std::iter::once(canonical).chain(kind.legacy_ban_values(normalized)) {
                combinations
                    .extend(partial_combinations.iter().map(|partial| [&partial[..], &[(id, form.clone())]].concat()));
            }
        }
        // The first combination of spellings gives the current store key rather than an old one, so it is skipped.
        combinations.iter().skip(1).map(|values| self.key_from_exact_values(prefix, values)).collect()
    }

    /// Returns the values' current store key, followed by any keys that older releases used for the same values.
    pub fn current_and_legacy_keys(self, prefix: &str, values: &[(AttributeId, &AttributeValue<'_>)]) -> Vec<Key> {
        std::iter::once(self.key(prefix, values)).chain(self.legacy_keys(prefix, values)).collect()
    }

    /// Returns the combination of the parts' values that `key` was built from. A request may have several.
    pub fn find_values_of_key<'v, 'a>(self, parts: &[RuleKeyPart<'v, 'a>], key: &Key) -> Option<RuleKeyValues<'v, 'a>> {
        let count = parts.iter().fold(1_usize, |product, part| product.saturating_mul(part.values.len()));
        (0..count.min(MAX_COUNTERS_PER_REQUEST))
            .map(|index| nth_key_value_combination(parts, index))
            .find(|values| self.key(key.limit_name(), values) == *key)
    }

    /// Builds a key from the values exactly as given, without mapping equivalent values to one form.
    fn key_from_exact_values(self, prefix: &str, values: &[(AttributeId, NormalizedValue<'_>)]) -> Key {
        let mut key = KeyBuilder::new(prefix);
        for (id, normalized) in values {
            self.append_value(&mut key, *id, normalized);
        }
        self.finish(key, |previous| previous.key_from_exact_values(prefix, values))
    }

    fn append_value(self, key: &mut KeyBuilder, id: AttributeId, normalized: &NormalizedValue<'_>) {
        let attribute = &self.schema[id];
        match normalized {
            NormalizedValue::Address(address) => key.push_value(&attribute.name, &self.format_address(*address)),
            NormalizedValue::Text(text)
                if attribute.kind.is_private() || text.len() > KeyBuilder::MAX_UNHASHED_VALUE_BYTES =>
            {
                key.push_digest(&attribute.name, self.hasher.digest(text).as_ref());
            }
            NormalizedValue::Text(text) => key.push_value(&attribute.name, text),
        }
    }

    /// Completes a store key. While the hashing secret is being rotated, a key that contains a hashed value also
    /// carries the name that it had under the previous secret.
    fn finish(self, key: KeyBuilder, build_key: impl FnOnce(Self) -> Key) -> Key {
        let key = key.finish();
        match self.for_previous_secret().filter(|_| key.has_hashed_value()) {
            Some(previous) => key.with_previous_secret_key(build_key(previous)),
            None => key,
        }
    }

    /// Returns a namer that uses the previous secret, or `None` unless the secret is being rotated.
    pub fn for_previous_secret(self) -> Option<Self> {
        self.hasher.previous_secret_hasher().map(|hasher| Self { hasher, ..self })
    }

    /// Returns the hash that represents a value in a `distinct` limit.
    pub fn fingerprint(self, id: AttributeId, normalized: &NormalizedValue<'_>) -> u64 {
        match self.schema[id].kind.substitute_in_counter_keys(normalized).as_ref().unwrap_or(normalized) {
            NormalizedValue::Address(address) => self.hasher.fingerprint(&self.format_address(*address)),
            NormalizedValue::Text(text) => self.hasher.fingerprint(text),
        }
    }

    /// Formats a client address for a key: an IPv4 address in full, and an IPv6 address as its network prefix.
    pub fn format_address(self, address: IpAddr) -> SmallVec<[u8; 48]> {
        let mut text = SmallVec::new();
        match (address, IpNet::new(address, self.schema.client_ip.ipv6_prefix_len)) {
            (IpAddr::V6(_), Ok(network)) => text.extend_from_slice(network.trunc().to_string().as_bytes()),
            (IpAddr::V6(address), Err(_)) => text.extend_from_slice(address.to_string().as_bytes()),
            // The octets are written directly, because `Display` would take as long as building the rest of the key.
            (IpAddr::V4(address), _) => {
                for octet in address.octets() {
                    text.extend_from_slice(itoa::Buffer::new().format(octet).as_bytes());
                    text.push(b'.');
                }
                text.pop();
            }
        }
        text
    }
}

/// Returns the combination numbered `index` among all ways to pick one value for each key part. The first part varies
/// fastest.
pub fn nth_key_value_combination<'v, 'a>(key: &[RuleKeyPart<'v, 'a>], mut index: usize) -> RuleKeyValues<'v, 'a> {
    let choose = |part: &RuleKeyPart<'v, 'a>| {
        let value = &part.values[index % part.values.len()];
        index /= part.values.len();
        (part.attribute, value)
    };
    key.iter().map(choose).collect()
}
