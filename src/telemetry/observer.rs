//! Turns the engine's events for one domain into metrics, log lines, trace spans and recent activity.

use std::{
    borrow::Cow,
    net::IpAddr,
    sync::{Arc, OnceLock},
    time::Duration,
};

use foldhash::HashMap;
use parking_lot::Mutex;
use tidegate_engine::{
    engine::{
        AlertDeliveryResult, AlertSubject, CaptchaResult, Decision, IncidentAlert, LimitAlert, LimitStatus, Observer,
    },
    limit::Money,
    llm::{PerTokenKind, TokenKind},
    log_throttle::LogThrottle,
    policy::{IncidentKind, Policy, Rule},
    request::{AttributeId, NormalizedValue, Request},
};

use super::{
    ActivityRecorder, Tracer,
    activity::PolicyActivity,
    budget_gauges::BudgetGauges,
    buffered_histogram::BufferedHistogram,
    proxy_address::SharedProxyAddressDetector,
    verdict_counts::{VerdictCounts, VerdictLabel},
    zero_on_drop_gauge::ZeroOnDropGauge,
};

/// A warning about a configuration mistake is repeated at this interval.
const WARNING_REPEAT_INTERVAL: Duration = Duration::from_mins(10);

pub struct TelemetryObserver {
    counts: VerdictCounts,
    activity: PolicyActivity,
    decision_duration: BufferedHistogram,
    /// Each rule has its own log throttle, and the last throttle is for decisions that no rule made.
    rule_log_throttles: Box<[LogThrottle]>,
    proxy_address_detector: SharedProxyAddressDetector,
    proxy_address_log_throttle: LogThrottle,
    missing_body_log_throttle: LogThrottle,
    missing_outcomes_log_throttle: LogThrottle,
    short_ticket_ttl_log_throttle: LogThrottle,
    missing_usage_log_throttle: LogThrottle,
    webhook_failure_log_throttle: LogThrottle,
    undelivered_alerts: OnceLock<ZeroOnDropGauge>,
    open_incidents: [OnceLock<ZeroOnDropGauge>; IncidentKind::ALL.len()],
    /// Maps a rule's name to a gauge that warns that no request has had the attributes which the rule counts by.
    missing_rule_key_gauges: Mutex<HashMap<String, ZeroOnDropGauge>>,
    /// Holds the gauges of each spending budget, indexed by the prefix of the budget's storage keys.
    budget_gauges_by_counter_prefix: HashMap<Box<str>, BudgetGauges>,
    tracer: Option<Arc<Tracer>>,
}

impl TelemetryObserver {
    pub fn new(policy: &Policy, activity: Arc<ActivityRecorder>, tracer: Option<Arc<Tracer>>) -> Self {
        let budgets = policy.rules.iter().flat_map(|rule| {
            let budgets = rule.limits.iter().filter(|limit| limit.is_budget());
            budgets.map(move |limit| {
                (limit.counter_prefix.as_str().into(), BudgetGauges::new(&policy.domain, rule, limit))
            })
        });
        Self {
            counts: VerdictCounts::new(policy),
            activity: PolicyActivity::new(policy, activity),
            decision_duration: BufferedHistogram::new(metrics::histogram!("tidegate_decision_duration_seconds")),
            rule_log_throttles: (0..=policy.rules.len())
                .map(|_| LogThrottle::new(10, Duration::from_secs(10)))
                .collect(),
            proxy_address_detector: SharedProxyAddressDetector::default(),
            proxy_address_log_throttle: LogThrottle::new(1, WARNING_REPEAT_INTERVAL),
            missing_body_log_throttle: LogThrottle::new(1, WARNING_REPEAT_INTERVAL),
            missing_outcomes_log_throttle: LogThrottle::new(1, WARNING_REPEAT_INTERVAL),
            short_ticket_ttl_log_throttle: LogThrottle::new(1, WARNING_REPEAT_INTERVAL),
            missing_usage_log_throttle: LogThrottle::new(1, WARNING_REPEAT_INTERVAL),
            webhook_failure_log_throttle: LogThrottle::new(10, WARNING_REPEAT_INTERVAL),
            undelivered_alerts: OnceLock::new(),
            open_incidents: Default::default(),
            missing_rule_key_gauges: Mutex::default(),
            budget_gauges_by_counter_prefix: budgets.collect(),
            tracer,
        }
    }

