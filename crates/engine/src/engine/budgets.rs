//! Watches budgets, and raises each alert once per window across all instances.
//!
//! An instance that sees an alert level reached tries to claim the alert in the outbox, off the request path. Only the
//! instance whose claim is granted raises the alert.
//!
//! Changing a budget's ceiling gives the budget new alert levels. However, a percentage that has already alerted in the
//! window alerts again only when spending crosses it, not when the change moves it below the amount spent.

use std::{
    fmt,
    hash::BuildHasher,
    time::{Duration, Instant},
};

use foldhash::{HashMap, fast::RandomState};
use futures_util::future::join_all;
use parking_lot::Mutex;

use super::{
    BudgetCounter, Domain, Engine, LimitStatus, alert_delivery::log_outbox_rejection,
    seen_alert_levels::SeenAlertLevels,
};
use crate::{
    limit::{Money, Time, TimeWindow, WaitTime},
    policy::{EffectiveLimit, Limit},
    store::{
        AlertEnqueueResult, AlertOutboxes, Charge, ChargePlan, ChargePlanMode, CounterReading, Key, NewAlert,
        StoreError,
    },
};

/// At most this many alerts wait to be raised. An alert that does not fit is detected again at its budget's next use.
const MAX_PENDING_ALERTS: usize = 512;
/// The record that an alert was raised outlives the budget's window by this long, so that a slow instance does not
/// raise the alert again.
const ALERT_DEDUP_GRACE_PERIOD: Duration = Duration::from_mins(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AlertLevel {
    Percent(u8),
    /// The budget is exhausted, or has refused a request because too little money remains.
    Ceiling,
}

impl fmt::Display for AlertLevel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Percent(percent) => write!(f, "{percent}%"),
            Self::Ceiling => f.write_str("ceiling"),
        }
    }
}

#[derive(Clone, Debug)]
pub struct BudgetAlert {
    /// Identifies the alert uniquely. Every instance computes the same ID for the same alert.
    pub id: String,
    pub rule_name: String,
    /// Describes the budget limit to a reader, with the ceiling that is currently in force.
    pub limit_label: String,
    /// Lists the key's attribute values, with private values masked. The string is empty for a budget with no key.
    pub masked_key: String,
    pub level: AlertLevel,
    pub spent: Money,
    pub ceiling: Money,
    pub window: TimeWindow,
    pub is_shadow_mode: bool,
}

#[derive(Default)]
pub struct BudgetWatcher {
    hasher: RandomState,
    seen_levels: SeenAlertLevels,
    pending_alerts: Mutex<Vec<PendingAlert>>,
    /// Holds the previous periodic reading of each budget that has no key.
    last_snapshots: Mutex<HashMap<Key, BudgetSnapshot>>,
}

#[derive(Clone, Copy)]
struct BudgetSnapshot {
    window_end: Time,
    ceiling: u64,
    spent: u64,
}

struct PendingAlert {
    alert_identity_hash: u64,
    /// Names the counter that reached the level, so that the counter can be read again before the alert is raised.
    triggering_charge: Charge,
    dedup_key: Key,
    /// This store key records that spending reached the alert's percentage in this window, under any ceiling. It is
    /// `None` for the alert that a budget is exhausted.
    percent_reached_key: Option<Key>,
    /// The alert is dropped as already raised if any of these keys exists in the store.
    duplicate_marker_keys: Vec<Key>,
    dedup_key_lifetime: Duration,
    alert: BudgetAlert,
}

