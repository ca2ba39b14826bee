//! Wires the parts into a running service.
//!
//! The main thread accepts connections, serves the admin port, reloads policies and takes signals.
//! Each worker thread has its own runtime, engine and Redis connection, and keeps the connections
//! that it is dealt, so that a request never crosses threads.

mod admin;
mod chores;
mod connections;
mod policies;
mod protocols;
mod settings;
mod store_settings;
mod stores;
mod tls;
mod visits;
mod worker;

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

pub use settings::Settings;
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};

use self::{
    admin::Admin,
    chores::Chores,
    policies::Policies,
    stores::Stores,
    tls::{Tls, TlsError},
    visits::Venue,
    worker::{Port, Workers},
};
use crate::{
    outbound::{MetricsError, Web, install_metrics},
    policy::FileProblem,
    store::AccessError,
};

/// Often enough that the samples waiting to be summed stay small.
const METRICS_UPKEEP: Duration = Duration::from_millis(250);
const ADMIN_CONNECTIONS: usize = 128;
/// Descriptors kept for the admin port, Redis, files and outside services.
const SPARE_DESCRIPTORS: u64 = 1024;

#[derive(Debug, thiserror::Error)]
pub enum ServeError {
    #[error("{}", .0.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n"))]
    Policy(Vec<FileProblem>),
    #[error("--default-domain is `{0}`, but no policy has that domain")]
    DefaultDomain(String),
    #[error("cannot listen on {address} (--{flag}): {source}")]
    Listen { flag: &'static str, address: SocketAddr, source: io::Error },
    #[error("cannot use the store: {0}")]
    Store(#[from] AccessError),
    #[error("--store-ca and --store-cert have no effect unless a store's URL starts with `rediss`")]
    CertificatesWithoutTls,
    #[error(transparent)]
    Tls(#[from] TlsError),
    #[error("cannot set up metrics: {0}")]
    Metrics(#[from] MetricsError),
    #[error("cannot set up gRPC reflection: {0}")]
    Reflection(#[from] tonic_reflection::server::Error),
    #[error("cannot start: {0}")]
    System(#[from] io::Error),
}

/// Serves until SIGTERM or SIGINT, then lets the calls in flight finish and gives leases back.
pub fn serve(settings: &Settings) -> Result<(), ServeError> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(run(settings))
}

async fn run(settings: &Settings) -> Result<(), ServeError> {
    // First, since until then each of these signals would end the process.
    let hangups = signal(SignalKind::hangup())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;

    let metrics = install_metrics()?;
    let web = Arc::new(Web::default());
    let policies = Policies::load(settings.config.clone(), web.clone(), settings.stores.region_store.is_some())
        .map_err(ServeError::Policy)?;
    if let Some(name) = &settings.default_domain
        && policies.domains().get(name.as_bytes()).is_none()
    {
        return Err(ServeError::DefaultDomain(name.clone()));
    }
    let (stores, tls) = (Stores::start(&settings.stores)?, Tls::start(&settings.tls)?);
    let admin_venue =
        Venue::new(ADMIN_CONNECTIONS, settings.max_connection_age, tls.clone().filter(|_| settings.tls.admin_tls));
    let venue = Venue::new(room_for_connections(settings.max_connections.get()), settings.max_connection_age, tls);
    let grpc = listen("grpc", settings.grpc)?;
    let http = listen("http", settings.http)?;
    let admin_listener = listen("admin", settings.admin)?;
    let listen_udp = |address| {
        connections::listen_udp(address).map_err(|source| ServeError::Listen { flag: "syslog", address, source })
    };
    let chores = Chores { syslog: settings.syslog.map(listen_udp).transpose()?, web };

    let admin = Arc::new(Admin::new(metrics.clone()).await);
    let workers = Workers::start(settings, policies.domains(), &stores, &admin, chores)?;
    tracing::info!(
        version = env!("CARGO_PKG_VERSION"),
        grpc = %grpc.local_addr()?,
        http = %http.local_addr()?,
        admin = %admin_listener.local_addr()?,
        workers = workers.len(),
        "listening"
    );

    tokio::spawn(admin.clone().serve(admin_listener, admin_venue));
    tokio::spawn(policies.keep_fresh(hangups));
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(METRICS_UPKEEP).await;
            metrics.run_upkeep();
        }
    });
    let leave = async {
        let delay = tokio::select! {
            _ = terminate.recv() => settings.shutdown_delay,
            _ = interrupt.recv() => Duration::ZERO,
        };
        tracing::info!("shutting down");
        admin.stop_being_ready().await;
        venue.announce_leaving();
        tokio::time::timeout(delay, interrupt.recv()).await.ok();
    };
    tokio::select! {
        () = workers.deal(grpc, Port::Grpc, &venue) => {}
        () = workers.deal(http, Port::Http, &venue) => {}
        () = leave => {}
    }
    workers.finish().await;
    stores.leases.return_all().await;
    Ok(())
}

/// Raises the limit on descriptors, which is often 1,024, as far as it may.
fn room_for_connections(wanted: usize) -> usize {
    let descriptors = rlimit::increase_nofile_limit(u64::MAX).unwrap_or(u64::MAX);
    let room = descriptors.saturating_sub(SPARE_DESCRIPTORS).max(descriptors / 2);
    usize::try_from(room).unwrap_or(wanted).min(wanted)
}

fn listen(flag: &'static str, address: SocketAddr) -> Result<TcpListener, ServeError> {
    connections::listen(address).map_err(|source| ServeError::Listen { flag, address, source })
}
