//! Reads the levels in a limit's `alert_at`.

use super::{node::YamlNode, quantities};
use crate::policy::{AmountUnit, Diagnostic};

/// Returns the percentages below 100 and, for a balance, the amounts left above zero. The levels left out are the limit
/// itself, which always alerts.
pub fn read_alert_levels(node: &YamlNode, is_balance: bool) -> Result<(Vec<u8>, Vec<u64>), Diagnostic> {
    let (mut percentages, mut amounts_left) = (Vec::new(), Vec::new());
    for level in node.items() {
        if is_balance && !level.trimmed_text("a percentage or an amount")?.ends_with(['%', '％']) {
            amounts_left.push(quantities::read_amount(level, AmountUnit::Money)?);
        } else {
            percentages.push(quantities::read_percentage(level)?);
        }
    }
    percentages.retain(|&percent| percent < 100);
    percentages.sort_unstable();
    percentages.dedup();
    amounts_left.retain(|&amount| amount > 0);
    Ok((percentages, amounts_left))
}
