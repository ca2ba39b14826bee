//! Runs `tidegate serve`: starts the stores, the listeners and the workers, and shuts them down in order.

use std::{
    fs, io,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use futures_util::future::OptionFuture;
use parking_lot::Mutex;
use tidegate_engine::{
    engine::{AdmissionLimiter, Domains, Engine, ResponseHoldLimiter},
    limit::SystemClock,
    policy,
    request::KeyedHasher,
    store::CounterPlacement,
};
use tokio::{signal::unix::Signal, sync::watch};

use super::{
    ServeError, ServeSettings, admin_port,
    background::BackgroundTasks,
    bind_configured_address,
    connection_handlers::{GrpcService, grpc_handler, http_handler},
    connection_limiter::ConnectionLimiter,
    file_watcher::{FileWatcher, WatchedFileVersions},
    health::ReadinessReporter,
    management_server,
    policy_loader::PolicyLoader,
    signals::StopSignals,
    sockets::Listener,
    stores::Stores,
    syslog::SyslogSocketState,
    tls::ReloadingTlsAcceptor,
    worker::{PortProtocol, WorkerPool, WorkerServices},
};
use crate::{
    admin::{
        AdminAccessControl, AdminService, BudgetKeySearch, Fleet, History, LocalInstance, OperatorOverrideSync,
        RecordLabels, RedisReports, ServerHealth, api::StoreKind,
    },
    clients::{AlertCipher, HttpClient},
    compat::{CounterKeyFormat, DescriptorOptions, DescriptorService, DescriptorServiceState},
    frontend::{
        self, Frontend, GRPC_SERVICE_NAMES, GrpcCallQueue, HttpRequest, HttpResponse, grpc_routes,
        proto::tidegate::v1::codes_server::CodesServer, serve_envoy_call, serve_http,
    },
    otp::{OtpCipher, OtpDomains, OtpService, SmsQueueConsumers, receipt_router},
    record::Record,
    telemetry::{ActivityRecorder, Tracer, install_metrics},
};

/// Serves until SIGTERM or SIGINT, then lets the requests in flight finish and gives back to the store the quota that
/// this instance reserved but did not use.
pub async fn run_server(settings: &ServeSettings) -> Result<(), ServeError> {
    let access_control = AdminAccessControl::from_environment()?;
    let (stop_signals, sighup) = StopSignals::install()?;
    let metrics = install_metrics()?;
    frontend::register_error_counters();
    let paths = settings.config.clone();
    let watcher = FileWatcher::new(move || policy::list_policy_files(&paths));
    let (shared, loader) = WorkerSharedState::load(settings, watcher.versions_at_last_load.clone()).await?;

    let tls = ReloadingTlsAcceptor::start(&settings.tls)?;
    let grpc = bind_configured_address("--grpc", settings.grpc, Listener::tcp)?;
    let http = bind_configured_address("--http", settings.http, Listener::tcp)?;
    let admin_listener = bind_configured_address("--admin", settings.admin, Listener::tcp)?;
    let receipts =
        settings.receipts.map(|address| bind_configured_address("--receipts", address, Listener::tcp)).transpose()?;
    let mut syslog = Some(SyslogSocketState::open(settings.syslog)?);

    let consumers = SmsQueueConsumers::start(shared.build_otp_service(), shared.stores.admin_stores().remove(0));
    let name = instance_name(&admin_listener.address()?);
    let fleet = shared.build_fleet(name, consumers.service().engine.clone(), &loader)?;
    let (admin, reporting, ()) = tokio::join!(
        build_admin_api(&consumers, &shared, fleet.clone(), access_control),
        fleet.clone().start_reporting(),
        shared.stores.announce_to_peers(consumers.service().engine.clone())
    );
    let workers = WorkerPool::start(settings.workers, || shared.build_worker_services(syslog.take()))?;
    tracing::info!(
        version = env!("CARGO_PKG_VERSION"),
        grpc = %grpc.address()?,
        http = %http.address()?,
        admin = %admin_listener.address()?,
        receipts = receipts.as_ref().map(Listener::address).transpose()?.map(tracing::field::display),
        workers = workers.worker_count(),
        "listening"
    );

    let admin_router =
        admin_port::admin_port_router(admin?, metrics, shared.descriptors.clone(), shared.health.clone());
    management_server::spawn_management_server(
        admin_listener,
        tls.clone().filter(|_| settings.tls.admin_tls),
        admin_router,
    );
    if let Some(listener) = receipts {
        management_server::spawn_management_server(listener, None, receipt_router(consumers.clone()));
    } else if shared.otp_domains.expects_pushed_receipts() {
        tracing::warn!("a provider pushes its receipts, but this instance does not listen for them; add --receipts");
    }
    spawn_policy_reloading(loader, watcher, sighup);

    let limiter = ConnectionLimiter::new(settings.max_connections.get(), settings.max_connection_age, tls);
    tokio::select! {
        () = workers.distribute_connections(grpc, PortProtocol::Grpc, &limiter) => {}
        () = workers.distribute_connections(http, PortProtocol::Http, &limiter) => {}
        () = wait_for_shutdown(stop_signals, settings.shutdown_delay, &shared.health, &limiter) => {}
    }
    let result = workers.shut_down().await;
    consumers.shut_down().await;
    let last_events = OptionFuture::from(shared.record.as_deref().map(Record::shut_down));
    tokio::join!(shared.stores.shut_down(), fleet.stop_reporting(reporting), last_events);
    result
}

/// Holds the state that all worker threads share, and builds each worker's engine and handlers from that state.
struct WorkerSharedState<'s> {
    settings: &'s ServeSettings,
    stores: Arc<Stores>,
    domains: Arc<Domains>,
    otp_domains: Arc<OtpDomains>,
    descriptors: Arc<DescriptorServiceState>,
    hasher: KeyedHasher,
    otp_cipher: Arc<OtpCipher>,
    record: Option<Arc<Record>>,
    hold_limiter: Arc<ResponseHoldLimiter>,
    health: Arc<ReadinessReporter>,
    activity: Arc<ActivityRecorder>,
}

