//! Envoy and NGINX, running the shipped configs with only their addresses changed.

use std::{fs, os::unix::fs::symlink, process::Command};

use tempfile::TempDir;

use super::{
    app::App,
    http::{self, Call},
    tidegate::Tidegate,
};
use crate::support::process::{Process, free_port, repository, tool};

pub const ENVOY_RLS: &str = "envoy/ratelimit.yaml";
pub const ENVOY_AUTHZ: &str = "envoy/ext-authz.yaml";
pub const NGINX: &str = "nginx/nginx.conf";

pub struct Proxy {
    pub process: Process,
    pub port: u16,
    pub folder: TempDir,
}

impl Proxy {
    pub fn start(config: &str, tidegate: &Tidegate, app: &App) -> Self {
        Self::edited(config, tidegate, app, &[])
    }

    /// Makes the changes that an operator would, each of which must apply.
    pub fn edited(config: &str, tidegate: &Tidegate, app: &App, edits: &[(&str, &str)]) -> Self {
        let mut text = fs::read_to_string(repository().join(config)).unwrap();
        for (old, new) in edits {
            assert!(text.contains(old), "{config} has no `{old}`");
            text = text.replace(old, new);
        }
        let (port, folder) = (free_port(), TempDir::new().unwrap());
        let ports = [("10000", port), ("9000", app.port), ("8080", tidegate.http), ("8081", tidegate.grpc)];
        let readdress = |word: &str| {
            let number = word.trim_end_matches(|letter: char| !letter.is_ascii_digit());
            let known = ports.iter().find(|(shipped, _)| *shipped == number);
            known.map_or_else(|| word.into(), |(_, port)| format!("{port}{}", &word[number.len()..]))
        };
        let text: String = text.split_inclusive(|letter: char| !letter.is_ascii_digit()).map(readdress).collect();

        let mut command = if config.starts_with("nginx/") { nginx(&folder, &text) } else { envoy(&folder, &text) };
        Self { process: Process::start(&mut command, port), port, folder }
    }

    pub fn get(&self, target: &str) -> Call {
        http::get(self.port, target)
    }
}

fn envoy(folder: &TempDir, config: &str) -> Command {
    let file = folder.path().join("envoy.yaml");
    fs::write(&file, config).unwrap();
    let mut command = tool("envoy");
    command.args(["--concurrency", "1", "--disable-hot-restart", "--log-level", "warn", "-c"]).arg(file);
    command
}

fn nginx(folder: &TempDir, config: &str) -> Command {
    let file = folder.path().join("nginx.conf");
    fs::write(&file, config).unwrap();
    symlink(repository().join("nginx/tidegate"), folder.path().join("tidegate")).unwrap();
    let mut command = tool("nginx");
    command.args(["-e", "stderr", "-g", "daemon off; master_process off; error_log stderr warn;"]);
    command.arg("-p").arg(folder.path()).arg("-c").arg(file);
    command
}
