//! The entries of `limits`, and the options that a rule may set for all of its own.

use std::{fmt::Write, time::Duration};

use foldhash::HashMap;

use super::{
    Context, Report, attributes,
    node::{Fields, Node, quoted},
    quantities,
};
use crate::{
    limit::{Algorithm, Calendar, Period},
    policy::{CostSource, Limit, Problem, Quota},
    request::Schema,
    store::{OnStoreError, escape_name},
};

const KINDS: &[&str] = &["fixed", "sliding", "rate"];
/// Keys that only a limit can have.
pub const OWN_KEYS: &[&str] = &["fixed", "sliding", "rate", "burst"];
pub const OPTIONS: &[&str] = &["action", "shadow", "count", "cost", "status", "message", "on_store_error"];

/// NGINX receives the message in a header, which must fit its buffer.
const MAX_MESSAGE_BYTES: usize = 1024;
/// Keeps a counter's expiry within what Lua holds exactly.
const MAX_DRAIN_TIME: Duration = Duration::from_secs(100 * 365 * Period::DAY);

#[derive(Clone, Default)]
pub struct Options {
    shadow: bool,
    counts_attempts: bool,
    cost: CostSource,
    status: Option<u16>,
    message: Option<String>,
    on_store_error: Option<OnStoreError>,
}

impl Options {
    pub fn overridden_by(&self, fields: &Fields<'_>, schema: &Schema) -> Result<Self, Problem> {
        use OnStoreError::{Allow, Deny, Error, Local};
        let failure_modes = [("local", Local), ("allow", Allow), ("deny", Deny), ("error", Error)];
        let counting = [("allowed", false), ("attempts", true)];
        fields.read("action", |node| node.choice(&[("reject", ())]))?;
        Ok(Self {
            shadow: fields.read("shadow", Node::flag)?.unwrap_or(self.shadow),
            counts_attempts: fields.read("count", |node| node.choice(&counting))?.unwrap_or(self.counts_attempts),
            cost: fields.read("cost", |node| read_cost(node, schema))?.unwrap_or_else(|| self.cost.clone()),
            status: fields.read("status", read_status)?.or(self.status),
            message: fields.read("message", read_message)?.or_else(|| self.message.clone()),
            on_store_error: fields.read("on_store_error", |node| node.choice(&failure_modes))?.or(self.on_store_error),
        })
    }
}

pub fn read_all(
    nodes: &[Node],
    rule: &str,
    defaults: &Options,
    context: &Context<'_>,
    report: &mut Report,
) -> Vec<Limit> {
    let known_keys = [OWN_KEYS, OPTIONS].concat();
    let mut first_lines = HashMap::default();
    let mut limits = Vec::new();
    for node in nodes {
        let fields = node.fields("a limit such as `{ fixed: 100/minute }`", &known_keys);
        let Some(limit) = report.keep(fields.and_then(|fields| read_limit(node, &fields, rule, defaults, context)))
        else {
            continue;
        };
        if let Some(line) = first_lines.insert(limit.key_stem.clone(), node.at.line) {
            let cause =
                format!("this limit would share its counter with the one on line {line}: only their numbers differ");
            report.add(node.problem(cause, "keep the stricter one, or move one to a rule of its own"));
        }
        let capacity = limit.algorithm.capacity();
        if matches!(limit.cost, CostSource::Constant(cost) if cost > capacity && capacity > 0) {
            let cause = format!("no request can pass, since the cost is more than the {capacity} that fit at once");
            report.add(node.problem(cause, "lower the cost, or raise the limit or its `burst`").into_warning());
        }
        limits.push(limit);
    }
    limits
}

