//! `tidegate validate`.

use std::path::PathBuf;

use super::{complain, say};
use crate::policy;

/// Checks the files as `serve` would load them together, and tells whether it could.
pub fn validate(paths: &[PathBuf]) -> bool {
    let Ok(files) = policy::list_files(paths).map_err(complain) else {
        return false;
    };
    let mut domains = Vec::new();
    for file in &files {
        let (loaded, problems) = policy::load_file(file);
        problems.into_iter().for_each(complain);
        if let Some(policy::Loaded { policy, domain_at }) = loaded {
            let limits: usize = policy.rules.iter().map(|rule| rule.limits.len()).sum();
            let (rules, limits) = (counted(policy.rules.len(), "rule"), counted(limits, "limit"));
            say(format_args!("{}: ok: domain {}, {rules}, {limits}", file.display(), policy.domain));
            domains.push((file.as_path(), policy.domain, domain_at));
        }
    }
    let distinct = policy::check_domains(domains.iter().map(|(file, domain, at)| (*file, domain.as_str(), *at)));
    distinct.map_err(complain).is_ok() && domains.len() == files.len()
}

fn counted(count: usize, thing: &str) -> String {
    format!("{count} {thing}{}", if count == 1 { "" } else { "s" })
}
