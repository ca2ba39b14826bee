//! Tests what cases mean, and that no mistake in one lets it pass.

use std::path::Path;

use tidegate_engine::policy;

use super::*;

const POLICY: &str = "
domain: d
timezone: Europe/Berlin
attributes:
  user: { header: x-user, query: user, body: account.name }
  phone: { type: phone }
routes: { home: / }
rules:
  - { name: daily, key: [user], limits: [{ fixed: 2/day, refund_on: 5xx }] }
  - { name: night, when: { phone.local_time: 22:00-06:00 }, limits: [{ fixed: 0/day }] }
  - { name: prepaid, when: { path: /paid }, key: [user], limits: [{ balance: 0, cost: { reported: price } }] }
";

/// Runs a file's cases, and returns each error or failure as `LINE: MESSAGE`.
async fn run_file(policy: &str, text: &str) -> Vec<String> {
    let (loaded, diagnostics) = policy::parse_with_providers(policy, crate::otp::PROVIDER_TYPES);
    let domain = build_offline_domain(loaded.unwrap_or_else(|| panic!("{diagnostics:?}")).policy);
    let file = CasesFile::parse(Path::new("cases.yaml"), text).map_err(|error| vec![error]);
    let mut problems = Vec::new();
    match file.and_then(|file| file.read_cases(&domain.policy)) {
        Err(errors) => problems.extend(errors.iter().map(|error| format!("{}: {}", error.at.line, error.message))),
        Ok(cases) => {
            for case in &cases {
                let failure = run_case(&domain, case).await.err();
                problems.extend(failure.map(|failure| format!("{}: {}", failure.step_at.line, failure.message)));
            }
        }
    }
    problems
}

/// Runs one case, whose first step is on line 5.
async fn run_steps(policy: &str, steps: &[&str]) -> Vec<String> {
    run_file(policy, &format!("policy: p\ncases:\n- name: c\n  steps:\n  - {}", steps.join("\n  - "))).await
}

async fn assert_passes(policy: &str, steps: &[&str]) {
    assert_eq!(run_steps(policy, steps).await, [""; 0]);
}

#[tokio::test]
async fn a_mistake_in_a_step_is_an_error_on_its_line() {
    for (step, message) in [
        ("{ request: {}, expct: allow }", "unknown key `expct`"),
        ("{ request: { usr: ada } }", "no attribute `usr`"),
        ("{ request: { user: } }", "has no value"),
        ("{ request: { route: hom } }", "unknown value `hom`"),
        ("{ request: {}, expect: deny }", "unknown value `deny`"),
        ("{ request: {}, expect: }", "found nothing"),
        ("{ request: {}, expect: {} }", "expects nothing"),
        ("{ request: {}, expect: { rule: dayly } }", "no rule `dayly`"),
        ("{ request: {}, expect: { tags: [dayly] } }", "no rule `dayly`"),
        ("{ request: {}, expect: { tags: } }", "has no value"),
        ("{ request: {}, rule: daily }", "`rule` does not go with `request`"),
        ("{ request: {}, times: 0 }", "out of range"),
        ("{ request: {}, times: 1_000_001 }", "out of range"),
        ("{ request: {}, outcome: 4xx }", "unknown outcome"),
        ("{ request: {}, outcome: verified }", "needs a `conversion` limit"),
        ("{ request: {}, usage: { price: 1 } }", "needs `outcome`"),
        ("{ request: {}, outcome: 200, usage: { prize: 1 } }", "no limit counts"),
        ("{ request: {}, outcome: 200, usage: { price: -1 } }", "not an amount"),
        ("{ request: {}, outcome: 200, id: a }", "ends later"),
        ("{ request: {}, captcha: solved }", "asks for no captchas"),
        ("{ request: {}, wait: 1m }", "`wait` does not go with `request`"),
        ("{ wait: 1m, expect: allow }", "`expect` does not go with `wait`"),
        ("{ wait: 31 }", "has no unit"),
        ("{ wait_until: 2028-12-31 }", "already at Mon 2029-01-01 12:00:00 CET"),
        ("{ wait_until: 9000-01-01 }", "out of range"),
        ("{ wait_until: noon }", "not a date and time"),
        ("{ expect: allow }", "does nothing"),
        ("{ finish: a, outcome: 200 }", "no unfinished request"),
        ("{ credit: { user: ada }, rule: daily, add: 1 }", "has no `balance`"),
        ("{ credit: {}, rule: prepaid, add: 1 }", "counts by `user`"),
        ("{ credit: { user: ada }, rule: prepaid, add: 0 }", "cannot take this amount"),
    ] {
        let problems = run_steps(POLICY, &["{ request: {}, expect: allow }", step]).await;
        assert!(matches!(&*problems, [one] if one.starts_with("6: ") && one.contains(message)), "{step}: {problems:?}");
    }
}

