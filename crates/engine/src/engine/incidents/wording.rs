//! Writes the text of each incident's alerts: what has happened, and what to do about it.

use super::{
    Change, HOUR, Seconds,
    conversion::{ConversionFigures, SILENCE_TO_END},
    provider::ProviderFigures,
    surge::SurgeFigures,
};
use crate::{
    policy::{Limit, OverLimitAction, Policy, Rule},
    request::{AttributeDefinition, AttributeKind, AttributeSource},
};

/// A surge that ends after this long may only have become part of the history that it is compared with.
const TIME_TO_BECOME_USUAL: Seconds = 22 * HOUR;

pub fn send_surge(policy: &Policy, country: Option<&str>, change: &Change<SurgeFigures>, now: Seconds) -> String {
    let (domain, figures) = (&policy.domain, describe_surge("messages", change, now));
    if change.is_over {
        return format!("The surge of sends in {domain} is over: {figures}");
    }
    let advice = match country.and_then(|country| Some((country, block_command(policy, country)?))) {
        Some((country, block)) => {
            format!("The most unverified messages go to {country}. If this is pumping, stop them with `{block}`.")
        }
        None => format!("If this is pumping, {}.", stop_spending_advice(policy)),
    };
    let budgets =
        if policy.rules.iter().any(Rule::has_budget) { " `tidegate budgets` shows who is spending." } else { "" };
    format!("Sends in {domain} are far above the usual: {figures} {advice}{budgets}")
}

pub fn ban_wave(policy: &Policy, change: &Change<SurgeFigures>, now: Seconds) -> String {
    let (domain, figures) = (&policy.domain, describe_surge("bans", change, now));
    if change.is_over {
        return format!("The wave of bans in {domain} is over: {figures}");
    }
    format!(
        "There is a wave of bans in {domain}: {figures} List them with `tidegate bans {0}`. If they are attackers in \
         one network, run `tidegate block {0} ip=NETWORK --for 1h`. If they are customers, raise the rule's limit, and \
         free each with `tidegate lift ID`.",
        quote_for_shell(domain)
    )
}

pub fn low_conversion(policy: &Policy, country: &str, change: &Change<ConversionFigures>) -> String {
    let ConversionFigures { sent, verified, usual } = change.figures;
    let place = if country.is_empty() { policy.domain.clone() } else { format!("{} for {country}", policy.domain) };
    let usual = usual.map(|usual| format!(", where {:.0}% is usual", 100.0 * usual)).unwrap_or_default();
    let figures = if sent > 0.0 {
        format!("{verified:.0} of {sent:.0} codes were verified ({:.0}%){usual}.", 100.0 * verified / sent)
    } else {
        format!("nothing has been sent for {} hours.", SILENCE_TO_END / HOUR)
    };
    if change.is_over {
        return format!("Low conversion in {place} is over: {figures}");
    }
    let stop = block_command(policy, country)
        .map_or_else(|| stop_spending_advice(policy), |block| format!("stop it with `{block}`"));
    let reports = if policy.otp.is_some() { "" } else { ", and that your application still reports verifications" };
    format!(
        "Conversion in {place} is low: {figures} If this is pumping, {stop}. Otherwise check that your provider's \
         messages arrive{reports}."
    )
}

pub fn provider_down(policy: &Policy, provider: &str, change: &Change<ProviderFigures>) -> String {
    let domain = &policy.domain;
    match change.figures {
        ProviderFigures::Failing { messages } => format!(
            "The provider {provider} of {domain} is down: {messages} messages in a row have failed there. The log has \
             its errors. Check its status, balance and credentials, or add another provider to the policy. \
             `tidegate dead-letters {}` lists the messages that no provider took.",
            quote_for_shell(domain)
        ),
        ProviderFigures::Working => {
            format!("The outage of the provider {provider} of {domain} is over: it works again.")
        }
        ProviderFigures::Removed => {
            format!("The outage of the provider {provider} of {domain} is over: the policy no longer has it.")
        }
    }
}

fn describe_surge(things: &str, change: &Change<SurgeFigures>, now: Seconds) -> String {
    let SurgeFigures { minutes, count, usual } = change.figures;
    let caution = if now >= change.started_at + TIME_TO_BECOME_USUAL {
        " It lasted long enough to change what is usual, so check that this level is right."
    } else {
        ""
    };
    format!("{count} {things} within {minutes} minutes, where up to {usual} are usual.{caution}")
}

fn block_command(policy: &Policy, country: &str) -> Option<String> {
    let mut attributes = policy.schema.iter().map(|(_, attribute)| attribute);
    let is_of_phone = |attribute: &&AttributeDefinition| {
        attribute.kind == AttributeKind::Country && !matches!(attribute.sources[..], [AttributeSource::Geoip(_)])
    };
    let attribute = attributes.find(is_of_phone).filter(|_| !country.is_empty())?;
    let (domain, value) = (quote_for_shell(&policy.domain), quote_for_shell(&format!("{}={country}", attribute.name)));
    Some(format!("tidegate block {domain} {value} --for 1h"))
}

/// Names the budget that covers the most: the last that all clients share and that refuses requests.
fn stop_spending_advice(policy: &Policy) -> String {
    let caps_spending =
        |limit: &Limit| limit.is_budget() && !limit.is_shadow_mode && matches!(limit.action, OverLimitAction::Reject);
    match policy.rules.iter().rfind(|rule| rule.key.is_empty() && rule.limits.iter().any(caps_spending)) {
        Some(rule) => {
            let (domain, rule) = (quote_for_shell(&policy.domain), quote_for_shell(&rule.name));
            format!("stop the spending with `tidegate budget {domain} {rule} --trip`")
        }
        None => "add a `budget` to the policy, which takes effect at once".into(),
    }
}

fn quote_for_shell(word: &str) -> String {
    let is_plain = word.chars().all(|character| character.is_alphanumeric() || "-_.=/:".contains(character));
    if is_plain { word.into() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}
