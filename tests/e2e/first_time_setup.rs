//! Tests what a new user starts with: `tidegate init`, shell completions and the policy's JSON Schema.

use std::{env, fs, os::unix::fs::PermissionsExt, path::Path, process::Command};

use serde_json::{Value, json};
use tempfile::TempDir;
use tidegate_testkit::{
    e2e::{json_schema::JsonSchemaDocument, tidegate::run_tidegate_cli},
    process::{ChildProcess, free_port, repository_root, tool_command},
    redis::RedisServer,
};

#[test]
fn each_starter_is_valid_for_tidegate_and_both_proxies_and_overwrites_nothing() {
    for starter in ["api", "sms", "login"] {
        let folder = TempDir::new().unwrap();
        assert_eq!(run_tidegate_cli(folder.path(), &["init", starter]).0, 0);
        assert_eq!(run_tidegate_cli(folder.path(), &["validate", "policy.yaml"]).0, 0);
        let (mut envoy, mut nginx) = (tool_command("envoy"), tool_command("nginx"));
        envoy.args(["--mode", "validate", "-c", &format!("envoy/{starter}.yaml")]);
        nginx
            .args(["-t", "-e", "stderr", "-g", "error_log stderr;", "-p"])
            .arg(folder.path())
            .args(["-c", &format!("nginx/{starter}.conf")]);
        for mut check in [envoy, nginx] {
            let output = check.current_dir(&folder).output().unwrap();
            assert!(output.status.success(), "{output:?}");
        }

        fs::write(folder.path().join("policy.yaml"), "mine").unwrap();
        assert!(run_tidegate_cli(folder.path(), &["init", starter]).1.contains("nothing was written"));
        assert_eq!(fs::read_to_string(folder.path().join("policy.yaml")).unwrap(), "mine");
    }
}

#[test]
fn init_makes_a_private_secret_that_git_ignores_and_keeps_one_that_is_there() {
    let folders = [(); 2].map(|()| TempDir::new().unwrap());
    let [first, second] = folders.each_ref().map(|folder| {
        run_tidegate_cli(folder.path(), &["init"]);
        let path = folder.path().join(".tidegate/secret");
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
        hex::decode(fs::read_to_string(path).unwrap().trim()).unwrap()
    });
    assert!(first.len() == 32 && first != second);
    let git = |arguments: &[&str]| {
        tool_command("git").env_clear().args(arguments).current_dir(&folders[0]).output().unwrap().stdout
    };
    git(&["init"]);
    let untracked = String::from_utf8(git(&["status", "--short", "--untracked-files=all"])).unwrap();
    assert!(untracked.contains("policy.yaml") && !untracked.contains(".tidegate"), "{untracked}");

    let folder = TempDir::new().unwrap();
    let path = folder.path().join(".tidegate/secret");
    fs::create_dir(path.parent().unwrap()).and_then(|()| fs::write(&path, "mine")).unwrap();
    assert!(run_tidegate_cli(folder.path(), &["init"]).1.contains("Kept the secret"));
    assert_eq!(fs::read_to_string(path).unwrap(), "mine");
}

#[test]
fn the_steps_that_init_prints_serve_each_starter_on_redis() {
    let programs = Path::new(env!("CARGO_BIN_EXE_tidegate")).parent().unwrap().display();
    for starter in ["api", "sms", "login", "codes"] {
        let (folder, redis, admin) = (TempDir::new().unwrap(), RedisServer::start(), free_port());
        let (_, output) = run_tidegate_cli(folder.path(), &["init", starter, "--dir", "ada's shop"]);
        // `exec` replaces the shell with the server, so that the test kills the server and not only the shell.
        let steps = output.split_once("To start:").unwrap().1.replace("tidegate serve", "exec env tidegate serve");
        let mut shell = Command::new("/bin/sh");
        shell.args(["-ec", &steps]).current_dir(&folder).env_clear();
        shell.env("PATH", format!("{programs}:{}", env::var("PATH").unwrap()));
        shell.envs(["TIDEGATE_GRPC", "TIDEGATE_HTTP", "TIDEGATE_SYSLOG"].map(|name| (name, "127.0.0.1:0")));
        shell.envs([("TIDEGATE_ADMIN", format!("127.0.0.1:{admin}")), ("TIDEGATE_STORE", redis.url())]);
        let log = ChildProcess::start(&mut shell, admin).output();
        assert!(!log.contains("TIDEGATE_SECRET"), "{log}");
        assert_eq!(folder.path().join("ada's shop/.tidegate/record.db").exists(), starter == "codes");
    }
}

#[test]
fn shell_completions_include_commands_and_flags() {
    for shell in ["bash", "zsh", "fish"] {
        let (code, script) = run_tidegate_cli(repository_root(), &["completions", shell]);
        assert!(code == 0 && script.contains("replay") && script.contains("store-timeout"), "{shell}");
    }
}

fn policy_schema() -> Value {
    serde_json::from_str(&run_tidegate_cli(repository_root(), &["schema"]).1).unwrap()
}

#[test]
fn the_schema_accepts_the_examples_and_rejects_typos() {
    let schemas = JsonSchemaDocument::new(policy_schema());
    let files = fs::read_dir(repository_root().join("examples")).unwrap().flatten();
    for example in files.filter(|file| !file.file_name().to_string_lossy().ends_with(".cases.yaml")) {
        let policy = serde_saphyr::from_str(&fs::read_to_string(example.path()).unwrap()).unwrap();
        assert_eq!(schemas.validate_against("", &policy), Ok(()), "{example:?}");
    }
    for rule in
        [json!({ "name": "r", "limts": [] }), json!({ "name": "r", "limits": [{ "fixed": "1/s", "action": "bann" }] })]
    {
        assert!(schemas.validate_against("", &json!({ "domain": "d", "rules": [rule] })).is_err());
    }
}

/// The test learns the parser's keys from the error for an unknown key, which lists every valid key.
#[test]
fn the_schema_has_the_parsers_keys() {
    let (schema, folder) = (policy_schema(), TempDir::new().unwrap());
    for (pointer, text) in [
        ("", "STRANGE"),
        ("/properties/client_ip", "client_ip: { STRANGE }"),
        ("/properties/attributes/additionalProperties", "attributes: { a: { STRANGE } }"),
        ("/properties/challenge", "challenge: { STRANGE }"),
        ("/definitions/webhook", "alerts: { STRANGE }"),
        ("/properties/providers/additionalProperties", "codes: { a: {} }\nproviders: { a: { STRANGE } }"),
        ("/properties/codes/additionalProperties", "codes: { a: { STRANGE } }"),
        ("/definitions/rule", "rules: [{ STRANGE }]"),
        ("/definitions/limit", "rules: [{ name: r, limits: [{ STRANGE }] }]"),
    ] {
        fs::write(folder.path().join("p.yaml"), format!("domain: d\n{}\n", text.replace("STRANGE", "qqqqqqqqqq: 1")))
            .unwrap();
        let (_, output) = run_tidegate_cli(folder.path(), &["validate", "p.yaml"]);
        let listed = output.lines().find_map(|line| line.split_once("use one of ")).unwrap().1;
        let mut known: Vec<_> = listed.split(", ").map(|key| key.trim_matches('`')).collect();
        let mut described: Vec<_> =
            schema.pointer(pointer).unwrap()["properties"].as_object().unwrap().keys().collect();
        known.sort_unstable();
        described.sort_unstable();
        assert_eq!(described, known, "{text}");
    }
}
