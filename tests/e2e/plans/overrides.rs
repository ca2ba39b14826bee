//! Tests the overrides of single keys, and how instances follow them and blocks.

use serde_json::{Value, json};
use tidegate_testkit::{
    cluster::RedisCluster,
    e2e::{
        http::{self, HttpMessage},
        in_parallel,
        tidegate::{TEST_TIDEGATE_SECRET, TidegateProcess},
    },
    flaky_window_guards::WINDOWS_MAY_END_COMMENT,
    managed_redis::ProxiedRedis,
    process::eventually,
    redis::RedisServer,
};

const POLICY: &str = "
domain: quickstart
attributes: { user: {}, plan: {}, case: {}, phone: { type: phone, region: CN } }
rules:
  - name: quota
    key: [user]
    when: { plan: [free, pro] }
    limits:
      - fixed: { by: plan, values: { free: 2, pro: 4 }, default: 2, per: 10y }
      - { rate: 1000/second, burst: 1000 }
  - { name: texts, key: [phone], limits: [{ fixed: 1/10y }] }
  - { name: spend, key: [user], when: { case: spend }, limits: [{ budget: 1/10y, cost: 0.5 }] }
  - { name: twice, key: [user], when: { case: twice }, limits: [{ fixed: 1/day }, { fixed: 9/10y }] }
  - { name: prepaid, key: [user], when: { case: prepaid }, limits: [{ balance: 1 }] }
";
const OVERRIDE_COUNT_METRIC: &str = "tidegate_overrides";

fn on_plan(user: &str, plan: &str) -> Value {
    json!({ "user": user, "plan": plan })
}

fn post(instance: &TidegateProcess, route: &str, body: &Value) -> HttpMessage {
    http::post(instance.admin_port, route, body.to_string()).host("localhost").send()
}

/// Sends requests until one is refused or 20 have passed, and returns how many passed.
fn spend_all(instance: &TidegateProcess, attributes: &Value) -> usize {
    (0..20).take_while(|_| instance.verdict(attributes) == "allow").count()
}

/// Returns the amount of the first rule's first limit, or its use if that is higher. It charges nothing.
fn amount(instance: &TidegateProcess, attributes: &Value) -> u64 {
    let request = json!({ "domain": "quickstart", "attributes": attributes });
    let explained = post(instance, "/v1/explain", &request).json();
    ["used", "remaining"].iter().filter_map(|&field| explained["rules"][0]["counters"][0][field].as_u64()).sum()
}

#[track_caller]
fn await_amount(instances: &[&TidegateProcess], attributes: &Value, expected: u64) {
    let description = format!("{attributes} has the amount {expected}");
    eventually(&description, || instances.iter().all(|instance| amount(instance, attributes) == expected));
}

#[track_caller]
fn run(instance: &TidegateProcess, command: &str) -> String {
    let (code, output) = instance.run_admin(&command.split(' ').collect::<Vec<_>>());
    assert_eq!(code, 0, "{command}: {output}");
    output.trim_end().into()
}

fn listed(instance: &TidegateProcess, command: &str, fields: &[&str]) -> Value {
    let rows =
        instance.run_admin_as_json(command)[command.split(' ').next().unwrap().replace("history", "changes")].take();
    rows.as_array()
        .unwrap()
        .iter()
        .map(|row| fields.iter().map(|&field| row[field].clone()).collect::<Value>())
        .collect()
}

fn override_many(instance: &TidegateProcess, count: usize) {
    let statuses = in_parallel(count, 16, |number| {
        let attributes = json!({ "user": format!("u{number}") });
        let body = json!({ "domain": "quickstart", "rule": "quota", "attributes": attributes, "to": number + 10 });
        post(instance, "/v1/override", &body).status()
    });
    assert!(statuses.iter().all(|&status| status == 200));
}

fn stored_override_buckets(redis: &RedisServer) -> Vec<String> {
    redis.query(&["KEYS", "*#overrides:[0-9a-f]??"])
}

