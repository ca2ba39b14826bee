//! Tests what clients see, and what they pay, when Tidegate or Redis fails.

use std::{collections::HashMap, time::Duration};

use serde_json::json;
use tidegate_testkit::{
    e2e::{
        http,
        mock_model::{CHAT_PATH, MockModel, ReplyOptions},
        response_stream::{BodyEnd, ResponseStream},
        tidegate::TidegateProcess,
    },
    process::eventually,
    redis::RedisServer,
};

use super::{Gateway, POLICY, PROMPT_TOKENS, await_tokens, prompt, start_envoy, with_key};

#[test]
fn if_tidegate_dies_the_stream_is_cut_and_the_reservation_stands() {
    let mut gateway = Gateway::start();
    let mut stream = gateway.open_paused_stream("a", 3, ReplyOptions::new());
    gateway.tidegate.process.kill();
    gateway.model.release();
    assert_eq!(stream.read_to_end(), BodyEnd::Cut);
    let next = gateway.post("a", CHAT_PATH, &prompt(CHAT_PATH, 10, true), &ReplyOptions::new());
    assert_eq!(ResponseStream::open(next).status(), 503);
    await_tokens(&TidegateProcess::on_redis(POLICY, &gateway.redis), "a", PROMPT_TOKENS + 1000);
}

#[test]
fn a_stream_outlives_an_orderly_shutdown() {
    let mut gateway = Gateway::start();
    let mut stream = gateway.open_paused_stream("a", 3, ReplyOptions::new());
    gateway.tidegate.process.signal("TERM");
    assert!(gateway.tidegate.process.wait_and_check_success());
    gateway.model.release();
    stream.read_until("[DONE]");
    assert_eq!(stream.read_to_end(), BodyEnd::Complete);
    await_tokens(&TidegateProcess::on_redis(POLICY, &gateway.redis), "a", PROMPT_TOKENS + 1000);
}

#[test]
fn while_redis_is_frozen_streams_go_on_and_new_calls_are_refused() {
    let (redis, model) = (RedisServer::start(), MockModel::start());
    let tidegate = TidegateProcess::start_with_cli_flags(POLICY, &["--store", &redis.url(), "--store-timeout", "3s"]);
    let gateway = Gateway { envoy: start_envoy(&tidegate, &model, &[]), tidegate, redis, model };
    let mut stream = gateway.open_paused_stream("a", 3, ReplyOptions::new());
    gateway.redis.process.signal("STOP");
    let refused = gateway.post("b", CHAT_PATH, &prompt(CHAT_PATH, 10, true), &ReplyOptions::new());
    let refused = ResponseStream::open(refused).finish();
    assert_eq!((refused.status(), &refused.json()["error"]["type"]), (503, &"server_error".into()));
    gateway.model.release();
    assert_eq!(stream.read_to_end(), BodyEnd::Complete);
    gateway.redis.process.signal("CONT");
    gateway.await_tokens("a", 110);
}

#[test]
fn a_settlement_survives_a_freeze_that_ends_while_it_waits() {
    let (redis, model) = (RedisServer::start(), MockModel::start());
    let tidegate = TidegateProcess::start_with_cli_flags(
        POLICY,
        &["--store", &redis.url(), "--store-timeout", "3s", "--workers", "1"],
    );
    let gateway = Gateway { envoy: start_envoy(&tidegate, &model, &[]), tidegate, redis, model };
    let mut stream = gateway.open_paused_stream("a", 3, ReplyOptions::new());
    gateway.redis.process.signal("STOP");
    // This call opens the circuit breaker when it times out, which is just before the settlement's own deadline.
    let refused =
        ResponseStream::open(gateway.post("b", CHAT_PATH, &prompt(CHAT_PATH, 10, true), &ReplyOptions::new()));
    // The sleep only aims at that moment. The settlement must arrive whenever the freeze ends.
    std::thread::sleep(Duration::from_millis(1500));
    gateway.model.release();
    assert_eq!(stream.read_to_end(), BodyEnd::Complete);
    assert_eq!(refused.finish().status(), 503);
    gateway.redis.process.signal("CONT");
    gateway.await_tokens("a", 110);
}

#[test]
fn a_filter_that_would_hide_tokens_is_refused_and_logged() {
    let (tidegate, model) = (TidegateProcess::on_memory(POLICY), MockModel::start());
    let envoy = start_envoy(&tidegate, &model, &[("request_body_mode: BUFFERED", "request_body_mode: NONE")]);
    let call = with_key(ReplyOptions::new().post(envoy.port, CHAT_PATH, &prompt(CHAT_PATH, 10, true)), "a");
    assert_eq!(ResponseStream::open(call).status(), 503);
    assert_eq!(tidegate.log_lines_containing("ext_proc needs `request_body_mode: BUFFERED`").len(), 1);
    assert!(model.received().is_empty());
}

#[test]
fn an_outcome_is_retried_until_its_ticket_can_be_redeemed() {
    let redis = RedisServer::start();
    let tidegate = TidegateProcess::on_redis(POLICY, &redis);
    let reserved = tidegate.post_check(&json!({ "domain": "llm", "attributes": { "key": "a", "model": "big-1" } }));

    // Heartbeats still pass, as they do when only the connection or the node that has the ticket is down.
    redis.query::<()>(&["ACL", "SETUSER", "default", "-getdel"]);
    let report = json!({ "ticket": reserved.json()["ticket"], "status": 200, "usage": { "input": 5, "output": 7 } });
    assert_eq!(http::post(tidegate.http_port, "/v1/report", report.to_string()).status(), 503);
    eventually("three attempts have failed", || {
        let log: Vec<HashMap<String, redis::Value>> = redis.query(&["ACL", "LOG"]);
        log.iter().any(|entry| matches!(entry["count"], redis::Value::Int(3..)))
    });

    redis.query::<()>(&["ACL", "SETUSER", "default", "+getdel"]);
    await_tokens(&tidegate, "a", 12);
    tidegate.await_metric("tidegate_outcomes_recovered_total", 1);
}
