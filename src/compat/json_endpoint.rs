//! Converts protobuf messages to and from JSON, and serves `POST /json`, which takes a rate-limit call as JSON.

use std::sync::LazyLock;

use http::StatusCode;
use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, SerializeOptions};
use serde::{Deserializer, de::Error};

use super::DescriptorService;
use crate::frontend::{
    GRPC_REFLECTION_DESCRIPTOR_SET, HttpRequest, HttpResponse,
    proto::envoy::service::ratelimit::v3::{RateLimitRequest, rate_limit_response::Code},
    read_body, text_response,
};

static PROTOBUF_TYPES: LazyLock<DescriptorPool> =
    LazyLock::new(|| DescriptorPool::decode(GRPC_REFLECTION_DESCRIPTOR_SET).unwrap_or_default());

/// Converts an encoded protobuf message to JSON. Returns `None` if `encoded` is not a message of the named type.
pub fn protobuf_to_json(type_name: &str, encoded: &[u8], options: &SerializeOptions) -> Option<String> {
    let message = DynamicMessage::decode(PROTOBUF_TYPES.get_message_by_name(type_name)?, encoded).ok()?;
    let mut json = serde_json::Serializer::new(Vec::new());
    message.serialize_with_options(&mut json, options).ok()?;
    String::from_utf8(json.into_inner()).ok()
}

/// Reads a rate-limit call in protobuf's JSON form.
pub fn deserialize_request<'de, D: Deserializer<'de>>(json: D) -> Result<RateLimitRequest, D::Error> {
    let request = PROTOBUF_TYPES.get_message_by_name("envoy.service.ratelimit.v3.RateLimitRequest");
    let request = request.ok_or_else(|| D::Error::custom("the call's type is unknown"))?;
    DynamicMessage::deserialize(request, json)?.transcode_to().map_err(D::Error::custom)
}

fn parse_request(json: &[u8]) -> Option<RateLimitRequest> {
    let mut json = serde_json::Deserializer::from_slice(json);
    deserialize_request(&mut json).ok().filter(|_| json.end().is_ok())
}

impl DescriptorService {
    /// Serves `POST /json`. As in envoyproxy/ratelimit, every failure is a 400, even a failure of the store.
    pub async fn handle_json(&self, call: HttpRequest) -> HttpResponse {
        let response_future = async {
            let request = parse_request(&read_body(call.into_body()).await.ok()?)?;
            let response = self.decide(&request, None).await.ok()?;
            let status =
                if response.overall_code() == Code::Ok { StatusCode::OK } else { StatusCode::TOO_MANY_REQUESTS };
            let name = "envoy.service.ratelimit.v3.RateLimitResponse";
            Some(text_response(
                status,
                "application/json",
                protobuf_to_json(name, &response.encode_to_vec(), &SerializeOptions::new())?,
            ))
        };
        let bad_request = || text_response(StatusCode::BAD_REQUEST, "text/plain; charset=utf-8", "Bad Request\n");
        response_future.await.unwrap_or_else(bad_request)
    }
}
