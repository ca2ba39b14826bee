//! Tests `explain` and `inspect` on descriptor trees: on a file, under `serve` and under `ratelimit`.

use std::fs;

use serde_json::json;
use tempfile::TempDir;
use tidegate_testkit::{
    cluster::RedisCluster,
    e2e::{
        grpc::{GrpcClient, parse_descriptor},
        http,
        tidegate::{TidegateProcess, run_tidegate_cli},
    },
    redis::RedisServer,
};

use super::{RatelimitCompatProcess, descriptor_config_yaml, summarize_response};

const TREE: &str = "
    - { key: user, rate_limit: { name: each, 2/year }, descriptors: [{ key: path, value: /login, rate_limit: { 1/year } }] }
    - { key: user, value: root, rate_limit: { unlimited: true } }
    - { key: user, value: bot-*, share_threshold: true, rate_limit: { 7/year } }
    - { key: partner, value: acme, rate_limit: { replaces: [{ name: each }], 9/year } }
    - { key: trial, shadow_mode: true, detailed_metric: true, rate_limit: { 0/year } }
    - { key: tag, descriptors: [{ key: tag, rate_limit: { 0/year } }] }";

/// Joins the output's words with single spaces, so that a test does not depend on the width of a column.
fn squeezed((code, output): (i32, String)) -> String {
    format!("{code}: {}", output.split_whitespace().collect::<Vec<_>>().join(" "))
}

#[track_caller]
fn assert_prints(run: impl Fn(&[&str]) -> (i32, String), cases: &[(&str, &str)]) {
    for (arguments, expected) in cases {
        let output = squeezed(run(&arguments.split(' ').collect::<Vec<_>>()));
        assert!(output.contains(expected), "{arguments}: {output}");
    }
}

fn run_on_debug_port(service: &RatelimitCompatProcess, arguments: &[&str]) -> (i32, String) {
    let address = format!("127.0.0.1:{}", service.debug_port);
    run_tidegate_cli(service.runtime_root.path(), &[arguments, &["--admin", &address]].concat())
}

#[test]
fn explain_says_which_entry_of_a_file_matches_and_why_none_does() {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("tree.yaml"), descriptor_config_yaml(TREE)).unwrap();
    let explain = |words: &[&str]| run_tidegate_cli(folder.path(), &[&["explain", "--config", "."], words].concat());
    let own_limit =
        r#"quickstart --body {"descriptors":[{"entries":[{"key":"a","value":"b"}],"limit":{"unit":"DAY"}}]}"#;
    assert_prints(
        explain,
        &[
            ("quickstart user=ada", "0: allow DESCRIPTOR ENTRY MATCHES 1 user=ada user RULE"),
            ("quickstart user=ada path=/login", "user.path_/login 1/year user=ada,path=/login - -"),
            ("quickstart user=ada --cost 3", "0: reject by user "),
            ("quickstart path=/login user=ada", "At the top, the tree has no key `path`, only `user`, `partner`"),
            ("quickstart user=ada path=/x", "Under `user`, the tree has `path` only with the value `/login`."),
            ("quickstart user=root", "user=root, ahead of user Descriptor 1: `user=root` is `unlimited`"),
            ("quickstart user=root path=/login", "too long: the tree ends at `user=root`"),
            ("quickstart user=bot-1", "7/year user=bot-* - - Descriptor 1: All values that match `user=bot-*` share"),
            (
                "quickstart user=ada + partner=acme",
                "Descriptor 1: The limit of descriptor 2 `replaces` its limit, `each`.",
            ),
            ("quickstart trial=x", "0: allow; in shadow mode, trial would refuse"),
            ("quickstart tag=a", "too short: `tag` has no `rate_limit`, and the tree goes on with `tag`."),
            ("quickstart tag=a tag=b", "0: reject by tag.tag "),
            (own_limit, "0: reject by override "),
            ("quickstart", "1: give a descriptor"),
            ("quickstart a=b -H a:b", "1: a descriptor tree sees no headers"),
            ("quickstar a=b", "did you mean `quickstart`?"),
        ],
    );
    fs::write(folder.path().join("policy.yaml"), "domain: shop").unwrap();
    assert_prints(
        explain,
        &[("quickstart tag=a tag=b", "0: reject"), ("shop", "0: allow"), ("shop a=b + c=d", "1: `+` separates")],
    );
}

