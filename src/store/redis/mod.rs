//! The shared store: counters in Redis, changed by one Lua script.
//!
//! Each worker has its own connection and batcher. Decisions that arrive while a call is in flight
//! share the next one; a lone decision waits for nothing.

mod arguments;
mod batch;
mod batcher;
mod clock;
mod connection;
mod keyspace;
mod reply;
mod script;
mod secret_watch;
mod values;

use std::{sync::Arc, time::Instant};

use tokio::sync::{mpsc, oneshot, watch};

pub use self::secret_watch::watch_secrets;
use self::{batch::Job, batcher::Batcher, connection::Commands, keyspace::Keyspace};
use super::{Applying, Key, Plan, Redeemed, Redeeming, Store, StoreError};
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
    /// `None` until the batcher has first tried to connect.
    commands: watch::Receiver<Option<Result<Commands, StoreError>>>,
    keyspace: Keyspace,
}

impl RedisStore {
    /// Starts the batcher on the current runtime. It connects, and reconnects, by itself.
    pub fn start(settings: RedisSettings) -> Self {
        let (jobs, queue) = mpsc::channel(MAX_QUEUED);
        let (lender, commands) = watch::channel(None);
        let keyspace = Keyspace::new(&settings.key_prefix);
        tokio::spawn(Batcher::new(settings, queue, lender).run());
        Self { jobs, commands, keyspace }
    }

    async fn commands(&self) -> Result<Commands, StoreError> {
        let mut commands = self.commands.clone();
        let lent = commands.wait_for(Option::is_some).await.ok().and_then(|lent| lent.clone());
        lent.unwrap_or(Err(StoreError::TimedOut))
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

    fn redeem<'a>(&'a self, ticket: &'a Key, deadline: Instant) -> Redeeming<'a> {
        Box::pin(async move {
            let mut name = Vec::new();
            self.keyspace.write(&mut name, ticket, None);
            let value: Option<Vec<u8>> =
                self.commands().await?.query(redis::cmd("GETDEL").arg(name), deadline.into()).await?;
            let redeemed = |value: Vec<u8>| match values::receipts(&value, &self.keyspace) {
                Some(receipts) => Ok(Redeemed { receipts, store: self }),
                None => Err(StoreError::Malformed(ticket.name().into())),
            };
            value.map(redeemed).transpose()
        })
    }
}

#[cfg(test)]
mod agreement;
