//! Puts each finding of `tidegate doctor` into words, with what to do about it.

use std::time::Duration;

use tidegate_engine::store::doctor::{ConnectionProblem, Feature, Finding, Quirk, Status};

const MEBIBYTE: u64 = 1 << 20;
const MAX_COMMANDS_REPEATED_IN_FIX: usize = 5;

pub struct Line {
    pub status: Status,
    pub check: &'static str,
    pub message: String,
    pub fix: Option<String>,
}

/// Names the settings of one store, so that a fix points at the right ones.
pub struct StoreFlags {
    pub url: &'static str,
    password: &'static str,
    user: &'static str,
}

impl StoreFlags {
    pub const HOME: Self = Self {
        url: "--store",
        password: "TIDEGATE_STORE_PASSWORD or --store-password-file",
        user: "the URL, as in redis://USER@HOST",
    };
    pub const REGION: Self = Self {
        url: "--region-store",
        password: "TIDEGATE_REGION_STORE_PASSWORD or --region-store-password-file",
        ..Self::HOME
    };
    const SENTINEL: Self = Self {
        password: "TIDEGATE_SENTINEL_PASSWORD or --sentinel-password-file",
        user: "--sentinel-user",
        ..Self::HOME
    };
}

/// Holds a message and its fix. The fix is printed only with a warning, a failure or a check that could not be made.
struct Text(String, Option<String>);

fn fact(message: impl Into<String>) -> Text {
    Text(message.into(), None)
}

fn advice(message: impl Into<String>, fix: impl Into<String>) -> Text {
    Text(message.into(), Some(fix.into()))
}

pub fn describe_memory_store(flags: &StoreFlags) -> Line {
    Line {
        status: Status::Warning,
        check: "store",
        message: "Memory needs no setup, but each instance counts alone, and a restart empties it".into(),
        fix: Some(format!("To share limits, use {} redis://HOST:PORT", flags.url)),
    }
}

pub fn describe(finding: &Finding, flags: &StoreFlags) -> Line {
    let status = finding.status();
    let (check, Text(message, fix)) = check_and_text(finding, flags);
    Line { status, check, message, fix: fix.filter(|_| !matches!(status, Status::Passed | Status::Note)) }
}

