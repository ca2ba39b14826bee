//! The bans and full counters that a store has shown, so that an outage does not lift them.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;

use super::{Charge, Effect, Mode, Plan, Reading, table::Table};
use crate::limit::{Algorithm, Clock, Time, Wait};

/// About ten megabytes. Bans are forgotten last.
const MAX_KNOWN: usize = 32_768;

struct Known {
    algorithm: Algorithm,
    cost: u64,
    reading: Reading,
    learnt: Time,
}

pub struct KnownRefusals {
    by_counter: Mutex<Table<Known>>,
    clock: Arc<dyn Clock>,
}

impl KnownRefusals {
    pub fn new(clock: Arc<dyn Clock>) -> Self {
        Self { by_counter: Mutex::new(Table::new(MAX_KNOWN, || {})), clock }
    }

    pub fn learn(&self, plan: &Plan, readings: &[Option<Reading>]) {
        if plan.mode == Mode::DryRun {
            return;
        }
        for (charge, reading) in plan.charges.iter().zip(readings.iter().flatten()) {
            let name = charge.key.name().as_bytes();
            if let Some(lasts) = refuses_for(charge, reading) {
                let now = self.clock.now();
                let reading = Reading { fit: false, counted: 0, delay: Duration::ZERO, ..*reading };
                let known = Known { algorithm: charge.algorithm.clone(), cost: charge.cost, reading, learnt: now };
                self.by_counter.lock().write(name, known, now + lasts, reading.ban.is_some(), now);
            } else if charge.refundable || charge.ban.is_some() {
                // Room has come back, or a ban has been lifted, ahead of time.
                self.by_counter.lock().take(name, Time(0));
            }
        }
    }

    pub fn recall(&self, charge: &Charge) -> Option<Reading> {
        let now = self.clock.now();
        let mut by_counter = self.by_counter.lock();
        let known = by_counter.read(charge.key.name().as_bytes(), now)?;
        let is_as_costly = match charge.algorithm {
            Algorithm::Distinct { .. } => charge.cost == known.cost,
            _ => charge.cost >= known.cost,
        };
        let applies = known.reading.ban.is_some() || (known.algorithm == charge.algorithm && is_as_costly);
        (applies && matches!(charge.effect, Effect::Charge | Effect::Attempt))
            .then(|| known.reading.aged(now.since(known.learnt)))
    }
}

/// For how long the same charge would be refused. Slots and challenges are left out, since a
/// request's end or a solved captcha lifts those at any moment.
fn refuses_for(charge: &Charge, reading: &Reading) -> Option<Duration> {
    let bans = charge.ban.as_ref().is_some_and(|ban| ban.terms.is_some());
    match (bans, reading.ban, reading.wait) {
        _ if !charge.enforced || charge.algorithm.has_slots() || charge.pass.is_some() => None,
        (true, Some(Wait::Never), _) => Some(Duration::MAX),
        (true, Some(Wait::For(lasts)), _) | (false, None, Wait::For(lasts)) if !lasts.is_zero() => Some(lasts),
        _ => None,
    }
}