/// `call` sends one descriptor, and summarizes the response.
fn assert_counts_are_read_and_not_changed(run: impl Fn(&[&str]) -> (i32, String), call: impl Fn(&str) -> String) {
    assert_eq!(["user=ada", "user=ada path=/login", "user=bot-1"].map(&call), ["+: +1", "+: +0", "+: +6"]);
    assert_prints(
        &run,
        &[
            ("explain quickstart user=ada", "0: allow"),
            ("explain quickstart user=ada", "user 2/year user=ada 1 1 more in"),
            ("explain quickstart user=ada + user=ada", "0: reject by user"),
            ("explain quickstart user=ada + user=ada path=/login", "0: reject by user.path_/login "),
            ("inspect quickstart user=ada", "user.path_/login 1/year user=ada,path=/login 1 0 OVER"),
            (
                "inspect user=ada",
                "In the descriptor tree quickstart: RULE LIMIT KEY USED LEFT user 2/year user=ada 1 1",
            ),
            ("inspect quickstart", "user_bot-* 7/year user=bot-* 1 6"),
            ("inspect quickstart", "need more entries: `user`, `user.path_/login`, `trial`, `tag.tag`."),
            ("inspect quickstart nobody=x", "Found no counter in the descriptor tree quickstart. At the top"),
            ("inspect quickstart ada", "1: a descriptor tree takes"),
        ],
    );
    assert_eq!(["user=ada", "user=ada"].map(&call), ["+: +0", "-: -0"]);
}

#[test]
fn serve_reads_a_trees_counts_on_every_store() {
    let (redis, cluster, tree) = (RedisServer::start(), RedisCluster::start(3, false), descriptor_config_yaml(TREE));
    let on_store = |url: String| TidegateProcess::on_store(&tree, &url);
    for instance in [TidegateProcess::on_memory(&tree), on_store(redis.url()), on_store(cluster.url())] {
        let call = |entries: &str| {
            summarize_response(
                &GrpcClient::connect(instance.grpc_port).should_rate_limit(vec![parse_descriptor(entries)]),
            )
        };
        assert_counts_are_read_and_not_changed(|arguments| instance.run_admin(arguments), call);
        assert!(instance.run_admin(&["reset", "quickstart", "user=ada"]).1.contains("is a descriptor tree"));
    }
}

#[test]
fn ratelimit_reads_the_counts_and_leaves_no_key_or_metric() {
    for all_or_nothing in ["false", "true"] {
        let redis = RedisServer::start();
        let service =
            RatelimitCompatProcess::start(TREE, &redis, &[("STOP_CACHE_KEY_INCREMENT_WHEN_OVERLIMIT", all_or_nothing)]);
        let run = |arguments: &[&str]| run_on_debug_port(&service, arguments);
        assert_prints(run, &[("explain quickstart trial=unseen + user=bob", "0: allow; in shadow mode")]);
        assert!(
            redis.keys().is_empty() && !http::get(service.debug_port, "/stats").send().body_text().contains("unseen")
        );
        assert_counts_are_read_and_not_changed(run, |entries| service.check_and_summarize(entries));

        drop(redis);
        assert_prints(
            run,
            &[("explain quickstart user=ada", "0: error: the store is down"), ("inspect quickstart", "1: ")],
        );
    }
}

#[test]
fn the_debug_port_shows_counts_only_to_those_who_may_use_the_admin_api() {
    let redis = RedisServer::start();
    let inspect = |service: &RatelimitCompatProcess, (name, value)| {
        let call = http::post(service.debug_port, "/v1/trees/inspect", json!({ "domain": "quickstart" }).to_string());
        call.host("localhost").header(name, value).send().status()
    };
    let (local, proxied) = (("accept", "*/*"), ("x-forwarded-for", "192.0.2.1"));
    let by_default = RatelimitCompatProcess::start(TREE, &redis, &[]);
    assert_eq!([local, proxied].map(|header| inspect(&by_default, header)), [200, 403]);
    let with_token = RatelimitCompatProcess::start(TREE, &redis, &[("TIDEGATE_ADMIN_TOKEN", "t")]);
    assert_eq!([local, ("authorization", "Bearer t")].map(|header| inspect(&with_token, header)), [401, 200]);
    assert_eq!(http::get(with_token.debug_port, "/rlconfig").status(), 200);
}
