//! Splits the text of a search into `NAME=VALUE` pairs, or finds that it is one bare value.
//!
//! A value may hold spaces, commas and `=`. So a pair starts only at a name that some policy declares. The text may be
//! an API key, so no error repeats it.

use std::{borrow::Cow, collections::BTreeMap};

use percent_encoding::percent_decode_str;

use crate::admin::{AdminError, api::AttributeValues};

/// This leaves room for a long token, such as a JWT.
const MAX_QUERY_BYTES: usize = 16_384;
const MAX_PAIRS: usize = 16;

/// People copy a value together with these.
const QUOTES: [char; 7] = ['"', '\'', '`', '“', '”', '‘', '’'];
const LINK_SCHEMES: [&str; 2] = ["tel:", "mailto:"];

/// Maps each name that a person may type to the attribute that it stands for.
pub type AttributeNames<'n> = BTreeMap<&'n str, &'n str>;

#[derive(Debug, PartialEq, Eq)]
pub enum SearchQuery {
    Bare(String),
    Pairs(AttributeValues),
}

impl SearchQuery {
    /// Parses what a person typed.
    pub fn from_typed(text: &str, names: &AttributeNames<'_>) -> Result<Self, AdminError> {
        let text = decode_url_escapes(checked(text)?);
        let text = checked(unwrap_value(&text))?;
        if text.contains("***") && !text.contains('#') {
            let message =
                "a masked value fits many clients; give the value, or the whole label with its `#` and digits";
            return Err(AdminError::BadRequest(message.into()));
        }
        let is_separator = |character: char| character.is_whitespace() || matches!(character, ',' | '，');
        let word_starts = text.match_indices(is_separator).map(|(at, separator)| at + separator.len());
        let starts = std::iter::once(0).chain(word_starts);
        let pairs: Vec<_> = starts.filter_map(|at| Some((at, split_name(&text[at..], names)?))).collect();
        if pairs.first().is_none_or(|&(at, _)| at > 0) {
            return Ok(Self::Bare(text.into()));
        }
        let ends = pairs.iter().skip(1).map(|&(at, _)| at).chain([text.len()]);
        Self::from_pairs(pairs.iter().zip(ends).map(|(&(_, (name, rest)), end)| {
            let value = text.get(text.len() - rest.len()..end).unwrap_or_default();
            (name.into(), unwrap_value(value.trim_matches(is_separator)).into())
        }))
    }

    /// Parses a row's `key`, which lists its values as a store key has them.
    pub fn from_key(key: &str) -> Result<Self, AdminError> {
        let pairs = checked(key)?.split(',').map(|pair| pair.split_once('=')).collect::<Option<Vec<_>>>();
        let pairs = pairs.ok_or_else(|| AdminError::BadRequest("a `key` is a list of NAME=VALUE".into()))?;
        // A value that is not UTF-8 stays escaped, and is then found in that form.
        let unescape = |text: &str| percent_decode_str(text).decode_utf8().unwrap_or(text.into()).into_owned();
        Self::from_pairs(pairs.into_iter().map(|(name, value)| (unescape(name), unescape(value))))
    }

    fn from_pairs(pairs: impl Iterator<Item = (String, String)>) -> Result<Self, AdminError> {
        let mut values = AttributeValues::new();
        for (name, value) in pairs {
            if values.insert(name, value).is_some() || values.len() > MAX_PAIRS {
                return Err(AdminError::BadRequest(format!(
                    "give at most {MAX_PAIRS} attributes, each with one value"
                )));
            }
        }
        Ok(Self::Pairs(values))
    }
}

fn checked(text: &str) -> Result<&str, AdminError> {
    match text.trim() {
        "" => Err(AdminError::BadRequest("give a phone number, login, address or API key to search for".into())),
        text if text.len() > MAX_QUERY_BYTES => {
            Err(AdminError::BadRequest(format!("a search has at most {MAX_QUERY_BYTES} bytes")))
        }
        text => Ok(text),
    }
}

