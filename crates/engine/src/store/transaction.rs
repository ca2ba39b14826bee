//! Applies a charge plan to its counters, bans and captcha passes, all or nothing. `backend/redis/lua/batch.lua`
//! implements the same logic for Redis.

use std::{
    ops::{Index, IndexMut},
    time::Duration,
};

use smallvec::SmallVec;

use super::{Charge, ChargeBanLink, ChargeEffect, ChargePlan, ChargePlanMode, CounterReading, CounterReadings};
use crate::limit::{Counter, ExpiringFlag, WaitTime};

/// Lets a charge plan use its own indices to reach its counters, bans or captcha passes among all that a store loaded.
pub struct ReindexedSlice<'s, T> {
    pub items: &'s mut [T],
    /// This list maps each index of the charge plan to a position in `items`. If it is `None`, the two are equal.
    pub positions: Option<&'s [usize]>,
}

impl<'s, T> ReindexedSlice<'s, T> {
    pub fn in_order(opened: &'s mut [T]) -> Self {
        Self { items: opened, positions: None }
    }
}

impl<T> Index<usize> for ReindexedSlice<'_, T> {
    type Output = T;

    fn index(&self, index: usize) -> &T {
        &self.items[self.positions.map_or(index, |slots| slots[index])]
    }
}

impl<T> IndexMut<usize> for ReindexedSlice<'_, T> {
    fn index_mut(&mut self, index: usize) -> &mut T {
        &mut self.items[self.positions.map_or(index, |slots| slots[index])]
    }
}

/// Holds the result of checking one charge, before the charge plan changes anything.
#[derive(Clone, Copy)]
struct ChargeCheckResult {
    is_within_limit: bool,
    is_banned: bool,
    lets_request_pass: bool,
    delay: Duration,
}

/// Applies `charge_plan`. Returns whether the request passed, and a counter reading for each charge.
pub fn apply_charge_plan(
    charge_plan: &ChargePlan,
    mut counters: ReindexedSlice<'_, Counter>,
    mut flags: ReindexedSlice<'_, ExpiringFlag>,
) -> (bool, CounterReadings) {
    let charges = || charge_plan.charges.iter().enumerate();
    let checks: SmallVec<[ChargeCheckResult; 8]> = charges()
        .map(|(index, charge)| check_charge(charge, charge_plan.max_delay, &counters[index], &flags))
        .collect();
    let passed = charge_plan.mode == ChargePlanMode::Decide
        && charges().all(|(index, charge)| checks[index].lets_request_pass || !charge.enforced);

    let readings = charges().map(|(index, charge)| {
        let counter = &mut counters[index];
        let amount_counted = if charge_plan.mode == ChargePlanMode::DryRun {
            0
        } else {
            apply_charge_effect(charge, checks[index], passed, counter, &mut flags)
        };
        Some(build_counter_reading(charge, charge_plan.max_delay, checks[index], amount_counted, counter, &flags))
    });
    (passed, readings.collect())
}

fn check_charge(
    charge: &Charge,
    max_delay: Option<Duration>,
    counter: &Counter,
    flags: &ReindexedSlice<'_, ExpiringFlag>,
) -> ChargeCheckResult {
    let cost_fits = charge.needs_limit_check() && counter.fits(charge.cost);
    let delay =
        if cost_fits && charge.algorithm.can_delay() { counter.delay_for_cost(charge.cost) } else { Duration::ZERO };
    let has_room = !charge.needs_limit_check() || (cost_fits && max_delay.is_none_or(|max_delay| delay <= max_delay));
    let is_banned = charge.ban.as_ref().is_some_and(|ban| flags[ban.ban_key_index].time_remaining().is_some());
    let has_pass = charge
        .captcha_pass
        .is_some_and(|pass| pass.grant_for.is_some() || flags[pass.pass_key_index].time_remaining().is_some());
    let is_refused_by_ban = is_banned && matches!(charge.ban, Some(ChargeBanLink { durations: Some(_), .. }));
    ChargeCheckResult {
        is_within_limit: has_room,
        is_banned,
        lets_request_pass: (has_room || has_pass) && !is_refused_by_ban,
        delay,
    }
}

/// Applies the charge's effect to its counter, ban and captcha pass, and returns the cost that was counted.
fn apply_charge_effect(
    charge: &Charge,
    check: ChargeCheckResult,
    passed: bool,
    counter: &mut Counter,
    flags: &mut ReindexedSlice<'_, ExpiringFlag>,
) -> u64 {
    if let Some(pass) = charge.captcha_pass
        && let Some(duration) = pass.grant_for
    {
        flags[pass.pass_key_index].activate_for(duration);
    }
    match (charge.effect, &charge.ban) {
        (ChargeEffect::Attempt, _) if check.is_banned => {}
        (ChargeEffect::Attempt, Some(ChargeBanLink { ban_key_index: flag, durations: Some(durations) }))
            if !check.is_within_limit =>
        {
            flags[*flag].ban(durations);
            counter.clear();
        }
        (ChargeEffect::Attempt, _) if charge.cost > 0 => return counter.charge(charge.cost),
        (ChargeEffect::Attempt, _) => {}
        (ChargeEffect::Charge, _) if !check.is_within_limit => {}
        _ if !passed => {}
        (ChargeEffect::Charge, _) => return counter.charge(charge.cost),
        (ChargeEffect::Add, _) => return counter.charge_and_refresh_expiry(charge.cost),
        (ChargeEffect::AddAt(spent_at), _) => counter.charge_at(charge.cost, spent_at),
        (ChargeEffect::TakeBack, _) => counter.take_back(charge.cost),
        (ChargeEffect::Credit, _) => counter.credit(charge.cost),
        (ChargeEffect::Refund(charged), _) => counter.refund(charge.cost, charged),
        (ChargeEffect::Earn, _) => counter.earn(charge.cost),
        (ChargeEffect::Clear, _) => counter.clear(),
        (ChargeEffect::ReceiptOnly, _) => return charge.cost,
    }
    if !check.is_within_limit {
        counter.record_refusing_limit();
    }
    0
}

fn build_counter_reading(
    charge: &Charge,
    max_delay: Option<Duration>,
    check: ChargeCheckResult,
    amount_counted: u64,
    counter: &Counter,
    flags: &ReindexedSlice<'_, ExpiringFlag>,
) -> CounterReading {
    let ban = charge.ban.as_ref().and_then(|ChargeBanLink { ban_key_index: flag, durations }| {
        // A dry run sets no ban, but reports the ban that a real request would get.
        flags[*flag].time_remaining().or_else(|| {
            durations
                .as_ref()
                .filter(|_| !check.is_within_limit)
                .map(|durations| flags[*flag].next_ban_duration(durations))
        })
    });
    CounterReading {
        cost_fits: check.lets_request_pass,
        cost_added_by_charge: amount_counted,
        used: counter.used(),
        capacity: counter.capacity(),
        window: counter.window(),
        recorded_plan: counter.recorded_plan(),
        remaining: if ban.is_some() { 0 } else { counter.remaining() },
        reset_after: counter.time_until_remaining_grows(),
        retry_after: if charge.needs_limit_check() {
            counter.time_until_admitted(charge.cost, max_delay)
        } else {
            WaitTime::NONE
        },
        delay: check.delay,
        ban_remaining: ban,
        starts_ban: !check.is_within_limit
            && !check.is_banned
            && matches!(charge.ban, Some(ChargeBanLink { durations: Some(_), .. })),
        read_at: counter.now(),
        is_fallback: false,
    }
}
