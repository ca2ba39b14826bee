//! What a limit does when there is no room, and when a request's outcome arrives.

use std::{ops::RangeInclusive, sync::Arc, time::Duration};

use super::{Context, node::Node, options::Options, quantities};
use crate::{
    limit::{Algorithm, BanTerms, Wait},
    policy::{Action, CostSource, Outcome, Outcomes, Problem, Settlement},
};

const FORGET_AFTER: Duration = Duration::from_hours(7 * 24);
const EXPIRE_AFTER: Duration = Duration::from_hours(1);
/// They travel to Redis with every attempt.
const MAX_BAN_DURATIONS: usize = 16;
/// NGINX receives the message in a header, which must fit its buffer.
const MAX_MESSAGE_BYTES: usize = 1024;

pub fn read_action(
    limit: &Node,
    options: &Options<'_, '_, '_>,
    rule_stem: &str,
    shadow: bool,
    context: &Context<'_>,
) -> Result<Action, Problem> {
    let names = ["reject", "tag", "challenge", "ban"].map(|name| (name, name));
    Ok(match options.read("action", |node| node.choice(&names))? {
        Some("tag") => Action::Tag,
        Some("challenge") => {
            let default = context.challenge.map(|challenge| challenge.pass).unwrap_or_default();
            Action::Challenge(options.read("pass", quantities::duration)?.unwrap_or(default))
        }
        Some("ban") => {
            let missing =
                || limit.problem("a ban needs `for`", "add one such as `for: 1h` or `for: [10m, 1h, forever]`");
            let durations = options.read("for", read_ban_durations)?.ok_or_else(missing)?;
            let forget_after = options.read("forget_after", quantities::duration)?.unwrap_or(FORGET_AFTER);
            let mark_stem = format!("{rule_stem}:ban{}", if shadow { ".shadow" } else { "" });
            Action::Ban { terms: Arc::new(BanTerms { durations, forget_after }), mark_stem }
        }
        _ => Action::Reject,
    })
}

fn read_ban_durations(node: &Node) -> Result<Vec<Wait>, Problem> {
    if !(1..=MAX_BAN_DURATIONS).contains(&node.items().len()) {
        return Err(
            node.problem(format!("a ban has 1 to {MAX_BAN_DURATIONS} durations"), "write them like `[10m, 1h]`")
        );
    }
    let mut durations = Vec::new();
    for item in node.items() {
        if durations.last() == Some(&Wait::Never) {
            return Err(item.problem("no ban follows one that lasts forever", "make `forever` the last"));
        }
        let forever = item.word("a duration")?.eq_ignore_ascii_case("forever");
        durations.push(if forever { Wait::Never } else { Wait::For(quantities::positive_duration(item)?) });
    }
    Ok(durations)
}

/// The status and the message.
pub fn read_answer(options: &Options<'_, '_, '_>, action: &Action) -> Result<(Option<u16>, Option<String>), Problem> {
    if matches!(action, Action::Tag) {
        return Ok((None, None));
    }
    Ok((options.read("status", read_status)?, options.read("message", read_message)?))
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

pub fn read_settlement(
    options: &Options<'_, '_, '_>,
    algorithm: &Algorithm,
    cost: &CostSource,
    is_budget: bool,
    context: &Context<'_>,
) -> Result<Option<Settlement>, Problem> {
    if let Algorithm::Concurrent(slots) = algorithm {
        let (refund_on, reset_on) = Default::default();
        return Ok(Some(Settlement { refund_on, reset_on, expire_after: slots.expire_after }));
    }
    let outcomes = |node: &Node| read_outcomes(node, context);
    let refund_on = options.read("refund_on", outcomes)?.unwrap_or_default();
    let reset_on = if is_budget { None } else { options.read("reset_on", outcomes)? }.unwrap_or_default();
    if refund_on.is_empty() && reset_on.is_empty() && !matches!(cost, CostSource::Reported { .. }) {
        return Ok(None);
    }
    // A ticket must outlive its code.
    let default = EXPIRE_AFTER.max(2 * context.longest_code_life.unwrap_or_default());
    let expire_after = options.read("expire_after", quantities::positive_duration)?.unwrap_or(default);
    Ok(Some(Settlement { refund_on, reset_on, expire_after }))
}

fn read_outcomes(node: &Node, context: &Context<'_>) -> Result<Outcomes, Problem> {
    let mut outcomes = Outcomes::default();
    for item in node.items() {
        match item.choice(&[Outcome::VERIFIED, Outcome::UNDELIVERED].map(|name| (name, name))) {
            Ok(name) if context.longest_code_life.is_some() => outcomes.names.push(name),
            Ok(name) => return Err(item.problem(format!("only a one-time code can be `{name}`"), "add `codes`")),
            Err(_) => outcomes.statuses.push(read_statuses(item)?),
        }
    }
    Ok(outcomes)
}

fn read_statuses(node: &Node) -> Result<RangeInclusive<u16>, Problem> {
    let text = node.word("a status")?.to_ascii_lowercase();
    match (text.parse::<u16>(), text.strip_suffix("xx").map(str::parse::<u16>)) {
        (Ok(status @ 100..=599), _) => Ok(status..=status),
        (_, Some(Ok(4))) => Ok(400..=Outcome::CLIENT_ABORT - 1),
        (_, Some(Ok(class @ 1..=5))) => Ok(class * 100..=class * 100 + 99),
        _ => Err(node.problem(
            format!("`{text}` is not a status"),
            "write one like `401`, a class like `5xx`, `undelivered`, `verified`, or a list",
        )),
    }
}
