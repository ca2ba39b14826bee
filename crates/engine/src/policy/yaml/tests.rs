//! Tests that the parser accepts common spellings of a policy, and reports mistakes with a position and a fix.

use super::parse_policy;
use crate::policy::{Policy, Severity};

fn load_policy(text: &str) -> Policy {
    let (loaded, diagnostics) = parse_policy(text);
    assert_eq!(diagnostics, []);
    loaded.unwrap().policy
}

fn policy_diagnostics(text: &str) -> Vec<String> {
    parse_policy(text).1.iter().map(ToString::to_string).collect()
}

fn policy_with_limit(limit: &str) -> String {
    format!("domain: d\nrules:\n  - name: r\n    limits:\n      - {limit}\n")
}

fn policy_with_rule_lines(lines: &str) -> String {
    format!(
        "domain: d\nattributes: {{ user: {{}} }}\nrules:\n  - name: r\n    limits: [{{ fixed: 1/s }}]\n    {lines}\n"
    )
}

#[test]
fn quotas_are_read_in_every_usual_spelling() {
    for (written, label) in [
        ("100 / Minute", "100/minute"),
        ("10/minutes", "10/minute"),
        ("10r/s", "10/s"),
        ("30R/m", "30/minute"),
        ("1_000/day", "1000/day"),
        ("1,000 requests per Hour", "1000/hour"),
        ("1.5k/SECOND", "1500/second"),
        ("2M/month", "2000000/month"),
        ("1/60s", "1/60s"),
        ("5 / 15 min", "5/15m"),
        ("0/7d", "0/7d"),
        ("1000000G/10y", "unlimited/10y"),
    ] {
        assert_eq!(
            load_policy(&policy_with_limit(&format!("fixed: {written}"))).rules[0].limits[0].label,
            format!("fixed {label}")
        );
    }
}

#[test]
fn byte_suffixes_are_powers_of_1024() {
    for (written, bytes) in [("512", 512), ("50k", 51_200), ("50 KB/s", 51_200), ("1.5MiB", 1_572_864), ("0.1k", 102)] {
        let policy = load_policy(&policy_with_limit(&format!("bandwidth: {{ download: {written} }}")));
        let [crate::policy::BandwidthLimit::ForAll(rates)] = policy.rules[0].bandwidth[..] else { panic!("{written}") };
        assert_eq!(rates.download_bytes_per_second.unwrap().get(), bytes, "{written}");
    }
    let amount = |usage| {
        load_policy(&policy_with_limit(&format!("{{ fixed: 1G/day, cost: {{ reported: {usage} }} }}"))).rules[0].limits
            [0]
        .numbers
        .algorithm
        .amount()
    };
    assert_eq!(["Bytes", "tokens"].map(amount), [1 << 30, 1_000_000_000]);
}

#[test]
fn line_endings_comments_case_and_anchors_do_not_change_the_policy() {
    let clean = "domain: d\nheaders: ietf\nrules:\n  - name: r\n    when: { method: POST }\n    key: [ip]\n    \
                 on_store_error: deny\n    limits:\n      - { rate: 10/s, burst: 1000, shadow: true }\n";
    let anchored = "domain: d\nheaders: ietf\nx-base: &base { burst: 1k, shadow: &on true }\nrules:\n  - name: r\n    \
                    when: [{ method: [post] }]\n    key: IP\n    on-store-error: Deny\n    \
                    limits: { <<: *base, rate: 10/s }\n";
    // The digest and the written rules keep the file's spelling.
    let meaning = |text: &str| {
        let Policy { digest, written, .. } = load_policy(clean);
        format!("{:?}", Policy { digest, written, ..load_policy(text) })
    };
    let expected = meaning(clean);
    for variant in [
        format!("\u{feff}{}", clean.replace('\n', "\r\n")),
        format!("# 限流 🌊 приём\n---\n\n{}\n\n", clean.replace('\n', "  # é\n\n")),
        clean.replace("domain", "Domain").replace("ietf", "IETF").replace("true", "Yes").replace("rate", "RATE"),
        clean.trim_end().into(),
        format!("{clean}---\n"),
        anchored.into(),
    ] {
        assert_eq!(meaning(&variant), expected, "{variant}");
    }
}

