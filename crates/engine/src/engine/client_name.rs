//! Names a client for operators, without showing any private value.

use percent_encoding::percent_decode_str;

use super::key_names::StoreKeyNamer;
use crate::request::{AttributeId, AttributeValue, NormalizedValue};

/// Eight hex digits tell apart the clients on one page, and are too few to stand for a value.
pub(super) const LABEL_DIGEST_DIGITS: usize = 8;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ClientName {
    /// Lists the values for a reader. A private value is masked and followed by the start of its digest, as in
    /// `login=b***#b2d902ef`, so that two values with one mask can be told apart.
    pub label: String,
    /// Lists the values as a store key has them, with whole digests. A search finds the client by this text.
    pub key: String,
}

impl ClientName {
    /// Names a client of which only the key is known, so that a private value has no mask.
    pub fn from_key(key: &str) -> Self {
        Self { label: key.split(',').map(label_for_stored_pair).collect::<Vec<_>>().join(","), key: key.into() }
    }

    /// Names a client by its masked values. A secret's mask shows nothing, so it gets the start of its digest.
    pub fn from_masked_values(masked: &str, key: &str) -> Self {
        let label = |pair: &str| {
            let digest_of = |name| key.split(',').find_map(|stored| stored.strip_prefix(name)?.strip_prefix("=#"));
            match pair.strip_suffix("=****").and_then(digest_of) {
                Some(digest) => format!("{pair}#{digest:.LABEL_DIGEST_DIGITS$}"),
                None => pair.into(),
            }
        };
        Self { label: masked.split(',').map(label).collect::<Vec<_>>().join(","), key: key.into() }
    }
}

pub(super) fn label_for_stored_pair(pair: &str) -> String {
    let readable = |text| NormalizedValue::Text(percent_decode_str(text).into()).to_string();
    match pair.split_once('=') {
        Some((name, digest)) if digest.starts_with('#') => format!("{name}=#{:.LABEL_DIGEST_DIGITS$}", &digest[1..]),
        Some((name, value)) => format!("{}={}", readable(name), readable(value)),
        None => readable(pair),
    }
}

impl StoreKeyNamer<'_> {
    pub fn client_name(self, values: &[(AttributeId, &AttributeValue<'_>)]) -> ClientName {
        let label_value = |&(id, AttributeValue { normalized, .. }): &(AttributeId, &AttributeValue<'_>)| {
            let (name, kind) = (&self.schema[id].name, self.schema[id].kind);
            let substitute = kind.substitute_in_counter_keys(normalized);
            match substitute.as_ref().unwrap_or(normalized) {
                value @ NormalizedValue::Text(text) if kind.is_private() => {
                    format!("{name}={}#{:.LABEL_DIGEST_DIGITS$}", kind.mask(value), self.hasher.digest(text).as_ref())
                }
                NormalizedValue::Address(address) => format!("{name}={}", self.format_address(*address).escape_ascii()),
                value @ NormalizedValue::Text(_) => format!("{name}={value}"),
            }
        };
        ClientName {
            label: values.iter().map(label_value).collect::<Vec<_>>().join(","),
            key: self.key("::", values).attribute_values().into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_keeps_printable_text_and_tells_secrets_apart() {
        let label = |key| ClientName::from_key(key).label;
        assert_eq!(
            label("user=Jos%C3%A9%20u%CC%88%F0%9F%8D%95,team=%E0%B8%97%E0%B8%B5"),
            "user=José u\u{308}🍕,team=ที"
        );
        assert_eq!(label("user=a%0A%E2%80%AE%FF"), r"user=a\n\u{202e}\xff");
        let long = NormalizedValue::Text("株".repeat(30).into_bytes().into());
        assert_eq!(long.to_string(), "株".repeat(21) + "...");
        let secret = ClientName::from_masked_values("team=a,key=****", "team=a,key=#0123456789abcdef");
        assert_eq!(secret.label, "team=a,key=****#01234567");
    }
}
