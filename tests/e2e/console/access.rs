//! Tests signing in to the console.

use tidegate_testkit::e2e::tidegate::TidegateProcess;

use super::{LOGIN_POLICY, open_console, sign_in};

fn start_with_token(token: &str) -> TidegateProcess {
    TidegateProcess::start(LOGIN_POLICY, |command| command.env("TIDEGATE_ADMIN_TOKEN", token))
}

#[test]
#[ignore = "needs Chromium; scripts/test --all installs it"]
fn a_wrong_token_is_called_wrong_and_the_right_one_then_works() {
    let instance = start_with_token("s3-cret");
    let page = open_console(&instance, "now");
    sign_in(&page, "guess");
    assert_eq!(page.await_text("#sign-in-error", "Wrong token"), "Wrong token.");
    sign_in(&page, "s3–cret");
    page.await_text("#sign-in-error", "Wrong token. It has the character “–”");
    page.assert_readable("wrong-token");
    sign_in(&page, " s3-cret ");
    page.await_text("#health", "Counting in memory");
    assert_eq!(page.text("#warning, #sign-in"), "");
}

#[test]
#[ignore = "needs Chromium; scripts/test --all installs it"]
fn a_token_may_have_any_character() {
    let instance = start_with_token("密码–1");
    let page = open_console(&instance, "now");
    sign_in(&page, "密码–1");
    page.await_text("#health", "Counting in memory");
}
