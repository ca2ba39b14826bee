//! Applies charge plans that no single store call can apply atomically, because they span Redis's shards, regions or
//! leases.
//!
//! The charge plan is split into partitions. If one partition refuses the request, the others are refunded. Under
//! contention too few requests may therefore pass, but never too many.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::join_all;

use super::legacy_bans;
use crate::{
    limit::WaitTime,
    store::{
        Charge, ChargeEffect, ChargePlan, ChargePlanMode, CounterReading, CounterReadings, Key, RedeemedTicket,
        RedisStore, RelayedOutcome, Store, StoreError, StoreFuture, TicketRenewalFn, background_store_call_deadline,
        ticket::{self, BackendId, ShardAddress},
    },
};

#[derive(Clone)]
pub struct PartitionBackend {
    pub store: Arc<dyn Store>,
    pub sharding: Sharding,
}

/// Says whether one call to a store can access the keys of only one shard.
#[derive(Clone)]
pub enum Sharding {
    Never,
    Always,
    /// Redis may turn out to be sharded at any time, and then refuses a call with [`StoreError::CrossSlot`].
    AsRedis(RedisStore),
}

impl PartitionBackend {
    fn is_sharded(&self) -> bool {
        match &self.sharding {
            Sharding::Never => false,
            Sharding::Always => true,
            Sharding::AsRedis(redis) => redis.is_sharded(),
        }
    }
}

pub struct PartitioningStore {
    pub home: PartitionBackend,
    /// Without a regional backend, the home backend also stores the regional counters.
    pub region: Option<PartitionBackend>,
    pub lease_backend: PartitionBackend,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct ChargeGroupingKey<'c> {
    backend: BackendId,
    /// This is `None` if the backend is not sharded.
    slot_group: Option<(usize, &'c [u8])>,
}

struct ChargePlanPartition {
    store: Arc<dyn Store>,
    charge_plan: Arc<ChargePlan>,
    /// The partition's charges have these indices in the whole charge plan.
    charge_indices: Vec<usize>,
    /// Partitions are applied in ascending order of this value, and those with equal values run concurrently.
    apply_order: PartitionApplyOrder,
}

/// Orders partitions so that the cheapest to undo are charged first: per-client limits, then shared or remote limits,
/// then budgets, and last credits, which cannot be undone.
///
/// The fields are `(has_credit, has_eviction_exempt_counter, is_shared_or_remote)`.
type PartitionApplyOrder = (bool, bool, bool);

impl ChargePlanPartition {
    fn select_readings(&self, all_readings: &[Option<CounterReading>]) -> CounterReadings {
        self.charge_indices.iter().map(|&index| all_readings[index]).collect()
    }
}

impl PartitioningStore {
    fn backend(&self, backend_id: BackendId) -> (BackendId, &PartitionBackend) {
        match (backend_id, &self.region) {
            (BackendId::Region, Some(region)) => (backend_id, region),
            (BackendId::Leases, _) => (backend_id, &self.lease_backend),
            _ => (BackendId::Home, &self.home),
        }
    }

