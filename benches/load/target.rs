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
    cluster::Cluster,
    process::{Process, free_port, repository},
    redis::Redis,
};
use crate::workload::Workload;

pub struct Target {
    pub name: String,
    pub address: SocketAddr,
    /// `None` if it is not on this machine.
    server: Option<process::Process>,
    redis_urls: Vec<String>,
    /// What the benchmark started, and ends.
    started: Option<(Process, Vec<Redis>)>,
}

impl Target {
    pub fn running(address: SocketAddr, redis_url: Option<&str>) -> Self {
        let server = address.ip().is_loopback().then(|| listener_of(address.port())).flatten();
        Self {
            name: address.to_string(),
            address,
            server,
            redis_urls: redis_url.into_iter().map(String::from).collect(),
            started: None,
        }
    }

    pub fn constant() -> Self {
        let port = free_port();
        let mut command = Command::new(env::current_exe().unwrap());
        Self::start("Constant", command.args(["--serve-constant", &port.to_string()]), port, Vec::new())
    }

    pub fn tidegate_on_memory(workload: Workload) -> Self {
        Self::tidegate("Tidegate in memory", workload.domain(), "memory", Vec::new())
    }

    pub fn tidegate_on_redis(workload: Workload, program: &str) -> Self {
        let redis = Redis::launch(program, &[]);
        Self::tidegate("Tidegate on Redis", workload.domain(), &redis.url(), vec![redis])
    }

    pub fn tidegate_on_cluster(workload: Workload, program: &str) -> Self {
        let cluster = Cluster::launch(program, 3, false);
        Self::tidegate("On three shards", workload.domain(), &cluster.url(), cluster.nodes)
    }

    /// `policy` is a file's name in `policies/`.
    pub fn tidegate(name: &str, policy: &str, store: &str, servers: Vec<Redis>) -> Self {
        let port = free_port();
        let mut command = Command::new(env!("CARGO_BIN_EXE_tidegate"));
        command.arg("serve").arg("--config").arg(repository().join(format!("benches/load/policies/{policy}.yaml")));
        command.env("TURNSTILE_SECRET", "never sent, since no request has a token").args(["--store", store]);
        command.args(["--grpc", &format!("127.0.0.1:{port}"), "--http", "127.0.0.1:0", "--admin", "127.0.0.1:0"]);
        Self::start(name, &mut command, port, servers)
    }

    fn start(name: &str, command: &mut Command, port: u16, servers: Vec<Redis>) -> Self {
        let process = Process::start(command, port);
        let running = Self::running((Ipv4Addr::LOCALHOST, port).into(), None);
        let redis_urls = servers.iter().map(Redis::url).collect();
        Self { name: name.into(), redis_urls, started: Some((process, servers)), ..running }
    }

    /// Seconds so far.
    pub fn server_cpu(&self) -> Option<f64> {
        let stat = self.server.as_ref()?.stat().ok()?;
        Some((stat.utime + stat.stime) as f64 / procfs::ticks_per_second() as f64)
    }

    /// Seconds so far.
    pub fn redis_cpu(&self) -> Option<f64> {
        Some(self.redis_figure("used_cpu_user")? + self.redis_figure("used_cpu_sys")?)
    }

    /// A number from `INFO`, summed over the servers.
    pub fn redis_figure(&self, name: &str) -> Option<f64> {
        let figure = |url: &String| {
            let mut redis = redis::Client::open(url.as_str()).unwrap().get_connection().expect("Redis answers");
            redis::cmd("INFO").query::<redis::InfoDict>(&mut redis).unwrap().get::<f64>(name)
        };
        self.redis_urls.iter().filter_map(figure).reduce(|sum, next| sum + next)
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
