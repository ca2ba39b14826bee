//! Words an alert as JSON, and posts it to a policy's webhook.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use reqwest::Client;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{Web, web};
use crate::{
    engine::{Alert, AlertSink, Level, Sending},
    limit::{Money, Time},
    policy::{self, Problem},
};

/// Stands for a key that was encrypted under a secret which this instance lacks.
const UNREADABLE_KEY: &str = "?";

pub struct Webhook {
    url: String,
    client: Client,
    web: Arc<Web>,
}

/// It is also a stored format, in which `key` is encrypted.
#[derive(Serialize, Deserialize)]
struct Payload {
    id: String,
    /// The field that chat services show.
    text: String,
    domain: String,
    rule: String,
    limit: String,
    key: String,
    level: String,
    percent: u8,
    spent: Option<Box<RawValue>>,
    ceiling: Option<Box<RawValue>>,
    window_start: String,
    window_end: String,
    shadow: bool,
}

impl Webhook {
    pub fn new(webhook: &policy::Webhook, web: &Arc<Web>) -> Result<Self, Problem> {
        Ok(Self { url: webhook.url()?, client: web.client()?, web: web.clone() })
    }

    fn decode(&self, stored: &str) -> serde_json::Result<String> {
        let mut payload: Payload = serde_json::from_str(stored)?;
        if !payload.key.is_empty() {
            payload.key = self.web.cipher.decrypt(&payload.key).unwrap_or_else(|| UNREADABLE_KEY.into());
        }
        serde_json::to_string(&payload)
    }
}

impl AlertSink for Webhook {
    fn encode(&self, domain: &str, alert: &Alert) -> String {
        let mut payload = Payload::new(domain, alert.clone());
        if !payload.key.is_empty() {
            payload.key = self.web.cipher.encrypt(&payload.key).unwrap_or_else(|| UNREADABLE_KEY.into());
        }
        serde_json::to_string(&payload).unwrap_or_default()
    }

    fn send<'a>(&'a self, body: &'a str, timeout: Duration) -> Sending<'a> {
        Box::pin(async move {
            let body = self.decode(body).map_err(|error| format!("the stored alert cannot be read: {error}"))?;
            let request = self.client.post(&self.url).header(http::header::CONTENT_TYPE, "application/json");
            let status = request.timeout(timeout).body(body).send().await.map_err(web::describe)?.status();
            if status.is_success() { Ok(()) } else { Err(format!("it answered {status}")) }
        })
    }
}

impl Payload {
    fn new(domain: &str, alert: Alert) -> Self {
        let Alert { id, rule, limit, key, level, spent, ceiling, window, shadow } = alert;
        let number = |money: Money| RawValue::from_string(money.to_string()).ok();
        let moment =
            |time: Time| Timestamp::from_second(time.unix_seconds().cast_signed()).unwrap_or_default().to_string();
        let (percent, reached) = match level {
            Level::Percent(percent) => (percent, format!("{percent}% of")),
            Level::Ceiling => (100, "the ceiling of".into()),
        };
        Self {
            id,
            // A key's values are a client's text, which a chat service would read as markup.
            text: format!("Tidegate: {domain}/{rule} has reached {reached} its {limit}, with {spent} spent."),
            domain: domain.into(),
            rule,
            limit,
            key,
            level: level.to_string(),
            percent,
            spent: number(spent),
            ceiling: number(ceiling),
            window_start: moment(window.start),
            window_end: moment(window.end),
            shadow,
        }
    }
}
