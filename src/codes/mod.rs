//! Sends and verifies one-time codes. It asks the engine as a door does; the engine does not know it.
//!
//! ```text
//! send ─▶ engine ─▶ vault: code and queue ─▶ courier ─▶ delivery ─▶ gateway ─▶ provider
//! verify ─▶ engine ─▶ vault: code and guesses
//! ```

mod billing;
mod call;
mod courier;
mod delivery;
mod gateway;
mod grpc;
mod http;
mod office;
mod rotation;
mod seal;
mod send;
mod vault;
mod verify;

use std::{sync::Arc, time::Instant};

use self::vault::DeliveryState;
pub use self::{
    courier::Couriers,
    office::{Office, Offices},
    seal::Seal,
    vault::{MemoryVault, RedisVault, Vault},
};
use crate::{
    doors::UnknownDomain,
    engine::{Engine, StoreDown},
    store::StoreError,
};

/// One thread's way to send, verify and deliver.
pub struct Desk {
    pub engine: Engine,
    pub vault: Arc<dyn Vault>,
    pub offices: Arc<Offices>,
    pub seal: Arc<Seal>,
}

/// Why a call got no decision.
#[derive(Debug, thiserror::Error)]
enum CodeError {
    #[error(transparent)]
    UnknownDomain(#[from] UnknownDomain),
    #[error("the policy has no such purpose; {0}")]
    UnknownPurpose(String),
    #[error("no message has this id, or it is too old")]
    UnknownId,
    #[error(transparent)]
    StoreDown(#[from] StoreDown),
}

impl Desk {
    async fn delivery_state(&self, id: &str) -> Result<DeliveryState, CodeError> {
        let id = id.parse().map_err(|_| CodeError::UnknownId)?;
        let state = self.vault.state(id, self.engine.store_deadline(Instant::now(), None)).await;
        state.map_err(|_| StoreDown)?.ok_or(CodeError::UnknownId)
    }

    /// The newest first, as JSON.
    pub async fn dead_letters(&self, domain: &str) -> Result<Vec<serde_json::Value>, StoreError> {
        let lists = vault::Queue::all_of(domain).map(|queue| async move { self.vault.dead_letters(&queue).await });
        let mut letters = futures_util::future::try_join_all(lists).await?.concat();
        letters.sort_by(|one, other| other.at.cmp(&one.at));
        Ok(letters.iter().filter_map(|letter| serde_json::to_value(letter).ok()).collect())
    }
}
