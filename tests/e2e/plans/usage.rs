//! Tests `tidegate usage`, its routes, and the use that a dry run shows.

use std::{
    collections::HashMap,
    io::{BufRead, BufReader, Read},
    process::Stdio,
};

use serde_json::{Value, json};
use tidegate_testkit::{
    cluster::RedisCluster,
    e2e::{
        check_messages::{CheckRequest, LimitStatus},
        http, per_user_policy,
        tidegate::{TEST_TIDEGATE_SECRET, TidegateProcess, tidegate_command},
    },
    flaky_window_guards::WINDOWS_MAY_END_COMMENT,
    process::eventually,
    redis::RedisServer,
};

const POLICY: &str = "
domain: api
attributes: { customer: {}, plan: {}, email: { type: email }, spend: {} }
rules:
  - name: quota
    key: [customer]
    limits:
      - { fixed: { by: plan, values: { pro: 5, top: unlimited }, default: 2, per: 10y }, retain: 90d }
      - { sliding: 100/hour }
  - { name: prepaid, key: [email], limits: [{ balance: 1, cost: { reported: spend, estimate: 0.000001 } }] }
  - { name: plain, key: [ip], limits: [{ fixed: 9/day }] }
  - { name: pace, key: [ip], limits: [{ rate: 9/day }] }
";

/// Runs the test on memory, on a Redis user with the basic ACL, and on a Cluster.
fn on_every_store(policy: &str, test: impl Fn(&TidegateProcess)) {
    test(&TidegateProcess::on_memory(policy));
    let redis = RedisServer::start();
    let acl = "ACL SETUSER basic on >word ~tg:* +eval +evalsha +time +mget +get +getdel +set +del +incr +incrby +hget \
        +hgetall +hset +hdel +scan +setrange +info +wait +role +ping +select +asking +readonly +cluster|slots";
    redis.query::<()>(&acl.split(' ').collect::<Vec<_>>());
    test(&TidegateProcess::on_store(policy, &redis.url().replace("//", "//basic:word@")));
    let cluster = RedisCluster::start(3, false);
    test(&TidegateProcess::on_store(policy, &cluster.url()));
}

fn check(instance: &TidegateProcess, attributes: &Value) -> Value {
    instance.post_check(&json!({ "domain": "api", "attributes": attributes })).json()
}

#[track_caller]
fn run_usage(instance: &TidegateProcess, arguments: &str) -> String {
    let (code, output) = instance.run_admin(&format!("usage {arguments}").split(' ').collect::<Vec<_>>());
    assert_eq!(code, 0, "{output}");
    output
}

/// Returns the named fields of each row that the command prints as JSON.
#[track_caller]
fn usage_fields(instance: &TidegateProcess, arguments: &str, fields: &[&str]) -> Value {
    let report = instance.run_admin_as_json(&format!("usage {arguments}"));
    let rows = report["usage"].as_array().unwrap().iter();
    rows.map(|row| fields.iter().map(|&field| row[field].clone()).collect::<Value>()).collect()
}

fn csv_rows(text: &str) -> Vec<HashMap<String, String>> {
    csv::Reader::from_reader(text.as_bytes()).deserialize().map(Result::unwrap).collect()
}

/// Gives the customers `0`, `1` and so on a copy of the one counter in Redis.
fn copy_counter(redis: &RedisServer, customers: usize) {
    let script = "local key = redis.call('KEYS', '*:quota:fixed*')[1]
        for i = 0, ARGV[1] - 1 do redis.call('COPY', key, (key:gsub('customer=[^@]*', 'customer=' .. i))) end
        redis.call('DEL', key)";
    redis.query::<()>(&["EVAL", script, "0", &customers.to_string()]);
}

