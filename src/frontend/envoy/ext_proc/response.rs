//! Watches an allowed request's response pass, and settles the request by what it has seen.

use std::{convert::Infallible, pin::pin, time::Duration};

use tidegate_engine::{
    engine::ReportedUsage,
    llm::{ModelCall, PerTokenKind},
    policy::Outcome,
};
use tonic::Status;

use super::{FRONTEND_METRIC_LABEL, messages, response_body::MeteredBody};
use crate::frontend::{
    Frontend,
    envoy::headers::{header_fields, header_value},
    grpc_stream::{GrpcStream, StreamEnd},
    outcome_reports::{self, OutcomeReport},
    proto::envoy::{
        config::core::v3::HeaderMap,
        service::ext_proc::v3::{
            BodyResponse, HeadersResponse, HttpHeaders, TrailersResponse, processing_request::Request as Message,
            processing_response::Response,
        },
    },
    response::Headers,
};

/// A running request's ticket and concurrency slots are renewed this often.
const TICKET_RENEWAL_INTERVAL: Duration = Duration::from_secs(10);
/// A response's end waits this long for its settlement, so that the client's next request finds the refund.
const MAX_SETTLEMENT_WAIT: Duration = Duration::from_millis(50);
/// At shutdown a response gets this long to end, and is then left to Envoy. Workers wait two seconds longer.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(3);
const OUTCOME_HEADER: &str = "x-tidegate-outcome";

/// Holds what is still needed once a request has gone on to the server.
pub struct AllowedRequest {
    pub ticket: Option<String>,
    pub call: Option<ModelCall>,
    pub client_headers: Headers,
    /// The limits read these names as usage, if the response has such headers or trailers.
    pub usage_headers: Vec<Box<str>>,
    pub bytes_received: usize,
}

struct WatchedResponse {
    request: AllowedRequest,
    body: Option<MeteredBody>,
    status: Option<u64>,
    stated_outcome: Vec<u8>,
    usage: ReportedUsage,
    bytes_sent: usize,
    has_ended: bool,
}

impl Frontend {
    pub(super) async fn process_response(
        &self,
        mut request: AllowedRequest,
        stream: &mut GrpcStream,
    ) -> Result<(), StreamEnd> {
        let ticket = request.ticket.take();
        let mut response = WatchedResponse::new(request);
        let last_reply = tokio::select! {
            biased;
            last_reply = self.watch_until_usage_is_known(&mut response, stream) => last_reply,
            never = self.renew_periodically(ticket.as_deref()) => match never {},
        };
        let report = response.report();
        let mut settlement = Box::pin(futures_util::future::maybe_done(async {
            if let Some(ticket) = &ticket {
                self.report_outcome(ticket.as_bytes(), &report, FRONTEND_METRIC_LABEL).await.ok();
            }
        }));
        tokio::time::timeout(MAX_SETTLEMENT_WAIT, &mut settlement).await.ok();
        let rest = async {
            let Some(last_reply) = last_reply? else { return Ok(()) };
            stream.send(messages::reply(last_reply)).await?;
            while !response.has_ended {
                let reply = response.receive(stream).await?;
                stream.send(messages::reply(reply)).await?;
            }
            Ok(())
        };
        tokio::join!(rest, settlement).0
    }

    /// Returns the reply to the last message that matters, unsent. Gives `None` if the response is left to Envoy.
    async fn watch_until_usage_is_known(
        &self,
        response: &mut WatchedResponse,
        stream: &mut GrpcStream,
    ) -> Result<Option<Response>, StreamEnd> {
        let mut shutdown = self.shutdown.subscribe();
        let mut grace = pin!(async {
            shutdown.wait_for(|&is_shutting_down| is_shutting_down).await.ok();
            tokio::time::sleep(SHUTDOWN_GRACE).await;
        });
        loop {
            tokio::select! {
                biased;
                () = &mut grace, if response.body.as_ref().is_none_or(MeteredBody::can_pass_unchanged) => {
                    if let Some(body) = &mut response.body { body.meter.skip_rest(); }
                    return Ok(None);
                }
                received = stream.wait_for_bytes() => received?,
            }
            let reply = response.receive(stream).await?;
            if response.has_ended || response.body.as_ref().is_some_and(|body| body.meter.has_ended()) {
                return Ok(Some(reply));
            }
            stream.send(messages::reply(reply)).await?;
        }
    }

