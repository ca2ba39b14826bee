//! NGINX's two doors: `auth_request`, and the gate for rules that need the body.

use std::borrow::Cow;

use http::{HeaderName, HeaderValue, StatusCode, request::Parts};

use super::{
    Doors, HttpError, bandwidth,
    held::attach_hold,
    http::{HttpRequest, HttpResponse, read_leading},
    reply,
};
use crate::{
    engine::{Decision, StoreDown},
    request::{Body, Field, MAX_BODY_BYTES, Request, query_pairs},
};

pub static PEER: HeaderName = HeaderName::from_static("x-tidegate-peer");
/// A connection has none.
static METHOD: HeaderName = HeaderName::from_static("x-tidegate-method");
static HOST: HeaderName = HeaderName::from_static("x-tidegate-host");
static URI: HeaderName = HeaderName::from_static("x-tidegate-uri");
const STATUS: HeaderName = HeaderName::from_static("x-tidegate-status");
const BODY: HeaderName = HeaderName::from_static("x-tidegate-body");
const TICKET: HeaderName = HeaderName::from_static("x-tidegate-ticket");
const PASS_ON: (HeaderName, HeaderValue) =
    (HeaderName::from_static("x-accel-redirect"), HeaderValue::from_static("@tidegate_pass"));

/// The gate's config handles these itself, and might let the request pass.
const INTERCEPTED: [u16; 3] = [502, 504, 599];

type Supplied<'q> = Vec<(Cow<'q, [u8]>, Cow<'q, [u8]>)>;

impl Doors {
    /// NGINX understands only 2xx, 401 and 403 here, discards the body, and closes the connection
    /// if there is one. So a refusal is a bodiless 403 whose headers carry the real status and body.
    pub(super) async fn auth_request(&self, domain: &[u8], call: HttpRequest) -> Result<HttpResponse, HttpError> {
        let domain = self.domain(domain, "auth_request")?;
        let (head, _) = call.into_parts();
        let supplied = supplied(&head);
        let decision = self.engine.decide(&domain, &request_of(&head, &supplied, Body::Withheld)).await?;

        let mut response = bodiless_response(&decision, &head);
        if let Some(refusal) = &decision.refusal {
            *response.status_mut() = StatusCode::FORBIDDEN;
            let body = HeaderValue::try_from(reply::ascii_json(&reply::body(refusal)));
            response.headers_mut().insert(STATUS, refusal.status.into());
            response.headers_mut().extend(body.map(|body| (BODY, body)));
        }
        attach_hold(decision, response.extensions_mut());
        Ok(response)
    }

    /// NGINX proxies the whole request here. A refusal goes to the client as it is; otherwise
    /// NGINX is sent on to the application, with the body that it has kept.
    pub(super) async fn gate(&self, domain: &[u8], call: HttpRequest) -> Result<HttpResponse, HttpError> {
        let (head, body) = call.into_parts();
        // First, since NGINX takes an answer that comes before it has sent everything for a failure.
        let body = read_leading(body, MAX_BODY_BYTES).await?;
        let domain = self.domain(domain, "gate")?;
        let supplied = supplied(&head);
        let request = request_of(&head, &supplied, body.as_deref().map_or(Body::CutOff, Body::Whole));
        let decision = self.engine.decide(&domain, &request).await.map_err(|StoreDown| HttpError::GateFailed)?;

        let mut response = bodiless_response(&decision, &head);
        match &decision.refusal {
            None => response.headers_mut().extend([PASS_ON]),
            Some(refusal) => {
                let status =
                    StatusCode::from_u16(refusal.status).ok().filter(|_| !INTERCEPTED.contains(&refusal.status));
                *response.status_mut() = status.unwrap_or(StatusCode::SERVICE_UNAVAILABLE);
                *response.body_mut() = reply::body(refusal).into();
            }
        }
        attach_hold(decision, response.extensions_mut());
        Ok(response)
    }
}

/// The query is the config's, not the client's.
fn supplied(head: &Parts) -> Supplied<'_> {
    query_pairs(head.uri.query().unwrap_or_default().as_bytes()).collect()
}

fn request_of<'a>(head: &'a Parts, supplied: &'a Supplied<'_>, body: Body<'a>) -> Request<'a> {
    let header = |name| head.headers.get(name).map_or(&[][..], HeaderValue::as_bytes);
    Request {
        supplied: supplied.iter().map(|(name, value)| Field::new(name, value)).collect(),
        headers: head.headers.iter().map(|(name, value)| Field::new(name.as_ref(), value.as_bytes())).collect(),
        peer: header(&PEER),
        method: header(&METHOD),
        host: header(&HOST),
        target: header(&URI),
        body,
        holds: true,
        ..super::http::request_of(&head.headers)
    }
}

fn bodiless_response(decision: &Decision<'_>, head: &Parts) -> HttpResponse {
    let mut response = HttpResponse::default();
    let headers = response.headers_mut();
    headers.extend(reply::headers(decision));
    headers.extend(reply::tags(decision));
    headers.extend(bandwidth::for_nginx(decision, !head.headers.contains_key(&METHOD)));
    headers.extend(decision.ticket.as_ref().and_then(|ticket| Some((TICKET, HeaderValue::try_from(ticket).ok()?))));
    response
}
