//! Tests the answers to "what is happening now?" across instances.

use std::{collections::BTreeSet, fmt::Write, thread, time::Duration};

use serde_json::json;
use tidegate_testkit::{
    cluster::RedisCluster,
    e2e::{
        browser::{Browser, ENTER},
        certificates::TestCertificates,
        tidegate::TidegateProcess,
    },
    process::eventually,
    redis::RedisServer,
};

use super::{LOGIN_POLICY, get_banned, open_console, search, sign_in, start_pair, try_login};

const API_POLICY: &str = "
domain: quickstart
attributes: { api_key: { header: authorization, type: secret }, user: { header: x-user-id } }
rules:
  - { name: keys, key: [api_key], limits: [{ fixed: 1/10y }] }
  - { name: user, key: [user], limits: [{ fixed: 1/10y }] }
  - { name: closed, when: { path: /closed }, limits: [{ fixed: 0/10y }] }
";
const REFUSED_ROWS: &str = "#most-refused tbody tr";

#[test]
#[ignore = "needs Chromium; scripts/test --all installs it"]
fn all_instances_are_shown_together_and_a_policy_edit_empties_nothing() {
    let redis = RedisServer::start();
    let instances = [(); 3].map(|()| TidegateProcess::on_redis(API_POLICY, &redis));
    assert_eq!(instances.each_ref().map(|instance| instance.count_allowed("ada", 5)), [1, 0, 0]);
    let page = open_console(&instances[0], "now");
    let await_totals = || {
        page.await_text("#refused-plot li", "quickstart / user (reject) 0/s 14 in all");
        page.await_text("#allowed-plot li", "quickstart 0/s 1 in all");
        page.await_text("#most-refused td:nth-child(4)", "14");
    };
    await_totals();
    page.await_text("#health", "Redis is up 3 instances reporting Policy is current");
    assert_eq!(page.texts("#instances td:nth-child(3)"), [env!("CARGO_PKG_VERSION"); 3]);

    instances[1].reload(&API_POLICY.replace("/closed", "/shut"));
    page.await_text("#health", "2 different policies");
    assert!(page.await_text("#instances tr", "differs").contains(&instances[1].admin_port.to_string()));
    await_totals();

    instances[2].process.signal("STOP");
    page.await_text("#health", "1 instance silent");
    assert!(page.await_text("#instances tr", "Silent").contains(&instances[2].admin_port.to_string()));
    page.assert_readable("now-fleet");
}

#[test]
#[ignore = "needs Chromium; scripts/test --all installs it"]
fn refusals_lead_the_plot_and_the_present_burst_leads_the_list() {
    let mut policy = API_POLICY.to_owned();
    for number in 0..8 {
        writeln!(policy, "  - {{ name: roomy{number}, limits: [{{ fixed: 1M/10y }}] }}").unwrap();
        writeln!(policy, "  - {{ name: shut{number}, when: {{ path: /{number} }}, limits: [{{ fixed: 0/10y }}] }}")
            .unwrap();
    }
    let instance = TidegateProcess::on_memory(&policy);
    let page = open_console(&instance, "now");
    instance.count_allowed("earlier", 200);
    for number in 0..8 {
        assert_eq!(instance.verdict(&json!({ "path": format!("/{number}"), "ip": "198.51.100.7" })), "reject");
    }
    page.await_text("#refused-plot li", "3 more");
    let colours = "[...document.querySelectorAll('#refused-plot path')].map((bars) => getComputedStyle(bars).fill)";
    assert_eq!(page.evaluate(&format!("new Set({colours}).size")), 7);

    eventually("the present burst comes first", || {
        assert_eq!(instance.verdict(&json!({ "path": "/closed", "ip": "203.0.113.9" })), "reject");
        // The pause keeps the present burst smaller than the finished one.
        thread::sleep(Duration::from_millis(200));
        page.text(REFUSED_ROWS).starts_with("ip=203.0.113.9 quickstart / closed")
            && page.text("#refused-plot li").starts_with("quickstart / closed")
    });
    assert!(page.await_text(REFUSED_ROWS, "user=earlier").contains(" 199 "));
    page.assert_readable("now-bursts");
}

