//! Tests the spend, the leases and the spenders that `/v1/budgets` shows.

use serde_json::{Value, json};
use tidegate_testkit::{
    e2e::{in_parallel, per_user_policy, tidegate::TidegateProcess},
    process::eventually,
    redis::RedisServer,
};

use super::{await_answer, columns, get, on_redis_and_cluster, send, start_instances};

fn spenders(response: &Value) -> Value {
    let budgets = response["budgets"].as_array().unwrap().iter();
    budgets.map(|budget| columns(&budget["spenders"], &["label", "spent"])).collect()
}

fn spent_and_leased(response: &Value) -> Value {
    columns(&response["budgets"], &["spent", "leased"])
}

#[test]
fn each_budget_of_a_keyed_rule_has_its_own_spenders_also_after_a_restart() {
    let long = "{ budget: 100/10y }";
    on_redis_and_cluster(|url| {
        let mut instances = start_instances::<2>(&per_user_policy(long), url);
        send(&instances[0], &json!({ "user": "ada l" }), 16);
        for instance in &instances {
            instance.reload(&per_user_policy(&format!("{{ budget: 10/day }}, {long}")));
        }
        send(&instances[1], &json!({ "user": "ada l" }), 8);
        send(&instances[1], &json!({ "user": "bob" }), 9);
        let expected = json!([[["user=bob", 9], ["user=ada l", 8]], [["user=ada l", 24], ["user=bob", 9]]]);
        await_answer(&instances[0], "/v1/budgets", spenders, &expected);

        instances.iter_mut().for_each(TidegateProcess::kill_and_restart);
        let complete = |response: &Value| columns(&response["budgets"], &["spenders_complete"]);
        assert_eq!(spenders(&await_answer(&instances[0], "/v1/budgets", complete, &json!([[true], [true]]))), expected);
    });
}

#[test]
fn the_search_finds_the_highest_of_many_keys_and_stays_idle_until_asked() {
    let redis = RedisServer::start();
    let mut instance = TidegateProcess::on_redis(&per_user_policy("{ budget: 100/day }"), &redis);
    in_parallel(1500, 8, |user| instance.verdict(&json!({ "user": user.to_string() })));
    send(&instance, &json!({ "user": "777" }), 2);
    let highest = |response: &Value| spenders(response)[0][0].clone();
    instance.restart();
    redis.query::<()>(&["CONFIG", "RESETSTAT"]);
    let has_run = |command| redis.query::<String>(&["INFO", "commandstats"]).contains(&format!("cmdstat_{command}:"));
    eventually("the instance has reported", || has_run("set"));
    assert!(!has_run("scan"));
    await_answer(&instance, "/v1/budgets", highest, &json!(["user=777", 3]));
}

#[test]
fn a_shared_budget_shows_the_countries_or_clients_that_spend_it() {
    let policy = "
domain: quickstart
attributes: { phone: { type: phone }, user: {} }
rules:
  - { name: user, key: user, limits: [{ fixed: 2/day }] }
  - { name: sms, limits: [{ budget: 50/day, cost: { by: phone.country, prices: { CN: 0.045 }, default: 0.6 } }] }
  - { name: calls, limits: [{ budget: 50/day }] }
";
    on_redis_and_cluster(|url| {
        let instances = start_instances::<2>(policy, url);
        for instance in &instances {
            send(instance, &json!({ "phone": "+8613800138000", "user": "ada" }), 2);
            send(instance, &json!({ "phone": "+447400123456", "ip": "198.51.100.7" }), 2);
        }
        let expected =
            json!([[["phone.country=GB", 2.4], ["phone.country=CN", 0.09]], [["ip=198.51.100.7", 4], ["user=ada", 2]]]);
        await_answer(&instances[0], "/v1/budgets", spenders, &expected);
        assert!(instances[1].run_admin(&["budgets"]).1.contains("budget 50/day  phone.country=GB  2.4\n"));
    });
}

#[test]
fn leased_quota_is_never_shown_as_spent() {
    let policy = "domain: quickstart\nrules: [{ name: spend, limits: [{ budget: 1000/day, lease: 50 }] }]";
    on_redis_and_cluster(|url| {
        let instances = start_instances::<2>(policy, url);
        send(&instances[0], &json!({}), 24);
        assert_eq!(spent_and_leased(&get(&instances[0], "/v1/budgets")), json!([[24, 26]]));
        await_answer(&instances[1], "/v1/budgets", spent_and_leased, &json!([[24, 26]]));

        let assert_at_most = |instance, sent: usize| {
            let figures = spent_and_leased(&get(instance, "/v1/budgets"));
            assert!(figures[0][0].as_u64().unwrap() <= sent as u64, "{figures} after {sent}");
            figures
        };
        for sent in 25..=300 {
            send(&instances[sent % 2], &json!({}), 1);
            assert_at_most(&instances[sent / 2 % 2], sent);
        }
        eventually("the idle leases are returned", || {
            instances.each_ref().map(|instance| assert_at_most(instance, 300)) == [json!([[300, 0]]), json!([[300, 0]])]
        });
    });
}

#[test]
fn a_keyed_lease_is_shown_apart_for_its_spender() {
    let redis = RedisServer::start();
    let [spending, asked] = start_instances(&per_user_policy("{ budget: 1000/day, lease: 50 }"), &redis.url());
    let figures = |response: &Value| columns(&response["budgets"][0]["spenders"], &["key", "spent", "leased"]);
    get(&asked, "/v1/budgets");
    send(&spending, &json!({ "user": "ada" }), 24);
    await_answer(&asked, "/v1/budgets", figures, &json!([["user=ada", 24, 26]]));
    assert!(spending.run_admin(&["budgets"]).1.contains("user=ada     24 (+26 leased)"));
}

#[test]
fn spend_is_unknown_while_redis_is_stopped() {
    let policy = "
domain: quickstart
attributes: { user: {} }
rules:
  - { name: all, limits: [{ budget: 500/day, on_store_error: local }] }
  - { name: each, key: user, limits: [{ budget: 50/day, on_store_error: local }] }
";
    let mut redis = RedisServer::start();
    let mut instance = TidegateProcess::on_redis(policy, &redis);
    assert_eq!(instance.count_allowed("ada", 3), 3);
    redis.process.kill();
    for _ in 0..2 {
        assert_eq!(instance.count_allowed("ada", 1), 1);
        let figures = columns(&get(&instance, "/v1/budgets")["budgets"], &["spent", "spenders", "reset", "ceiling"]);
        assert_eq!(figures, json!([[null, null, null, 500], [null, null, null, 50]]));
        instance.kill_and_restart();
    }
}

#[test]
fn a_whole_label_picks_its_budget_even_if_it_is_part_of_another() {
    let instance = TidegateProcess::on_memory(&per_user_policy("{ budget: 5/day, action: tag }, { budget: 5/day }"));
    send(&instance, &json!({ "user": "ada" }), 2);
    let (code, output) =
        instance.run_admin(&["budget", "quickstart", "r", "--raise-to", "8", "--limit", "budget 5/day", "--json"]);
    assert_eq!(code, 0, "{output}");
    let response: Value = serde_json::from_str(&output).unwrap();
    assert_eq!(columns(&response["budgets"], &["limit", "ceiling", "policy_ceiling"]), json!([["budget 5/day", 8, 5]]));
    assert_eq!(spenders(&response), json!([[["user=ada", 2]]]));
}
