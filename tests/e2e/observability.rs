//! Tests the metrics and the log.

use serde_json::{Value, json};
use tidegate_testkit::{
    e2e::{
        http, in_parallel,
        mock_server::MockServer,
        per_user_policy,
        proxy::{ENVOY_RLS_CONFIG_PATH, ProxyProcess},
        tidegate::TidegateProcess,
    },
    process::repository_root,
    redis::RedisServer,
};

#[test]
fn decisions_and_store_calls_are_measured() {
    let redis = RedisServer::start();
    let tidegate =
        TidegateProcess::on_redis(&per_user_policy("{ sliding: 2/hour }, { sliding: 1/hour, shadow: true }"), &redis);
    assert_eq!(["a", "a", "a", ""].map(|user| tidegate.check_limits_for_user(user).status()), [200, 200, 429, 200]);

    for (series, value) in [
        ("decisions_total{domain=\"quickstart\",rule=\"r\",verdict=\"allow\"}", 1),
        ("decisions_total{domain=\"quickstart\",rule=\"r\",verdict=\"shadow\"}", 1),
        ("decisions_total{domain=\"quickstart\",rule=\"r\",verdict=\"reject\"}", 1),
        ("decisions_total{domain=\"quickstart\",rule=\"\",verdict=\"allow\"}", 1),
        ("requests_total{domain=\"quickstart\",verdict=\"allow\"}", 3),
        ("decision_duration_seconds_count", 4),
        ("store_duration_seconds_count", 3),
        ("store_batch_size_bucket{le=\"1\"}", 3),
        ("store_up", 1),
    ] {
        assert_eq!(tidegate.metric(&format!("tidegate_{series}")), Some(value), "{series}");
    }

    let manual = std::fs::read_to_string(repository_root().join("docs/operations.md")).unwrap();
    for name in tidegate.metrics().lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()) {
        assert!(manual.contains(name), "{name} is not in the manual");
    }
}

#[test]
fn json_logs_carry_the_request_id_and_a_flood_of_refusals_is_throttled() {
    let tidegate =
        TidegateProcess::start(&per_user_policy("{ fixed: 0/day }"), |command| command.args(["--log-format", "json"]));
    let request = json!({ "domain": "quickstart", "attributes": { "user": "a\n\"b\u{1b}" } });
    http::post(tidegate.http_port, "/v1/check", request.to_string()).header("x-request-id", "req-1").send();
    in_parallel(1000, 8, |_| tidegate.check_limits_for_user("flood"));

    let lines: Vec<Value> =
        tidegate.log_lines_containing("").iter().map(|line| serde_json::from_str(line).unwrap()).collect();
    let refusals: Vec<_> = lines.iter().filter(|line| line["message"] == "refused").collect();
    assert_eq!(
        [&refusals[0]["request_id"], &refusals[0]["rule"], &refusals[0]["key"]],
        ["req-1", "r", r#"user=a\n\"b\u{1b}"#]
    );
    assert!(refusals.len() <= 50, "{} lines", refusals.len());
}

#[test]
fn the_memory_store_says_that_it_is_per_instance_and_stays_bounded() {
    let tidegate =
        TidegateProcess::start(&per_user_policy("{ sliding: 2/hour }"), |command| command.args(["--max-keys", "50"]));
    assert_eq!(tidegate.log_lines_containing("per instance").len(), 1);
    in_parallel(200, 4, |user| tidegate.check_limits_for_user(&user.to_string()));
    assert_eq!(tidegate.metric("tidegate_memory_evictions_total"), Some(150));
}

#[test]
fn a_rule_whose_key_never_arrives_is_reported_until_the_policy_changes() {
    const RULE_KEY_MISSING_METRIC: &str = "tidegate_rule_key_missing{domain=\"quickstart\",rule=\"r\"}";
    let policy = per_user_policy("{ fixed: 1/day }");
    let (tidegate, app) = (TidegateProcess::on_memory(&policy.replace("x-user-id", "x-customer")), MockServer::start());
    let proxy = ProxyProcess::start(ENVOY_RLS_CONFIG_PATH, &tidegate, &app);
    assert_eq!(in_parallel(20, 1, |_| proxy.get("/").header("x-customer", "a").status()), [200; 20]);
    tidegate.await_metric(RULE_KEY_MISSING_METRIC, 1);
    let lines = tidegate.log_lines_containing("key never arrives");
    assert!(lines.len() == 1 && lines[0].contains(r#"rule="r" key="user""#), "{lines:?}");

    std::fs::write(tidegate.policy_file(), policy).unwrap();
    tidegate.await_metric(RULE_KEY_MISSING_METRIC, 0);
}

#[test]
fn one_private_address_for_all_requests_is_warned_of_once() {
    let policy = "domain: quickstart\nrules: [{ name: r, key: ip, limits: [{ fixed: 9999/day }] }]";
    for (address, warnings) in [("10.0.0.7", 1), ("198.51.100.7", 0)] {
        let tidegate = TidegateProcess::on_memory(policy);
        in_parallel(300, 1, |_| {
            tidegate.post_check(&json!({ "domain": "quickstart", "attributes": { "ip": address } }))
        });
        assert_eq!(tidegate.log_lines_containing("trusted_proxies").len(), warnings, "{address}");
    }
}
