//! Starts `tidegate serve` for a test, and calls its APIs.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    thread,
};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{
    captcha,
    certificates::TestCertificates,
    http::{self, HttpMessage},
};
use crate::{
    flaky_window_guards::assert_no_flaky_windows,
    process::{ChildProcess, eventually, free_port},
    redis::RedisServer,
};

pub const TEST_TIDEGATE_SECRET: &str = "a secret that is long enough for Redis";

/// Returns a command for the binary with an empty environment, so that the developer's settings have no effect.
pub fn tidegate_command() -> Command {
    let mut command = Command::new(
        std::env::var_os("CARGO_BIN_EXE_tidegate").expect("Cargo names the binary for tests and benchmarks"),
    );
    command.env_clear();
    command
}

/// Runs the binary in `folder`, and returns its exit code and its standard output followed by its standard error.
pub fn run_tidegate_cli(folder: &Path, arguments: &[&str]) -> (i32, String) {
    let output = tidegate_command().current_dir(folder).args(arguments).output().unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

pub struct TidegateProcess {
    pub process: ChildProcess,
    pub grpc_port: u16,
    pub http_port: u16,
    pub admin_port: u16,
    pub syslog_port: u16,
    folder: TempDir,
    tidegate_command: Command,
}

/// Panics if a policy that the test wrote after startup has a limit window that could end in the middle of a test.
impl Drop for TidegateProcess {
    fn drop(&mut self) {
        if !thread::panicking() {
            assert_no_flaky_windows(self.folder());
        }
    }
}

impl TidegateProcess {
    pub fn on_memory(policy: &str) -> Self {
        Self::start(policy, |command| command)
    }

    pub fn on_redis(policy: &str, redis: &RedisServer) -> Self {
        Self::on_store(policy, &redis.url())
    }

    /// Starts an instance with a long store timeout, so that a busy machine is not mistaken for an outage.
    pub fn on_store(policy: &str, url: &str) -> Self {
        Self::start_with_cli_flags(policy, &["--store", url, "--store-timeout", "30s"])
    }

    /// Works like [`Self::on_store`], but the admin port needs TLS and `token`.
    pub fn with_admin_tls(policy: &str, url: &str, certificates: &TestCertificates, token: &str) -> Self {
        Self::start(policy, |command| {
            command.args(["--store", url, "--store-timeout", "30s", "--admin-tls"]);
            command.args(["--tls-cert", &certificates.certificate_path, "--tls-key", &certificates.private_key_path]);
            command.env("TIDEGATE_ADMIN_TOKEN", token)
        })
    }

    pub fn start_with_cli_flags(policy: &str, flags: &[&str]) -> Self {
        Self::start(policy, |command| command.args(flags))
    }

    pub fn start(policy: &str, configure: impl FnOnce(&mut Command) -> &mut Command) -> Self {
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join("policy.yaml"), policy).unwrap();
        Self::start_in(folder, configure)
    }

    /// Starts an instance that serves the policies in `folder`.
    pub fn start_in(folder: TempDir, configure: impl FnOnce(&mut Command) -> &mut Command) -> Self {
        assert_no_flaky_windows(folder.path());
        let [grpc, http, admin, syslog] = [(); 4].map(|()| free_port());
        let mut command = tidegate_command();
        command.arg("serve").env("TIDEGATE_CONFIG", folder.path()).env("TURNSTILE_SECRET", captcha::CAPTCHA_SECRET);
        command.env("TIDEGATE_SECRET", TEST_TIDEGATE_SECRET);
        for (flag, port) in [("--grpc", grpc), ("--http", http), ("--admin", admin), ("--syslog", syslog)] {
            command.args([flag, &format!("127.0.0.1:{port}")]);
        }
        let process = ChildProcess::start(configure(&mut command), admin);
        // The tests' own HTTP client has no TLS.
        if !command.get_args().any(|argument| argument == "--admin-tls") {
            assert_eq!(http::get(admin, "/readyz").status(), 200);
        }
        Self {
            process,
            grpc_port: grpc,
            http_port: http,
            admin_port: admin,
            syslog_port: syslog,
            folder,
            tidegate_command: command,
        }
    }

    /// Stops the instance with SIGTERM, and starts it again on the same ports.
    pub fn restart(&mut self) {
        self.process.signal("TERM");
        assert!(self.process.wait_and_check_success());
        self.kill_and_restart();
    }

    /// Kills the instance if it still runs, and starts it again on the same ports.
    pub fn kill_and_restart(&mut self) {
        self.process.restart(&mut self.tidegate_command, self.admin_port);
    }

    /// Replaces the policy file, and waits until the instance has loaded the new policy.
    pub fn reload(&self, policy: &str) {
        const RELOAD_SUCCESS_METRIC: &str = "tidegate_reloads_total{result=\"success\"}";
        let before = self.metric(RELOAD_SUCCESS_METRIC).unwrap();
        fs::write(self.folder().join(".new"), policy).unwrap();
        fs::rename(self.folder().join(".new"), self.policy_file()).unwrap();
        assert_no_flaky_windows(self.folder());
        self.await_metric(RELOAD_SUCCESS_METRIC, before + 1);
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn policy_file(&self) -> PathBuf {
        self.folder().join("policy.yaml")
    }

    pub fn post_check(&self, request: &Value) -> HttpMessage {
        http::post(self.http_port, "/v1/check", request.to_string()).send()
    }

    pub fn check_limits_for_user(&self, user: &str) -> HttpMessage {
        self.post_check(&json!({ "domain": "quickstart", "attributes": { "user": user } }))
    }

    /// Sends `tries` requests for this user, and returns how many were allowed.
    pub fn count_allowed(&self, user: &str, tries: usize) -> usize {
        (0..tries).filter(|_| self.check_limits_for_user(user).status() == 200).count()
    }

    /// Returns the verdict on a request to the domain `quickstart`.
    pub fn verdict(&self, attributes: &Value) -> String {
        self.verdict_in("quickstart", attributes)
    }

    pub fn verdict_in(&self, domain: &str, attributes: &Value) -> String {
        let response = self.post_check(&json!({ "domain": domain, "attributes": attributes })).json();
        response["decision"].as_str().unwrap().into()
    }

    /// Runs an admin command against this instance, and returns the exit code and the output.
    pub fn run_admin(&self, arguments: &[&str]) -> (i32, String) {
        run_tidegate_cli(self.folder(), &[arguments, &["--admin", &format!("127.0.0.1:{}", self.admin_port)]].concat())
    }

    /// Runs a space-separated admin command with `--json`, and returns the parsed output. Panics if the command fails.
    #[track_caller]
    pub fn run_admin_as_json(&self, arguments: &str) -> Value {
        let (code, output) = self.run_admin(&arguments.split(' ').chain(["--json"]).collect::<Vec<_>>());
        assert_eq!(code, 0, "{arguments}: {output}");
        serde_json::from_str(&output).unwrap()
    }

    pub fn metrics(&self) -> String {
        http::get(self.admin_port, "/metrics").send().body_text().into()
    }

    /// Returns the integer value of a series, which is named with its labels as `/metrics` prints it.
    pub fn metric(&self, series: &str) -> Option<u64> {
        self.metrics().lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
    }

    /// Returns the sum of the `tidegate_outcomes_total` series whose line in `/metrics` contains `result`.
    pub fn reported_outcome_count(&self, result: &str) -> usize {
        let metrics = self.metrics();
        let series =
            metrics.lines().filter(|line| line.starts_with("tidegate_outcomes_total") && line.contains(result));
        series.map(|line| line.rsplit(' ').next().unwrap().parse::<usize>().unwrap()).sum()
    }

    /// Returns how much quota is left in the first limit of a policy whose one rule counts all clients together.
    pub fn remaining_quota(&self) -> u64 {
        let requests = ["quickstart", "tcp"].map(|domain| json!({ "domain": domain, "dry_run": true }));
        requests.iter().find_map(|request| self.post_check(request).json()["limits"][0]["remaining"].as_u64()).unwrap()
    }

    #[track_caller]
    pub fn await_metric(&self, series: &str, value: u64) {
        eventually(&format!("{series} is {value}"), || self.metric(series) == Some(value));
    }

    pub fn log_lines_containing(&self, text: &str) -> Vec<String> {
        self.process.output().lines().filter(|line| line.contains(text)).map(String::from).collect()
    }
}
