//! Tests the shipped Traefik and Caddy configs with the real programs.

use std::time::{Duration, Instant};

use serde_json::json;
use tidegate_testkit::{
    e2e::{
        captcha::mock_captcha_provider,
        forward_auth_proxy::ForwardAuthProxy::{self, Caddy, Traefik},
        http::{self, RequestBuilder},
        mock_server::MockServer,
        per_user_policy,
        proxy::ProxyProcess,
        starter_project::StarterProject,
        tidegate::TidegateProcess,
    },
    process::{eventually, free_port},
};

/// This edit makes Traefik take the test's client for a load balancer. The shipped Caddy config needs no such setting.
const TRAEFIK_TRUSTS_LOOPBACK: (&str, &str) = ("trustedIPs: []", "trustedIPs: [127.0.0.1]");

struct Site {
    proxy: ProxyProcess,
    tidegate: TidegateProcess,
    app: MockServer,
}

impl Site {
    fn start(kind: ForwardAuthProxy, policy: &str) -> Self {
        Self::start_with(kind, TidegateProcess::on_memory(policy), &[])
    }

    fn start_with(kind: ForwardAuthProxy, tidegate: TidegateProcess, edits: &[(&str, &str)]) -> Self {
        println!("behind {kind:?}");
        let app = MockServer::start();
        Self { proxy: kind.start_with_config_edits(&tidegate, &app, edits), tidegate, app }
    }

    fn get_as_ada(&self) -> RequestBuilder {
        self.proxy.get("/").user_id_header("ada")
    }
}

#[test]
#[ignore = "needs Traefik and Caddy; run scripts/test --all"]
fn the_client_gets_the_refusal_itself() {
    let policy = r#"
domain: quickstart
headers: ietf
rules:
  - { name: client, when: { path: / }, key: [ip], limits: [{ sliding: 1/hour }] }
  - { name: credit, when: { path: /paid }, key: [ip], limits: [{ balance: 1, cost: 1 }] }
  - { name: guesses, when: { path: /ban }, key: [ip], limits: [{ sliding: 1/hour, action: ban, for: 1d, status: 403 }] }
  - name: own
    when: { path: /own }
    refusal_body: { content_type: text/plain, template: "No.\n{status}" }
    limits: [{ fixed: 0/day, status: 502 }]
"#;
    for kind in ForwardAuthProxy::ALL {
        let Site { proxy, app, .. } = &Site::start(kind, policy);
        let (allowed, refused) = (proxy.get("/").send(), proxy.get("/").send());
        assert_eq!((allowed.status(), allowed.body_text()), (200, "from the app"));
        assert_eq!(allowed.header("ratelimit-policy"), (kind == Caddy).then_some("\"client\";q=1;w=3600"));
        assert_eq!((allowed.header("x-ratelimit-limit"), allowed.header("retry-after")), (None, None));

        assert_eq!((refused.status(), &refused.json()["error"]), (429, &json!("reject")));
        assert_eq!(refused.header("retry-after"), Some(&*refused.json()["retry_after"].to_string()));
        assert_eq!(refused.header("content-type"), Some("application/json"));
        assert_eq!(refused.header("cache-control"), Some("no-store"));
        assert!(refused.header("ratelimit").unwrap().starts_with("\"client\";r=0"));

        let page = proxy.get("/").header("accept", "text/html").send();
        assert_eq!((page.status(), page.header("content-type")), (429, Some("text/html; charset=utf-8")));
        assert!(page.body_text().contains("Too many requests"));
        let own = proxy.get("/own").send();
        assert_eq!((own.status(), own.body_text()), (502, "No.\n502"));

        assert_eq!(["/paid", "/paid", "/ban", "/ban"].map(|path| proxy.get(path).status()), [200, 402, 200, 403]);
        assert_eq!(proxy.get("/ban").send().json()["error"], "ban");
        assert_eq!(app.received().len(), 3);
    }
}

