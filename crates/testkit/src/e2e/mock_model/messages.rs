//! Builds the replies of Anthropic's messages API.

use serde_json::Value;

use super::{
    TOKEN_TEXT,
    errors::anthropic_error,
    json::{NULL, Object, merge, object},
    options::{ParsedOptions, TokenCounts},
    reply::{EventStream, named_event},
};

const THINKING_SIGNATURE: &str = "bW9jayBzaWduYXR1cmU=";
/// `message_start` reports this much output before there is any, and `message_delta` replaces the count.
const PROVISIONAL_OUTPUT_TOKENS: usize = 1;

pub fn whole(request: &Value, options: &ParsedOptions) -> Object {
    let tokens = &options.tokens;
    let thinking = (tokens.reasoning > 0).then(|| thinking_block(THINKING_SIGNATURE));
    let content: Vec<_> = thinking.into_iter().chain([text_block(tokens.visible)]).collect();
    merge(message(request, &content, Some("end_turn")), usage_field(options, &final_usage(tokens)))
}

pub fn stream(request: &Value, options: &ParsedOptions) -> EventStream {
    let tokens = &options.tokens;
    let provisional_usage = usage_field(options, &usage(tokens, PROVISIONAL_OUTPUT_TOKENS));
    let empty_message = merge(message(request, &[], None), provisional_usage);
    let mut opening = vec![named_event("message_start", object! { "message": empty_message })];
    if tokens.reasoning > 0 {
        let signature = object! { "type": "signature_delta", "signature": THINKING_SIGNATURE };
        opening.extend([block_start(0, &thinking_block("")), block_delta(0, &signature), block_stop(0)]);
    }
    let text_index = usize::from(tokens.reasoning > 0);
    opening.extend([block_start(text_index, &text_block(0)), named_event("ping", Object::new())]);

    let closing = if options.error_after.is_some() {
        vec![named_event("error", object! { "error": anthropic_error(529) })]
    } else {
        let delta = object! { "delta": object! { "stop_reason": "end_turn", "stop_sequence": NULL } };
        vec![
            block_stop(text_index),
            named_event("message_delta", merge(delta, usage_field(options, &final_usage(tokens)))),
            named_event("message_stop", Object::new()),
        ]
    };
    let token = block_delta(text_index, &object! { "type": "text_delta", "text": TOKEN_TEXT });
    EventStream { opening, tokens: vec![token; options.streamed_tokens()], closing }
}

fn message(request: &Value, content: &[Object], stop_reason: Option<&str>) -> Object {
    object! {
        "id": "msg_mock",
        "type": "message",
        "role": "assistant",
        "model": request["model"],
        "content": content,
        "stop_reason": stop_reason,
        "stop_sequence": NULL,
    }
}

fn text_block(tokens: usize) -> Object {
    object! { "type": "text", "text": TOKEN_TEXT.repeat(tokens) }
}

/// The block has no text, so only the usage tells how many tokens the thinking took.
fn thinking_block(signature: &str) -> Object {
    object! { "type": "thinking", "thinking": "", "signature": signature }
}

fn block_start(index: usize, block: &Object) -> String {
    named_event("content_block_start", object! { "index": index, "content_block": block })
}

fn block_delta(index: usize, delta: &Object) -> String {
    named_event("content_block_delta", object! { "index": index, "delta": delta })
}

fn block_stop(index: usize) -> String {
    named_event("content_block_stop", object! { "index": index })
}

fn usage_field(options: &ParsedOptions, usage: &Object) -> Object {
    if options.omit_usage {
        Object::new()
    } else {
        object! { "usage": usage }
    }
}

fn final_usage(tokens: &TokenCounts) -> Object {
    let details = object! { "output_tokens_details": object! { "thinking_tokens": tokens.reasoning } };
    merge(usage(tokens, tokens.output()), details)
}

/// Anthropic's `input_tokens` leaves out what is read from or written to the cache.
fn usage(tokens: &TokenCounts, output_tokens: usize) -> Object {
    object! {
        "input_tokens": tokens.input - tokens.cached - tokens.cache_write,
        "cache_creation_input_tokens": tokens.cache_write,
        "cache_read_input_tokens": tokens.cached,
        "output_tokens": output_tokens,
    }
}
