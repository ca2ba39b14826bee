//! Tests `tidegate test`, the cases that ship with the examples and starters, and folders that hold cases and policies.

use std::fs;

use tempfile::TempDir;
use tidegate_testkit::{
    e2e::tidegate::{TidegateProcess, run_tidegate_cli},
    process::repository_root,
};

const POLICY: &str = "
domain: login
attributes: { login: { type: email } }
rules:
  - { name: guesses, key: [login, ip], limits: [{ sliding: 5/day, action: ban, for: 30m, reset_on: 2xx }] }
";

const CASES: &str = "policy: login.yaml
cases:
  - name: the sixth guess is banned
    steps:
      - { request: { method: POST, path: /login, login: ada, ip: 192.0.2.1 }, times: 5, outcome: 401, expect: allow }
      - { request: { method: POST, path: /login, login: ada, ip: 192.0.2.1 }, expect: ban }
      - { wait: 31m }
      - { request: { method: POST, path: /login, login: ada, ip: 192.0.2.1 }, expect: allow }
";

/// Returns a folder whose subfolder `guard` holds `login.yaml` and `guesses.yaml`.
fn folder_with(policy: &str, cases: &str) -> TempDir {
    let folder = TempDir::new().unwrap();
    fs::create_dir(folder.path().join("guard")).unwrap();
    fs::write(folder.path().join("guard/login.yaml"), policy).unwrap();
    fs::write(folder.path().join("guard/guesses.yaml"), cases).unwrap();
    folder
}

#[test]
fn cases_are_found_in_files_and_folders_and_name_their_policy_from_there() {
    let folder = folder_with(&POLICY.replace("5/day", "5/15m"), CASES);
    for path in ["guard", "guard/guesses.yaml"] {
        let result = run_tidegate_cli(folder.path(), &["test", path]);
        assert_eq!(result, (0, "guard/guesses.yaml: ok: 1 case passed\n".into()));
    }
    for (path, error) in [(".", "no cases were found"), ("guard/login.yaml", "holds no cases"), ("x", "cannot read")] {
        let (code, output) = run_tidegate_cli(folder.path(), &["test", "guard", path]);
        assert!(code == 1 && output.contains(error), "{output}");
    }
    fs::remove_file(folder.path().join("guard/login.yaml")).unwrap();
    let (code, output) = run_tidegate_cli(folder.path(), &["test", "guard"]);
    assert!(
        code == 1 && output.contains("guesses.yaml:1:9: error: guard/login.yaml is not a valid policy"),
        "{output}"
    );
}

#[test]
fn a_failure_shows_its_line_its_repeat_and_the_counters_that_the_request_found() {
    let folder = folder_with(POLICY, &CASES.replace("times: 5, outcome: 401, expect: allow", "times: 9, expect: ban"));
    let (code, output) = run_tidegate_cli(folder.path(), &["test", "guard"]);
    let opening = "guard/guesses.yaml:3: failed: the sixth guess is banned\n\
        guard/guesses.yaml:5: repeat 1 of 9, at Mon 2029-01-01 12:00:00 UTC: expected verdict ban, got allow\n";
    assert!(code == 1 && output.starts_with(opening) && output.ends_with("1 of 1 case failed\n"), "{output}");
    let counter = output.lines().find(|line| line.contains("sliding 5/day")).unwrap();
    assert_eq!(counter.split_whitespace().rev().take(2).collect::<Vec<_>>(), ["5", "0"], "{output}");
}

#[test]
fn serve_and_validate_skip_cases_but_need_a_policy() {
    let folder = folder_with(POLICY, CASES);
    let guard = folder.path().join("guard");
    fs::write(guard.join("half-written.yaml"), "cases:\n  - { name").unwrap();
    let result = run_tidegate_cli(&guard, &["validate", "."]);
    assert_eq!(result, (0, "./login.yaml: ok: domain login, 1 rule, 1 limit\n".into()));
    let tidegate = TidegateProcess::start_in(TempDir::new().unwrap(), |command| command.env("TIDEGATE_CONFIG", &guard));
    assert_eq!(tidegate.process.output().matches("policy loaded").count(), 1);
    for command in [&["validate", "guesses.yaml"][..], &["serve", "--config", "guesses.yaml"]] {
        let (code, output) = run_tidegate_cli(&guard, command);
        assert!(code == 1 && output.contains("no policy was given"), "{output}");
    }
}

#[test]
fn every_example_has_cases_that_pass() {
    let (code, output) = run_tidegate_cli(repository_root(), &["test", "examples"]);
    assert_eq!(code, 0, "{output}");
    for file in fs::read_dir(repository_root().join("examples")).unwrap() {
        let name = file.unwrap().file_name().into_string().unwrap();
        let example = name.split('.').next().unwrap();
        assert!(output.contains(&format!("examples/{example}.cases.yaml: ok: ")), "{name} has no cases");
    }
}

#[test]
fn every_starter_passes_its_cases_by_the_command_that_init_prints() {
    let mut starters =
        ["api", "plans", "llm", "sms", "codes", "login --app rails --path /session"].map(String::from).to_vec();
    for app in ["", "--app django", "--app rails", "--app laravel", "--app spring", "--app api"] {
        let options = ["", "--path /*/登录.php --field user[e-mail]", "--path / --field 1"];
        starters.extend(options.map(|options| format!("login {app} {options}")));
    }
    for starter in starters {
        let folder = TempDir::new().unwrap();
        let init: Vec<_> = ["init"].into_iter().chain(starter.split_whitespace()).collect();
        let (_, output) = run_tidegate_cli(folder.path(), &init);
        let (command, _) = output.split_once("`tidegate test ").unwrap().1.split_once('`').unwrap();
        let (code, output) = run_tidegate_cli(folder.path(), &["test", command]);
        assert!(code == 0 && output.contains(" cases passed"), "{starter}: {output}");
        assert_eq!(run_tidegate_cli(folder.path(), &["validate", "."]).0, 0);
    }
}