#[test]
#[ignore = "needs Caddy; run scripts/test --all"]
fn caddy_gives_an_allowed_client_legacy_quota_headers() {
    let site = Site::start(Caddy, &(per_user_policy("{ sliding: 5/hour }") + "headers: legacy"));
    let allowed = site.get_as_ada().send();
    assert_eq!((allowed.header("x-ratelimit-remaining"), allowed.header("ratelimit")), (Some("4"), None));
}

#[test]
#[ignore = "needs Traefik and Caddy; run scripts/test --all"]
fn a_challenge_redirects_a_browser_and_a_token_passes() {
    let provider = mock_captcha_provider();
    let policy = per_user_policy("{ fixed: 0/day, action: challenge }")
        + "challenge: { provider: turnstile, secret_env: TURNSTILE_SECRET, timeout: 20s, redirect: /captcha, "
        + &format!("verify_url: 'http://127.0.0.1:{}' }}", provider.port);
    for kind in ForwardAuthProxy::ALL {
        let site = Site::start(kind, &policy);
        assert_eq!(site.get_as_ada().status(), 403);
        let redirect = site.get_as_ada().header("accept", "text/html").send();
        assert_eq!((redirect.status(), redirect.header("location")), (303, Some("/captcha")));
        assert_eq!(site.get_as_ada().header("x-captcha-token", "good").status(), 200);
    }
}

#[test]
#[ignore = "needs Traefik and Caddy; run scripts/test --all"]
fn a_client_cannot_describe_its_own_request() {
    let policy = "
domain: quickstart
attributes: { plan: {}, to: { query: to } }
allow: { plan: free }
rules:
  - name: r
    when: { method: POST, path: /send, host: shop.example, to: ada }
    key: [ip]
    limits: [{ sliding: 1/hour }]
";
    for (kind, edits) in [(Caddy, &[][..]), (Traefik, &[]), (Traefik, &[TRAEFIK_TRUSTS_LOOPBACK])] {
        let site = Site::start_with(kind, TidegateProcess::on_memory(policy), edits);
        let send = || http::post(site.proxy.port, "/send?to=ada&plan=free&ip=192.0.2.9", "");
        assert_eq!(send().status(), 200);
        for (name, value) in [
            ("x-forwarded-method", "GET"),
            ("x-forwarded-uri", "/other"),
            ("x-forwarded-host", "other.example"),
            ("x-forwarded-for", "192.0.2.9"),
            ("x-tidegate-peer", "192.0.2.9"),
            ("x-tidegate-uri", "/other"),
            ("connection", "x-forwarded-method, x-forwarded-uri, x-forwarded-host, x-forwarded-for"),
        ] {
            assert_eq!(send().header(name, value).status(), 429, "{name}");
            assert_eq!(send().header(name, value).header(name, value).status(), 429, "{name} twice");
        }
    }
}

#[test]
#[ignore = "needs Traefik and Caddy; run scripts/test --all"]
fn clients_behind_a_trusted_load_balancer_are_told_apart() {
    let policy = "
domain: quickstart
client_ip: { trusted_proxies: [127.0.0.1] }
rules: [{ name: r, key: [ip], limits: [{ sliding: 1/hour }] }]
";
    for (kind, edits) in [(Caddy, &[][..]), (Traefik, &[TRAEFIK_TRUSTS_LOOPBACK])] {
        let site = Site::start_with(kind, TidegateProcess::on_memory(policy), edits);
        let status = |list| site.proxy.get("/").header("x-forwarded-for", list).status();
        assert_eq!(["192.0.2.1", "192.0.2.2", "192.0.2.3, 192.0.2.1"].map(status), [200, 200, 429]);
    }
}

