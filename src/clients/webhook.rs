//! Posts alerts to a policy's webhooks.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use reqwest::{Client, Url};
use tidegate_engine::{
    engine::{AlertSink, IncidentAlert, LimitAlert, SendAlertFuture},
    policy::{self, AlertFormat, AlertWebhook, Diagnostic, EnvVariable, SourcePosition},
};
use tokio::sync::Semaphore;

use super::{HttpClient, alert_payload::AlertPayload, chat, http_client};

/// An alert shows this text in place of the client's attribute values if they could not be encrypted or decrypted.
const UNREADABLE_ALERT_KEY_PLACEHOLDER: &str = "?";
/// This limit bounds the connections that an unresponsive webhook can keep open.
const MAX_CONCURRENT_WEBHOOK_POSTS: usize = 1024;
/// A part of a webhook's URL that is shorter than this is assumed to be an ordinary word, and is not redacted.
const MIN_REDACTED_URL_PART_BYTES: usize = 8;
const TEST_ALERT_TIMEOUT: Duration = Duration::from_secs(10);

pub struct WebhookClient {
    /// Logs identify the webhook by this label, because its URL is a credential.
    label: String,
    url_fingerprint: String,
    url: Url,
    format: AlertFormat,
    signing_secret: Option<String>,
    post_permits: Semaphore,
    client: Client,
    http_client: Arc<HttpClient>,
    next_webhook: Option<Box<Self>>,
}

/// Posts one test alert, with no retry. `index` is the webhook's position in its policy. Returns the webhook's label
/// and the result.
pub async fn send_test_alert(
    domain: &str,
    index: usize,
    settings: &AlertWebhook,
    http_client: &Arc<HttpClient>,
) -> (String, Result<(), String>) {
    match WebhookClient::new(index, settings, http_client) {
        Ok(webhook) => {
            let result =
                webhook.post(&AlertPayload::for_test_alert(domain, Timestamp::now()), TEST_ALERT_TIMEOUT).await;
            (webhook.label, result)
        }
        Err(diagnostic) => (webhook_label(index, settings, settings.format), Err(diagnostic.message)),
    }
}

fn webhook_label(index: usize, settings: &AlertWebhook, format: Option<AlertFormat>) -> String {
    let format = format.map(|format| format!(" ({})", format.name())).unwrap_or_default();
    match &settings.address {
        policy::WebhookAddress::Variable(variable) => format!("webhook {}{format}", variable.name),
        policy::WebhookAddress::Url(_) => format!("webhook {}{format}", index + 1),
    }
}

impl WebhookClient {
    /// Builds a linked list of clients in the policy's order and returns its head, or `None` if there are no webhooks.
    pub fn build_linked_list(
        webhooks: &[AlertWebhook],
        http_client: &Arc<HttpClient>,
    ) -> Result<Option<Self>, Diagnostic> {
        webhooks.iter().enumerate().try_rfold(None, |next: Option<Self>, (index, settings)| {
            Ok(Some(Self { next_webhook: next.map(Box::new), ..Self::new(index, settings, http_client)? }))
        })
    }

    fn new(index: usize, settings: &AlertWebhook, http_client: &Arc<HttpClient>) -> Result<Self, Diagnostic> {
        let url = settings.address.resolve_url()?;
        let format = settings.format_for_url(&url)?;
        let label = webhook_label(index, settings, Some(format));
        let invalid_url_error =
            |error| Diagnostic::error(SourcePosition::START, format!("{label} is unusable: {error}"), "correct it");
        Ok(Self {
            url_fingerprint: http_client.alert_cipher.webhook_fingerprint(&url),
            url: Url::parse(&url).map_err(invalid_url_error)?,
            label,
            format,
            signing_secret: settings.signing_secret.as_ref().map(EnvVariable::read).transpose()?,
            post_permits: Semaphore::new(MAX_CONCURRENT_WEBHOOK_POSTS),
            client: http_client.client()?,
            http_client: http_client.clone(),
            next_webhook: None,
        })
    }

    fn decode_stored_alert(&self, stored: &str) -> Result<AlertPayload, String> {
        let mut payload: AlertPayload =
            serde_json::from_str(stored).map_err(|error| format!("the stored alert cannot be read: {error}"))?;
        if !payload.key.is_empty() {
            payload.key = self
                .http_client
                .alert_cipher
                .decrypt(&payload.key)
                .unwrap_or_else(|| UNREADABLE_ALERT_KEY_PLACEHOLDER.into());
        }
        Ok(payload)
    }

    async fn post(&self, payload: &AlertPayload, timeout: Duration) -> Result<(), String> {
        let _permit = self.post_permits.try_acquire().map_err(|_| "too many tries are waiting for its answer")?;
        let (url, body) = chat::build_webhook_request(
            self.format,
            &self.url,
            self.signing_secret.as_deref(),
            payload,
            Timestamp::now(),
        );
        let request = self.client.post(url).header(http::header::CONTENT_TYPE, "application/json");
        let request = request.timeout(timeout).body(body);
        let (status, delivery_error) = if self.format == AlertFormat::Json {
            (request.send().await.map_err(http_client::describe_error)?.status(), None)
        } else {
            let (status, body) = http_client::fetch(request).await.map_err(http_client::describe_error)?;
            (status, chat::find_delivery_error(self.format, &body))
        };
        match delivery_error {
            Some(reason) => {
                Err(format!("it answered {status}: {}", http_client::excerpt_for_log(&self.redact_secrets(reason))))
            }
            None if status.is_success() => Ok(()),
            None => Err(format!("it answered {status}")),
        }
    }

    /// Removes secrets from a webhook's error text, which may repeat the credential in the URL's path or query.
    fn redact_secrets(&self, reason: String) -> String {
        let parts = [self.url.path(), self.url.query().unwrap_or_default()];
        let tokens = parts.iter().flat_map(|part| part.split(['/', '&', '=']));
        let tokens = tokens.filter(|token| token.len() >= MIN_REDACTED_URL_PART_BYTES);
        let secrets = tokens.chain(self.url.password()).chain(self.signing_secret.as_deref());
        secrets.fold(reason, |reason, secret| reason.replace(secret, "***"))
    }
}

impl AlertSink for WebhookClient {
    fn encode(&self, domain: &str, alert: &LimitAlert) -> String {
        let mut payload = AlertPayload::new(domain, alert);
        if !payload.key.is_empty() {
            payload.key = self
                .http_client
                .alert_cipher
                .encrypt(&payload.key)
                .unwrap_or_else(|| UNREADABLE_ALERT_KEY_PLACEHOLDER.into());
        }
        serde_json::to_string(&payload).unwrap_or_default()
    }

    fn encode_incident(&self, domain: &str, alert: &IncidentAlert) -> String {
        serde_json::to_string(&AlertPayload::for_incident(domain, alert)).unwrap_or_default()
    }

    fn send<'a>(&'a self, body: &'a str, timeout: Duration) -> SendAlertFuture<'a> {
        Box::pin(async move { self.post(&self.decode_stored_alert(body)?, timeout).await })
    }

    fn id(&self) -> &str {
        &self.url_fingerprint
    }

    fn label(&self) -> &str {
        &self.label
    }

    fn max_attempts_per_minute(&self, body: &str) -> Option<u64> {
        let has_key = serde_json::from_str(body).is_ok_and(|payload: AlertPayload| !payload.key.is_empty());
        chat::max_alerts_per_minute(self.format, has_key)
    }

    fn next_sink(&self) -> Option<&dyn AlertSink> {
        self.next_webhook.as_deref().map(|next| next as _)
    }
}