impl BudgetWatcher {
    /// Queues an alert for each level that the counter has reached, unless this instance has already seen that level.
    /// `newly_spent` is the part of the spending that is known to have happened under the current ceiling.
    pub fn queue_alerts_for_reached_levels(
        &self,
        charge: &Charge,
        limit_status: &LimitStatus<'_>,
        newly_spent: u64,
        describe_key: impl Fn() -> String,
    ) {
        let (counter, LimitStatus { rule, limit, effective, .. }) = (&charge.key, limit_status);
        let (Some(percentages), Some(reading)) = (&limit.alert_percentages, limit_status.reading) else {
            return;
        };
        let (ceiling, reading_before) =
            (effective.amount(), CounterReading { used: reading.used.saturating_sub(newly_spent), ..reading });
        for level in alert_levels_reached(percentages, ceiling, reading) {
            let window = reading.window;
            let level_hash = self.hasher.hash_one((counter, level, ceiling, window.start));
            let is_crossed = level == AlertLevel::Ceiling || !level.is_reached(ceiling, reading_before);
            if !self
                .seen_levels
                .insert(level_hash, is_crossed, || self.pending_alerts.lock().len() < MAX_PENDING_ALERTS)
            {
                continue;
            }

            // These key names are stored and shared between instances, so their format must not change.
            let (name, start) = (level.to_string().replace('%', ""), window.start.unix_seconds());
            let claim_for_ceiling = |ceiling| counter.with_suffix(&format!("alert.{name}.{ceiling}.{start}"));
            let marker = (level != AlertLevel::Ceiling).then(|| counter.with_suffix(&format!("alert.{name}.{start}")));
            let (claim, earlier_claims) = (
                claim_for_ceiling(ceiling),
                marker.iter().cloned().chain([claim_for_ceiling(configured_budget_ceiling(limit))]),
            );
            let unless = if is_crossed { Vec::new() } else { earlier_claims.collect() };
            let alert = BudgetAlert {
                id: claim.name().into(),
                rule_name: rule.name.clone(),
                limit_label: label_with_ceiling(limit, ceiling),
                masked_key: describe_key(),
                level,
                spent: Money(reading.used),
                ceiling: Money(ceiling),
                window,
                is_shadow_mode: limit.is_shadow_mode,
            };
            let lifetime = window.end.duration_since(reading.read_at) + ALERT_DEDUP_GRACE_PERIOD;
            let triggering_charge = Charge::new(counter.clone(), effective.algorithm().into_owned(), charge.cost)
                .into_unenforced_eviction_exempt(charge.placement);
            self.pending_alerts.lock().push(PendingAlert {
                alert_identity_hash: level_hash,
                triggering_charge,
                dedup_key: claim,
                percent_reached_key: marker,
                duplicate_marker_keys: unless,
                dedup_key_lifetime: lifetime,
                alert,
            });
        }
    }

    /// Records a budget's reading and returns the amount spent since the previous one, or `None` if the window or
    /// ceiling has changed. The amount includes costs reported after a response and quota that regions have reserved.
    fn spent_since_last_read(&self, counter: &Key, limit_status: &LimitStatus<'_>) -> Option<u64> {
        let reading = limit_status.reading?;
        let window_end = reading.window.end;
        let current = BudgetSnapshot { window_end, ceiling: limit_status.effective.amount(), spent: reading.used };
        let last = self.last_snapshots.lock().insert(counter.clone(), current)?;
        ((last.window_end, last.ceiling) == (current.window_end, current.ceiling))
            .then(|| current.spent.saturating_sub(last.spent))
    }

    /// Takes over the unclaimed alerts of the watcher that a reload replaces. A keyed budget may never be used again,
    /// so a dropped alert might never be raised.
    pub fn inherit_pending_alerts(&self, old: &Self) {
        let unclaimed = std::mem::take(&mut *old.pending_alerts.lock());
        self.pending_alerts.lock().extend(unclaimed);
    }
}

fn configured_budget_ceiling(budget: &Limit) -> u64 {
    EffectiveLimit::without_overrides(budget).amount()
}

fn label_with_ceiling(limit: &Limit, ceiling: u64) -> String {
    match limit.label.split_once('/') {
        Some((_, period)) if ceiling != configured_budget_ceiling(limit) => {
            format!("budget {}/{period}", Money(ceiling))
        }
        _ => limit.label.clone(),
    }
}

impl AlertLevel {
    fn is_reached(self, ceiling: u64, reading: CounterReading) -> bool {
        let spent = reading.used;
        match self {
            // An operator can stop all spending by setting the ceiling to zero, and a percentage of zero is
            // meaningless.
            Self::Percent(percent) => ceiling > 0 && spent > 0 && spent * 100 >= ceiling * u64::from(percent),
            // Refusing a cost that exceeds the whole budget does not show that the budget is exhausted.
            Self::Ceiling => {
                (spent > 0 && spent >= ceiling) || (!reading.cost_fits && reading.retry_after != WaitTime::Never)
            }
        }
    }
}