    fn count_and_log_rule_verdict<'r>(
        &self,
        policy: &Policy,
        request: &Request<'_>,
        rule: Option<usize>,
        label: VerdictLabel,
        reason: impl FnOnce() -> Cow<'r, str>,
    ) {
        self.counts.count_rule_verdict(rule, label);
        if matches!(label, VerdictLabel::Tag | VerdictLabel::ShadowLimitExceeded) {
            self.activity.record_extra_verdict(rule, label);
        }
        let (log, rule) =
            (&self.rule_log_throttles[rule.unwrap_or(policy.rules.len())], rule.map(|index| &policy.rules[index]));
        let (domain, name, verdict) = (policy.domain.as_str(), rule.map_or("", |rule| &rule.name), label.name());
        let request_id = NormalizedValue::Text(request.id.into());
        let key = || policy.describe_key(rule, request);
        if label == VerdictLabel::Allow {
            tracing::debug!(domain, rule = name, verdict, key = key(), %request_id, "allowed");
        } else if let Some(suppressed) = log.should_log() {
            let event = match label {
                VerdictLabel::ShadowLimitExceeded => "would refuse",
                VerdictLabel::Tag => "tagged",
                _ => "refused",
            };
            tracing::info!(domain, rule = name, verdict, reason = &*reason(), key = key(), %request_id, suppressed, "{event}");
        }
    }
}

/// Counts a refusal by a limit that has a table. Only the plans that the policy lists become labels.
fn count_refusal_by_plan(decision: &Decision<'_>) {
    let refuses_by_plan = |status: &&LimitStatus<'_>| {
        status.limit.plan_attribute().is_some()
            && !status.limit.is_shadow_mode
            && status.is_exceeded()
            && status.verdict() == decision.verdict()
    };
    if let Some(LimitStatus { rule, effective, .. }) = decision.limit_statuses.iter().find(refuses_by_plan) {
        let plan = effective.plan_name().unwrap_or("default");
        let labels = [("domain", &*decision.policy.domain), ("rule", &rule.name), ("plan", plan)];
        metrics::counter!("tidegate_plan_refusals_total", &labels.map(|(name, value)| (name, value.to_owned())))
            .increment(1);
    }
}

impl Observer for TelemetryObserver {
    fn on_decision(&self, policy: &Policy, request: &Request<'_>, decision: Option<&Decision<'_>>, duration: Duration) {
        self.decision_duration.record(duration);
        let label = decision.map_or(VerdictLabel::Error, |decision| VerdictLabel::from_verdict(decision.verdict()));
        self.counts.count_request(label);
        self.activity.record_request(request, decision, label);
        if let Some(tracer) = &self.tracer {
            let rule = decision.and_then(Decision::refusing_rule_name).unwrap_or_default();
            let attributes =
                [("tidegate.domain", &*policy.domain), ("tidegate.verdict", label.name()), ("tidegate.rule", rule)];
            tracer.record_span(request.traceparent, duration, decision.is_none(), &attributes);
        }
        let Some(decision) = decision else {
            return;
        };

        let report =
            |rule, label, reason: &str| self.count_and_log_rule_verdict(policy, request, rule, label, || reason.into());
        match &decision.refusal {
            Some(refusal) if !refusal.is_caused_by_limit => {
                return report(refusal.rule.map(|(index, _)| index), label, &refusal.message);
            }
            None if decision.limit_statuses.is_empty() => return report(None, label, ""),
            _ => {}
        }
        if decision.refusal.is_some() {
            count_refusal_by_plan(decision);
        }
        for limit_statuses in decision.limit_statuses.chunk_by(|one, next| one.rule_index == next.rule_index) {
            let labelled_statuses = limit_statuses
                .iter()
                .rev()
                .map(|limit_status| (VerdictLabel::from_limit_status(limit_status), limit_status));
            // If the request was refused, a rule that would have allowed it is not counted, because it decided nothing.
            if let Some((label, limit_status)) = labelled_statuses.max_by_key(|&(label, _)| label)
                && (decision.refusal.is_none() || !matches!(label, VerdictLabel::Allow | VerdictLabel::Tag))
            {
                self.count_and_log_rule_verdict(policy, request, Some(limit_status.rule_index), label, || {
                    limit_status.effective.label()
                });
            }
        }
    }

    fn on_flush(&self) {
        self.counts.flush_to_metrics();
        self.decision_duration.flush_to_metrics();
        self.budget_gauges_by_counter_prefix.values().for_each(BudgetGauges::flush_to_metrics);
    }

