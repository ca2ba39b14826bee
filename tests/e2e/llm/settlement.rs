//! Tests that reservations hold parallel streams within a limit, and what a call pays if it does not end well.

use tidegate_testkit::{
    e2e::{
        mock_model::{CHAT_PATH, MESSAGES_PATH, RESPONSES_PATH, ReplyOptions, TOKEN_TEXT},
        response_stream::{BodyEnd, ResponseStream},
        tidegate::TidegateProcess,
    },
    process::eventually,
};

use super::{Gateway, POLICY, PROMPT_TOKENS, prompt, start_envoy, used, with_key};

#[test]
fn parallel_streams_over_three_instances_stay_within_the_limit() {
    let gateway = Gateway::start();
    let instances = [(); 2].map(|()| TidegateProcess::on_redis(POLICY, &gateway.redis));
    let envoys = instances.each_ref().map(|instance| start_envoy(instance, &gateway.model, &[]));
    let reply = ReplyOptions::new().input_tokens(10).output_tokens(50).pause_after(1);
    let ports = [gateway.envoy.port, envoys[0].port, envoys[1].port].into_iter().cycle().take(12);
    let open = |port| ResponseStream::open(with_key(reply.post(port, CHAT_PATH, &prompt(CHAT_PATH, 3000, true)), "a"));
    let mut streams: Vec<_> = ports.map(open).collect();
    let mut statuses: Vec<_> = streams.iter_mut().map(ResponseStream::status).collect();
    statuses.sort_unstable();
    assert_eq!(statuses, [[200; 3], [429; 3], [429; 3], [429; 3]].concat());
    gateway.await_tokens("a", 3 * (3000 + PROMPT_TOKENS));

    gateway.model.release();
    assert!(streams.iter_mut().all(|stream| stream.read_to_end() == BodyEnd::Complete));
    gateway.await_tokens("a", 3 * 60);
}

#[test]
fn streams_that_continue_a_stored_conversation_reserve_input_for_it() {
    let gateway = Gateway::with_policy(&POLICY.replace("4096", "4096, hidden_input_tokens: 4k"));
    let mut body = prompt(RESPONSES_PATH, 500, true);
    body["previous_response_id"] = "resp_1".into();
    let reply = ReplyOptions::new().input_tokens(3000).output_tokens(50).pause_after(1);
    let mut streams = [(); 6].map(|()| ResponseStream::open(gateway.post("a", RESPONSES_PATH, &body, &reply)));
    let mut statuses = streams.each_mut().map(ResponseStream::status);
    statuses.sort_unstable();
    assert_eq!(statuses, [200, 200, 429, 429, 429, 429]);

    gateway.model.release();
    assert!(streams.iter_mut().all(|stream| stream.read_to_end() == BodyEnd::Complete));
    gateway.await_tokens("a", 2 * 3050);
}

#[test]
fn a_stream_that_is_cut_off_or_has_no_usage_pays_for_what_was_streamed() {
    let gateway = Gateway::start();
    drop(gateway.open_paused_stream("hung-up", 40, ReplyOptions::new()));
    gateway.await_tokens("hung-up", PROMPT_TOKENS + 40);

    let mut stream = gateway.open_paused_stream("cut", 30, ReplyOptions::new().cut_after(30));
    gateway.model.release();
    assert_eq!(stream.read_to_end(), BodyEnd::Cut);
    gateway.await_tokens("cut", PROMPT_TOKENS + 30);

    for path in [CHAT_PATH, RESPONSES_PATH] {
        let reply = ReplyOptions::new().output_tokens(25).omit_usage();
        ResponseStream::open(gateway.post(path, path, &prompt(path, 1000, true), &reply)).finish();
    }
    gateway.await_tokens(CHAT_PATH, PROMPT_TOKENS + 25);
    gateway.await_tokens(RESPONSES_PATH, PROMPT_TOKENS - 3 + 25);
}

