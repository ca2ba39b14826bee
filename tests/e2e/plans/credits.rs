//! Tests `tidegate credit` and `POST /v1/credit`.

use std::time::Duration;

use serde_json::{Value, json};
use tidegate_testkit::{
    cluster::RedisCluster,
    e2e::{
        count_equal,
        http::{self, HttpMessage},
        in_parallel, per_user_policy,
        tidegate::TidegateProcess,
    },
    process::eventually,
    redis::RedisServer,
    tcp_relay::TcpRelay,
};

/// Each request costs 0.25 of a balance that starts empty. The rule's name is `r`.
pub fn prepaid_policy(options: &str) -> String {
    per_user_policy(&format!("{{ balance: 0, cost: 0.25, {options} }}"))
}

pub fn post_credit(instance: &TidegateProcess, user: &str, add: impl Into<Value>, id: &str) -> HttpMessage {
    let add = add.into();
    let body = json!({ "domain": "quickstart", "rule": "r", "attributes": { "user": user }, "add": add, "id": id });
    http::post(instance.admin_port, "/v1/credit", body.to_string()).host("localhost").send()
}

/// Makes a credit, and returns whether it was applied and the balance after it.
#[track_caller]
pub fn credit(instance: &TidegateProcess, user: &str, add: impl Into<Value>, id: &str) -> (bool, f64) {
    let response = post_credit(instance, user, add, id);
    assert_eq!(response.status(), 200, "{}", response.body_text());
    (response.json()["applied"] == true, response.json()["balance"].as_f64().unwrap())
}

pub fn run(instance: &TidegateProcess, command: &str) -> (i32, String) {
    instance.run_admin(&command.split(' ').collect::<Vec<_>>())
}

pub fn credits_in_history(instance: &TidegateProcess) -> Vec<Value> {
    let history = instance.run_admin_as_json("history --kind credit --all");
    history["changes"].as_array().unwrap().iter().map(|change| change["after"].clone()).collect()
}

#[test]
fn a_credit_is_made_once_and_a_negative_one_takes_back() {
    let (redis, policy) = (RedisServer::start(), prepaid_policy(""));
    for instance in [TidegateProcess::on_memory(&policy), TidegateProcess::on_redis(&policy, &redis)] {
        let credit = |arguments: &str| run(&instance, &format!("credit quickstart r user=ada {arguments}"));
        let printed = |code: i32, text: &str| (code, format!("{text}\n"));
        assert_eq!(instance.check_limits_for_user("ada").status(), 402);
        assert_eq!(
            credit("--add 1 --id A"),
            printed(0, "Credit A added 1 to user=ada. The balance was 0, and is now 1.")
        );
        assert_eq!(instance.count_allowed("ada", 1), 1);
        assert_eq!(
            credit("--add 1.0 --id A"),
            printed(0, "Nothing changed: credit A already added 1 to user=ada. The balance is 0.75.")
        );
        for other in ["2", "0.5", "-1"] {
            let message =
                format!("the id `A` has already added 1, so it cannot add {other}; give another credit another id");
            assert_eq!(credit(&format!("--add {other} --id A")), printed(1, &message));
        }
        assert_eq!(
            credit("--add -5 --id B"),
            printed(0, "Credit B took back 5 from user=ada. The balance was 0.75, and is now -4.25.")
        );
        assert_eq!(instance.check_limits_for_user("ada").status(), 402);
        assert_eq!(self::credit(&instance, "ada", 0.000_001, "C"), (true, -4.249_999));
        assert_eq!(self::credit(&instance, "ada", "4.749999", "D"), (true, 0.5));
        assert_eq!(instance.count_allowed("ada", 5), 2);
        assert_eq!(self::credit(&instance, "bob", 1, "A"), (true, 1.0), "each balance has its own ids");

        let after = ["1 (+1)", "0.5 (+4.749999)", "-4.249999 (+0.000001)", "-4.25 (-5)", "1 (+1)"];
        assert_eq!(credits_in_history(&instance), after);
        let count = |result| {
            instance.metric(&format!("tidegate_credits_total{{domain=\"quickstart\",rule=\"r\",result=\"{result}\"}}"))
        };
        assert_eq!(["applied", "repeated", "refused"].map(count), [5, 1, 3].map(Some));
    }
}

#[test]
fn bad_input_is_named_and_changes_nothing() {
    let instance = TidegateProcess::on_memory(
        "
domain: shop
attributes: { user: {}, team: {} }
rules:
  - { name: prepaid, key: [user, team], limits: [{ balance: 0 }] }
  - { name: quota, key: [user], limits: [{ fixed: 5/day }] }
",
    );
    let ada = "prepaid user=ada team=a";
    assert_eq!(run(&instance, &format!("credit shop {ada} --add 999999999 --id big")).0, 0);
    for (arguments, expected) in [
        ("prepayd user=ada --add 1 --id A", "no rule `prepayd`"),
        ("quota user=ada --add 1 --id A", "has no `balance`; these have one: `prepaid`"),
        ("prepaid user=ada --add 1 --id A", "`team` is missing"),
        ("prepaid user=ada\t team=a --add 1 --id A", "the value of `user` begins or ends with a space"),
        (&format!("{ada} --add ten --id A"), "`ten`"),
        (&format!("{ada} --add --1 --id A"), "-1"),
        (&format!("{ada} --add unlimited --id A"), "`unlimited`"),
        (&format!("{ada} --add 0 --id A"), "`add` is 0"),
        (&format!("{ada} --add 0.0000001 --id A"), "`0.0000001`"),
        (&format!("{ada} --add -99999999999 --id A"), "99999999999"),
        (&format!("{ada} --add 2 --id A"), "adding 2 would take the balance out of range"),
        (&format!("{ada} --add 1 --id="), "`id` must be"),
        (&format!("{ada} --add 1 --id A --reason {}", "x".repeat(501)), "at most 500 characters"),
    ] {
        let (code, output) = run(&instance, &format!("credit shop {arguments}"));
        assert!(code != 0 && output.contains(expected), "{arguments}: {output}");
    }
    let (code, output) = run(&instance, "reset shop user=ada --rule prepaid");
    assert!(code == 1 && output.contains("`team` is missing"), "{output}");
    assert_eq!(instance.run_admin_as_json(&format!("credit shop {ada} --add 999999999 --id big"))["applied"], false);
    assert_eq!(instance.run_admin_as_json(&format!("credit shop {ada} --add 1 --id A"))["balance"], 1_000_000_000);
}