fn assert_overrides_work(instances: [&TidegateProcess; 3]) {
    let ([first, second, third], acme) = (instances, on_plan("acme", "free"));
    assert_eq!(spend_all(second, &acme), 2);
    let output = run(first, "override quickstart quota user=acme --to 5 --reason trial");
    assert!(output.starts_with("Set `fixed") && output.ends_with("for user=acme to 5, until cleared."), "{output}");
    assert_eq!(amount(first, &acme), 5, "the instance that takes a change applies it at once");
    await_amount(&instances, &on_plan("acme", "pro"), 5);
    assert_eq!((spend_all(second, &acme), spend_all(third, &acme)), (3, 0));
    assert_eq!(spend_all(third, &on_plan("other", "pro")), 4);

    assert!(run(second, "override quickstart quota user=acme --to Unlimited").ends_with("It was 5."));
    eventually("it is unlimited", || third.verdict(&acme) == "allow");
    assert_eq!(spend_all(third, &acme), 20);
    run(third, "override quickstart quota user=acme --to 30 --limit 10Y");
    run(third, "override quickstart quota user=acme --to 0 --limit second --for 1d --reason abuse");
    assert_eq!(spend_all(third, &acme), 0);
    assert_eq!(
        listed(first, "overrides quickstart quota", &["key", "to", "reason"]),
        json!([["user=acme", 30, null], ["user=acme", 0, "abuse"]])
    );
    assert_eq!(run(first, "overrides quickstart texts"), "No overrides.");
    second.await_metric(OVERRIDE_COUNT_METRIC, 2);

    run(first, "override quickstart quota user=acme --clear --limit rate");
    assert_eq!(spend_all(first, &acme), 4, "26 of 30 were used");
    run(first, "override quickstart quota user=acme --to 1 --limit rate");
    run(first, "override quickstart quota user=acme --to 40");
    await_amount(&instances, &acme, 40);
    assert_eq!(run(first, "override quickstart quota user=acme --clear").lines().count(), 2);
    await_amount(&instances, &acme, 30);
    third.await_metric(OVERRIDE_COUNT_METRIC, 0);
}

#[test]
fn an_override_outranks_the_plan_and_keeps_the_count_in_memory() {
    let instance = TidegateProcess::on_memory(POLICY);
    assert_overrides_work([&instance; 3]);
}

#[test]
fn an_override_reaches_three_instances_on_redis_under_the_documented_acl() {
    let redis = RedisServer::start();
    let manual = include_str!("../../../docs/stores.md");
    let rules = manual[manual.find("~tg:*").unwrap()..].split("```").next().unwrap().split_whitespace();
    redis
        .query::<()>(&["ACL", "SETUSER", "default", "-@all", "resetkeys"].into_iter().chain(rules).collect::<Vec<_>>());
    assert_overrides_work([(); 3].map(|()| TidegateProcess::on_redis(POLICY, &redis)).each_ref());
}

#[test]
fn an_override_reaches_three_instances_on_a_cluster() {
    let cluster = RedisCluster::start(3, false);
    assert_overrides_work([(); 3].map(|()| TidegateProcess::on_store(POLICY, &cluster.url())).each_ref());
}

#[test]
fn an_override_works_on_a_serverless_redis() {
    let redis = ProxiedRedis::start_serverless("redis-server");
    let [first, second] = [(); 2].map(|()| TidegateProcess::on_store(POLICY, &redis.url()));
    assert_overrides_work([&first, &second, &second]);
}

#[test]
fn a_starting_instance_has_every_override_and_a_change_makes_none_read_them_again() {
    const COUNT: usize = 2500;
    let redis = RedisServer::start();
    let first = TidegateProcess::on_redis(POLICY, &redis);
    override_many(&first, COUNT);
    run(&first, "block quickstart user=eve");
    let second = TidegateProcess::on_redis(POLICY, &redis);
    assert_eq!(second.metric(OVERRIDE_COUNT_METRIC), Some(COUNT as u64));
    assert_eq!(amount(&second, &on_plan("u2499", "pro")), 2509);
    let mut amounts: Vec<[usize; 1]> = serde_json::from_value(listed(&second, "overrides", &["to"])).unwrap();
    amounts.sort_unstable();
    assert!(amounts.concat().into_iter().eq(10..COUNT + 10));

    redis.query::<()>(&["CONFIG", "RESETSTAT"]);
    run(&first, "override quickstart quota user=u1 --clear");
    run(&first, "block quickstart user=mallory");
    run(&first, "unblock quickstart user=eve");
    run(&first, "override quickstart quota user=u2 --to 77");
    await_amount(&[&second], &on_plan("u2", "pro"), 77);
    assert_eq!(amount(&second, &on_plan("u1", "pro")), 4);
    eventually("the blocks have changed", || {
        ["mallory", "eve"].map(|user| second.verdict(&json!({ "user": user }))) == ["block", "allow"]
    });
    assert!(!redis.query::<String>(&["INFO", "commandstats"]).contains("cmdstat_hgetall"));
}

