//! Reads how a case's request ends: its outcome, and the usage that is reported with it.

use tidegate_engine::{
    engine::ReportedUsage,
    limit::Money,
    llm::TokenKind,
    policy::{self, CostSource, Diagnostic, Limit, Outcome, Policy, YamlFields, YamlNode},
    request::Decimal,
};

use super::read_with;

pub struct CaseOutcome {
    pub outcome: Outcome,
    pub usage: ReportedUsage,
}

impl CaseOutcome {
    /// Reads a step's `outcome` and `usage`, and returns `None` if it has neither.
    pub fn read(fields: &YamlFields<'_>, policy: &Policy, is_code_call: bool) -> Result<Option<Self>, Diagnostic> {
        if fields.get("outcome").or(fields.get("usage")).is_none() {
            return Ok(None);
        }
        let node = fields.require("outcome", "usage is reported with an outcome, such as `outcome: 200`")?;
        let text = node.trimmed_text("an outcome")?;
        let outcome = Outcome::parse_any(text.as_bytes()).ok_or_else(|| {
            let help = "use a status such as `401`, or `success`, `failure`, `verified` or `undelivered`";
            node.error(format!("unknown outcome `{text}`"), help)
        })?;
        let counts_conversion = limits(policy).any(|limit| limit.conversion_recipient().is_some());
        if outcome == Outcome::CODE_VERIFIED && !is_code_call && !counts_conversion {
            return Err(
                node.error("`verified` needs a `conversion` limit, or a call with `operation`", "use `success`")
            );
        }
        let usage = fields.read("usage", |node| read_usage(node, policy))?.unwrap_or_default();
        Ok(Some(Self { outcome, usage }))
    }
}

fn limits(policy: &Policy) -> impl Iterator<Item = &Limit> + Clone {
    policy.rules.iter().flat_map(|rule| &rule.limits)
}

fn read_usage(node: &YamlNode, policy: &Policy) -> Result<ReportedUsage, Diagnostic> {
    // A usage is written in the unit of its limit, but tokens are counts whatever their limits count.
    let reported = limits(policy).filter_map(|limit| match &limit.cost {
        CostSource::Reported { name, .. } => Some((&**name, Some(limit))),
        _ => None,
    });
    let counts_tokens = limits(policy).any(Limit::counts_tokens);
    let reported = reported.chain(TokenKind::ALL.map(|kind| (kind.name(), None)).into_iter().filter(|_| counts_tokens));
    let mut usage = ReportedUsage::default();
    for (key, value) in node.entries("a map of usage")? {
        let written = key.trimmed_text("a usage's name")?;
        let name = written.to_ascii_lowercase().replace('-', "_");
        let is_part_of_bytes = [ReportedUsage::BYTES_SENT, ReportedUsage::BYTES_RECEIVED].contains(&&*name);
        let counting = reported.clone().find(|&(known, _)| known == name || (known == "bytes" && is_part_of_bytes));
        let (_, limit) = counting.ok_or_else(|| {
            let help = match reported.clone().next() {
                Some(_) => policy::unknown_word_help(&name, reported.clone().map(|(known, _)| known)),
                None => "give a limit `cost: { reported: NAME }`".into(),
            };
            key.error(format!("no limit counts the usage `{written}`"), help)
        })?;
        usage.add(name, read_with(value, "a number", |text| to_plain_number(text, limit))?);
    }
    Ok(usage)
}

/// Applications report plain numbers, and a case may also write an amount as the limit does, such as `10G`.
fn to_plain_number(text: &str, limit: Option<&Limit>) -> Result<String, Diagnostic> {
    if Decimal::parse(text.as_bytes()).is_some() {
        return Ok(text.into());
    }
    let Some(limit) = limit else { return policy::parse_count(text).map(|tokens| tokens.to_string()) };
    let amount = limit.parse_amount(text)?;
    Ok(if limit.counts_money() { Money(amount).to_string() } else { amount.to_string() })
}
