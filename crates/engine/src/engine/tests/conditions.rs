//! Tests path templates, regular expressions, presence, and the time and weekday.

use super::TestEngine;
use crate::{
    policy::parse_policy,
    request::{Request, RequestField},
    test_support::parse_time,
};

/// Returns for which of the requests a rule with this condition applies.
async fn applies<const N: usize>(condition: &str, requests: [&str; N]) -> [bool; N] {
    let mut engine = TestEngine::on_memory();
    engine.load(&format!("rules: [{{ name: r, {condition}, limits: [{{ fixed: 0/day }}] }}]"));
    let mut results = [false; N];
    for (result, request) in results.iter_mut().zip(requests) {
        *result = engine.check(request).await != "allow";
    }
    results
}

on_every_store! {
    async fn a_rule_counts_by_a_routes_parameter_in_every_spelling(engine) {
        engine.load(
            "
            routes: { me: /users/me, user: ['/users/{id}', '/v2/{team}/Users/{id}/*'] }
            rules: [{ name: r, when: { route: user }, key: route.id, limits: [{ sliding: 1/hour }] }]",
        );
        assert_eq!(engine.check("path=/users/ada").await, "allow");
        for path in ["/users/ada", "/USERS//%41da/?x", "/v2/a/users/ada", "/v2/b/users/ada/x/y", "/users/bob/../ada"] {
            assert_eq!(engine.check(&format!("path={path}")).await, "reject r 3600", "{path}");
        }
        for path in ["/users/me", "/users", "/users/ada/posts", "/v2/users/ada"] {
            assert_eq!(engine.count_allowed(&format!("path={path}"), 2).await, 2, "{path}");
        }
        assert_eq!(engine.count_allowed("path=/users/a%2Fb", 2).await, 1, "some servers see one segment");
    }
}

#[tokio::test]
async fn a_parameter_can_have_a_type_and_a_key_falls_back_where_a_server_sees_none() {
    let mut engine = TestEngine::on_memory();
    engine.load(
        "
        attributes: { route.to: { type: phone, region: CN }, user: {} }
        routes: { sms: '/sms/{to}' }
        rules: [{ name: r, key: [route.to|user], limits: [{ sliding: 1/hour }] }]",
    );
    assert_eq!(engine.check("path=/sms/13800138000").await, "allow");
    assert_eq!(engine.check("path=/sms/+8613800138000").await, "reject r 3600");
    assert_eq!(engine.check("path=/x/../sms/13800138001 user=a").await, "allow");
    assert_eq!(engine.check("path=/x/../sms/13800138002 user=a").await, "reject r 3600");
}

#[tokio::test]
async fn a_template_is_also_a_pattern_for_the_path() {
    let paths = ["path=/a/1/b", "path=/a/1/2/b", "path=/a/b", "path=/c"];
    assert_eq!(applies("when: { path: ['/a/{x}/b', /c] }", paths).await, [true, false, false, true]);
}

#[tokio::test]
async fn a_regex_matches_the_whole_value() {
    let users = ["user=bot7", "user=xbot7", "user=bot7x", "user=BOT7", "user=crawler", "user=ada", "plan=x"];
    let expected = [true, false, false, false, true, true, false];
    assert_eq!(applies(r"when: { user: [{ regex: 'bot\d|crawler' }, ada] }", users).await, expected);
    let paths = ["path=/API/v1/x", "path=/api/vx/x"];
    assert_eq!(applies(r"when: { path: { regex: '/Api/v\d+/.*' } }", paths).await, [true, false]);

    let mut engine = TestEngine::on_memory();
    engine.load("block: { user: { regex: '(.*a)*.*sqlmap.*' } }");
    let long = "a".repeat(100_000);
    for (value, verdict) in [(&b"\xff\nsqlmap\n"[..], "block"), (long.as_bytes(), "allow")] {
        let request = Request { supplied_attributes: vec![RequestField::new(b"user", value)], ..Request::default() };
        assert_eq!(engine.decide(request).await, verdict);
    }
}

#[tokio::test]
async fn presence_tells_requests_with_a_value_from_those_without() {
    let requests = ["user=ada", "user=bob", "user=", "plan=x"];
    for (condition, expected) in [
        ("when: { user: { present: false } }", [false, false, true, true]),
        ("when: { user: { present: true } }", [true, true, false, false]),
        ("unless: { user: { present: false } }", [true, true, false, false]),
        ("when: [{ user: ada }, { user: { present: no } }]", [true, false, true, true]),
        ("when: { plan: x, user: { present: false } }", [false, false, false, true]),
    ] {
        assert_eq!(applies(condition, requests).await, expected, "{condition}");
    }
    assert_eq!(applies("unless: { ip: { present: false } }", ["ip=nonsense"]).await, [true], "it is not missing");
}

