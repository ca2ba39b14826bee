//! Tests the console with no mouse.

use tidegate_testkit::{
    e2e::{
        browser::{Browser, ENTER, ESCAPE, TAB},
        tidegate::TidegateProcess,
    },
    process::eventually,
};

use super::{LOGIN_POLICY, get_banned, open_console, try_login};

fn focused_name(page: &Browser) -> String {
    page.evaluate("document.activeElement.ariaLabel ?? document.activeElement.innerText").as_str().unwrap().into()
}

#[track_caller]
fn tab_to(page: &Browser, name: &str) {
    eventually(&format!("Tab reaches {name}"), || {
        page.press(TAB);
        focused_name(page).starts_with(name)
    });
}

#[test]
#[ignore = "needs Chromium; scripts/test --all installs it"]
fn a_customer_is_found_freed_and_blocked_by_keyboard() {
    let instance = TidegateProcess::on_memory(LOGIN_POLICY);
    get_banned(&instance, "bob", "198.51.100.7");
    let page = open_console(&instance, "now");
    tab_to(&page, "Find a customer");
    page.press(&format!("login=bob{ENTER}"));
    page.await_text("#customer-verdict", "Refused");

    tab_to(&page, "Lift the ban");
    let aimed_at = focused_name(&page);
    get_banned(&instance, "bob", "192.0.2.1");
    page.await_text("#record-table", "192.0.2.1");
    assert_eq!(focused_name(&page), aimed_at);
    page.press(ENTER);
    page.await_text("#record-table tr.gone", "198.51.100.7");
    assert_eq!(["198.51.100.7", "192.0.2.1"].map(|ip| try_login(&instance, "bob", ip)), ["allow", "ban"]);

    tab_to(&page, "Block…");
    page.press(ENTER);
    page.await_text("#confirm", "Block this client?");
    page.press(ESCAPE);
    assert!(page.text("#confirm").is_empty() && focused_name(&page).starts_with("Block…"));
    page.press(ENTER);
    tab_to(&page, "Cancel");
    page.press(&format!("{TAB}{ENTER}"));
    page.await_text("#notice", "Blocked login=b***");
    assert_eq!(try_login(&instance, "bob", "203.0.113.9"), "block");
}
