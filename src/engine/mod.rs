//! Decides. It turns a request into a plan, has the store apply it, and reads the verdict from the
//! result. It knows no protocol and no Redis.

mod budgets;
mod challenge;
mod costs;
mod decision;
mod domains;
mod keys;
mod outcomes;
mod planner;
mod refusal;
mod standing;
mod ticket;
mod verdict;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

pub use budgets::{Alert, Level};
pub use challenge::{Verification, Verifier, Verifying};
pub use decision::Decision;
pub use domains::{Domain, Domains, Observer};
pub use refusal::Refusal;
pub use standing::Standing;
pub use verdict::Verdict;

use self::planner::Planner;
use crate::{
    request::{Digester, Request},
    store::{Plan, Readings, Store},
};

/// The store failed, and the policy leaves the answer to the caller's own failure mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the store is unavailable")]
pub struct StoreDown;

/// Each worker has its own engine, so that it can have its own way to the store.
pub struct Engine {
    pub domains: Arc<Domains>,
    pub store: Box<dyn Store>,
    pub store_timeout: Duration,
    pub digester: Digester,
}

impl Engine {
    pub async fn decide<'d>(&self, domain: &'d Domain, request: &Request<'_>) -> Result<Decision<'d>, StoreDown> {
        let started = Instant::now();
        let (mut plan, mut draft) = Planner::plan(domain, request, &self.digester, false);
        let mut asked = started;
        if draft.token.is_some() {
            // Boxed, so that the requests that bring no token do not carry its size.
            if Box::pin(self.solves_challenge(domain, request, &plan, &draft)).await {
                (plan, draft) = Planner::plan(domain, request, &self.digester, true);
            }
            asked = Instant::now();
        }

        let readings = self.apply(&plan, asked, request.deadline).await;
        let decision = readings.and_then(|readings| draft.conclude(&plan, &readings));
        if !request.dry_run {
            if let Ok(decision) = &decision {
                domain.review(&plan, decision, request);
            }
            domain.observer.decided(&domain.policy, request, decision.as_ref().ok(), started.elapsed());
        }
        decision
    }

    /// Does what no request waits for: alerts, budget gauges and the watch on outcomes. One worker
    /// calls it about once a second.
    pub async fn tend(&self, now: Instant) {
        for domain in self.domains.all() {
            self.read_budgets(&domain).await;
            self.raise_alerts(&domain).await;
            self.watch_outcomes(&domain, now).await;
        }
    }

    async fn apply(&self, plan: &Arc<Plan>, now: Instant, deadline: Option<Instant>) -> Result<Readings, StoreDown> {
        if plan.charges.is_empty() {
            return Ok(Readings::new());
        }
        let timeout = now + self.store_timeout;
        self.store.apply(plan, deadline.map_or(timeout, |theirs| theirs.min(timeout))).await.map_err(|_| StoreDown)
    }
}

#[cfg(test)]
mod behaviour;
