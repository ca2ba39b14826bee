//! Tests the listeners: TLS, connection limits, connection age and restarts.

use std::{
    fs,
    io::{BufReader, Read, Write},
    net::{TcpStream, UdpSocket},
    path::Path,
    process::Command,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread,
    time::Duration,
};

use envoy_types::pb::envoy::service::ratelimit::v3::RateLimitResponse;
use tempfile::TempDir;
use tidegate_testkit::{
    e2e::{
        certificates::TestCertificates,
        grpc::{GrpcClient, SHOULD_RATE_LIMIT_PATH, parse_descriptor, rate_limit_request},
        http::{self, HttpMessage},
        in_parallel,
        mock_server::MockServer,
        per_user_policy,
        proxy::{ENVOY_AUTHZ_CONFIG_PATH, ENVOY_RLS_CONFIG_PATH, NGINX_CONFIG_PATH, ProxyProcess, unkeyed_policy},
        tidegate::{self, TidegateProcess},
    },
    process::{eventually, free_port, repository_root, tool_command},
    redis::RedisServer,
    tcp_relay::TcpRelay,
};
use tonic::Request;

const FAIL_CLOSED_CONFIG_EDIT: (&str, &str) = ("failure_mode_allow: true", "failure_mode_allow: false");

#[test]
fn mutual_tls_admits_only_known_callers_and_reloads_its_certificates() {
    let (served, renewed, callers) =
        (TestCertificates::generate(), TestCertificates::generate(), TestCertificates::generate());
    let flags = [
        "--tls-cert",
        &served.certificate_path,
        "--tls-key",
        &served.private_key_path,
        "--tls-client-ca",
        &callers.ca_certificate_path,
    ];
    let (tidegate, app) =
        (TidegateProcess::start_with_cli_flags(&per_user_policy("{ fixed: 0/day }"), &flags), MockServer::start());
    let reaches = |authority: &TestCertificates, identity: &TestCertificates| {
        let mut curl = tool_command("curl");
        curl.args([
            "--noproxy",
            "*",
            "--fail",
            "--header",
            "x-tidegate-uri: /",
            "--cacert",
            &authority.ca_certificate_path,
            "--cert",
            &identity.certificate_path,
            "--key",
            &identity.private_key_path,
        ]);
        curl.arg(format!("https://127.0.0.1:{}/v1/auth-request/quickstart", tidegate.http_port))
            .output()
            .unwrap()
            .status
            .success()
    };
    assert_eq!(
        [reaches(&served, &callers), reaches(&served, &served), reaches(&renewed, &callers)],
        [true, false, false]
    );

    let transport = format!(
        "connect_timeout: 5s\n      transport_socket: {{ name: tls, typed_config: {{ \
         '@type': type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext, common_tls_context: {{ \
         tls_certificates: [{{ certificate_chain: {{ filename: '{}' }}, private_key: {{ filename: '{}' }} }}], \
         validation_context: {{ trusted_ca: {{ filename: '{}' }} }} }} }} }}",
        callers.certificate_path, callers.private_key_path, served.ca_certificate_path
    );
    let envoy = ProxyProcess::start_with_config_edits(
        ENVOY_RLS_CONFIG_PATH,
        &tidegate,
        &app,
        &[("connect_timeout: 0.25s", &transport)],
    );
    assert_eq!(envoy.get("/").user_id_header("a").status(), 429);

    fs::copy(&renewed.certificate_path, &served.certificate_path).unwrap();
    eventually("the mismatch is logged", || !tidegate.log_lines_containing("old certificates keep serving").is_empty());
    assert!(reaches(&served, &callers));
    fs::copy(&renewed.private_key_path, &served.private_key_path).unwrap();
    eventually("the new certificate serves", || reaches(&renewed, &callers));
}

#[test]
fn idle_and_slow_connections_starve_no_listener() {
    let tidegate =
        TidegateProcess::start_with_cli_flags(&per_user_policy("{ fixed: 9/day }"), &["--max-connections", "50"]);
    let open_idle_connection = |port| {
        let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
        stream.write_all(b"P").unwrap();
        stream
    };
    let _idle_connections: Vec<_> = [tidegate.http_port, tidegate.grpc_port, tidegate.admin_port]
        .into_iter()
        .cycle()
        .take(450)
        .map(open_idle_connection)
        .collect();
    assert_eq!(tidegate.check_limits_for_user("a").status(), 200);
    assert_eq!(
        GrpcClient::connect(tidegate.grpc_port).should_rate_limit(vec![parse_descriptor("user=a")]).statuses[0]
            .limit_remaining,
        7
    );
    assert!(tidegate.metric("tidegate_idle_connections_closed_total") >= Some(250));
}

