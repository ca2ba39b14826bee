//! Counts in this process while a store is down, with this instance's share of each limit.

use std::{
    future,
    num::NonZeroU64,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    Call, Charge, Key, MemoryStore, Mode, OnStoreError, Plan, Reading, Readings, Redeemed, Renewing, Store, StoreError,
    known::KnownRefusals, ready,
};
use crate::limit::Clock;

/// All workers share it.
pub struct StandIn {
    memory: Arc<MemoryStore>,
    instances: NonZeroU64,
    pub(super) known: KnownRefusals,
}

impl StandIn {
    pub fn new(memory: Arc<MemoryStore>, instances: NonZeroU64, clock: Arc<dyn Clock>) -> Self {
        Self { memory, instances, known: KnownRefusals::new(clock) }
    }

    /// Reads the `local` charges, and leaves the others without a reading.
    pub(super) fn apply_now(&self, plan: &Plan) -> Result<Readings, StoreError> {
        let is_local = |charge: &Charge| charge.on_store_error == OnStoreError::Local;
        let mut readings: Readings =
            plan.charges.iter().map(|charge| is_local(charge).then(|| self.known.recall(charge))?).collect();
        let is_counted = |(charge, known): &(&Charge, &Option<Reading>)| is_local(charge) && known.is_none();
        let share =
            |(charge, _): (&Charge, _)| Charge { algorithm: charge.algorithm.share(self.instances), ..charge.clone() };
        let local_plan = Plan {
            charges: plan.charges.iter().zip(&readings).filter(is_counted).map(share).collect(),
            marks: plan.marks.clone(),
            mode: if plan.mode == Mode::Decide && !plan.passed(&readings) { Mode::Refused } else { plan.mode },
            ticket: plan.ticket.clone(),
            max_delay: plan.max_delay,
        };

        let mut counted = self.memory.apply_now(&local_plan)?.into_iter().flatten();
        for (charge, reading) in plan.charges.iter().zip(&mut readings) {
            let local = reading.or_else(|| is_local(charge).then(|| counted.next())?);
            *reading = local.map(|reading| Reading { stand_in: true, ..reading });
        }
        Ok(readings)
    }
}

impl Store for StandIn {
    fn apply<'a>(&'a self, plan: &'a Arc<Plan>, _deadline: Instant) -> Call<'a, Readings> {
        Box::pin(future::ready(self.apply_now(plan)))
    }

    fn redeem(&self, ticket: Key, _deadline: Instant) -> Call<'_, Vec<Redeemed<'_>>> {
        let redeemed = self.memory.redeem_now(&ticket).map(|receipts| Redeemed { receipts, store: self });
        ready(redeemed.into_iter().collect())
    }

    fn swap<'a>(
        &'a self,
        key: &'a Key,
        note: &'a [u8],
        lifetime: Duration,
        deadline: Instant,
    ) -> Call<'a, Option<Vec<u8>>> {
        self.memory.swap(key, note, lifetime, deadline)
    }

    fn renew<'a>(&'a self, ticket: &'a Key, terms: Renewing<'a>, deadline: Instant) -> Call<'a, bool> {
        self.memory.renew(ticket, terms, deadline)
    }
}
