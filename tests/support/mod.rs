//! Starts real servers on loopback, for the unit tests, the end-to-end tests and the benchmarks.

#![allow(dead_code, reason = "each user needs a different part")]
#![allow(clippy::unwrap_used, clippy::panic, reason = "a missing server must fail the run")]

pub mod cluster;
pub mod process;
pub mod redis;
pub mod relay;
