//! Writes to Redis, exactly once, the charges and bans that this instance made while Redis was unavailable.
//!
//! A reply can be lost, so a batch may be sent twice. Each batch therefore also charges its own guard counter, which
//! has a limit of one, so Redis refuses the second copy.

use std::{collections::BTreeMap, sync::atomic::Ordering::Relaxed, time::Instant};

use futures_util::future::join_all;

use super::{
    cache::OutageCache,
    local_counter::{ExpiringCharges, MAX_RECOVERABLE_OUTAGE},
};
use crate::{
    limit::{Algorithm, SlidingWindowLimit, Time},
    store::{
        Charge, ChargeEffect, ChargePlan, ChargePlanMode, CounterPlacement, Key, RedisStore, Store, StoreError,
        background_store_call_deadline,
    },
};

/// A limit of one stops Redis from applying a resent batch twice. Its period must outlast any outage.
const IDEMPOTENCY_GUARD_ALGORITHM: Algorithm =
    Algorithm::Sliding(SlidingWindowLimit { amount: 1, period: MAX_RECOVERABLE_OUTAGE });
/// Bounding the charges, counters and bans written at once keeps each Redis call and cache lock to a few milliseconds.
const MAX_WRITE_BACK_BATCH_CHARGES: usize = 512;
const MAX_COUNTERS_PER_WRITE_BACK: usize = 4096;
const WRITE_BACK_MAX_BANS_AND_PASSES: usize = 256;

/// Holds charges that Redis applies atomically.
struct WriteBackBatch {
    idempotency_guard: Charge,
    charges: Vec<ExpiringCharges>,
}

#[derive(Default)]
pub struct OutageWriteBack {
    /// Redis has not confirmed these batches yet. No counter's window is in more than one batch.
    batches: Vec<WriteBackBatch>,
    /// The next write-back to Redis resumes at this position among the local counters.
    local_counters_cursor: usize,
}

impl OutageWriteBack {
    /// Sends a bounded part of the pending changes, and returns whether Redis accepted any. If `defer_bans` is true,
    /// local bans, captcha passes and the counters that can trigger bans are left for a later call.
    pub async fn send_due(&mut self, cache: &OutageCache, redis: &RedisStore, defer_bans: bool) -> bool {
        if !cache.has_unsynced_changes.load(Relaxed) && self.batches.is_empty() {
            return false;
        }
        if self.split_batches_by_shard(cache, redis).await.is_err() {
            return false;
        }
        self.build_batches(cache, redis, defer_bans);
        let sending = join_all(self.batches.iter().map(|batch| batch.send(cache, redis)));
        let (confirmed, flags) = tokio::join!(sending, async {
            if defer_bans { 0 } else { write_back_bans_and_passes(cache, redis).await }
        });

        let mut confirmed = confirmed.into_iter();
        let done: Vec<_> = self.batches.extract_if(.., |_| confirmed.next() == Some(true)).collect();
        for batch in &done {
            let (guard, redis) =
                (Charge { effect: ChargeEffect::Clear, ..batch.idempotency_guard.clone() }, redis.clone());
            tokio::spawn(async move {
                redis
                    .apply(
                        &ChargePlan::from_charges(vec![guard], ChargePlanMode::Decide),
                        background_store_call_deadline(),
                    )
                    .await
            });
        }
        flags > 0 || !done.is_empty()
    }

    /// Splits the batches that were built before Redis was known to be sharded, unless Redis has already applied them.
    async fn split_batches_by_shard(&mut self, cache: &OutageCache, redis: &RedisStore) -> Result<(), StoreError> {
        while let Some(index) = self.batches.iter().position(|batch| batch.spans_shards(redis)) {
            let guard = vec![self.batches[index].idempotency_guard.clone()];
            let read_guard = ChargePlan::from_charges(guard, ChargePlanMode::DryRun);
            let readings = redis.apply(&read_guard, background_store_call_deadline()).await?;
            let batch = self.batches.swap_remove(index);
            if readings.iter().flatten().any(|guard| !guard.cost_fits) {
                batch.finish_sending(cache, cache.now());
                continue;
            }
            let mut by_shard = BTreeMap::<_, Vec<_>>::new();
            for counter in batch.charges {
                by_shard.entry(counter.0.first().map_or(0, |charge| charge.key.shard())).or_default().push(counter);
            }
            for (shard, charges) in by_shard {
                self.batches
                    .push(WriteBackBatch { charges, ..WriteBackBatch::new(shard, cache.now(), self.batches.len()) });
            }
        }
        Ok(())
    }

