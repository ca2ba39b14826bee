//! Compiles `proto/` twice: unchanged for gRPC reflection, and with strings as raw bytes for the Rust types.
//!
//! Envoy copies a client's bytes into protobuf `string` fields unchecked. A decoder that insists on
//! UTF-8 fails the whole call, and Envoy then lets the request through. The wire format of `string`
//! and `bytes` is the same, so the Rust types for Envoy's messages hold bytes throughout.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;
use prost_types::{DescriptorProto, field_descriptor_proto::Type};

const PROTO_FILES: &[&str] = &[
    "envoy/service/accesslog/v3/als.proto",
    "envoy/service/auth/v3/external_auth.proto",
    "envoy/service/discovery/v3/discovery.proto",
    "envoy/service/ext_proc/v3/external_processor.proto",
    "envoy/service/ratelimit/v3/rls.proto",
    "ratelimit/config/ratelimit/v3/rls_conf.proto",
    "tidegate/v1/tidegate.proto",
];

/// Fields of these message types stay encoded, and are decoded one at a time when they are needed. Deeply nested JWT
/// claims then cannot exceed the decoder's recursion limit, and one malformed access log entry cannot end its stream.
const LAZILY_DECODED_TYPES: &[&str] = &[
    ".google.protobuf.Struct",
    ".envoy.data.accesslog.v3.HTTPAccessLogEntry",
    ".envoy.data.accesslog.v3.TCPAccessLogEntry",
];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);

    let mut descriptors = protox::compile(PROTO_FILES, ["proto"])?;
    fs::write(out_dir.join("reflection.bin"), descriptors.encode_to_vec())?;

    for file in &mut descriptors.file {
        // Source comments are dropped, because the code generator would look for them on map entries, which have none.
        file.source_code_info = None;
        if !file.package().starts_with("tidegate.") {
            file.message_type.iter_mut().for_each(replace_strings_with_bytes);
        }
    }
    tonic_prost_build::configure()
        .build_client(false)
        .build_transport(false)
        .compile_well_known_types(true)
        .bytes(".")
        .codec_path("crate::frontend::codec::SmallMessageCodec")
        .include_file("proto.rs")
        .compile_fds(descriptors)?;
    Ok(())
}

/// Changes the string fields of `message` to bytes, and its maps to lists of entries. The wire format is the same.
fn replace_strings_with_bytes(message: &mut DescriptorProto) {
    message.options = None;
    for field in &mut message.field {
        if field.r#type() == Type::String || LAZILY_DECODED_TYPES.contains(&field.type_name()) {
            field.set_type(Type::Bytes);
            field.type_name = None;
        }
    }
    message.nested_type.iter_mut().for_each(replace_strings_with_bytes);
}
