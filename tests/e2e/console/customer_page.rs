//! Tests a customer's plan, limits and windows, and the forms that override and top up.

use serde_json::{Value, json};
use tidegate_testkit::{
    e2e::{
        browser::{Browser, ENTER},
        http,
        tidegate::TidegateProcess,
    },
    flaky_window_guards::WINDOWS_MAY_END_COMMENT,
    process::eventually,
    redis::RedisServer,
};

use super::{open_console, search, sign_in, start_pair};

const POLICY: &str = "
domain: api
attributes: { customer: {}, plan: {} }
rules:
  - name: quota
    key: [customer]
    limits:
      - { fixed: { by: plan, values: { free: 3, pro: 1000, top: unlimited }, default: 2, per: 10y }, retain: 90d }
      - sliding: { by: plan, values: { pro: 500 }, default: 50, per: hour }
  - { name: prepaid, when: { path: /report }, key: [customer], limits: [{ balance: 0, cost: 0.25 }] }
";
const MARKUP: &str = "<img src=x onerror=alert(1)>";

/// Returns how many of the requests pass.
fn send(instance: &TidegateProcess, attributes: &Value, requests: usize) -> usize {
    (0..requests).filter(|_| instance.verdict_in("api", attributes) == "allow").count()
}

fn read_customer(instance: &TidegateProcess, attributes: &Value) -> http::HttpMessage {
    let body = json!({ "domain": "api", "attributes": attributes });
    http::post(instance.admin_port, "/v1/customer", body.to_string()).host("localhost").send()
}

fn balance_of(instance: &TidegateProcess, customer: &str) -> Value {
    read_customer(instance, &json!({ "customer": customer })).json()["limits"][2]["remaining"].take()
}

/// Fills in the open dialog, and confirms it with a double click.
fn confirm(page: &Browser, fields: &[(&str, &str)]) {
    for (name, text) in fields {
        page.type_in(&format!("#confirm [name={name}]"), text);
    }
    page.evaluate("[1, 2].forEach(() => document.querySelector('#confirm-submit').click())");
}

#[test]
fn the_route_gives_each_limit_under_the_recorded_plan_and_names_bad_input() {
    let redis = RedisServer::start();
    for instance in [TidegateProcess::on_memory(POLICY), TidegateProcess::on_redis(POLICY, &redis)] {
        let summary = || {
            let found = read_customer(&instance, &json!({ "customer": "acme" })).json();
            let limits = found["limits"].as_array().unwrap().iter();
            let amounts: Vec<_> = limits.map(|it| json!([it["used"], it["capacity"], it["remaining"]])).collect();
            json!([found["stored"], found["plans"][0]["known"], found["plans"][0]["name"], amounts])
        };
        assert_eq!(summary(), json!([false, false, null, [[0, 2, 2], [0, 50, 50], [0, 0, 0]]]));
        instance.run_admin_as_json("credit api prepaid customer=acme --add=-1.5 --id a");
        assert_eq!(summary(), json!([true, false, null, [[0, 2, 2], [0, 50, 50], [1.5, 0, -1.5]]]));
        for (plan, name, first, second) in [
            ("unlisted", json!(null), json!([1, 2, 1]), json!([1, 50, 49])),
            ("pro", json!("pro"), json!([2, 1000, 998]), json!([2, 500, 498])),
            ("top", json!("top"), json!([3, null, null]), json!([3, 50, 47])),
        ] {
            assert_eq!(send(&instance, &json!({ "customer": "acme", "plan": plan }), 1), 1);
            assert_eq!(summary(), json!([true, true, name, [first, second, [1.5, 0, -1.5]]]));
        }
        for (attributes, message) in [(json!({}), "at least one"), (json!({ "costumer": "acme" }), "`costumer`")] {
            let response = read_customer(&instance, &attributes);
            assert!(response.status() == 400 && response.body_text().contains(message), "{}", response.body_text());
        }
    }
}

#[test]
#[ignore = "needs Chromium; scripts/test --all installs it"]
fn a_refused_customer_gets_an_override_and_loses_it_again() {
    let redis = RedisServer::start();
    let [first, second] = start_pair(POLICY, &redis);
    let acme = json!({ "customer": "acme", "plan": "free" });
    assert_eq!(send(&second, &acme, 4), 3);
    let page = open_console(&first, "now");
    page.click_button("customer=acme", "Look up");
    page.await_text("#customer-plans", "The plan of customer=acme in api is free.");
    page.await_text("#record-table tr", "fixed 3/10y (free) customer=acme 3 of 3 reject");
    assert_eq!(page.texts("#record-table tbody tr").len(), 3, "each limit has one row");

    page.click_button("fixed 3/10y", "Override");
    confirm(&page, &[("to", "plenty")]);
    page.await_text("#confirm-error", "plenty");
    page.assert_readable("override-dialog");
    confirm(&page, &[("to", "5"), ("for", "7d"), ("reason", MARKUP)]);
    page.await_text("#notice", "for customer=acme to 5, for 7 d.");
    let row = page.await_text("#record-table tr", "Override: 5 in place of 3, ends in ");
    assert!(row.contains("3 of 5") && row.contains(MARKUP), "{row}");
    page.await_text("#changes tr", MARKUP);
    eventually("the other instance applies it", || send(&second, &acme, 1) == 1);
    assert_eq!(send(&second, &acme, 2), 1);
    page.assert_readable("customer-override");

    page.click_button("fixed 5/10y", "Override");
    confirm(&page, &[("to", "unlimited")]);
    page.await_text("#record-table tr", "5 of unlimited");
    page.await_text("#record-table tr", "Override: unlimited in place of 3, until cleared");
    page.click_button("5 of unlimited", "Clear override");
    confirm(&page, &[("reason", "trial over")]);
    page.await_text("#record-table tr", "5 of 3 reject");
    page.await_text("#changes tr", "trial over");
    assert_eq!((page.texts("#changes tbody tr").len(), send(&first, &acme, 1)), (3, 0));
    assert_eq!(page.evaluate("[location.search + location.hash, document.images.length]"), json!(["#customer", 0]));
}

