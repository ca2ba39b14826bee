//! Receives a request from the external processor's stream, decides it, and replies.

use bytes::Bytes;
use http::{HeaderValue, header};
use tidegate_engine::{
    engine::{Decision, Refusal, ReportedUsage, ResponseHold},
    llm::{self, ModelCall, PerTokenKind},
    policy::{CostSource, InvalidRequestReason, Outcome, Policy},
    request::{Body, Request, RequestAttributes},
};

use super::{
    FRONTEND_METRIC_LABEL, decompression, messages,
    request_body::{ReceivedBody, allowing_reply, receive_body},
    response::AllowedRequest,
};
use crate::frontend::{
    Frontend, bandwidth_headers,
    body_memory::BodyDiscardReason,
    envoy::{
        headers::{header_fields, header_value, own_request_headers},
        metadata,
    },
    grpc,
    grpc_stream::{GrpcStream, StreamEnd},
    grpc_unary::encode_message,
    http::base_request_from_headers,
    large_prompt::read_large_prompt,
    outcome_reports::OutcomeReport,
    proto::envoy::service::ext_proc::v3::{
        CommonResponse, HttpHeaders, ProcessingRequest, processing_request::Request as Message,
    },
    response,
};

/// The filter names its domain in this entry of its gRPC service's `initial_metadata`.
const DOMAIN_METADATA_KEY: &str = "x-tidegate-domain";

impl Frontend {
    /// Returns `None` if the request is refused, or Envoy has answered it by itself.
    pub(super) async fn process_request(
        &self,
        call_headers: http::HeaderMap,
        stream: &mut GrpcStream,
    ) -> Result<Option<AllowedRequest>, StreamEnd> {
        let name = call_headers.get(DOMAIN_METADATA_KEY).map(HeaderValue::as_bytes);
        let domain = self.select_domain(name, FRONTEND_METRIC_LABEL, "the initial metadata `x-tidegate-domain`")?;
        let first = messages::receive(stream).await?;
        let Some(Message::RequestHeaders(headers)) = &first.request else {
            return Err(messages::wrong_processing_mode().into());
        };
        let peer_address = metadata::source_address(&first);
        let mut request = build_request(&first, headers, &peer_address, &call_headers);
        let body = match receive_body(stream, headers).await? {
            ReceivedBody::Complete(body) => body,
            ReceivedBody::AnsweredByEnvoy => return Ok(None),
            ReceivedBody::Discarded(reason) => return refuse_unread(stream, &domain.policy, &request, reason).await,
        };
        request.body = Body::Complete(&body);
        read_large_prompt(&domain.policy, &request, &body).await;

        let mut decision = self.engine.decide(&domain, &request).await.map_err(grpc::store_unavailable)?;
        if decision.refusal.is_some() {
            let (headers, body) = response::client_headers_and_body(&decision, &request);
            return stream
                .send(messages::reply(messages::refusal(decision.status(), headers, body)))
                .await
                .map(|()| None);
        }
        let call = counted_model_call(&decision, &request);
        let forwarded = async {
            wait_for_hold(decision.response_hold.take(), stream).await?;
            let reply =
                encode_message(&messages::reply(allowing_reply(headers, request_changes(&decision, &request, call))));
            // The reply may hold a copy of the body, so it keeps the body's memory reserved until it has been sent.
            stream.send_encoded(Bytes::from_owner(ReplyWithBody { reply, _body: body.clone() })).await
        };
        if let Err(closed) = forwarded.await {
            self.settle_unforwarded(decision.outcome_ticket.as_deref()).await;
            return Err(closed);
        }
        Ok(Some(AllowedRequest {
            client_headers: response::client_response_headers(&decision),
            usage_headers: reported_usage_names(&decision),
            bytes_received: request.headers.iter().map(|field| field.name.len() + field.value.len()).sum::<usize>()
                + body.len(),
            ticket: decision.outcome_ticket,
            call,
        }))
    }

