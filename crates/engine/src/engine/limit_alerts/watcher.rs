//! Notices the alert levels that counters reach, and holds their alerts until they are claimed.

use std::{collections::VecDeque, hash::BuildHasher};

use foldhash::{HashMap, fast::RandomState};
use parking_lot::Mutex;

use super::{
    AlertLevel, AlertSubject, LimitAlert,
    claim::{AlertClaim, AlertSpan},
    seen_levels::SeenAlertLevels,
    sweep::Sweeps,
};
use crate::{
    engine::{ClientName, LimitStatus, alert_delivery::UnqueuedAlert},
    limit::Time,
    store::{Charge, CounterReading, Key},
};

/// At most this many alerts of clients' own limits are pending, apart from one page of a sweep.
pub(super) const MAX_PENDING_ALERTS: usize = 8192;
/// Most levels that are found already passed were raised long ago, so they get little room.
const MAX_PENDING_PASSED_LEVELS: usize = 512;

#[derive(Default)]
pub struct AlertWatcher {
    hasher: RandomState,
    /// The limits that all clients share have room of their own, which no number of customers can take.
    pub(super) shared: PendingAlerts,
    pub(super) per_client: PendingAlerts,
    pub(super) sweeps: Mutex<Sweeps>,
    /// These alerts have been raised, but did not fit in the outbox.
    pub unqueued: Mutex<Vec<UnqueuedAlert>>,
    /// Holds the previous periodic reading of each budget that has no key.
    last_snapshots: Mutex<HashMap<Key, BudgetSnapshot>>,
}

#[derive(Default)]
pub(super) struct PendingAlerts {
    pub seen_levels: SeenAlertLevels,
    pub queue: Mutex<VecDeque<PendingAlert>>,
}

pub(super) struct PendingAlert {
    pub level_hash: u64,
    /// This is true if the level was seen without the store, which must then confirm it.
    pub is_guess: bool,
    /// Names the counter that reached the level, so that the counter can be read again before the alert is raised.
    pub triggering_charge: Charge,
    pub span: AlertSpan,
    pub claim: AlertClaim,
    pub alert: LimitAlert,
}

/// Says where a counter's reading comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReadingSource {
    /// This much of the usage is known to have been added under the current ceiling.
    Use {
        newly_used: u64,
    },
    Sweep,
}

#[derive(Clone, Copy)]
struct BudgetSnapshot {
    window_end: Time,
    ceiling: u64,
    spent: u64,
}

impl AlertWatcher {
    /// Adds a pending alert for each level that the counter has reached, unless this instance has seen that level.
    pub fn observe(
        &self,
        source: ReadingSource,
        charge: &Charge,
        limit_status: &LimitStatus<'_>,
        describe_key: impl Fn() -> String,
    ) {
        let (LimitStatus { limit, effective, .. }, Some(reading)) = (limit_status, &limit_status.reading) else {
            return;
        };
        let (ceiling, span) = (ceiling_of(limit_status, reading), AlertSpan::of(limit_status, reading));
        // During an outage the usage is a guess, and only a window's can be confirmed afterwards.
        if effective.is_unlimited() || (reading.is_fallback && matches!(span, AlertSpan::Period(_))) {
            return;
        }
        // Without the store an instance sees only its share of the usage, so every level is checked once it is back.
        for level in AlertLevel::all_of(limit)
            .filter(|level| reading.is_fallback || level.is_reached(reading, ceiling, charge.cost))
        {
            let is_crossed = matches!(source, ReadingSource::Use { newly_used }
                if level.is_reached_by(reading.used, ceiling)
                    && !level.is_reached_by(reading.used.saturating_sub(newly_used), ceiling));
            let pending = self.pending_for(&charge.key);
            let level_hash = self.hasher.hash_one((&charge.key, level, ceiling, span.generation(reading.read_at)));
            let has_room = || {
                let room = match (source, level) {
                    (ReadingSource::Sweep, _) => usize::MAX,
                    _ if is_crossed => MAX_PENDING_ALERTS,
                    (_, AlertLevel::Ceiling) => MAX_PENDING_ALERTS / 2,
                    _ => MAX_PENDING_PASSED_LEVELS,
                };
                let has_room = pending.queue.lock().len() < room;
                // The client may never come back, so the store is searched for the alert later.
                if (is_crossed || reading.is_fallback) && !has_room {
                    self.sweeps.lock().request(&limit.counter_prefix);
                }
                has_room
            };
            if pending.seen_levels.insert(level_hash, is_crossed, has_room) {
                let claim = span.claim(&charge.key, limit_status, (level, ceiling), is_crossed, reading.read_at);
                let client = ClientName::from_masked_values(&describe_key(), charge.key.attribute_values());
                let alert = describe_alert(&claim, client.label, level, limit_status, reading);
                let reread = Charge::new(charge.key.clone(), effective.algorithm().into_owned(), charge.cost)
                    .into_unenforced_eviction_exempt(charge.placement);
                // The memory store keeps exempt counters apart from the others.
                let triggering_charge = Charge { is_eviction_exempt: charge.is_eviction_exempt, ..reread };
                pending.queue.lock().push_back(PendingAlert {
                    level_hash,
                    is_guess: reading.is_fallback,
                    triggering_charge,
                    span,
                    claim,
                    alert,
                });
            }
        }
    }

