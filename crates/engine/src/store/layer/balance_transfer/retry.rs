//! Decides a request again if another instance had moved one of its balances away.
//!
//! A key that has lost its balance reads as the starting amount, which would refuse a customer who has credit.

use std::{sync::Arc, time::Instant};

use super::finish_outgoing_transfer;
use crate::store::{
    Charge, ChargeEffect, ChargePlan, ChargePlanMode, CounterReading, CounterReadings, RedisStore, StoreError,
    StoreFuture,
};

/// A stored balance may be only a credit or refund that arrived while the rest was away. A retry usually joins them.
/// Without a cap, a busy customer's calls would retry until their deadline.
const RETRIES_FOR_STORED_BALANCE: usize = 8;

/// Calls `move_and_apply` until the balances are found, or none has left its key since the previous call. The deadline
/// ends the retries.
pub async fn retry_while_balances_move<'a>(
    redis: &RedisStore,
    charge_plan: &Arc<ChargePlan>,
    deadline: Instant,
    move_and_apply: impl Fn(Arc<ChargePlan>) -> StoreFuture<'a, CounterReadings>,
) -> Result<CounterReadings, StoreError> {
    let (mut readings, mut transfers_seen) = (move_and_apply(charge_plan.clone()).await?, 0);
    let mut retries = 0;
    while may_have_missed_balance(charge_plan, &readings, retries) {
        let mut balances = charge_plan.charges.iter().zip(&readings).filter(|(charge, _)| charge.is_movable_balance());
        retries += usize::from(balances.all(|(_, reading)| reading.is_some_and(|it| it.recorded_plan.is_some())));
        let mut transfers = 0;
        for charge in &charge_plan.charges {
            transfers += finish_outgoing_transfer(redis, charge, deadline).await?;
        }
        if std::mem::replace(&mut transfers_seen, transfers) == transfers {
            break;
        }
        let new_readings = move_and_apply(with_attempts_already_counted(charge_plan, &readings)).await?;
        for ((charge, reading), new) in charge_plan.charges.iter().zip(&mut readings).zip(new_readings) {
            if charge.effect != ChargeEffect::Attempt {
                *reading = new;
            }
        }
    }
    Ok(readings)
}

/// Returns whether a dry run may have read less than a whole balance, or only such balances have refused a request.
fn may_have_missed_balance(charge_plan: &ChargePlan, readings: &[Option<CounterReading>], retries: usize) -> bool {
    let mut charges =
        charge_plan.charges.iter().zip(readings).filter_map(|(charge, &reading)| Some((charge, reading?)));
    let may_be_incomplete = |(charge, reading): (&Charge, CounterReading)| {
        charge.is_movable_balance() && (reading.recorded_plan.is_none() || retries < RETRIES_FOR_STORED_BALANCE)
    };
    match charge_plan.mode {
        ChargePlanMode::Refused => false,
        ChargePlanMode::DryRun => charges.any(may_be_incomplete),
        ChargePlanMode::Decide => {
            !charge_plan.allows_request_given(readings)
                && charges.filter(|(charge, reading)| charge.enforced && !reading.cost_fits).all(may_be_incomplete)
        }
    }
}

/// An attempt counts even if the request is refused, so a retry only records it under the ticket.
fn with_attempts_already_counted(charge_plan: &ChargePlan, readings: &[Option<CounterReading>]) -> Arc<ChargePlan> {
    let mut retry = charge_plan.clone();
    for (charge, reading) in retry.charges.iter_mut().zip(readings) {
        if charge.effect == ChargeEffect::Attempt {
            charge.effect = ChargeEffect::ReceiptOnly;
            charge.cost = reading.map_or(0, |reading| reading.cost_added_by_charge);
            (charge.ban, charge.captcha_pass, charge.previous_secret_fingerprint) = (None, None, None);
        }
    }
    Arc::new(retry)
}
