//! What the gRPC doors share.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use tonic::{Status, server::Grpc, service::Routes};
use tower::service_fn;

use super::{
    Doors, HttpRequest, UnknownDomain,
    codec::SmallMessageCodec,
    deadline,
    outcomes::ReportError,
    proto::{
        envoy::config::core::v3::HeaderValue,
        envoy::service::{
            accesslog::v3::access_log_service_server::{self, AccessLogServiceServer},
            auth::v3::authorization_server,
            ratelimit::v3::rate_limit_service_server,
        },
        tidegate::v1::{
            codes_server,
            tidegate_server::{self, TidegateServer},
        },
    },
};
use crate::{engine::StoreDown, request::Request};

pub const REFLECTION_DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/reflection.bin"));

pub const SERVICE_NAMES: &[&str] = &[
    rate_limit_service_server::SERVICE_NAME,
    authorization_server::SERVICE_NAME,
    access_log_service_server::SERVICE_NAME,
    tidegate_server::SERVICE_NAME,
    codes_server::SERVICE_NAME,
];

pub type GrpcResponse = http::Response<tonic::body::Body>;

/// The services that [`serve_envoy`] leaves to tonic's router.
pub fn grpc_routes(doors: &Arc<Doors>) -> Routes {
    Routes::new(AccessLogServiceServer::from_arc(doors.clone())).add_service(TidegateServer::from_arc(doors.clone()))
}

/// Answers the two calls that stand in front of every request, and hands others to `otherwise`.
/// Tonic's router and generated servers would add an eighth to their cost.
pub fn serve_envoy(
    doors: &Arc<Doors>,
    call: HttpRequest,
    otherwise: impl FnOnce(HttpRequest) -> BoxFuture<'static, GrpcResponse>,
) -> BoxFuture<'static, GrpcResponse> {
    let doors = doors.clone();
    match call.uri().path() {
        "/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit" => Box::pin(async move {
            Grpc::new(SmallMessageCodec::default()).unary(service_fn(|call| doors.should_rate_limit(call)), call).await
        }),
        "/envoy.service.auth.v3.Authorization/Check" => Box::pin(async move {
            Grpc::new(SmallMessageCodec::default()).unary(service_fn(|call| doors.authorize(call)), call).await
        }),
        _ => otherwise(call),
    }
}

/// What any gRPC call tells of its request.
pub fn request_of<T>(call: &tonic::Request<T>) -> Request<'_> {
    Request { deadline: deadline(call), ..super::http::request_of(call.metadata().as_ref()) }
}

impl From<(http::HeaderName, http::HeaderValue)> for HeaderValue {
    fn from((name, value): (http::HeaderName, http::HeaderValue)) -> Self {
        // Envoy's rate-limit filter does not read `raw_value`.
        Self { key: Bytes::from_owner(name), value: Bytes::from_owner(value), raw_value: Bytes::new() }
    }
}

impl From<StoreDown> for Status {
    fn from(error: StoreDown) -> Self {
        Self::unavailable(error.to_string())
    }
}

impl From<ReportError> for Status {
    fn from(error: ReportError) -> Self {
        match error {
            ReportError::UnknownTicket => Self::not_found(error.to_string()),
            ReportError::BadStatus | ReportError::BadUsage | ReportError::AliveAndEnded => {
                Self::invalid_argument(error.to_string())
            }
            ReportError::StoreDown(error) => error.into(),
        }
    }
}

impl From<UnknownDomain> for Status {
    fn from(error: UnknownDomain) -> Self {
        Self::not_found(error.to_string())
    }
}
