//! Runs `tidegate test`, which checks policies against their cases.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use indexmap::IndexSet;
use tidegate_engine::{
    engine::Domain,
    policy::{self, Diagnostic, FileDiagnostic, SourcePosition},
};

use super::{
    CliError, admin_output::format_explain, print_error, print_line, table::replace_control_characters,
    validate::format_count_with_noun,
};
use crate::{
    cases::{self, Case, CaseFailure, CasesFile},
    server::ConfigDocument,
};

#[derive(clap::Args)]
pub struct TestArgs {
    /// Cases files, or folders that hold them
    #[arg(value_name = "FILE", required = true)]
    paths: Vec<PathBuf>,
}

impl TestArgs {
    /// Runs every file that can be read, so that one run shows all failures.
    pub async fn run(self) -> Result<(), CliError> {
        let mut files = IndexSet::new();
        for path in &self.paths {
            files.extend(list_cases_files(path).map_err(CliError::from_message)?);
        }
        let mut has_passed = true;
        for file in &files {
            has_passed &= match load(file) {
                Ok((domain, cases)) => run_cases(file, &domain, &cases).await,
                Err(errors) => {
                    for diagnostic in errors {
                        print_error(FileDiagnostic { file: file.clone(), diagnostic });
                    }
                    false
                }
            };
        }
        has_passed.then_some(()).ok_or(CliError::AlreadyPrinted)
    }
}

fn list_cases_files(path: &Path) -> Result<Vec<PathBuf>, FileDiagnostic> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let mut files = policy::list_policy_files(&[path.into()]).unwrap_or_default();
    // A file that cannot be read might hold cases, so it is kept and its error is reported.
    files.retain(|file| policy::read_policy_file(file).ok().is_none_or(|text| cases::may_hold_cases(file, &text)));
    Some(files).filter(|files| !files.is_empty()).ok_or_else(|| {
        let (message, help) = ("no cases were found in this folder", "add a `.yaml` file with `policy` and `cases`");
        FileDiagnostic { file: path.into(), diagnostic: Diagnostic::error(SourcePosition::START, message, help) }
    })
}

/// Loads a file's policy and cases. It prints the policy's own errors and warnings, and returns those of the file.
fn load(file: &Path) -> Result<(Arc<Domain>, Vec<Case>), Vec<Diagnostic>> {
    let parsed = policy::read_policy_file(file).and_then(|text| CasesFile::parse(file, &text));
    let parsed = parsed.map_err(|error| vec![error])?;
    let (document, diagnostics) = ConfigDocument::load(&parsed.policy_path);
    diagnostics.into_iter().for_each(print_error);
    let Some(ConfigDocument::Policy(loaded)) = document else {
        let message = format!("{} is not a valid policy", parsed.policy_path.display());
        let help = "name a Tidegate policy, by its path from this file's folder";
        return Err(vec![Diagnostic::error(parsed.policy_position, message, help)]);
    };
    let cases = parsed.read_cases(&loaded.policy)?;
    Ok((cases::build_offline_domain(loaded.policy), cases))
}

/// Prints each failure and then the file's result, and returns whether all cases passed.
async fn run_cases(file: &Path, domain: &Arc<Domain>, cases: &[Case]) -> bool {
    let (file, mut failures) = (file.display(), 0);
    for case in cases {
        let Err(CaseFailure { step_at, message, explanation }) = cases::run_case(domain, case).await else { continue };
        failures += 1;
        print_line(format_args!("{file}:{}: failed: {}", case.at.line, replace_control_characters(&case.name)));
        print_line(format_args!("{file}:{}: {message}\n", step_at.line));
        if let Some(explanation) = explanation {
            format_explain(&explanation).lines().for_each(|line| print_line(format!("    {line}").trim_end()));
            print_line("");
        }
    }
    let count = format_count_with_noun(cases.len(), "case");
    print_line(match failures {
        0 => format!("{file}: ok: {count} passed"),
        _ => format!("{file}: {failures} of {count} failed"),
    });
    failures == 0
}
