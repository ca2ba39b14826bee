//! Masks the patterns that a policy lists for a private attribute.

use crate::{
    policy::yaml::{conditions, node::YamlNode},
    request::{AttributeKind, NormalizedValue},
};

/// A range of phone numbers shows this many characters, as many as a masked Chinese number does in `+86138****8000`.
const SHOWN_PHONE_RANGE_BYTES: usize = 6;

/// Masks a pattern as a request's value would be masked. A pattern that names nobody, such as `*@example.com` or
/// `+1900*`, stays readable.
pub fn mask_pattern(node: &YamlNode, kind: AttributeKind) -> String {
    let pattern = conditions::normalize_pattern(node, kind).unwrap_or_default();
    let text = String::from_utf8_lossy(&pattern);
    match kind {
        _ if text == "*" => text.into(),
        AttributeKind::Email | AttributeKind::Mailbox if text.starts_with("*@") => text.into(),
        AttributeKind::Phone(_) | AttributeKind::PhonePrefix if text.contains('*') => {
            match text.split_at_checked(SHOWN_PHONE_RANGE_BYTES) {
                Some((start, rest)) if !matches!(rest, "" | "*") => format!("{start}****"),
                _ => text.into(),
            }
        }
        _ => kind.mask(&NormalizedValue::Text(pattern.as_slice().into())),
    }
}
