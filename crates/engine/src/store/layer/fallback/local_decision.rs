//! Makes decisions in this process, starting from the counts that Redis last returned.

use std::{
    num::NonZeroU32,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use super::{
    cache::{OutageCache, OutageCacheTables},
    last_seen_counters::LOW_USAGE_LIMIT_DIVISOR,
    local_counter::{OutageCounter, OutageCounts},
};
use crate::{
    limit::{Counter, ExpiringFlag, Kind, MalformedCounterState, OutageChargeRefundMethod, Time, WaitTime},
    store::{
        Charge, ChargeEffect, ChargePlan, ChargePlanMode, CounterReading, CounterReadings, Key, OnStoreError,
        StoreError,
        transaction::{self, ReindexedSlice},
    },
};

/// A client that has used only this instance's share has room again once Redis is back, so its wait is capped.
const MAX_WAIT_FOR_SHARE: Duration = Duration::from_mins(1);

/// Holds one charge's state during a decision made without Redis. [`OutageCounts::redis_plus_local_count`] is kept
/// separately, because [`transaction::apply_charge_plan`] needs those counters in one slice.
struct OutageChargeState {
    local_counter: OutageCounter,
    fleet_estimate: Counter,
    unsent: Counter,
    /// This is true if the charge does not fit this instance's share of the limit, even if it fits the whole limit.
    exceeds_instance_share: bool,
    was_banned_before_charge: bool,
}

impl OutageCache {
    /// Returns whether a local ban or local counter that has not been written back to Redis refuses `charge_plan`.
    pub(super) fn refuses_by_unsynced_state(&self, charge_plan: &ChargePlan) -> bool {
        if !self.has_unsynced_changes.load(Relaxed) || charge_plan.mode != ChargePlanMode::Decide {
            return false;
        }
        let (tables, now) = (&mut *self.tables.lock(), self.now());
        let can_refuse = |charge: &&Charge| {
            falls_back_locally(charge) && charge.enforced && charge.needs_limit_check() && charge.captcha_pass.is_none()
        };
        charge_plan.charges.iter().filter(can_refuse).any(|charge| {
            let ban = charge.ban.as_ref().filter(|ban| ban.durations.is_some());
            let ban = ban.and_then(|ban| {
                tables
                    .unsent_bans_and_passes
                    .get_and_touch(charge_plan.ban_and_pass_keys[ban.ban_key_index].name().as_bytes(), now)
            });
            if ban.is_some_and(|(_, ban)| {
                ExpiringFlag::from_state(&ban.state, now).is_ok_and(|ban| ban.time_remaining().is_some())
            }) {
                return true;
            }
            tables.local_counters.get_mut(charge.key.name().as_bytes(), now).is_some_and(|local| {
                local.update_limit(charge);
                local
                    .counts_at(self.instance_count(), now)
                    .is_ok_and(|counts| !self.fits_with_in_flight_charges(charge, &counts.redis_plus_local_count))
            })
        })
    }

    /// Applies the charges that have `on_store_error: local`. The other charges get no counter reading.
    pub(super) fn decide_locally(&self, charge_plan: &ChargePlan) -> Result<CounterReadings, StoreError> {
        let (instances, tables, now) = (self.instance_count(), &mut *self.tables.lock(), self.now());
        let mut readings = CounterReadings::from_elem(None, charge_plan.charges.len());
        let charges = charge_plan.charges.iter().filter(|charge| falls_back_locally(charge)).cloned().collect();
        let mut local_plan =
            ChargePlan { charges, mode: charge_plan.mode, max_delay: charge_plan.max_delay, ..ChargePlan::default() };

        let open_flag = |key| {
            ExpiringFlag::from_state(&tables.ban_or_pass_state(key, now), now)
                .map_err(|MalformedCounterState| malformed_error(key))
        };
        let mut flags: Vec<_> = charge_plan.ban_and_pass_keys.iter().map(open_flag).collect::<Result<_, _>>()?;
        let open = |charge| self.load_charge_state(charge, charge_plan.max_delay, &flags, tables, now);
        let (mut known, opened): (Vec<_>, Vec<_>) = local_plan.charges.iter().map(open).collect::<Result<_, _>>()?;

        let requires_redis = |charge: &Charge| !falls_back_locally(charge) && charge.fails_closed();
        let exceeds_share =
            |(charge, opened): (&Charge, &OutageChargeState)| charge.enforced && opened.exceeds_instance_share;
        if charge_plan.mode == ChargePlanMode::Decide
            && (charge_plan.charges.iter().any(requires_redis)
                || local_plan.charges.iter().zip(&opened).any(exceeds_share))
        {
            local_plan.mode = ChargePlanMode::Refused;
        }
        let (passed, full_readings) = transaction::apply_charge_plan(
            &local_plan,
            ReindexedSlice::in_order(&mut known),
            ReindexedSlice::in_order(&mut flags),
        );

        let slots = charge_plan.charges.iter().zip(&mut readings).filter(|(charge, _)| falls_back_locally(charge));
        for (((charge, slot), mut opened), reading) in slots.zip(opened).zip(full_readings.into_iter().flatten()) {
            if charge_plan.mode != ChargePlanMode::DryRun {
                opened.record_unsent(charge, &reading, passed, &charge_plan.ban_and_pass_keys);
                opened.local_counter.copy_unsent_to(&mut tables.retained_usage, now);
            }
            *slot = Some(opened.narrow_to_instance_share(charge, reading, charge_plan.max_delay, instances)?);
            self.has_unsynced_changes
                .fetch_or(opened.local_counter.store_if_unsynced(&mut tables.local_counters, instances, now), Relaxed);
        }
        for (key, flag) in charge_plan.ban_and_pass_keys.iter().zip(&flags) {
            if let Some(stored) = flag.changed_state() {
                tables.unsent_bans_and_passes.insert(
                    key.name().as_bytes(),
                    (key.clone(), stored.clone()),
                    stored.expires_at,
                    true,
                    now,
                );
                self.has_unsynced_changes.store(true, Relaxed);
            }
        }
        if passed {
            self.issue_ticket(charge_plan, &readings, tables, now);
        }
        Ok(readings)
    }

    /// Settles charges that were made locally. Also returns a charge plan that refunds what was already written back.
    pub(super) fn settle_local_charges(
        &self,
        charge_plan: &ChargePlan,
    ) -> Result<(CounterReadings, Arc<ChargePlan>), StoreError> {
        let redis_refunds = {
            let (tables, now) = (&mut *self.tables.lock(), self.now());
            // A counter reset, as after a successful login, also lifts the unsent local ban that the counter triggered.
            for reset in charge_plan.charges.iter().filter(|charge| charge.effect == ChargeEffect::Clear) {
                if let Some(ban) = tables
                    .local_counters
                    .get_mut(reset.key.name().as_bytes(), now)
                    .and_then(|local| local.ban_key.take())
                {
                    tables.unsent_bans_and_passes.take(ban.name().as_bytes(), now);
                }
            }
            charge_plan.charges.iter().filter_map(|charge| self.refund_for_redis(charge, tables, now)).collect()
        };
        Ok((self.decide_locally(charge_plan)?, ChargePlan::from_charges(redis_refunds, ChargePlanMode::Decide)))
    }

    /// Returns the part of `refund` that Redis must apply, because the original charge has already been written back.
    fn refund_for_redis(&self, refund: &Charge, tables: &mut OutageCacheTables, now: Time) -> Option<Charge> {
        let (ChargeEffect::Refund(charged_at), false) = (refund.effect, refund.algorithm.has_concurrency_slots())
        else {
            return None;
        };
        let local = tables.local_counters.get_mut(refund.key.name().as_bytes(), now);
        let refunded_locally =
            local.and_then(|local| local.counts_at(self.instance_count(), now).ok()).map_or(0, |counts| {
                let (before, mut unsent) = (counts.unsent.used(), counts.unsent);
                unsent.refund(refund.cost, charged_at);
                if refund.algorithm.counts_distinct_values() {
                    unsent.changed_state().map_or(0, |_| refund.cost)
                } else {
                    before - unsent.used()
                }
            });
        let effect = match refund.algorithm.outage_charge_refund_method(charged_at, now) {
            OutageChargeRefundMethod::Refund => refund.effect,
            OutageChargeRefundMethod::Credit => ChargeEffect::Credit,
            OutageChargeRefundMethod::WriteBack | OutageChargeRefundMethod::Expired => return None,
        };
        (refunded_locally < refund.cost).then(|| Charge {
            effect,
            cost: refund.cost - refunded_locally,
            ..refund.clone()
        })
    }

    fn load_charge_state(
        &self,
        charge: &Charge,
        max_delay: Option<Duration>,
        flags: &[ExpiringFlag],
        tables: &mut OutageCacheTables,
        now: Time,
    ) -> Result<(Counter, OutageChargeState), StoreError> {
        let local = tables.local_counters.take(charge.key.name().as_bytes(), now);
        let mut local =
            local.unwrap_or_else(|| OutageCounter::new(charge, tables.last_seen_counts.state(charge, now), now));
        local.update_limit(charge);
        let OutageCounts { redis_plus_local_count: known, fleet_estimate: estimate, unsent } = local
            .counts_at(self.instance_count(), now)
            .map_err(|MalformedCounterState| malformed_error(&charge.key))?;

        let is_active = |flag: usize| flags[flag].time_remaining().is_some();
        let has_pass =
            charge.captcha_pass.is_some_and(|pass| pass.grant_for.is_some() || is_active(pass.pass_key_index));
        let fits = estimate.fits(charge.cost)
            && max_delay.is_none_or(|max_delay| estimate.delay_for_cost(charge.cost) <= max_delay)
            && self.fits_with_in_flight_charges(charge, &known);
        let exceeds_share = charge.needs_limit_check() && !fits && !has_pass;
        let was_banned = charge.ban.as_ref().is_some_and(|ban| is_active(ban.ban_key_index));
        Ok((
            known,
            OutageChargeState {
                local_counter: local,
                fleet_estimate: estimate,
                unsent,
                exceeds_instance_share: exceeds_share,
                was_banned_before_charge: was_banned,
            },
        ))
    }

    /// Returns whether the charge fits even if Redis admits every in-flight request for the same counter. In-flight
    /// requests are ignored for a client that has used only a small part of its limit.
    fn fits_with_in_flight_charges(&self, charge: &Charge, known: &Counter) -> bool {
        let (used, capacity) = (known.used(), known.capacity());
        let usage_with_in_flight = known.added_usage(charge.cost).saturating_mul(self.in_flight.count(&charge.key) + 1);
        known.fits(charge.cost)
            && (used.saturating_mul(LOW_USAGE_LIMIT_DIVISOR) < capacity || usage_with_in_flight <= known.remaining())
    }
}

impl OutageChargeState {
    /// Records the decision's effect on this counter among the changes that have yet to be sent to Redis.
    fn record_unsent(&mut self, charge: &Charge, reading: &CounterReading, passed: bool, flags: &[Key]) {
        let enforces_ban = charge.ban.as_ref().is_some_and(|ban| ban.durations.is_some());
        let triggered_ban = enforces_ban
            && !self.was_banned_before_charge
            && reading.ban_remaining.is_some()
            && reading.cost_added_by_charge == 0;
        match charge.effect {
            ChargeEffect::Attempt if triggered_ban => {
                self.local_counter.ban_key = charge.ban.as_ref().map(|ban| flags[ban.ban_key_index].clone());
                return self.local_counter.clear(reading.read_at);
            }
            ChargeEffect::Clear if passed => return self.local_counter.clear(reading.read_at),
            ChargeEffect::Charge | ChargeEffect::Attempt | ChargeEffect::Add => {
                _ = self.unsent.charge(reading.cost_added_by_charge);
            }
            ChargeEffect::Credit if passed => self.unsent.credit(charge.cost),
            ChargeEffect::Earn if passed => self.unsent.earn(charge.cost),
            ChargeEffect::Refund(charged_at) if passed => {
                // A balance would keep the excess as credit, although that part of the refund goes to Redis.
                let is_balance = charge.algorithm.kind() == Kind::Balance;
                self.unsent
                    .refund(if is_balance { charge.cost.min(self.unsent.used()) } else { charge.cost }, charged_at);
            }
            _ => {}
        }
        self.local_counter.set_unsent(&self.unsent);
    }

    /// Narrows a counter reading for the whole limit to this instance's share of the limit.
    fn narrow_to_instance_share(
        &self,
        charge: &Charge,
        full_reading: CounterReading,
        max_delay: Option<Duration>,
        instances: NonZeroU32,
    ) -> Result<CounterReading, StoreError> {
        let after = self
            .local_counter
            .counts_at(instances, full_reading.read_at)
            .map_err(|MalformedCounterState| malformed_error(&charge.key))?
            .fleet_estimate;
        let fits = full_reading.cost_fits && !self.exceeds_instance_share;
        Ok(CounterReading {
            cost_fits: fits,
            remaining: full_reading.remaining.min(after.remaining().div_ceil(instances.get().into())),
            reset_after: after.time_until_remaining_grows(),
            retry_after: if charge.needs_limit_check() {
                let wait_for_share = after.time_until_admitted(charge.cost, max_delay);
                full_reading.retry_after.max(wait_for_share.min(WaitTime::For(MAX_WAIT_FOR_SHARE)))
            } else {
                WaitTime::NONE
            },
            delay: if fits && charge.needs_limit_check() {
                self.fleet_estimate.delay_for_cost(charge.cost)
            } else {
                full_reading.delay
            },
            is_fallback: true,
            ..full_reading
        })
    }
}

fn falls_back_locally(charge: &Charge) -> bool {
    charge.on_store_error == OnStoreError::Local
}

fn malformed_error(key: &Key) -> StoreError {
    StoreError::Malformed(key.name().into())
}
