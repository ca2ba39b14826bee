//! The HTTP client for outside services, and the deliveries that are under way.

use std::{
    error::Error,
    sync::{Arc, OnceLock},
    time::Duration,
};

use reqwest::{Client, RequestBuilder, StatusCode, redirect};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::traces::Tracer;
use crate::policy::{Position, Problem};

/// Bounds the memory that a dead webhook can hold.
const MAX_DELIVERIES: u32 = 1024;

const MAX_ANSWER_BYTES: usize = 64 << 10;

pub struct Web {
    /// Made when a policy first needs it, since loading the root certificates costs time and memory.
    client: OnceLock<Result<Client, String>>,
    deliveries: Arc<Semaphore>,
    pub(super) tracer: Option<Arc<Tracer>>,
}

impl Web {
    /// Traces are exported on the current runtime.
    pub fn new(otlp_endpoint: Option<&str>) -> Result<Self, Problem> {
        let mut web = Self {
            client: OnceLock::new(),
            deliveries: Arc::new(Semaphore::new(MAX_DELIVERIES as usize)),
            tracer: None,
        };
        if let Some(endpoint) = otlp_endpoint {
            web.tracer = Some(Tracer::start(endpoint, web.client()?).into());
        }
        Ok(web)
    }

    pub fn client(&self) -> Result<Client, Problem> {
        let client = self.client.get_or_init(|| {
            // A redirect would send a secret to an address that no policy names.
            let builder = Client::builder().redirect(redirect::Policy::none());
            builder.user_agent(concat!("tidegate/", env!("CARGO_PKG_VERSION"))).build().map_err(describe)
        });
        let problem =
            |cause| Problem::error(Position::START, format!("cannot set up HTTPS: {cause}"), "install CA certificates");
        client.clone().map_err(problem)
    }

    /// `None` when too many are under way.
    pub(super) fn begin_delivery(&self) -> Option<OwnedSemaphorePermit> {
        self.deliveries.clone().try_acquire_owned().ok()
    }

    pub async fn finish_deliveries(&self, patience: Duration) {
        if tokio::time::timeout(patience, self.deliveries.acquire_many(MAX_DELIVERIES)).await.is_err() {
            tracing::error!("stopping with alerts that the webhook has not taken; they are in this log");
        }
    }
}

/// The answer's status, and its body or the start of a long one.
pub async fn exchange(request: RequestBuilder) -> Result<(StatusCode, Vec<u8>), String> {
    let (mut response, mut body) = (request.send().await.map_err(describe)?, Vec::new());
    while body.len() < MAX_ANSWER_BYTES
        && let Some(chunk) = response.chunk().await.map_err(describe)?
    {
        body.extend_from_slice(&chunk);
    }
    Ok((response.status(), body))
}

/// An error and its causes, without the address, which may hold a secret.
pub fn describe(error: reqwest::Error) -> String {
    let error = error.without_url();
    let causes = std::iter::successors(Some(&error as &dyn Error), |&error| error.source());
    causes.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
