//! Builds the admin port's routes: metrics and probes, which need no token, and the admin API with its console.

use std::sync::Arc;

use axum::{Router, routing::any};
use http::StatusCode;
use metrics_exporter_prometheus::PrometheusHandle;
use tidegate_engine::store::{CounterPlacement, ScanCursor, StoreFuture};

use super::{health::ReadinessReporter, management_server::metrics_response, tree_routes::tree_router};
use crate::{
    admin::{self, AdminService, OtpAdmin, WrongGuessCount, api::OtpDeadLetterRow},
    compat::{DescriptorService, DescriptorServiceState, PrometheusRenderer},
    otp::{SmsQueueConsumers, WrongGuesses},
};

pub fn admin_port_router(
    admin: AdminService,
    metrics: PrometheusHandle,
    descriptors: Arc<DescriptorServiceState>,
    health: Arc<ReadinessReporter>,
) -> Router {
    let trees = DescriptorService {
        engine: admin.engine.clone(),
        state: descriptors.clone(),
        per_second_counter_placement: CounterPlacement::Home,
        activity: None,
    };
    let trees = tree_router(trees, admin.access_control);
    let (domains, activity) = (admin.engine.domains.clone(), admin.fleet.local_activity());
    let render_metrics = move || {
        let has_descriptor_trees = descriptors.config().is_some_and(|config| config.domain_count() > 0);
        domains.flush_observers();
        activity.flush_to_metrics();
        let mut text = metrics.render();
        text.extend(has_descriptor_trees.then(|| PrometheusRenderer::default().render(&descriptors.stats)));
        text
    };
    // Readiness ignores store outages, which would otherwise take every instance out of service at once.
    let readiness = move || async move {
        if health.is_ready() { (StatusCode::OK, "ok\n") } else { (StatusCode::SERVICE_UNAVAILABLE, "stopping\n") }
    };
    admin::admin_router(Arc::new(admin))
        .merge(trees)
        .route("/metrics", any(move || metrics_response(render_metrics)))
        .route("/healthz", any("ok\n"))
        .route("/readyz", any(readiness))
}

impl OtpAdmin for SmsQueueConsumers {
    fn dead_letters<'a>(&'a self, domain: &'a str) -> StoreFuture<'a, Vec<OtpDeadLetterRow>> {
        Box::pin(async move {
            let rows = self.service().dead_letters(domain).await?.into_iter().map(|letter| OtpDeadLetterRow {
                at: letter.at,
                id: letter.id,
                domain: letter.domain,
                purpose: letter.purpose,
                masked_number: letter.to,
                state: letter.state.state,
                provider: letter.state.provider,
                error: letter.state.error,
            });
            Ok(rows.collect())
        })
    }

    fn wrong_guesses<'a>(
        &'a self,
        domain: &'a str,
        purpose: &'a str,
        number: &'a str,
        should_clear: bool,
    ) -> StoreFuture<'a, WrongGuessCount> {
        Box::pin(async move { Ok(self.service().wrong_guesses(domain, purpose, number, should_clear).await?.into()) })
    }

    fn find_wrong_guesses(
        &self,
        min_count: u64,
        from: ScanCursor,
    ) -> StoreFuture<'_, (Vec<WrongGuessCount>, Option<ScanCursor>)> {
        Box::pin(async move {
            let (found, next) = self.service().store.find_wrong_guesses(min_count, from).await?;
            Ok((found.into_iter().map(Into::into).collect(), next))
        })
    }

    fn clear_wrong_guesses<'a>(&'a self, recipient_id: &'a str) -> StoreFuture<'a, bool> {
        Box::pin(async move {
            let Ok(recipient_id) = recipient_id.parse() else {
                return Ok(false);
            };
            Ok(self.service().store.wrong_guesses(recipient_id, true).await?.count > 0)
        })
    }
}

impl From<WrongGuesses> for WrongGuessCount {
    fn from(WrongGuesses { recipient_id, count, expires_in }: WrongGuesses) -> Self {
        Self { recipient_id: recipient_id.to_string(), count, expires_in }
    }
}
