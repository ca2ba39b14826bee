//! Tests the budgets' figures, and the changes of their ceilings.

use serde_json::json;
use tidegate_testkit::{
    e2e::{starter_project::StarterProject, tidegate::TidegateProcess},
    process::eventually,
    redis::RedisServer,
};

use super::{open_console, start_pair};

fn budget_policy(key: &str, limits: &str) -> String {
    let rule = format!("{{ name: spend, {key} limits: [{limits}] }}");
    format!("domain: quickstart\nattributes: {{ user: {{ header: x-user-id }} }}\nrules: [{rule}]\n")
}

#[test]
#[ignore = "needs Chromium; scripts/test --all installs it"]
fn each_budget_of_a_keyed_rule_has_its_own_figure_also_after_a_restart() {
    let redis = RedisServer::start();
    // The shorter budget is added later, which stands for a new window without a wait for one.
    let mut instance = TidegateProcess::on_redis(&budget_policy("key: [user],", "{ budget: 100/10y }"), &redis);
    assert_eq!(instance.count_allowed("ada", 16), 16);
    instance.reload(&budget_policy("key: [user],", "{ budget: 10/day }, { budget: 100/10y }"));
    assert_eq!((instance.count_allowed("ada", 8), instance.count_allowed("bob", 3)), (8, 3));

    for _ in 0..2 {
        let page = open_console(&instance, "now");
        page.await_text("#budgets tr", "budget 10/day for each user 8 of 10 at the highest user=ada 8 user=bob 3");
        page.await_text("#budgets tr", "budget 100/10y for each user 24 of 100 at the highest user=ada 24 user=bob 3");
        instance.restart();
    }
}

#[test]
#[ignore = "needs Chromium; scripts/test --all installs it"]
fn what_is_leased_is_shown_apart_from_what_is_spent() {
    let redis = RedisServer::start();
    let [first, second] = start_pair(&budget_policy("", "{ budget: 1000/10y, lease: 50 }"), &redis);
    let page = open_console(&first, "now");
    page.await_text("#budgets", "0 of 1,000");
    // An idle instance returns its lease, so one more is spent each time that the page has missed it.
    let (mut spent, mut leased) = (second.count_allowed("ada", 24), 26);
    eventually("both figures are shown", || {
        let row = page.text("#budgets tbody tr");
        if row.contains(&format!(" {spent} of 1,000 ")) && !row.contains("leased") {
            (spent, leased) = (spent + second.count_allowed("ada", 1), 49);
        }
        row.contains(&format!(" {spent} of 1,000 {leased} more leased, not spent"))
    });
}

#[test]
#[ignore = "needs Chromium; scripts/test --all installs it"]
fn a_budget_shows_its_countries_and_is_tripped_raised_and_restored() {
    let redis = RedisServer::start();
    let [first, second] = start_pair(&StarterProject::run_tidegate_init("sms").edited_policy(&[]), &redis);
    let send = |instance: &TidegateProcess, phone: &str| {
        instance.verdict_in("sms", &json!({ "path": "/sms/send", "phone": phone, "ip": "198.51.100.7" }))
    };
    assert_eq!([send(&first, "13800138000"), send(&second, "+85251234567")], ["allow", "allow"]);
    let page = open_console(&first, "now");
    page.await_text("#budgets tr", "budget 500/day 0.645 of 500 phone.country=HK 0.6 phone.country=CN 0.045");
    page.await_text("#budgets tr", "0.6 of 100 at the highest phone.country=HK 0.6");

    page.point_at_button("sms-spend", "Trip");
    page.click_mouse(2);
    page.await_text("#confirm", "Trip sms / sms-spend (budget 500/day)?");
    assert_eq!(first.run_admin_as_json("budgets")["budgets"][3]["ceiling"], 500);
    page.click("#confirm-submit");
    page.await_text("#budgets tr", "0.645 of 0 Tripped; the policy has 500");
    assert_eq!(send(&first, "13900139000"), "reject");
    page.assert_readable("now-tripped");

    page.click_button("sms-spend", "Raise");
    page.type_in("#confirm input", "800");
    page.click("#confirm-submit");
    page.await_text("#notice", "is now 800.");
    page.await_text("#budgets tr", "0.645 of 800 Raised");
    assert_eq!(send(&first, "13900139000"), "allow");

    page.click_button("sms-spend", "Raise");
    page.type_in("#confirm input", "50");
    page.click("#confirm-submit");
    page.await_text("#confirm-error", "must be above 800");
    page.click("#confirm-cancel");

    page.click_button("sms-spend", "Restore");
    page.click("#confirm-submit");
    page.await_text("#budgets tr", "0.69 of 500");
}
