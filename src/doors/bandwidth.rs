//! The headers by which each proxy is told a bandwidth, and what it cannot be told.

use std::time::Duration;

use http::{HeaderName, HeaderValue};

use super::reply::Headers;
use crate::{engine::Decision, policy::Bandwidth, throttle::Throttle};

/// Envoy's fault filter reads a rate in KiB/s from the first. The second could turn that off.
pub const ENVOY_HEADERS: [&str; 2] =
    ["x-envoy-fault-throughput-response", "x-envoy-fault-throughput-response-percentage"];

/// For the request, on its way to the fault filter.
pub fn for_envoy(decision: &Decision<'_>) -> Option<(HeaderName, HeaderValue)> {
    let Bandwidth { download, upload, after } = decision.bandwidth;
    if upload.is_some() || after > 0 {
        report_unapplied(decision, "Envoy applies only a bandwidth's `download`");
    }
    // Envoy takes 0, and what it cannot hold, for no limit.
    let kibibytes = (download?.get() / 1024).clamp(1, u32::MAX.into());
    Some((HeaderName::from_static(ENVOY_HEADERS[0]), kibibytes.into()))
}

pub fn for_nginx(decision: &Decision<'_>, is_connection: bool) -> Headers {
    let Bandwidth { download, upload, after } = decision.bandwidth;
    if is_connection && after > 0 {
        report_unapplied(decision, "NGINX applies a bandwidth's `after` only to HTTP");
    } else if !is_connection && upload.is_some() {
        report_unapplied(decision, "NGINX applies a bandwidth's `upload` only in `stream`");
    }
    let numbers = [
        ("x-tidegate-download", download.map_or(0, u64::from)),
        ("x-tidegate-upload", upload.map_or(0, u64::from)),
        ("x-tidegate-after", after),
    ];
    let given = numbers.into_iter().filter(|&(_, number)| number > 0);
    given.map(|(name, number)| (HeaderName::from_static(name), number.into())).collect()
}

/// Rarely, since another proxy may share the policy and apply the rest.
fn report_unapplied(decision: &Decision<'_>, message: &str) {
    static LOG: Throttle = Throttle::new(1, Duration::from_hours(1));
    if LOG.admit().is_some() {
        tracing::warn!(domain = decision.policy.domain, "{message}");
    }
}