#[test]
fn scalars_that_look_like_other_types_stay_as_typed() {
    for typed in ["404", "true", "True", "NO", "007", "1.10", "0x1F", "1e3", "1_000", ".inf", "null", "2026-01-01"] {
        let text = format!(
            "\u{feff}# 注释\r\nx-a: &a {typed}\r\ndomain: *a\r\nrules: [{{ name: {typed}, limits: [{{ fixed: 1/s }}] }}]"
        );
        let policy = load_policy(&text);
        assert_eq!([&policy.domain, &policy.rules[0].name], [typed; 2]);
    }
}

#[test]
fn each_mistake_gives_one_error_with_its_position_and_a_fix() {
    let duplicate_rule_names =
        "domain: d\nrules:\n  - { name: a, limits: [{ fixed: 1/s }] }\n  - { name: a, limits: [{ fixed: 1/s }] }";
    #[rustfmt::skip]
    let cases = [
        (policy_with_limit("{ fixd: 1/s }"), "5:11", "did you mean `fixed`?"),
        (policy_with_limit("{ fixed:1/s }"), "5:11", "a space after the key"),
        (policy_with_limit("{ fixed: 1/s, burst: 2 }"), "5:23", "this `fixed` limit cannot use `burst`; it works on a `rate`"),
        (policy_with_limit("{ fixed: 1/s, rate: 1/s }"), "5:23", "its own `-` entry"),
        (policy_with_limit("{ fixed: 1,000/day }"), "5:20", "`1_000`"),
        (policy_with_limit("{ status: 429 }"), "5:9", "no kind"),
        (policy_with_limit("{ fixed: 100 }"), "5:18", "`100/minute`"),
        (policy_with_limit("{ fixed: 1/minite }"), "5:18", "did you mean `minute`?"),
        (policy_with_limit("{ fixed: 1/M }"), "5:18", "minutes or months"),
        (policy_with_limit("{ fixed: 1/0s }"), "5:18", "out of range"),
        (policy_with_limit("{ fixed: 1/11y }"), "5:18", "out of range"),
        (policy_with_limit("{ fixed: -1/s }"), "5:18", "not a whole number"),
        (policy_with_limit("{ fixed: 1.000/s }"), "5:18", "not a whole number"),
        (policy_with_limit("{ fixed: 1000000000000001/s }"), "5:18", "10^15"),
        (policy_with_limit("{ rate: 1/year, burst: 100 }"), "5:32", "100 years"),
        (policy_with_limit("{ fixed: 1/s, status: 200 }"), "5:31", "400 to 599"),
        (policy_with_limit("{ fixed: 1/s, count: atempts }"), "5:30", "did you mean `attempts`?"),
        (policy_with_limit("{ fixed: 1/s, message: 'in {retry-after}' }"), "5:32", "`{retry_after}`"),
        (policy_with_limit("{ fixed: 1/60s }\n      - { fixed: 9/minute }"), "6:9", "share its counter with the one on line 5"),
        (policy_with_limit("{ fixed: 1/s, for: 1h }"), "5:23", "it works with `action: ban`"),
        (policy_with_limit("{ fixed: 1/s, action: ban }"), "5:9", "a ban needs `for`"),
        (policy_with_limit("{ fixed: 1/s, action: ban, for: [forever, 1h] }"), "5:51", "make `forever` the last"),
        (policy_with_limit("{ fixed: 1/s, action: ban, for: 600 }"), "5:41", "`90s`"),
        (policy_with_limit("{ fixed: 1/s, action: tag, status: 403 }"), "5:36", "on a limit that refuses"),
        (policy_with_limit("{ fixed: 1/s, refund_on: [5xx, 6xx] }"), "5:40", "`6xx` is not a status"),
        (policy_with_limit("{ fixed: 1/s, expire_after: 1h }"), "5:23", "with `refund_on` or `reset_on`"),
        (policy_with_limit("{ fixed: 1/s, cost: 0.5 }"), "5:29", "not a whole number"),
        (policy_with_limit("{ distinct: 5/hour }"), "5:9", "`of: phone`"),
        (policy_with_limit("{ distinct: 1001/hour, of: ip }"), "5:21", "at most 1000"),
        (policy_with_limit("{ budget: 0.0000001/day }"), "5:19", "six decimals"),
        (policy_with_limit("budget: 1,500/day"), "5:17", "no comma"),
        (policy_with_limit("{ budget: 1000000000.000001/day }"), "5:19", "10^9"),
        (policy_with_limit("{ budget: 5/day, alert_at: [0.5] }"), "5:37", "`80%`"),
        (policy_with_limit("{ budget: 5/day, reset_on: 2xx }"), "5:26", "it works on `fixed`"),
        (policy_with_limit("{ concurrent: 10/s }"), "5:23", "has no period"),
        (policy_with_limit("{ concurrent: 1, action: ban, for: 1h }"), "5:9", "cannot ban"),
        (policy_with_limit("{ concurrent: 1, refund_on: 5xx }"), "5:26", "has a period"),
        (policy_with_limit("{ concurrent: 1, cost: { reported: bytes } }"), "5:9", "a slot is free"),
        (policy_with_limit("{ rate: 1/s, burst: 5, delay: 2 }"), "5:32", "takes `delay_beyond`"),
        (policy_with_limit("{ rate: 1/s, burst: 5, delay_beyond: 2, action: tag }"), "5:32", "that rejects"),
        (policy_with_limit("{ fixed: 1/s, cost: { reported: n, from: ip } }"), "5:31", "two forms"),
        (policy_with_limit("{ fixed: 1/s, cost: { estimate: 5 } }"), "5:29", "needs `reported`"),
        (policy_with_limit("{ bandwidth: 50k }"), "5:22", "`{ download: 50k }`"),
        (policy_with_limit("{ bandwidth: { download: 0 } }"), "5:34", "leave it out"),
        (policy_with_limit("{ bandwidth: { download: 8Mbps } }"), "5:34", "bits"),
        (policy_with_limit("{ bandwidth: { upload: 1k, after: 1k } }"), "5:36", "without `download`"),
        (policy_with_limit("{ bandwidth: { upload: 1k }, status: 429 }"), "5:38", "a limit that refuses"),
        (policy_with_limit("{ rate: 1/s, nodelay: true }"), "5:22", "remove it"),
        (policy_with_limit("{ concurrent: 1, delay: 0.5 }"), "5:33", "`500ms`"),
        (policy_with_limit("{ sliding: 9/s, lease: 2 }"), "5:25", "on a global `fixed` or `budget`"),
        (policy_with_limit("{ fixed: 9/s, lease: 2, scope: region }"), "5:23", "on a global `fixed` or `budget`"),
        (policy_with_limit("{ fixed: 9/s, lease: 0 }"), "5:30", "cannot be empty"),
        (policy_with_limit("{ fixed: 9/s, scope: regoin }"), "5:30", "did you mean `region`?"),
        (policy_with_limit("{ fixed: 9/s, wait_for_replicas: 1 }"), "5:23", "on `budget` and `balance`"),
        (policy_with_rule_lines("wait_for_replicas: 1"), "6:5", "no limit of this rule can use `wait_for_replicas`"),
        (policy_with_rule_lines("key: user.country"), "6:10", "declare `user` with `type: phone`"),
        (policy_with_rule_lines("when: { user.country: UK }").replace("{}", "{ type: phone }"), "6:27", "`GB`"),
        ("```yaml\ndomain: d\n```".into(), "1:1", "Markdown code fence"),
        ("domain:\u{a0}d\nrules: []".into(), "2:6", "no-break space"),
        (policy_with_rule_lines("key: user.mailbox"), "6:10", "declare `user` with `type: email`"),
        (policy_with_rule_lines("when: { user.mailbox: a+*@b.c }").replace("{}", "{ type: email }"), "6:27", "no `+tag`"),
        (policy_with_rule_lines("key: user.type"), "6:10", "declare `user` with `type: phone`"),
        (policy_with_rule_lines("when: { user.type: landline }").replace("{}", "{ type: phone }"), "6:24", "`mobile`, `fixed_line`"),
        (policy_with_rule_lines("when: { user: 138* }").replace("{}", "{ type: phone }"), "6:19", "`+86138*`"),
        (policy_with_rule_lines("key: user").replace("{}", "{ region: CN }"), "2:23", "add `type: phone`"),
        (policy_with_rule_lines("key: ip\nchallenge: { provider: turnstile }"), "7:12", "needs `secret_env`"),
        (policy_with_rule_lines("key: ip\nalerts: { webhook: example.com }"), "7:20", "`https://`"),
        (policy_with_rule_lines("key: [usr]"), "6:11", "`usr` is not declared; did you mean `user`?"),
        (policy_with_rule_lines("key: [remote_address]"), "6:11", "did you mean `ip`?"),
        (policy_with_rule_lines("when: { tenant: a }"), "6:13", "declare it under `attributes`"),
        (policy_with_rule_lines("when: { ip: 10.* }"), "6:17", "`10.0.0.0/8`"),
        (policy_with_rule_lines("when: { host: *.example }"), "6:19", "quotes"),
        (policy_with_rule_lines("when: { path: '/a?b=1' }"), "6:19", "`query` source"),
        (policy_with_rule_lines("unless: {}"), "6:13", "every request"),
        (policy_with_rule_lines("burst: 5"), "6:5", "belongs to a limit"),
        (policy_with_rule_lines("name: again"), "6:5", "`name` stands twice"),
        (policy_with_rule_lines("replaces: [x]"), "6:16", "no rule `x`"),
        (policy_with_rule_lines("replaces: [r]"), "6:15", "replaces itself"),
        (duplicate_rule_names.into(), "4:13", "duplicate rule name `a`, first used on line 3"),
        ("domain: d\nrules: [{ name: r }]".into(), "2:17", "has no limits"),
        (policy_with_limit("fixed: 1/s\ntimezone: Shanghai"), "6:11", "did you mean `Asia/Shanghai`?"),
        (policy_with_limit("fixed: 1/s\nclient_ip: { trusted_proxies: ['::/0'] }"), "6:32", "any client"),
        (policy_with_limit("fixed: 1/s\n---\ndomain: e"), "7:1", "its own file"),
        ("domain: d\nrules:\n\t- name: r".into(), "3:2", "indent with spaces"),
        ("# nothing\n".into(), "1:1", "needs `domain`"),
    ];
    let mismatches: Vec<_> = cases
        .iter()
        .map(|(text, at, expected_text)| (policy_diagnostics(text), at, expected_text))
        .filter(|(found, at, expected_text)| !matches!(&found[..], [one] if one.starts_with(&format!("{at}: error")) && one.contains(**expected_text)))
        .collect();
    assert!(mismatches.is_empty(), "{mismatches:#?}");
}

