//! Selects the domain for an Envoy filter whose calls need not name one.

use std::sync::Arc;

use tidegate_engine::{engine::Domain, log_throttle::LogThrottle};
use tonic::Status;

use crate::frontend::{Frontend, unknown_domain_counter};

impl Frontend {
    /// Returns the named domain, or else the default one, or else the only one. `setting` says where a filter names it.
    pub(super) fn select_domain(
        &self,
        name: Option<&[u8]>,
        filter: &'static str,
        setting: &str,
    ) -> Result<Arc<Domain>, Status> {
        static LOG: LogThrottle = LogThrottle::every_ten_seconds();
        match name.filter(|name| !name.is_empty()).or(self.default_domain.as_deref().map(str::as_bytes)) {
            Some(name) => Ok(self.domain(name, filter)?),
            None => self.engine.domains.single_domain().ok_or_else(|| {
                let message =
                    format!("{filter} named no domain and several are loaded; set {setting}, or --default-domain");
                unknown_domain_counter(filter).increment(1);
                if let Some(suppressed) = LOG.should_log() {
                    tracing::error!(suppressed, "{message}");
                }
                Status::failed_precondition(message)
            }),
        }
    }
}
