//! Tests behaviour that is specific to NGINX's `auth_request`.

use std::fs;

use tidegate_testkit::{
    e2e::{
        http,
        mock_server::MockServer,
        per_user_policy,
        proxy::{NGINX_CONFIG_PATH, ProxyProcess},
        tidegate::TidegateProcess,
    },
    process::free_port,
};

#[test]
fn an_internal_redirect_is_charged_once() {
    let (tidegate, app) = (
        TidegateProcess::on_memory(&(per_user_policy("{ sliding: 2/hour }") + "headers: legacy")),
        MockServer::start(),
    );
    let redirecting =
        "location /static { include tidegate/protect.conf; root .; try_files $uri /fallback; }\nlocation / {";
    let proxy =
        ProxyProcess::start_with_config_edits(NGINX_CONFIG_PATH, &tidegate, &app, &[("location / {", redirecting)]);

    let first = proxy.get("/static/missing").user_id_header("a").send();
    assert_eq!((first.body_text(), first.header("x-ratelimit-remaining")), ("from the app", Some("1")));
    assert_eq!([(); 2].map(|()| proxy.get("/static/missing").user_id_header("a").status()), [200, 429]);
    assert!(app.received()[0].first_line.starts_with("GET /fallback"));
}

#[test]
fn a_request_redirected_by_error_page_is_still_refused_with_429() {
    let (tidegate, app) = (TidegateProcess::on_memory(&per_user_policy("{ sliding: 1/hour }")), MockServer::start());
    let falling_back = "location /static { root .; log_not_found off; error_page 404 = /fallback; }\nlocation / {";
    let proxy =
        ProxyProcess::start_with_config_edits(NGINX_CONFIG_PATH, &tidegate, &app, &[("location / {", falling_back)]);
    assert_eq!([(); 2].map(|()| proxy.get("/static/missing").user_id_header("a").status()), [200, 429]);
}

#[test]
fn nginx_fails_over_from_a_stopped_instance() {
    let (tidegate, app) = (TidegateProcess::on_memory(&per_user_policy("{ fixed: 0/day }")), MockServer::start());
    let servers = format!("server 127.0.0.1:{}; server 127.0.0.1:8080 backup;", free_port());
    let proxy = ProxyProcess::start_with_config_edits(
        NGINX_CONFIG_PATH,
        &tidegate,
        &app,
        &[("server 127.0.0.1:8080;", &servers)],
    );
    assert_eq!(proxy.get("/").user_id_header("a").status(), 429);
}

#[test]
fn non_tidegate_403s_pass_unchanged() {
    let (tidegate, app) = (
        TidegateProcess::on_memory(&per_user_policy("{ fixed: 9/day }")),
        MockServer::with_handler(|_| (403, "no".into())),
    );
    let listing = "location /files/ { include tidegate/protect.conf; root .; }\nlocation / {";
    let proxy = ProxyProcess::start_with_config_edits(NGINX_CONFIG_PATH, &tidegate, &app, &[("location / {", listing)]);
    fs::create_dir(proxy.folder.path().join("files")).unwrap();

    let (from_app, from_nginx) =
        (proxy.get("/").user_id_header("a").send(), proxy.get("/files/").user_id_header("a").send());
    assert_eq!((from_app.status(), from_app.body_text()), (403, "no"));
    assert_eq!((from_nginx.status(), from_nginx.header("content-type")), (403, Some("text/html")));
    assert_eq!(proxy.get("/_tidegate").status(), 404);
}

#[test]
fn the_policy_chooses_the_status_and_a_body_still_arrives() {
    let policy = per_user_policy("{ sliding: 1/hour, status: 402 }") + "block: [{ user: evil }]";
    let (tidegate, app) = (TidegateProcess::on_memory(&policy), MockServer::start());
    let proxy = ProxyProcess::start(NGINX_CONFIG_PATH, &tidegate, &app);
    let post = |user| http::post(proxy.port, "/", "payload").user_id_header(user).send();

    assert_eq!([post("a").status(), post("a").status()], [200, 402]);
    assert_eq!(app.received()[0].body_text(), "payload");
    let blocked = post("evil");
    assert_eq!((blocked.status(), blocked.header("retry-after")), (403, None));
    assert_eq!(blocked.json()["error"], "block");
}

