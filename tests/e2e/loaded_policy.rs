//! Tests `GET /v1/policy`, which shows the loaded policies as they were written.

use std::fmt::Write;

use serde_json::{Value, json};
use tidegate_testkit::e2e::{http, tidegate::TidegateProcess};

const POLICY: &str = "domain: shop
attributes: { api_key: { header: x-api-key, type: secret } }
alerts: { webhook: 'http://127.0.0.1:9/hook-token' }
allow: { api_key: sk_live_1 }
rules:
  - name: api
    when: { path: /api/* }
    key: [api_key]
    limits:
      - { rate: 10/s, burst: 20 }
      - { sliding: 60/hour, action: ban, for: [10m, 1h, 24h] }
  - { name: spend, limits: [{ budget: 500/day }] }
";

fn policy_page(instance: &TidegateProcess, query: &str) -> Value {
    let response = http::get(instance.admin_port, &format!("/v1/policy?{query}")).host("localhost").send();
    assert_eq!(response.status(), 200, "{}", response.body_text());
    response.json()
}

#[test]
fn the_policy_is_shown_as_written_without_its_private_values() {
    let instance = TidegateProcess::on_memory(POLICY);
    let page = policy_page(&instance, "search=&offset=");
    let digest = page["domains"][0]["digest"].as_str().unwrap();
    let expected = json!({
        "domains": [{ "name": "shop", "digest": digest, "rule_count": 2, "block": null, "allow": r#"{ api_key: "****" }"# }],
        "rules": [
            {
                "domain": "shop",
                "name": "api",
                "settings": [{ "name": "when", "value": "{ path: /api/* }" }, { "name": "key", "value": "[api_key]" }],
                "limits": ["{ rate: 10/s, burst: 20 }", "{ sliding: 60/hour, action: ban, for: [10m, 1h, 24h] }"],
            },
            { "domain": "shop", "name": "spend", "settings": [], "limits": ["{ budget: 500/day }"] },
        ],
        "total": 2,
    });
    assert_eq!(page, expected);
    for (search, total) in [("BURST:+20", 1), ("key:+%5Bapi", 1), ("shop", 2), ("sk_live", 0), ("hook-token", 0)] {
        assert_eq!(policy_page(&instance, &format!("search={search}"))["total"], total, "{search}");
    }

    instance.reload(&POLICY.replace("burst: 20", "burst: 30"));
    let edited = policy_page(&instance, "");
    assert_eq!(edited["rules"][0]["limits"][0], "{ rate: 10/s, burst: 30 }");
    assert_ne!(edited["domains"][0]["digest"], digest);
}

#[test]
fn five_thousand_rules_are_searched_and_paged() {
    let mut policy = String::from("domain: shop\nrules:\n");
    for rule in 0..5000 {
        writeln!(policy, "- {{ name: r{rule}, when: {{ path: /p/{rule} }}, limits: [{{ rate: 1/s }}] }}").unwrap();
    }
    let instance = TidegateProcess::on_memory(&policy);
    for (query, total, count, first) in [
        ("", 5000, 50, json!("r0")),
        ("offset=4990", 5000, 10, json!("r4990")),
        ("offset=5000", 5000, 0, json!(null)),
        ("search=/p/49&offset=100", 111, 11, json!("r4989")),
    ] {
        let page = policy_page(&instance, query);
        let found = json!([page["total"], page["rules"].as_array().unwrap().len(), page["rules"][0]["name"]]);
        assert_eq!(found, json!([total, count, first]), "{query}");
    }
    for offset in ["-1", "x", "99999999999999999999"] {
        assert_eq!(
            http::get(instance.admin_port, &format!("/v1/policy?offset={offset}")).host("localhost").status(),
            400
        );
    }
}
