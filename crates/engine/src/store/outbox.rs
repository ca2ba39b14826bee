//! Queues alerts until they are delivered, and remembers which alerts have been raised.
//!
//! An alert is deduplicated and queued in one atomic step. An instance leases the alert for each delivery attempt, and
//! removes it once every webhook has received it. If the instance dies, the alert is due again when the lease ends.

use std::{sync::Arc, time::Duration};

use super::{CounterPlacement, Key, OutageCache, StoreFuture, escape_name_for_key};

/// A queue holds at most this many ordinary alerts. Redis reads the whole queue at each poll, so it must stay short.
pub(super) const ALERT_QUEUE_CAPACITY: usize = 1024;

pub struct NewAlert<'a> {
    pub domain: &'a str,
    /// Only one alert is raised for this deduplication key. The key's name is also the alert's id.
    pub dedup_key: &'a Key,
    /// This key is set, even if the alert is not raised, to suppress later alerts. It must share `dedup_key`'s shard.
    pub suppression_key_to_set: Option<&'a Key>,
    /// The alert is not raised if any of these keys was already set. They must be in the same shard as `dedup_key`.
    pub suppressed_by: &'a [Key],
    /// The keys `dedup_key` and `suppression_key_to_set` expire after this time.
    pub dedup_lifetime: Duration,
    /// The body is `None` if the alert has no webhook to go to. The alert is then deduplicated but not queued.
    pub body: Option<String>,
    /// A priority alert may use reserved space beyond the queue's capacity, so a flood of other alerts cannot block it.
    pub has_priority: bool,
}

impl NewAlert<'_> {
    /// Returns the queue length at which this alert is no longer accepted by a queue of the given `capacity`.
    pub(super) fn max_queue_length(&self, capacity: usize) -> usize {
        if self.has_priority { capacity + ALERT_QUEUE_CAPACITY } else { capacity }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AlertEnqueueResult {
    Duplicate,
    Granted,
    /// The alert is new and the caller should raise it, but the queue had no room for its body.
    QueueFull,
}

#[derive(Clone, Debug)]
pub struct QueuedAlert {
    pub(super) queue_key: Key,
    pub id: String,
    pub body: String,
    /// Delivery attempts are numbered from 1, across all instances.
    pub attempt: u32,
    /// The webhooks with these ids have already accepted the alert.
    pub delivered_to: Vec<String>,
}

/// Holds the result of polling one domain's alert queues.
#[derive(Clone, Debug, Default)]
pub struct AlertPollResult {
    pub leased_for_delivery: Vec<QueuedAlert>,
    /// This many alerts had a delivery attempt before this poll and are still queued.
    pub undelivered_count: usize,
}

pub trait Outbox: Send + Sync {
    fn add<'a>(&'a self, alert: &'a NewAlert<'a>) -> StoreFuture<'a, AlertEnqueueResult>;

    /// Leases about `max_alerts` due alerts, which hides them from other polls for the duration `lease`. Returns one
    /// result for each of `domains`, in order.
    fn poll<'a>(
        &'a self,
        domains: &'a [&'a str],
        max_alerts: usize,
        lease: Duration,
    ) -> StoreFuture<'a, Vec<AlertPollResult>>;

    /// Makes the alert due again after `delay`, unless it has been removed.
    fn retry<'a>(&'a self, alert: &'a QueuedAlert, delay: Duration) -> StoreFuture<'a, ()>;

    /// Adds `webhook` to the alert's `delivered_to`, unless the alert has been removed. The id must contain no space.
    fn record_delivery<'a>(&'a self, alert: &'a QueuedAlert, webhook: &'a str) -> StoreFuture<'a, ()>;

    fn remove<'a>(&'a self, alert: &'a QueuedAlert) -> StoreFuture<'a, ()>;

    /// Removes and returns the domain's alerts that would be lost when this process exits. A shared store has none.
    fn take_unpersisted_alerts(&self, _domain: &str) -> Vec<QueuedAlert> {
        Vec::new()
    }
}

/// Holds the outbox of each backend. An alert is queued in the backend that counts its budget, so each region raises
/// its own alerts for regional budgets.
pub struct AlertOutboxes {
    pub home: Arc<dyn Outbox>,
    pub region: Option<Arc<dyn Outbox>>,
    pub outage_caches: Vec<Arc<OutageCache>>,
}

impl AlertOutboxes {
    /// Returns whether the backends still lack charges from an outage, so that their counts cannot rule out an alert.
    pub fn has_unsynced_charges(&self) -> bool {
        self.outage_caches.iter().any(|cache| cache.has_unsynced_changes())
    }

    pub fn for_placement(&self, placement: CounterPlacement) -> &dyn Outbox {
        self.region.as_deref().filter(|_| placement == CounterPlacement::Region).unwrap_or(&*self.home)
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<dyn Outbox>> {
        std::iter::once(&self.home).chain(&self.region)
    }
}

/// Returns the key of a domain's alert queue in one shard. The key's name is a stored format.
pub(super) fn alert_queue_key(domain: &str, shard: usize) -> Key {
    Key::new_internal(&format!("alerts:{}", escape_name_for_key(domain)), shard)
}
