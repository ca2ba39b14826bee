//! Plays a case's steps through an engine of its own, and explains the first request that goes wrong.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use tidegate_engine::{
    engine::{Decision, Domain, Engine, RecipientReportError, ReportedUsage, StoreDown},
    limit::{Clock, ManualClock},
    policy::{Outcome, SettlementConfig, SourcePosition},
    request::RequestAttributes,
    store::{StoreBuilder, StoreStack, TimeSource},
};

use super::{
    Case,
    case::{Action, Ending, RequestStep, Step},
    clock,
    outcome::CaseOutcome,
    request::{CodeCall, RequestTemplate},
};
use crate::admin::{self, api::ExplainResponse};

/// The memory store never waits, so this matters only if the process is suspended.
const STORE_TIMEOUT: Duration = Duration::from_hours(1);

pub struct CaseFailure {
    pub step_at: SourcePosition,
    /// This sentence says which repeat failed, at what time, and how.
    pub message: String,
    /// Explains the step's request, if it has one, with the counters as that request found them.
    pub explanation: Option<ExplainResponse>,
}

#[derive(Debug, thiserror::Error)]
enum StepError {
    #[error("{}", .0.join("; "))]
    Unexpected(Vec<String>),
    #[error("the balance cannot take this amount")]
    Credit,
    #[error("the outcome cannot be reported: {0}")]
    Report(#[from] RecipientReportError),
    #[error(transparent)]
    Store(#[from] StoreDown),
}

/// Runs a case on empty counters. It stops at the first failure, because later steps build on earlier ones.
pub async fn run_case(domain: &Arc<Domain>, case: &Case) -> Result<(), CaseFailure> {
    let repeats = || case.steps.iter().flat_map(|step| (1..=step.times).map(move |repeat| (step, repeat)));
    let mut simulation = Simulation::new(domain, case);
    for (index, (step, repeat)) in repeats().enumerate() {
        let Err(error) = simulation.play(step, repeat).await else { continue };
        // The failed request has changed the counters, so the case is played again up to that request.
        simulation = Simulation::new(domain, case);
        for (step, repeat) in repeats().take(index) {
            simulation.play(step, repeat).await.ok();
        }
        let now = clock::format_time(simulation.clock.now(), &domain.policy.time_zone);
        let repeat_text = if step.times > 1 { format!("repeat {repeat} of {}, ", step.times) } else { String::new() };
        let (message, explanation) =
            (format!("{repeat_text}at {now}: {error}"), simulation.explain(step, repeat).await);
        return Err(CaseFailure { step_at: step.at, message, explanation });
    }
    Ok(())
}

/// Describes an allowed request whose outcome has not been reported.
struct OpenRequest {
    template: RequestTemplate,
    ticket: Option<String>,
}

struct Simulation<'c> {
    domain: &'c Arc<Domain>,
    clock: Arc<ManualClock>,
    stores: StoreStack,
    engine: Engine,
    /// Counts what has been played, to give each captcha token and each credit a name of its own.
    serial: usize,
    open_requests_by_id: HashMap<&'c str, Vec<OpenRequest>>,
    /// Holds the tickets of the sends whose code has not been entered, for each purpose and number.
    unverified_sends: HashMap<(usize, String), Vec<String>>,
}

impl<'c> Simulation<'c> {
    fn new(domain: &'c Arc<Domain>, case: &Case) -> Self {
        let clock = Arc::new(ManualClock::starting_at(case.start));
        let stores = StoreBuilder::new(TimeSource::simulated(clock.clone())).build();
        let engine =
            Engine { clock: clock.clone(), ..Engine::with_store(stores.connect_worker().store, STORE_TIMEOUT) };
        engine.domains.replace([domain.clone()]);
        let (open_requests_by_id, unverified_sends) = Default::default();
        Self { domain, clock, stores, engine, serial: 0, open_requests_by_id, unverified_sends }
    }