#[test]
#[ignore = "needs Chromium; scripts/test --all installs it"]
fn a_new_customer_is_topped_up_once_even_if_the_answer_is_lost() {
    let instance = TidegateProcess::on_memory(POLICY);
    let page = open_console(&instance, "now");
    search(&page, "acme");
    page.await_text("#customer-plans", "is not known: no counter has recorded it");
    page.await_text("#customer-verdict", "the balance of api / prepaid is empty.");
    page.assert_readable("customer-new");
    page.click_button("prepaid", "Top up");
    page.await_text("#confirm", "check the spelling");
    confirm(&page, &[("add", "ten")]);
    page.await_text("#confirm-error", "ten");

    page.evaluate(
        "void (window.fetch = ((send) => (url, options) => send(url, options).then((answer) => \
         url.endsWith('credit') ? Promise.reject() : answer))(fetch))",
    );
    confirm(&page, &[("add", "10"), ("reason", "welcome")]);
    page.await_text("#confirm-error", "may or may not have been made");
    page.evaluate("location.reload()");
    search(&page, "customer=acme");
    page.click_button("10 left", "Top up");
    page.await_text("#confirm", "was sent, but not confirmed");
    page.assert_readable("top-up-dialog");
    confirm(&page, &[]);
    page.await_text("#notice", "was already credited, so nothing more was changed. The balance is 10.");
    page.await_text("#customer-verdict", "None of these refuses the customer now.");

    assert_eq!(send(&instance, &json!({ "customer": "acme", "path": "/report" }), 1), 1);
    page.click_button("9.75 left", "Top up");
    confirm(&page, &[("add", "-12"), ("credit-id", "refund-7")]);
    page.await_text("#notice", "Took 12 from api / prepaid for customer=acme. The balance is -2.25.");
    page.await_text("#customer-verdict", "Refused by api / prepaid, until the balance is topped up.");
    page.click_button("-2.25 left", "Top up");
    confirm(&page, &[("add", "5"), ("credit-id", "refund-7")]);
    page.await_text("#confirm-error", "has already added -12");
    assert_eq!(balance_of(&instance, "acme"), -2.25);
}

#[test]
#[ignore = "needs Chromium; scripts/test --all installs it"]
fn ended_windows_are_plotted_and_give_the_plan() {
    let instance = TidegateProcess::on_memory(&(WINDOWS_MAY_END_COMMENT.to_owned() + &POLICY.replace("10y", "1s")));
    let acme = json!({ "customer": "acme" });
    for (plan, requests) in [("free", 2), ("free", 3), ("pro", 9), ("pro", 14)] {
        assert_eq!(send(&instance, &json!({ "customer": "acme", "plan": plan }), requests), requests);
        eventually("the window ends", || read_customer(&instance, &acme).json()["limits"][0]["used"] == 0);
    }
    let windows = read_customer(&instance, &acme).json()["limits"][0]["windows"].take();
    let windows = windows.as_array().unwrap();
    assert_eq!(windows.iter().map(|window| window["used"].as_u64().unwrap()).sum::<u64>(), 28);

    let page = open_console(&instance, "now");
    search(&page, "acme");
    page.await_text("#customer-plans", "is pro.");
    page.await_text("#record-table tr", "(pro) customer=acme 0 of 1,000");
    page.await_text("#windows li", "pro, open 0 of 1,000");
    assert!(page.await_text("#windows li", "free").ends_with(" of 3"));
    assert_eq!(page.evaluate("document.querySelectorAll('#windows path').length"), windows.len());
    assert!(!page.text("#record-table").contains("(default)"));
    page.assert_readable("customer-windows");
    search(&page, "ip=198.51.100.0/24");
    page.await_text("#customer-verdict", "Nothing is stored");
    assert_eq!(page.text("#windows, #changes, #customer-plans li"), "");
}

