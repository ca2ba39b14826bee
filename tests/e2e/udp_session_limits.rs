//! Tests limits on UDP sessions through NGINX's `stream`.

use std::{
    fs,
    net::UdpSocket,
    time::{Duration, Instant},
};

use tidegate_testkit::{
    e2e::{proxy::ProxyProcess, tidegate::TidegateProcess},
    process::{eventually, repository_root},
};

const END_ON_REPLY: (&str, &str) = ("# proxy_responses 1;", "proxy_responses 1;");
const END_WHEN_IDLE: (&str, &str) = ("proxy_timeout 30s;", "proxy_timeout 1s;");
/// The test kit knows that a proxy has started when its TCP port opens.
const ADD_TCP_LISTENER: (&str, &str) = (":9000;", ":9000; } server { listen 127.0.0.1:10000; return '';");

fn bind(address: &str) -> UdpSocket {
    let socket = UdpSocket::bind((address, 0)).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    socket
}

fn receive(socket: &UdpSocket) -> Vec<u8> {
    let mut buffer = vec![0; 1 << 16];
    let length = socket.recv(&mut buffer).unwrap();
    buffer[..length].into()
}

fn start_tidegate(limits: &str) -> TidegateProcess {
    TidegateProcess::on_memory(&format!("domain: udp\nrules: [{{ name: r, key: ip, limits: [{limits}] }}]"))
}

