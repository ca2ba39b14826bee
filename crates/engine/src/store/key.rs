//! Builds and parses store keys. A counter's name is `DOMAIN:RULE:LIMIT:ATTRIBUTE=VALUE,…`, followed by `@START` for a
//! fixed window.
//!
//! The name is a stored format. Every part is escaped, so two different keys never share a name.

use std::{
    hash::{Hash, Hasher},
    time::Duration,
};

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::limit::{Time, TimeWindow};

/// These bytes are escaped in values. `#` introduces a digest, and braces would change the Redis Cluster slot.
const CHARS_ESCAPED_IN_VALUES: &AsciiSet =
    &CONTROLS.add(b' ').add(b'%').add(b',').add(b'@').add(b'#').add(b'{').add(b'}').add(b'"');
const CHARS_ESCAPED_IN_NAMES: &AsciiSet = &CHARS_ESCAPED_IN_VALUES.add(b':').add(b'=');
/// A name may hold these characters, which a shell would interpret. An id escapes them too.
const CHARS_ESCAPED_IN_IDS: &str = "!$&'()*;<>?[\\]^`|~";

/// Escapes the name of a domain, rule or attribute for use in a key.
pub fn escape_name_for_key(name: &str) -> impl std::fmt::Display {
    percent_encode(name.as_bytes(), CHARS_ESCAPED_IN_NAMES)
}

#[derive(Clone, Debug)]
pub struct Key {
    name: String,
    shard: u8,
    is_verbatim: bool,
    /// While the secret is being replaced, this is the key that the previous secret gives for the same values.
    under_previous_secret: Option<Box<Self>>,
}

/// Equality ignores the key under the previous secret.
impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        (self.shard, self.is_verbatim, &self.name) == (other.shard, other.is_verbatim, &other.name)
    }
}

impl Eq for Key {}

impl Hash for Key {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl Key {
    pub const SHARD_COUNT: usize = 64;

    /// Creates a key for Tidegate's own data. The name starts with `#`, which no domain's name does.
    pub fn new_internal(name: &str, shard: usize) -> Self {
        Self::from_stored_name(format!("#{name}"), shard)
    }

    /// Creates a key in another program's format. The name is stored with no prefix or hash tag, and a window's start
    /// time is appended with no separator.
    pub fn verbatim(name: String) -> Self {
        Self { name, shard: 0, is_verbatim: true, under_previous_secret: None }
    }

    /// Creates the key that `limit_name` has for a list of values in its stored form.
    pub fn with_values(limit_name: &str, values: &str) -> Self {
        let mut key = KeyBuilder::new(limit_name);
        for (attribute, value) in values.split(',').filter_map(|pair| pair.split_once('=')) {
            let (delimiter, value) = value.strip_prefix('#').map_or(("=", value), |digest| ("=#", digest));
            let value: Vec<_> = percent_decode_str(value).collect();
            key.push_attribute(&percent_decode_str(attribute).decode_utf8_lossy(), delimiter, &value);
        }
        key.finish()
    }

    /// Returns the key of the label that describes a ban or a code lock to operators.
    pub fn for_label_of(record: &str) -> Self {
        let hash = xxh3_64_with_seed(record.as_bytes(), 0);
        Self::new_internal(&format!("label:{hash:016x}"), hash.to_be_bytes()[0].into())
    }

    pub fn from_stored_name(name: String, shard: usize) -> Self {
        Self {
            name,
            shard: u8::try_from(shard % Self::SHARD_COUNT).unwrap_or(0),
            is_verbatim: false,
            under_previous_secret: None,
        }
    }

    /// Attaches the key under the previous secret, unless the two keys are equal.
    pub fn with_previous_secret_key(self, previous: Self) -> Self {
        Self { under_previous_secret: (previous != self).then(|| previous.into()), ..self }
    }

    pub fn under_previous_secret(&self) -> Option<&Self> {
        self.under_previous_secret.as_deref()
    }

    /// Gives this key the shard number of `other`, which puts both in one Redis Cluster slot for use in one script.
    pub fn in_shard_of(self, other: &Self) -> Self {
        let previous = self
            .under_previous_secret
            .map(|previous| previous.in_shard_of(other.under_previous_secret().unwrap_or(other)).into());
        Self { shard: other.shard, under_previous_secret: previous, ..self }
    }

    /// Returns a key in the same shard, with `#` and `suffix` appended to the name.
    pub fn with_suffix(&self, suffix: &str) -> Self {
        let previous = self.under_previous_secret().map(|previous| previous.with_suffix(suffix).into());
        Self { name: format!("{}#{suffix}", self.name), under_previous_secret: previous, ..*self }
    }

    /// Returns the `DOMAIN:RULE:LIMIT` part of the name.
    pub fn limit_name(&self) -> &str {
        self.name.match_indices(':').nth(2).map_or(&self.name, |(end, _)| &self.name[..end])
    }

