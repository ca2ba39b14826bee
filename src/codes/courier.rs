//! Takes messages from the queues, and keeps its claim on them until they are delivered.
//!
//! Every instance has a courier for each queue. A claim that is not renewed lapses, and then any
//! courier takes the message over.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::{HashMap, HashSet};
use tokio::{
    sync::RwLock,
    task::{self, JoinSet},
};

use super::{
    Desk, Office,
    delivery::Delivery,
    vault::{Parcel, Queue, SHARDS},
};
use crate::{store::StoreError, throttle::Throttle};

const REVIEW_INTERVAL: Duration = Duration::from_millis(1500);
/// In a rush, this gathers messages into fewer calls. A lone one does not wait for it.
const BREATHER: Duration = Duration::from_millis(10);
/// Of one queue. Most of them only wait for a provider, at a few kilobytes each.
const MAX_HELD: usize = 20_000 / SHARDS;
/// Keeps each script short.
const MAX_TAKEN: usize = 256;

/// At shutdown: for the calls to providers, and before that for a queue that would be lost.
const CALL_PATIENCE: Duration = Duration::from_secs(20);
const QUEUE_PATIENCE: Duration = Duration::from_secs(5);

pub struct Couriers {
    pub(super) desk: Desk,
    /// Read from the start of a call to a provider until its result is stored.
    pub(super) calling: RwLock<()>,
}

impl Couriers {
    /// They run on the current runtime, for every policy that has codes now or later.
    pub fn start(desk: Desk) -> Arc<Self> {
        let couriers = Arc::new(Self { desk, calling: RwLock::default() });
        tokio::spawn(couriers.clone().follow_policies());
        couriers
    }

    pub fn desk(&self) -> &Desk {
        &self.desk
    }

    /// Lets the calls in flight end, so that their messages are not sent twice, and begins no more.
    pub async fn finish(&self) {
        let emptied = async {
            while self.desk.vault.would_lose_messages() {
                tokio::time::sleep(BREATHER).await;
            }
        };
        if tokio::time::timeout(QUEUE_PATIENCE, emptied).await.is_err() {
            tracing::error!("stopping with codes that are not yet sent; only Redis would keep them");
        }
        tokio::time::timeout(CALL_PATIENCE, self.calling.write()).await.map(std::mem::forget).ok();
    }

    async fn follow_policies(self: Arc<Self>) {
        let (mut offices, mut served) = (self.desk.offices.by_domain.subscribe(), HashSet::default());
        loop {
            for domain in offices.borrow_and_update().keys().filter(|&domain| served.insert(domain.clone())) {
                for queue in Queue::all_of(domain) {
                    let (tasks, held) = Default::default();
                    tokio::spawn(Courier { couriers: self.clone(), queue, tasks, held }.run());
                }
            }
            if offices.changed().await.is_err() {
                return;
            }
        }
    }
}

struct Courier {
    couriers: Arc<Couriers>,
    queue: Queue,
    tasks: JoinSet<()>,
    /// The queue's entry that each task delivers.
    held: HashMap<task::Id, String>,
}

impl Courier {
    async fn run(mut self) {
        static LOG: Throttle = Throttle::occasional();
        let (mut offices, mut next_review) = (self.couriers.desk.offices.by_domain.subscribe(), Instant::now());
        loop {
            let Some(office) = offices.borrow_and_update().get(&*self.queue.domain).cloned() else {
                offices.changed().await.ok();
                continue;
            };
            let reviews = next_review <= Instant::now();
            if reviews {
                next_review = Instant::now() + REVIEW_INTERVAL;
            }
            let may_be_more = self.collect(&office, reviews).await.unwrap_or_else(|error| {
                if let Some(suppressed) = LOG.admit() {
                    tracing::warn!(%error, suppressed, "the queue of codes cannot be read");
                }
                false
            });
            tokio::time::sleep(BREATHER).await;
            if !may_be_more {
                tokio::select! {
                    () = office.bells[self.queue.shard].notified() => {}
                    () = tokio::time::sleep_until(next_review.into()) => {}
                    _ = offices.changed() => {}
                }
            }
        }
    }

    /// Tells whether it took all that it had room for.
    async fn collect(&mut self, office: &Office, reviews: bool) -> Result<bool, StoreError> {
        while let Some(ended) = self.tasks.try_join_next_with_id() {
            self.held.remove(&ended.map_or_else(|error| error.id(), |(task, ())| task));
        }
        let vault = self.couriers.desk.vault.clone();
        if reviews {
            let held: Vec<_> = self.held.values().map(String::as_str).collect();
            let (lapsed, backlog) = vault.review(&self.queue, &held, self.room()).await?;
            office.note_backlog(self.queue.shard, backlog);
            self.dispatch(lapsed);
        }
        let room = self.room();
        let parcels = if room > 0 { vault.take(&self.queue, room).await? } else { Vec::new() };
        let took_all = parcels.len() == room;
        self.dispatch(parcels);
        Ok(took_all)
    }

    fn room(&self) -> usize {
        let is_stopping = self.couriers.calling.try_read().is_err();
        if is_stopping { 0 } else { MAX_HELD.saturating_sub(self.held.len()).min(MAX_TAKEN) }
    }

    fn dispatch(&mut self, parcels: Vec<Parcel>) {
        for parcel in parcels {
            let (couriers, queue, entry) = (self.couriers.clone(), self.queue.clone(), parcel.entry.clone());
            let task = self.tasks.spawn(async move { Delivery::make(&couriers, &queue, &parcel).await });
            self.held.insert(task.id(), entry);
        }
    }
}