#[test]
fn a_call_whose_deadline_has_passed_charges_nothing() {
    let tidegate = TidegateProcess::on_memory(&unkeyed_policy(NGINX_CONFIG_PATH, "{ fixed: 9/day }"));
    let client = GrpcClient::connect(tidegate.grpc_port);
    eventually("one is dropped", || {
        let mut request = Request::new(rate_limit_request(vec![parse_descriptor("user=a")]));
        request.set_timeout(Duration::from_nanos(1));
        assert!(client.call::<_, RateLimitResponse>(SHOULD_RATE_LIMIT_PATH, request).is_err());
        tidegate.metric("tidegate_expired_calls_total").is_some()
    });
    assert_eq!(tidegate.remaining_quota(), 9);
}

#[test]
fn old_connections_are_renewed_so_that_a_new_instance_gets_traffic() {
    let policy = unkeyed_policy(NGINX_CONFIG_PATH, "{ fixed: 1M/day }");
    let [old, new] =
        [(); 2].map(|()| TidegateProcess::start_with_cli_flags(&policy, &["--max-connection-age", "300ms"]));
    let balancer = TcpRelay::start(old.grpc_port, Duration::ZERO, b"");
    let client = GrpcClient::connect(balancer.port);
    client.should_rate_limit(Vec::new());
    balancer.upstream_port.store(new.grpc_port, SeqCst);
    eventually("the new instance is asked", || {
        // Tonic's client cancels a call that it has queued, and not yet sent, when the connection ends.
        let response =
            client.call::<_, ()>(SHOULD_RATE_LIMIT_PATH, tonic::Request::new(rate_limit_request(Vec::new())));
        assert!(response.as_ref().err().is_none_or(|status| status.code() == tonic::Code::Cancelled), "{response:?}");
        new.remaining_quota() < 1_000_000
    });

    let mut connection = BufReader::new(TcpStream::connect(("127.0.0.1", old.http_port)).unwrap());
    eventually("a response ends the connection", || {
        connection
            .get_mut()
            .write_all(b"GET /v1/auth-request/quickstart HTTP/1.1\r\nhost: x\r\nx-tidegate-uri: /\r\n\r\n")
            .unwrap();
        HttpMessage::read(&mut connection).unwrap().header("connection") == Some("close")
    });
}

#[test]
fn on_sigterm_readiness_drops_while_calls_are_still_answered() {
    let mut tidegate =
        TidegateProcess::start_with_cli_flags(&per_user_policy("{ fixed: 9/day }"), &["--shutdown-delay", "1h"]);
    tidegate.process.signal("TERM");
    eventually("it is not ready", || http::get(tidegate.admin_port, "/readyz").status() == 503);
    assert_eq!(tidegate.check_limits_for_user("a").status(), 200);
    tidegate.process.signal("INT");
    assert!(tidegate.process.wait_and_check_success());
}

fn is_healthy_in_envoy(envoy_admin: u16, upstream_port: u16) -> bool {
    let mut clusters = String::new();
    http::get(envoy_admin, "/clusters").send_without_waiting().read_to_string(&mut clusters).unwrap();
    clusters.contains(&format!(":{upstream_port}::health_flags::healthy"))
}

#[test]
fn a_rolling_restart_fails_no_request_behind_envoy_or_nginx() {
    let (redis, app) = (RedisServer::start(), MockServer::start());
    let mut instances =
        [(); 2].map(|()| TidegateProcess::on_redis(&unkeyed_policy(NGINX_CONFIG_PATH, "{ fixed: 1M/10y }"), &redis));
    let endpoint =
        |port| format!("- endpoint: {{ address: {{ socket_address: {{ address: 127.0.0.1, port_value: {port} }} }} }}");
    let endpoints = format!("{}\n              {}", endpoint(8081), endpoint(instances[1].grpc_port));
    let servers =
        format!("server 127.0.0.1:8080 max_fails=0; server 127.0.0.1:{} max_fails=0;", instances[1].http_port);
    let envoy_admin = free_port();
    let with_admin = format!(
        "admin: {{ address: {{ socket_address: {{ address: 127.0.0.1, port_value: {envoy_admin} }} }} }}\n\
         static_resources:"
    );
    let proxies = [
        ProxyProcess::start_with_config_edits(
            ENVOY_AUTHZ_CONFIG_PATH,
            &instances[0],
            &app,
            &[FAIL_CLOSED_CONFIG_EDIT, (&endpoint(8081), &endpoints), ("static_resources:", &with_admin)],
        ),
        ProxyProcess::start_with_config_edits(
            NGINX_CONFIG_PATH,
            &instances[0],
            &app,
            &[("= @tidegate_fail_open", "= @tidegate_fail_closed"), ("server 127.0.0.1:8080;", &servers)],
        ),
    ];

    let done = AtomicBool::new(false);
    let statuses = thread::scope(|scope| {
        let call_until_done = |caller: usize| {
            let calls = std::iter::repeat_with(|| proxies[caller % 2].get("/").status());
            calls.take_while(|_| !done.load(SeqCst)).collect::<Vec<_>>()
        };
        let load = scope.spawn(move || in_parallel(4, 4, call_until_done).concat());
        let restarts = scope.spawn(|| {
            for instance in &mut instances {
                instance.restart();
                eventually("Envoy sees the instance as healthy", || {
                    is_healthy_in_envoy(envoy_admin, instance.grpc_port)
                });
            }
        });
        let restarted = restarts.join();
        done.store(true, SeqCst);
        restarted.unwrap();
        load.join().unwrap()
    });
    assert!(statuses.iter().all(|&status| status == 200));
    // A call that NGINX sends just as an idle connection closes is repeated, and a repeat is not charged.
    let (charged, received) = (1_000_000 - instances[0].remaining_quota(), app.received().len() as u64);
    let (nginx_connections, restarts) = (2, 2);
    assert!(charged <= received && received - charged <= nginx_connections * restarts, "{charged} of {received}");
}

