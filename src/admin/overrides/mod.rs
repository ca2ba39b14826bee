//! Stores what operators set at run time: blocks, budget ceilings, and the amounts of single keys. They live in the
//! store that all regions share. Each instance follows their changes into a local copy, so no request waits for them.

mod blocks_and_ceilings;
mod follower;
mod key_amounts;

use std::{sync::Arc, time::Duration};

use tidegate_engine::{engine::Domains, limit::WaitTime, store::AdminStore};

use self::{
    blocks_and_ceilings::BlocksAndCeilings,
    follower::{OverrideCopy, OverrideFollower, POLL_INTERVAL, StoredOverride},
    key_amounts::KeyAmountsCopy,
};
pub use self::{
    blocks_and_ceilings::{BlockOrBudgetOverride, OverriddenClientOrBudget},
    key_amounts::KeyOverride,
};

/// An override stays in force for at most this long after its end.
const EXPIRY_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// Writes overrides to the store, and keeps the engine's copy of them up to date.
pub struct OperatorOverrideSync {
    blocks: OverrideFollower<BlocksAndCeilings>,
    amounts: OverrideFollower<KeyAmountsCopy>,
    domains: Arc<Domains>,
    hashing_secret_id: String,
}

impl OperatorOverrideSync {
    pub fn new(store: Arc<dyn AdminStore>, domains: Arc<Domains>, secret_id: String) -> Arc<Self> {
        Arc::new(Self {
            blocks: OverrideFollower::new(store.clone(), BlocksAndCeilings::new(domains.clone())),
            amounts: OverrideFollower::new(store, KeyAmountsCopy(domains.clone())),
            domains,
            hashing_secret_id: secret_id,
        })
    }

    /// Loads all overrides unless the store fails to answer within `timeout`, and then follows them in the background.
    pub async fn start_polling(self: &Arc<Self>, timeout: Duration) {
        tokio::join!(self.blocks.load_at_start(timeout), self.amounts.load_at_start(timeout));
        self.note_time();
        // The loops are separate, so that neither a long load nor a store that hangs delays a block or an expiry.
        let sync = self.clone();
        tokio::spawn(async move {
            tokio::join!(
                repeat(POLL_INTERVAL, || async {
                    sync.blocks.poll().await;
                    sync.migrate_blocks_to_current_secret().await;
                }),
                repeat(POLL_INTERVAL, || async {
                    sync.amounts.poll().await;
                    sync.migrate_amounts_to_current_secret().await;
                }),
                repeat(EXPIRY_CHECK_INTERVAL, || async { sync.note_time() }),
            )
        });
    }

    pub(super) fn time_left(&self, entry: &impl StoredOverride) -> WaitTime {
        entry.time_left(self.blocks.now()).unwrap_or(WaitTime::NONE)
    }

    /// Ends the overrides whose time has come, and reports how many remain.
    fn note_time(&self) {
        self.blocks.copy.set_time(self.blocks.now());
        self.amounts.copy.set_time(self.amounts.now());
        let count = u32::try_from(self.amounts.copy.table().count_in_force()).unwrap_or(u32::MAX);
        metrics::gauge!("tidegate_overrides").set(count);
    }
}

async fn repeat<F: Future>(pause: Duration, step: impl Fn() -> F) {
    loop {
        tokio::time::sleep(pause).await;
        step().await;
    }
}

/// Describes an override for the history, as in `5000 for 2h 30m`.
pub(super) fn with_duration(what: &str, seconds: Option<u64>) -> String {
    match seconds.and_then(|seconds| jiff::SignedDuration::try_from(Duration::from_secs(seconds)).ok()) {
        Some(duration) => format!("{what} for {duration:#}"),
        None => what.into(),
    }
}
