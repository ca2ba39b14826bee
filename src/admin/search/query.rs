//! Splits the text of a search into `NAME=VALUE` pairs, or finds that it is one bare value.
//!
//! A value may hold spaces, commas and `=`. So a pair starts only at a name that some policy declares. The text may be
//! an API key, so no error repeats it.

use percent_encoding::percent_decode_str;

use crate::admin::{AdminError, api::AttributeValues};

/// This leaves room for a long token, such as a JWT.
const MAX_QUERY_BYTES: usize = 16_384;
const MAX_PAIRS: usize = 16;

#[derive(Debug, PartialEq, Eq)]
pub enum SearchQuery {
    Bare(String),
    Pairs(AttributeValues),
}

impl SearchQuery {
    /// Parses what a person typed. `names` lists the attributes of every policy.
    pub fn from_typed(text: &str, names: &[&str]) -> Result<Self, AdminError> {
        let text = checked(text)?;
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
            (name.into(), value.trim_matches(is_separator).into())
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

/// Splits `NAME=` off the text, if a value follows. Further `=` alone are no value, but the padding of base64.
fn split_name<'n, 't>(text: &'t str, names: &[&'n str]) -> Option<(&'n str, &'t str)> {
    let split = |&name: &&'n str| {
        let (typed, rest) = text.split_at_checked(name.len())?;
        let rest = typed.eq_ignore_ascii_case(name).then(|| rest.trim_start().strip_prefix(['=', '＝']))??;
        (!rest.trim_start_matches('=').is_empty()).then_some((typed == name, name, rest))
    };
    names.iter().filter_map(split).max().map(|(_, name, rest)| (name, rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pair_starts_only_at_a_declared_name() {
        let parse = |text| SearchQuery::from_typed(text, &["ip", "login", "phone", "phone.prefix", "key"]).unwrap();
        for (text, pairs) in [
            ("phone=138 0013 8000", &[("phone", "138 0013 8000")][..]),
            (" Login = bob\u{3000}IP＝::1 ", &[("login", "bob"), ("ip", "::1")]),
            ("login=#0123,ip=10.0.0.1", &[("login", "#0123"), ("ip", "10.0.0.1")]),
            ("key=Bearer a,b=c== phone.prefix=+86", &[("key", "Bearer a,b=c=="), ("phone.prefix", "+86")]),
            ("login= ip=::1", &[("login", ""), ("ip", "::1")]),
        ] {
            let pairs = pairs.iter().map(|&(name, value)| (name.into(), value.into()));
            assert_eq!(parse(text), SearchQuery::Pairs(pairs.collect()), "{text}");
        }
        for text in ["c2VjcmV0MQ==", "key=", "ip==", "Bearer key=", "a=b ip=::1", "１３８ ００１３"] {
            assert_eq!(parse(text), SearchQuery::Bare(text.into()));
        }
    }
}
