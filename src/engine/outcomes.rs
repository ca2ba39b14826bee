//! Settles a request's charges once its outcome is known, and notices when outcomes never come.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use parking_lot::Mutex;

use super::{Domain, Engine, StoreDown, Usage};
use crate::{
    limit::Algorithm,
    policy::{CostSource, Limit, Outcome},
    store::{
        Charge, Effect, KeyBuilder, Mode, OnStoreError, Plan, Receipts, Redeemed, Renewal, SETTLING_PATIENCE,
        escape_name, ticket,
    },
};

/// How long after a ticket was issued some instance should have heard of an outcome.
const OUTCOME_DUE: Duration = Duration::from_secs(10);
/// The counter by which instances tell each other that outcomes arrive. They may all go to one.
const HEARD_LATELY: Algorithm = Algorithm::Sliding { limit: 1, period: Duration::from_mins(10) };

#[derive(Default)]
pub struct OutcomeWatch {
    issued: AtomicBool,
    heard: AtomicBool,
    waiting_since: Mutex<Option<Instant>>,
}

impl OutcomeWatch {
    pub fn ticket_issued(&self) {
        self.issued.store(true, Ordering::Relaxed);
    }
}

impl Engine {
    /// Tells whether the ticket was good. It is spent before its refunds are made, so a failure
    /// can lose them but never double them.
    pub async fn settle(&self, ticket: &[u8], outcome: impl Into<Outcome>, usage: &Usage) -> Result<bool, StoreDown> {
        let outcome = outcome.into();
        let Some(ticket) = ticket::key(ticket) else {
            return Ok(false);
        };
        let parts = self.store.redeem(ticket, self.patient_deadline()).await.map_err(|_| StoreDown)?;
        let settled = join_all(parts.iter().map(|part| self.settle_part(part, outcome, usage))).await;
        settled.into_iter().collect::<Result<(), _>>().map(|()| !parts.is_empty())
    }

    async fn settle_part(&self, part: &Redeemed<'_>, outcome: Outcome, usage: &Usage) -> Result<(), StoreDown> {
        let domain = self.hear_of(&part.receipts);
        let charges = domain.map(|domain| settling(&domain, &part.receipts, outcome, usage)).unwrap_or_default();
        if !charges.is_empty() {
            part.store.apply(&Plan::of(charges, Mode::Decide), self.patient_deadline()).await.map_err(|_| StoreDown)?;
        }
        Ok(())
    }

    /// Keeps the ticket and slots of a request that is still under way. Tells whether the ticket was good.
    pub async fn renew(&self, ticket: &[u8]) -> Result<bool, StoreDown> {
        let Some(ticket) = ticket::key(ticket) else {
            return Ok(false);
        };
        let terms =
            |receipts: &Receipts| self.hear_of(receipts).map(|domain| renewal(&domain, receipts)).unwrap_or_default();
        self.store.renew(&ticket, &terms, self.patient_deadline()).await.map_err(|_| StoreDown)
    }

    /// The domain that issued a ticket, which now knows that outcomes arrive.
    fn hear_of(&self, receipts: &Receipts) -> Option<Arc<Domain>> {
        let domain = self.domains.get(&receipts.counters.first()?.0.domain())?;
        domain.outcomes.heard.store(true, Ordering::Relaxed);
        Some(domain)
    }

    pub(super) fn patient_deadline(&self) -> Instant {
        Instant::now() + self.store_timeout.max(SETTLING_PATIENCE)
    }

    pub(super) async fn watch_outcomes(&self, domain: &Domain, now: Instant) {
        let watch = &domain.outcomes;
        let heard = watch.heard.swap(false, Ordering::Relaxed);
        let due = {
            let mut waiting_since = watch.waiting_since.lock();
            if watch.issued.swap(false, Ordering::Relaxed) {
                waiting_since.get_or_insert(now);
            }
            waiting_since.take_if(|since| heard || now.saturating_duration_since(*since) >= OUTCOME_DUE).is_some()
        };
        if !heard && !due {
            return;
        }
        let key = KeyBuilder::new(&format!("{}:#outcomes:heard", escape_name(&domain.policy.domain))).finish();
        let charge = Charge {
            effect: Effect::Attempt,
            on_store_error: OnStoreError::Allow,
            ..Charge::new(key, HEARD_LATELY, 1)
        };
        let plan = Plan::of(vec![charge], if heard { Mode::Decide } else { Mode::DryRun });
        if let Ok([Some(reading)]) = self.apply(&plan, Instant::now(), None).await.as_deref() {
            domain.observer.outcomes_arrive(&domain.policy, reading.used > 0);
        }
    }
}

/// Today's policy says what an outcome means. A limit that it no longer has is left alone.
fn settling(domain: &Domain, receipts: &Receipts, outcome: Outcome, usage: &Usage) -> Vec<Charge> {
    let charges = receipts.counters.iter().filter_map(|&(ref key, counted)| {
        let limit = domain.settled_limit(key.stem())?;
        let settlement = limit.settlement.as_ref()?;
        let (effect, amount) = if limit.algorithm.has_slots() {
            (Effect::Refund(receipts.renewed), counted)
        } else if settlement.reset_on.contain(outcome) {
            (Effect::Clear, 0)
        } else if settlement.refund_on.contain(outcome) {
            (Effect::Refund(receipts.charged), counted)
        } else {
            match reported(domain, limit, outcome.status, usage)? {
                used if used > counted => (Effect::Add, used - counted),
                used => (Effect::Refund(receipts.charged), counted - used),
            }
        };
        let charge = Charge::new(key.clone(), limit.algorithm.clone(), amount);
        (amount > 0 || effect == Effect::Clear).then(|| Charge {
            effect,
            enforced: false,
            vital: limit.budget.is_some(),
            ..charge
        })
    });
    charges.collect()
}

/// What the request really cost the limit, if that is reported.
fn reported(domain: &Domain, limit: &Limit, status: u16, usage: &Usage) -> Option<u64> {
    let CostSource::Reported { name, .. } = &limit.cost else {
        return None;
    };
    let amount = usage.cost(name, limit);
    if amount.is_none() && (200..300).contains(&status) {
        domain.observer.missed_usage(&domain.policy, name);
    }
    amount
}

fn renewal(domain: &Domain, receipts: &Receipts) -> Renewal {
    let mut renewal = Renewal::default();
    for (key, counted) in &receipts.counters {
        if let Some(Limit { settlement: Some(settlement), algorithm, .. }) = domain.settled_limit(key.stem()) {
            renewal.lifetime = renewal.lifetime.max(settlement.expire_after);
            if algorithm.has_slots() && *counted > 0 {
                renewal.slots.push((key.clone(), *counted, settlement.expire_after));
            }
        }
    }
    renewal
}
