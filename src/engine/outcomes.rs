//! Settles a request's charges once its outcome is known, and notices when outcomes never come.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{Domain, Engine, StoreDown, ticket};
use crate::{
    limit::Algorithm,
    policy::Settlement,
    store::{Charge, Effect, KeyBuilder, Mode, OnStoreError, Plan, Receipts, Redeemed, escape_name},
};

/// No request waits for an outcome, so a slow store is worth waiting for.
const MIN_PATIENCE: Duration = Duration::from_secs(2);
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
    pub async fn settle(&self, ticket: &[u8], status: u16) -> Result<bool, StoreDown> {
        let Some(ticket) = ticket::key(ticket) else {
            return Ok(false);
        };
        let deadline = || Instant::now() + self.store_timeout.max(MIN_PATIENCE);
        let Some(Redeemed { receipts, store }) = self.store.redeem(&ticket, deadline()).await.map_err(|_| StoreDown)?
        else {
            return Ok(false);
        };
        let domain = receipts.counters.first().and_then(|(key, _)| self.domains.get(&key.domain()));
        if let Some(domain) = domain {
            domain.outcomes.heard.store(true, Ordering::Relaxed);
            let charges = settling(&domain, receipts, status);
            if !charges.is_empty() {
                store.apply(&Plan::of(charges, Mode::Decide), deadline()).await.map_err(|_| StoreDown)?;
            }
        }
        Ok(true)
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

/// Today's policy says what a status means. A limit that it no longer has is left alone.
fn settling(domain: &Domain, Receipts { charged, counters }: Receipts, status: u16) -> Vec<Charge> {
    let charges = counters.into_iter().filter_map(|(key, amount)| {
        let limit = domain.settled_limit(key.stem())?;
        let effect = match limit.settlement.as_ref()? {
            Settlement { reset_on, .. } if reset_on.contain(status) => Effect::Clear,
            Settlement { refund_on, .. } if refund_on.contain(status) && amount > 0 => Effect::Refund(charged),
            _ => return None,
        };
        Some(Charge { effect, vital: limit.budget.is_some(), ..Charge::new(key, limit.algorithm.clone(), amount) })
    });
    charges.collect()
}
