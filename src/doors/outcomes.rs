//! What the doors for outcomes share.

use super::Doors;
use crate::{
    engine::{StoreDown, Usage},
    policy::Outcome,
    throttle::Throttle,
};

/// What the holder of a ticket has to tell.
#[derive(Debug)]
pub enum Report {
    /// `status` is 0 where there was no response, and `None` where it cannot be read, which leaves
    /// the ticket unspent.
    Ended {
        status: Option<u64>,
        usage: Usage,
    },
    Alive,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum ReportError {
    #[error("the ticket is unknown, used or expired")]
    UnknownTicket,
    #[error("the status is not a number from 100 to 599")]
    BadStatus,
    #[error("a usage is not a number of 0 or more")]
    BadUsage,
    #[error("a request that is `alive` has no status or usage yet")]
    AliveAndEnded,
    #[error(transparent)]
    StoreDown(#[from] StoreDown),
}

impl Report {
    /// Unlike a proxy's log, an application can be told of a mistake, and try again.
    pub(super) fn from_application(status: Option<u64>, usage: Usage, alive: bool) -> Result<Self, ReportError> {
        match (alive, status) {
            (true, None) if usage.is_empty() => Ok(Self::Alive),
            (true, _) => Err(ReportError::AliveAndEnded),
            (false, _) if usage.is_readable() => Ok(Self::Ended { status, usage }),
            (false, _) => Err(ReportError::BadUsage),
        }
    }
}

impl Doors {
    pub(super) async fn report(&self, ticket: &[u8], report: &Report, door: &'static str) -> Result<(), ReportError> {
        let (known, success) = match report {
            Report::Alive => (self.engine.renew(ticket).await, "renewed"),
            Report::Ended { status, usage } => {
                let status = match status.map(u16::try_from) {
                    Some(Ok(0)) => Outcome::CLIENT_ABORT,
                    Some(Ok(status @ 100..=599)) => status,
                    _ => {
                        note_unreadable(door);
                        return Err(ReportError::BadStatus);
                    }
                };
                (self.engine.report(ticket, status, usage).await, "settled")
            }
        };
        count(door, known.map_or("lost", |known| if known { success } else { "unknown" }));
        known?.then_some(()).ok_or(ReportError::UnknownTicket)
    }

    /// Takes the outcome of a request that ended before its proxy had a ticket.
    pub(super) async fn abandon(&self, reference: &[u8], door: &'static str) {
        if self.engine.abandon(reference).await.is_err() {
            count(door, "lost");
        }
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

pub(super) fn count(door: &'static str, result: &'static str) {
    metrics::counter!("tidegate_outcomes_total", "door" => door, "result" => result).increment(1);
}

pub(super) fn parse_status(digits: &[u8]) -> Option<u64> {
    str::from_utf8(digits).ok()?.trim().parse().ok()
}
