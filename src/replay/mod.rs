//! Replays access logs through the real engine, using the logs' timestamps as the clock, to show what a policy does.

mod distinct_values;
mod frequent_keys;
mod html_report;
mod key_sample;
mod key_tags;
mod log_field_roles;
mod log_merger;
mod log_progress;
mod log_reader;
mod logged_request;
mod missing_log_data;
mod parse;
mod parse_guess;
mod peak_usage;
mod proxy_detection;
mod read_problems;
mod report;
mod stats;
mod timeline;

use std::{
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use tidegate_engine::{
    engine::{Domain, Engine},
    limit::{Clock, ManualClock},
    policy::{Outcome, Policy},
    store::{StoreBuilder, TimeSource},
};

use self::{key_tags::KeyTagger, log_merger::LogMerger, logged_request::LoggedRequest, stats::ReplayStats};
pub use self::{log_reader::LogReader, parse::AccessLogParser, report::ReplayReport};

/// Replay samples this many lines, up to `MAX_SAMPLED_LOG_BYTES` in total, to find out which attributes the logs
/// contain.
const MAX_SAMPLED_LOG_LINES: usize = 10_000;
const MAX_SAMPLED_LOG_BYTES: usize = 32 << 20;
const MAX_LINES_PER_BATCH: usize = 1024;
const MAX_BYTES_PER_BATCH: usize = 1 << 20;

/// Decides every request in `logs` under `policy`, in time order. A second thread reads and parses the logs.
pub async fn replay(mut policy: Policy, logs: Vec<LogReader>, parser: AccessLogParser) -> ReplayReport {
    let vocabulary = parser.field_roles();
    let (batch_sender, batch_receiver) = mpsc::sync_channel::<Vec<LoggedRequest>>(4);
    let mut merge = LogMerger::new(logs, parser);
    let sample = merge.next_batch(MAX_SAMPLED_LOG_LINES, MAX_SAMPLED_LOG_BYTES);
    let reader = thread::spawn(move || {
        let next_batch =
            || Some(merge.next_batch(MAX_LINES_PER_BATCH, MAX_BYTES_PER_BATCH)).filter(|batch| !batch.is_empty());
        std::iter::from_fn(next_batch).try_for_each(|batch| batch_sender.send(batch)).ok();
        merge.into_problems()
    });

    let rules_lacking_data = missing_log_data::disable_rules_missing_data(&mut policy, &sample, &vocabulary);
    let (domain, clock) = (Arc::new(Domain::unobserved(policy)), Arc::new(ManualClock::default()));
    let stack = StoreBuilder::new(TimeSource::simulated(clock.clone())).build();
    let engine =
        Engine { clock: clock.clone(), ..Engine::with_store(stack.connect_worker().store, Duration::from_mins(1)) };
    engine.domains.replace([domain.clone()]);
    let mut tallies = ReplayStats::new(&domain.policy, KeyTagger::new(&sample));
    for batch in std::iter::once(sample).chain(batch_receiver) {
        for entry in &batch {
            // The clock never goes back, so a line that arrives out of order counts at the latest time seen so far.
            let now = clock.now().max(entry.time);
            clock.set(now);
            let request = entry.to_engine_request(&vocabulary);
            if entry.verifies_code {
                engine.settle_by_recipient(&domain, &request, Outcome::CODE_VERIFIED).await.ok();
            }
            // Deciding with the in-memory store never fails, so the `else` branch never skips a log line.
            let Ok(decision) = engine.decide(&domain, &request).await else { continue };
            tallies.record_decision(&decision, &request, entry, now);
            if let (Some(ticket), Some(outcome)) = (&decision.outcome_ticket, entry.outcome()) {
                engine.settle(ticket.as_bytes(), outcome, &entry.usage()).await.ok();
            }
        }
    }
    tallies.into_report(&domain.policy, rules_lacking_data, reader.join().unwrap_or_default())
}
