//! Claims pending alerts in the outbox, and raises those that no other instance has raised.

use std::time::Instant;

use futures_util::future::join_all;

use super::{
    claim::AlertSpan,
    watcher::{PendingAlert, PendingAlerts},
};
use crate::{
    engine::{
        Domain, Engine, StoreDown,
        alert_delivery::{UnqueuedAlert, log_outbox_rejection},
    },
    store::{AlertEnqueueResult, AlertOutboxes, Charge, ChargePlan, ChargePlanMode, CounterReading, NewAlert},
};

/// This many claims are sent at once, so that they do not hold up decisions.
const CLAIMS_PER_BATCH: usize = 256;
const MAX_BATCHES_PER_TICK: usize = 16;
/// Clients' alerts stay pending while this many raised alerts wait for a webhook outside the outbox.
const MAX_UNQUEUED_ALERTS: usize = 4096;

impl Engine {
    /// Raises pending alerts, beginning with those of the limits that all clients share.
    pub(in crate::engine) async fn raise_alerts(&self, domain: &Domain, outboxes: &AlertOutboxes) {
        let watcher = &domain.alert_watcher;
        for (pending, max_unqueued) in [(&watcher.shared, usize::MAX), (&watcher.per_client, MAX_UNQUEUED_ALERTS)] {
            for _ in 0..MAX_BATCHES_PER_TICK {
                if watcher.unqueued.lock().len() >= max_unqueued || !self.raise_batch(domain, pending, outboxes).await {
                    break;
                }
            }
        }
    }

    /// Returns whether another batch should follow, which it should not if the store has failed.
    async fn raise_batch(&self, domain: &Domain, pending: &PendingAlerts, outboxes: &AlertOutboxes) -> bool {
        let batch: Vec<_> = std::iter::from_fn(|| pending.queue.lock().pop_front()).take(CLAIMS_PER_BATCH).collect();
        let is_full = batch.len() == CLAIMS_PER_BATCH;
        let is_behind = outboxes.has_unsynced_charges();
        let raise = async |mut entry: PendingAlert| {
            let (charge, alert) = (&entry.triggering_charge, &mut entry.alert);
            match self.read_again(charge, entry.span).await {
                Err(StoreDown) if entry.is_guess || charge.is_movable_balance() => return Some(entry),
                // The request may have seen only a credit that was apart from the rest of its balance.
                Ok(reading)
                    if charge.is_movable_balance() && reading.is_none_or(|whole| whole.capacity != alert.ceiling) =>
                {
                    pending.seen_levels.remove(entry.level_hash);
                    return None;
                }
                // A refused request whose counters cannot be charged atomically is charged and then refunded.
                Ok(Some(reading)) if !alert.level.is_reached(&reading, alert.ceiling, charge.cost) => {
                    if entry.is_guess && is_behind {
                        return Some(entry);
                    }
                    pending.seen_levels.remove(entry.level_hash);
                    return None;
                }
                Ok(None) if entry.is_guess && !alert.level.is_reached_by(alert.used, alert.ceiling) => return None,
                Ok(Some(reading)) if entry.is_guess => alert.used = reading.used,
                _ => {}
            }
            self.claim_and_raise(domain, entry, outboxes).await
        };
        let unclaimed: Vec<_> = join_all(batch.into_iter().map(raise)).await.into_iter().flatten().collect();
        let has_failed = unclaimed.len() == CLAIMS_PER_BATCH;
        pending.queue.lock().extend(unclaimed);
        is_full && !has_failed
    }

    /// Reads an alert's counter again. Returns `None` if its window has ended, or if its usage falls by itself, because
    /// the reading then proves nothing.
    async fn read_again(&self, charge: &Charge, span: AlertSpan) -> Result<Option<CounterReading>, StoreDown> {
        if matches!(span, AlertSpan::Period(_)) {
            return Ok(None);
        }
        let charge_plan = ChargePlan::from_charges(vec![charge.clone()], ChargePlanMode::DryRun);
        let readings = self.apply(&charge_plan, Instant::now(), None).await?;
        let reading = readings.first().copied().flatten().ok_or(StoreDown)?;
        Ok(Some(reading).filter(|reading| reading.window.start.0 == span.generation(reading.read_at)))
    }

    /// Returns the entry if the store has failed.
    async fn claim_and_raise(
        &self,
        domain: &Domain,
        entry: PendingAlert,
        outboxes: &AlertOutboxes,
    ) -> Option<PendingAlert> {
        let PendingAlert { triggering_charge: charge, claim, alert, .. } = &entry;
        let new_alert = NewAlert {
            domain: &domain.policy.domain,
            dedup_key: &claim.key,
            suppression_key_to_set: claim.marker.as_ref(),
            suppressed_by: &claim.suppressed_by,
            dedup_lifetime: claim.lifetime,
            body: domain.alert_sink.as_ref().map(|sink| sink.encode(&domain.policy.domain, alert)),
            has_priority: charge.key.is_shared_by_all_clients(),
        };
        let Ok(result) =
            outboxes.for_placement(charge.placement).add(&new_alert).await.inspect_err(log_outbox_rejection)
        else {
            return Some(entry);
        };
        if result != AlertEnqueueResult::Duplicate {
            domain.observer.on_alert_raised(&domain.policy, alert);
        }
        if let (AlertEnqueueResult::QueueFull, Some(body)) = (result, new_alert.body) {
            domain.alert_watcher.unqueued.lock().push(UnqueuedAlert::new(alert.id.clone(), body));
        }
        None
    }
}