#[expect(clippy::too_many_lines, reason = "it is a table with a row for each finding")]
fn check_and_text(finding: &Finding, flags: &StoreFlags) -> (&'static str, Text) {
    let layout = |message: &str, fix: &str| ("topology", advice(message, fix));
    match finding {
        Finding::UnusableSettings(reason) => ("settings", advice(reason, "Check the password and certificate files")),
        Finding::Connected { user, uses_tls } => {
            let (user, tls) = (user.as_deref().unwrap_or("default"), if *uses_tls { "over" } else { "without" });
            ("connection", fact(format!("Connected as the user `{user}`, {tls} TLS")))
        }
        Finding::PasswordFromFile => ("connection", fact("Tidegate logs in again whenever the password file changes")),
        Finding::UserWithoutPassword(user) => (
            "connection",
            advice(
                format!("The URL's user `{user}` is not used, because there is no password"),
                format!("Give it in {}", flags.password),
            ),
        ),
        Finding::NoConnection(problem) | Finding::NoSeed(problem) => ("connection", connection_text(problem, flags)),
        Finding::NoSentinel { problem, .. } => ("sentinel", connection_text(problem, &StoreFlags::SENTINEL)),
        Finding::Version { server, version } => {
            ("version", advice(format!("{server} {version}"), "Tidegate needs Redis 7 or later, or Valkey. Upgrade it"))
        }

        Finding::Replica => layout(
            "This is a replica, which takes no writes",
            "Name the primary, the service's primary endpoint, or the sentinels",
        ),
        Finding::SentinelNamedAsServer => {
            layout("This is a sentinel, which holds no data", "Name it as redis+sentinel://HOST:PORT/MASTER")
        }
        Finding::ClusterNamedAsServer => layout(
            "This is one node of a Redis Cluster",
            "Start the URL with redis+cluster://, or rediss+cluster:// for TLS",
        ),
        Finding::NotACluster => layout("This is not a Redis Cluster", "Remove `+cluster` from the URL"),
        Finding::NotASentinel => layout(
            "This is not a sentinel",
            "List the sentinels, whose usual port is 26379, or name this server as redis://HOST:PORT",
        ),
        Finding::UnknownPrimaryName(names) => layout(
            &format!("The sentinel does not know the URL's primary. It monitors: {}", list(names, "")),
            "Put the primary's name after the addresses, as in redis+sentinel://HOST:PORT/MASTER",
        ),
        Finding::DiscoveryFailed(error) => layout(
            &format!("The primaries cannot be found: {error}"),
            "Check that this machine can reach every address that CLUSTER SLOTS lists",
        ),
        Finding::UnservedSlots(count) => layout(
            &format!("No primary serves {count} of the 16384 slots"),
            "Bring the missing primary back, or assign the slots with `redis-cli --cluster fix`",
        ),
        Finding::ClusterDown => layout(
            "This is a node of a Redis Cluster that is down, or has unserved slots",
            "Find the missing nodes or slots with `redis-cli --cluster check`",
        ),

        Finding::RoundTrip { median, store_timeout } => (
            "round trip",
            advice(
                format!("{}, and --store-timeout is {store_timeout:?}", milliseconds(*median)),
                "Run Tidegate nearer to Redis, or raise --store-timeout and the proxy's timeout",
            ),
        ),
        Finding::AllCommandsAllowed => ("commands", fact("Every command that Tidegate needs is allowed")),
        Finding::MissingCommands { commands, needed_for, is_denied } => {
            ("commands", missing_commands_text(commands, *needed_for, *is_denied))
        }
        Finding::UntriedCommands(commands) => {
            ("commands", fact(format!("Cannot try {} safely until SET works", list(commands, "+"))))
        }
        Finding::KeyPrefix { prefix, is_allowed } => (
            "key prefix",
            advice(
                format!("The ACL {} keys that start with `{prefix}`", if *is_allowed { "allows" } else { "denies" }),
                format!("Add ~{prefix}* to the user's ACL, or set --key-prefix to a prefix that it allows"),
            ),
        ),
        Finding::DecisionWorks => {
            ("decision", fact("A limit passed one request, kept its ticket, and refused the next"))
        }
        Finding::DecisionFailed(error) => (
            "decision",
            advice(
                format!("A real decision failed: {error}"),
                "Fix the other failures in this list. If there are none, see Redis's log",
            ),
        ),

        Finding::EvictionPolicy(Some(policy)) => (
            "eviction",
            advice(
                format!("maxmemory-policy is {policy}"),
                if policy.starts_with("allkeys") {
                    "Set it to noeviction, or a full Redis drops counts, bans and customers' balances unnoticed"
                } else {
                    "Set it to noeviction, or a full Redis drops counts and bans unnoticed"
                },
            ),
        ),
        Finding::EvictionPolicy(None) => (
            "eviction",
            advice("INFO does not show the policy", "Check in the service's settings that it is noeviction"),
        ),
        Finding::Memory { used, limit: 0 } => ("memory", fact(format!("{} used, with no maxmemory", mebibytes(*used)))),
        Finding::Memory { used, limit } => (
            "memory",
            advice(format!("{} used of {}", mebibytes(*used), mebibytes(*limit)), "Give Redis more memory soon"),
        ),
        Finding::MemoryFull => {
            ("memory", advice("Redis is full, and refuses writes", "Raise maxmemory, or delete other programs' keys"))
        }
        Finding::MemoryHidden => ("memory", fact("INFO does not show how full Redis is")),
        Finding::AppendOnlyFile => ("persistence", fact("The append-only file is on")),
        Finding::SnapshotsOnly => ("persistence", fact("Snapshots are on. A crash loses what came after the last one")),
        Finding::NoPersistence => (
            "persistence",
            advice("It is off, so a restart of Redis loses counts, bans and balances", "Set appendonly yes"),
        ),
        Finding::PersistenceHidden => (
            "persistence",
            advice(
                "INFO and CONFIG GET do not show that it is on",
                "Check in Redis's or the service's settings that persistence is on",
            ),
        ),
        Finding::Clock { difference, .. } if finding.status() == Status::Passed => {
            ("clock", fact(format!("Redis's clock and this machine's differ by {}", milliseconds(*difference))))
        }
        Finding::Clock { difference, is_ahead } => (
            "clock",
            advice(
                format!(
                    "Redis's clock is {}s {} this machine's",
                    difference.as_secs(),
                    if *is_ahead { "ahead of" } else { "behind" }
                ),
                "Run NTP on both. Windows start and end by Redis's clock",
            ),
        ),
        Finding::ClockHidden => ("clock", fact("TIME is refused")),
        Finding::Quirk(quirk) => ("service", fact(quirk_text(*quirk))),
    }
}

