//! Wraps the body of a gRPC call, to bound the memory and time that its messages take.
//!
//! A message never waits for memory. Its unread frames would use up the connection's flow-control
//! window, and so stall every other call on that connection.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, Incoming};
use parking_lot::Mutex;
use tokio::time::Sleep;
use tonic::Status;

use super::body_memory::{self, BODY_READ_TIMEOUT, MAX_BODY_BYTES, MemoryReservation};

/// A gRPC message starts with a one-byte compression flag and a four-byte length.
pub(super) const GRPC_MESSAGE_PREFIX_BYTES: usize = 5;
/// Peeking at a body stops beyond this size, which is the size of one full HTTP/2 frame.
const MAX_PEEKED_BYTES: usize = 16 << 10;

/// Holds the memory that is reserved for one call. The decoded message outlives the body, so keep this value until the
/// response is built.
#[derive(Clone, Default)]
pub struct GrpcCallMemory(Arc<Mutex<MemoryReservationState>>);

#[derive(Default)]
struct MemoryReservationState {
    /// The reservation covers the largest message so far, since the decoder's buffer does not shrink.
    reservation: Option<MemoryReservation>,
    ran_out_of_memory: bool,
}

impl GrpcCallMemory {
    /// Returns whether a message was discarded for lack of memory.
    pub fn ran_out_of_memory(&self) -> bool {
        self.0.lock().ran_out_of_memory
    }

    fn reserve(&self, bytes: usize) -> bool {
        let reserved = &mut *self.0.lock();
        if reserved.reservation.as_ref().is_none_or(|reservation| reservation.num_permits() < bytes) {
            reserved.reservation = body_memory::try_reserve_memory(bytes);
            reserved.ran_out_of_memory = reserved.reservation.is_none();
        }
        !reserved.ran_out_of_memory
    }
}

pub struct MemoryLimitedGrpcBody {
    frames: Incoming,
    /// These bytes have been read from `frames`, and are the next to be returned.
    peeked: Bytes,
    framing: GrpcMessageFraming,
    memory: GrpcCallMemory,
    is_discarding_message: bool,
    /// The timeout runs while a message that spans several frames is incomplete.
    partial_message_timeout: Option<Pin<Box<Sleep>>>,
}

impl MemoryLimitedGrpcBody {
    pub fn new(frames: Incoming, memory: GrpcCallMemory) -> Self {
        Self {
            frames,
            peeked: Bytes::new(),
            framing: GrpcMessageFraming::default(),
            memory,
            is_discarding_message: false,
            partial_message_timeout: None,
        }
    }

    /// Returns the unread body, for a handler that bounds its memory by itself.
    pub(super) fn into_frames(self) -> Incoming {
        self.frames
    }

    /// Reads a small body to its end without consuming it, and returns its message. Returns `None` if the body is
    /// large, or is anything other than one uncompressed message.
    pub(super) async fn peek_only_message(&mut self) -> Result<Option<Bytes>, Status> {
        let mut bytes = Vec::new();
        while bytes.len() <= MAX_PEEKED_BYTES
            && let Some(frame) = self.frame().await
        {
            // The data is copied, because a frame keeps the connection's whole read buffer allocated.
            bytes.extend_from_slice(&frame?.into_data().unwrap_or_default());
        }
        self.peeked = bytes.into();
        let is_only_message = self.peeked.len() <= MAX_PEEKED_BYTES
            && matches!(self.peeked.split_first_chunk(), Some((&[0, a, b, c, d], rest))
                if u32::from_be_bytes([a, b, c, d]) as usize == rest.len());
        Ok(is_only_message.then(|| self.peeked.slice(GRPC_MESSAGE_PREFIX_BYTES..)))
    }

    fn reserve_memory_for_data(&mut self, data: &[u8]) {
        // A message over `MAX_BODY_BYTES` needs no memory, because tonic refuses it as soon as it reads the length.
        if let Some(length) = self.framing.advance(data).filter(|&length| length <= MAX_BODY_BYTES) {
            self.is_discarding_message = self.is_discarding_message || !self.memory.reserve(length);
            self.partial_message_timeout = Some(Box::pin(tokio::time::sleep(BODY_READ_TIMEOUT)));
        } else if self.framing.message_bytes_remaining == 0 {
            self.partial_message_timeout = None;
        }
    }
}

impl Body for MemoryLimitedGrpcBody {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        if !self.peeked.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.peeked)))));
        }
        loop {
            let Poll::Ready(frame) = Pin::new(&mut self.frames).poll_frame(context) else {
                ready!(
                    self.partial_message_timeout
                        .as_mut()
                        .map_or(Poll::Pending, |timeout| timeout.as_mut().poll(context))
                );
                return Poll::Ready(Some(Err(Status::deadline_exceeded("the message did not arrive whole"))));
            };
            let Some(Ok(frame)) = frame else {
                return Poll::Ready(frame.map(|failed| failed.map_err(|error| Status::from_error(error.into()))));
            };
            if let Some(data) = frame.data_ref() {
                self.reserve_memory_for_data(data);
            }
            if !self.is_discarding_message {
                return Poll::Ready(Some(Ok(frame)));
            }
            // The error waits for the message's end. An earlier response would reset the stream, and many resets make
            // HTTP/2 close the connection.
            if self.framing.message_bytes_remaining == 0 {
                return Poll::Ready(Some(Err(Status::resource_exhausted("the memory for request bodies is full"))));
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.peeked.is_empty() && self.frames.is_end_stream()
    }
}

/// Tracks where gRPC messages begin and end in a stream of HTTP/2 frames.
#[derive(Default)]
struct GrpcMessageFraming {
    /// This many bytes of the next gRPC message's five-byte prefix have arrived.
    prefix_bytes_received: usize,
    /// The length accumulates here as the last four bytes of a gRPC message's prefix arrive.
    message_length: u32,
    /// This many bytes of the current message have not arrived yet.
    message_bytes_remaining: usize,
}

impl GrpcMessageFraming {
    /// Consumes `data`. Returns the length of a message whose prefix ends in `data` and whose content continues after
    /// it.
    fn advance(&mut self, mut data: &[u8]) -> Option<usize> {
        let mut started_length = None;
        loop {
            let content = self.message_bytes_remaining.min(data.len());
            self.message_bytes_remaining -= content;
            let Some((&byte, rest)) = data[content..].split_first() else {
                return started_length.filter(|_| self.message_bytes_remaining > 0);
            };
            data = rest;
            self.message_length = self.message_length << 8 | u32::from(byte);
            self.prefix_bytes_received = (self.prefix_bytes_received + 1) % GRPC_MESSAGE_PREFIX_BYTES;
            if self.prefix_bytes_received == 0 {
                self.message_bytes_remaining = self.message_length as usize;
                started_length = Some(self.message_bytes_remaining);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_message_that_spans_frames_is_reported_wherever_the_frames_are_cut() {
        let stream = [&[1, 0, 0, 0, 2, 9, 9][..], &[0; 5], &[0, 0, 0, 1, 0], &[9; 256]].concat();
        for cut in 0..=stream.len() {
            let mut framing = GrpcMessageFraming::default();
            let expected = match cut {
                5..7 => Some(2),
                17..273 => Some(256),
                _ => None,
            };
            assert_eq!((framing.advance(&stream[..cut]), framing.advance(&stream[cut..])), (expected, None), "{cut}");
            assert_eq!((framing.message_bytes_remaining, framing.prefix_bytes_received), (0, 0));
        }
    }
}
