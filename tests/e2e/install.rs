//! What a newcomer starts from: `init`, completions and the policy's schema.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    rig::{schema::Schemas, tidegate::run},
    support::process::{repository, tool},
};

#[test]
fn each_starter_is_valid_for_tidegate_and_both_proxies_and_overwrites_nothing() {
    for starter in ["api", "sms", "login"] {
        let folder = TempDir::new().unwrap();
        assert_eq!(run(folder.path(), &["init", starter]).0, 0);
        assert_eq!(run(folder.path(), &["validate", "policy.yaml"]).0, 0);
        let (mut envoy, mut nginx) = (tool("envoy"), tool("nginx"));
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
        assert!(run(folder.path(), &["init", starter]).1.contains("nothing was written"));
        assert_eq!(fs::read_to_string(folder.path().join("policy.yaml")).unwrap(), "mine");
    }
}

#[test]
fn completions_know_the_commands() {
    for shell in ["bash", "zsh", "fish"] {
        let (code, script) = run(repository(), &["completions", shell]);
        assert!(code == 0 && script.contains("replay") && script.contains("store-timeout"), "{shell}");
    }
}

fn policy_schema() -> Value {
    serde_json::from_str(&run(repository(), &["schema"]).1).unwrap()
}

#[test]
fn the_schema_takes_the_examples_and_refuses_slips() {
    let schemas = Schemas::of(policy_schema());
    for example in fs::read_dir(repository().join("examples")).unwrap().flatten() {
        let policy = serde_saphyr::from_str(&fs::read_to_string(example.path()).unwrap()).unwrap();
        assert_eq!(schemas.check("", &policy), Ok(()), "{example:?}");
    }
    for rule in
        [json!({ "name": "r", "limts": [] }), json!({ "name": "r", "limits": [{ "fixed": "1/s", "action": "bann" }] })]
    {
        assert!(schemas.check("", &json!({ "domain": "d", "rules": [rule] })).is_err());
    }
}

/// The parser lists its keys when it meets one that is like none of them.
#[test]
fn the_schema_has_the_parsers_keys() {
    let (schema, folder) = (policy_schema(), TempDir::new().unwrap());
    for (place, text) in [
        ("", "STRANGE"),
        ("/properties/client_ip", "client_ip: { STRANGE }"),
        ("/properties/attributes/additionalProperties", "attributes: { a: { STRANGE } }"),
        ("/properties/challenge", "challenge: { STRANGE }"),
        ("/properties/alerts", "alerts: { STRANGE }"),
        ("/properties/providers/additionalProperties", "codes: { a: {} }\nproviders: { a: { STRANGE } }"),
        ("/properties/codes/additionalProperties", "codes: { a: { STRANGE } }"),
        ("/definitions/rule", "rules: [{ STRANGE }]"),
        ("/definitions/limit", "rules: [{ name: r, limits: [{ STRANGE }] }]"),
    ] {
        fs::write(folder.path().join("p.yaml"), format!("domain: d\n{}\n", text.replace("STRANGE", "qqqqqqqqqq: 1")))
            .unwrap();
        let (_, output) = run(folder.path(), &["validate", "p.yaml"]);
        let listed = output.lines().find_map(|line| line.split_once("use one of ")).unwrap().1;
        let mut known: Vec<_> = listed.split(", ").map(|key| key.trim_matches('`')).collect();
        let mut described: Vec<_> = schema.pointer(place).unwrap()["properties"].as_object().unwrap().keys().collect();
        known.sort_unstable();
        described.sort_unstable();
        assert_eq!(described, known, "{text}");
    }
}
