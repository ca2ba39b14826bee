//! Watches budgets, quotas and balances, and raises each of their alerts once across all instances.
//!
//! A decision that sees a level reached adds a pending alert. Off the request path, the instance then tries to claim the
//! alert in the outbox, and only the instance whose claim is granted raises it.

mod claim;
mod level;
mod raise;
mod seen_levels;
mod sweep;
mod watcher;

pub use self::level::AlertLevel;
pub(super) use self::watcher::{AlertWatcher, ReadingSource};
use crate::limit::{Money, TimeWindow};

/// Says what an alert is about, which decides its wording and the unit of its amounts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AlertSubject {
    Budget,
    Balance,
    /// A quota is any limit that does not count money.
    Quota,
}

#[derive(Clone, Debug)]
pub struct LimitAlert {
    /// Identifies the alert uniquely. Every instance computes the same ID for the same alert.
    pub id: String,
    pub subject: AlertSubject,
    pub rule_name: String,
    /// Describes the limit to a reader, with the numbers that are in force for the key.
    pub limit_label: String,
    /// Lists the key's attribute values, with private values masked. The string is empty for a limit with no key.
    pub masked_key: String,
    pub plan: Option<String>,
    pub level: AlertLevel,
    pub used: u64,
    /// This is the limit in force, or what a balance held after its latest top-up.
    pub ceiling: u64,
    /// For a limit without windows this is the period before the alert, and for a balance the time since its top-up.
    pub window: TimeWindow,
    pub is_shadow_mode: bool,
}

impl LimitAlert {
    /// Formats one of the alert's amounts as a decimal number, in currency units if it is money.
    pub fn format_amount(&self, amount: u64) -> String {
        if self.subject == AlertSubject::Quota { amount.to_string() } else { Money(amount).to_string() }
    }

    pub fn remaining(&self) -> u64 {
        self.ceiling.saturating_sub(self.used)
    }
}
