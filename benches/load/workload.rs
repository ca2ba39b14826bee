//! The requests that a benchmark sends. `policies/` holds the limits that they meet.

use std::net::Ipv4Addr;

use envoy_types::pb::envoy::{
    extensions::common::ratelimit::v3::{RateLimitDescriptor, rate_limit_descriptor::Entry},
    service::ratelimit::v3::RateLimitRequest,
};

pub const KEYS: u32 = 100_000;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Workload {
    One,
    Three,
}

impl Workload {
    pub const ALL: &[Self] = &[Self::One, Self::Three];

    pub fn title(self) -> &'static str {
        match self {
            Self::One => "One limit, per user",
            Self::Three => "Three limits: per user, per address, and one hot limit per route",
        }
    }

    /// The request of client number `key`.
    pub fn request(self, key: u32) -> RateLimitRequest {
        let mut entries = vec![("user", format!("user-{key}"))];
        if let Self::Three = self {
            let address = Ipv4Addr::from_bits(Ipv4Addr::new(198, 18, 0, 0).to_bits() + key);
            entries.extend([("remote_address", address.to_string()), ("route", "search".into())]);
        }
        let descriptor = |(key, value): (&str, String)| RateLimitDescriptor {
            entries: vec![Entry { key: key.into(), value }],
            ..Default::default()
        };
        RateLimitRequest {
            domain: "bench".into(),
            descriptors: entries.into_iter().map(descriptor).collect(),
            hits_addend: 0,
        }
    }
}
