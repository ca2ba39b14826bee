//! Assembles the engine, the stores and the frontends into a running server.
//!
//! The main thread accepts connections, serves the admin port, reloads policies and handles signals. Each worker thread
//! has its own runtime, engine and Redis connection. A connection stays on one worker, so a request never crosses
//! threads.

mod admin_port;
mod background;
mod capped_read_stream;
mod config_documents;
mod connection_handlers;
mod connection_limiter;
mod counter_registry;
mod data_files;
mod file_watcher;
mod health;
mod held_response;
mod management_server;
mod policy_loader;
mod ratelimit;
mod record_settings;
mod retention;
mod serve;
mod settings;
mod signals;
mod sockets;
mod store_settings;
mod stores;
mod syslog;
mod tls;
mod tree_routes;
mod worker;

use std::io;

use tidegate_engine::{policy::FileDiagnostic, store::RedisConfigError};

use self::tls::TlsError;
pub use self::{
    config_documents::{ConfigDocument, ConfigDocumentSet},
    ratelimit::run_ratelimit_compat_server as serve_as_ratelimit,
    serve::run_server as serve,
    settings::ServeSettings,
    store_settings::StoreSettings,
};
use crate::{admin::EqualAdminTokens, compat::InvalidEnvVar, record::RecordStartError, telemetry::MetricsError};

#[derive(Debug, thiserror::Error)]
pub enum ServeError {
    #[error("{}", .0.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n"))]
    Policy(Vec<FileDiagnostic>),
    #[error("--default-domain is `{0}`, but no policy has that domain")]
    UnknownDefaultDomain(String),
    #[error("cannot listen on {address} ({setting}): {source}")]
    Listen { setting: &'static str, address: String, source: io::Error },
    #[error("cannot use the store: {0}")]
    StoreConfig(#[from] RedisConfigError),
    #[error("--store-ca and --store-cert have no effect unless a store's URL starts with `rediss`")]
    CertificatesWithoutTls,
    #[error("Redis did not answer within REDIS_STARTUP_MAX_ELAPSED_TIME")]
    RedisStartupTimeout,
    #[error(transparent)]
    InvalidEnvVariable(#[from] InvalidEnvVar),
    #[error(transparent)]
    AdminTokens(#[from] EqualAdminTokens),
    #[error(transparent)]
    Tls(#[from] TlsError),
    #[error(transparent)]
    Record(#[from] RecordStartError),
    #[error("cannot export traces: {0}")]
    TraceExport(String),
    #[error("cannot set up metrics: {0}")]
    Metrics(#[from] MetricsError),
    #[error("cannot set up gRPC reflection: {0}")]
    Reflection(#[from] tonic_reflection::server::Error),
    #[error("a worker thread has died")]
    WorkerDied,
    #[error("cannot start: {0}")]
    System(#[from] io::Error),
}

/// Binds `address`. An error names `setting`, which is the flag or environment variable that gave the address.
fn bind_configured_address<A: std::fmt::Debug + Copy, T>(
    setting: &'static str,
    address: A,
    bind: fn(A) -> io::Result<T>,
) -> Result<T, ServeError> {
    bind(address).map_err(|source| ServeError::Listen { setting, address: format!("{address:?}"), source })
}
