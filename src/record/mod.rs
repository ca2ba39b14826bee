//! Keeps a record of every one-time code's message in SQLite, MySQL or PostgreSQL, and answers questions from it.
//!
//! ```text
//! OTP store's scripts, recorder ─▶ backlog (Redis or memory) ─▶ writer ─▶ database ─▶ queries
//! ```
//!
//! The writer has a thread of its own, and no request ever waits for the database.

mod backlog;
mod database;
mod encoding;
mod event;
mod monitor;
mod number;
mod queries;
mod recorder;
mod sqlite_file;
mod writer;

use std::{
    io,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicI64, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use jiff::Timestamp;
use metrics::{describe_counter, describe_gauge};
use tidegate_engine::store::{RedisStore, StoreStack};
use tokio::sync::{Semaphore, watch};

pub use self::{
    backlog::SHARD_COUNT as BACKLOG_SHARD_COUNT,
    database::{DatabaseError, DatabaseUrl, InvalidDatabaseUrl, SpendDimension, SpendTotals, StoryEvent},
    event::{EventKind, MessageEvent},
    number::RecordedNumber,
    recorder::Recorder,
};
use self::{
    backlog::{Backlog, LossReason, RedisBacklogShard},
    monitor::{Destination, monitor_backlog},
    number::NumberKey,
    sqlite_file::SqliteFileLock,
    writer::Writer,
};
use crate::cipher::random_bytes;

const MAX_CONCURRENT_QUERIES: usize = 4;
/// A stopping instance waits this long for the database to take its last events.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(3);
/// The event ids of an instance's recorders start this far apart.
const EVENT_IDS_PER_RECORDER: i64 = 1 << 48;

pub struct RecordConfig {
    pub url: DatabaseUrl,
    pub retention_days: u16,
    pub max_backlog_bytes: u64,
    /// The secret is empty if none is set.
    pub secret: Vec<u8>,
    pub previous_secret: Option<Vec<u8>>,
    /// Another instance is told this name if it is refused because of this one.
    pub instance_name: String,
}

#[derive(Debug, thiserror::Error)]
pub enum RecordStartError {
    #[error("--record: cannot use {}: {source}", path.display())]
    File { path: PathBuf, source: io::Error },
    #[error(
        "--record: another instance is recording to {}. SQLite serves one recording instance, because it has one \
         writer and one host. To run several, give all of them the same postgres:// or mysql:// URL",
        .0.display()
    )]
    FileInUse(PathBuf),
    #[error(
        "--record: another instance on this Redis is recording to {0}. SQLite serves one recording instance, because \
         each file would get only part of the events. To run several, give all of them the same postgres:// or \
         mysql:// URL"
    )]
    RedisInUse(String),
    #[error("--record needs TIDEGATE_SECRET, to hide the phone numbers; make one with `openssl rand -hex 32`")]
    NoSecret,
    #[error("cannot start the record: {0}")]
    System(#[from] io::Error),
}

/// An instance has one record, which all of its threads share.
pub struct Record {
    state: Arc<RecordState>,
    next_first_event_id: AtomicI64,
    query_permits: Semaphore,
    /// The value becomes true at shutdown. The writer's thread holds the receiver until it has finished.
    stopping: watch::Sender<bool>,
}

/// Holds what the writer's thread shares with the others.
struct RecordState {
    url: DatabaseUrl,
    retention: Duration,
    backlog: Arc<Backlog>,
    number_key: NumberKey,
    /// Numbers are also looked up under these keys, such as that of the previous secret.
    other_number_keys: Vec<NumberKey>,
    destination: Destination,
    writer_name: String,
    sqlite_lock: Option<SqliteFileLock>,
}

impl Record {
    /// Starts the writer's thread. It does not wait for the database, which may be down.
    pub async fn start(config: RecordConfig, stores: Arc<StoreStack>) -> Result<Arc<Self>, RecordStartError> {
        let state = Arc::new(RecordState::new(config)?);
        if let Some(redis) = stores.home_redis().filter(|_| state.sqlite_lock.is_some()) {
            state.destination.require_no_other(&RedisBacklogShard::new(&redis, &state.backlog, 0)).await?;
        }
        register_metrics();

        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let ((stopping, is_stopping), writer_state) = (watch::channel(false), state.clone());
        let write =
            move || runtime.block_on(async { writer_state.write(stores.connect_home_redis(), is_stopping).await });
        thread::Builder::new().name("record".into()).spawn(write)?;
        Ok(Arc::new(Self {
            state,
            next_first_event_id: i64::from_le_bytes(random_bytes().map_err(io::Error::other)?).into(),
            query_permits: Semaphore::new(MAX_CONCURRENT_QUERIES),
            stopping,
        }))
    }

