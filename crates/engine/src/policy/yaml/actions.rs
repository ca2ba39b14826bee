//! Reads the options that say what a limit does when it is exceeded, and when a request's outcome arrives.

use std::{ops::RangeInclusive, sync::Arc, time::Duration};

use super::{PolicyParseContext, attributes, node::YamlNode, options::LimitOptions, quantities};
use crate::{
    limit::{Algorithm, BanDurations, WaitTime},
    policy::{
        CostSource, Diagnostic, Outcome, OutcomeSet, OverLimitAction, SettlementConfig,
        placeholder::MAX_REFUSAL_MESSAGE_BYTES,
    },
    request::{AttributeId, AttributeKind},
};

const DEFAULT_FORGET_BANS_AFTER: Duration = Duration::from_hours(7 * 24);
const DEFAULT_TICKET_LIFETIME: Duration = Duration::from_hours(1);
/// The list of ban durations is capped because it is sent to Redis with every attempt.
const MAX_BAN_DURATIONS: usize = 16;
/// A status class in `reset_on`, such as `3xx`, excludes these statuses, because a client can cause them without a
/// password: it gets the redirects by omitting a trailing slash, and 499 by disconnecting.
const CLIENT_FORCIBLE_STATUSES: &[u16] = &[301, 307, 308, Outcome::CLIENT_ABORT];

pub fn read_action(
    limit: &YamlNode,
    options: &LimitOptions<'_, '_, '_>,
    rule_prefix: &str,
    shadow: bool,
    context: &PolicyParseContext<'_>,
) -> Result<OverLimitAction, Diagnostic> {
    let names = ["reject", "tag", "challenge", "ban"].map(|name| (name, name));
    Ok(match options.read("action", |node| node.read_choice(&names))? {
        Some("tag") => OverLimitAction::Tag,
        Some("challenge") => {
            let default = context.challenge.map(|challenge| challenge.default_pass_duration).unwrap_or_default();
            OverLimitAction::Challenge(options.read("pass", quantities::read_duration)?.unwrap_or(default))
        }
        Some("ban") => {
            let missing = || limit.error("a ban needs `for`", "add one such as `for: 1h` or `for: [10m, 1h, forever]`");
            let durations = options.read("for", read_ban_durations)?.ok_or_else(missing)?;
            let forget_after =
                options.read("forget_after", quantities::read_duration)?.unwrap_or(DEFAULT_FORGET_BANS_AFTER);
            let flag_stem = format!("{rule_prefix}:ban{}", if shadow { ".shadow" } else { "" });
            OverLimitAction::Ban {
                durations: Arc::new(BanDurations { durations, forget_strikes_after: forget_after }),
                flag_prefix: flag_stem,
            }
        }
        _ => OverLimitAction::Reject,
    })
}

fn read_ban_durations(node: &YamlNode) -> Result<Vec<WaitTime>, Diagnostic> {
    if !(1..=MAX_BAN_DURATIONS).contains(&node.items().len()) {
        return Err(node.error(format!("a ban has 1 to {MAX_BAN_DURATIONS} durations"), "write them like `[10m, 1h]`"));
    }
    let mut durations = Vec::new();
    for item in node.items() {
        if durations.last() == Some(&WaitTime::Never) {
            return Err(item.error("no ban follows one that lasts forever", "make `forever` the last"));
        }
        let forever = item.trimmed_text("a duration")?.eq_ignore_ascii_case("forever");
        durations.push(if forever {
            WaitTime::Never
        } else {
            WaitTime::For(quantities::read_positive_duration(item)?)
        });
    }
    Ok(durations)
}

/// Reads the `status` and `message` of a limit's refusals. A limit that only tags requests has neither.
pub fn read_status_and_message(
    options: &LimitOptions<'_, '_, '_>,
    action: &OverLimitAction,
) -> Result<(Option<u16>, Option<String>), Diagnostic> {
    if matches!(action, OverLimitAction::Tag) {
        return Ok((None, None));
    }
    Ok((options.read("status", read_refusal_status)?, options.read("message", read_refusal_message)?))
}

fn read_refusal_status(node: &YamlNode) -> Result<u16, Diagnostic> {
    let text = node.trimmed_text("an HTTP status")?;
    match text.parse() {
        Ok(status @ 400..=599) => Ok(status),
        _ => Err(node.error(format!("`{text}` is not a status that refuses"), "choose one from 400 to 599")),
    }
}

fn read_refusal_message(node: &YamlNode) -> Result<String, Diagnostic> {
    let message = node.trimmed_text("a message")?;
    if message.len() > MAX_REFUSAL_MESSAGE_BYTES {
        return Err(node.error(format!("the message is longer than {MAX_REFUSAL_MESSAGE_BYTES} bytes"), "shorten it"));
    }
    let placeholders = message.split('{').skip(1).filter_map(|rest| Some(rest.split_once('}')?.0));
    let mut misspelt = placeholders.filter(|&name| name != "retry_after" && name.to_lowercase().contains("retry"));
    match misspelt.next() {
        Some(name) => Err(node.error(format!("`{{{name}}}` would not be filled in"), "write `{retry_after}`")),
        None => Ok(message.into()),
    }
}

