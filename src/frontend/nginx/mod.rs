//! Implements NGINX's two frontends: `auth_request`, and the gate, which receives the whole request for rules that need
//! the body.

pub mod syslog;

use std::borrow::Cow;

use http::{HeaderName, HeaderValue, StatusCode, request::Parts};
use tidegate_engine::{
    engine::{Decision, Domain, Refusal, StoreDown},
    log_throttle::LogThrottle,
    request::{Body, Request, RequestField, query_pairs},
};

use super::{
    Frontend, HttpError, bandwidth_headers,
    forward_auth::{FORWARDED_METHOD_HEADER, FORWARDED_URI_HEADER},
    http::{HttpRequest, HttpResponse},
    http_body::ProxiedBody,
    response,
    response_hold::attach_response_hold,
};

pub static PEER_ADDRESS_HEADER: HeaderName = HeaderName::from_static("x-tidegate-peer");
/// NGINX leaves this header out for a TCP connection.
static ORIGINAL_METHOD_HEADER: HeaderName = HeaderName::from_static("x-tidegate-method");
static ORIGINAL_HOST_HEADER: HeaderName = HeaderName::from_static("x-tidegate-host");
/// NGINX sends this header empty for a TCP connection.
static ORIGINAL_URI_HEADER: HeaderName = HeaderName::from_static("x-tidegate-uri");
const REFUSAL_STATUS_HEADER: HeaderName = HeaderName::from_static("x-tidegate-status");
const REFUSAL_BODY_HEADER: HeaderName = HeaderName::from_static("x-tidegate-body");
const REFUSAL_TYPE_HEADER: HeaderName = HeaderName::from_static("x-tidegate-type");
const REFUSAL_PAGE_HEADER: HeaderName = HeaderName::from_static("x-tidegate-page");
const ACCEL_REDIRECT_TO_APPLICATION: (HeaderName, HeaderValue) =
    (HeaderName::from_static("x-accel-redirect"), HeaderValue::from_static("@tidegate_pass"));

/// The gate's NGINX config intercepts these statuses and might let the request pass, so no refusal may use them.
const NGINX_INTERCEPTED_STATUSES: [u16; 3] = [502, 504, 599];

type SuppliedAttributes<'q> = Vec<(Cow<'q, [u8]>, Cow<'q, [u8]>)>;

#[derive(Clone, Copy)]
pub(super) enum NginxCallAttempt {
    First,
    /// NGINX has sent a call for this request before, and got no answer.
    Repeat,
}

impl Frontend {
    /// Handles `/v1/auth-request`. NGINX understands only 2xx, 401 and 403 here, discards the body, and closes the
    /// connection if there is a body. So a refusal is a 403 without a body, whose headers carry the real status and
    /// body.
    pub(super) async fn handle_nginx_auth_request(
        &self,
        domain: &[u8],
        call: HttpRequest,
        attempt: NginxCallAttempt,
    ) -> Result<HttpResponse, HttpError> {
        let domain = self.domain(domain, "auth_request")?;
        let (head, _) = call.into_parts();
        validate_proxy_headers(&head)?;
        let supplied = attributes_from_query(&head);
        let mut request = request_from_nginx(&head, &supplied, Body::NotForwarded);
        let decision = self.decide_nginx_call(&domain, &mut request, attempt).await?;

        let mut response = headers_only_nginx_response(&decision, response::client_response_headers(&decision), &head);
        if let Some(refusal) = &decision.refusal {
            *response.status_mut() = StatusCode::FORBIDDEN;
            response.headers_mut().insert(REFUSAL_STATUS_HEADER, refusal.status.into());
            response.headers_mut().extend(refusal_body_headers(&decision, refusal, &request));
        }
        attach_response_hold(decision, response.extensions_mut());
        Ok(response)
    }

    /// Handles `/v1/gate`, to which NGINX proxies the whole request. A refusal goes to the client unchanged. Otherwise
    /// NGINX is redirected to the application, with the body that it has kept.
    pub(super) async fn handle_nginx_gate(
        &self,
        domain: &[u8],
        call: HttpRequest,
        attempt: NginxCallAttempt,
    ) -> Result<HttpResponse, HttpError> {
        let (head, body) = call.into_parts();
        let domain = self.domain(domain, "gate");
        let body = ProxiedBody::read(body, domain.as_deref().ok()).await?;
        let domain = domain?;
        validate_proxy_headers(&head)?;
        let supplied = attributes_from_query(&head);
        let mut request = request_from_nginx(&head, &supplied, body.contents());
        body.read_large_prompt(&domain.policy, &request).await;
        let mut decision = self
            .decide_nginx_call(&domain, &mut request, attempt)
            .await
            .map_err(|StoreDown| HttpError::StoreDownAtGate)?;
        body.refuse_as_overload_if_needed(&mut decision);

        let (headers, refusal_body) = response::client_headers_and_body(&decision, &request);
        let mut response = headers_only_nginx_response(&decision, headers, &head);
        match &decision.refusal {
            None => response.headers_mut().extend([ACCEL_REDIRECT_TO_APPLICATION]),
            Some(refusal) => {
                let status = StatusCode::from_u16(refusal.status)
                    .ok()
                    .filter(|_| !NGINX_INTERCEPTED_STATUSES.contains(&refusal.status));
                *response.status_mut() = status.unwrap_or(StatusCode::SERVICE_UNAVAILABLE);
                *response.body_mut() = refusal_body.into();
            }
        }
        attach_response_hold(decision, response.extensions_mut());
        Ok(response)
    }