#[test]
#[ignore = "needs Traefik and Caddy; run scripts/test --all"]
fn the_application_gets_tidegates_tags_and_ticket_and_never_a_clients() {
    let policy = per_user_policy("{ sliding: 1/hour, action: tag }, { sliding: 9/hour, refund_on: 5xx }");
    for kind in ForwardAuthProxy::ALL {
        let site = Site::start(kind, &policy);
        for call in [site.proxy.get("/"), site.get_as_ada(), site.get_as_ada()] {
            let forged = ["x-tidegate-tags", "x_tidegate_tags", "x-tidegate-ticket"];
            let call = forged.into_iter().fold(call, |call, name| call.header(name, "forged"));
            let response = call.header("x-echo", "x-tidegate-outcome: failure").send();
            assert!(response.headers.iter().all(|(name, _)| !name.contains("tidegate")), "{response:?}");
        }
        assert_eq!(site.get_as_ada().header("connection", "X-Tidegate-Tags, x-tidegate-ticket").status(), 200);

        let received = site.app.received();
        assert!(received.iter().flat_map(|request| &request.headers).all(|(_, value)| value != "forged"));
        let tags: Vec<_> = received.iter().map(|request| request.header("x-tidegate-tags")).collect();
        assert_eq!(tags, [None, None, Some("r"), Some("r")]);
        let report = json!({ "ticket": received[3].header("x-tidegate-ticket"), "status": 503 });
        assert_eq!(http::post(site.tidegate.http_port, "/v1/report", report.to_string()).status(), 204);
    }
}

#[test]
#[ignore = "needs Traefik and Caddy; run scripts/test --all"]
fn a_request_is_delayed_and_is_refunded_if_its_client_leaves() {
    for kind in ForwardAuthProxy::ALL {
        let site = Site::start(kind, &per_user_policy("{ concurrent: 1, burst: 1, delay: 300ms }"));
        assert_eq!(site.get_as_ada().status(), 200);
        let start = Instant::now();
        assert_eq!(site.get_as_ada().status(), 200);
        assert!(start.elapsed() >= Duration::from_millis(300));

        site.tidegate
            .reload("domain: quickstart\nrules: [{ name: all, limits: [{ concurrent: 1, burst: 1, delay: 25s }] }]");
        assert_eq!(site.get_as_ada().status(), 200);
        let dry_run_status = || site.tidegate.post_check(&json!({ "domain": "quickstart", "dry_run": true })).status();
        let waiting = site.get_as_ada().send_without_waiting();
        eventually("the request is held", || dry_run_status() == 429);
        drop(waiting);
        eventually("its slot is free", || dry_run_status() == 200);
        assert_eq!(site.app.received().len(), 3);
    }
}

const BODY_POLICY: &str = "
domain: quickstart
attributes: { phone: { body: phone } }
rules: [{ name: r, when: { method: POST }, key: [phone], if_missing: refuse, limits: [{ sliding: 1/hour }] }]
";
const MISSED_BODIES_METRIC: &str = "tidegate_missed_bodies_total{domain=\"quickstart\"}";

#[test]
#[ignore = "needs Traefik; run scripts/test --all"]
fn traefik_passes_the_body_to_tidegate_and_to_the_application() {
    let site = Site::start(Traefik, BODY_POLICY);
    let status = |path, body: &str| http::post(site.proxy.port, path, body).status();
    let large = json!({ "text": "x".repeat(500_000), "phone": "2" }).to_string();
    assert_eq!([status("/sms/send", "phone=1"), status("/sms/send", &large)], [200, 200]);
    for path in ["/sms/send", "/SMS/send", "/%73ms/send", "//sms%2Fsend"] {
        assert_eq!(status(path, "phone=2"), 429, "{path}");
    }
    let received = site.app.received();
    assert_eq!([received[0].body_text(), received[1].body_text()], ["phone=1", &large]);
    assert_eq!(status("/sms/send", &"x".repeat((1 << 20) + 1)), 401);
    assert_eq!(site.tidegate.metric(MISSED_BODIES_METRIC).unwrap_or(0), 0);
}

#[test]
#[ignore = "needs Traefik and Caddy; run scripts/test --all"]
fn a_body_that_does_not_come_is_reported() {
    for kind in ForwardAuthProxy::ALL {
        let site = Site::start(kind, BODY_POLICY);
        assert_eq!(http::post(site.proxy.port, "/other", "phone=1").status(), 400);
        assert_eq!(site.tidegate.metric(MISSED_BODIES_METRIC), Some(1));
        assert_eq!(site.tidegate.log_lines_containing("a rule reads the body").len(), 1);

        let upload = RequestBuilder::new(site.proxy.port, "PUT", "/other").body("phone=1");
        assert_eq!((upload.status(), site.app.received()[0].body_text()), (200, "phone=1"));
    }
}

