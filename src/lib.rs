//! Tidegate: exact, shared rate limits for Envoy, NGINX and applications.
//!
//! This crate is the transport around `tidegate_engine`: its frontends translate each protocol into requests for the
//! engine. Tidegate's public interface is its command line and its protocols, so the library exports only [`run`].

// Each module in this list imports only the modules that are listed above it.
mod cipher;

mod clients;

mod telemetry;

mod frontend;

mod record;

mod admin;
mod compat;
mod otp;
mod replay;

mod cases;

mod server;

mod cli;

#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzzing;

pub use cli::run;
