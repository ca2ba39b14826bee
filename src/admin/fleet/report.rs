//! Defines what instances tell each other. The summary and the details are stored as JSON, and other versions read
//! them, so a new field needs a default.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tidegate_engine::{limit::Time, store::LeaseReport};

use crate::telemetry::Activity;

/// An instance reports every second, and is silent once its last report is this old.
pub const SILENT_AFTER: Duration = Duration::from_secs(5);

/// Holds the small part of a report, which is always published and has nothing private.
#[derive(Default, Serialize, Deserialize)]
pub struct Summary {
    pub name: String,
    pub version: String,
    pub policy_digest: String,
    pub phase: Phase,
    pub uptime: Duration,
    pub store_up: bool,
    pub reload_failed: bool,
    /// Covers the budgets that have a `lease` and no key.
    pub leases: Vec<LeaseReport>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    #[default]
    Ready,
    Stopping,
    /// The instance is not listed. Its last summary stays, so that a killed predecessor stays hidden.
    Stopped,
}

/// Holds the large part of a report, which is encrypted, and is published only while somebody is watching.
#[derive(Default, Serialize, Deserialize)]
pub struct Details {
    pub activity: Activity,
    /// Covers the highest spenders of the budgets that have a `lease` and a key.
    pub leases: Vec<LeaseReport>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MissingDetails {
    NotPublished,
    OtherSecret,
}

pub struct InstanceReport {
    /// The id is random, and differs after a restart.
    pub id: String,
    pub reported_at: Time,
    pub summary: Summary,
    pub details: Result<Details, MissingDetails>,
}