#[test]
fn malformed_or_excess_headers_do_not_make_nginx_fail_open() {
    let (tidegate, app) = (TidegateProcess::on_memory(&per_user_policy("{ fixed: 0/day }")), MockServer::start());
    let proxy = ProxyProcess::start(NGINX_CONFIG_PATH, &tidegate, &app);

    let control_byte = proxy.get("/").user_id_header("a").header("x-junk", b"a\x01b").send();
    assert_eq!((control_byte.status(), &control_byte.json()["error"]), (400, &"invalid".into()));
    let with_headers =
        |count| (0..count).fold(proxy.get("/").user_id_header("a"), |call, n| call.header(&format!("h{n}"), "1"));
    assert_eq!(with_headers(900).status(), 429);
    assert_eq!(with_headers(2000).status(), 400);
    assert_eq!(app.received().len(), 0);
}

#[test]
fn the_config_supplies_attributes_in_the_query() {
    let policy = "domain: quickstart\nattributes: { plan: {} }\n\
                  rules: [{ name: r, when: { plan: free tier }, limits: [{ fixed: 0/day }] }]";
    let (tidegate, app) = (TidegateProcess::on_memory(policy), MockServer::start());
    let proxy = ProxyProcess::start_with_config_edits(
        NGINX_CONFIG_PATH,
        &tidegate,
        &app,
        &[("/quickstart;", "/quickstart?plan=free+tier;")],
    );
    assert_eq!(proxy.get("/?plan=gold").status(), 429);
}

#[test]
fn auth_request_responses_have_no_body() {
    let tidegate = TidegateProcess::on_memory(&per_user_policy("{ sliding: 1/hour }"));
    let auth_request = || {
        http::get(tidegate.http_port, "/v1/auth-request/quickstart")
            .header("x-tidegate-uri", "/")
            .user_id_header("a")
            .send()
    };
    let (allowed, refused) = (auth_request(), auth_request());
    assert_eq!((allowed.status(), allowed.header("content-length")), (200, Some("0")));
    assert_eq!((refused.status(), refused.header("content-length")), (403, Some("0")));
    assert_eq!(refused.header("x-tidegate-status"), Some("429"));
    assert_eq!(http::get(tidegate.http_port, "/v1/auth-request/other").status(), 404);
}

#[test]
fn a_call_that_does_not_describe_its_request_fails_with_the_reason() {
    let (tidegate, app) = (TidegateProcess::on_memory(&per_user_policy("{ sliding: 1/hour }")), MockServer::start());
    for path in ["/v1/auth-request/quickstart?user=b", "/v1/gate/quickstart?user=b"] {
        let forward_auth = || {
            http::get(tidegate.http_port, path).header("x-forwarded-method", "GET").header("x-forwarded-uri", "/api")
        };
        let calls = [
            (http::get(tidegate.http_port, path).header("x-tidegate-peer", "192.0.2.1"), "lacks X-Tidegate-Uri"),
            (forward_auth(), "use /v1/forward-auth/DOMAIN"),
            (forward_auth().header("x-tidegate-uri", "/chosen-by-the-client"), "use /v1/forward-auth/DOMAIN"),
        ];
        for (call, reason) in calls {
            let response = call.send();
            assert!(response.status() == 400 && response.body_text().contains(reason), "{}", response.body_text());
        }
    }
    assert_eq!(tidegate.log_lines_containing("lacks X-Tidegate-Uri").len(), 1);

    // Behind NGINX, a client's own `X-Forwarded-Method` and `X-Forwarded-Uri` headers do not affect the decision.
    let proxy = ProxyProcess::start(NGINX_CONFIG_PATH, &tidegate, &app);
    let call = || proxy.get("/").user_id_header("a").header("x-forwarded-method", "GET").header("x-forwarded-uri", "/");
    assert_eq!([call().status(), call().status()], [200, 429]);
}
