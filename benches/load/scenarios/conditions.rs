//! Measures what lists and the other kinds of condition take from the rate of decisions.

use std::{fmt::Write, fs, net::Ipv4Addr, time::Instant};

use tempfile::NamedTempFile;
use tidegate_testkit::redis::RedisServer;

use crate::{
    benchmarked_server::BenchmarkedServer,
    load_generator::random_client_messages,
    measurement::{BenchmarkCase, BenchmarkSchedule},
    workload::{client_user_id, encode_rate_limit_request},
};

const NETWORKS: usize = 1_000_000;

/// The networks and the clients lie all over the address space, so that lookups share little of the processor's cache.
/// Networks have an even third byte and clients an odd one, so no request is blocked.
pub fn bench_conditions(redis: &RedisServer, schedule: BenchmarkSchedule) {
    let (list, mut random, mut text) = (NamedTempFile::new().unwrap(), fastrand::Rng::with_seed(1), String::new());
    for _ in 0..NETWORKS {
        writeln!(text, "{}/28 ; note", Ipv4Addr::from_bits(random.u32(..) & !0x10f)).unwrap();
    }
    fs::write(&list, text).unwrap();
    let with_list = format!("lists: {{ l: {{ file: {} }} }}\nblock: {{ ip: {{ in: l }} }}", list.path().display());
    let variants = [
        ("No condition", "", "user"),
        ("One network", "block: { ip: 192.0.2.0/28 }", "user"),
        ("A list of a million networks", &with_list, "user"),
        ("A key from a template", "routes: { user: '/users/{id}' }", "route.id"),
        ("A regex on the path", r"block: { path: { regex: '.*\.(php|asp)' } }", "user"),
        (
            "A time and a weekday",
            "timezone: Asia/Shanghai\nblock: { time: 0:00-24:00, weekday: mon-sun, user: x }",
            "user",
        ),
    ];
    let source = random_client_messages(|client| {
        let (user, address) = (client_user_id(client), Ipv4Addr::from_bits(fastrand::u32(..) | 0x100).to_string());
        let path = format!("/users/{user}");
        encode_rate_limit_request("bench", &[("path", &path), ("remote_address", &address), ("user", &user)])
    });
    for store in [None, Some(redis.url())] {
        let servers = variants.map(|(name, settings, key)| {
            let rule = format!("{{ name: r, key: {key}, limits: [{{ fixed: 1G/hour }}] }}");
            let policy = format!("domain: bench\nattributes: {{ user: {{}} }}\n{settings}\nrules: [{rule}]");
            let (on_redis, started) = (|url: &String| BenchmarkedServer::on_redis(&policy, url), Instant::now());
            let server = store.as_ref().map_or_else(|| BenchmarkedServer::in_memory(&policy), on_redis);
            println!("{name}: ready after {:.1} s", started.elapsed().as_secs_f64());
            (name, server)
        });
        let cases = servers
            .each_ref()
            .map(|(name, server)| BenchmarkCase { name: (*name).into(), ..server.benchmark_case(&source) });
        schedule.compare_cases(&servers[0].1.name, &cases);
    }
}