    /// Returns an id that is equal for all charges that can be applied in one store call.
    fn grouping_key<'c>(&self, charge: &'c Charge) -> ChargeGroupingKey<'c> {
        let (backend_id, backend) = self.backend(ShardAddress::for_charge(charge).backend);
        ChargeGroupingKey { backend: backend_id, slot_group: backend.is_sharded().then(|| charge.key.slot_group()) }
    }

    fn single_backend_for(&self, charge_plan: &ChargePlan) -> Option<&dyn Store> {
        let mut calls = charge_plan.charges.iter().map(|charge| self.grouping_key(charge));
        let first = calls.next()?;
        calls.all(|call| call == first).then(|| &*self.backend(first.backend).1.store)
    }

    /// Groups the charges at `indices` into partitions.
    fn partitions(
        &self,
        charge_plan: &ChargePlan,
        indices: impl IntoIterator<Item = usize>,
    ) -> Vec<ChargePlanPartition> {
        let mut calls = BTreeMap::<_, Vec<_>>::new();
        for index in indices {
            calls.entry(self.grouping_key(&charge_plan.charges[index])).or_default().push(index);
        }
        let part = |(call, indices): (ChargeGroupingKey<'_>, Vec<usize>)| {
            let charge_plan = Arc::new(extract_charges(charge_plan, &indices));
            let any = |predicate: fn(&Charge) -> bool| charge_plan.charges.iter().any(predicate);
            let is_remote = call.backend == BackendId::Home && self.region.is_some();
            let phase = (
                any(|charge| charge.effect == ChargeEffect::Credit),
                any(|charge| charge.is_eviction_exempt),
                is_remote || any(|charge| charge.key.is_shared_by_all_clients()),
            );
            ChargePlanPartition {
                store: self.backend(call.backend).1.store.clone(),
                charge_plan,
                charge_indices: indices,
                apply_order: phase,
            }
        };
        calls.into_iter().map(part).collect()
    }

    async fn apply_partitioned(
        &self,
        charge_plan: &ChargePlan,
        deadline: Instant,
    ) -> Result<CounterReadings, StoreError> {
        let (mut pending, mut parts) = (self.partitions(charge_plan, 0..charge_plan.charges.len()), Vec::new());
        let mut readings = CounterReadings::from_elem(None, charge_plan.charges.len());
        let mut refused = false;
        while let Some(phase) = pending.iter().map(|part| part.apply_order).min() {
            let mut same_phase: Vec<_> = pending.extract_if(.., |part| part.apply_order == phase).collect();
            for part in same_phase.iter_mut().filter(|_| refused && charge_plan.mode == ChargePlanMode::Decide) {
                Arc::make_mut(&mut part.charge_plan).mode = ChargePlanMode::Refused;
            }
            let results = join_all(same_phase.iter().map(|part| part.store.apply(&part.charge_plan, deadline))).await;
            for (part, result) in same_phase.into_iter().zip(results) {
                if matches!(result, Err(StoreError::CrossSlot)) {
                    pending.extend(self.partitions(charge_plan, part.charge_indices));
                    continue;
                }
                for (&index, reading) in part.charge_indices.iter().zip(result.unwrap_or_default()) {
                    readings[index] = reading;
                }
                refused |= !part.charge_plan.allows_request_given(&part.select_readings(&readings));
                parts.push(part);
            }
        }

        parts.retain(|part| refused && part.charge_plan.allows_request_given(&part.select_readings(&readings)));
        if !parts.is_empty() {
            // The refunds run in their own task, so that they finish even if the caller's deadline passes.
            let undoing = tokio::spawn(undo_partitions(parts, readings.clone(), background_store_call_deadline()));
            tokio::time::timeout_at(deadline.into(), undoing).await.ok();
            for (charge, reading) in charge_plan.charges.iter().zip(&mut readings) {
                *reading = reading.map(|reading| reading_without_charge(charge, reading));
            }
        }
        Ok(readings)
    }
}

/// Returns a plan with only the charges at `indices`, their bans and captcha passes, and their shard's ticket key.
fn extract_charges(charge_plan: &ChargePlan, indices: &[usize]) -> ChargePlan {
    let mut charges: Vec<_> = indices.iter().map(|&index| charge_plan.charges[index].clone()).collect();
    let mut flags = Vec::new();
    for Charge { ban, captcha_pass: pass, .. } in &mut charges {
        for flag in
            ban.iter_mut().map(|ban| &mut ban.ban_key_index).chain(pass.iter_mut().map(|pass| &mut pass.pass_key_index))
        {
            let key = &charge_plan.ban_and_pass_keys[*flag];
            *flag = flags.iter().position(|existing| existing == key).unwrap_or_else(|| {
                flags.push(key.clone());
                flags.len() - 1
            });
        }
    }
    let first_receipt = charges.iter().filter(|charge| charge.needs_receipt).map(ShardAddress::for_charge).min();
    let ticket = charge_plan.ticket_key_and_lifetime.as_ref().and_then(|(ticket, lifetime)| {
        let (_, key) =
            ticket::ticket_keys_by_shard(ticket).into_iter().find(|&(part, _)| Some(part) == first_receipt)?;
        Some((key, *lifetime))
    });
    ChargePlan {
        waits_for_recovery: charge_plan.waits_for_recovery,
        charges,
        ban_and_pass_keys: flags,
        ticket_key_and_lifetime: ticket,
        mode: charge_plan.mode,
        max_delay: charge_plan.max_delay,
        legacy_ban_keys: Vec::new(),
    }
}

