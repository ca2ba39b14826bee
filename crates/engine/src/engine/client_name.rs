//! Names a client for operators, without showing any private value.

use super::key_names::StoreKeyNamer;
use crate::request::{AttributeId, AttributeValue, NormalizedValue};

/// Eight hex digits tell apart the clients on one page, and are too few to stand for a value.
const LABEL_DIGEST_DIGITS: usize = 8;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ClientName {
    /// Lists the values for a reader. A private value is masked and followed by the start of its digest, as in
    /// `login=b***#b2d902ef`, so that two values with one mask can be told apart.
    pub label: String,
    /// Lists the values as a store key has them, with whole digests. A search finds the client by this text.
    pub key: String,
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
                value => format!("{name}={value}"),
            }
        };
        ClientName {
            label: values.iter().map(label_value).collect::<Vec<_>>().join(","),
            key: self.key("::", values).rule_and_values().1.into(),
        }
    }
}