fn decision_count(tidegate: &TidegateProcess, verdict: &str) -> u64 {
    tidegate.metric(&format!(r#"tidegate_requests_total{{domain="udp",verdict="{verdict}"}}"#)).unwrap_or(0)
}

/// Runs the shipped config in front of a socket on which the test plays the service.
struct UdpProxy {
    nginx: ProxyProcess,
    upstream: UdpSocket,
}

impl UdpProxy {
    fn start(tidegate: &TidegateProcess, edits: &[(&str, &str)]) -> Self {
        let (upstream, edits) = (bind("127.0.0.1"), [edits, &[ADD_TCP_LISTENER]].concat());
        let port = upstream.local_addr().unwrap().port();
        Self { nginx: ProxyProcess::start_in(repository_root(), "nginx/udp.conf", tidegate, port, &edits), upstream }
    }

    /// Sends a datagram from a new port of `address`, which starts a new session.
    fn send_from(&self, address: &str, datagram: &[u8]) -> UdpSocket {
        let client = bind(address);
        client.connect(("127.0.0.1", self.nginx.port)).unwrap();
        client.send(datagram).unwrap();
        client
    }

    /// Asserts that `datagram` is the next to reach the service, and that an echo of it reaches `client`.
    #[track_caller]
    fn assert_echoed(&self, client: &UdpSocket, datagram: &[u8]) {
        let session = self.upstream.peek_from(&mut [0]).unwrap().1;
        assert_eq!(receive(&self.upstream), datagram);
        self.upstream.send_to(datagram, session).unwrap();
        assert_eq!(receive(client), datagram);
    }

    #[track_caller]
    fn open_session(&self, address: &str, datagram: &[u8]) -> UdpSocket {
        let client = self.send_from(address, datagram);
        self.assert_echoed(&client, datagram);
        client
    }
}

#[test]
fn new_sessions_are_counted_by_address_and_their_datagrams_are_not() {
    let tidegate = start_tidegate("{ fixed: 2/day }");
    let proxy = UdpProxy::start(&tidegate, &[]);
    let clients = [(); 2].map(|()| proxy.open_session("127.0.0.2", b"first"));
    proxy.send_from("127.0.0.2", b"refused");
    eventually("the refusal is logged", || tidegate.log_lines_containing("ip=127.0.0.2").len() == 1);
    for client in &clients {
        client.send(b"second").unwrap();
        proxy.assert_echoed(client, b"second");
    }
    proxy.open_session("127.0.0.3", b"another address");
    assert_eq!(["allow", "reject"].map(|verdict| decision_count(&tidegate, verdict)), [3, 1]);
}

#[test]
fn a_session_holds_its_slot_until_it_ends() {
    let tidegate = start_tidegate("{ concurrent: 1 }");
    let proxy = UdpProxy::start(&tidegate, &[END_ON_REPLY]);
    let client = proxy.send_from("127.0.0.2", b"open");
    eventually("the slot is taken", || decision_count(&tidegate, "allow") == 1);
    proxy.send_from("127.0.0.2", b"refused");
    eventually("the second session is refused", || decision_count(&tidegate, "reject") == 1);
    proxy.assert_echoed(&client, b"open");
    eventually("the slot is free", || tidegate.reported_outcome_count("settled") == 1);
    proxy.open_session("127.0.0.2", b"next");
}

#[test]
fn an_idle_session_ends_and_is_charged_for_all_of_its_bytes() {
    let tidegate = start_tidegate("{ fixed: 100000/day, cost: { reported: bytes } }");
    let proxy = UdpProxy::start(&tidegate, &[END_WHEN_IDLE]);
    // This datagram is larger than NGINX's default buffer.
    proxy.open_session("127.0.0.2", &vec![7; 30_000]);
    eventually("the session is settled", || tidegate.reported_outcome_count("settled") == 1);
    let request = serde_json::json!({ "domain": "udp", "attributes": { "ip": "127.0.0.2" }, "dry_run": true });
    assert_eq!(tidegate.post_check(&request).json()["limits"][0]["remaining"], 40_000);
}

#[test]
fn the_example_serves_and_settles_a_session() {
    let tidegate =
        TidegateProcess::on_memory(&fs::read_to_string(repository_root().join("examples/udp.yaml")).unwrap());
    let proxy = UdpProxy::start(&tidegate, &[END_ON_REPLY]);
    proxy.open_session("127.0.0.2", b"hello");
    eventually("the session is settled", || tidegate.reported_outcome_count("settled") == 1);
}

#[test]
fn a_refused_port_is_checked_again_once_a_second() {
    let tidegate = start_tidegate("{ fixed: 0/day }");
    let (proxy, start) = (UdpProxy::start(&tidegate, &[]), Instant::now());
    let client = proxy.send_from("127.0.0.2", b"refused");
    eventually("the third check", || client.send(b"refused").is_ok() && decision_count(&tidegate, "reject") >= 3);
    assert!(start.elapsed() > Duration::from_millis(1900));
}

#[test]
fn sessions_beyond_the_caps_are_dropped_without_a_check() {
    for cap in [("udp_by_address 200", "udp_by_address 1"), ("udp_total 4000", "udp_total 1")] {
        let tidegate = start_tidegate("{ fixed: 9/day }");
        let proxy = UdpProxy::start(&tidegate, &[cap, ("limit_conn_log_level info", "limit_conn_log_level warn")]);
        let _open = proxy.open_session("127.0.0.2", b"open");
        proxy.send_from("127.0.0.2", b"dropped");
        eventually("NGINX drops it", || proxy.nginx.process.output().contains("limiting connections"));
        assert_eq!(decision_count(&tidegate, "allow"), 1);
    }
}

#[test]
fn a_udp_proxy_fails_open_or_closed_as_configured() {
    let mut tidegate = start_tidegate("{ fixed: 0/day }");
    let open = UdpProxy::start(&tidegate, &[]);
    let log_status = "js_access tidegate.failClosed; access_log access.log tidegate;";
    let closed = UdpProxy::start(&tidegate, &[("js_access tidegate.failOpen;", log_status)]);
    tidegate.process.kill();
    open.open_session("127.0.0.2", b"allowed");
    closed.send_from("127.0.0.2", b"refused");
    let log = closed.nginx.folder.path().join("access.log");
    eventually("the session is refused", || fs::read_to_string(&log).unwrap().contains(r#""status":"403""#));
}

#[test]
fn nginx_delays_downloads_and_drops_uploads_that_are_too_fast() {
    let tidegate = start_tidegate("{ bandwidth: { download: 2k, upload: 2k } }");
    let proxy = UdpProxy::start(&tidegate, &[]);
    let client = proxy.send_from("127.0.0.2", b"!");
    let session = proxy.upstream.recv_from(&mut [0]).unwrap().1;

    // At the upload rate, the first of these datagrams takes five seconds.
    for _ in 0..2 {
        client.send(&[1; 10_000]).unwrap();
    }
    assert_eq!(receive(&proxy.upstream), [1; 10_000]);

    let start = Instant::now();
    for _ in 0..4 {
        proxy.upstream.send_to(&[2; 1024], session).unwrap();
    }
    assert_eq!([(); 4].map(|()| receive(&client)), [[2; 1024]; 4]);
    assert!(start.elapsed() >= Duration::from_secs(1));

    proxy.upstream.set_nonblocking(true).unwrap();
    assert!(proxy.upstream.recv(&mut [0]).is_err());
}
