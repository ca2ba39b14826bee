//! Tests how model calls reserve tokens and money, and are settled.

use super::{TestDecision, TestEngine, parse_request_fields, request_with_attributes};
use crate::{
    engine::ReportedUsage,
    policy::parse_policy,
    request::{Body, MAX_PROMPT_BYTES, Request},
};

const PRICES: &str =
    r#"{ by: model, per: 1M, prices: { "big-*": { input: 3, cached_input: 0.3, output: 15 }, flat: 2 } }"#;
const CHAT: &str = "user=a method=POST path=/v1/chat/completions";

impl TestEngine {
    fn load_llm_limits(&mut self, limits: &str) {
        self.load(&format!(
            "attributes: {{ user: {{}}, plan: {{}}, model: {{ body: model }} }}\nllm: {{ path: /v1/*, default_max_tokens: 500 }}\n\
             rules: [{{ name: r, key: [user], limits: [{limits}] }}]"
        ));
    }

    fn load_tokens_and_budget(&mut self) {
        self.load_llm_limits(&format!(
            "{{ sliding: 10k/minute, cost: {{ tokens: total }} }}, {{ budget: 1/day, cost: {PRICES} }}"
        ));
    }

    async fn post(&self, attributes: &str, body: &str) -> TestDecision {
        self.decide(Request { body: Body::Complete(body.as_bytes()), ..request_with_attributes(attributes) }).await
    }

    /// Makes a call that reserves 1,000 tokens of input and 2,000 of output.
    async fn reserve(&self, attributes: &str) -> TestDecision {
        self.check(&format!("user=a llm.input_tokens=1000 llm.max_output_tokens=2000 {attributes}")).await
    }

    async fn report_tokens(&self, decision: &TestDecision, status: u16, tokens: &[(&str, &str)]) {
        let mut usage = ReportedUsage::default();
        for (name, number) in tokens {
            usage.add(name, *number);
        }
        assert!(self.inner.settle(decision.ticket.as_ref().unwrap().as_bytes(), status, &usage).await.unwrap());
    }

    async fn remaining_for_calls(&self) -> Vec<u64> {
        self.check("user=a model=flat llm.max_output_tokens=0").await.remaining_per_limit
    }
}

on_every_store! {
    async fn a_reservation_is_settled_at_the_prices_of_its_model(engine) {
        engine.load_tokens_and_budget();
        let (big, flat) = (engine.reserve("model=big-1").await, engine.reserve("model=flat").await);
        assert_eq!(flat.remaining_per_limit, [4000, 1_000_000 - 33_000 - 6000]);
        engine.report_tokens(&big, 200, &[("input", "100"), ("cached_input", "901"), ("output", "10")]).await;
        engine.report_tokens(&flat, 200, &[("X-Usage-Input", "4000"), ("x-usage-output", "1000")]).await;
        assert_eq!(engine.remaining_for_calls().await, [10_000 - 1011 - 5000, 1_000_000 - (300 + 271 + 150) - 10_000]);
    }

    async fn parallel_calls_stay_within_the_limit(engine) {
        engine.load_tokens_and_budget();
        assert_eq!(engine.count_allowed("user=a model=big-1 llm.max_output_tokens=3000", 12).await, 3);
        assert_eq!(engine.reserve("model=big-1").await, "reject r 60");
    }

    async fn a_rate_with_no_burst_holds_one_period_of_tokens(engine) {
        engine.load_llm_limits("{ rate: 6k/minute, cost: { tokens: total } }");
        assert_eq!(engine.count_allowed("user=a llm.max_output_tokens=3000", 5).await, 2);
        assert_eq!(engine.reserve("").await, "reject r 30");
    }

    async fn a_refund_does_not_erase_the_overrun_of_another_call(engine) {
        engine.load_tokens_and_budget();
        let (overrun, short) = (engine.reserve("model=flat").await, engine.reserve("model=flat").await);
        engine.report_tokens(&overrun, 200, &[("output", "50000")]).await;
        engine.report_tokens(&short, 200, &[("output", "1")]).await;
        assert_eq!(engine.check("user=a model=flat llm.max_output_tokens=1").await, "reject r 60");
    }

    async fn an_error_is_refunded_and_a_call_without_usage_keeps_its_reservation(engine) {
        engine.load_tokens_and_budget();
        for (status, remaining) in [(500, 10_000), (429, 10_000), (307, 10_000), (200, 7000), (499, 4000)] {
            let decision = engine.reserve("model=big-1").await;
            engine.report_tokens(&decision, status, &[("input", ""), ("output", "-")]).await;
            assert_eq!(engine.remaining_for_calls().await[0], remaining, "{status}");
        }
    }

    async fn prices_compose_with_plans_and_balances(engine) {
        engine.load_llm_limits(&format!(
            "{{ budget: {{ by: plan, values: {{ pro: 2 }}, default: 1, per: day }}, cost: {PRICES} }}, {{ balance: 0.04, cost: {PRICES} }}"
        ));
        let first = engine.reserve("model=big-1 plan=pro").await;
        assert_eq!(first.remaining_per_limit, [1_967_000, 7000]);
        assert_eq!(engine.reserve("model=big-1 plan=pro").await.status, 402);
        engine.report_tokens(&first, 200, &[("input", "1000"), ("output", "100")]).await;
        assert_eq!(engine.reserve("model=big-1 plan=pro").await.remaining_per_limit, [1_962_500, 2500]);
    }

    async fn a_call_that_can_never_fit_is_not_asked_to_retry(engine) {
        engine.load_tokens_and_budget();
        let refused = engine.check("user=a model=flat llm.max_output_tokens=10001").await;
        assert_eq!((&*refused.summary, refused.status), ("reject r", 400));
        assert!(refused.message.contains("never fit the limit: it may use 10001 tokens, and at most 10000 fit"));
        assert_eq!(engine.check("user=a model=flat llm.max_output_tokens=10000").await, "allow");
    }
}

