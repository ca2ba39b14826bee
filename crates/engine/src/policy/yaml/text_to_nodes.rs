//! Parses YAML into [`YamlNode`]s, with anchors and merges resolved.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, SeqAccess, Visitor},
};
use serde_saphyr::{DuplicateKeyPolicy, Error, Location, NonFiniteFloatPolicy, Spanned, UserMessageFormatter};

use super::{
    networks,
    node::{YamlNode, YamlValue},
};
use crate::policy::{Diagnostic, SourcePosition};

/// This many nodes are enough for a 16 MiB policy. A file whose aliases expand to more nodes is rejected.
const MAX_YAML_NODES: usize = 6_000_000;

/// Selects how a key that appears twice in one map is handled.
#[derive(Clone, Copy)]
pub enum OnDuplicateKey {
    Error,
    LastWins,
}

pub fn parse_yaml(text: &str) -> Result<YamlNode, Diagnostic> {
    let mut documents = parse_documents(text, OnDuplicateKey::Error)?.into_iter();
    match (documents.next(), documents.next()) {
        (_, Some(second)) => Err(second.error("the file holds several documents", "give each domain its own file")),
        (root, None) => Ok(root.unwrap_or_else(YamlNode::empty)),
    }
}

pub fn parse_documents(text: &str, duplicates: OnDuplicateKey) -> Result<Vec<YamlNode>, Diagnostic> {
    let text = text.trim_start_matches('\u{feff}');
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_events: 2 * MAX_YAML_NODES,
            max_nodes: MAX_YAML_NODES,
            max_aliases: MAX_YAML_NODES,
            max_anchors: MAX_YAML_NODES,
            max_merge_keys: MAX_YAML_NODES,
            enforce_alias_anchor_ratio: false,
        },
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: MAX_YAML_NODES },
        non_finite_float_policy: NonFiniteFloatPolicy::AsString,
        duplicate_keys: match duplicates {
            OnDuplicateKey::Error => DuplicateKeyPolicy::Error,
            OnDuplicateKey::LastWins => DuplicateKeyPolicy::LastWins,
        },
        strict_booleans: true,
        with_snippet: false,
    };
    let mut documents = serde_saphyr::from_str_multiple_with_options::<YamlNode, Vec<_>>(text, options)
        .map_err(|error| describe_yaml_error(&error, text))?;
    for root in &mut documents {
        restore_source_text(root, text);
    }
    Ok(documents)
}

/// Replaces the types that YAML inferred with the source text, so `404`, `1.10` and `true` stay as they were typed.
fn restore_source_text(node: &mut YamlNode, source: &str) {
    match &mut node.value {
        YamlValue::NonTextScalar { span, null } => {
            let text = source.get(span.clone()).unwrap_or_default().into();
            node.value = if *null { YamlValue::Null(text) } else { YamlValue::Text(text) };
        }
        YamlValue::List(items) => items.iter_mut().for_each(|item| restore_source_text(item, source)),
        YamlValue::Map(entries) => {
            for (key, value) in entries {
                restore_source_text(key, source);
                restore_source_text(value, source);
            }
        }
        YamlValue::Null(_) | YamlValue::Text(_) => {}
    }
}

fn describe_yaml_error(error: &Error, text: &str) -> Diagnostic {
    let at = error.location().map_or(SourcePosition::START, to_position);
    let error = error.original_error();
    // The YAML parser may report a mistake one line late, so the previous line is checked too.
    let any_nearby_line =
        |test: fn(&str) -> bool| text.lines().skip((at.line as usize).saturating_sub(2)).take(2).any(test);
    let (message, help) = match error {
        Error::DuplicateMappingKey { key, .. } => {
            let key = key.as_ref().map_or_else(|| "this key".into(), |key| format!("`{key}`"));
            (format!("{key} stands twice in one map"), "merge the two, or remove one")
        }
        Error::Budget { .. } | Error::AliasReplayLimitExceeded { .. } => {
            ("the policy is too large or too deeply nested".into(), "split it, or use fewer aliases")
        }
        Error::UnknownAnchor { .. } => {
            ("this alias has no anchor".into(), "put a pattern that starts with `*` in quotes")
        }
        _ if any_nearby_line(|line| line.starts_with("```")) => {
            ("not valid YAML: this is a Markdown code fence".into(), "remove the lines that start with backticks")
        }
        _ if any_nearby_line(|line| line.contains(":\u{a0}") || line.trim_start_matches(' ').starts_with('\u{a0}')) => {
            ("not valid YAML: a no-break space stands here or on the line above".into(), "type a plain space instead")
        }
        _ if any_nearby_line(networks::starts_with_network) => {
            ("not valid YAML: these networks are not a list".into(), networks::NETWORK_PER_LINE_HELP)
        }
        _ => {
            let message = serde_saphyr::MessageFormatter::format_message(&UserMessageFormatter, error);
            (
                format!("not valid YAML: {message}"),
                "indent with spaces, close every bracket, and quote text that starts with `*`, or holds `{` or `: `",
            )
        }
    };
    Diagnostic::error(at, message, help)
}

fn to_position(location: Location) -> SourcePosition {
    let to_u32 = |number: u64| u32::try_from(number).unwrap_or(u32::MAX).max(1);
    SourcePosition { line: to_u32(location.line()), column: to_u32(location.column()) }
}

impl<'de> Deserialize<'de> for YamlNode {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Spanned { mut value, defined, .. } = Spanned::<YamlValue>::deserialize(deserializer)?;
        let to_usize = |bytes: Option<u64>| bytes.and_then(|bytes| usize::try_from(bytes).ok()).unwrap_or(0);
        let (start, length) = (to_usize(defined.span().byte_offset()), to_usize(defined.span().byte_len()));
        let is_plain = match &mut value {
            YamlValue::NonTextScalar { span, .. } => {
                *span = start..start + length;
                true
            }
            YamlValue::Text(text) => text.len() == length,
            _ => false,
        };
        Ok(Self { at: to_position(defined), value, is_unquoted: is_plain })
    }
}

impl<'de> Deserialize<'de> for YamlValue {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(YamlValueVisitor)
    }
}

struct YamlValueVisitor;

macro_rules! visit_non_text_scalars {
    ($($method:ident: $type:ty),*) => {$(
        fn $method<E>(self, _: $type) -> Result<YamlValue, E> {
            Ok(YamlValue::NonTextScalar { span: 0..0, null: false })
        }
    )*};
}

impl<'de> Visitor<'de> for YamlValueVisitor {
    type Value = YamlValue;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("text, a list or a map")
    }

    visit_non_text_scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_i128: i128, visit_u128: u128, visit_f64: f64);

    fn visit_unit<E>(self) -> Result<YamlValue, E> {
        Ok(YamlValue::NonTextScalar { span: 0..0, null: true })
    }

    fn visit_str<E>(self, text: &str) -> Result<YamlValue, E> {
        Ok(YamlValue::Text(text.into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<YamlValue, A::Error> {
        std::iter::from_fn(|| list.next_element().transpose()).collect::<Result<_, _>>().map(YamlValue::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<YamlValue, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect::<Result<_, _>>().map(YamlValue::Map)
    }
}
