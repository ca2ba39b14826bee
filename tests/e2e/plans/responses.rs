//! Tests what a customer sees of a plan: quota headers, messages and the policy's own refusal body, through every
//! proxy. Also tests the alerts that name a customer.

use serde_json::{Value, json};
use tempfile::TempDir;
use tidegate_testkit::{
    e2e::{
        grpc::{GrpcClient, parse_descriptor},
        http::{self, HttpMessage},
        mock_server::MockServer,
        proxy::{ENVOY_AUTHZ_CONFIG_PATH, ENVOY_RLS_CONFIG_PATH, NGINX_CONFIG_PATH, ProxyProcess},
        tidegate::{TidegateProcess, run_tidegate_cli},
    },
    process::eventually,
    redis::RedisServer,
};

const PROXY_CONFIGS: [&str; 3] = [ENVOY_RLS_CONFIG_PATH, ENVOY_AUTHZ_CONFIG_PATH, NGINX_CONFIG_PATH];
const BODY_POLICY: &str = r#"
domain: quickstart
headers: ietf
attributes: { customer: { query: customer }, plan: { query: plan } }
block: { customer: blocked }
refusal_body:
  content_type: Application/Problem+JSON
  template: |
    {"title": "{message}", "status": {status}, "rule": {rule}, "retry": {retry_after},
     "quota": {"plan": {plan}, "limit": {limit}, "used": {used}, "left": {remaining}}}
rules:
  - name: quota
    when: { path: /quota }
    key: [customer]
    message: '请 "{plan}" $uri {limit}'
    limits: [{ sliding: { by: plan, values: { free: 1, pro: 2, top: unlimited }, default: 1, per: 30d } }]
  - { name: prepaid, when: { path: /prepaid }, key: [customer], limits: [{ balance: 0.1, cost: 0.25 }] }
  - { name: spend, when: { path: /spend }, limits: [{ budget: 7/day, cost: 8 }] }
  - name: xml
    when: { path: /xml }
    message: "<请> &\n{status}"
    refusal_body: { content_type: text/xml, template: '<e left="{remaining}">{message}</e>' }
    limits: [{ budget: 7/day, cost: 8 }]
"#;

fn status_and_type(response: &HttpMessage) -> (u16, &str) {
    (response.status(), response.header("content-type").unwrap())
}

fn check(tidegate: &TidegateProcess, attributes: &Value) -> HttpMessage {
    tidegate.post_check(&json!({ "domain": "quickstart", "attributes": attributes }))
}

