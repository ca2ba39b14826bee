//! Copies the rules, `allow` and `block` from the YAML into a [`WrittenPolicy`]. No other section is copied, because
//! the others may hold the addresses of webhooks and the accounts of providers.

pub(super) mod masking;

use std::sync::Arc;

use foldhash::HashSet;

use super::{
    attributes, networks,
    node::{YamlFields, YamlNode, YamlValue, find_value, is_key},
};
use crate::{
    policy::{WrittenEntry, WrittenPolicy, WrittenRule, WrittenValue},
    request::{AttributeKind, AttributeSchema},
};

/// A list or map is cut after this many entries. A ban's durations always fit.
const MAX_WRITTEN_ITEMS: usize = 20;
/// A text is cut after this many bytes. A refusal's message always fits.
const MAX_WRITTEN_TEXT_BYTES: usize = 1024;

pub fn read_written_policy(policy: &YamlFields<'_>, schema: &AttributeSchema) -> WrittenPolicy {
    let mut copier = ValueCopier { schema, shared_values: HashSet::default() };
    let mut condition = |key| {
        let node = policy.get(key).filter(|node| !node.items().is_empty());
        node.map(|node| copier.copy(node, Role::Condition))
    };
    let (block, allow) = (condition("block"), condition("allow"));
    WrittenPolicy { block, allow, rules: policy.list("rules").iter().map(|rule| copier.copy_rule(rule)).collect() }
}

/// Says what a YAML value means, which decides what to hide in it.
#[derive(Clone, Copy)]
enum Role {
    /// The value is a setting, or a map of settings such as a limit or a cost.
    Setting,
    /// The value maps attributes to patterns, or is a list of such maps.
    Condition,
    /// The value is a pattern, or a list of patterns, for an attribute of this kind.
    Patterns(AttributeKind),
    /// The value maps patterns for an attribute of this kind to prices or to a limit's numbers.
    Table(AttributeKind),
}

struct ValueCopier<'s> {
    schema: &'s AttributeSchema,
    shared_values: HashSet<Arc<WrittenValue>>,
}

impl ValueCopier<'_> {
    fn copy_rule(&mut self, rule: &YamlNode) -> WrittenRule {
        let settings =
            used_entries(rule, Role::Setting).filter(|(key, _)| !is_key(key, "name") && !is_key(key, "limits"));
        let limits = find_value(rule, "limits").map_or(&[][..], YamlNode::items);
        WrittenRule {
            settings: settings.map(|entry| self.copy_entry(rule, entry, Role::Setting)).collect(),
            limits: limits.iter().map(|limit| self.copy(limit, Role::Setting)).collect(),
        }
    }

    fn copy(&mut self, node: &YamlNode, role: Role) -> Arc<WrittenValue> {
        let value = match (&node.value, role) {
            (_, Role::Patterns(AttributeKind::Address)) if !node.is_map() => self.copy_networks(node),
            (YamlValue::List(items), _) => {
                let (items, omitted) = cut(items.iter(), |item| self.copy(item, role));
                WrittenValue::List { items, omitted }
            }
            (YamlValue::Map(_), _) => {
                let (entries, omitted) = cut(used_entries(node, role), |entry| self.copy_entry(node, entry, role));
                WrittenValue::Map { entries, omitted }
            }
            (_, Role::Patterns(kind)) if kind.is_private() => scalar(&masking::mask_pattern(node, kind), true),
            _ => scalar(node.text("a value").unwrap_or_default(), !node.is_unquoted),
        };
        self.share(value)
    }

    fn copy_entry(&mut self, map: &YamlNode, (key, value): &(YamlNode, YamlNode), role: Role) -> WrittenEntry {
        let (key_role, value_role) = match role {
            Role::Setting if is_key(key, "when") || is_key(key, "unless") => (role, Role::Condition),
            Role::Setting if is_key(key, "prices") || is_key(key, "values") => {
                (role, Role::Table(self.kind_of(find_value(map, "by"))))
            }
            Role::Patterns(kind) if kind.is_private() && is_key(key, "regex") => {
                (Role::Setting, Role::Patterns(AttributeKind::Secret))
            }
            Role::Setting | Role::Patterns(_) => (Role::Setting, Role::Setting),
            Role::Condition => (Role::Setting, Role::Patterns(self.kind_of(Some(key)))),
            Role::Table(kind) => (Role::Patterns(kind), Role::Setting),
        };
        (self.copy(key, key_role), self.copy(value, value_role))
    }

    /// One text may hold a whole pasted list of networks. It becomes a list, so that it is cut like any other.
    fn copy_networks(&mut self, node: &YamlNode) -> WrittenValue {
        let texts = node.items().iter().filter_map(|item| item.text("a network").ok());
        let maps: Vec<_> =
            node.items().iter().filter(|item| item.is_map()).map(|map| self.copy(map, Role::Setting)).collect();
        let entries = maps.into_iter().map(Ok).chain(texts.flat_map(networks::list_entries).map(Err));
        let (items, omitted) = cut(entries, |entry| entry.unwrap_or_else(|text| self.share(scalar(text, false))));
        match (&node.value, items.first().map(Arc::as_ref)) {
            (YamlValue::Text(_), Some(WrittenValue::Scalar { text, .. })) if items.len() == 1 => scalar(text, false),
            _ => WrittenValue::List { items, omitted },
        }
    }

    /// Returns the kind of the attribute that a node names. An unknown attribute is treated as a secret.
    fn kind_of(&self, name: Option<&YamlNode>) -> AttributeKind {
        let id = name.and_then(|name| attributes::read_tested_attribute(name, self.schema).ok());
        id.map_or(AttributeKind::Secret, |id| self.schema[id].kind)
    }

    fn share(&mut self, value: WrittenValue) -> Arc<WrittenValue> {
        self.shared_values.get(&value).cloned().unwrap_or_else(|| {
            let value = Arc::new(value);
            self.shared_values.insert(value.clone());
            value
        })
    }
}

/// Copies the first items, and counts the rest.
fn cut<T, U>(mut items: impl Iterator<Item = T>, copy: impl FnMut(T) -> U) -> (Box<[U]>, usize) {
    (items.by_ref().take(MAX_WRITTEN_ITEMS).map(copy).collect(), items.count())
}

fn scalar(text: &str, is_quoted: bool) -> WrittenValue {
    match text.split_at(text.floor_char_boundary(MAX_WRITTEN_TEXT_BYTES)) {
        (_, "") => WrittenValue::Scalar { text: text.into(), is_quoted: is_quoted || text.contains(char::is_control) },
        (start, rest) => {
            let text = format!("{start}… {} more characters", rest.chars().count());
            WrittenValue::Scalar { text: text.into(), is_quoted: true }
        }
    }
}

/// Leaves out settings that start with `x-`. They only define anchors, and nothing says which of their values are
/// private.
fn used_entries(map: &YamlNode, role: Role) -> impl Iterator<Item = &(YamlNode, YamlNode)> {
    let is_extension = |key: &YamlNode| key.trimmed_text("a key").is_ok_and(|key| key.starts_with("x-"));
    let entries = map.entries("a map").unwrap_or_default().iter();
    entries.filter(move |(key, _)| !(matches!(role, Role::Setting | Role::Patterns(_)) && is_extension(key)))
}

#[cfg(test)]
mod tests;
