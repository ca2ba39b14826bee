//! Holds the leases that all workers of an instance spend from, refills them, and returns them to the home store.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::sync::{RwLock, watch};

use super::{
    LeaseReport,
    balance::{LeaseCoverage, QuotaLeaseBalance},
};
use crate::{
    limit::{Time, TimeWindow},
    store::{
        BACKGROUND_STORE_CALL_TIMEOUT, Charge, ChargePlan, ChargePlanMode, CounterReading, CounterReadings, Key, Store,
        StoreError, TimeSource,
    },
};

/// An instance leases at most this many counters of one key shard, and so 65,536 in all. Requests for further counters
/// go to the home store one by one.
const MAX_LEASED_COUNTERS_PER_SHARD: usize = 65_536 / Key::SHARD_COUNT;
/// After a refill fails, the counter's next refill is not attempted for this long.
const REFILL_RETRY_DELAY: Duration = Duration::from_millis(100);
const MAX_CONCURRENT_LEASE_RETURNS: usize = 1024;
const MAX_REMEMBERED_TRANSFERS_PER_SHARD: usize = 256;

/// Holds the hash of a counter's key, the store's time, and the amount leased, which is negative for a return.
type QuotaTransfer = (u64, Time, i64);

struct LeasedCounterState {
    balance: QuotaLeaseBalance,
    /// The channel exists while more quota is being leased, and closes when that call succeeds or fails.
    pending_refill: Option<watch::Receiver<()>>,
    last_refill_failure: Option<(Instant, StoreError)>,
}

impl LeasedCounterState {
    /// Returns the refill that is under way. A refill whose worker has stopped leaves a closed channel behind.
    fn running_refill(&self) -> Option<&watch::Receiver<()>> {
        self.pending_refill.as_ref().filter(|refill| refill.has_changed().is_ok())
    }
}

enum LeaseSpendAttempt {
    Decided(CounterReadings),
    /// This instance has no usable lease, so the home store must decide.
    NoLease,
    Waiting(watch::Receiver<()>),
}

pub struct QuotaLeaseManager {
    /// Each key shard has its own lock. A charge plan's keys all belong to one shard.
    entries_by_shard: [Mutex<HashMap<Key, LeasedCounterState>>; Key::SHARD_COUNT],
    /// Holds each shard's latest transfers, oldest first. A thread that needs both locks takes this one second.
    transfers_by_shard: [Mutex<VecDeque<QuotaTransfer>>; Key::SHARD_COUNT],
    /// Returns share this lock and a report takes it alone, so that no report is made in the middle of a return.
    returning: RwLock<()>,
    /// Unspent leases are returned over this connection, which belongs to no worker.
    home_store: Arc<dyn Store>,
    time_source: TimeSource,
}

impl QuotaLeaseManager {
    pub fn new(home: Arc<dyn Store>, time: TimeSource) -> Arc<Self> {
        Arc::new(Self {
            entries_by_shard: std::array::from_fn(|_| Mutex::default()),
            transfers_by_shard: std::array::from_fn(|_| Mutex::default()),
            returning: RwLock::default(),
            home_store: home,
            time_source: time,
        })
    }

    fn entries_for(&self, key: &Key) -> &Mutex<HashMap<Key, LeasedCounterState>> {
        &self.entries_by_shard[key.shard()]
    }

    /// Decides `charge_plan` from the leases, waiting for refills until `deadline`. Returns `None` if the home store
    /// must decide instead. A refill runs on the current runtime and calls `worker_store`.
    pub(super) async fn spend(
        self: &Arc<Self>,
        charge_plan: &ChargePlan,
        worker_store: &Arc<dyn Store>,
        deadline: Instant,
    ) -> Result<Option<CounterReadings>, StoreError> {
        let mut is_past_deadline = false;
        loop {
            match self.try_spend(charge_plan, worker_store, is_past_deadline, self.time_source.instant())? {
                LeaseSpendAttempt::Decided(readings) => return Ok(Some(readings)),
                LeaseSpendAttempt::NoLease => return Ok(None),
                LeaseSpendAttempt::Waiting(mut refill) => {
                    is_past_deadline = tokio::time::timeout_at(deadline.into(), refill.changed()).await.is_err();
                }
            }
        }
    }

