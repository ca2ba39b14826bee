//! Watches a set of files for changes. Policies, descriptor trees and TLS certificates are all reloaded this way.
//!
//! The watcher polls file metadata a few times a second. Unlike inotify, polling works the same for a write in place, a
//! rename, a `ConfigMap`'s swapped symlink and a network file system.

use std::{path::PathBuf, time::Duration};

use tidegate_engine::policy::{FileDiagnostic, FileVersion};
use tokio::signal::unix::Signal;

/// A change is loaded only after the files have stayed the same for one more interval, so a half-written file is rarely
/// read.
const FILE_POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Lists the watched files with their versions. A file whose metadata cannot be read has no version.
pub type WatchedFileVersions = Result<Vec<(PathBuf, Option<FileVersion>)>, FileDiagnostic>;

pub struct FileWatcher {
    list_files: Box<dyn Fn() -> Result<Vec<PathBuf>, FileDiagnostic> + Send>,
    /// Records the files' versions at the last attempt to load them, whether or not the attempt succeeded.
    pub versions_at_last_load: WatchedFileVersions,
    /// Records the files' versions at the last poll.
    versions_at_last_poll: WatchedFileVersions,
}

impl FileWatcher {
    pub fn new(list_files: impl Fn() -> Result<Vec<PathBuf>, FileDiagnostic> + Send + 'static) -> Self {
        let last_seen = list_files().map(with_file_versions);
        Self {
            list_files: Box::new(list_files),
            versions_at_last_load: last_seen.clone(),
            versions_at_last_poll: last_seen,
        }
    }

    /// Calls `reload` after each change to the files, and on each signal from `sighup`. The second argument of `reload`
    /// is true if a signal forced the reload.
    pub async fn watch(
        mut self,
        mut sighup: Option<Signal>,
        mut reload: impl FnMut(&WatchedFileVersions, bool) + Send + 'static,
    ) {
        loop {
            let is_forced = if let Some(sighup) = &mut sighup {
                tokio::time::timeout(FILE_POLL_INTERVAL, sighup.recv()).await.is_ok()
            } else {
                tokio::time::sleep(FILE_POLL_INTERVAL).await;
                false
            };
            // Reloading runs on a blocking thread, because a large policy takes seconds and this thread also accepts
            // connections.
            let poll = tokio::task::spawn_blocking(move || {
                let before =
                    std::mem::replace(&mut self.versions_at_last_poll, (self.list_files)().map(with_file_versions));
                if is_forced
                    || (self.versions_at_last_poll == before
                        && self.versions_at_last_poll != self.versions_at_last_load)
                {
                    self.versions_at_last_load.clone_from(&self.versions_at_last_poll);
                    reload(&self.versions_at_last_load, is_forced);
                }
                (self, reload)
            });
            match poll.await {
                Ok(state) => (self, reload) = state,
                Err(error) => return tracing::error!(%error, "files are no longer reloaded"),
            }
        }
    }
}

fn with_file_versions(files: Vec<PathBuf>) -> Vec<(PathBuf, Option<FileVersion>)> {
    let with_version = |file: PathBuf| {
        let version = FileVersion::of(&file);
        (file, version)
    };
    files.into_iter().map(with_version).collect()
}
