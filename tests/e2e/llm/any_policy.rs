//! Tests that the external processor also serves limits that count no tokens.

use tidegate_testkit::{
    e2e::{mock_server::MockServer, proxy::ProxyProcess, tidegate::TidegateProcess},
    process::eventually,
};

use super::ENVOY_CONFIG_PATH;

#[test]
fn addresses_quota_headers_tags_and_outcomes_work() {
    let policy =
        "domain: llm\nheaders: ietf\nblock: [{ ip: 192.0.2.1 }]\nclient_ip: { trusted_proxies: [127.0.0.1] }\nrules:
        - { name: quota, key: [ip], limits: [{ sliding: 2/hour }, { concurrent: 1 }] }
        - { name: bulk, limits: [{ sliding: 1/hour, action: tag }] }";
    let (tidegate, app) = (TidegateProcess::on_memory(policy), MockServer::start());
    let envoy = ProxyProcess::start(ENVOY_CONFIG_PATH, &tidegate, &app);
    for settled in 1..=2 {
        let response = envoy.get("/").header("x-tidegate-tags", "forged").send();
        assert!(response.header("ratelimit-policy").unwrap().contains("q=2;w=3600"));
        eventually("the slot is free", || tidegate.reported_outcome_count("settled") == settled);
    }
    let received = app.received();
    assert_eq!(
        received.iter().map(|request| request.header("x-tidegate-tags")).collect::<Vec<_>>(),
        [None, Some("bulk")]
    );
    let refused = envoy.get("/").send();
    assert_eq!((refused.status(), &refused.json()["error"]), (429, &"reject".into()));
    assert_eq!(envoy.get("/").header("x-forwarded-for", "192.0.2.1").status(), 403);
}
