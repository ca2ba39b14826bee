//! Lets any instance answer for all of them. Each publishes a report through the home store once a second, and reads
//! the others' reports when an operator asks.

mod redis_reports;
mod report;
mod view;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use tidegate_engine::{
    engine::{BudgetCounter, Engine},
    store::{CounterPlacement, Key, LeaseReport, StoreError, StoreStack, is_every_redis_node_up},
};
use tokio::{sync::Mutex, task::JoinHandle};

pub use self::redis_reports::RedisReports;
pub(super) use self::view::FleetView;
use self::{
    report::{Details, InstanceReport, Phase, Summary},
    view::OtherInstances,
};
use crate::{
    cipher::{CipherError, random_bytes},
    telemetry::{ActivityRecorder, ClientSpend},
};

/// Work that only serves an operator goes on for this long after the last question.
pub(super) const WATCH_DURATION: Duration = Duration::from_secs(15);
const STORE_TIMEOUT: Duration = Duration::from_secs(1);
const GOODBYE_TIMEOUT: Duration = Duration::from_millis(300);
/// Questions that come this close together share one reading of the reports.
const READ_REUSE_DURATION: Duration = Duration::from_millis(250);
const DETAILS_WAIT: Duration = Duration::from_secs(2);
const MAX_REPORTED_LEASES: usize = 256;

/// Holds the parts of an instance's health that only the server knows.
pub struct ServerHealth {
    pub is_ready: bool,
    pub reload_failed: bool,
}

/// Describes this instance, and gives access to what it reports on.
pub struct LocalInstance {
    pub name: String,
    pub engine: Engine,
    pub stores: Arc<StoreStack>,
    pub activity: Arc<ActivityRecorder>,
    pub health: Box<dyn Fn() -> ServerHealth + Send + Sync>,
}

type OthersResult = Result<Arc<OtherInstances>, StoreError>;

pub struct Fleet {
    id: String,
    /// The instance reports this long after each second begins. The delay is random, so that Redis gets no burst.
    report_delay: Duration,
    pub(super) local: LocalInstance,
    /// This is `None` on the memory store.
    redis: Option<RedisReports>,
    last_read: Mutex<Option<(Instant, OthersResult)>>,
}

impl Fleet {
    pub fn new(local: LocalInstance, redis: Option<RedisReports>) -> Result<Arc<Self>, CipherError> {
        let id = random_bytes::<8>()?;
        let report_delay = Duration::from_millis(10 + u64::from(id[0]));
        Ok(Arc::new(Self { id: hex::encode(id), report_delay, local, redis, last_read: Mutex::default() }))
    }

    pub fn local_activity(&self) -> Arc<ActivityRecorder> {
        self.local.activity.clone()
    }

    /// Publishes the first report, which also sets the clock, and returns the task that publishes the later ones.
    pub async fn start_reporting(self: Arc<Self>) -> JoinHandle<()> {
        tokio::time::timeout(STORE_TIMEOUT, self.report()).await.ok();
        tokio::spawn(async move {
            loop {
                let to_next_second = Duration::from_micros(1_000_000 - self.local.activity.clock.now().0 % 1_000_000);
                tokio::time::sleep(to_next_second + self.report_delay).await;
                self.report().await;
            }
        })
    }

    /// Takes this instance off the list. If Redis is slow to answer, the instance is later shown as silent instead.
    pub async fn stop_reporting(&self, task: JoinHandle<()>) {
        task.abort();
        if let Some(redis) = &self.redis {
            let summary = Summary { phase: Phase::Stopped, ..self.summary() };
            redis.publish_summary(&self.id, &summary, Instant::now() + GOODBYE_TIMEOUT).await.ok();
        }
    }

    /// Returns this instance's figures from its memory, and the others' from their reports.
    pub(super) async fn view(&self) -> FleetView {
        let others = self.read_others().await;
        let own = InstanceReport {
            id: self.id.clone(),
            summary: self.summary(),
            details: Ok(Details { activity: self.local.activity.snapshot(), leases: Vec::new() }),
            reported_at: self.local.activity.clock.now(),
        };
        FleetView { own, store_error: others.as_ref().err().cloned(), others: others.unwrap_or_default() }
    }

