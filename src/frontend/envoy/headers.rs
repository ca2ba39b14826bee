//! Reads the headers that Envoy sends as a list, which keeps repeated values apart.

use tidegate_engine::request::RequestField;

use crate::frontend::proto::envoy::config::core::v3::HeaderMap;

pub fn header_fields(headers: Option<&HeaderMap>) -> impl Iterator<Item = RequestField<'_>> + Clone {
    headers.into_iter().flat_map(|map| &map.headers).map(|header| {
        RequestField::new(&header.key, if header.raw_value.is_empty() { &header.value } else { &header.raw_value })
    })
}

/// Returns the first value of a header, or nothing if it is missing. Envoy sends names in lower case.
pub fn header_value<'h>(headers: Option<&'h HeaderMap>, name: &str) -> &'h [u8] {
    header_fields(headers).find(|header| header.name == name.as_bytes()).map_or(&[], |header| header.value)
}
