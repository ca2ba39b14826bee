//! The shared store: counters in Redis, changed by one Lua script.
//!
//! Each worker has its own connection and batcher. Decisions that arrive while a call is in flight
//! share the next one; a lone decision waits for nothing.

mod batch;
mod batcher;
mod clock;
mod connection;
mod keyspace;
mod reply;
mod script;

use std::{sync::Arc, time::Instant};

use tokio::sync::{mpsc, oneshot};

use self::{batch::Job, batcher::Batcher};
use super::{Applying, Plan, Store, StoreError};
use crate::limit::Clock;

/// Far more than can be served within a deadline; it only bounds memory.
const MAX_QUEUED: usize = 16_384;

#[derive(Clone)]
pub struct RedisSettings {
    pub server: redis::ConnectionInfo,
    pub key_prefix: String,
    /// Decides in place of Redis's own clock.
    pub clock: Option<Arc<dyn Clock>>,
}

pub struct RedisStore {
    jobs: mpsc::Sender<Job>,
}

impl RedisStore {
    /// Starts the batcher on the current runtime. It connects, and reconnects, by itself.
    pub fn start(settings: RedisSettings) -> Self {
        let (jobs, queue) = mpsc::channel(MAX_QUEUED);
        tokio::spawn(Batcher::new(settings, queue).run());
        Self { jobs }
    }
}

impl Store for RedisStore {
    fn apply<'a>(&'a self, plan: &'a Arc<Plan>, deadline: Instant) -> Applying<'a> {
        Box::pin(async move {
            let (reply, answer) = oneshot::channel();
            self.jobs.try_send(Job { plan: plan.clone(), deadline, reply }).map_err(|_| StoreError::Overloaded)?;
            match tokio::time::timeout_at(deadline.into(), answer).await {
                Ok(Ok(result)) => result,
                // The batcher drops a job whose deadline has passed.
                Ok(Err(_)) | Err(_) => Err(StoreError::TimedOut),
            }
        })
    }
}

#[cfg(test)]
mod agreement;
