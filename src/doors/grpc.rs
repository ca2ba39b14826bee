//! What the gRPC doors share.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use tonic::{Status, server::Grpc, service::Routes};
use tower::service_fn;

use super::{
    Doors, HttpRequest, UnknownDomain,
    codec::SmallMessageCodec,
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

/// The most time kept back from a caller's deadline for the answer to reach it.
const MAX_MARGIN: Duration = Duration::from_millis(50);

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

/// A caller's timeout, counted from when its call was read. A busy worker gets to it only later.
#[derive(Clone, Copy)]
pub struct Patience {
    read: Instant,
    timeout: Duration,
}

impl Patience {
    /// Notes it in the call, for [`deadline`].
    pub fn attach<B>(call: &mut http::Request<B>) -> Option<Self> {
        let timeout = parse_timeout(call.headers().get("grpc-timeout")?.to_str().ok()?)?;
        let patience = Self { read: Instant::now(), timeout };
        call.extensions_mut().insert(patience);
        Some(patience)
    }

    /// Nobody would read the answer, so the work is dropped before it is charged.
    pub fn check(self) -> Result<(), Status> {
        if self.read.elapsed() < self.timeout {
            return Ok(());
        }
        metrics::counter!("tidegate_expired_calls_total").increment(1);
        Err(Status::deadline_exceeded("the call's deadline passed before its turn came"))
    }
}

/// When a decision must be made, for the caller to get it before its own timeout.
pub fn deadline<T>(call: &tonic::Request<T>) -> Option<Instant> {
    let Patience { read, timeout } = *call.extensions().get()?;
    read.checked_add(timeout.saturating_sub((timeout / 4).min(MAX_MARGIN)))
}

/// What any gRPC call tells of its request.
pub fn request_of<T>(call: &tonic::Request<T>) -> Request<'_> {
    Request { deadline: deadline(call), ..super::http::request_of(call.metadata().as_ref()) }
}

fn parse_timeout(text: &str) -> Option<Duration> {
    let (digits, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_hours(1),
        "M" => Duration::from_mins(1),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(digits.parse().ok()?)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timeouts_are_read_in_every_unit() {
        let micros = |text| parse_timeout(text).map(|timeout| timeout.as_micros());
        assert_eq!(
            ["20m", "250000u", "2S", "1M", "99999999n"].map(micros),
            [20_000, 250_000, 2_000_000, 60_000_000, 99_999].map(Some)
        );
        assert_eq!(["", "m", "5", "-5m", "5é"].map(micros), [None; 5]);
    }
}
