//! Routes the requests of the HTTP port, and holds the code that the HTTP frontends share.

use std::borrow::Cow;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header};
use http_body_util::Full;
use hyper::body::Incoming;
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Deserializer, Serialize, de::Error};
use serde_json::value::RawValue;
use tidegate_engine::request::{Request, scalar_text};

pub use super::http_body::read_body;
use super::{
    Frontend, HttpError,
    nginx::{self, NginxCallAttempt},
    response,
};

pub type HttpRequest = http::Request<Incoming>;
pub type HttpResponse = http::Response<Full<Bytes>>;

pub(super) static REQUEST_ID_HEADER: HeaderName = HeaderName::from_static("x-request-id");
pub(super) static TRACEPARENT_HEADER: HeaderName = HeaderName::from_static("traceparent");

/// Routes a request by its raw path, so that no `..` or escape in the path can lead to another route.
pub async fn serve_http(frontend: &Frontend, request: HttpRequest) -> Result<HttpResponse, HttpError> {
    let path = request.uri().path();
    // NGINX marks a retried call with the path prefix `/repeat`. A client could forge a header, since NGINX passes on
    // any client header that its config does not name.
    let (attempt, nginx_path) =
        path.strip_prefix("/repeat").map_or((NginxCallAttempt::First, path), |path| (NginxCallAttempt::Repeat, path));
    let domain_after = |route, path: &str| Some(percent_decode_str(path.strip_prefix(route)?).collect::<Vec<_>>());
    if let Some(domain) = domain_after("/v1/auth-request/", nginx_path) {
        frontend.handle_nginx_auth_request(&domain, request, attempt).await
    } else if let Some(domain) = domain_after("/v1/gate/", nginx_path) {
        frontend.handle_nginx_gate(&domain, request, attempt).await
    } else if let Some(domain) = domain_after("/v1/forward-auth/", path) {
        frontend.handle_forward_auth(&domain, request).await
    } else if path == "/v1/check" {
        reject_wrong_method_or_proxied(&request, "POST")?;
        frontend.handle_http_check(request).await
    } else if path == "/v1/report" {
        reject_wrong_method_or_proxied(&request, "POST")?;
        frontend.handle_http_report(request).await
    } else {
        Err(HttpError::NoSuchRoute)
    }
}

/// Checks the method of a route that is meant for applications, and refuses a request that NGINX has proxied. A client
/// must not reach such a route even if a proxy's config lets the client choose the path.
pub fn reject_wrong_method_or_proxied(request: &HttpRequest, method: &'static str) -> Result<(), HttpError> {
    if request.headers().contains_key(&nginx::PEER_ADDRESS_HEADER) {
        return Err(HttpError::SentThroughProxy);
    }
    (request.method() == method).then_some(()).ok_or(HttpError::WrongMethod(method))
}

/// Holds a JSON string, number, boolean or null as text.
pub struct JsonScalar<'b>(pub Cow<'b, [u8]>);

impl<'de: 'b, 'b> Deserialize<'de> for JsonScalar<'b> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = scalar_text(<&RawValue>::deserialize(deserializer)?);
        text.map(Self).ok_or_else(|| D::Error::custom("a value must be a string, number, boolean or null"))
    }
}

pub fn parse_json<'b, T: Deserialize<'b>>(body: &'b [u8]) -> Result<T, HttpError> {
    serde_json::from_slice(body).map_err(|error| HttpError::BadRequest(error.to_string()))
}

/// Returns a request with the fields that every HTTP call provides: its request ID and trace context.
pub fn base_request_from_headers(headers: &HeaderMap) -> Request<'_> {
    let header = |name| headers.get(name).map_or(&[][..], HeaderValue::as_bytes);
    Request { id: header(&REQUEST_ID_HEADER), traceparent: header(&TRACEPARENT_HEADER), ..Request::default() }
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
    response.headers_mut().extend([response::CACHE_CONTROL_NO_STORE]);
    response
}
