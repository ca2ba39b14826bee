//! Counts the descriptors of an Envoy rate-limit call in the store, and reports whether each is over its limit.

use std::{sync::Arc, time::Instant};

use foldhash::HashMap;
use tidegate_engine::{
    engine::{Engine, StoreDown},
    limit::{MAX_LIMIT_COUNT, ceil_seconds},
    request::Cost,
    store::{
        Charge, ChargeEffect, ChargePlan, ChargePlanMode, CounterPlacement, CounterReading, CounterReadings, Key,
        OnStoreError,
    },
};

use super::quota::DescriptorQuota;

/// Describes what one descriptor charges to its counter.
pub struct DescriptorCharge {
    pub key: Key,
    pub quota: DescriptorQuota,
    pub cost: Cost,
    pub enforcement: LimitEnforcement,
    pub store_placement: CounterPlacement,
}

/// Says whether a descriptor that is over its limit causes the request to be refused.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LimitEnforcement {
    /// The descriptor refuses the request by itself.
    Individual,
    /// The request is refused only if every descriptor with this setting is over its limit.
    Joint,
    /// The descriptor never refuses the request.
    None,
}

#[derive(Clone, Copy)]
pub struct DescriptorUsage {
    /// The counter held this much before the call.
    pub stored: u64,
    /// This includes the cost of the call's earlier descriptors that have the same counter.
    pub used_before_request: u64,
    pub is_over_limit: bool,
    pub remaining: u32,
    /// The current window ends in this many seconds.
    pub seconds_to_reset: u64,
}

pub struct DescriptorUsages {
    /// There is one usage for each charged descriptor, in the order in which the descriptors were given.
    pub per_descriptor: Vec<DescriptorUsage>,
    pub is_request_refused: bool,
}

/// Locates a descriptor's charge among the batches sent to the store, and records the cost that earlier descriptors
/// with the same key merged into that charge.
#[derive(Clone, Copy)]
struct ChargePositionInPlans {
    plan_index: usize,
    charge_index: usize,
    cost_of_earlier_duplicates: u64,
}

/// Applies the descriptors' charges. Unless `all_or_nothing` is set, every one is counted even if the call is refused.
/// In [`ChargePlanMode::DryRun`], the result is the same and nothing is counted.
pub async fn charge_descriptors(
    engine: &Engine,
    descriptor_charges: &[DescriptorCharge],
    all_or_nothing: bool,
    mut mode: ChargePlanMode,
    deadline: Option<Instant>,
) -> Result<DescriptorUsages, StoreDown> {
    let (charge_plans, locations) = build_charge_plans(descriptor_charges, all_or_nothing);
    let (started, is_dry_run) = (Instant::now(), mode == ChargePlanMode::DryRun);
    let mut applied: Vec<(Arc<ChargePlan>, CounterReadings)> = Vec::with_capacity(charge_plans.len());
    for charges in charge_plans {
        let charge_plan = ChargePlan::from_charges(charges, mode);
        let readings = engine.apply(&charge_plan, started, deadline).await?;
        mode = if is_dry_run || charge_plan.allows_request_given(&readings) { mode } else { ChargePlanMode::Refused };
        applied.push((charge_plan, readings));
    }

    let reading_and_cost = |location: &ChargePositionInPlans| {
        let (charge_plan, readings) = &applied[location.plan_index];
        let reading = readings[location.charge_index].ok_or(StoreDown)?;
        // In all-or-nothing mode, descriptors that share a counter are each judged on their combined cost.
        Ok((reading, if all_or_nothing { charge_plan.charges[location.charge_index].cost } else { 0 }))
    };
    let readings_and_costs = locations.iter().map(reading_and_cost).collect::<Result<Vec<_>, _>>()?;
    let counts = |is_charged| -> Vec<_> {
        let count = |((descriptor_charge, location), &(reading, total_cost)): (
            (&DescriptorCharge, &ChargePositionInPlans),
            &(CounterReading, u64),
        )| {
            usage_from_counter_reading(
                descriptor_charge,
                reading,
                location.cost_of_earlier_duplicates.max(total_cost.saturating_sub(descriptor_charge.cost.amount)),
                is_charged,
            )
        };
        descriptor_charges.iter().zip(&locations).zip(&readings_and_costs).map(count).collect()
    };
    let mut counted = DescriptorUsages::new(descriptor_charges, counts(true));
    if all_or_nothing && counted.is_request_refused {
        // The call is refused, so any batch of charges that the store has already accepted must be undone.
        for (charge_plan, readings) in
            applied.iter().filter(|(charge_plan, readings)| !is_dry_run && charge_plan.allows_request_given(readings))
        {
            engine.undo_charges(charge_plan, readings).await;
        }
        counted.per_descriptor = counts(false);
    }
    Ok(counted)
}

