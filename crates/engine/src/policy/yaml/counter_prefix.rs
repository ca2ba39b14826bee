//! Derives the name of a limit's counters from its settings.

use std::fmt::Write;

use super::PolicyParseContext;
use crate::{
    limit::Kind,
    policy::{CostSource, Limit, OverLimitAction, TokenCost},
    store::escape_name_for_key,
};

/// Builds [`Limit::counter_prefix`]. The prefix is part of keys in the store, so its format must not change.
pub fn build_counter_prefix(rule_prefix: &str, kind: &str, limit: &Limit, context: &PolicyParseContext<'_>) -> String {
    let mut prefix = match limit.numbers.algorithm.kind() {
        // A balance's name depends on no option, so that no edit can lose a customer's money.
        Kind::Balance => return format!("{rule_prefix}:{kind}"),
        Kind::Anchored => format!("{rule_prefix}:anchored-{kind}"),
        _ => format!("{rule_prefix}:{kind}"),
    };
    prefix.extend(limit.period.map(|period| format!(".{period}")));
    prefix.push_str(match limit.action {
        OverLimitAction::Reject => "",
        OverLimitAction::Tag => ".tag",
        OverLimitAction::Challenge(_) => ".challenge",
        OverLimitAction::Ban { .. } => ".ban",
    });
    if limit.counts_refused_attempts && !matches!(limit.action, OverLimitAction::Ban { .. }) {
        prefix.push_str(".attempts");
    }
    if limit.is_shadow_mode {
        prefix.push_str(".shadow");
    }
    // The cost source comes last, because an attribute's name may contain dots.
    let name_of = |id| context.schema[id].name.as_str();
    let (source, name) = match &limit.cost {
        CostSource::Caller => ("", ""),
        CostSource::Constant(_) if limit.limits_concurrency() || limit.conversion_recipient().is_some() => ("", ""),
        CostSource::Constant(_) => (".cost", ""),
        CostSource::Attribute(id) => (".cost=", name_of(*id)),
        CostSource::Prices(prices) => (".by=", name_of(prices.attribute)),
        CostSource::Provider(prices) => (".by=", name_of(prices.country_attribute)),
        CostSource::DistinctValue(id) => (".of=", name_of(*id)),
        CostSource::Reported { name, .. } => (".reported=", &**name),
        CostSource::Tokens(cost) => match &**cost {
            TokenCost::Count(counted) => (".tokens=", counted.name()),
            TokenCost::Priced { prices, .. } => (".by=", name_of(prices.attribute())),
        },
    };
    write!(prefix, "{source}{}", escape_name_for_key(name)).ok();
    prefix
}