    async fn play(&mut self, step: &'c Step, repeat: u64) -> Result<(), StepError> {
        self.serial += 1;
        match &step.action {
            Action::Request(step) => self.request(step, repeat).await?,
            Action::Finish { id, outcome } => {
                for request in self.open_requests_by_id.remove(id.as_str()).unwrap_or_default() {
                    self.report(&request, outcome).await?;
                }
            }
            Action::Credit(credit) => {
                let id = self.serial.to_string();
                credit.apply(&self.engine, &self.stores, self.domain, &id).await.ok_or(StepError::Credit)?;
            }
            Action::SetClock(time) => self.clock.set(*time),
        }
        Ok(())
    }

    async fn request(&mut self, step: &'c RequestStep, repeat: u64) -> Result<(), StepError> {
        let (domain, mut template) = (self.domain, step.template.for_repeat(repeat));
        template.attributes.extend(step.captcha.map(|answer| answer.to_attribute(self.serial)));
        let decision = match (template.code_call, template.to_engine_request()) {
            (Some(_), request) => self.engine.decide_code_call(domain, &request).await?,
            (None, request) => self.engine.decide(domain, &request).await?,
        };
        let differences = step.expectation.as_ref().map(|expectation| expectation.differences(&decision));
        if let Some(differences) = differences.filter(|differences| !differences.is_empty()) {
            return Err(StepError::Unexpected(differences));
        }
        // A refused request does not reach the application, so it has no outcome.
        if decision.refusal.is_some() {
            return Ok(());
        }
        let request = OpenRequest { template, ticket: decision.outcome_ticket.clone() };
        if let Some(call) = request.template.code_call.filter(|call| call.is_send) {
            self.send_code(call, &request, &decision, &step.ending).await?;
        }
        match &step.ending {
            Ending::Never => {}
            Ending::AtOnce(outcome) => self.report(&request, outcome).await?,
            Ending::Later(id) => self.open_requests_by_id.entry(id).or_default().push(request),
        }
        Ok(())
    }

    /// Does with a send's ticket what the delivery of its message would do.
    async fn send_code(
        &mut self,
        call: CodeCall,
        request: &OpenRequest,
        decision: &Decision<'_>,
        ending: &Ending,
    ) -> Result<(), StoreDown> {
        let Some(ticket) = &request.ticket else { return Ok(()) };
        if decision.settlement_configs().any(|settlement| settlement.lists_outcome(Outcome::VERIFIED)) {
            self.unverified_sends.entry(self.recipient(call, request)).or_default().push(ticket.clone());
        } else if matches!(ending, Ending::Never)
            && !decision.settlement_configs().all(SettlementConfig::has_only_otp_outcomes)
        {
            self.engine.settle(ticket.as_bytes(), Outcome::SUCCESS.status, &ReportedUsage::default()).await?;
        }
        Ok(())
    }

    fn recipient(&self, call: CodeCall, request: &OpenRequest) -> (usize, String) {
        let request = request.template.to_engine_request();
        let attributes = RequestAttributes::new(&self.domain.policy.schema, &request);
        let number = attributes.get(call.phone_attribute).ok().and_then(<[_]>::first);
        (call.purpose_index, number.map(|number| number.normalized.to_string()).unwrap_or_default())
    }

    async fn report(&mut self, request: &OpenRequest, ending: &CaseOutcome) -> Result<(), StepError> {
        let CaseOutcome { mut outcome, ref usage } = *ending;
        match request.template.code_call {
            _ if outcome != Outcome::CODE_VERIFIED => {}
            Some(call) => {
                let tickets = self.unverified_sends.remove(&self.recipient(call, request));
                self.engine.settle_verified_code(&tickets.unwrap_or_default()).await;
            }
            // An application that sends its own codes answers the send with 200, and reports the code by its number.
            None => {
                self.engine.settle_by_recipient(self.domain, &request.template.to_engine_request(), outcome).await?;
                outcome = outcome.status.into();
            }
        }
        if let Some(ticket) = &request.ticket {
            self.engine.settle(ticket.as_bytes(), outcome, usage).await?;
        }
        Ok(())
    }

    async fn explain(&self, step: &Step, repeat: u64) -> Option<ExplainResponse> {
        let Action::Request(step) = &step.action else { return None };
        let template = step.template.for_repeat(repeat);

        admin::explain_whole_request(&self.engine, self.domain, template.to_engine_request()).await.ok()
    }
}
