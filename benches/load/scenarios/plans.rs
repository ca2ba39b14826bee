//! Measures what plans and overrides take from the rate of decisions, with a million customers.

use std::sync::Arc;

use bytes::Bytes;
use serde_json::json;
use tidegate_testkit::{
    e2e::{http, in_parallel},
    redis::RedisServer,
};

use crate::{
    benchmarked_server::BenchmarkedServer,
    load_generator::{LoadGenerator, MessageSource, UNTIL_MESSAGES_RUN_OUT, sequential_messages},
    measurement::{BenchmarkCase, BenchmarkSchedule},
    workload::{client_user_id, encode_rate_limit_request},
};

const CUSTOMERS: u32 = 1_000_000;
const CUSTOMERS_PER_OVERRIDE: u32 = 10;
const OVERRIDING_THREADS: usize = 16;

const PLAIN_LIMITS: &str = "{ fixed: 1M/month, OPTIONS }, { rate: 100/second, burst: 200 }";
const LIMITS_BY_PLAN: &str = "
    { fixed: { by: plan, values: { free: 1000, pro: 1M, enterprise: unlimited }, default: 1000, per: month }, OPTIONS },
    { rate: { by: plan, values: { free: 5, pro: 100 }, default: 5, per: second },
      burst: { by: plan, values: { free: 10, pro: 200 }, default: 10 } }";

/// Compares plain numbers with tables and overrides, first in calendar months and then with the starter's options.
pub fn bench_plans(schedule: BenchmarkSchedule) {
    let source: MessageSource = Arc::new(|| Some(request_for_customer(fastrand::u32(..CUSTOMERS))));
    for (title, options) in [
        ("Calendar months", "action: reject"),
        ("With `starts`, `retain` and `alert_at`", "starts: { from: renews }, retain: 90d, alert_at: [80%]"),
    ] {
        // Each server has a Redis of its own, so that both search the same number of keys.
        let stores = [(); 2].map(|()| RedisServer::start());
        let [plain, by_plan] = [(PLAIN_LIMITS, &stores[0]), (LIMITS_BY_PLAN, &stores[1])].map(|(limits, redis)| {
            let rule = format!("{{ name: quota, key: [customer], limits: [{}] }}", limits.replace("OPTIONS", options));
            let attributes = "{ customer: {}, plan: {}, renews: {} }";
            BenchmarkedServer::on_redis(
                &format!("domain: bench\nattributes: {attributes}\nrules: [{rule}]"),
                &redis.url(),
            )
        });
        override_a_tenth(&by_plan);
        for server in [&plain, &by_plan] {
            let every_customer = sequential_messages(0..CUSTOMERS, request_for_customer);
            LoadGenerator::closed_loop(server.address).run(&every_customer, UNTIL_MESSAGES_RUN_OUT);
        }
        let cases = [("Plain numbers", &plain), ("By plan, a tenth overridden", &by_plan)]
            .map(|(name, server)| BenchmarkCase { name: name.into(), ..server.benchmark_case(&source) });
        schedule.compare_cases(title, &cases);
    }
}

fn request_for_customer(customer: u32) -> Bytes {
    let plan = ["free", "pro", "enterprise"][customer as usize % 3];
    let (name, day) = (client_user_id(customer), (1 + customer % 31).to_string());
    encode_rate_limit_request("bench", &[("customer", &name), ("plan", plan), ("renews", &day)])
}

/// Gives every tenth customer an amount that no other has, which is the most that overrides can cost Redis.
fn override_a_tenth(server: &BenchmarkedServer) {
    let port = server.tidegate.as_ref().expect("the server is Tidegate").admin_port;
    in_parallel((CUSTOMERS / CUSTOMERS_PER_OVERRIDE) as usize, OVERRIDING_THREADS, |number| {
        let customer = client_user_id(u32::try_from(number).unwrap() * CUSTOMERS_PER_OVERRIDE);
        let body =
            json!({ "domain": "bench", "rule": "quota", "attributes": { "customer": customer }, "to": 5000 + number });
        assert_eq!(http::post(port, "/v1/override", body.to_string()).host("localhost").status(), 200);
    });
}
