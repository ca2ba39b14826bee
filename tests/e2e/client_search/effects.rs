//! Tests that a search says of each record what the client's next request really meets.

use tidegate_testkit::e2e::captcha::mock_captcha_provider;

use super::*;

fn effects(instance: &TidegateProcess, query: &str) -> Value {
    columns(&search(instance, query)["records"], &["rule", "used", "effect"])
}

#[test]
fn a_budget_is_tried_with_the_clients_own_price_and_is_listed_when_it_refuses() {
    let policy = "
domain: quickstart
attributes: { phone: { type: phone, region: CN }, api_key: { type: secret } }
x-cost: &cost { by: phone.country, prices: { CN: 0.1 }, default: 0.6 }
rules:
  - { name: country, when: { path: /send }, key: [phone.country], limits: [{ budget: 1/10y, cost: *cost }] }
  - { name: spend, when: { path: /send }, limits: [{ budget: 9/10y, cost: *cost }] }
";
    on_every_store(policy, |instance| {
        let send = |phone: &str| instance.verdict(&json!({ "path": "/send", "phone": phone }));
        assert_eq!([send("+85251234567"), send("+85251234568")], ["allow", "reject"]);
        assert_eq!(effects(instance, "+85251234569"), json!([["country", 0.6, "reject"]]));
        let found = search(instance, "13800138000");
        assert_eq!((&found["records"], found["clients"].as_array().unwrap().len()), (&json!([]), 1));

        instance.run_admin_as_json("budget quickstart spend --trip");
        let records = search(instance, "13800138000")["records"].take();
        assert_eq!(columns(&records, &["rule", "effect", "shared", "id"]), json!([["spend", "reject", true, null]]));
    });
}

#[test]
fn a_ban_has_no_effect_once_the_policy_spares_its_client_or_drops_its_rule() {
    let instance = TidegateProcess::on_memory(LOGIN_POLICY);
    ban(&instance, "bob", OFFICE);
    assert_eq!(effects(&instance, OFFICE), json!([["pair", null, "ban"]]));

    instance.reload(&format!("{LOGIN_POLICY}allow: [{{ ip: {OFFICE} }}]\n"));
    assert_eq!(log_in(&instance, "bob", OFFICE), "allow");
    assert_eq!(effects(&instance, OFFICE), json!([["pair", null, null]]));
    assert_eq!(search(&instance, OFFICE)["clients"][0]["exempt"], true);
    assert_eq!(instance.run_admin_as_json("bans")["bans"][0]["unused"], false);

    instance.reload(&LOGIN_POLICY.replace("name: pair", "name: renamed"));
    assert_eq!(instance.run_admin_as_json("bans")["bans"][0]["unused"], true);
}

#[test]
fn a_captcha_pass_lifts_a_challenge_for_its_own_address() {
    let provider = mock_captcha_provider();
    let policy = format!(
        "
domain: quickstart
attributes: {{ user: {{}} }}
challenge: {{ provider: turnstile, secret_env: TURNSTILE_SECRET, verify_url: 'http://127.0.0.1:{}' }}
rules:
  - {{ name: source, when: {{ path: /a }}, key: [ip], limits: [{{ sliding: 1/hour, action: challenge }}] }}
  - {{ name: user, when: {{ path: /a }}, key: [user], limits: [{{ sliding: 1/hour, action: challenge }}] }}
",
        provider.port
    );
    on_every_store(&policy, |instance| {
        let (attributes, client) =
            (json!({ "path": "/a", "user": "ada", "ip": OFFICE }), format!("user=ada ip={OFFICE}"));
        let effects = |query: &str| columns(&search(instance, query)["records"], &["effect"]);
        assert_eq!([(); 2].map(|()| instance.verdict(&attributes)), ["allow", "challenge"]);
        assert_eq!(effects(&client), json!([["challenge"], ["challenge"]]));

        let solved = json!({ "domain": "quickstart", "attributes": attributes, "captcha_token": "good-1" });
        assert_eq!(instance.post_check(&solved).status(), 200);
        assert_eq!(effects(&client), json!([[null], [null]]));
        assert_eq!(effects("user=ada ip=203.0.113.9"), json!([["challenge"]]));
        let input = json!({ "domain": "quickstart", "attributes": { "user": "ada", "ip": OFFICE } });
        assert_eq!(post_ok(instance, "explain", &input)["decision"], "allow");
    });
}

#[test]
fn leased_quota_is_shown_apart_from_what_is_used() {
    let policy = "
domain: quickstart
attributes: { user: {} }
rules: [{ name: spend, key: [user], limits: [{ budget: 1000/10y, lease: 50 }] }]
";
    let redis = RedisServer::start();
    let [first, second] = [(); 2].map(|()| TidegateProcess::on_redis(policy, &redis));
    assert_eq!(second.count_allowed("ada", 24), 24);
    for instance in [&first, &second] {
        assert_eq!(effects(instance, "user=ada"), json!([["spend", 24, null]]));
    }
}

#[test]
fn other_clients_records_are_not_taken_for_the_clients_own() {
    let policy = "
domain: quickstart
attributes: { api_key: { type: secret }, user: {}, plan: {}, phone: { type: phone, region: CN } }
rules:
  - { name: api, when: { path: /api }, key: [api_key|ip], limits: [{ fixed: 1/10y }] }
  - { name: free, when: { path: /plan }, key: [user], limits: [{ fixed: 1/10y }] }
  - { name: gold, when: { path: /plan, plan: gold }, key: [user], replaces: [free], limits: [{ fixed: 9/10y }] }
  - { name: prefix, when: { path: /send }, key: [phone.prefix], limits: [{ fixed: 1/10y }] }
";
    let instance = TidegateProcess::on_memory(policy);
    for path in ["/api", "/plan", "/send"] {
        let request = json!({ "path": path, "ip": OFFICE, "user": "ada", "phone": "13800138000" });
        assert_eq!([(); 2].map(|()| instance.verdict(&request)), ["allow", "reject"]);
    }
    assert_eq!(effects(&instance, OFFICE), json!([["api", 1, "reject"]]));
    assert_eq!(effects(&instance, &format!("api_key=good ip={OFFICE}")), json!([["api", 1, null]]));

    let deciding = |query| columns(&search(&instance, query)["records"], &["depends_on"]);
    assert_eq!([deciding("user=ada"), deciding("user=ada plan=gold")], [json!([[[]]]), json!([[["path"]]])]);
    assert_eq!(search(&instance, "13800138001")["refusals"], json!([]));
    assert_eq!(search(&instance, "phone.prefix=+861380013")["refusals"][0]["last_5m"], 1);
}
