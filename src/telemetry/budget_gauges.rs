//! Exports each budget's spend and ceiling as gauges, which are set when the metrics are read.

use metrics::Gauge;
use parking_lot::Mutex;
use tidegate_engine::{
    limit::{Money, Time},
    policy::{EffectiveLimit, Limit, Rule},
    store::CounterReading,
};

use super::per_worker::PerWorker;

pub struct BudgetGauges {
    spent: Gauge,
    ceiling: Gauge,
    is_per_key: bool,
    unpublished: PerWorker<Option<BudgetSummary>>,
    published: Mutex<BudgetSummary>,
}

/// Sums up any number of readings of one budget.
#[derive(Clone, Copy, Default)]
struct BudgetSummary {
    read_at: Time,
    ceiling: u64,
    /// A per-key budget reports its highest spender. This pair then holds the most that any one key has spent in an
    /// open window, and that window's end. It is `None` until the budget has been read.
    window_end_and_spend: Option<(Time, u64)>,
}

impl BudgetGauges {
    pub fn new(domain: &str, rule: &Rule, limit: &Limit) -> Self {
        // The gauges name the limit by its storage key prefix, which stays the same when the budget's amount is edited.
        let name = limit.counter_prefix.rsplit(':').next().unwrap_or_default();
        let labels = [("domain", domain.to_owned()), ("rule", rule.name.clone()), ("limit", name.to_owned())];
        let ceiling = EffectiveLimit::without_overrides(limit).amount();
        Self {
            ceiling: metrics::gauge!("tidegate_budget_ceiling", &labels),
            spent: metrics::gauge!("tidegate_budget_spent", &labels),
            is_per_key: !rule.key.is_empty(),
            unpublished: PerWorker::default(),
            published: Mutex::new(BudgetSummary { ceiling, ..BudgetSummary::default() }),
        }
    }

    pub fn record(&self, reading: CounterReading, ceiling: u64) {
        let window_end_and_spend = Some((reading.read_at + reading.reset_after, reading.used));
        let latest = BudgetSummary { read_at: reading.read_at, ceiling, window_end_and_spend };
        let mut summary = self.unpublished.own();
        *summary = Some(summary.map_or(latest, |earlier| self.merge(earlier, latest)));
    }

    pub fn flush_to_metrics(&self) {
        let mut published = self.published.lock();
        let mut summaries: Vec<_> = self.unpublished.all().filter_map(|mut summary| summary.take()).collect();
        summaries.sort_by_key(|summary| summary.read_at);
        *published = summaries.into_iter().fold(*published, |earlier, later| self.merge(earlier, later));
        self.ceiling.set(Money(published.ceiling).to_f64());
        if let Some((_, spent)) = published.window_end_and_spend {
            self.spent.set(Money(spent).to_f64());
        }
    }

    fn merge(&self, earlier: BudgetSummary, mut later: BudgetSummary) -> BudgetSummary {
        if self.is_per_key {
            let now = later.read_at.max(earlier.read_at);
            let both = [earlier, later].into_iter().filter_map(|summary| summary.window_end_and_spend);
            later.window_end_and_spend = both.max_by_key(|&(end, spent)| (now < end, spent));
        }
        later
    }
}