    /// Builds batches from the next page of local counters, and drops the counters that have nothing left to write
    /// back.
    fn build_batches(&mut self, cache: &OutageCache, redis: &RedisStore, defer_bans: bool) {
        let (instances, tables, now) = (cache.instance_count(), &mut *cache.tables.lock(), cache.now());
        let mut by_shard = BTreeMap::<_, Vec<_>>::new();
        tables.local_counters.retain_next_page(
            &mut self.local_counters_cursor,
            MAX_COUNTERS_PER_WRITE_BACK,
            now,
            |local| {
                let shard = redis.shard_group(local.shard());
                if !(defer_bans && local.relayed_outcome_may_clear)
                    && self.batches.iter().all(|batch| batch.idempotency_guard.key.shard() != shard)
                {
                    by_shard.entry(shard).or_default().extend(local.begin_sending(
                        &mut tables.retained_usage,
                        instances,
                        now,
                    ));
                }
                !local.is_synced(instances, now)
            },
        );
        let group_of = |key: &Key| redis.shard_group(key.shard());
        let ended = tables.retained_usage.take_ended(MAX_COUNTERS_PER_WRITE_BACK, group_of, now);
        let is_synced = tables.local_counters.is_empty()
            && tables.retained_usage.is_empty()
            && tables.unsent_bans_and_passes.is_empty();
        cache.has_unsynced_changes.store(!is_synced, Relaxed);

        for (shard, counters) in ended.into_iter().map(|((shard, _), counters)| (shard, counters)).chain(by_shard) {
            let mut size = MAX_WRITE_BACK_BATCH_CHARGES;
            for counter in counters {
                if size >= MAX_WRITE_BACK_BATCH_CHARGES {
                    self.batches.push(WriteBackBatch::new(shard, now, self.batches.len()));
                    size = 0;
                }
                size += counter.0.len();
                if let Some(batch) = self.batches.last_mut() {
                    batch.charges.push(counter);
                }
            }
        }
    }
}

impl WriteBackBatch {
    /// Creates an empty batch. `number` keeps its idempotency key unique if the random number generator fails.
    fn new(shard: usize, now: Time, number: usize) -> Self {
        let name = format!("write-back:{:016x}.{number}", getrandom::u64().unwrap_or(now.0));
        let guard = Charge {
            enforced: true,
            ..Charge::new(Key::new_internal(&name, shard), IDEMPOTENCY_GUARD_ALGORITHM, 1)
                .into_unenforced_eviction_exempt(CounterPlacement::Home)
        };
        Self { idempotency_guard: guard, charges: Vec::new() }
    }

    /// Sends the batch. Returns true if Redis has applied it, now or earlier, or if it can never be applied.
    async fn send(&self, cache: &OutageCache, redis: &RedisStore) -> bool {
        let now = cache.now();
        let unexpired = || self.charges.iter().filter(|&&(_, expires_at)| now < expires_at);
        // The call's deadline is no later than the first window's end, so that no charge lands in the next window.
        let window_ends =
            unexpired().filter_map(|(charges, _)| charges.first()?.algorithm.window(now)).map(|window| window.end);
        let deadline = window_ends
            .map(|end| Instant::now() + end.duration_since(now))
            .fold(background_store_call_deadline(), Ord::min);
        let charges = std::iter::once(&self.idempotency_guard)
            .chain(unexpired().flat_map(|(charges, _)| charges))
            .cloned()
            .collect();
        let result = redis.apply(&ChargePlan::from_charges(charges, ChargePlanMode::Decide), deadline).await;

        // A batch with a malformed key is dropped, because retrying cannot help and would block every later batch.
        let is_done = matches!(result, Ok(_) | Err(StoreError::Malformed(_)));
        if is_done {
            self.finish_sending(cache, now);
        }
        is_done
    }

    fn finish_sending(&self, cache: &OutageCache, now: Time) {
        let counters = &mut cache.tables.lock().local_counters;
        for charge in self.charges.iter().filter_map(|(charges, _)| charges.first()) {
            if let Some(local) = counters.get_mut(charge.key.name().as_bytes(), now) {
                local.finish_sending();
            }
        }
    }

    fn spans_shards(&self, redis: &RedisStore) -> bool {
        let mut charges = self.charges.iter().flat_map(|(charges, _)| charges);
        charges.any(|charge| redis.shard_group(charge.key.shard()) != self.idempotency_guard.key.shard())
    }
}

/// Writes local bans and captcha passes to Redis, and returns how many are now in sync. Writing one twice is harmless.
async fn write_back_bans_and_passes(cache: &OutageCache, redis: &RedisStore) -> usize {
    let mut flags = Vec::new();
    cache.tables.lock().unsent_bans_and_passes.retain_next_page(
        &mut 0,
        WRITE_BACK_MAX_BANS_AND_PASSES,
        cache.now(),
        |flag| {
            flags.push(flag.clone());
            true
        },
    );
    let written =
        join_all(flags.iter().map(|(key, stored)| redis.merge_flag(key, stored, background_store_call_deadline())))
            .await;

    let (local_flags, now) = (&mut cache.tables.lock().unsent_bans_and_passes, cache.now());
    let written = flags.iter().zip(written).filter(|(_, written)| written.is_ok());
    let remove_if_unchanged = |(flag, _): (&(Key, _), _)| {
        let name = flag.0.name().as_bytes();
        (local_flags.get_and_touch(name, now) == Some(flag)).then(|| local_flags.take(name, now))
    };
    written.filter_map(remove_if_unchanged).count()
}
