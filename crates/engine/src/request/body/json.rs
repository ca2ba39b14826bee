//! Reads fields from a JSON body, keeping every value of a repeated key.

use std::{borrow::Cow, fmt};

use bytes::Bytes;
use serde::{
    Deserializer,
    de::{DeserializeSeed, Error, IgnoredAny, MapAccess, Visitor},
};
use serde_json::value::RawValue;

use super::{BodyFieldValues, MAX_FIELD_REPEATS, UnreadableField};
use crate::request::field_name::field_names_match_loosely;

pub fn json_field_values<'a>(body: &'a [u8], field: &str) -> Result<BodyFieldValues<'a>, UnreadableField> {
    let mut values = BodyFieldValues::new();
    let mut parser = serde_json::Deserializer::from_slice(body);
    JsonFieldSearch { remaining_dotted_path: field, values: &mut values }
        .deserialize(&mut parser)
        .and_then(|()| parser.end())
        .map_err(|_| UnreadableField)?;
    Ok(values)
}

/// Returns the text of a JSON scalar, or `None` for an array or object. An integer keeps every digit, `null` is empty,
/// and other numbers are normalized: `1e3` and `1000.0` both give `1000`.
pub fn scalar_text(json: &RawValue) -> Option<Cow<'_, [u8]>> {
    let json = json.get();
    Some(match json.as_bytes() {
        b"null" => Cow::default(),
        [b'[' | b'{', ..] => return None,
        [b'"', plain @ .., b'"'] if !plain.contains(&b'\\') => plain.into(),
        // The string is decoded as bytes, since a client's text may hold half a surrogate pair.
        [b'"', ..] => serde_json::from_str::<Bytes>(json).ok()?.to_vec().into(),
        [b'-' | b'0'..=b'9', ..] if json.contains(['.', 'e', 'E']) => {
            json.parse::<f64>().ok()?.to_string().into_bytes().into()
        }
        literal => literal.into(),
    })
}

/// Searches JSON for the field at a dotted path such as `a.b`, and skips everything else without building it.
struct JsonFieldSearch<'s, 'a> {
    remaining_dotted_path: &'s str,
    values: &'s mut BodyFieldValues<'a>,
}

impl<'a> DeserializeSeed<'a> for JsonFieldSearch<'_, 'a> {
    type Value = ();

    fn deserialize<D: Deserializer<'a>>(self, parser: D) -> Result<(), D::Error> {
        parser.deserialize_any(self)
    }
}

impl<'a> Visitor<'a> for JsonFieldSearch<'_, 'a> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_map<A: MapAccess<'a>>(self, mut object: A) -> Result<(), A::Error> {
        while let Some(key) = object.next_key::<Bytes>()? {
            // A key may itself contain dots, so any dot in the path may be the separator between two levels.
            let mut dots = self.remaining_dotted_path.match_indices('.').map(|(dot, _)| dot);
            if self.values.len() > MAX_FIELD_REPEATS {
                return Err(A::Error::custom("repeated too often"));
            } else if field_names_match_loosely(&key, self.remaining_dotted_path) {
                self.values.push(scalar_text(object.next_value()?).ok_or_else(|| A::Error::custom("not a scalar"))?);
            } else if let Some(dot) =
                dots.find(|&dot| field_names_match_loosely(&key, &self.remaining_dotted_path[..dot]))
            {
                object.next_value_seed(JsonFieldSearch {
                    remaining_dotted_path: &self.remaining_dotted_path[dot + 1..],
                    values: self.values,
                })?;
            } else {
                object.next_value::<IgnoredAny>()?;
            }
        }
        Ok(())
    }
}
