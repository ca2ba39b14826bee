//! The Redis store keeps counters that all instances share, and changes them atomically with a Lua script.
//!
//! Each worker has its own connection and batcher for each primary. Decisions that arrive while a call is in flight
//! share the next call. A decision that finds the batcher idle is sent at once.

mod admin;
mod batch;
mod batch_reply;
mod batch_script;
mod batch_sender;
mod batcher;
mod clock;
pub(in crate::store) mod compare_and_set;
mod config;
mod connection;
mod connector;
mod cross_slot;
mod discovery;
pub mod doctor;
mod fast_path;
mod heartbeat;
mod job_queue;
mod keyspace;
mod login;
mod message_pack;
mod node_client;
mod node_health;
mod outbox;
mod override_list;
mod refusals;
mod router;
mod script;
mod script_arguments;
mod setup_checks;
mod sharded_endpoint;
mod stored_counters;
mod topology;
mod url;
pub(in crate::store) mod value_encoding;
mod wait_support;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use redis::{Cmd, FromRedisValue};

pub(in crate::store) use self::heartbeat::{EventLogPosition, HeartbeatResult, InstancePresence};
pub use self::{
    config::{PasswordSource, RedisConfigError, RedisConnectionConfig, RedisTlsConfig},
    node_health::is_every_redis_node_up,
    script::LuaScript,
    url::{InvalidRedisUrl, RedisUrl},
};
use self::{
    job_queue::JobQueueGroupsByNode, keyspace::RedisKeyspace, router::RedisNodeRouter, topology::RedisTopology,
    url::RedisDeploymentKind,
};
use crate::{
    limit::{Clock, SystemClock, Time, whole_micros},
    store::{
        ChargePlan, ChargeReceipts, CounterReadings, Key, OutageCache, RedeemedTicket, Store, StoreError, StoreFuture,
        TicketRenewal, TicketRenewalFn, layer::fallback::InstanceEvent,
    },
};

/// Holds the settings and topology of one Redis server, cluster or Sentinel group. All workers share this state.
pub struct RedisDeployment {
    config: RedisConnectionConfig,
    topology: Arc<RedisTopology>,
    keyspace: RedisKeyspace,
    job_queue_groups: JobQueueGroupsByNode,
    /// This is true from the start for Redis Cluster, and from its first `CROSSSLOT` reply for any other deployment.
    is_sharded: AtomicBool,
    /// This becomes true once Redis has accepted a `WAIT`.
    has_wait_command: AtomicBool,
    /// A decision waits at most this long for Redis.
    timeout: Duration,
    /// If this is set, as in a simulation, the scripts use its time instead of Redis's clock.
    clock_override: Option<Arc<dyn Clock>>,
    /// The outage cache observes every batch's reply, so that it has recent counts when Redis is down.
    outage_cache: Option<Arc<OutageCache>>,
}

impl RedisDeployment {
    /// Creates the deployment and, for Cluster or Sentinel, starts tracking its primaries on the current runtime.
    pub fn start(
        config: RedisConnectionConfig,
        key_prefix: &str,
        timeout: Duration,
        clock: Option<Arc<dyn Clock>>,
        cache: Option<Arc<OutageCache>>,
    ) -> Arc<Self> {
        Arc::new(Self {
            topology: RedisTopology::start(&config),
            is_sharded: AtomicBool::new(config.url.kind == RedisDeploymentKind::Cluster),
            has_wait_command: AtomicBool::new(false),
            config,
            keyspace: RedisKeyspace::new(key_prefix),
            job_queue_groups: JobQueueGroupsByNode::default(),
            timeout,
            clock_override: clock,
            outage_cache: cache,
        })
    }

    /// Returns `true` if one call can reach the keys of only one shard, as on Redis Cluster or behind an endpoint that
    /// hides several shards. The answer can change to `true` at any time, and never changes back.
    pub fn is_sharded(&self) -> bool {
        self.is_sharded.load(Relaxed)
    }

    fn mark_sharded(&self) {
        if !self.is_sharded.swap(true, Relaxed) {
            tracing::info!(store = %self.config.url, "this Redis has several shards; each call now keeps to one slot");
        }
    }

