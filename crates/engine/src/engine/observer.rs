//! Defines the events that the engine reports, from which the server produces metrics and logs.

use std::{net::IpAddr, time::Duration};

use super::{AlertDeliveryResult, CaptchaResult, Decision, IncidentAlert, LimitAlert, LimitStatus};
use crate::{
    limit::Money,
    llm::PerTokenKind,
    policy::{IncidentKind, Policy, Rule},
    request::{AttributeId, Request},
};

/// Receives the events of one domain. Many methods are called on the request path, so no method may block.
#[expect(unused_variables, reason = "the default methods ignore their events")]
pub trait Observer: Send + Sync {
    /// Called after each decision except a dry run. `decision` is `None` if the store was down and the caller got an
    /// error.
    fn on_decision(&self, policy: &Policy, request: &Request<'_>, decision: Option<&Decision<'_>>, elapsed: Duration) {}

    /// Called before metrics are read or the policy is replaced, so that the observer can publish buffered counts. No
    /// request waits for this call.
    fn on_flush(&self) {}

    /// Called when a rule has used the client's address in a key or a condition.
    fn on_client_address_used(&self, policy: &Policy, address: IpAddr) {}

    /// Called when a rule needed `attribute` from a request body that the frontend did not receive.
    fn on_body_missing(&self, policy: &Policy, attribute: AttributeId) {}

    /// Called with the result of each attempt to verify a captcha token.
    fn on_captcha_result(&self, policy: &Policy, result: CaptchaResult) {}

    /// Called when the engine starts to delay a response in order to slow its client down.
    fn on_hold_started(&self, delay: Duration) {}

    /// Called when a response stops being delayed. `hung_up` is true if the caller disconnected before the delay ended.
    fn on_hold_ended(&self, hung_up: bool) {}

    /// Called when a request that might need a delay finds `--max-held` reached. The request is refused if it does need
    /// a delay.
    fn on_hold_limit_reached(&self) {}

    /// Called when a successful request's outcome lacks the usage value `name`, so the estimated cost stays charged.
    fn on_usage_missing(&self, policy: &Policy, name: &str) {}

    /// Called when a model call is settled. `model` is its entry in a table of prices, if it has one.
    fn on_model_call_settled(&self, policy: &Policy, model: Option<&str>, tokens: PerTokenKind, cost: Option<Money>) {}

    /// Called with a budget's status after a decision that involves the budget, and after each periodic read.
    fn on_budget_reading(&self, limit_status: &LimitStatus<'_>) {}

    /// Called when this instance raises a budget alert. No other instance raises the same alert.
    fn on_alert_raised(&self, policy: &Policy, alert: &LimitAlert) {}

    /// Called when this instance announces the start or the end of an incident. No other instance announces the same.
    fn on_incident_alert(&self, policy: &Policy, alert: &IncidentAlert) {}

    /// Called after each update of the domain's incidents, for each kind that the policy watches.
    fn on_open_incident_count(&self, policy: &Policy, kind: IncidentKind, count: usize) {}

    /// Called after each attempt to deliver an alert to a webhook, whether or not the attempt succeeded.
    fn on_alert_delivery_attempt(&self, policy: &Policy, alert_id: &str, result: AlertDeliveryResult<'_>) {}

    /// Called after each outbox poll with the number of queued alerts that have been attempted but not delivered.
    fn on_undelivered_alert_count(&self, policy: &Policy, count: usize) {}

    /// Called on every tick while requests match `rule` but none has had its whole key. `choices` lists the alternative
    /// attributes for the missing part of the key.
    fn on_rule_key_missing(&self, policy: &Policy, rule: &Rule, choices: &[AttributeId]) {}

    /// Called at the next tick after a request supplies the key of a rule whose key was reported as missing.
    fn on_rule_key_seen(&self, policy: &Policy, rule: &Rule) {}

    /// Called when tickets have been issued with a shortened lifetime because no outcomes are arriving.
    fn on_tickets_shortened(&self, policy: &Policy) {}

    /// Called after a check of whether any instance has recently received an outcome.
    fn on_outcome_arrival_checked(&self, policy: &Policy, are_arriving: bool) {}
}

pub(super) struct NoopObserver;

impl Observer for NoopObserver {}