#[test]
#[ignore = "needs Chromium; scripts/test --all installs it"]
fn a_customer_who_is_listed_by_digest_is_topped_up_without_the_private_value() {
    let redis = RedisServer::start();
    let instance = TidegateProcess::on_redis(&POLICY.replace("customer: {}", "customer: { type: secret }"), &redis);
    let report = json!({ "customer": "sk-live-0123456789", "path": "/report" });
    assert_eq!(send(&instance, &report, 1), 0);
    let page = open_console(&instance, "now");
    page.click_button("prepaid", "Look up");
    page.click_button("0 left", "Top up");
    confirm(&page, &[("add", "0.5"), ("credit-id", "order-1")]);
    page.await_text("#changes tr", "order-1");
    assert_eq!(balance_of(&instance, "sk-live-0123456789"), 0.5);

    search(&page, "sk-live-0123456789");
    page.click_button("fixed 2/10y", "Override");
    confirm(&page, &[("to", "1")]);
    page.await_text("#record-table tr", "0 of 1");
    eventually("both changes are listed", || page.texts("#changes tbody tr").len() == 2);
    assert_eq!(send(&instance, &report, 2), 1);
    let kept = page.evaluate("location.href + JSON.stringify(sessionStorage) + document.body.innerText");
    assert!(!kept.to_string().contains("0123456789"), "{kept}");
    assert_eq!(read_customer(&instance, &json!({ "customer": "***#0123abcd" })).status(), 400);
}

#[test]
#[ignore = "needs Chromium; scripts/test --all installs it"]
fn a_value_that_may_be_private_reaches_the_store_as_a_name_only_on_request() {
    let instance = TidegateProcess::on_memory(&POLICY.replace("plan: {}", "plan: {}, token: { type: secret }"));
    let page = open_console(&instance, "now");
    search(&page, "a,b=c");
    page.await_text("#reading-table tr", "customer=****");
    assert_eq!(page.text("#record-table tbody tr"), "");
    page.click_button("customer=****", "Look up");
    page.click_button("0 left", "Top up");
    confirm(&page, &[("add", "1")]);
    page.await_text("#record-table tr", "1 left");
    assert_eq!(balance_of(&instance, "a,b=c"), 1);
}

#[test]
#[ignore = "needs Chromium; scripts/test --all installs it"]
fn the_token_that_only_reads_sees_the_page_with_every_change_disabled() {
    let instance =
        TidegateProcess::start(&format!("{POLICY}  - {{ name: all, limits: [{{ budget: 9/day }}] }}"), |it| {
            it.env("TIDEGATE_ADMIN_TOKEN", "changes").env("TIDEGATE_ADMIN_READ_TOKEN", "reads")
        });
    assert_eq!(send(&instance, &json!({ "customer": "acme" }), 1), 1);
    let page = open_console(&instance, "now");
    sign_in(&page, "reads");
    page.await_text("#read-only", "This token only reads");
    let await_disabled = |expected: &[&str]| {
        eventually(&format!("{expected:?} are disabled"), || {
            page.texts("main [title][aria-disabled=true]") == expected
        });
    };
    await_disabled(&["Raise…", "Trip…"]);
    page.click("#budgets .link");
    await_disabled(&["Override…", "Clear", "Override…", "Top up…", "Block…"]);
    page.click_button("prepaid", "Top up");
    assert_eq!(page.text("#confirm"), "");
    page.assert_readable("customer-read-only");
    page.click("nav [href='#bans']");
    await_disabled(&["Block a client…"]);

    page.click("#read-only button");
    sign_in(&page, "changes");
    page.await_text("#ban-list", "None.");
    eventually("the domains are read", || page.evaluate("document.querySelector('#explain-domain').length") == 1);
    page.click("#new-block");
    page.type_in("#confirm [name=client]", "customer=acme");
    page.type_in("#confirm [name=reason]", &format!("unpaid{ENTER}"));
    page.await_text("#ban-list tr", "customer=acme");
    page.click("#ban-list .link");
    page.await_text("#changes tr", "unpaid");
    assert_eq!(page.text("#read-only"), "");
}

#[test]
#[ignore = "needs Chromium; scripts/test --all installs it"]
fn an_unused_limit_is_plotted_under_the_customers_plan_and_no_balance_is_invented() {
    let instance = TidegateProcess::on_memory(
        "
domain: api
attributes: { customer: {}, plan: {}, apikey: { type: secret } }
rules:
  - { name: calls, key: customer, limits: [{ fixed: { by: plan, values: { pro: 50 }, default: 5, per: 10y } }] }
  - name: exports
    when: { path: /export }
    key: customer
    limits: [{ fixed: { by: plan, values: { pro: 70 }, default: 7, per: 10y }, retain: 90d }]
  - { name: prepaid, key: apikey, limits: [{ balance: 5 }] }
",
    );
    assert_eq!(send(&instance, &json!({ "customer": "acme", "plan": "pro" }), 1), 1);
    let page = open_console(&instance, "now");
    search(&page, "acme");
    page.await_text("#windows li", "0 of 70");
    let rows = page.texts("#record-table tbody tr");
    assert!(rows.len() == 2 && rows.iter().all(|row| row.contains("customer=acme")), "{rows:?}");
}