    async fn decide_nginx_call<'d>(
        &self,
        domain: &'d Domain,
        request: &mut Request<'_>,
        attempt: NginxCallAttempt,
    ) -> Result<Decision<'d>, StoreDown> {
        match attempt {
            NginxCallAttempt::First => {
                let decision = self.engine.decide(domain, request).await;
                decision.inspect(|decision| self.engine.save_hold_for_proxy_retry(request, decision))
            }
            // The future is boxed to keep the futures of first attempts small.
            NginxCallAttempt::Repeat => Box::pin(self.engine.decide_proxy_retry(domain, request)).await,
        }
    }
}

/// Returns the headers that carry a refusal's body. A page and a templated body may each fill most of NGINX's buffer, so
/// only one of them is sent.
fn refusal_body_headers(
    decision: &Decision<'_>,
    refusal: &Refusal<'_>,
    request: &Request<'_>,
) -> impl Iterator<Item = (HeaderName, HeaderValue)> + use<> {
    let page = response::refusal_html_page(decision, request);
    let (content_type, body) = page.is_none().then(|| response::templated_refusal_body(decision)).flatten().unzip();
    let body = body.unwrap_or_else(|| response::to_ascii_json(&response::refusal_json_body(refusal)));
    let headers = [
        (REFUSAL_BODY_HEADER, Some(body)),
        (REFUSAL_TYPE_HEADER, content_type.map(String::from)),
        (REFUSAL_PAGE_HEADER, page),
    ];
    headers.into_iter().filter_map(|(name, text)| {
        // A header holds no line breaks, and NGINX has no way to decode escapes. Other text passes as UTF-8.
        let line = text?.replace(|character: char| character.is_ascii_control(), " ");
        Some((name, HeaderValue::from_bytes(line.as_bytes()).ok()?))
    })
}

/// Refuses a proxy that does not describe the request, or that lets the client describe it. The reason is logged too,
/// since a proxy may discard the response's body.
fn validate_proxy_headers(head: &Parts) -> Result<(), HttpError> {
    static LOG: LogThrottle = LogThrottle::every_ten_seconds();
    let has = |name| head.headers.contains_key(name);
    let reason = if has(&FORWARDED_METHOD_HEADER) && has(&FORWARDED_URI_HEADER) {
        "X-Forwarded-Method and X-Forwarded-Uri show that this is a proxy's forward auth, where a client could set the \
         X-Tidegate headers and the query; use /v1/forward-auth/DOMAIN"
    } else if !has(&ORIGINAL_URI_HEADER) {
        "the call lacks X-Tidegate-Uri, so no rule on a path could apply; this route is for NGINX with the shipped configs"
    } else {
        return Ok(());
    };
    if let Some(suppressed) = LOG.should_log() {
        tracing::error!(suppressed, "{reason}");
    }
    Err(HttpError::BadRequest(reason.into()))
}

/// Returns the attributes in the call's query, which comes from NGINX's config and not from the client.
fn attributes_from_query(head: &Parts) -> SuppliedAttributes<'_> {
    query_pairs(head.uri.query().unwrap_or_default().as_bytes()).collect()
}

fn request_from_nginx<'a>(head: &'a Parts, supplied: &'a SuppliedAttributes<'_>, body: Body<'a>) -> Request<'a> {
    let header = |name| head.headers.get(name).map_or(&[][..], HeaderValue::as_bytes);
    Request {
        supplied_attributes: supplied.iter().map(|(name, value)| RequestField::new(name, value)).collect(),
        headers: head.headers.iter().map(|(name, value)| RequestField::new(name.as_ref(), value.as_bytes())).collect(),
        peer_address: header(&PEER_ADDRESS_HEADER),
        method: header(&ORIGINAL_METHOD_HEADER),
        host: header(&ORIGINAL_HOST_HEADER),
        path_and_query: header(&ORIGINAL_URI_HEADER),
        body,
        can_hold_response: true,
        ..super::http::base_request_from_headers(&head.headers)
    }
}

fn headers_only_nginx_response(
    decision: &Decision<'_>,
    client_headers: response::Headers,
    head: &Parts,
) -> HttpResponse {
    let mut response = HttpResponse::default();
    let headers = response.headers_mut();
    headers.extend(client_headers);
    headers.extend(response::upstream_request_headers(decision));
    headers.extend(bandwidth_headers::nginx_bandwidth_headers(
        decision,
        !head.headers.contains_key(&ORIGINAL_METHOD_HEADER),
    ));
    response
}
