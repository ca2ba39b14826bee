//! Tests `POST /v1/search`.

use std::{
    io::{BufRead, BufReader, Write},
    net::TcpStream,
};

use tidegate_testkit::e2e::tidegate::TEST_TIDEGATE_SECRET;

use super::*;

#[test]
fn a_login_in_any_spelling_finds_its_bans_at_every_address() {
    on_every_store(LOGIN_POLICY, |instance| {
        for (login, ip) in
            [("bob@example.com", OFFICE), ("bob@example.com", "2001:db8::1"), ("eve@example.com", OFFICE)]
        {
            ban(instance, login, ip);
        }
        await_labels(instance, 3);
        let found = search(instance, "login=bob@example.com");
        let records = &found["records"];
        assert_eq!(
            columns(records, &["kind", "rule", "effect", "used", "capacity", "shared"]),
            json!([
                ["ban", "pair", "ban", null, null, false],
                ["ban", "pair", "ban", null, null, false],
                ["counter", "account", "tag", 1, 1, false]
            ])
        );
        assert_eq!(found["complete"], true);
        assert_nearly(&records[0]["ends_in"], 3600);
        let [label, key] = ["label", "key"].map(|field| records[2][field].as_str().unwrap());
        assert!(label.starts_with("login=b***@example.com#"), "{label}");
        assert_eq!(records[1]["label"], format!("ip=2001:db8::/64,{label}"));

        let ids = |found: &Value| columns(&found["records"], &["id"]);
        for query in ["Bob@Example.COM", " LOGIN = ｂｏｂ@example.com ", key, label] {
            assert_eq!(ids(&search(instance, query)), ids(&found), "{query}");
        }
        assert_eq!(ids(&post_ok(instance, "search", &json!({ "key": key }))), ids(&found));
        for query in ["2001:DB8:0:0::ffff", "ip=[2001:db8::2]:443", "ip=2001:db8::/64"] {
            assert_eq!(ids(&search(instance, query)), json!([[records[1]["id"]]]), "{query}");
        }
        let at_office = json!([[records[0]["id"]], [records[2]["id"]]]);
        assert_eq!(ids(&search(instance, "login=bob@example.com ip=::ffff:198.51.100.7")), at_office);
        assert_eq!(ids(&post_ok(instance, "search", &json!({ "key": records[0]["key"] }))), at_office);
        assert_eq!(search(instance, "198.51.100.70")["records"], json!([]));
    });
}

#[test]
fn a_number_finds_its_lock_its_counters_and_the_blocks_that_cover_it() {
    on_every_store(CODES_POLICY, |instance| {
        lock(instance, "13800138000");
        instance.run_admin_as_json("block shop phone.country=CN --for 1h");
        instance.run_admin_as_json("block shop phone=13800138001");
        for query in ["138 0013 8000", "phone=138 0013 8000", "＋８６ １３８００１３８０００"] {
            assert_eq!(
                columns(&search(instance, query)["records"], &["kind", "rule", "effect", "used", "capacity", "shared"]),
                json!([
                    ["block", null, "block", null, null, true],
                    ["lock", "codes.login", "ban", 2, 2, false],
                    ["counter", "number", "reject", 1, 1, false],
                    ["counter", "prefix", null, 1, 9, true]
                ]),
                "{query}"
            );
        }
        let bans = await_labels(instance, 2);
        for row in bans.as_array().unwrap() {
            let found = post_ok(instance, "search", &json!({ "query": row["label"] }));
            assert_eq!(found["records"][0]["id"], row["id"], "{row}");
        }
    });
}

#[test]
fn an_address_finds_the_networks_that_contain_it_and_the_policys_block() {
    let instance = TidegateProcess::on_memory(LOGIN_POLICY);
    for client in ["ip=192.0.0.0/16", "ip=192.1.0.0/16", "ip=192.0.2.9 user=mallory", "ip=192.0.2.8 user=mallory"] {
        instance.run_admin_as_json(&format!("block quickstart {client}"));
    }
    let records = search(&instance, "192.0.2.9")["records"].take();
    assert_eq!(
        columns(&records, &["label", "shared", "ends_in"]),
        json!([
            ["user=mallory,ip=192.0.2.9", false, null],
            ["ip=192.0.2.9", false, null],
            ["ip=192.0.0.0/16", true, null]
        ])
    );
    assert_eq!(records[1]["id"], Value::Null);
    assert_eq!(search(&instance, "mallory")["records"].as_array().unwrap().len(), 2);
}

