//! Tests the text that operators see of a loaded policy.

use std::{fmt::Write, sync::Arc};

use crate::policy::{Policy, WrittenValue, parse_policy};

const ATTRIBUTES: &str = "attributes:
  user: {}
  x-plan: {}
  api_key: { type: secret }
  email: { type: email }
  phone: { type: phone, region: CN }";

fn load_policy(body: &str) -> Policy {
    let (loaded, diagnostics) = parse_policy(&format!("domain: d\n{ATTRIBUTES}\n{body}"));
    loaded.unwrap_or_else(|| panic!("{diagnostics:?}")).policy
}

/// Returns the settings and then the limits of the policy's first rule.
fn written_lines(body: &str) -> Vec<String> {
    let rule = &load_policy(body).written.rules[0];
    let settings = rule.settings.iter().map(|(name, value)| format!("{name}: {value}"));
    settings.chain(rule.limits.iter().map(ToString::to_string)).collect()
}

fn written_block(condition: &str) -> String {
    load_policy(&format!("block: {condition}")).written.block.unwrap().to_string()
}

#[test]
fn a_rule_keeps_its_spelling_with_aliases_and_merges_expanded() {
    let lines = written_lines(
        r#"
x-api: &api { path: [/api/*, "*.json"] }
x-ban: &ban { action: ban, for: [10m, 1h, 24h] }
rules:
  - name: r
    key: user, ip
    when: { <<: *api, x-plan: 1.10 }
    message: Wait {retry_after} s.  # This is a comment.
    limits:
      - rate: 10/s
        burst: 20
      - { sliding: 60/hour, <<: *ban }
      - fixed: 1,000 requests per Day
        message: |
          Two
          "lines"
"#,
    );
    let expected = [
        "key: user, ip",
        r#"when: { x-plan: 1.10, path: [/api/*, "*.json"] }"#,
        "message: Wait {retry_after} s.",
        "{ rate: 10/s, burst: 20 }",
        "{ sliding: 60/hour, action: ban, for: [10m, 1h, 24h] }",
        r#"{ fixed: "1,000 requests per Day", message: "Two\n\"lines\"\n" }"#,
    ];
    assert_eq!(lines, expected);
}

#[test]
fn private_patterns_are_masked() {
    for (condition, expected) in [
        ("{ api_key: [sk_live_1, 'sk_test_*', '*'] }", r#"{ api_key: ["****", "****", "*"] }"#),
        ("[{ API_KEY: 12345 }, { user: ada }]", r#"[{ API_KEY: "****" }, { user: ada }]"#),
        ("{ email: [Ada@example.com, '*@example.org'] }", r#"{ email: ["a***@example.com", "*@example.org"] }"#),
        ("{ email.mailbox: 'grace*' }", r#"{ email.mailbox: "g***" }"#),
        ("{ phone: 138 0013 8000, phone.country: CN }", r#"{ phone: "+86138****8000", phone.country: CN }"#),
        ("{ phone: ['+1900*', '+86138*', '+861380013800*'] }", r#"{ phone: ["+1900*", "+86138*", "+86138****"] }"#),
        ("{ phone.prefix: '+861380013' }", r#"{ phone.prefix: "+86138****" }"#),
    ] {
        assert_eq!(written_block(condition), expected);
    }
}

#[test]
fn private_values_are_hidden_wherever_a_rule_can_hold_them() {
    let lines = written_lines(
        "rules:
  - name: r
    x-keys: &keys [sk_live_1]
    When: { api_key: *keys }
    UNLESS: [{ email: ada@example.com }]
    cost: { Prices: { sk_live_1: 2 }, By: api_key, default: 1, x-note: sk_live_1 }
    limits:
      - { fixed: 9/day, x-note: sk_live_1 }
      - { budget: 9/day, cost: { by: phone, prices: { 13800138000: 0.50 }, default: 1 } }",
    );
    let expected = [
        r#"When: { api_key: ["****"] }"#,
        r#"UNLESS: [{ email: "a***@example.com" }]"#,
        r#"cost: { Prices: { "****": 2 }, By: api_key, default: 1 }"#,
        "{ fixed: 9/day }",
        r#"{ budget: 9/day, cost: { by: phone, prices: { "+86138****8000": 0.50 }, default: 1 } }"#,
    ];
    assert_eq!(lines, expected);
}

#[test]
fn long_values_are_cut_with_a_count_of_the_rest() {
    let addresses: Vec<_> = (1..=250).map(|host| format!("192.0.2.{host}")).collect();
    let expected = format!("[{}, … 230 more]", addresses[..20].join(", "));
    assert_eq!(written_block(&format!("{{ user: [{}] }}", addresses.join(","))), format!("{{ user: {expected} }}"));
    let pasted = format!("\n  ip: |\n    {}", addresses.join(" ; listed\n    "));
    assert_eq!(written_block(&pasted), format!("{{ ip: {expected} }}"));
    assert_eq!(written_block("{ ip: '2001:db8::' }"), r#"{ ip: "2001:db8::" }"#);
    assert_eq!(
        written_block(&format!("{{ user: {} }}", "界".repeat(1000))),
        format!(r#"{{ user: "{}… 659 more characters" }}"#, "界".repeat(341))
    );
}

#[test]
fn an_alias_in_5000_rules_is_kept_once() {
    let users: Vec<_> = (0..30).map(|user| format!("user-{user}")).collect();
    let mut body = format!("x-users: &users {{ user: [{}] }}\nrules:\n", users.join(", "));
    for rule in 0..5000 {
        writeln!(body, "- {{ name: r{rule}, when: {{ <<: *users, path: /{rule} }}, limits: [{{ rate: 1/s }}] }}")
            .unwrap();
    }
    let written = load_policy(&body).written;
    let last = &written.rules[4999];
    let WrittenValue::Map { entries, .. } = &*last.settings[0].1 else { panic!("`when` is a map") };
    assert_eq!(entries[0].1.to_string(), "/4999");
    assert!(entries[1].1.to_string().ends_with("user-19, … 10 more]"));
    assert_eq!([Arc::strong_count(&entries[1].1), Arc::strong_count(&last.limits[0])], [5000, 5000]);
}
