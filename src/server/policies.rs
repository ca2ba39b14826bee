//! Keeps the policies and descriptor trees in force in step with their files.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{
    Catalogue, Document, Settings,
    file_watch::{Listing, Stamp},
    store_settings::StoreSettings,
};
use crate::{
    codes::{Office, Offices},
    compat::{Tree, Trees},
    engine::{Domain, Domains},
    outbound::{self, Web},
    policy::{FileProblem, Loaded, Position, Problem, Severity},
    store::Place,
};

#[derive(Clone)]
struct InForce {
    file: PathBuf,
    stamp: Option<Stamp>,
    content: Content,
}

#[derive(Clone)]
enum Content {
    Policy { domain: Arc<Domain>, office: Option<Arc<Office>>, domain_at: Position },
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

    fn enter(&self, catalogue: &mut Catalogue) -> Result<(), FileProblem> {
        match &self.content {
            Content::Policy { domain_at, .. } => catalogue.admit_policy(&self.file, self.name(), *domain_at),
            Content::Tree(tree) => catalogue.admit_tree(tree),
        }
    }
}

pub struct Policies {
    web: Arc<Web>,
    has_region_store: bool,
    pub domains: Arc<Domains>,
    pub offices: Arc<Offices>,
    trees: Arc<Trees>,
    in_force: Vec<InForce>,
}

impl Policies {
    pub fn load(
        files: &Listing,
        web: Arc<Web>,
        trees: Arc<Trees>,
        stores: &StoreSettings,
    ) -> Result<Self, Vec<FileProblem>> {
        let has_region_store = stores.region_store.is_some();
        let offices = Arc::new(Offices::new(stores.home_access().is_some() && Settings::secret().is_empty()));
        let mut policies =
            Self { web, has_region_store, domains: Arc::default(), offices, trees, in_force: Vec::new() };
        let errors = policies.apply(files, false);
        if !errors.is_empty() {
            return Err(errors);
        }
        for result in ["success", "failure"] {
            metrics::counter!("tidegate_reloads_total", "result" => result).absolute(0);
        }
        metrics::gauge!("tidegate_last_reload_successful").set(1);
        Ok(policies)
    }

    pub fn reload(&mut self, files: &Listing, reread_all: bool) {
        let errors = self.apply(files, reread_all);
        for error in &errors {
            tracing::error!(%error, "reload failed; the old policy keeps serving");
        }
        let result = if errors.is_empty() { "success" } else { "failure" };
        metrics::counter!("tidegate_reloads_total", "result" => result).increment(1);
        metrics::gauge!("tidegate_last_reload_successful").set(u8::from(errors.is_empty()));
    }

    /// Puts the files in force, and returns their errors. A broken file keeps its old policy, and
    /// holds up no other.
    fn apply(&mut self, files: &Listing, reread_all: bool) -> Vec<FileProblem> {
        let listing = match files {
            Ok(listing) => listing,
            Err(error) => return vec![error.clone()],
        };
        let mut errors = Vec::new();
        let versions = listing.iter().map(|(file, stamp)| {
            let old = self.in_force.iter().find(|old| old.file == *file);
            let changed = reread_all || old.is_none_or(|old| old.stamp != *stamp);
            (changed.then(|| self.load_file(file, *stamp, &mut errors)).flatten(), old.cloned())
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
                if !self.has_region_store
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

    fn load_file(&self, file: &Path, stamp: Option<Stamp>, errors: &mut Vec<FileProblem>) -> Option<InForce> {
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
                .put_in_service(*loaded)
                .map_err(|problem| errors.push(FileProblem { file: file.into(), problem }))
                .ok()?,
        };
        Some(InForce { file: file.into(), stamp, content })
    }

    fn put_in_service(&self, Loaded { policy, domain_at }: Loaded) -> Result<Content, Problem> {
        let domain = Arc::new(outbound::put_in_service(policy, &self.web)?);
        Ok(Content::Policy { office: self.offices.prepare(&domain, &self.web)?, domain, domain_at })
    }
}
