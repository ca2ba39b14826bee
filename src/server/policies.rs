//! Keeps the policies and descriptor trees in force in step with their files.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{runtime::Handle, task::spawn_blocking};

use super::{
    Catalogue, Document, ServeError, Settings,
    counter_registry::{CounterRegistry, Registration},
    file_watch::{Listing, Stamp},
    stores::Stores,
};
use crate::{
    codes::{Office, Offices},
    compat::{Tree, Trees},
    engine::{Domain, Domains},
    outbound::{self, Web},
    policy::{FileProblem, Loaded, Policy, Position, Problem, Rule, Severity},
    store::Place,
};

const MIN_SECRET_BYTES: usize = 32;
/// While the store is away, it is asked this often for the counters' names.
const CONFIRM_INTERVAL: Duration = Duration::from_millis(50);
/// Names that it has lost are put back after this many of those intervals.
const INTERVALS_TO_RESTORE: u32 = 20;

#[derive(Clone)]
struct InForce {
    file: PathBuf,
    stamp: Option<Stamp>,
    content: Content,
}

#[derive(Clone)]
enum Content {
    Policy { domain: Arc<Domain>, office: Option<Arc<Office>>, domain_at: Position, registration: Registration },
    Tree(Arc<Tree>),
}

impl InForce {
    fn name(&self) -> &str {
        match &self.content {
            Content::Policy { domain, .. } => &domain.policy.domain,
            Content::Tree(tree) => &tree.domain,
        }
    }

    fn domain(&self) -> Option<Arc<Domain>> {
        if let Content::Policy { domain, .. } = &self.content { Some(domain.clone()) } else { None }
    }

    fn office(&self) -> Option<Arc<Office>> {
        if let Content::Policy { office, .. } = &self.content { office.clone() } else { None }
    }

    fn registration(&self) -> Option<&Registration> {
        if let Content::Policy { registration, .. } = &self.content { Some(registration) } else { None }
    }

    fn enter(&self, catalogue: &mut Catalogue) -> Result<(), FileProblem> {
        match &self.content {
            Content::Policy { domain_at, .. } => catalogue.admit_policy(&self.file, self.name(), *domain_at),
            Content::Tree(tree) => catalogue.admit_tree(tree),
        }
    }
}

/// Its methods wait for files and for the store, so they run off the runtime's thread.
pub struct Policies {
    web: Arc<Web>,
    stores: Arc<Stores>,
    registry: Arc<CounterRegistry>,
    runtime: Handle,
    pub domains: Arc<Domains>,
    pub offices: Arc<Offices>,
    trees: Arc<Trees>,
    in_force: Vec<InForce>,
}

impl Policies {
    pub async fn load(
        files: Listing,
        web: Arc<Web>,
        trees: Arc<Trees>,
        stores: Arc<Stores>,
    ) -> Result<Self, ServeError> {
        let (registry, runtime) = (CounterRegistry::new(stores.for_upkeep()).into(), Handle::current());
        let (domains, offices, in_force) = Default::default();
        let mut policies = Self { web, stores, registry, runtime, domains, offices, trees, in_force };
        let loading = spawn_blocking(move || (policies.apply(&files, |_| true), policies));
        let (errors, policies) = loading.await.map_err(std::io::Error::other)?;
        if !errors.is_empty() {
            return Err(ServeError::Policy(errors));
        }
        for result in ["success", "failure"] {
            metrics::counter!("tidegate_reloads_total", "result" => result).absolute(0);
        }
        metrics::gauge!("tidegate_last_reload_successful").set(1);
        Ok(policies)
    }

    /// Loads a policy again once the store can tell its counters' names, and puts back names that the store loses.
    pub async fn keep_registered(policies: Arc<Mutex<Self>>) {
        for turn in (0..INTERVALS_TO_RESTORE).cycle() {
            tokio::time::sleep(CONFIRM_INTERVAL).await;
            let Some((registry, in_force)) =
                policies.try_lock().map(|all| (all.registry.clone(), all.in_force.clone()))
            else {
                continue;
            };
            let is_unconfirmed = |entry: &InForce| entry.registration().is_some_and(|known| !known.is_confirmed);
            if in_force.iter().any(is_unconfirmed) && registry.is_reachable().await {
                let policies = policies.clone();
                let errors = spawn_blocking(move || {
                    let mut policies = policies.lock();
                    let files = policies.in_force.iter().map(|entry| (entry.file.clone(), entry.stamp)).collect();
                    policies.apply(&Ok(files), is_unconfirmed)
                });
                // A broken file has been reported by its own reload, and is not worth reading all the time.
                if !errors.await.is_ok_and(|errors| errors.is_empty()) {
                    tokio::time::sleep(CONFIRM_INTERVAL * INTERVALS_TO_RESTORE * 10).await;
                }
            } else if turn == 0 {
                for entry in &in_force {
                    if let Some(known) = entry.registration().filter(|known| known.names.differ_from_declared()) {
                        registry.restore(entry.name(), &known.names).await.ok();
                    }
                }
            }
        }
    }

    pub fn reload(&mut self, files: &Listing, reread_all: bool) {
        let errors = self.apply(files, |_| reread_all);
        for error in &errors {
            tracing::error!(%error, "reload failed; the old policy keeps serving");
        }
        let result = if errors.is_empty() { "success" } else { "failure" };
        metrics::counter!("tidegate_reloads_total", "result" => result).increment(1);
        metrics::gauge!("tidegate_last_reload_successful").set(u8::from(errors.is_empty()));
    }