#[tokio::test]
async fn input_and_output_can_be_limited_apart() {
    let mut engine = TestEngine::on_memory();
    engine.load_llm_limits("{ fixed: 5k/day, cost: { tokens: input } }, { fixed: 5k/day, cost: { tokens: output } }");
    let decision = engine.reserve("").await;
    assert_eq!(decision.remaining_per_limit, [4000, 3000]);
    let usage = [("input", "1"), ("cached_input", "20"), ("cache_write", "300"), ("output", "7")];
    engine.report_tokens(&decision, 200, &usage).await;
    assert_eq!(engine.remaining_for_calls().await, [5000 - 321, 5000 - 7]);
}

#[tokio::test]
async fn a_reload_that_removes_a_price_leaves_the_reservation() {
    let mut engine = TestEngine::on_memory();
    engine.load_llm_limits(&format!("{{ budget: 1/day, cost: {PRICES} }}"));
    let (decision, failed) = (engine.reserve("model=big-1").await, engine.reserve("model=big-1").await);
    engine.load_llm_limits("{ budget: 1/day, cost: { by: model, per: 1M, prices: { flat: 2 } } }");
    engine.report_tokens(&decision, 200, &[("input", "1")]).await;
    engine.report_tokens(&failed, 500, &[]).await;
    assert_eq!(engine.remaining_for_calls().await, [1_000_000 - 33_000]);
}

