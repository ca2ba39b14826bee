//! The HTTP port's routes, and what its doors share.

use std::{borrow::Cow, time::Duration};

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header};
use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Incoming};
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Deserializer, Serialize, de::Error};
use serde_json::value::RawValue;

use super::{Doors, HttpError, nginx, reply};
use crate::request::{Request, scalar_text};

pub type HttpRequest = http::Request<Incoming>;
pub type HttpResponse = http::Response<Full<Bytes>>;

static REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
static TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");

/// The same as for a gRPC message.
const MAX_BODY_BYTES: usize = 4 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(10);

/// Paths are matched as they are, so no `..` or escape in one leads to another route.
pub async fn serve_http(doors: &Doors, request: HttpRequest) -> Result<HttpResponse, HttpError> {
    let path = request.uri().path();
    let domain_after = |route| path.strip_prefix(route).map(|name| percent_decode_str(name).collect::<Vec<_>>());
    if let Some(domain) = domain_after("/v1/auth-request/") {
        doors.auth_request(&domain, request).await
    } else if let Some(domain) = domain_after("/v1/gate/") {
        doors.gate(&domain, request).await
    } else if path == "/v1/check" {
        admit_application(&request, "POST")?;
        doors.check_over_http(request).await
    } else if path == "/v1/report" {
        admit_application(&request, "POST")?;
        doors.report_over_http(request).await
    } else {
        Err(HttpError::NoSuchRoute)
    }
}

/// Even a proxy's config that let a client choose the path must not open an application's route to it.
pub fn admit_application(request: &HttpRequest, method: &'static str) -> Result<(), HttpError> {
    if request.headers().contains_key(&nginx::PEER) {
        return Err(HttpError::Proxied);
    }
    (request.method() == method).then_some(()).ok_or(HttpError::WrongMethod(method))
}

/// A JSON string, number, boolean or null, as text.
pub struct Scalar<'b>(pub Cow<'b, [u8]>);

impl<'de: 'b, 'b> Deserialize<'de> for Scalar<'b> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = scalar_text(<&RawValue>::deserialize(deserializer)?);
        text.map(Self).ok_or_else(|| D::Error::custom("a value must be a string, number, boolean or null"))
    }
}

pub fn parse_json<'b, T: Deserialize<'b>>(body: &'b [u8]) -> Result<T, HttpError> {
    serde_json::from_slice(body).map_err(|error| HttpError::BadRequest(error.to_string()))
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