#[test]
fn every_proxy_gives_the_policys_body_with_the_customers_numbers() {
    let (tidegate, app) = (TidegateProcess::on_memory(BODY_POLICY), MockServer::start());
    for (customer, config) in PROXY_CONFIGS.into_iter().enumerate() {
        let proxy = ProxyProcess::start(config, &tidegate, &app);
        let get = |path: &str, plan: &str| proxy.get(&format!("{path}?customer={customer}&plan={plan}")).send();

        assert_eq!(get("/quota", "free").header("ratelimit-policy"), Some(r#""quota";q=1;w=2592000"#));
        assert_eq!(get("/quota", "pro").header("ratelimit-policy"), Some(r#""quota";q=2;w=2592000"#));
        let refusal = get("/quota", "pro");
        assert_eq!(status_and_type(&refusal), (429, "application/problem+json"), "{config}");
        let retry: u64 = refusal.header("retry-after").unwrap().parse().unwrap();
        let quota = json!({ "plan": "pro", "limit": 2, "used": 2, "left": 0 });
        let expected =
            json!({ "title": "请 \"pro\" $uri 2", "status": 429, "rule": "quota", "retry": retry, "quota": quota });
        assert_eq!(refusal.json(), expected, "{config}");
        let unlimited = get("/quota", "top");
        assert_eq!((unlimited.status(), unlimited.header("ratelimit")), (200, None));

        let empty = get("/prepaid", "");
        assert_eq!(status_and_type(&empty), (402, "application/problem+json"), "{config}");
        assert_eq!([empty.header("retry-after"), empty.header("ratelimit")], [None, None]);
        let quota = json!({ "plan": null, "limit": 0.1, "used": 0, "left": 0.1 });
        let expected = json!({ "title": "Your credit has run out.", "status": 402, "rule": "prepaid", "retry": null, "quota": quota });
        assert_eq!(empty.json(), expected, "{config}");

        let no_numbers = json!({ "plan": null, "limit": null, "used": null, "left": null });
        assert_eq!(get("/spend", "").json()["quota"], no_numbers);
        let blocked = proxy.get("/?customer=blocked").header("accept", "text/html").send().json();
        assert_eq!((&blocked["status"], &blocked["quota"]), (&json!(403), &no_numbers));

        let xml = get("/xml", "");
        assert_eq!(status_and_type(&xml), (429, "text/xml; charset=utf-8"));
        assert_eq!(xml.body_text(), r#"<e left="7">&lt;请&gt; &amp;&#10;429</e>"#);
    }
}

#[test]
fn the_gate_and_the_check_api_give_the_body_too() {
    let (tidegate, body) = (TidegateProcess::on_memory(BODY_POLICY), r#"<e left="7">&lt;请&gt; &amp;&#10;429</e>"#);
    let gate = http::get(tidegate.http_port, "/v1/gate/quickstart").header("x-tidegate-uri", "/xml").send();
    assert_eq!((status_and_type(&gate), gate.body_text()), ((429, "text/xml; charset=utf-8"), body));

    let refusal = check(&tidegate, &json!({ "path": "/xml" }));
    assert_eq!(status_and_type(&refusal), (429, "application/json"));
    let fields = ["decision", "content_type", "body"].map(|field| refusal.json()[field].take());
    assert_eq!(fields, ["reject", "text/xml; charset=utf-8", body]);
}

#[test]
fn envoys_status_has_the_plans_limit_and_none_for_unlimited() {
    let tidegate = TidegateProcess::on_memory(BODY_POLICY);
    let client = GrpcClient::connect(tidegate.grpc_port);
    let limits = ["free", "pro", "top"].map(|plan| {
        let descriptor = parse_descriptor(&format!("path=/quota customer={plan} plan={plan}"));
        client.should_rate_limit(vec![descriptor]).statuses.remove(0).current_limit.map(|limit| limit.requests_per_unit)
    });
    assert_eq!(limits, [Some(1), Some(2), None]);
}

#[test]
fn the_largest_body_arrives_whole_and_a_browser_gets_the_policys_page() {
    let (message, filler) = ("\u{1}".repeat(1024), "请".repeat(2000));
    let policy = json!({
        "domain": "quickstart",
        "refusal_page": format!("<p>{}", "{wait}".repeat(1350)),
        "refusal_body": { "template": format!("[\"{}{filler}\"]", "{message}".repeat(7)) },
        "rules": [{ "name": "r", "message": message, "limits": [{ "sliding": "1/30d" }] }],
    });
    let (tidegate, app) = (TidegateProcess::on_memory(&policy.to_string()), MockServer::start());
    assert_eq!(tidegate.count_allowed("ada", 1), 1);
    for config in PROXY_CONFIGS {
        let proxy = ProxyProcess::start(config, &tidegate, &app);
        assert!(proxy.get("/").send().json() == json!([message.repeat(7) + &filler]), "{config}");
        let page = proxy.get("/").header("accept", "text/html").send();
        assert_eq!(status_and_type(&page), (429, "text/html; charset=utf-8"), "{config}");
    }
}

#[test]
fn validate_reports_a_body_or_message_that_cannot_work() {
    let folder = TempDir::new().unwrap();
    let body = |content_type, template: &str| {
        format!("refusal_body: {{ content_type: '{content_type}', template: '{template}' }}")
    };
    for (option, code, expected) in [
        (body("image/png", "x"), 1, "cannot be escaped for the content type `image/png`"),
        (body("text/plain; charset=gbk", "x"), 1, "the body is UTF-8, not `gbk`"),
        (body("application/json", r#"{"a": {limt}}"#), 1, "did you mean `{limit}`?"),
        (body("application/json", r#"{"a": "{{ message }}"}"#), 1, "did you mean `{message}`?"),
        (body("text/plain", "{customer}"), 1, "`{customer}` would not be filled in"),
        (body("application/json", r#"{"a": {limit},}"#), 1, "does not give valid JSON"),
        (body("application/json", r#"{"a": -{limit}}"#), 1, "does not give valid JSON"),
        (body("application/json", "{{rule}: 1}"), 1, "does not give valid JSON"),
        (body("text/plain", &"{message}".repeat(9)), 1, "larger than 48 KiB"),
        (body("text/html", "<script>if (a) {go}</script>{message}"), 0, ": ok"),
        (body("application/vnd.api+json; v=2", r#"{"a":{"b":[{},{used}]}}"#), 0, ": ok"),
        ("message: '{remainig} left'".into(), 0, "did you mean `{remaining}`?"),
        ("alert_at: [10]".into(), 1, "not a whole percentage"),
    ] {
        let policy = format!("domain: d\nrules: [{{ name: r, limits: [{{ fixed: 1/day, {option} }}] }}]");
        std::fs::write(folder.path().join("p.yaml"), policy).unwrap();
        let (exit_code, output) = run_tidegate_cli(folder.path(), &["validate", "p.yaml"]);
        assert!(exit_code == code && output.contains(expected), "{option}: {output}");
    }
}

#[test]
fn two_instances_raise_each_customers_alert_once() {
    let (redis, json_hook) = (RedisServer::start(), MockServer::start());
    let slack = MockServer::with_handler(|_| (200, "ok".into()));
    let policy = format!(
        "domain: quickstart\nattributes: {{ customer: {{}}, plan: {{}} }}\n\
         alerts: [{{ webhook: 'http://127.0.0.1:{}/' }}, {{ webhook: 'http://127.0.0.1:{}/', format: slack }}]\n\
         rules:\n\
         - {{ name: quota, key: customer, alert_at: 50%, limits: [{{ fixed: {{ by: plan, values: {{ free: 6 }}, per: day }} }}] }}\n\
         - {{ name: prepaid, key: customer, limits: [{{ balance: 1, cost: 0.25, alert_at: [0.5] }}] }}\n",
        json_hook.port, slack.port,
    );
    let instances = [(); 2].map(|()| TidegateProcess::on_redis(&policy, &redis));
    for instance in instances.iter().cycle().take(6) {
        check(instance, &json!({ "customer": "acme", "plan": "free" }));
    }
    eventually("the alerts are delivered", || slack.received().len() >= 3 && json_hook.received().len() >= 3);
    let mut texts: Vec<_> = slack.received().iter().map(|post| post.json()["text"].to_string()).collect();
    texts.sort();
    let [out, low, half] = &texts[..] else { panic!("{texts:?}") };
    assert_eq!(out, r#""Tidegate: quickstart/prepaid has run out of credit, with 0 of 1 left. Key: customer=acme""#);
    assert!(low.starts_with("\"Tidegate: quickstart/prepaid is low on credit, with 0"), "{low}");
    assert!(half.contains("quota has reached 50% of its limit on the free plan (fixed 6/day), with "), "{half}");

    let alert = json_hook.received().iter().map(HttpMessage::json).find(|alert| alert["rule"] == "quota").unwrap();
    let fields = ["key", "plan", "level", "ceiling"].map(|field| &alert[field]);
    assert_eq!(json!(fields), json!(["customer=acme", "free", "50%", 6]));
    let logged = |text| instances.iter().map(|instance| instance.log_lines_containing(text).len()).sum::<usize>();
    assert_eq!([logged("quota alert"), logged("balance alert")], [1, 2]);
}

#[test]
fn use_that_three_instances_admitted_during_an_outage_alerts_afterwards_and_names_a_secret_by_its_digest() {
    let (redis, hook) = (RedisServer::start(), MockServer::start());
    let policy = format!(
        "domain: quickstart\nattributes: {{ customer: {{ type: secret }} }}\nalerts: {{ webhook: 'http://127.0.0.1:{}/' }}\n\
         rules: [{{ name: quota, key: customer, limits: [{{ fixed: 10/month, alert_at: 50% }}] }}]",
        hook.port,
    );
    let instances = [(); 3].map(|()| TidegateProcess::start_with_cli_flags(&policy, &["--store", &redis.url()]));
    redis.process.signal("STOP");
    for instance in instances.iter().cycle().take(6) {
        assert_eq!(instance.verdict(&json!({ "customer": "acme" })), "allow");
    }
    redis.process.signal("CONT");

    eventually("the alert is delivered", || !hook.received().is_empty());
    let (alert, usage) = (hook.received()[0].json(), instances[0].run_admin_as_json("usage quickstart quota"));
    let digest = &usage["usage"][0]["key"].as_str().unwrap()["customer=".len()..][.."#01234567".len()];
    assert_eq!([&alert["level"], &alert["key"]], ["50%", &format!("customer=****{digest}")]);
}
