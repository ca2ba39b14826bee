//! Computes a policy's digest, by which operators see whether two instances have loaded the same policy.

use super::{
    networks,
    node::{YamlNode, YamlValue, keys_match_loosely},
};

const DIGEST_HEX_DIGITS: usize = 8;
/// The texts under these keys may be pasted lists of networks, which have comments and spacing of their own.
const NETWORK_LIST_KEYS: [&str; 2] = ["ip", "trusted_proxies"];

/// Hashes the parsed values instead of the file's text, so comments, spacing, quotes and line ends make no difference.
pub fn policy_digest(root: &YamlNode) -> String {
    let mut hasher = blake3::Hasher::new();
    hash_node(&mut hasher, root, false);
    hasher.finalize().to_hex()[..DIGEST_HEX_DIGITS].into()
}

fn hash_node(hasher: &mut blake3::Hasher, node: &YamlNode, holds_networks: bool) {
    match &node.value {
        YamlValue::Text(text)
            if holds_networks && networks::list_entries(text).next().is_some_and(networks::starts_with_network) =>
        {
            networks::list_entries(text).for_each(|entry| hash_text(hasher, b"'", entry));
        }
        YamlValue::Text(text) => hash_text(hasher, b"'", text),
        YamlValue::Null(text) => hash_text(hasher, b"~", text),
        YamlValue::List(items) => {
            hasher.update(b"[");
            items.iter().for_each(|item| hash_node(hasher, item, holds_networks));
            hasher.update(b"]");
        }
        YamlValue::Map(entries) => {
            hasher.update(b"{");
            for (key, value) in entries {
                let name = key.trimmed_text("a key").unwrap_or_default();
                hash_node(hasher, key, false);
                hash_node(hasher, value, NETWORK_LIST_KEYS.iter().any(|known| keys_match_loosely(name, known)));
            }
            hasher.update(b"}");
        }
        YamlValue::NonTextScalar { .. } => {}
    }
}

/// The byte 0xFF never occurs in UTF-8, so it shows where the text ends.
fn hash_text(hasher: &mut blake3::Hasher, marker: &[u8], text: &str) {
    hasher.update(marker).update(text.as_bytes()).update(&[0xFF]);
}

#[cfg(test)]
mod tests {
    use crate::policy::parse_policy;

    const POLICY: &str = "domain: d
attributes:
  user:
  api_key: { type: secret }
refusal_page: |
  <p>Wait.
  <p>Then try again.
alerts: { webhook: 'https://example.com/a' }
allow: { api_key: [ab, c] }
block:
  ip: |
    ; Updated on Monday
    192.0.2.0/24
    198.51.100.0/24
rules:
  - name: r
    limits:
      - { budget: 10/day }
";

    fn digest(text: &str) -> String {
        parse_policy(text).0.unwrap().policy.digest
    }

    /// Instances of different versions compare their digests, so the value itself must not change.
    #[test]
    fn the_digest_is_stable() {
        assert_eq!(digest(POLICY), "e2496223");
    }

    #[test]
    fn comments_spacing_and_line_ends_leave_the_digest_alone() {
        for (old, new) in [
            ("\n", "\r\n"),
            ("domain: d", "\u{feff}# A comment.\n---\n\ndomain:   'd'  # Another."),
            ("user:", "user:   # It has no source.\n"),
            ("{ budget: 10/day }", "budget: 10/day"),
            ("Monday", "Tuesday"),
            ("/24\n    198", "/24,  198"),
        ] {
            assert_eq!(digest(&POLICY.replace(old, new)), digest(POLICY), "{new}");
        }
    }

    #[test]
    fn any_changed_value_changes_the_digest() {
        for (old, new) in [
            ("10/day", "11/day"),
            ("[ab, c]", "[ab, d]"),
            ("[ab, c]", "[a, bc]"),
            ("example.com/a", "example.com/b"),
            ("100.0/24", "100.0/25"),
            ("    198.51.100.0/24\n", ""),
            ("Wait", "Stop"),
        ] {
            assert_ne!(digest(&POLICY.replace(old, new)), digest(POLICY), "{new}");
        }
    }
}
