//! Chooses the API that answers a request.

use serde_json::Value;

use super::{
    CHAT_PATH, EMBEDDINGS_PATH, MESSAGES_PATH, MODELS_PATH, RESPONSES_PATH, chat, embeddings,
    errors::{self, Vendor},
    messages, models,
    options::ParsedOptions,
    reply::Reply,
    responses,
};
use crate::e2e::http::HttpMessage;

pub fn reply_to(request: &HttpMessage, options: &ParsedOptions) -> Reply {
    let vendor = vendor_of(request);
    if let Some(status) = options.error_status {
        return errors::reply(vendor, status);
    }
    match method_and_path(request) {
        ("GET", MODELS_PATH) => Reply::ok(models::list(vendor)),
        ("POST", path) => match serde_json::from_slice::<Value>(&request.body) {
            Ok(body) if body["model"].is_string() => {
                call_model(path, &body, options).unwrap_or_else(|| errors::reply(vendor, 404))
            }
            _ => errors::reply(vendor, 400),
        },
        _ => errors::reply(vendor, 404),
    }
}

pub fn vendor_of(request: &HttpMessage) -> Vendor {
    let is_anthropic = method_and_path(request).1 == MESSAGES_PATH || request.header("anthropic-version").is_some();
    if is_anthropic { Vendor::Anthropic } else { Vendor::OpenAi }
}

fn method_and_path(request: &HttpMessage) -> (&str, &str) {
    let mut parts = request.first_line.split([' ', '?']);
    (parts.next().unwrap(), parts.next().unwrap())
}

fn call_model(path: &str, body: &Value, options: &ParsedOptions) -> Option<Reply> {
    Some(match (path, body["stream"] == true) {
        (CHAT_PATH, false) => Reply::ok(chat::whole(body, options)),
        (CHAT_PATH, true) => Reply::Stream(chat::stream(body, options)),
        (RESPONSES_PATH, false) => Reply::ok(responses::whole(body, options)),
        (RESPONSES_PATH, true) => Reply::Stream(responses::stream(body, options)),
        (MESSAGES_PATH, false) => Reply::ok(messages::whole(body, options)),
        (MESSAGES_PATH, true) => Reply::Stream(messages::stream(body, options)),
        (EMBEDDINGS_PATH, _) => Reply::ok(embeddings::whole(body, options)),
        _ => return None,
    })
}
