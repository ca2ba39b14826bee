//! Runs `explain` and `inspect` on a descriptor tree: reads descriptors from the command line, and prints the answers.

use std::path::PathBuf;

use serde_json::{Value, json};
use tidegate_engine::policy;

use super::{
    CliError,
    admin_client::{AdminClient, parse_response},
    admin_commands::parse_attribute,
    print_error,
    table::{format_or_dash, format_seconds, format_table, replace_control_characters},
};
use crate::compat::{
    self, DescriptorConfig,
    explain::{
        DescriptorEffect, ExplainedDescriptor, LoadedTrees, TreeCounter, TreeDecision, TreeExplanation, TreeInspection,
    },
};

#[derive(Clone)]
pub enum Word {
    Pair(String, String),
    /// A `+` stands between two descriptors.
    Separator,
}

impl Word {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        if text == "+" { Ok(Self::Separator) } else { parse_attribute(text).map(|(key, value)| Self::Pair(key, value)) }
    }

    pub fn as_pair(&self) -> Option<(String, String)> {
        if let Self::Pair(key, value) = self { Some((key.clone(), value.clone())) } else { None }
    }
}

/// Returns the rate-limit call that the words describe, as JSON.
pub fn build_call(domain: &str, words: &[Word]) -> Value {
    let descriptors = words.split(|word| matches!(word, Word::Separator)).filter(|words| !words.is_empty());
    let descriptors = descriptors.map(|words| {
        let entries = words.iter().filter_map(Word::as_pair).map(|(key, value)| json!({ "key": key, "value": value }));
        json!({ "entries": entries.collect::<Value>() })
    });
    json!({ "domain": domain, "descriptors": descriptors.collect::<Value>() })
}

pub async fn fetch_loaded_trees(api: &AdminClient) -> Result<LoadedTrees, CliError> {
    let of_older_version = || Ok(LoadedTrees { domains: Vec::new(), has_policies: true });
    api.get_if_served("trees").await?.as_ref().map_or_else(of_older_version, parse_response)
}

/// Loads the trees at `paths` if one of them has `domain`, or if there is nothing else. Returns `None` if a file has
/// errors too, since loading the policies reports those.
pub fn load_trees_for(
    domain: &str,
    paths: &[PathBuf],
    merges_domains: bool,
) -> Result<Option<DescriptorConfig>, CliError> {
    let (mut trees, mut warnings, mut has_other_files) = (DescriptorConfig::new(merges_domains), Vec::new(), false);
    for file in policy::list_policy_files(paths).map_err(CliError::from_message)? {
        match policy::read_policy_file(&file).map(|text| compat::parse_if_descriptor_tree(&file, &text)) {
            Ok(None) => has_other_files = true,
            Ok(Some((Some(tree), diagnostics))) => {
                trees.add_tree(&tree).map_err(CliError::from_message)?;
                warnings.extend(
                    diagnostics.into_iter().map(|diagnostic| policy::FileDiagnostic { file: file.clone(), diagnostic }),
                );
            }
            _ => return Ok(None),
        }
    }
    if has_other_files && !trees.has_domain(domain.as_bytes()) {
        return Ok(None);
    }
    warnings.into_iter().for_each(print_error);
    Ok(Some(trees))
}

pub fn format_explanation(TreeExplanation { decision, descriptors }: &TreeExplanation) -> String {
    let rules_with = |effect| {
        let counters =
            descriptors.iter().filter(|one| one.effect == Some(effect)).filter_map(|one| one.counter.as_ref());
        counters.map(|counter| &*counter.rule).collect::<Vec<_>>().join(", ")
    };
    let mut headline = match decision {
        TreeDecision::Allow => "allow".into(),
        TreeDecision::Reject => format!("reject by {}", rules_with(DescriptorEffect::Reject)),
        TreeDecision::Error => "error: the store is down, so the call fails and the counts are unknown".into(),
    };
    let in_shadow = Some(rules_with(DescriptorEffect::Shadow)).filter(|rules| !rules.is_empty());
    headline.extend(in_shadow.map(|rules| format!("; in shadow mode, {rules} would refuse")));

    let numbered = || (1_usize..).zip(descriptors);
    let entries = numbered().flat_map(|(number, ExplainedDescriptor { entries, .. })| {
        entries.iter().map(move |entry| {
            let mut matches = entry.matches.clone().unwrap_or_else(|| "(nothing)".into());
            matches.extend(
                (!entry.passed_over.is_empty()).then(|| format!(", ahead of {}", entry.passed_over.join(", "))),
            );
            [number.to_string(), entry.entry.clone(), matches]
        })
    });
    let notes = numbered().flat_map(|(number, descriptor)| {
        descriptor.notes.iter().map(move |note| replace_control_characters(&format!("Descriptor {number}: {note}")))
    });
    let sections = [
        replace_control_characters(&headline),
        format_table(["DESCRIPTOR", "ENTRY", "MATCHES"], entries),
        format_counters(descriptors.iter().filter_map(|descriptor| descriptor.counter.as_ref())).unwrap_or_default(),
        notes.collect::<Vec<_>>().join("\n"),
    ];
    sections.into_iter().filter(|section| !section.is_empty()).collect::<Vec<_>>().join("\n\n")
}

pub fn format_inspection(TreeInspection { domain, counters, notes }: &TreeInspection) -> String {
    let none = || replace_control_characters(&format!("Found no counter in the descriptor tree {domain}."));
    let notes = notes.iter().map(|note| replace_control_characters(note));
    std::iter::once(format_counters(counters.iter()).unwrap_or_else(none)).chain(notes).collect::<Vec<_>>().join("\n")
}

fn format_counters<'c>(counters: impl Iterator<Item = &'c TreeCounter>) -> Option<String> {
    let rows = counters.map(|TreeCounter { rule, limit, shadow, key, count }| {
        let count = count.as_ref();
        let state = [
            count.filter(|count| !count.fits).map(|_| "OVER".into()),
            count.filter(|count| count.used > 0).map(|count| format!("more in {}", format_seconds(Some(count.reset)))),
        ];
        [
            rule.clone(),
            format!("{limit}{}", if *shadow { ", shadow" } else { "" }),
            key.clone(),
            format_or_dash(count.map(|count| count.used)),
            format_or_dash(count.map(|count| count.remaining)),
            state.into_iter().flatten().collect::<Vec<String>>().join(", "),
        ]
    });
    let mut rows = rows.peekable();
    rows.peek().is_some().then(|| format_table(["RULE", "LIMIT", "KEY", "USED", "LEFT", ""], rows))
}