    /// Returns whether the key has no attribute values, so that all clients share its counter.
    pub fn is_shared_by_all_clients(&self) -> bool {
        self.limit_name() == self.name
    }

    pub fn domain(&self) -> Vec<u8> {
        percent_decode_str(self.name.split(':').next().unwrap_or_default()).collect()
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the shard number, which is below [`Self::SHARD_COUNT`]. A counter's shard depends only on its attribute
    /// values, so all counters of one client are in the same shard.
    pub fn shard(&self) -> usize {
        self.shard.into()
    }

    /// Returns whether the key holds Tidegate's own data, as keys from [`Self::new_internal`] do.
    pub(super) fn is_internal(&self) -> bool {
        self.name.starts_with('#')
    }

    pub fn is_ban(&self) -> bool {
        matches!(self.name.split(':').nth(2), Some("ban" | "ban.shadow"))
    }

    /// Returns whether the key names a limit's counter, rather than a ban, captcha pass or other related data.
    pub fn is_counter(&self) -> bool {
        !self.is_ban() && !self.name.replace("=#", "").contains('#')
    }

    /// Returns whether the name contains a hashed value, and therefore depends on the secret.
    pub fn has_hashed_value(&self) -> bool {
        self.name.contains("=#")
    }

    /// Returns the rule's unescaped name, and the `ATTRIBUTE=VALUE,…` list in its stored form.
    pub fn rule_and_values(&self) -> (String, &str) {
        let rule = percent_decode_str(self.name.split(':').nth(1).unwrap_or_default());
        (rule.decode_utf8_lossy().into(), self.attribute_values())
    }

    /// Returns whether this key has the same value as the one-attribute key `filter`, hashed with the current or the
    /// previous secret. Returns `None` if this key lacks that attribute.
    pub fn matches_attribute(&self, filter: &Self) -> Option<bool> {
        let (attribute, _) = filter.attribute_values().split_once('=')?;
        let pair = self
            .attribute_values()
            .split(',')
            .find(|pair| pair.split_once('=').is_some_and(|(name, _)| name == attribute))?;
        Some(
            std::iter::once(filter)
                .chain(filter.under_previous_secret())
                .any(|filter| filter.attribute_values() == pair),
        )
    }

    /// Returns the `ATTRIBUTE=VALUE,…` list in its stored form.
    pub fn attribute_values(&self) -> &str {
        self.name.get(self.limit_name().len() + 1..).unwrap_or_default()
    }

    /// Returns `SHARD:NAME`, the id by which operators refer to the key. It needs no quotes in a shell, and so has `@`
    /// in place of a digest's `#`.
    pub fn operator_facing_id(&self) -> String {
        let id = format!("{}:{}", self.shard, self.name.replace("=#", "=@"));
        escapes_in_ids().fold(id, |id, (character, escape)| id.replace(character, &escape))
    }

    /// Returns the ban or counter that an id names. No id gives any other kind of key.
    pub fn from_operator_facing_id(id: &str) -> Option<Self> {
        let (shard, name) = id.split_once(':')?;
        let name = escapes_in_ids()
            .fold(name.replace("=@", "=#"), |name, (character, escape)| name.replace(&escape, &character.to_string()));
        let has_plain_name = !name.replace("=#", "").contains(['#', '@']);
        Some(Self::from_stored_name(name, shard.parse().ok()?)).filter(|_| has_plain_name)
    }

    /// Returns a hash of the name that is the same in every process.
    pub fn stable_hash(&self) -> u64 {
        xxh3_64_with_seed(self.name.as_bytes(), 0)
    }

    pub fn is_verbatim(&self) -> bool {
        self.is_verbatim
    }

    /// Returns a value that is equal for keys that one script can reach on a sharded Redis: the shard number or, for a
    /// verbatim key, the bytes that Redis hashes.
    pub(super) fn slot_group(&self) -> (usize, &[u8]) {
        if self.is_verbatim { (0, Self::cluster_hash_input(self.name.as_bytes())) } else { (self.shard(), &[]) }
    }

    /// Returns the part of a Redis key name that Redis Cluster hashes: its `{tag}`, or else the whole name.
    pub(super) fn cluster_hash_input(name: &[u8]) -> &[u8] {
        let after_brace = memchr::memchr(b'{', name).map(|brace| &name[brace + 1..]);
        let tag = after_brace.and_then(|rest| Some(&rest[..memchr::memchr(b'}', rest)?]));
        tag.filter(|tag| !tag.is_empty()).unwrap_or(name)
    }

    /// Returns the key that records which secret produced the digests in this ban's key.
    pub(super) fn secret_id_key(&self) -> Self {
        Self::new_internal(&format!("secret-of:{:016x}", self.stable_hash()), self.shard())
    }

    /// Returns the key that briefly records an update of this key, so that the update is not applied twice.
    pub(super) fn idempotency_marker_key(&self) -> Self {
        Self::new_internal(&format!("replaced:{:016x}", self.stable_hash()), self.shard())
    }

    /// Returns this key with the start of `window` appended to its name, as [`Self::write_stored_name`] writes it.
    pub(super) fn with_window_start_suffix(&self, window: Option<TimeWindow>) -> Self {
        let mut name = Vec::new();
        self.write_stored_name(&mut name, window);
        Self { name: String::from_utf8_lossy(&name).into(), under_previous_secret: None, ..*self }
    }

    /// Parses the window's start time from a name that [`Self::write_stored_name`] wrote.
    pub(super) fn window_start(name: &[u8]) -> Option<Time> {
        let seconds = str::from_utf8(&name[memchr::memrchr(b'@', name)? + 1..]).ok()?.parse().ok()?;
        Some(Time(0) + Duration::from_secs(seconds))
    }

    /// Appends to `out` the name under which the count for `window` is stored.
    pub fn write_stored_name(&self, out: &mut Vec<u8>, window: Option<TimeWindow>) {
        out.extend_from_slice(self.name.as_bytes());
        if let Some(window) = window {
            out.extend((!self.is_verbatim).then_some(b'@'));
            out.extend_from_slice(itoa::Buffer::new().format(window.start.unix_seconds()).as_bytes());
        }
    }
}

fn escapes_in_ids() -> impl Iterator<Item = (char, String)> {
    CHARS_ESCAPED_IN_IDS.chars().map(|character| (character, format!("%{:02X}", u32::from(character))))
}

pub struct KeyBuilder {
    name: String,
    separator: char,
    values_hash: u64,
}

impl KeyBuilder {
    /// An attribute value longer than this is stored in the key as a digest.
    pub const MAX_UNHASHED_VALUE_BYTES: usize = 64;

