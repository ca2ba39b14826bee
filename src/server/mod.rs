//! Wires the parts into a running service.
//!
//! The main thread accepts connections, serves the admin port, reloads policies and takes signals.
//! Each worker thread has its own runtime, engine and Redis connection, and keeps the connections
//! that it is dealt, so that a request never crosses threads.

mod admin;
mod chores;
mod connections;
mod policies;
mod settings;
mod stores;
mod worker;

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

pub use settings::{Settings, StoreUrl};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};

use self::{
    admin::Admin,
    chores::Chores,
    policies::Policies,
    stores::Stores,
    worker::{Port, Workers},
};
use crate::{
    outbound::{MetricsError, Web, install_metrics},
    policy::FileProblem,
};

/// Often enough that the samples waiting to be summed stay small.
const METRICS_UPKEEP: Duration = Duration::from_millis(250);

#[derive(Debug, thiserror::Error)]
pub enum ServeError {
    #[error("{}", .0.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n"))]
    Policy(Vec<FileProblem>),
    #[error("--default-domain is `{0}`, but no policy has that domain")]
    DefaultDomain(String),
    #[error("cannot listen on {address} (--{flag}): {source}")]
    Listen { flag: &'static str, address: SocketAddr, source: io::Error },
    #[error("cannot set up metrics: {0}")]
    Metrics(#[from] MetricsError),
    #[error("cannot set up gRPC reflection: {0}")]
    Reflection(#[from] tonic_reflection::server::Error),
    #[error("cannot start: {0}")]
    System(#[from] io::Error),
}

/// Serves until SIGTERM or SIGINT, then lets the calls in flight finish.
pub fn serve(settings: &Settings) -> Result<(), ServeError> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(run(settings))
}

async fn run(settings: &Settings) -> Result<(), ServeError> {
    // First, since until then each of these signals would end the process.
    let hangups = signal(SignalKind::hangup())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;

    // Each request that NGINX has held takes a connection. The soft limit is often 1,024.
    rlimit::increase_nofile_limit(u64::MAX).ok();

    let metrics = install_metrics()?;
    let web = Arc::new(Web::default());
    let policies = Policies::load(settings.config.clone(), web.clone()).map_err(ServeError::Policy)?;
    if let Some(name) = &settings.default_domain
        && policies.domains().get(name.as_bytes()).is_none()
    {
        return Err(ServeError::DefaultDomain(name.clone()));
    }
    let grpc = listen("grpc", settings.grpc)?;
    let http = listen("http", settings.http)?;
    let admin_listener = listen("admin", settings.admin)?;
    let listen_udp = |address| {
        connections::listen_udp(address).map_err(|source| ServeError::Listen { flag: "syslog", address, source })
    };
    let chores = Chores { syslog: settings.syslog.map(listen_udp).transpose()?, web };

    let admin = Arc::new(Admin::new(metrics.clone()).await);
    let workers = Workers::start(settings, policies.domains(), &Stores::new(settings), &admin, chores)?;
    tracing::info!(
        version = env!("CARGO_PKG_VERSION"),
        grpc = %grpc.local_addr()?,
        http = %http.local_addr()?,
        admin = %admin_listener.local_addr()?,
        workers = workers.len(),
        "listening"
    );

    tokio::spawn(admin.clone().serve(admin_listener));
    tokio::spawn(policies.keep_fresh(hangups));
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(METRICS_UPKEEP).await;
            metrics.run_upkeep();
        }
    });
    tokio::select! {
        () = workers.deal(grpc, Port::Grpc) => {}
        () = workers.deal(http, Port::Http) => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }

    tracing::info!("shutting down");
    admin.stop_being_ready().await;
    workers.finish().await;
    Ok(())
}

fn listen(flag: &'static str, address: SocketAddr) -> Result<TcpListener, ServeError> {
    connections::listen(address).map_err(|source| ServeError::Listen { flag, address, source })
}
