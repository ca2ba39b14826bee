//! Tests the conditions that depend on other files or on a log's clock.

mod geoip;
mod lists;
mod replayed;

use std::fs;

use tempfile::TempDir;
use tidegate_testkit::e2e::tidegate::{TidegateProcess, run_tidegate_cli};

fn folder_with(policy: &str, files: &[(&str, &[u8])]) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (name, content) in files.iter().chain([&("policy.yaml", format!("domain: quickstart\n{policy}").as_bytes())]) {
        fs::write(folder.path().join(name), content).unwrap();
    }
    folder
}

fn start_with(policy: &str, files: &[(&str, &[u8])]) -> TidegateProcess {
    TidegateProcess::start_in(folder_with(policy, files), |command| command)
}

/// Replaces a file in one step, and waits for the reload that has this result.
fn replace_file(instance: &TidegateProcess, name: &str, content: &[u8], result: &str) {
    let series = format!("tidegate_reloads_total{{result=\"{result}\"}}");
    let before = instance.metric(&series).unwrap();
    fs::write(instance.folder().join(".new"), content).unwrap();
    fs::rename(instance.folder().join(".new"), instance.folder().join(name)).unwrap();
    instance.await_metric(&series, before + 1);
}

fn validate(policy: &str, files: &[(&str, &[u8])]) -> (i32, String) {
    run_tidegate_cli(folder_with(policy, files).path(), &["validate", "policy.yaml"])
}
