//! Posts alerts to a policy's webhook, and tries again until it takes them.

use std::{sync::Arc, time::Duration};

use http::{StatusCode, header};
use jiff::Timestamp;
use reqwest::Client;
use serde::Serialize;
use serde_json::value::RawValue;

use super::{Web, web};
use crate::{
    engine::{Alert, Level},
    limit::{Money, Time},
    policy::{self, Problem},
};

/// With pauses that double from the first, these span about a quarter of an hour.
const ATTEMPTS: u32 = 12;
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Webhook {
    url: Arc<str>,
    client: Client,
    web: Arc<Web>,
}

#[derive(Serialize)]
struct Payload<'a> {
    id: &'a str,
    /// The field that chat services show.
    text: String,
    domain: &'a str,
    rule: &'a str,
    limit: &'a str,
    key: &'a str,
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
        Ok(Self { url: webhook.url()?.into(), client: web.client()?, web: web.clone() })
    }

    /// Returns at once.
    pub fn send(&self, domain: &str, alert: &Alert) {
        let Some(under_way) = self.web.begin_delivery() else {
            return give_up(&alert.id, "too many deliveries are under way");
        };
        let (webhook, id, body) = (self.clone(), alert.id.clone(), payload(domain, alert));
        tokio::spawn(async move {
            match webhook.deliver(&id, body).await {
                Ok(()) => metrics::counter!("tidegate_webhooks_total", "result" => "delivered").increment(1),
                Err(error) => give_up(&id, &error),
            }
            drop(under_way);
        });
    }

    async fn deliver(&self, id: &str, body: String) -> Result<(), String> {
        let mut attempt = 1;
        loop {
            let request = self.client.post(&*self.url).header(header::CONTENT_TYPE, "application/json");
            let (error, may_pass) = match request.timeout(TIMEOUT).body(body.clone()).send().await {
                Ok(response) if response.status().is_success() => return Ok(()),
                Ok(response) => (format!("it answered {}", response.status()), is_passing(response.status())),
                Err(error) => (web::describe(error), true),
            };
            if !may_pass || attempt == ATTEMPTS {
                return Err(error);
            }
            if attempt == 1 {
                tracing::warn!(id, error, "the webhook did not take an alert; trying again");
            }
            tokio::time::sleep(FIRST_PAUSE * (1 << (attempt - 1))).await;
            attempt += 1;
        }
    }
}

fn is_passing(status: StatusCode) -> bool {
    status.is_server_error() || matches!(status, StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS)
}

fn give_up(id: &str, error: &str) {
    metrics::counter!("tidegate_webhooks_total", "result" => "lost").increment(1);
    tracing::error!(id, error, "an alert did not reach the webhook");
}

fn payload(domain: &str, alert: &Alert) -> String {
    let Alert { id, rule, limit, key, level, spent, ceiling, window, shadow } = alert;
    let number = |money: &Money| RawValue::from_string(money.to_string()).ok();
    let moment = |time: Time| Timestamp::from_second(time.unix_seconds().cast_signed()).unwrap_or_default().to_string();
    let (percent, reached) = match level {
        Level::Percent(percent) => (*percent, format!("{percent}% of")),
        Level::Ceiling => (100, "the ceiling of".into()),
    };
    // A key's values are a client's text, which a chat service would read as markup.
    let text = format!("Tidegate: {domain}/{rule} has reached {reached} its {limit}, with {spent} spent.");
    let payload = Payload {
        id,
        text,
        domain,
        rule,
        limit,
        key,
        level: level.to_string(),
        percent,
        spent: number(spent),
        ceiling: number(ceiling),
        window_start: moment(window.start),
        window_end: moment(window.end),
        shadow: *shadow,
    };
    serde_json::to_string(&payload).unwrap_or_default()
}
