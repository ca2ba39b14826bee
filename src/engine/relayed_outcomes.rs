//! Outcomes that reach one instance while Redis is away, or while another instance holds their ticket.

use futures_util::future::join_all;
use tokio::sync::mpsc;

use super::{Engine, StoreDown, Usage};
use crate::store::{RelayedOutcome, ticket};

/// An outcome with a longer usage is not relayed.
const MAX_USAGE_BYTES: usize = 512;
const SETTLED_AT_ONCE: usize = 512;

impl Engine {
    /// As [`Self::settle`]. An outcome that finds no ticket is relayed, and may be settled later.
    pub async fn report(&self, ticket: &[u8], status: u16, usage: &Usage) -> Result<bool, StoreDown> {
        let settled = self.settle(ticket, status, usage).await;
        if settled != Ok(true)
            && let (Some(key), Some(usage)) = (ticket::key(ticket), usage.as_text(MAX_USAGE_BYTES))
        {
            let (ticket, has_failed) = (ticket::text(&key).into(), settled.is_err());
            self.store.relay(&key, RelayedOutcome { ticket, status, usage, has_failed });
        }
        settled
    }

    /// Runs until the sender is gone. An outcome that fails here too is lost.
    pub async fn settle_relayed(&self, outcomes: &mut mpsc::Receiver<RelayedOutcome>) {
        let mut arrived = Vec::new();
        while outcomes.recv_many(&mut arrived, SETTLED_AT_ONCE).await > 0 {
            let settle = async |outcome: RelayedOutcome| {
                let mut usage = Usage::default();
                for (name, number) in outcome.usage {
                    usage.add(name, number);
                }
                self.settle(outcome.ticket.as_bytes(), outcome.status, &usage).await
            };
            join_all(arrived.drain(..).map(settle)).await;
        }
    }
}
