//! Installs the Prometheus recorder, and gives each metric its help text.

use std::time::Duration;

use metrics::{describe_counter, describe_gauge, describe_histogram};
pub use metrics_exporter_prometheus::BuildError as MetricsError;
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};

const LATENCY_BUCKETS_SECONDS: &[f64] =
    &[0.000_05, 0.000_1, 0.000_25, 0.000_5, 0.001, 0.002_5, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 1.0];
const LONG_LATENCY_BUCKETS_SECONDS: &[f64] = &[0.01, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0];
const BATCH_SIZE_BUCKETS: &[f64] = &[1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 128.0, 256.0, 512.0];

/// Histogram samples are folded into their buckets this often, so that the pending samples use little memory.
const HISTOGRAM_UPKEEP_INTERVAL: Duration = Duration::from_millis(250);

/// Installs the global metrics recorder, and starts its maintenance task on the current runtime.
pub fn install_metrics() -> Result<PrometheusHandle, MetricsError> {
    let handle = PrometheusBuilder::new()
        .set_buckets(LATENCY_BUCKETS_SECONDS)?
        .set_buckets_for_metric(Matcher::Suffix("batch_size".into()), BATCH_SIZE_BUCKETS)?
        .set_buckets_for_metric(Matcher::Suffix("hold_seconds".into()), LONG_LATENCY_BUCKETS_SECONDS)?
        .set_buckets_for_metric(Matcher::Suffix("provider_duration_seconds".into()), LONG_LATENCY_BUCKETS_SECONDS)?
        .install_recorder()?;
    let maintenance_handle = handle.clone();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(HISTOGRAM_UPKEEP_INTERVAL).await;
            maintenance_handle.run_upkeep();
        }
    });

    describe_counter!("tidegate_requests_total", "Requests by domain and final verdict.");
    describe_counter!("tidegate_decisions_total", "What each rule that applied said of a request.");
    describe_counter!("tidegate_shadow_refusals_total", "Requests that a rule's shadow limits would have refused.");
    describe_gauge!(
        "tidegate_shadow_clients",
        "Clients that a rule's shadow limits would have refused in five minutes."
    );
    describe_histogram!("tidegate_decision_duration_seconds", "Time to decide, the store included.");
    describe_counter!("tidegate_unknown_domain_total", "Requests for a domain that is not loaded, by door.");
    describe_histogram!("tidegate_store_duration_seconds", "Time for one call to Redis.");
    describe_histogram!("tidegate_store_batch_size", "Decisions in one call to Redis.");
    describe_gauge!("tidegate_store_up", "Whether every Redis primary is serving.");
    describe_counter!("tidegate_expired_calls_total", "gRPC calls dropped because their deadline had passed.");
    describe_counter!("tidegate_idle_connections_closed_total", "Idle connections closed to make room.");
    describe_counter!("tidegate_store_errors_total", "Decisions that fell back on on_store_error, by cause.");
    describe_gauge!("tidegate_instances", "How many instances share a limit while this store is down.");
    describe_gauge!("tidegate_overrides", "Overrides of single keys that are in force.");
    describe_counter!("tidegate_credits_total", "Credits to balances that this instance was asked for, by result.");
    describe_counter!("tidegate_budgets_restored_total", "Budget counters that Redis had lost, and got back.");
    describe_counter!("tidegate_discarded_bodies_total", "Request bodies discarded because their memory was full.");
    describe_counter!(
        "tidegate_repeated_calls_total",
        "Calls that NGINX repeated, which were checked and not charged."
    );
    describe_counter!("tidegate_refusals_from_memory_total", "Refusals repeated without asking Redis.");
    describe_counter!("tidegate_memory_evictions_total", "Live counters that a full memory store forgot.");
    describe_gauge!("tidegate_secret_mismatch", "Whether another instance on this Redis has a different secret.");
    describe_counter!(
        "tidegate_missed_bodies_total",
        "Requests whose rules needed a body that the frontend did not carry."
    );
    describe_gauge!("tidegate_rule_key_missing", "Whether requests match a rule and none has had its key.");
    describe_counter!("tidegate_captchas_total", "Captcha tokens by result.");
    describe_counter!("tidegate_outcomes_total", "Reported outcomes by door and result.");
    describe_counter!("tidegate_outcomes_recovered_total", "Outcomes that were counted as lost, and settled later.");
    describe_gauge!("tidegate_outcomes_missing", "Whether tickets are issued and no instance hears of outcomes.");
    describe_counter!("tidegate_missed_usage_total", "Successful outcomes that lacked a usage which a limit reads.");
    describe_counter!("tidegate_llm_tokens_total", "Tokens that settled model calls have used, by model and kind.");
    describe_counter!("tidegate_llm_spend_total", "What settled model calls have cost, in millionths, by model.");
    describe_gauge!("tidegate_held_requests", "Requests whose answers are being held back.");
    describe_histogram!("tidegate_hold_seconds", "The delays of held requests.");
    describe_counter!("tidegate_hang_ups_total", "Held requests whose clients hung up.");
    describe_gauge!("tidegate_budget_spent", "What a budget has spent in this window; with a key, the most of any.");
    describe_gauge!("tidegate_budget_ceiling", "What a budget may spend in one window.");
    describe_counter!("tidegate_budget_alerts_total", "Budget alerts that this instance raised.");
    describe_counter!("tidegate_quota_alerts_total", "Alerts on quotas and balances that this instance raised.");
    describe_counter!(
        "tidegate_webhooks_total",
        "Tries at delivering an alert that succeeded or failed, and alerts lost."
    );
    describe_gauge!("tidegate_undelivered_alerts", "Alerts in the store that the webhook has not yet taken.");
    describe_gauge!("tidegate_open_incidents", "Incidents that have started and are not over, by kind.");
    describe_counter!("tidegate_reloads_total", "Policy reloads by result.");
    describe_gauge!("tidegate_last_reload_successful", "Whether every policy file is in force as it stands.");
    describe_otp_metrics();
    Ok(handle)
}

fn describe_otp_metrics() {
    describe_counter!("tidegate_code_calls_total", "Calls to send or verify a code, by result.");
    describe_counter!("tidegate_code_repeats_total", "Calls to providers that needed a new charge, by result.");
    describe_counter!("tidegate_code_sends_total", "Calls to providers, by result.");
    describe_histogram!("tidegate_code_provider_duration_seconds", "Time for one call to a provider.");
    describe_gauge!("tidegate_code_queue_depth", "Messages queued or under way, over all instances.");
    describe_gauge!("tidegate_code_queue_age_seconds", "The age of the oldest of them.");
    describe_counter!("tidegate_codes_sent_total", "Messages that a provider has taken.");
    describe_counter!("tidegate_codes_undelivered_total", "Messages that failed for good, or expired.");
    describe_counter!("tidegate_codes_verified_total", "Codes that were entered rightly.");
}