impl<'s> WorkerSharedState<'s> {
    /// Starts the stores and loads the policy files.
    async fn load(settings: &'s ServeSettings, files: WatchedFileVersions) -> Result<(Self, PolicyLoader), ServeError> {
        let (secret, previous_secret) = (ServeSettings::secret(), ServeSettings::previous_secret());
        let http_client = Arc::new(HttpClient::new(AlertCipher::new(&secret, previous_secret.as_deref())));
        let tracer = settings.otlp_endpoint.as_deref().map(|url| start_tracer(url, &http_client)).transpose()?;
        let hasher = KeyedHasher::new(&secret).with_previous_secret(previous_secret.as_deref());
        // Falling back to defaults is safe: an invalid environment variable also stops every envoyproxy/ratelimit
        // configuration file from loading, so the defaults are never used.
        let options = DescriptorOptions::from_environment().unwrap_or_default();
        let descriptors = DescriptorServiceState::new(options, CounterKeyFormat::Tidegate(hasher.clone()));
        let stores = Stores::start(&settings.stores, &hasher)?;
        let activity = ActivityRecorder::new(hasher.clone());
        let loader =
            PolicyLoader::load(files, http_client, tracer, activity.clone(), descriptors.clone(), stores.clone())
                .await?;
        if let Some(name) = &settings.default_domain
            && loader.domains.get(name.as_bytes()).is_none()
        {
            return Err(ServeError::UnknownDefaultDomain(name.clone()));
        }
        let record = settings.record.config(instance_name(&settings.admin.to_string()));
        let record = OptionFuture::from(record.map(|config| Record::start(config, stores.counter_store_stack())));
        let shared = Self {
            record: record.await.transpose()?,
            settings,
            stores,
            domains: loader.domains.clone(),
            otp_domains: loader.otp_domains.clone(),
            descriptors,
            hasher,
            otp_cipher: Arc::new(OtpCipher::new(&secret, previous_secret.as_deref()).map_err(io::Error::other)?),
            hold_limiter: Arc::new(ResponseHoldLimiter::new(settings.max_hold, settings.max_held)),
            health: ReadinessReporter::new(GRPC_SERVICE_NAMES, true).await,
            activity,
        };
        Ok((shared, loader))
    }