    /// Starts a key. `limit_name` is `DOMAIN:RULE:LIMIT`, with each name already escaped.
    pub fn new(limit_name: &str) -> Self {
        let mut name = String::with_capacity(limit_name.len() + 48);
        name.push_str(limit_name);
        Self { name, separator: ':', values_hash: 0 }
    }

    pub fn push_value(&mut self, attribute: &str, value: &[u8]) {
        self.push_attribute(attribute, "=", value);
    }

    pub fn push_digest(&mut self, attribute: &str, digest: &str) {
        self.push_attribute(attribute, "=#", digest.as_bytes());
    }

    fn push_attribute(&mut self, attribute: &str, delimiter: &str, value: &[u8]) {
        self.name.push(std::mem::replace(&mut self.separator, ','));
        self.name.extend(percent_encode(attribute.as_bytes(), CHARS_ESCAPED_IN_NAMES));
        self.name.push_str(delimiter);
        self.name.extend(percent_encode(value, CHARS_ESCAPED_IN_VALUES));
        self.values_hash = xxh3_64_with_seed(value, self.values_hash);
    }

    pub fn finish(self) -> Key {
        let [top_byte, ..] = self.values_hash.to_be_bytes();
        Key { name: self.name, shard: top_byte >> 2, is_verbatim: false, under_previous_secret: None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(parts: &[(&str, &[u8])]) -> Key {
        let mut builder = KeyBuilder::new("d:r:fixed.1m");
        for (attribute, value) in parts {
            builder.push_value(attribute, value);
        }
        builder.finish()
    }

    #[test]
    fn separators_in_values_are_escaped() {
        assert_eq!(key(&[("a", b"1"), ("b", b"2")]).name(), "d:r:fixed.1m:a=1,b=2");
        assert_eq!(key(&[("a", b"1,b=2")]).name(), "d:r:fixed.1m:a=1%2Cb=2");
        assert_eq!(key(&[("a", b"#{x}@1%\xff\n")]).name(), "d:r:fixed.1m:a=%23%7Bx%7D%401%25%FF%0A");
    }

    #[test]
    fn a_key_comes_back_from_its_values_and_from_an_id_that_a_shell_leaves_alone() {
        let every_byte: Vec<_> = (0..=u8::MAX).chain(*b"%24=#=@").collect();
        let mut builder = KeyBuilder::new("d:r:ban");
        builder.push_value("a", &every_byte);
        builder.push_digest("b", "0123abcd");
        let key = builder.finish();
        assert_eq!(Key::with_values("d:r:ban", key.attribute_values()), key);
        let id = key.operator_facing_id();
        assert!(id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"%+,-./:=@_".contains(&byte)), "{id}");
        assert_eq!(Key::from_operator_facing_id(&id), Some(key));
    }

    #[test]
    fn values_spread_over_all_shards() {
        let mut counts = [0; Key::SHARD_COUNT];
        for user in 0..6400 {
            counts[key(&[("user", user.to_string().as_bytes())]).shard()] += 1;
        }
        assert!(counts.iter().all(|count| (60..140).contains(count)), "{counts:?}");
    }
}
