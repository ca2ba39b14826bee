//! Holds everything outside the policy file that can change a limit's numbers, and decides which of it applies.

use arc_swap::ArcSwap;
use foldhash::HashMap;

use super::{KeyAmounts, Limit};
use crate::store::Key;

#[derive(Debug, Default)]
pub struct LimitOverrides {
    /// Maps the prefix of a budget's counter names to the spending cap that an operator set for the current window.
    budget_ceilings: ArcSwap<HashMap<String, u64>>,
    pub key_amounts: KeyAmounts,
}

impl LimitOverrides {
    /// Returns the amount that an operator has set for one counter of a limit.
    ///
    /// A key's own amount outranks a budget's ceiling, which stands in for the policy's amount. The ceiling wins if it
    /// is zero, because a trip must stop everybody, and if the budget has no key and so has only the one counter.
    pub fn amount_for(&self, limit: &Limit, key: &Key) -> Option<u64> {
        match self.budget_ceiling(limit) {
            Some(ceiling) if ceiling == 0 || key.is_shared_by_all_clients() => Some(ceiling),
            _ if limit.is_balance() => None,
            ceiling => self.key_amounts.amount_for(&limit.counter_prefix, key).or(ceiling),
        }
    }

    pub fn budget_ceiling(&self, limit: &Limit) -> Option<u64> {
        limit.is_budget().then(|| self.budget_ceilings.load().get(&limit.counter_prefix).copied())?
    }

    pub fn set_budget_ceiling(&self, counter_prefix: &str, ceiling: Option<u64>) {
        self.budget_ceilings.rcu(|old| {
            let mut ceilings = HashMap::clone(old);
            ceilings.remove(counter_prefix);
            ceilings.extend(ceiling.map(|ceiling| (counter_prefix.into(), ceiling)));
            ceilings
        });
    }
}
