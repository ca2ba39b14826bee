//! Bounds the memory that request bodies take, across all ports and workers.
//!
//! Bodies of different sizes have separate pools, so that uploads cannot crowd out ordinary requests. A body that
//! arrives complete in one read uses no pool.

use std::{ops::Deref, time::Duration};

use tidegate_engine::{log_throttle::LogThrottle, request::MAX_PROMPT_BYTES};
use tokio::sync::{Semaphore, SemaphorePermit};

/// An API call's body may be at most this large. The value is also tonic's limit for a gRPC message.
pub(super) const MAX_BODY_BYTES: usize = 4 << 20;
/// The external processor's messages may be this large, which leaves room for the metadata beside a prompt.
pub(super) const MAX_PROMPT_MESSAGE_BYTES: usize = MAX_PROMPT_BYTES + (1 << 20);
/// A body must arrive within this time, which bounds how long a stalled caller keeps its memory.
pub(super) const BODY_READ_TIMEOUT: Duration = Duration::from_secs(10);

/// Bodies up to this size use the memory pool for small bodies. The size fits a call from Envoy, which carries at most
/// 60 KiB of a client's headers.
const MAX_SMALL_BODY_BYTES: usize = 64 << 10;
/// A request body waits at most this long for memory. A proxy buffers each body before it calls, so the bodies ahead
/// arrive quickly and free their memory well within this time.
const BODY_MEMORY_WAIT_TIMEOUT: Duration = Duration::from_secs(2);

static SMALL_BODY_MEMORY: Semaphore = Semaphore::const_new(32 << 20);
static LARGE_BODY_MEMORY: Semaphore = Semaphore::const_new(64 << 20);
/// Only prompts can be larger than [`MAX_BODY_BYTES`].
static LARGE_PROMPT_MEMORY: Semaphore = Semaphore::const_new(4 * MAX_PROMPT_MESSAGE_BYTES);

/// A reservation holds one semaphore permit for each byte.
pub(super) type MemoryReservation = SemaphorePermit<'static>;

/// Holds a complete body, which counts against the memory limit for bodies until it is dropped.
#[derive(Default)]
pub struct BufferedBody {
    pub(super) bytes: Vec<u8>,
    pub(super) reservation: Option<MemoryReservation>,
}

/// Says why a body was read to its end but not kept.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum BodyDiscardReason {
    TooLarge,
    NoMemory,
}

impl Deref for BufferedBody {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl AsRef<[u8]> for BufferedBody {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

pub(super) fn try_reserve_memory(bytes: usize) -> Option<MemoryReservation> {
    let reservation = memory_pool_for_size(bytes).try_acquire_many(bytes.try_into().ok()?);
    reservation.inspect_err(|_| record_discarded_body()).ok()
}

/// Reserves memory for a body, waiting a short time for other bodies to finish. Returns `None` on timeout.
pub(super) async fn reserve_memory(bytes: usize) -> Option<MemoryReservation> {
    let reservation = tokio::time::timeout(
        BODY_MEMORY_WAIT_TIMEOUT,
        memory_pool_for_size(bytes).acquire_many(bytes.try_into().ok()?),
    )
    .await;
    reservation.inspect_err(|_| record_discarded_body()).ok()?.ok()
}

/// Returns how much memory to reserve for a body of unknown length, of which `received` bytes have arrived.
pub(super) fn estimate_bytes_to_reserve(received: usize) -> usize {
    [MAX_SMALL_BODY_BYTES, MAX_BODY_BYTES].into_iter().find(|&size| received <= size).unwrap_or(MAX_PROMPT_BYTES)
}

fn memory_pool_for_size(bytes: usize) -> &'static Semaphore {
    match bytes {
        _ if bytes <= MAX_SMALL_BODY_BYTES => &SMALL_BODY_MEMORY,
        _ if bytes <= MAX_BODY_BYTES => &LARGE_BODY_MEMORY,
        _ => &LARGE_PROMPT_MEMORY,
    }
}

fn record_discarded_body() {
    static LOG: LogThrottle = LogThrottle::every_ten_seconds();
    metrics::counter!("tidegate_discarded_bodies_total").increment(1);
    if let Some(suppressed) = LOG.should_log() {
        tracing::warn!(suppressed, "the memory for request bodies is full, so a body was discarded");
    }
}
