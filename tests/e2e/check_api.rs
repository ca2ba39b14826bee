//! Tests the check API over HTTP and gRPC.

use serde_json::json;
use tidegate_testkit::e2e::{check_messages::CheckRequest, http, per_user_policy, tidegate::TidegateProcess};

#[test]
fn the_response_lists_the_limits_and_has_the_status_for_the_client() {
    let tidegate = TidegateProcess::on_memory(&per_user_policy("{ sliding: 1/60m }, { rate: 1/day, shadow: true }"));
    let allowed = tidegate.check_limits_for_user("a");
    let limits = json!([
        { "rule": "r", "limit": "sliding 1/60m", "remaining": 0, "reset": 3600 },
        { "rule": "r", "limit": "rate 1/day", "remaining": 0, "reset": 86400, "shadow": true },
    ]);
    assert_eq!(
        (allowed.status(), allowed.json()),
        (200, json!({ "decision": "allow", "tags": [], "delay_ms": 0, "limits": limits }))
    );

    let refused = tidegate.check_limits_for_user("a");
    let response = refused.json();
    assert_eq!((refused.status(), refused.header("cache-control")), (429, Some("no-store")));
    assert_eq!([&response["decision"], &response["rule"], &response["message"]], ["reject", "r", "Too many requests."]);
    assert_eq!(refused.header("retry-after"), Some(&*response["retry_after"].to_string()));
    assert_eq!(response["retry_after"], response["limits"][0]["reset"]);
}

#[test]
fn check_accepts_a_cost_a_dry_run_and_any_scalar_attribute() {
    let tidegate = TidegateProcess::on_memory(&per_user_policy("{ sliding: 10/hour }"));
    let check = |rest: &str| {
        http::post(tidegate.http_port, "/v1/check", format!(r#"{{"domain": "quickstart", {rest}}}"#)).send()
    };
    let remaining = |rest| check(rest).json()["limits"][0]["remaining"].clone();

    assert_eq!(remaining(r#""attributes": {"user": "123456789012345678901"}, "cost": 4"#), 6);
    assert_eq!(remaining(r#""attributes": {"user": 123456789012345678901, "x": null}, "dry_run": true"#), 6);
    assert_eq!(remaining(r#""attributes": {"user": "\ud800"}, "cost": null"#), 9);
    for cost in ["-1", "1.5", "1000000000000001", "\"many\""] {
        let response = check(&format!(r#""attributes": {{"user": "a"}}, "cost": {cost}"#));
        assert_eq!((response.status(), &response.json()["decision"]), (400, &json!("invalid")), "{cost}");
    }
}

#[test]
fn the_response_lists_ignored_attributes() {
    let tidegate = TidegateProcess::on_memory(&per_user_policy("{ sliding: 10/hour }"));
    let attributes = json!({ "usr": "a", "User": "a", "path": "/", "remote_address": "192.0.2.1" });
    let response =
        tidegate.post_check(&json!({ "domain": "quickstart", "attributes": attributes, "captcha_token": "t" }));
    assert_eq!(response.json()["ignored"], json!(["User", "usr"]));

    let attributes = serde_json::from_value(attributes).unwrap();
    let response = CheckRequest { domain: "quickstart".into(), attributes, dry_run: false }.send_to(tidegate.grpc_port);
    assert_eq!(response.ignored, ["User", "usr"]);
}

#[test]
fn a_usage_with_an_exponent_is_read_exactly() {
    let tidegate =
        TidegateProcess::on_memory(&per_user_policy("{ budget: 2000000/10y, cost: { reported: spend, estimate: 0 } }"));
    for spend in ["1.23457e+06", "4.5E-5"] {
        let report = json!({ "ticket": tidegate.check_limits_for_user("a").json()["ticket"], "status": 200, "usage": { "spend": spend } });
        assert_eq!(http::post(tidegate.http_port, "/v1/report", report.to_string()).status(), 204);
    }
    assert_eq!(tidegate.check_limits_for_user("a").json()["limits"][0]["remaining"], 765_429.999_955);
}

#[test]
fn a_malformed_request_gets_a_clear_error() {
    let tidegate = TidegateProcess::on_memory(&per_user_policy("{ sliding: 10/hour }"));
    let post = |body: &str| http::post(tidegate.http_port, "/v1/check", body);
    for (call, status, expected) in [
        (post(r#"{"domain": "typo"}"#), 404, "`typo`"),
        (post(r#"{"domain": "quickstart", "atributes": {}}"#), 400, "unknown field `atributes`"),
        (post(r#"{"domain": "quickstart", "attributes": {"user": {}}}"#), 400, "must be a string"),
        (post("{}"), 400, "missing field `domain`"),
        (post("domain=quickstart"), 400, "line 1"),
        (post(&" ".repeat((4 << 20) + 1)), 413, "4 MiB"),
        (http::get(tidegate.http_port, "/v1/check"), 405, "POST"),
        (http::get(tidegate.http_port, "/metrics"), 404, "no such route"),
    ] {
        let response = call.send();
        assert_eq!(response.status(), status, "{}", response.body_text());
        assert!(response.json()["message"].as_str().unwrap().contains(expected), "{}", response.body_text());
    }
}
