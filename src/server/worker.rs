//! The threads that serve requests.

use std::{num::NonZeroUsize, sync::Arc, thread, time::Duration};

use tokio::sync::{mpsc, watch};

use super::{
    ServeError,
    chores::Chores,
    connections::{Listener, Socket},
    protocols::{Calls, Pages, serve_grpc_on, serve_http_on},
    visits::{Venue, Visit},
};
use crate::engine::Holds;

/// How long calls in flight may take at shutdown, once none is held.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);
/// Connections that a worker has yet to pick up. More wait in the listener's backlog.
const INBOX_SIZE: usize = 256;

#[derive(Clone, Copy)]
pub enum Port {
    Grpc,
    Http,
}

type Arrival = (Port, Socket, Arc<Visit>);

/// What one worker serves.
pub struct Services {
    pub grpc: Calls,
    pub http: Pages,
    /// Becomes true at shutdown. Whatever is open holds a receiver until it has finished.
    pub closing: watch::Sender<bool>,
    pub holds: Arc<Holds>,
    pub chores: Option<Chores>,
}

pub struct Workers {
    inboxes: Vec<mpsc::Sender<Arrival>>,
    threads: Vec<thread::JoinHandle<()>>,
}

impl Workers {
    /// What `equip` spawns runs on the worker that it equips.
    pub fn start(
        count: Option<NonZeroUsize>,
        mut equip: impl FnMut() -> Result<Services, ServeError>,
    ) -> Result<Self, ServeError> {
        let count = count.or_else(|| thread::available_parallelism().ok()).map_or(1, NonZeroUsize::get);
        let mut workers = Self { inboxes: Vec::new(), threads: Vec::new() };
        for index in 0..count {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            let mut services = {
                let _on_the_worker = runtime.enter();
                equip()?
            };
            let (inbox, arrivals) = mpsc::channel(INBOX_SIZE);
            let thread = thread::Builder::new().name(format!("worker-{index}"));
            workers.threads.push(thread.spawn(move || match services.chores.take() {
                Some(chores) => runtime.block_on(chores.beside(work(arrivals, services))),
                None => runtime.block_on(work(arrivals, services)),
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
    pub async fn deal(&self, listener: Listener, port: Port, venue: &Arc<Venue>) {
        for inbox in self.inboxes.iter().cycle() {
            if inbox.send((port, listener.accept().await, venue.admit().await)).await.is_err() {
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

async fn work(mut arrivals: mpsc::Receiver<Arrival>, Services { grpc, http, closing, holds, .. }: Services) {
    while let Some((port, socket, visit)) = arrivals.recv().await {
        match (port, socket.attach()) {
            (Port::Grpc, Ok(stream)) => {
                drop(tokio::spawn(serve_grpc_on(stream, visit, grpc.clone(), closing.subscribe())));
            }
            (Port::Http, Ok(stream)) => {
                drop(tokio::spawn(serve_http_on(stream, visit, http.clone(), closing.subscribe())));
            }
            (_, Err(_)) => {}
        }
    }
    closing.send_replace(true);
    let patience = async {
        holds.drain().await;
        tokio::time::sleep(DRAIN_TIMEOUT).await;
    };
    tokio::select! {
        () = closing.closed() => {}
        () = patience => {}
    }
}
