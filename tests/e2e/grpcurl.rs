//! Tests that `grpcurl` can list and call every service by reflection, with no proto files.

use serde_json::{Value, json};
use tidegate_testkit::{
    e2e::{per_user_policy, tidegate::TidegateProcess},
    process::tool_command,
};

fn grpcurl(tidegate: &TidegateProcess, body: Option<&Value>, verb: &str) -> String {
    let mut command = tool_command("grpcurl");
    command.arg("-plaintext").args(body.into_iter().flat_map(|body| ["-d".into(), body.to_string()]));
    let output = command.args([&format!("127.0.0.1:{}", tidegate.grpc_port), verb]).output().unwrap();
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

#[test]
#[ignore = "needs grpcurl; run scripts/test --all"]
fn every_service_is_listed_and_answers() {
    let tidegate = TidegateProcess::on_memory(&per_user_policy("{ sliding: 3/hour }"));
    let call = |method, body: Value| -> Value {
        let output = grpcurl(&tidegate, Some(&body), method);
        serde_json::from_str(&output).unwrap_or_else(|_| panic!("{output}"))
    };
    let services = [
        "envoy.service.accesslog.v3.AccessLogService",
        "envoy.service.auth.v3.Authorization",
        "envoy.service.ext_proc.v3.ExternalProcessor",
        "envoy.service.ratelimit.v3.RateLimitService",
        "grpc.health.v1.Health",
        "grpc.reflection.v1.ServerReflection",
        "grpc.reflection.v1alpha.ServerReflection",
        "tidegate.v1.Codes",
        "tidegate.v1.Tidegate",
    ];
    assert_eq!(grpcurl(&tidegate, None, "list").lines().collect::<Vec<_>>(), services);
    for version in [
        "grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
        "grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
    ] {
        let listed = call(version, json!({ "list_services": "" }));
        assert_eq!(listed["listServicesResponse"]["service"].as_array().unwrap().len(), services.len());
    }
    for service in ["", "tidegate.v1.Tidegate"] {
        assert_eq!(call("grpc.health.v1.Health/Check", json!({ "service": service }))["status"], "SERVING");
    }

    let descriptors = json!([{ "entries": [{ "key": "user", "value": "a" }], "hits_addend": 2 }]);
    let method = "envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit";
    assert_eq!(
        call(method, json!({ "domain": "quickstart", "descriptors": descriptors }))["statuses"][0]["limitRemaining"],
        1
    );

    let request = json!({ "domain": "quickstart", "attributes": { "user": "a" } });
    assert_eq!(call("tidegate.v1.Tidegate/Check", request.clone())["decision"], "allow");
    let refused = call("tidegate.v1.Tidegate/Check", request);
    assert_eq!((&refused["decision"], &refused["status"]), (&json!("reject"), &json!(429)));
    assert_eq!(refused["headers"]["retry-after"], refused["retryAfter"]);
    assert!(grpcurl(&tidegate, Some(&json!({ "domain": "typo" })), "tidegate.v1.Tidegate/Check").contains("NotFound"));

    let context = json!({ "request": { "http": { "headers": { "x-user-id": "a" } } } });
    let denied = call("envoy.service.auth.v3.Authorization/Check", json!({ "attributes": context }));
    assert!(denied["deniedResponse"]["body"].as_str().unwrap().contains("reject"));
}

#[test]
#[ignore = "needs grpcurl; run scripts/test --all"]
fn outcomes_are_reported() {
    let tidegate = TidegateProcess::on_memory(&per_user_policy("{ budget: 1.5/10y, refund_on: 5xx }"));
    let call = |method, body: Value| grpcurl(&tidegate, Some(&body), method);
    let request = json!({ "domain": "quickstart", "attributes": { "user": "a" } });
    let check = || serde_json::from_str::<Value>(&call("tidegate.v1.Tidegate/Check", request.clone())).unwrap();

    let response = check();
    assert_eq!(response["limits"][0]["remainingMoney"], "0.5");
    let report = || call("tidegate.v1.Tidegate/Report", json!({ "ticket": response["ticket"], "status": 500 }));
    assert!(report().trim() == "{}" && report().contains("NotFound"));

    let metadata = json!({ "filter_metadata": { "envoy.filters.http.ext_authz": { "ticket": check()["ticket"] } } });
    let entry = json!({ "common_properties": { "metadata": metadata }, "response": { "response_code": 503 } });
    call(
        "envoy.service.accesslog.v3.AccessLogService/StreamAccessLogs",
        json!({ "http_logs": { "log_entry": [entry] } }),
    );
    assert_eq!(check()["decision"], "allow");
}
