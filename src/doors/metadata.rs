//! Looks into Envoy's filter metadata, decoding only the levels that a path passes through.

use bytes::Bytes;
use prost::Message;

use super::proto::{
    envoy::{config::core::v3, service::auth::v3::AttributeContext},
    google::protobuf::{Struct, Value, value::Kind},
};
use crate::request::Metadata;

/// What filters found out about the request wins over what the route's configuration says.
impl Metadata for AttributeContext {
    fn lookup(&self, namespace: &str, path: &str) -> Vec<Vec<u8>> {
        let mut sources = [&self.metadata_context, &self.route_metadata_context].into_iter().flatten();
        match sources.find_map(|metadata| find_in(metadata, namespace, path)) {
            Some(Kind::ListValue(list)) => list.values.into_iter().filter_map(|item| text_of(item.kind?)).collect(),
            scalar => scalar.and_then(text_of).into_iter().collect(),
        }
    }
}

fn find_in(metadata: &v3::Metadata, namespace: &str, path: &str) -> Option<Kind> {
    let entry = metadata.filter_metadata.iter().find(|entry| entry.key == namespace)?;
    find(entry.value.clone(), path)
}

/// A name may itself hold slashes, as issuers and namespaced claims do.
fn find(encoded_struct: Bytes, path: &str) -> Option<Kind> {
    Struct::decode(encoded_struct).ok()?.fields.into_iter().find_map(|field| {
        let rest = path.strip_prefix(str::from_utf8(&field.key).ok()?)?;
        match (rest.strip_prefix('/'), field.value?) {
            (Some(rest), Value { kind: Some(Kind::StructValue(inner)) }) => find(inner, rest),
            (_, value) => value.kind.filter(|_| rest.is_empty()),
        }
    })
}

fn text_of(scalar: Kind) -> Option<Vec<u8>> {
    match scalar {
        Kind::StringValue(text) => Some(text.into()),
        Kind::NumberValue(number) => Some(number.to_string().into()),
        Kind::BoolValue(flag) => Some(flag.to_string().into()),
        Kind::NullValue(_) | Kind::StructValue(_) | Kind::ListValue(_) => None,
    }
}
