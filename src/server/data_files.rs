//! Keeps the lists and GeoIP databases of every policy file between reloads, and reports on them.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use foldhash::HashMap;
use parking_lot::Mutex;
use tidegate_engine::policy::{DataFileContent, DataFiles, FileDiagnostic};

use super::{ConfigDocument, file_watcher::FileWatcher};

#[derive(Default)]
pub struct DataFilesByPolicy {
    by_policy_file: HashMap<PathBuf, DataFiles>,
    watched_paths: Arc<Mutex<Vec<PathBuf>>>,
}

impl DataFilesByPolicy {
    /// Returns a watcher that follows the files which the policies name, as those change.
    pub fn watcher(&self) -> FileWatcher {
        let paths = self.watched_paths.clone();
        let mut watcher = FileWatcher::new(move || Ok(paths.lock().clone()));
        // A file may have changed since it was read, so the first poll counts as a change.
        watcher.versions_at_last_load = Ok(Vec::new());
        watcher
    }

    pub fn load_document(&mut self, file: &Path) -> (Option<ConfigDocument>, Vec<FileDiagnostic>) {
        let data_files = self.by_policy_file.entry(file.into()).or_insert_with(|| DataFiles::beside(file));
        ConfigDocument::load_with_files(file, data_files)
    }

    pub fn has_changed(&self, policy_file: &Path) -> bool {
        self.by_policy_file.get(policy_file).is_some_and(DataFiles::has_changed)
    }

    /// Forgets the files of the policies that are gone, and returns the errors of the files that are still broken.
    pub fn finish_reload(&mut self, is_listed: impl Fn(&Path) -> bool) -> Vec<FileDiagnostic> {
        self.by_policy_file.retain(|file, _| is_listed(file));
        *self.watched_paths.lock() = self.by_policy_file.values().flat_map(DataFiles::paths).collect();
        let mut errors = Vec::new();
        for (file, data_files) in &self.by_policy_file {
            data_files.contents().iter().for_each(|(path, content)| set_gauge(path, content));
            let with_file = |diagnostic| FileDiagnostic { file: file.clone(), diagnostic };
            errors.extend(data_files.tolerated_errors().into_iter().map(with_file));
        }
        errors
    }
}

#[expect(clippy::cast_precision_loss, reason = "the numbers are far below 2^53")]
fn set_gauge(path: &Path, content: &DataFileContent) {
    let file = path.display().to_string();
    match content {
        DataFileContent::List { entries, .. } => {
            metrics::gauge!("tidegate_list_entries", "file" => file).set(*entries as f64);
        }
        DataFileContent::Geoip { database, .. } => {
            metrics::gauge!("tidegate_geoip_build_timestamp_seconds", "file" => file)
                .set(database.built_at_unix_seconds() as f64);
        }
    }
}
