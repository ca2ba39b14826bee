//! Tests limits on a language model's tokens and money, through real proxies and against a mock of the model's server.

mod any_policy;
mod failures;
mod formats;
mod other_frontends;
mod refusals;
mod settlement;
mod size;

use serde_json::{Value, json};
use tidegate_testkit::{
    e2e::{
        http::RequestBuilder,
        mock_model::{CHAT_PATH, MockModel, ReplyOptions, TOKEN_TEXT},
        proxy::ProxyProcess,
        response_stream::ResponseStream,
        tidegate::TidegateProcess,
    },
    process::{eventually, repository_root},
    redis::RedisServer,
};

const ENVOY_CONFIG_PATH: &str = "envoy/llm.yaml";
const POLICY: &str = r#"
domain: llm
attributes:
  key: { header: [authorization, x-api-key], type: secret }
  model: { body: model }
llm: { path: /v1/*, default_max_tokens: 4096 }
rules:
  - name: tokens
    key: [key]
    limits: [{ sliding: 10k/hour, cost: { tokens: total } }]
  - name: spend
    key: [key]
    limits:
      - budget: 50/day
        cost: { by: model, per: 1M, prices: { "big-*": { input: 3, cached_input: 0.3, output: 15 } } }
"#;
/// This is the estimate for the prompt of [`prompt`].
const PROMPT_TOKENS: u64 = 8;

/// Holds Envoy, Tidegate, Redis and the model's server.
struct Gateway {
    envoy: ProxyProcess,
    tidegate: TidegateProcess,
    redis: RedisServer,
    model: MockModel,
}

impl Gateway {
    fn start() -> Self {
        Self::with_policy(POLICY)
    }

    fn with_policy(policy: &str) -> Self {
        let (redis, model) = (RedisServer::start(), MockModel::start());
        let tidegate = TidegateProcess::on_redis(policy, &redis);
        Self { envoy: start_envoy(&tidegate, &model, &[]), tidegate, redis, model }
    }

    fn post(&self, key: &str, path: &str, body: &Value, reply: &ReplyOptions) -> RequestBuilder {
        with_key(reply.post(self.envoy.port, path, body), key)
    }

    /// Opens a chat stream that reserves 1,000 tokens of output, and reads it until it pauses after `tokens`.
    fn open_paused_stream(&self, key: &str, tokens: usize, reply: ReplyOptions) -> ResponseStream {
        let reply = reply.output_tokens(100).pause_after(tokens);
        let mut stream = ResponseStream::open(self.post(key, CHAT_PATH, &prompt(CHAT_PATH, 1000, true), &reply));
        stream.read_until_count(TOKEN_TEXT, tokens);
        stream
    }

    #[track_caller]
    fn await_tokens(&self, key: &str, tokens: u64) {
        await_tokens(&self.tidegate, key, tokens);
    }
}

fn start_envoy(tidegate: &TidegateProcess, model: &MockModel, edits: &[(&str, &str)]) -> ProxyProcess {
    ProxyProcess::start_in(repository_root(), ENVOY_CONFIG_PATH, tidegate, model.port, edits)
}

fn with_key(request: RequestBuilder, key: &str) -> RequestBuilder {
    request.header("authorization", format!("Bearer {key}"))
}

/// Returns a request's body for the API at `path`.
fn prompt(path: &str, max_tokens: u64, is_stream: bool) -> Value {
    let messages = json!([{ "role": "user", "content": "Hello" }]);
    match path.rsplit('/').next().unwrap() {
        "responses" => {
            json!({ "model": "big-1", "input": messages, "max_output_tokens": max_tokens, "stream": is_stream })
        }
        "embeddings" => json!({ "model": "big-1", "input": "Hello" }),
        _ => json!({ "model": "big-1", "messages": messages, "max_tokens": max_tokens, "stream": is_stream }),
    }
}

/// Returns what a key has used of each limit.
fn used(tidegate: &TidegateProcess, key: &str) -> Vec<Value> {
    let attributes = json!({ "key": key, "model": "big-1", "llm.max_output_tokens": 0 });
    let response = tidegate.post_check(&json!({ "domain": "llm", "attributes": attributes, "dry_run": true })).json();
    response["limits"].as_array().unwrap().iter().map(|limit| limit["used"].clone()).collect()
}

#[track_caller]
fn await_tokens(tidegate: &TidegateProcess, key: &str, tokens: u64) {
    let mut latest = Value::Null;
    eventually(&format!("{key} has used {tokens} tokens"), || {
        let now = used(tidegate, key).swap_remove(0);
        if std::mem::replace(&mut latest, now) != latest {
            println!("{key} has used {latest}");
        }
        latest == tokens
    });
}
