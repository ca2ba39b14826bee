//! Reads fields from a request's body, which may be JSON, a URL-encoded form or multipart.
//!
//! The client writes the content type, and many applications ignore it. So a body is parsed in every format that its
//! content type or its first bytes allow, and all of the values found must agree.

mod header_parameters;
mod json;
mod multipart;

use std::borrow::Cow;

pub use self::json::scalar_text;
use super::{
    Request,
    field_name::{UnreadableField, parameter_names_field},
    query_pairs,
};

/// A policy without an `llm` section reads bodies up to this size.
pub const MAX_BODY_BYTES: usize = 1 << 20;
/// A field that is repeated more often is unreadable, so that its values take less memory than the body.
const MAX_FIELD_REPEATS: usize = 1024;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Body<'a> {
    #[default]
    None,
    /// The request may have a body, but the proxy does not forward it to Tidegate.
    NotForwarded,
    /// Only the start of the body was forwarded, so any field could be in the missing part.
    Truncated,
    Complete(&'a [u8]),
}

type BodyFieldValues<'a> = Vec<Cow<'a, [u8]>>;

/// Returns every value that an application could read for `field`, which may be nested as `a.b`.
pub fn body_field_values<'a>(
    request: &Request<'a>,
    field: &str,
    max_bytes: usize,
) -> Result<BodyFieldValues<'a>, UnreadableField> {
    let body = match request.body {
        Body::None | Body::NotForwarded | Body::Complete([]) => return Ok(BodyFieldValues::new()),
        Body::Complete(body) if body.len() <= max_bytes => body,
        Body::Complete(_) | Body::Truncated => return Err(UnreadableField),
    };
    let is_compressed = request.headers_named("content-encoding").any(|header| !is_identity_encoding(header.value));
    // JSON parsers detect UTF-16 and UTF-32 by a zero byte or a byte-order mark in the first four bytes.
    let is_utf16_or_utf32 = body.iter().take(4).any(|byte| matches!(byte, 0x00 | 0xfe | 0xff));
    if is_compressed || is_utf16_or_utf32 {
        return Err(UnreadableField);
    }

    let content_types: Vec<_> = request.headers_named("content-type").map(|header| header.value).collect();
    let content_type = content_types.join(&b';');
    let values = parse_body_field(body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body), &content_type, field)?;
    check_charset(&content_type, values.iter().all(|value| value.is_ascii()))?;
    Ok(values)
}

fn parse_body_field<'a>(
    body: &'a [u8],
    content_type: &[u8],
    field: &str,
) -> Result<BodyFieldValues<'a>, UnreadableField> {
    let lowercase_type = content_type.to_ascii_lowercase();
    let type_contains = |word: &[u8]| memchr::memmem::find(&lowercase_type, word).is_some();
    let looks_like_json = matches!(body.trim_ascii_start(), [b'{' | b'[', ..]);
    let boundary = multipart::find_boundary(content_type, body)?;

    let mut values = if looks_like_json { json::json_field_values(body, field)? } else { BodyFieldValues::new() };
    if let Some(boundary) = &boundary {
        values.extend(multipart::multipart_field_values(body, boundary, field)?);
    }
    let (is_declared_form, is_unrecognized) =
        (type_contains(b"urlencoded") || content_type.is_empty(), !looks_like_json && boundary.is_none());
    if is_unrecognized && !is_unambiguous_form(body, is_declared_form) {
        return Err(UnreadableField);
    }
    if is_declared_form || is_unrecognized {
        for (name, value) in query_pairs(body) {
            values.extend(parameter_names_field(&name, field)?.then_some(value));
            if values.len() > MAX_FIELD_REPEATS {
                return Err(UnreadableField);
            }
        }
    }
    // A body that is not in its declared format is unreadable, unless another format has yielded the field.
    let is_mislabelled = (type_contains(b"json") && !looks_like_json)
        || (type_contains(b"multipart") && boundary.is_none() && !looks_like_json);
    if is_mislabelled && values.is_empty() { Err(UnreadableField) } else { Ok(values) }
}

/// Returns whether no parser could take the body for anything but a form. Lenient parsers find JSON behind a comment,
/// and multipart sections where Tidegate finds none, so such a body could show Tidegate one value and the application
/// another.
fn is_unambiguous_form(body: &[u8], is_declared_form: bool) -> bool {
    let body = body.trim_ascii();
    !matches!(body, [b'/' | b'#', ..]) && (is_declared_form || !body.iter().any(|byte| b"\r\n{\"".contains(byte)))
}

fn is_identity_encoding(encoding: &[u8]) -> bool {
    let encoding = encoding.trim_ascii();
    encoding.is_empty() || encoding.eq_ignore_ascii_case(b"identity")
}

/// Accepts UTF-8, and accepts a charset that extends ASCII only if the values are ASCII. Any other charset would give
/// one value a second spelling, and so a second counter.
fn check_charset(content_type: &[u8], values_are_ascii: bool) -> Result<(), UnreadableField> {
    const ASCII_SUPERSET_CHARSETS: [&str; 10] =
        ["us-ascii", "ascii", "iso-8859-", "latin", "windows-125", "gb", "big5", "shift_jis", "euc-", "koi8"];
    let is_supported = |charset: Vec<u8>| match &*charset.to_ascii_lowercase() {
        b"utf-8" | b"utf8" | b"" => true,
        other => values_are_ascii && ASCII_SUPERSET_CHARSETS.iter().any(|family| other.starts_with(family.as_bytes())),
    };
    header_parameters::header_parameter_values(content_type, "charset")
        .all(is_supported)
        .then_some(())
        .ok_or(UnreadableField)
}

#[cfg(test)]
mod tests;
