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

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::{mpsc, oneshot, watch};

pub use self::secret_watch::watch_secrets;
use self::{batch::Job, batcher::Batcher, connection::Commands, keyspace::Keyspace};
use super::{Call, Key, Plan, Readings, Receipts, Redeemed, Renewal, Renewing, Store, StoreError};
use crate::limit::{Clock, micros};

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
    clock: Option<Arc<dyn Clock>>,
}

impl RedisStore {
    /// Starts the batcher on the current runtime. It connects, and reconnects, by itself.
    pub fn start(settings: RedisSettings) -> Self {
        let (jobs, queue) = mpsc::channel(MAX_QUEUED);
        let (lender, commands) = watch::channel(None);
        let keyspace = Keyspace::new(&settings.key_prefix);
        let clock = settings.clock.clone();
        tokio::spawn(Batcher::new(settings, queue, lender).run());
        Self { jobs, commands, keyspace, clock }
    }

    async fn commands(&self) -> Result<Commands, StoreError> {
        let mut commands = self.commands.clone();
        let lent = commands.wait_for(Option::is_some).await.ok().and_then(|lent| lent.clone());
        lent.unwrap_or(Err(StoreError::TimedOut))
    }

    /// `verb` is `GET`, or `GETDEL` to spend it.
    async fn read_ticket(&self, verb: &str, ticket: &Key, deadline: Instant) -> Result<Option<Receipts>, StoreError> {
        let mut command = redis::cmd(verb);
        let value: Option<Vec<u8>> =
            self.commands().await?.query(command.arg(self.keyspace.name(ticket)), deadline.into()).await?;
        let malformed = || StoreError::Malformed(ticket.name().into());
        value.map(|value| values::receipts(&value, &self.keyspace).ok_or_else(malformed)).transpose()
    }
}

impl Store for RedisStore {
    fn apply<'a>(&'a self, plan: &'a Arc<Plan>, deadline: Instant) -> Call<'a, Readings> {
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

    fn redeem<'a>(&'a self, ticket: &'a Key, deadline: Instant) -> Call<'a, Option<Redeemed<'a>>> {
        Box::pin(async move {
            Ok(self.read_ticket("GETDEL", ticket, deadline).await?.map(|receipts| Redeemed { receipts, store: self }))
        })
    }

    fn swap<'a>(
        &'a self,
        key: &'a Key,
        note: &'a [u8],
        lifetime: Duration,
        deadline: Instant,
    ) -> Call<'a, Option<Vec<u8>>> {
        Box::pin(async move {
            let mut command = redis::cmd("SET");
            command.arg(self.keyspace.name(key)).arg(note).arg("PX").arg(micros(lifetime) / 1000).arg("GET");
            self.commands().await?.query(&command, deadline.into()).await
        })
    }

    fn renew<'a>(&'a self, ticket: &'a Key, terms: Renewing<'a>, deadline: Instant) -> Call<'a, bool> {
        Box::pin(async move {
            let Some(receipts) = self.read_ticket("GET", ticket, deadline).await? else {
                return Ok(false);
            };
            let Renewal { lifetime, slots } = terms(&receipts);
            let arguments = |command: &mut redis::Cmd| {
                command.arg(1 + slots.len()).arg(self.keyspace.name(ticket));
                for (key, ..) in &slots {
                    command.arg(self.keyspace.name(key));
                }
                command.arg(self.clock.as_ref().map_or(0, |clock| clock.now().0)).arg(micros(lifetime));
                for &(_, amount, expire_after) in &slots {
                    command.arg(amount).arg(micros(expire_after));
                }
            };
            self.commands().await?.run(&script::RENEW, arguments, deadline).await
        })
    }
}

#[cfg(test)]
mod agreement;
