//! Moves alerts from the budgets to the outbox, and from there to each policy's webhook.
//!
//! Every instance polls the outbox, so any of them delivers what another has left. An alert arrives
//! twice only if its success could not be recorded before its lease ended.

use std::{pin::Pin, sync::Arc, time::Duration};

use tokio::task::JoinSet;

use super::{Alert, Domain, Engine};
use crate::{
    store::{Outbox, Outboxes, QueuedAlert, StoreError},
    throttle::Throttle,
};

/// The longest that one try may take.
const TIMEOUT: Duration = Duration::from_secs(10);
/// A lease outlasts a try, and the call to the store before and after it.
const LEASE: Duration = Duration::from_secs(15);
/// The pauses between tries double from the first to the longest.
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// Bounds the connections that a silent webhook can hold.
const MAX_IN_FLIGHT: usize = 1024;

/// An error says, for the log, why the alert was not taken.
pub type Sending<'a> = Pin<Box<dyn Future<Output = Result<(), String>> + Send + 'a>>;

/// Where a policy's alerts go.
pub trait AlertSink: Send + Sync {
    /// The body that is kept in the store. It must show neither an address nor a client's values.
    fn encode(&self, domain: &str, alert: &Alert) -> String;

    /// Makes one try, with a body that any instance may have encoded.
    fn send<'a>(&'a self, body: &'a str, timeout: Duration) -> Sending<'a>;
}

#[derive(Clone, Copy, Debug)]
pub enum DeliveryResult<'a> {
    Delivered,
    /// The alert stays queued.
    Failed {
        attempt: u32,
        error: &'a str,
    },
    Lost {
        reason: &'a str,
    },
}

pub struct AlertDelivery {
    engine: Engine,
    outboxes: Outboxes,
    in_flight: JoinSet<()>,
}

impl AlertDelivery {
    pub fn new(engine: Engine, outboxes: Outboxes) -> Self {
        Self { engine, outboxes, in_flight: JoinSet::new() }
    }

    /// Raises new alerts, and starts a try for each that is due. It waits for no webhook.
    pub async fn tick(&mut self) {
        let mut domains = self.engine.domains.all();
        for domain in &domains {
            self.engine.raise_alerts(domain, &self.outboxes).await;
        }
        while self.in_flight.try_join_next().is_some() {}
        domains.retain(|domain| domain.alert_sink.is_some());
        if !domains.is_empty() {
            self.start_due(&domains).await;
        }
    }

    async fn start_due(&mut self, domains: &[Arc<Domain>]) {
        let names: Vec<_> = domains.iter().map(|domain| domain.policy.domain.as_str()).collect();
        let mut undelivered = vec![None; domains.len()];
        for outbox in self.outboxes.all() {
            let polled = outbox.poll(&names, MAX_IN_FLIGHT.saturating_sub(self.in_flight.len()), LEASE).await;
            for (index, backlog) in polled.inspect_err(report_refusal).into_iter().flatten().enumerate() {
                *undelivered[index].get_or_insert(0) += backlog.undelivered;
                for alert in backlog.leased {
                    self.in_flight.spawn(deliver(domains[index].clone(), outbox.clone(), alert));
                }
            }
        }
        for (domain, count) in domains.iter().zip(undelivered) {
            if let Some(count) = count {
                domain.observer.counted_undelivered_alerts(&domain.policy, count);
            }
        }
    }

    pub(super) async fn await_in_flight(&mut self) {
        while self.in_flight.join_next().await.is_some() {}
    }

    /// For shutdown. Tries get `patience` to end, and then the alerts that would end with the process get a last one.
    pub async fn finish(mut self, patience: Duration) {
        tokio::time::timeout(patience, self.await_in_flight()).await.ok();
        self.in_flight.shutdown().await;
        for domain in self.engine.domains.all() {
            for alert in self.outboxes.all().flat_map(|outbox| outbox.take_volatile(&domain.policy.domain)) {
                self.in_flight.spawn(deliver_or_lose(domain.clone(), alert, patience));
            }
        }
        self.await_in_flight().await;
    }
}

async fn send(domain: &Domain, alert: &QueuedAlert, timeout: Duration) -> Result<(), String> {
    domain.alert_sink.as_ref().ok_or("the policy has no webhook")?.send(&alert.body, timeout).await
}

async fn deliver(domain: Arc<Domain>, outbox: Arc<dyn Outbox>, alert: QueuedAlert) {
    let report = |result: DeliveryResult<'_>| domain.observer.alert_sent(&domain.policy, &alert.id, result);
    if let Err(error) = send(&domain, &alert, TIMEOUT).await {
        let pause = FIRST_PAUSE.saturating_mul(2_u32.saturating_pow(alert.attempt.saturating_sub(1)));
        // If this fails, the alert is due when its lease ends.
        outbox.retry(&alert, pause.min(LONGEST_PAUSE)).await.ok();
        return report(DeliveryResult::Failed { attempt: alert.attempt, error: &error });
    }
    report(DeliveryResult::Delivered);
    // An alert that stays in the store is delivered again.
    while outbox.remove(&alert).await.is_err() {
        tokio::time::sleep(FIRST_PAUSE).await;
    }
}

async fn deliver_or_lose(domain: Arc<Domain>, alert: QueuedAlert, timeout: Duration) {
    let result = match send(&domain, &alert, timeout).await {
        Ok(()) => DeliveryResult::Delivered,
        Err(error) => DeliveryResult::Lost { reason: &format!("the memory store ends with this process, and {error}") },
    };
    domain.observer.alert_sent(&domain.policy, &alert.id, result);
}

/// The store itself reports an outage, but nothing else would show that it refuses the outbox's calls.
pub(super) fn report_refusal(error: &StoreError) {
    static LOG: Throttle = Throttle::occasional();
    if matches!(error, StoreError::Refused(_) | StoreError::Protocol) && LOG.admit().is_some() {
        tracing::warn!(%error, "alerts cannot be stored or read");
    }
}
