//! Frontends translate between a protocol (Envoy, NGINX, forward auth or the check API) and the engine. They decide
//! nothing.

mod accept_header;
mod bandwidth_headers;
mod body_memory;
pub mod check;
mod codec;
mod envoy;
mod forward_auth;
mod grpc;
mod grpc_body;
mod grpc_queue;
mod grpc_stream;
mod grpc_timeout;
mod grpc_unary;
mod http;
mod http_body;
mod http_error;
mod large_prompt;
pub mod nginx;
mod outcome_reports;
pub mod proto;
mod quota_headers;
mod response;
mod response_hold;

use std::sync::Arc;

use tidegate_engine::{
    engine::{Domain, Engine},
    log_throttle::LogThrottle,
    request::NormalizedValue,
};
use tokio::sync::watch;

pub use self::{
    envoy::rate_limit::{DescriptorTreeCallHandler, RateLimitFuture},
    grpc::{
        EXT_PROC_PATH, EnvoyOverloadRefusal, GRPC_REFLECTION_DESCRIPTOR_SET, GRPC_SERVICE_NAMES, GrpcRequest,
        GrpcResponse, grpc_routes, serve_envoy_call, store_unavailable,
    },
    grpc_body::{GrpcCallMemory, MemoryLimitedGrpcBody},
    grpc_queue::GrpcCallQueue,
    grpc_timeout::{GrpcTimeout, decision_deadline},
    http::{
        HttpRequest, HttpResponse, JsonScalar, json_response, parse_json, read_body, reject_wrong_method_or_proxied,
        serve_http, text_response,
    },
    http_error::{HttpError, error_response},
    response_hold::take_response_hold,
};

/// Holds the state that one worker's frontends share.
pub struct Frontend {
    pub engine: Engine,
    /// This domain is used for `ext_authz` and `ext_proc` calls that name no domain.
    pub default_domain: Option<String>,
    pub descriptor_handler: Box<dyn DescriptorTreeCallHandler>,
    /// The value becomes true at shutdown. Each open connection or stream holds a receiver until it has finished.
    pub shutdown: watch::Sender<bool>,
}

#[derive(Debug, thiserror::Error)]
#[error("no policy has the domain `{0}`")]
pub struct UnknownDomainError(String);

impl Frontend {
    fn domain(&self, name: &[u8], frontend: &'static str) -> Result<Arc<Domain>, UnknownDomainError> {
        find_domain(&self.engine, name, frontend)
    }
}

/// Looks up a domain by name. An unknown domain is a mistake in the caller's configuration, so it is counted and
/// logged.
pub fn find_domain(engine: &Engine, name: &[u8], frontend: &'static str) -> Result<Arc<Domain>, UnknownDomainError> {
    static LOG: LogThrottle = LogThrottle::every_ten_seconds();
    engine.domains.get(name).ok_or_else(|| {
        let domain = NormalizedValue::Text(name.into()).to_string();
        unknown_domain_counter(frontend).increment(1);
        if let Some(suppressed) = LOG.should_log() {
            tracing::warn!(domain, door = frontend, suppressed, "unknown domain: no policy limits these requests");
        }
        UnknownDomainError(domain)
    })
}

pub fn unknown_domain_counter(frontend: &'static str) -> metrics::Counter {
    metrics::counter!("tidegate_unknown_domain_total", "door" => frontend)
}

/// Publishes the error counters at zero, because an alert cannot see the first increase of a new series.
pub fn register_error_counters() {
    for frontend in ["rls", "ext_authz", "ext_proc", "auth_request", "gate", "forward_auth", "check", "codes"] {
        unknown_domain_counter(frontend).increment(0);
    }
    metrics::counter!("tidegate_discarded_bodies_total").increment(0);
    metrics::counter!("tidegate_repeated_calls_total").increment(0);
}
