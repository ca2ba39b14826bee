//! `tidegate validate`.

use std::path::{Path, PathBuf};

use super::{complain, say};
use crate::{
    compat::Behaviour,
    policy::{self, Loaded},
    server::{Catalogue, Document},
};

/// Checks the files as `serve` would load them together, and tells whether it could.
pub fn validate(paths: &[PathBuf]) -> bool {
    let (Ok(files), Ok(behaviour)) =
        (policy::list_files(paths).map_err(complain), Behaviour::from_environment().map_err(complain))
    else {
        return false;
    };
    let mut catalogue = Catalogue::new(behaviour.merges);
    let failures = files.iter().filter(|file| !validate_file(file, &mut catalogue)).count();
    failures == 0
}

fn validate_file(file: &Path, catalogue: &mut Catalogue) -> bool {
    let (document, problems) = Document::load(file);
    problems.into_iter().for_each(complain);
    let summary = match document {
        None => return false,
        Some(Document::Policy(loaded)) => {
            let Loaded { policy, domain_at } = *loaded;
            let limits: usize = policy.rules.iter().map(|rule| rule.limits.len()).sum();
            let (rules, limits) = (counted(policy.rules.len(), "rule"), counted(limits, "limit"));
            catalogue
                .admit_policy(file, &policy.domain, domain_at)
                .map(|()| format!("{}, {rules}, {limits}", policy.domain))
        }
        Some(Document::Tree(tree)) => {
            let limits = counted(tree.count_rules(), "limit");
            catalogue.admit_tree(&tree).map(|()| format!("{}, a descriptor tree with {limits}", tree.domain))
        }
    };
    summary.map(|summary| say(format_args!("{}: ok: domain {summary}", file.display()))).map_err(complain).is_ok()
}

fn counted(count: usize, thing: &str) -> String {
    format!("{count} {thing}{}", if count == 1 { "" } else { "s" })
}