pub fn read_settlement(
    limit: &YamlNode,
    options: &LimitOptions<'_, '_, '_>,
    algorithm: &Algorithm,
    cost: &CostSource,
    counts_money: bool,
    context: &PolicyParseContext<'_>,
) -> Result<Option<SettlementConfig>, Diagnostic> {
    if let Some(expire_after) = algorithm.slot_lifetime() {
        let (refund_on, reset_on) = Default::default();
        return Ok(Some(SettlementConfig {
            refund_on,
            reset_on,
            conversion_recipient: None,
            ticket_expires_after: expire_after,
        }));
    }
    let is_conversion = algorithm.as_conversion().is_some();
    let has_codes = is_conversion || context.max_otp_ttl.is_some();
    let read_refund_on = |node: &YamlNode| match read_outcomes(node, has_codes, &[Outcome::CLIENT_ABORT])? {
        outcomes
            if is_conversion
                && [Outcome::SUCCESS, 202.into(), 204.into()].into_iter().any(|sent| outcomes.contains(sent)) =>
        {
            Err(node.error("this would refund messages that were sent, and so stop no pump", "list only failures"))
        }
        outcomes => Ok(outcomes),
    };
    let read_reset_on = |node: &YamlNode| read_outcomes(node, has_codes, CLIENT_FORCIBLE_STATUSES);
    let mut refund_on = options.read("refund_on", read_refund_on)?.unwrap_or_default();
    let reset_on =
        if counts_money || is_conversion { None } else { options.read("reset_on", read_reset_on)? }.unwrap_or_default();
    refund_on.names.extend(is_conversion.then_some(Outcome::UNDELIVERED));
    let conversion_recipient = is_conversion.then(|| read_recipient(limit, options, context)).transpose()?;
    if refund_on.is_empty() && reset_on.is_empty() && !cost.is_settled_by_usage() {
        return Ok(None);
    }
    // The ticket for reporting a request's outcome must outlive a one-time code, whose verification is that outcome.
    let default = DEFAULT_TICKET_LIFETIME.max(2 * context.max_otp_ttl.unwrap_or_default());
    let expire_after = options.read("expire_after", quantities::read_positive_duration)?.unwrap_or(default);
    Ok(Some(SettlementConfig { refund_on, reset_on, conversion_recipient, ticket_expires_after: expire_after }))
}

/// Returns the attribute that says whom a code is sent to: the one in `of`, or else the policy's only phone number.
fn read_recipient(
    limit: &YamlNode,
    options: &LimitOptions<'_, '_, '_>,
    context: &PolicyParseContext<'_>,
) -> Result<AttributeId, Diagnostic> {
    if let Some(of) = options.get_and_mark_used("of") {
        return attributes::read_attribute_reference(of, context.schema);
    }
    let mut phones = context.schema.iter().filter(|(_, attribute)| matches!(attribute.kind, AttributeKind::Phone(_)));
    match (phones.next(), phones.next()) {
        (Some((phone, _)), None) => Ok(phone),
        _ => Err(limit.error(
            "a `conversion` limit needs `of`, unless exactly one attribute has `type: phone`",
            "name the attribute that codes are sent to, such as `of: phone`",
        )),
    }
}

/// Reads a list of outcomes. A status class such as `4xx` leaves out the statuses in `excluded_from_classes`.
fn read_outcomes(node: &YamlNode, has_codes: bool, excluded_from_classes: &[u16]) -> Result<OutcomeSet, Diagnostic> {
    let mut outcomes = OutcomeSet::default();
    for item in node.items() {
        let text = item.trimmed_text("a status")?.to_ascii_lowercase();
        let otp_outcome = [Outcome::VERIFIED, Outcome::UNDELIVERED].into_iter().find(|&name| name == text);
        let class = text.strip_suffix("xx").and_then(|digit| digit.parse::<u16>().ok());
        match (otp_outcome, Outcome::parse(text.as_bytes()), class) {
            (Some(name), ..) if !has_codes => {
                return Err(item.error(format!("only a one-time code can be `{name}`"), "add `codes`"));
            }
            (Some(name), ..) | (_, Some(Outcome { name: Some(name), .. }), _) => outcomes.names.push(name),
            (_, Some(Outcome { status, .. }), _) => outcomes.statuses.push(status..=status),
            (.., Some(class @ 1..=5)) => outcomes.statuses.extend(status_class_ranges(class, excluded_from_classes)),
            _ => {
                return Err(item.error(
                    format!("`{text}` is not a status"),
                    "write one like `401`, a class like `5xx`, `success`, `failure`, `undelivered`, `verified`, or a list",
                ));
            }
        }
    }
    Ok(outcomes)
}

fn status_class_ranges(class: u16, excluded: &[u16]) -> Vec<RangeInclusive<u16>> {
    let statuses: Vec<_> = (class * 100..(class + 1) * 100).collect();
    statuses.split(|status| excluded.contains(status)).filter_map(|run| Some(*run.first()?..=*run.last()?)).collect()
}