#[tokio::test]
async fn a_file_or_case_that_checks_nothing_is_an_error() {
    for (text, error) in [
        ("", "1: this file holds no cases"),
        (POLICY, "2: this file holds no cases"),
        ("policy: p", "1: the file has no cases"),
        ("policy: p\ncases: []", "2: the file has no cases"),
        ("cases: []", "1: a cases file needs `policy`"),
        ("policy: p\ncases:\n- name: c", "3: this case expects nothing"),
        ("policy: p\ncases:\n- { name: c, steps: [{ request: {} }] }", "3: this case expects nothing"),
        ("policy: p\n---\ncases: []", "3: the file holds several documents"),
    ] {
        assert_eq!(run_file(POLICY, text).await, [error]);
    }
}

#[tokio::test]
async fn each_fact_that_differs_is_named() {
    let expect = "{ verdict: ban, rule: night, tags: night, shadow: night, status: 403, retry_after: 1h, delay: 5ms }";
    let steps = ["{ request: { user: a }, times: 2 }", &format!("{{ request: {{ user: a }}, expect: {expect} }}")];
    assert_eq!(
        run_steps(POLICY, &steps).await,
        ["6: at Mon 2029-01-01 12:00:00 CET: expected verdict ban, got reject; expected rule `night`, got `daily`; \
          expected tags `night`, got none; expected shadow `night`, got none; expected status 403, got 429; \
          expected retry_after 3600s, got 43200s; expected delay 5ms, got none"]
    );
}

#[tokio::test]
async fn each_case_starts_with_empty_counters_at_its_own_time() {
    let text = "
policy: p
start: 2030-06-01 23:00
x-steps: &by_day [{ request: { user: a, phone: '+4915123456789' }, times: 2, expect: allow }]
cases:
  - { name: the file's start, steps: [{ request: { phone: '+4915123456789' }, expect: { rule: night } }] }
  - { name: in the policy's zone, start: 2030-06-01 21:59, steps: *by_day }
  - { name: with an offset, start: 2030-06-01T23:59+04:00, steps: *by_day }
";
    assert_eq!(run_file(POLICY, text).await, [""; 0]);
}

#[tokio::test]
async fn attributes_are_read_from_headers_queries_and_bodies() {
    for request in [
        "headers: { X-User: a&b 1 }",
        "query: { user: 'a&b {n}' }",
        "path: /?page=2, query: '?user=a%26b+1'",
        "body: { account: { name: 'a&b {n}' } }",
        "body: 'account[name]=a%26b+1'",
    ] {
        let first = format!("{{ request: {{ {request}, cost: 2 }}, expect: allow }}");
        assert_passes(POLICY, &[&first, "{ request: { user: a&b 1 }, expect: reject }"]).await;
    }
}

#[tokio::test]
async fn an_attribute_may_have_the_name_of_a_part() {
    let policy = "{ domain: d, attributes: { query: {} }, rules: [{ name: r, key: query, limits: [fixed: 1/day] }] }";
    assert_passes(policy, &["{ request: { query: a } }", "{ request: { query: a }, expect: reject }"]).await;
}

#[tokio::test]
async fn a_balance_pays_what_is_reported() {
    let steps = [
        "{ credit: { user: a }, rule: prepaid, add: 1 }",
        "{ credit: { user: a }, rule: prepaid, add: 1 }",
        "{ request: { user: a, path: /paid }, outcome: 200, usage: { price: 1.5 }, expect: allow }",
        "{ request: { user: a, path: /paid }, expect: { rule: prepaid } }",
    ];
    assert_passes(POLICY, &steps).await;
}

#[tokio::test]
async fn a_code_is_settled_by_its_delivery_or_its_verification() {
    let policy = "
domain: d
attributes: { phone: { type: phone, region: CN } }
providers: { trial: { type: log } }
codes: { login: { to: phone, text: '{code}', providers: [trial] } }
rules:
  - name: unverified
    when: { operation: send, purpose: login, channel: sms }
    limits: [{ fixed: 1/day, refund_on: [verified, undelivered] }]
";
    let steps = [
        "{ request: { operation: send, phone: '13800138000' }, times: 2, outcome: undelivered, expect: allow }",
        "{ request: { operation: send, phone: '13800138000' }, expect: allow }",
        "{ request: { operation: verify, phone: '13800138001' }, outcome: verified }",
        "{ request: { operation: send, phone: '13800138000' }, expect: reject }",
        "{ request: { operation: verify, phone: '+8613800138000' }, outcome: verified }",
        "{ request: { operation: send, phone: '13800138000' }, expect: allow }",
    ];
    assert_passes(policy, &steps).await;
}

#[test]
fn only_files_that_cannot_be_policies_are_skipped() {
    for (name, text, may_hold, holds_only) in [
        ("a.yaml", "policy: p\ncases: []", true, true),
        ("a.yaml", r#"{ "policy": "p", "Cases": [] }"#, true, true),
        ("a.yaml", "cases:\n  - { broken", true, true),
        ("a.cases.yaml", "", true, true),
        ("a.yaml", "policy: p\ncasse: []", true, false),
        ("a.yaml", "domain: d\ncases: []", true, false),
        ("cases.yaml", "domain: cases", false, false),
        ("cases.yaml", "", false, false),
    ] {
        let found = (may_hold_cases(Path::new(name), text), holds_only_cases(Path::new(name), text));
        assert_eq!(found, (may_hold, holds_only), "{name}: {text}");
    }
}
