//! Tests the search for one client, `lift`, the labels in `bans`, and `explain` on a client's attributes alone.

mod commands;
mod effects;
mod explain_client;
mod lift_and_labels;
mod search_route;

use serde_json::{Value, json};
use tidegate_testkit::{
    cluster::RedisCluster,
    e2e::{
        http::{self, HttpMessage},
        tidegate::TidegateProcess,
    },
    process::eventually,
    redis::RedisServer,
};

const LOGIN_POLICY: &str = "
domain: quickstart
attributes: { login: { type: email }, api_key: { type: secret }, user: {} }
block: [{ ip: 192.0.2.0/24 }]
rules:
  - { name: pair, when: { path: /login }, key: [login, ip], limits: [{ sliding: 1/hour, action: ban, for: 1h }] }
  - { name: account, when: { path: /login }, key: [login], limits: [{ sliding: 1/hour, action: tag }] }
  - { name: keys, when: { path: /api }, key: [api_key], limits: [{ fixed: 2/10y }] }
  - { name: pages, when: { path: /page }, key: [user, ip], limits: [{ fixed: 5/10y }] }
";

const CODES_POLICY: &str = "
domain: shop
attributes: { phone: { type: phone, region: CN } }
providers: { trial: { type: log } }
codes: { login: { to: phone, text: '{code}', providers: trial, attempts: 2, lock: 30m } }
rules:
  - { name: number, when: { operation: send }, key: [phone], limits: [{ sliding: 1/hour }] }
  - { name: prefix, when: { operation: send }, key: [phone.prefix], limits: [{ sliding: 9/hour }] }
";

const OFFICE: &str = "198.51.100.7";

/// Runs `test` against an instance on memory, then on Redis, and then on Cluster.
fn on_every_store(policy: &str, test: impl Fn(&TidegateProcess)) {
    test(&TidegateProcess::on_memory(policy));
    let redis = RedisServer::start();
    test(&TidegateProcess::on_redis(policy, &redis));
    let cluster = RedisCluster::start(3, false);
    test(&TidegateProcess::on_store(policy, &cluster.url()));
}

fn post(instance: &TidegateProcess, route: &str, body: &Value) -> HttpMessage {
    http::post(instance.admin_port, &format!("/v1/{route}"), body.to_string()).host("localhost").send()
}

#[track_caller]
fn post_ok(instance: &TidegateProcess, route: &str, body: &Value) -> Value {
    let response = post(instance, route, body);
    assert_eq!(response.status(), 200, "{body}: {}", response.body_text());
    response.json()
}

#[track_caller]
fn search(instance: &TidegateProcess, query: &str) -> Value {
    post_ok(instance, "search", &json!({ "query": query }))
}

fn lift(instance: &TidegateProcess, id: &Value) -> u16 {
    post(instance, "lift", &json!({ "id": id })).status()
}

/// Returns the named fields of each row.
fn columns(rows: &Value, names: &[&str]) -> Value {
    let fields = |row: &Value| names.iter().map(|name| row[name].clone()).collect::<Value>();
    rows.as_array().unwrap().iter().map(fields).collect()
}

#[track_caller]
fn assert_nearly(seconds: &Value, full: u64) {
    assert!((full - full / 2..=full).contains(&seconds.as_u64().unwrap()), "{seconds} of {full}");
}

fn log_in(instance: &TidegateProcess, login: &str, ip: &str) -> String {
    instance.verdict(&json!({ "path": "/login", "login": login, "ip": ip }))
}

#[track_caller]
fn ban(instance: &TidegateProcess, login: &str, ip: &str) {
    assert_eq!([(); 2].map(|()| log_in(instance, login, ip)), ["allow", "ban"]);
}

/// Sends a code, and makes two wrong guesses. No code has letters.
#[track_caller]
fn lock(instance: &TidegateProcess, phone: &str) {
    assert_eq!(instance.send_code(phone).status(), 202);
    assert_eq!([(); 3].map(|()| instance.verify_code(phone, "wrong").status()), [400, 400, 429]);
}

/// Returns the rows of `bans`, once `count` of them have a masked value.
#[track_caller]
fn await_labels(instance: &TidegateProcess, count: usize) -> Value {
    let rows = || instance.run_admin_as_json("bans")["bans"].take();
    eventually("the labels are stored", || {
        rows().as_array().unwrap().iter().filter(|row| row["label"].as_str().unwrap().contains("***")).count() == count
    });
    rows()
}

fn redis_call_count(redis: &RedisServer, command: &str) -> u64 {
    let stats: String = redis.query(&["INFO", "commandstats"]);
    let calls = stats.split_once(&format!("cmdstat_{command}:calls=")).and_then(|(_, rest)| rest.split(',').next());
    calls.map_or(0, |calls| calls.parse().unwrap())
}
