//! `TIDEGATE_SECRET`, and the variables that a policy names.

use std::fs;

use crate::{
    rig::{
        per_user,
        stack::example,
        tidegate::{self, Tidegate},
    },
    support::redis::Redis,
};

#[test]
fn a_missing_secret_and_different_secrets_are_told_of() {
    let (redis, policy) = (Redis::start(), per_user("{ sliding: 1/hour }").replace("header: x-user-id", "type: email"));
    let with_secret = |secret: &str| {
        Tidegate::start(&policy, |command| {
            command.args(["--store", &redis.url(), "--store-timeout", "30s"]).env("TIDEGATE_SECRET", secret)
        })
    };
    let [first, second] = ["a long enough secret", "a long enough secret\n"].map(with_secret);
    assert_eq!([first.check_user("ada").status(), second.check_user("ada").status()], [200, 429]);
    second.await_metric("tidegate_secret_mismatch", 0);
    assert_eq!(second.log_lines("TIDEGATE_SECRET"), [""; 0]);

    let without = with_secret("");
    assert_eq!(without.log_lines("TIDEGATE_SECRET is not set").len(), 1);
    without.await_metric("tidegate_secret_mismatch", 1);
    assert!(without.log_lines("different TIDEGATE_SECRET")[0].contains("ERROR"));
    assert_eq!(with_secret("s3cret").log_lines("short enough to guess").len(), 1);
}

#[test]
fn serve_needs_the_variables_that_validate_does_not() {
    let folder = tempfile::TempDir::new().unwrap();
    fs::write(folder.path().join("sms.yaml"), example("sms", &[])).unwrap();
    let run = |arguments: &[&str]| tidegate::command().current_dir(&folder).args(arguments).output().unwrap();
    assert!(run(&["validate", "sms.yaml"]).status.success());
    let served = run(&["serve", "--config", "sms.yaml"]);
    assert!(String::from_utf8(served.stderr).unwrap().contains(": error: the variable TURNSTILE_SECRET is not set"));
}
