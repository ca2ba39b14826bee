//! A layer that repeats recent refusals from memory, so that a flood stays off the store.

use std::{
    hash::{Hash, Hasher},
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use parking_lot::Mutex;

use super::{Applying, Effect, Mode, Plan, Reading, Readings, Store};
use crate::limit::{Clock, Time, Wait};

/// The longest that an instance can be unaware of room that appeared ahead of time.
const MAX_AGE: Duration = Duration::from_secs(1);
/// With `MAX_CHARGES`, this bounds the layer's memory to a few megabytes.
const MAX_REFUSALS: usize = 2048;
const MAX_CHARGES: usize = 16;

pub struct RecentRefusals<S> {
    store: S,
    clock: Arc<dyn Clock>,
    refusals: Mutex<HashMap<SamePlan, Refusal>>,
    repeated: metrics::Counter,
}

struct Refusal {
    readings: Readings,
    /// The store decided before this, so waits counted from here are never too short.
    answered: Time,
    until: Time,
}

/// Equal plans have the same counters, numbers and costs, so a changed policy misses.
#[derive(PartialEq, Eq)]
struct SamePlan(Arc<Plan>);

impl Hash for SamePlan {
    fn hash<H: Hasher>(&self, state: &mut H) {
        for charge in &self.0.charges {
            (&charge.key, charge.cost).hash(state);
        }
    }
}

impl<S> RecentRefusals<S> {
    pub fn new(store: S, clock: Arc<dyn Clock>) -> Self {
        let repeated = metrics::counter!("tidegate_refusals_from_memory_total");
        Self { store, clock, refusals: Mutex::default(), repeated }
    }

    fn recall(&self, plan: &Arc<Plan>, now: Time) -> Option<Readings> {
        let refusals = self.refusals.lock();
        let refusal = refusals.get(&SamePlan(plan.clone()))?;
        let age = now.since(refusal.answered);
        let aged = |reading: Reading| Reading {
            reset: reading.reset.saturating_sub(age),
            wait: match reading.wait {
                Wait::For(wait) => Wait::For(wait.saturating_sub(age)),
                Wait::Never => Wait::Never,
            },
            ..reading
        };
        (refusal.answered..refusal.until)
            .contains(&now)
            .then(|| refusal.readings.iter().map(|reading| reading.map(aged)).collect())
    }

    fn remember(&self, plan: &Arc<Plan>, readings: &Readings, asked: Time) {
        let refusing = plan.charges.iter().zip(readings).filter(|(charge, _)| charge.enforced);
        let waits = refusing.filter_map(|(_, reading)| reading.filter(|reading| !reading.fit)).map(|r| r.wait);
        // Counted from the question, so that it cannot outlast the store's own refusal.
        let until = match waits.min() {
            None => return,
            Some(Wait::For(wait)) => asked + wait.min(MAX_AGE),
            Some(Wait::Never) => asked + MAX_AGE,
        };
        let mut refusals = self.refusals.lock();
        if refusals.len() == MAX_REFUSALS {
            // A flood's keys are back after one call each.
            refusals.clear();
        }
        refusals
            .insert(SamePlan(plan.clone()), Refusal { readings: readings.clone(), answered: self.clock.now(), until });
    }
}

impl<S: Store> Store for RecentRefusals<S> {
    fn apply<'a>(&'a self, plan: &'a Arc<Plan>, deadline: Instant) -> Applying<'a> {
        if !refusal_changes_nothing(plan) {
            return self.store.apply(plan, deadline);
        }
        Box::pin(async move {
            let asked = self.clock.now();
            if let Some(readings) = self.recall(plan, asked) {
                self.repeated.increment(1);
                return Ok(readings);
            }
            let readings = self.store.apply(plan, deadline).await?;
            self.remember(plan, &readings, asked);
            Ok(readings)
        })
    }
}

/// Whether refusing this plan leaves every count as it is, and only time can end the refusal.
fn refusal_changes_nothing(plan: &Plan) -> bool {
    plan.mode == Mode::Decide
        && plan.charges.len() <= MAX_CHARGES
        && plan.charges.iter().all(|charge| charge.effect == Effect::Charge && !charge.refundable)
}
