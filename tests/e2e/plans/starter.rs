//! Tests what `tidegate init plans` writes, through Envoy with signed tokens and through NGINX with API keys.

use aws_lc_rs::hmac;
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use jiff::Timestamp;
use serde_json::json;
use tidegate_testkit::{
    e2e::{
        http::{self, HttpMessage},
        mock_server::MockServer,
        proxy::ProxyProcess,
        starter_project::StarterProject,
        tidegate::{TidegateProcess, run_tidegate_cli},
    },
    process::eventually,
    redis::RedisServer,
};

const SIGNING_KEY: &[u8] = b"the key with which the mock issuer signs";

fn signed_token(customer: &str, plan: &str) -> String {
    let claims = json!({
        "iss": "https://issuer.example.com", "aud": "https://api.example.com", "sub": customer, "plan": plan, "renews": 15,
    });
    let signed =
        [json!({ "alg": "HS256" }), claims].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
    let signature = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, SIGNING_KEY), signed.as_bytes());
    format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature))
}

/// Returns a parameter of the monthly quota in a `RateLimit` or `RateLimit-Policy` header.
fn quota_parameter(response: &HttpMessage, header: &str, name: &str) -> i64 {
    let quota = response.header(header).unwrap().split(", ").find(|item| item.starts_with("\"quota\";")).unwrap();
    quota.split(';').find_map(|parameter| parameter.strip_prefix(name)?.strip_prefix('=')).unwrap().parse().unwrap()
}

/// Starts Envoy with a mock issuer of tokens, and NGINX with the API key `k` of `acme`, who is on the pro plan.
fn start_proxies(
    project: &StarterProject,
    [for_envoy, for_nginx]: [&TidegateProcess; 2],
    app: &MockServer,
) -> (MockServer, [ProxyProcess; 2]) {
    let keys = json!({ "keys": [{ "kty": "oct", "alg": "HS256", "k": BASE64_URL_SAFE_NO_PAD.encode(SIGNING_KEY) }] });
    let issuer = MockServer::with_handler(move |_| (200, keys.to_string()));
    let issuer_port = format!("port_value: {}", issuer.port);
    let envoy = project.start_proxy("envoy/plans.yaml", for_envoy, app.port, &[("port_value: 9001", &issuer_port)]);
    let listed =
        [("# \"Bearer LONG-RANDOM-KEY\"", "\"Bearer k\""), ("# acme pro", "acme pro"), ("# acme 15", "acme 15")];
    (issuer, [envoy, project.start_proxy("nginx/plans.conf", for_nginx, app.port, &listed)])
}

/// Sends a request that also claims to come from another customer.
fn call(proxy: &ProxyProcess, path: &str, token: &str) -> HttpMessage {
    proxy.get(path).header("authorization", format!("Bearer {token}")).header("x-customer", "victim").send()
}

#[test]
fn both_proxies_report_outcomes_so_that_a_failed_request_costs_nothing() {
    let project = StarterProject::run_tidegate_init("plans");
    let instance = TidegateProcess::on_memory(&project.edited_policy(&[]));
    let app = MockServer::with_handler(|request| {
        (if request.first_line.contains("broken") { 500 } else { 200 }, String::new())
    });
    let (_issuer, [envoy, nginx]) = start_proxies(&project, [&instance; 2], &app);
    instance.run_admin_as_json("credit plans prepaid customer=acme --add 1 --id first");

    for (proxy, token) in [(&envoy, &*signed_token("acme", "pro")), (&nginx, "k")] {
        assert_eq!(["/api/reports/1", "/api/reports/broken"].map(|path| call(proxy, path, token).status()), [200, 500]);
    }
    eventually("all four outcomes arrive", || instance.reported_outcome_count("settled") == 4);
    let counters = instance.run_admin_as_json("inspect plans customer=acme")["counters"].take();
    assert_eq!([&counters[0]["used"], &counters[2]["remaining"]], [&json!(2), &json!(0.5)]);
}

