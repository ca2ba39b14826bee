//! Reads the levels in a limit's `alert_at`.

use super::{limit_entry_kind::LimitEntryKind, node::YamlNode, options::LimitOptions, quantities};
use crate::{
    limit::Kind,
    policy::{AmountUnit, Diagnostic},
};

/// Unless its policy says otherwise, a balance alerts when this share of its latest top-up has gone.
const LOW_BALANCE_PERCENTAGE: u8 = 90;

/// Returns a limit's percentages, which are `None` if it raises no alerts, and a balance's amounts left.
pub fn read_alert_at(
    kind: LimitEntryKind,
    options: &LimitOptions<'_, '_, '_>,
) -> Result<(Option<Vec<u8>>, Vec<u64>), Diagnostic> {
    let is_money_entry = |entry: &YamlNode| {
        let mut keys = entry.entries("").unwrap_or_default().iter().filter_map(|(key, _)| key.trimmed_text("").ok());
        keys.any(|key| {
            LimitEntryKind::all().any(|kind| kind.counts_money() && key.eq_ignore_ascii_case(kind.policy_key()))
        })
    };
    let rule_counts_money =
        || options.inherited_from_rule.peek("limits").is_some_and(|limits| limits.items().iter().any(is_money_entry));
    let levels = match kind {
        LimitEntryKind::Limit(Kind::Concurrent | Kind::Conversion) => None,
        // In a rule that counts money, the rule's own `alert_at` is meant for the money alone.
        _ if !kind.counts_money() && rule_counts_money() => options.own.get_and_mark_used("alert_at"),
        _ => options.get_and_mark_used("alert_at"),
    };
    let is_balance = kind == LimitEntryKind::Limit(Kind::Balance);
    let Some(levels) = levels else {
        let low_balance = is_balance.then_some(LOW_BALANCE_PERCENTAGE);
        return Ok((kind.counts_money().then(|| low_balance.into_iter().collect()), Vec::new()));
    };
    read_alert_levels(levels, is_balance).map(|(percentages, amounts)| (Some(percentages), amounts))
}

/// Returns the percentages below 100 and, for a balance, the amounts left above zero. The levels left out are the limit
/// itself, which always alerts.
fn read_alert_levels(node: &YamlNode, is_balance: bool) -> Result<(Vec<u8>, Vec<u64>), Diagnostic> {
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