    fn build_fleet(&self, name: String, engine: Engine, loader: &PolicyLoader) -> io::Result<Arc<Fleet>> {
        let (readiness, reload_failed) = (self.health.clone(), loader.has_last_reload_failed.clone());
        let health = Box::new(move || ServerHealth {
            is_ready: readiness.is_ready(),
            reload_failed: reload_failed.load(Ordering::Relaxed),
        });
        let stores = self.stores.counter_store_stack();
        let (secret, previous_secret) = (ServeSettings::secret(), ServeSettings::previous_secret());
        let reports = stores.home_redis().map(|redis| RedisReports::new(redis, &secret, previous_secret.as_deref()));
        let local = LocalInstance { name, engine, stores, activity: self.activity.clone(), health };
        Fleet::new(local, reports).map_err(io::Error::other)
    }

    /// Builds an engine and the OTP service around it. Their store connections run on the current runtime.
    fn build_otp_service(&self) -> OtpService {
        let (store, otp_store, redis) = self.stores.connect_worker_stores();
        let recorder = self.record.as_ref().map(|record| record.recorder(redis, self.settings.stores.store_timeout));
        let engine = Engine {
            domains: self.domains.clone(),
            store,
            store_timeout: self.settings.stores.store_timeout,
            hold_limiter: self.hold_limiter.clone(),
            admission_limiter: AdmissionLimiter::default(),
            hasher: self.hasher.clone(),
            clock: Arc::new(SystemClock),
        };
        OtpService {
            engine,
            store: otp_store,
            domains: self.otp_domains.clone(),
            cipher: self.otp_cipher.clone(),
            recorder,
        }
    }

    /// Builds one worker's handlers. The worker that receives `syslog` also runs the background tasks.
    fn build_worker_services(&self, syslog: Option<SyslogSocketState>) -> Result<WorkerServices, ServeError> {
        let otp_service = Arc::new(self.build_otp_service());
        let engine = otp_service.engine.clone();
        let descriptor_handler = Box::new(DescriptorService {
            engine: engine.clone(),
            state: self.descriptors.clone(),
            per_second_counter_placement: CounterPlacement::Home,
            activity: Some(self.activity.clone()),
        });
        let (default_domain, shutdown) = (self.settings.default_domain.clone(), watch::Sender::new(false));
        let frontend = Arc::new(Frontend { engine, default_domain, descriptor_handler, shutdown: shutdown.clone() });
        let routes = grpc_routes(&frontend).add_service(CodesServer::from_arc(otp_service.clone()));
        let (envoy_frontend, other_services) =
            (frontend.clone(), grpc_handler(self.health.add_health_and_reflection(routes)?));
        let stores = self.stores.clone();
        Ok(WorkerServices {
            grpc: Arc::new(GrpcService {
                handler: Arc::new(move |call| serve_envoy_call(&envoy_frontend, call, &*other_services)),
                queue: Some(GrpcCallQueue(frontend.engine.clone())),
            }),
            http: http_handler(Arc::new((frontend.clone(), otp_service)), handle_http),
            shutdown_sender: shutdown,
            hold_limiter: self.hold_limiter.clone(),
            store_calls_finished: Box::pin(async move { stores.await_lease_refills().await }),
            background_tasks: syslog.map(|syslog| BackgroundTasks {
                syslog: syslog.into_socket_or_retry(&frontend),
                alert_outboxes: self.stores.alert_outboxes(self.settings.stores.max_keys),
                home_store: self.stores.admin_stores()[0].clone(),
                frontend,
            }),
        })
    }
}

