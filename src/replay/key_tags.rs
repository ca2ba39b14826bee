//! Tags masked keys in the report, so that two API keys that both read `****` can be told apart.

use tidegate_engine::{
    policy::{Policy, Rule},
    request::KeyedHasher,
    store::Key,
};

use super::logged_request::LoggedRequest;

const TAG_HEX_DIGITS: usize = 8;

pub struct KeyTagger(KeyedHasher);

impl KeyTagger {
    /// Derives the hashing secret from the log's first lines. Each replay of one log therefore gives the same tags,
    /// and a reader who lacks the log cannot find a phone number by trying the few digits that its mask hides.
    pub fn new(first_lines: &[LoggedRequest]) -> Self {
        let mut secret = blake3::Hasher::new();
        for entry in first_lines {
            secret.update(&entry.time.0.to_be_bytes()).update(entry.field_bytes());
        }
        Self(KeyedHasher::new(secret.finalize().as_bytes()))
    }

    /// Adds a tag to the description of a counter's key, if the description masks a value.
    pub fn tag(&self, description: String, policy: &Policy, rule: &Rule, key: &Key) -> String {
        let has_private_attribute = rule.key.iter().flatten().any(|&id| policy.schema[id].kind.is_private());
        if !has_private_attribute || !key.has_hashed_value() {
            return description;
        }
        let (_, values) = key.rule_and_values();
        format!("{description} #{:.TAG_HEX_DIGITS$}", self.0.digest(values.as_bytes()).as_ref())
    }
}
