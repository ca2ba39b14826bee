//! The batcher is the task that sends a [`RedisNodeClient`](super::node_client::RedisNodeClient)'s queued decisions to
//! Redis. It works in rounds: a round is a pipeline of script calls, and only one round is in flight at a time.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use futures_util::future::{OptionFuture, join_all, join3};
use tokio::sync::{OwnedMutexGuard, watch};

use super::{
    RedisDeployment,
    batch::{BatchedJob, ChargePlanJob, ScriptBatch},
    batch_script::{BATCH_SCRIPT, BATCH_SCRIPT_ALLOW_OOM, BATCH_SCRIPT_CROSS_SLOT},
    batch_sender::{BatchSender, MIN_RESPONSE_TIMEOUT},
    connection::{NodeConnection, RedisCallError},
    cross_slot::CrossSlotSupport,
    job_queue::JobQueue,
    node_client::ConnectionState,
    node_health::RedisNodeHealth,
    topology::RedisNode,
    url::RedisDeploymentKind,
};
use crate::{
    limit::{Time, whole_micros},
    store::{Charge, CounterReadings, OnStoreError, StoreError, background_store_call_deadline},
};

/// An idle batcher sends an empty batch this often, to keep its connection, its estimate of Redis's clock and the
/// health metric up to date.
const REDIS_KEEPALIVE_INTERVAL: Duration = Duration::from_secs(1);
/// While the circuit breaker is open, the batcher reconnects and sends an empty batch this often. A node that is out of
/// memory is probed at the same interval.
const RECOVERY_PROBE_INTERVAL: Duration = Duration::from_millis(200);

/// One pipeline of script calls carries at most this many requests. The number is large because a busy worker seldom
/// polls its batcher.
pub const MAX_JOBS_PER_ROUND: usize = 512;

/// The result of one request's charges. `None` means that nothing was charged, and that they may be sent again. They
/// reached Redis after the deadline, named the wrong window, found Redis full, or shared a call with a moving slot.
pub type JobResult = Option<Result<CounterReadings, RedisCallError>>;

pub struct RedisBatcher {
    deployment: Arc<RedisDeployment>,
    node: RedisNode,
    required_replicas: u8,
    queue: JobQueue,
    /// Holds the requests that have been taken from the queue but not yet answered, in order.
    waiting_jobs: Vec<ChargePlanJob>,
    connection: Option<NodeConnection>,
    /// Holds the node's latest out-of-memory error and when it occurred. While this is set, only charge plans that need
    /// no more memory are sent.
    last_oom_error: Option<(StoreError, Instant)>,
    cross_slot_support: CrossSlotSupport,
    connection_state: watch::Sender<ConnectionState>,
    health: RedisNodeHealth,
    /// Holds how long the latest pipeline of script calls to Redis took, in microseconds.
    pub last_round_duration_micros: Arc<AtomicU64>,
    latency_histogram: metrics::Histogram,
    batch_size_histogram: metrics::Histogram,
}

impl RedisBatcher {
    pub fn new(
        deployment: Arc<RedisDeployment>,
        node: RedisNode,
        replicas: u8,
        queue: JobQueue,
        connection_state: watch::Sender<ConnectionState>,
    ) -> Self {
        Self {
            health: RedisNodeHealth::new(node.to_string()),
            deployment,
            node,
            required_replicas: replicas,
            queue,
            waiting_jobs: Vec::new(),
            connection: None,
            last_oom_error: None,
            cross_slot_support: CrossSlotSupport::Unknown,
            connection_state,
            last_round_duration_micros: Arc::default(),
            latency_histogram: metrics::histogram!("tidegate_store_duration_seconds"),
            batch_size_histogram: metrics::histogram!("tidegate_store_batch_size"),
        }
    }

    /// Sends queued requests to Redis until the `RedisNodeClient` that owns the queue is dropped.
    pub async fn run(mut self) {
        while !self.queue.is_closed() {
            let result = self.send_round().await;
            self.health.record(result.as_ref().err().or(self.last_oom_error.as_ref().map(|(error, _)| error)));
            if let Err(error) = result {
                self.open_circuit_breaker(&error);
                tokio::time::sleep(RECOVERY_PROBE_INTERVAL).await;
            } else if self.waiting_jobs.is_empty() {
                let idle_timeout =
                    if self.last_oom_error.is_some() { RECOVERY_PROBE_INTERVAL } else { REDIS_KEEPALIVE_INTERVAL };
                self.waiting_jobs.extend(tokio::time::timeout(idle_timeout, self.queue.next()).await.ok().flatten());
            }
        }
    }

