//! Walks one level of a JSON value that is whole in memory, without building a tree. Repeated keys are all seen.

use std::fmt;

use bytes::Bytes;
use serde::{
    Deserializer,
    de::{MapAccess, SeqAccess, Visitor},
};
use serde_json::value::RawValue;

/// Passes each member of an object to `visit`. Returns `None` unless `json` is exactly one object.
pub fn for_each_member<'j>(json: &'j str, visit: impl FnMut(&[u8], &'j RawValue)) -> Option<()> {
    // serde's error for a value of another type would copy that value, which may be a whole prompt.
    json.trim_start().starts_with('{').then_some(())?;
    let mut parser = serde_json::Deserializer::from_str(json);
    parser.deserialize_map(MemberVisitor(visit)).and_then(|()| parser.end()).ok()
}

/// Passes each item of an array to `visit`. Returns `None` unless `json` is an array.
pub fn for_each_item<'j>(json: &'j str, visit: impl FnMut(&'j RawValue)) -> Option<()> {
    json.trim_start().starts_with('[').then_some(())?;
    serde_json::Deserializer::from_str(json).deserialize_seq(ItemVisitor(visit)).ok()
}

/// Returns an object's last member of this name, which is the one that most parsers keep.
pub fn member<'j>(json: &'j str, name: &str) -> Option<&'j RawValue> {
    let mut found = None;
    for_each_member(json, |key, value| found = (key == name.as_bytes()).then_some(value).or(found))?;
    found
}

struct MemberVisitor<F>(F);

impl<'j, F: FnMut(&[u8], &'j RawValue)> Visitor<'j> for MemberVisitor<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'j>>(mut self, mut object: A) -> Result<(), A::Error> {
        while let Some((key, value)) = object.next_entry::<Bytes, _>()? {
            self.0(&key, value);
        }
        Ok(())
    }
}

struct ItemVisitor<F>(F);

impl<'j, F: FnMut(&'j RawValue)> Visitor<'j> for ItemVisitor<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'j>>(mut self, mut array: A) -> Result<(), A::Error> {
        while let Some(item) = array.next_element()? {
            self.0(item);
        }
        Ok(())
    }
}
