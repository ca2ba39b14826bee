//! Tests large prompts and responses, and the memory that they take.

use std::io::Write;

use serde_json::{Value, json};
use tidegate_testkit::e2e::{
    http::RequestBuilder,
    mock_model::{CHAT_PATH, MODELS_PATH, RESPONSES_PATH, ReplyOptions, TOKEN_TEXT},
    response_stream::{BodyEnd, ResponseStream},
};

use super::{Gateway, PROMPT_TOKENS, prompt, with_key};

pub const MAX_PROMPT_BYTES: usize = 32 << 20;

/// Returns a streamed chat request of exactly this size, which is nearly all one image.
pub fn image_prompt(bytes: usize) -> Value {
    let with_image = |url: String| {
        let content =
            json!([{ "type": "image_url", "image_url": { "url": url } }, { "type": "text", "text": "Hello" }]);
        let mut body = prompt(CHAT_PATH, 100, true);
        body["messages"][0]["content"] = content;
        body
    };
    with_image("A".repeat(bytes - with_image(String::new()).to_string().len()))
}

fn anonymous_memory(gateway: &Gateway) -> u64 {
    let process = procfs::process::Process::new(gateway.tidegate.process.id().cast_signed()).unwrap();
    process.status().unwrap().rssanon.unwrap() << 10
}

#[test]
fn a_prompt_of_32_mib_is_read_and_a_larger_one_gets_413() {
    let gateway = Gateway::start();
    let reply = ReplyOptions::new().pause_after(1);
    let mut stream = ResponseStream::open(gateway.post("a", CHAT_PATH, &image_prompt(MAX_PROMPT_BYTES), &reply));
    stream.read_until(TOKEN_TEXT);
    gateway.await_tokens("a", PROMPT_TOKENS + 1600 + 100);
    assert_eq!(gateway.model.received()[0].json()["stream_options"]["include_usage"], true);

    let request = || with_key(RequestBuilder::new(gateway.envoy.port, "POST", CHAT_PATH), "a");
    let declared =
        ResponseStream::open(request().header("content-length", (MAX_PROMPT_BYTES + 1).to_string())).finish();
    assert_eq!((declared.status(), &declared.json()["error"]["code"]), (413, &json!("request_too_large")));
    let chunked = request().chunked_body(image_prompt(MAX_PROMPT_BYTES + 1).to_string(), 1 << 20);
    assert_eq!(ResponseStream::open(chunked).finish().json(), declared.json());
    assert_eq!(gateway.model.received().len(), 1);
}

#[test]
fn a_prompt_reaches_the_server_whole_however_it_arrives() {
    let gateway = Gateway::start();
    for length in [500, 64 << 10, (64 << 10) + 1] {
        let (mut body, key) = (image_prompt(length), length.to_string());
        let request = with_key(RequestBuilder::new(gateway.envoy.port, "POST", CHAT_PATH), &key);
        let mut connection = request.header("content-length", length.to_string()).send_without_waiting();
        for piece in body.to_string().as_bytes().chunks(length / 4) {
            connection.write_all(piece).unwrap();
            // Envoy has read this piece by the time that it has answered another request.
            ResponseStream::open(gateway.envoy.get(MODELS_PATH)).finish();
        }
        gateway.await_tokens(&key, 15);
        body["stream_options"] = json!({ "include_usage": true });
        let received = gateway.model.received().into_iter().rfind(|request| !request.body.is_empty()).unwrap();
        assert_eq!(received.json(), body);
        assert_eq!(received.header("content-length"), Some(&*received.body.len().to_string()));
    }
}

#[test]
fn open_streams_do_not_keep_their_prompts() {
    const PROMPT_BYTES: usize = 16 << 20;
    let (gateway, body, reply) = (Gateway::start(), image_prompt(PROMPT_BYTES), ReplyOptions::new().pause_after(1));
    let open = |key: usize| {
        let mut stream = ResponseStream::open(gateway.post(&key.to_string(), CHAT_PATH, &body, &reply));
        stream.read_until(TOKEN_TEXT);
        stream
    };
    // Together these prompts are larger than the memory for all bodies.
    let streams: Vec<_> = (0..12).map(open).collect();
    assert!(anonymous_memory(&gateway) < (streams.len() * PROMPT_BYTES) as u64);
}

#[test]
fn long_responses_pass_whole() {
    let gateway = Gateway::start();
    let reply = ReplyOptions::new().output_tokens(20_000);
    for (key, path, is_stream) in
        [("chat", CHAT_PATH, true), ("events", RESPONSES_PATH, true), ("whole", CHAT_PATH, false)]
    {
        let body = prompt(path, 100, is_stream);
        let mut stream = ResponseStream::open(gateway.post(key, path, &body, &reply));
        assert_eq!(stream.read_to_end(), BodyEnd::Complete);
        assert!(
            stream.received().body == ResponseStream::open(reply.post(gateway.model.port, path, &body)).finish().body
        );
        gateway.await_tokens(key, 20_010);
    }
}
