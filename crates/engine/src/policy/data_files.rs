//! Reads the lists and GeoIP databases that a policy names, and keeps their contents from one load to the next.
//!
//! Other programs download these files, so one may be broken at any time. Its last good content then stays in force,
//! and neither the policy's own edits nor the other files wait for it.

use std::{
    cell::RefCell,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{Diagnostic, FileVersion, SourcePosition, ValuePatterns};
use crate::request::{AttributeKind, GeoipDatabase, GeoipField};

const MAX_DATA_FILE_BYTES: u64 = 512 << 20;

#[derive(Clone)]
pub enum DataFileContent {
    List { patterns: Arc<ValuePatterns>, entries: usize },
    Geoip { database: Arc<GeoipDatabase>, fields: Vec<GeoipField> },
}

/// Says what a file is read as. One list may serve attributes of several kinds.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum DataFileFormat {
    List(AttributeKind),
    /// The database must provide this field, or else any.
    Geoip(Option<GeoipField>),
}

struct DataFile {
    path: PathBuf,
    format: DataFileFormat,
    /// The file had this version when it was last read, whether or not that succeeded.
    version: Option<FileVersion>,
    last_good_content: Option<DataFileContent>,
    error: Option<Diagnostic>,
    /// This is true if the latest load of the policy has asked for the file.
    is_used: bool,
}

/// Holds the files of one policy file.
#[derive(Default)]
pub struct DataFiles {
    folder: PathBuf,
    files: RefCell<Vec<DataFile>>,
}

impl DataFiles {
    /// Relative paths start at the folder of `policy_file`.
    pub fn beside(policy_file: &Path) -> Self {
        Self { folder: policy_file.parent().unwrap_or(policy_file).into(), ..Self::default() }
    }

    pub fn paths(&self) -> Vec<PathBuf> {
        self.files.borrow().iter().map(|file| file.path.clone()).collect()
    }

    pub fn has_changed(&self) -> bool {
        self.files.borrow().iter().any(|file| file.is_used && file.version != FileVersion::of(&file.path))
    }

    pub fn contents(&self) -> Vec<(PathBuf, DataFileContent)> {
        self.files
            .borrow()
            .iter()
            .filter_map(|file| Some((file.path.clone(), file.last_good_content.clone()?)))
            .collect()
    }

    /// Returns the errors of the broken files whose earlier content is in force.
    pub fn tolerated_errors(&self) -> Vec<Diagnostic> {
        let files = self.files.borrow();
        let tolerated = files.iter().filter(|file| file.is_used && file.last_good_content.is_some());
        let with_note =
            |error: Diagnostic| Diagnostic { message: error.message + ", so its earlier content stays", ..error };
        tolerated.filter_map(|file| file.error.clone()).map(with_note).collect()
    }

    /// Runs one load of the policy. If it succeeds, the files that it has not asked for are forgotten.
    pub(super) fn during_load<T>(&self, load: impl FnOnce() -> Option<T>) -> Option<T> {
        self.files.borrow_mut().iter_mut().for_each(|file| file.is_used = false);
        let loaded = load();
        self.files.borrow_mut().retain(|file| file.is_used || (loaded.is_none() && file.last_good_content.is_some()));
        loaded
    }

    /// Returns the content of the file that the policy names at `at`. `parse` runs only if the file has changed, and its
    /// errors must have the file's name.
    pub(super) fn load(
        &self,
        (name, at): (&str, SourcePosition),
        format: DataFileFormat,
        parse: impl FnOnce(Vec<u8>) -> Result<DataFileContent, Diagnostic>,
    ) -> Result<DataFileContent, Diagnostic> {
        let (path, mut files) = (self.folder.join(name), self.files.borrow_mut());
        let version = FileVersion::of(&path);
        let known = files.extract_if(.., |file| file.path == path && file.format == format).next();
        let (earlier, known_result) = known.map_or((None, None), |file| {
            let result = file.error.map(Err).or_else(|| file.last_good_content.clone().map(Ok));
            // A broken file is read again at each load, since it may have become readable with no change of version.
            let is_current = file.version == version && (file.is_used || matches!(result, Some(Ok(_))));
            (file.last_good_content, result.filter(|_| is_current))
        });
        let read = known_result.unwrap_or_else(|| read_data_file(&path, at).and_then(parse));
        let (error, content) = (read.as_ref().err().cloned(), read.or_else(|error| earlier.ok_or(error)));
        files.push(DataFile { path, format, version, last_good_content: content.clone().ok(), error, is_used: true });
        content
    }
}

fn read_data_file(path: &Path, at: SourcePosition) -> Result<Vec<u8>, Diagnostic> {
    let error = |problem: &str, help| Diagnostic::error(at, format!("{} {problem}", path.display()), help);
    let unreadable =
        |cause| error(&format!("cannot be read: {cause}"), "a relative path starts at the policy's folder");
    let metadata = fs::metadata(path).map_err(unreadable)?;
    match metadata.len() {
        _ if !metadata.is_file() => Err(error("is not a file", "name the file itself")),
        ..=MAX_DATA_FILE_BYTES => fs::read(path).map_err(unreadable),
        _ => Err(error("is larger than 512 MiB", "use a smaller one")),
    }
}
