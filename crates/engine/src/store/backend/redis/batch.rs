//! Groups decisions into batches. A batch is one call of the batch script, and lists each key and limit once.

use std::{collections::hash_map::Entry, sync::Arc, time::Instant};

use foldhash::{HashMap, HashMapExt, fast::RandomState};
use indexmap::IndexMap;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::connection::RedisCallError;
use crate::{
    limit::{Algorithm, Time, TimeWindow},
    store::{Charge, ChargePlan, CounterReadings, Key, layer::fallback::BudgetSpendLowerBound},
};

/// Holds one request's counter updates while they wait to be sent to Redis.
pub struct ChargePlanJob {
    pub charge_plan: Arc<ChargePlan>,
    /// The batcher sets this to the Redis Cluster slot of the job's keys. Outside a cluster it is always 0.
    pub cluster_slot: u16,
    pub redirect: ClusterRedirect,
    pub deadline: Instant,
    /// Receives the job's result. It is `None` if no caller is waiting, as for a background refund. The lock lets a job
    /// be answered while a batch borrows it.
    pub reply_sender: Mutex<Option<oneshot::Sender<Result<CounterReadings, RedisCallError>>>>,
}

/// Says how to resend a call while its cluster slot is migrating, when Redis runs a script only on a node that has all
/// of the script's keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClusterRedirect {
    None,
    /// The request is resent in a script call of its own, so that other requests' keys cannot make the call fail.
    Unbatched,
    /// The request is resent in a script call of its own, after `ASKING`, to the node that is importing the slot.
    Asking,
}

impl ChargePlanJob {
    /// Returns `true` if the job's caller has stopped waiting for the result.
    pub fn is_abandoned(&self) -> bool {
        self.reply_sender.lock().as_ref().is_some_and(oneshot::Sender::is_closed)
    }

    pub fn send_result(&self, result: Result<CounterReadings, RedisCallError>) {
        if let Some(reply) = self.reply_sender.lock().take() {
            reply.send(result).ok();
        }
    }

    pub fn can_share_script_call(&self, other: &Self, may_span_slots: bool) -> bool {
        (may_span_slots || self.cluster_slot == other.cluster_slot)
            && self.redirect == ClusterRedirect::None
            && other.redirect == ClusterRedirect::None
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct BatchLimit<'j> {
    pub algorithm: &'j Algorithm,
    /// If this is set, the counters are those of the retained window that contains it.
    pub time_in_ended_window: Option<Time>,
}

#[derive(Default)]
pub struct ScriptBatch<'j> {
    jobs: &'j [ChargePlanJob],
    /// This estimate of Redis's time selects the counters' windows.
    pub estimated_time: Time,
    /// Lists each distinct counter in the batch, as the first charge made to it and its index in `limits`.
    pub counters: Vec<(&'j Charge, usize)>,
    /// Pairs a budget's index in `counters` with the spend that this instance has seen, so that the script can restore
    /// spend that Redis has lost.
    pub minimum_spends: Vec<(usize, BudgetSpendLowerBound)>,
    /// Maps each distinct limit to the window that names its keys, if it has one.
    pub limits: IndexMap<BatchLimit<'j>, Option<TimeWindow>, RandomState>,
    pub ban_and_pass_keys: Vec<&'j Key>,
    /// For each charge of each request in the batch, in order, holds the index of its counter in `counters`.
    counter_indices: Vec<usize>,
    /// For each ban or captcha pass of each request, in order, holds the index of its key in `ban_and_pass_keys`.
    ban_and_pass_indices: Vec<usize>,
}

/// Pairs a job with the positions of its counters, and of its ban and captcha-pass keys, in the batch's lists.
pub struct BatchedJob<'b> {
    pub job: &'b ChargePlanJob,
    pub counter_indices: &'b [usize],
    pub ban_and_pass_indices: &'b [usize],
}

impl<'j> ScriptBatch<'j> {
    /// `MAX_KEYS` and `MAX_CHARGES` keep a script call to a few milliseconds. A single charge plan is never split, even
    /// if it exceeds them.
    const MAX_KEYS: usize = 512;
    const MAX_CHARGES: usize = 2048;

    /// Splits `jobs`, in order, into as few batches as the size limits allow.
    pub fn split_jobs(mut jobs: &'j [ChargePlanJob], now: Time) -> impl Iterator<Item = Self> {
        std::iter::successors(Some(Self::from_leading_jobs(jobs, now)), move |last| {
            jobs = &jobs[last.job_count()..];
            (!jobs.is_empty()).then(|| Self::from_leading_jobs(jobs, now))
        })
    }