fn read_limit(
    node: &Node,
    fields: &Fields<'_>,
    rule: &str,
    defaults: &Options,
    context: &Context<'_>,
) -> Result<Limit, Problem> {
    let mut kinds = KINDS.iter().filter_map(|&kind| Some((kind, fields.entry(kind)?)));
    let Some((kind, (_, quota_node))) = kinds.next() else {
        return Err(node.problem("this limit has no kind", format!("add one of {}", quoted(KINDS.iter().copied()))));
    };
    if let Some((second, (key, _))) = kinds.next() {
        return Err(
            key.problem(format!("a limit cannot be both `{kind}` and `{second}`"), "give each its own `-` entry")
        );
    }
    let (quota, spelling) = quantities::quota(quota_node)?;
    let algorithm = read_algorithm(kind, quota, fields, context)?;
    let options = defaults.overridden_by(fields, context.schema)?;

    Ok(Limit {
        label: format!("{kind} {spelling}"),
        key_stem: key_stem(rule, kind, quota.period, &options, context),
        quota,
        algorithm,
        cost: options.cost,
        shadow: options.shadow,
        counts_attempts: options.counts_attempts,
        status: options.status,
        message: options.message,
        on_store_error: options.on_store_error.unwrap_or(OnStoreError::Local),
    })
}

fn read_algorithm(kind: &str, quota: Quota, fields: &Fields<'_>, context: &Context<'_>) -> Result<Algorithm, Problem> {
    let Quota { amount: limit, period } = quota;
    match (kind, fields.entry("burst")) {
        ("rate", None) => Ok(Algorithm::Rate { limit, period: period.length(), burst: 0 }),
        ("rate", Some((_, node))) => {
            let (burst, period) = (quantities::count(node)?, period.length());
            if limit > 0 && u128::from(burst + 1) * period.as_micros() / u128::from(limit) > MAX_DRAIN_TIME.as_micros()
            {
                return Err(
                    node.problem("this burst would take over 100 years to drain", "lower it, or raise the rate")
                );
            }
            Ok(Algorithm::Rate { limit, period, burst })
        }
        (_, Some((key, _))) => Err(key.problem(
            format!("a `{kind}` limit cannot use `burst`"),
            format!("remove it, or change `{kind}` to `rate`"),
        )),
        ("sliding", None) => Ok(Algorithm::Sliding { limit, period: period.length() }),
        (_, None) => Ok(Algorithm::Fixed { limit, calendar: Calendar { period, zone: context.zone.clone() } }),
    }
}

/// A stored format: see [`Limit::key_stem`].
fn key_stem(rule: &str, kind: &str, period: Period, options: &Options, context: &Context<'_>) -> String {
    let mut stem = format!("{}:{}:{kind}.{period}", escape_name(context.domain), escape_name(rule));
    if options.counts_attempts {
        stem.push_str(".attempts");
    }
    if options.shadow {
        stem.push_str(".shadow");
    }
    // Last, since an attribute's name may hold dots.
    match options.cost {
        CostSource::Caller => {}
        CostSource::Constant(_) => stem.push_str(".cost"),
        CostSource::Attribute(id) => drop(write!(stem, ".cost={}", escape_name(&context.schema[id].name))),
    }
    stem
}

fn read_cost(node: &Node, schema: &Schema) -> Result<CostSource, Problem> {
    if !node.is_map() {
        return quantities::count(node).map(CostSource::Constant);
    }
    let from = node.fields("a cost", &["from"])?.require("from", "write `{ from: ATTRIBUTE }`")?;
    attributes::resolve(from, from.word("an attribute")?, schema).map(CostSource::Attribute)
}

fn read_status(node: &Node) -> Result<u16, Problem> {
    let text = node.word("an HTTP status")?;
    match text.parse() {
        Ok(status @ 400..=599) => Ok(status),
        _ => Err(node.problem(format!("`{text}` is not a status that refuses"), "choose one from 400 to 599")),
    }
}

fn read_message(node: &Node) -> Result<String, Problem> {
    let message = node.word("a message")?;
    if message.len() > MAX_MESSAGE_BYTES {
        return Err(node.problem(format!("the message is longer than {MAX_MESSAGE_BYTES} bytes"), "shorten it"));
    }
    let placeholders = message.split('{').skip(1).filter_map(|rest| Some(rest.split_once('}')?.0));
    let mut misspelt = placeholders.filter(|&name| name != "retry_after" && name.to_lowercase().contains("retry"));
    match misspelt.next() {
        Some(name) => Err(node.problem(format!("`{{{name}}}` would not be filled in"), "write `{retry_after}`")),
        None => Ok(message.into()),
    }
}
