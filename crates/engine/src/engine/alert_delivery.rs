//! Moves alerts into the outbox, and delivers them from the outbox to each policy's webhooks.
//!
//! Every instance polls the outbox, so any instance can deliver an alert that another one queued. An alert is delivered
//! twice only if its delivery could not be recorded before its lease ended.
//!
//! An alert is queued once and records which webhooks have received it. It therefore reaches a webhook whose URL is
//! corrected later, and does not wait for a webhook that was removed from the policy.

use std::{
    pin::Pin,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use tokio::task::JoinSet;

use super::{Domain, Engine, IncidentAlert, LimitAlert, incidents::IncidentMonitor};
use crate::{
    limit::{Algorithm, SlidingWindowLimit, Time},
    log_throttle::LogThrottle,
    store::{
        AdminStore, AlertOutboxes, Charge, ChargePlan, ChargePlanMode, Key, OnStoreError, Outbox, QueuedAlert,
        StoreError,
    },
};

/// One delivery attempt may take at most this long.
const ALERT_DELIVERY_TIMEOUT: Duration = Duration::from_secs(10);
/// An instance reserves an alert for this long, which must cover one delivery attempt and the store calls around it.
const ALERT_LEASE_DURATION: Duration = Duration::from_secs(15);
/// The delay between delivery attempts starts at this value and doubles up to [`MAX_ALERT_BACKOFF`].
const INITIAL_ALERT_BACKOFF: Duration = Duration::from_millis(500);
const MAX_ALERT_BACKOFF: Duration = Duration::from_secs(30);
/// One poll of the alert queue reserves at most this many alerts for delivery.
const MAX_ALERTS_PER_POLL: usize = 1024;
/// One tick starts at most this many attempts for a domain's alerts that did not fit in the outbox.
const MAX_UNQUEUED_ATTEMPTS_PER_TICK: usize = 512;
/// A tick comes about once a second. A domain's incidents are updated less often while this instance counts nothing.
const TICKS_PER_INCIDENT_UPDATE: u64 = 5;
const TICKS_PER_IDLE_INCIDENT_UPDATE: u64 = 30;

/// Resolves to the result of one delivery attempt. The error is a message for the log.
pub type SendAlertFuture<'a> = Pin<Box<dyn Future<Output = Result<(), String>> + Send + 'a>>;

/// Sends alerts to one of a policy's webhooks. The default methods suit a policy that has a single webhook.
pub trait AlertSink: Send + Sync {
    /// Encodes an alert as the body that is kept in the store. The body must not reveal a webhook's URL or a client's
    /// attribute values.
    fn encode(&self, domain: &str, alert: &LimitAlert) -> String;

    fn encode_incident(&self, domain: &str, alert: &IncidentAlert) -> String;

    /// Makes one delivery attempt. The body may have been encoded by another instance.
    fn send<'a>(&'a self, body: &'a str, timeout: Duration) -> SendAlertFuture<'a>;

    /// Returns the webhook's ID in the store. The ID must be the same on every instance and contain no spaces.
    fn id(&self) -> &str {
        Default::default()
    }

    /// Returns the webhook's name for log messages.
    fn label(&self) -> &str {
        self.id()
    }

    /// Returns the webhook's rate limit for `body`, if any. The body is sent only if all instances together have made
    /// fewer attempts than the limit in the last minute.
    fn max_attempts_per_minute(&self, _body: &str) -> Option<u64> {
        None
    }

    /// Returns the policy's next webhook, or `None` if this webhook is the last.
    fn next_sink(&self) -> Option<&dyn AlertSink> {
        None
    }
}

#[derive(Clone, Copy, Debug)]
pub enum AlertDeliveryResult<'a> {
    Delivered,
    /// The attempt failed, and the alert stays queued for a retry.
    Failed {
        attempt: u32,
        error: &'a str,
    },
    /// The attempt failed and the alert is not queued, so it will not be retried.
    Lost {
        reason: &'a str,
    },
}

