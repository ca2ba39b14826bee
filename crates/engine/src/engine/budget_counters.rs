//! Reads what budgets have spent from the store, without charging them.

use std::time::Instant;

use futures_util::future::join_all;

use super::{Domain, Engine, LimitStatus};
use crate::store::{Charge, ChargePlan, ChargePlanMode, Key, KeyBuilder, background_store_call_deadline};

const MAX_COUNTERS_PER_READ: usize = 512;

/// Pairs a budget with one of its counters.
#[derive(Clone)]
pub struct BudgetCounter<'d> {
    pub status: LimitStatus<'d>,
    pub key: Key,
}

impl BudgetCounter<'_> {
    /// Returns the same budget's counter for `key`, not yet read.
    pub fn for_key(&self, key: Key) -> Self {
        Self { status: LimitStatus { reading: None, ..self.status }, key }
    }

    pub fn read_charge(&self) -> Charge {
        Charge::new(self.key.clone(), self.status.effective.algorithm().into_owned(), 0)
            .into_unenforced_eviction_exempt(self.status.limit.counter_placement.with_leased_as_home())
    }
}

impl Engine {
    /// Returns each budget with the counter that all clients share. A budget with a key never charges that counter.
    pub fn budget_counters<'d>(&self, domain: &'d Domain) -> Vec<BudgetCounter<'d>> {
        let counters = domain.budgets().map(|(index, rule, limit)| {
            let key = KeyBuilder::new(&limit.counter_prefix).finish();
            BudgetCounter { status: LimitStatus::new(index, rule, limit, self.effective_limit(limit, &key)), key }
        });
        counters.collect()
    }

    /// Fills in the readings. A counter whose store is down gets none, because one instance's count is not the spend.
    pub async fn read_budget_counters(&self, counters: &mut [BudgetCounter<'_>]) {
        let reads = counters.chunks_mut(MAX_COUNTERS_PER_READ).map(|chunk| async move {
            let charges = chunk.iter().map(BudgetCounter::read_charge).collect();
            let charge_plan = ChargePlan::from_charges(charges, ChargePlanMode::DryRun);
            let readings = self.apply(&charge_plan, Instant::now(), Some(background_store_call_deadline())).await;
            for (counter, reading) in chunk.iter_mut().zip(readings.unwrap_or_default()) {
                counter.status.reading = reading.filter(|reading| !reading.is_fallback);
            }
        });
        join_all(reads).await;
    }
}