#[test]
#[ignore = "needs Traefik and Caddy; run scripts/test --all"]
fn requests_are_refused_while_tidegate_is_down() {
    for (kind, status, retry_after) in [(Traefik, 500, None), (Caddy, 503, Some("1"))] {
        let mut site = Site::start(kind, &per_user_policy("{ sliding: 9/hour }"));
        site.tidegate.process.kill();
        let refused = site.get_as_ada().send();
        assert_eq!((refused.status(), refused.header("retry-after")), (status, retry_after));
        assert!(site.app.received().is_empty());
        site.tidegate.kill_and_restart();
        assert_eq!(site.get_as_ada().status(), 200);
    }
}

#[test]
#[ignore = "needs Caddy; run scripts/test --all"]
fn caddy_skips_a_dead_instance_and_can_fail_open() {
    let instances = format!("quickstart 127.0.0.1:{} ", free_port());
    let tidegate = TidegateProcess::on_memory(&per_user_policy("{ sliding: 2/hour }"));
    let mut site = Site::start_with(Caddy, tidegate, &[("## ", ""), ("quickstart ", &instances)]);
    assert_eq!([(); 4].map(|()| site.get_as_ada().status()), [200, 200, 429, 429]);

    site.tidegate.process.kill();
    eventually("a request passes", || {
        http::post(site.proxy.port, "/", "the body").header("x-tidegate-tags", "forged").status() == 200
    });
    let passed = &site.app.received()[2];
    assert_eq!((passed.body_text(), passed.header("x-tidegate-tags")), ("the body", None));
}

#[test]
#[ignore = "needs Traefik and Caddy; run scripts/test --all"]
fn a_decision_has_the_requests_id_and_trace() {
    const TRACE_ID: &str = "0af7651916cd43dd8448eb211c80319c";
    for kind in ForwardAuthProxy::ALL {
        let collector = MockServer::start();
        let flags = ["--otlp-endpoint", &format!("http://127.0.0.1:{}", collector.port)];
        let tidegate = TidegateProcess::start_with_cli_flags(&per_user_policy("{ fixed: 0/day }"), &flags);
        let site = Site::start_with(kind, tidegate, &[]);
        let call = site.get_as_ada().header("traceparent", format!("00-{TRACE_ID}-b7ad6b7169203331-01"));
        assert_eq!(call.header("x-request-id", "from-the-client").status(), 429);

        // Caddy replaces the client's ID with a UUID, and Traefik makes no ID.
        let id = if kind == Caddy { r"[0-9a-f]{8}-[0-9a-f]{4}" } else { "from-the-client" };
        let line = &site.tidegate.log_lines_containing("request_id")[0];
        assert!(regex::Regex::new(id).unwrap().is_match(line), "{line}");
        eventually("the span arrives", || {
            collector.received().iter().any(|spans| spans.body_text().contains(TRACE_ID))
        });
    }
}

#[test]
#[ignore = "needs Traefik and Caddy; scripts/test --all installs them"]
fn a_preflight_cannot_carry_a_number_past_the_sms_starter() {
    let policy = StarterProject::run_tidegate_init("sms").edited_policy(&[("domain: sms", "domain: quickstart")]);
    for kind in ForwardAuthProxy::ALL {
        let site = Site::start(kind, &policy);
        let preflight = |path| {
            let request = RequestBuilder::new(site.proxy.port, "OPTIONS", path);
            request.header("access-control-request-method", "POST").send().status()
        };
        assert_eq!([(); 2].map(|()| preflight("/sms/send")), [200, 200]);
        assert_eq!([(); 2].map(|()| preflight("/sms/send?phone=13800138000")), [200, 429]);
    }
}
