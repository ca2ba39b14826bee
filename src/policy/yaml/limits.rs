//! The entries of `limits`.

use std::{fmt::Write, time::Duration};

use foldhash::HashMap;

use super::{
    Context, Report, attributes, consequences, costs,
    node::{Fields, Node, quoted},
    options::{self, Layer, Options},
    quantities::{self, Unit},
};
use crate::{
    limit::{Algorithm, Calendar, MAX_DISTINCT, Period},
    policy::{Action, Budget, CostSource, Limit, Problem, Quota},
    store::{OnStoreError, escape_name},
};

const KINDS: [&str; 5] = ["fixed", "sliding", "rate", "distinct", "budget"];

/// Keeps a counter's expiry within what Lua holds exactly.
const MAX_DRAIN_TIME: Duration = Duration::from_secs(100 * 365 * Period::DAY);

/// Keys that only a limit can have.
pub fn own_keys() -> impl Iterator<Item = &'static str> {
    KINDS.into_iter().chain(options::parameter_names())
}

pub fn read_all(rule: &Fields<'_>, name: &str, context: &Context<'_>, report: &mut Report) -> Vec<Limit> {
    let known_keys: Vec<_> = own_keys().chain(options::names()).collect();
    let rule_stem = format!("{}:{}", escape_name(context.domain), escape_name(name));
    let (nodes, defaults) = (rule.list("limits"), Layer::new(rule));
    let mut first_lines = HashMap::default();
    let mut limits = Vec::new();
    for node in nodes {
        let fields = node.fields("a limit such as `{ fixed: 100/minute }`", &known_keys);
        let Some(limit) =
            report.keep(fields.and_then(|fields| read_limit(node, &fields, &defaults, &rule_stem, context)))
        else {
            continue;
        };
        if let Some(line) = first_lines.insert(limit.key_stem.clone(), node.at.line) {
            let cause =
                format!("this limit would share its counter with the one on line {line}: only their numbers differ");
            report.add(node.problem(cause, "keep the stricter one, or move one to a rule of its own"));
        }
        if let Some((cause, mend)) = doubt(&limit, rule, context) {
            report.add(node.problem(cause, mend).into_warning());
        }
        limits.push(limit);
    }
    if limits.len() == nodes.len() {
        report.keep(defaults.check_all_taken(|| "no limit of this rule can use".into()));
    }
    limits
}

/// What is allowed, but probably not meant.
fn doubt(limit: &Limit, rule: &Fields<'_>, context: &Context<'_>) -> Option<(&'static str, &'static str)> {
    let capacity = limit.algorithm.capacity();
    match limit.action {
        _ if matches!(limit.cost, CostSource::Constant(cost) if cost > capacity && capacity > 0) => Some((
            "no request can pass, since the cost is more than fits at once",
            "lower the cost, or raise the limit",
        )),
        Action::Challenge(_) if context.challenge.is_none() && !limit.shadow => {
            Some(("nobody can pass this challenge", "add a `challenge` section with a `provider`"))
        }
        Action::Ban { .. } if rule.list("key").is_empty() => {
            Some(("this would ban everybody at once", "give the rule a `key`"))
        }
        _ => None,
    }
}

fn read_limit<'n>(
    node: &Node,
    fields: &Fields<'n>,
    defaults: &Layer<'_, 'n>,
    rule_stem: &str,
    context: &Context<'_>,
) -> Result<Limit, Problem> {
    let (kind, quota_node) = read_kind(node, fields)?;
    let options = Options { own: Layer::new(fields), rule: defaults };
    let is_budget = kind == "budget";
    let unit = if is_budget { Unit::Money } else { Unit::Count };
    let (quota, spelling) = quantities::quota(quota_node, unit)?;

    let shadow = options.read("shadow", Node::flag)?.unwrap_or(false);
    let action = consequences::read_action(node, &options, rule_stem, shadow, context)?;
    if is_budget && matches!(action, Action::Ban { .. }) {
        return Err(node.problem("a `budget` cannot ban, since a ban clears its counter", "ban with a separate limit"));
    }
    let (status, message) = consequences::read_answer(&options, &action)?;
    let mut limit = Limit {
        label: format!("{kind} {spelling}"),
        key_stem: String::new(),
        quota,
        algorithm: read_algorithm(kind, quota, quota_node, &options, context)?,
        budget: is_budget.then(|| read_budget(&options)).transpose()?,
        cost: match kind {
            "distinct" => {
                let of = options
                    .take("of")
                    .map_or_else(|| fields.require("of", "name what it counts, such as `of: phone`"), Ok)?;
                CostSource::DistinctValue(attributes::reference(of, context.schema)?)
            }
            _ => options.read("cost", |node| costs::read(node, unit, context.schema))?.unwrap_or(CostSource::Caller),
        },
        counts_attempts: !is_budget && read_counting(&options, &action)?,
        settlement: consequences::read_settlement(&options, is_budget)?,
        on_store_error: read_failure_mode(&options, is_budget)?,
        action,
        shadow,
        status,
        message,
    };
    limit.key_stem = key_stem(rule_stem, kind, &limit, context);
    options.own.check_all_taken(|| format!("this `{kind}` limit cannot use"))?;
    Ok(limit)
}