fn connection_text(problem: &ConnectionProblem, flags: &StoreFlags) -> Text {
    let StoreFlags { password, user, .. } = flags;
    match problem {
        ConnectionProblem::Unreachable(error) => {
            advice(format!("Cannot connect: {error}"), "Check the host and the port, and that Redis is running")
        }
        ConnectionProblem::Silent => advice(
            "There is no answer",
            "Check the firewall or security group, and whether Redis is frozen or overloaded",
        ),
        ConnectionProblem::NotRedis => advice("What answers here is not Redis", "Check the host and the port"),
        ConnectionProblem::NoResp3 => advice(
            "The server has no HELLO 3, so it is older than Redis 6, or a proxy without RESP3",
            "Tidegate needs Redis 7 or later, or Valkey. Upgrade it",
        ),
        ConnectionProblem::TlsToPlainPort => advice(
            "This port does not speak TLS",
            "Use the TLS port, or start the URL with `redis` instead of `rediss`",
        ),
        ConnectionProblem::PlainToTlsPort => {
            advice("This port speaks only TLS", "Start the URL with `rediss` instead of `redis`")
        }
        ConnectionProblem::UntrustedCertificate(error) => advice(
            format!("Redis's certificate is not trusted: {error}"),
            "Give --store-ca the certificate of the authority that signed it, or renew it if it has expired",
        ),
        ConnectionProblem::CertificateForOtherName(error) => advice(
            format!("Redis's certificate is for another name: {error}"),
            "Use a host name that the certificate lists",
        ),
        ConnectionProblem::ClientCertificateRefused(error) => advice(
            format!("Redis refused the TLS handshake: {error}"),
            "Give --store-cert and --store-key a client certificate that Redis trusts",
        ),
        ConnectionProblem::PasswordMissing => advice("A password is required", format!("Give it in {password}")),
        ConnectionProblem::PasswordWrong => advice(
            "The user or the password is wrong, or the token has expired",
            format!("Check {password}. The user goes in {user}"),
        ),
        ConnectionProblem::DatabaseRefused(error) if error.contains("permissions") => {
            advice("The ACL denies +select, which the URL's database needs", "Add +select to the user's ACL")
        }
        ConnectionProblem::DatabaseRefused(error) => {
            advice(format!("The URL's database cannot be used: {error}"), "Remove the database's number from the URL")
        }
        ConnectionProblem::Refused(error) => advice(format!("Cannot connect: {error}"), "See Redis's log"),
    }
}

fn missing_commands_text(commands: &[&str], needed_for: Feature, is_denied: bool) -> Text {
    let consequence = match needed_for {
        Feature::Limits => "which Tidegate needs",
        Feature::OneTimeCodes => "which only one-time codes need",
        Feature::WaitForReplicas => "which only `wait_for_replicas` needs",
        Feature::Resharding => "which decisions need while slots move",
        Feature::EvictionWarning => "which only the warning about eviction needs",
        Feature::FastLongLogs => "which only makes busy `sliding` limits cheaper",
        Feature::Nothing => "which this URL does not need",
    };
    let names = list(commands, "+");
    if is_denied {
        let fix = match commands {
            ["cluster|slots"] => format!(
                "Add {names} to the user's ACL. If the service hides its shards, remove `+cluster` from the URL instead"
            ),
            _ if commands.len() > MAX_COMMANDS_REPEATED_IN_FIX => "Add them to the user's ACL".into(),
            _ => format!("Add {names} to the user's ACL"),
        };
        return advice(format!("The ACL denies {names}, {consequence}"), fix);
    }
    let fix =
        (needed_for == Feature::Limits).then(|| "Remove any rename-command for them, or use another service".into());
    Text(format!("The server does not offer {names}, {consequence}"), fix)
}

fn quirk_text(quirk: Quirk) -> &'static str {
    match quirk {
        Quirk::ShardsBehindOneEndpoint => "One endpoint hides several shards, so requests are charged in parts",
        Quirk::NoTimeInScripts => "Scripts may not call TIME, so the clock is read through a key's expiry",
        Quirk::NoScriptsWithoutKeys => "Scripts without keys are refused, and Tidegate gives each a key",
        Quirk::AnnouncesIpAddresses => "The Cluster announces IP addresses. Its certificate needs only the URL's name",
        Quirk::HoldsNoKeys => "This primary serves none of the slots that Tidegate uses",
    }
}

fn list(names: &[impl AsRef<str>], prefix: &str) -> String {
    names.iter().map(|name| format!("{prefix}{}", name.as_ref())).collect::<Vec<_>>().join(" ")
}

fn milliseconds(duration: Duration) -> String {
    format!("{:.1}ms", duration.as_secs_f64() * 1000.0)
}

fn mebibytes(bytes: u64) -> String {
    format!("{} MiB", bytes.div_ceil(MEBIBYTE))
}
