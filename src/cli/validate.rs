//! Runs `tidegate validate`, which checks policy files without starting a server.

use std::path::{Path, PathBuf};

use foldhash::HashMap;
use tidegate_engine::{
    limit::{Clock, SystemClock},
    policy::{
        self, DeclaredToStoredCounterNames, FileDiagnostic, LimitRestartedByEdit, LoadedPolicy, Policy, Severity,
    },
};

use super::{print_error, print_line};
use crate::{
    cases,
    compat::DescriptorOptions,
    server::{ConfigDocument, ConfigDocumentSet},
};

/// Returns true if `serve` could load the files together. `against` holds the policies that the files would replace.
pub fn validate_policy_files(paths: &[PathBuf], against: &[PathBuf]) -> bool {
    let Ok(files) = policy::list_policy_files(paths).map_err(print_error) else {
        return false;
    };
    let Ok(old) = (!against.is_empty()).then(|| load_counter_names(against)).transpose().map_err(print_error) else {
        return false;
    };
    // An invalid envoyproxy/ratelimit environment variable is ignored here, and reported for each file in that format.
    let mut documents =
        ConfigDocumentSet::new(DescriptorOptions::from_environment().unwrap_or_default().merges_domains);
    let results: Vec<_> = files.iter().filter_map(|file| validate_file(file, &mut documents, old.as_ref())).collect();
    if let Some(file) = files.first().filter(|_| results.is_empty()) {
        print_error(cases::no_policy_error(file));
        return false;
    }
    !results.contains(&false)
}

/// Returns the counter names of the policies at `paths`, keyed by domain.
fn load_counter_names(paths: &[PathBuf]) -> Result<HashMap<String, DeclaredToStoredCounterNames>, FileDiagnostic> {
    let mut names = HashMap::default();
    for file in policy::list_policy_files(paths)? {
        let (document, diagnostics) = ConfigDocument::load(&file);
        if let Some(error) = diagnostics.into_iter().find(|found| found.diagnostic.severity == Severity::Error) {
            return Err(error);
        } else if let Some(ConfigDocument::Policy(loaded)) = document {
            names.insert(
                loaded.policy.domain.clone(),
                DeclaredToStoredCounterNames::default()
                    .effects_of_edit(&loaded.policy, SystemClock.now())
                    .new_counter_names,
            );
        }
    }
    Ok(names)
}

/// Returns a line for each counter that the new policy would restart from zero, or one line saying that all counts are
/// kept.
fn describe_counter_changes(policy: &Policy, old: &HashMap<String, DeclaredToStoredCounterNames>) -> String {
    let Some(names) = old.get(&policy.domain) else {
        return "\n  every counter starts afresh: the domain is new or renamed".into();
    };
    let line = |LimitRestartedByEdit { rule_name: rule, limit_description: limit, reason }| {
        format!("\n  starts afresh: rule {rule}, {limit}: {reason}")
    };
    let lines: String =
        names.effects_of_edit(policy, SystemClock.now()).restarted_limits.into_iter().map(line).collect();
    if lines.is_empty() { "\n  every limit keeps its count".into() } else { lines }
}

/// Returns whether the file is valid, or `None` for a cases file, which `serve` skips.
fn validate_file(
    file: &Path,
    documents: &mut ConfigDocumentSet,
    old: Option<&HashMap<String, DeclaredToStoredCounterNames>>,
) -> Option<bool> {
    let (document, diagnostics) = ConfigDocument::load(file);
    diagnostics.into_iter().for_each(print_error);
    let summary = match document {
        None => return Some(false),
        Some(ConfigDocument::Cases) => return None,
        Some(ConfigDocument::Policy(loaded)) => {
            let LoadedPolicy { policy, domain_position: domain_at } = *loaded;
            let limits: usize = policy.rules.iter().map(|rule| rule.limits.len()).sum();
            let (rules, limits) =
                (format_count_with_noun(policy.rules.len(), "rule"), format_count_with_noun(limits, "limit"));
            let edit = old.map(|old| describe_counter_changes(&policy, old)).unwrap_or_default();
            documents
                .add_policy(file, &policy.domain, domain_at)
                .map(|()| format!("{}, {rules}, {limits}{edit}", policy.domain))
        }
        Some(ConfigDocument::DescriptorTree(tree)) => {
            let limits = format_count_with_noun(tree.count_rules(), "limit");
            documents.add_descriptor_tree(&tree).map(|()| format!("{}, a descriptor tree with {limits}", tree.domain))
        }
    };
    let printed = summary.map(|summary| print_line(format_args!("{}: ok: domain {summary}", file.display())));
    Some(printed.map_err(print_error).is_ok())
}

pub fn format_count_with_noun(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
