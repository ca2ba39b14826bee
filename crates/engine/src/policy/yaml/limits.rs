//! Reads the entries of a rule's `limits` list.

use foldhash::HashMap;

use super::{
    Diagnostics, PolicyParseContext, actions, alert_levels,
    algorithms::{self, ParsedAlgorithm},
    attributes, bandwidth, costs,
    counter_prefix::build_counter_prefix,
    limit_entry_kind::{LimitEntryKind, read_limit_kind},
    limit_warnings::likely_mistake,
    node::{YamlFields, YamlNode},
    options::{self, LimitOptions, ReadTrackingYamlFields},
    refusal_body, storage,
};
use crate::{
    limit::{CountedQuantity, Kind},
    policy::{AmountUnit, BandwidthLimit, CostSource, Diagnostic, Limit, LimitNumbers, OverLimitAction},
    store::{CounterPlacement, escape_name_for_key},
};

const PAYMENT_REQUIRED: u16 = 402;

#[derive(Default)]
pub struct ParsedRuleLimits {
    pub limits: Vec<Limit>,
    pub bandwidth: Vec<BandwidthLimit>,
    /// This is true if the rule has at least one limit and all of its limits are in shadow mode.
    pub all_in_shadow_mode: bool,
}

enum LimitEntry {
    Limit(Box<Limit>),
    Bandwidth { rates: BandwidthLimit, shadow: bool },
}

/// Returns the keys that are valid on a limit but not on a rule.
pub fn limit_only_yaml_keys() -> impl Iterator<Item = &'static str> {
    LimitEntryKind::all().map(LimitEntryKind::policy_key).chain(options::algorithm_parameter_names())
}

pub fn read_rule_limits(
    rule: &YamlFields<'_>,
    name: &str,
    context: &PolicyParseContext<'_>,
    diagnostics: &mut Diagnostics,
) -> ParsedRuleLimits {
    let known_keys: Vec<_> = limit_only_yaml_keys().chain(options::limit_option_names()).collect();
    let rule_prefix = format!("{}:{}", escape_name_for_key(context.domain), escape_name_for_key(name));
    let (nodes, defaults) = (rule.list("limits"), ReadTrackingYamlFields::new(rule));
    let (mut entries, mut line_by_counter_prefix, mut all_read) =
        (ParsedRuleLimits::default(), HashMap::default(), true);
    for node in nodes {
        let fields = node.fields("a limit such as `{ fixed: 100/minute }`", &known_keys);
        match diagnostics
            .record(fields.and_then(|fields| read_limit_entry(node, &fields, &defaults, &rule_prefix, context)))
        {
            None => all_read = false,
            Some(LimitEntry::Bandwidth { shadow: true, .. }) => {}
            Some(LimitEntry::Bandwidth { rates, .. }) => entries.bandwidth.push(rates),
            Some(LimitEntry::Limit(limit)) => {
                if let Some(line) = line_by_counter_prefix.insert(limit.counter_prefix.clone(), node.at.line) {
                    let message = format!(
                        "this limit would share its counter with the one on line {line}: only their numbers differ"
                    );
                    diagnostics.add(node.error(message, "keep the stricter one, or move one to a rule of its own"));
                }
                if let Some((message, help)) = likely_mistake(&limit, rule, context) {
                    diagnostics.add(node.error(message, help).into_warning());
                }
                entries.limits.push(*limit);
            }
        }
    }
    if all_read {
        diagnostics.record(defaults.check_all_used(|| "no limit of this rule can use".into()));
    }
    let enforces = !entries.bandwidth.is_empty() || entries.limits.iter().any(|limit| !limit.is_shadow_mode);
    ParsedRuleLimits { all_in_shadow_mode: !nodes.is_empty() && !enforces, ..entries }
}

fn read_limit_entry<'n>(
    node: &YamlNode,
    fields: &YamlFields<'n>,
    defaults: &ReadTrackingYamlFields<'_, 'n>,
    rule_prefix: &str,
    context: &PolicyParseContext<'_>,
) -> Result<LimitEntry, Diagnostic> {
    let (kind, value) = read_limit_kind(node, fields)?;
    let options = LimitOptions { own: ReadTrackingYamlFields::new(fields), inherited_from_rule: defaults };
    let read_as = |counter_kind| read_limit(node, (kind, value), counter_kind, &options, rule_prefix, context);
    let entry = match kind {
        LimitEntryKind::Bandwidth => LimitEntry::Bandwidth {
            rates: bandwidth::read_bandwidth(value, context.schema)?,
            shadow: read_shadow_mode(&options)?,
        },
        LimitEntryKind::Budget => LimitEntry::Limit(read_as(Kind::Fixed)?.into()),
        LimitEntryKind::Limit(counter_kind) => LimitEntry::Limit(read_as(counter_kind)?.into()),
    };
    options.own.check_all_used(|| format!("this `{}` limit cannot use", kind.policy_key()))?;
    Ok(entry)
}