    fn cluster_slot(&self, key: &Key) -> u16 {
        if self.is_sharded() { self.keyspace.cluster_slot(key, || None) } else { 0 }
    }

    /// Returns the cluster slot of the charge plan's first counter, or 0 if the deployment is not sharded.
    fn slot_for_plan(&self, charge_plan: &ChargePlan, now: impl FnOnce() -> Time) -> u16 {
        let first_charge = charge_plan.charges.first().filter(|_| self.is_sharded());
        first_charge.map_or(0, |charge| self.keyspace.cluster_slot(&charge.key, || charge.algorithm.window(now())))
    }

    fn time_override(&self) -> Option<Time> {
        self.clock_override.as_ref().map(|clock| clock.now())
    }
}

/// Says whose thread a [`RedisStore`] runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RedisStoreUser {
    /// On Redis Cluster, a worker's calls also carry the requests of other workers.
    Worker,
    /// The thread may be busy with other work, so no worker's request waits for it.
    Background,
}

/// One worker's client of a Redis deployment. If the deployment is sharded, a charge plan that checks limits in several
/// shards fails with [`StoreError::CrossSlot`].
#[derive(Clone)]
pub struct RedisStore {
    deployment: Arc<RedisDeployment>,
    router: Arc<RedisNodeRouter>,
}

impl RedisStore {
    /// Starts the store's tasks on the current runtime. They connect and reconnect in the background.
    pub fn start(deployment: &Arc<RedisDeployment>, user: RedisStoreUser) -> Self {
        Self { deployment: deployment.clone(), router: RedisNodeRouter::start(deployment.clone(), user) }
    }

    pub fn is_sharded(&self) -> bool {
        self.deployment.is_sharded()
    }

    /// Returns a number that is equal for all shards whose keys can be used in the same Redis call.
    pub(in crate::store) fn shard_group(&self, shard: usize) -> usize {
        if self.is_sharded() { shard } else { 0 }
    }

    /// Tells every instance about a change made outside a rate-limit decision, so that each can update its cache.
    pub(in crate::store) fn announce(&self, event: InstanceEvent) {
        if let Some(cache) = &self.deployment.outage_cache {
            cache.announce(event);
        }
    }

    /// Runs a script at most once, outside the batches. All `keys` must be in the same shard. `ARGV[1]` is the deadline
    /// in microseconds on Redis's clock, and `arguments` appends the remaining arguments.
    pub async fn run_script<T: FromRedisValue>(
        &self,
        script: &LuaScript,
        keys: &[Key],
        arguments: impl Fn(&mut Cmd) + Sync,
        deadline: Instant,
    ) -> Result<T, StoreError> {
        let (slot, arguments) = (keys.first().map_or(0, |key| self.deployment.cluster_slot(key)), &arguments);
        let call = self.router.call(slot, 0, deadline, |node_client, redirect| async move {
            let connection = node_client.connection(redirect).await?;
            let redis_deadline = connection.clock_sample().to_redis_deadline(deadline);
            let write_arguments = |command: &mut Cmd| {
                command.arg(keys.len());
                for key in keys {
                    command.arg(self.deployment.keyspace.redis_name(key));
                }
                arguments(command.arg(redis_deadline.0));
            };
            connection.run_script(script, write_arguments, deadline).await
        });
        call.await
    }

    /// Sends the Redis command `command_name key arguments…` to the node that holds `key`.
    pub async fn query_key<T: FromRedisValue>(
        &self,
        command_name: &str,
        key: &Key,
        arguments: &[&str],
        deadline: Instant,
    ) -> Result<T, StoreError> {
        let mut command = redis::cmd(command_name);
        command.arg(self.deployment.keyspace.redis_name(key)).arg(arguments);
        self.query(self.deployment.cluster_slot(key), &command, deadline).await
    }

    async fn query<T: FromRedisValue>(&self, slot: u16, command: &Cmd, deadline: Instant) -> Result<T, StoreError> {
        self.router
            .call(slot, 0, deadline, |node_client, redirect| async move {
                node_client.connection(redirect).await?.query(command, deadline).await
            })
            .await
    }

    /// Reads the record of a request's charges that is stored under its ticket, and leaves it there.
    async fn read_ticket(&self, ticket: &Key, deadline: Instant) -> Result<Option<ChargeReceipts>, StoreError> {
        self.decode_ticket(ticket, self.get(ticket, deadline).await?)
    }

