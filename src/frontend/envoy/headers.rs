//! Reads the headers that Envoy sends as a list, and names those that a client must not set.

use tidegate_engine::{policy::Policy, request::RequestField};

use crate::frontend::{
    bandwidth_headers::ENVOY_BANDWIDTH_HEADERS,
    proto::envoy::config::core::v3::HeaderMap,
    response::{TAGS_HEADER, TICKET_HEADER},
};

pub fn header_fields(headers: Option<&HeaderMap>) -> impl Iterator<Item = RequestField<'_>> + Clone {
    headers.into_iter().flat_map(|map| &map.headers).map(|header| {
        RequestField::new(&header.key, if header.raw_value.is_empty() { &header.value } else { &header.raw_value })
    })
}

/// Returns the first value of a header, or nothing if it is missing. Envoy sends names in lower case.
pub fn header_value<'h>(headers: Option<&'h HeaderMap>, name: &str) -> &'h [u8] {
    header_fields(headers).find(|header| header.name == name.as_bytes()).map_or(&[], |header| header.value)
}

/// Returns the names of the request headers that only Tidegate may set.
pub fn own_request_headers(policy: &Policy) -> impl Iterator<Item = &'static str> {
    ENVOY_BANDWIDTH_HEADERS.into_iter().filter(|_| policy.has_bandwidth_limits).chain([TAGS_HEADER, TICKET_HEADER])
}
