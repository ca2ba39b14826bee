//! Reads the external processor's messages, and builds its replies.

use bytes::Bytes;
use http::{HeaderName, HeaderValue};
use prost::Message;
use tidegate_engine::log_throttle::LogThrottle;
use tonic::Status;

use crate::frontend::{
    body_memory::MAX_PROMPT_MESSAGE_BYTES,
    grpc_stream::{GrpcStream, MessageMemory, StreamEnd},
    proto::envoy::{
        config::core::v3::{self, HeaderValueOption, header_value_option::HeaderAppendAction},
        service::ext_proc::v3::{
            BodyMutation, CommonResponse, HeaderMutation, ImmediateResponse, ProcessingRequest, ProcessingResponse,
            ProtocolConfiguration, body_mutation::Mutation, processing_response::Response,
            protocol_configuration::BodySendMode,
        },
        r#type::v3::HttpStatus,
    },
};

/// Receives any message but a buffered body.
pub async fn receive(stream: &mut GrpcStream) -> Result<ProcessingRequest, StreamEnd> {
    let message = stream.receive(MAX_PROMPT_MESSAGE_BYTES, MessageMemory::Unreserved).await?;
    Ok(decode(message.map_err(|_| Status::out_of_range("the message is too large"))?)?)
}

pub fn decode(message: Bytes) -> Result<ProcessingRequest, Status> {
    let message = ProcessingRequest::decode(message).map_err(|error| Status::invalid_argument(error.to_string()))?;
    if message.observability_mode || !message.protocol_config.is_none_or(shows_both_bodies) {
        return Err(wrong_processing_mode());
    }
    Ok(message)
}

fn shows_both_bodies(config: ProtocolConfiguration) -> bool {
    (config.request_body_mode(), config.response_body_mode()) == (BodySendMode::Buffered, BodySendMode::Streamed)
}

/// Returns the error for a filter that sends too little to count a request. It is logged, since Envoy does not show it.
pub fn wrong_processing_mode() -> Status {
    const MESSAGE: &str = "ext_proc needs `request_body_mode: BUFFERED`, `response_body_mode: STREAMED`, and SEND for \
                           all headers and trailers";
    static LOG: LogThrottle = LogThrottle::every_ten_seconds();
    if let Some(suppressed) = LOG.should_log() {
        tracing::error!(suppressed, "{MESSAGE}");
    }
    Status::failed_precondition(MESSAGE)
}

pub fn header_mutation(
    set: impl IntoIterator<Item = (HeaderName, HeaderValue)>,
    remove: impl IntoIterator<Item = &'static str>,
) -> HeaderMutation {
    // Unlike Envoy's other filters, this one reads only `raw_value`.
    let option = |(name, value): (HeaderName, HeaderValue)| HeaderValueOption {
        header: Some(v3::HeaderValue {
            key: Bytes::from_owner(name),
            value: Bytes::new(),
            raw_value: Bytes::from_owner(value),
        }),
        append_action: HeaderAppendAction::OverwriteIfExistsOrAdd.into(),
    };
    HeaderMutation {
        set_headers: set.into_iter().map(option).collect(),
        remove_headers: remove.into_iter().map(Bytes::from).collect(),
    }
}

/// Returns the changes that a reply asks for. `body` replaces the whole body of a request, or one chunk of a response.
pub fn changes(headers: Option<HeaderMutation>, body: Option<Vec<u8>>) -> CommonResponse {
    let body_mutation = body.map(|body| BodyMutation { mutation: Some(Mutation::Body(body.into())) });
    CommonResponse { header_mutation: headers, body_mutation }
}

pub fn refusal(status: u16, headers: impl IntoIterator<Item = (HeaderName, HeaderValue)>, body: String) -> Response {
    Response::ImmediateResponse(ImmediateResponse {
        status: Some(HttpStatus { code: status.into() }),
        headers: Some(header_mutation(headers, [])),
        body: body.into(),
    })
}

pub fn reply(response: Response) -> ProcessingResponse {
    ProcessingResponse { response: Some(response) }
}
