//! Tests what `/v1/forward-auth` reads from a call, and what it reports.

use serde_json::json;
use tidegate_testkit::{
    e2e::{
        http::{self, RequestBuilder},
        per_user_policy,
        tidegate::TidegateProcess,
    },
    redis::RedisServer,
};

const ROUTE: &str = "/v1/forward-auth/quickstart";
const FORWARDED_HEADERS: [(&str, &str); 4] = [
    ("x-forwarded-method", "POST"),
    ("x-forwarded-uri", "/send"),
    ("x-forwarded-host", "api.example"),
    ("x-forwarded-for", "192.0.2.1"),
];

fn with_headers<'a>(call: RequestBuilder, headers: impl IntoIterator<Item = (&'a str, &'a str)>) -> RequestBuilder {
    headers.into_iter().fold(call, |call, (name, value)| call.header(name, value))
}

fn forwarded_call(tidegate: &TidegateProcess) -> RequestBuilder {
    with_headers(http::get(tidegate.http_port, ROUTE), FORWARDED_HEADERS)
}

#[test]
fn the_calls_query_method_and_tidegate_headers_supply_nothing() {
    let tidegate = TidegateProcess::on_memory(
        "
domain: quickstart
attributes: { plan: { header: x-tidegate-plan, query: plan } }
allow: { plan: free }
rules: [{ name: r, when: { method: POST, path: /send, host: api.example }, key: [ip], limits: [{ sliding: 1/hour }] }]
",
    );
    let forged_call = |method| {
        let target = format!("{ROUTE}?plan=free&ip=192.0.2.9&path=/other&method=GET&cost=0&dry_run=true");
        let forged = [
            ("x-tidegate-plan", "free"),
            ("x-tidegate-peer", "192.0.2.9"),
            ("x-tidegate-method", "GET"),
            ("x-tidegate-uri", "/other"),
            ("x-tidegate-host", "other.example"),
        ];
        with_headers(
            RequestBuilder::new(tidegate.http_port, method, &target),
            forged.into_iter().chain(FORWARDED_HEADERS),
        )
    };
    assert_eq!(["GET", "POST", "HEAD", "DELETE"].map(|method| forged_call(method).status()), [200, 429, 429, 429]);
    assert_eq!(forwarded_call(&tidegate).status(), 429);
    let repeat = with_headers(http::get(tidegate.http_port, &format!("/repeat{ROUTE}")), FORWARDED_HEADERS);
    assert_eq!(repeat.send().json()["error"], "no_such_route");
}

#[test]
fn a_call_that_does_not_describe_one_request_fails_with_the_reason() {
    let tidegate = TidegateProcess::on_memory(&per_user_policy("{ sliding: 1/hour }"));
    let assert_fails = |call: RequestBuilder, reason: String| {
        let response = call.send();
        assert!(response.status() == 400 && response.body_text().contains(&reason), "{}", response.body_text());
    };
    for (name, value) in FORWARDED_HEADERS {
        let others = FORWARDED_HEADERS.into_iter().filter(|header| header.0 != name);
        let without = || with_headers(http::get(tidegate.http_port, ROUTE), others.clone());
        assert_fails(without(), format!("lacks {name}"));
        if name != "x-forwarded-host" {
            assert_fails(without().header(name, ""), format!("lacks {name}"));
        }
        if name != "x-forwarded-for" {
            assert_fails(forwarded_call(&tidegate).header(name, value), format!("{name} twice"));
        }
    }
    assert_eq!(tidegate.log_lines_containing("lacks x-forwarded-method").len(), 1);

    assert_eq!(http::get(tidegate.http_port, "/v1/forward-auth/other").status(), 404);
    assert_eq!(tidegate.metric("tidegate_unknown_domain_total{door=\"forward_auth\"}"), Some(1));
}

#[test]
fn the_last_forwarded_address_is_the_peer() {
    let tidegate = TidegateProcess::on_memory(
        "domain: quickstart\nclient_ip: { trusted_proxies: [10.0.0.0/8] }\nblock: { ip: 198.51.100.7 }\nrules: []",
    );
    for (lines, status) in [
        (&["198.51.100.7"][..], 403),
        (&["192.0.2.9, 198.51.100.7"], 403),
        (&["198.51.100.7, 192.0.2.9"], 200),
        (&["198.51.100.7", "192.0.2.9"], 200),
        (&["192.0.2.9, 198.51.100.7", "10.0.0.2 , 10.0.0.1"], 403),
        (&["198.51.100.7, 192.0.2.9, 10.0.0.1"], 200),
        (&["192.0.2.9,"], 400),
        (&["192.0.2.9, unknown"], 400),
    ] {
        let call = lines.iter().fold(forwarded_call(&tidegate), |call, line| call.header("x-forwarded-for", line));
        assert_eq!(call.status(), status, "{lines:?}");
    }
}

#[test]
fn limits_that_the_proxy_cannot_serve_are_reported_at_once() {
    let tidegate = TidegateProcess::on_memory(&per_user_policy("{ concurrent: 1 }, { bandwidth: { download: 1k } }"));
    let call = || forwarded_call(&tidegate).user_id_header("ada").send();
    let allowed = call();
    assert_eq!(tidegate.log_lines_containing("this rule needs outcomes").len(), 1);
    assert_eq!(tidegate.log_lines_containing("applies no bandwidth").len(), 1);
    assert_eq!(call().status(), 429);

    // The application can still free the slot.
    let report = json!({ "ticket": allowed.header("x-tidegate-ticket"), "status": 200 });
    assert_eq!(http::post(tidegate.http_port, "/v1/report", report.to_string()).status(), 204);
    assert_eq!(call().status(), 200);
}

#[test]
fn a_delay_beyond_traefiks_timeout_is_refused() {
    let policy = per_user_policy("{ rate: 1/minute, burst: 1, delay_beyond: 0 }");
    let tidegate = TidegateProcess::start_with_cli_flags(&policy, &["--max-hold", "2m"]);
    assert_eq!([(); 2].map(|()| forwarded_call(&tidegate).user_id_header("ada").status()), [200, 429]);
}

#[test]
fn a_store_error_refuses_the_request() {
    let mut redis = RedisServer::start();
    let policy = per_user_policy("{ sliding: 9/hour, on_store_error: error }");
    let tidegate = TidegateProcess::start_with_cli_flags(&policy, &["--store", &redis.url()]);
    redis.process.kill();
    let response = forwarded_call(&tidegate).user_id_header("ada").send();
    assert_eq!((response.status(), &response.json()["error"]), (503, &json!("store_unavailable")));
}
