//! What Tidegate tells the outside, behind the engine's traits.

mod address_watch;
mod prometheus;
mod reporter;

pub use prometheus::{MetricsError, install_metrics};
pub use reporter::Reporter;