    /// Works like [`Self::view`], but waits briefly for the details that instances publish only once somebody asks.
    pub(super) async fn complete_view(&self) -> FleetView {
        let deadline = Instant::now() + DETAILS_WAIT;
        loop {
            let view = self.view().await;
            if !view.awaits_details() || view.store_error.is_some() || Instant::now() >= deadline {
                return view;
            }
            tokio::time::sleep(READ_REUSE_DURATION).await;
        }
    }

    /// Describes this instance's leases on those of the counters that have a `lease` and have been read.
    pub(super) async fn lease_reports(&self, counters: &[BudgetCounter<'_>]) -> Vec<LeaseReport> {
        let leased = counters.iter().filter(|counter| has_lease(counter));
        let readings = leased.filter_map(|BudgetCounter { status, key }| {
            let reading = status.reading?;
            Some((key, reading, status.effective.algorithm().window(reading.read_at)?))
        });
        self.local.stores.lease_reports(readings.collect()).await
    }

    async fn read_others(&self) -> OthersResult {
        let Some(redis) = &self.redis else { return Ok(Arc::default()) };
        let mut last_read = self.last_read.lock().await;
        if let Some((_, others)) = last_read.as_ref().filter(|(at, _)| at.elapsed() < READ_REUSE_DURATION) {
            return others.clone();
        }
        let heartbeats = self.local.stores.instances_counted_by_home_store();
        let reports = redis.read_others(&self.id, Instant::now() + STORE_TIMEOUT).await;
        let others = reports.map(|reports| Arc::new(OtherInstances { reports, heartbeats }));
        last_read.insert((Instant::now(), others)).1.clone()
    }

    async fn report(&self) {
        self.local.activity.collect();
        // The store logs its own outages, and `/v1/fleet` shows the error.
        if let Some(redis) = &self.redis
            && let Err(error) = self.publish(redis).await
        {
            tracing::debug!(%error, "cannot publish this instance's report");
        }
    }

    async fn publish(&self, redis: &RedisReports) -> Result<(), StoreError> {
        let LocalInstance { engine, activity, .. } = &self.local;
        let domains = engine.domains.all();
        let budgets = domains.iter().flat_map(|domain| engine.budget_counters(domain)).filter(has_lease);
        let (shared, keyed): (Vec<_>, Vec<_>) = budgets.partition(|budget| budget.status.rule.key.is_empty());

        let leases = self.read_leases(shared).await;
        let (summary, sent_at) = (Summary { leases, ..self.summary() }, Instant::now());
        let (now, is_watched) = redis.publish_summary(&self.id, &summary, sent_at + STORE_TIMEOUT).await?;
        activity.clock.adjust(now, sent_at, Instant::now());
        if !is_watched {
            return Ok(());
        }
        let activity = activity.snapshot();
        let leases = self.read_leases(counters_of_spenders(&keyed, &activity.spenders)).await;
        redis.publish_details(&self.id, &Details { activity, leases }, Instant::now() + STORE_TIMEOUT).await
    }

    async fn read_leases(&self, mut counters: Vec<BudgetCounter<'_>>) -> Vec<LeaseReport> {
        counters.truncate(MAX_REPORTED_LEASES);
        self.local.engine.read_budget_counters(&mut counters).await;
        self.lease_reports(&counters).await
    }

    /// Returns the summary without its leases, which take a call to the store.
    fn summary(&self) -> Summary {
        let LocalInstance { name, engine, activity, health, .. } = &self.local;
        let ServerHealth { is_ready, reload_failed } = health();
        Summary {
            name: name.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            policy_digest: engine.domains.policy_digest(),
            phase: if is_ready { Phase::Ready } else { Phase::Stopping },
            uptime: activity.clock.uptime(),
            store_up: is_every_redis_node_up(),
            reload_failed,
            leases: Vec::new(),
        }
    }
}

pub(super) fn has_lease(budget: &BudgetCounter<'_>) -> bool {
    matches!(budget.status.limit.counter_placement, CounterPlacement::Leased(_))
}

fn counters_of_spenders<'d>(budgets: &[BudgetCounter<'d>], spenders: &[ClientSpend]) -> Vec<BudgetCounter<'d>> {
    let budgets: HashMap<_, _> = budgets.iter().map(|budget| (budget.key.name(), budget)).collect();
    let keys: HashMap<_, _> = spenders.iter().map(|spender| (&spender.counter, spender.budget.as_str())).collect();
    let counter = |(id, budget): (&String, &str)| Some(budgets.get(budget)?.for_key(Key::from_operator_facing_id(id)?));
    keys.into_iter().filter_map(counter).collect()
}