fn read_limit<'n>(
    node: &YamlNode,
    (entry_kind, value): (LimitEntryKind, &'n YamlNode),
    kind: Kind,
    options: &LimitOptions<'_, '_, 'n>,
    rule_prefix: &str,
    context: &PolicyParseContext<'_>,
) -> Result<Limit, Diagnostic> {
    let policy_key = entry_kind.policy_key();
    let counts_money = entry_kind.counts_money();
    let counts_only_allowed =
        counts_money || matches!(kind.measure(), CountedQuantity::Slots | CountedQuantity::UnverifiedSends);
    let shadow = read_shadow_mode(options)?;
    let action = actions::read_action(node, options, rule_prefix, shadow, context)?;
    if counts_only_allowed && matches!(action, OverLimitAction::Ban { .. }) {
        let message = format!("a `{policy_key}` limit cannot ban, since a ban clears its counter");
        return Err(node.error(message, "ban with a separate limit"));
    }

    let (cost, unit) = read_cost(node, kind, counts_money, options, context)?;
    let ParsedAlgorithm { numbers, plans, period, renewal_day_attribute } =
        algorithms::read_limit_algorithm((policy_key, value), kind, (&cost, unit), &action, options, context)?;
    let (status, message) = actions::read_status_and_message(options, &action)?;
    let is_rejecting_balance = kind == Kind::Balance && matches!(action, OverLimitAction::Reject);
    let (alert_percentages, alert_amounts_left) = alert_levels::read_alert_at(entry_kind, options)?;
    let mut limit = Limit {
        label: plans.as_ref().map_or(numbers.label.clone(), |plans| {
            let by = &context.schema[plans.attribute()].name;
            format!("{} by {by}", LimitNumbers::replace_amount_in_label(&numbers.label, "N"))
        }),
        counter_prefix: String::new(),
        settlement: actions::read_settlement(node, options, &numbers.algorithm, &cost, counts_money, context)?
            .map(Box::new),
        numbers,
        plans: plans.map(Box::new),
        renewal_day_attribute,
        period,
        unit,
        alert_percentages,
        alert_amounts_left,
        counts_refused_attempts: !counts_only_allowed && read_counts_refused_attempts(options, &action)?,
        on_store_error: storage::read_on_store_error(options, counts_money)?,
        counter_placement: CounterPlacement::Home,
        required_replica_acks: if counts_money { storage::read_required_replicas(options)? } else { 0 },
        refusal_body: refusal_body::read_limit_refusal_body(options, &action)?,
        cost,
        action,
        is_shadow_mode: shadow,
        refusal_status: status.or(is_rejecting_balance.then_some(PAYMENT_REQUIRED)),
        refusal_message: message,
    };
    limit.counter_placement = storage::read_counter_placement(options, &limit)?;
    limit.counter_prefix = build_counter_prefix(rule_prefix, policy_key, &limit, context);
    Ok(limit)
}

fn read_shadow_mode(options: &LimitOptions<'_, '_, '_>) -> Result<bool, Diagnostic> {
    Ok(options.read("shadow", YamlNode::read_bool)?.unwrap_or(false))
}

/// Reads a limit's cost, and returns it with the unit in which the limit's own amounts are written.
fn read_cost(
    node: &YamlNode,
    kind: Kind,
    counts_money: bool,
    options: &LimitOptions<'_, '_, '_>,
    context: &PolicyParseContext<'_>,
) -> Result<(CostSource, AmountUnit), Diagnostic> {
    let measure = kind.measure();
    if measure == CountedQuantity::DistinctValues {
        let missing = || {
            node.error(
                format!("a `{}` limit needs `of`", kind.policy_key()),
                "name what it counts, such as `of: phone`",
            )
        };
        let of =
            attributes::read_attribute_reference(options.get_and_mark_used("of").ok_or_else(missing)?, context.schema)?;
        return Ok((CostSource::DistinctValue(of), AmountUnit::Count));
    }
    if measure == CountedQuantity::UnverifiedSends {
        return Ok((CostSource::Constant(1), AmountUnit::Count));
    }
    let unit = if counts_money { AmountUnit::Money } else { AmountUnit::Count };
    // A concurrency limit does not inherit the rule's `cost`, so by default each request takes one slot.
    let cost = if measure == CountedQuantity::Slots {
        options.own.get_and_mark_used("cost")
    } else {
        options.get_and_mark_used("cost")
    };
    match (measure, cost.map(|cost| costs::read_cost_source(cost, unit, context)).transpose()?) {
        (CountedQuantity::Slots, Some((cost, _))) if cost.is_settled_by_usage() => {
            Err(node.error("a slot is free by the time that its usage is reported", "use a `fixed` limit for that"))
        }
        (CountedQuantity::Slots, None) => Ok((CostSource::Constant(1), unit)),
        (_, None) if counts_money => {
            Ok((context.provider_prices.map_or(CostSource::Caller, CostSource::Provider), unit))
        }
        (_, cost) => Ok(cost.unwrap_or((CostSource::Caller, unit))),
    }
}

fn read_counts_refused_attempts(
    options: &LimitOptions<'_, '_, '_>,
    action: &OverLimitAction,
) -> Result<bool, Diagnostic> {
    let bans = matches!(action, OverLimitAction::Ban { .. });
    let read = |node: &YamlNode| match node.read_choice(&[("allowed", false), ("attempts", true)])? {
        false if bans => Err(node.error("a ban always counts attempts", "remove `count`")),
        attempts => Ok(attempts),
    };
    Ok(options.read("count", read)?.unwrap_or(bans))
}