    fn on_client_address_used(&self, policy: &Policy, address: IpAddr) {
        if let Some(address) = self.proxy_address_detector.observe(address)
            && self.proxy_address_log_throttle.should_log().is_some()
        {
            tracing::warn!(
                domain = policy.domain,
                %address,
                "nearly all requests come from one private address; if it is a proxy, \
                 `client_ip.trusted_proxies` is probably missing and all clients share its limits"
            );
        }
    }

    fn on_body_missing(&self, policy: &Policy, attribute: AttributeId) {
        metrics::counter!("tidegate_missed_bodies_total", "domain" => policy.domain.clone()).increment(1);
        if self.missing_body_log_throttle.should_log().is_some() {
            tracing::warn!(
                domain = policy.domain,
                attribute = policy.schema[attribute].name,
                "a rule reads the body, but this frontend carries none, so the attribute counts as missing; \
                 use ext_authz with `with_request_body`, NGINX's /v1/gate, or Traefik's `forwardBody`"
            );
        }
    }

    fn on_captcha_result(&self, policy: &Policy, captcha_result: CaptchaResult) {
        let result = match captcha_result {
            CaptchaResult::Solved => "solved",
            CaptchaResult::Failed => "failed",
            CaptchaResult::Unavailable => "unavailable",
            CaptchaResult::Skipped => "withheld",
        };
        metrics::counter!("tidegate_captchas_total", "domain" => policy.domain.clone(), "result" => result)
            .increment(1);
    }

    fn on_hold_started(&self, delay: Duration) {
        metrics::gauge!("tidegate_held_requests").increment(1);
        metrics::histogram!("tidegate_hold_seconds").record(delay);
    }

    fn on_hold_ended(&self, hung_up: bool) {
        metrics::gauge!("tidegate_held_requests").decrement(1);
        if hung_up {
            metrics::counter!("tidegate_hang_ups_total").increment(1);
        }
    }

    fn on_hold_limit_reached(&self) {
        static LOG: LogThrottle = LogThrottle::every_ten_seconds();
        if let Some(suppressed) = LOG.should_log() {
            tracing::warn!(suppressed, "--max-held is reached, so requests that would have to wait are refused");
        }
    }

    fn on_model_call_settled(&self, policy: &Policy, model: Option<&str>, tokens: PerTokenKind, cost: Option<Money>) {
        let labels = [("domain", policy.domain.clone()), ("model", model.unwrap_or("other").into())];
        for kind in TokenKind::ALL {
            let labels = [&labels[..], &[("kind", kind.name().into())]].concat();
            metrics::counter!("tidegate_llm_tokens_total", &labels).increment(tokens[kind]);
        }
        if let Some(Money(millionths)) = cost {
            metrics::counter!("tidegate_llm_spend_total", &labels).increment(millionths);
        }
    }

    fn on_usage_missing(&self, policy: &Policy, name: &str) {
        metrics::counter!("tidegate_missed_usage_total", "domain" => policy.domain.clone()).increment(1);
        if self.missing_usage_log_throttle.should_log().is_some() {
            tracing::warn!(
                domain = policy.domain,
                usage = name,
                "an outcome lacks the usage that a limit reads, so its estimate stands; have the proxy log it"
            );
        }
    }

    fn on_budget_reading(&self, limit_status: &LimitStatus<'_>) {
        if let (Some(gauges), Some(reading)) =
            (self.budget_gauges_by_counter_prefix.get(limit_status.limit.counter_prefix.as_str()), limit_status.reading)
            // The spend is compared with one ceiling, so a key that has another would raise a false alarm.
            && !limit_status.effective.has_own_numbers()
        {
            gauges.record(reading, limit_status.effective.amount());
        }
    }

    fn on_alert_raised(&self, policy: &Policy, alert: &LimitAlert) {
        let LimitAlert { rule_name: rule, limit_label: limit, masked_key: key, level, is_shadow_mode: shadow, .. } =
            alert;
        let (domain, plan) = (&policy.domain, alert.plan.as_deref());
        let labels = [("domain", domain.clone()), ("rule", rule.clone()), ("level", level.to_string())];
        let is_budget = alert.subject == AlertSubject::Budget;
        let name = if is_budget { "tidegate_budget_alerts_total" } else { "tidegate_quota_alerts_total" };
        metrics::counter!(name, &labels).increment(1);
        let [used, remaining, ceiling] =
            [alert.used, alert.remaining(), alert.ceiling].map(|amount| alert.format_amount(amount));
        // The level is logged as `reached`, because JSON logs already have a `level` field.
        match alert.subject {
            AlertSubject::Budget => {
                tracing::warn!(domain, rule, limit, key, plan, reached = %level, spent = %used, %ceiling, shadow, "budget alert");
            }
            AlertSubject::Quota => {
                tracing::warn!(domain, rule, limit, key, plan, reached = %level, %used, %ceiling, shadow, "quota alert");
            }
            AlertSubject::Balance => {
                tracing::warn!(domain, rule, key, plan, reached = %level, %remaining, %ceiling, shadow, "balance alert");
            }
        }
    }

