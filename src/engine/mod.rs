//! Decides. It turns a request into a plan, has the store apply it, and reads the verdict from the
//! result. It knows no door's protocol and no Redis.

mod alert_delivery;
mod budgets;
mod challenge;
mod costs;
mod decision;
mod domains;
mod holds;
mod inspection;
mod keys;
mod missing_keys;
mod observer;
mod orders;
mod outcome_watch;
mod outcomes;
mod planner;
mod references;
mod refusal;
mod relayed_outcomes;
mod repeats;
mod resends;
mod revocable;
mod standing;
mod turns;
mod usage;
mod verdict;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

pub use alert_delivery::{AlertDelivery, AlertSink, DeliveryResult, Sending};
pub use budgets::{Alert, Level};
pub use challenge::{Verification, Verifier, Verifying};
pub use decision::Decision;
pub use domains::{Domain, Domains};
pub use holds::{Hold, Holds};
pub use inspection::Inspected;
pub use observer::Observer;
pub use orders::{NewDigests, Orders, Test};
pub use planner::MAX_COUNTERS;
pub use refusal::Refusal;
pub use resends::{RepeatCharge, RepeatError};
pub use standing::Standing;
pub use turns::Turns;
pub use usage::Usage;
pub use verdict::Verdict;

use self::{planner::Planner, references::Filing, revocable::Revocable};
use crate::{
    request::{Digester, REFERENCE_HEADER, Request},
    store::{Plan, Readings, Store},
};

/// The store failed, and the policy leaves the answer to the caller's own failure mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the store is unavailable")]
pub struct StoreDown;

/// Each worker has its own engine, so that it can have its own way to the store.
#[derive(Clone)]
pub struct Engine {
    pub domains: Arc<Domains>,
    pub store: Arc<dyn Store>,
    pub store_timeout: Duration,
    pub holds: Arc<Holds>,
    pub turns: Turns,
    pub digester: Digester,
}

impl Engine {
    /// For plans that hold no request back.
    pub fn on(store: Arc<dyn Store>, store_timeout: Duration) -> Self {
        let holds = Arc::new(Holds::new(Duration::ZERO, 0));
        Self {
            domains: Arc::default(),
            store,
            store_timeout,
            holds,
            turns: Turns::default(),
            digester: Digester::new(b""),
        }
    }

    pub async fn decide<'d>(&self, domain: &'d Domain, request: &Request<'_>) -> Result<Decision<'d>, StoreDown> {
        let started = Instant::now();
        let (mut turn, mut asked) = (self.turns.try_take(), started);
        if turn.is_none() {
            // With no turn it goes on all the same, but its wait has used up the store's time.
            turn = Box::pin(self.turns.wait(request.deadline)).await;
            asked = if turn.is_some() { Instant::now() } else { started };
        }
        let (mut plan, mut draft) = Planner::plan(domain, request, self, false);
        if draft.token.is_some() {
            // Boxed, so that the requests that bring no token do not carry its size.
            if Box::pin(self.solves_challenge(domain, request, &plan, &draft)).await {
                (plan, draft) = Planner::plan(domain, request, self, true);
            }
            asked = Instant::now();
        }

        let place = self.holds.reserve(&mut plan, request, &*domain.observer);
        let plan = Arc::new(plan);
        let mut revocable = (place.is_some() || plan.takes_slots())
            .then(|| Revocable::apply(self.store.clone(), plan.clone(), self.store_deadline(asked, request.deadline)));
        let readings = match &mut revocable {
            Some(revocable) => revocable.readings().await,
            None => self.apply(&plan, asked, request.deadline).await,
        };
        drop(turn);
        let decision = readings.and_then(|readings| draft.conclude(&plan, &readings));
        if !request.dry_run {
            if let Ok(decision) = &decision {
                domain.review(decision, request);
            }
            domain.observer.decided(&domain.policy, request, decision.as_ref().ok(), started.elapsed());
        }

        let mut decision = decision?;
        if let Some(mut charges) = revocable {
            let reference = request.header(REFERENCE_HEADER).filter(|_| plan.takes_slots());
            charges.filing = reference
                .zip(decision.ticket.as_ref())
                .map(|(reference, ticket)| Filing::new(self, reference, ticket).into());
            match (place, decision.delay()) {
                (None, _) | (_, Duration::ZERO) => charges.keep(),
                (Some(place), delay) => {
                    decision.hold =
                        Some(Hold::begin(place, delay, request.deadline, charges, domain.observer.clone()).into());
                }
            }
        }
        Ok(decision)
    }

    /// Does what no request waits for: it reads budgets, and watches for missing keys and outcomes.
    /// One worker calls it about once a second.
    pub async fn tend(&self, now: Instant) {
        for domain in self.domains.all() {
            self.read_budgets(&domain).await;
            domain.fade_refusals(now);
            domain.keys.tick(&domain.policy, &*domain.observer, now);
            self.watch_outcomes(&domain, now).await;
        }
    }

    /// Also for those who build their own plans. The store's timeout counts from `now`.
    pub async fn apply(
        &self,
        plan: &Arc<Plan>,
        now: Instant,
        deadline: Option<Instant>,
    ) -> Result<Readings, StoreDown> {
        if plan.charges.is_empty() {
            return Ok(Readings::new());
        }
        self.store.apply(plan, self.store_deadline(now, deadline)).await.map_err(|_| StoreDown)
    }

    /// Takes back a plan that passed. If that fails, its charges stand.
    pub async fn undo(&self, plan: &Plan, readings: &Readings) {
        self.store.undo(plan, readings, self.patient_deadline()).await.ok();
    }

    pub fn store_deadline(&self, now: Instant, callers: Option<Instant>) -> Instant {
        let timeout = now + self.store_timeout;
        callers.map_or(timeout, |callers| callers.min(timeout))
    }
}

#[cfg(test)]
mod behaviour;
