//! A layer that follows each charge's `on_store_error` when the store below it fails.

use std::{future, sync::Arc, time::Instant};

use super::{Applying, Charge, Key, MemoryStore, Mode, OnStoreError, Plan, Readings, Redeeming, Store, StoreError};
use crate::throttle::Throttle;

pub struct Fallback<S> {
    primary: S,
    local: Arc<MemoryStore>,
}

impl<S> Fallback<S> {
    pub fn new(primary: S, local: Arc<MemoryStore>) -> Self {
        Self { primary, local }
    }

    /// Counts the `local` charges in this process, and leaves the others without a reading.
    fn apply_locally(&self, plan: &Plan) -> Result<Readings, StoreError> {
        let is_local = |charge: &Charge| charge.on_store_error == OnStoreError::Local;
        let doomed = plan.mode == Mode::Decide && plan.charges.iter().any(Charge::fails_closed);
        let local_plan = Plan {
            charges: plan.charges.iter().filter(|charge| is_local(charge)).cloned().collect(),
            marks: plan.marks.clone(),
            mode: if doomed { Mode::Refused } else { plan.mode },
            ticket: plan.ticket.clone(),
        };
        let mut local = self.local.apply_now(&local_plan)?.into_iter();
        Ok(plan.charges.iter().map(|charge| if is_local(charge) { local.next()? } else { None }).collect())
    }
}

impl<S: Store> Store for Fallback<S> {
    fn apply<'a>(&'a self, plan: &'a Arc<Plan>, deadline: Instant) -> Applying<'a> {
        Box::pin(async move {
            self.primary.apply(plan, deadline).await.or_else(|error| {
                report(&error);
                self.apply_locally(plan)
            })
        })
    }

    fn redeem<'a>(&'a self, ticket: &'a Key, deadline: Instant) -> Redeeming<'a> {
        match self.local.redeem_now(ticket) {
            Some(redeemed) => Box::pin(future::ready(Ok(Some(redeemed)))),
            None => self.primary.redeem(ticket, deadline),
        }
    }
}

fn report(error: &StoreError) {
    static LOG: Throttle = Throttle::occasional();
    metrics::counter!("tidegate_store_errors_total", "cause" => error.cause()).increment(1);
    if let Some(suppressed) = LOG.admit() {
        tracing::warn!(%error, suppressed, "a decision fell back on `on_store_error`");
    }
}
