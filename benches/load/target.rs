//! A server under load, and what it uses of the machine.

use std::{
    env,
    net::{Ipv4Addr, SocketAddr},
    process::Command,
};

use procfs::{
    net::TcpState,
    process::{self, FDTarget},
};

use crate::support::{
    process::{Process, free_port, repository},
    redis::Redis,
};
use crate::workload::Workload;

pub struct Target {
    pub name: String,
    pub address: SocketAddr,
    /// `None` if it is not on this machine.
    server: Option<process::Process>,
    redis_url: Option<String>,
    /// What the benchmark started, and ends.
    started: Option<(Process, Option<Redis>)>,
}

impl Target {
    pub fn running(address: SocketAddr, redis_url: Option<&str>) -> Self {
        let server = address.ip().is_loopback().then(|| listener_of(address.port())).flatten();
        Self { name: address.to_string(), address, server, redis_url: redis_url.map(String::from), started: None }
    }

    pub fn constant() -> Self {
        let port = free_port();
        let mut command = Command::new(env::current_exe().unwrap());
        Self::start("Constant", command.args(["--serve-constant", &port.to_string()]), port, None)
    }

    pub fn tidegate_on_memory(workload: Workload) -> Self {
        Self::tidegate("Tidegate in memory", workload, None)
    }

    pub fn tidegate_on_redis(workload: Workload) -> Self {
        Self::tidegate("Tidegate on Redis", workload, Some(Redis::start()))
    }

    fn tidegate(name: &str, workload: Workload, redis: Option<Redis>) -> Self {
        let port = free_port();
        let mut command = Command::new(env!("CARGO_BIN_EXE_tidegate"));
        command
            .arg("serve")
            .arg("--config")
            .arg(repository().join(format!("benches/load/policies/{}.yaml", workload.domain())));
        command.env("TURNSTILE_SECRET", "never sent, since no request has a token");
        command.args(["--grpc", &format!("127.0.0.1:{port}"), "--http", "127.0.0.1:0", "--admin", "127.0.0.1:0"]);
        command.args(["--store", &redis.as_ref().map_or_else(|| "memory".into(), Redis::url)]);
        Self::start(name, &mut command, port, redis)
    }

    fn start(name: &str, command: &mut Command, port: u16, redis: Option<Redis>) -> Self {
        let process = Process::start(command, port);
        let running = Self::running((Ipv4Addr::LOCALHOST, port).into(), redis.as_ref().map(Redis::url).as_deref());
        Self { name: name.into(), started: Some((process, redis)), ..running }
    }

    /// Seconds so far.
    pub fn server_cpu(&self) -> Option<f64> {
        let stat = self.server.as_ref()?.stat().ok()?;
        Some((stat.utime + stat.stime) as f64 / procfs::ticks_per_second() as f64)
    }

    /// Seconds so far.
    pub fn redis_cpu(&self) -> Option<f64> {
        let mut redis =
            redis::Client::open(self.redis_url.as_deref()?).unwrap().get_connection().expect("Redis answers");
        let info: redis::InfoDict = redis::cmd("INFO").arg("cpu").query(&mut redis).unwrap();
        Some(info.get::<f64>("used_cpu_user")? + info.get::<f64>("used_cpu_sys")?)
    }

    pub fn peak_megabytes(&self) -> Option<f64> {
        Some(self.server.as_ref()?.status().ok()?.vmhwm? as f64 * 1024.0 / 1e6)
    }

    /// Decisions made in process would flatter a figure for Redis.
    pub fn store_failures(&self) -> Option<String> {
        self.started.as_ref()?.0.output().lines().find(|line| line.contains("on_store_error")).map(String::from)
    }
}

fn listener_of(port: u16) -> Option<process::Process> {
    let mut sockets = [procfs::net::tcp(), procfs::net::tcp6()].into_iter().flatten().flatten();
    let socket = sockets.find(|socket| socket.state == TcpState::Listen && socket.local_address.port() == port)?;
    process::all_processes().ok()?.flatten().find(|process| {
        let mut files = process.fd().into_iter().flatten().flatten();
        files.any(|file| matches!(file.target, FDTarget::Socket(inode) if inode == socket.inode))
    })
}
