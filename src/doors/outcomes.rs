//! What the doors for outcomes share.

use super::Doors;
use crate::{engine::StoreDown, policy::Statuses, throttle::Throttle};

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum ReportError {
    #[error("the ticket is unknown, used or expired")]
    UnknownTicket,
    #[error("the status is not a number from 100 to 599")]
    BadStatus,
    #[error(transparent)]
    StoreDown(#[from] StoreDown),
}

impl Doors {
    /// `status` is 0 where there was no response, and `None` where it cannot be read, which leaves
    /// the ticket unspent.
    pub(super) async fn report(
        &self,
        ticket: &[u8],
        status: Option<u64>,
        door: &'static str,
    ) -> Result<(), ReportError> {
        let result = match status.map(u16::try_from) {
            Some(Ok(0)) => self.settle(ticket, Statuses::CLIENT_ABORT).await,
            Some(Ok(status @ 100..=599)) => self.settle(ticket, status).await,
            _ => Err(ReportError::BadStatus),
        };
        match result {
            Ok(()) => count(door, "settled"),
            Err(ReportError::UnknownTicket) => count(door, "unknown"),
            Err(ReportError::BadStatus) => note_unreadable(door),
            Err(ReportError::StoreDown(_)) => count(door, "lost"),
        }
        result
    }

    async fn settle(&self, ticket: &[u8], status: u16) -> Result<(), ReportError> {
        self.engine.settle(ticket, status).await?.then_some(()).ok_or(ReportError::UnknownTicket)
    }
}

/// Its content is not logged, since it may be anything.
pub(super) fn note_unreadable(door: &'static str) {
    static LOG: Throttle = Throttle::occasional();
    count(door, "unreadable");
    if let Some(suppressed) = LOG.admit() {
        tracing::warn!(door, suppressed, "an outcome cannot be read; compare the proxy's config with the shipped one");
    }
}

fn count(door: &'static str, result: &'static str) {
    metrics::counter!("tidegate_outcomes_total", "door" => door, "result" => result).increment(1);
}

pub(super) fn parse_status(digits: &[u8]) -> Option<u64> {
    str::from_utf8(digits).ok()?.trim().parse().ok()
}
