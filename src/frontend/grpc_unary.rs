//! Answers a unary gRPC call. A small message is decoded in one step, with fewer allocations than tonic's
//! streaming decoder and encoder.

use std::future::ready;

use bytes::{BufMut, Bytes};
use http::{HeaderMap, HeaderValue, header::CONTENT_TYPE};
use http_body_util::{BodyExt, Full};
use prost::Message;
use tonic::{Status, body::Body, metadata::GRPC_CONTENT_TYPE, server::Grpc};
use tower::service_fn;

use super::{GrpcRequest, GrpcResponse, codec::SmallMessageCodec, grpc_body::GRPC_MESSAGE_PREFIX_BYTES};

/// Decodes the call's message, passes it to `handle`, and encodes the result.
pub async fn serve_unary_call<Received, Sent, F>(
    mut call: GrpcRequest,
    handle: impl Fn(tonic::Request<Received>) -> F,
) -> GrpcResponse
where
    Received: Message + Default + 'static,
    Sent: Message + Default + 'static,
    F: Future<Output = Result<tonic::Response<Sent>, Status>>,
{
    let message = match call.body_mut().peek_only_message().await {
        Ok(message) => message.and_then(|message| Received::decode(message).ok()),
        Err(unreadable) => return unreadable.into_http(),
    };
    let Some(message) = message else {
        // Tonic reads a large message in pieces, and words the error for a compressed or malformed one.
        return Box::pin(async move { Grpc::new(SmallMessageCodec::default()).unary(service_fn(handle), call).await })
            .await;
    };
    let call = tonic::Request::from_http(call.map(|_| message));
    handle(call).await.map_or_else(Status::into_http, encode_response)
}

/// Encodes a message with its gRPC prefix.
pub fn encode_message(message: &impl Message) -> Vec<u8> {
    let length = message.encoded_len();
    let mut frame = Vec::with_capacity(GRPC_MESSAGE_PREFIX_BYTES + length);
    frame.put_u8(0);
    frame.put_u32(u32::try_from(length).unwrap_or(u32::MAX));
    message.encode(&mut frame).ok();
    frame
}

pub fn encode_response(response: tonic::Response<impl Message>) -> GrpcResponse {
    let (metadata, message, extensions) = response.into_parts();
    let frame = encode_message(&message);
    let mut trailers = HeaderMap::with_capacity(1);
    trailers.insert(Status::GRPC_STATUS, HeaderValue::from_static("0"));
    let mut response =
        GrpcResponse::new(Body::new(Full::new(Bytes::from(frame)).with_trailers(ready(Some(Ok(trailers))))));
    (*response.headers_mut(), *response.extensions_mut()) = (metadata.into_headers(), extensions);
    response.headers_mut().insert(CONTENT_TYPE, GRPC_CONTENT_TYPE);
    response
}
