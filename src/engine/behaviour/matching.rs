//! Which rules apply to a request, and whose counter it is.

use super::{Rig, fields, request};
use crate::request::{Field, Repeats, Request};

fn from_proxy<'a>(peer: &'a str, target: &'a str, headers: &'a str) -> Request<'a> {
    let (peer, target) = (peer.as_bytes(), target.as_bytes());
    Request { peer, target, method: b"GET", host: b"Shop.example:443", headers: fields(headers), ..Request::default() }
}

on_every_store! {
    async fn when_and_unless_choose_requests(rig) {
        rig.load("
            rules:
              - name: r
                when: [{ method: [post, PUT], path: /API/* }, { host: '*.example' }]
                unless: { path: [/api/health, '*.css'] }
                limits: [{ fixed: 0/day }]");
        for limited in ["method=POST path=/api/a/b", "method=put path=/x/..//%41pi/", "host=A.example:80"] {
            assert_eq!(rig.ask(limited).await, "reject r", "{limited}");
        }
        for free in ["method=GET path=/api/a", "path=/api/a", "method=POST path=/apiary", "host=a.example path=/a/b.css"] {
            assert_eq!(rig.ask(free).await, "allow", "{free}");
        }
        assert_eq!(rig.ask("method=POST path=/api/Health/?x").await, "allow");
    }

    async fn block_wins_over_allow_and_allow_over_rules(rig) {
        rig.load("
            block: [{ ip: 203.0.113.0/24 }, { ip: '2001:db8::7' }, { user: evil*, plan: free }]
            allow: [{ ip: 203.0.0.0/16 }, { user: monitor }]
            rules: [{ name: r, limits: [{ fixed: 0/day }] }]");
        let blocked = rig.ask("ip=::ffff:203.0.113.9").await;
        assert_eq!((&*blocked.summary, blocked.status), ("block", 403));
        assert_eq!(rig.ask("ip=2001:db8::7").await, "block");
        assert_eq!(rig.ask("ip=2001:db8::8").await, "reject r");
        assert_eq!(rig.ask("user=evil1 plan=free").await, "block");
        assert_eq!(rig.ask("ip=203.0.1.1").await, "allow");
        assert_eq!(rig.ask("user=monitor").await, "allow");
        assert_eq!(rig.ask("user=monitor user=other").await, "reject r");
        assert_eq!(rig.ask("ip=nonsense").await, "invalid");
    }

    async fn a_rule_replaces_another_only_where_it_applies(rig) {
        rig.load("
            rules:
              - { name: base, limits: [{ fixed: 0/day }] }
              - { name: gold, when: { plan: gold }, key: [user], replaces: [base], limits: [{ fixed: 2/day }] }
              - { name: staff, when: { user: root }, replaces: [base, gold] }");
        assert_eq!(rig.passes("plan=gold user=a", 5).await, 2);
        assert_eq!(rig.ask("plan=gold").await, "reject base");
        assert_eq!(rig.passes("plan=gold user=root", 5).await, 5);
    }

    async fn a_key_falls_back_and_never_confuses_its_parts(rig) {
        rig.load("rules: [{ name: r, key: [user|ip, plan], limits: [{ fixed: 1/day }] }]");
        let long = "x".repeat(60_000);
        for key in [
            "user=192.0.2.1 plan=p", "ip=192.0.2.1 plan=p", "user=a,plan=b plan=c", "user=a plan=b,plan=c",
            "user=A plan=c", "user=a plan=c", &format!("user={long}1 plan=p"), &format!("user={long}2 plan=p"),
        ] {
            assert_eq!(rig.passes(key, 3).await, 1, "{key:.40}");
        }
        assert_eq!(rig.ask("user= ip=192.0.2.1:80 plan=p").await, "reject r 86400");
        assert_eq!(rig.passes("user=a", 3).await, 3);
    }

    async fn an_ipv6_network_is_one_client(rig) {
        rig.load("
            client_ip: { ipv6_prefix: 56 }
            rules: [{ name: r, key: ip, limits: [{ fixed: 1/day }] }]");
        assert_eq!(rig.ask("ip=2001:db8:0:100::1").await, "allow");
        assert_eq!(rig.ask("ip=[2001:DB8:0:1ff::2]:443").await, "reject r 86400");
        assert_eq!(rig.ask("ip=2001:db8:0:200::1").await, "allow");
    }

    async fn only_trusted_proxies_name_the_client(rig) {
        rig.load("
            client_ip: { trusted_proxies: [10.0.0.0/8] }
            rules: [{ name: r, key: ip, limits: [{ fixed: 1/day }] }]");
        assert_eq!(rig.send(from_proxy("192.0.2.1", "/", "x-forwarded-for=1.1.1.1")).await, "allow");
        assert_eq!(rig.send(from_proxy("10.0.0.1", "/", "X-Forwarded-For=2.2.2.2,192.0.2.1")).await, "reject r 86400");
        assert_eq!(rig.send(from_proxy("10.0.0.1", "/", "x-forwarded-for=192.0.2.2")).await, "allow");
    }

    async fn routes_group_paths_and_the_first_match_wins(rig) {
        rig.load("
            routes: { export: /orders/export, order: /orders/* }
            rules: [{ name: r, key: route, limits: [{ fixed: 1/day }] }]");
        assert_eq!(rig.ask("path=/orders/1").await, "allow");
        assert_eq!(rig.ask("path=/orders/2/items").await, "reject r 86400");
        assert_eq!(rig.ask("route=order").await, "reject r 86400");
        assert_eq!(rig.ask("path=/orders/export").await, "allow");
        assert_eq!(rig.passes("path=/other", 3).await, 3);
    }

    async fn every_source_gives_the_same_counter(rig) {
        rig.load("
            attributes: { user: { header: X-User, query: u, cookie: sid, descriptor: uid } }
            rules: [{ name: r, key: user, limits: [{ fixed: 9/day }] }]");
        let proxied = |target, headers| rig.send(from_proxy("192.0.2.1", target, headers));
        assert_eq!(proxied("/", "x-user=ab").await.remaining, [8]);
        assert_eq!(proxied("/?x=1&u=%61b", "").await.remaining, [7]);
        assert_eq!(proxied("/?u=ab&u=", "cookie=t=1;sid=ab x-user=ab").await.remaining, [6]);
        assert_eq!(rig.ask("uid=ab unknown=1").await.remaining, [5]);
        assert_eq!(rig.ask("path=/?u=ab").await.remaining, [4]);
        let trusted = Request { supplied: fields("user=ab"), ..from_proxy("192.0.2.1", "/", "x-user=forged") };
        assert_eq!(rig.send(trusted).await.remaining, [3]);
    }

    async fn disagreeing_values_are_invalid_where_a_rule_needs_them(rig) {
        rig.load("
            attributes: { user: { header: x-user, query: u } }
            rules:
              - { name: keyed, when: { path: /keyed }, key: user, limits: [{ fixed: 9/day }] }
              - { name: tested, when: { path: /tested }, unless: { user: a }, limits: [{ fixed: 9/day }] }");
        let proxied = |target, headers| rig.send(from_proxy("192.0.2.1", target, headers));
        let answer = proxied("/keyed?u=a&u=b", "").await;
        assert_eq!((&*answer.summary, answer.status), ("invalid keyed", 400));
        assert_eq!(proxied("/keyed?u=a", "x-user=b").await, "invalid keyed");
        assert_eq!(proxied("/tested", "x-user=a x-user=b").await, "invalid tested");
        assert_eq!(proxied("/other?u=a&u=b", "").await, "allow");
    }

    async fn each_value_of_a_repeated_descriptor_key_is_charged_once(rig) {
        rig.load("rules: [{ name: r, when: { plan: b }, key: [user|ip], limits: [{ fixed: 5/day }] }]");
        let merged = |attributes| rig.send(Request { repeats: Repeats::EachCounts, ..request(attributes) });
        assert_eq!(merged("plan=a plan=b user=x user=y user=x").await.remaining, [4, 4]);
        assert_eq!(merged("plan=b ip=2001:db8::1 ip=2001:db8::2").await.remaining, [4]);
    }

    async fn a_request_may_have_2048_counters_and_no_more(rig) {
        rig.limit("{ fixed: 5/day }");
        let users: Vec<_> = (0..2049).map(|user: u32| user.to_string()).collect();
        let with_users = |count| {
            let supplied = users[..count].iter().map(|user| Field::new(b"user", user.as_bytes())).collect();
            rig.send(Request { supplied, repeats: Repeats::EachCounts, ..Request::default() })
        };
        assert_eq!(with_users(2049).await, "invalid r");
        assert_eq!(with_users(2048).await.remaining, [4; 2048]);
    }
}
