//! Knows the APIs of language models: their endpoints, their errors, and how their responses report tokens.
//!
//! Everything here is a pure function of bytes. Responses are read as they pass, in memory that does not grow with
//! their length.

mod api;
mod error_body;
mod event_stream;
mod json_scanner;
pub mod json_values;
mod observed_response;
mod response_meter;
mod stream_usage;
mod token_estimate;
mod tokens;

pub use api::{Api, Endpoint};
pub use error_body::ErrorFormat;
pub use response_meter::{ModelCall, ResponseFormat, ResponseMeter};
pub use stream_usage::{UsageFilter, request_with_stream_usage};
pub use token_estimate::{TokenEstimator, estimate_tokens};
pub use tokens::{PerTokenKind, TokenKind};

#[cfg(test)]
mod tests;
