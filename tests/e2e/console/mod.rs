//! Tests the console in a real browser. Each state that a test reaches is also checked on a phone and on a desktop.

mod access;
mod ban_list;
mod budgets;
mod customer_page;
mod customer_search;
mod fleet;
mod keyboard;
mod messages;
mod stale_figures;

use serde_json::json;
use tidegate_testkit::{
    e2e::{
        browser::{Browser, ENTER},
        tidegate::TidegateProcess,
    },
    process::eventually,
    redis::RedisServer,
};

/// Bans an account at one address on its third attempt.
const LOGIN_POLICY: &str = "
domain: login
attributes: { login: { body: username, type: email } }
rules:
  - name: attempts
    when: { method: POST, path: /login }
    key: [login, ip]
    limits: [{ sliding: 2/hour, action: ban, for: [1h, 24h] }]
  - name: target
    when: { method: POST, path: /login }
    key: [login]
    limits: [{ sliding: 1/hour, action: tag }]
";

fn start_pair(policy: &str, redis: &RedisServer) -> [TidegateProcess; 2] {
    [(); 2].map(|()| TidegateProcess::on_redis(policy, redis))
}

fn open_console(instance: &TidegateProcess, view: &str) -> Browser {
    Browser::open(&format!("http://127.0.0.1:{}/#{view}", instance.admin_port))
}

fn sign_in(page: &Browser, token: &str) {
    page.await_text("#sign-in", "Admin token");
    page.type_in("#token", &format!("{token}{ENTER}"));
}

fn search(page: &Browser, query: &str) {
    page.type_in("#query", &format!("{query}{ENTER}"));
}

/// Fills in the explain form, whose first domain is chosen. `attributes` are separated by `;`.
fn explain(page: &Browser, attributes: &str) {
    page.click("nav [href='#customer']");
    eventually("a domain is listed", || !page.text("#explain-domain").is_empty());
    page.type_in("#attributes", &attributes.replace(';', "\n"));
    page.click("#explain button");
}

fn try_login(instance: &TidegateProcess, login: &str, ip: &str) -> String {
    instance.verdict_in("login", &json!({ "method": "POST", "path": "/login", "login": login, "ip": ip }))
}

fn get_banned(instance: &TidegateProcess, login: &str, ip: &str) {
    assert_eq!([(); 3].map(|()| try_login(instance, login, ip)), ["allow", "allow", "ban"]);
}
