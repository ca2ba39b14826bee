//! Tests the starter behind NGINX, from an application, and in `explain` and `replay`.

use std::fs;

use serde_json::json;
use tidegate_testkit::e2e::{
    http,
    mock_model::{CHAT_PATH, MESSAGES_PATH, MockModel, ReplyOptions},
    mock_server::MockServer,
    response_stream::ResponseStream,
    starter_project::StarterProject,
    tidegate::{TidegateProcess, run_tidegate_cli},
};

use super::{
    POLICY, PROMPT_TOKENS, await_tokens, prompt,
    size::{MAX_PROMPT_BYTES, image_prompt},
    used, with_key,
};

#[test]
fn the_starter_counts_one_key_whichever_header_carries_it() {
    let (starter, model) = (StarterProject::run_tidegate_init("llm"), MockModel::start());
    let tidegate = TidegateProcess::on_memory(&starter.edited_policy(&[("100k/minute", "100k/hour")]));
    let envoy = starter.start_proxy("envoy/llm.yaml", &tidegate, model.port, &[]);
    let call = || ReplyOptions::new().post(envoy.port, MESSAGES_PATH, &prompt(MESSAGES_PATH, 10, false));
    let calls = [
        with_key(call(), "a"),
        call().header("x-api-key", "a"),
        with_key(call(), "b").header("x-api-key", "a"),
        call(),
    ];
    assert_eq!(calls.map(|call| ResponseStream::open(call).finish().status()), [200, 200, 400, 400]);
    await_tokens(&tidegate, "a", 30);
}

#[test]
fn behind_nginx_the_server_reports_usage_in_headers_or_by_ticket() {
    let (starter, model) = (StarterProject::run_tidegate_init("llm"), MockModel::start());
    let tidegate = TidegateProcess::on_memory(POLICY);
    let nginx = starter.start_proxy("nginx/llm.conf", &tidegate, model.port, &[]);
    let call = |body| with_key(ReplyOptions::new().pause_after(1).post(nginx.port, CHAT_PATH, &body), "a");
    let mut stream = ResponseStream::open(call(image_prompt(MAX_PROMPT_BYTES)));
    assert_eq!(stream.status(), 200);
    await_tokens(&tidegate, "a", PROMPT_TOKENS + 1600 + 100);
    let refused = ResponseStream::open(call(prompt(CHAT_PATH, 9000, true))).finish();
    assert_eq!((refused.status(), &refused.json()["error"]["code"]), (429, &json!("rate_limit_exceeded")));

    let ticket = model.received()[0].header("x-tidegate-ticket").unwrap().to_owned();
    let report =
        json!({ "ticket": ticket, "status": 200, "usage": { "input": 1000, "cached_input": 1000, "output": 10 } });
    assert_eq!(http::post(tidegate.http_port, "/v1/report", report.to_string()).status(), 204);
    assert_eq!(used(&tidegate, "a"), [json!(2010), json!(0.003_45)]);

    let app = MockServer::start();
    let nginx = starter.start_proxy("nginx/llm.conf", &tidegate, app.port, &[]);
    let call = http::post(nginx.port, CHAT_PATH, prompt(CHAT_PATH, 1000, false).to_string());
    let call = call.header("x-echo", "x-usage-cached-input: 123");
    assert_eq!(with_key(call, "b").status(), 200);
    await_tokens(&tidegate, "b", 123);
}

#[test]
fn an_application_states_its_reservation_and_reports_its_usage() {
    let tidegate = TidegateProcess::on_memory(POLICY);
    let check = |attributes| tidegate.post_check(&json!({ "domain": "llm", "attributes": attributes })).json();
    check(json!({ "key": "default", "model": "big-1" }));
    assert_eq!(used(&tidegate, "default")[0], 4096);

    let allowed =
        check(json!({ "key": "a", "model": "big-1", "llm.input_tokens": 1000, "llm.max_output_tokens": 200 }));
    assert_eq!(used(&tidegate, "a"), [json!(1200), json!(0.006)]);
    let report = json!({ "ticket": allowed["ticket"], "status": 200, "usage": { "input": 900, "output": 20 } });
    assert_eq!(http::post(tidegate.http_port, "/v1/report", report.to_string()).status(), 204);
    assert_eq!(used(&tidegate, "a"), [json!(920), json!(0.003)]);
}

#[test]
fn explain_shows_the_reservation_and_replay_reads_logged_tokens() {
    let tidegate = TidegateProcess::on_memory(POLICY);
    let body = prompt(CHAT_PATH, 500, true).to_string();
    let (_, explained) = tidegate.run_admin(&["explain", "llm", "key=a", "path=/v1/chat/completions", "--body", &body]);
    let shows = |name, value| explained.lines().any(|line| line.split_whitespace().eq([name, value]));
    assert!(shows("llm.input_tokens", "8") && shows("llm.max_output_tokens", "500"), "{explained}");

    let replay = |usage: &str| {
        let line = format!(
            r#"{{"time":"2029-01-01T10:00:00Z","ip":"192.0.2.1","method":"POST","path":"{CHAT_PATH}","status":200,"key":"a","model":"big-1"{usage}}}"#
        );
        fs::write(tidegate.folder().join("access.log"), format!("{line}\n").repeat(5)).unwrap();
        run_tidegate_cli(tidegate.folder(), &["replay", "--config", "policy.yaml", "access.log"]).1
    };
    let with_tokens = replay(r#","input":2000,"output":500"#);
    assert!(with_tokens.contains("2 refused") && with_tokens.contains("max 12500"), "{with_tokens}");
    assert!(replay("").contains("tokens used"));
}
