//! The threads that serve requests.

use std::{num::NonZeroUsize, sync::Arc, thread, time::Duration};

use tokio::{
    net::{TcpListener, TcpStream},
    sync::{mpsc, watch},
};
use tonic::service::Routes;

use super::{
    ServeError, Settings,
    admin::Admin,
    chores::Chores,
    connections,
    protocols::{serve_grpc_on, serve_http_on},
    stores::Stores,
    visits::{Venue, Visit},
};
use crate::{
    doors::{Doors, grpc_routes},
    engine::{Domains, Engine, Holds},
    request::Digester,
};

/// How long calls in flight may take at shutdown, once none is held.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);
/// Connections that a worker has yet to pick up. More wait in the listener's backlog.
const INBOX_SIZE: usize = 256;

#[derive(Clone, Copy)]
pub enum Port {
    Grpc,
    Http,
}

type Arrival = (Port, std::net::TcpStream, Arc<Visit>);

pub struct Workers {
    inboxes: Vec<mpsc::Sender<Arrival>>,
    threads: Vec<thread::JoinHandle<()>>,
}

impl Workers {
    pub fn start(
        settings: &Settings,
        domains: &Arc<Domains>,
        stores: &Stores,
        admin: &Admin,
        chores: Chores,
    ) -> Result<Self, ServeError> {
        let count = settings.workers.or_else(|| thread::available_parallelism().ok()).map_or(1, NonZeroUsize::get);
        let mut workers = Self { inboxes: Vec::new(), threads: Vec::new() };
        let mut chores = Some(chores);
        let holds = Arc::new(Holds::new(settings.max_hold, settings.max_held));
        for index in 0..count {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            let engine = Engine {
                domains: domains.clone(),
                store: stores.for_worker(&runtime),
                store_timeout: settings.stores.store_timeout,
                holds: holds.clone(),
                digester: Digester::new(&Settings::secret()),
            };
            let doors = Arc::new(Doors {
                engine,
                default_domain: settings.default_domain.clone(),
                closing: watch::Sender::new(false),
            });
            let routes = admin.add_grpc_introspection(grpc_routes(&doors))?.prepare();

            let (inbox, arrivals) = mpsc::channel(INBOX_SIZE);
            let thread = thread::Builder::new().name(format!("worker-{index}"));
            let (work, chores) = (work(arrivals, doors.clone(), routes), chores.take());
            workers.threads.push(thread.spawn(move || match chores {
                Some(chores) => runtime.block_on(chores.beside(work, doors)),
                None => runtime.block_on(work),
            })?);
            workers.inboxes.push(inbox);
        }
        Ok(workers)
    }

    pub fn len(&self) -> usize {
        self.threads.len()
    }

    /// Hands connections to the workers in turn. Proxies keep few and use them alike, so this
    /// spreads them more evenly than the kernel's hash would.
    pub async fn deal(&self, listener: TcpListener, port: Port, venue: &Arc<Venue>) {
        for inbox in self.inboxes.iter().cycle() {
            if let Ok(stream) = connections::accept(&listener).await.into_std()
                && inbox.send((port, stream, venue.admit().await)).await.is_err()
            {
                return tracing::error!("a worker has stopped");
            }
        }
    }

    pub async fn finish(self) {
        drop(self.inboxes);
        let joined = tokio::task::spawn_blocking(|| self.threads.into_iter().map(thread::JoinHandle::join).count());
        joined.await.ok();
    }
}

async fn work(mut arrivals: mpsc::Receiver<Arrival>, doors: Arc<Doors>, routes: Routes) {
    while let Some((port, stream, visit)) = arrivals.recv().await {
        let closing = doors.closing.subscribe();
        match (port, TcpStream::from_std(stream)) {
            (Port::Grpc, Ok(stream)) => drop(tokio::spawn(serve_grpc_on(stream, visit, routes.clone(), closing))),
            (Port::Http, Ok(stream)) => drop(tokio::spawn(serve_http_on(stream, visit, doors.clone(), closing))),
            (_, Err(_)) => {}
        }
    }
    doors.closing.send_replace(true);
    let patience = async {
        doors.engine.holds.drain().await;
        tokio::time::sleep(DRAIN_TIMEOUT).await;
    };
    tokio::select! {
        () = doors.closing.closed() => {}
        () = patience => {}
    }
}