#[test]
fn concurrent_repeats_on_three_instances_are_made_once() {
    let (redis, cluster) = (RedisServer::start(), RedisCluster::start(3, false));
    for url in [redis.url(), cluster.url()] {
        let instances = [(); 3].map(|()| TidegateProcess::on_store(&prepaid_policy(""), &url));
        let applied = in_parallel(240, 24, |call| {
            credit(&instances[call % 3], &format!("user{}", call / 60), 1, &format!("order {}", call / 12)).0
        });
        assert_eq!(count_equal(&applied, &true), 20);
        for user in 0..4 {
            assert_eq!(instances[0].count_allowed(&format!("user{user}"), 22), 20);
        }
        assert_eq!(credits_in_history(&instances[1]).len(), 20);
    }
}

#[test]
fn a_credit_that_no_replica_confirms_is_in_the_history_and_is_not_repeated() {
    let redis = RedisServer::start();
    let replica = RedisServer::replica_of(&redis);
    let instance = TidegateProcess::start_with_cli_flags(
        &prepaid_policy("wait_for_replicas: 1"),
        &["--store", &redis.url(), "--store-timeout", "1s"],
    );
    assert_eq!(credit(&instance, "ada", 1, "A"), (true, 1.0));
    assert_eq!(replica.keys().iter().filter(|key| key.ends_with("#credit#A")).count(), 1);

    replica.process.signal("STOP");
    let unconfirmed = post_credit(&instance, "ada", 2, "B");
    assert_eq!(unconfirmed.status(), 503);
    assert!(unconfirmed.body_text().contains("repeat it with the same id"), "{}", unconfirmed.body_text());
    replica.process.signal("CONT");
    eventually("the replica answers again", || post_credit(&instance, "ada", 1, "A").status() == 200);
    assert_eq!(credit(&instance, "ada", 2, "B"), (false, 3.0));
    assert!(credits_in_history(&instance).contains(&json!("unconfirmed (+2)")));
}

#[test]
fn a_credit_whose_reply_is_lost_is_not_repeated() {
    let redis = RedisServer::start();
    let relay = TcpRelay::start(redis.port, Duration::from_millis(400), b"");
    let instance = TidegateProcess::on_store(&prepaid_policy(""), &relay.redis_url());
    eventually("the instance is connected", || post_credit(&instance, "ada", 1, "A").status() == 200);
    std::thread::scope(|scope| {
        let lost = scope.spawn(|| post_credit(&instance, "ada", 2, "B"));
        eventually("the credit has landed", || redis.keys().iter().any(|key| key.ends_with("#credit#B")));
        relay.forwarding_latch.close();
        assert_eq!(lost.join().unwrap().status(), 503);
    });
    relay.forwarding_latch.open();
    eventually("Redis is back", || post_credit(&instance, "ada", 1, "A").status() == 200);
    assert_eq!(credit(&instance, "ada", 2, "B"), (false, 3.0));
    eventually("the history has the credit", || credits_in_history(&instance).len() >= 2);
}

#[test]
fn a_credit_during_an_outage_fails_and_is_not_made_later() {
    let redis = RedisServer::start();
    let instance =
        TidegateProcess::start_with_cli_flags(&prepaid_policy("on_store_error: local"), &["--store", &redis.url()]);
    assert_eq!(credit(&instance, "ada", 1, "A"), (true, 1.0));
    redis.process.signal("STOP");
    assert_eq!(post_credit(&instance, "ada", 5, "B").status(), 503);
    redis.process.signal("CONT");
    eventually("Redis is back", || post_credit(&instance, "ada", 1, "A").status() == 200);
    assert_eq!(credit(&instance, "ada", 5, "B"), (true, 6.0));
}

#[test]
fn a_full_memory_store_refuses_new_balances_and_forgets_none() {
    let policy = per_user_policy("{ balance: 1 }");
    let instance = TidegateProcess::start_with_cli_flags(&policy, &["--max-keys", "10"]);
    assert_eq!(credit(&instance, "ada", 1, "A"), (true, 2.0));
    let statuses: Vec<_> = (0..20).map(|user| instance.check_limits_for_user(&user.to_string()).status()).collect();
    assert_eq!((count_equal(&statuses, &200), count_equal(&statuses, &503)), (8, 12));
    let refused = post_credit(&instance, "ada", 1, "B");
    assert!(refused.status() == 503 && refused.body_text().contains("--max-keys"), "{}", refused.body_text());
    assert_eq!(credit(&instance, "ada", 1, "A"), (false, 2.0));
    assert_eq!(instance.count_allowed("ada", 3), 2);
}