/// Returns the host's name and the admin port, or the admin address where the system does not tell its name this way.
fn instance_name(admin_address: &str) -> String {
    match (fs::read_to_string("/proc/sys/kernel/hostname"), admin_address.rsplit_once(':')) {
        (Ok(host), Some((_, port))) => format!("{}:{port}", host.trim()),
        _ => admin_address.into(),
    }
}

fn start_tracer(endpoint: &str, http_client: &HttpClient) -> Result<Arc<Tracer>, ServeError> {
    let client = http_client.client().map_err(|diagnostic| ServeError::TraceExport(diagnostic.message))?;
    Ok(Arc::new(Tracer::start(endpoint, client)))
}

fn spawn_policy_reloading(loader: PolicyLoader, watcher: FileWatcher, sighup: Signal) {
    let (data_watcher, loader) = (loader.data_files.watcher(), Arc::new(Mutex::new(loader)));
    let for_data_files = loader.clone();
    tokio::spawn(data_watcher.watch(None, move |_, _| for_data_files.lock().reload_data_files()));
    tokio::spawn(PolicyLoader::sync_counter_names(loader.clone()));
    tokio::spawn(watcher.watch(Some(sighup), move |files, is_forced| loader.lock().reload(files, is_forced)));
}

/// Waits for a stop signal, reports the instance as not ready, and gives proxies `delay` to move their traffic away.
async fn wait_for_shutdown(
    mut signals: StopSignals,
    delay: Duration,
    health: &ReadinessReporter,
    limiter: &ConnectionLimiter,
) {
    let delay = signals.wait_for_stop(delay).await;
    health.set_ready(false).await;
    limiter.start_draining();
    signals.sleep_unless_interrupted(delay).await;
}

async fn handle_http(handlers: Arc<(Arc<Frontend>, Arc<OtpService>)>, request: HttpRequest) -> HttpResponse {
    let (frontend, otp_service) = &*handlers;
    // The OTP future is boxed so that its size is not added to the future of every other request.
    let response = if OtpService::is_otp_request(&request) {
        Box::pin(otp_service.serve_http(request)).await
    } else {
        serve_http(frontend, request).await
    };
    response.unwrap_or_else(Into::into)
}

/// Builds the admin API's state. Operators' overrides are loaded before the first request is served, unless the store
/// is unreachable.
async fn build_admin_api(
    consumers: &Arc<SmsQueueConsumers>,
    shared: &WorkerSharedState<'_>,
    fleet: Arc<Fleet>,
    access_control: AdminAccessControl,
) -> Result<AdminService, ServeError> {
    let (engine, stores) = (consumers.service().engine.clone(), &shared.stores);
    let store_kind = if stores.is_shared_across_instances() { StoreKind::Redis } else { StoreKind::Memory };
    let stores = stores.admin_stores();
    let overrides = OperatorOverrideSync::new(stores[0].clone(), engine.domains.clone(), engine.hasher.secret_id());
    overrides.start_polling(Duration::from_secs(1)).await;
    let (secret, previous_secret) = (ServeSettings::secret(), ServeSettings::previous_secret());
    let history = History::start(shared.stores.counter_store_stack().home_redis(), &secret, previous_secret.as_deref());
    let trees = shared.descriptors.clone();
    Ok(AdminService {
        history: history.map_err(std::io::Error::other)?,
        labels: RecordLabels::start(&engine.domains.new_labels, stores.clone(), &secret, previous_secret.as_deref()),
        engine,
        stores,
        store_kind,
        override_sync: overrides,
        otp: consumers.clone(),
        record: shared.record.clone(),
        fleet,
        budget_key_search: BudgetKeySearch::default(),
        access_control,
        is_descriptor_tree: Box::new(move |name| trees.config().is_some_and(|trees| trees.has_domain(name.as_bytes()))),
    })
}
