//! Runs `tidegate ratelimit`, a drop-in replacement for envoyproxy/ratelimit with the same ports and Redis keys.

mod readiness;
mod redis_pools;
mod routes;

use std::{sync::Arc, time::Duration};

use tokio::{
    signal::unix::Signal,
    sync::{Mutex, watch},
};
use tonic::service::Routes;

use self::{readiness::ReadinessMonitor, redis_pools::RedisPools};
use super::{
    ServeError, bind_configured_address,
    connection_handlers::{GrpcService, grpc_handler},
    connection_limiter::ConnectionLimiter,
    file_watcher::{FileWatcher, WatchedFileVersions},
    health::ReadinessReporter,
    management_server,
    signals::StopSignals,
    sockets::Listener,
    tls::{ReloadingTlsAcceptor, TlsSettings},
    tree_routes::tree_router,
    worker::{PortProtocol, WorkerPool, WorkerServices},
};
use crate::{
    admin::AdminAccessControl,
    compat::{
        self, ConfigSource, CounterKeyFormat, DescriptorService, DescriptorServiceState, GrpcTlsSettings,
        ListenEndpoint, RatelimitSettings,
    },
    frontend::{
        self,
        proto::envoy::service::ratelimit::v3::rate_limit_service_server::{RateLimitServiceServer, SERVICE_NAME},
    },
    telemetry::install_metrics,
};

const MAX_CONNECTIONS: usize = 30_000;

pub async fn run_ratelimit_compat_server(settings: RatelimitSettings) -> Result<(), ServeError> {
    let access_control = AdminAccessControl::from_environment()?;
    let (mut stop_signals, sighup) = StopSignals::install()?;
    let metrics = install_metrics()?;
    frontend::unknown_domain_counter("rls").increment(0);
    let redis_pools = RedisPools::start(&settings)?;
    let descriptors = DescriptorServiceState::new(
        settings.descriptor_options,
        CounterKeyFormat::EnvoyRatelimit { prefix: settings.redis_key_prefix.clone() },
    );
    watch_descriptor_config(settings.config_source, &descriptors, sighup);
    let tls = ReloadingTlsAcceptor::start(&settings.grpc_tls.map(tls_settings).unwrap_or_default())?;

    let health = ReadinessReporter::new(&["ratelimit", SERVICE_NAME], false).await;
    let build_service = || DescriptorService {
        engine: redis_pools.build_worker_engine(),
        state: descriptors.clone(),
        per_second_counter_placement: redis_pools.per_second_placement(),
        activity: None,
    };
    let workers = WorkerPool::start(settings.worker_threads, || {
        let service = Arc::new(build_service());
        let holds = service.engine.hold_limiter.clone();
        let handler = grpc_handler(
            health.add_health_and_reflection(Routes::new(RateLimitServiceServer::from_arc(service.clone())))?,
        );
        Ok(WorkerServices {
            grpc: Arc::new(GrpcService { handler, queue: None }),
            http: routes::json_and_healthcheck_handler(service, health.clone()),
            shutdown_sender: watch::Sender::new(false),
            hold_limiter: holds,
            store_calls_finished: Box::pin(async {}),
            background_tasks: None,
        })
    })?;
    let mut readiness = ReadinessMonitor::new(
        settings.health_requirements,
        redis_pools.build_health_probe(settings.redis_key_prefix),
        descriptors.clone(),
        workers.worker_count(),
    );
    health.set_ready(readiness.check_is_ready().await?).await;

    let grpc = match &settings.grpc_endpoint {
        ListenEndpoint::Tcp(address) => bind_configured_address("GRPC_PORT", *address, Listener::dual_stack)?,
        ListenEndpoint::Unix(path) => bind_configured_address("GRPC_UDS", path.as_path(), Listener::unix)?,
    };
    if let Some(prometheus) = settings.metric_sinks.prometheus_endpoint {
        let listener = bind_configured_address("PROMETHEUS_ADDR", prometheus.address, Listener::dual_stack)?;
        management_server::spawn_management_server(
            listener,
            None,
            routes::metrics_router(prometheus, descriptors.clone(), metrics),
        );
    }
    management_server::spawn_management_server(
        bind_configured_address("DEBUG_PORT", settings.debug_address, Listener::dual_stack)?,
        None,
        routes::debug_router(descriptors.clone()).merge(tree_router(build_service(), access_control)),
    );
    let http = bind_configured_address("PORT", settings.http_address, Listener::dual_stack)?;
    tracing::info!(version = env!("CARGO_PKG_VERSION"), grpc = %grpc.address()?, http = %http.address()?, "listening");

    let statsd = settings.metric_sinks.statsd.map(Mutex::new);
    let flush = || async {
        let mut sink = statsd.as_ref()?.lock().await;
        sink.flush(&descriptors.stats).await;
        Some(sink.flush_interval)
    };
    let flush_periodically = async {
        loop {
            tokio::time::sleep(flush().await.unwrap_or(Duration::MAX)).await;
        }
    };
    let limiters = [tls, None].map(|tls| ConnectionLimiter::new(MAX_CONNECTIONS, settings.max_connection_age, tls));
    let shutdown_requested = async {
        let delay = tokio::select! {
            delay = stop_signals.wait_for_stop(settings.shutdown_delay) => delay,
            error = readiness.monitor(&health) => return Err(error),
        };
        health.set_ready(false).await;
        for limiter in &limiters {
            limiter.start_draining();
        }
        stop_signals.sleep_unless_interrupted(delay).await;
        Ok(())
    };
    tokio::select! {
        () = workers.distribute_connections(grpc, PortProtocol::Grpc, &limiters[0]) => {}
        () = workers.distribute_connections(http, PortProtocol::Http, &limiters[1]) => {}
        () = flush_periodically => {}
        result = shutdown_requested => result?,
    }
    let result = workers.shut_down().await;
    flush().await;
    result
}

/// Keeps the descriptor configuration up to date from xDS or from files. Valid files are already active when this
/// function returns.
fn watch_descriptor_config(source: ConfigSource, descriptors: &Arc<DescriptorServiceState>, sighup: Signal) {
    let (folder, skips_hidden) = match source {
        ConfigSource::Xds(xds) => return drop(tokio::spawn(compat::follow_xds_updates(*xds, descriptors.clone()))),
        ConfigSource::Files { folder, skips_hidden } => (folder, skips_hidden),
    };
    let (descriptors, folder_name) = (descriptors.clone(), folder.display().to_string());
    let reload = move |listing: &WatchedFileVersions, _| {
        if listing.as_ref().is_ok_and(Vec::is_empty) {
            tracing::warn!(folder = folder_name, "there is no configuration file, so nothing is limited");
        }
        let load = |files: Vec<_>| {
            compat::load_descriptor_config(files.iter().map(|(file, _)| file), descriptors.options.merges_domains)
        };
        descriptors.apply_load_result(listing.clone().and_then(load)).ok();
    };
    let watcher = FileWatcher::new(move || compat::list_config_files(&folder, skips_hidden));
    reload(&watcher.versions_at_last_load, false);
    tokio::spawn(watcher.watch(Some(sighup), reload));
}

fn tls_settings(tls: GrpcTlsSettings) -> TlsSettings {
    TlsSettings {
        tls_cert: Some(tls.certificate),
        tls_key: Some(tls.key),
        tls_client_ca: tls.client_ca,
        tls_client_name: tls.required_client_name,
        admin_tls: false,
    }
}
