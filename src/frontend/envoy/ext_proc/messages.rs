//! Reads the external processor's messages, and builds its replies.

use bytes::Bytes;
use http::{HeaderName, HeaderValue};
use prost::Message;
use tidegate_engine::log_throttle::LogThrottle;
use tonic::Status;

use crate::frontend::proto::envoy::{
    config::core::v3::{self, HeaderValueOption, header_value_option::HeaderAppendAction},
    service::ext_proc::v3::{
        BodyMutation, CommonResponse, HeaderMutation, ImmediateResponse, ProcessingRequest, ProcessingResponse,
        body_mutation::Mutation, processing_response::Response, protocol_configuration::BodySendMode,
    },
    r#type::v3::HttpStatus,
};

pub fn decode(message: Bytes) -> Result<ProcessingRequest, Status> {
    let message = ProcessingRequest::decode(message).map_err(|error| Status::invalid_argument(error.to_string()))?;
    let modes = message.protocol_config.map(|config| (config.request_body_mode(), config.response_body_mode()));
    if message.observability_mode
        || modes.is_some_and(|modes| modes != (BodySendMode::Buffered, BodySendMode::Streamed))
    {
        return Err(wrong_processing_mode());
    }
    Ok(message)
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
