//! The HTTP port's routes, and what its doors share.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, header};
use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Incoming};
use percent_encoding::percent_decode_str;
use serde::Serialize;

use super::{Doors, UnknownDomain, nginx, outcomes::ReportError, reply};
use crate::{engine::StoreDown, request::Request};

pub type HttpRequest = http::Request<Incoming>;
pub type HttpResponse = http::Response<Full<Bytes>>;

static REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
static TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");

/// The same as for a gRPC message.
const MAX_BODY_BYTES: usize = 4 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(10);

/// Why a call got no decision.
#[derive(Debug, thiserror::Error)]
pub enum HttpError {
    #[error("no such route; use /v1/check, /v1/report, /v1/auth-request/DOMAIN or /v1/gate/DOMAIN")]
    NoSuchRoute,
    #[error("this route takes POST")]
    NotPost,
    #[error("{0}")]
    BadRequest(String),
    #[error("the body is larger than 4 MiB")]
    TooLarge,
    #[error("this route is not for requests that a proxy passes on")]
    Proxied,
    #[error("the ticket is unknown, used or expired")]
    UnknownTicket,
    /// Its status is one that no refusal has, so that NGINX can tell the two apart.
    #[error("the store is unavailable")]
    GateFailed,
    #[error(transparent)]
    UnknownDomain(#[from] UnknownDomain),
    #[error(transparent)]
    StoreDown(#[from] StoreDown),
}

impl From<ReportError> for HttpError {
    fn from(error: ReportError) -> Self {
        match error {
            ReportError::UnknownTicket => Self::UnknownTicket,
            ReportError::BadStatus | ReportError::BadUsage | ReportError::AliveAndEnded => {
                Self::BadRequest(error.to_string())
            }
            ReportError::StoreDown(error) => error.into(),
        }
    }
}

/// Paths are matched as they are, so no `..` or escape in one leads to another route.
pub async fn serve_http(doors: &Doors, request: HttpRequest) -> HttpResponse {
    let domain_after =
        |route| request.uri().path().strip_prefix(route).map(|name| percent_decode_str(name).collect::<Vec<_>>());
    let result = if let Some(domain) = domain_after("/v1/auth-request/") {
        doors.auth_request(&domain, request).await
    } else if let Some(domain) = domain_after("/v1/gate/") {
        doors.gate(&domain, request).await
    } else {
        match (request.uri().path(), request.method()) {
            // Even a config that let a client choose the path must not open these to it.
            ("/v1/check" | "/v1/report", _) if request.headers().contains_key(nginx::PEER) => Err(HttpError::Proxied),
            ("/v1/check", &Method::POST) => doors.check_over_http(request).await,
            ("/v1/report", &Method::POST) => doors.report_over_http(request).await,
            ("/v1/check" | "/v1/report", _) => Err(HttpError::NotPost),
            _ => Err(HttpError::NoSuchRoute),
        }
    };
    result.unwrap_or_else(|error| error_response(&error))
}

/// What any HTTP call tells of its request.
pub fn request_of(headers: &HeaderMap) -> Request<'_> {
    let header = |name| headers.get(name).map_or(&[][..], HeaderValue::as_bytes);
    Request { id: header(&REQUEST_ID), trace: header(&TRACEPARENT), ..Request::default() }
}

pub async fn read_body(body: Incoming) -> Result<Vec<u8>, HttpError> {
    if body.size_hint().lower() > MAX_BODY_BYTES as u64 {
        return Err(HttpError::TooLarge);
    }
    read_leading(body, MAX_BODY_BYTES).await?.ok_or(HttpError::TooLarge)
}

/// Reads a body to its end, but keeps it only if it has at most `most` bytes.
pub(super) async fn read_leading(mut body: Incoming, most: usize) -> Result<Option<Vec<u8>>, HttpError> {
    let reading = async {
        let mut kept = Some(Vec::new());
        while let Some(frame) = body.frame().await {
            let data = frame.ok()?.into_data().unwrap_or_default();
            kept.take_if(|kept| kept.len() + data.len() > most);
            if let Some(kept) = &mut kept {
                kept.extend_from_slice(&data);
            }
        }
        Some(kept)
    };
    let read = tokio::time::timeout(BODY_TIMEOUT, reading).await.ok().flatten();
    read.ok_or_else(|| HttpError::BadRequest("the body did not arrive whole".into()))
}

pub fn text_response(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> HttpResponse {
    let mut response = HttpResponse::new(Full::new(body.into()));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

pub fn json_response(status: StatusCode, body: &impl Serialize) -> HttpResponse {
    let mut json = serde_json::to_vec(body).unwrap_or_default();
    json.push(b'\n');
    let mut response = text_response(status, "application/json", json);
    response.headers_mut().extend([reply::NO_STORE]);
    response
}

fn error_response(error: &HttpError) -> HttpResponse {
    let (status, code) = match error {
        HttpError::NoSuchRoute => (StatusCode::NOT_FOUND, "no_such_route"),
        HttpError::NotPost => (StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed"),
        HttpError::BadRequest(_) => (StatusCode::BAD_REQUEST, "bad_request"),
        HttpError::TooLarge => (StatusCode::PAYLOAD_TOO_LARGE, "too_large"),
        HttpError::Proxied => (StatusCode::FORBIDDEN, "proxied"),
        HttpError::UnknownTicket => (StatusCode::NOT_FOUND, "unknown_ticket"),
        HttpError::GateFailed => (StatusCode::BAD_GATEWAY, "store_unavailable"),
        HttpError::UnknownDomain(_) => (StatusCode::NOT_FOUND, "unknown_domain"),
        HttpError::StoreDown(_) => (StatusCode::SERVICE_UNAVAILABLE, "store_unavailable"),
    };
    let mut response = json_response(status, &serde_json::json!({ "error": code, "message": error.to_string() }));
    if status == StatusCode::METHOD_NOT_ALLOWED {
        response.headers_mut().insert(header::ALLOW, HeaderValue::from_static("POST"));
    }
    response
}
