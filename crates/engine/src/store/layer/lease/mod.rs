//! This layer decides fixed-window limits in this process, from chunks of quota that it leases from the home store.
//!
//! The home store counts a whole chunk before any of it is spent, so all instances together never exceed the limit.

mod balance;
mod manager;
mod report;
#[cfg(test)]
mod tests;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

pub use self::{manager::QuotaLeaseManager, report::LeaseReport};
use crate::store::{
    Charge, ChargeEffect, ChargePlan, CounterReading, CounterReadings, Key, RedeemedTicket, Store, StoreFuture,
    TicketRenewalFn,
};

/// Lets one worker spend from the instance's leases. All keys of a charge plan must belong to one shard.
pub struct QuotaLeaseLayer {
    pub leases: Arc<QuotaLeaseManager>,
    /// This is the worker's own connection, which also carries the refills that its requests start.
    pub home_store: Arc<dyn Store>,
    /// Tickets are kept in the nearest store, so that any instance of the region can settle them.
    pub ticket_store: Arc<dyn Store>,
}

impl QuotaLeaseLayer {
    /// Stores the ticket of a charge plan that passed. If the write fails, the charges stay counted with no ticket.
    async fn write_ticket(&self, charge_plan: &ChargePlan, readings: &CounterReadings, deadline: Instant) {
        let to_receipt = |(charge, cost): (&Charge, u64)| Charge {
            effect: ChargeEffect::ReceiptOnly,
            cost,
            required_replicas: 0,
            ..charge.clone()
        };
        let charges = charge_plan.charges_with_receipts(readings).map(to_receipt).collect();
        let receipts = ChargePlan {
            charges,
            ticket_key_and_lifetime: charge_plan.ticket_key_and_lifetime.clone(),
            ..ChargePlan::default()
        };
        self.ticket_store.apply(&receipts.into(), deadline).await.ok();
    }
}

impl Store for QuotaLeaseLayer {
    fn apply<'a>(&'a self, charge_plan: &'a Arc<ChargePlan>, deadline: Instant) -> StoreFuture<'a, CounterReadings> {
        Box::pin(async move {
            let readings = match self.leases.spend(charge_plan, &self.home_store, deadline).await? {
                Some(readings) => readings,
                None => {
                    self.home_store
                        .apply(
                            &ChargePlan { ticket_key_and_lifetime: None, ..ChargePlan::clone(charge_plan) }.into(),
                            deadline,
                        )
                        .await?
                }
            };
            if charge_plan.ticket_key_and_lifetime.is_some() && charge_plan.allows_request_given(&readings) {
                self.write_ticket(charge_plan, &readings, deadline).await;
            }
            Ok(readings)
        })
    }

    fn redeem_ticket(&self, ticket: Key, deadline: Instant) -> StoreFuture<'_, Vec<RedeemedTicket<'_>>> {
        Box::pin(async move {
            let redeemed = self.ticket_store.redeem_ticket(ticket, deadline).await?;
            Ok(redeemed.into_iter().map(|redeemed| RedeemedTicket { store: &*self.home_store, ..redeemed }).collect())
        })
    }

    fn renew_ticket<'a>(
        &'a self,
        ticket: &'a Key,
        renewal: TicketRenewalFn<'a>,
        deadline: Instant,
    ) -> StoreFuture<'a, bool> {
        self.ticket_store.renew_ticket(ticket, renewal, deadline)
    }

    fn get_and_set<'a>(
        &'a self,
        key: &'a Key,
        value: &'a [u8],
        lifetime: Duration,
        deadline: Instant,
    ) -> StoreFuture<'a, Option<Vec<u8>>> {
        self.ticket_store.get_and_set(key, value, lifetime, deadline)
    }

    fn undo<'a>(
        &'a self,
        charge_plan: &'a ChargePlan,
        readings: &'a [Option<CounterReading>],
        deadline: Instant,
    ) -> StoreFuture<'a, ()> {
        Box::pin(async move {
            for (charge, reading) in charge_plan.charges.iter().zip(readings.iter().flatten()) {
                self.leases.undo_spend(&charge.key, reading);
            }
            if let Some((ticket, _)) = &charge_plan.ticket_key_and_lifetime {
                self.ticket_store.redeem_ticket(ticket.clone(), deadline).await?;
            }
            Ok(())
        })
    }
}