    fn open_circuit_breaker(&mut self, error: &StoreError) {
        self.connection_state.send_replace(Some(Err(error.clone())));
        self.deployment.topology.request_refresh();
        self.queue.take_own(&mut self.waiting_jobs, usize::MAX);
        for job in self.waiting_jobs.drain(..) {
            job.send_result(Err(error.clone().into()));
        }
    }

    /// Sends the waiting jobs and answers them. If the node is down, this returns an error and drops the connection,
    /// because the host name may resolve to a new primary by now.
    async fn send_round(&mut self) -> Result<(), StoreError> {
        let (connection, is_new_connection) = match self.connection.take() {
            Some(connection) if !connection.is_closed() => (connection, false),
            _ => (NodeConnection::open(&self.deployment.topology.connector, &self.node).await?, true),
        };
        if is_new_connection {
            self.cross_slot_support = CrossSlotSupport::Unknown;
        }
        self.probe_oom_recovery(&connection).await?;
        let turn = self.take_jobs_for_round().await;

        let sent = Instant::now();
        // Replicas confirm a round as a whole. A round with other workers' requests is also answered as a whole,
        // because this worker may stop as soon as its own requests are answered.
        let answers_each_call = self.required_replicas == 0 && turn.is_none();
        let results = self.send_waiting_jobs(&connection, answers_each_call).await?;
        drop(turn);
        let confirmation = self.await_replicas(&connection).await;
        if confirmation == Err(StoreError::Unreplicated) {
            self.refund_unconfirmed_charges(&connection, &results).await;
        }
        confirmation?;
        let round_duration = sent.elapsed();
        self.last_round_duration_micros.store(whole_micros(round_duration), Ordering::Relaxed);
        if !results.is_empty() {
            self.latency_histogram.record(round_duration);
        }

        if is_new_connection {
            self.connection_state.send_replace(Some(Ok(connection.clone())));
        }
        self.connection = Some(connection);
        self.answer_jobs(results);
        Ok(())
    }

    /// Sends the waiting jobs as one pipeline of script calls, or a probe if there are none. Returns a result for each
    /// job, or an error if the node is down.
    async fn send_waiting_jobs(
        &mut self,
        connection: &NodeConnection,
        answers_each_call: bool,
    ) -> Result<Vec<JobResult>, StoreError> {
        let now = self
            .deployment
            .time_override()
            .unwrap_or_else(|| connection.clock_sample().time_at_arrival(Instant::now()));
        let sender = BatchSender { deployment: &self.deployment, node: &self.node, connection };
        let script = if self.last_oom_error.is_some() { &BATCH_SCRIPT_ALLOW_OOM } else { &BATCH_SCRIPT };
        let may_span_slots = self.cross_slot_support == CrossSlotSupport::Confirmed && self.last_oom_error.is_none();
        let batches = group_into_batches(&mut self.waiting_jobs, &self.deployment, may_span_slots, now);

        let is_cluster = self.deployment.config.url.kind == RedisDeploymentKind::Cluster;
        let needs_cross_slot_probe = is_cluster && self.cross_slot_support.needs_probe(Instant::now());
        let (replies, probe, support) = join3(
            join_all(batches.iter().map(async |batch| {
                let script = if batch.spans_cluster_slots() { &BATCH_SCRIPT_CROSS_SLOT } else { script };
                let mut results = sender.send(script, batch).await?;
                if answers_each_call {
                    answer_decided_jobs(batch, &mut results);
                }
                Ok::<_, RedisCallError>(results)
            })),
            OptionFuture::from(batches.is_empty().then(|| Box::pin(sender.probe(script)))),
            OptionFuture::from(needs_cross_slot_probe.then(|| Box::pin(sender.probe_cross_slot_support()))),
        )
        .await;
        self.cross_slot_support = support.unwrap_or(self.cross_slot_support);
        match probe {
            Some(Err(RedisCallError::OutOfMemory(error))) => self.last_oom_error = Some((error, Instant::now())),
            Some(Err(error)) => return Err(error.into()),
            _ => {}
        }

        let mut results = Vec::with_capacity(batches.iter().map(ScriptBatch::job_count).sum());
        for (batch, reply) in batches.iter().zip(replies) {
            if reply.is_err() && batch.spans_cluster_slots() {
                self.cross_slot_support = CrossSlotSupport::after_failed_call(Instant::now());
            }
            let result_of_every_job = match reply {
                Ok(batch_results) => {
                    self.batch_size_histogram.record(u32::try_from(batch.job_count()).unwrap_or(u32::MAX));
                    results.extend(batch_results);
                    continue;
                }
                Err(RedisCallError::OutOfMemory(error)) => {
                    self.last_oom_error = Some((error, Instant::now()));
                    None
                }
                Err(error @ (RedisCallError::RejectsScripts(_) | RedisCallError::Failed(StoreError::TimedOut))) => {
                    return Err(error.into());
                }
                // The redirect may be for any of the slots. The next round sends a call for each slot, and so finds out.
                Err(error) if error.is_redirect() && batch.spans_cluster_slots() => None,
                // A dropped connection fails only this batch's requests. The next call shows whether the node is down.
                Err(error) => Some(Err(error)),
            };
            results.extend(std::iter::repeat_n(result_of_every_job, batch.job_count()));
        }
        Ok(results)
    }

