//! The HTTP port's routes, and what its doors share.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderValue, Method, StatusCode, header};
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::body::{Body, Incoming};
use percent_encoding::percent_decode_str;
use serde::Serialize;

use super::{Doors, UnknownDomain, reply};
use crate::engine::StoreDown;

pub type HttpRequest = http::Request<Incoming>;
pub type HttpResponse = http::Response<Full<Bytes>>;

/// The same as for a gRPC message.
const MAX_BODY_BYTES: usize = 4 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(30);

/// Why a call got no decision.
#[derive(Debug, thiserror::Error)]
pub(super) enum HttpError {
    #[error("no such route; use POST /v1/check, or /v1/auth-request/DOMAIN")]
    NoSuchRoute,
    #[error("this route takes POST")]
    NotPost,
    #[error("{0}")]
    BadRequest(String),
    #[error("the body is larger than 4 MiB")]
    TooLarge,
    #[error(transparent)]
    UnknownDomain(#[from] UnknownDomain),
    #[error(transparent)]
    StoreDown(#[from] StoreDown),
}

pub async fn serve_http(doors: &Doors, request: HttpRequest) -> HttpResponse {
    let path = request.uri().path();
    let result = if let Some(domain) = path.strip_prefix("/v1/auth-request/") {
        let domain: Vec<u8> = percent_decode_str(domain).collect();
        doors.auth_request(&domain, &request).await
    } else {
        match (path, request.method()) {
            ("/v1/check", &Method::POST) => doors.check_over_http(request).await,
            ("/v1/check", _) => Err(HttpError::NotPost),
            _ => Err(HttpError::NoSuchRoute),
        }
    };
    result.unwrap_or_else(|error| error_response(&error))
}

pub(super) async fn read_body(body: Incoming) -> Result<Bytes, HttpError> {
    if body.size_hint().lower() > MAX_BODY_BYTES as u64 {
        return Err(HttpError::TooLarge);
    }
    match tokio::time::timeout(BODY_TIMEOUT, Limited::new(body, MAX_BODY_BYTES).collect()).await {
        Ok(Ok(body)) => Ok(body.to_bytes()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => Err(HttpError::TooLarge),
        Ok(Err(_)) | Err(_) => Err(HttpError::BadRequest("the body did not arrive whole".into())),
    }
}

pub fn text_response(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> HttpResponse {
    let mut response = HttpResponse::new(Full::new(body.into()));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

pub(super) fn json_response(status: StatusCode, body: &impl Serialize) -> HttpResponse {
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
        HttpError::UnknownDomain(_) => (StatusCode::NOT_FOUND, "unknown_domain"),
        HttpError::StoreDown(_) => (StatusCode::SERVICE_UNAVAILABLE, "store_unavailable"),
    };
    let mut response = json_response(status, &serde_json::json!({ "error": code, "message": error.to_string() }));
    if status == StatusCode::METHOD_NOT_ALLOWED {
        response.headers_mut().insert(header::ALLOW, HeaderValue::from_static("POST"));
    }
    response
}