#[test]
fn every_format_has_each_keys_use_limit_and_window() {
    on_every_store(POLICY, |instance| {
        assert_eq!(run_usage(instance, "api quota"), "Nothing was used.\n");
        assert_eq!(instance.run_admin_as_json("usage api quota"), json!({ "usage": [] }));
        for (customer, plan) in
            [("acme", "pro"), ("big, \"co\" 例@100%", "top"), ("=1+1", "gone"), ("\t\u{1b}[2J+x", "")]
        {
            (0..7).for_each(|_| _ = check(instance, &json!({ "customer": customer, "plan": plan })));
        }
        let fields = ["attributes", "plan", "used", "limit", "remaining"];
        assert_eq!(
            usage_fields(instance, "api quota", &fields).as_array().unwrap()[1..],
            [
                json!([{ "customer": "=1+1" }, null, 2, 2, 0]),
                json!([{ "customer": "acme" }, "pro", 5, 5, 0]),
                json!([{ "customer": "big, \"co\" 例@100%" }, "top", 7, null, null]),
            ]
        );

        let csv = run_usage(instance, "api quota --csv");
        assert!(
            csv.starts_with("customer,limit_name,plan,used,limit,remaining,window_start,window_end,key\n"),
            "{csv}"
        );
        let rows = csv_rows(&csv);
        assert_eq!([&rows[1]["customer"], &rows[1]["key"], &rows[3]["limit"]], ["'=1+1", "customer==1+1", "unlimited"]);
        assert_eq!(rows[3]["customer"], "big, \"co\" 例@100%");
        let [start, end] = ["window_start", "window_end"].map(|name| rows[2][name].parse::<jiff::Timestamp>().unwrap());
        assert!((start..end).contains(&jiff::Timestamp::now()));

        let table = run_usage(instance, "api quota");
        assert!(table.starts_with("CUSTOMER  ") && table.lines().count() == 5, "{table}");
        assert!(!(table + &csv).contains(['\t', '\u{1b}']));
    });
}

#[test]
fn a_balance_is_exact_and_a_private_key_is_a_digest_that_its_own_query_shows() {
    on_every_store(POLICY, |instance| {
        check(instance, &json!({ "email": "ada@example.com" }));
        let ticket = check(instance, &json!({ "email": "bob@example.com" }))["ticket"].clone();
        let report = json!({ "ticket": ticket, "status": 200, "usage": { "spend": "999999999.999999" } });
        assert_eq!(http::post(instance.http_port, "/v1/report", report.to_string()).status(), 204);

        let csv = run_usage(instance, "api prepaid --csv");
        assert!(!csv.contains("example"), "{csv}");
        for (email, figures) in
            [("Ada", ["0.000001", "1", "0.999999"]), ("bob", ["999999999.999999", "1", "-999999998.999999"])]
        {
            let own = csv_rows(&run_usage(instance, &format!("api prepaid email={email}@example.com --csv"))).remove(0);
            assert_eq!([&own["used"], &own["limit"], &own["remaining"]], figures);
            assert!(own["email"].starts_with('#') && own["window_end"].is_empty() && csv_rows(&csv).contains(&own));
        }
    });
}

#[test]
fn a_window_outlives_its_end_if_a_reload_adds_retain() {
    let policy =
        |options| format!("{WINDOWS_MAY_END_COMMENT}{}", per_user_policy(&format!("{{ fixed: 9/day{options} }}")));
    let (redis, cluster) = (RedisServer::start(), RedisCluster::start(1, false));
    for (url, node) in [(redis.url(), &redis), (cluster.url(), &cluster.nodes[0])] {
        let instance = TidegateProcess::on_store(&policy(""), &url);
        assert_eq!(instance.count_allowed("idle", 3), 3);
        let key = node.keys().into_iter().find(|key| key.contains("user=idle")).unwrap();
        let expiry = || node.query::<u64>(&["EXPIRETIME", &key]);
        let window_end = expiry();
        for (retain, days) in [(", retain: 2d", 2), (", retain: 30d", 30)] {
            instance.reload(&policy(retain));
            eventually("the key expires later", || expiry() == window_end + days * 86_400);
        }
        assert_eq!(usage_fields(&instance, "quickstart r", &["used", "limit"]), json!([[3, 9]]));

        // This is what the store holds if the instance stops before it reaches the key.
        drop(instance);
        node.query::<u64>(&["EXPIREAT", &key, &window_end.to_string()]);
        let _restarted = TidegateProcess::on_store(&policy(", retain: 30d"), &url);
        eventually("the restart resumes the work", || expiry() == window_end + 30 * 86_400);
    }
}

