//! Routes gRPC calls, and holds the code that the gRPC frontends share.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use tidegate_engine::{
    engine::StoreDown,
    request::{Admission, Request},
};
use tonic::{Status, service::Routes};

use super::{
    Frontend, MemoryLimitedGrpcBody, UnknownDomainError, decision_deadline,
    envoy::{ext_authz, ext_proc, rate_limit},
    grpc_unary::{encode_response, serve_unary_call},
    outcome_reports::OutcomeReportError,
    proto::{
        envoy::{
            config::core::v3::HeaderValue,
            service::{
                accesslog::v3::access_log_service_server::{self, AccessLogServiceServer},
                auth::v3::authorization_server,
                ext_proc::v3::external_processor_server,
                ratelimit::v3::rate_limit_service_server,
            },
        },
        tidegate::v1::{
            codes_server,
            tidegate_server::{self, TidegateServer},
        },
    },
    response,
};

pub const GRPC_REFLECTION_DESCRIPTOR_SET: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/reflection.bin"));

pub const GRPC_SERVICE_NAMES: &[&str] = &[
    rate_limit_service_server::SERVICE_NAME,
    authorization_server::SERVICE_NAME,
    external_processor_server::SERVICE_NAME,
    access_log_service_server::SERVICE_NAME,
    tidegate_server::SERVICE_NAME,
    codes_server::SERVICE_NAME,
];

pub(super) const RATE_LIMIT_GRPC_PATH: &str = "/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit";
pub(super) const EXT_AUTHZ_PATH: &str = "/envoy.service.auth.v3.Authorization/Check";
pub const EXT_PROC_PATH: &str = "/envoy.service.ext_proc.v3.ExternalProcessor/Process";

pub type GrpcRequest = http::Request<MemoryLimitedGrpcBody>;
pub type GrpcResponse = http::Response<tonic::body::Body>;

/// Returns the services that [`serve_envoy_call`] leaves to tonic's router.
pub fn grpc_routes(frontend: &Arc<Frontend>) -> Routes {
    Routes::new(AccessLogServiceServer::from_arc(frontend.clone()))
        .add_service(TidegateServer::from_arc(frontend.clone()))
}

/// Serves Envoy's rate-limit, `ext_authz` and `ext_proc` calls directly, and passes any other call to `fallback`. These
/// calls precede every proxied request, and tonic's router and generated servers would add an eighth to their cost.
pub fn serve_envoy_call(
    frontend: &Arc<Frontend>,
    call: GrpcRequest,
    fallback: impl FnOnce(GrpcRequest) -> BoxFuture<'static, GrpcResponse>,
) -> BoxFuture<'static, GrpcResponse> {
    let frontend = frontend.clone();
    match call.uri().path() {
        RATE_LIMIT_GRPC_PATH => {
            Box::pin(async move { serve_unary_call(call, |call| frontend.should_rate_limit(call)).await })
        }
        EXT_AUTHZ_PATH => Box::pin(async move { serve_unary_call(call, |call| frontend.authorize(call)).await }),
        EXT_PROC_PATH => Box::pin(ext_proc::serve_ext_proc(frontend, call)),
        _ => fallback(call),
    }
}

/// Says how to refuse an Envoy call when there is no memory for its message. Other callers get an error, but Envoy may
/// fail open on an error.
#[derive(Clone, Copy)]
pub enum EnvoyOverloadRefusal {
    OverLimit,
    Deny,
}

impl EnvoyOverloadRefusal {
    pub fn for_path(path: &str) -> Option<Self> {
        match path {
            RATE_LIMIT_GRPC_PATH => Some(Self::OverLimit),
            EXT_AUTHZ_PATH => Some(Self::Deny),
            _ => None,
        }
    }

    pub fn into_response(self) -> GrpcResponse {
        let refusal = response::overload_refusal();
        match self {
            Self::OverLimit => encode_response(rate_limit::refusal_response(&refusal).into()),
            Self::Deny => encode_response(ext_authz::refusal_response(&refusal).into()),
        }
    }
}

/// Returns a request with the fields that every gRPC call provides: its deadline, admission, request ID and trace
/// context. A queued call keeps only the headers that `grpc_queue.rs` names.
pub fn base_request_from_grpc<T>(call: &tonic::Request<T>) -> Request<'_> {
    Request {
        deadline: decision_deadline(call),
        admission: call.extensions().get::<Arc<Admission>>().map(Arc::as_ref),
        ..super::http::base_request_from_headers(call.metadata().as_ref())
    }
}

impl From<(http::HeaderName, http::HeaderValue)> for HeaderValue {
    fn from((name, value): (http::HeaderName, http::HeaderValue)) -> Self {
        // The header's value goes in `value`, because Envoy's rate-limit filter does not read `raw_value`.
        Self { key: Bytes::from_owner(name), value: Bytes::from_owner(value), raw_value: Bytes::new() }
    }
}

pub fn store_unavailable(error: StoreDown) -> Status {
    Status::unavailable(error.to_string())
}

impl From<OutcomeReportError> for Status {
    fn from(error: OutcomeReportError) -> Self {
        match error {
            OutcomeReportError::UnknownTicket
            | OutcomeReportError::UnknownSend
            | OutcomeReportError::UnknownDomain(_) => Self::not_found(error.to_string()),
            OutcomeReportError::BadStatus
            | OutcomeReportError::NoSingleTarget
            | OutcomeReportError::VerifiedByTicket
            | OutcomeReportError::BadCodeOutcome
            | OutcomeReportError::BadRecipient(_)
            | OutcomeReportError::BadOutcome
            | OutcomeReportError::BadUsage
            | OutcomeReportError::AliveAndEnded => Self::invalid_argument(error.to_string()),
            OutcomeReportError::StoreDown(error) => store_unavailable(error),
        }
    }
}

impl From<UnknownDomainError> for Status {
    fn from(error: UnknownDomainError) -> Self {
        Self::not_found(error.to_string())
    }
}