#[test]
fn mistakes_in_tables_window_starts_and_balances_are_named() {
    const BY_HOST: &str = "by: host, values: { a: 1 }";
    for (limit, expected) in [
        (format!("fixed: {{ {BY_HOST} }}"), "a table needs `per`"),
        (format!("concurrent: {{ {BY_HOST}, per: day }}"), "this number has no period"),
        (format!("fixed: {{ {BY_HOST}, per: day }}, lease: 5"), "cannot use `lease`"),
        (format!("rate: {{ {BY_HOST}, per: s }}, burst: {{ by: path, values: {{ /: 1 }} }}"), "by the same attribute"),
        (format!("rate: {{ {BY_HOST}, per: s }}, burst: {{ by: host, values: {{ b: 1 }} }}"), "no number for `a`"),
        ("fixed: { by: plan, values: { a: 1 }, per: day }".into(), "`plan`"),
        ("fixed: { by: host, values: { a: 1,000 }, per: day }".into(), "a comma ends a number"),
        ("fixed: { by: host, values: {}, per: day }".into(), "lists no value"),
        ("fixed: { by: host, values: { a: 1, A: 2 }, per: day }".into(), "already listed"),
        ("fixed: { by: host, values: { a: lots }, per: day }".into(), "`lots` is not a whole number"),
        ("distinct: { by: host, values: { a: 1001 }, per: day }, of: ip".into(), "at most 1000 values"),
        ("sliding: 1/day, starts: first_request".into(), "cannot use `starts`"),
        ("fixed: 1/day, starts: host".into(), "write `{ from: ATTRIBUTE }` or `first_request`"),
        ("fixed: 1/hour, starts: { from: host }".into(), "cannot start on a given day"),
        ("fixed: 1/hour, starts: first_request, retain: 90d".into(), "at most 400 ended windows"),
        ("rate: 1/day, retain: 9d".into(), "cannot use `retain`"),
        ("balance: 5/day".into(), "a `balance` has no period"),
        ("balance: 5, reset_on: 200".into(), "cannot use `reset_on`"),
        ("balance: 5, action: ban, for: 1h".into(), "cannot ban"),
    ] {
        let found = policy_diagnostics(&policy_with_limit(&format!("{{ {limit} }}")));
        assert!(matches!(&found[..], [one] if one.contains("error") && one.contains(expected)), "{limit}: {found:?}");
    }
}