#[test]
fn a_counter_says_when_it_has_room_or_is_empty() {
    let instance = TidegateProcess::on_memory(
        "
domain: quickstart
attributes: { user: {}, item: {} }
rules:
  - { name: drains, key: [user], limits: [{ rate: 1/hour, burst: 9 }] }
  - { name: full, key: [user], limits: [{ rate: 1/hour, burst: 2 }] }
  - { name: items, key: [user], limits: [{ distinct: 9/hour, of: item }] }
  - { name: money, key: [user], limits: [{ budget: 1/10y, cost: 0.3 }] }",
    );
    for item in ["a", "b", "c"] {
        assert_eq!(instance.verdict(&json!({ "user": "ada", "item": item })), "allow");
    }
    let records = search(&instance, "ada")["records"].take();
    assert_eq!(
        columns(&records, &["rule", "used", "capacity", "effect"]),
        json!([["full", 3, 3, "reject"], ["money", 0.9, 1, "reject"], ["drains", 3, 10, null], ["items", 3, 9, null]])
    );
    for (index, seconds) in [(0, 3600), (2, 3 * 3600), (3, 3660)] {
        assert_nearly(&records[index]["ends_in"], seconds);
    }
}

#[test]
fn an_api_key_is_found_and_blocked_by_its_digest_and_never_repeated() {
    const API_KEY: &str = "c2stbGl2ZS0xMjM0NQ==";
    let redis = RedisServer::start_with(&["--slowlog-log-slower-than", "0", "--slowlog-max-len", "100000"]);
    let instance = TidegateProcess::on_redis(LOGIN_POLICY, &redis);
    let call = |key: &str| instance.verdict(&json!({ "path": "/api", "api_key": key }));
    assert_eq!([(); 3].map(|()| call(API_KEY)), ["allow", "allow", "reject"]);
    let without_attributes = |mut found: Value| {
        found["clients"].as_array_mut().unwrap().iter_mut().for_each(|client| _ = client["attributes"].take());
        found.to_string()
    };
    for query in [API_KEY.into(), format!("Bearer {API_KEY}"), format!("api_key=bearer  {API_KEY}")] {
        let found = search(&instance, &query);
        assert_eq!(columns(&found["records"], &["rule", "used", "effect"]), json!([["keys", 2, "reject"]]), "{query}");
        assert_eq!(found["clients"][0]["has_records"], true);
        assert!(!without_attributes(found).contains("c2stbGl2"));
    }
    assert!(!without_attributes(search(&instance, "an-unused-key")).contains("unused"));

    let key = search(&instance, API_KEY)["records"][0]["key"].take();
    let attributes = post_ok(&instance, "search", &json!({ "key": key }))["clients"][0]["attributes"].take();
    let client = json!({ "domain": "quickstart", "attributes": attributes });
    assert_eq!(post_ok(&instance, "explain", &client)["rule"], "keys");
    post_ok(&instance, "block", &client);
    assert_eq!([call(API_KEY), call("another")], ["block", "allow"]);
    assert_eq!(post_ok(&instance, "explain", &client)["decision"], "block");
    assert_eq!(search(&instance, API_KEY)["records"][0]["kind"], "block");
    post_ok(&instance, "unblock", &client);
    assert_eq!(call(API_KEY), "reject");

    let commands = format!("{:?}", redis.query::<redis::Value>(&["SLOWLOG", "GET", "100000"]));
    assert!(commands.contains("SCAN") && !(commands + &instance.process.output()).contains("c2stbGl2"));
}

#[test]
fn a_search_scans_only_for_keys_that_it_knows_in_part() {
    let redis = RedisServer::start();
    let instance = TidegateProcess::on_redis(&LOGIN_POLICY.replace("action: ban, for: 1h", "action: tag"), &redis);
    for user in ["a*", "ab", "[a]\\?", "a@b,c"] {
        instance.verdict(&json!({ "path": "/page", "user": user, "ip": OFFICE }));
    }
    let before = redis_call_count(&redis, "scan");
    search(&instance, "api_key=abc");
    search(&instance, "login=bob ip=198.51.100.7 user=ab");
    assert_eq!(redis_call_count(&redis, "scan"), before);
    for user in ["a*", "[a]\\?", "a@b,c", "a%40b%2Cc"] {
        assert_eq!(columns(&search(&instance, &format!("user={user}"))["records"], &["used"]), json!([[1]]), "{user}");
    }
}

