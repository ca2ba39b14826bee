//! Finds and reads policy files.

use std::{
    fs::{self, File},
    io::{self, Read},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use foldhash::{HashMap, HashSet};

use super::{Diagnostic, FileDiagnostic, Policy, SourcePosition};

const MAX_POLICY_FILE_BYTES: u64 = 16 << 20;

#[derive(Debug)]
pub struct LoadedPolicy {
    pub policy: Policy,
    /// The policy file names its domain at this position.
    pub domain_position: SourcePosition,
}

/// Holds the file metadata that changes whenever the file's content may have changed.
#[derive(Clone, Copy, PartialEq)]
pub struct FileVersion {
    device_and_inode: (u64, u64),
    size: u64,
    ctime: (i64, i64),
}

impl FileVersion {
    /// Returns `None` if the file's metadata cannot be read.
    pub fn of(file: &Path) -> Option<Self> {
        fs::metadata(file).ok().map(|metadata| Self {
            device_and_inode: (metadata.dev(), metadata.ino()),
            size: metadata.size(),
            ctime: (metadata.ctime(), metadata.ctime_nsec()),
        })
    }
}

/// Expands `paths` into a list of policy files. A directory contributes its `.yaml` and `.yml` files, except hidden
/// files, which are copies made by editors or by Kubernetes.
pub fn list_policy_files(paths: &[PathBuf]) -> Result<Vec<PathBuf>, FileDiagnostic> {
    let mut files = Vec::new();
    for path in paths {
        if !path.is_dir() {
            files.push(path.clone());
            continue;
        }
        let entries = fs::read_dir(path).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
        let mut found: Vec<_> = entries.map_err(|error| file_diagnostic(path, io_error_diagnostic(&error)))?;
        found.retain(|file| has_policy_file_name(file) && !file.is_dir());
        if found.is_empty() {
            let diagnostic =
                Diagnostic::error(SourcePosition::START, "this folder holds no policy", "add a `.yaml` file to it");
            return Err(file_diagnostic(path, diagnostic));
        }
        found.sort();
        files.append(&mut found);
    }
    let mut seen = HashSet::default();
    files.retain(|file| seen.insert(fs::canonicalize(file).unwrap_or_else(|_| file.clone())));
    Ok(files)
}

/// Records which file defines each domain, so that two files cannot define the same domain.
#[derive(Default)]
pub struct PolicyFilesByDomain(HashMap<String, PathBuf>);

impl PolicyFilesByDomain {
    /// Records that `file` defines `domain` at position `at`. Fails if another file already defines that domain.
    pub fn claim(&mut self, file: &Path, domain: &str, at: SourcePosition) -> Result<(), FileDiagnostic> {
        match self.0.entry(domain.into()).or_insert_with(|| file.into()) {
            owner if owner == file => Ok(()),
            owner => {
                let message = format!("the domain `{domain}` is also in {}", owner.display());
                Err(file_diagnostic(file, Diagnostic::error(at, message, "merge the files, or rename one domain")))
            }
        }
    }
}

pub fn read_policy_file(file: &Path) -> Result<String, Diagnostic> {
    let mut bytes = Vec::new();
    let read = File::open(file).and_then(|file| file.take(MAX_POLICY_FILE_BYTES + 1).read_to_end(&mut bytes));
    if read.map_err(|error| io_error_diagnostic(&error))? as u64 > MAX_POLICY_FILE_BYTES {
        return Err(Diagnostic::error(
            SourcePosition::START,
            "the file is larger than 16 MiB",
            "split it into several domains",
        ));
    }
    String::from_utf8(bytes).map_err(|error| {
        let valid_prefix = String::from_utf8_lossy(&error.as_bytes()[..error.utf8_error().valid_up_to()]);
        let count = |items: usize| u32::try_from(items).unwrap_or(u32::MAX);
        let column = count(valid_prefix.chars().rev().take_while(|&character| character != '\n').count() + 1);
        let at = SourcePosition { line: count(valid_prefix.split('\n').count()), column };
        Diagnostic::error(at, "the file is not UTF-8", "save it as UTF-8")
    })
}

fn has_policy_file_name(file: &Path) -> bool {
    let is_hidden = file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
    let is_yaml = file
        .extension()
        .is_some_and(|extension| extension.eq_ignore_ascii_case("yaml") || extension.eq_ignore_ascii_case("yml"));
    is_yaml && !is_hidden
}

fn io_error_diagnostic(error: &io::Error) -> Diagnostic {
    Diagnostic::error(SourcePosition::START, format!("cannot read it: {error}"), "check the path and its permissions")
}

fn file_diagnostic(file: &Path, diagnostic: Diagnostic) -> FileDiagnostic {
    FileDiagnostic { file: file.into(), diagnostic }
}