#[test]
fn ended_windows_stay_under_the_previous_secrets_digest() {
    let limit = "{ fixed: 9/1s, retain: 10m }";
    let policy =
        WINDOWS_MAY_END_COMMENT.to_owned() + &per_user_policy(limit).replace("header: x-user-id", "type: secret");
    let redis = RedisServer::start();
    let old = TidegateProcess::on_redis(&policy, &redis);
    assert_eq!(old.count_allowed("ada", 1), 1);
    eventually("the window ends", || usage_fields(&old, "quickstart r user=ada", &["used"]) == json!([[0]]));
    let new = TidegateProcess::start(&policy, |command| {
        command.args(["--store", &redis.url(), "--store-timeout", "30s"]);
        command.env("TIDEGATE_SECRET", "another secret, which is just as long");
        command.env("TIDEGATE_PREVIOUS_SECRET", TEST_TIDEGATE_SECRET)
    });
    assert_eq!(new.count_allowed("ada", 1), 1);

    let used_keys = |arguments| {
        let rows = csv_rows(&run_usage(&new, arguments)).into_iter().filter(|row| row["used"] == "1");
        let mut keys: Vec<_> = rows.map(|row| row["user"].clone()).collect();
        keys.sort();
        keys
    };
    let keys = used_keys("quickstart r --window all --csv");
    assert!(keys.len() == 2 && keys[0] != keys[1], "{keys:?}");
    assert_eq!(used_keys("quickstart r user=ada --window all --csv"), keys);
}

#[test]
fn a_regional_limit_is_read_from_the_regions_store() {
    let (home, region) = (RedisServer::start(), RedisServer::start());
    let instance = TidegateProcess::start_with_cli_flags(
        &per_user_policy("{ fixed: 9/day, scope: region }, { budget: 5/month, cost: 0.1 }"),
        &["--store", &home.url(), "--region-store", &region.url(), "--store-timeout", "30s"],
    );
    assert_eq!(instance.count_allowed("a", 3), 3);
    for arguments in ["quickstart r", "quickstart r user=a"] {
        let rows = usage_fields(&instance, arguments, &["limit_name", "used"]);
        assert_eq!(rows, json!([["budget 5/month", 0.3], ["fixed 9/day", 3]]));
    }
}

#[test]
fn any_instance_serves_the_next_page() {
    let redis = RedisServer::start();
    let instances = [(); 2].map(|()| TidegateProcess::on_redis(POLICY, &redis));
    check(&instances[0], &json!({ "customer": "a" }));
    copy_counter(&redis, 3000);
    let get = |index: usize, query: &str| {
        http::get(instances[index % 2].admin_port, &format!("/v1/usage?domain=api&rule=quota{query}"))
            .host("localhost")
            .send()
    };
    let (mut keys, mut cursors) = (Vec::new(), vec![String::new()]);
    loop {
        let page = get(cursors.len(), cursors.last().unwrap()).json();
        assert!(page["usage"].as_array().unwrap().len() < 2000);
        keys.extend(page["usage"].as_array().unwrap().iter().map(|row| row["key"].to_string()));
        let Some(next) = page["next"].as_str() else { break };
        cursors.push(format!("&cursor={next}"));
    }
    keys.sort();
    assert!(keys.len() == 3000 && keys.windows(2).all(|pair| pair[0] != pair[1]));
    assert_eq!(usage_fields(&instances[0], "api quota", &["used"]), json!(vec![[1]; 3000]));

    for (query, status, expected) in [
        (&*format!("{}&window=all", cursors[1]), 409, "another report"),
        ("&cursor=1.2", 400, "cursor"),
        ("&customer=acme", 400, "unknown field `customer`"),
    ] {
        let response = get(0, query);
        assert!(response.status() == status && response.body_text().contains(expected), "{}", response.body_text());
    }
}

