//! Runs the real binary with real Redis, Envoy and NGINX, all on loopback.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "tests")]

mod rig;
#[path = "../support/mod.rs"]
mod support;

mod check_api;
mod cli;
mod cluster;
mod concurrency;
mod datacenters;
mod exactness;
mod ext_authz;
mod failover;
mod gate;
mod grpcurl;
mod ladder;
mod login;
mod nginx;
mod observability;
mod outages;
mod outcomes;
mod pacing;
mod proxies;
mod ratelimit;
mod reload;
mod rls;
mod secrets;
mod serving;
mod sms;
mod store_access;
mod tcp;
mod transfer;
