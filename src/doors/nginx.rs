//! NGINX's `auth_request`.
//!
//! NGINX understands only 2xx, 401 and 403 here, discards the body, and closes the connection if
//! there is one. So a refusal is a bodiless 403 whose headers carry the real status and body.

use http::{HeaderName, HeaderValue, StatusCode};

use super::{
    Doors,
    http::{HttpError, HttpRequest, HttpResponse},
    reply,
};
use crate::request::{Field, Request, query_pairs};

const STATUS: HeaderName = HeaderName::from_static("x-tidegate-status");
const BODY: HeaderName = HeaderName::from_static("x-tidegate-body");

impl Doors {
    pub(super) async fn auth_request(&self, domain: &[u8], call: &HttpRequest) -> Result<HttpResponse, HttpError> {
        let domain = self.domain(domain, "auth_request")?;
        let supplied: Vec<_> = query_pairs(call.uri().query().unwrap_or_default().as_bytes()).collect();
        let header = |name: &str| call.headers().get(name).map_or(&[][..], HeaderValue::as_bytes);
        let request = Request {
            supplied: supplied.iter().map(|(name, value)| Field::new(name, value)).collect(),
            headers: call.headers().iter().map(|(name, value)| Field::new(name.as_ref(), value.as_bytes())).collect(),
            peer: header("x-tidegate-peer"),
            method: header("x-tidegate-method"),
            host: header("x-tidegate-host"),
            target: header("x-tidegate-uri"),
            id: header("x-request-id"),
            ..Request::default()
        };
        let decision = self.engine.decide(&domain, &request).await?;

        let mut response = HttpResponse::default();
        response.headers_mut().extend(reply::headers(&decision));
        if let Some(refusal) = &decision.refusal {
            *response.status_mut() = StatusCode::FORBIDDEN;
            let body = HeaderValue::try_from(reply::ascii_json(&reply::body(refusal)));
            response.headers_mut().insert(STATUS, refusal.status.into());
            response.headers_mut().extend(body.map(|body| (BODY, body)));
        }
        Ok(response)
    }
}
