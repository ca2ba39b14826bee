//! Tests what `inspect`, `lift`, `reset` and `bans` print.

use std::{fmt::Write, process::Command};

use tidegate_testkit::e2e::{certificates::TestCertificates, tidegate::tidegate_command};

use super::*;

#[track_caller]
fn lines(instance: &TidegateProcess, arguments: &str) -> Vec<String> {
    let (code, output) = instance.run_admin(&arguments.split(' ').collect::<Vec<_>>());
    assert_eq!(code, 0, "{arguments}: {output}");
    output.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
}

#[test]
fn inspect_finds_a_logins_bans_at_every_address_with_or_without_a_domain() {
    on_every_store(LOGIN_POLICY, |instance| {
        ban(instance, "bob", OFFICE);
        ban(instance, "bob", "203.0.113.9");
        await_labels(instance, 2);
        for client in ["login=bob", "Bob", "quickstart login=bob", "quickstart bob"] {
            let lines = lines(instance, &format!("inspect {client}"));
            assert_eq!(lines.len(), 6, "{lines:?}");
            for (line, ip) in lines[1..].iter().zip([OFFICE, "203.0.113.9"]) {
                assert!(
                    line.starts_with(&format!("quickstart ban pair sliding 1/hour, ban ip={ip},login=b***#")),
                    "{line}"
                );
            }
            assert!(lines[3].contains(" 1 of 1 tag ") && lines[5].ends_with("tidegate lift ID"), "{lines:?}");
            assert_eq!(lines[4], "The effect depends on the request's ip.");
        }
        let json = instance.run_admin_as_json("inspect quickstart login=bob");
        assert_eq!([&json["counters"][0]["rule"], &json["incomplete"][0]["rule"]], ["account", "pair"]);
        assert_eq!(columns(&json["records"], &["kind"]), json!([["ban"], ["ban"], ["counter"]]));
        assert!(lines(instance, "bans")[1].contains(",login=b***#"));
        assert_eq!(lines(instance, "inspect Bearer c2VjcmV0MQ==")[0], "Found no counter, ban, block or code lock.");
    });
}

#[test]
fn an_id_can_be_pasted_into_a_shell() {
    let instance = TidegateProcess::on_memory(LOGIN_POLICY);
    instance.verdict(&json!({ "path": "/page", "user": "o'neil & $HOME (*);", "ip": OFFICE }));
    ban(&instance, "bob", OFFICE);
    for line in &lines(&instance, "inspect 198.51.100.7")[1..3] {
        let id = line.rsplit(' ').next().unwrap();
        let script = format!("\"$0\" lift {id} --admin 127.0.0.1:{}", instance.admin_port);
        let output = Command::new("sh").args(["-c", &script, env!("CARGO_BIN_EXE_tidegate")]).output().unwrap();
        assert_eq!(String::from_utf8(output.stdout).unwrap(), format!("Lifted {id}\n"));
        let (code, output) = instance.run_admin(&["lift", id]);
        assert!(code == 1 && output.contains("was lifted already"), "{output}");
    }
    assert_eq!(search(&instance, OFFICE)["records"], json!([]));
}

#[test]
fn on_five_thousand_rules_inspect_and_reset_print_only_what_concerns_the_client() {
    let mut policy = String::from("domain: quickstart\nattributes: { user: {} }\nrules:\n");
    for number in 0..5000 {
        let key = ["user", "user", "user, ip", ""][number % 4];
        let key = if key.is_empty() { String::new() } else { format!("key: [{key}],") };
        writeln!(policy, "- {{ name: r{number}, when: {{ path: /{number} }}, {key} limits: [{{ fixed: 5/10y }}] }}")
            .unwrap();
    }
    let redis = RedisServer::start();
    let instance = TidegateProcess::on_redis(&policy, &redis);
    for path in ["/4000", "/4002", "/4003"] {
        assert_eq!(instance.verdict(&json!({ "path": path, "user": "ada", "ip": OFFICE })), "allow");
    }
    for client in ["quickstart user=ada", "ada"] {
        let lines = lines(&instance, &format!("inspect {client}"));
        assert!(lines.len() == 4 && lines[1].contains("r4000") && lines[2].contains("r4002"), "{lines:?}");
    }
    assert_eq!(lines(&instance, "inspect quickstart")[2..], ["Empty, and not shown: 1249"]);
    let reset = lines(&instance, "reset quickstart user=ada");
    assert!(reset[0] == "Cleared, from:" && reset[2].starts_with("r4000 "), "{reset:?}");
    assert_eq!(reset[3..], ["Left out: r2 and 1249 more, whose key is ip, user"]);
}

#[test]
fn the_commands_work_on_a_cluster_through_admin_tls_with_a_token() {
    let (cluster, certificates) = (RedisCluster::start(3, false), TestCertificates::generate());
    // This instance has no TLS, so the test's own client can reach it to set the ban.
    let plain = TidegateProcess::on_store(LOGIN_POLICY, &cluster.url());
    let secure = TidegateProcess::with_admin_tls(LOGIN_POLICY, &cluster.url(), &certificates, "s3cret");
    let port = secure.admin_port;

    let run = |token: &str, arguments: &str| {
        let mut command = tidegate_command();
        command.args(arguments.split(' ')).args(["--json", "--admin", &format!("https://127.0.0.1:{port}")]);
        command.env("SSL_CERT_FILE", &certificates.ca_certificate_path).env("TIDEGATE_ADMIN_TOKEN", token);
        let output = command.output().unwrap();
        serde_json::from_slice::<Value>(&output.stdout).map_err(|_| String::from_utf8(output.stderr).unwrap())
    };
    let admin = |arguments: &str| run("s3cret", arguments).unwrap();
    ban(&plain, "bob", OFFICE);
    let row = await_labels(&plain, 1)[0].take();
    eventually("the instance has found the cluster", || run("s3cret", "bans").is_ok());
    assert!(run("wrong", "inspect login=bob").unwrap_err().contains("TIDEGATE_ADMIN_TOKEN"));

    assert_eq!(admin("bans")["bans"][0]["label"], row["label"]);
    for client in ["bob", "login=bob", "quickstart login=bob"] {
        assert_eq!(admin(&format!("inspect {client}"))["records"][0]["id"], row["id"]);
    }
    assert_eq!(admin("explain quickstart login=bob")["decision"], "ban");
    admin(&format!("lift {}", row["id"].as_str().unwrap()));
    eventually("Bob is let in", || log_in(&plain, "bob", OFFICE) == "allow");
    admin("block quickstart login=bob");
    assert_eq!(admin("inspect bob")["records"][0]["kind"], "block");
    admin("unblock quickstart login=bob");
    admin("reset quickstart login=bob ip=198.51.100.7");
    assert_eq!(admin("inspect bob")["records"], json!([]));
    assert_eq!(admin("budgets")["budgets"], json!([]));
    assert_eq!(admin("dead-letters")["dead_letters"], json!([]));
}
