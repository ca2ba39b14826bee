//! `tidegate validate`.

use std::path::{Path, PathBuf};

use super::{complain, say};
use crate::policy::{self, DomainClaims, Loaded};

/// Checks the files as `serve` would load them together, and tells whether it could.
pub fn validate(paths: &[PathBuf]) -> bool {
    let Ok(files) = policy::list_files(paths).map_err(complain) else {
        return false;
    };
    let mut claims = DomainClaims::default();
    let failures = files.iter().filter(|file| !validate_file(file, &mut claims)).count();
    failures == 0
}

fn validate_file(file: &Path, claims: &mut DomainClaims) -> bool {
    let (loaded, problems) = policy::load_file(file);
    problems.into_iter().for_each(complain);
    let Some(Loaded { policy, domain_at }) = loaded else {
        return false;
    };
    if let Err(problem) = claims.claim(file, &policy.domain, domain_at) {
        complain(problem);
        return false;
    }
    let limits: usize = policy.rules.iter().map(|rule| rule.limits.len()).sum();
    let (rules, limits) = (counted(policy.rules.len(), "rule"), counted(limits, "limit"));
    say(format_args!("{}: ok: domain {}, {rules}, {limits}", file.display(), policy.domain));
    true
}

fn counted(count: usize, thing: &str) -> String {
    format!("{count} {thing}{}", if count == 1 { "" } else { "s" })
}
