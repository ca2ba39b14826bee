//! A whole deployment: two instances on one Redis, Envoy before one and NGINX before the other.

use std::fs;

use super::{
    app::App,
    http::{self, Call},
    proxy::Proxy,
    tidegate::Tidegate,
};
use crate::support::{
    process::{eventually, repository},
    redis::Redis,
};

pub struct Stack {
    /// Envoy, then NGINX.
    pub proxies: [Proxy; 2],
    pub instances: [Tidegate; 2],
    pub redis: Redis,
    pub app: App,
}

/// A shipped policy, with the changes that an operator would make. The tests stand where a load
/// balancer would, so that they can come from any address.
pub fn example(name: &str, edits: &[(&str, &str)]) -> String {
    let text = fs::read_to_string(repository().join(format!("examples/{name}.yaml"))).unwrap();
    super::edit(text + "client_ip: { trusted_proxies: [127.0.0.1] }\n", edits)
}

impl Stack {
    /// With the shipped proxy configs of this name.
    pub fn start(name: &str, policy: &str, app: App) -> Self {
        let redis = Redis::start();
        let instances = [(); 2].map(|()| Tidegate::on_redis(policy, &redis));
        let proxies = [
            Proxy::start(&format!("envoy/{name}.yaml"), &instances[0], &app),
            Proxy::start(&format!("nginx/{name}.conf"), &instances[1], &app),
        ];
        Self { proxies, instances, redis, app }
    }

    /// Through Envoy for an even `turn`, and NGINX for an odd one.
    pub fn post(&self, turn: usize, client: &str, target: &str, json: &serde_json::Value) -> Call {
        let call = http::post(self.proxies[turn % 2].port, target, json.to_string());
        call.header("content-type", "application/json").header("x-forwarded-for", client)
    }

    /// Waits until the instances have settled this many tickets between them.
    pub fn await_outcomes(&self, expected: usize) {
        let settled = |instance: &Tidegate| instance.outcomes("settled");
        let what = format!("{expected} outcomes are settled");
        eventually(&what, || self.instances.iter().map(settled).sum::<usize>() == expected);
    }
}
