//! Decides requests. The engine turns a request into a charge plan, has the store apply the charge plan, and derives
//! the verdict from the counter readings. It knows nothing of frontend protocols or of Redis.

mod admission;
mod alert_delivery;
mod block_index;
mod budget_counters;
mod budgets;
mod challenge;
mod charge_guard;
mod client_name;
mod conversions;
mod costs;
mod counted_keys;
mod credits;
mod decision;
mod domains;
mod holds;
mod incidents;
mod inspection;
mod key_names;
mod known_client;
mod limit_alerts;
mod limit_status;
mod missing_keys;
mod observer;
mod outcome_monitor;
mod outcomes;
mod overrides;
mod planner;
mod proxy_retries;
mod record_labels;
mod refusal;
mod relayed_outcomes;
mod repeat_charges;
mod request_client;
mod shared_flag;
mod ticket_links;
mod token_settlement;
mod usage;
mod usage_report;
mod verdict;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

pub use admission::AdmissionLimiter;
pub use alert_delivery::{AlertDeliveryResult, AlertDispatcher, AlertSink, SendAlertFuture};
pub use block_index::BlockIndex;
pub use budget_counters::BudgetCounter;
pub use challenge::{CaptchaResult, CaptchaVerifier, VerifyCaptchaFuture};
pub use client_name::ClientName;
pub use conversions::RecipientReportError;
pub use counted_keys::{CountedKey, most_severe_refusal};
pub use credits::{Credit, CreditError, CreditReceipt};
pub use decision::Decision;
pub use domains::{Domain, Domains};
pub use holds::{ResponseHold, ResponseHoldLimiter};
pub use incidents::IncidentAlert;
pub use inspection::InspectedCounter;
pub use known_client::{GivenValue, KnownClient, ValueScope};
pub use limit_alerts::{AlertLevel, AlertSubject, LimitAlert};
pub use limit_status::LimitStatus;
pub use observer::Observer;
pub use overrides::{BlockCondition, OperatorOverrides};
pub use planner::MAX_COUNTERS_PER_REQUEST;
pub use record_labels::{NewRecordLabel, RecordLabelQueue};
pub use refusal::Refusal;
pub use repeat_charges::{RepeatedBudgetCharge, RepeatedChargeError};
pub use request_client::RequestClient;
pub use usage::ReportedUsage;
pub use usage_report::{KeyUsage, KeyUsagePage, MissingWindows, UsageReport, UsageReportError, WindowChoice};
pub use verdict::Verdict;

use self::{
    charge_guard::ChargeRollbackGuard, decision::PendingDecision, planner::PlannedRequest,
    ticket_links::ProxyTicketLink,
};
use crate::{
    limit::{Clock, SystemClock},
    request::{KeyedHasher, PROXY_REQUEST_REFERENCE_HEADER, Request},
    store::{ChargePlan, ChargePlanMode, CounterReadings, Store, ticket},
};

/// Reports that the store failed and no fallback decided the request, so the caller's own failure mode applies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the store is unavailable")]
pub struct StoreDown;

/// Says who will report that a request's code was verified.
#[derive(Clone, Copy, PartialEq, Eq)]
enum OutcomeReporter {
    Caller,
    Tidegate,
}

/// Decides requests and settles their outcomes. Each worker has its own engine, and so its own store connections.
#[derive(Clone)]
pub struct Engine {
    pub domains: Arc<Domains>,
    pub store: Arc<dyn Store>,
    pub store_timeout: Duration,
    pub hold_limiter: Arc<ResponseHoldLimiter>,
    pub admission_limiter: AdmissionLimiter,
    pub hasher: KeyedHasher,
    /// Conditions on the time of day use this clock. Counters use the store's.
    pub clock: Arc<dyn Clock>,
}

