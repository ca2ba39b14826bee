//! Tests the list of bans.

use serde_json::json;
use tidegate_testkit::{e2e::tidegate::TidegateProcess, process::eventually, redis::RedisServer};

use super::{open_console, search, start_pair};
use crate::admin_commands::TEST_POLICY_YAML;

const ROWS: &str = "#ban-list tbody tr";

fn ban(instance: &TidegateProcess, user: &str) {
    assert_eq!(instance.count_allowed(user, 3), 2);
}

fn banned_keys(instance: &TidegateProcess) -> Vec<String> {
    let bans = instance.run_admin_as_json("bans")["bans"].take();
    bans.as_array().unwrap().iter().map(|ban| ban["key"].as_str().unwrap().into()).collect()
}

#[test]
#[ignore = "needs Chromium; scripts/test --all installs it"]
fn bans_appear_while_the_page_is_open_and_a_double_click_lifts_one() {
    let redis = RedisServer::start();
    let [first, second] = start_pair(TEST_POLICY_YAML, &redis);
    let page = open_console(&first, "bans");
    page.await_text("#ban-list", "None.");
    for user in ["ada", "bob", "eve"] {
        ban(&second, user);
    }
    page.await_text("#ban-count", "(3)");
    page.click("#ban-order [value=client]");

    page.point_at_button("user=ada", "Lift");
    page.click_mouse(2);
    page.await_text("#notice", "Lifted the ban on user=ada (quickstart / user).");
    page.await_text("#ban-list tr.gone", "user=ada");
    // A slow second click finds the same row under the pointer.
    page.click_mouse(1);
    page.click("#refresh-bans");
    eventually("the row leaves with the pointer", || page.texts(ROWS).len() == 2);
    assert_eq!(banned_keys(&first), ["user=bob", "user=eve"]);
    page.assert_readable("bans-lifted");
}

#[test]
#[ignore = "needs Chromium; scripts/test --all installs it"]
fn lifting_a_ban_that_is_gone_leaves_a_note_and_the_table() {
    let instance = TidegateProcess::on_memory(TEST_POLICY_YAML);
    for user in ["ada", "bob"] {
        ban(&instance, user);
    }
    let page = open_console(&instance, "bans");
    page.await_text("#ban-count", "(2)");

    // The handler is kept, because a refresh may remove its button once somebody else has lifted the ban.
    page.evaluate(
        "(async () => {
            const { bans } = await (await fetch('v1/bans')).json();
            const click = document.querySelector('[aria-label^=Lift][aria-label*=\"user=ada\"]').onclick;
            await fetch('v1/lift', { method: 'POST', body: JSON.stringify({ id: bans.find(({ key }) => key === 'user=ada').id }) });
            click({ detail: 1 });
        })()",
    );
    page.await_text("#notice", "the ban on user=ada (quickstart / user) is already gone");
    page.await_text("#ban-count", "(1)");
    page.await_text(ROWS, "user=bob");
}

#[test]
#[ignore = "needs Chromium; scripts/test --all installs it"]
fn many_bans_have_a_filter_an_order_and_pages() {
    let redis = RedisServer::start();
    let instance = TidegateProcess::on_redis(TEST_POLICY_YAML, &redis);
    (1..=260).for_each(|number| ban(&instance, &format!("u{number}")));
    instance.run_admin_as_json("block quickstart ip=203.0.113.0/24");
    let page = open_console(&instance, "bans");
    page.await_text("#ban-list .pager", "1–50 of 261");
    assert!(page.texts(ROWS)[0].starts_with("ip=203.0.113.0/24 block quickstart by an operator never"));
    page.assert_readable("bans-many");

    page.click("#ban-order [value=client]");
    (0..5).for_each(|_| page.click("#ban-list .pager button:last-child"));
    page.await_text("#ban-list .pager", "251–261 of 261");
    let clients = || page.texts("#ban-list tbody td:first-child");
    assert_eq!(clients(), (250..=260).map(|number| format!("user=u{number}")).collect::<Vec<_>>());

    page.type_in("#ban-filter", "U26");
    assert_eq!(clients(), ["user=u26", "user=u260"]);
}

#[test]
#[ignore = "needs Chromium; scripts/test --all installs it"]
fn a_clients_markup_stays_text_and_the_page_loads_nothing_from_elsewhere() {
    const MARKUP: &str = "<img/src=x>";
    let instance = TidegateProcess::on_memory(TEST_POLICY_YAML);
    ban(&instance, MARKUP);
    let page = open_console(&instance, "now");
    page.await_text("#most-refused", MARKUP);
    search(&page, MARKUP);
    page.await_text("#record-table", MARKUP);
    page.click("nav [href='#bans']");
    page.click_button(MARKUP, "Lift");
    page.await_text("#notice", MARKUP);

    let foreign = "performance.getEntriesByType('resource').filter(({ name }) => !name.startsWith(location.origin))";
    assert_eq!(page.evaluate("document.images.length"), 0);
    assert_eq!([page.evaluate(foreign), page.console_errors()], [json!([]), json!([])]);
}