pub struct AlertDispatcher {
    engine: Engine,
    outboxes: AlertOutboxes,
    incident_monitor: Option<IncidentMonitor>,
    ticks: u64,
    delivery_tasks: JoinSet<()>,
}

impl AlertDispatcher {
    pub fn new(engine: Engine, outboxes: AlertOutboxes) -> Self {
        Self { engine, outboxes, incident_monitor: None, ticks: 0, delivery_tasks: JoinSet::new() }
    }

    /// Also watches for incidents, whose state is kept in `store`, and searches it for alerts that found no room. It must
    /// be the home backend.
    pub fn with_incident_store(self, store: Arc<dyn AdminStore>) -> Self {
        Self { incident_monitor: Some(IncidentMonitor { store, outbox: self.outboxes.home.clone() }), ..self }
    }

    /// Raises new alerts and starts a delivery attempt for each alert that is due, without waiting for any webhook.
    pub async fn tick(&mut self) {
        let mut domains = self.engine.domains.all();
        for domain in &domains {
            if let Some(monitor) = self.incident_monitor.as_ref().filter(|_| !self.outboxes.has_unsynced_charges()) {
                self.engine.sweep_for_alerts(domain, &*monitor.store).await;
            }
            self.engine.raise_alerts(domain, &self.outboxes).await;
        }
        if self.ticks.is_multiple_of(TICKS_PER_INCIDENT_UPDATE) {
            self.update_incidents(self.ticks.is_multiple_of(TICKS_PER_IDLE_INCIDENT_UPDATE)).await;
        }
        self.ticks += 1;
        while self.delivery_tasks.try_join_next().is_some() {}
        domains.retain(|domain| domain.alert_sink.is_some());
        if !domains.is_empty() {
            self.start_due_deliveries(&domains).await;
        }
        for domain in &domains {
            self.start_unqueued_deliveries(domain);
        }
    }

    async fn update_incidents(&self, includes_idle: bool) {
        let Some(monitor) = &self.incident_monitor else { return };
        for (domain, overflowed) in monitor.update(self.engine.domains.all(), includes_idle).await {
            let alerts = overflowed.into_iter().map(|(id, body)| UnqueuedAlert::new(id, body));
            domain.alert_watcher.unqueued.lock().extend(alerts);
        }
    }

    /// Sends the alerts that did not fit in the outbox, because one failing webhook can fill the outbox and the other
    /// webhooks must still get new alerts.
    fn start_unqueued_deliveries(&mut self, domain: &Arc<Domain>) {
        let (mut unqueued, now) = (domain.alert_watcher.unqueued.lock(), self.engine.clock.now());
        for alert in unqueued.extract_if(.., |alert| alert.due_at <= now).take(MAX_UNQUEUED_ATTEMPTS_PER_TICK) {
            self.delivery_tasks.spawn(alert.deliver_or_keep(self.engine.clone(), domain.clone()));
        }
    }

    async fn start_due_deliveries(&mut self, domains: &[Arc<Domain>]) {
        let names: Vec<_> = domains.iter().map(|domain| domain.policy.domain.as_str()).collect();
        let mut undelivered = vec![None; domains.len()];
        for outbox in self.outboxes.all() {
            let polled = outbox.poll(&names, MAX_ALERTS_PER_POLL, ALERT_LEASE_DURATION).await;
            for (index, backlog) in polled.inspect_err(log_outbox_rejection).into_iter().flatten().enumerate() {
                *undelivered[index].get_or_insert(0) += backlog.undelivered_count;
                for alert in backlog.leased_for_delivery {
                    self.delivery_tasks.spawn(deliver_queued_alert(
                        self.engine.clone(),
                        domains[index].clone(),
                        outbox.clone(),
                        alert,
                    ));
                }
            }
        }
        for (domain, count) in domains.iter().zip(undelivered) {
            if let Some(count) = count {
                let unqueued = domain.alert_watcher.unqueued.lock().iter().filter(|alert| alert.attempts > 0).count();
                domain.observer.on_undelivered_alert_count(&domain.policy, count + unqueued);
            }
        }
    }

