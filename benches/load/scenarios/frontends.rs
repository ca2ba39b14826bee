//! Measures one limit through each frontend, and the latency that Tidegate adds to a request through a real proxy.

use std::time::Duration;

use envoy_types::pb::envoy::service::auth::v3::{
    AttributeContext, CheckRequest,
    attribute_context::{self, HttpRequest},
};
use tidegate_testkit::{
    e2e::{
        mock_server::MockServer,
        proxy::{ENVOY_AUTHZ_CONFIG_PATH, ENVOY_RLS_CONFIG_PATH, NGINX_CONFIG_PATH, ProxyProcess},
    },
    redis::RedisServer,
};

use crate::{
    benchmarked_server::{BenchmarkedServer, loopback},
    load_client::{CallProtocol, grpc_frame},
    load_generator::{LoadGenerator, random_client_messages},
    measurement::{BenchmarkCase, BenchmarkSchedule},
    mock_upstream::MockUpstream,
    workload::{Workload, client_user_id},
};

pub fn bench_without_proxy(redis: &RedisServer, schedule: BenchmarkSchedule) {
    let checks = random_client_messages(|client| {
        let headers = [("x-user-id".into(), client_user_id(client))].into();
        let http =
            HttpRequest { method: "GET".into(), host: "shop".into(), path: "/".into(), headers, ..Default::default() };
        let request = Some(attribute_context::Request { http: Some(http), ..Default::default() });
        grpc_frame(&CheckRequest { attributes: Some(AttributeContext { request, ..Default::default() }) })
    });
    // Both calls describe the same request, each in its proxy's headers.
    let http_calls = |route: &str, prefix: &str, peer: &str| {
        let head = format!(
            "GET /v1/{route}/bench HTTP/1.1\r\nhost: t\r\n\
             {prefix}-method: GET\r\n{prefix}-host: shop\r\n{prefix}-uri: /\r\n{prefix}-{peer}: 192.0.2.1"
        );
        random_client_messages(|client| format!("{head}\r\nx-user-id: {}\r\n\r\n", client_user_id(client)).into())
    };
    let subrequests = http_calls("auth-request", "x-tidegate", "peer");
    let forward_auth_calls = http_calls("forward-auth", "x-forwarded", "for");
    let policy = Workload::One.policy_yaml();
    for target in [BenchmarkedServer::in_memory(policy), BenchmarkedServer::on_redis(policy, &redis.url())] {
        let (grpc, http) = (target.address, loopback(target.tidegate.as_ref().unwrap().http_port));
        let frontends = [
            ("Rate limit", CallProtocol::ENVOY_RATE_LIMIT, grpc, &Workload::One.message_source()),
            ("ext_authz", CallProtocol::ENVOY_EXT_AUTHZ, grpc, &checks),
            ("auth_request", CallProtocol::Http, http, &subrequests),
            ("Forward auth", CallProtocol::Http, http, &forward_auth_calls),
        ];
        let cases = frontends.map(|(name, protocol, address, source)| BenchmarkCase {
            name: name.into(),
            load: LoadGenerator { protocol, ..LoadGenerator::closed_loop(address) },
            ..target.benchmark_case(source)
        });
        schedule.compare_cases(&target.name, &cases);
    }
}

/// Measures Envoy's rate-limit filter, Envoy's ext_authz and NGINX's `auth_request` against each proxy alone, at 1,000
/// requests a second.
pub fn bench_through_proxies(redis: &RedisServer, schedule: BenchmarkSchedule) {
    let target = BenchmarkedServer::on_redis(
        &Workload::One.policy_yaml().replace("domain: bench", "domain: quickstart"),
        &redis.url(),
    );
    let (app, unused) = (MockUpstream::start(Duration::ZERO).port.to_string(), MockServer::start());
    let source = random_client_messages(|client| {
        format!("GET / HTTP/1.1\r\nhost: shop\r\nx-user-id: {}\r\n\r\n", client_user_id(client)).into()
    });
    let (filter, include) = ("- name: envoy.filters.http.ratelimit", "include tidegate/protect.conf;");
    let without_filter = (filter, &*format!("{filter}\n                    disabled: true"));
    let without_include = (include, &*format!("location /unused {{ {include} }}"));
    let proxies = [
        ("Envoy alone", ENVOY_RLS_CONFIG_PATH, Some(without_filter)),
        ("Envoy's rate-limit filter", ENVOY_RLS_CONFIG_PATH, None),
        ("Envoy's ext_authz", ENVOY_AUTHZ_CONFIG_PATH, None),
        ("NGINX alone", NGINX_CONFIG_PATH, Some(without_include)),
        ("NGINX's auth_request", NGINX_CONFIG_PATH, None),
    ];
    let proxies = proxies.map(|(name, config, edit)| {
        let edits: Vec<_> = edit.into_iter().chain([("9000", &*app)]).collect();
        (name, ProxyProcess::start_with_config_edits(config, target.tidegate.as_ref().unwrap(), &unused, &edits))
    });
    let cases = proxies.each_ref().map(|(name, proxy)| BenchmarkCase {
        name: (*name).into(),
        load: LoadGenerator {
            protocol: CallProtocol::Http,
            calls_per_second: Some(1000),
            ..LoadGenerator::closed_loop(loopback(proxy.port))
        },
        ..target.benchmark_case(&source)
    });
    schedule.compare_cases("Proxy", &cases);
}