#[test]
fn a_customer_keeps_one_count_across_plans_and_proxies_and_cannot_choose_either() {
    let (redis, app, project) = (RedisServer::start(), MockServer::start(), StarterProject::run_tidegate_init("plans"));
    let policy = project.edited_policy(&[("free: 1000, pro: 1M", "free: 2, pro: 4")]);
    let instances = [(); 2].map(|()| TidegateProcess::on_redis(&policy, &redis));
    let (_issuer, [envoy, nginx]) = start_proxies(&project, instances.each_ref(), &app);

    assert_eq!([&envoy, &nginx].map(|proxy| call(proxy, "/api/x", "invented").status()), [401, 401]);
    let free = signed_token("acme", "free");
    assert_eq!([(); 3].map(|()| call(&envoy, "/api/x?plan=pro", &free).status()), [200, 200, 429]);
    let upgraded = call(&nginx, "/api/x?plan=enterprise&customer=victim", "k");
    assert_eq!(
        [("ratelimit-policy", "q"), ("ratelimit", "r")].map(|(header, name)| quota_parameter(&upgraded, header, name)),
        [4, 1]
    );
    // The wait is rounded up and the test takes time, so the window ends within a minute of this.
    let end = Timestamp::from_second(Timestamp::now().as_second() + quota_parameter(&upgraded, "ratelimit", "t") + 1);
    assert_eq!(&end.unwrap().to_string()["YYYY-MM-".len()..][..8], "15T00:00");

    assert_eq!(
        [
            call(&nginx, "/api/reports/1", "k").status(),
            call(&envoy, "/api/reports", &signed_token("acme", "pro")).status()
        ],
        [402, 402]
    );
    assert_eq!([(); 2].map(|()| call(&envoy, "/api/x", &signed_token("acme", "pro")).status()), [200, 429]);
    assert_eq!(call(&envoy, "/api/x", &signed_token("acme", "enterprise")).status(), 200);
    assert!(app.received().iter().all(|request| request.header("x-customer") == Some("acme")));
    assert_eq!(
        instances[0].metric(r#"tidegate_plan_refusals_total{domain="plans",rule="quota",plan="free"}"#),
        Some(1)
    );

    let inspected = instances[1].run_admin(&["inspect", "plans", "customer=acme"]).1;
    assert!(inspected.contains("fixed unlimited/month (enterprise)") && !inspected.contains("99999"), "{inspected}");
}

#[test]
fn explain_names_a_spent_balance_without_being_given_a_path() {
    let instance = TidegateProcess::on_memory(&StarterProject::run_tidegate_init("plans").edited_policy(&[]));
    let explained = || instance.run_admin_as_json("explain plans customer=acme")["rule"].take();
    assert_eq!(explained(), json!(null));
    instance.run_admin_as_json("credit plans prepaid customer=acme --add 0.25 --id first");
    assert_eq!(instance.verdict_in("plans", &json!({ "customer": "acme", "path": "/api/reports" })), "allow");
    assert_eq!(explained(), "prepaid");
    let unreadable = instance.run_admin_as_json("explain plans customer=acme renews=2027-02-30 path=/api/x");
    assert_eq!(unreadable["message"], "The request's renews is not a day of the month, or a date such as 2027-03-15.");
    let by_number =
        json!({ "domain": "plans", "rule": "prepaid", "attributes": { "customer": 42 }, "add": 1, "id": 7 });
    let credited = http::post(instance.admin_port, "/v1/credit", by_number.to_string()).host("localhost").send();
    assert_eq!(credited.json()["key"], "customer=42");
}

#[test]
fn replay_measures_each_plan_against_its_own_limit() {
    let project = StarterProject::run_tidegate_init("plans");
    let line = |customer, plan| json!({ "time": "2027-03-01T10:00:00Z", "ip": "192.0.2.1", "path": "/api/reports", "customer": customer, "plan": plan });
    let lines = [("ada", "free", 12), ("bob", "pro", 12), ("cy", "enterprise", 3)]
        .map(|(customer, plan, count)| format!("{}\n", line(customer, plan)).repeat(count));
    std::fs::write(project.folder().join("access.log"), lines.concat()).unwrap();
    let arguments = ["replay", "--config", "policy.yaml", "access.log"];
    let (code, report) = run_tidegate_cli(project.folder(), &arguments);
    assert_eq!(code, 0, "{report}");
    for expected in [
        "27 requests, 1 refused",
        "fixed 1000/month (free): peak use of 1 key, against 1000: p50 12",
        "fixed unlimited/month (enterprise): peak use of 1 key, against no limit: p50 3",
        "the log has no renews, so `fixed N/month by plan` follows the calendar",
        "`balance 0` is left out, since the log has no top-ups",
    ] {
        assert!(report.contains(expected), "{expected}\n{report}");
    }
}
