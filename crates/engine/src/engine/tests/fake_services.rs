//! Fakes the captcha provider and the alert webhook, and records the events that the engine reports.

use std::{
    future,
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicU16, AtomicUsize, Ordering},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use crate::{
    engine::{
        AlertDeliveryResult, AlertSink, CaptchaResult, CaptchaVerifier, Decision, IncidentAlert, LimitAlert, Observer,
        SendAlertFuture, VerifyCaptchaFuture,
    },
    policy::{Policy, Rule},
    request::{AttributeId, Request},
};

#[derive(Clone, Default)]
pub struct FakeServices {
    events: Arc<Mutex<Vec<String>>>,
    /// The fake webhook answers with this HTTP status, or never answers if the status is 0.
    pub webhook_status: Arc<AtomicU16>,
    pub undelivered_alerts: Arc<AtomicUsize>,
}

impl FakeServices {
    /// Returns the events that were recorded since the previous call.
    pub fn take_events(&self) -> Vec<String> {
        std::mem::take(&mut self.events.lock())
    }
}

/// The fake provider accepts any token that starts with `good`, any number of times, and fails to answer for `slow`.
impl CaptchaVerifier for FakeServices {
    fn verify<'a>(&'a self, token: &'a str, _: Option<IpAddr>, _: Instant) -> VerifyCaptchaFuture<'a> {
        self.events.lock().push(format!("verify {token}"));
        Box::pin(future::ready(match token {
            _ if token.starts_with("good") => CaptchaResult::Solved,
            "slow" => CaptchaResult::Unavailable,
            _ => CaptchaResult::Failed,
        }))
    }
}

impl AlertSink for FakeServices {
    fn encode(&self, _: &str, alert: &LimitAlert) -> String {
        format!("{} of {} {}", alert.level, alert.limit_label, alert.masked_key).trim().into()
    }

    fn encode_incident(&self, _: &str, alert: &IncidentAlert) -> String {
        alert.text.clone()
    }

    fn send<'a>(&'a self, body: &'a str, _: Duration) -> SendAlertFuture<'a> {
        Box::pin(async move {
            match self.webhook_status.load(Ordering::Relaxed) {
                0 => future::pending().await,
                status => {
                    self.events.lock().push(format!("post {body}"));
                    if status == 200 { Ok(()) } else { Err(status.to_string()) }
                }
            }
        })
    }
}

impl Observer for FakeServices {
    fn on_decision(&self, _: &Policy, _: &Request<'_>, _: Option<&Decision<'_>>, _: Duration) {}

    fn on_client_address_used(&self, _: &Policy, _: IpAddr) {}

    fn on_body_missing(&self, policy: &Policy, attribute: AttributeId) {
        self.events.lock().push(format!("no body for {}", policy.schema[attribute].name));
    }

    fn on_captcha_result(&self, _: &Policy, _: CaptchaResult) {}

    fn on_hold_started(&self, delay: Duration) {
        self.events.lock().push(format!("hold {delay:?}"));
    }

    fn on_hold_ended(&self, _: bool) {}

    fn on_hold_limit_reached(&self) {}

    fn on_usage_missing(&self, _: &Policy, name: &str) {
        self.events.lock().push(format!("no usage {name}"));
    }

    fn on_alert_raised(&self, _: &Policy, alert: &LimitAlert) {
        self.events
            .lock()
            .push(format!("{} at {} {}", alert.level, alert.format_amount(alert.used), alert.masked_key).trim().into());
    }

    fn on_incident_alert(&self, _: &Policy, alert: &IncidentAlert) {
        self.events.lock().push(format!("{} {} {}", alert.status(), alert.kind.name(), alert.subject).trim().into());
    }

    fn on_alert_delivery_attempt(&self, _: &Policy, _: &str, result: AlertDeliveryResult<'_>) {
        if matches!(result, AlertDeliveryResult::Lost { .. }) {
            self.events.lock().push("lost".into());
        }
    }

    fn on_undelivered_alert_count(&self, _: &Policy, count: usize) {
        self.undelivered_alerts.store(count, Ordering::Relaxed);
    }

    fn on_rule_key_missing(&self, policy: &Policy, rule: &Rule, choices: &[AttributeId]) {
        self.events.lock().push(format!("{} lacks {}", rule.name, policy.schema.describe_alternatives(choices)));
    }

    fn on_rule_key_seen(&self, _: &Policy, rule: &Rule) {
        self.events.lock().push(format!("{} has its key", rule.name));
    }

    fn on_tickets_shortened(&self, _: &Policy) {
        self.events.lock().push("tickets shortened".into());
    }

    fn on_outcome_arrival_checked(&self, _: &Policy, arrive: bool) {
        self.events.lock().push(format!("outcomes arrive: {arrive}"));
    }
}