impl Engine {
    /// Creates an engine with no domains and no room for held requests, for callers that build their own charge plans.
    pub fn with_store(store: Arc<dyn Store>, store_timeout: Duration) -> Self {
        let holds = Arc::new(ResponseHoldLimiter::new(Duration::ZERO, 0));
        Self {
            domains: Arc::default(),
            store,
            store_timeout,
            hold_limiter: holds,
            admission_limiter: AdmissionLimiter::default(),
            hasher: KeyedHasher::new(b""),
            clock: Arc::new(SystemClock),
        }
    }

    /// Gives the request its time, if the domain's policy tests the time and the request has none yet.
    pub fn set_request_time(&self, domain: &Domain, request: &Request<'_>) {
        if domain.policy.tests_time {
            request.time.get_or_init(|| self.clock.now());
        }
    }

    /// Checks a request against the domain's policy, charges the limits that apply, and returns the decision.
    pub async fn decide<'d>(&self, domain: &'d Domain, request: &Request<'_>) -> Result<Decision<'d>, StoreDown> {
        self.decide_reported_by(OutcomeReporter::Caller, domain, request).await
    }

    /// Decides a call to send or verify one of Tidegate's own codes. Tidegate settles such a send by its ticket, so
    /// nothing is stored under the recipient.
    pub async fn decide_code_call<'d>(
        &self,
        domain: &'d Domain,
        request: &Request<'_>,
    ) -> Result<Decision<'d>, StoreDown> {
        self.decide_reported_by(OutcomeReporter::Tidegate, domain, request).await
    }

    async fn decide_reported_by<'d>(
        &self,
        reporter: OutcomeReporter,
        domain: &'d Domain,
        request: &Request<'_>,
    ) -> Result<Decision<'d>, StoreDown> {
        let mut timeout_start = Instant::now();
        let started = request.admission.map_or(timeout_start, |admission| admission.queued_at);
        let admission_permit = match request.admission {
            Some(admission) => admission.permit.lock().take(),
            None => match self.admission_limiter.try_acquire() {
                None => {
                    let admission = Box::pin(self.admission_limiter.wait(request.deadline)).await;
                    timeout_start = Instant::now();
                    admission.permit.into_inner()
                }
                permit => permit,
            },
        };
        if admission_permit.is_none() {
            // A request that times out in the admission queue still proceeds, but its wait counts against the store
            // timeout.
            timeout_start = started;
        }
        let (mut charge_plan, mut pending) = self.plan_charges(domain, request, false);
        if pending.captcha_token.is_some() {
            // The future is boxed so that requests without a captcha token do not pay for its size.
            if Box::pin(self.verify_captcha_if_challenged(domain, request, &charge_plan, &pending)).await {
                (charge_plan, pending) = self.plan_charges(domain, request, true);
            }
            timeout_start = Instant::now();
        }

        let hold_permit = self.hold_limiter.reserve(&mut charge_plan, request, &*domain.observer);
        let charge_plan = Arc::new(charge_plan);
        let mut charge_guard = (hold_permit.is_some() || charge_plan.takes_concurrency_slots()).then(|| {
            ChargeRollbackGuard::spawn_charge(
                self.store.clone(),
                charge_plan.clone(),
                self.store_deadline(timeout_start, request.deadline),
            )
        });
        let readings = match &mut charge_guard {
            Some(charge_guard) => charge_guard.readings().await,
            None => self.apply(&charge_plan, timeout_start, request.deadline).await,
        };
        drop(admission_permit);
        let decision = readings.and_then(|readings| pending.finish(&charge_plan, &readings));
        if !request.dry_run {
            if let Ok(decision) = &decision {
                domain.record_decision(decision, request);
                self.label_new_bans(domain, request, decision);
            }
            domain.observer.on_decision(&domain.policy, request, decision.as_ref().ok(), started.elapsed());
        }

        let mut decision = decision?;
        if reporter == OutcomeReporter::Caller
            && !domain.recipient_ticket_kinds.is_empty()
            && decision.outcome_ticket.is_some()
        {
            let deadline = self.store_deadline(timeout_start, request.deadline);
            Box::pin(self.remember_send(domain, request, &decision, deadline)).await;
        }
        if let Some(mut guard) = charge_guard {
            let reference =
                request.header(PROXY_REQUEST_REFERENCE_HEADER).filter(|_| charge_plan.takes_concurrency_slots());
            guard.ticket_link = reference
                .zip(decision.outcome_ticket.as_ref())
                .map(|(reference, ticket)| ProxyTicketLink::new(self, reference, ticket).into());
            match (hold_permit, decision.delay()) {
                (None, _) | (_, Duration::ZERO) => guard.keep_charges(),
                (Some(hold_permit), delay) => {
                    decision.response_hold = Some(
                        ResponseHold::begin(hold_permit, delay, request.deadline, guard, domain.observer.clone())
                            .into(),
                    );
                }
            }
        }
        Ok(decision)
    }

    /// Works out which counters a request charges, marks the charges that may be refunded later, and adds a ticket if
    /// any limit depends on the request's outcome.
    fn plan_charges<'d>(
        &self,
        domain: &'d Domain,
        request: &Request<'_>,
        has_solved_captcha: bool,
    ) -> (ChargePlan, PendingDecision<'d>) {
        self.set_request_time(domain, request);
        let (policy, overrides) = (&domain.policy, &self.domains.overrides);
        let PlannedRequest { mut charge_plan, pending_decision: pending, notes } =
            planner::plan_request(policy, request, overrides, &self.hasher, has_solved_captcha);
        overrides.record_digest_changes(&notes.digest_changes);
        overrides.record_rotated_keys(&charge_plan.charges);
        domain.record_planning_notes(&notes);
        for (charge, limit_status) in charge_plan.charges.iter_mut().zip(&pending.limit_statuses) {
            charge.refundable |= domain.has_seen_negative_cost(limit_status.rule_index);
        }
        if charge_plan.mode == ChargePlanMode::Decide {
            let lifetime = domain.outcome_monitor.ticket_lifetime(policy, request, &pending.limit_statuses);
            charge_plan.ticket_key_and_lifetime =
                lifetime.and_then(|lifetime| Some((ticket::new_ticket_key(&charge_plan.charges)?, lifetime)));
        }
        (charge_plan, pending)
    }

    /// Runs the periodic background work: reads budgets, and checks for missing keys and outcomes.
    /// One worker calls this method about once a second.
    pub async fn tick(&self, now: Instant) {
        for domain in self.domains.all() {
            self.read_budgets(&domain).await;
            domain.missing_key_detector.tick(&domain.policy, &*domain.observer, now);
            self.check_outcome_arrival(&domain, now).await;
        }
    }

    /// Applies a charge plan to the store. The call fails at `deadline`, or once the store timeout has passed since
    /// `timeout_start`, whichever is earlier.
    pub async fn apply(
        &self,
        charge_plan: &Arc<ChargePlan>,
        timeout_start: Instant,
        deadline: Option<Instant>,
    ) -> Result<CounterReadings, StoreDown> {
        if charge_plan.charges.is_empty() {
            return Ok(CounterReadings::new());
        }
        self.store.apply(charge_plan, self.store_deadline(timeout_start, deadline)).await.map_err(|_| StoreDown)
    }

    /// Refunds the charges of a charge plan that passed. If the store fails, the charges remain.
    pub async fn undo_charges(&self, charge_plan: &ChargePlan, readings: &CounterReadings) {
        self.store.undo(charge_plan, readings, self.background_store_deadline()).await.ok();
    }

    /// Returns when a store call must end: after the store timeout, or at the caller's deadline if that is earlier.
    pub fn store_deadline(&self, timeout_start: Instant, caller_deadline: Option<Instant>) -> Instant {
        let timeout_at = timeout_start + self.store_timeout;
        caller_deadline.map_or(timeout_at, |caller_deadline| caller_deadline.min(timeout_at))
    }
}

#[cfg(test)]
mod tests;
