//! Runs cases written in YAML against a policy: through the real engine, in memory, under a clock that the case moves.

mod case;
mod clock;
mod credit;
mod detection;
mod expectation;
mod file;
mod outcome;
mod request;
mod services;
mod simulation;

pub use self::{
    case::Case,
    detection::{holds_only_cases, may_hold_cases, no_policy_error},
    file::CasesFile,
    services::build_offline_domain,
    simulation::{CaseFailure, run_case},
};
use tidegate_engine::policy::{self, Diagnostic, Policy, Rule, YamlNode};

/// Reads the name of one of the policy's rules.
fn read_rule<'p>(node: &YamlNode, policy: &'p Policy) -> Result<&'p Rule, Diagnostic> {
    let name = node.trimmed_text("a rule's name")?;
    policy.rules.iter().find(|rule| rule.name == name).ok_or_else(|| {
        let help = policy::unknown_word_help(name, policy.rules.iter().map(|rule| rule.name.as_str()));
        node.error(format!("the policy has no rule `{name}`"), help)
    })
}

/// Reads a value with one of the policy's parsers for plain text, and gives any error the node's position.
fn read_with<T>(
    node: &YamlNode,
    what: &str,
    parse: impl FnOnce(&str) -> Result<T, Diagnostic>,
) -> Result<T, Diagnostic> {
    parse(node.trimmed_text(what)?).map_err(|error| Diagnostic { at: node.at, ..error })
}

fn read_whole_number(node: &YamlNode) -> Result<u64, Diagnostic> {
    let text = node.trimmed_text("a whole number")?;
    let number = text.replace('_', "").parse();
    number.map_err(|_| node.error(format!("`{text}` is not a whole number"), "write it like `20` or `1_500`"))
}

#[cfg(test)]
mod tests;
