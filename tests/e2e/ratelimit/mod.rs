//! Tests Tidegate as a drop-in replacement for envoyproxy/ratelimit.

mod compatible_metric_names;
mod descriptor_config_loading;
mod descriptor_responses;
mod docker_entrypoint;
mod explain_and_inspect;
mod redis_keys;
mod xds;

use std::{fs, os::unix::process::CommandExt, path::PathBuf, process::Command};

use envoy_types::pb::envoy::{
    extensions::common::ratelimit::v3::{RateLimitDescriptor, rate_limit_descriptor::RateLimitOverride},
    service::ratelimit::v3::{RateLimitResponse, rate_limit_response::Code},
};
use tempfile::TempDir;
use tidegate_testkit::{
    e2e::{
        grpc::{GrpcClient, SHOULD_RATE_LIMIT_PATH, parse_descriptor, rate_limit_request},
        http, tidegate,
    },
    flaky_window_guards::assert_no_flaky_windows,
    process::{ChildProcess, eventually, free_port},
    redis::RedisServer,
};
use tonic::{Request, Status};

const YEAR_SECONDS: u64 = 365 * 86_400;

struct RatelimitCompatProcess {
    process: ChildProcess,
    grpc_port: u16,
    http_port: u16,
    debug_port: u16,
    prometheus_port: u16,
    runtime_root: TempDir,
}

/// Builds a descriptor config for the shipped Envoy config's domain. `N/year` is expanded to a limit of N a year.
fn descriptor_config_yaml(descriptors: &str) -> String {
    let limit = |word: &str| match word.strip_suffix("/year") {
        Some(amount) => format!("unit: year, requests_per_unit: {amount}"),
        None => word.into(),
    };
    let lines = descriptors.lines().map(|line| line.trim().split(' ').map(limit).collect::<Vec<_>>().join(" "));
    format!("domain: quickstart\ndescriptors:\n{}\n", lines.collect::<Vec<_>>().join("\n"))
}

fn descriptor_with_limit_override(entries: &str, requests_per_unit: u32, unit: i32) -> RateLimitDescriptor {
    RateLimitDescriptor { limit: Some(RateLimitOverride { requests_per_unit, unit }), ..parse_descriptor(entries) }
}

/// Formats the overall code, then each status's code and remaining amount. `+` means OK, and `-` means over the limit.
fn summarize_response(response: &RateLimitResponse) -> String {
    let sign = |code| if code == Code::Ok { '+' } else { '-' };
    let statuses = response.statuses.iter().map(|status| format!(" {}{}", sign(status.code()), status.limit_remaining));
    format!("{}:{}", sign(response.overall_code()), statuses.collect::<Vec<_>>().concat())
}

impl RatelimitCompatProcess {
    fn start(descriptors: &str, redis: &RedisServer, variables: &[(&str, &str)]) -> Self {
        let instance = Self::start_without_waiting(
            &descriptor_config_yaml(descriptors),
            &format!("127.0.0.1:{}", redis.port),
            variables,
        );
        instance.await_health(200);
        instance
    }

    fn start_without_waiting(file: &str, redis: &str, variables: &[(&str, &str)]) -> Self {
        Self::start_with_command(Self::base_command(), file, redis, variables)
    }

    fn start_with_command(mut command: Command, file: &str, redis: &str, variables: &[(&str, &str)]) -> Self {
        let (root, [grpc, http, debug, prometheus]) = (TempDir::new().unwrap(), [(); 4].map(|()| free_port()));
        fs::create_dir_all(root.path().join("ratelimit/config")).unwrap();
        fs::write(root.path().join("ratelimit/config/tree"), file).unwrap();
        assert_no_flaky_windows(&root.path().join("ratelimit/config"));
        command.envs(
            [("GRPC_PORT", grpc), ("PORT", http), ("DEBUG_PORT", debug)].map(|(name, port)| (name, port.to_string())),
        );
        command.env("PROMETHEUS_ADDR", format!("127.0.0.1:{prometheus}")).env("RUNTIME_ROOT", root.path());
        command.env("REDIS_URL", redis).envs(variables.iter().copied());
        Self {
            process: ChildProcess::start(&mut command, http),
            grpc_port: grpc,
            http_port: http,
            debug_port: debug,
            prometheus_port: prometheus,
            runtime_root: root,
        }
    }

    /// Returns a command that runs the binary under the name `ratelimit`, which selects the compatible mode.
    fn base_command() -> Command {
        let mut command = tidegate::tidegate_command();
        command.arg0("/bin/ratelimit").envs(["HOST", "GRPC_HOST", "DEBUG_HOST"].map(|name| (name, "127.0.0.1")));
        command.envs([("RUNTIME_SUBDIRECTORY", "ratelimit"), ("REDIS_SOCKET_TYPE", "tcp"), ("USE_PROMETHEUS", "true")]);
        command
    }

    fn config_folder(&self) -> PathBuf {
        self.runtime_root.path().join("ratelimit/config")
    }

    #[track_caller]
    fn await_health(&self, status: u16) {
        eventually("the health check agrees", || http::get(self.http_port, "/healthcheck").status() == status);
    }

    fn loaded_config_dump(&self) -> String {
        http::get(self.debug_port, "/rlconfig").send().body_text().into()
    }

    fn metrics(&self) -> String {
        http::get(self.prometheus_port, "/metrics").send().body_text().into()
    }

    fn should_rate_limit(&self, descriptors: Vec<RateLimitDescriptor>) -> Result<RateLimitResponse, Status> {
        GrpcClient::connect(self.grpc_port).call(SHOULD_RATE_LIMIT_PATH, Request::new(rate_limit_request(descriptors)))
    }

    /// Sends comma-separated descriptors, and returns the [`summarize_response`] of the response.
    fn check_and_summarize(&self, descriptors: &str) -> String {
        summarize_response(&self.should_rate_limit(descriptors.split(", ").map(parse_descriptor).collect()).unwrap())
    }
}
