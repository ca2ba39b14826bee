//! Tests that every API's usage is read, and that clients get the responses that they asked for.

use std::io::Read;

use flate2::read::GzDecoder;
use serde_json::json;
use tidegate_testkit::{
    e2e::{
        http::RequestBuilder,
        mock_model::{
            CHAT_PATH, Compression, EMBEDDINGS_PATH, MESSAGES_PATH, MODELS_PATH, MockModel, RESPONSES_PATH,
            ReplyOptions,
        },
        response_stream::ResponseStream,
        tidegate::TidegateProcess,
    },
    redis::RedisServer,
};

use super::{Gateway, POLICY, prompt, start_envoy, used, with_key};

fn reply() -> ReplyOptions {
    ReplyOptions::new().input_tokens(300).cached_tokens(100).output_tokens(20)
}

#[test]
fn every_format_is_settled_and_reaches_the_client_unchanged() {
    let gateway = Gateway::start();
    let replies = [
        reply(),
        reply().chunk_bytes(7).crlf(),
        reply().compress(Compression::Gzip).chunk_bytes(11),
        reply().compress(Compression::Deflate),
    ];
    for (index, reply) in replies.iter().enumerate() {
        for path in [CHAT_PATH, RESPONSES_PATH, MESSAGES_PATH] {
            for is_stream in [false, true] {
                let (key, mut body) = (format!("{index}{path}{is_stream}"), prompt(path, 1000, is_stream));
                if is_stream && path == CHAT_PATH {
                    body["stream_options"] = json!({ "include_usage": true });
                }
                let direct = ResponseStream::open(reply.post(gateway.model.port, path, &body)).finish();
                let proxied = ResponseStream::open(gateway.post(&key, path, &body, reply)).finish();
                assert!(proxied.status() == 200 && proxied.body == direct.body, "{key}");
                gateway.await_tokens(&key, 320);
                assert_eq!(used(&gateway.tidegate, &key)[1], json!(0.000_93), "{key}");
            }
        }
    }
    let series = |kind| format!(r#"tidegate_llm_tokens_total{{domain="llm",model="big-*",kind="{kind}"}}"#);
    let tokens = ["input", "cached_input", "output"].map(|kind| gateway.tidegate.metric(&series(kind)).unwrap());
    assert_eq!(tokens, [24 * 200, 24 * 100, 24 * 20]);
    assert_eq!(gateway.tidegate.metric(r#"tidegate_llm_spend_total{domain="llm",model="big-*"}"#), Some(24 * 930));
}

#[test]
fn a_client_that_did_not_ask_for_usage_pays_and_does_not_see_it() {
    let gateway = Gateway::start();
    let body = prompt(CHAT_PATH, 1000, true);
    for (key, reply) in
        [("plain", reply()), ("split", reply().chunk_bytes(5).crlf()), ("gzip", reply().compress(Compression::Gzip))]
    {
        let direct = ResponseStream::open(reply.post(gateway.model.port, CHAT_PATH, &body)).finish();
        let mut expected = direct.body;
        if key == "gzip" {
            GzDecoder::new(&std::mem::take(&mut expected)[..]).read_to_end(&mut expected).unwrap();
        }
        let proxied = ResponseStream::open(gateway.post(key, CHAT_PATH, &body, &reply)).finish();
        assert_eq!(
            (proxied.body_text().as_bytes(), proxied.header("content-encoding")),
            (&expected[..], None),
            "{key}"
        );
        gateway.await_tokens(key, 320);
    }

    let chunked = reply().apply(RequestBuilder::new(gateway.envoy.port, "POST", CHAT_PATH));
    let chunked = with_key(chunked, "chunked").header("accept-encoding", "br, gzip").chunked_body(body.to_string(), 9);
    assert!(!ResponseStream::open(chunked).finish().body_text().contains("usage"));
    gateway.await_tokens("chunked", 320);
    assert_eq!(gateway.model.received().last().unwrap().header("accept-encoding"), Some("identity"));
}

#[test]
fn embeddings_reserve_no_output_and_listing_models_is_free() {
    let gateway = Gateway::start();
    let reply = ReplyOptions::new().input_tokens(3).pause_before_headers();
    let embedding =
        ResponseStream::open(gateway.post("a", EMBEDDINGS_PATH, &prompt(EMBEDDINGS_PATH, 0, false), &reply));
    gateway.model.await_paused(1);
    gateway.await_tokens("a", 1);
    gateway.model.release();
    assert_eq!(embedding.finish().status(), 200);
    gateway.await_tokens("a", 3);

    assert_eq!(ResponseStream::open(with_key(gateway.envoy.get(MODELS_PATH), "a")).finish().status(), 200);
    assert_eq!(used(&gateway.tidegate, "a")[0], 3);
}

#[test]
fn no_prompt_or_completion_is_logged_or_stored() {
    let (redis, model) = (RedisServer::start(), MockModel::start());
    let flags = ["--store", &redis.url(), "--store-timeout", "30s", "--log-level", "debug"];
    let tidegate = TidegateProcess::start_with_cli_flags(POLICY, &flags);
    let gateway = Gateway { envoy: start_envoy(&tidegate, &model, &[]), tidegate, redis, model };
    let _open = gateway.open_paused_stream("a", 3, reply());
    for max_tokens in [10, 1_000_000] {
        ResponseStream::open(gateway.post("a", CHAT_PATH, &prompt(CHAT_PATH, max_tokens, true), &reply())).finish();
    }
    let keys = gateway.redis.keys();
    let dumps = keys.iter().filter_map(|key| gateway.redis.query::<Option<Vec<u8>>>(&["DUMP", key]));
    let stored: String = dumps.map(|dump| String::from_utf8_lossy(&dump).into_owned()).collect();
    let seen = [stored, keys.concat(), gateway.tidegate.metrics(), gateway.tidegate.process.output()].concat();
    assert!(seen.contains("ticket") && !seen.contains("Hello") && !seen.contains(" word"));
}