#[test]
fn an_instance_loads_again_after_a_gap_in_the_log_or_lost_data() {
    let redis = RedisServer::start();
    let [first, second] = [(); 2].map(|()| TidegateProcess::on_redis(POLICY, &redis));
    override_many(&first, 3);
    second.await_metric(OVERRIDE_COUNT_METRIC, 3);

    second.process.signal("STOP");
    run(&first, "override quickstart quota user=u0 --clear");
    run(&first, "override quickstart quota user=u1 --to 50");
    redis.query::<()>(&["HDEL", "tg:1:{axl}:#overrides:log", "4"]);
    second.process.signal("CONT");
    for (user, expected) in [("u0", 2), ("u1", 50), ("u2", 12)] {
        await_amount(&[&second], &on_plan(user, "free"), expected);
    }

    redis.query::<()>(&["FLUSHALL"]);
    run(&first, "override quickstart quota user=u0 --to 60");
    for (user, expected) in [("u0", 60), ("u1", 2), ("u2", 2)] {
        await_amount(&[&first, &second], &on_plan(user, "free"), expected);
    }
}

#[test]
fn blocks_are_shared_with_an_instance_that_keeps_no_log() {
    const BLOCKS_KEY: &str = "tg:1:{axl}:#orders";
    let redis = RedisServer::start();
    let instance = TidegateProcess::on_redis(POLICY, &redis);
    let version = || redis.query::<String>(&["HGET", BLOCKS_KEY, "version"]);
    let id = |network: &str| {
        let fields: Vec<(String, String)> = redis.query(&["HGETALL", BLOCKS_KEY]);
        fields.into_iter().find(|(_, text)| text.contains(network)).unwrap().0
    };
    run(&instance, "block quickstart ip=192.0.2.1");

    // Version 0.1.0 makes a change with these commands, and notices one by the version.
    let block = r#"{"domain":"quickstart","target":{"client":{"network":"192.0.2.2/32","digests":[]}},
                    "shown":"ip=192.0.2.2","given":1,"until":null,"ceiling":null}"#;
    redis.query::<()>(&["HDEL", BLOCKS_KEY, &id("192.0.2.1/32")]);
    redis.query::<()>(&["HSET", BLOCKS_KEY, "version", "00000000000000aa", "00000000000000aa", block]);
    run(&instance, "block quickstart ip=192.0.2.3");
    assert_ne!(version(), "00000000000000aa");
    assert_eq!(id("192.0.2.3/32").len(), 16);
    let verdicts = ["192.0.2.1", "192.0.2.2", "192.0.2.3"].map(|ip| instance.verdict(&json!({ "ip": ip })));
    assert_eq!(verdicts, ["allow", "block", "block"]);
}

#[test]
fn while_redis_is_frozen_overrides_hold_and_end_and_cannot_be_changed() {
    let redis = RedisServer::start();
    let instance =
        TidegateProcess::start_with_cli_flags(POLICY, &["--store", &redis.url(), "--store-timeout", "200ms"]);
    let [kept, ending] = ["kept", "ending"].map(|user| on_plan(user, "free"));
    run(&instance, "override quickstart quota user=kept --to 7");
    run(&instance, "override quickstart quota user=ending --to 9 --for 3s");
    run(&instance, "block quickstart user=eve --for 3s");

    redis.process.signal("STOP");
    let (code, output) = instance.run_admin(&["override", "quickstart", "quota", "user=kept", "--to", "8"]);
    assert!(code == 1 && output.contains("the store"), "{output}");
    let dry_run = json!({ "domain": "quickstart", "attributes": ending, "dry_run": true });
    eventually("the override ends", || {
        instance.post_check(&dry_run).json()["limits"][0]["remaining"].as_u64().is_some_and(|remaining| remaining <= 2)
    });
    eventually("the block ends", || instance.verdict(&json!({ "user": "eve" })) == "allow");
    assert_eq!([(); 3].map(|()| instance.verdict(&kept)), ["allow"; 3]);
    let late = TidegateProcess::start_with_cli_flags(POLICY, &["--store", &redis.url(), "--store-timeout", "200ms"]);

    redis.process.signal("CONT");
    await_amount(&[&instance, &late], &kept, 7);
    eventually("what has ended is removed", || {
        stored_override_buckets(&redis).len() == 1 && redis.query::<usize>(&["HLEN", "tg:1:{axl}:#orders"]) == 1
    });
    assert_eq!(listed(&late, "overrides", &["key", "to"]), json!([["user=kept", 7]]));
}

