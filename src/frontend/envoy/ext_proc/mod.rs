//! Implements Envoy's external processor (v3). One gRPC stream carries a request and then its response, so one filter
//! can both decide and settle.
//!
//! Envoy keeps each part of a body until Tidegate replies, so only a changed part is sent back.

mod decompression;
mod messages;
mod request;
mod request_body;
mod response;
mod response_body;

use std::sync::Arc;

use tonic::Status;

use crate::frontend::{
    Frontend, GrpcRequest, GrpcResponse,
    grpc_stream::{GrpcStream, StreamEnd},
};

const FRONTEND_METRIC_LABEL: &str = "ext_proc";

/// Serves the call on a task of its own, which settles the request even after Envoy has reset the stream.
pub fn serve_ext_proc(frontend: Arc<Frontend>, call: GrpcRequest) -> impl Future<Output = GrpcResponse> {
    let (head, body) = call.into_parts();
    let (mut stream, response) = GrpcStream::new(body.into_frames());
    let shutdown = frontend.shutdown.subscribe();
    tokio::spawn(async move {
        // The extensions hold the guard that marks the connection as busy.
        let (_shutdown, _extensions) = (shutdown, head.extensions);
        // The future is boxed, so that an open response does not keep the memory that deciding took.
        let result = match Box::pin(frontend.process_request(head.headers, &mut stream)).await {
            Ok(Some(allowed)) => frontend.process_response(allowed, &mut stream).await,
            answered_or_failed => answered_or_failed.map(drop),
        };
        // After the status OK, Envoy goes on without Tidegate, so an undecided request must end with another.
        let status = match result {
            Ok(()) => Status::ok(""),
            Err(StreamEnd::Closed) => Status::cancelled("the request has ended"),
            Err(StreamEnd::Failed(status)) => status,
        };
        stream.close(&status).await;
    });
    response
}