    fn decode_ticket(&self, ticket: &Key, value: Option<Vec<u8>>) -> Result<Option<ChargeReceipts>, StoreError> {
        let malformed = || StoreError::Malformed(ticket.name().into());
        value
            .map(|value| value_encoding::decode_receipts(&value, &self.deployment.keyspace).ok_or_else(malformed))
            .transpose()
    }

    /// Renews a ticket and concurrency slots that are in its shard, at `time` or else at the time on Redis's clock.
    async fn run_renewal_script(
        &self,
        ticket: &Key,
        TicketRenewal { lifetime, concurrency_slots: slots }: &TicketRenewal,
        time: Option<Time>,
        deadline: Instant,
    ) -> Result<bool, StoreError> {
        let keys: Vec<_> = std::iter::once(ticket).chain(slots.iter().map(|(key, ..)| key)).cloned().collect();
        let arguments = |command: &mut Cmd| {
            command.arg(time.unwrap_or_default().0).arg(whole_micros(*lifetime));
            for &(_, amount, expire_after) in slots {
                command.arg(amount).arg(whole_micros(expire_after));
            }
        };
        self.run_script(&script::RENEW_TICKET_SCRIPT, &keys, arguments, deadline).await
    }
}

impl Store for RedisStore {
    fn apply<'a>(&'a self, charge_plan: &'a Arc<ChargePlan>, deadline: Instant) -> StoreFuture<'a, CounterReadings> {
        // A skewed local clock may pick the wrong time window, and so the wrong node, which then redirects the call.
        let slot = self.deployment.slot_for_plan(charge_plan, || SystemClock.now());
        let replicas = charge_plan.charges.iter().map(|charge| charge.required_replicas).max().unwrap_or(0);
        // The rare steps are boxed, so that they do not enlarge every decision's future.
        Box::pin(async move {
            if replicas > 0 {
                Box::pin(self.require_wait_command(slot, deadline)).await?;
            }
            let call = self.router.call(slot, replicas, deadline, move |node_client, redirect| async move {
                node_client.apply(charge_plan, redirect, deadline).await
            });
            match call.await {
                Err(StoreError::CrossSlot) => Box::pin(self.apply_across_slots(charge_plan, deadline)).await,
                result => result,
            }
        })
    }

    fn redeem_ticket(&self, ticket: Key, deadline: Instant) -> StoreFuture<'_, Vec<RedeemedTicket<'_>>> {
        Box::pin(async move {
            let value =
                self.run_script(&script::REDEEM_TICKET_SCRIPT, std::slice::from_ref(&ticket), |_| (), deadline).await?;
            let receipts = self.decode_ticket(&ticket, value)?;
            Ok(receipts.into_iter().map(|receipts| RedeemedTicket { receipts, store: self }).collect())
        })
    }

    fn get_and_set<'a>(
        &'a self,
        key: &'a Key,
        value: &'a [u8],
        lifetime: Duration,
        deadline: Instant,
    ) -> StoreFuture<'a, Option<Vec<u8>>> {
        Box::pin(async move {
            let mut command = redis::cmd("SET");
            command
                .arg(self.deployment.keyspace.redis_name(key))
                .arg(value)
                .arg("PX")
                .arg(whole_micros(lifetime) / 1000)
                .arg("GET");
            self.query(self.deployment.cluster_slot(key), &command, deadline).await
        })
    }

    fn renew_ticket<'a>(
        &'a self,
        ticket: &'a Key,
        renewal_for: TicketRenewalFn<'a>,
        deadline: Instant,
    ) -> StoreFuture<'a, bool> {
        Box::pin(async move {
            let Some(receipts) = self.read_ticket(ticket, deadline).await? else {
                return Ok(false);
            };
            let renewal = renewal_for(&receipts);
            match self.run_renewal_script(ticket, &renewal, self.deployment.time_override(), deadline).await {
                Err(StoreError::CrossSlot) => {
                    self.renew_across_slots(ticket, receipts.slots_renewed_at, renewal, deadline).await
                }
                result => result,
            }
        })
    }
}

#[cfg(test)]
mod batch_tests;
#[cfg(test)]
mod lua_parity_tests;