#[test]
fn an_override_survives_a_restart_and_edits_and_can_be_lifted_once_its_limit_is_gone() {
    let redis = RedisServer::start();
    let flags = ["--store", &redis.url(), "--store-timeout", "30s", "--shutdown-delay", "0s"];
    let (mut instance, acme) = (TidegateProcess::start_with_cli_flags(POLICY, &flags), on_plan("acme", "free"));
    run(&instance, "override quickstart quota user=acme --to 5");
    instance.restart();
    assert_eq!(amount(&instance, &acme), 5);
    instance.reload(&POLICY.replace("free: 2", "free: 3").replace("per: 10y }", "per: 10y }\n        count: attempts"));
    assert_eq!(spend_all(&instance, &acme), 5);
    assert_eq!(listed(&instance, "overrides", &["to", "unused"]), json!([[5, false]]));

    instance.reload("domain: quickstart\nrules: [{ name: other, limits: [{ sliding: 1/hour }] }]");
    let row = instance.run_admin_as_json("overrides")["overrides"][0].take();
    assert_eq!((&row["unused"], &row["to"]), (&json!(true), &json!(5)));
    run(&instance, &format!("lift {}", row["id"].as_str().unwrap()));
    assert_eq!(stored_override_buckets(&redis), [""; 0]);
}

#[test]
fn a_private_keys_override_is_stored_as_a_digest_and_survives_a_new_secret() {
    let redis = RedisServer::start();
    let with_new_secret = |previous: Option<&str>| {
        TidegateProcess::start(POLICY, |command| {
            command.args(["--store", &redis.url(), "--store-timeout", "30s"]);
            command.envs(previous.map(|secret| ("TIDEGATE_PREVIOUS_SECRET", secret)));
            command.env("TIDEGATE_SECRET", "another secret that is long enough for Redis")
        })
    };
    let old = TidegateProcess::on_redis(POLICY, &redis);
    for last_digit in 0..3 {
        run(&old, &format!("override quickstart texts phone=138-0013-800{last_digit} --to {}", last_digit + 3));
    }
    let hashes = stored_override_buckets(&redis).into_iter().chain(["tg:1:{axl}:#overrides:log".into()]);
    let stored = hashes.flat_map(|key| redis.query::<Vec<Vec<u8>>>(&["HGETALL", &key])).flatten().collect::<Vec<_>>();
    let seen = format!("{}{}{}", stored.escape_ascii(), run(&old, "overrides --json"), old.process.output());
    assert!(seen.contains("phone=+86138****8000") && !seen.contains("1380013800"), "{seen}");
    drop(old);

    let (rotating, phone) = (with_new_secret(Some(TEST_TIDEGATE_SECRET)), json!({ "phone": "+8613800138000" }));
    let needs_previous = || listed(&rotating, "overrides", &["needs_previous_secret"]);
    assert_eq!(needs_previous(), json!([[true], [true], [true]]));
    assert!(run(&rotating, "override quickstart texts phone=13800138001 --to 8").ends_with("It was 4."));
    run(&rotating, "override quickstart texts phone=13800138002 --clear");
    assert_eq!(rotating.verdict(&phone), "allow");
    eventually("the override has moved", || needs_previous() == json!([[false], [false]]));
    assert_eq!(spend_all(&with_new_secret(None), &phone), 2);
}