#[tokio::test]
async fn the_time_and_the_weekday_are_those_of_the_policys_zone() {
    let mut engine = TestEngine::on_memory();
    engine.load("timezone: Europe/Berlin\nblock: { Time: 22:00-06:00, weekday: [Saturday-sun] }");
    for (now, verdict) in [
        ("2027-01-01T22:59:59Z", "allow"),
        ("2027-01-01T23:00:00Z", "block"),
        ("2027-01-02T05:00:00Z", "allow"),
        ("2027-01-03T21:00:00Z", "block"),
        ("2027-07-03T19:59:59Z", "allow"),
        ("2027-07-03T20:00:00Z", "block"),
    ] {
        engine.set_time(parse_time(now));
        assert_eq!(engine.check("user=a").await, verdict, "{now}");
    }
    assert_eq!(engine.check("weekday=Mon").await, "allow");

    engine.load("attributes: { time: {} }\nblock: { time: late }");
    assert_eq!([engine.check("time=late").await == "block", engine.check("user=a").await == "allow"], [true; 2]);
}

#[test]
fn mistakes_in_conditions_are_named() {
    for (text, expected) in [
        ("block: { host: { regex: 'a)|(b' } }", "unopened group"),
        ("block: { host: { regex: '(?=a)' } }", "look-around"),
        ("block: { host: { regexp: a } }", "did you mean `regex`?"),
        ("block: { host: { regex: a, present: true } }", "one of `regex`, `in` and `present`"),
        ("block: { ip: { regex: a } }", "write a network"),
        ("block: { ip: { in: tor } }", "add `lists: { tor: { file: tor.txt } }`"),
        ("block: { weekday: [sat, so] }", "`so` is not a day of the week"),
        ("block: { ip.asn: 1 }", "`geoip: { asn: FILE.mmdb }`"),
        ("block: { route.id: 1 }", "add a route with that parameter"),
        ("block: { path: '/*/{id}' }", "only after the last parameter"),
        ("block: { path: '/{id}/{id}' }", "`{id}` stands twice"),
        ("routes: { a: { present: true } }", "only a condition can use `present`"),
        ("rules: [{ name: r, key: weekday, limits: [{ fixed: 1/s }] }]", "only a condition can use it"),
    ] {
        let (loaded, errors) = parse_policy(&format!("domain: d\n{text}"));
        assert!(
            loaded.is_none() && errors.len() == 1 && errors[0].to_string().contains(expected),
            "{text}: {errors:?}"
        );
    }
}

#[test]
fn the_shown_policy_hides_an_expression_on_a_private_value() {
    let text = "domain: d\nattributes: { key: { type: secret } }\n\
        block: [{ key: { regex: 'hunter2.*' } }, { host: { regex: shown } }, { ip: [{ present: false }, 10.0.0.1] }]";
    let written = format!("{:?}", parse_policy(text).0.unwrap().policy.written);
    assert!(!written.contains("hunter2") && ["shown", "present", "10.0.0.1"].iter().all(|it| written.contains(it)));
}

#[test]
fn the_shown_policy_leaves_out_an_anchor_beside_an_expression() {
    let text = "domain: d\nattributes: { key: { type: secret } }\n\
        block: { key: { x-pattern: &pattern 'hunter2.*', regex: *pattern } }";
    let written = format!("{:?}", parse_policy(text).0.unwrap().policy.written);
    assert!(written.contains("regex") && !written.contains("hunter2"), "{written}");
}

#[test]
fn a_route_or_an_expression_that_can_match_nothing_gets_a_warning() {
    for (text, expected) in [
        ("routes: { user: '/users/{id}', me: /users/Me }\nblock: { route: me }", "put `me` before it"),
        ("block: { path: { regex: '^/api/' } }", "no path ends in `/`"),
        (r"block: { path: { regex: '/a\?x=.*' } }", "a path has no query"),
    ] {
        let (loaded, warnings) = parse_policy(&format!("domain: d\n{text}"));
        assert!(loaded.is_some() && matches!(&warnings[..], [one] if one.to_string().contains(expected)), "{text}");
    }
}