    fn on_incident_alert(&self, policy: &Policy, alert: &IncidentAlert) {
        let (domain, kind, subject, text) = (&policy.domain, alert.kind.name(), &alert.subject, &alert.text);
        if alert.ended_at.is_some() {
            tracing::info!(domain, kind, subject, text, "incident over");
        } else {
            tracing::warn!(domain, kind, subject, text, "incident");
        }
    }

    fn on_open_incident_count(&self, policy: &Policy, kind: IncidentKind, count: usize) {
        let gauge = self.open_incidents[kind as usize].get_or_init(|| {
            let labels = [("domain", policy.domain.clone()), ("kind", kind.name().into())];
            ZeroOnDropGauge(metrics::gauge!("tidegate_open_incidents", &labels))
        });
        gauge.0.set(u32::try_from(count).unwrap_or(u32::MAX));
    }

    fn on_alert_delivery_attempt(&self, policy: &Policy, id: &str, result: AlertDeliveryResult<'_>) {
        let domain = &policy.domain;
        let result = match result {
            AlertDeliveryResult::Delivered => "delivered",
            AlertDeliveryResult::Failed { attempt, error } => {
                if let Some(suppressed) = self.webhook_failure_log_throttle.should_log() {
                    tracing::warn!(
                        domain,
                        id,
                        attempt,
                        error,
                        suppressed,
                        "the webhook did not take an alert; trying again"
                    );
                }
                "failed"
            }
            AlertDeliveryResult::Lost { reason } => {
                tracing::error!(domain, id, error = reason, "an alert did not reach the webhook");
                "lost"
            }
        };
        metrics::counter!("tidegate_webhooks_total", "result" => result).increment(1);
    }

    fn on_undelivered_alert_count(&self, policy: &Policy, count: usize) {
        let new = || ZeroOnDropGauge(metrics::gauge!("tidegate_undelivered_alerts", "domain" => policy.domain.clone()));
        self.undelivered_alerts.get_or_init(new).0.set(u32::try_from(count).unwrap_or(u32::MAX));
    }

    fn on_rule_key_missing(&self, policy: &Policy, rule: &Rule, choices: &[AttributeId]) {
        let report = || {
            tracing::warn!(
                domain = policy.domain,
                rule = rule.name,
                key = policy.schema.describe_alternatives(choices),
                "this rule's key never arrives: requests match the rule, but none has had the key, so it counts \
                 nothing; check the attribute's spelling, and that the proxy sends it"
            );
            let labels = [("domain", policy.domain.clone()), ("rule", rule.name.clone())];
            ZeroOnDropGauge(metrics::gauge!("tidegate_rule_key_missing", &labels))
        };
        self.missing_rule_key_gauges.lock().entry(rule.name.clone()).or_insert_with(report).0.set(1);
    }

    fn on_rule_key_seen(&self, policy: &Policy, rule: &Rule) {
        self.missing_rule_key_gauges.lock().remove(&rule.name);
        tracing::info!(domain = policy.domain, rule = rule.name, "this rule's key has arrived");
    }

    fn on_tickets_shortened(&self, policy: &Policy) {
        if self.short_ticket_ttl_log_throttle.should_log().is_some() {
            tracing::warn!(
                domain = policy.domain,
                "most tickets now expire after a minute, since no instance hears outcomes and they would fill the \
                 store; this ends with the next outcome"
            );
        }
    }

    fn on_outcome_arrival_checked(&self, policy: &Policy, arrive: bool) {
        metrics::gauge!("tidegate_outcomes_missing", "domain" => policy.domain.clone()).set(u8::from(!arrive));
        if !arrive && self.missing_outcomes_log_throttle.should_log().is_some() {
            tracing::warn!(
                domain = policy.domain,
                "tickets are issued but no outcome arrives, so slots only expire and no charge is settled; \
                 set up Envoy's access log or stream-done call, NGINX's syslog, or /v1/report"
            );
        }
    }
}