    fn try_spend(
        self: &Arc<Self>,
        charge_plan: &ChargePlan,
        worker_store: &Arc<dyn Store>,
        is_past_deadline: bool,
        now: Instant,
    ) -> Result<LeaseSpendAttempt, StoreError> {
        let Some(first_charge) = charge_plan.charges.first() else {
            return Ok(LeaseSpendAttempt::Decided(CounterReadings::new()));
        };
        let (mut checks, mut waiting) = (SmallVec::<[_; 16]>::new(), None);
        let mut entries = self.entries_for(&first_charge.key).lock();
        for charge in &charge_plan.charges {
            if !entries.contains_key(&charge.key)
                && charge_plan.mode == ChargePlanMode::Decide
                && entries.len() < MAX_LEASED_COUNTERS_PER_SHARD
            {
                entries.insert(
                    charge.key.clone(),
                    LeasedCounterState {
                        balance: QuotaLeaseBalance::new(charge, now),
                        pending_refill: None,
                        last_refill_failure: None,
                    },
                );
            }
            let Some(entry) = entries.get_mut(&charge.key) else {
                return Ok(LeaseSpendAttempt::NoLease);
            };
            entry.balance.update_limit(charge);
            let check = entry.balance.coverage_of_cost(charge.cost, now);
            match (check, is_past_deadline) {
                (LeaseCoverage::Unknown, _) if charge_plan.mode != ChargePlanMode::Decide => {
                    return Ok(LeaseSpendAttempt::NoLease);
                }
                (LeaseCoverage::Unknown, false) => {
                    entry.balance.add_cost_awaiting_refill(charge.cost);
                    waiting = Some(self.start_refill(worker_store, entry, charge.cost, now)?);
                }
                // While the home store is merely slow, a late request is refused. Returning an error would start the
                // fallback, which could allow more than the limit.
                (LeaseCoverage::Unknown, true) if !entry.balance.has_fresh_home_reading(now) => {
                    return Err(StoreError::TimedOut);
                }
                _ => checks.push(check),
            }
        }
        if let Some(refill) = waiting {
            return Ok(LeaseSpendAttempt::Waiting(refill));
        }

        let charges = || charge_plan.charges.iter().zip(checks.iter().copied());
        let passed = charge_plan.mode == ChargePlanMode::Decide
            && charges().all(|(charge, check)| check == LeaseCoverage::Enough || !charge.enforced);
        let readings = charges().map(|(charge, check)| {
            let entry = entries.get_mut(&charge.key)?;
            let is_counted = passed && check == LeaseCoverage::Enough;
            if is_counted {
                entry.balance.spend(charge.cost, now);
                if entry.balance.needs_refill(now) {
                    self.start_refill(worker_store, entry, 0, now).ok();
                }
            }
            entry.balance.reading(charge.cost, check, if is_counted { charge.cost } else { 0 }, now)
        });
        Ok(LeaseSpendAttempt::Decided(readings.collect()))
    }

    /// Starts leasing more quota, unless such a call is under way. The returned channel closes when the call ends.
    fn start_refill(
        self: &Arc<Self>,
        worker_store: &Arc<dyn Store>,
        entry: &mut LeasedCounterState,
        cost: u64,
        now: Instant,
    ) -> Result<watch::Receiver<()>, StoreError> {
        match (entry.running_refill(), &entry.last_refill_failure) {
            (Some(refill), _) => return Ok(refill.clone()),
            (None, Some((at, error))) if now < *at + REFILL_RETRY_DELAY => return Err(error.clone()),
            _ => {}
        }
        let (refill_sender, refill) = watch::channel(());
        let (leases, store, chunk) = (self.clone(), worker_store.clone(), entry.balance.next_chunk_charge(cost, now));
        tokio::spawn(async move {
            leases.fetch_chunk(&*store, chunk).await;
            drop(refill_sender);
        });
        Ok(entry.pending_refill.insert(refill).clone())
    }

    async fn fetch_chunk(&self, store: &dyn Store, chunk: Charge) {
        let (key, requested_at) = (chunk.key.clone(), self.time_source.instant());
        let result = apply_charge(store, chunk, ChargePlanMode::Decide).await;
        if let Some(entry) = self.entries_for(&key).lock().get_mut(&key) {
            entry.pending_refill = None;
            match result {
                Ok(reading) => {
                    entry.balance.add_chunk(reading, requested_at, self.time_source.instant());
                    self.record_transfer(&key, reading.read_at, reading.cost_added_by_charge.cast_signed());
                }
                Err(error) => entry.last_refill_failure = Some((self.time_source.instant(), error)),
            }
        }
    }

