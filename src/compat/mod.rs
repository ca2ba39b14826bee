//! Makes Tidegate a drop-in replacement for envoyproxy/ratelimit, with the same files, responses, settings, metrics and
//! Redis keys.
//!
//! This module builds charge plans from descriptor trees and hands them to the engine, which knows nothing of trees.

mod config_files;
mod counter_keys;
mod descriptor_counting;
mod descriptor_matching;
mod descriptor_tree;
mod dynamic_metadata;
pub mod explain;
mod json_endpoint;
mod quota;
mod response;
mod service;
mod settings;
mod stats;
mod xds;
mod yaml_format;
mod yaml_scalar;

use std::sync::Arc;

use arc_swap::ArcSwapOption;
use tidegate_engine::policy::FileDiagnostic;

pub use self::{
    config_files::{list_config_files, load_descriptor_config, parse_if_descriptor_tree},
    counter_keys::CounterKeyFormat,
    descriptor_tree::{DescriptorConfig, DescriptorTree},
    service::DescriptorService,
    settings::{
        ConfigSource, DescriptorOptions, GrpcTlsSettings, HealthRequirements, InvalidEnvVar, ListenEndpoint,
        PrometheusSettings, RatelimitSettings,
    },
    stats::{PrometheusRenderer, RatelimitMetrics},
    xds::follow_xds_updates,
};

/// Holds the active descriptor trees, and the state that all workers share to serve them.
pub struct DescriptorServiceState {
    /// The configuration is `None` until one has been loaded.
    config: ArcSwapOption<DescriptorConfig>,
    pub options: DescriptorOptions,
    pub key_format: CounterKeyFormat,
    pub stats: RatelimitMetrics,
}

impl DescriptorServiceState {
    pub fn new(options: DescriptorOptions, key_format: CounterKeyFormat) -> Arc<Self> {
        Arc::new(Self { config: ArcSwapOption::empty(), stats: RatelimitMetrics::new(&options), options, key_format })
    }

    pub fn config(&self) -> Option<Arc<DescriptorConfig>> {
        self.config.load_full()
    }

    pub fn replace_config(&self, descriptor_config: DescriptorConfig) {
        let descriptor_config = Arc::new(descriptor_config);
        let previous = self.config.swap(Some(descriptor_config.clone()));
        // A removed rule's metrics stay until the next reload, so that its last counts are still collected.
        self.stats.retain_configured(
            previous.iter().chain([&descriptor_config]).map(|descriptor_config| &**descriptor_config),
        );
    }

    /// Activates a newly loaded configuration, or keeps the old one if loading failed. A metric counts each case.
    pub fn apply_load_result(&self, loaded: Result<DescriptorConfig, FileDiagnostic>) -> Result<(), FileDiagnostic> {
        self.stats.count_config_load(loaded.is_ok());
        let descriptor_config = loaded.inspect_err(|error| tracing::error!(%error, "the configuration is refused"))?;
        tracing::info!(domains = descriptor_config.domain_count(), "configuration loaded");
        self.replace_config(descriptor_config);
        Ok(())
    }
}