    pub(super) async fn wait_for_deliveries(&mut self) {
        while self.delivery_tasks.join_next().await.is_some() {}
    }

    /// Stores the last counts and waits for the attempts in progress, for up to `timeout`. Then it makes a final
    /// attempt for each alert that would be lost when the process exits.
    pub async fn shut_down(mut self, timeout: Duration) {
        let finish = async {
            self.update_incidents(false).await;
            self.wait_for_deliveries().await;
        };
        tokio::time::timeout(timeout, finish).await.ok();
        self.delivery_tasks.shutdown().await;
        for domain in self.engine.domains.all() {
            let in_memory =
                self.outboxes.all().flat_map(|outbox| outbox.take_unpersisted_alerts(&domain.policy.domain));
            let in_memory = in_memory.map(|QueuedAlert { id, body, delivered_to, .. }| {
                (
                    UnqueuedAlert { delivered_to, ..UnqueuedAlert::new(id, body) },
                    "the memory store ends with this process",
                )
            });
            let unqueued = std::mem::take(&mut *domain.alert_watcher.unqueued.lock());
            for (alert, why_last) in
                in_memory.chain(unqueued.into_iter().map(|alert| (alert, "the instance is stopping")))
            {
                let (engine, domain) = (self.engine.clone(), domain.clone());
                self.delivery_tasks.spawn(async move {
                    alert.report_last_attempt(&domain, &alert.send(&engine, &domain, timeout).await, why_last);
                });
            }
        }
        self.wait_for_deliveries().await;
    }
}

/// Returns the domain's webhooks whose IDs are not in `delivered_to`.
fn webhooks_awaiting_delivery<'d>(domain: &'d Domain, delivered_to: &[String]) -> Vec<&'d dyn AlertSink> {
    let webhooks = std::iter::successors(domain.alert_sink.as_deref(), |&webhook| webhook.next_sink());
    webhooks.filter(|webhook| !delivered_to.iter().any(|id| id == webhook.id())).collect()
}

async fn send_alert_within_rate_limit(
    engine: &Engine,
    webhook: &dyn AlertSink,
    body: &str,
    timeout: Duration,
) -> Result<(), String> {
    let result = match webhook.max_attempts_per_minute(body) {
        Some(limit) if exceeds_rate_limit(engine, webhook, limit).await => {
            Err(format!("it has had {limit} tries within a minute, and more could get it blocked"))
        }
        _ => webhook.send(body, timeout).await,
    };
    result.map_err(|error| format!("{}: {error}", webhook.label()))
}

/// Counts one attempt against a webhook's rate limit, and returns whether the limit is exceeded. Returns false if the
/// store fails, so that an outage does not hold alerts back.
async fn exceeds_rate_limit(engine: &Engine, webhook: &dyn AlertSink, limit: u64) -> bool {
    let key = Key::new_internal(&format!("webhook:{}", webhook.id()), 0);
    let algorithm = Algorithm::Sliding(SlidingWindowLimit { amount: limit, period: Duration::from_mins(1) });
    let charge = Charge { on_store_error: OnStoreError::Allow, ..Charge::new(key, algorithm, 1) };
    let readings =
        engine.apply(&ChargePlan::from_charges(vec![charge], ChargePlanMode::Decide), Instant::now(), None).await;
    readings.is_ok_and(|readings| readings.iter().flatten().any(|reading| !reading.cost_fits))
}