    /// Builds a batch from as many leading jobs as fit.
    fn from_leading_jobs(jobs: &'j [ChargePlanJob], now: Time) -> Self {
        let capacity = jobs.iter().map(|job| job.charge_plan.charges.len()).sum::<usize>().min(Self::MAX_KEYS);
        let mut batch = Self {
            estimated_time: now,
            counters: Vec::with_capacity(capacity),
            counter_indices: Vec::with_capacity(capacity),
            ..Self::default()
        };
        let (mut counter_indices, mut flag_indices) = (HashMap::with_capacity(capacity), HashMap::new());
        for (index, ChargePlanJob { charge_plan, .. }) in jobs.iter().enumerate() {
            let keys = batch.counters.len()
                + batch.ban_and_pass_keys.len()
                + charge_plan.charges.len()
                + charge_plan.ban_and_pass_keys.len();
            let is_full =
                keys > Self::MAX_KEYS || batch.counter_indices.len() + charge_plan.charges.len() > Self::MAX_CHARGES;
            if (index > 0 && is_full) || !batch.add_charges(charge_plan, &mut counter_indices) {
                break;
            }
            for key in &charge_plan.ban_and_pass_keys {
                let key_index = *flag_indices.entry(key).or_insert_with(|| {
                    batch.ban_and_pass_keys.push(key);
                    batch.ban_and_pass_keys.len() - 1
                });
                batch.ban_and_pass_indices.push(key_index);
            }
            batch.jobs = &jobs[..=index];
        }
        batch
    }

    pub fn follows_ask_redirect(&self) -> bool {
        self.jobs.first().is_some_and(|job| job.redirect == ClusterRedirect::Asking)
    }

    pub fn spans_cluster_slots(&self) -> bool {
        self.jobs.array_windows().any(|[job, next]| job.cluster_slot != next.cluster_slot)
    }

    /// Returns the batch's keys in the script's order, each with its window: the counters, the bans and captcha passes,
    /// and the tickets.
    pub fn keys(&self) -> impl Iterator<Item = (&Key, Option<TimeWindow>)> + Clone {
        let counters = self.counters.iter().map(|&(charge, limit)| (&charge.key, self.limits[limit]));
        let tickets = self.jobs.iter().filter_map(|job| Some(&job.charge_plan.ticket_key_and_lifetime.as_ref()?.0));
        counters.chain(self.ban_and_pass_keys.iter().copied().chain(tickets).map(|key| (key, None)))
    }

    /// Returns the time of the original charge, if the counter is that of a retained window that a refund changes.
    pub fn time_in_ended_window(&self, counter: usize) -> Option<Time> {
        self.limits.get_index(self.counters[counter].1)?.0.time_in_ended_window
    }

    /// Returns the number of requests in the batch.
    pub fn job_count(&self) -> usize {
        self.jobs.len()
    }

    pub fn charge_count(&self) -> usize {
        self.counter_indices.len()
    }

    pub fn jobs(&self) -> impl Iterator<Item = BatchedJob<'_>> {
        let (mut counters, mut flags) = (self.counter_indices.as_slice(), self.ban_and_pass_indices.as_slice());
        self.jobs.iter().map(move |job| BatchedJob {
            job,
            counter_indices: counters.split_off(..job.charge_plan.charges.len()).unwrap_or_default(),
            ban_and_pass_indices: flags.split_off(..job.charge_plan.ban_and_pass_keys.len()).unwrap_or_default(),
        })
    }

    /// Adds all of one request's charges to the batch, or adds none and returns `false`. The script allows one limit
    /// per key, so a request waits for the next batch if a policy reload has changed the limit of a key in this one.
    fn add_charges(&mut self, charge_plan: &'j ChargePlan, index_by_key: &mut HashMap<&'j Key, usize>) -> bool {
        let (counters_before, charges_before) = (self.counters.len(), self.counter_indices.len());
        for charge in &charge_plan.charges {
            let limit = self.limit_index(charge);
            let key_index = match index_by_key.entry(&charge.key) {
                Entry::Occupied(known) => *known.get(),
                Entry::Vacant(new) => {
                    self.counters.push((charge, limit));
                    *new.insert(self.counters.len() - 1)
                }
            };
            if self.counters[key_index].1 != limit && key_index < counters_before {
                self.counters.truncate(counters_before);
                self.counter_indices.truncate(charges_before);
                return false;
            }
            self.counter_indices.push(key_index);
        }
        true
    }

    fn limit_index(&mut self, charge: &'j Charge) -> usize {
        let (algorithm, time_in_ended_window) = (&charge.algorithm, charge.time_in_ended_window(self.estimated_time));
        let entry = self.limits.entry(BatchLimit { algorithm, time_in_ended_window });
        let index = entry.index();
        entry.or_insert_with(|| algorithm.window(time_in_ended_window.unwrap_or(self.estimated_time)));
        index
    }
}
