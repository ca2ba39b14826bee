//! A connection's life: its place among the open ones, its handshake, its age and its end.

use std::{
    pin::{Pin, pin},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

use super::{connections::Stream, tls::Tls};
use crate::throttle::Throttle;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// While places are wanted, a connection that makes no call for this long gives up its own.
const CROWDED_PATIENCE: Duration = Duration::from_millis(100);

/// Descriptors kept for the admin port, Redis, files and outside services.
const SPARE_DESCRIPTORS: u64 = 1024;

/// Bounds the connections to some ports, so that idle ones cannot use up the process's descriptors.
pub struct Venue {
    places: Arc<Semaphore>,
    crowded: Notify,
    max_age: Duration,
    tls: Option<Arc<Tls>>,
    leaving: AtomicBool,
}

impl Venue {
    pub fn new(places: usize, max_age: Duration, tls: Option<Arc<Tls>>) -> Arc<Self> {
        // The limit on descriptors is often 1,024 until it is raised.
        let descriptors = rlimit::increase_nofile_limit(u64::MAX).unwrap_or(u64::MAX);
        let room = descriptors.saturating_sub(SPARE_DESCRIPTORS).max(descriptors / 2).try_into().unwrap_or(usize::MAX);
        let places = Arc::new(Semaphore::new(places.min(room).min(Semaphore::MAX_PERMITS)));
        Arc::new(Self { places, crowded: Notify::new(), max_age, tls, leaving: AtomicBool::new(false) })
    }

    /// Waits for a place, and has idle connections make room.
    pub async fn admit(self: &Arc<Self>) -> Arc<Visit> {
        static LOG: Throttle = Throttle::occasional();
        let place = loop {
            if let Ok(Ok(place)) = tokio::time::timeout(CROWDED_PATIENCE, self.places.clone().acquire_owned()).await {
                break place;
            }
            if let Some(suppressed) = LOG.admit() {
                tracing::warn!(suppressed, "the most connections are open, so idle ones are being closed");
            }
            self.crowded.notify_waiters();
        };
        // Up to a tenth shorter, so that connections made together do not all end together.
        let expires =
            Instant::now() + self.max_age.saturating_sub(self.max_age / 1000 * (getrandom::u32().unwrap_or(0) % 100));
        Arc::new(Visit {
            venue: self.clone(),
            _place: place,
            expires,
            calls: AtomicUsize::new(0),
            lively: AtomicBool::new(false),
        })
    }

    /// From now on, callers are asked not to keep their connections.
    pub fn announce_leaving(&self) {
        self.leaving.store(true, Relaxed);
    }
}

pub struct Visit {
    venue: Arc<Venue>,
    _place: OwnedSemaphorePermit,
    pub expires: Instant,
    calls: AtomicUsize,
    /// It has begun a call since places were last wanted.
    lively: AtomicBool,
}

/// A call in flight.
pub struct Busy(Arc<Visit>);

impl Visit {
    /// `None` if the handshake fails, which is the peer's to report.
    pub async fn handshake(&self, stream: Box<dyn Stream>, http2: bool) -> Option<Box<dyn Stream>> {
        let Some(tls) = &self.venue.tls else {
            return Some(stream);
        };
        tokio::select! {
            stream = tokio::time::timeout(HANDSHAKE_TIMEOUT, tls.accept(stream, http2)) => stream.ok()?,
            () = self.is_in_the_way() => None,
        }
    }

    pub fn begin_call(self: &Arc<Self>) -> Busy {
        self.calls.fetch_add(1, Relaxed);
        self.lively.store(true, Relaxed);
        Busy(self.clone())
    }

    /// Serves until `enough`, and then until the calls in flight have finished.
    pub async fn serve<C: Future>(&self, connection: C, wind_down: fn(Pin<&mut C>), enough: impl Future<Output = ()>) {
        let mut connection = pin!(connection);
        tokio::select! {
            biased;
            _ = &mut connection => return,
            () = enough => {}
            () = self.is_in_the_way() => {}
        }
        wind_down(connection.as_mut());
        tokio::select! {
            biased;
            _ = connection => {}
            () = self.is_in_the_way() => {}
        }
    }

    async fn is_in_the_way(&self) {
        loop {
            self.venue.crowded.notified().await;
            if !self.lively.swap(false, Relaxed) && self.calls.load(Relaxed) == 0 {
                return metrics::counter!("tidegate_idle_connections_closed_total").increment(1);
            }
        }
    }
}

impl Busy {
    /// Whether this call should be its connection's last.
    pub fn is_last(&self) -> bool {
        self.0.venue.leaving.load(Relaxed) || self.0.expires <= Instant::now()
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.calls.fetch_sub(1, Relaxed);
    }
}