#[test]
fn a_trip_stops_overridden_keys_and_any_other_ceiling_leaves_them_alone() {
    let instance = TidegateProcess::on_memory(POLICY);
    let [acme, other] = ["acme", "other"].map(|user| json!({ "user": user, "case": "spend" }));
    run(&instance, "budget quickstart spend --trip");
    assert!(run(&instance, "override quickstart spend user=acme --to 1.5").contains("tripped"));
    assert_eq!(spend_all(&instance, &acme), 0);
    run(&instance, "budget quickstart spend --raise-to 3");
    assert_eq!([&acme, &other].map(|client| spend_all(&instance, client)), [3, 6]);
    assert_eq!(listed(&instance, "overrides", &["to"]), json!([[1.5]]));
}

#[test]
fn every_kind_of_limit_but_a_balance_takes_an_override() {
    let limits = [
        "sliding: 1/hour",
        "concurrent: 1",
        "distinct: 1/hour, of: plan",
        "fixed: 1/10y, starts: first_request",
        "fixed: 1/10y, lease: 1",
    ];
    let redis = RedisServer::start();
    let rules = limits.iter().enumerate().map(|(number, limit)| {
        format!("  - {{ name: r{number}, key: [user], when: {{ case: c{number} }}, limits: [{{ {limit} }}] }}\n")
    });
    let policy = format!(
        "domain: quickstart\nattributes: {{ user: {{}}, plan: {{}}, case: {{}} }}\nrules:\n{}",
        rules.collect::<String>()
    );
    let instance = TidegateProcess::on_redis(&policy, &redis);
    for (number, limit) in limits.iter().enumerate() {
        let allowed = |tries: std::ops::Range<usize>| {
            let request =
                |plan: usize| json!({ "user": "acme", "case": format!("c{number}"), "plan": plan.to_string() });
            tries.filter(|&plan| instance.verdict(&request(plan)) == "allow").count()
        };
        assert_eq!(allowed(0..3), 1, "{limit}");
        run(&instance, &format!("override quickstart r{number} user=acme --to 4"));
        assert_eq!(allowed(3..9), 3, "{limit}");
    }
}

#[test]
fn a_lowered_rate_keeps_its_counter_until_it_has_drained() {
    let redis = RedisServer::start();
    let policy = "domain: quickstart\nattributes: { user: {} }\n\
                  rules: [{ name: pace, key: [user], limits: [{ rate: 60/hour, burst: 4 }] }]";
    let instance = TidegateProcess::on_redis(policy, &redis);
    assert_eq!(instance.count_allowed("acme", 6), 5);
    run(&instance, "override quickstart pace user=acme --to 1");
    let key = redis.query::<Vec<String>>(&["KEYS", "*:pace:*"]).remove(0);
    assert!((4 * 3600..=5 * 3600 + 1).contains(&redis.query::<u64>(&["TTL", &key])));
    assert_eq!(instance.count_allowed("acme", 1), 0);
    run(&instance, "override quickstart pace user=acme --to unlimited");
    assert_eq!(instance.count_allowed("acme", 20), 20);
    run(&instance, "override quickstart pace user=acme --clear");
    assert!((4..=5).contains(&instance.count_allowed("acme", 9)));
}

#[test]
fn the_history_has_what_each_override_block_and_ceiling_replaced() {
    let instance = TidegateProcess::on_memory(POLICY);
    for command in [
        "override quickstart quota user=acme --to 5 --reason deal",
        "override quickstart quota user=acme --to unlimited --for 7d",
        "override quickstart quota user=acme --clear --reason ended",
        "block quickstart user=eve --reason fraud",
        "block quickstart user=eve --for 1h",
        "unblock quickstart user=eve --reason appeal",
        "budget quickstart spend --raise-to 2.5 --reason launch",
        "budget quickstart spend --trip",
        "budget quickstart spend --restore",
    ] {
        run(&instance, command);
    }
    let history = listed(&instance, "history", &["kind", "key", "before", "after", "reason"]);
    // The time that was left depends on the test's speed.
    let history =
        regex::Regex::new(r" for [^\x22]+").unwrap().replace_all(&history.to_string(), " for TIME").into_owned();
    assert_eq!(
        serde_json::from_str::<Value>(&history).unwrap(),
        json!([
            ["budget", "", "0", null, null],
            ["budget", "", "2.5", "0", null],
            ["budget", "", "1 (policy)", "2.5", "launch"],
            ["unblock", "user=eve", "blocked for TIME", null, "appeal"],
            ["block", "user=eve", "blocked", "blocked for TIME", null],
            ["block", "user=eve", null, "blocked", "fraud"],
            ["override", "user=acme", "unlimited for TIME", null, "ended"],
            ["override", "user=acme", "5", "unlimited for TIME", null],
            ["override", "user=acme", "2 (policy)", "5", "deal"],
        ])
    );
}

