//! Stands in for envoyproxy/ratelimit: its files, answers, settings, metrics and Redis keys.
//!
//! Descriptor trees build their own plans and hand them to the engine, which knows nothing of them.

mod answer;
mod door;
mod files;
mod format;
mod json;
mod keys;
mod matching;
mod metadata;
mod scalar;
mod settings;
mod stats;
mod tally;
mod tree;
mod unit;
mod xds;

use std::sync::Arc;

use arc_swap::ArcSwapOption;

pub use self::{
    door::TreeDoor,
    files::{list_runtime_files, load_all, read_if_tree},
    keys::Naming,
    settings::{BadVariable, Behaviour, Endpoint, GrpcTls, Needs, Prometheus, Settings, Source},
    stats::{Exposition, Stats},
    tree::{Forest, Tree},
    xds::follow_xds,
};
use crate::policy::FileProblem;

/// The descriptor trees in force, and what all workers share to serve them.
pub struct Trees {
    /// `None` until a configuration has loaded.
    forest: ArcSwapOption<Forest>,
    pub behaviour: Behaviour,
    pub naming: Naming,
    pub stats: Stats,
}

impl Trees {
    pub fn new(behaviour: Behaviour, naming: Naming) -> Arc<Self> {
        Arc::new(Self { forest: ArcSwapOption::empty(), stats: Stats::new(&behaviour), behaviour, naming })
    }

    pub fn forest(&self) -> Option<Arc<Forest>> {
        self.forest.load_full()
    }

    pub fn replace(&self, forest: Forest) {
        let forest = Arc::new(forest);
        let previous = self.forest.swap(Some(forest.clone()));
        // A removed rule's metrics stay until the next reload, so that its last counts are still collected.
        self.stats.keep_only(previous.iter().chain([&forest]).map(|forest| &**forest));
    }

    /// Takes a whole configuration, or keeps the old one.
    pub fn configure(&self, loaded: Result<Forest, FileProblem>) -> Result<(), FileProblem> {
        self.stats.count_load(loaded.is_ok());
        let forest = loaded.inspect_err(|error| tracing::error!(%error, "the configuration is refused"))?;
        tracing::info!(domains = forest.len(), "configuration loaded");
        self.replace(forest);
        Ok(())
    }
}
