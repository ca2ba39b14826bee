//! Follows a descriptor through a tree, and says in words what each entry matches and where the match ends.

use indexmap::IndexSet;
use tidegate_engine::request::NormalizedValue;

use super::ExplainedEntry;
use crate::{
    compat::descriptor_tree::{DescriptorLevel, DescriptorNode, DescriptorRule},
    frontend::proto::envoy::extensions::common::ratelimit::v3::rate_limit_descriptor::Entry,
};

const MAX_LISTED_NAMES: usize = 10;

pub struct TreeWalk<'t> {
    pub entries: Vec<ExplainedEntry>,
    /// This is the node that the last entry matches, or else a sentence that says why there is none.
    pub end: Result<&'t DescriptorNode, String>,
    /// Holds the wildcards on the way whose matches share one counter.
    pub shared_wildcards: Vec<String>,
}

impl<'t> TreeWalk<'t> {
    pub fn new(root: &'t DescriptorLevel, entries: &'t [Entry]) -> Self {
        let unmatched = |entry: &Entry| ExplainedEntry {
            entry: describe_pairs([(&*entry.key, &*entry.value)]),
            matches: None,
            passed_over: Vec::new(),
        };
        let mut walk = Self {
            entries: entries.iter().map(unmatched).collect(),
            end: Err("It has no entries.".into()),
            shared_wildcards: Vec::new(),
        };
        for (entry, explained) in entries.iter().zip(&mut walk.entries) {
            let parent = walk.end.as_ref().ok().copied();
            let level = parent.map_or(root, |parent| &parent.children);
            let Some(step) = level.match_entry(entry) else {
                walk.end = Err(reason_for_no_match(level, parent, entry));
                break;
            };
            let joined = [&entry.key[..], b"_", &entry.value].concat();
            let others = level.nodes().filter(|&node| {
                !std::ptr::eq(node, step.config_node)
                    && (node.matches_as_wildcard(&entry.key, &joined)
                        || (node.key == entry.key && node.value.is_empty()))
            });
            explained.matches = Some(describe_node(step.config_node));
            explained.passed_over = others.take(MAX_LISTED_NAMES).map(describe_node).collect();
            walk.shared_wildcards.extend(step.shares_counter().then(|| describe_node(step.config_node)));
            walk.end = Ok(step.config_node);
        }
        walk
    }

    pub fn rule(&self) -> Option<&'t DescriptorRule> {
        self.end.as_ref().ok()?.rule.as_ref()
    }

    /// Says why the walk leads to nothing that counts, or returns `None` if it ends at a limit.
    pub fn reason_for_no_limit(&self) -> Option<String> {
        let node = match &self.end {
            Ok(node) => node,
            Err(reason) => return Some(reason.clone()),
        };
        let name = describe_node(node);
        match &node.rule {
            Some(rule) => rule.quota.is_none().then(|| format!("`{name}` is `unlimited`, so nothing is counted.")),
            None if node.children.nodes().next().is_none() => Some(format!("`{name}` has no `rate_limit`.")),
            None => Some(format!(
                "The descriptor is too short: `{name}` has no `rate_limit`, and the tree goes on with {}.",
                list_keys(&node.children)
            )),
        }
    }
}

fn reason_for_no_match(level: &DescriptorLevel, parent: Option<&DescriptorNode>, entry: &Entry) -> String {
    let (key, parent) = (readable(&entry.key), parent.map(describe_node));
    let place = parent.as_ref().map_or_else(|| "At the top".into(), |parent| format!("Under `{parent}`"));
    let mut values = level.nodes().filter(|node| node.key == entry.key).map(|node| &*node.value).peekable();
    match (values.peek(), level.nodes().next(), parent) {
        (Some(_), ..) => format!("{place}, the tree has `{key}` only with the value {}.", list_names(values)),
        (None, Some(_), _) => format!("{place}, the tree has no key `{key}`, only {}.", list_keys(level)),
        (None, None, Some(parent)) => format!(
            "The descriptor is too long: the tree ends at `{parent}`, and a limit applies only at a descriptor's last entry."
        ),
        (None, None, None) => "The tree is empty.".into(),
    }
}

fn describe_node(DescriptorNode { key, value, .. }: &DescriptorNode) -> String {
    if value.is_empty() { key.clone() } else { format!("{key}={value}") }
}

pub fn describe_pairs<'p>(pairs: impl IntoIterator<Item = (&'p [u8], &'p [u8])>) -> String {
    let pairs = pairs.into_iter().map(|(key, value)| format!("{}={}", readable(key), readable(value)));
    pairs.collect::<Vec<_>>().join(",")
}

fn readable(text: &[u8]) -> NormalizedValue<'_> {
    NormalizedValue::Text(text.into())
}

fn list_keys(level: &DescriptorLevel) -> String {
    list_names(level.nodes().map(|node| &*node.key))
}

/// Lists the first few different names, and counts the others.
pub fn list_names<'n>(names: impl Iterator<Item = &'n str>) -> String {
    let names: IndexSet<_> = names.collect();
    let listed = names.iter().take(MAX_LISTED_NAMES).map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ");
    match names.len().saturating_sub(MAX_LISTED_NAMES) {
        0 => listed,
        others => format!("{listed} and {others} more"),
    }
}
