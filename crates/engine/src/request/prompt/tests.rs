//! Tests what is reserved for a prompt.

use serde_json::{Value, json};

use super::Prompt;
use crate::{
    llm::{Api, ModelCall, TokenKind, estimate_tokens},
    request::LlmConfig,
};

const DEFAULT_MAX_TOKENS: u64 = 4096;

fn read_call(api: Api, body: &str) -> ModelCall {
    Prompt::read(body.as_bytes()).unwrap().to_call(api, &LlmConfig::default())
}

fn estimate(body: &Value) -> u64 {
    read_call(Api::ChatCompletions, &body.to_string()).reserved[TokenKind::Input]
}

fn estimate_part(part: &Value) -> u64 {
    let with_content = |content| estimate(&json!({ "messages": [{ "role": "user", "content": content }] }));
    with_content(json!([part])) - with_content(json!([]))
}

#[test]
fn the_most_that_a_request_can_generate_is_reserved() {
    use Api::{ChatCompletions, Completions, Embeddings, Messages, Responses};
    for (api, body, output) in [
        (ChatCompletions, "{}", DEFAULT_MAX_TOKENS),
        (ChatCompletions, "\u{feff} {\r\n\"max_tokens\" : 10, \"n\": 3}\n", 30),
        (ChatCompletions, r#"{"max_tokens":null,"max_completion_tokens":70,"n":null}"#, 70),
        (ChatCompletions, r#"{"max_tokens":5,"max_completion_tokens":70}"#, 70),
        (ChatCompletions, r#"{"max_tokens":"9000","n":2.0}"#, 18_000),
        (ChatCompletions, r#"{"max\u005ftokens":1e4}"#, 10_000),
        (ChatCompletions, r#"{"max_tokens":-1,"n":0}"#, DEFAULT_MAX_TOKENS),
        (ChatCompletions, r#"{"max_tokens":0}"#, DEFAULT_MAX_TOKENS),
        (ChatCompletions, r#"{"max_tokens":1e30,"n":1e30}"#, 10_u64.pow(15)),
        (ChatCompletions, r#"{"max_output_tokens":1}"#, DEFAULT_MAX_TOKENS),
        (Completions, r#"{"prompt":["a","b"],"max_tokens":10,"n":2,"best_of":4}"#, 80),
        (Completions, r#"{"prompt":[1,2,3],"max_tokens":10}"#, 10),
        (Responses, r#"{"max_output_tokens":20}"#, 20),
        (Responses, r#"{"max_tokens":1}"#, DEFAULT_MAX_TOKENS),
        (Messages, r#"{"max_tokens":20,"max_completion_tokens":50}"#, 50),
        (Embeddings, r#"{"input":"a","max_tokens":20}"#, 0),
    ] {
        assert_eq!(read_call(api, body).reserved[TokenKind::Output], output, "{body}");
    }
}

#[test]
fn a_body_that_servers_may_read_differently_is_refused() {
    for body in [
        "",
        "[]",
        "{} {}",
        r#"{"max_tokens":1,"max_tokens":null}"#,
        r#"{"max_tokens":1,"MAX_TOKENS":9999}"#,
        r#"{"Stream":true}"#,
        r#"{"stream_options":{"include_usage":true},"stream_options":null}"#,
    ] {
        assert!(Prompt::read(body.as_bytes()).is_none(), "{body}");
    }
}

#[test]
fn a_stream_without_usage_and_hidden_tokens_are_recognised() {
    for (body, omits_usage, has_hidden_tokens) in [
        (r#"{"stream":false}"#, false, false),
        (r#"{"stream":"yes"}"#, true, false),
        (r#"{"stream":true,"stream_options":{"include_usage":true}}"#, false, false),
        (r#"{"stream":true,"stream_options":{"include_usage":true,"include_usage":false}}"#, true, false),
        (r#"{"reasoning_effort":"low"}"#, false, true),
        (r#"{"reasoning_effort":"none","reasoning":{"effort":"none"},"thinking":{"type":"disabled"}}"#, false, false),
        (r#"{"thinking":{"type":"enabled","budget_tokens":1024}}"#, false, true),
        (r#"{"prompt":{"id":"pmpt_1"}}"#, false, true),
        (r#"{"background":true}"#, false, true),
        (r#"{"previous_response_id":null}"#, false, false),
        (r#"{"previous_response_id":"resp_1"}"#, false, true),
    ] {
        let call = read_call(Api::ChatCompletions, body);
        assert_eq!((call.omits_usage, call.has_hidden_tokens), (omits_usage, has_hidden_tokens), "{body}");
    }
}

#[test]
fn input_that_the_provider_adds_is_reserved() {
    let part = |part| json!({ "messages": [{ "role": "user", "content": [part] }] });
    let tool = |kind| json!({ "tools": [{ "name": "own" }, { "type": kind }] });
    for (body, has_hidden_input) in [
        (json!({ "previous_response_id": "resp_1" }), true),
        (json!({ "conversation": { "id": "conv_1" } }), true),
        (json!({ "prompt": { "id": "pmpt_1" } }), true),
        (json!({ "previous_response_id": null, "background": true, "web_search_options": null }), false),
        (json!({ "input": [{ "type": "item_reference", "id": "msg_1" }] }), true),
        (json!({ "input": [{ "id": "msg_1", "type": null }] }), true),
        (json!({ "input": [{ "id": "msg_1", "role": "user" }, { "id": "fc_1", "type": "function_call" }] }), false),
        (part(json!({ "type": "input_file", "file_url": "https://example.com/a.pdf" })), true),
        (part(json!({ "type": "file", "file": { "file_id": "file_1" } })), true),
        (part(json!({ "type": "document", "source": { "type": "file", "file_id": "file_1" } })), true),
        (part(json!({ "type": "file", "file": { "file_data": "QUJD", "file_id": null } })), false),
        (part(json!({ "type": "input_image", "file_id": "file_1" })), false),
        (part(json!({ "type": "image", "source": { "type": "url", "url": "https://example.com/a.png" } })), false),
        (part(json!({ "type": "tool_use", "id": "toolu_1", "input": { "id": 1, "file_id": "own" } })), false),
        (json!({ "web_search_options": {} }), true),
        (json!({ "mcp_servers": [{ "type": "url" }] }), true),
        (tool("web_search_20250305"), true),
        (tool("a_later_tool"), true),
        (json!({ "tools": [{ "type": "shell", "environment": { "type": "container_auto" } }] }), true),
        (json!({ "tools": [{ "type": "shell", "environment": { "type": "local" } }] }), false),
        (tool("function"), false),
        (tool("bash_20250124"), false),
    ] {
        assert_eq!(estimate(&body) >= 8192, has_hidden_input, "{body}");
    }
}

#[test]
fn an_attachment_is_not_estimated_as_text() {
    let data = "QUJD".repeat(200_000);
    let image = json!({ "type": "image", "source": { "data": data, "media_type": "image/png", "type": "base64" } });
    for part in [
        json!({ "type": "image_url", "image_url": { "url": format!("data:image/png;base64,{data}") } }),
        json!({ "type": "input_image", "image_url": "https://example.com/a.png" }),
        json!({ "result": data, "type": "image_generation_call" }),
        json!({ "type": "tool_result", "content": [image] }),
        image,
    ] {
        assert_eq!(estimate_part(&part), 1600);
    }
    assert_eq!(estimate_part(&json!({ "type": "input_audio", "input_audio": { "data": data } })), 2000);
}

#[test]
fn text_counts_wherever_it_is() {
    let text = "The quick brown fox jumps over the lazy dog. ".repeat(500);
    let tokens = estimate_tokens(text.as_bytes());
    let nested = (0..40).fold(json!(text), |inner, _| json!({ "content": inner }));
    for part in [
        json!({ "type": "text", "text": text }),
        json!({ "type": "image_url", "text": text }),
        json!({ "type": "document", "source": { "type": "text", "media_type": "text/plain", "data": text } }),
        json!({ "type": "tool_use", "input": { "image_url": text } }),
        json!({ "type": "tool_use", "input": { &text: 1 } }),
        json!({ "type": "program_output", "result": text }),
        nested,
    ] {
        assert!((tokens..tokens + 150).contains(&estimate_part(&part)));
    }
    for field in ["system", "instructions", "input", "prompt", "tools", "a_later_field"] {
        assert_eq!(estimate(&json!({ field: text })), tokens, "{field}");
    }
    assert_eq!(estimate(&json!({ "input": [[1, 20_000], [3]] })), 3);
}

#[test]
fn escapes_do_not_change_the_estimate() {
    let input = |text| read_call(Api::Embeddings, &format!(r#"{{"input":"{text}"}}"#)).reserved[TokenKind::Input];
    assert_eq!(input(r"\u4f60\u597d"), input("你好"));
    assert!(input(r"half a pair: \ud83d") > input("half a pair:"));
}
