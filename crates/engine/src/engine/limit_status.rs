//! Describes the state of one counter after a decision, and derives its limit's verdict from that state.

use std::time::Duration;

use super::Verdict;
use crate::{
    limit::WaitTime,
    policy::{EffectiveLimit, Limit, OverLimitAction, Rule},
    store::{CounterReading, OnStoreError},
};

/// Clients are told to retry after this long during a store outage. The value is a guess, as outages have no known end.
const STORE_OUTAGE_RETRY_AFTER: WaitTime = WaitTime::For(Duration::from_secs(1));
/// Caps the wait reported for a concurrency slot, because most slots are freed long before they expire.
const MAX_CONCURRENCY_RETRY_AFTER: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
pub struct LimitStatus<'p> {
    pub rule_index: usize,
    pub rule: &'p Rule,
    pub limit: &'p Limit,
    /// Holds the limit as it applied to this request, under its plan and any operator override.
    pub effective: EffectiveLimit<'p>,
    /// Identifies the part of the request, such as an Envoy descriptor, that supplied the counter's key.
    pub descriptor_index: usize,
    /// The reading is `None` if the store was down and no fallback counted the charge.
    pub reading: Option<CounterReading>,
    /// Is true if the limit cannot refuse the request, because the cost is negative or the request has just solved the
    /// limit's challenge.
    pub(super) is_enforcement_waived: bool,
    /// For a budget with no key, this hash stands for the value that sets the price, or else for the client's address.
    pub(super) spender_hash: u64,
}

impl<'p> LimitStatus<'p> {
    pub(super) fn new(rule_index: usize, rule: &'p Rule, limit: &'p Limit, effective: EffectiveLimit<'p>) -> Self {
        Self {
            rule_index,
            rule,
            limit,
            effective,
            descriptor_index: 0,
            reading: None,
            is_enforcement_waived: false,
            spender_hash: 0,
        }
    }

    pub(super) fn set_reading(&mut self, reading: Option<CounterReading>) {
        self.reading = reading;
        // A budget with a lowered ceiling has room again in its next window, so the wait ends there at the latest.
        if let Some(reading) = self.reading.as_mut().filter(|_| self.limit.is_budget() && self.effective.is_lowered()) {
            reading.retry_after = reading.retry_after.min(WaitTime::For(reading.reset_after));
        }
        if let Some(reading) = self.reading.as_mut().filter(|_| self.limit.limits_concurrency()) {
            reading.reset_after = reading.reset_after.min(MAX_CONCURRENCY_RETRY_AFTER);
            if let WaitTime::For(wait) = &mut reading.retry_after {
                *wait = MAX_CONCURRENCY_RETRY_AFTER.min(*wait);
            }
        }
    }

    /// Returns the verdict of this limit alone, ignoring whether the limit is in shadow mode.
    pub fn verdict(&self) -> Verdict {
        match (&self.limit.action, self.reading) {
            (OverLimitAction::Tag, _) => Verdict::Allow,
            _ if self.store_failed_with_mode(OnStoreError::Deny) => Verdict::Unavailable,
            _ if !self.is_exceeded() => Verdict::Allow,
            // During a store outage, a client can exceed this instance's fraction of a limit without exceeding the
            // whole limit. The request is then rejected, but the client is not banned.
            (OverLimitAction::Reject, _)
            | (OverLimitAction::Ban { .. }, Some(CounterReading { ban_remaining: None, .. })) => Verdict::Reject,
            (OverLimitAction::Challenge(_), _) => Verdict::Challenge,
            (OverLimitAction::Ban { .. }, Some(CounterReading { ban_remaining: Some(WaitTime::Never), .. })) => {
                Verdict::Block
            }
            (OverLimitAction::Ban { .. }, _) => Verdict::Ban,
        }
    }

    /// Returns whether the store failed, so that the reading is missing or is this instance's alone.
    pub fn is_counted_without_store(&self) -> bool {
        self.reading.is_none_or(|reading| reading.is_fallback)
    }

    /// Says how a `conversion` limit comes to have its room. It is `None` for other limits, and while the store is
    /// down, because an instance then has only a share of the room.
    pub fn describe_conversion(&self) -> Option<String> {
        let reading = self.reading.filter(|reading| !reading.is_fallback)?;
        Some(self.effective.algorithm().as_conversion()?.describe_room(reading.used, reading.remaining))
    }

    pub fn is_exceeded(&self) -> bool {
        !self.is_enforcement_waived && self.reading.is_some_and(|reading| !reading.cost_fits)
    }

    /// Returns whether the limit rejects a model call whose reservation is more than the whole limit.
    pub(super) fn can_never_fit_tokens(&self, reserved: u64) -> bool {
        self.limit.counts_tokens()
            && !self.limit.is_shadow_mode
            && !self.limit.is_balance()
            && (1..reserved).contains(&self.effective.algorithm().capacity())
            && self.verdict() == Verdict::Reject
            && (self.retry_wait() == WaitTime::Never || self.effective.has_own_numbers())
    }

    /// Returns the time until this limit would neither reject nor ban the same request.
    pub(super) fn retry_wait(&self) -> WaitTime {
        match (&self.limit.action, self.reading) {
            (OverLimitAction::Tag, _) => WaitTime::NONE,
            _ if self.store_failed_with_mode(OnStoreError::Deny) => STORE_OUTAGE_RETRY_AFTER,
            (OverLimitAction::Reject, Some(reading)) => reading.retry_after,
            (OverLimitAction::Ban { .. }, Some(reading)) => {
                reading.retry_after.max(reading.ban_remaining.unwrap_or(WaitTime::NONE))
            }
            _ => WaitTime::NONE,
        }
    }

    /// Returns the time until a temporary ban ends, or otherwise until the counter's remaining quota next grows. A
    /// balance has no such time.
    pub fn time_until_reset(&self) -> Option<Duration> {
        self.reading
            .filter(|_| !self.limit.is_balance())
            .map(|reading| if let Some(WaitTime::For(ban)) = reading.ban_remaining { ban } else { reading.reset_after })
    }

    /// Returns whether the store failed to count this limit and the limit's `on_store_error` setting `mode` applies.
    pub(super) fn store_failed_with_mode(&self, mode: OnStoreError) -> bool {
        self.reading.is_none()
            && !self.is_enforcement_waived
            && !matches!(self.limit.action, OverLimitAction::Tag)
            && self.limit.on_store_error == mode
    }
}
