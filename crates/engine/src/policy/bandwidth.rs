//! Defines bandwidth limits, which the proxy applies to one request or connection.

use std::num::NonZeroU64;

use super::{InvalidRequestReason, PlanTable};
use crate::request::RequestAttributes;

#[derive(Debug)]
pub enum BandwidthLimit {
    ForAll(Bandwidth),
    ByPlan(PlanTable<Bandwidth>),
}

impl BandwidthLimit {
    pub fn for_request(&self, attributes: &RequestAttributes<'_>) -> Result<Bandwidth, InvalidRequestReason> {
        match self {
            Self::ForAll(rates) => Ok(*rates),
            Self::ByPlan(table) => Ok(table.row_for(attributes)?.numbers),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Bandwidth {
    /// The proxy sends at most this many bytes per second to the client.
    pub download_bytes_per_second: Option<NonZeroU64>,
    /// The proxy accepts at most this many bytes per second from the client.
    pub upload_bytes_per_second: Option<NonZeroU64>,
    /// The proxy sends this many bytes of a download at full speed before it starts to throttle.
    pub unthrottled_bytes: u64,
}

impl Bandwidth {
    /// Returns the lower rate in each direction. `unthrottled_bytes` comes from the limit with the lower download rate.
    pub fn stricter(self, other: Self) -> Self {
        let slower = std::cmp::min_by_key(self, other, |rates| {
            (rates.download_bytes_per_second.is_none(), rates.download_bytes_per_second, rates.unthrottled_bytes)
        });
        Self {
            upload_bytes_per_second: self
                .upload_bytes_per_second
                .into_iter()
                .chain(other.upload_bytes_per_second)
                .min(),
            ..slower
        }
    }
}
