//! Tests the list of instances through stops, kills, freezes and outages.

use std::fs;

use serde_json::{Value, json};
use tidegate_testkit::{
    e2e::{per_user_policy, tidegate::TidegateProcess},
    redis::RedisServer,
};

use super::{await_answer, columns, get, on_redis_and_cluster, start_instances};

fn policy() -> String {
    per_user_policy("{ fixed: 1/day }")
}

/// Waits until the list has exactly the given instances, with these values of `field`.
#[track_caller]
fn await_instances(asked: &TidegateProcess, field: &str, expected: &[(u16, Value)]) -> Value {
    let by_port = |fleet: &Value| {
        let port = |row: &Value| row["name"].as_str().unwrap().rsplit(':').next().unwrap().parse::<u16>().unwrap();
        let mut rows: Vec<_> =
            fleet["instances"].as_array().unwrap().iter().map(|row| (port(row), &row[field])).collect();
        rows.sort_by_key(|&(port, _)| port);
        json!(rows)
    };
    let mut expected = expected.to_vec();
    expected.sort_by_key(|&(port, _)| port);
    await_answer(asked, "/v1/fleet", by_port, &json!(expected))
}

#[test]
fn a_frozen_or_killed_instance_is_silent_and_a_stopped_one_leaves() {
    on_redis_and_cluster(|url| {
        let [asked, mut frozen, mut killed] = start_instances(&policy(), url);
        let ports = [asked.admin_port, frozen.admin_port, killed.admin_port];
        let await_states = |states: &[&str]| {
            await_instances(
                &asked,
                "state",
                &ports.into_iter().zip(states.iter().map(|&state| state.into())).collect::<Vec<_>>(),
            )
        };
        await_states(&["ready"; 3]);

        frozen.process.signal("STOP");
        killed.process.kill();
        assert_eq!(await_states(&["ready", "silent", "silent"])["unreported_instances"], 0);
        assert_eq!(asked.run_admin(&["instances"]).1.matches("silent for").count(), 2);

        frozen.process.signal("CONT");
        killed.kill_and_restart();
        await_states(&["ready"; 3]);

        for stopped in [&mut killed, &mut frozen] {
            stopped.process.signal("TERM");
            assert!(stopped.process.wait_and_check_success());
        }
        await_states(&["ready"]);
    });
}

#[test]
fn a_draining_instance_is_stopping() {
    let redis = RedisServer::start();
    let asked = TidegateProcess::on_redis(&policy(), &redis);
    let draining =
        TidegateProcess::start_with_cli_flags(&policy(), &["--store", &redis.url(), "--shutdown-delay", "1m"]);
    draining.process.signal("TERM");
    await_instances(&asked, "state", &[(asked.admin_port, "ready".into()), (draining.admin_port, "stopping".into())]);
}

#[test]
fn each_instance_shows_its_policy_its_failed_reload_and_its_secret() {
    let redis = RedisServer::start();
    let [asked, edited] = start_instances(&policy(), &redis.url());
    let (own, other) = (asked.admin_port, edited.admin_port);
    let digest = |instance| {
        let fleet = get(instance, "/v1/fleet");
        fleet["instances"].as_array().unwrap().iter().find(|row| row["is_self"] == true).unwrap()["policy_digest"]
            .clone()
    };
    assert_eq!(digest(&asked), digest(&edited));

    edited.reload(&policy().replace("rules: [", "rules: [{ name: all, limits: [{ fixed: 9/day }] }, "));
    assert_ne!(digest(&asked), digest(&edited));
    await_instances(&asked, "policy_digest", &[(own, digest(&asked)), (other, digest(&edited))]);

    fs::write(edited.policy_file(), "rules: [").unwrap();
    await_instances(&asked, "reload_failed", &[(own, false.into()), (other, true.into())]);
    assert!(asked.run_admin(&["instances"]).1.contains("ready, the last reload failed"));

    let stranger = TidegateProcess::start(&policy(), |command| {
        command.args(["--store", &redis.url()]).env("TIDEGATE_SECRET", "another secret that is long enough")
    });
    let figures = [(own, "included".into()), (other, "included".into()), (stranger.admin_port, "other_secret".into())];
    await_instances(&asked, "figures", &figures);
}

#[test]
fn without_redis_an_instance_answers_for_itself_and_says_so() {
    let mut redis = RedisServer::start();
    let [asked, mut other] =
        [(); 2].map(|()| TidegateProcess::start_with_cli_flags(&policy(), &["--store", &redis.url()]));
    let health = |fleet: &Value| json!([fleet["store_error"].is_string(), columns(&fleet["instances"], &["store_up"])]);
    await_answer(&asked, "/v1/fleet", health, &json!([false, [[true], [true]]]));

    redis.process.signal("STOP");
    await_answer(&asked, "/v1/fleet", health, &json!([true, [[false]]]));
    assert!(asked.run_admin(&["instances"]).1.contains("Other instances are unknown, because the store"));
    other.restart();

    redis.restart();
    await_answer(&asked, "/v1/fleet", health, &json!([false, [[true], [true]]]));
    assert_eq!(asked.log_lines_containing("report"), [""; 0]);
}

#[test]
fn a_full_redis_lists_the_instances_and_stores_no_details() {
    let redis = RedisServer::start();
    redis.query::<()>(&["CONFIG", "SET", "maxmemory", "1"]);
    let [asked, other] = start_instances(&policy(), &redis.url());
    await_instances(&asked, "figures", &[(asked.admin_port, "included".into()), (other.admin_port, "awaited".into())]);
    redis.await_info_containing("errorstat_OOM");
    assert_eq!(redis.query::<Vec<String>>(&["KEYS", "*#fleet:details:*"]), [""; 0]);
}
