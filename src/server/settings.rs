//! The flags of `tidegate serve`.

use std::{
    ffi::OsStr,
    fmt,
    net::{SocketAddr, ToSocketAddrs},
    num::NonZeroUsize,
    path::PathBuf,
    time::Duration,
};

use clap::{builder::TypedValueParser, error::ErrorKind};
use redis::{ConnectionInfo, IntoConnectionInfo};

const MAX_STORE_TIMEOUT: Duration = Duration::from_mins(1);
const MAX_HOLD: Duration = Duration::from_hours(1);

#[derive(Debug, clap::Args)]
pub struct Settings {
    /// A policy file, or a folder of them. May repeat; the variable parts paths with `:`
    #[arg(long, env = "TIDEGATE_CONFIG", value_name = "PATH", required = true, value_delimiter = ':')]
    pub config: Vec<PathBuf>,

    /// Where counters live: `memory`, or `redis://HOST:PORT` to share them
    #[arg(long, env = "TIDEGATE_STORE", value_name = "URL", default_value = "memory", hide_env_values = true)]
    #[arg(value_parser = StoreUrlParser)]
    pub store: StoreUrl,

    /// Where to serve Envoy and the gRPC check API
    #[arg(long, env = "TIDEGATE_GRPC", value_name = "ADDR", default_value = "127.0.0.1:8081", value_parser = address)]
    pub grpc: SocketAddr,

    /// Where to serve NGINX and the HTTP check API
    #[arg(long, env = "TIDEGATE_HTTP", value_name = "ADDR", default_value = "127.0.0.1:8080", value_parser = address)]
    pub http: SocketAddr,

    /// Where to serve /metrics, /healthz and /readyz
    #[arg(long, env = "TIDEGATE_ADMIN", value_name = "ADDR", default_value = "127.0.0.1:6070", value_parser = address)]
    pub admin: SocketAddr,

    /// Where to take outcomes from NGINX's `access_log syslog:`, over UDP
    #[arg(long, env = "TIDEGATE_SYSLOG", value_name = "ADDR", value_parser = address)]
    pub syslog: Option<SocketAddr>,

    /// The domain for ext_authz calls that name none
    #[arg(long, env = "TIDEGATE_DEFAULT_DOMAIN", value_name = "DOMAIN")]
    pub default_domain: Option<String>,

    /// The longest that a decision waits for Redis
    #[arg(long, env = "TIDEGATE_STORE_TIMEOUT", value_name = "TIME", default_value = "250ms", value_parser = timeout)]
    pub store_timeout: Duration,

    /// The longest that a proxy's answer is held back. Keep it below the proxy's own timeout
    #[arg(long, env = "TIDEGATE_MAX_HOLD", value_name = "TIME", default_value = "30s", value_parser = hold)]
    pub max_hold: Duration,

    /// The most requests that are held at once
    #[arg(long, env = "TIDEGATE_MAX_HELD", value_name = "N", default_value = "20000")]
    pub max_held: u32,

    /// What every Redis key starts with
    #[arg(long, env = "TIDEGATE_KEY_PREFIX", value_name = "TEXT", default_value = "tg:", value_parser = key_prefix)]
    pub key_prefix: String,

    /// The most counters kept in this process, by the memory store or while Redis is down
    #[arg(long, env = "TIDEGATE_MAX_KEYS", value_name = "N", default_value = "1000000")]
    pub max_keys: NonZeroUsize,

    /// Threads that serve requests [default: one for each core]
    #[arg(long, env = "TIDEGATE_WORKERS", value_name = "N")]
    pub workers: Option<NonZeroUsize>,
}

impl Settings {
    /// The secret has no flag, since a process's arguments are open to every user.
    pub fn secret() -> Vec<u8> {
        std::env::var_os("TIDEGATE_SECRET").unwrap_or_default().as_encoded_bytes().trim_ascii().into()
    }
}

/// A store's address. It may hold a password, so it is never shown, even when it is wrong.
#[derive(Clone)]
pub enum StoreUrl {
    Memory,
    Redis(ConnectionInfo),
}

/// Unlike clap's own parsers, it does not repeat the value in its error.
#[derive(Clone)]
struct StoreUrlParser;

impl TypedValueParser for StoreUrlParser {
    type Value = StoreUrl;

    fn parse_ref(&self, _: &clap::Command, _: Option<&clap::Arg>, url: &OsStr) -> Result<StoreUrl, clap::Error> {
        const USAGE: &str = "--store takes `memory`, or `redis://[USER:PASSWORD@]HOST:PORT[/DB]`\n";
        let url = url.to_str().unwrap_or_default().trim();
        if url.eq_ignore_ascii_case("memory") {
            return Ok(StoreUrl::Memory);
        }
        url.into_connection_info().map(StoreUrl::Redis).map_err(|_| clap::Error::raw(ErrorKind::InvalidValue, USAGE))
    }
}

impl fmt::Debug for StoreUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Memory => f.write_str("memory"),
            Self::Redis(server) => write!(f, "Redis at {}", server.addr()),
        }
    }
}

fn address(text: &str) -> Result<SocketAddr, &'static str> {
    let addresses = text.trim().to_socket_addrs().ok();
    // `localhost` may name both families, and callers more often reach it by IPv4.
    addresses.and_then(|all| all.min_by_key(SocketAddr::is_ipv6)).ok_or("write HOST:PORT, such as 0.0.0.0:8081")
}

fn duration(text: &str) -> Option<Duration> {
    Duration::try_from(text.trim().parse::<jiff::SignedDuration>().ok()?).ok()
}

fn timeout(text: &str) -> Result<Duration, &'static str> {
    duration(text)
        .filter(|time| !time.is_zero() && *time <= MAX_STORE_TIMEOUT)
        .ok_or("write a time up to 60s, such as 250ms")
}

fn hold(text: &str) -> Result<Duration, &'static str> {
    duration(text).filter(|time| *time <= MAX_HOLD).ok_or("write a time up to 1h, such as 30s")
}

fn key_prefix(text: &str) -> Result<String, &'static str> {
    if text.contains(['{', '}']) {
        return Err("braces would override the keys' own hash tags");
    }
    Ok(text.into())
}
