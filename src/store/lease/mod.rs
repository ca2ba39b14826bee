//! A layer that spends a fixed window in this process, from blocks taken from the home store ahead of need.
//!
//! A block is charged at home before any of it is spent, so the sum never passes the limit.

mod account;
mod ledger;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

pub use self::ledger::Leases;
use super::{Call, Charge, Effect, Key, Plan, Reading, Readings, Redeemed, Renewing, Store};

/// One worker's way to the leases. Each plan's keys must be of one shard.
pub struct Leasing {
    pub leases: Arc<Leases>,
    pub home: Arc<dyn Store>,
    /// Keeps the tickets, so that any instance nearby can settle them.
    pub near: Arc<dyn Store>,
}

impl Leasing {
    /// If this fails, the charges stand.
    async fn write_ticket(&self, plan: &Plan, readings: &Readings, deadline: Instant) {
        let note =
            |(charge, cost): (&Charge, u64)| Charge { effect: Effect::Note, cost, replicas: 0, ..charge.clone() };
        let charges = plan.receipted(readings).map(note).collect();
        let notes = Plan { charges, ticket: plan.ticket.clone(), ..Plan::default() };
        self.near.apply(&notes.into(), deadline).await.ok();
    }
}

impl Store for Leasing {
    fn apply<'a>(&'a self, plan: &'a Arc<Plan>, deadline: Instant) -> Call<'a, Readings> {
        Box::pin(async move {
            let readings = match self.leases.spend(plan, deadline).await? {
                Some(readings) => readings,
                None => self.home.apply(&Plan { ticket: None, ..Plan::clone(plan) }.into(), deadline).await?,
            };
            if plan.ticket.is_some() && plan.passed(&readings) {
                self.write_ticket(plan, &readings, deadline).await;
            }
            Ok(readings)
        })
    }

    fn redeem(&self, ticket: Key, deadline: Instant) -> Call<'_, Vec<Redeemed<'_>>> {
        Box::pin(async move {
            let redeemed = self.near.redeem(ticket, deadline).await?;
            Ok(redeemed.into_iter().map(|redeemed| Redeemed { store: &*self.home, ..redeemed }).collect())
        })
    }

    fn renew<'a>(&'a self, ticket: &'a Key, terms: Renewing<'a>, deadline: Instant) -> Call<'a, bool> {
        self.near.renew(ticket, terms, deadline)
    }

    fn swap<'a>(
        &'a self,
        key: &'a Key,
        note: &'a [u8],
        lifetime: Duration,
        deadline: Instant,
    ) -> Call<'a, Option<Vec<u8>>> {
        self.near.swap(key, note, lifetime, deadline)
    }

    fn undo<'a>(&'a self, plan: &'a Plan, readings: &'a [Option<Reading>], deadline: Instant) -> Call<'a, ()> {
        Box::pin(async move {
            for (charge, reading) in plan.charges.iter().zip(readings.iter().flatten()) {
                self.leases.put_back(&charge.key, reading);
            }
            if let Some((ticket, _)) = &plan.ticket {
                self.near.redeem(ticket.clone(), deadline).await?;
            }
            Ok(())
        })
    }
}
