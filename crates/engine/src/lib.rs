//! This crate is the core of Tidegate. It decides whether a request may pass, and depends on no transport.
//!
//! ```text
//! Request ─▶ ChargePlan ─▶ Store ─▶ CounterReadings ─▶ Decision
//! ```
//!
//! The crate exists for the `tidegate` binary, and its interface may change in any release.

// Each module in this list imports only the modules that are listed above it.
pub mod log_throttle;

pub mod limit;

pub mod llm;

pub mod request;

pub mod store;

pub mod policy;

pub mod engine;

#[cfg(test)]
mod test_support;