async fn undo_partitions(
    parts: Vec<ChargePlanPartition>,
    readings: CounterReadings,
    deadline: Instant,
) -> Result<(), StoreError> {
    let readings: Vec<_> = parts.iter().map(|part| part.select_readings(&readings)).collect();
    let undoing =
        parts.iter().zip(&readings).map(|(part, readings)| part.store.undo(&part.charge_plan, readings, deadline));
    join_all(undoing).await.into_iter().collect()
}

fn reading_without_charge(charge: &Charge, reading: CounterReading) -> CounterReading {
    if charge.effect != ChargeEffect::Charge || reading.cost_added_by_charge == 0 {
        return reading;
    }
    // For a limit on distinct values, the reading does not say whether the value was new, so no usage is subtracted.
    let freed = if charge.algorithm.counts_distinct_values() { 0 } else { reading.cost_added_by_charge };
    let (used, remaining) = (reading.used.saturating_sub(freed), reading.remaining + freed);
    CounterReading { cost_added_by_charge: 0, used, remaining, retry_after: WaitTime::NONE, ..reading }
}

impl Store for PartitioningStore {
    fn apply<'a>(&'a self, charge_plan: &'a Arc<ChargePlan>, deadline: Instant) -> StoreFuture<'a, CounterReadings> {
        if !charge_plan.legacy_ban_keys.is_empty() {
            return Box::pin(legacy_bans::apply_with_legacy_bans(self, charge_plan, deadline));
        }
        let Some(store) = self.single_backend_for(charge_plan) else {
            return Box::pin(self.apply_partitioned(charge_plan, deadline));
        };
        if charge_plan.charges.array_windows().all(|[one, next]| one.key.slot_group() == next.key.slot_group()) {
            return store.apply(charge_plan, deadline);
        }
        Box::pin(async move {
            match store.apply(charge_plan, deadline).await {
                Err(StoreError::CrossSlot) => Box::pin(self.apply_partitioned(charge_plan, deadline)).await,
                result => result,
            }
        })
    }

    fn redeem_ticket(&self, ticket: Key, deadline: Instant) -> StoreFuture<'_, Vec<RedeemedTicket<'_>>> {
        Box::pin(async move {
            let parts = ticket::ticket_keys_by_shard(&ticket).into_iter();
            let mut redemptions =
                parts.map(|(part, key)| self.backend(part.backend).1.store.redeem_ticket(key, deadline));
            let Some(first) = redemptions.next() else {
                return Ok(Vec::new());
            };
            // A ticket can span shards. Only the caller who removes it from the first goes on, so it is used only once.
            let first = first.await;
            if first.as_ref().is_ok_and(Vec::is_empty) {
                return first;
            }
            let others: Vec<_> = join_all(redemptions).await.into_iter().flatten().flatten().collect();
            if others.is_empty() { first } else { Ok(first.into_iter().flatten().chain(others).collect()) }
        })
    }

    fn renew_ticket<'a>(
        &'a self,
        ticket: &'a Key,
        renewal: TicketRenewalFn<'a>,
        deadline: Instant,
    ) -> StoreFuture<'a, bool> {
        Box::pin(async move {
            let parts = ticket::ticket_keys_by_shard(ticket);
            let renewals =
                parts.iter().map(|(part, key)| self.backend(part.backend).1.store.renew_ticket(key, renewal, deadline));
            let renewed = join_all(renewals).await;
            if renewed.contains(&Ok(true)) { Ok(true) } else { renewed.into_iter().try_fold(false, |_, part| part) }
        })
    }

    fn get_and_set<'a>(
        &'a self,
        key: &'a Key,
        value: &'a [u8],
        lifetime: Duration,
        deadline: Instant,
    ) -> StoreFuture<'a, Option<Vec<u8>>> {
        self.backend(BackendId::Region).1.store.get_and_set(key, value, lifetime, deadline)
    }

    fn relay_outcome(&self, ticket: &Key, outcome: RelayedOutcome) {
        if let Some((first, _)) = ticket::ticket_keys_by_shard(ticket).first() {
            self.backend(first.backend).1.store.relay_outcome(ticket, outcome);
        }
    }

    fn undo<'a>(
        &'a self,
        charge_plan: &'a ChargePlan,
        readings: &'a [Option<CounterReading>],
        deadline: Instant,
    ) -> StoreFuture<'a, ()> {
        Box::pin(undo_partitions(self.partitions(charge_plan, 0..charge_plan.charges.len()), readings.into(), deadline))
    }
}