async fn deliver_queued_alert(engine: Engine, domain: Arc<Domain>, outbox: Arc<dyn Outbox>, alert: QueuedAlert) {
    let report =
        |result: AlertDeliveryResult<'_>| domain.observer.on_alert_delivery_attempt(&domain.policy, &alert.id, result);
    let mut attempts = Vec::new();
    for webhook in webhooks_awaiting_delivery(&domain, &alert.delivered_to) {
        let (engine, outbox, alert, report) = (&engine, &outbox, &alert, &report);
        attempts.push(async move {
            if let Err(error) = send_alert_within_rate_limit(engine, webhook, &alert.body, ALERT_DELIVERY_TIMEOUT).await
            {
                report(AlertDeliveryResult::Failed { attempt: alert.attempt, error: &error });
                return false;
            }
            report(AlertDeliveryResult::Delivered);
            // Recording is retried until it succeeds, because an unrecorded delivery would be repeated.
            while outbox.record_delivery(alert, webhook.id()).await.is_err() {
                tokio::time::sleep(INITIAL_ALERT_BACKOFF).await;
            }
            true
        });
    }
    // If rescheduling or removing the alert fails, it is retried when this instance's reservation of it expires.
    if join_all(attempts).await.contains(&false) {
        let backoff = INITIAL_ALERT_BACKOFF.saturating_mul(2_u32.saturating_pow(alert.attempt.saturating_sub(1)));
        outbox.retry(&alert, backoff.min(MAX_ALERT_BACKOFF)).await.ok();
    } else {
        outbox.remove(&alert).await.ok();
    }
}

/// Holds an alert that no outbox keeps.
pub(super) struct UnqueuedAlert {
    id: String,
    body: String,
    delivered_to: Vec<String>,
    attempts: u32,
    due_at: Time,
}

impl UnqueuedAlert {
    pub fn new(id: String, body: String) -> Self {
        Self { id, body, delivered_to: Vec::new(), attempts: 0, due_at: Time::default() }
    }

    /// Keeps the alert for a retry only if no webhook takes it, so that a failing webhook does not hold up the others.
    async fn deliver_or_keep(mut self, engine: Engine, domain: Arc<Domain>) {
        let results = self.send(&engine, &domain, ALERT_DELIVERY_TIMEOUT).await;
        // A reload may have replaced the domain during the attempt.
        let current = engine.domains.get(domain.policy.domain.as_bytes());
        let Some(current) = current.filter(|_| !results.is_empty() && results.iter().all(Result::is_err)) else {
            return self.report_last_attempt(&domain, &results, "too many alerts are waiting");
        };
        (self.attempts, self.due_at) = (self.attempts.saturating_add(1), engine.clock.now() + MAX_ALERT_BACKOFF);
        for error in results.iter().filter_map(|result| result.as_ref().err()) {
            self.report(&domain, AlertDeliveryResult::Failed { attempt: self.attempts, error });
        }
        current.alert_watcher.unqueued.lock().push(self);
    }

    async fn send(&self, engine: &Engine, domain: &Domain, timeout: Duration) -> Vec<Result<(), String>> {
        let mut attempts = Vec::new();
        for webhook in webhooks_awaiting_delivery(domain, &self.delivered_to) {
            attempts.push(send_alert_within_rate_limit(engine, webhook, &self.body, timeout));
        }
        join_all(attempts).await
    }

    fn report_last_attempt(&self, domain: &Domain, results: &[Result<(), String>], why_last: &str) {
        for result in results {
            match result {
                Ok(()) => self.report(domain, AlertDeliveryResult::Delivered),
                Err(error) => {
                    self.report(domain, AlertDeliveryResult::Lost { reason: &format!("{why_last}; {error}") });
                }
            }
        }
    }

    fn report(&self, domain: &Domain, result: AlertDeliveryResult<'_>) {
        domain.observer.on_alert_delivery_attempt(&domain.policy, &self.id, result);
    }
}

/// Logs that the store rejected an outbox call. The store logs outages itself, but nothing else would reveal a
/// rejection.
pub(super) fn log_outbox_rejection(error: &StoreError) {
    static LOG_THROTTLE: LogThrottle = LogThrottle::every_ten_seconds();
    if matches!(error, StoreError::Refused(_) | StoreError::Protocol) && LOG_THROTTLE.should_log().is_some() {
        tracing::warn!(%error, "alerts cannot be stored or read");
    }
}
