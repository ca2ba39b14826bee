//! Tests `docs/openapi.yaml` against the running service.

use std::fs;

use serde_json::{Value, json};
use tidegate_testkit::{
    database::TestDatabase,
    e2e::{http, json_schema::JsonSchemaDocument, tidegate::TidegateProcess},
    process::{eventually, repository_root},
};

/// This policy defines the domain, rules and purpose that the examples in `openapi.yaml` refer to.
const TEST_POLICY_YAML: &str = "
domain: shop
attributes: { user: {}, phone: { type: phone } }
providers: { trial: { type: log } }
codes: { login: { to: phone, text: '{code}', providers: trial } }
rules:
  - { name: api, key: [user], limits: [{ sliding: 1/hour, action: ban, for: 1h }] }
  - { name: pair, key: [user, ip], limits: [{ fixed: 9/day, shadow: true }, { bandwidth: { download: 1k } }] }
  - { name: spend, limits: [{ budget: 500/day, cost: 0.5, refund_on: 5xx }] }
  - { name: prepaid, key: [user], limits: [{ balance: 10 }] }
";

/// The test makes these calls in order. Each entry is a method, a path and the expected status.
const API_CALLS_AND_STATUSES: &[(&str, &str, u16)] = &[
    ("post", "/v1/check", 200),
    ("post", "/v1/report", 204),
    ("post", "/v1/report", 404),
    ("post", "/v1/check", 429),
    ("get", "/v1/auth-request/{domain}", 200),
    ("post", "/v1/gate/{domain}", 200),
    ("get", "/v1/forward-auth/{domain}", 400),
    ("post", "/v1/codes/send", 202),
    ("get", "/v1/codes/{id}", 200),
    ("post", "/v1/codes/verify", 400),
    ("get", "/v1/dead-letters", 200),
    ("post", "/v1/messages", 200),
    ("post", "/v1/spend", 200),
    ("post", "/v1/explain", 200),
    ("post", "/v1/inspect", 200),
    ("post", "/v1/search", 200),
    ("post", "/v1/customer", 200),
    ("post", "/v1/usage", 200),
    ("get", "/v1/usage", 400),
    ("get", "/v1/status", 200),
    ("get", "/v1/policy", 200),
    ("get", "/v1/fleet", 200),
    ("get", "/v1/trees", 200),
    ("post", "/v1/trees/explain", 200),
    ("post", "/v1/trees/inspect", 200),
    ("post", "/v1/block", 200),
    ("get", "/v1/bans", 200),
    ("post", "/v1/unblock", 200),
    ("post", "/v1/unblock", 404),
    ("post", "/v1/lift", 200),
    ("post", "/v1/reset", 200),
    ("post", "/v1/budget", 200),
    ("get", "/v1/budgets", 200),
    ("post", "/v1/override", 200),
    ("get", "/v1/overrides", 200),
    ("post", "/v1/credit", 200),
    ("get", "/v1/history", 200),
    ("post", "/v1/history", 200),
    ("get", "/metrics", 200),
    ("get", "/healthz", 200),
    ("get", "/readyz", 200),
];

fn openapi_document() -> Value {
    serde_saphyr::from_str(&fs::read_to_string(repository_root().join("docs/openapi.yaml")).unwrap()).unwrap()
}

/// Returns the JSON Pointer to the description of a JSON body, following a `$ref` if there is one.
fn body_schema_pointer(description: &Value, pointer: &str) -> Option<String> {
    let target = description.pointer(pointer)?["$ref"].as_str().map_or(pointer, |reference| &reference[1..]);
    Some(format!("{target}/content/application~1json")).filter(|body| description.pointer(body).is_some())
}

#[test]
fn each_example_gets_a_response_that_matches_its_schema() {
    let (description, database) = (openapi_document(), TestDatabase::sqlite());
    let instance = TidegateProcess::start_with_cli_flags(TEST_POLICY_YAML, &["--record", &database.url]);
    instance.await_metric("tidegate_record_up", 1);
    let tree = "{ domain: edge, descriptors: [{ key: user, rate_limit: { unit: year, requests_per_unit: 1 } }] }";
    fs::write(instance.folder().join("tree.yaml"), tree).unwrap();
    eventually("the tree is loaded", || instance.run_admin(&["inspect", "edge", "user=ada"]).0 == 0);
    let schemas = JsonSchemaDocument::new(description.clone());
    // Tickets and IDs from earlier responses replace the `…` placeholders in later examples.
    let mut placeholders = json!({});
    for &(method, path, status) in API_CALLS_AND_STATUSES {
        let operation = format!("/paths/{}/{method}", path.replace('/', "~1"));
        let is_for_operators = description.pointer(&operation).unwrap()["tags"][0] != "Decisions";
        let (port, target) = (
            if is_for_operators { instance.admin_port } else { instance.http_port },
            path.replace("{domain}", "shop").replace("{id}", placeholders["id"].as_str().unwrap_or("")),
        );
        let call = match body_schema_pointer(&description, &format!("{operation}/requestBody")) {
            None => http::RequestBuilder::new(port, &method.to_uppercase(), &target),
            Some(body) => {
                let mut example = description.pointer(&body).unwrap()["example"].clone();
                for (name, value) in example.as_object_mut().unwrap().iter_mut().filter(|(_, value)| **value == "…") {
                    *value = placeholders[name].clone();
                }
                assert_eq!(schemas.validate_against(&format!("{body}/schema"), &example), Ok(()), "{path}");
                http::post(port, &target, example.to_string())
            }
        };
        let response = call.host("localhost").header("x-tidegate-uri", "/").send();
        assert_eq!(response.status(), status, "{path}: {}", response.body_text());

        let described = [status.to_string(), "default".into()].map(|status| format!("{operation}/responses/{status}"));
        let described = described.iter().find(|pointer| description.pointer(pointer).is_some()).unwrap();
        match body_schema_pointer(&description, described) {
            None => assert_ne!(response.header("content-type"), Some("application/json"), "{path}"),
            Some(body) => {
                let actual = response.json();
                assert_eq!(schemas.validate_against(&format!("{body}/schema"), &actual), Ok(()), "{path}: {actual}");
                for (name, value) in
                    [("ticket", &actual["ticket"]), ("id", &actual["id"]), ("id", &actual["bans"][1]["id"])]
                {
                    placeholders[name] = if value.is_null() { placeholders[name].take() } else { value.clone() };
                }
            }
        }
    }
}

#[test]
fn every_described_route_is_tried_and_every_admin_route_described() {
    let description = openapi_document();
    for (path, operations) in description["paths"].as_object().unwrap() {
        for method in operations.as_object().unwrap().keys() {
            assert!(API_CALLS_AND_STATUSES.iter().any(|call| (call.0, call.1) == (method, path)), "{method} {path}");
        }
    }
    let source = fs::read_to_string(repository_root().join("src/admin/routes.rs")).unwrap();
    let routes: Vec<_> = source
        .split(".route(")
        .filter_map(|call| call.trim_start().strip_prefix("\"/v1/")?.split_once("\","))
        .filter(|(_, handler)| !handler.trim_start().starts_with("any(no_such_route)"))
        .collect();
    assert!(routes.len() >= 10);
    for (route, _) in routes {
        assert!(description["paths"][format!("/v1/{route}")].is_object(), "{route}");
    }
}
