//! A layer that follows each charge's `on_store_error` when the store below it fails.

use std::{
    future,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    Call, Charge, Key, MemoryStore, Mode, OnStoreError, Plan, Reading, Readings, Redeemed, Renewing, Store, StoreError,
};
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
            max_delay: plan.max_delay,
        };
        let mut local = self
            .local
            .apply_now(&local_plan)?
            .into_iter()
            .flatten()
            .map(|reading| Reading { stand_in: true, ..reading });
        Ok(plan.charges.iter().map(|charge| if is_local(charge) { local.next() } else { None }).collect())
    }
}

impl<S: Store> Store for Fallback<S> {
    fn apply<'a>(&'a self, plan: &'a Arc<Plan>, deadline: Instant) -> Call<'a, Readings> {
        Box::pin(async move {
            self.primary.apply(plan, deadline).await.or_else(|error| {
                report(&error);
                self.apply_locally(plan)
            })
        })
    }

    fn redeem<'a>(&'a self, ticket: &'a Key, deadline: Instant) -> Call<'a, Option<Redeemed<'a>>> {
        match self.local.redeem_now(ticket) {
            Some(redeemed) => Box::pin(future::ready(Ok(Some(redeemed)))),
            None => self.primary.redeem(ticket, deadline),
        }
    }

    fn renew<'a>(&'a self, ticket: &'a Key, terms: Renewing<'a>, deadline: Instant) -> Call<'a, bool> {
        match self.local.renew_now(ticket, terms) {
            Ok(false) => self.primary.renew(ticket, terms, deadline),
            renewed => Box::pin(future::ready(renewed)),
        }
    }

    fn swap<'a>(
        &'a self,
        key: &'a Key,
        note: &'a [u8],
        lifetime: Duration,
        deadline: Instant,
    ) -> Call<'a, Option<Vec<u8>>> {
        Box::pin(async move {
            match self.primary.swap(key, note, lifetime, deadline).await {
                Err(_) => self.local.swap(key, note, lifetime, deadline).await,
                swapped => swapped,
            }
        })
    }

    fn undo<'a>(&'a self, plan: &'a Plan, readings: &'a [Option<Reading>], deadline: Instant) -> Call<'a, ()> {
        if readings.iter().flatten().all(|reading| reading.stand_in) {
            self.local.undo(plan, readings, deadline)
        } else {
            self.primary.undo(plan, readings, deadline)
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
