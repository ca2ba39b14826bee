//! Builds JSON objects that keep their fields in the order written, since `serde_json::json!` would sort them.

use indexmap::IndexMap;
use serde_json::{Value, value::RawValue};

pub type Object = IndexMap<&'static str, Box<RawValue>>;

pub const NULL: Value = Value::Null;
pub const EMPTY_ARRAY: [Value; 0] = [];

macro_rules! object {
    ($($name:literal: $value:expr),* $(,)?) => {
        <$crate::e2e::mock_model::json::Object>::from([$(($name, serde_json::value::to_raw_value(&$value).unwrap())),*])
    };
}
pub(super) use object;

/// Adds the fields of `second` to `first`. A field that both have keeps its place and takes the second value.
pub fn merge(mut first: Object, second: Object) -> Object {
    first.extend(second);
    first
}

pub fn to_text(object: &Object) -> String {
    serde_json::to_string(object).unwrap()
}
