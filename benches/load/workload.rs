//! The requests that a benchmark sends. `policies/` holds the limits that they meet.

use std::{net::Ipv4Addr, sync::Arc};

use envoy_types::pb::envoy::{
    extensions::common::ratelimit::v3::{RateLimitDescriptor, rate_limit_descriptor::Entry},
    service::ratelimit::v3::RateLimitRequest,
};

use crate::generator::{Source, frame};

const KEYS: u32 = 100_000;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Workload {
    One,
    Three,
    Sms,
}

impl Workload {
    pub const ALL: &[Self] = &[Self::One, Self::Three, Self::Sms];

    pub fn title(self) -> &'static str {
        match self {
            Self::One => "One limit, per user",
            Self::Three => "Three limits: per user, per address, and one hot limit per route",
            Self::Sms => "The SMS policy: seven limits, a ban, a budget and a ticket",
        }
    }

    /// Also its policy's file name.
    pub fn domain(self) -> &'static str {
        match self {
            Self::One | Self::Three => "bench",
            Self::Sms => "sms",
        }
    }

    /// Requests of clients chosen at random.
    pub fn source(self) -> Source {
        let messages: Vec<_> = (0..KEYS).map(|key| frame(&self.request(key))).collect();
        Arc::new(move || fastrand::choice(&messages).cloned())
    }

    /// The request of client number `key`.
    pub fn request(self, key: u32) -> RateLimitRequest {
        let user = ("user", format!("user-{key}"));
        let address = ("remote_address", Ipv4Addr::from_bits(Ipv4Addr::new(198, 18, 0, 0).to_bits() + key).to_string());
        let entries = match self {
            Self::One => vec![user],
            Self::Three => vec![user, address, ("route", "search".into())],
            Self::Sms => vec![
                ("method", "POST".into()),
                ("path", "/sms/send".into()),
                address,
                ("phone", format!("138{key:08}")),
            ],
        };
        request_for(self.domain(), entries)
    }
}

/// With a descriptor for each entry.
pub fn request_for(domain: &str, entries: Vec<(&str, String)>) -> RateLimitRequest {
    let descriptor = |(key, value): (&str, String)| RateLimitDescriptor {
        entries: vec![Entry { key: key.into(), value }],
        ..Default::default()
    };
    RateLimitRequest {
        domain: domain.into(),
        descriptors: entries.into_iter().map(descriptor).collect(),
        hits_addend: 0,
    }
}