/// Decodes a mailbox or a number that was copied from a URL or a form. Any other `%` may belong to the value.
fn decode_url_escapes(text: &str) -> Cow<'_, str> {
    let is_escaped = text.contains("%40") || text.starts_with("%2B") || text.contains("=%2B");
    if is_escaped { percent_decode_str(text).decode_utf8_lossy() } else { text.into() }
}

/// Removes one pair of quotes around a value, the name and brackets around a mailbox, and the scheme of a link.
fn unwrap_value(text: &str) -> &str {
    let text = text.trim();
    let text = text.strip_prefix(QUOTES).and_then(|rest| rest.strip_suffix(QUOTES)).unwrap_or(text);
    let name_and_mailbox = text.strip_suffix('>').and_then(|rest| rest.split_once('<'));
    let mailbox = name_and_mailbox.filter(|(name, mailbox)| !name.contains('=') && mailbox.contains('@'));
    let text = mailbox.map_or(text, |(_, mailbox)| mailbox);
    LINK_SCHEMES.iter().find_map(|scheme| text.strip_prefix(scheme)).unwrap_or(text)
}

/// Splits `NAME=` or `NAME: ` off the text, if a value follows. Further `=` alone are no value, but base64's padding.
fn split_name<'n, 't>(text: &'t str, names: &AttributeNames<'n>) -> Option<(&'n str, &'t str)> {
    let split = |(&name, &attribute): (&&str, &&'n str)| {
        let (typed, rest) = text.split_at_checked(name.len()).filter(|(typed, _)| typed.eq_ignore_ascii_case(name))?;
        let rest = rest.trim_start().strip_prefix(['=', '＝', '：']).or_else(|| rest.strip_prefix(": "))?;
        (!rest.trim_start_matches('=').is_empty()).then_some((typed == name, attribute, rest))
    };
    names.iter().filter_map(split).max().map(|(_, attribute, rest)| (attribute, rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pair_starts_only_at_a_declared_name() {
        let own_names = ["ip", "login", "phone", "phone.prefix", "key"].map(|name| (name, name));
        let names = own_names.into_iter().chain([("username", "login"), ("authorization", "key")]).collect();
        let parse = |text| SearchQuery::from_typed(text, &names).unwrap();
        for (text, pairs) in [
            ("phone=138 0013 8000", &[("phone", "138 0013 8000")][..]),
            (" Login = bob\u{3000}IP＝::1 ", &[("login", "bob"), ("ip", "::1")]),
            ("login=#0123,ip=10.0.0.1", &[("login", "#0123"), ("ip", "10.0.0.1")]),
            ("key=Bearer a,b=c== phone.prefix=+86", &[("key", "Bearer a,b=c=="), ("phone.prefix", "+86")]),
            ("Phone: tel:+86139", &[("phone", "+86139")]),
            ("username=\"bob\" Authorization: Bearer k", &[("login", "bob"), ("key", "Bearer k")]),
            ("phone=%2B86139", &[("phone", "+86139")]),
            ("ip=::1 login=<a@b.c>", &[("ip", "::1"), ("login", "a@b.c")]),
            ("login= ip=::1", &[("login", ""), ("ip", "::1")]),
        ] {
            let pairs = pairs.iter().map(|&(name, value)| (name.into(), value.into()));
            assert_eq!(parse(text), SearchQuery::Pairs(pairs.collect()), "{text}");
        }
        for text in ["c2VjcmV0MQ==", "key=", "ip==", "Bearer key=", "a=b ip=::1", "<b>", "１３８ ００１３"] {
            assert_eq!(parse(text), SearchQuery::Bare(text.into()));
        }
        for text in ["\"a@b.c\"", "<a@b.c>", "“a@b.c”", "<mailto:a@b.c>", "Ada <a@b.c>", "a%40b.c"] {
            assert_eq!(parse(text), SearchQuery::Bare("a@b.c".into()));
        }
        assert!(SearchQuery::from_typed("login=b***@example.com", &names).is_err());
    }
}
