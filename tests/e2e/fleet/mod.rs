//! Tests that any instance answers for all of them: the instances, their rates and refusals, and their budgets.

mod activity;
mod budgets;
mod instances;
mod shadow_refusals;

use serde_json::Value;
use tidegate_testkit::{
    cluster::RedisCluster,
    e2e::{http, tidegate::TidegateProcess},
    process::eventually,
    redis::RedisServer,
};

/// Runs the test with the URL of one Redis server, and then with that of a Cluster.
fn on_redis_and_cluster(test: impl Fn(&str)) {
    let redis = RedisServer::start();
    test(&redis.url());
    let cluster = RedisCluster::start(3, false);
    test(&cluster.url());
}

fn start_instances<const N: usize>(policy: &str, url: &str) -> [TidegateProcess; N] {
    [(); N].map(|()| TidegateProcess::on_store(policy, url))
}

fn get(instance: &TidegateProcess, route: &str) -> Value {
    let response = http::get(instance.admin_port, route).host("localhost").send();
    assert_eq!(response.status(), 200, "{}", response.body_text());
    response.json()
}

/// Polls a route until `select` gives `expected`, and returns that response.
#[track_caller]
fn await_answer(instance: &TidegateProcess, route: &str, select: impl Fn(&Value) -> Value, expected: &Value) -> Value {
    let (mut response, mut seen) = (Value::Null, Value::Null);
    eventually(&format!("{route} shows {expected}"), || {
        response = get(instance, route);
        if std::mem::replace(&mut seen, select(&response)) != seen {
            eprintln!("{route} shows {seen}");
        }
        seen == *expected
    });
    response
}

/// Returns the named fields of each row.
fn columns(rows: &Value, fields: &[&str]) -> Value {
    let rows = rows.as_array().into_iter().flatten();
    rows.map(|row| fields.iter().map(|&field| row[field].clone()).collect::<Value>()).collect()
}

fn send(instance: &TidegateProcess, attributes: &Value, times: usize) {
    for _ in 0..times {
        instance.verdict(attributes);
    }
}