    fn record_transfer(&self, key: &Key, at: Time, amount: i64) {
        let mut transfers = self.transfers_by_shard[key.shard()].lock();
        if transfers.len() == MAX_REMEMBERED_TRANSFERS_PER_SHARD {
            transfers.pop_front();
        }
        transfers.push_back((key.stable_hash(), at, amount));
    }

    /// Describes the lease on each counter, given a reading of the counter and that reading's window.
    pub async fn reports(&self, counters: Vec<(&Key, CounterReading, TimeWindow)>) -> Vec<LeaseReport> {
        if counters.is_empty() {
            return Vec::new();
        }
        // A reading may already include a refill or a return that is still under way here.
        self.await_refills().await;
        let _no_returns = self.returning.write().await;
        let report = |(key, reading, window): (&Key, CounterReading, TimeWindow)| {
            let (entries, hash) = (self.entries_for(key).lock(), key.stable_hash());
            let transfers = self.transfers_by_shard[key.shard()].lock();
            let recent = transfers.iter().filter(|&&(counter, at, _)| {
                counter == hash && at >= window.start && at + LeaseReport::TRANSFER_HISTORY > reading.read_at
            });
            LeaseReport {
                counter: key.name().into(),
                counted: reading.used,
                read_at: reading.read_at.0,
                unspent: entries.get(key).map_or(0, |entry| entry.balance.unspent_in(window)),
                transfers: recent.map(|&(_, at, amount)| (at.0, amount)).collect(),
            }
        };
        counters.into_iter().map(report).collect()
    }

    pub(super) fn undo_spend(&self, key: &Key, spent: &CounterReading) {
        if let Some(entry) = self.entries_for(key).lock().get_mut(key) {
            entry.balance.undo_spend(spent);
        }
    }

    pub async fn return_idle(&self) {
        let now = self.time_source.instant();
        self.return_leases_where(|balance| balance.is_idle(now)).await;
    }

    /// Returns every lease to the home store. Call this at shutdown, after the last request has been decided.
    pub async fn return_all(&self) {
        self.await_refills().await;
        self.return_leases_where(|_| true).await;
    }

    pub async fn await_refills(&self) {
        let mut refills = Vec::new();
        for entries in &self.entries_by_shard {
            refills.extend(entries.lock().values().filter_map(LeasedCounterState::running_refill).cloned());
        }
        for mut refill in refills {
            refill.changed().await.ok();
        }
    }

    /// Gives back the unspent quota of the leases that `is_due` selects. Each lease is forgotten before its refund is
    /// sent, so a failure can lose quota but never refund it twice.
    async fn return_leases_where(&self, is_due: impl Fn(&QuotaLeaseBalance) -> bool) {
        let is_due = &|entry: &LeasedCounterState| entry.running_refill().is_none() && is_due(&entry.balance);
        let (mut refunds, _returning) = (Vec::new(), self.returning.read().await);
        // A lease that is due to be given back is dropped at once if it has no quota to refund.
        for entries in &self.entries_by_shard {
            entries.lock().retain(|_, entry| {
                !is_due(entry)
                    || entry
                        .balance
                        .unspent_quota_refund(self.time_source.instant())
                        .map(|refund| refunds.push(refund))
                        .is_some()
            });
        }
        let returning = stream::iter(refunds).for_each_concurrent(MAX_CONCURRENT_LEASE_RETURNS, |refund| async move {
            let key = refund.key.clone();
            // A dry run tests the home store first, so that an instance keeps its leases during an outage.
            if apply_charge(&*self.home_store, refund, ChargePlanMode::DryRun).await.is_err() {
                return;
            }
            let entry = {
                let mut entries = self.entries_for(&key).lock();
                entries.get(&key).is_some_and(is_due).then(|| entries.remove(&key)).flatten()
            };
            if let Some(refund) = entry.and_then(|entry| entry.balance.unspent_quota_refund(self.time_source.instant()))
            {
                let amount = refund.cost.cast_signed();
                if let Ok(reading) = apply_charge(&*self.home_store, refund, ChargePlanMode::Decide).await {
                    self.record_transfer(&key, reading.read_at, -amount);
                }
            }
        });
        returning.await;
    }
}

async fn apply_charge(store: &dyn Store, charge: Charge, mode: ChargePlanMode) -> Result<CounterReading, StoreError> {
    let deadline = Instant::now() + BACKGROUND_STORE_CALL_TIMEOUT;
    let readings = store.apply(&ChargePlan::from_charges(vec![charge], mode), deadline).await?;
    readings.first().copied().flatten().ok_or(StoreError::Protocol)
}
