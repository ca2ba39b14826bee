//! Reads a cases file in two stages, because its cases can be checked only against the policy that it names.

use std::path::{Path, PathBuf};

use tidegate_engine::{
    limit::Time,
    policy::{self, Diagnostic, OnDuplicateKey, Policy, SourcePosition, YamlFields, YamlNode},
};

use super::{Case, clock};

pub struct CasesFile {
    root: YamlNode,
    pub policy_path: PathBuf,
    pub policy_position: SourcePosition,
}

impl CasesFile {
    /// Parses the text of the file at `path`, to which the policy's path is relative.
    pub fn parse(path: &Path, text: &str) -> Result<Self, Diagnostic> {
        let mut documents = policy::parse_documents(text, OnDuplicateKey::Error)?.into_iter();
        let root = documents.next().unwrap_or_else(YamlNode::empty);
        if let Some(second) = documents.next() {
            return Err(second.error("the file holds several documents", "give each policy its own cases file"));
        }
        if !super::may_hold_cases(Path::new(""), text) {
            return Err(root.error("this file holds no cases", "name a file that has `policy` and `cases`"));
        }
        let policy = read_fields(&root)?.require("policy", "add a line such as `policy: policy.yaml`")?;
        let policy_path = path.with_file_name("").join(policy.trimmed_text("the path of a policy")?);
        Ok(Self { policy_position: policy.at, policy_path, root })
    }

    /// Returns all of the cases, or else the first error in each.
    pub fn read_cases(&self, policy: &Policy) -> Result<Vec<Case>, Vec<Diagnostic>> {
        let (nodes, start) = self.read_header(policy).map_err(|error| vec![error])?;
        let (mut cases, mut errors) = (Vec::new(), Vec::new());
        for node in nodes {
            match Case::read(node, policy, start) {
                Ok(case) => cases.push(case),
                Err(error) if errors.contains(&error) => {}
                Err(error) => errors.push(error),
            }
        }
        if errors.is_empty() { Ok(cases) } else { Err(errors) }
    }

    fn read_header(&self, policy: &Policy) -> Result<(&[YamlNode], Time), Diagnostic> {
        let fields = read_fields(&self.root)?;
        let nodes = fields.list("cases");
        if nodes.is_empty() {
            let place = fields.entry("cases").map_or(&self.root, |(key, _)| key);
            return Err(place.error("the file has no cases", "list them under `cases`, each with `name` and `steps`"));
        }
        let default_start = YamlNode::from_text(clock::DEFAULT_START);
        Ok((nodes, clock::read_time(fields.get("start").unwrap_or(&default_start), &policy.time_zone)?))
    }
}

fn read_fields(root: &YamlNode) -> Result<YamlFields<'_>, Diagnostic> {
    root.fields("a cases file", &["policy", "start", "cases"])
}
