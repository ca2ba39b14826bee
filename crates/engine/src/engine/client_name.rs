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
}

pub(super) fn label_for_stored_pair(pair: &str) -> String {
    match pair.split_once("=#") {
        Some((name, digest)) => format!("{name}=#{digest:.LABEL_DIGEST_DIGITS$}"),
        None => percent_decode_str(pair).collect::<Vec<_>>().escape_ascii().to_string(),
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