    /// Settles a request whose client hung up before it reached the server.
    async fn settle_unforwarded(&self, ticket: Option<&str>) {
        let Some(ticket) = ticket else { return };
        let mut usage = ReportedUsage::default();
        usage.add_tokens(PerTokenKind::default());
        let report = OutcomeReport::Ended { outcome: Some(Outcome::CLIENT_ABORT.into()), usage };
        self.report_outcome(ticket.as_bytes(), &report, FRONTEND_METRIC_LABEL).await.ok();
    }
}

fn build_request<'a>(
    message: &'a ProcessingRequest,
    headers: &'a HttpHeaders,
    peer_address: &'a [u8],
    call_headers: &'a http::HeaderMap,
) -> Request<'a> {
    let headers = headers.headers.as_ref();
    Request {
        headers: header_fields(headers).collect(),
        peer_address,
        method: header_value(headers, ":method"),
        host: header_value(headers, ":authority"),
        path_and_query: header_value(headers, ":path"),
        metadata: message.metadata_context.as_ref().map(|metadata| metadata as _),
        can_hold_response: true,
        id: header_value(headers, "x-request-id"),
        ..base_request_from_headers(call_headers)
    }
}

async fn refuse_unread(
    stream: &GrpcStream,
    policy: &Policy,
    request: &Request<'_>,
    reason: BodyDiscardReason,
) -> Result<Option<AllowedRequest>, StreamEnd> {
    let mut refusal = match reason {
        BodyDiscardReason::TooLarge => Refusal::invalid(policy, None, InvalidRequestReason::BODY_TOO_LARGE),
        BodyDiscardReason::NoMemory => response::overload_refusal(),
    };
    refusal.error_format = RequestAttributes::new(&policy.schema, request).error_format();
    let (headers, body) = (response::refusal_headers(&refusal), response::refusal_json_body(&refusal));
    stream.send(messages::reply(messages::refusal(refusal.status, headers, body))).await.map(|()| None)
}

/// Waits out any delay, and fails if the client has gone.
async fn wait_for_hold(hold: Option<Box<ResponseHold>>, stream: &mut GrpcStream) -> Result<(), StreamEnd> {
    let delay = async {
        if let Some(hold) = hold {
            hold.wait().await;
        }
    };
    tokio::select! {
        biased;
        Err(closed) = stream.wait_for_bytes() => Err(closed),
        () = delay => Ok(()),
    }
}

/// Returns the model call, if a limit has reserved tokens for it.
fn counted_model_call(decision: &Decision<'_>, request: &Request<'_>) -> Option<ModelCall> {
    decision.limit_statuses.iter().find(|status| status.limit.counts_tokens())?;
    RequestAttributes::new(&decision.policy.schema, request).model_call().ok()?
}

fn reported_usage_names(decision: &Decision<'_>) -> Vec<Box<str>> {
    let names = decision.limit_statuses.iter().filter_map(|status| match &status.limit.cost {
        CostSource::Reported { name, .. } => Some(name.clone()),
        _ => None,
    });
    names.collect()
}

/// Returns the changes to an allowed request. The server gets no ticket, because Tidegate sees the outcome itself.
fn request_changes(decision: &Decision<'_>, request: &Request<'_>, call: Option<ModelCall>) -> CommonResponse {
    let body = match request.body {
        Body::Complete(body) if call.is_some_and(|call| call.omits_usage) => llm::request_with_stream_usage(body),
        _ => None,
    };
    let headers = response::tags_header(decision)
        .into_iter()
        .chain(bandwidth_headers::envoy_bandwidth_header(decision, false))
        .chain(call.map(|call| (header::ACCEPT_ENCODING, decompression::accepted_encoding(request, call))))
        .chain(body.as_ref().map(|body| (header::CONTENT_LENGTH, body.len().into())));
    // Envoy removes headers before it sets any, so this removes only a client's copies.
    let removed = own_request_headers(decision.policy).chain(body.as_ref().map(|_| "transfer-encoding"));
    messages::changes(Some(messages::header_mutation(headers, removed)), body)
}

struct ReplyWithBody {
    reply: Vec<u8>,
    _body: Bytes,
}

impl AsRef<[u8]> for ReplyWithBody {
    fn as_ref(&self) -> &[u8] {
        &self.reply
    }
}
