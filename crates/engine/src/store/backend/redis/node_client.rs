//! One worker's client of one Redis node, made of a job queue, a batcher task and a circuit breaker.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use tokio::sync::{mpsc, oneshot, watch};

use super::{
    RedisDeployment,
    batch::{ChargePlanJob, ClusterRedirect},
    batcher::{MAX_JOBS_PER_ROUND, RedisBatcher},
    connection::{NodeConnection, RedisCallError},
    job_queue::{JobQueue, JobQueueGroup},
    topology::RedisNode,
};
use crate::store::{ChargePlan, CounterReadings, StoreError};

/// The queue's capacity only bounds memory: it is far more requests than can be served within a deadline.
const MAX_QUEUED_JOBS: usize = 16_384;

/// The state is `None` until the batcher's first attempt to connect has ended. While it is an error, the circuit
/// breaker is open: calls fail at once, and only the batcher's probes reach the node.
pub type ConnectionState = Option<Result<NodeConnection, StoreError>>;

pub struct RedisNodeClient {
    pub node: RedisNode,
    /// This many replicas must acknowledge a batch's writes before its requests are answered.
    pub required_replicas: u8,
    job_sender: mpsc::Sender<ChargePlanJob>,
    connection_state: watch::Receiver<ConnectionState>,
    /// Holds how long the batcher's latest pipeline of script calls to Redis took, in microseconds.
    last_round_duration_micros: Arc<AtomicU64>,
}

impl RedisNodeClient {
    /// Starts a batcher on the current runtime. The batcher stops when this client is dropped.
    pub fn open(
        deployment: Arc<RedisDeployment>,
        node: RedisNode,
        replicas: u8,
        group: Option<Arc<JobQueueGroup>>,
    ) -> Self {
        let ((jobs, queue), (state_sender, connection_state)) = (mpsc::channel(MAX_QUEUED_JOBS), watch::channel(None));
        let batcher = RedisBatcher::new(deployment, node.clone(), replicas, JobQueue::new(queue, group), state_sender);
        let last_round = batcher.last_round_duration_micros.clone();
        tokio::spawn(batcher.run());
        Self {
            node,
            required_replicas: replicas,
            job_sender: jobs,
            connection_state,
            last_round_duration_micros: last_round,
        }
    }

    pub async fn apply(
        &self,
        charge_plan: &Arc<ChargePlan>,
        redirect: ClusterRedirect,
        deadline: Instant,
    ) -> Result<CounterReadings, RedisCallError> {
        if charge_plan.waits_for_recovery {
            let mut state = self.connection_state.clone();
            Box::pin(state.wait_for(|state| !matches!(state, Some(Err(_))))).await.ok();
        }
        if let Some(Err(error)) = &*self.connection_state.borrow() {
            return Err(error.clone().into());
        }
        if self.is_overloaded(deadline) {
            return Err(StoreError::Overloaded.into());
        }
        let (reply, reply_receiver) = oneshot::channel();
        self.job_sender
            .try_send(ChargePlanJob {
                charge_plan: charge_plan.clone(),
                cluster_slot: 0,
                redirect,
                deadline,
                reply_sender: Some(reply).into(),
            })
            .map_err(|_| StoreError::Overloaded)?;
        // The reply channel closes unanswered if the batcher drops a request whose deadline has passed.
        reply_receiver.await.unwrap_or(Err(StoreError::TimedOut.into()))
    }

    /// Returns `true` if the queue would use up more than half of the time left until `deadline`. Without this load
    /// shedding, a backlog would make every decision slightly late, and none would be served.
    fn is_overloaded(&self, deadline: Instant) -> bool {
        let rounds_ahead = ((MAX_QUEUED_JOBS - self.job_sender.capacity()) / MAX_JOBS_PER_ROUND) as u64;
        let expected_wait = Duration::from_micros(
            self.last_round_duration_micros.load(Ordering::Relaxed).saturating_mul(rounds_ahead + 2),
        );
        rounds_ahead > 0 && expected_wait > deadline.saturating_duration_since(Instant::now()) / 2
    }

    /// Waits for an open connection, for commands that are sent outside the batches. Fails at once while the circuit
    /// breaker is open.
    pub async fn connection(&self, redirect: ClusterRedirect) -> Result<NodeConnection, StoreError> {
        let mut state = self.connection_state.clone();
        let is_usable = |state: &ConnectionState| {
            state.as_ref().is_some_and(|state| !state.as_ref().is_ok_and(NodeConnection::is_closed))
        };
        let state = state.wait_for(is_usable).await.ok().and_then(|state| state.clone());
        Ok(state.ok_or(StoreError::TimedOut)??.asking(redirect == ClusterRedirect::Asking))
    }
}
