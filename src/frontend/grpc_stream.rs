//! Reads and writes the messages of a long gRPC stream, and keeps no buffer between them.
//!
//! Tonic's buffers never shrink, so each open stream would keep the memory of its largest message.

use std::convert::Infallible;

use bytes::{Buf, Bytes};
use futures_util::{StreamExt, stream};
use http::{HeaderMap, header::CONTENT_TYPE};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use prost::Message;
use tokio::sync::mpsc;
use tonic::{Status, body::Body, metadata::GRPC_CONTENT_TYPE};

use super::{
    GrpcResponse,
    body_memory::{self, BODY_READ_TIMEOUT, BodyDiscardReason, BufferedBody},
    grpc_body::GRPC_MESSAGE_PREFIX_BYTES,
    grpc_unary::encode_message,
};

/// Says why a stream has no further message.
pub enum StreamEnd {
    /// The caller has ended or reset the stream.
    Closed,
    Failed(Status),
}

impl From<Status> for StreamEnd {
    fn from(status: Status) -> Self {
        Self::Failed(status)
    }
}

/// Says how the memory for a message that spans several frames is bounded.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MessageMemory {
    /// The message is discarded if the memory for request bodies is full.
    Reserved,
    /// Only the size limit applies. This suits messages that the caller keeps small, and that must not be lost.
    Unreserved,
}

pub struct GrpcStream {
    frames: Incoming,
    unread: Bytes,
    replies: mpsc::Sender<Frame<Bytes>>,
}

impl GrpcStream {
    /// Returns the stream, and the response that carries its replies. The response waits for the first reply, so that
    /// both leave in one write.
    pub fn new(frames: Incoming) -> (Self, impl Future<Output = GrpcResponse>) {
        let (replies, mut receiver) = mpsc::channel(16);
        let response = async move {
            let first = stream::iter(receiver.recv().await);
            let body = first.chain(stream::poll_fn(move |context| receiver.poll_recv(context)));
            let mut response = GrpcResponse::new(Body::new(StreamBody::new(body.map(Ok::<_, Infallible>))));
            response.headers_mut().insert(CONTENT_TYPE, GRPC_CONTENT_TYPE);
            response
        };
        (Self { frames, unread: Bytes::new(), replies }, response)
    }

    /// Returns the next message, still encoded. A discarded message is read to its end, so the stream can go on.
    pub async fn receive(
        &mut self,
        max_bytes: usize,
        memory: MessageMemory,
    ) -> Result<Result<Bytes, BodyDiscardReason>, StreamEnd> {
        let mut prefix = [0; GRPC_MESSAGE_PREFIX_BYTES];
        for byte in &mut prefix {
            self.wait_for_bytes().await?;
            *byte = self.unread.get_u8();
        }
        let [0, length @ ..] = prefix else {
            return Err(Status::unimplemented("compressed messages are not supported").into());
        };
        let length = u32::from_be_bytes(length) as usize;
        if length <= self.unread.len().min(max_bytes) {
            return Ok(Ok(self.unread.split_to(length)));
        }
        let buffer = match memory {
            _ if length > max_bytes => Err(BodyDiscardReason::TooLarge),
            MessageMemory::Unreserved => Ok(None),
            MessageMemory::Reserved => {
                body_memory::try_reserve_memory(length).map(Some).ok_or(BodyDiscardReason::NoMemory)
            }
        };
        let buffer = buffer.map(|reservation| BufferedBody { bytes: Vec::with_capacity(length), reservation });
        let message = tokio::time::timeout(BODY_READ_TIMEOUT, self.read_into(buffer, length)).await;
        message.map_err(|_| Status::deadline_exceeded("the message did not arrive whole"))?
    }

    /// Completes as soon as the caller sends anything or closes the stream. Cancelling this loses nothing.
    pub async fn wait_for_bytes(&mut self) -> Result<(), StreamEnd> {
        while self.unread.is_empty() {
            // Even an empty frame keeps the connection's whole read buffer allocated.
            self.unread = Bytes::new();
            let frame = self.frames.frame().await.and_then(Result::ok).ok_or(StreamEnd::Closed)?;
            self.unread = frame.into_data().unwrap_or_default();
        }
        Ok(())
    }

    pub async fn send(&self, message: impl Message) -> Result<(), StreamEnd> {
        let frame = encode_message(&message);
        self.send_encoded(frame.into()).await
    }

    pub async fn send_encoded(&self, frame: Bytes) -> Result<(), StreamEnd> {
        self.replies.send(Frame::data(frame)).await.map_err(|_| StreamEnd::Closed)
    }

    pub async fn close(self, status: &Status) {
        let mut trailers = HeaderMap::new();
        status.add_header(&mut trailers).ok();
        self.replies.send(Frame::trailers(trailers)).await.ok();
    }

    async fn read_into(
        &mut self,
        mut buffer: Result<BufferedBody, BodyDiscardReason>,
        mut remaining: usize,
    ) -> Result<Result<Bytes, BodyDiscardReason>, StreamEnd> {
        while remaining > 0 {
            self.wait_for_bytes().await?;
            let data = self.unread.split_to(remaining.min(self.unread.len()));
            remaining -= data.len();
            if let Ok(buffer) = &mut buffer {
                buffer.bytes.extend_from_slice(&data);
            }
        }
        Ok(buffer.map(Bytes::from_owner))
    }
}
