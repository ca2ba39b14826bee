//! Relays outcomes that this instance cannot settle, because Redis is down or another instance has the ticket.

use std::{future::ready, iter, time::Duration};

use futures_util::{StreamExt, stream};
use tokio::sync::mpsc;

use super::{Engine, ReportedUsage, StoreDown};
use crate::{
    policy::Outcome,
    store::{RelayedOutcome, ticket},
};

/// An outcome is not relayed if its usage names and values total more than this many bytes.
const MAX_RELAYED_USAGE_BYTES: usize = 512;
const MAX_CONCURRENT_SETTLEMENTS: usize = 512;
const RETRY_INTERVAL: Duration = Duration::from_millis(250);

impl Engine {
    /// Settles a ticket like [`Self::settle`]. If the ticket is not found or the store fails, the outcome is relayed so
    /// that it may be settled later.
    pub async fn settle_or_relay(
        &self,
        ticket: &[u8],
        outcome: Outcome,
        usage: &ReportedUsage,
    ) -> Result<bool, StoreDown> {
        let settled = self.settle(ticket, outcome, usage).await;
        if settled != Ok(true)
            && let (Some(key), Some(usage)) =
                (ticket::parse_ticket(ticket), usage.to_string_pairs(MAX_RELAYED_USAGE_BYTES))
        {
            let (ticket, has_failed) = (ticket::ticket_text(&key).into(), settled.is_err());
            let (status, name) = (outcome.status, outcome.name.map(String::from));
            self.store.relay_outcome(&key, RelayedOutcome { ticket, status, name, usage, has_failed });
        }
        settled
    }

    /// Settles relayed outcomes until the channel closes and none is left. An outcome is retried for as long as the
    /// store fails, because the connection or node that has its ticket may come back later than the one that relayed it.
    pub async fn settle_relayed(&self, outcomes: &mut mpsc::Receiver<RelayedOutcome>) {
        let (mut waiting, capacity) = (Vec::new(), outcomes.max_capacity());
        while !waiting.is_empty() || outcomes.recv_many(&mut waiting, capacity).await > 0 {
            let attempts = stream::iter(waiting).map(|outcome| self.try_to_settle_relayed(outcome));
            waiting = attempts.buffer_unordered(MAX_CONCURRENT_SETTLEMENTS).filter_map(ready).collect().await;
            if !waiting.is_empty() {
                tokio::time::sleep(RETRY_INTERVAL).await;
                let room = capacity - waiting.len();
                waiting.extend(iter::from_fn(|| outcomes.try_recv().ok()).take(room));
            }
        }
    }

    /// Returns the outcome if the store has failed.
    async fn try_to_settle_relayed(&self, relayed: RelayedOutcome) -> Option<RelayedOutcome> {
        let mut usage = ReportedUsage::default();
        for (name, number) in &relayed.usage {
            usage.add(name, number.as_str());
        }
        let outcome = relayed.name.as_deref().and_then(|name| Outcome::parse_any(name.as_bytes()));
        match self.settle(relayed.ticket.as_bytes(), outcome.unwrap_or(relayed.status.into()), &usage).await {
            Ok(true) if relayed.has_failed => metrics::counter!("tidegate_outcomes_recovered_total").increment(1),
            Ok(_) => {}
            Err(StoreDown) => return Some(relayed),
        }
        None
    }
}
