//! Implements forward auth, as Traefik's `forwardAuth`, Caddy's `forward_auth` and APISIX's `forward-auth` call it.
//!
//! These proxies describe the request in four `X-Forwarded-` headers. Everything else in the call may come from the
//! client, so its query, its method and its `X-Tidegate-` headers are never read.

use std::time::{Duration, Instant};

use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header};
use tidegate_engine::{
    engine::Decision,
    log_throttle::LogThrottle,
    policy::Policy,
    request::{AttributeSource, Body, Request, RequestField},
};

use super::{
    Frontend, HttpError, bandwidth_headers,
    http::{HttpRequest, HttpResponse, base_request_from_headers},
    http_body::ProxiedBody,
    response,
    response_hold::attach_response_hold,
};

pub(super) static FORWARDED_METHOD_HEADER: HeaderName = HeaderName::from_static("x-forwarded-method");
pub(super) static FORWARDED_URI_HEADER: HeaderName = HeaderName::from_static("x-forwarded-uri");
static FORWARDED_HOST_HEADER: HeaderName = HeaderName::from_static("x-forwarded-host");
static FORWARDED_FOR_HEADER: HeaderName = HeaderName::from_static("x-forwarded-for");
const TIDEGATE_HEADER_PREFIX: &str = "x-tidegate-";

/// Traefik fails a call after 30 seconds, and has no setting for that. A longer delay is therefore refused at once.
const ANSWER_WITHIN: Duration = Duration::from_secs(29);

