//! Starts a private Redis server, replica or sentinel for one test.

use std::{fs, process::Command};

use redis::FromRedisValue;
use tempfile::TempDir;

use crate::process::{ChildProcess, eventually, free_port, tool_command};

pub struct RedisServer {
    pub process: ChildProcess,
    pub port: u16,
    folder: TempDir,
}

impl RedisServer {
    /// `scripts/test --all` installs Redis 8 and Valkey under these names.
    pub const ALTERNATIVE_SERVER_BINARIES: [&str; 2] = ["redis-server-8", "valkey-server"];

    pub fn start() -> Self {
        Self::start_with(&[])
    }

    pub fn start_with(options: &[&str]) -> Self {
        Self::start_program("redis-server", options)
    }

    pub fn start_program(program: &str, options: &[&str]) -> Self {
        let (port, folder) = (free_port(), TempDir::new().unwrap());
        Self {
            process: ChildProcess::start(&mut redis_server_command(program, port, &folder, options), port),
            port,
            folder,
        }
    }

    /// Starts a replica, and returns once the replica has all of the primary's data.
    pub fn replica_of(primary: &Self) -> Self {
        let replica = Self::start_with(&["--replicaof", "127.0.0.1", &primary.port.to_string()]);
        replica.await_info_containing("master_link_status:up");
        replica
    }

    /// Starts a sentinel that monitors `primary` as `main` with a quorum of one. Returns once the sentinel has found a
    /// replica.
    pub fn sentinel_of(primary: &Self) -> Self {
        let (port, folder) = (free_port(), TempDir::new().unwrap());
        let config = format!(
            "bind 127.0.0.1\nport {port}\nsentinel monitor main 127.0.0.1 {} 1\n\
             sentinel down-after-milliseconds main 1500\nsentinel failover-timeout main 3000\n",
            primary.port
        );
        fs::write(folder.path().join("sentinel.conf"), config).unwrap();
        let process = ChildProcess::start(
            tool_command("redis-server").args(["sentinel.conf", "--sentinel"]).current_dir(&folder),
            port,
        );
        let sentinel = Self { process, port, folder };
        sentinel.await_info_containing("slaves=1");
        sentinel
    }

    /// Restarts the server on the same port, with no data.
    pub fn restart(&mut self) {
        self.process.restart(&mut redis_server_command("redis-server", self.port, &self.folder, &[]), self.port);
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn connect(&self) -> redis::Connection {
        redis::Client::open(self.url()).unwrap().get_connection().unwrap()
    }

    pub fn query<T: FromRedisValue>(&self, command: &[&str]) -> T {
        redis::Cmd::new().arg(command).query(&mut self.connect()).unwrap()
    }

    #[track_caller]
    pub fn await_info_containing(&self, expected: &str) {
        // A sentinel closes every connection to a server whose role it changes.
        let info = || redis::cmd("INFO").query::<String>(&mut redis::Client::open(self.url())?.get_connection()?);
        eventually(expected, || info().is_ok_and(|info| info.contains(expected)));
    }

    /// Returns the sorted keys, except for the keys that instances use to coordinate with each other.
    pub fn keys(&self) -> Vec<String> {
        let mut keys: Vec<String> = self.query(&["KEYS", "*"]);
        keys.retain(|key| !["#secret", "#events", "#fleet", "#counters:"].iter().any(|marker| key.contains(marker)));
        keys.sort();
        keys
    }
}

fn redis_server_command(program: &str, port: u16, folder: &TempDir, options: &[&str]) -> Command {
    let mut command = tool_command(program);
    command.args(["--bind", "127.0.0.1", "--port", &port.to_string(), "--save", "", "--repl-diskless-sync-delay", "0"]);
    command.args(options).current_dir(folder);
    command
}
