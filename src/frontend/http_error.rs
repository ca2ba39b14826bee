//! Defines the errors of the HTTP port, and maps them to responses.

use std::error::Error;

use http::{HeaderName, HeaderValue, StatusCode, header};
use tidegate_engine::engine::StoreDown;

use super::{HttpResponse, UnknownDomainError, json_response, outcome_reports::OutcomeReportError};

/// Says why an HTTP call got no decision.
#[derive(Debug, thiserror::Error)]
pub enum HttpError {
    #[error(
        "no such route; use /v1/check, /v1/report, /v1/auth-request/DOMAIN, /v1/gate/DOMAIN, /v1/forward-auth/DOMAIN \
         or /v1/codes/send"
    )]
    NoSuchRoute,
    #[error("this route takes {0}")]
    WrongMethod(&'static str),
    /// The fields are the error code and the message for the response.
    #[error("{1}")]
    NotFound(&'static str, String),
    #[error("{0}")]
    BadRequest(String),
    #[error("the body is larger than 4 MiB")]
    TooLarge,
    #[error("the memory for request bodies is full; try again shortly")]
    Overloaded,
    #[error("this route is not for requests that a proxy passes on")]
    SentThroughProxy,
    /// The store failed during a call to `/v1/gate`. The response has a status that no refusal uses, so that NGINX can
    /// tell an outage from a refusal.
    #[error("the store is unavailable")]
    StoreDownAtGate,
    #[error(transparent)]
    UnknownDomain(#[from] UnknownDomainError),
    #[error(transparent)]
    StoreDown(#[from] StoreDown),
}

impl From<OutcomeReportError> for HttpError {
    fn from(error: OutcomeReportError) -> Self {
        match error {
            OutcomeReportError::UnknownTicket => Self::NotFound("unknown_ticket", error.to_string()),
            OutcomeReportError::UnknownSend => Self::NotFound("unknown_send", error.to_string()),
            OutcomeReportError::UnknownDomain(error) => error.into(),
            OutcomeReportError::BadStatus
            | OutcomeReportError::NoSingleTarget
            | OutcomeReportError::VerifiedByTicket
            | OutcomeReportError::BadCodeOutcome
            | OutcomeReportError::BadRecipient(_)
            | OutcomeReportError::BadOutcome
            | OutcomeReportError::BadUsage
            | OutcomeReportError::AliveAndEnded => Self::BadRequest(error.to_string()),
            OutcomeReportError::StoreDown(error) => error.into(),
        }
    }
}

impl From<HttpError> for HttpResponse {
    fn from(error: HttpError) -> Self {
        let (status, code) = match error {
            HttpError::NoSuchRoute => (StatusCode::NOT_FOUND, "no_such_route"),
            HttpError::WrongMethod(_) => (StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed"),
            HttpError::BadRequest(_) => (StatusCode::BAD_REQUEST, "bad_request"),
            HttpError::TooLarge => (StatusCode::PAYLOAD_TOO_LARGE, "too_large"),
            HttpError::Overloaded => (StatusCode::SERVICE_UNAVAILABLE, "overloaded"),
            HttpError::SentThroughProxy => (StatusCode::FORBIDDEN, "proxied"),
            HttpError::NotFound(code, _) => (StatusCode::NOT_FOUND, code),
            HttpError::StoreDownAtGate => (StatusCode::BAD_GATEWAY, "store_unavailable"),
            HttpError::UnknownDomain(_) => (StatusCode::NOT_FOUND, "unknown_domain"),
            HttpError::StoreDown(_) => (StatusCode::SERVICE_UNAVAILABLE, "store_unavailable"),
        };
        let extra_header = match error {
            HttpError::WrongMethod(allowed_method) => Some((header::ALLOW, allowed_method)),
            HttpError::Overloaded => Some((header::RETRY_AFTER, "1")),
            _ => None,
        };
        error_response(status, code, &error, extra_header)
    }
}

/// Builds the JSON error response that every port uses. `extra_header`, such as `Allow` or `Retry-After`, tells the
/// caller what to do instead.
pub fn error_response(
    status: StatusCode,
    code: &str,
    error: &dyn Error,
    extra_header: Option<(HeaderName, &'static str)>,
) -> HttpResponse {
    let mut response = json_response(status, &serde_json::json!({ "error": code, "message": error.to_string() }));
    response.headers_mut().extend(extra_header.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
