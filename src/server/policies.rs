//! Keeps the policies and descriptor trees in force in step with their files.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{
    Catalogue, Document,
    file_watch::{Listing, Stamp},
};
use crate::{
    compat::{Tree, Trees},
    engine::{Domain, Domains},
    outbound::{self, Web},
    policy::{FileProblem, Loaded, Position, Severity},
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
    /// With where its file names the domain.
    Policy(Arc<Domain>, Position),
    Tree(Arc<Tree>),
}

impl InForce {
    fn name(&self) -> &str {
        match &self.content {
            Content::Policy(domain, _) => &domain.policy.domain,
            Content::Tree(tree) => &tree.domain,
        }
    }

    fn domain(&self) -> Option<Arc<Domain>> {
        if let Content::Policy(domain, _) = &self.content { Some(domain.clone()) } else { None }
    }

    fn enter(&self, catalogue: &mut Catalogue) -> Result<(), FileProblem> {
        match &self.content {
            Content::Policy(_, at) => catalogue.admit_policy(&self.file, self.name(), *at),
            Content::Tree(tree) => catalogue.admit_tree(tree),
        }
    }
}

pub struct Policies {
    web: Arc<Web>,
    has_region_store: bool,
    pub domains: Arc<Domains>,
    trees: Arc<Trees>,
    in_force: Vec<InForce>,
}

impl Policies {
    pub fn load(
        files: &Listing,
        web: Arc<Web>,
        trees: Arc<Trees>,
        has_region_store: bool,
    ) -> Result<Self, Vec<FileProblem>> {
        let mut policies = Self { web, has_region_store, domains: Arc::default(), trees, in_force: Vec::new() };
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
            (changed.then(|| load(file, *stamp, &self.web, &mut errors)).flatten(), old.cloned())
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
            Content::Policy(loaded, _) => {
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
}

fn load(file: &Path, stamp: Option<Stamp>, web: &Arc<Web>, errors: &mut Vec<FileProblem>) -> Option<InForce> {
    let (document, problems) = Document::load(file);
    for problem in problems {
        match problem.problem.severity {
            Severity::Error => errors.push(problem),
            Severity::Warning => tracing::warn!("{problem}"),
        }
    }
    let content = match document? {
        Document::Tree(tree) => Content::Tree(tree.into()),
        Document::Policy(loaded) => {
            let Loaded { policy, domain_at } = *loaded;
            let domain = outbound::put_in_service(policy, web)
                .map_err(|problem| errors.push(FileProblem { file: file.into(), problem }));
            Content::Policy(domain.ok()?.into(), domain_at)
        }
    };
    Some(InForce { file: file.into(), stamp, content })
}