    /// Puts the files in force, and returns their errors. A broken file keeps its old policy, and
    /// holds up no other. A file that has not changed is read again only if `rereads` says so.
    fn apply(&mut self, files: &Listing, rereads: impl Fn(&InForce) -> bool) -> Vec<FileProblem> {
        let listing = match files {
            Ok(listing) => listing,
            Err(error) => return vec![error.clone()],
        };
        let (mut errors, is_reachable) = (Vec::new(), self.runtime.block_on(self.registry.is_reachable()));
        let versions = listing.iter().map(|(file, stamp)| {
            let old = self.in_force.iter().find(|old| old.file == *file);
            let changed = old.is_none_or(|old| old.stamp != *stamp || rereads(old));
            (changed.then(|| self.load_file(file, *stamp, is_reachable, &mut errors)).flatten(), old.cloned())
        });
        let mut versions: Vec<_> = versions.collect();

        // Files that keep their domain claim it first.
        versions.sort_by_key(|(new, old)| {
            new.as_ref().is_some_and(|new| old.as_ref().is_none_or(|old| old.name() != new.name()))
        });
        let mut catalogue = Catalogue::new(self.trees.behaviour.merges);
        let mut admit = |entry: &InForce| entry.enter(&mut catalogue).map_err(|error| errors.push(error)).is_ok();
        let (mut next, mut loaded) = (Vec::new(), Vec::new());
        for (new, old) in versions {
            let new = new.filter(&mut admit);
            loaded.extend(new.clone());
            next.extend(new.or_else(|| old.filter(&mut admit)));
        }
        self.domains.replace(next.iter().filter_map(InForce::domain));
        self.offices.replace(next.iter().filter_map(InForce::office));
        self.trees.replace(catalogue.forest);
        for entry in &loaded {
            self.announce(entry);
            if let Content::Policy { domain, registration, .. } = &entry.content {
                self.registry.extend_lowered_rates(&domain.policy, registration);
            }
        }
        self.in_force = next;
        errors
    }

    fn announce(&self, entry: &InForce) {
        let (domain, file) = (entry.name(), entry.file.display());
        match &entry.content {
            Content::Tree(tree) => tracing::info!(domain, rules = tree.count_rules(), %file, "descriptor tree loaded"),
            Content::Policy { domain: loaded, .. } => {
                let rules = &loaded.policy.rules;
                tracing::info!(domain, rules = rules.len(), %file, "policy loaded");
                if !self.stores.has_region()
                    && rules.iter().flat_map(|rule| &rule.limits).any(|limit| limit.place == Place::Region)
                {
                    tracing::warn!(
                        domain,
                        "with no --region-store, limits with `scope: region` count in the home store"
                    );
                }
            }
        }
    }

    fn load_file(
        &self,
        file: &Path,
        stamp: Option<Stamp>,
        is_reachable: bool,
        errors: &mut Vec<FileProblem>,
    ) -> Option<InForce> {
        let (document, problems) = Document::load(file);
        for problem in problems {
            match problem.problem.severity {
                Severity::Error => errors.push(problem),
                Severity::Warning => tracing::warn!("{problem}"),
            }
        }
        let content = match document? {
            Document::Tree(tree) => Content::Tree(tree.into()),
            Document::Policy(loaded) => self
                .put_in_service(*loaded, is_reachable)
                .map_err(|problem| errors.push(FileProblem { file: file.into(), problem }))
                .ok()?,
        };
        Some(InForce { file: file.into(), stamp, content })
    }

    fn put_in_service(&self, loaded: Loaded, is_reachable: bool) -> Result<Content, Problem> {
        let Loaded { mut policy, domain_at } = loaded;
        if self.stores.has_redis() {
            require_secret(&policy, domain_at)?;
        }
        if policy.rules.iter().any(Rule::has_ban) {
            self.stores.expect_bans();
        }
        let earlier = self.in_force.iter().find(|old| old.name() == policy.domain);
        let own = earlier.and_then(InForce::registration);
        let registration = self.runtime.block_on(self.registry.register(&policy, own, is_reachable));
        registration.names.apply_to(&mut policy);

        let domain = Arc::new(outbound::put_in_service(policy, &self.web)?);
        Ok(Content::Policy { office: Offices::prepare(&domain, &self.web)?, domain, domain_at, registration })
    }
}

/// Without a secret, whoever can read Redis can try every phone number against the digests in its keys.
fn require_secret(policy: &Policy, at: Position) -> Result<(), Problem> {
    let (Some(attribute), length @ ..MIN_SECRET_BYTES) = (policy.private_attribute(), Settings::secret().len()) else {
        return Ok(());
    };
    let (fault, previous) =
        if length == 0 { ("is not set".into(), "none") } else { (format!("has only {length}"), "the old one") };
    Err(Problem::error(
        at,
        format!(
            "on Redis, the attribute `{attribute}` needs a secret of at least {MIN_SECRET_BYTES} bytes, and TIDEGATE_SECRET {fault}"
        ),
        format!(
            "make one with `openssl rand -hex 32`, and give every instance the same; \
             to keep the counts that Redis has, set TIDEGATE_PREVIOUS_SECRET to {previous}"
        ),
    ))
}