/// Groups the charges into batches for the store, each of which may hold a key only once. Descriptors with the same key
/// are merged into one charge if they can be, and otherwise go into a later batch.
fn build_charge_plans(
    descriptor_charges: &[DescriptorCharge],
    all_or_nothing: bool,
) -> (Vec<Vec<Charge>>, Vec<ChargePositionInPlans>) {
    let (mut charge_plans, mut locations) =
        (Vec::<Vec<Charge>>::new(), Vec::<ChargePositionInPlans>::with_capacity(descriptor_charges.len()));
    let mut last_index_by_key = HashMap::<&Key, usize>::default();
    for (index, descriptor_charge) in descriptor_charges.iter().enumerate() {
        let charge = to_store_charge(descriptor_charge, all_or_nothing);
        let previous = last_index_by_key.insert(&descriptor_charge.key, index);
        let can_merge = |&previous: &usize| {
            let DescriptorCharge { quota, cost, .. } = descriptor_charges[previous];
            quota.unit == descriptor_charge.quota.unit && cost.is_refund == descriptor_charge.cost.is_refund
        };
        if let Some(location) = previous.filter(can_merge).map(|previous| locations[previous]) {
            let merged = &mut charge_plans[location.plan_index][location.charge_index];
            locations.push(ChargePositionInPlans { cost_of_earlier_duplicates: merged.cost, ..location });
            merge_charges(merged, charge);
            continue;
        }
        let plan_index = previous.map_or(0, |previous| locations[previous].plan_index + 1);
        charge_plans.resize_with(charge_plans.len().max(plan_index + 1), Vec::new);
        locations.push(ChargePositionInPlans {
            plan_index,
            charge_index: charge_plans[plan_index].len(),
            cost_of_earlier_duplicates: 0,
        });
        charge_plans[plan_index].push(charge);
    }
    (charge_plans, locations)
}

fn to_store_charge(descriptor_charge: &DescriptorCharge, all_or_nothing: bool) -> Charge {
    let effect = match (descriptor_charge.cost.is_refund, all_or_nothing) {
        (true, _) => ChargeEffect::Credit,
        (false, true) => ChargeEffect::Charge,
        (false, false) => ChargeEffect::Attempt,
    };
    Charge {
        effect,
        enforced: effect == ChargeEffect::Charge && descriptor_charge.enforcement == LimitEnforcement::Individual,
        // A later call may refund this counter, so a refusal must not be cached and repeated locally.
        refundable: all_or_nothing,
        on_store_error: OnStoreError::Deny,
        placement: descriptor_charge.store_placement,
        ..Charge::new(
            descriptor_charge.key.clone(),
            descriptor_charge.quota.to_limit_algorithm(),
            descriptor_charge.cost.amount,
        )
    }
}

/// Merges two charges on one key. The costs add up, and the lowest enforced limit applies.
fn merge_charges(shared: &mut Charge, other: Charge) {
    let cost = (shared.cost + other.cost).min(MAX_LIMIT_COUNT);
    let leniency = |charge: &Charge| (!charge.enforced, charge.algorithm.capacity());
    if leniency(&other) < leniency(shared) {
        *shared = other;
    }
    shared.cost = cost;
}

fn usage_from_counter_reading(
    descriptor_charge: &DescriptorCharge,
    reading: CounterReading,
    earlier_cost: u64,
    is_charged: bool,
) -> DescriptorUsage {
    let (stored, limit) = (
        reading.used.saturating_sub(reading.cost_added_by_charge),
        u64::from(descriptor_charge.quota.requests_per_unit),
    );
    let (used_before, used_after) = if descriptor_charge.cost.is_refund {
        (stored, stored)
    } else {
        (stored + earlier_cost, stored + earlier_cost + descriptor_charge.cost.amount)
    };
    let is_over = used_after > limit && !descriptor_charge.cost.is_refund;
    let remaining = if is_over { 0 } else { limit.saturating_sub(if is_charged { used_after } else { stored }) };
    DescriptorUsage {
        stored,
        used_before_request: used_before,
        is_over_limit: is_over,
        remaining: remaining.try_into().unwrap_or(u32::MAX),
        seconds_to_reset: ceil_seconds(reading.reset_after),
    }
}

impl DescriptorUsages {
    fn new(descriptor_charges: &[DescriptorCharge], counts: Vec<DescriptorUsage>) -> Self {
        let over = |enforcement| {
            descriptor_charges
                .iter()
                .zip(&counts)
                .filter(move |(descriptor_charge, _)| descriptor_charge.enforcement == enforcement)
                .map(|(_, count)| count.is_over_limit)
        };
        let is_refused = over(LimitEnforcement::Individual).any(|is_over| is_over)
            || over(LimitEnforcement::Joint).min() == Some(true);
        Self { per_descriptor: counts, is_request_refused: is_refused }
    }
}
