//! Finds limits that are valid but probably not what their author meant.

use super::{PolicyParseContext, node::YamlFields};
use crate::policy::{CostSource, CountedTokens, EffectiveLimit, Limit, OtpConfig, Outcome, OverLimitAction, TokenCost};

/// Returns the message and help of a warning.
pub fn likely_mistake(
    limit: &Limit,
    rule: &YamlFields<'_>,
    context: &PolicyParseContext<'_>,
) -> Option<(&'static str, &'static str)> {
    let algorithms = || EffectiveLimit::of_each_plan(limit).map(EffectiveLimit::algorithm);
    let capacity = algorithms().map(|algorithm| algorithm.capacity()).max().unwrap_or(0);
    let otp_settlement = limit.settlement.as_ref().filter(|settlement| {
        settlement.lists_outcome(Outcome::UNDELIVERED) || settlement.lists_outcome(Outcome::VERIFIED)
    });
    let tests = ["when", "unless"]
        .into_iter()
        .flat_map(|key| rule.list(key))
        .flat_map(|tests| tests.entries("").unwrap_or_default());
    let names_operation = tests.into_iter().any(|(name, _)| {
        name.trimmed_text("").is_ok_and(|name| name.eq_ignore_ascii_case(OtpConfig::OPERATION_ATTRIBUTE))
    });
    let [default_input, default_output] = default_reservation(limit, context);
    match limit.action {
        _ if otp_settlement.is_some() && limit.conversion_recipient().is_none() && !names_operation => {
            Some(("this limit counts every guess as well as every send", "add `when: { operation: send }`"))
        }
        _ if otp_settlement.is_some_and(|settlement| Some(settlement.ticket_expires_after) < context.max_otp_ttl) => {
            Some(("the ticket expires before its code, which loses refunds", "raise `expire_after`"))
        }
        _ if matches!(limit.cost, CostSource::Constant(cost) | CostSource::Reported { estimate: cost, .. } if cost > capacity && capacity > 0)
            && !limit.is_balance() =>
        {
            Some((
                "no request can pass, since the cost is more than fits at once",
                "lower the cost, or raise the limit",
            ))
        }
        _ if (1..default_output).contains(&capacity) => Some((
            "a call that names no maximum can never pass, since `default_max_tokens` is more than fits at once",
            "raise the limit, or for a `rate` its `burst`",
        )),
        _ if (1..default_input).contains(&capacity) => Some((
            "a call that uses stored input can never pass, since `hidden_input_tokens` is more than fits at once",
            "lower `hidden_input_tokens`, or raise the limit",
        )),
        OverLimitAction::Challenge(_) if context.challenge.is_none() && !limit.is_shadow_mode => {
            Some(("nobody can pass this challenge", "add a `challenge` section with a `provider`"))
        }
        OverLimitAction::Ban { .. } if rule.list("key").is_empty() => {
            Some(("this would ban everybody at once", "give the rule a `key`"))
        }
        _ => {
            // A plan may differ from the others on purpose, so only a mistake in all of them is reported.
            let warnings: Option<Vec<_>> = algorithms().map(|algorithm| algorithm.likely_mistake()).collect();
            warnings?.first().map(|warning| (warning.message, warning.help))
        }
    }
}

/// Returns the hidden input and the default output that a call may reserve under a limit. Each is 0 if it is not counted.
fn default_reservation(limit: &Limit, context: &PolicyParseContext<'_>) -> [u64; 2] {
    match (&limit.cost, &context.schema.llm) {
        (CostSource::Tokens(cost), Some(llm)) if let TokenCost::Count(counted) = **cost => [
            if counted == CountedTokens::Output { 0 } else { llm.hidden_input_tokens },
            if counted == CountedTokens::Input { 0 } else { llm.default_max_tokens },
        ],
        _ => [0; 2],
    }
}
