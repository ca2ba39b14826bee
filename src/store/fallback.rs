//! A layer that follows each charge's `on_store_error` when the store below it fails.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Call, Key, Plan, Reading, Readings, Redeemed, Renewing, StandIn, Store, StoreError};
use crate::throttle::Throttle;

pub struct Fallback {
    pub primary: Arc<dyn Store>,
    pub stand_in: Arc<StandIn>,
}

impl Store for Fallback {
    fn apply<'a>(&'a self, plan: &'a Arc<Plan>, deadline: Instant) -> Call<'a, Readings> {
        Box::pin(async move {
            let readings = self.primary.apply(plan, deadline).await;
            readings.inspect(|readings| self.stand_in.known.learn(plan, readings)).or_else(|error| {
                report(&error);
                self.stand_in.apply_now(plan)
            })
        })
    }

    fn redeem(&self, ticket: Key, deadline: Instant) -> Call<'_, Vec<Redeemed<'_>>> {
        Box::pin(async move {
            let local = self.stand_in.redeem(ticket.clone(), deadline).await?;
            if local.is_empty() { self.primary.redeem(ticket, deadline).await } else { Ok(local) }
        })
    }

    fn renew<'a>(&'a self, ticket: &'a Key, terms: Renewing<'a>, deadline: Instant) -> Call<'a, bool> {
        Box::pin(async move {
            Ok(self.stand_in.renew(ticket, terms, deadline).await?
                || self.primary.renew(ticket, terms, deadline).await?)
        })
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
                Err(_) => self.stand_in.swap(key, note, lifetime, deadline).await,
                swapped => swapped,
            }
        })
    }

    fn undo<'a>(&'a self, plan: &'a Plan, readings: &'a [Option<Reading>], deadline: Instant) -> Call<'a, ()> {
        if readings.iter().flatten().all(|reading| reading.stand_in) {
            self.stand_in.undo(plan, readings, deadline)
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