    /// While the node is out of memory, checks every `RECOVERY_PROBE_INTERVAL` whether it accepts the normal script
    /// again.
    async fn probe_oom_recovery(&mut self, connection: &NodeConnection) -> Result<(), StoreError> {
        if self.last_oom_error.as_ref().is_some_and(|(_, refused_at)| refused_at.elapsed() >= RECOVERY_PROBE_INTERVAL) {
            let sender = BatchSender { deployment: &self.deployment, node: &self.node, connection };
            self.last_oom_error = match sender.probe(&BATCH_SCRIPT).await {
                Ok(()) => None,
                Err(RedisCallError::OutOfMemory(error)) => Some((error, Instant::now())),
                Err(error) => return Err(error.into()),
            };
        }
        Ok(())
    }

    /// Fills `waiting_jobs` for one round, and returns this worker's turn at the node if workers take turns.
    async fn take_jobs_for_round(&mut self) -> Option<OwnedMutexGuard<()>> {
        // A worker may stop once its own requests are answered, so it sends other workers' requests only with its own.
        self.take_own_jobs();
        if self.waiting_jobs.is_empty() {
            return None;
        }
        let turn = self.queue.wait_for_turn().await?;
        self.queue.take_from_group(&mut self.waiting_jobs, MAX_JOBS_PER_ROUND);
        self.drop_jobs_not_worth_sending();
        Some(turn)
    }

    /// Takes jobs until the round is full or the queue is empty, so that expired jobs do not use up the round.
    fn take_own_jobs(&mut self) {
        loop {
            self.queue.take_own(&mut self.waiting_jobs, MAX_JOBS_PER_ROUND);
            let was_full = self.waiting_jobs.len() >= MAX_JOBS_PER_ROUND;
            self.drop_jobs_not_worth_sending();
            if !was_full || self.waiting_jobs.len() >= MAX_JOBS_PER_ROUND {
                return;
            }
        }
    }

    fn drop_jobs_not_worth_sending(&mut self) {
        let now = Instant::now();
        self.waiting_jobs.retain(|job| match &self.last_oom_error {
            Some((error, _)) if !job.charge_plan.is_allowed_when_store_full() => {
                job.send_result(Err(error.clone().into()));
                false
            }
            _ => now < job.deadline && !job.is_abandoned(),
        });
    }

    /// Waits until enough replicas have the writes just sent. Recovery probes also wait, so while replicas are missing
    /// the circuit breaker stays open and nothing more is charged.
    async fn await_replicas(&self, connection: &NodeConnection) -> Result<(), StoreError> {
        if self.required_replicas == 0 {
            return Ok(());
        }
        let timeout = self.deployment.timeout;
        let mut command = redis::cmd("WAIT");
        command.arg(self.required_replicas).arg(timeout.as_millis().max(1).to_string());
        let acknowledged_replicas: u64 =
            connection.clone().query(&command, Instant::now() + timeout + MIN_RESPONSE_TIMEOUT).await?;
        if acknowledged_replicas >= self.required_replicas.into() { Ok(()) } else { Err(StoreError::Unreplicated) }
    }

