//! Tests that the official Python clients work through Tidegate, and understand its refusals.

use serde_json::{Value, json};
use tidegate_testkit::{
    e2e::{
        mock_model::{CHAT_PATH, ReplyOptions},
        response_stream::ResponseStream,
        tidegate::TidegateProcess,
    },
    process::{eventually, repository_root, tool_command},
};

use super::{Gateway, POLICY, prompt};

const VENDORS: [&str; 2] = ["openai", "anthropic"];

fn run_client(gateway: &Gateway, arguments: &str) -> Value {
    let mut python = tool_command("python3");
    python.env("PYTHONPATH", repository_root().join("target/tools/model-clients"));
    python.arg(repository_root().join("tests/e2e/llm/official_clients.py")).arg(gateway.envoy.port.to_string());
    let output = python.args(arguments.split(' ')).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
fn the_official_clients_make_every_kind_of_call() {
    let gateway = Gateway::start();
    let seen = run_client(&gateway, "formats");
    for call in ["chat", "chat_stream", "responses", "responses_stream", "messages", "messages_stream"] {
        assert_eq!(seen[call]["text"], " word".repeat(5), "{call}");
        assert_eq!(seen[call]["usage"].is_null(), call == "chat_stream", "{call}");
    }
    gateway.await_tokens("sk-formats", 6 * 15 + 10);
}

#[test]
fn the_official_clients_raise_their_errors_and_do_not_retry_in_vain() {
    let gateway = Gateway::start();
    let _open = gateway.open_paused_stream("a", 1, ReplyOptions::new());
    for vendor in VENDORS {
        let limited = run_client(&gateway, &format!("refusal {vendor} a 9500 2"));
        assert_eq!((&limited["exception"], &limited["attempts"]), (&json!("RateLimitError"), &json!(1)));
        assert!(limited["retry_after"].as_str().unwrap().parse::<u64>().unwrap() > 3000);
        let error = if vendor == "openai" { &limited["body"] } else { &limited["body"]["error"] };
        assert_eq!((&error["type"], &error["message"]), (&json!("rate_limit_error"), &json!("Too many requests.")));

        let too_large = run_client(&gateway, &format!("refusal {vendor} a 20000 2"));
        assert_eq!((&too_large["exception"], &too_large["attempts"]), (&json!("BadRequestError"), &json!(1)));
        assert!(too_large["retry_after"].is_null() && too_large["body"].to_string().contains("can never fit"));
    }
}

#[test]
fn the_official_clients_retry_by_themselves() {
    // One slot's refusal asks for a retry after a second, however long the test takes.
    let gateway = Gateway::with_policy(&POLICY.replace("tokens: total } }]", "tokens: total } }, { concurrent: 1 }]"));
    for vendor in VENDORS {
        let refusals =
            || gateway.tidegate.metric(r#"tidegate_requests_total{domain="llm",verdict="reject"}"#).unwrap_or(0);
        let (open, before) = (gateway.open_paused_stream(vendor, 1, ReplyOptions::new()), refusals());
        let result = std::thread::scope(|scope| {
            let client = scope.spawn(|| run_client(&gateway, &format!("refusal {vendor} {vendor} 100 30")));
            eventually("the client is refused", || refusals() > before);
            drop(open);
            client.join().unwrap()
        });
        assert!(result["exception"].is_null() && result["attempts"].as_u64() > Some(1), "{result}");
    }
}

#[test]
fn a_call_above_a_keys_own_budget_can_never_fit() {
    let gateway = Gateway::start();
    gateway.tidegate.run_admin_as_json("override llm spend key=a --to 0.1");
    let call = || {
        ResponseStream::open(gateway.post("a", CHAT_PATH, &prompt(CHAT_PATH, 9000, false), &ReplyOptions::new()))
            .finish()
    };
    eventually("the override applies", || call().status() != 200);
    let refused = call();
    assert_eq!((refused.status(), refused.header("retry-after")), (400, None));
}

#[test]
fn a_model_with_no_price_is_invalid() {
    let gateway = Gateway::start();
    let mut body = prompt(CHAT_PATH, 10, true);
    body["model"] = "unlisted".into();
    let refused = ResponseStream::open(gateway.post("a", CHAT_PATH, &body, &ReplyOptions::new())).finish();
    let error = json!({ "type": "invalid_request_error", "message": "The request's model is not served.", "param": null, "code": null });
    assert_eq!((refused.status(), refused.json()), (400, json!({ "error": error })));
    assert_eq!(refused.header("content-type"), Some("application/json"));
    assert!(gateway.model.received().is_empty() && !gateway.tidegate.metrics().contains("unlisted"));
}

#[test]
fn an_override_gives_a_rate_of_tokens_one_period_of_its_own_amount() {
    for rate in ["0/hour", "100/hour", "unlimited/hour"] {
        let tidegate = TidegateProcess::on_memory(&POLICY.replace("sliding: 10k/hour", &format!("rate: {rate}")));
        tidegate.run_admin_as_json("override llm tokens key=a --to 20k");
        let verdict = |tokens| {
            tidegate.verdict_in("llm", &json!({ "key": "a", "model": "big-1", "llm.max_output_tokens": tokens }))
        };
        assert_eq!([20_001, 20_000].map(verdict), ["reject", "allow"], "{rate}");
    }
}
