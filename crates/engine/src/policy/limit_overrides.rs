//! Holds everything outside the policy file that can change a limit's numbers.

use foldhash::HashMap;

use super::Limit;
use crate::store::Key;

#[derive(Debug, Default)]
pub struct LimitOverrides {
    /// Maps the prefix of a budget's counter names to the spending cap that an operator set for the current window.
    pub budget_ceilings: HashMap<String, u64>,
}

impl LimitOverrides {
    /// Returns the amount that an operator has set for one counter of a limit.
    pub fn amount_for(&self, limit: &Limit, _key: &Key) -> Option<u64> {
        limit.is_budget().then(|| self.budget_ceilings.get(&limit.counter_prefix).copied())?
    }
}
