//! Measures, through Envoy, the time that Tidegate adds to a language model's stream, and the memory that open streams
//! take.
//!
//!     cargo bench --bench llm

#![allow(clippy::unwrap_used, reason = "a benchmark stops at any failure")]
#![allow(clippy::cast_precision_loss, reason = "counts are far below 2^52")]

use std::time::{Duration, Instant};

use serde_json::json;
use tidegate_testkit::{
    e2e::{
        http::RequestBuilder,
        mock_model::{CHAT_PATH, MockModel, ReplyOptions, TOKEN_TEXT},
        proxy::ProxyProcess,
        response_stream::{BodyEnd, ResponseStream},
        tidegate::TidegateProcess,
    },
    process::repository_root,
    redis::RedisServer,
};

const ENVOY_CONFIG_PATH: &str = "envoy/llm.yaml";
const FILTER_LINE: &str = "- name: envoy.filters.http.ext_proc";
const FILTER_FIELD_INDENT: usize = 20;

/// The limits are too high to refuse anything.
const POLICY: &str = r#"
domain: llm
attributes:
  key: { header: authorization, type: secret }
  model: { body: model }
llm: { path: /v1/*, default_max_tokens: 4096 }
rules:
  - name: tokens
    key: [key]
    limits: [{ sliding: 100M/minute, cost: { tokens: total } }]
  - name: spend
    key: [key]
    limits:
      - budget: 50000/day
        cost: { by: model, per: 1M, prices: { "big-*": { input: 3, cached_input: 0.3, output: 15 } } }
"#;

const ROUNDS: usize = 15;
const STREAMS_PER_ROUND: usize = 20;
const TIMED_PROMPT_BYTES: usize = 2_000;
const TIMED_TOKENS: usize = 6;
/// The interval is longer than a chunk's usual delay, so that chunks do not queue behind each other.
const TIMED_INTERVAL: Duration = Duration::from_millis(2);

const OPEN_STREAMS: usize = 2_000;
/// A batch fits the listen backlog, because a dropped connection is only retried after a second.
const STREAMS_OPENED_PER_BATCH: usize = 100;
const OPEN_PROMPT_BYTES: usize = 16_000;
const OPEN_TOKENS: usize = 30;
const OPEN_INTERVAL: Duration = Duration::from_millis(300);

fn main() {
    rlimit::increase_nofile_limit(u64::MAX).unwrap();
    let (model, redis) = (MockModel::start_without_recording(), RedisServer::start());
    let (in_memory, on_redis) = (TidegateProcess::on_memory(POLICY), TidegateProcess::on_redis(POLICY, &redis));
    let start_envoy =
        |tidegate, edits| ProxyProcess::start_in(repository_root(), ENVOY_CONFIG_PATH, tidegate, model.port, edits);
    let replacement = format!("{FILTER_LINE}\n{:FILTER_FIELD_INDENT$}disabled: true", "");
    let disable_filter = [(FILTER_LINE, replacement.as_str())];
    let envoys = [start_envoy(&in_memory, &disable_filter), start_envoy(&in_memory, &[]), start_envoy(&on_redis, &[])];

    println!("| `include_usage` | Time | Percentile | Envoy alone, ms | Added in memory, ms | Added on Redis, ms |");
    println!("|---|---|---|--:|--:|--:|");
    for include_usage in [true, false] {
        let mut latencies = measure_latency(&model, envoys.each_ref().map(|envoy| envoy.port), include_usage);
        print_rows(
            &format!("{include_usage} | To the first token"),
            latencies.each_mut().map(|times| &mut times.first_token),
        );
        print_rows(
            &format!("{include_usage} | Of each later chunk"),
            latencies.each_mut().map(|times| &mut times.later_chunks),
        );
    }
    measure_memory(&model, envoys[2].port, &on_redis);
}

fn chat_request(
    port: u16,
    key: usize,
    prompt_bytes: usize,
    include_usage: bool,
    reply: &ReplyOptions,
) -> RequestBuilder {
    const SENTENCE: &str = "Explain how the tides follow from the moon's orbit. ";
    let messages = json!([{ "role": "user", "content": SENTENCE.repeat(prompt_bytes / SENTENCE.len()) }]);
    let mut body = json!({ "model": "big-1", "messages": messages, "max_tokens": 100, "stream": true });
    if include_usage {
        body["stream_options"] = json!({ "include_usage": true });
    }
    reply.post(port, CHAT_PATH, &body).header("authorization", format!("Bearer sk-{key}"))
}

#[derive(Default)]
struct Latencies {
    /// These run from the client's write of the request to its read of the first token.
    first_token: Vec<Duration>,
    /// These run from the model's write of a token to the client's read of it.
    later_chunks: Vec<Duration>,
}

/// The ports take turns, so that a change in the machine's load affects both alike.
fn measure_latency(model: &MockModel, ports: [u16; 3], include_usage: bool) -> [Latencies; 3] {
    let mut latencies = <[Latencies; 3]>::default();
    for _ in 0..ROUNDS {
        for (port, latencies) in ports.into_iter().zip(&mut latencies) {
            measure_round(model, port, include_usage, latencies);
        }
    }
    latencies
}

fn measure_round(model: &MockModel, port: u16, include_usage: bool, latencies: &mut Latencies) {
    let request = |reply: &ReplyOptions| chat_request(port, 0, TIMED_PROMPT_BYTES, include_usage, reply);
    let timed_reply = ReplyOptions::new().output_tokens(TIMED_TOKENS).interval(TIMED_INTERVAL).record_write_times();
    // The first stream opens the connections, so it is not timed.
    let mut stream = ResponseStream::open(request(&ReplyOptions::new()));
    for _ in 0..STREAMS_PER_ROUND {
        assert_ends_complete(&mut stream);
        let timed_request = request(&timed_reply);
        let sent = Instant::now();
        stream = stream.send_next(timed_request);
        let read_token = |count| {
            stream.read_until_count(TOKEN_TEXT, count);
            Instant::now()
        };
        let read_times: Vec<_> = (1..=TIMED_TOKENS).map(read_token).collect();
        let write_times = model.take_token_write_times();
        assert_eq!(write_times.len(), TIMED_TOKENS);
        latencies.first_token.push(read_times[0] - sent);
        latencies
            .later_chunks
            .extend(read_times.iter().zip(write_times).skip(1).map(|(read, written)| *read - written));
    }
    assert_ends_complete(&mut stream);
}

fn print_rows(label: &str, mut samples: [&mut Vec<Duration>; 3]) {
    for times in &mut samples {
        times.sort_unstable();
    }
    for percentile in [50, 99] {
        let [alone, in_memory, on_redis] =
            samples.each_ref().map(|times| times[times.len() * percentile / 100].as_secs_f64() * 1e3);
        println!("| {label} | p{percentile} | {alone:.2} | {:.2} | {:.2} |", in_memory - alone, on_redis - alone);
    }
}

fn measure_memory(model: &MockModel, port: u16, tidegate: &TidegateProcess) {
    let process = procfs::process::Process::new(tidegate.process.id().cast_signed()).unwrap();
    let megabytes = |kibibytes: Option<u64>| kibibytes.unwrap() as f64 * 1024.0 / 1e6;
    let before = megabytes(process.status().unwrap().vmrss);

    // The pause keeps the first streams open however long the last ones take to start.
    let reply = ReplyOptions::new().output_tokens(OPEN_TOKENS).interval(OPEN_INTERVAL).pause_after(OPEN_TOKENS);
    let open = |key| ResponseStream::open(chat_request(port, key, OPEN_PROMPT_BYTES, false, &reply));
    let mut streams = Vec::new();
    for first in (0..OPEN_STREAMS).step_by(STREAMS_OPENED_PER_BATCH) {
        streams.extend((first..first + STREAMS_OPENED_PER_BATCH).map(open));
        for stream in &mut streams[first..] {
            stream.read_until(TOKEN_TEXT);
        }
    }
    for stream in &mut streams {
        stream.read_until_count(TOKEN_TEXT, OPEN_TOKENS);
    }
    model.await_paused(OPEN_STREAMS);
    let status = process.status().unwrap();
    println!("\n| MB before | MB with {OPEN_STREAMS} open streams | Peak MB |\n|--:|--:|--:|");
    println!("| {before:.0} | {:.0} | {:.0} |", megabytes(status.vmrss), megabytes(status.vmhwm));

    model.release();
    streams.iter_mut().for_each(assert_ends_complete);
    println!("\nAll {OPEN_STREAMS} streams ended complete.");
}

fn assert_ends_complete(stream: &mut ResponseStream) {
    stream.read_until("data: [DONE]\n\n");
    assert_eq!(stream.read_to_end(), BodyEnd::Complete);
}