    async fn renew_periodically(&self, ticket: Option<&str>) -> Infallible {
        let Some(ticket) = ticket else { return std::future::pending().await };
        loop {
            tokio::time::sleep(TICKET_RENEWAL_INTERVAL).await;
            Box::pin(self.report_outcome(ticket.as_bytes(), &OutcomeReport::Alive, FRONTEND_METRIC_LABEL)).await.ok();
        }
    }
}

impl WatchedResponse {
    fn new(request: AllowedRequest) -> Self {
        Self {
            body: request.call.map(MeteredBody::new),
            request,
            status: None,
            stated_outcome: Vec::new(),
            usage: ReportedUsage::default(),
            bytes_sent: 0,
            has_ended: false,
        }
    }

    /// Reads the next message, and returns the reply to it.
    async fn receive(&mut self, stream: &mut GrpcStream) -> Result<Response, StreamEnd> {
        Ok(match messages::receive(stream).await?.request {
            Some(Message::RequestTrailers(_)) => Response::RequestTrailers(TrailersResponse {}),
            Some(Message::ResponseHeaders(headers)) => self.read_headers(&headers),
            Some(Message::ResponseBody(chunk)) if self.status.is_some() => {
                (self.bytes_sent, self.has_ended) = (self.bytes_sent + chunk.body.len(), chunk.end_of_stream);
                let changed = self.body.as_mut().map_or(Ok(None), |body| body.read(&chunk.body, chunk.end_of_stream));
                let changed = changed.map_err(|_| Status::data_loss("the response cannot be decompressed"))?;
                let changed = changed.filter(|changed| *changed != chunk.body);
                Response::ResponseBody(BodyResponse { response: Some(messages::changes(None, changed)) })
            }
            Some(Message::ResponseTrailers(trailers)) => {
                self.read_usage_headers(trailers.trailers.as_ref());
                if let Some(body) = &mut self.body {
                    body.meter.end_body();
                }
                self.has_ended = true;
                Response::ResponseTrailers(TrailersResponse {})
            }
            _ => return Err(messages::wrong_processing_mode().into()),
        })
    }

    fn read_headers(&mut self, message: &HttpHeaders) -> Response {
        let headers = message.headers.as_ref();
        self.status = outcome_reports::parse_http_status(header_value(headers, ":status"));
        self.stated_outcome = header_value(headers, OUTCOME_HEADER).into();
        self.has_ended = message.end_of_stream;
        self.read_usage_headers(headers);
        if let Some(body) = &mut self.body.as_mut().filter(|_| matches!(self.status, Some(200..300))) {
            body.begin(header_value(headers, "content-type"), header_value(headers, "content-encoding"));
        } else if self.body.take().is_some() {
            self.usage.add_tokens(PerTokenKind::default());
        }
        let outdated = self.body.as_ref().map(MeteredBody::outdated_headers).unwrap_or_default();
        let client_headers = std::mem::take(&mut self.request.client_headers);
        let mutation =
            messages::header_mutation(client_headers, [OUTCOME_HEADER].into_iter().chain(outdated.iter().copied()));
        Response::ResponseHeaders(HeadersResponse { response: Some(messages::changes(Some(mutation), None)) })
    }

    fn read_usage_headers(&mut self, headers: Option<&HeaderMap>) {
        for header in header_fields(headers) {
            self.bytes_sent += header.name.len() + header.value.len();
            let is_named =
                |name: &str| name.bytes().eq(header.name.iter().map(|&byte| if byte == b'-' { b'_' } else { byte }));
            if self.request.usage_headers.iter().any(|name| is_named(name)) {
                self.usage.add(header.name, header.value);
            }
        }
    }

    fn report(&mut self) -> OutcomeReport {
        let mut usage = std::mem::take(&mut self.usage);
        usage.add(ReportedUsage::BYTES_SENT, self.bytes_sent.to_string());
        usage.add(ReportedUsage::BYTES_RECEIVED, self.request.bytes_received.to_string());
        if let Some(body) = &self.body {
            usage.add_tokens(body.meter.used_tokens());
        }
        OutcomeReport::from_proxy(self.status.or(Some(Outcome::CLIENT_ABORT.into())), &self.stated_outcome, usage)
    }
}