#[test]
fn an_export_that_fails_midway_is_no_valid_file() {
    for format in ["--csv", "--json"] {
        let mut redis = RedisServer::start();
        let instance = TidegateProcess::on_redis(POLICY, &redis);
        check(&instance, &json!({ "customer": "a" }));
        copy_counter(&redis, 10_000);
        let mut command = tidegate_command();
        command.args(["usage", "api", "quota", format, "--admin", &format!("127.0.0.1:{}", instance.admin_port)]);
        let mut export = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        // The command now waits for room in the pipe.
        let (mut output, mut text) = (BufReader::new(export.stdout.take().unwrap()), String::new());
        output.read_line(&mut text).unwrap();
        redis.restart();
        output.read_to_string(&mut text).unwrap();

        let result = export.wait_with_output().unwrap();
        assert!(!result.status.success() && result.stderr.starts_with(b"the report is incomplete"), "{result:?}");
        assert!(text.lines().last().unwrap().contains("INCOMPLETE"));
        assert!(match format {
            "--csv" => csv::Reader::from_reader(text.as_bytes()).records().last().unwrap().is_err(),
            _ => serde_json::from_str::<Value>(&text).is_err(),
        });
    }
}

#[test]
fn bad_input_is_named() {
    let instance = TidegateProcess::on_memory(POLICY);
    for (arguments, expected) in [
        ("apy quota", "`apy`"),
        ("api quote", "no rule `quote`"),
        ("api quota plan=pro", "`customer` is missing"),
        ("api quota custmer=a", "`custmer`"),
        ("api quota --window 2026-02-30", "`2026-02-30` names no window"),
        ("api quota --window 2001-01", "keeps only the windows that ended after"),
        ("api plain --window previous", "`fixed 9/day` keeps no ended windows; add `retain`"),
        ("api prepaid --window previous", "has no ended windows"),
        ("api pace", "no `fixed` limit, budget or balance"),
    ] {
        let (code, output) = instance.run_admin(&format!("usage {arguments} --csv").split(' ').collect::<Vec<_>>());
        assert!(code == 1 && output.contains(expected) && output.lines().count() == 1, "{arguments}: {output}");
    }
    assert!(run_usage(&instance, "api plain --window all").contains("add `retain`"));
}

#[test]
fn an_application_reads_a_customers_use_without_charging() {
    on_every_store(POLICY, |instance| {
        let attributes = json!({ "customer": "acme", "plan": "pro" });
        let read = || {
            let body = json!({ "domain": "api", "rule": "quota", "attributes": attributes }).to_string();
            let row =
                http::post(instance.admin_port, "/v1/usage", body).host("localhost").send().json()["usage"][0].take();
            assert!(row["window_start"].as_str().unwrap() < row["window_end"].as_str().unwrap());
            json!([row["used"], row["limit"], row["remaining"]])
        };
        let dry_run = |attributes: &Value| {
            let check = json!({ "domain": "api", "attributes": attributes, "dry_run": true });
            let limit = instance.post_check(&check).json()["limits"][0].take();
            json!([limit["limit"], limit["used"], limit["quota"], limit["plan"], limit["unlimited"]])
        };
        assert_eq!(read(), json!([0, 5, 5]));
        check(instance, &attributes);
        check(instance, &attributes);
        assert_eq!(dry_run(&attributes), json!(["fixed 5/10y", 2, 5, "pro", null]));
        assert_eq!(
            dry_run(&json!({ "customer": "acme", "plan": "top" })),
            json!(["fixed unlimited/10y", 2, null, "top", true])
        );

        let attributes = serde_json::from_value(attributes.clone()).unwrap();
        let response = CheckRequest { domain: "api".into(), attributes, dry_run: true }.send_to(instance.grpc_port);
        let LimitStatus { used, quota, plan } = &response.limits[0];
        assert_eq!((*used, *quota, &**plan), (Some(2), Some(5), "pro"));
        assert_eq!(read(), json!([2, 5, 3]));
    });
}
