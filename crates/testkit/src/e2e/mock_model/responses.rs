//! Builds the replies of OpenAI's responses API.

use serde_json::Value;

use super::{
    TOKEN_TEXT,
    errors::ERROR_MESSAGE,
    json::{EMPTY_ARRAY, NULL, Object, merge, object},
    options::{ParsedOptions, TokenCounts},
    reply::{CREATED_AT, EventStream, named_event},
};

const MESSAGE_ID: &str = "msg_mock";

pub fn whole(request: &Value, options: &ParsedOptions) -> Object {
    let tokens = &options.tokens;
    let message = message_item("completed", &[text_part(tokens.visible)]);
    let output: Vec<_> = reasoning_item(tokens).into_iter().chain([message]).collect();
    let usage = (!options.omit_usage).then(|| usage(tokens));
    merge(unfinished_response(request), object! { "status": "completed", "output": output, "usage": usage })
}

pub fn stream(request: &Value, options: &ParsedOptions) -> EventStream {
    let mut sequence_numbers = 0_u64..;
    let mut event =
        |name, fields| named_event(name, merge(object! { "sequence_number": sequence_numbers.next() }, fields));
    let reasoning = reasoning_item(&options.tokens);
    let output_index = usize::from(reasoning.is_some());
    let item = |item: Object| object! { "output_index": output_index, "item": item };
    let in_part =
        |fields| merge(object! { "item_id": MESSAGE_ID, "output_index": output_index, "content_index": 0 }, fields);

    let mut opening = vec![
        event("response.created", object! { "response": unfinished_response(request) }),
        event("response.in_progress", object! { "response": unfinished_response(request) }),
    ];
    if let Some(reasoning) = reasoning {
        opening.push(event("response.output_item.added", object! { "output_index": 0, "item": reasoning }));
        opening.push(event("response.output_item.done", object! { "output_index": 0, "item": reasoning }));
    }
    opening.push(event("response.output_item.added", item(message_item("in_progress", &[]))));
    opening.push(event("response.content_part.added", in_part(object! { "part": text_part(0) })));

    let count = options.streamed_tokens();
    let delta = in_part(object! { "delta": TOKEN_TEXT, "logprobs": EMPTY_ARRAY });
    let tokens = (0..count).map(|_| event("response.output_text.delta", delta.clone())).collect();

    let closing = if options.error_after.is_some() {
        let error = object! { "code": "server_error", "message": ERROR_MESSAGE };
        let failed = merge(unfinished_response(request), object! { "status": "failed", "error": error });
        vec![
            event("error", merge(error, object! { "param": NULL })),
            event("response.failed", object! { "response": failed }),
        ]
    } else {
        let text = object! { "text": TOKEN_TEXT.repeat(count), "logprobs": EMPTY_ARRAY };
        vec![
            event("response.output_text.done", in_part(text)),
            event("response.content_part.done", in_part(object! { "part": text_part(count) })),
            event("response.output_item.done", item(message_item("completed", &[text_part(count)]))),
            event("response.completed", object! { "response": whole(request, options) }),
        ]
    };
    EventStream { opening, tokens, closing }
}

fn unfinished_response(request: &Value) -> Object {
    object! {
        "id": "resp_mock",
        "object": "response",
        "created_at": CREATED_AT,
        "status": "in_progress",
        "error": NULL,
        "incomplete_details": NULL,
        "instructions": request["instructions"],
        "max_output_tokens": request["max_output_tokens"],
        "model": request["model"],
        "output": EMPTY_ARRAY,
        "parallel_tool_calls": true,
        "previous_response_id": NULL,
        "reasoning": object! { "effort": NULL, "summary": NULL },
        "temperature": 1.0,
        "text": object! { "format": object! { "type": "text" } },
        "tool_choice": "auto",
        "tools": EMPTY_ARRAY,
        "top_p": 1.0,
        "truncation": "disabled",
        "usage": NULL,
        "metadata": Object::new(),
    }
}

fn reasoning_item(tokens: &TokenCounts) -> Option<Object> {
    (tokens.reasoning > 0).then(|| object! { "id": "rs_mock", "type": "reasoning", "summary": EMPTY_ARRAY })
}

fn message_item(status: &str, content: &[Object]) -> Object {
    object! { "id": MESSAGE_ID, "type": "message", "status": status, "content": content, "role": "assistant" }
}

fn text_part(tokens: usize) -> Object {
    let text = TOKEN_TEXT.repeat(tokens);
    object! { "type": "output_text", "annotations": EMPTY_ARRAY, "logprobs": EMPTY_ARRAY, "text": text }
}

fn usage(tokens: &TokenCounts) -> Object {
    object! {
        "input_tokens": tokens.input,
        "input_tokens_details": object! { "cached_tokens": tokens.cached, "cache_write_tokens": tokens.cache_write },
        "output_tokens": tokens.output(),
        "output_tokens_details": object! { "reasoning_tokens": tokens.reasoning },
        "total_tokens": tokens.input + tokens.output(),
    }
}
