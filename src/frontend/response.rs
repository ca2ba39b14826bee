//! Builds the headers and bodies that the client and the application get, which are the same through every proxy.

use std::fmt::Write;

use http::{HeaderName, HeaderValue, header};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use serde::Serialize;
use tidegate_engine::{
    engine::{Decision, Refusal, Verdict},
    request::Request,
};

use super::{accept_header, quota_headers};

pub type Headers = Vec<(HeaderName, HeaderValue)>;

pub const CACHE_CONTROL_NO_STORE: (HeaderName, HeaderValue) =
    (header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
pub const TAGS_HEADER: &str = "x-tidegate-tags";
pub const TICKET_HEADER: &str = "x-tidegate-ticket";
const ESCAPED_IN_TAGS: &AsciiSet = &CONTROLS.add(b' ').add(b',').add(b'%');
const JSON_CONTENT_TYPE: (HeaderName, HeaderValue) =
    (header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
/// Anthropic's client would sleep until a daily budget renews, so no client is asked to wait longer than this.
const MAX_AUTOMATIC_RETRY_SECS: u64 = 120;
/// The clients of the language-model APIs retry a 429 unless it has this header.
const SHOULD_NOT_RETRY: (HeaderName, HeaderValue) =
    (HeaderName::from_static("x-should-retry"), HeaderValue::from_static("false"));
const HTML_CONTENT_TYPE: &str = "text/html; charset=utf-8";

/// Returns the headers for the client's response, whether that is the application's response or a refusal.
pub fn client_response_headers(decision: &Decision<'_>) -> Headers {
    let mut headers = quota_headers::rate_limit_headers(decision);
    if let Some(refusal) = &decision.refusal {
        headers.extend(refusal_headers(refusal));
    }
    headers
}

pub fn refusal_headers(refusal: &Refusal<'_>) -> impl Iterator<Item = (HeaderName, HeaderValue)> + use<> {
    let retry_after = refusal.retry_after_secs.map(|seconds| (header::RETRY_AFTER, seconds.into()));
    let location =
        refusal.redirect_location().and_then(|page| Some((header::LOCATION, HeaderValue::try_from(page).ok()?)));
    let is_final =
        refusal.error_format.is_some() && refusal.retry_after_secs.is_none_or(|wait| wait > MAX_AUTOMATIC_RETRY_SECS);
    let no_retry = is_final.then_some(SHOULD_NOT_RETRY);
    [JSON_CONTENT_TYPE, CACHE_CONTROL_NO_STORE].into_iter().chain(retry_after).chain(location).chain(no_retry)
}

/// Returns the refusal for a request whose body did not fit in memory. An error could make the proxy fail open.
pub fn overload_refusal() -> Refusal<'static> {
    Refusal { retry_after_secs: Some(1), ..Refusal::without_rule(Verdict::Unavailable) }
}

/// Returns the headers that the application gets with an allowed request: the labels that `tag` rules gave it, and the
/// ticket for reporting its outcome.
pub fn upstream_request_headers(decision: &Decision<'_>) -> impl Iterator<Item = (HeaderName, HeaderValue)> + use<> {
    let ticket = decision.outcome_ticket.as_ref().and_then(|ticket| HeaderValue::try_from(ticket).ok());
    tags_header(decision).into_iter().chain(ticket.map(|ticket| (HeaderName::from_static(TICKET_HEADER), ticket)))
}

pub fn tags_header(decision: &Decision<'_>) -> Option<(HeaderName, HeaderValue)> {
    let tags: Vec<_> = decision
        .tagging_rule_names()
        .into_iter()
        .map(|tag| utf8_percent_encode(tag, ESCAPED_IN_TAGS).to_string())
        .collect();
    if tags.is_empty() || decision.refusal.is_some() {
        return None;
    }
    Some((HeaderName::from_static(TAGS_HEADER), HeaderValue::try_from(tags.join(",")).ok()?))
}

/// Returns the HTML page for a refused request, if the client prefers HTML. The built-in page never takes the place of
/// the policy's own body.
pub fn refusal_html_page(decision: &Decision<'_>, request: &Request<'_>) -> Option<String> {
    let (refusal, page) = (decision.refusal.as_ref()?, &decision.policy.refusal_page);
    let media_type = match refusal.body_template(decision.policy) {
        Some(_) if page.is_built_in() => return None,
        Some(template) => template.media_type(),
        None => "application/json",
    };
    accept_header::prefers_html(request.headers_named("accept").map(|header| header.value), media_type)
        .then(|| page.render(refusal.status, &refusal.message, refusal.retry_after_secs))
}

/// Returns the content type and the text of a refusal's body, if the policy has a `refusal_body` for it or the request
/// is for the API of a language model.
pub fn templated_refusal_body<'p>(decision: &Decision<'p>) -> Option<(&'p str, String)> {
    let refusal = decision.refusal.as_ref()?;
    match refusal.body_template(decision.policy) {
        Some(template) => Some((&template.content_type, refusal.render_body(template))),
        None => refusal.error_format.map(|_| ("application/json", refusal_json_body(refusal))),
    }
}

/// Returns the headers for the client's response, and a refusal's body in the format that the client prefers.
pub fn client_headers_and_body(decision: &Decision<'_>, request: &Request<'_>) -> (Headers, String) {
    let mut headers = client_response_headers(decision);
    let page = refusal_html_page(decision, request).map(|page| (HTML_CONTENT_TYPE, page));
    let Some((content_type, body)) = page.or_else(|| templated_refusal_body(decision)) else {
        return (headers, decision.refusal.as_deref().map(refusal_json_body).unwrap_or_default());
    };
    headers.retain(|(name, _)| name != header::CONTENT_TYPE);
    headers.extend(HeaderValue::try_from(content_type).map(|value| (header::CONTENT_TYPE, value)));
    (headers, body)
}

/// Returns a refusal's default body, which names no rule and no limit.
pub fn refusal_json_body(refusal: &Refusal<'_>) -> String {
    #[derive(Serialize)]
    struct Body<'a> {
        error: &'a str,
        message: &'a str,
        #[serde(skip_serializing_if = "Option::is_none")]
        retry_after: Option<u64>,
    }
    if let Some(format) = refusal.error_format {
        return format.body(refusal.status, &refusal.message);
    }
    let body = Body { error: refusal.verdict.name(), message: &refusal.message, retry_after: refusal.retry_after_secs };
    serde_json::to_string(&body).unwrap_or_default()
}

/// Escapes JSON to printable ASCII, so that it can be sent in a header.
pub fn to_ascii_json(json: &str) -> String {
    let mut ascii = String::with_capacity(json.len());
    for character in json.chars() {
        if matches!(character, ' '..='~') {
            ascii.push(character);
        } else {
            for unit in character.encode_utf16(&mut [0; 2]) {
                write!(ascii, "\\u{unit:04x}").ok();
            }
        }
    }
    ascii
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ascii_json_decodes_to_the_same_text() {
        let text = "请 \u{7f}\"🌊\"\n";
        let ascii = to_ascii_json(&serde_json::to_string(text).unwrap());
        assert!(HeaderValue::try_from(&ascii).unwrap().to_str().is_ok());
        assert_eq!(serde_json::from_str::<String>(&ascii).unwrap(), text);
    }
}
