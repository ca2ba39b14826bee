//! Keeps the policies in force in step with their files.
//!
//! It compares the files' metadata a few times a second. Unlike change notifications, that works
//! the same for a write in place, a rename, a ConfigMap's swapped link and a network file system.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use tokio::signal::unix::Signal;

use crate::{
    engine::{Domain, Domains},
    outbound::{self, Web},
    policy::{self, DomainClaims, FileProblem, Position, Severity},
    store::Place,
};

/// A change is loaded once it has stood for this long, so that a half-written file rarely is.
const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Differs whenever a file's content may.
#[derive(Clone, Copy, PartialEq)]
struct Stamp {
    identity: (u64, u64),
    size: u64,
    changed: (i64, i64),
}

type Listing = Result<Vec<(PathBuf, Option<Stamp>)>, FileProblem>;

#[derive(Clone)]
struct InForce {
    file: PathBuf,
    stamp: Option<Stamp>,
    domain: Arc<Domain>,
    domain_at: Position,
}

impl InForce {
    fn name(&self) -> &str {
        &self.domain.policy.domain
    }
}

pub struct Policies {
    paths: Vec<PathBuf>,
    web: Arc<Web>,
    has_region_store: bool,
    domains: Arc<Domains>,
    in_force: Vec<InForce>,
    /// The files as they were at the latest attempt to load them.
    attempted: Listing,
    /// The files as they were at the latest look.
    seen: Listing,
}

impl Policies {
    pub fn load(paths: Vec<PathBuf>, web: Arc<Web>, has_region_store: bool) -> Result<Self, Vec<FileProblem>> {
        let seen = list(&paths);
        let mut policies = Self {
            paths,
            web,
            has_region_store,
            domains: Arc::default(),
            in_force: Vec::new(),
            attempted: seen.clone(),
            seen,
        };
        let errors = policies.apply(false);
        if !errors.is_empty() {
            return Err(errors);
        }
        for result in ["success", "failure"] {
            metrics::counter!("tidegate_reloads_total", "result" => result).absolute(0);
        }
        metrics::gauge!("tidegate_last_reload_successful").set(1);
        Ok(policies)
    }

    pub fn domains(&self) -> &Arc<Domains> {
        &self.domains
    }

    pub async fn keep_fresh(mut self, mut hangups: Signal) {
        loop {
            let forced = tokio::time::timeout(POLL_INTERVAL, hangups.recv()).await.is_ok();
            // Off this thread, which also accepts connections: a large policy takes seconds.
            let refreshed = tokio::task::spawn_blocking(move || {
                self.refresh(forced);
                self
            });
            match refreshed.await {
                Ok(policies) => self = policies,
                Err(error) => return tracing::error!(%error, "policies are no longer reloaded"),
            }
        }
    }

    fn refresh(&mut self, forced: bool) {
        let before = std::mem::replace(&mut self.seen, list(&self.paths));
        if !forced && (self.seen != before || self.seen == self.attempted) {
            return;
        }
        self.attempted = self.seen.clone();
        let errors = self.apply(forced);
        for error in &errors {
            tracing::error!(%error, "reload failed; the old policy keeps serving");
        }
        let result = if errors.is_empty() { "success" } else { "failure" };
        metrics::counter!("tidegate_reloads_total", "result" => result).increment(1);
        metrics::gauge!("tidegate_last_reload_successful").set(u8::from(errors.is_empty()));
    }

    /// Puts the files last seen in force, and returns their errors. A broken file keeps its old
    /// policy, and holds up no other.
    fn apply(&mut self, reread_all: bool) -> Vec<FileProblem> {
        let listing = match &self.seen {
            Ok(listing) => listing,
            Err(error) => return vec![error.clone()],
        };
        let mut errors = Vec::new();
        let versions = listing.iter().map(|(file, stamp)| {
            let old = self.in_force.iter().find(|old| old.file == *file);
            let changed = reread_all || old.is_none_or(|old| old.stamp != *stamp);
            (changed.then(|| load(file, *stamp, &self.web, &mut errors)).flatten(), old.cloned())
        });
        let mut versions: Vec<_> = versions.collect();
        // Files that keep their domain claim it first.
        versions.sort_by_key(|(new, old)| {
            new.as_ref().is_some_and(|new| old.as_ref().is_none_or(|old| old.name() != new.name()))
        });

        let mut claims = DomainClaims::default();
        let mut claim = |entry: &InForce| {
            claims.claim(&entry.file, entry.name(), entry.domain_at).map_err(|error| errors.push(error)).is_ok()
        };
        let next: Vec<_> = versions
            .into_iter()
            .filter_map(|(new, old)| new.filter(&mut claim).or_else(|| old.filter(&mut claim)))
            .collect();

        self.domains.replace(next.iter().map(|entry| entry.domain.clone()));
        let is_new = |entry: &&InForce| !self.in_force.iter().any(|old| Arc::ptr_eq(&old.domain, &entry.domain));
        for InForce { file, domain, .. } in next.iter().filter(is_new) {
            let is_regional =
                domain.policy.rules.iter().flat_map(|rule| &rule.limits).any(|limit| limit.place == Place::Region);
            let (domain, rules) = (&domain.policy.domain, domain.policy.rules.len());
            tracing::info!(domain, rules, file = %file.display(), "policy loaded");
            if is_regional && !self.has_region_store {
                tracing::warn!(domain, "with no --region-store, limits with `scope: region` count in the home store");
            }
        }
        self.in_force = next;
        errors
    }
}

fn load(file: &Path, stamp: Option<Stamp>, web: &Arc<Web>, errors: &mut Vec<FileProblem>) -> Option<InForce> {
    let (loaded, problems) = policy::load_file(file);
    for problem in problems {
        match problem.problem.severity {
            Severity::Error => errors.push(problem),
            Severity::Warning => tracing::warn!("{problem}"),
        }
    }
    let policy::Loaded { policy, domain_at } = loaded?;
    let domain = outbound::put_in_service(policy, web)
        .map_err(|problem| errors.push(FileProblem { file: file.into(), problem }));
    Some(InForce { file: file.into(), stamp, domain: Arc::new(domain.ok()?), domain_at })
}

fn list(paths: &[PathBuf]) -> Listing {
    let stamped = |file: PathBuf| {
        let stamp = fs::metadata(&file).ok().map(|metadata| Stamp {
            identity: (metadata.dev(), metadata.ino()),
            size: metadata.size(),
            changed: (metadata.ctime(), metadata.ctime_nsec()),
        });
        (file, stamp)
    };
    Ok(policy::list_files(paths)?.into_iter().map(stamped).collect())
}
