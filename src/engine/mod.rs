//! Decides. It turns a request into a plan, has the store apply it, and reads the verdict from the
//! result. It knows no protocol and no Redis.

mod decision;
mod domains;
mod planner;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

pub use decision::{Decision, Refusal, Standing, Verdict};
pub use domains::{Domain, Domains, Observer};

use self::planner::Planner;
use crate::{
    request::{Digester, Request},
    store::{Readings, Store},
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
        let (plan, draft) = Planner::plan(domain, request, &self.digester);

        let readings = if plan.charges.is_empty() {
            Ok(Readings::new())
        } else {
            let timeout = started + self.store_timeout;
            self.store.apply(&Arc::new(plan), request.deadline.map_or(timeout, |theirs| theirs.min(timeout))).await
        };

        let decision = readings.map_err(|_| StoreDown).and_then(|readings| draft.conclude(&readings));
        if !request.dry_run {
            domain.observer.decided(&domain.policy, request, decision.as_ref().ok(), started.elapsed());
        }
        decision
    }
}

#[cfg(test)]
mod behaviour;
