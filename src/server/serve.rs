//! `tidegate serve`.

use std::{io, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::sync::watch;

use super::{
    ServeError, Settings,
    admin::AdminPort,
    chores::Chores,
    connections::Listener,
    file_watch::FileWatch,
    health::Health,
    listen,
    policies::Policies,
    protocols::{calls, pages},
    side_ports,
    signals::StopSignals,
    stores::Stores,
    syslog::SyslogPort,
    tls::Tls,
    visits::Venue,
    worker::{Port, Services, Workers},
};
use crate::{
    admin::{Admin, Guard, OrderBook},
    codes::{Couriers, Desk, Seal},
    compat::{Behaviour, Naming, TreeDoor, Trees},
    doors::{
        self, Doors, HttpRequest, HttpResponse, SERVICE_NAMES, grpc_routes,
        proto::tidegate::v1::codes_server::CodesServer, serve_envoy, serve_http,
    },
    engine::{Engine, Holds, Turns},
    outbound::{AlertCipher, Web, install_metrics},
    policy,
    request::Digester,
    store::Place,
};

/// Serves until SIGTERM or SIGINT, then lets the calls in flight finish and gives leases back.
pub async fn run(settings: &Settings) -> Result<(), ServeError> {
    let (mut stop, hangups) = StopSignals::take()?;
    let cipher = AlertCipher::new(&Settings::secret(), Settings::previous_secret().as_deref());
    let (metrics, web, digester) = (
        install_metrics()?,
        Arc::new(
            Web::new(settings.otlp_endpoint.as_deref(), cipher).map_err(|problem| ServeError::Traces(problem.cause))?,
        ),
        Digester::new(&Settings::secret()).replacing(Settings::previous_secret().as_deref()),
    );
    doors::register_metrics();
    // With a bad variable no descriptor tree loads, so the defaults are never used.
    let trees = Trees::new(Behaviour::from_environment().unwrap_or_default(), Naming::Tidegate(digester.clone()));
    let paths = settings.config.clone();
    let files = FileWatch::new(move || policy::list_files(&paths));
    let stores = Stores::start(&settings.stores, &digester)?;
    let policies = Policies::load(files.attempted.clone(), web.clone(), trees.clone(), stores.clone()).await?;
    if let Some(name) = &settings.default_domain
        && policies.domains.get(name.as_bytes()).is_none()
    {
        return Err(ServeError::DefaultDomain(name.clone()));
    }

    let tls = Tls::start(&settings.tls)?;
    let grpc = listen("--grpc", settings.grpc, Listener::tcp)?;
    let http = listen("--http", settings.http, Listener::tcp)?;
    let admin = listen("--admin", settings.admin, Listener::tcp)?;
    let syslog = SyslogPort::open(settings.syslog)?;

    let (health, holds) =
        (Health::new(SERVICE_NAMES, true).await, Arc::new(Holds::new(settings.max_hold, settings.max_held)));
    let seal =
        Arc::new(Seal::new(&Settings::secret(), Settings::previous_secret().as_deref()).map_err(io::Error::other)?);
    let desk = || {
        let ((store, vault), domains) = (stores.for_worker(), policies.domains.clone());
        let store_timeout = settings.stores.store_timeout;
        let engine = Engine {
            domains,
            store,
            store_timeout,
            holds: holds.clone(),
            turns: Turns::default(),
            digester: digester.clone(),
        };
        Desk { engine, vault, offices: policies.offices.clone(), seal: seal.clone() }
    };
    let couriers = Couriers::start(desk());
    let (api, ()) = tokio::join!(start_admin(&couriers, &stores), stores.join_others(couriers.desk().engine.clone()));
    let mut chores = Some(syslog);
    let workers = Workers::start(settings.workers, || {
        let desk = Arc::new(desk());
        let engine = desk.engine.clone();
        let other_domains =
            Box::new(TreeDoor { engine: engine.clone(), trees: trees.clone(), per_second: Place::Home });
        let (default_domain, closing) = (settings.default_domain.clone(), watch::Sender::new(false));
        let doors = Arc::new(Doors { engine, default_domain, other_domains, closing: closing.clone() });
        let routes = grpc_routes(&doors).add_service(CodesServer::from_arc(desk.clone()));
        let (envoys, others) = (doors.clone(), calls(health.add_grpc_introspection(routes)?));
        Ok(Services {
            grpc: Arc::new(move |call| serve_envoy(&envoys, call, &*others)),
            http: pages(Arc::new((doors.clone(), desk)), answer_http),
            closing,
            holds: holds.clone(),
            chores: chores.take().map(|syslog| Chores {
                syslog: syslog.socket_or_retry(&doors),
                outboxes: stores.outboxes(settings.stores.max_keys),
                doors,
            }),
        })
    })?;
    tracing::info!(
        version = env!("CARGO_PKG_VERSION"),
        grpc = %grpc.address()?,
        http = %http.address()?,
        admin = %admin.address()?,
        workers = workers.len(),
        "listening"
    );

    let admin_pages = pages(Arc::new(AdminPort { metrics, trees, api, health: health.clone() }), AdminPort::answer);
    side_ports::open(admin, tls.clone().filter(|_| settings.tls.admin_tls), admin_pages);
    let policies = Arc::new(Mutex::new(policies));
    tokio::spawn(Policies::keep_registered(policies.clone()));
    tokio::spawn(files.follow(hangups, move |files, forced| policies.lock().reload(files, forced)));

    let venue = Venue::new(settings.max_connections.get(), settings.max_connection_age, tls);
    let leave = async {
        let delay = stop.first(settings.shutdown_delay).await;
        health.set_ready(false).await;
        venue.announce_leaving();
        stop.wait_out(delay).await;
    };
    tokio::select! {
        () = workers.deal(grpc, Port::Grpc, &venue) => {}
        () = workers.deal(http, Port::Http, &venue) => {}
        () = leave => {}
    }
    let finished = workers.finish().await;
    couriers.finish().await;
    stores.finish().await;
    finished
}

async fn answer_http(both: Arc<(Arc<Doors>, Arc<Desk>)>, request: HttpRequest) -> HttpResponse {
    let (doors, desk) = &*both;
    // In a box, so that the doors' calls do not carry its size.
    let answer = if Desk::serves(&request) {
        Box::pin(desk.serve_http(request)).await
    } else {
        serve_http(doors, request).await
    };
    answer.unwrap_or_else(Into::into)
}

/// The operators' orders are in force before the first request, unless the store is away.
async fn start_admin(couriers: &Arc<Couriers>, stores: &Stores) -> Admin {
    let engine = couriers.desk().engine.clone();
    let (is_shared, stores) = (stores.is_shared(), stores.for_upkeep());
    let orders = OrderBook::new(stores[0].clone(), engine.domains.clone(), engine.digester.secret_id());
    orders.follow(Duration::from_secs(1)).await;
    Admin { engine, stores, is_shared, orders, codes: couriers.clone(), guard: Guard::new(Guard::token().as_deref()) }
}