#[test]
fn all_mistakes_are_reported_at_once_in_order() {
    let text = "domain: d\nrules:\n  - { name: a, key: x, limits: [{ fixed: 1 }] }\n  - { nam: b }\nheaders: all";
    let positions: Vec<_> =
        parse_policy(text).1.iter().map(|diagnostic| (diagnostic.at.line, diagnostic.at.column)).collect();
    assert_eq!(positions, [(3, 21), (3, 42), (4, 7), (5, 10)]);
}

#[test]
fn settings_without_effect_produce_a_warning() {
    for text in [
        policy_with_rule_lines("if_missing: refuse"),
        policy_with_rule_lines("cost: 2"),
        policy_with_rule_lines("when: { route: ordr }\nroutes: { order: /orders }"),
        policy_with_rule_lines("key: ip\nclient_ip: { header: x-real-ip }"),
        policy_with_rule_lines("action: challenge"),
        policy_with_rule_lines("action: ban\n    for: 1h"),
        policy_with_rule_lines("key: ip\nalerts: { webhook_env: HOOK }"),
        policy_with_limit("{ rate: 1/s, burst: 2, delay_beyond: 2 }"),
        policy_with_limit("{ concurrent: 2, burst: 2 }"),
        policy_with_limit("{ concurrent: 2, delay: 1s }"),
        policy_with_limit("{ concurrent: 2, burst: 2, delay: 3s, expire_after: 2s }"),
        "domain: d".into(),
    ] {
        let (loaded, diagnostics) = parse_policy(&text);
        assert!(loaded.is_some() && matches!(&diagnostics[..], [one] if one.severity == Severity::Warning), "{text}");
    }
}