/// Replaces the fixture's `--syslog` flag with `flags`. It relies on `--syslog` being the command's last flag.
fn replace_syslog_flag<'c>(command: &'c mut Command, flags: &[&str]) -> &'c mut Command {
    let mut changed = tidegate::tidegate_command();
    changed.args(command.get_args().take_while(|word| *word != "--syslog")).args(flags);
    changed.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    *command = changed;
    command
}

#[test]
fn every_shipped_config_frees_its_slots_with_the_default_syslog_port() {
    const SYSLOG_PORT: u16 = 5140;
    let folder = TempDir::new().unwrap();
    for domain in ["quickstart", "api", "llm", "login", "sms", "tcp"] {
        let policy = format!("domain: {domain}\nrules: [{{ name: r, limits: [{{ concurrent: 5 }}] }}]");
        fs::write(folder.path().join(format!("{domain}.yaml")), policy).unwrap();
    }
    let mut occupant = None;
    eventually("the default port is free", || {
        occupant = UdpSocket::bind(("127.0.0.1", SYSLOG_PORT)).ok();
        occupant.is_some()
    });
    let policy = unkeyed_policy(NGINX_CONFIG_PATH, "{ concurrent: 5 }");
    let off = TidegateProcess::start(&policy, |command| replace_syslog_flag(command, &["--syslog", "off"]));
    let mut tidegate = TidegateProcess::start_in(folder, |command| replace_syslog_flag(command, &[]));
    assert_eq!([&off, &tidegate].map(|instance| instance.log_lines_containing("--syslog port is taken").len()), [0, 1]);
    let any = "127.0.0.1:0";
    let named = ["serve", "--config", ".", "--grpc", any, "--http", any, "--admin", any, "--syslog", "127.0.0.1:5140"];
    let (code, output) = tidegate::run_tidegate_cli(off.folder(), &named);
    assert!(code == 1 && output.contains("cannot listen on 127.0.0.1:5140 (--syslog)"), "{output}");

    drop(occupant);
    eventually("it takes the port over", || !tidegate.log_lines_containing("--syslog port is free").is_empty());
    tidegate.syslog_port = SYSLOG_PORT;
    let (app, mut settled) = (MockServer::start(), 0);
    let files = ["nginx", "envoy"].into_iter().flat_map(|kind| fs::read_dir(repository_root().join(kind)).unwrap());
    // The plans configs answer 401 until they are given an issuer or an API key, and the UDP config carries no HTTP. So
    // they have tests of their own.
    let has_own_test = |file: &Path| ["plans", "udp"].iter().any(|name| file.with_extension("").ends_with(name));
    for file in files.map(|file| file.unwrap().path()).filter(|file| file.is_file() && !has_own_test(file)) {
        let config = file.strip_prefix(repository_root()).unwrap().to_str().unwrap();
        let proxy = ProxyProcess::start(config, &tidegate, &app);
        settled += usize::from(config.contains("tcp"));
        for path in ["/", "/login", "/sms/send"].repeat(2) {
            assert!(proxy.get(path).send_and_check_allowed(), "{config}");
            settled += 1;
            eventually(&format!("{config} reports the outcome"), || {
                tidegate.reported_outcome_count("settled") == settled
            });
        }
    }
    assert_eq!(settled, 13 * 6 + 2);
}
