//! How a request ended, and the sets of endings that `refund_on` and `reset_on` list.

use std::ops::RangeInclusive;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outcome {
    pub status: u16,
    pub name: Option<&'static str>,
}

impl Outcome {
    /// NGINX's status for a client that hung up. It belongs to no class, or hanging up would earn
    /// a refund for work that was done.
    pub const CLIENT_ABORT: u16 = 499;

    pub const VERIFIED: &str = "verified";
    pub const UNDELIVERED: &str = "undelivered";
}

impl From<u16> for Outcome {
    fn from(status: u16) -> Self {
        Self { status, name: None }
    }
}

#[derive(Debug, Default)]
pub struct Outcomes {
    pub statuses: Vec<RangeInclusive<u16>>,
    pub names: Vec<&'static str>,
}

impl Outcomes {
    pub fn is_empty(&self) -> bool {
        self.statuses.is_empty() && self.names.is_empty()
    }

    pub fn contain(&self, outcome: Outcome) -> bool {
        self.statuses.iter().any(|range| range.contains(&outcome.status))
            || outcome.name.is_some_and(|name| self.names.contains(&name))
    }
}