    /// Returns a recorder for the current thread. `redis` is that thread's connection, unless the store is in memory.
    pub fn recorder(&self, redis: Option<RedisStore>, store_timeout: Duration) -> Recorder {
        let first_event_id = self.next_first_event_id.fetch_add(EVENT_IDS_PER_RECORDER, Relaxed);
        Recorder::start(self.state.number_key, first_event_id, self.state.backlog.clone(), redis, store_timeout)
    }

    /// Writes the last events. Those that are in Redis can wait for the next instance, and those in memory cannot.
    pub async fn shut_down(&self) {
        self.stopping.send_replace(true);
        tokio::time::timeout(SHUTDOWN_TIMEOUT, self.stopping.closed()).await.ok();
        if let bytes @ 1.. = self.state.backlog.memory_bytes() {
            tracing::error!(bytes, "the record's database did not take the events in memory, so they are lost");
        }
    }
}

impl RecordState {
    fn new(config: RecordConfig) -> Result<Self, RecordStartError> {
        let RecordConfig { mut url, secret, previous_secret, instance_name, .. } = config;
        let (mut sqlite_lock, mut own_secret, mut destination) = (None, None, None);
        if let DatabaseUrl::Sqlite(path) = &mut url {
            let lock = sqlite_lock.insert(SqliteFileLock::acquire(path)?);
            own_secret = lock.own_secret(secret.is_empty())?.map(String::into_bytes);
            destination = Some(format!("{} on {instance_name} (file {})", lock.path.display(), lock.id));
            path.clone_from(&lock.path);
        }
        let has_secret = !secret.is_empty();
        let secrets =
            if has_secret { [Some(secret), previous_secret, own_secret] } else { [own_secret, previous_secret, None] };
        let [number_key, others @ ..] =
            secrets.map(|secret| Some(NumberKey::derive(&secret.filter(|secret| !secret.is_empty())?)));
        Ok(Self {
            url,
            retention: Duration::from_hours(24 * u64::from(config.retention_days)),
            backlog: Arc::new(Backlog::new(config.max_backlog_bytes)),
            number_key: number_key.ok_or(RecordStartError::NoSecret)?,
            other_number_keys: others.into_iter().flatten().collect(),
            destination: Destination::new(destination),
            writer_name: hex::encode(random_bytes::<8>().map_err(io::Error::other)?),
            sqlite_lock,
        })
    }

    /// Rows from before this time are deleted.
    fn retention_cutoff(&self) -> Timestamp {
        Timestamp::now() - self.retention
    }

    async fn write(&self, redis: Option<RedisStore>, stopping: watch::Receiver<bool>) {
        let shards = redis.map(|redis| RedisBacklogShard::all(&redis, &self.backlog)).unwrap_or_default();
        tokio::select! {
            () = Writer::new(self, &shards).run(stopping.clone()) => {}
            () = monitor_backlog(&self.backlog, &shards, &self.destination) => {}
        }
        if let Some(first) = shards.first().filter(|_| self.sqlite_lock.is_some()) {
            self.destination.give_up_lease(first).await;
        }
    }
}

fn register_metrics() {
    describe_gauge!("tidegate_record_up", "Whether this instance can write to the record's database.");
    describe_counter!("tidegate_record_rows_total", "Events that this instance has written to the record.");
    describe_counter!("tidegate_record_dropped_total", "Events that the record lacks, by reason.");
    describe_gauge!("tidegate_record_backlog_bytes", "The size of the events that wait for the record's database.");
    describe_gauge!("tidegate_record_backlog_max_bytes", "The bound on that size.");
    metrics::gauge!("tidegate_record_up").set(0);
    for reason in LossReason::ALL {
        reason.count(0);
    }
}

#[cfg(test)]
mod tests;
