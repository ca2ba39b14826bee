//! Reads JWT claims from Envoy's filter metadata. The metadata also carries each ticket (the token for reporting a
//! request's outcome) to Envoy and back. Only the nested levels that a look-up passes through are decoded.

use bytes::Bytes;
use prost::Message;
use tidegate_engine::request::ProxyMetadata;

use crate::frontend::proto::{
    envoy::{
        config::core::v3,
        service::{auth::v3::AttributeContext, ext_proc::v3::ProcessingRequest},
    },
    google::protobuf::{Struct, Value, r#struct::FieldsEntry, value::Kind},
};

const TICKET_METADATA_KEY: &str = "ticket";
const STATUS_METADATA_KEY: &str = "status";

/// Metadata that filters set for the request takes precedence over the route's configured metadata.
impl ProxyMetadata for AttributeContext {
    fn lookup(&self, namespace: &str, path: &str) -> Vec<Vec<u8>> {
        let mut sources = [&self.metadata_context, &self.route_metadata_context].into_iter().flatten();
        sources.find_map(|metadata| find_in_namespace(metadata, namespace, path)).map(to_texts).unwrap_or_default()
    }
}

impl ProxyMetadata for v3::Metadata {
    fn lookup(&self, namespace: &str, path: &str) -> Vec<Vec<u8>> {
        find_in_namespace(self, namespace, path).map(to_texts).unwrap_or_default()
    }
}

/// Returns the address of Envoy's peer, which the external processor gets if its `request_attributes` list it.
pub fn source_address(message: &ProcessingRequest) -> Vec<u8> {
    let mut attributes = message.attributes.iter().map(|entry| entry.value.clone());
    attributes.find_map(|values| scalar_to_text(find_in_protobuf_struct(values, "source.address")?)).unwrap_or_default()
}

/// Encodes the token for reporting a request's outcome as dynamic metadata, which Envoy keeps under the filter's name
/// and sends back in its access log.
pub fn encode_ticket_metadata(ticket: Option<&str>) -> Bytes {
    ticket.map(|ticket| encode_text_field(TICKET_METADATA_KEY, ticket.into())).unwrap_or_default()
}

/// Encodes a refusal's status as dynamic metadata. The rate-limit filter takes no status from its service, but Envoy's
/// `local_reply_config` can set one by this field.
pub fn encode_status_metadata(status: u16) -> Bytes {
    encode_text_field(STATUS_METADATA_KEY, status.to_string())
}

fn encode_text_field(key: &'static str, text: String) -> Bytes {
    let value = Some(Value { kind: Some(Kind::StringValue(text.into())) });
    Struct { fields: vec![FieldsEntry { key: key.into(), value }] }.encode_to_vec().into()
}

pub fn tickets_in_metadata(metadata: &v3::Metadata) -> Vec<Vec<u8>> {
    let filters = [
        "envoy.filters.http.ext_authz",
        "envoy.filters.http.ratelimit",
        "envoy.filters.network.ext_authz",
        "envoy.filters.network.ratelimit",
    ];
    filters
        .into_iter()
        .filter_map(|filter| scalar_to_text(find_in_namespace(metadata, filter, TICKET_METADATA_KEY)?))
        .collect()
}

/// Returns the application's `X-Tidegate-Outcome`. The shipped configs move that header into the metadata, so that the
/// client does not get it.
pub fn outcome_header_in_metadata(metadata: &v3::Metadata) -> Vec<u8> {
    find_in_namespace(metadata, "tidegate", "outcome").and_then(scalar_to_text).unwrap_or_default()
}

fn find_in_namespace(metadata: &v3::Metadata, namespace: &str, path: &str) -> Option<Kind> {
    let entry = metadata.filter_metadata.iter().find(|entry| entry.key == namespace)?;
    find_in_protobuf_struct(entry.value.clone(), path)
}

/// Looks up a `/`-separated path. A key may itself contain slashes, as issuers and namespaced claims do.
fn find_in_protobuf_struct(encoded_struct: Bytes, path: &str) -> Option<Kind> {
    Struct::decode(encoded_struct).ok()?.fields.into_iter().find_map(|field| {
        let rest = path.strip_prefix(str::from_utf8(&field.key).ok()?)?;
        match (rest.strip_prefix('/'), field.value?) {
            (Some(rest), Value { kind: Some(Kind::StructValue(inner)) }) => find_in_protobuf_struct(inner, rest),
            (_, value) => value.kind.filter(|_| rest.is_empty()),
        }
    })
}

fn to_texts(value: Kind) -> Vec<Vec<u8>> {
    match value {
        Kind::ListValue(list) => list.values.into_iter().filter_map(|item| scalar_to_text(item.kind?)).collect(),
        scalar => scalar_to_text(scalar).into_iter().collect(),
    }
}

fn scalar_to_text(scalar: Kind) -> Option<Vec<u8>> {
    match scalar {
        Kind::StringValue(text) => Some(text.into()),
        Kind::NumberValue(number) => Some(number.to_string().into()),
        Kind::BoolValue(flag) => Some(flag.to_string().into()),
        Kind::NullValue(_) | Kind::StructValue(_) | Kind::ListValue(_) => None,
    }
}