#[test]
fn bad_input_is_named_and_changes_nothing() {
    let instance = TidegateProcess::on_memory(POLICY);
    for (arguments, expected) in [
        ("override quickstrat quota user=a --to 5", "did you mean `quickstart`?"),
        ("override quickstart qouta user=a --to 5", "qouta"),
        ("override quickstart quota --to 5", "user"),
        ("override quickstart quota user=a case=x --to 5", "leave out `case`"),
        ("override quickstart texts phone=12 --to 5", "phone"),
        ("override quickstart quota user=a --to -5", "-5"),
        ("override quickstart quota user=a --to 1.5", "1.5"),
        ("override quickstart quota user=a --to many", "many"),
        ("override quickstart quota user=a --to 99999999999999999999", "99999999999999999999"),
        ("override quickstart quota user=a --to 5 --for soon", "soon"),
        ("override quickstart quota user=a --to 5 --limit week", "`week`"),
        ("override quickstart twice user=a --to 5", "fixed 1/day; fixed 9/10y"),
        ("override quickstart prepaid user=a --to 5", "tidegate credit"),
        ("override quickstart quota user=a --clear", "no override"),
        ("override quickstart quota user=a", "--to"),
        ("override quickstart quota user=a --clear --for 1h", "--for"),
        ("overrides quickstart qouta", "did you mean `quota`?"),
    ] {
        let (code, output) = instance.run_admin(&arguments.split(' ').collect::<Vec<_>>());
        assert!(code != 0 && output.contains(expected), "{arguments}: {output}");
    }
    for change in
        [json!({}), json!({ "to": 5, "clear": true }), json!({ "to": [5] }), json!({ "clear": true, "for": "1h" })]
    {
        let mut body = json!({ "domain": "quickstart", "rule": "quota", "attributes": { "user": "a" } });
        body.as_object_mut().unwrap().extend(change.as_object().unwrap().clone());
        assert_eq!(post(&instance, "/v1/override", &body).status(), 400, "{change}");
    }
    assert_eq!(
        ["x", "4096"].map(|cursor| http::get(instance.admin_port, &format!("/v1/overrides?cursor={cursor}"))
            .host("localhost")
            .status()),
        [400; 2]
    );
    assert_eq!((listed(&instance, "overrides", &[]), listed(&instance, "history", &[])), (json!([]), json!([])));
}

#[test]
fn an_override_cannot_name_a_plan() {
    let arguments = ["override", "quickstart", "quota", "user=a", "plan=pro", "--to", "9"];
    let (code, output) = TidegateProcess::on_memory(POLICY).run_admin(&arguments);
    assert!(code == 1 && output.contains("an override applies under every plan; give only `user`"), "{output}");
}

#[test]
fn a_budgets_gauges_leave_out_keys_that_have_their_own_ceiling() {
    let instance = TidegateProcess::on_memory(POLICY);
    run(&instance, "override quickstart spend user=big --to 5");
    assert_eq!(["small", "big"].map(|user| spend_all(&instance, &json!({ "user": user, "case": "spend" }))), [2, 10]);
    let gauge =
        |name| format!(r#"tidegate_budget_{name}{{domain="quickstart",rule="spend",limit="budget.120mo.cost"}}"#);
    assert_eq!(["spent", "ceiling"].map(|name| instance.metric(&gauge(name))), [Some(1), Some(1)]);
}

#[test]
fn a_ceiling_ends_although_the_budgets_windows_start_at_a_first_request() {
    for key in ["[]", "[user]"] {
        let policy = format!(
            "{WINDOWS_MAY_END_COMMENT}domain: quickstart\nattributes: {{ user: {{}} }}\n\
             rules: [{{ name: r, key: {key}, limits: [{{ budget: 9/3s, starts: first_request }}] }}]"
        );
        let instance = TidegateProcess::on_memory(&policy);
        run(&instance, "budget quickstart r --trip");
        eventually("the trip has ended", || instance.verdict(&json!({ "user": "a" })) == "allow");
    }
}