/// Says why a call does not describe one request.
#[derive(Debug, thiserror::Error)]
enum ForwardedHeaderError {
    #[error("the call lacks {0}; forward auth needs X-Forwarded-Method, -Uri, -Host and -For from the proxy")]
    Missing(&'static HeaderName),
    #[error("the call has {0} twice; the proxy must replace a client's copy")]
    Repeated(&'static HeaderName),
}

impl Frontend {
    /// Handles `/v1/forward-auth`. The proxy allows the request on 200, and sends any other response to the client.
    pub(super) async fn handle_forward_auth(
        &self,
        domain: &[u8],
        call: HttpRequest,
    ) -> Result<HttpResponse, HttpError> {
        let deadline = Instant::now() + ANSWER_WITHIN;
        let (head, body) = call.into_parts();
        let domain = self.domain(domain, "forward_auth");
        let body = ProxiedBody::read(body, domain.as_deref().ok()).await?;
        let domain = domain?;
        let mut request = forwarded_request(&head.headers, body.contents()).inspect_err(log_bad_call)?;
        request.deadline = Some(deadline);
        hide_preflight_with_query(&mut request, &domain.policy);
        body.read_large_prompt(&domain.policy, &request).await;
        let mut decision = self.engine.decide(&domain, &request).await?;
        body.refuse_as_overload_if_needed(&mut decision);
        warn_of_unreported_outcome(&decision);
        bandwidth_headers::warn_of_forward_auth_bandwidth(&decision);

        let (headers, refusal_body) = response::client_headers_and_body(&decision, &request);
        let mut response = HttpResponse::new(refusal_body.into());
        *response.status_mut() = StatusCode::from_u16(decision.status()).unwrap_or(StatusCode::SERVICE_UNAVAILABLE);
        response.headers_mut().extend(headers);
        response.headers_mut().extend(response::upstream_request_headers(&decision));
        attach_response_hold(decision, response.extensions_mut());
        Ok(response)
    }
}

impl From<ForwardedHeaderError> for HttpError {
    fn from(error: ForwardedHeaderError) -> Self {
        Self::BadRequest(error.to_string())
    }
}

fn forwarded_request<'a>(headers: &'a HeaderMap, body: Body<'a>) -> Result<Request<'a>, ForwardedHeaderError> {
    let required = |name| match single_header(headers, name)? {
        b"" => Err(ForwardedHeaderError::Missing(name)),
        value => Ok(value),
    };
    let method = required(&FORWARDED_METHOD_HEADER)?;
    // The proxies drop `Content-Length` along with the body, so only the method and type show that there was one.
    let expects_body =
        || !matches!(method, b"GET" | b"HEAD" | b"OPTIONS") || headers.contains_key(header::CONTENT_TYPE);
    let mut fields = Vec::with_capacity(headers.len());
    let kept_headers = headers.iter().filter(|(name, _)| !name.as_str().starts_with(TIDEGATE_HEADER_PREFIX));
    fields.extend(kept_headers.map(|(name, value)| RequestField::new(name.as_ref(), value.as_bytes())));
    Ok(Request {
        method,
        path_and_query: required(&FORWARDED_URI_HEADER)?,
        // The host is empty if an HTTP/1.0 client named none.
        host: single_header(headers, &FORWARDED_HOST_HEADER)?,
        peer_address: last_forwarded_address(headers).ok_or(ForwardedHeaderError::Missing(&FORWARDED_FOR_HEADER))?,
        headers: fields,
        body: if body == Body::Complete(b"") && expects_body() { Body::NotForwarded } else { body },
        can_hold_response: true,
        ..base_request_from_headers(headers)
    })
}

/// Makes a CORS preflight look like any other request if the policy reads from its query. Policies exempt preflights
/// because NGINX and Envoy remove their query, but here it would reach the application.
fn hide_preflight_with_query(request: &mut Request<'_>, policy: &Policy) {
    let mut sources = policy.schema.iter().flat_map(|(_, attribute)| &attribute.sources);
    if request.method.eq_ignore_ascii_case(b"OPTIONS")
        && request.path_and_query.contains(&b'?')
        && sources.any(|source| matches!(source, AttributeSource::Query(_)))
    {
        request.headers.retain(|field| field.name != header::ACCESS_CONTROL_REQUEST_METHOD.as_str().as_bytes());
    }
}

fn single_header<'a>(headers: &'a HeaderMap, name: &'static HeaderName) -> Result<&'a [u8], ForwardedHeaderError> {
    let mut values = headers.get_all(name).iter().map(HeaderValue::as_bytes);
    let value = values.next().ok_or(ForwardedHeaderError::Missing(name))?;
    values.next().map_or(Ok(value), |_| Err(ForwardedHeaderError::Repeated(name)))
}

/// Returns the address that the proxy appended, which is that of its peer. The policy's `trusted_proxies` decide
/// whether any earlier entry is believed.
fn last_forwarded_address(headers: &HeaderMap) -> Option<&[u8]> {
    let list = headers.get_all(&FORWARDED_FOR_HEADER).iter().next_back()?.as_bytes();
    list.rsplit(|&byte| byte == b',').next().map(<[u8]>::trim_ascii).filter(|address| !address.is_empty())
}

/// Logs the error, since the response goes to the client and the operator may never see it.
fn log_bad_call(error: &ForwardedHeaderError) {
    static LOG: LogThrottle = LogThrottle::every_ten_seconds();
    if let Some(suppressed) = LOG.should_log() {
        tracing::error!(door = "forward_auth", suppressed, "{error}");
    }
}

/// Warns on the first request that needs an outcome. The engine notices missing outcomes only later, and not at all if
/// another frontend reports some for the same domain. The warning is rare, since the application may be reporting them.
fn warn_of_unreported_outcome(decision: &Decision<'_>) {
    static LOG: LogThrottle = LogThrottle::new(1, Duration::from_hours(1));
    if decision.outcome_ticket.is_some()
        && let Some(status) = decision.limit_statuses.iter().find(|status| status.limit.settlement.is_some())
        && LOG.should_log().is_some()
    {
        tracing::warn!(
            domain = decision.policy.domain,
            rule = status.rule.name,
            door = "forward_auth",
            "this rule needs outcomes, which forward auth does not report; unless the application sends \
             X-Tidegate-Ticket to /v1/report, nothing is refunded or reset, and `concurrent` slots only expire"
        );
    }
}
