//! Implements Envoy's external authorization service (v3).

use bytes::Bytes;
use tidegate_engine::{
    engine::{Decision, Refusal},
    request::{Body, Request, RequestField, RequestFields, split_joined_header},
};
use tonic::{Code, Response, Status};

use super::{
    headers::{header_fields, own_request_headers},
    metadata,
};
use crate::frontend::{
    Frontend, bandwidth_headers, grpc,
    proto::{
        envoy::{
            config::core::v3::{HeaderValueOption, address::Address, header_value_option::HeaderAppendAction},
            service::auth::v3::{
                AttributeContext, CheckRequest, CheckResponse, DeniedHttpResponse, OkHttpResponse,
                attribute_context::HttpRequest, check_response::HttpResponse,
            },
            r#type::v3::HttpStatus,
        },
        google::rpc,
    },
    response,
    response_hold::attach_response_hold,
};

impl Frontend {
    pub(in crate::frontend) async fn authorize(
        &self,
        call: tonic::Request<CheckRequest>,
    ) -> Result<Response<CheckResponse>, Status> {
        let empty_context = AttributeContext::default();
        let context = call.get_ref().attributes.as_ref().unwrap_or(&empty_context);
        let name = context.context_extensions.iter().find(|entry| entry.key == "domain").map(|entry| &*entry.value);
        let domain = self.select_domain(name, "ext_authz", "the context extension `domain`")?;
        let request = request_from_ext_authz(context, grpc::base_request_from_grpc(&call));
        let decision = self.engine.decide(&domain, &request).await.map_err(grpc::store_unavailable)?;
        let mut response = Response::new(build_ext_authz_response(&decision, &request));
        attach_response_hold(decision, response.extensions_mut());
        Ok(response)
    }
}

fn request_from_ext_authz<'a>(context: &'a AttributeContext, base_request: Request<'a>) -> Request<'a> {
    let peer = context.source.as_ref().and_then(|source| source.address.as_ref()?.address.as_ref());
    let mut request = Request {
        supplied_attributes: context
            .context_extensions
            .iter()
            .map(|entry| RequestField::new(&entry.key, &entry.value))
            .collect(),
        peer_address: match peer {
            Some(Address::SocketAddress(socket)) => &socket.address,
            Some(Address::Pipe(_)) => b"unix:",
            None => b"",
        },
        metadata: Some(context),
        can_hold_response: true,
        ..base_request
    };
    if let Some(http) = context.request.as_ref().and_then(|request| request.http.as_ref()) {
        (request.method, request.host, request.path_and_query) = (&http.method, &http.host, &http.path);
        request.headers = request_headers(http);
        request.body = request_body(http, &request);
        request.id = request.header("x-request-id").unwrap_or_default();
    }
    request
}

/// Envoy sets a header when it truncates a body. When Envoy forwards no body at all, only the client's method and
/// `Content-Length` show that there was one.
fn request_body<'a>(http: &'a HttpRequest, request: &Request<'_>) -> Body<'a> {
    let body = if http.raw_body.is_empty() { &http.body } else { &http.raw_body };
    let expects_body = || match request.header("content-length") {
        Some(length) => length != b"0",
        None => !matches!(request.method, b"GET" | b"HEAD" | b"OPTIONS" | b""),
    };
    match request.header("x-envoy-auth-partial-body") {
        Some(b"true") => Body::Truncated,
        None if body.is_empty() && expects_body() => Body::NotForwarded,
        _ => Body::Complete(body),
    }
}

fn request_headers(http: &HttpRequest) -> RequestFields<'_> {
    let mut headers = RequestFields::with_capacity(http.headers.len());
    headers.extend(header_fields(http.header_map.as_ref()));
    for header in &http.headers {
        if header.key == "cookie" {
            headers.extend(
                split_joined_header(&header.key, &header.value)
                    .into_iter()
                    .map(|line| RequestField::new(&header.key, line)),
            );
        } else {
            headers.push(RequestField::new(&header.key, &header.value));
        }
    }
    headers
}

fn overwriting_header_option(header: (http::HeaderName, http::HeaderValue)) -> HeaderValueOption {
    HeaderValueOption { header: Some(header.into()), append_action: HeaderAppendAction::OverwriteIfExistsOrAdd.into() }
}

fn denied_response(refusal: &Refusal<'_>, headers: Vec<HeaderValueOption>, body: String) -> HttpResponse {
    let status = Some(HttpStatus { code: refusal.status.into() });
    HttpResponse::DeniedResponse(DeniedHttpResponse { status, headers, body: body.into() })
}

/// Builds the response for a call that is refused before its message is read.
pub(in crate::frontend) fn refusal_response(refusal: &Refusal<'_>) -> CheckResponse {
    CheckResponse {
        status: Some(rpc::Status { code: Code::PermissionDenied.into(), message: Bytes::new() }),
        http_response: Some(denied_response(
            refusal,
            response::refusal_headers(refusal).map(overwriting_header_option).collect(),
            response::refusal_json_body(refusal),
        )),
        ..Default::default()
    }
}

fn build_ext_authz_response(decision: &Decision<'_>, request: &Request<'_>) -> CheckResponse {
    let (headers, body) = response::client_headers_and_body(decision, request);
    let headers = headers.into_iter().map(overwriting_header_option).collect();
    // Envoy allows or denies by the gRPC status code alone, whichever HTTP response comes with it.
    let (code, response) = match &decision.refusal {
        None => {
            let is_connection = request.method.is_empty();
            let upstream_headers: Vec<_> = response::upstream_request_headers(decision)
                .chain(bandwidth_headers::envoy_bandwidth_header(decision, is_connection))
                .collect();
            // Any copies of Tidegate's headers that the client sent are overwritten or removed.
            let unset = own_request_headers(decision.policy)
                .filter(|own_header| upstream_headers.iter().all(|(name, _)| name != own_header));
            let headers_to_remove = unset.map(Bytes::from).collect();
            (
                Code::Ok,
                HttpResponse::OkResponse(OkHttpResponse {
                    headers: upstream_headers.into_iter().map(overwriting_header_option).collect(),
                    headers_to_remove,
                    response_headers_to_add: headers,
                }),
            )
        }
        Some(refusal) => (Code::PermissionDenied, denied_response(refusal, headers, body)),
    };
    CheckResponse {
        status: Some(rpc::Status { code: code.into(), message: Bytes::new() }),
        http_response: Some(response),
        dynamic_metadata: metadata::encode_ticket_metadata(decision.outcome_ticket.as_deref()),
    }
}
