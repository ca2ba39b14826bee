//! Produces metrics, log lines, traces and the console's figures, by implementing the engine's `Observer` trait.

mod activity;
mod budget_gauges;
mod buffered_histogram;
mod observer;
mod per_worker;
mod prometheus;
mod proxy_address;
mod traces;
mod verdict_counts;
mod zero_on_drop_gauge;

pub use activity::{Activity, ActivityRecorder, ClientRefusals, ClientSpend, RateHistory, VerdictSeries};
pub use observer::TelemetryObserver;
pub use prometheus::{MetricsError, install_metrics};
pub use traces::Tracer;
