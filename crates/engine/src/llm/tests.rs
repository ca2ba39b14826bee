//! Tests the metering and filtering of responses, however they are cut into chunks.

use proptest::{collection::vec, prelude::*};
use tidegate_testkit::seeded_proptest_config;

use super::{Api, ModelCall, PerTokenKind, ResponseMeter, UsageFilter, request_with_stream_usage};

const RESERVED: [u64; 4] = [50, 0, 0, 900];
const STREAM: ModelCall = ModelCall {
    api: Api::ChatCompletions,
    reserved: PerTokenKind(RESERVED),
    names_maximum: true,
    is_stream: true,
    omits_usage: false,
    has_hidden_tokens: false,
};
const WHOLE: ModelCall = ModelCall { is_stream: false, ..STREAM };

const CHAT_ROLE: &str = r#"{"id":"c","choices":[{"delta":{"role":"assistant","content":""}}]}"#;
const CHAT_WORD: &str = r#"{"id":"c","choices":[{"delta":{"content":" the"},"finish_reason":null}]}"#;
const CHAT_USAGE: &str = r#"{"choices":[],"usage":{"prompt_tokens":40,"completion_tokens":7,"total_tokens":47,"prompt_tokens_details":{"cached_tokens":30}}}"#;
const MESSAGE_START: &str = r#"{"type":"message_start","message":{"content":[],"usage":{"input_tokens":10,"cache_read_input_tokens":20,"cache_creation_input_tokens":30,"output_tokens":1}}}"#;
const MESSAGE_WORD: &str = r#"{"type":"content_block_delta","delta":{"type":"text_delta","text":" the"}}"#;
const RESPONSE_WORD: &str = r#"{"type":"response.output_text.delta","item_id":"m","delta":" the"}"#;

fn events(data: &[&str]) -> String {
    data.iter().flat_map(|data| [": ping\nevent: e\ndata: ", data, "\n\n"]).collect()
}

/// Returns what is charged for a body, and checks that line ends and chunk sizes make no difference.
#[track_caller]
fn charged(call: ModelCall, body: &str, is_complete: bool) -> [u64; 4] {
    let measure = |body: &str, chunk_size| {
        let mut meter = ResponseMeter::new(call);
        body.as_bytes().chunks(chunk_size).for_each(|chunk| meter.read(chunk));
        if is_complete {
            meter.end_body();
        }
        meter.used_tokens().0
    };
    let used = measure(body, usize::MAX);
    for line_end in ["\n", "\r\n", "\r"] {
        for chunk_size in 1..20 {
            assert_eq!(measure(&body.replace('\n', line_end), chunk_size), used, "{line_end:?} {chunk_size}");
        }
    }
    used
}