#[test]
fn route_or_regex_syntax_in_a_pattern_is_reported_with_a_fix() {
    for (pattern, severity, help) in [
        ("/users/:id", "warning", "write `/users/*`"),
        ("/users/:id/posts/:post_id.json", "warning", "write `/users/*/posts/*.json`"),
        (r"/users/:id(\d+)", "warning", "write `/users/*`"),
        ("/users/<int:id>/edit", "warning", "write `/users/*/edit`"),
        ("/user-{id}", "warning", "write `/user-*`"),
        ("/users/[0-9]+", "warning", "write `/users/*`"),
        ("/users/[^/]+/edit", "warning", "write `/users/*/edit`"),
        ("/users/[id]", "warning", "write `/users/*`"),
        (r"/users/\d{1,9}", "warning", "write `/users/*`"),
        ("/api/.*", "warning", "write `/api/*`"),
        ("/api/(.*)", "warning", "write `/api/*`"),
        ("/api/.+", "warning", "write `/api/*`"),
        (r".*\.php", "warning", "write `*.php`"),
        ("/login$", "warning", "write `/login`"),
        ("/(login|signup)", "warning", "write a list"),
        ("*.{png,jpg}", "warning", "write a list"),
        ("/users/{id}.json", "error", "write `/users/*.json`"),
        ("/users/{id:[0-9]+}/edit", "error", "write `/users/*/edit`"),
        ("/users/:id?", "error", "write `/users/*`"),
        (r"^/users/(?P<id>\d+)$", "error", "write `/users/*`"),
        ("~* ^/api/.*$", "error", "write `/api/*`"),
        ("/search?tags[a]=b|c", "error", "`query` source"),
    ] {
        let found = policy_diagnostics(&policy_with_rule_lines(&format!("when: {{ path: '{pattern}' }}")));
        let start = format!("6:19: {severity}: `{pattern}`");
        assert!(matches!(&found[..], [one] if one.starts_with(&start) && one.contains(help)), "{pattern}: {found:?}");
    }
}