    /// Undoes the charges that the primary has made and the replicas have not confirmed. Their requests now follow
    /// `on_store_error`, and get no ticket with which they could be refunded later.
    async fn refund_unconfirmed_charges(&mut self, connection: &NodeConnection, results: &[JobResult]) {
        let decided = self.waiting_jobs.iter().zip(results);
        let refunds: Vec<_> = decided
            .filter_map(|(job, result)| refund_job_for_unused_reply(job, result.as_ref()?.as_ref().ok()?))
            .collect();
        if !refunds.is_empty() && self.deployment.outage_cache.is_some() {
            let unanswered = std::mem::replace(&mut self.waiting_jobs, refunds);
            self.send_waiting_jobs(connection, false).await.ok();
            self.waiting_jobs = unanswered;
        }
    }

    /// Sends each remaining result to its caller. Requests that Redis did not run stay first in line to be resent.
    fn answer_jobs(&mut self, results: Vec<JobResult>) {
        let (mut unsent, now) = (Vec::new(), Instant::now());
        for (job, result) in self.waiting_jobs.drain(..).zip(results) {
            match result {
                Some(Ok(readings))
                    if job.deadline <= now && job.is_abandoned() && self.deployment.outage_cache.is_some() =>
                {
                    unsent.extend(refund_job_for_unused_reply(&job, &readings));
                }
                Some(result) => job.send_result(result),
                None => unsent.push(job),
            }
        }
        self.waiting_jobs.append(&mut unsent);
    }
}

/// Answers the batch's decided requests without waiting for the rest of the round. Their callers then queue new requests
/// while Redis still works, so an overloaded Redis does not idle between rounds.
fn answer_decided_jobs(batch: &ScriptBatch<'_>, results: &mut [JobResult]) {
    for (BatchedJob { job, .. }, result) in batch.jobs().zip(results) {
        if let Some(Ok(readings)) = result
            && !job.is_abandoned()
        {
            job.send_result(Ok(std::mem::take(readings)));
        }
    }
}

/// Groups jobs into as few script calls as possible, and reorders them to match. Unless `may_span_slots` is true, each
/// cluster slot needs a call of its own.
fn group_into_batches<'j>(
    jobs: &'j mut [ChargePlanJob],
    deployment: &RedisDeployment,
    may_span_slots: bool,
    now: Time,
) -> Vec<ScriptBatch<'j>> {
    for job in &mut *jobs {
        job.cluster_slot = deployment.slot_for_plan(&job.charge_plan, || now);
    }
    if !may_span_slots {
        jobs.sort_by_key(|job| job.cluster_slot);
    }
    let groups = jobs.chunk_by(|job, next| job.can_share_script_call(next, may_span_slots));
    let mut batches: Vec<_> = groups.flat_map(|jobs| ScriptBatch::split_jobs(jobs, now)).collect();
    if let Some(cache) = &deployment.outage_cache {
        for batch in &mut batches {
            batch.minimum_spends = cache.minimum_spends(batch.counters.iter().map(|&(charge, _)| charge), now);
        }
    }
    batches
}

/// Builds a job that refunds charges whose reply is late or unconfirmed. The request follows `on_store_error`, so it
/// is counted locally or refused, and in both cases the charge in Redis must be undone.
fn refund_job_for_unused_reply(job: &ChargePlanJob, readings: &CounterReadings) -> Option<ChargePlanJob> {
    let is_decided_without_redis = |charge: &Charge| {
        charge.needs_limit_check() && matches!(charge.on_store_error, OnStoreError::Local | OnStoreError::Deny)
    };
    let charge_plan = job.charge_plan.refund_plan(readings, is_decided_without_redis);
    (!charge_plan.charges.is_empty()).then(|| ChargePlanJob {
        charge_plan,
        deadline: background_store_call_deadline(),
        reply_sender: None.into(),
        ..*job
    })
}
