//! Tests the rates and the most refused clients of `/v1/fleet`.

use serde_json::{Value, json};
use tidegate_testkit::{
    e2e::{in_parallel, tidegate::TidegateProcess},
    managed_redis::{ProxiedRedis, start_sharded_endpoint},
    process::eventually,
    redis::RedisServer,
};

use super::{await_answer, columns, get, on_redis_and_cluster, send, start_instances};

const POLICY: &str = "
domain: quickstart
attributes: { user: {}, api_key: { type: secret }, phone: { type: phone } }
block: { user: mallory }
rules:
  - { name: route, key: route|method, limits: [{ fixed: 900/day }] }
  - { name: user, key: user, limits: [{ fixed: 2/day }, { fixed: 1/week, action: tag }] }
  - { name: key, key: api_key, limits: [{ fixed: 0/day }] }
  - { name: phone, key: phone, limits: [{ fixed: 900/day }] }
  - { name: closed, when: { method: PUT }, limits: [{ fixed: 0/day }] }
";

/// Returns the rule, the verdict and the total of each series.
fn totals(fleet: &Value) -> Value {
    let series = fleet["rates"]["series"].as_array().unwrap().iter().map(|series| {
        let counts = series["counts"].as_array().unwrap();
        assert_eq!(fleet["rates"]["seconds"], counts.len());
        json!([series["rule"], series["verdict"], counts.iter().map(|count| count.as_u64().unwrap()).sum::<u64>()])
    });
    series.collect()
}

fn refusals(fleet: &Value) -> Value {
    columns(&fleet["most_refused"], &["rule", "label", "last_5m"])
}

fn assert_instances_add_up_exactly(url: &str) {
    let instances = start_instances::<3>(POLICY, url);
    in_parallel(300, 8, |index| instances[index % 3].verdict(&json!({ "user": "ada" })));
    instances[1].reload(&POLICY.replace("rules:", "rules:\n  - { name: new, limits: [{ fixed: 900/day }] }"));
    send(&instances[1], &json!({ "user": "ada" }), 2);

    let expected = json!([[null, "allow", 2], ["user", "reject", 300], ["user", "tag", 1]]);
    for instance in &instances {
        let fleet = await_answer(instance, "/v1/fleet", totals, &expected);
        assert_eq!(refusals(&fleet), json!([["user", "user=ada", 300]]));
    }
}

#[test]
fn all_instances_add_up_exactly_and_a_reload_empties_nothing() {
    on_redis_and_cluster(assert_instances_add_up_exactly);
}

#[test]
fn instances_add_up_on_managed_redis() {
    let sharded = start_sharded_endpoint();
    assert_instances_add_up_exactly(&sharded.url());
    let serverless = ProxiedRedis::start_serverless("redis-server");
    assert_instances_add_up_exactly(&serverless.url().replace("redis:", "redis+cluster:"));
}

#[test]
fn every_refusal_names_its_client() {
    let instance = TidegateProcess::on_memory(POLICY);
    for target in ["ip=203.0.113.0/24", "phone=+8613800138000"] {
        instance.run_admin_as_json(&format!("block quickstart {target}"));
    }
    let requests = [
        json!({ "api_key": "key-one" }),
        json!({ "api_key": "key-two" }),
        json!({ "ip": "198.51.100.1", "method": "PUT", "user": "ada" }),
        json!({ "ip": "198.51.100.2", "method": "PUT" }),
        json!({ "ip": "198.51.100.3", "user": "mallory" }),
        json!({ "ip": "203.0.113.4", "user": "bob" }),
        json!({ "ip": "198.51.100.5", "user": "bob", "phone": "+86 138 0013 8000" }),
        json!({ "ip": "198.51.100.6", "user": "eve", "phone": "no number" }),
    ];
    for (index, request) in requests.iter().enumerate() {
        send(&instance, request, requests.len() - index);
    }

    let fleet = get(&instance, "/v1/fleet");
    let label = |index: usize| {
        let row = fleet["most_refused"].as_array().unwrap().iter().find(|row| row["last_5m"] == requests.len() - index);
        row.map(|row| format!("{} {}", row["rule"].as_str().unwrap_or("-"), row["label"].as_str().unwrap())).unwrap()
    };
    assert_ne!(label(0), label(1));
    assert_eq!(
        (0..requests.len()).map(|index| label(index).split('#').next().unwrap().into()).collect::<Vec<String>>(),
        [
            "key api_key=****",
            "key api_key=****",
            "closed user=ada",
            "closed ip=198.51.100.2",
            "- user=mallory",
            "- ip=203.0.113.4",
            "- phone=+86138****8000",
            "phone user=eve",
        ]
    );
    let status = get(&instance, "/v1/status");
    let listed = status["domains"][0]["most_refused"].as_array().unwrap();
    assert!(listed.contains(&json!({ "rule": "closed", "key": "user=ada", "count": 6 })), "{status}");
}

#[test]
fn a_killed_instance_leaves_no_burst_behind() {
    let redis = RedisServer::start();
    let [mut killed, other] = start_instances(POLICY, &redis.url());
    send(&killed, &json!({ "method": "PUT" }), 30);
    await_answer(&other, "/v1/fleet", totals, &json!([["closed", "reject", 30]]));

    killed.kill_and_restart();
    assert_eq!(totals(&get(&killed, "/v1/fleet")), json!([]));
    await_answer(&other, "/v1/fleet", totals, &json!([]));
}

#[test]
fn details_are_published_encrypted_and_only_while_somebody_asks() {
    let redis = RedisServer::start();
    let [refusing, asked] = start_instances(POLICY, &redis.url());
    let keys = |pattern| redis.query::<Vec<String>>(&["KEYS", pattern]);
    send(&refusing, &json!({ "user": "mallory" }), 1);
    assert_eq!((keys("*#fleet:summary:*").len(), keys("*#fleet:details:*").len()), (2, 0));

    await_answer(&asked, "/v1/fleet", refusals, &json!([[null, "user=mallory", 1]]));
    for key in keys("*#fleet*") {
        assert!(redis.query::<i64>(&["PTTL", &key]) > 0, "{key}");
        assert!(!String::from_utf8_lossy(&redis.query::<Vec<u8>>(&["GET", &key])).contains("mallory"));
    }
    eventually("the details are gone", || keys("*#fleet:details:*").is_empty());
}
