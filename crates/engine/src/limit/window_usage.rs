//! What a counter records besides its count, so that usage can be reported without the request that was counted.

use std::num::NonZeroU32;

use xxhash_rust::xxh3::xxh3_64;

use super::TimeWindow;

/// Identifies a row of a limit's table by a hash of the row's name. Counters and tickets store it, so the hash must not
/// change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct PlanId(pub u32);

impl PlanId {
    /// This stands for a table's `default`, and for the numbers of a limit that has no table.
    pub const DEFAULT: Self = Self(0);

    pub fn of_name(name: &[u8]) -> Self {
        let [a, b, c, d, ..] = xxh3_64(name).to_le_bytes();
        Self(NonZeroU32::new(u32::from_le_bytes([a, b, c, d])).unwrap_or(NonZeroU32::MIN).get())
    }

    pub(super) fn from_state(number: u64) -> Self {
        Self(number.try_into().unwrap_or_default())
    }
}

/// Holds the limit under which a counter was last changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecordedLimit {
    pub amount: u64,
    pub plan: PlanId,
}

impl RecordedLimit {
    pub(super) fn from_state(amount: u64, plan: u64) -> Self {
        Self { amount, plan: PlanId::from_state(plan) }
    }
}

/// Says how much one key used in one window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WindowUsage {
    pub window: TimeWindow,
    pub used: u64,
    /// This may be `None` if the limit had no `retain`.
    pub limit: Option<u64>,
    /// This is `None` if the limit had no table and no `retain`.
    pub plan: Option<PlanId>,
}

impl WindowUsage {
    pub(super) fn new(window: TimeWindow, used: u64, recorded: RecordedLimit) -> Self {
        Self { window, used, limit: Some(recorded.amount), plan: Some(recorded.plan) }
    }
}