fn read_kind<'n>(node: &Node, fields: &Fields<'n>) -> Result<(&'static str, &'n Node), Problem> {
    let mut kinds = KINDS.into_iter().filter_map(|kind| Some((kind, fields.entry(kind)?)));
    match (kinds.next(), kinds.next()) {
        (Some((kind, (_, quota))), None) => Ok((kind, quota)),
        (Some((first, _)), Some((second, (key, _)))) => {
            Err(key.problem(format!("a limit cannot be both `{first}` and `{second}`"), "give each its own `-` entry"))
        }
        (None, _) => Err(node.problem("this limit has no kind", format!("add one of {}", quoted(KINDS.into_iter())))),
    }
}

fn read_algorithm(
    kind: &str,
    quota: Quota,
    quota_node: &Node,
    options: &Options<'_, '_, '_>,
    context: &Context<'_>,
) -> Result<Algorithm, Problem> {
    let (limit, period) = (quota.amount, quota.period.length());
    let read_burst = |node: &Node| match quantities::count(node)? {
        burst
            if limit == 0
                || u128::from(burst + 1) * period.as_micros() / u128::from(limit) <= MAX_DRAIN_TIME.as_micros() =>
        {
            Ok(burst)
        }
        _ => Err(node.problem("this burst would take over 100 years to drain", "lower it, or raise the rate")),
    };
    match kind {
        "sliding" => Ok(Algorithm::Sliding { limit, period }),
        "rate" => Ok(Algorithm::Rate { limit, period, burst: options.read("burst", read_burst)?.unwrap_or(0) }),
        "distinct" if limit <= MAX_DISTINCT => Ok(Algorithm::Distinct { limit, period }),
        "distinct" => Err(quota_node.problem(
            format!("`distinct` remembers at most {MAX_DISTINCT} values for each key"),
            "shorten the period, or count requests with `sliding`",
        )),
        _ => Ok(Algorithm::Fixed { limit, calendar: Calendar { period: quota.period, zone: context.zone.clone() } }),
    }
}

fn read_budget(options: &Options<'_, '_, '_>) -> Result<Budget, Problem> {
    let levels = options.take("alert_at").map_or(&[][..], Node::items);
    let mut alert_at: Vec<_> = levels.iter().map(quantities::percentage).collect::<Result<_, _>>()?;
    alert_at.retain(|&level| level < 100);
    alert_at.sort_unstable();
    alert_at.dedup();
    Ok(Budget { alert_at })
}

fn read_counting(options: &Options<'_, '_, '_>, action: &Action) -> Result<bool, Problem> {
    let bans = matches!(action, Action::Ban { .. });
    let read = |node: &Node| match node.choice(&[("allowed", false), ("attempts", true)])? {
        false if bans => Err(node.problem("a ban always counts attempts", "remove `count`")),
        attempts => Ok(attempts),
    };
    Ok(options.read("count", read)?.unwrap_or(bans))
}

fn read_failure_mode(options: &Options<'_, '_, '_>, is_budget: bool) -> Result<OnStoreError, Problem> {
    use OnStoreError::{Allow, Deny, Error, Local};
    let modes = [("local", Local), ("allow", Allow), ("deny", Deny), ("error", Error)];
    Ok(options.read("on_store_error", |node| node.choice(&modes))?.unwrap_or(if is_budget { Deny } else { Local }))
}

/// A stored format: see [`Limit::key_stem`].
fn key_stem(rule_stem: &str, kind: &str, limit: &Limit, context: &Context<'_>) -> String {
    let mut stem = format!("{rule_stem}:{kind}.{}", limit.quota.period);
    stem.push_str(match limit.action {
        Action::Reject => "",
        Action::Tag => ".tag",
        Action::Challenge(_) => ".challenge",
        Action::Ban { .. } => ".ban",
    });
    if limit.counts_attempts && !matches!(limit.action, Action::Ban { .. }) {
        stem.push_str(".attempts");
    }
    if limit.shadow {
        stem.push_str(".shadow");
    }
    // Last, since an attribute's name may hold dots.
    let (source, attribute) = match &limit.cost {
        CostSource::Caller => ("", None),
        CostSource::Constant(_) => (".cost", None),
        CostSource::Attribute(id) => (".cost=", Some(*id)),
        CostSource::Prices(prices) => (".by=", Some(prices.by)),
        CostSource::DistinctValue(id) => (".of=", Some(*id)),
    };
    write!(stem, "{source}{}", escape_name(attribute.map_or("", |id| &context.schema[id].name))).ok();
    stem
}