#[test]
fn pattern_syntax_is_checked_in_every_section_that_takes_patterns() {
    let prices = "cost: { by: path, prices: { '/users/:id': 2 }, default: 1 }";
    for text in [
        policy_with_rule_lines("unless: { path: [/a, '/users/:id'] }"),
        policy_with_rule_lines("key: ip\nblock: { path: '/users/:id' }"),
        policy_with_rule_lines("key: ip\nallow: { path: '/users/:id', method: GET }"),
        policy_with_rule_lines("key: route\nroutes: { user: '/users/:id' }"),
        policy_with_limit(&format!("{{ fixed: 9/s, {prices} }}")),
        policy_with_rule_lines(prices).replace("1/s", "9/s"),
        policy_with_rule_lines(r"when: { host: '.*\.example\.com' }"),
        policy_with_rule_lines("when: { user: '^bot' }"),
    ] {
        let found = policy_diagnostics(&text);
        assert!(matches!(&found[..], [one] if one.contains("warning") && one.contains("patterns")), "{text}{found:?}");
    }
}

#[test]
fn ordinary_paths_raise_no_warning() {
    for pattern in [
        "/v1/jobs:cancel",
        "/v1/*:batchGet",
        "/wiki/Special:Search",
        "/.well-known/*",
        "/favicon.*",
        "*.*",
        "*/.*",
        "/odata/$metadata",
        "/odata/Products(*)",
        "/~ada/*",
        "/@ada",
        "/tags/c++",
        "/maps/1.5,2.5",
        "/api/**",
        "/users/%3Aid",
        "https://example.com:8443/a",
    ] {
        assert_eq!(policy_diagnostics(&policy_with_rule_lines(&format!("when: {{ path: '{pattern}' }}"))), [""; 0]);
    }
}

#[test]
fn aliases_that_expand_without_bound_are_refused() {
    let levels = (1..12).map(|level| format!("x-{level}: &a{level} [{}]\n", format!("*a{}, ", level - 1).repeat(9)));
    let found = policy_diagnostics(&format!("domain: d\nx-0: &a0 x\n{}", levels.collect::<String>()));
    assert!(found[0].contains("too large"), "{found:?}");
}

#[test]
fn a_header_source_with_no_name_is_an_error() {
    for empty in ["", "[]"] {
        let (loaded, diagnostics) =
            super::parse_policy(&format!("domain: d\nattributes:\n  user:\n    header: {empty}\n"));
        assert!(loaded.is_none() && diagnostics[0].message.contains("a header's name"), "{diagnostics:?}");
    }
}
