//! Limits the number of open connections, and manages each connection's TLS handshake, maximum age and shutdown.

use std::{
    pin::{Pin, pin},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use tidegate_engine::log_throttle::LogThrottle;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

use super::{
    sockets::AsyncIoStream,
    tls::{HttpVersion, ReloadingTlsAcceptor},
};

const TLS_HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// At the connection limit, a connection that starts no request for this long is closed to make room.
const IDLE_TIMEOUT_AT_CAPACITY: Duration = Duration::from_millis(100);

/// This many file descriptors are reserved for the admin port, Redis, files and outside services.
const RESERVED_FILE_DESCRIPTORS: u64 = 1024;

/// Limits the connections to a group of ports, so that idle connections cannot use up the process's file descriptors.
pub struct ConnectionLimiter {
    permits: Arc<Semaphore>,
    evict_idle_signal: Notify,
    max_connection_age: Duration,
    tls: Option<Arc<ReloadingTlsAcceptor>>,
    is_draining: AtomicBool,
}

impl ConnectionLimiter {
    pub fn new(max_connections: usize, max_age: Duration, tls: Option<Arc<ReloadingTlsAcceptor>>) -> Arc<Self> {
        // The soft limit on file descriptors is often only 1,024, so it is raised to the hard limit.
        let descriptors = rlimit::increase_nofile_limit(u64::MAX).unwrap_or(u64::MAX);
        let available_descriptors =
            descriptors.saturating_sub(RESERVED_FILE_DESCRIPTORS).max(descriptors / 2).try_into().unwrap_or(usize::MAX);
        let permits = Arc::new(Semaphore::new(max_connections.min(available_descriptors).min(Semaphore::MAX_PERMITS)));
        Arc::new(Self {
            permits,
            evict_idle_signal: Notify::new(),
            max_connection_age: max_age,
            tls,
            is_draining: AtomicBool::new(false),
        })
    }

    /// Waits until a new connection fits under the limit, closing idle connections to make room.
    pub async fn admit(self: &Arc<Self>) -> Arc<AdmittedConnection> {
        static LOG: LogThrottle = LogThrottle::every_ten_seconds();
        let permit = loop {
            if let Ok(Ok(permit)) =
                tokio::time::timeout(IDLE_TIMEOUT_AT_CAPACITY, self.permits.clone().acquire_owned()).await
            {
                break permit;
            }
            if let Some(suppressed) = LOG.should_log() {
                tracing::warn!(suppressed, "the most connections are open, so idle ones are being closed");
            }
            self.evict_idle_signal.notify_waiters();
        };
        // The maximum age is shortened by a random 0 to 10%, so that connections opened together do not all close
        // together.
        let expires_at = Instant::now()
            + self
                .max_connection_age
                .saturating_sub(self.max_connection_age / 1000 * (getrandom::u32().unwrap_or(0) % 100));
        Arc::new(AdmittedConnection {
            limiter: self.clone(),
            _permit: permit,
            expires_at,
            requests_in_flight: AtomicUsize::new(0),
            active_since_idle_check: AtomicBool::new(false),
        })
    }

    /// Makes every later HTTP/1 response ask the client to close its connection.
    pub fn start_draining(&self) {
        self.is_draining.store(true, Relaxed);
    }
}

pub struct AdmittedConnection {
    limiter: Arc<ConnectionLimiter>,
    _permit: OwnedSemaphorePermit,
    pub expires_at: Instant,
    requests_in_flight: AtomicUsize,
    /// This is true if the connection has started a request since the limiter last looked for idle connections.
    active_since_idle_check: AtomicBool,
}

/// Counts one request as in flight on its connection until the guard is dropped.
pub struct InFlightGuard(Arc<AdmittedConnection>);

impl AdmittedConnection {
    /// Performs the TLS handshake, if TLS is on. Returns `None` on failure, which is not logged because the peer sees
    /// the error.
    pub async fn tls_handshake(
        &self,
        stream: Box<dyn AsyncIoStream>,
        version: HttpVersion,
    ) -> Option<Box<dyn AsyncIoStream>> {
        let Some(tls) = &self.limiter.tls else {
            return Some(stream);
        };
        tokio::select! {
            stream = tokio::time::timeout(TLS_HANDSHAKE_TIMEOUT, tls.accept(stream, version)) => stream.ok()?,
            () = self.wait_until_evicted() => None,
        }
    }

    pub fn begin_request(self: &Arc<Self>) -> InFlightGuard {
        self.requests_in_flight.fetch_add(1, Relaxed);
        self.active_since_idle_check.store(true, Relaxed);
        InFlightGuard(self.clone())
    }

    /// Drives `connection` until `stop_signal` completes or the connection is evicted as idle, and then lets the
    /// requests in flight finish. Returns the connection's result, unless it was evicted before it ended.
    pub async fn serve<C: Future>(
        &self,
        connection: C,
        graceful_shutdown: fn(Pin<&mut C>),
        stop_signal: impl Future<Output = ()>,
    ) -> Option<C::Output> {
        let mut connection = pin!(connection);
        tokio::select! {
            biased;
            result = &mut connection => return Some(result),
            () = stop_signal => {}
            () = self.wait_until_evicted() => {}
        }
        graceful_shutdown(connection.as_mut());
        tokio::select! {
            biased;
            result = connection => Some(result),
            () = self.wait_until_evicted() => None,
        }
    }

    /// Completes when the limiter is at capacity and finds this connection idle.
    async fn wait_until_evicted(&self) {
        loop {
            self.limiter.evict_idle_signal.notified().await;
            if !self.active_since_idle_check.swap(false, Relaxed) && self.requests_in_flight.load(Relaxed) == 0 {
                return metrics::counter!("tidegate_idle_connections_closed_total").increment(1);
            }
        }
    }
}

impl InFlightGuard {
    /// Returns true if the server is draining or the connection has reached its maximum age.
    pub fn should_close_connection(&self) -> bool {
        self.0.limiter.is_draining.load(Relaxed) || self.0.expires_at <= Instant::now()
    }
}

impl Drop for InFlightGuard {
    fn drop(&mut self) {
        self.0.requests_in_flight.fetch_sub(1, Relaxed);
    }
}
