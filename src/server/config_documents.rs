//! Loads the configuration files of `serve` and `validate`. A file holds a Tidegate policy or an envoyproxy/ratelimit
//! descriptor tree.

use std::path::Path;

use tidegate_engine::policy::{self, DataFiles, FileDiagnostic, LoadedPolicy, PolicyFilesByDomain, SourcePosition};

use crate::compat::{self, DescriptorConfig, DescriptorTree};

pub enum ConfigDocument {
    Policy(Box<LoadedPolicy>),
    DescriptorTree(DescriptorTree),
    /// The file is for `tidegate test`, and is not read further.
    Cases,
}

impl ConfigDocument {
    /// Parses a file, and returns the document with its errors and warnings. The document is `None` if the file has
    /// errors.
    pub fn load(file: &Path) -> (Option<Self>, Vec<FileDiagnostic>) {
        Self::load_with_files(file, &DataFiles::beside(file))
    }

    /// Works like [`Self::load`], and reuses the lists and databases that `data_files` has from an earlier load.
    pub fn load_with_files(file: &Path, data_files: &DataFiles) -> (Option<Self>, Vec<FileDiagnostic>) {
        let (document, diagnostics) = match policy::read_policy_file(file) {
            Err(diagnostic) => (None, vec![diagnostic]),
            Ok(text) if crate::cases::holds_only_cases(file, &text) => (Some(Self::Cases), Vec::new()),
            Ok(text) => compat::parse_if_descriptor_tree(file, &text).map_or_else(
                || {
                    let (loaded, diagnostics) = policy::parse_with_files(&text, crate::otp::PROVIDER_TYPES, data_files);
                    (loaded.map(|loaded| Self::Policy(loaded.into())), diagnostics)
                },
                |(tree, diagnostics)| (tree.map(Self::DescriptorTree), diagnostics),
            ),
        };
        (document, diagnostics.into_iter().map(|diagnostic| FileDiagnostic { file: file.into(), diagnostic }).collect())
    }
}

/// Collects documents, and rejects a document whose domain conflicts with an earlier document's domain.
pub struct ConfigDocumentSet {
    domain_owners: PolicyFilesByDomain,
    pub descriptors: DescriptorConfig,
}

impl ConfigDocumentSet {
    pub fn new(merges_trees: bool) -> Self {
        Self { domain_owners: PolicyFilesByDomain::default(), descriptors: DescriptorConfig::new(merges_trees) }
    }

    pub fn add_policy(&mut self, file: &Path, domain: &str, at: SourcePosition) -> Result<(), FileDiagnostic> {
        self.domain_owners.claim(file, domain, at)
    }

    pub fn add_descriptor_tree(&mut self, tree: &DescriptorTree) -> Result<(), FileDiagnostic> {
        if !self.descriptors.has_domain(tree.domain.as_bytes()) {
            self.domain_owners.claim(&tree.file, &tree.domain, tree.domain_position)?;
        }
        self.descriptors.add_tree(tree)
    }
}
