//! Validates reported outcomes and passes them to the engine, for all frontends that receive outcomes.

use std::cell::RefCell;

use foldhash::HashMap;
use tidegate_engine::{
    engine::{RecipientReportError, ReportedUsage, StoreDown},
    log_throttle::LogThrottle,
    policy::Outcome,
    request::Request,
};

use super::{Frontend, UnknownDomainError};

/// Holds what a proxy or application reports about an allowed request: how it ended, or that it is still running.
#[derive(Debug)]
pub enum OutcomeReport {
    /// The request has ended. `outcome` is `None` if it was unreadable, and then the report changes no counter.
    Ended { outcome: Option<Outcome>, usage: ReportedUsage },
    /// The request is still running, so its ticket is renewed.
    Alive,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum OutcomeReportError {
    #[error("the ticket is unknown, used or expired")]
    UnknownTicket,
    #[error("no send to this recipient awaits an outcome")]
    UnknownSend,
    #[error("a report needs either `ticket`, or `domain` and `attributes`")]
    NoSingleTarget,
    #[error("`verified` is reported with `domain` and `attributes`, in place of `ticket`")]
    VerifiedByTicket,
    #[error("a report with no ticket has only the outcome `verified` or `undelivered`")]
    BadCodeOutcome,
    #[error(transparent)]
    BadRecipient(RecipientReportError),
    #[error(transparent)]
    UnknownDomain(#[from] UnknownDomainError),
    #[error("the status is not a number from 100 to 599")]
    BadStatus,
    #[error("the outcome is not `success`, `failure`, `verified`, `undelivered` or a status")]
    BadOutcome,
    #[error("a usage is not a number of 0 or more")]
    BadUsage,
    #[error("a request that is `alive` has no status or usage yet")]
    AliveAndEnded,
    #[error(transparent)]
    StoreDown(#[from] StoreDown),
}

impl OutcomeReport {
    /// Builds a report from a proxy's log. An outcome that the application stated replaces the status. If the stated
    /// outcome cannot be read, the request's charges stand, since the status may mean the opposite.
    pub(super) fn from_proxy(status: Option<u64>, stated_outcome: &[u8], usage: ReportedUsage) -> Self {
        static LOG: LogThrottle = LogThrottle::every_ten_seconds();
        // NGINX writes `-` for a header that is absent, unless its log format escapes JSON.
        if matches!(stated_outcome, b"" | b"-") {
            return Self::Ended { outcome: status.and_then(outcome_from_status), usage };
        }
        let outcome = Outcome::parse(stated_outcome);
        if outcome.is_none()
            && let Some(suppressed) = LOG.should_log()
        {
            tracing::warn!(
                suppressed,
                "X-Tidegate-Outcome is not `success`, `failure` or a status, so it refunds nothing"
            );
        }
        Self::Ended { outcome: outcome.or(Some(Outcome::UNKNOWN)), usage }
    }

    /// Builds a report from an application's call. Mistakes are returned as errors, because an application can try
    /// again and a proxy's log cannot.
    pub(super) fn from_application(
        status: Option<u64>,
        stated_outcome: &[u8],
        usage: ReportedUsage,
        alive: bool,
    ) -> Result<Self, OutcomeReportError> {
        match (alive, status, stated_outcome) {
            (true, None, b"") if usage.is_empty() => Ok(Self::Alive),
            (true, ..) => Err(OutcomeReportError::AliveAndEnded),
            _ if !usage.is_valid() => Err(OutcomeReportError::BadUsage),
            (.., b"") => Ok(Self::Ended { outcome: status.and_then(outcome_from_status), usage }),
            _ => {
                let outcome = Outcome::parse_any(stated_outcome);
                Ok(Self::Ended { outcome: Some(outcome.ok_or(OutcomeReportError::BadOutcome)?), usage })
            }
        }
    }
}

/// Converts an HTTP status to an outcome. A status of 0 means that the client hung up before any response.
fn outcome_from_status(status: u64) -> Option<Outcome> {
    match u16::try_from(status).ok()? {
        0 => Some(Outcome::CLIENT_ABORT.into()),
        status @ 100..=599 => Some(status.into()),
        _ => None,
    }
}

impl Frontend {
    /// Passes on an application's report, which is about a ticket or else about the recipient in `recipient`.
    pub(super) async fn report_from_application(
        &self,
        ticket: Option<&str>,
        domain: Option<&str>,
        recipient: &Request<'_>,
        report: &OutcomeReport,
    ) -> Result<(), OutcomeReportError> {
        let outcome = if let OutcomeReport::Ended { outcome, .. } = report { *outcome } else { None };
        match (ticket, domain, outcome) {
            (Some(_), None, Some(Outcome::CODE_VERIFIED)) => Err(OutcomeReportError::VerifiedByTicket),
            (Some(ticket), None, _) => self.report_outcome(ticket.as_bytes(), report, "report").await,
            (None, Some(domain), Some(outcome @ (Outcome::CODE_VERIFIED | Outcome::CODE_UNDELIVERED))) => {
                let domain = self.domain(domain.as_bytes(), "report")?;
                let is_found = match self.engine.settle_by_recipient(&domain, recipient, outcome).await {
                    Ok(is_found) => Ok(is_found),
                    Err(RecipientReportError::StoreDown(error)) => Err(error),
                    Err(error) => return Err(OutcomeReportError::BadRecipient(error)),
                };
                count_settlement("report", is_found, "settled");
                is_found?.then_some(()).ok_or(OutcomeReportError::UnknownSend)
            }
            (None, Some(_), _) => Err(OutcomeReportError::BadCodeOutcome),
            _ => Err(OutcomeReportError::NoSingleTarget),
        }
    }

    pub(super) async fn report_outcome(
        &self,
        ticket: &[u8],
        report: &OutcomeReport,
        frontend: &'static str,
    ) -> Result<(), OutcomeReportError> {
        let (ticket_found, success_label) = match report {
            OutcomeReport::Alive => (self.engine.renew_ticket(ticket).await, "renewed"),
            OutcomeReport::Ended { outcome: Some(outcome), usage } => {
                (self.engine.settle_or_relay(ticket, *outcome, usage).await, "settled")
            }
            OutcomeReport::Ended { outcome: None, .. } => {
                record_unreadable_outcome(frontend);
                return Err(OutcomeReportError::BadStatus);
            }
        };
        count_settlement(frontend, ticket_found, success_label);
        ticket_found?.then_some(()).ok_or(OutcomeReportError::UnknownTicket)
    }

    /// Reports a request that ended before its proxy had received Tidegate's decision and the ticket in it.
    pub(super) async fn report_abandoned_request(&self, reference: &[u8], frontend: &'static str) {
        if self.engine.abandon_request(reference).await.is_err() {
            count_outcome_report(frontend, "lost");
        }
    }
}

fn count_settlement(frontend: &'static str, is_found: Result<bool, StoreDown>, success_label: &'static str) {
    count_outcome_report(
        frontend,
        is_found.map_or("lost", |is_found| if is_found { success_label } else { "unknown" }),
    );
}

/// Counts and logs an outcome that could not be read. Its content is not logged, since it may be anything.
pub(super) fn record_unreadable_outcome(frontend: &'static str) {
    static LOG: LogThrottle = LogThrottle::every_ten_seconds();
    count_outcome_report(frontend, "unreadable");
    if let Some(suppressed) = LOG.should_log() {
        tracing::warn!(
            door = frontend,
            suppressed,
            "an outcome cannot be read; compare the proxy's config with the shipped one"
        );
    }
}

pub(super) fn count_outcome_report(frontend: &'static str, result: &'static str) {
    thread_local! {
        /// Each worker keeps its counters, because the metrics recorder takes a shared lock to find one.
        static COUNTERS: RefCell<HashMap<[&'static str; 2], metrics::Counter>> = RefCell::default();
    }
    let register = || metrics::counter!("tidegate_outcomes_total", "door" => frontend, "result" => result);
    COUNTERS.with_borrow_mut(|counters| counters.entry([frontend, result]).or_insert_with(register).increment(1));
}

pub(super) fn parse_http_status(digits: &[u8]) -> Option<u64> {
    str::from_utf8(digits).ok()?.trim().parse().ok()
}
