//! Tests balances as customers meet them, and what keeps operators from clearing one by mistake.

use serde_json::json;
use tidegate_testkit::{
    cluster::RedisCluster,
    e2e::{
        count_equal, in_parallel,
        mock_server::MockServer,
        proxy::{ENVOY_AUTHZ_CONFIG_PATH, ENVOY_RLS_CONFIG_PATH, NGINX_CONFIG_PATH, ProxyProcess},
        tidegate::TidegateProcess,
    },
    process::eventually,
    redis::RedisServer,
};

use super::credits::{credit, prepaid_policy, run};

#[test]
fn behind_each_proxy_a_balance_pays_for_what_succeeds_and_then_refuses_with_402() {
    let app =
        MockServer::with_handler(|request| (if request.header("x-fail").is_some() { 500 } else { 200 }, String::new()));
    let redis = RedisServer::start();
    let instance = TidegateProcess::on_redis(&prepaid_policy("refund_on: 5xx"), &redis);
    for config in [ENVOY_RLS_CONFIG_PATH, ENVOY_AUTHZ_CONFIG_PATH, NGINX_CONFIG_PATH] {
        let proxy = ProxyProcess::start(config, &instance, &app);
        let request = || proxy.get("/").user_id_header(config);
        let refused = request().send();
        assert_eq!((refused.status(), refused.header("retry-after")), (402, None), "{config}");

        credit(&instance, config, 0.5, "A");
        assert_eq!(request().header("x-fail", "1").status(), 500, "{config}");
        eventually("the failed request is refunded", || credit(&instance, config, 0.5, "A") == (false, 0.5));
        assert_eq!([(); 3].map(|()| request().status()), [200, 200, 402], "{config}");
    }
}

#[test]
fn three_instances_admit_exactly_what_was_paid_for_and_no_balance_expires() {
    let (redis, cluster) = (RedisServer::start(), RedisCluster::start(3, false));
    for (url, nodes) in [(redis.url(), std::slice::from_ref(&redis)), (cluster.url(), &cluster.nodes)] {
        let instances = [(); 3].map(|()| TidegateProcess::on_store(&prepaid_policy(""), &url));
        credit(&instances[0], "ada", 10, "first");
        let statuses = in_parallel(600, 48, |call| {
            if call < 200 && call % 20 == 0 {
                credit(&instances[call % 3], "ada", 1.5, &call.to_string());
            }
            instances[call % 3].check_limits_for_user("ada").status()
        });
        assert_eq!(count_equal(&statuses, &200) + instances[1].count_allowed("ada", 100), 100);
        assert_eq!(count_equal(&statuses, &200) + count_equal(&statuses, &402), 600);
        assert_eq!(instances[2].check_limits_for_user("never seen").status(), 402);

        let lifetimes_at = |node: &RedisServer| -> Vec<i64> {
            let keys = node.keys().into_iter().filter(|key| key.contains(":quickstart:r:") && !key.contains("#alert"));
            keys.map(|key| node.query(&["PTTL", &key])).collect()
        };
        assert_eq!(nodes.iter().flat_map(lifetimes_at).collect::<Vec<_>>(), [-1; 12], "a balance and its eleven ids");
    }
}

#[test]
fn by_default_a_balance_refuses_while_redis_is_frozen() {
    let redis = RedisServer::start();
    let instance = TidegateProcess::start_with_cli_flags(&prepaid_policy(""), &["--store", &redis.url()]);
    credit(&instance, "ada", 1, "A");
    redis.process.signal("STOP");
    assert_eq!([(); 3].map(|()| instance.check_limits_for_user("ada").status()), [503; 3]);
    redis.process.signal("CONT");
    eventually("Redis is back", || instance.check_limits_for_user("bob").status() == 402);
    eventually("no refused request stays charged", || credit(&instance, "ada", 1, "A") == (false, 1.0));
}

#[test]
fn only_a_reset_that_names_the_rule_clears_a_balance_or_a_retained_quota() {
    let policy = "
domain: quickstart
attributes: { user: {} }
rules:
  - { name: r, key: user, limits: [{ balance: 0, cost: 0.25 }] }
  - { name: quota, key: user, limits: [{ fixed: 9/day, retain: 30d }, { sliding: 9/hour }] }
";
    let redis = RedisServer::start();
    for instance in [TidegateProcess::on_memory(policy), TidegateProcess::on_redis(policy, &redis)] {
        credit(&instance, "ada", 1, "A");
        assert_eq!(instance.count_allowed("ada", 2), 2);
        let found = instance.run_admin_as_json("inspect quickstart user=ada");
        let ids: Vec<_> = found["records"].as_array().unwrap().iter().filter_map(|it| it["id"].as_str()).collect();
        let [sliding] = ids[..] else { panic!("only the sliding limit can be lifted: {ids:?}") };
        for (limit, rule) in [("r:balance", "r"), ("quota:fixed.1d", "quota")] {
            let (code, output) = instance.run_admin(&["lift", &sliding.replace("quota:sliding.1h", limit)]);
            assert!(code == 1 && output.contains(&format!("`--rule {rule}`")), "{output}");
        }

        let reset = instance.run_admin_as_json("reset quickstart user=ada");
        assert_eq!([&reset["kept"][0]["remaining"], &reset["kept"][1]["used"]], [&json!(0.5), &json!(2)]);
        assert_eq!(credit(&instance, "ada", 1, "B"), (true, 1.5));

        let (_, output) = run(&instance, "reset quickstart user=ada --rule r");
        assert!(output.starts_with("Cleared, from:") && output.contains("1.5"), "{output}");
        assert!(run(&instance, "history --kind reset -n 1").1.contains("0 used, 1.5 left"));
        assert_eq!(credit(&instance, "ada", 1, "B"), (false, 0.0), "a reset keeps the ids");
        assert_eq!(instance.run_admin_as_json("reset quickstart user=ada --rule quota")["counters"][0]["used"], 2);
        assert_eq!(instance.run_admin_as_json("reset quickstart user=ada")["kept"][1]["used"], 0);
    }
}

#[test]
fn credits_are_no_use_and_a_stay_on_an_unlimited_plan_takes_only_what_was_spent() {
    let policy = "
domain: quickstart
attributes: { user: {}, plan: {} }
rules:
  - name: r
    key: user
    limits: [{ balance: { by: plan, values: { free: 2, pro: 10, enterprise: unlimited }, default: 5 }, cost: 1 }]
";
    let redis = RedisServer::start();
    for instance in [TidegateProcess::on_memory(policy), TidegateProcess::on_redis(policy, &redis)] {
        let usage = |user: &str| {
            let row = instance.run_admin_as_json(&format!("usage quickstart r user={user}"))["usage"][0].take();
            ["used", "limit", "remaining"].map(|field| row[field].as_i64().unwrap())
        };
        for (add, id, expected) in [(-3, "A", [0, 2, 2]), (1, "B", [0, 3, 3]), (-7, "C", [4, 0, -4])] {
            credit(&instance, "ada", add, id);
            assert_eq!(usage("ada"), expected);
        }

        let spend = |plan| assert_eq!(instance.verdict(&json!({ "user": "bob", "plan": plan })), "allow");
        spend("pro");
        assert_eq!(credit(&instance, "bob", 100, "A"), (true, 109.0));
        ["enterprise", "free", "enterprise", "pro"].into_iter().for_each(spend);
        assert_eq!(usage("bob"), [4, 109, 105]);
    }
}
