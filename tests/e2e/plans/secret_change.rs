//! Tests balances under private keys while the secret is being changed.

use serde_json::json;
use tidegate_testkit::{
    cluster::RedisCluster,
    e2e::{
        count_equal, in_parallel, per_user_policy,
        tidegate::{TEST_TIDEGATE_SECRET, TidegateProcess},
    },
    process::eventually,
    redis::RedisServer,
};

use super::credits::{credit, credits_in_history, post_credit, prepaid_policy};

const ADA: &str = "key-of-ada";

/// Starts an instance that keeps `user` private. The secrets are given by number, the current one first.
fn start(policy: &str, url: &str, secrets: &[u8]) -> TidegateProcess {
    TidegateProcess::start(&policy.replace("header: x-user-id", "type: secret"), |command| {
        let secrets = secrets.iter().map(|number| format!("{TEST_TIDEGATE_SECRET} {number}"));
        command.args(["--store", url, "--store-timeout", "30s"]);
        command.envs(["TIDEGATE_SECRET", "TIDEGATE_PREVIOUS_SECRET"].into_iter().zip(secrets))
    })
}

fn only_balance_key(redis: &RedisServer) -> String {
    let is_balance = |key: &String| key.contains(":balance:") && !key.replace("=#", "").contains('#');
    let [key] = redis.keys().into_iter().filter(is_balance).collect::<Vec<_>>().try_into().unwrap();
    key
}

/// Gives Ada a balance of 2, which has left secret 1 for secret 2 and come back. Returns its key.
fn credit_and_move_back(policy: &str, redis: &RedisServer) -> String {
    let instance = start(policy, &redis.url(), &[1, 2]);
    assert_eq!(credit(&instance, ADA, 2, "A"), (true, 2.0));
    // A repeated credit only reads the balance, which moves it to the instance's secret.
    for instance in [&start(policy, &redis.url(), &[2, 1]), &instance] {
        assert_eq!(credit(instance, ADA, 2, "A"), (false, 2.0));
    }
    only_balance_key(redis)
}

/// Does what an instance does that takes the balance at `key` for another transfer, and then dies.
fn abandon_transfer(redis: &RedisServer, key: &str) {
    let take = "redis.call('HINCRBY', KEYS[2], 'number', 1)
                redis.call('HSET', KEYS[2], 'value', redis.call('GETDEL', KEYS[1]))";
    redis.query::<()>(&["EVAL", take, "2", key, &format!("{key}#moved#out")]);
}

#[test]
fn balances_and_ids_survive_two_changes_of_secret() {
    let (cluster, policy) = (RedisCluster::start(3, false), prepaid_policy(""));
    let start = |secrets: &[u8]| start(&policy, &cluster.url(), secrets);
    assert_eq!(credit(&start(&[1]), ADA, 100, "A"), (true, 100.0));

    // During a rollout, the two kinds of instance move the balance back and forth.
    let rollout = [start(&[1, 2]), start(&[2, 1])];
    let statuses = in_parallel(120, 6, |call| {
        let (instance, id) = (&rollout[call % 2], format!("B{}", call / 12));
        if call % 3 == 0 {
            eventually("the credit is confirmed", || post_credit(instance, ADA, 1, &id).status() == 200);
        }
        instance.check_limits_for_user(ADA).status()
    });
    assert_eq!(count_equal(&statuses, &200), 120, "{statuses:?}");
    // Each step ends when no instance of the step before is left.
    drop(rollout);
    assert_eq!(credit(&start(&[2, 1]), ADA, 100, "A"), (false, 80.0));

    assert_eq!(start(&[3, 2]).count_allowed(ADA, 1), 1);
    let last = start(&[3]);
    assert_eq!(credit(&last, ADA, 100, "A"), (false, 79.75));
    assert!((0..10).all(|id| !credit(&last, ADA, 1, &format!("B{id}")).0));
    assert!(credits_in_history(&last).contains(&json!("100 (+100)")));
    assert!(cluster.nodes.iter().flat_map(RedisServer::keys).all(|key| !key.contains(ADA)));
}

#[test]
fn a_transfer_that_a_dead_instance_left_is_finished_and_the_retry_counts_one_attempt() {
    let redis = RedisServer::start();
    let policy = per_user_policy("{ balance: 0, cost: 1 }, { sliding: 1000/hour, count: attempts }");
    abandon_transfer(&redis, &credit_and_move_back(&policy, &redis));

    let instance = start(&policy, &redis.url(), &[1, 2]);
    assert_eq!(instance.count_allowed(ADA, 3), 2);
    assert_eq!(instance.check_limits_for_user(ADA).json()["limits"][1]["remaining"], 1000 - 4);
}

#[test]
fn a_transfer_that_arrived_before_its_instance_died_is_not_repeated_at_the_next_change() {
    let (redis, policy) = (RedisServer::start(), prepaid_policy(""));
    let key = credit_and_move_back(&policy, &redis);
    let reopen = "redis.call('HSET', KEYS[2], 'value', redis.call('GET', KEYS[1]))";
    redis.query::<()>(&["EVAL", reopen, "2", &key, &format!("{key}#moved#out")]);

    assert_eq!(credit(&start(&policy, &redis.url(), &[3, 1]), ADA, 2, "A"), (false, 2.0));
}

/// Leaves Ada with 2 at her key, and 2 more in a transfer whose instance has died.
fn split_balance(policy: &str, redis: &RedisServer) {
    let key = credit_and_move_back(policy, redis);
    abandon_transfer(redis, &key);
    let copy = "redis.call('SET', KEYS[1], redis.call('HGET', KEYS[2], 'value'))";
    redis.query::<()>(&["EVAL", copy, "2", &key, &format!("{key}#moved#out")]);
}

#[test]
fn inspect_joins_the_parts_of_a_balance_before_the_old_secret_is_removed() {
    let (redis, policy) = (RedisServer::start(), prepaid_policy(""));
    split_balance(&policy, &redis);

    let (code, output) = start(&policy, &redis.url(), &[1, 2]).run_admin(&["inspect", "quickstart", "user=key-of-ada"]);
    assert_eq!(code, 0, "{output}");
    assert_eq!(credit(&start(&policy, &redis.url(), &[1]), ADA, 2, "A"), (false, 4.0));
}

#[test]
fn using_up_a_part_of_a_balance_raises_no_alert() {
    let (redis, policy) = (RedisServer::start(), per_user_policy("{ balance: 0, cost: 2, alert_at: [] }"));
    split_balance(&policy, &redis);
    let instance = start(&policy, &redis.url(), &[1, 2]);
    assert_eq!(instance.count_allowed(ADA, 1), 1);

    // Balances that do run out still alert. The second alert is raised after any for Ada has been.
    for (user, amount) in [("key-of-bob", 4), ("key-of-eve", 6)] {
        credit(&instance, user, amount, "B");
        instance.count_allowed(user, 3);
        eventually("the alert is raised", || instance.process.output().contains(&format!("=0 ceiling={amount}")));
    }
    assert_eq!(instance.process.output().matches("balance alert").count(), 2);
}