#[test]
fn each_api_reports_its_usage() {
    let response = r#"{"error":null,"output":[{"content":[{"text":"\"usage\":{\"input_tokens\":999}"}]}],"metadata":{"usage":{"input_tokens":999}},
        "usage":{"input_tokens":40,"input_tokens_details":{"cached_tokens":8},"output_tokens":9,"output_tokens_details":{"reasoning_tokens":4}}}"#;
    let completed = format!(r#"{{"type":"response.completed","response":{}}}"#, response.replace('\n', "\ndata:"));
    let message_end = r#"{"type":"message_delta","delta":{"stop_reason":"end_turn"},"usage":{"input_tokens":null,"output_tokens":15}}"#;
    let message = r#"{"usage":{"input_tokens":10,"cache_read_input_tokens":20,"output_tokens":2},"content":[{"text":"a b c d e f"}]}"#;
    let compacted = r#"{"usage":{"input_tokens":5,"output_tokens":2,"iterations":[{"input_tokens":9000,"output_tokens":300},{"input_tokens":5,"output_tokens":2}]}}"#;
    for (call, body, expected) in [
        (WHOLE, CHAT_USAGE, [10, 30, 0, 7]),
        (STREAM, &events(&[CHAT_ROLE, CHAT_WORD, CHAT_USAGE, "[DONE]"]), [10, 30, 0, 7]),
        (WHOLE, response, [32, 8, 0, 9]),
        (STREAM, &events(&[RESPONSE_WORD, &completed]), [32, 8, 0, 9]),
        (WHOLE, r#"{"data":[{"embedding":[0.5,-1e-3]}],"usage":{"prompt_tokens":6,"total_tokens":6}}"#, [6, 0, 0, 0]),
        (WHOLE, r#"{"usage":{"total_tokens":1000}}"#, [1000, 0, 0, 0]),
        (STREAM, &events(&[compacted, compacted]), [9005, 0, 0, 302]),
        (WHOLE, message, [10, 20, 0, 2]),
        (STREAM, &events(&[MESSAGE_START, MESSAGE_WORD, message_end]), [10, 20, 30, 15]),
        (WHOLE, r#"{"usage":{"prompt_tokens":6,"completion_tokens":1,"total_tokens":106}}"#, [6, 0, 0, 100]),
    ] {
        assert_eq!(charged(call, body, true), expected, "{body}");
    }
}

#[test]
fn a_stream_without_usage_pays_for_its_prompt_and_its_text() {
    let zeros = r#"{"choices":[],"usage":{"prompt_tokens":0,"completion_tokens":0}}"#;
    let tool_call = r#"{"choices":[{"delta":{"tool_calls":[{"function":{"arguments":" the"}}]}}]}"#;
    for (data, expected) in [
        (&[][..], [50, 0, 0, 0]),
        (&[CHAT_ROLE, CHAT_WORD, CHAT_WORD, tool_call], [50, 0, 0, 3]),
        (&[CHAT_WORD, zeros, "[DONE]"], [50, 0, 0, 1]),
        (&[RESPONSE_WORD, RESPONSE_WORD], [50, 0, 0, 2]),
        (&[MESSAGE_START, MESSAGE_WORD, MESSAGE_WORD], [10, 20, 30, 2]),
        (&[CHAT_WORD, r#"{"error":{"message":"overloaded"}}"#], [50, 0, 0, 1]),
    ] {
        assert_eq!(charged(STREAM, &events(data), false), expected, "{data:?}");
    }
}

#[test]
fn an_estimate_stops_at_the_maximum_unless_the_server_ignored_that() {
    let call = ModelCall { reserved: PerTokenKind::uncached(50, 10), ..STREAM };
    assert_eq!([12, 40].map(|words| charged(call, &events(&vec![CHAT_WORD; words]), false)[3]), [10, 40]);
}

#[test]
fn the_reservation_stands_where_output_is_hidden() {
    let reasoning = r#"{"type":"response.output_item.added","item":{"type":"reasoning"}}"#;
    let thinking = r#"{"type":"content_block_start","content_block":{"type":"redacted_thinking"}}"#;
    assert_eq!(charged(STREAM, &events(&[reasoning, RESPONSE_WORD]), false), RESERVED);
    assert_eq!(charged(STREAM, &events(&[thinking]), false), RESERVED);
    assert_eq!(charged(ModelCall { has_hidden_tokens: true, ..STREAM }, &events(&[CHAT_WORD]), true), RESERVED);
    let search = r#"{"item":{"type":"web_search_call"}}"#;
    let audio = format!(r#"{{"choices":[{{"delta":{{"audio":{{"data":"{}"}}}}}}]}}"#, "x9Qz".repeat(2000));
    for data in [&[search][..], &[&audio], &[reasoning, r#"{"type":"response.failed"}"#]] {
        assert_eq!(charged(STREAM, &events(data), false), RESERVED);
    }
    assert_eq!(charged(WHOLE, "", false), RESERVED);
    assert_eq!(charged(WHOLE, r#"{"choices":[{"message":{"content":"the start"#, false), RESERVED);
    assert_eq!(charged(WHOLE, r#"{"status":"queued","output":[],"usage":null}"#, true), RESERVED);
}

#[test]
fn an_error_before_any_output_is_free() {
    let failed = r#"{"type":"response.failed","response":{"usage":null}}"#;
    for data in [&[CHAT_ROLE, r#"{"error":{"message":"x"}}"#][..], &[MESSAGE_START, r#"{"type":"error"}"#], &[failed]] {
        assert_eq!(charged(STREAM, &events(data), true), [0; 4], "{data:?}");
    }
}

#[test]
fn a_stream_ends_with_its_last_event() {
    for last in ["[DONE]", r#"{"type":"message_stop"}"#, r#"{"type":"response.incomplete"}"#] {
        let mut meter = ResponseMeter::new(STREAM);
        meter.read(events(&[r#"{"delta":"[DONE]"}"#, last]).trim_end().as_bytes());
        assert!(!meter.has_ended());
        meter.read(b"\n\n");
        assert!(meter.has_ended());
    }
}

#[test]
fn usage_is_requested_with_no_other_change() {
    for (options, expected) in [
        ("", r#","stream_options":{"include_usage":true}"#),
        (r#","stream_options":null"#, r#","stream_options":{"include_usage":true}"#),
        (r#","stream_options":{ }"#, r#","stream_options":{"include_usage":true}"#),
        (r#","stream_options":{"include_usage": false}"#, r#","stream_options":{"include_usage": true}"#),
        (r#","stream_options":{"a":1 }"#, r#","stream_options":{"a":1 ,"include_usage":true}"#),
    ] {
        let request = |options| format!("{{\"seed\": 1.10,\"stream\":true{options}}}\r\n");
        assert_eq!(request_with_stream_usage(request(options).as_bytes()), Some(request(expected).into()), "{options}");
    }
}

fn filtered(stream: &[u8], chunk_size: usize) -> Vec<u8> {
    let (mut filter, mut output) = (UsageFilter::default(), Vec::new());
    stream.chunks(chunk_size).for_each(|chunk| filter.filter(chunk, &mut output));
    filter.release_event(&mut output);
    output
}

#[test]
fn the_filter_removes_only_what_the_client_did_not_ask_for() {
    let long = format!(r#"{{"choices":["{}"]}}"#, "x".repeat(300_000));
    let chunks = [
        (r#"{"choices":[],"filters":[],"usage":null}"#, r#"{"choices":[],"filters":[]}"#),
        (
            r#"{"choices":[{"text":"\"usage\":null"}], "usage": null, "a": 1}"#,
            r#"{"choices":[{"text":"\"usage\":null"}], "a": 1}"#,
        ),
        (r#"{"usage":{"prompt_tokens":1},"choices":[{}]}"#, r#"{"choices":[{}]}"#),
        ("{\"choices\":[{}]\ndata: ,\"usage\":null}", r#"{"choices":[{}]}"#),
        (&long, &long),
    ];
    let sent = events(&chunks.map(|(sent, _)| sent)) + &events(&[CHAT_USAGE]) + "data: [DONE]";
    let seen = events(&chunks.map(|(_, seen)| seen)) + "data: [DONE]";
    for (line_end, chunk_size) in [("\n", 1), ("\n", 7), ("\r\n", 1), ("\r\n", usize::MAX), ("\r", 2)] {
        let output = filtered(sent.replace('\n', line_end).as_bytes(), chunk_size);
        assert!(output == seen.replace('\n', line_end).as_bytes(), "{line_end:?} {chunk_size}");
    }
}

proptest! {
    #![proptest_config(seeded_proptest_config(256))]

    #[test]
    fn any_stream_gives_the_same_result_however_it_is_cut(
        pieces in vec(prop::sample::select(&[
            "data:", "\n", "\n\n", "\r", "{", "}", "[", "]", ",", ":", "\"", "\\", "\\u", "é", "7", "\"usage\"", "null",
            "\"delta\"", CHAT_USAGE, CHAT_WORD,
        ][..]), 0..60),
        chunk_size in 1..9_usize,
    ) {
        let stream = pieces.concat();
        let used = |chunk_size| {
            let mut meter = ResponseMeter::new(STREAM);
            stream.as_bytes().chunks(chunk_size).for_each(|chunk| meter.read(chunk));
            meter.used_tokens()
        };
        prop_assert_eq!(used(chunk_size), used(usize::MAX));
        prop_assert_eq!(filtered(stream.as_bytes(), chunk_size), filtered(stream.as_bytes(), usize::MAX));
    }
}
