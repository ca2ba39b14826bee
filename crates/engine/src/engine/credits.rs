//! Tops up a balance or takes from it, once for each id.

use std::{cmp::Ordering, num::NonZeroU64};

use super::InspectedCounter;
use crate::{
    limit::{MAX_LIMIT_COUNT, UNLIMITED},
    store::{Charge, ChargeEffect, CounterReading, OnceOutcome, StoreError, StoreStack},
};

/// Amounts are in millionths of a currency unit.
#[derive(Clone, Copy)]
pub struct Credit<'c> {
    /// A negative amount takes back, and may leave the balance below zero.
    pub amount: i64,
    pub id: &'c str,
}

#[derive(Debug, PartialEq, Eq)]
pub struct CreditReceipt {
    /// `before` and `after` are `None` if the client's plan has an unlimited balance.
    pub before: Option<i64>,
    pub after: Option<i64>,
    /// This is false if the id had already been credited.
    pub is_applied: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum CreditError {
    Zero,
    /// The balance would be beyond [`MAX_LIMIT_COUNT`], in either direction.
    OutOfRange,
    /// The id has already been credited with this other amount.
    IdReused(i64),
    /// Nothing was changed.
    Store(StoreError),
    /// The credit may have been made. Repeating it is safe, and tells which.
    Unconfirmed(StoreError),
}

impl Credit<'_> {
    /// Applies the credit to a balance that has just been read, which has also moved it from any previous secret.
    pub async fn apply(
        self,
        stores: &StoreStack,
        balance: &InspectedCounter<'_>,
    ) -> Result<CreditReceipt, CreditError> {
        let (status, cost) = (&balance.limit_status, self.amount.unsigned_abs());
        let effect = match self.amount.cmp(&0) {
            Ordering::Greater => ChargeEffect::Earn,
            Ordering::Less => ChargeEffect::TakeBack,
            Ordering::Equal => return Err(CreditError::Zero),
        };
        // An unlimited start is left out of the sums, since the client gets the rest after a change of plan.
        let is_unlimited = status.effective.is_unlimited();
        let held = |reading: CounterReading| {
            let capacity = reading.capacity.saturating_sub(if is_unlimited { UNLIMITED } else { 0 });
            capacity.cast_signed() - reading.used.cast_signed()
        };
        let (required_replicas, held_when_read) = (status.limit.required_replica_acks, status.reading.map_or(0, held));
        let change = Charge { cost, effect, required_replicas, ..balance.charge.clone() };
        let change = stores.once_per_id(change, self.id, fingerprint_of(self.amount));

        let is_in_range = held_when_read.saturating_add(self.amount).unsigned_abs() <= MAX_LIMIT_COUNT;
        if !is_in_range && !change.is_id_used().await.map_err(CreditError::Store)? {
            return Err(CreditError::OutOfRange);
        }
        let (before, after, is_applied) = match change.apply().await {
            // Another instance may have taken the rest of the balance away since it was read whole.
            Ok(OnceOutcome::Applied(_)) if balance.charge.is_movable_balance() => {
                (held_when_read, held_when_read + self.amount, true)
            }
            Ok(OnceOutcome::Applied(reading)) => (held(reading) - self.amount, held(reading), true),
            Ok(OnceOutcome::Repeated(earlier)) if earlier == fingerprint_of(self.amount) => {
                (held_when_read, held_when_read, false)
            }
            Ok(OnceOutcome::Repeated(earlier)) => return Err(CreditError::IdReused(amount_of(earlier))),
            Err(error @ (StoreError::Refused(_) | StoreError::Overloaded | StoreError::Malformed(_))) => {
                return Err(CreditError::Store(error));
            }
            Err(error) => return Err(CreditError::Unconfirmed(error)),
        };
        let shown = |amount| Some(amount).filter(|_| !is_unlimited);
        Ok(CreditReceipt { before: shown(before), after: shown(after), is_applied })
    }
}

/// Doubles the size of an amount, and adds 1 if it is negative. Fingerprints are stored, so this must not change.
fn fingerprint_of(amount: i64) -> NonZeroU64 {
    NonZeroU64::new(amount.unsigned_abs() << 1 | u64::from(amount < 0)).unwrap_or(NonZeroU64::MIN)
}

fn amount_of(fingerprint: NonZeroU64) -> i64 {
    let size = (fingerprint.get() / 2).cast_signed();
    if fingerprint.get().is_multiple_of(2) { size } else { -size }
}
