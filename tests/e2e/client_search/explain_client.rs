//! Tests `explain` on inputs that leave attributes out, and while the store is down.

use std::fs;

use tidegate_testkit::process::repository_root;

use super::*;

fn explain(instance: &TidegateProcess, domain: &str, attributes: &Value) -> Value {
    post_ok(instance, "explain", &json!({ "domain": domain, "attributes": attributes }))
}

#[test]
fn a_number_alone_gets_the_refusal_that_it_meets() {
    on_every_store(&fs::read_to_string(repository_root().join("examples/sms.yaml")).unwrap(), |instance| {
        let number = json!({ "phone": "138 0013 8000" });
        let fresh = explain(instance, "sms", &number);
        assert_eq!([&fresh["decision"], &fresh["counts"]], ["allow", "store"]);
        assert!(fresh["assumed"].as_str().unwrap().contains("rules were skipped. No counter or ban"), "{fresh}");

        let send = json!({ "method": "POST", "path": "/sms/send", "phone": "13800138000", "ip": OFFICE });
        assert_eq!(explain(instance, "sms", &send)["assumed"], Value::Null);
        let check = json!({ "domain": "sms", "attributes": send });
        assert_eq!([(); 2].map(|()| instance.post_check(&check).status()), [200, 429]);
        let refused = explain(instance, "sms", &number);
        assert_eq!([&refused["decision"], &refused["rule"]], ["reject", "sms-phone"]);
        assert_nearly(&refused["retry_after"], 60);
        assert_eq!(refused["message"], format!("Try again in {} seconds.", refused["retry_after"]));
        assert!(refused["assumed"].as_str().unwrap().starts_with("The input has no path, so this assumes"));
        assert_eq!(columns(&refused["rules"][2]["counters"], &["used", "fits"]), json!([[1, false], [1, true]]));

        assert_eq!(explain(instance, "sms", &send)["assumed"], Value::Null);
        assert_eq!(explain(instance, "sms", &json!({ "phone": "13800138000", "path": "/other" }))["decision"], "allow");
        assert_eq!(explain(instance, "sms", &json!({ "phone": "+33612345678" }))["rule"], "sms-country");
        assert_eq!(explain(instance, "sms", &json!({ "ip": OFFICE }))["decision"], "allow");
    });
}

#[test]
fn a_banned_login_is_explained_with_or_without_its_address() {
    let policy = LOGIN_POLICY.replace("key: [login, ip],", "key: [login, ip], if_missing: refuse,");
    on_every_store(&policy, |instance| {
        ban(instance, "bob", OFFICE);
        for (attributes, is_assumed) in [
            (json!({ "login": "Bob" }), true),
            (json!({ "login": "Bob", "path": "/login" }), true),
            (json!({ "login": "Bob", "path": "/login", "ip": OFFICE }), false),
        ] {
            let response = explain(instance, "quickstart", &attributes);
            assert_eq!([&response["decision"], &response["rule"], &response["tags"][0]], ["ban", "pair", "account"]);
            assert_eq!(response["assumed"].as_str().map(|text| text.contains(OFFICE)), is_assumed.then_some(true));
            let counters = &response["rules"][0]["counters"];
            assert_eq!(columns(counters, &["used", "fits", "banned"]), json!([[0, false, true]]), "{attributes}");
            assert_nearly(&counters[0]["ban_ends_in"], 3600);
            assert_nearly(&response["retry_after"], 3600);
        }
        let (_, text) = instance.run_admin(&["explain", "quickstart", "login=bob"]);
        for expected in ["ban by pair", "tagged account", "The input has no ip or path", "OVER, banned: "] {
            assert!(text.contains(expected), "{text}");
        }
        for attributes in [json!({ "login": "eve" }), json!({ "login": "bob", "ip": "203.0.113.9" })] {
            assert_eq!(explain(instance, "quickstart", &attributes)["decision"], "allow");
        }
    });
}

#[test]
fn a_locked_number_is_explained_without_its_purpose() {
    on_every_store(CODES_POLICY, |instance| {
        lock(instance, "13800138000");
        let response = explain(instance, "shop", &json!({ "phone": "138 0013 8000" }));
        assert_eq!([&response["decision"], &response["rule"]], ["ban", "codes.login"]);
        assert_eq!(response["assumed"], "The input has no purpose, so this assumes a code for `login`.");
        assert_nearly(&response["retry_after"], 1800);
    });
}

#[test]
fn no_assumption_refuses_a_client_by_a_limit_that_it_does_not_meet() {
    let instance = TidegateProcess::on_memory(
        "
domain: quickstart
attributes: { user: {} }
allow: [{ ip: 192.0.2.10 }]
rules:
  - { name: closed, when: { path: /admin }, limits: [{ fixed: 0/10y }] }
  - { name: api, when: { path: /api }, key: [user], limits: [{ fixed: 1/10y }] }
  - { name: pages, when: { path: /page }, key: [user|ip], limits: [{ fixed: 1/10y }] }
  - { name: partner, when: { ip: 192.0.2.20 }, replaces: [api], limits: [{ fixed: 9/10y }] }",
    );
    assert_eq!(instance.verdict(&json!({ "user": "ada", "path": "/api" })), "allow");
    assert_eq!(instance.verdict(&json!({ "ip": OFFICE, "path": "/page" })), "allow");
    for (attributes, decision) in [
        (json!({ "ip": OFFICE }), "reject"),
        (json!({ "user": "eve", "ip": OFFICE }), "allow"),
        (json!({ "user": "ada" }), "reject"),
        (json!({ "user": "eve" }), "allow"),
        (json!({ "user": "ada", "ip": "192.0.2.10" }), "allow"),
        (json!({ "user": "ada", "ip": "192.0.2.20" }), "allow"),
    ] {
        assert_eq!(explain(&instance, "quickstart", &attributes)["decision"], decision, "{attributes}");
    }
}

#[test]
fn after_a_restart_without_redis_explain_says_that_its_counts_are_local() {
    let mut redis = RedisServer::start();
    let flags = ["--store", &redis.url(), "--store-timeout", "30s", "--shutdown-delay", "0s"];
    let mut instance = TidegateProcess::start_with_cli_flags(LOGIN_POLICY, &flags);
    ban(&instance, "bob", OFFICE);
    redis.process.kill();
    instance.restart();
    for attributes in ["login=bob", "login=bob path=/login ip=198.51.100.7", "path=/other"] {
        assert_eq!(instance.run_admin_as_json(&format!("explain quickstart {attributes}"))["counts"], "local");
    }
    let assumed = instance.run_admin_as_json("explain quickstart login=bob")["assumed"].take();
    assert!(assumed.as_str().unwrap().ends_with("A skipped rule may refuse this client."), "{assumed}");
    let (_, text) = instance.run_admin(&["explain", "quickstart", "login=bob", "path=/login", "ip=198.51.100.7"]);
    assert!(text.contains("The store is down, so this uses local counts") && text.contains("USED HERE"), "{text}");
}
