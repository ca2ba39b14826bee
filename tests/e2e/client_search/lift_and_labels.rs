//! Tests `POST /v1/lift`, and the labels and code locks in `GET /v1/bans`.

use super::*;

#[test]
fn three_accounts_banned_from_one_address_are_told_apart_and_one_is_freed() {
    on_every_store(LOGIN_POLICY, |instance| {
        for login in ["ada", "bob", "eve"] {
            ban(instance, login, OFFICE);
        }
        let sorted = |rows: &Value| {
            let mut rows = columns(rows, &["label", "id"]).as_array().unwrap().clone();
            rows.sort_by_key(Value::to_string);
            rows
        };
        let bans = sorted(&await_labels(instance, 3));
        assert_eq!(sorted(&search(instance, OFFICE)["records"]), bans);
        for (row, login) in bans.iter().zip(["login=a***#", "login=b***#", "login=e***#"]) {
            assert!(row[0].as_str().unwrap().contains(login), "{row}");
        }
        assert_eq!([(); 2].map(|()| lift(instance, &bans[1][1])), [200, 404]);
        eventually("Bob is let in", || log_in(instance, "bob", OFFICE) == "allow");
        assert_eq!(["ada", "eve"].map(|login| log_in(instance, login, OFFICE)), ["ban", "ban"]);
        let log = instance.log_lines_containing("an operator has lifted a ban");
        assert!(log.len() == 1 && !log[0].contains("bob"), "{log:?}");
    });
}

#[test]
fn a_lifted_ban_is_not_set_again_by_another_full_counter() {
    let policy = "
domain: quickstart
attributes: { user: {} }
rules:
  - name: logins
    key: [user]
    limits:
      - { sliding: 2/hour, action: ban, for: 1h }
      - { fixed: 3/10y, action: ban, for: 1h }
      - { sliding: 50/day }";
    on_every_store(policy, |instance| {
        assert_eq!(instance.count_allowed("ada", 3), 2);
        let records = search(instance, "ada")["records"].take();
        assert_eq!(
            columns(&records, &["kind", "used", "effect"]),
            json!([["ban", null, "ban"], ["counter", 3, "ban"], ["counter", 2, null]])
        );
        assert_eq!(lift(instance, &records[0]["id"]), 200);
        assert_eq!(columns(&search(instance, "ada")["records"], &["id", "used"]), json!([[records[2]["id"], 2]]));
        eventually("Ada is let in", || instance.count_allowed("ada", 1) == 1);
    });
}

#[test]
fn a_lock_a_counter_and_a_block_are_each_lifted_alone_and_once() {
    on_every_store(CODES_POLICY, |instance| {
        lock(instance, "13800138000");
        let listed = await_labels(instance, 1);
        assert_eq!(columns(&listed, &["kind", "domain", "rule"]), json!([["lock", "shop", "codes.login"]]));
        assert!(listed[0]["label"].as_str().unwrap().starts_with("phone=+86138****8000#"));
        assert_nearly(&listed[0]["ends_in"], 1800);

        instance.run_admin_as_json("block shop phone=13800138000");
        let ids = || columns(&search(instance, "13800138000")["records"], &["id"]).as_array().unwrap().clone();
        let all = ids();
        assert_eq!((all.len(), &all[1][0]), (4, &listed[0]["id"]));
        for (index, id) in all.iter().enumerate() {
            assert_eq!([(); 2].map(|()| lift(instance, &id[0])), [200, 404], "{id}");
            assert_eq!(ids(), all[index + 1..]);
        }
        assert_eq!(instance.run_admin_as_json("bans")["bans"], json!([]));
        eventually("a code is sent", || instance.send_code("13800138000").status() == 202);
    });
}

#[test]
fn an_ended_ban_counts_as_gone_and_still_lengthens_the_next() {
    let instance = TidegateProcess::on_memory(&LOGIN_POLICY.replace("for: 1h", "for: [2s, 1h]"));
    ban(&instance, "bob", OFFICE);
    let id = search(&instance, OFFICE)["records"][0]["id"].take();
    eventually("the ban ends", || search(&instance, OFFICE)["records"] == json!([]));
    assert_eq!(lift(&instance, &id), 404);
    ban(&instance, "bob", OFFICE);
    assert_nearly(&search(&instance, OFFICE)["records"][0]["ends_in"], 3600);
}

