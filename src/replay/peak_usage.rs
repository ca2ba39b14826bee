//! Measures each key's peak usage of a limit during a replay, as if no request had been refused.

use std::time::Duration;

use foldhash::HashMap;
use tidegate_engine::{
    engine::LimitStatus,
    limit::{Algorithm, Counter, ExpiringCounterState, Period, PlanId, RawCounterState, Time},
    policy::{CostSource, EffectiveLimit},
    store::Charge,
};

use super::{distinct_values::RecentDistinctValues, key_sample::SampledMaximumsByKey, logged_request::LoggedRequest};

const TOP_PEAK_KEY_COUNT: usize = 10;

pub struct PeakUsageTracker {
    pub plan: PlanId,
    /// This is the limit's period if the limit counts distinct values.
    distinct_period: Option<Duration>,
    counters: HashMap<u64, CounterWithPeakUsage>,
    /// Expired counters are removed when the map of counters reaches this size.
    sweep_at_counter_count: usize,
    pub sampled_peaks: SampledMaximumsByKey,
    /// Lists the keys with the highest peaks as (peak, key identity, key description), in descending order of peak.
    pub top_keys: Vec<(u64, u64, String)>,
    pub has_estimated_peak: bool,
}

#[derive(Default)]
struct CounterWithPeakUsage {
    state: RawCounterState,
    /// A `distinct` limit uses this in place of `state`.
    distinct_values: Option<Box<RecentDistinctValues>>,
    expires_at: Time,
    peak_usage: u64,
}

/// Says what a request's logged outcome does to its charge.
#[derive(Clone, Copy)]
enum Settlement {
    Keep,
    Refund,
    Reset,
}

impl CounterWithPeakUsage {
    /// Charges a cost and settles it. Returns the usage in between.
    fn charge_cost(&mut self, algorithm: &Algorithm, cost: u64, settlement: Settlement, now: Time) -> u64 {
        // The real limit counts while the cost fits, because an uncapped `sliding` limit keeps coarser times. It would
        // show a peak above the limit for a key that is never refused.
        let counter_under = |algorithm: &Algorithm| Counter::from_state(algorithm, &self.state, now).ok();
        let real = counter_under(algorithm).filter(|counter| counter.fits(cost));
        let Some(mut counter) = real.or_else(|| counter_under(&algorithm.for_peak_measurement())) else {
            return 0;
        };
        counter.charge(cost);
        let used = counter.used();
        match settlement {
            Settlement::Keep => {}
            Settlement::Refund => counter.refund(cost, now),
            Settlement::Reset => counter.clear(),
        }
        if let Some(ExpiringCounterState { state, expires_at }) = counter.changed_state() {
            // A window that starts on a key's own day depends on the one before it.
            (self.state, self.expires_at) =
                (state, algorithm.billing_cycle().map_or(expires_at, |_| counter.kept_until()));
        }
        used
    }

    /// Charges a distinct value and settles it. Returns the usage in between, and whether that is an estimate.
    fn charge_value(&mut self, period: Duration, fingerprint: u64, settlement: Settlement, now: Time) -> (u64, bool) {
        let values = self.distinct_values.get_or_insert_default();
        values.charge(fingerprint, now, period);
        let usage = (values.count(), values.is_estimate());
        match settlement {
            Settlement::Keep => {}
            Settlement::Refund => values.refund(fingerprint),
            Settlement::Reset => **values = RecentDistinctValues::default(),
        }
        self.expires_at = if values.count() == 0 { now } else { now + period };
        usage
    }
}

impl PeakUsageTracker {
    pub fn new(limit: EffectiveLimit<'_>) -> Self {
        let algorithm = limit.algorithm();
        Self {
            distinct_period: limit.period().filter(|_| algorithm.counts_distinct_values()).map(Period::duration),
            plan: limit.plan(),
            counters: HashMap::default(),
            sweep_at_counter_count: 0,
            sampled_peaks: SampledMaximumsByKey::default(),
            top_keys: Vec::new(),
            has_estimated_peak: false,
        }
    }

    pub fn record_usage(
        &mut self,
        &LimitStatus { limit, reading, .. }: &LimitStatus<'_>,
        charge: &Charge,
        entry: &LoggedRequest,
        now: Time,
        describe_key: impl FnOnce() -> String,
    ) {
        if self.counters.len() >= self.sweep_at_counter_count {
            self.counters.retain(|_, tracked| now < tracked.expires_at);
            self.sweep_at_counter_count = 2 * self.counters.len() + 1024;
        }
        let identity = charge.key.stable_hash();
        let tracked = self.counters.entry(identity).or_default();
        if tracked.expires_at <= now {
            *tracked = CounterWithPeakUsage { peak_usage: tracked.peak_usage, ..CounterWithPeakUsage::default() };
        }
        let cost = match &limit.cost {
            CostSource::Reported { name, .. } => entry.usage().cost(name, limit).unwrap_or(charge.cost),
            CostSource::Tokens(cost) => {
                let tokens = entry.outcome().and_then(|outcome| entry.usage().tokens(outcome));
                tokens.and_then(|tokens| cost.of(tokens, charge.price_row)).unwrap_or(charge.cost)
            }
            _ => charge.cost,
        };
        let settlement = match limit.settlement.as_ref().zip(entry.outcome()) {
            Some((config, outcome)) if config.reset_on.contains(outcome) => Settlement::Reset,
            Some((config, outcome)) if config.refund_on.contains(outcome) => Settlement::Refund,
            _ => Settlement::Keep,
        };
        let (used, is_estimate) = match self.distinct_period {
            Some(period) => tracked.charge_value(period, cost, settlement, now),
            // Only the engine knows which send a verification belongs to, so this peak stops at the limit.
            None if limit.conversion_recipient().is_some() => (reading.map_or(0, |reading| reading.used), false),
            None => (tracked.charge_cost(&charge.algorithm, cost, settlement, now), false),
        };
        if used > tracked.peak_usage {
            tracked.peak_usage = used;
            self.has_estimated_peak |= is_estimate;
            self.sampled_peaks.record_max(identity, used);
            self.update_top_keys(identity, used, describe_key);
        }
    }

    fn update_top_keys(&mut self, identity: u64, peak: u64, describe_key: impl FnOnce() -> String) {
        if self.top_keys.get(TOP_PEAK_KEY_COUNT - 1).is_some_and(|&(lowest, ..)| peak <= lowest) {
            return;
        }
        match self.top_keys.iter_mut().find(|(_, entry_identity, _)| *entry_identity == identity) {
            Some((entry_peak, ..)) => *entry_peak = peak.max(*entry_peak),
            None => self.top_keys.push((peak, identity, describe_key())),
        }
        self.top_keys.sort_by_key(|&(peak, ..)| std::cmp::Reverse(peak));
        self.top_keys.truncate(TOP_PEAK_KEY_COUNT);
    }
}
