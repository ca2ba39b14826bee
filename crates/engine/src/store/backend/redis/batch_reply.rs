//! Turns the batch script's reply into counter readings.
//!
//! Adding instances adds no Redis capacity, so the script only decides and writes. It returns its time and the values
//! that it read, and the Rust algorithms replay the batch here to compute remaining amounts and wait times. The script
//! and the replay must reach the same verdicts.

use super::{
    batch::{BatchedJob, ScriptBatch},
    batcher::JobResult,
    value_encoding,
};
use crate::{
    limit::{Counter, ExpiringFlag, MalformedCounterState, RawCounterState, Time},
    log_throttle::LogThrottle,
    store::{
        Charge, ChargeEffect, Key, OutageCache, StoreError,
        layer::fallback::CounterSeenInRedis,
        transaction::{self, ReindexedSlice},
    },
};

const VERDICT_PASSED: u8 = b'+';
const VERDICT_NOT_PASSED: u8 = b'-';
const VERDICT_PAST_DEADLINE: u8 = b't';

pub struct BatchScriptReply<'b> {
    pub redis_time: Time,
    /// Holds one verdict byte for each decision.
    verdicts: &'b [u8],
    /// Holds each key's value from before the batch, or `None` for a missing key.
    values_before_batch: Vec<Option<&'b [u8]>>,
    /// Holds the indices of the budget counters that the script raised to their minimum spend before deciding.
    restored_budget_indices: Vec<usize>,
}

impl<'b> BatchScriptReply<'b> {
    pub fn parse(mut packed: &'b [u8]) -> Option<Self> {
        rmp::decode::read_array_len(&mut packed).ok()?;
        let now = Time(rmp::decode::read_int(&mut packed).ok()?);
        let verdicts = value_encoding::read_msgpack_string(&mut packed)?;
        let count = rmp::decode::read_array_len(&mut packed).ok()?;
        let value = |_| {
            if value_encoding::skip_msgpack_false(&mut packed) {
                Some(None)
            } else {
                value_encoding::read_msgpack_string(&mut packed).map(Some)
            }
        };
        let values = (0..count).map(value).collect::<Option<_>>()?;
        let count = rmp::decode::read_array_len(&mut packed).ok()?;
        let index = |_| rmp::decode::read_int::<usize, _>(&mut packed).ok()?.checked_sub(1);
        Some(Self {
            redis_time: now,
            verdicts,
            values_before_batch: values,
            restored_budget_indices: (0..count).map(index).collect::<Option<_>>()?,
        })
    }

    /// Replays the batch in Rust and returns each request's result. Each key's final state is also given to `cache`,
    /// for use during a Redis outage.
    pub fn job_results(
        &self,
        batch: &ScriptBatch<'_>,
        cache: Option<&OutageCache>,
    ) -> Result<Vec<JobResult>, StoreError> {
        // The script returns no verdicts, and changes nothing, if Redis's clock is outside the batch's time windows.
        if self.verdicts.is_empty() {
            return Ok(vec![None; batch.job_count()]);
        }
        if self.verdicts.len() != batch.job_count()
            || self.values_before_batch.len() != batch.counters.len() + batch.ban_and_pass_keys.len()
        {
            return Err(StoreError::Protocol);
        }

        let (counter_values, flag_values) = self.values_before_batch.split_at(batch.counters.len());
        let mut malformed = Vec::new();
        let mut counters = Vec::with_capacity(counter_values.len());
        for (index, (&(Charge { key, algorithm, .. }, _), &value)) in
            batch.counters.iter().zip(counter_values).enumerate()
        {
            let time = batch.time_in_ended_window(index).unwrap_or(self.redis_time);
            let open = |state: &[u64]| Counter::from_state(algorithm, state, time);
            counters.push(open_or_record_malformed(
                value_encoding::decode_counter(algorithm, value),
                open,
                key,
                &mut malformed,
            )?);
        }
        let mut flags = Vec::with_capacity(flag_values.len());
        for (&key, &value) in batch.ban_and_pass_keys.iter().zip(flag_values) {
            flags.push(open_or_record_malformed(
                value_encoding::decode_state_list(value),
                |state| ExpiringFlag::from_state(state, self.redis_time),
                key,
                &mut malformed,
            )?);
        }

        let mut cleared = Vec::new();
        let results = batch.jobs().zip(self.verdicts).map(|(batched, &verdict)| {
            let BatchedJob { job, counter_indices, ban_and_pass_indices: flag_indices } = batched;
            if verdict == VERDICT_PAST_DEADLINE {
                return None;
            }
            let mut keys =
                job.charge_plan.charges.iter().map(|charge| &charge.key).chain(&job.charge_plan.ban_and_pass_keys);
            if let Some(key) = keys.find(|key| malformed.contains(key)) {
                return Some(Err(StoreError::Malformed(key.name().into()).into()));
            }
            let counters = ReindexedSlice { items: &mut counters, positions: Some(counter_indices) };
            let flags = ReindexedSlice { items: &mut flags, positions: Some(flag_indices) };
            Some(match (transaction::apply_charge_plan(&job.charge_plan, counters, flags), verdict) {
                ((true, readings), VERDICT_PASSED) => {
                    let is_clear = |charge: &&Charge| charge.effect == ChargeEffect::Clear && !charge.key.is_internal();
                    cleared.extend(job.charge_plan.charges.iter().filter(is_clear).map(|charge| &charge.key));
                    Ok(readings)
                }
                ((false, readings), VERDICT_NOT_PASSED) => Ok(readings),
                _ => Err(StoreError::Protocol.into()),
            })
        });
        let results = results.collect();

        if let Some(cache) = cache {
            let all = batch.counters.iter().zip(&counters).enumerate();
            let observed = all.filter(|&(index, _)| batch.time_in_ended_window(index).is_none()).map(
                |(index, (&(charge, _), counter))| {
                    let is_new = (self.values_before_batch[index].is_none() && counter.used() > 0)
                        || self.restored_budget_indices.contains(&index);
                    CounterSeenInRedis { charge, counter, is_new }
                },
            );
            cache.observe(observed, batch.ban_and_pass_keys.iter().copied().zip(&flags), &cleared, self.redis_time);
        }
        if !self.restored_budget_indices.is_empty() {
            report_restored_budgets(self.restored_budget_indices.len());
        }
        Ok(results)
    }
}

fn report_restored_budgets(budgets: usize) {
    static LOG: LogThrottle = LogThrottle::every_ten_seconds();
    metrics::counter!("tidegate_budgets_restored_total").increment(budgets as u64);
    if let Some(suppressed) = LOG.should_log() {
        tracing::warn!(
            budgets,
            suppressed,
            "Redis had lost a budget's spend, and this instance has put back what it saw"
        );
    }
}

/// Decodes a key's stored value. A malformed key is added to `malformed` and treated as empty, only so that the other
/// keys keep their indices.
fn open_or_record_malformed<'k, T>(
    state: Result<RawCounterState, MalformedCounterState>,
    open: impl Fn(&[u64]) -> Result<T, MalformedCounterState>,
    key: &'k Key,
    malformed: &mut Vec<&'k Key>,
) -> Result<T, StoreError> {
    state.and_then(|state| open(&state)).or_else(|MalformedCounterState| {
        malformed.push(key);
        open(&[]).map_err(|MalformedCounterState| StoreError::Protocol)
    })
}