#[test]
fn a_flood_of_counters_cuts_the_search_short_but_hides_no_ban() {
    let instance = TidegateProcess::on_memory(LOGIN_POLICY);
    for number in 0..1100 {
        log_in(&instance, &format!("user{number}"), OFFICE);
    }
    ban(&instance, "bob", OFFICE);
    let found = search(&instance, OFFICE);
    assert_eq!((&found["complete"], found["records"].as_array().unwrap().len()), (&json!(false), 1000));
    assert_eq!(found["records"][0]["kind"], "ban");
}

#[test]
fn a_search_covers_the_regions_store_and_the_previous_secret() {
    let (home, region) = (RedisServer::start(), RedisServer::start());
    let policy = LOGIN_POLICY.replace("for: 1h", "for: 1h, scope: region");
    let start = |secret: &str, previous: &str| {
        TidegateProcess::start(&policy, |command| {
            command.args(["--store", &home.url(), "--region-store", &region.url(), "--store-timeout", "30s"]);
            command.env("TIDEGATE_SECRET", secret).env("TIDEGATE_PREVIOUS_SECRET", previous)
        })
    };
    let before = start(TEST_TIDEGATE_SECRET, "");
    ban(&before, "bob", OFFICE);
    ban(&before, "eve", OFFICE);
    await_labels(&before, 2);
    drop(before);

    let during = start("another secret that is long enough for Redis", TEST_TIDEGATE_SECRET);
    let records = search(&during, "bob")["records"].take();
    assert_eq!(columns(&records, &["kind", "rule"]), json!([["ban", "pair"], ["counter", "account"]]));
    assert_eq!(columns(&await_labels(&during, 2), &["needs_previous_secret"]), json!([[true], [true]]));
    assert_eq!(lift(&during, &records[0]["id"]), 200);
    assert_eq!(["bob", "eve"].map(|login| log_in(&during, login, OFFICE)), ["allow", "ban"]);
    assert_eq!(columns(&await_labels(&during, 1), &["needs_previous_secret"]), json!([[false]]), "Eve's has moved");
}

#[test]
fn a_search_fails_while_the_store_is_down() {
    let mut redis = RedisServer::start();
    let instance = TidegateProcess::on_redis(LOGIN_POLICY, &redis);
    ban(&instance, "bob", OFFICE);
    redis.process.kill();
    for query in ["bob", "ip=203.0.113.0/24", "ip=unreadable"] {
        assert_eq!(post(&instance, "search", &json!({ "query": query })).status(), 503, "{query}");
    }
}

#[test]
fn a_malformed_search_is_refused_without_its_text() {
    let instance = TidegateProcess::on_memory(LOGIN_POLICY);
    for body in [
        json!({}),
        json!("s3cret"),
        json!({ "query": " " }),
        json!({ "query": "s3cret", "key": "s3cret" }),
        json!({ "query": "s3cret".repeat(3000) }),
        json!({ "query": "api_key=s3cret api_key=s3cret" }),
        json!({ "key": "s3cret" }),
    ] {
        let response = post(&instance, "search", &body);
        assert!(response.status() == 400 && !response.body_text().contains("s3cret"), "{}", response.body_text());
    }
    assert_eq!(
        search(&instance, "ip=unreadable"),
        json!({ "clients": [], "refusals": [], "records": [], "complete": true })
    );
}

#[test]
fn a_bare_value_that_may_be_private_never_reaches_redis() {
    let redis = RedisServer::start();
    let instance = TidegateProcess::on_redis(LOGIN_POLICY, &redis);
    assert_eq!(instance.verdict(&json!({ "path": "/page", "user": "sam", "ip": OFFICE })), "allow");
    let mut monitor = TcpStream::connect(("127.0.0.1", redis.port)).unwrap();
    monitor.write_all(b"MONITOR\r\n").unwrap();
    let mut commands = BufReader::new(monitor).lines().map(Result::unwrap);
    assert_eq!(commands.next().unwrap(), "+OK");

    for query in ["sk-private", "private@example.com", "private.token.here"] {
        assert_eq!(search(&instance, query)["records"], json!([]));
    }
    assert_eq!(columns(&search(&instance, "sam")["records"], &["rule", "used"]), json!([["pages", 1]]));
    redis.query::<String>(&["ECHO", "the end"]);
    let commands: Vec<_> = commands.take_while(|command| !command.contains("the end")).collect();
    assert!(commands.iter().any(|command| command.contains("*user=p*")));
    assert_eq!(commands.iter().find(|command| command.contains("private")), None);
}