#[tokio::test]
async fn only_requests_that_use_a_model_are_counted() {
    let model = r#"{"model":"flat"}"#;
    for (request, body, expected) in [
        ("method=GET path=/v1/models", "", Ok(None)),
        ("method=DELETE path=/v1/responses/1", "", Ok(None)),
        ("method=POST path=/v1/responses/1/cancel", "", Ok(None)),
        ("method=POST path=/v1/vector_stores", r#"{"name":"x"}"#, Ok(None)),
        ("method=POST path=/v1/messages/count_tokens", model, Ok(None)),
        ("method=POST path=/other/chat/completions", model, Ok(None)),
        ("method=GET path=/v1/chat/completions", model, Ok(Some(500))),
        ("method=POST path=/v1/embeddings", model, Ok(Some(0))),
        ("method=POST path=/v1/images/generations", model, Ok(Some(500))),
        ("method=POST path=/v1/audio/transcriptions", "model=flat", Ok(Some(500))),
        ("method=PUT path=/V1//Chat/%63ompletions/?x=1", model, Ok(Some(500))),
        ("method=POST path=/v1/messages/count_tokens/..", model, Err("more than one path")),
        ("method=POST path=/v1/batches", "{}", Err("reports no tokens")),
        ("method=GET path=/v1/realtime?model=flat", "", Err("reports no tokens")),
        ("method=POST path=/v1/messages", "{}", Err("has no model")),
        ("method=POST path=/v1/messages", r#"{"model":"free"}"#, Err("model is not served")),
        ("method=POST path=/v1/messages", r#"{"model":"flat""#, Err("not uncompressed JSON")),
        ("method=POST path=/v1/messages llm.input_tokens=many", model, Err("not a whole number")),
    ] {
        let mut engine = TestEngine::on_memory();
        engine.load_tokens_and_budget();
        let decision = engine.post(&format!("user=a {request}"), body).await;
        match expected {
            Ok(reserved) => {
                assert_eq!(decision, "allow", "{request}");
                assert_eq!(decision.remaining_per_limit.first().map(|left| 10_000 - left), reserved, "{request}");
            }
            Err(message) => {
                assert!(decision.status == 400 && decision.message.contains(message), "{request}: {decision:?}");
            }
        }
    }
}

#[tokio::test]
async fn misspelt_usage_makes_no_tokens_free() {
    let mut engine = TestEngine::on_memory();
    engine.load_tokens_and_budget();
    for (usage, remaining) in [([("input", "200"), ("bytes", "85")], 9800), ([("input", "200"), ("ouput", "85")], 6800)]
    {
        let decision = engine.reserve("model=flat").await;
        engine.report_tokens(&decision, 200, &usage).await;
        assert_eq!(engine.remaining_for_calls().await[0], remaining);
    }
}

#[tokio::test]
async fn a_websocket_is_refused() {
    let mut engine = TestEngine::on_memory();
    engine.load_tokens_and_budget();
    let request = request_with_attributes("user=a method=GET path=/v1/responses");
    assert_eq!(
        engine.decide(Request { headers: parse_request_fields("upgrade=websocket"), ..request }).await,
        "invalid r"
    );
}

#[tokio::test]
async fn a_prompt_is_read_up_to_its_size_limit() {
    let mut engine = TestEngine::on_memory();
    engine.load_tokens_and_budget();
    let (start, end) = (r#"{"input":[{"image_url":""#, r#""}],"model":"flat"}"#);
    let body = |length: usize| format!("{start}{}{end}", "A".repeat(length - start.len() - end.len()));
    assert_eq!(engine.post(CHAT, &body(MAX_PROMPT_BYTES)).await.remaining_per_limit[0], 10_000 - 1600 - 500);
    assert_eq!(engine.post(CHAT, &body(MAX_PROMPT_BYTES + 1)).await.status, 413);
}

#[test]
fn mistakes_in_token_costs_are_named() {
    for (llm, limit, message) in [
        ("", "fixed: 9/day, cost: { tokens: total }", "need an `llm` section"),
        ("llm: {}", "budget: 9/day, cost: { tokens: total }", "counts money"),
        ("llm: {}", "fixed: 9/day, cost: { tokens: all }", "`all`"),
        ("llm: {}", "concurrent: 9, cost: { tokens: total }", "slot is free"),
        ("llm: {}", "budget: 9/day, cost: { by: model, prices: { a: { input: 1 } } }", "`per`"),
        ("llm: {}", "budget: 9/day, cost: { by: model, per: 0, prices: { a: 1 } }", "out of range"),
        ("llm: {}", "budget: 9/day, cost: { by: model, per: 1M, prices: { a: { output: 1 } } }", "`input`"),
        ("llm: {}", "budget: 9/day, cost: { by: model, per: 1M, prices: { a: { input: 1, ouput: 1 } } }", "`ouput`"),
        ("llm: {}", "fixed: 9k/day, cost: tokens", "which tokens count"),
        ("llm: { path: /v1 }", "fixed: 9k/day, cost: { tokens: total }", "no path below it"),
        ("llm: {}", "rate: 100k/minute, burst: 10, cost: { tokens: total }", "can never pass"),
        ("llm: { hidden_input_tokens: 1M }", "fixed: 9k/day, cost: { tokens: input }", "`hidden_input_tokens`"),
        ("llm: { max_tokens: 1 }", "fixed: 9/day, cost: { tokens: total }", "`max_tokens`"),
    ] {
        let policy =
            format!("domain: d\nattributes: {{ model: {{}} }}\n{llm}\nrules: [{{ name: r, limits: [{{ {limit} }}] }}]");
        let (_, diagnostics) = parse_policy(&policy);
        assert_eq!(diagnostics.len(), 1, "{limit}: {diagnostics:?}");
        assert!(diagnostics[0].message.contains(message), "{limit}: {diagnostics:?}");
    }
}