#[test]
fn the_reservation_stands_where_the_output_cannot_be_seen() {
    let gateway = Gateway::start();
    let mut default_reasoner = prompt(CHAT_PATH, 1000, true);
    default_reasoner["model"] = "big-gpt-5".into();
    for (key, path, body) in
        [("chat", CHAT_PATH, default_reasoner), ("thinking", MESSAGES_PATH, prompt(MESSAGES_PATH, 1000, true))]
    {
        let reply = ReplyOptions::new().input_tokens(5).reasoning_tokens(500).pause_after(2);
        ResponseStream::open(gateway.post(key, path, &body, &reply)).read_until_count(TOKEN_TEXT, 2);
    }
    let reply = ReplyOptions::new().pause_before_headers();
    let whole = ResponseStream::open(gateway.post("whole", CHAT_PATH, &prompt(CHAT_PATH, 1000, false), &reply));
    gateway.model.await_paused(3);
    drop(whole);

    gateway.tidegate.await_metric(r#"tidegate_outcomes_total{door="ext_proc",result="settled"}"#, 3);
    for key in ["chat", "thinking", "whole"] {
        assert_eq!(used(&gateway.tidegate, key)[0], PROMPT_TOKENS + 1000, "{key}");
    }
}

#[test]
fn an_upstream_error_before_any_output_is_refunded() {
    let gateway = Gateway::start();
    let replies = [
        ReplyOptions::new().error_status(500),
        ReplyOptions::new().error_status(429),
        ReplyOptions::new().error_after(0),
    ];
    for (reply, status) in replies.iter().zip([500, 429, 200]) {
        for path in [CHAT_PATH, RESPONSES_PATH, MESSAGES_PATH] {
            assert_eq!(
                ResponseStream::open(gateway.post("a", path, &prompt(path, 1000, true), reply)).finish().status(),
                status
            );
            gateway.await_tokens("a", 0);
        }
    }

    let no_server = start_envoy(&gateway.tidegate, &gateway.model, &[("port_value: 9000", "port_value: 1")]);
    let call = with_key(ReplyOptions::new().post(no_server.port, CHAT_PATH, &prompt(CHAT_PATH, 1000, false)), "a");
    assert_eq!(ResponseStream::open(call).finish().status(), 503);
    gateway.await_tokens("a", 0);
    assert_eq!(used(&gateway.tidegate, "a")[1], 0);
}

#[test]
fn tokens_compose_with_plans_overrides_credits_and_usage_export() {
    let policy = POLICY
        .replace("  model:", "  plan: { header: x-plan }\n  model:")
        .replace(", type: secret", "")
        .replace("sliding: 10k/hour", "fixed: { by: plan, values: { pro: 5000 }, default: 500, per: day }, retain: 7d")
        .replace("budget: 50/day", "balance: 0");
    let gateway = Gateway::with_policy(&policy);
    let call = |plan| {
        let request = ReplyOptions::new().input_tokens(100).output_tokens(10).post(
            gateway.envoy.port,
            CHAT_PATH,
            &prompt(CHAT_PATH, 1000, true),
        );
        ResponseStream::open(request.header("x-api-key", "acme").header("x-plan", plan)).finish()
    };
    let refused = call("pro");
    assert_eq!((refused.status(), &refused.json()["error"]["code"]), (402, &"insufficient_quota".into()));
    gateway.tidegate.run_admin_as_json("credit llm spend key=acme --add 1 --id order");
    assert_eq!(["pro", "free"].map(|plan| call(plan).status()), [200, 400]);
    gateway.tidegate.run_admin_as_json("override llm tokens key=acme --to 2000");
    eventually("the override applies", || call("free").status() == 200);

    gateway.await_tokens("acme", 220);
    assert_eq!(used(&gateway.tidegate, "acme")[1], 0.0009);
    let (_, csv) = gateway.tidegate.run_admin(&["usage", "llm", "tokens", "--csv"]);
    assert!(csv.contains("acme") && csv.contains(",220,"), "{csv}");
}
