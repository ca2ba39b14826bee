//! The task that turns a worker's queue of decisions into calls, one in flight at a time.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use tokio::sync::{mpsc, watch};

use super::{
    RedisSettings, arguments,
    batch::{Batch, Job},
    clock::StoreClock,
    connection::{Commands, Connection},
    keyspace::Keyspace,
    reply::Reply,
};
use crate::store::{Readings, StoreError};

/// An idle batcher sends an empty batch this often, which keeps its connection, its view of the
/// clock and the health metric fresh.
const HEARTBEAT: Duration = Duration::from_secs(1);
/// After a failed attempt to connect, decisions fail at once for this long.
const RECONNECT_PAUSE: Duration = Duration::from_millis(50);

/// What became of one job in a call that Redis answered. `None` if it was too late, or planned for
/// the wrong window: it charged nothing and may be sent again.
pub type Outcome = Option<Result<Readings, StoreError>>;

pub struct Batcher {
    settings: RedisSettings,
    keyspace: Keyspace,
    queue: mpsc::Receiver<Job>,
    /// Jobs taken from the queue and still to be sent, in order.
    waiting: VecDeque<Job>,
    connection: Option<Connection>,
    /// Lends the connection for single commands, or tells why there is none.
    commands: watch::Sender<Option<Result<Commands, StoreError>>>,
    last_failure_to_connect: Option<(Instant, StoreError)>,
    healthy: Option<bool>,
    latency: metrics::Histogram,
    batch_size: metrics::Histogram,
}

impl Batcher {
    pub fn new(
        settings: RedisSettings,
        queue: mpsc::Receiver<Job>,
        commands: watch::Sender<Option<Result<Commands, StoreError>>>,
    ) -> Self {
        Self {
            keyspace: Keyspace::new(&settings.key_prefix),
            settings,
            queue,
            waiting: VecDeque::new(),
            connection: None,
            commands,
            last_failure_to_connect: None,
            healthy: None,
            latency: metrics::histogram!("tidegate_store_duration_seconds"),
            batch_size: metrics::histogram!("tidegate_store_batch_size"),
        }
    }

    /// Ends when the store is dropped.
    pub async fn run(mut self) {
        loop {
            self.send_batch().await;
            if self.waiting.is_empty() {
                match tokio::time::timeout(HEARTBEAT, self.queue.recv()).await {
                    Ok(Some(job)) => self.waiting.push_back(job),
                    Ok(None) => return,
                    Err(_idle) => {}
                }
            }
        }
    }

    async fn send_batch(&mut self) {
        let connected = self.connect().await;
        self.take_from_queue();
        let result = match connected {
            Ok(mut connection) => {
                let result = self.call(&mut connection).await;
                self.connection = Some(connection);
                result
            }
            Err(error) => Err((self.waiting.len(), error)),
        };
        self.note_health(result.as_ref().err().map(|(_, error)| error));
        match result {
            Ok(outcomes) => self.answer(outcomes),
            Err((jobs, error)) => self.answer(vec![Some(Err(error)); jobs]),
        }
    }

    fn take_from_queue(&mut self) {
        while self.waiting.len() < Batch::MAX_DECISIONS
            && let Ok(job) = self.queue.try_recv()
        {
            self.waiting.push_back(job);
        }
        let now = Instant::now();
        self.waiting.retain(|job| now < job.deadline && !job.reply.is_closed());
    }

    async fn connect(&mut self) -> Result<Connection, StoreError> {
        if let Some(connection) = self.connection.take().filter(|connection| !connection.is_closed()) {
            return Ok(connection);
        }
        if let Some((at, error)) = &self.last_failure_to_connect
            && at.elapsed() < RECONNECT_PAUSE
        {
            return Err(error.clone());
        }
        let opened = Connection::open(&self.settings.server).await;
        self.last_failure_to_connect = opened.as_ref().err().map(|error| (Instant::now(), error.clone()));
        self.commands.send_replace(Some(opened.as_ref().map(Connection::commands).map_err(Clone::clone)));
        opened
    }

    /// Sends as many of the waiting jobs as make one batch. A failure tells how many those were.
    async fn call(&mut self, connection: &mut Connection) -> Result<Vec<Outcome>, (usize, StoreError)> {
        let sent = Instant::now();
        let given_time = self.settings.clock.as_ref().map(|clock| clock.now());
        let clock = given_time.map_or(connection.clock, |time| StoreClock { time, sent, answered: sent });
        let batch = Batch::of(self.waiting.make_contiguous(), clock.at_arrival(sent));
        let failed = |error| (batch.size(), error);

        let deadline = batch.jobs().map(|placed| placed.job.deadline).max().unwrap_or(sent);
        let arguments =
            |command: &mut redis::Cmd| arguments::write(command, &batch, &self.keyspace, &clock, given_time);
        let packed = connection.run_batch(arguments, deadline).await.map_err(failed)?;
        let reply = Reply::read(&packed).ok_or(StoreError::Protocol).map_err(failed)?;

        connection.clock = StoreClock { time: reply.now, sent, answered: Instant::now() };
        if batch.size() > 0 {
            self.latency.record(connection.clock.answered - sent);
            self.batch_size.record(u32::try_from(batch.size()).unwrap_or(u32::MAX));
        }
        reply.outcomes(&batch).map_err(failed)
    }

    /// Answers the jobs at the front. Those that did not run keep their place.
    fn answer(&mut self, outcomes: Vec<Outcome>) {
        let mut unsent = Vec::new();
        for (job, outcome) in self.waiting.drain(..outcomes.len()).zip(outcomes) {
            match outcome {
                // A caller that has stopped waiting needs no answer.
                Some(result) => drop(job.reply.send(result)),
                None => unsent.push(job),
            }
        }
        for job in unsent.into_iter().rev() {
            self.waiting.push_front(job);
        }
    }

    fn note_health(&mut self, error: Option<&StoreError>) {
        if self.healthy.replace(error.is_none()) == Some(error.is_none()) {
            return;
        }
        metrics::gauge!("tidegate_store_up").set(u8::from(error.is_none()));
        let address = self.settings.server.addr();
        if let Some(error) = error {
            tracing::warn!(%address, %error, "Redis is down; limits follow `on_store_error`");
        } else {
            tracing::info!(%address, "Redis is up; limits are shared");
        }
    }
}
