//! The files that `serve` and `validate` take: policies, and descriptor trees beside them.

use std::path::Path;

use crate::{
    compat::{self, Forest, Tree},
    policy::{self, DomainClaims, FileProblem, Loaded, Position},
};

pub enum Document {
    Policy(Box<Loaded>),
    Tree(Tree),
}

impl Document {
    /// The document unless it has errors, and its errors and warnings.
    pub fn load(file: &Path) -> (Option<Self>, Vec<FileProblem>) {
        let (document, problems) = match policy::read_file(file) {
            Err(problem) => (None, vec![problem]),
            Ok(text) => compat::read_if_tree(file, &text).map_or_else(
                || {
                    let (loaded, problems) = policy::parse(&text);
                    (loaded.map(|loaded| Self::Policy(loaded.into())), problems)
                },
                |(tree, problems)| (tree.map(Self::Tree), problems),
            ),
        };
        (document, problems.into_iter().map(|problem| FileProblem { file: file.into(), problem }).collect())
    }
}

/// Admits documents one by one, unless they conflict with earlier ones.
pub struct Catalogue {
    claims: DomainClaims,
    pub forest: Forest,
}

impl Catalogue {
    pub fn new(merges_trees: bool) -> Self {
        Self { claims: DomainClaims::default(), forest: Forest::new(merges_trees) }
    }

    pub fn admit_policy(&mut self, file: &Path, domain: &str, at: Position) -> Result<(), FileProblem> {
        self.claims.claim(file, domain, at)
    }

    pub fn admit_tree(&mut self, tree: &Tree) -> Result<(), FileProblem> {
        if !self.forest.has(tree.domain.as_bytes()) {
            self.claims.claim(&tree.file, &tree.domain, tree.domain_at)?;
        }
        self.forest.plant(tree)
    }
}