#[test]
fn no_id_lifts_an_internal_key_a_ceiling_or_a_counter_of_all_clients() {
    let redis = RedisServer::start();
    let policy = "domain: quickstart\nrules: [{ name: spend, limits: [{ budget: 9/10y }] }]";
    let instance = TidegateProcess::on_redis(policy, &redis);
    instance.count_allowed("ada", 1);
    instance.run_admin_as_json("budget quickstart spend --trip");
    redis.query::<()>(&["SET", "tg:1:{axl}:#doctor:run:ban", "kept"]);
    let keys = redis.keys();
    let mut ids: Vec<String> = redis.query(&["HKEYS", "tg:1:{axl}:#orders"]);
    for name in keys.iter().map(|key| key.split_once("}:").unwrap().1) {
        ids.extend([name, name.split('@').next().unwrap()].map(|name| format!("0:{name}")));
    }
    ids.extend(["", ":", "0:", "guesses:", "guesses:../#orders", "99999999999999999999:a:b:ban"].map(String::from));
    for id in ids {
        assert_eq!(lift(&instance, &json!(id)), 404, "{id}");
    }
    assert_eq!(redis.keys(), keys);
    let budget = instance.run_admin_as_json("budgets")["budgets"].take();
    assert_eq!(columns(&budget, &["spent", "ceiling"]), json!([[1, 0]]));
}

fn label_keys(redis: &RedisServer) -> Vec<String> {
    redis.query(&["KEYS", "*#label:*"])
}

#[test]
fn a_label_is_encrypted_written_once_and_lives_as_long_as_its_ban() {
    let redis = RedisServer::start();
    let instance = TidegateProcess::on_redis(LOGIN_POLICY, &redis);
    ban(&instance, "bob@example.com", OFFICE);
    let row = await_labels(&instance, 1)[0].take();
    let key = label_keys(&redis).pop().unwrap();
    let stored: Vec<u8> = redis.query(&["GET", &key]);
    assert!(!String::from_utf8_lossy(&stored).contains("example"));
    assert_nearly(&json!(redis.query::<u64>(&["TTL", &key])), 3601);

    // Each encryption gives other bytes, and labels are written in order.
    assert_eq!(log_in(&instance, "bob@example.com", OFFICE), "ban");
    ban(&instance, "eve@example.com", OFFICE);
    await_labels(&instance, 2);
    assert_eq!(redis.query::<Vec<u8>>(&["GET", &key]), stored);

    assert_eq!(lift(&instance, &row["id"]), 200);
    let [other] = &label_keys(&redis)[..] else { panic!("the lifted ban's label is still stored") };
    redis.query::<()>(&["DEL", other]);
    let row = instance.run_admin_as_json("bans")["bans"][0].take();
    assert_eq!(row["label"], row["key"].as_str().unwrap()[.."ip=198.51.100.7,login=#12345678".len()]);
}

#[test]
fn a_ban_with_no_private_value_stores_no_label() {
    let redis = RedisServer::start();
    let instance =
        TidegateProcess::on_redis(&LOGIN_POLICY.replace("fixed: 5/10y", "fixed: 0/10y, action: ban, for: 1h"), &redis);
    assert_eq!(instance.verdict(&json!({ "path": "/page", "user": "u".repeat(70), "ip": OFFICE })), "ban");
    ban(&instance, "bob", OFFICE);
    await_labels(&instance, 1);
    assert_eq!(label_keys(&redis).len(), 1);
}

#[test]
fn a_lock_with_no_label_is_still_listed_found_and_lifted() {
    let redis = RedisServer::start();
    let instance = TidegateProcess::on_redis(CODES_POLICY, &redis);
    lock(&instance, "13800138000");
    instance.send_code("13900139000");
    assert_eq!(instance.verify_code("13900139000", "wrong").status(), 400);
    await_labels(&instance, 1);
    redis.query::<()>(&["DEL", &label_keys(&redis)[0]]);

    let rows = instance.run_admin_as_json("bans shop")["bans"].take();
    assert_eq!(columns(&rows, &["kind", "rule"]), json!([["lock", "codes.login"]]));
    assert_eq!(post_ok(&instance, "search", &json!({ "key": rows[0]["key"] }))["records"][0]["id"], rows[0]["id"]);
    assert_eq!(lift(&instance, &rows[0]["id"]), 200);
    assert_eq!(instance.verify_code("13800138000", "wrong").status(), 400);
}

#[test]
fn a_ban_set_during_an_outage_gets_its_label_afterwards() {
    let mut redis = RedisServer::start();
    let instance = TidegateProcess::on_redis(LOGIN_POLICY, &redis);
    redis.process.kill();
    ban(&instance, "bob", OFFICE);
    redis.restart();
    eventually("Redis answers", || instance.run_admin(&["bans"]).0 == 0);
    await_labels(&instance, 1);
}
