//! Redis flushed, restarted and frozen under a running instance.

use std::time::Duration;

use envoy_types::pb::envoy::service::ratelimit::v3::RateLimitResponse;
use tonic::Request;

use crate::{
    rig::{
        grpc::{Client, SHOULD_RATE_LIMIT, descriptor, rate_limit_request},
        http, per_user,
        tidegate::Tidegate,
    },
    support::{process::eventually, redis::Redis},
};

fn remaining(tidegate: &Tidegate) -> Option<u64> {
    tidegate.check_user("a").json()["limits"][0]["remaining"].as_u64()
}

#[test]
fn counting_survives_script_flush_and_a_restart() {
    let mut redis = Redis::start();
    let tidegate = Tidegate::on_redis(&per_user("{ sliding: 9/hour, on_store_error: deny }"), &redis);
    assert_eq!(remaining(&tidegate), Some(8));
    redis.query::<()>(&["SCRIPT", "FLUSH"]);
    assert_eq!(remaining(&tidegate), Some(7));

    redis.process.kill();
    let refused = tidegate.check_user("a");
    assert_eq!((refused.status(), refused.header("retry-after")), (503, Some("1")));
    assert_eq!(tidegate.metric("tidegate_store_up"), Some(0));
    assert_eq!(http::get(tidegate.admin, "/readyz").status(), 200);

    redis.restart();
    eventually("Redis counts again", || remaining(&tidegate) == Some(8));
}

#[test]
fn a_frozen_redis_misses_no_deadline_and_charges_nothing_when_it_thaws() {
    let redis = Redis::start();
    let policy = per_user("{ sliding: 9/hour, on_store_error: deny }");
    let tidegate = Tidegate::start(&policy, |command| {
        command.args(["--store", &redis.url(), "--store-timeout", "60s", "--workers", "1"])
    });
    assert_eq!(remaining(&tidegate), Some(8));

    redis.process.signal("STOP");
    let mut request = Request::new(rate_limit_request(vec![descriptor("user=a")]));
    request.set_timeout(Duration::from_millis(500));
    // Whether the answer beats the client's timer is a matter of speed; that it gave up is not.
    drop(Client::connect(tidegate.grpc).call::<_, RateLimitResponse>(SHOULD_RATE_LIMIT, request));
    tidegate.await_metric("tidegate_store_errors_total{cause=\"timeout\"}", 1);
    redis.process.signal("CONT");

    assert_eq!(remaining(&tidegate), Some(7));
}

#[test]
fn windows_turn_on_the_stores_clock_without_losing_a_decision() {
    let redis = Redis::start();
    let tidegate = Tidegate::on_redis(&per_user("{ fixed: 1000000/s, on_store_error: deny }"), &redis);
    let mut windows = std::collections::BTreeSet::new();
    eventually("three windows have passed", || {
        assert!((0..20).all(|_| tidegate.check_user("a").status() == 200));
        windows.extend(redis.keys());
        windows.len() == 3
    });
}
