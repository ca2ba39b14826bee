//! Tests that the console shows no old or made-up figure as the present one.

use serde_json::json;
use tidegate_testkit::{e2e::tidegate::TidegateProcess, process::eventually, redis::RedisServer};

use super::{explain, open_console, search};

const POLICY: &str = "
domain: quickstart
attributes: { user: { header: x-user-id } }
rules:
  - { name: user, key: [user], limits: [{ fixed: 2/10y }] }
  - { name: guessing, when: { path: /login }, key: [user], limits: [{ sliding: 1/hour, action: ban, for: 1h }] }
  - { name: spend, when: { path: /pay }, limits: [{ budget: 500/10y, cost: 1, on_store_error: local }] }
";

#[test]
#[ignore = "needs Chromium; scripts/test --all installs it"]
fn a_burst_that_a_kill_cut_short_is_not_drawn_up_to_now() {
    let redis = RedisServer::start();
    let mut instance = TidegateProcess::on_redis(POLICY, &redis);
    let page = open_console(&instance, "now");
    let present_rates = || page.texts("#refused-plot li b");
    eventually("the burst is plotted", || {
        instance.count_allowed("ada", 10);
        present_rates().first().is_some_and(|rate| rate != "0/s")
    });

    instance.process.kill();
    page.await_text("#warning", "The instance does not answer.");
    assert_eq!(present_rates(), ["?/s"]);
    instance.kill_and_restart();
    page.await_text("#health", "Redis is up");
    eventually("the rate is 0", || present_rates().iter().all(|rate| rate == "0/s"));
    assert_eq!(page.text("#warning"), "");
    page.assert_readable("now-after-restart");
}

#[test]
#[ignore = "needs Chromium; scripts/test --all installs it"]
fn a_frozen_instance_gets_a_warning_and_each_figure_its_age() {
    let redis = RedisServer::start();
    let instance = TidegateProcess::on_redis(POLICY, &redis);
    instance.count_allowed("ada", 5);
    let page = open_console(&instance, "now");
    page.await_text("#health", "Redis is up");
    page.await_text("#budgets", "0 of 500");
    page.await_text("#refused-plot", "3 in all");

    instance.process.signal("STOP");
    page.await_text("#warning", "The instance does not answer. Nothing on this page is live");
    for panel in ["#rates", "#most-refused", "#budgets", "#instances"] {
        assert!(page.await_text(&format!("{panel}.stale [data-age]"), "Out of date: read ").ends_with(" s ago"));
    }
    assert_eq!((page.text("#health"), page.text(".good")), ("Health unknown".into(), String::new()));
    page.await_text("#ban-count", "(?)");
    page.assert_readable("now-frozen");

    instance.process.signal("CONT");
    eventually("all is live again", || page.text("#warning, .stale").is_empty());
}

#[test]
#[ignore = "needs Chromium; scripts/test --all installs it"]
fn after_a_restart_without_redis_the_spend_is_unknown_and_counts_are_called_local() {
    let mut redis = RedisServer::start();
    let mut instance = TidegateProcess::start_with_cli_flags(POLICY, &["--store", &redis.url()]);
    assert_eq!(instance.verdict(&json!({ "path": "/pay" })), "allow");
    eventually("Bob is banned", || instance.verdict(&json!({ "user": "bob", "path": "/login" })) == "ban");
    redis.process.kill();
    instance.restart();

    let page = open_console(&instance, "now");
    page.await_text("#health", "Redis is down");
    page.await_text("#warning", "cannot read Redis");
    assert!(!page.await_text("#budgets", "Spend unknown").contains("of 500"));
    page.assert_readable("now-without-redis");

    search(&page, "bob");
    page.await_text("#records > .bad", "store");
    assert_eq!(page.text("#customer-verdict"), "");
    explain(&page, "user=bob;path=/login");
    assert!(!page.await_text("#explanation", "uses local counts").contains("0 used"));
    assert_eq!(page.text("#explanation .good"), "");
    page.assert_readable("customer-without-redis");

    page.click("nav [href='#bans']");
    assert!(!page.await_text("#ban-list", "store").contains("None."));
}