#[test]
#[ignore = "needs Chromium; scripts/test --all installs it"]
fn two_api_keys_are_told_apart_and_looked_up_without_being_shown() {
    let redis = RedisServer::start();
    let [first, second] = start_pair(API_POLICY, &redis);
    for (key, tries) in [("sk-first-0000", 4), ("sk-other-0000", 2)] {
        (0..tries).for_each(|_| drop(second.verdict(&json!({ "api_key": key }))));
    }
    let page = open_console(&first, "now");
    eventually("both keys are listed", || page.texts(REFUSED_ROWS).len() == 2);
    let labels = page.texts("#most-refused tbody td:first-child");
    assert_ne!(labels[0], labels[1]);
    assert!(!page.text("body").contains("0000"));

    page.click_button(&labels[0], "Look up");
    page.await_text("#customer-verdict", "Refused by quickstart / keys");
    search(&page, "Bearer sk-first-0000");
    page.await_text("#record-table", &labels[0]);
}

#[test]
#[ignore = "needs Chromium; scripts/test --all installs it"]
fn the_policy_is_shown_as_it_was_written() {
    let policy = format!("{LOGIN_POLICY}  - {{ name: pace, key: [ip], limits: [{{ rate: 10/s, burst: 20 }}] }}\n");
    let instance = TidegateProcess::on_memory(&policy);
    let page = open_console(&instance, "policy");
    let attempts = page.await_text("#loaded-policy tr", "login / attempts");
    assert!(attempts.contains("when: { method: POST, path: /login }") && attempts.contains("for: [1h, 24h]"));
    page.await_text("#loaded-policy tr", "{ rate: 10/s, burst: 20 }");
    page.assert_readable("policy");
}

#[test]
#[ignore = "needs Chromium; scripts/test --all installs it"]
fn the_console_works_on_a_cluster_through_admin_tls() {
    let (cluster, certificates) = (RedisCluster::start(3, false), TestCertificates::generate());
    let policy = format!("{LOGIN_POLICY}  - {{ name: spend, key: [ip], limits: [{{ budget: 5/10y }}] }}\n");
    let first = TidegateProcess::with_admin_tls(&policy, &cluster.url(), &certificates, "s3cret");
    let second = TidegateProcess::on_store(&policy, &cluster.url());
    (1..=9).for_each(|host| get_banned(&second, "bob", &format!("198.51.100.{host}")));
    let page = Browser::open(&format!("https://127.0.0.1:{}/", first.admin_port));
    sign_in(&page, "s3cret");
    page.await_text("#budgets tr", "2 of 5 at the highest");
    page.click_button("spend", "Raise");
    page.type_in("#confirm input", &format!("7{ENTER}"));
    page.await_text("#budgets tr", "2 of 7");
    page.await_text("#refused-plot li", "9 in all");
    page.await_text("#ban-count", "(9)");

    search(&page, "login=bob");
    page.await_text("#customer-verdict", "Refused by login / attempts");
    assert_eq!(page.texts("#record-table button").iter().filter(|text| *text == "Lift").count(), 9);
    page.click_button("198.51.100.4", "Lift");
    eventually("Bob is free there", || try_login(&second, "bob", "198.51.100.4") == "allow");
    page.await_text("#ban-count", "(8)");
    page.click("nav [href='#policy']");
    page.await_text("#loaded-policy tr", "{ budget: 5/10y }");
}

#[test]
#[ignore = "needs Chromium; scripts/test --all installs it"]
fn the_clients_of_a_shadow_limit_are_all_listed_and_never_as_refused() {
    let instance = TidegateProcess::on_memory(&API_POLICY.replace("[user], limits", "[user], shadow: true, limits"));
    for number in 10..50 {
        assert_eq!(instance.count_allowed(&format!("u{number}"), 2), 2);
    }
    instance.verdict(&json!({ "path": "/closed", "ip": "192.0.2.1" }));
    let page = open_console(&instance, "now");
    page.await_text("#would-refuse h3", "Would refuse 40 listed");
    assert_eq!(page.texts("#refused tbody td:first-child"), ["ip=192.0.2.1"]);
    page.assert_readable("would-refuse");
    let mut clients = BTreeSet::new();
    for last in [10, 20, 30, 40] {
        page.await_text("#would-refuse .pager", &format!("{last} of 40"));
        clients.extend(page.texts("#would-refuse tbody td:first-child"));
        page.click("#would-refuse .pager button:last-child");
    }
    assert_eq!(clients.len(), 40);

    search(&page, "user=u49");
    page.await_text("#customer-verdict", "Nothing refuses this customer now. In shadow mode, quickstart / user would");
    page.await_text("#customer-notes", "In shadow mode, quickstart / user would have refused 1 time");
    page.assert_readable("would-refuse-customer");
}
