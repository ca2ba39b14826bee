//! Reads every budget periodically, so that its gauges and alerts do not depend on this instance's own requests.

use super::{BudgetCounter, Domain, Engine};

impl Engine {
    /// Reads every budget, so that gauges and alerts reflect refunds, new windows and other instances' spending. For a
    /// budget that is counted per key, no key's spending is read, and only the current window is reported.
    pub async fn read_budgets<'d>(&self, domain: &'d Domain) -> Vec<BudgetCounter<'d>> {
        let mut counters = self.budget_counters(domain);
        self.read_budget_counters(&mut counters).await;
        for counter @ BudgetCounter { status, key } in &counters {
            let newly_spent = domain.alert_watcher.spent_since_last_read(key, status).unwrap_or(0);
            domain.record_usage(&counter.read_charge(), status, newly_spent, String::new);
        }
        counters
    }
}
