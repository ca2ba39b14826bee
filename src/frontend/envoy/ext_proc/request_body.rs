//! Receives a request's body from Envoy, and builds the reply that lets the request go on.
//!
//! Envoy buffers the body, so that a slow upload takes none of Tidegate's memory.

use bytes::Bytes;
use tidegate_engine::request::{Cost, MAX_PROMPT_BYTES};
use tonic::Status;

use super::messages;
use crate::frontend::{
    body_memory::{BodyDiscardReason, MAX_PROMPT_MESSAGE_BYTES},
    envoy::headers::header_value,
    grpc_stream::{GrpcStream, MessageMemory, StreamEnd},
    proto::envoy::service::ext_proc::v3::{
        BodyResponse, CommonResponse, HeadersResponse, HttpHeaders, processing_request::Request as Message,
        processing_response::Response,
    },
};

pub enum ReceivedBody {
    Complete(Bytes),
    Discarded(BodyDiscardReason),
    /// Envoy has answered the client by itself, as it does if a body is above its own limit.
    AnsweredByEnvoy,
}

pub async fn receive_body(stream: &mut GrpcStream, headers: &HttpHeaders) -> Result<ReceivedBody, StreamEnd> {
    let declared_length = header_value(headers.headers.as_ref(), "content-length");
    if headers.end_of_stream {
        return Ok(ReceivedBody::Complete(Bytes::new()));
    } else if !declared_length.is_empty() && Cost::parse(declared_length).amount > MAX_PROMPT_BYTES as u64 {
        return Ok(ReceivedBody::Discarded(BodyDiscardReason::TooLarge));
    }
    stream.send(messages::reply(Response::RequestHeaders(HeadersResponse::default()))).await?;
    let message = match stream.receive(MAX_PROMPT_MESSAGE_BYTES, MessageMemory::Reserved).await? {
        Ok(message) => messages::decode(message)?,
        Err(reason) => return Ok(ReceivedBody::Discarded(reason)),
    };
    Ok(match message.request {
        Some(Message::RequestBody(body)) if body.body.len() > MAX_PROMPT_BYTES => {
            ReceivedBody::Discarded(BodyDiscardReason::TooLarge)
        }
        Some(Message::RequestBody(body)) => ReceivedBody::Complete(body.body),
        // The reply to trailers cannot change headers, so a client could keep its own tags.
        Some(Message::RequestTrailers(_)) => {
            return Err(Status::unimplemented("a request has trailers and no body").into());
        }
        Some(Message::ResponseHeaders(_)) => ReceivedBody::AnsweredByEnvoy,
        _ => return Err(messages::wrong_processing_mode().into()),
    })
}

/// Answers the message that has completed the request: its headers if it has no body, and otherwise the body.
pub fn allowing_reply(headers: &HttpHeaders, changes: CommonResponse) -> Response {
    if headers.end_of_stream {
        Response::RequestHeaders(HeadersResponse { response: Some(changes) })
    } else {
        Response::RequestBody(BodyResponse { response: Some(changes) })
    }
}
