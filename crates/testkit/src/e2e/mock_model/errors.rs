//! Builds the error bodies of the two vendors.

use super::{
    json::{NULL, Object, object},
    reply::Reply,
};

pub const ERROR_MESSAGE: &str = "The mock model failed.";

#[derive(Clone, Copy)]
pub enum Vendor {
    OpenAi,
    Anthropic,
}

pub fn reply(vendor: Vendor, status: u16) -> Reply {
    let body = match vendor {
        Vendor::OpenAi => object! { "error": openai_error(status) },
        Vendor::Anthropic => object! { "type": "error", "error": anthropic_error(status), "request_id": "req_mock" },
    };
    Reply::Whole { status, body }
}

pub fn openai_error(status: u16) -> Object {
    let (kind, code) = match status {
        401 => ("invalid_request_error", Some("invalid_api_key")),
        429 => ("tokens", Some("rate_limit_exceeded")),
        500.. => ("server_error", None),
        _ => ("invalid_request_error", None),
    };
    object! { "message": ERROR_MESSAGE, "type": kind, "param": NULL, "code": code }
}

pub fn anthropic_error(status: u16) -> Object {
    let kind = match status {
        401 => "authentication_error",
        402 => "billing_error",
        403 => "permission_error",
        404 => "not_found_error",
        413 => "request_too_large",
        429 => "rate_limit_error",
        504 => "timeout_error",
        529 => "overloaded_error",
        500.. => "api_error",
        _ => "invalid_request_error",
    };
    object! { "type": kind, "message": ERROR_MESSAGE }
}