fn alert_levels_reached(percentages: &[u8], ceiling: u64, reading: CounterReading) -> impl Iterator<Item = AlertLevel> {
    let levels = percentages.iter().map(|&percent| AlertLevel::Percent(percent)).chain([AlertLevel::Ceiling]);
    levels.filter(move |level| level.is_reached(ceiling, reading))
}

impl Engine {
    /// Reads every budget, so that gauges and alerts reflect refunds, new windows and other instances' spending. For a
    /// budget that is counted per key, no key's spending is read, and only the current window is reported.
    pub async fn read_budgets<'d>(&self, domain: &'d Domain) -> Vec<BudgetCounter<'d>> {
        let mut counters = self.budget_counters(domain);
        self.read_budget_counters(&mut counters).await;
        for counter @ BudgetCounter { status, key } in &counters {
            let newly_spent = domain.budget_watcher.spent_since_last_read(key, status).unwrap_or(0);
            domain.record_budget_spending(&counter.read_charge(), status, newly_spent, String::new);
        }
        counters
    }

    /// Returns whether an alert's level was reached only through charges that have since been refunded.
    async fn is_alert_undone_by_refunds(&self, PendingAlert { triggering_charge, alert, .. }: &PendingAlert) -> bool {
        let readings = self
            .apply(
                &ChargePlan::from_charges(vec![triggering_charge.clone()], ChargePlanMode::DryRun),
                Instant::now(),
                None,
            )
            .await;
        let reading = readings.ok().and_then(|readings| *readings.first()?);
        reading.is_some_and(|reading| {
            reading.read_at < alert.window.end && !alert.level.is_reached(alert.ceiling.0, reading)
        })
    }

    /// Raises each pending alert that no instance has raised yet. Returns the ID and body of each raised alert that did
    /// not fit in the delivery queue.
    pub(super) async fn raise_alerts(&self, domain: &Domain, outboxes: &AlertOutboxes) -> Vec<(String, String)> {
        let mut unclaimed = std::mem::take(&mut *domain.budget_watcher.pending_alerts.lock());
        // A request whose counters cannot be charged atomically may be charged and then refunded, so each budget is
        // read again before its alert is raised.
        let mut no_longer_reached =
            join_all(unclaimed.iter().map(|entry| self.is_alert_undone_by_refunds(entry))).await.into_iter();
        for entry in unclaimed.extract_if(.., |_| no_longer_reached.next() == Some(true)) {
            domain.budget_watcher.seen_levels.remove(entry.alert_identity_hash);
        }

        let claims = join_all(unclaimed.iter().map(|entry| claim_alert(domain, entry, outboxes))).await;
        let mut unqueued = Vec::new();
        for (entry, claim) in unclaimed.into_iter().zip(claims) {
            match claim.inspect_err(log_outbox_rejection) {
                Ok(AlertEnqueueResult::Duplicate) => {}
                Ok(AlertEnqueueResult::Granted) => domain.observer.on_alert_raised(&domain.policy, &entry.alert),
                Ok(AlertEnqueueResult::QueueFull) => {
                    domain.observer.on_alert_raised(&domain.policy, &entry.alert);
                    unqueued.extend(encode_alert(domain, &entry.alert).map(|body| (entry.alert.id, body)));
                }
                Err(_) => domain.budget_watcher.pending_alerts.lock().push(entry),
            }
        }
        unqueued
    }
}

fn encode_alert(domain: &Domain, alert: &BudgetAlert) -> Option<String> {
    domain.alert_sink.as_ref().map(|sink| sink.encode(&domain.policy.domain, alert))
}

async fn claim_alert(
    domain: &Domain,
    entry: &PendingAlert,
    outboxes: &AlertOutboxes,
) -> Result<AlertEnqueueResult, StoreError> {
    let alert = NewAlert {
        domain: &domain.policy.domain,
        dedup_key: &entry.dedup_key,
        suppression_key_to_set: entry.percent_reached_key.as_ref(),
        suppressed_by: &entry.duplicate_marker_keys,
        dedup_lifetime: entry.dedup_key_lifetime,
        body: encode_alert(domain, &entry.alert),
        has_priority: entry.triggering_charge.key.is_shared_by_all_clients(),
    };
    outboxes.for_placement(entry.triggering_charge.placement).add(&alert).await
}
