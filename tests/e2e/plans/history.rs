//! Tests the history of operators' changes.

use std::{collections::BTreeSet, sync::atomic::Ordering::SeqCst, time::Duration};

use serde_json::{Value, json};
use tidegate_testkit::{
    cluster::RedisCluster,
    e2e::{http, in_parallel, tidegate::TidegateProcess},
    process::eventually,
    redis::RedisServer,
    tcp_relay::TcpRelay,
};

use super::credits::{credit, run};

const POLICY: &str = "
domain: quickstart
timezone: Asia/Shanghai
attributes: { user: {}, phone: { type: phone } }
rules:
  - { name: r, key: user, limits: [{ balance: 5 }] }
  - { name: sms, key: phone, limits: [{ sliding: 1/hour, action: ban, for: 1h }] }
";

fn changes(instance: &TidegateProcess, arguments: &str) -> Vec<Value> {
    instance.run_admin_as_json(format!("history {arguments}").trim())["changes"].as_array().unwrap().clone()
}

#[test]
fn each_change_is_listed_with_what_it_replaced_and_why() {
    let (redis, cluster) = (RedisServer::start(), RedisCluster::start(3, false));
    for url in ["memory".into(), redis.url(), cluster.url()] {
        let mut instance = TidegateProcess::on_store(POLICY, &url);
        assert_eq!(run(&instance, "history"), (0, "Found no change.\n".into()));
        let send = || instance.verdict(&json!({ "phone": "+8613800138000" }));
        assert_eq!(send(), "allow");
        instance.run_admin(&["reset", "quickstart", "phone=+86 138 0013 8000", "--reason", "ticket\n42 \u{1b}[2J"]);
        assert_eq!([send(), send()], ["allow", "ban"]);
        let ban = instance.run_admin_as_json("bans")["bans"][0].clone();
        eventually("the ban has its label", || run(&instance, "bans").1.contains("+86138****8000"));
        instance.run_admin(&["lift", ban["id"].as_str().unwrap(), "--reason", "a mistake"]);
        credit(&instance, "ada", 2, "A");
        if url != "memory" {
            instance.restart();
        }

        let all = changes(&instance, "");
        let column = |name: &str| all.iter().map(|change| change[name].clone()).collect::<Value>();
        assert_eq!(column("kind"), json!(["credit", "lift", "reset"]));
        assert_eq!(column("reason"), json!([null, "a mistake", "ticket 42 [2J"]));
        assert_eq!([&all[0]["before"], &all[0]["after"], &all[0]["id"]], ["5", "7 (+2)", "A"]);
        assert_eq!(all[2]["before"], "sms sliding 1/hour, ban: 1 used, 0 left");
        assert!(all[1]["before"].as_str().unwrap().starts_with("banned for "));
        assert!(all[1..].iter().all(|change| change["label"].as_str().unwrap().starts_with("phone=+86138****8000")));
        let at: jiff::Timestamp = all[0]["at"].as_str().unwrap().parse().unwrap();
        assert!(at.duration_until(jiff::Timestamp::now()).as_secs().abs() < 120, "{at}");

        for (arguments, expected) in [
            ("quickstart phone=+8613800138000", &all[1..]),
            ("quickstart user=ada", &all[..1]),
            ("quickstart user=bob", &[]),
            ("--kind Reset,lift", &all[1..]),
            ("--rule sms", &all[1..2]),
            ("--since 1h -n 2", &all[..2]),
            ("--until yesterday", &[]),
        ] {
            assert_eq!(changes(&instance, arguments), expected, "{arguments}");
        }
        let (_, table) = run(&instance, "history -n 1");
        assert!(table.contains("+08:00  credit A  quickstart  r     user=ada  5       7 (+2)"), "{table}");
        assert!(table.ends_with("There are earlier changes. To see them, add --all.\n"), "{table}");
    }
    let stored: Vec<String> = redis.query(&["HGETALL", "tg:1:{axl}:#history"]);
    assert!(!stored.is_empty() && stored.iter().all(|entry| !entry.contains("+86138")), "{stored:?}");
}

#[test]
fn pages_list_each_change_once_while_more_are_made() {
    let redis = RedisServer::start();
    for instance in [TidegateProcess::on_memory(POLICY), TidegateProcess::on_redis(POLICY, &redis)] {
        in_parallel(260, 8, |id| credit(&instance, "ada", 1, &id.to_string()));
        let get =
            |query: &str| http::get(instance.admin_port, &format!("/v1/history?{query}")).host("localhost").send();
        let (mut ids, mut page) = (Vec::new(), get("domain=quickstart").json());
        loop {
            ids.extend(page["changes"].as_array().unwrap().iter().map(|change| change["id"].to_string()));
            let Some(cursor) = page["next"].as_str() else { break };
            credit(&instance, "ada", 1, cursor);
            page = get(&format!("domain=quickstart&cursor={cursor}")).json();
        }
        assert_eq!((ids.len(), ids.iter().collect::<BTreeSet<_>>().len()), (260, 260));
        assert_eq!(changes(&instance, "--all").len(), 262);
        assert_eq!(
            ["cursor=1.x", "kind=credits", "since=soon", "domain=shop"].map(|it| get(it).status()),
            [400, 400, 400, 404]
        );
    }
}

#[test]
fn a_bulk_of_one_kind_drops_only_its_own_oldest_entries() {
    let redis = RedisServer::start();
    let instance = TidegateProcess::on_redis(POLICY, &redis);
    assert_eq!(run(&instance, "reset quickstart user=ada").0, 0);
    // Of 200,000 earlier credits, only the first two and the last are stored.
    let old = r#"1 {"at":1,"domain":"quickstart","key":""}"#;
    let fields = ["credit", "200000", "credit:1", old, "credit:2", old, "credit:200000", old];
    redis.query::<()>(&[&["HSET", "tg:1:{axl}:#history"], &fields[..]].concat());
    credit(&instance, "ada", 1, "A");
    let is_kept = |field| redis.query::<bool>(&["HEXISTS", "tg:1:{axl}:#history", field]);
    assert_eq!(["credit:1", "credit:2", "credit:200001", "reset:1"].map(is_kept), [false, true, true, true]);
    assert_eq!(changes(&instance, "--since 1h").len(), 2);
}

#[test]
fn an_entry_that_redis_refuses_is_reported_and_stored_later() {
    let redis = RedisServer::start();
    let instance = TidegateProcess::on_redis(POLICY, &redis);
    redis.query::<()>(&["ACL", "SETUSER", "default", "-hset"]);
    let (code, output) = run(&instance, "credit quickstart r user=ada --add 1 --id A --reason paid");
    assert!(code == 1 && output.starts_with("the change was made, but"), "{output}");
    assert!(instance.log_lines_containing("entry in the history")[0].contains(r#""reason":"paid""#));
    redis.query::<()>(&["ACL", "SETUSER", "default", "+hset"]);
    eventually("the entry is stored", || changes(&instance, "").len() == 1);
}

#[test]
fn an_entry_is_stored_once_although_its_reply_is_lost() {
    let redis = RedisServer::start();
    let relay = TcpRelay::start(redis.port, Duration::ZERO, b"+stored");
    let instance = TidegateProcess::on_store(POLICY, &relay.redis_url());
    relay.replies_to_drop.store(2, SeqCst);
    credit(&instance, "ada", 1, "A");
    assert_eq!((relay.replies_to_drop.load(SeqCst), changes(&instance, "").len()), (0, 1));
}