    fn pending_for(&self, counter: &Key) -> &PendingAlerts {
        if counter.is_shared_by_all_clients() { &self.shared } else { &self.per_client }
    }

    /// Records a budget's reading and returns the amount spent since the previous one, or `None` if the window or
    /// ceiling has changed. The amount includes costs reported after a response and quota that regions have reserved.
    pub fn spent_since_last_read(&self, counter: &Key, limit_status: &LimitStatus<'_>) -> Option<u64> {
        let CounterReading { window, used, .. } = limit_status.reading?;
        let current = BudgetSnapshot { window_end: window.end, ceiling: limit_status.effective.amount(), spent: used };
        let last = self.last_snapshots.lock().insert(counter.clone(), current)?;
        ((last.window_end, last.ceiling) == (current.window_end, current.ceiling))
            .then(|| current.spent.saturating_sub(last.spent))
    }

    /// Takes over the waiting work of the watcher that a reload replaces. A client's counter may never be used again,
    /// so a dropped alert might never be raised.
    pub fn inherit(&self, old: &Self) {
        for (new, old) in [(&self.shared, &old.shared), (&self.per_client, &old.per_client)] {
            let mut unclaimed = std::mem::take(&mut *old.queue.lock());
            new.queue.lock().append(&mut unclaimed);
        }
        let (mut unqueued, sweeps) =
            (std::mem::take(&mut *old.unqueued.lock()), std::mem::take(&mut *old.sweeps.lock()));
        self.unqueued.lock().append(&mut unqueued);
        self.sweeps.lock().inherit(sweeps);
    }
}

/// Returns the usage at which the counter is full. A lease's reading has another capacity than its limit.
fn ceiling_of(limit_status: &LimitStatus<'_>, reading: &CounterReading) -> u64 {
    if limit_status.limit.has_windows() { limit_status.effective.amount() } else { reading.capacity }
}

fn describe_alert(
    claim: &AlertClaim,
    masked_key: String,
    level: AlertLevel,
    limit_status: &LimitStatus<'_>,
    reading: &CounterReading,
) -> LimitAlert {
    let LimitStatus { rule, limit, effective, .. } = limit_status;
    let subject = match (limit.is_balance(), limit.is_budget()) {
        (true, _) => AlertSubject::Balance,
        (_, true) => AlertSubject::Budget,
        _ => AlertSubject::Quota,
    };
    LimitAlert {
        id: claim.key.name().into(),
        subject,
        rule_name: rule.name.clone(),
        limit_label: effective.label().into(),
        masked_key,
        plan: effective.plan_name().map(String::from),
        level,
        used: reading.used,
        ceiling: ceiling_of(limit_status, reading),
        window: AlertSpan::of(limit_status, reading).window(reading.read_at),
        is_shadow_mode: limit.is_shadow_mode,
    }
}
