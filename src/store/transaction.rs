//! All or nothing: how a plan changes its counters. `redis/batch.lua` repeats this.

use super::{Charge, Effect, Mode, Plan, Reading, Readings};
use crate::limit::{Counter, Wait};

/// Applies `plan`, and tells whether the request passed. `slot` maps a charge's index to its
/// counter's.
pub fn run(plan: &Plan, counters: &mut [Counter], slot: impl Fn(usize) -> usize) -> (bool, Readings) {
    let charges = || plan.charges.iter().enumerate().map(|(index, charge)| (charge, slot(index)));
    let passed =
        plan.mode == Mode::Decide && charges().all(|(charge, slot)| !charge.enforced || fits(charge, &counters[slot]));

    let readings = charges().map(|(charge, slot)| {
        let counter = &mut counters[slot];
        let fit = fits(charge, counter);
        match charge.effect {
            Effect::Charge if passed && fit => counter.charge(charge.cost),
            Effect::Attempt if plan.mode != Mode::DryRun => counter.charge(charge.cost),
            Effect::GiveBack if passed => counter.give_back(charge.cost),
            _ => {}
        }
        let wait = if charge.effect == Effect::GiveBack { Wait::NONE } else { counter.wait(charge.cost) };
        Some(Reading { fit, remaining: counter.remaining(), reset: counter.reset(), wait })
    });
    (passed, readings.collect())
}

fn fits(charge: &Charge, counter: &Counter) -> bool {
    charge.effect == Effect::GiveBack || counter.fits(charge.cost)
}
