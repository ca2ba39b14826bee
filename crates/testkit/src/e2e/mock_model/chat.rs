//! Builds the replies of OpenAI's chat completions API.

use serde_json::Value;

use super::{
    TOKEN_TEXT,
    errors::openai_error,
    json::{EMPTY_ARRAY, NULL, Object, object},
    options::{ParsedOptions, TokenCounts},
    reply::{CREATED_AT, EventStream, unnamed_event},
};

pub fn whole(request: &Value, options: &ParsedOptions) -> Object {
    let text = TOKEN_TEXT.repeat(options.tokens.visible);
    let message = object! { "role": "assistant", "content": text, "refusal": NULL, "annotations": EMPTY_ARRAY };
    let choice = object! { "index": 0, "message": message, "logprobs": NULL, "finish_reason": "stop" };
    let mut body = completion(request, "chat.completion", &[choice]);
    if !options.omit_usage {
        body.extend(object! { "usage": usage(&options.tokens) });
    }
    body
}

pub fn stream(request: &Value, options: &ParsedOptions) -> EventStream {
    let has_usage = request["stream_options"]["include_usage"] == true && !options.omit_usage;
    let chunk = |choices: &[Object], usage: Option<Object>| {
        let mut chunk = completion(request, "chat.completion.chunk", choices);
        if has_usage {
            chunk.extend(object! { "usage": usage });
        }
        if request["stream_options"]["include_obfuscation"] != false {
            chunk.extend(object! { "obfuscation": "x7Kq" });
        }
        unnamed_event(&chunk)
    };
    let delta = |delta: Object, finish_reason: Option<&str>| {
        chunk(&[object! { "index": 0, "delta": delta, "logprobs": NULL, "finish_reason": finish_reason }], None)
    };
    let mut closing = Vec::new();
    if options.error_after.is_some() {
        closing.push(unnamed_event(&object! { "error": openai_error(500) }));
    } else {
        closing.push(delta(Object::new(), Some("stop")));
        closing.extend(has_usage.then(|| chunk(&[], Some(usage(&options.tokens)))));
        closing.push("data: [DONE]\n\n".into());
    }
    EventStream {
        opening: vec![delta(object! { "role": "assistant", "content": "", "refusal": NULL }, None)],
        tokens: vec![delta(object! { "content": TOKEN_TEXT }, None); options.streamed_tokens()],
        closing,
    }
}

fn completion(request: &Value, kind: &str, choices: &[Object]) -> Object {
    object! {
        "id": "chatcmpl-mock",
        "object": kind,
        "created": CREATED_AT,
        "model": request["model"],
        "service_tier": "default",
        "system_fingerprint": "fp_mock",
        "choices": choices,
    }
}

fn usage(tokens: &TokenCounts) -> Object {
    object! {
        "prompt_tokens": tokens.input,
        "completion_tokens": tokens.output(),
        "total_tokens": tokens.input + tokens.output(),
        "prompt_tokens_details": object! {
            "cached_tokens": tokens.cached,
            "cache_write_tokens": tokens.cache_write,
            "audio_tokens": 0,
        },
        "completion_tokens_details": object! {
            "reasoning_tokens": tokens.reasoning,
            "audio_tokens": 0,
            "accepted_prediction_tokens": 0,
            "rejected_prediction_tokens": 0,
        },
    }
}
