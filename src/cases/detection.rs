//! Tells cases files from policies, so that one folder can hold both.

use std::path::Path;

use tidegate_engine::policy::{self, Diagnostic, FileDiagnostic, OnDuplicateKey, SourcePosition};

/// Returns whether `tidegate test` should read a file that it finds in a folder. It errs towards reading, so that a
/// mistake in a cases file is reported and does not hide the file.
pub fn may_hold_cases(file: &Path, text: &str) -> bool {
    is_named_as_cases(file) || has_top_level_key(text, &["cases", "policy"])
}

/// Returns whether commands that load policies should skip a file. It errs towards loading, so that no policy is ever
/// left out in silence.
pub fn holds_only_cases(file: &Path, text: &str) -> bool {
    !has_top_level_key(text, &["domain", "rules"]) && (is_named_as_cases(file) || has_top_level_key(text, &["cases"]))
}

/// Returns the error for a list of files in which every file holds cases.
pub fn no_policy_error(first_file: &Path) -> FileDiagnostic {
    let (message, help) = ("this file holds cases, and no policy was given", "run cases with `tidegate test`");
    FileDiagnostic { file: first_file.into(), diagnostic: Diagnostic::error(SourcePosition::START, message, help) }
}

fn is_named_as_cases(file: &Path) -> bool {
    let inner_extension = file.file_stem().map(Path::new).and_then(Path::extension);
    inner_extension.is_some_and(|extension| extension.eq_ignore_ascii_case("cases"))
}

/// Looks at the lines first, which spares parsing a large policy twice, and also works while the YAML is broken.
fn has_top_level_key(text: &str, names: &[&str]) -> bool {
    let is_wanted = |key: &str| names.iter().any(|name| key.trim_end().eq_ignore_ascii_case(name));
    let mut lines = text.trim_start_matches('\u{feff}').lines();
    lines.any(|line| line.split_once(':').is_some_and(|(key, _)| is_wanted(key))) || {
        let documents = policy::parse_documents(text, OnDuplicateKey::LastWins).unwrap_or_default();
        let mut entries = documents.iter().flat_map(|root| root.entries("a map").unwrap_or_default());
        entries.any(|(key, _)| key.text("a key").is_ok_and(is_wanted))
    }
}
