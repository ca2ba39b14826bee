//! Implements Envoy's gRPC services: rate limit, external authorization, external processing and access log.

mod access_log;
mod domain;
pub mod ext_authz;
pub mod ext_proc;
mod headers;
mod metadata;
pub mod rate_limit;
