//! The in-memory alert outbox, for a single instance. It behaves like the Redis outbox in `redis/outbox.rs`.

use std::{num::NonZeroUsize, sync::Arc, time::Duration};

use foldhash::HashMap;
use indexmap::IndexMap;
use parking_lot::Mutex;

use crate::{
    limit::{Clock, Time},
    store::{
        ExpiringMap, Key, StoreFuture,
        outbox::{
            ALERT_QUEUE_CAPACITY, AlertEnqueueResult, AlertPollResult, NewAlert, Outbox, QueuedAlert, alert_queue_key,
        },
        ready_store_future, report_live_key_eviction,
    },
};

/// The outbox has room for at least this many deduplication keys even if `--max-keys` is small, because an alert whose
/// key is evicted is raised again.
const MIN_DEDUP_KEY_CAPACITY: usize = 16_384;

/// Maps each alert's id to the time of its next delivery attempt and the alert itself.
type AlertQueue = IndexMap<String, (Time, QueuedAlert)>;

pub struct MemoryOutbox {
    clock: Arc<dyn Clock>,
    claimed_dedup_keys: Mutex<ExpiringMap<()>>,
    queues: Mutex<HashMap<Key, AlertQueue>>,
}

impl MemoryOutbox {
    pub fn new(max_keys: NonZeroUsize, clock: Arc<dyn Clock>) -> Self {
        let claims = ExpiringMap::new(max_keys.get().max(MIN_DEDUP_KEY_CAPACITY), report_live_key_eviction);
        Self { clock, claimed_dedup_keys: claims.into(), queues: Mutex::default() }
    }

    /// Records the alert's deduplication key and returns `true`, unless that key or one in `alert.suppressed_by`
    /// exists. `alert.suppression_key_to_set` is recorded either way.
    fn try_claim(&self, alert: &NewAlert<'_>, now: Time) -> bool {
        let mut claims = self.claimed_dedup_keys.lock();
        let is_new = alert
            .suppressed_by
            .iter()
            .chain([alert.dedup_key])
            .all(|key| claims.get_and_touch(key.name().as_bytes(), now).is_none());
        for key in alert.suppression_key_to_set.into_iter().chain(is_new.then_some(alert.dedup_key)) {
            // As in Redis, a key that exists keeps its expiry.
            if claims.get_and_touch(key.name().as_bytes(), now).is_none() {
                claims.insert(key.name().as_bytes(), (), now + alert.dedup_lifetime, false, now);
            }
        }
        is_new
    }
}

impl Outbox for MemoryOutbox {
    fn add<'a>(&'a self, alert: &'a NewAlert<'a>) -> StoreFuture<'a, AlertEnqueueResult> {
        let now = self.clock.now();
        if !self.try_claim(alert, now) {
            return ready_store_future(AlertEnqueueResult::Duplicate);
        }
        if let Some(body) = alert.body.clone() {
            let (mut queues, key) = (self.queues.lock(), alert_queue_key(alert.domain, 0));
            let queue = queues.entry(key.clone()).or_default();
            if queue.len() >= alert.max_queue_length(ALERT_QUEUE_CAPACITY) {
                return ready_store_future(AlertEnqueueResult::QueueFull);
            }
            let id = alert.dedup_key.name().to_owned();
            queue.insert(
                id.clone(),
                (now, QueuedAlert { queue_key: key, id, body, attempt: 0, delivered_to: Vec::new() }),
            );
        }
        ready_store_future(AlertEnqueueResult::Granted)
    }

    fn poll<'a>(
        &'a self,
        domains: &'a [&'a str],
        mut max_alerts: usize,
        lease: Duration,
    ) -> StoreFuture<'a, Vec<AlertPollResult>> {
        let (mut queues, now) = (self.queues.lock(), self.clock.now());
        let backlogs = domains.iter().map(|domain| {
            let mut backlog = AlertPollResult::default();
            for (due_at, alert) in
                queues.get_mut(&alert_queue_key(domain, 0)).into_iter().flat_map(AlertQueue::values_mut)
            {
                backlog.undelivered_count += usize::from(alert.attempt > 0);
                if *due_at <= now && max_alerts > 0 {
                    (*due_at, alert.attempt, max_alerts) =
                        (now + lease, alert.attempt.saturating_add(1), max_alerts - 1);
                    backlog.leased_for_delivery.push(alert.clone());
                }
            }
            backlog
        });
        ready_store_future(backlogs.collect())
    }

    fn retry<'a>(&'a self, alert: &'a QueuedAlert, delay: Duration) -> StoreFuture<'a, ()> {
        if let Some((due_at, _)) =
            self.queues.lock().get_mut(&alert.queue_key).and_then(|queue| queue.get_mut(&alert.id))
        {
            *due_at = self.clock.now() + delay;
        }
        ready_store_future(())
    }

    fn record_delivery<'a>(&'a self, alert: &'a QueuedAlert, webhook: &'a str) -> StoreFuture<'a, ()> {
        if let Some((_, queued)) =
            self.queues.lock().get_mut(&alert.queue_key).and_then(|queue| queue.get_mut(&alert.id))
        {
            queued.delivered_to.push(webhook.into());
        }
        ready_store_future(())
    }

    fn remove<'a>(&'a self, alert: &'a QueuedAlert) -> StoreFuture<'a, ()> {
        if let Some(queue) = self.queues.lock().get_mut(&alert.queue_key) {
            queue.shift_remove(&alert.id);
        }
        ready_store_future(())
    }

    fn take_unpersisted_alerts(&self, domain: &str) -> Vec<QueuedAlert> {
        let queue = self.queues.lock().remove(&alert_queue_key(domain, 0)).unwrap_or_default();
        queue.into_values().map(|(_, alert)| alert).collect()
    }
}
