//! Builds the headers that tell each proxy a bandwidth limit, and warns of settings that the proxy cannot apply.

use std::time::Duration;

use http::{HeaderName, HeaderValue};
use tidegate_engine::{engine::Decision, log_throttle::LogThrottle, policy::Bandwidth};

use super::response::Headers;

/// Envoy's fault filter reads a download rate in KiB/s from the first header, and from the second the percentage of
/// requests to throttle, which could turn the limit off.
pub const ENVOY_BANDWIDTH_HEADERS: [&str; 2] =
    ["x-envoy-fault-throughput-response", "x-envoy-fault-throughput-response-percentage"];

/// Returns the request header that makes Envoy's fault filter limit the download rate.
pub fn envoy_bandwidth_header(decision: &Decision<'_>, is_connection: bool) -> Option<(HeaderName, HeaderValue)> {
    static UNSUPPORTED_BY_ENVOY: UnsupportedBandwidthWarning =
        UnsupportedBandwidthWarning::new("Envoy applies only a bandwidth's `download`, and `tcp_proxy` not even that");
    let Bandwidth { download_bytes_per_second: download, upload_bytes_per_second: upload, unthrottled_bytes: after } =
        decision.bandwidth;
    UNSUPPORTED_BY_ENVOY.warn_if(upload.is_some() || after > 0 || (is_connection && download.is_some()), decision);
    // Envoy treats a rate of 0, or a rate too large for 32 bits, as no limit.
    let kibibytes = (download?.get() / 1024).clamp(1, u32::MAX.into());
    Some((HeaderName::from_static(ENVOY_BANDWIDTH_HEADERS[0]), kibibytes.into()))
}

pub fn nginx_bandwidth_headers(decision: &Decision<'_>, is_connection: bool) -> Headers {
    static UNTHROTTLED_BYTES_UNSUPPORTED: UnsupportedBandwidthWarning =
        UnsupportedBandwidthWarning::new("NGINX applies a bandwidth's `after` only to HTTP");
    static UNSUPPORTED_UPLOAD: UnsupportedBandwidthWarning =
        UnsupportedBandwidthWarning::new("NGINX applies a bandwidth's `upload` only in `stream`");
    let Bandwidth { download_bytes_per_second: download, upload_bytes_per_second: upload, unthrottled_bytes: after } =
        decision.bandwidth;
    UNTHROTTLED_BYTES_UNSUPPORTED.warn_if(is_connection && after > 0, decision);
    UNSUPPORTED_UPLOAD.warn_if(!is_connection && upload.is_some(), decision);
    let numbers = [
        ("x-tidegate-download", download.map_or(0, u64::from)),
        ("x-tidegate-upload", upload.map_or(0, u64::from)),
        ("x-tidegate-after", after),
    ];
    let nonzero = numbers.into_iter().filter(|&(_, number)| number > 0);
    nonzero.map(|(name, number)| (HeaderName::from_static(name), number.into())).collect()
}

pub fn warn_of_forward_auth_bandwidth(decision: &Decision<'_>) {
    static UNSUPPORTED: UnsupportedBandwidthWarning =
        UnsupportedBandwidthWarning::new("forward auth applies no bandwidth");
    let Bandwidth { download_bytes_per_second: download, upload_bytes_per_second: upload, .. } = decision.bandwidth;
    UNSUPPORTED.warn_if(download.or(upload).is_some(), decision);
}

/// Warns that a proxy cannot apply a bandwidth setting. The warning is logged only once an hour, since another proxy
/// may share the policy and apply that setting.
struct UnsupportedBandwidthWarning(&'static str, LogThrottle);

impl UnsupportedBandwidthWarning {
    const fn new(message: &'static str) -> Self {
        Self(message, LogThrottle::new(1, Duration::from_hours(1)))
    }

    fn warn_if(&self, applies: bool, decision: &Decision<'_>) {
        if applies && self.1.should_log().is_some() {
            tracing::warn!(domain = decision.policy.domain, "{}", self.0);
        }
    }
}
