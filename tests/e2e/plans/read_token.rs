//! Tests `TIDEGATE_ADMIN_READ_TOKEN`.

use std::fs;

use serde_json::Value;
use tidegate_testkit::{
    e2e::{
        http::RequestBuilder,
        tidegate::{TidegateProcess, tidegate_command},
    },
    process::repository_root,
};

use super::credits::prepaid_policy;

const CHANGING_ROUTES: [&str; 7] =
    ["/v1/override", "/v1/credit", "/v1/block", "/v1/unblock", "/v1/budget", "/v1/reset", "/v1/lift"];

fn start(admin_token: &str) -> TidegateProcess {
    TidegateProcess::start(&prepaid_policy(""), |command| {
        command.env("TIDEGATE_ADMIN_TOKEN", admin_token).env("TIDEGATE_ADMIN_READ_TOKEN", "reader\n")
    })
}

fn call(instance: &TidegateProcess, method: &str, path: &str, token: Option<&str>) -> RequestBuilder {
    let request = RequestBuilder::new(instance.admin_port, method, path).host("localhost").body("{}");
    token.into_iter().fold(request, |request, token| request.header("authorization", format!("Bearer {token}")))
}

#[test]
fn the_read_token_opens_every_route_but_those_that_change_something() {
    let instance = start("writer");
    let description = fs::read_to_string(repository_root().join("docs/openapi.yaml")).unwrap();
    let description: Value = serde_saphyr::from_str(&description).unwrap();
    let mut tried = 0;
    for (path, operations) in description["paths"].as_object().unwrap() {
        for (method, _) in operations.as_object().unwrap().iter().filter(|(_, it)| it["tags"][0] == "Admin") {
            let status = |token| call(&instance, &method.to_uppercase(), path, token).status();
            let as_reader = if CHANGING_ROUTES.contains(&&**path) { 403 } else { status(Some("writer")) };
            assert_eq!([Some("reader"), Some("other"), None].map(status), [as_reader, 401, 401], "{method} {path}");
            assert!(![401, 403].contains(&status(Some("writer"))), "{method} {path}");
            tried += 1;
        }
    }
    assert!(tried >= 18, "{tried}");
    let may_change = |token| call(&instance, "GET", "/v1/status", Some(token)).send().json()["may_change"].clone();
    assert_eq!(["reader", "writer"].map(may_change), [false, true]);
}

#[test]
fn the_commands_send_the_read_token_only_if_they_have_no_other() {
    let instance = start("writer");
    let run = |admin_token: &str, arguments: &str| {
        let mut command = tidegate_command();
        command.args(arguments.split(' ')).env("TIDEGATE_ADMIN", format!("127.0.0.1:{}", instance.admin_port));
        let output = command.env("TIDEGATE_ADMIN_TOKEN", admin_token).env("TIDEGATE_ADMIN_READ_TOKEN", "reader");
        output.output().map(|output| String::from_utf8([output.stdout, output.stderr].concat()).unwrap()).unwrap()
    };
    let credit = "credit quickstart r user=ada --add 1 --id A";
    assert_eq!(run("", credit), "this token only reads, so nothing was changed; a change needs TIDEGATE_ADMIN_TOKEN\n");
    assert_eq!(run("", "history"), "Found no change.\n");
    assert!(run("writer", credit).starts_with("Credit A added 1"));
}

#[test]
fn with_only_a_read_token_changes_stay_with_local_callers() {
    let instance = start("");
    let may_change = |request: RequestBuilder| request.send().json()["may_change"].as_bool();
    let local = |token| call(&instance, "GET", "/v1/status", token);
    let forwarded = |token| local(token).header("x-forwarded-for", "192.0.2.1");
    let tokens = [None, Some("reader"), Some("other")];
    assert_eq!(tokens.map(local).map(may_change), [Some(true), Some(false), None]);
    assert_eq!(tokens.map(forwarded).map(may_change), [None, Some(false), None]);
    assert_eq!(call(&instance, "GET", "/", None).header("x-forwarded-for", "192.0.2.1").status(), 200);
}

#[test]
fn an_instance_does_not_start_with_equal_tokens() {
    let mut serve = tidegate_command();
    serve.args(["serve", "--config", "missing.yaml"]).env("TIDEGATE_ADMIN_TOKEN", "same");
    let output = serve.env("TIDEGATE_ADMIN_READ_TOKEN", " same").output().unwrap();
    assert!(String::from_utf8(output.stderr).unwrap().contains("TIDEGATE_ADMIN_READ_TOKEN equals"));
}
