//! Defines the JSON form of an alert.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tidegate_engine::engine::{AlertLevel, AlertSubject, IncidentAlert, LimitAlert};

/// Webhooks in the `json` format receive this payload. It is also stored until delivery, with `key` encrypted.
#[derive(Default, Serialize, Deserialize)]
pub struct AlertPayload {
    id: String,
    /// Chat services show this text as the message.
    pub text: String,
    domain: String,
    rule: String,
    limit: String,
    pub key: String,
    level: String,
    percent: u8,
    spent: Option<Box<RawValue>>,
    ceiling: Option<Box<RawValue>>,
    window_start: String,
    window_end: String,
    pub shadow: bool,
    /// Only the alerts of quotas and balances have this field.
    #[serde(skip_serializing_if = "Option::is_none")]
    remaining: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    plan: Option<String>,
    /// Only an incident's alerts have these three fields.
    #[serde(skip_serializing_if = "Option::is_none")]
    kind: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    subject: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    incident: Option<String>,
}

impl AlertPayload {
    pub fn new(domain: &str, alert: &LimitAlert) -> Self {
        let to_json_number = |amount| RawValue::from_string(alert.format_amount(amount)).ok();
        let percent = match alert.level {
            AlertLevel::Percent(percent) => percent,
            AlertLevel::Left(amount) => {
                let share = alert.ceiling.saturating_sub(amount).saturating_mul(100) / alert.ceiling.max(1);
                u8::try_from(share).unwrap_or(100)
            }
            AlertLevel::Ceiling => 100,
        };
        Self {
            id: alert.id.clone(),
            // The text omits the client's attribute values, because a chat service could read them as markup.
            text: format!("Tidegate: {domain}/{} {}.", alert.rule_name, describe_level(alert)),
            domain: domain.into(),
            rule: alert.rule_name.clone(),
            limit: alert.limit_label.clone(),
            key: alert.masked_key.clone(),
            level: alert.level.to_string(),
            percent,
            spent: to_json_number(alert.used),
            ceiling: to_json_number(alert.ceiling),
            window_start: format_time(alert.window.start.unix_seconds()),
            window_end: format_time(alert.window.end.unix_seconds()),
            shadow: alert.is_shadow_mode,
            remaining: to_json_number(alert.remaining()).filter(|_| alert.subject != AlertSubject::Budget),
            plan: alert.plan.clone(),
            ..Self::default()
        }
    }

    pub fn is_about_budget(&self) -> bool {
        self.limit.starts_with("budget")
    }

    pub fn for_incident(domain: &str, alert: &IncidentAlert) -> Self {
        Self {
            id: alert.dedup_key(domain).name().into(),
            text: format!("Tidegate: {}", alert.text),
            window_start: format_time(alert.started_at),
            kind: Some(alert.kind.name().into()),
            subject: Some(alert.subject.clone()),
            incident: Some(alert.incident_id(domain)),
            ..Self::without_budget(domain, alert.status(), format_time(alert.ended_at.unwrap_or(alert.started_at)))
        }
    }

    pub fn for_test_alert(domain: &str, now: Timestamp) -> Self {
        Self {
            id: format!("{domain}:test.{}", now.as_millisecond()),
            text: format!("Tidegate: this is a test of the alerts for {domain}."),
            ..Self::without_budget(domain, "test", format!("{now:.0}"))
        }
    }

    /// Returns a payload with all the fields of a budget alert. Receivers may require them, and so does an instance of
    /// an earlier version that takes the alert from the outbox.
    fn without_budget(domain: &str, level: &str, time: String) -> Self {
        let zero = RawValue::from_string("0".into()).ok();
        Self {
            domain: domain.into(),
            level: level.into(),
            spent: zero.clone(),
            ceiling: zero,
            window_start: time.clone(),
            window_end: time,
            ..Self::default()
        }
    }
}

fn describe_level(alert: &LimitAlert) -> String {
    let [used, remaining, ceiling] =
        [alert.used, alert.remaining(), alert.ceiling].map(|amount| alert.format_amount(amount));
    let limit = &alert.limit_label;
    let plan = alert.plan.as_ref().map(|plan| format!(" on the {plan} plan")).unwrap_or_default();
    match (alert.subject, alert.level) {
        (AlertSubject::Balance, AlertLevel::Ceiling) => {
            format!("has run out of credit, with {remaining} of {ceiling} left")
        }
        (AlertSubject::Balance, _) => format!("is low on credit, with {remaining} of {ceiling} left"),
        (AlertSubject::Budget, AlertLevel::Ceiling) => {
            format!("has reached the ceiling of its {limit}{plan}, with {used} spent")
        }
        (AlertSubject::Budget, level) => format!("has reached {level} of its {limit}{plan}, with {used} spent"),
        (AlertSubject::Quota, AlertLevel::Ceiling) => {
            format!("has reached its limit{plan} ({limit}), with {used} used")
        }
        (AlertSubject::Quota, level) => format!("has reached {level} of its limit{plan} ({limit}), with {used} used"),
    }
}

fn format_time(unix_seconds: u64) -> String {
    Timestamp::from_second(unix_seconds.cast_signed()).unwrap_or_default().to_string()
}
