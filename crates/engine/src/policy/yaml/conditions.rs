//! Reads the conditions in `when`, `unless`, `allow` and `block`, and the patterns that they contain.

use std::collections::BTreeMap;

use ipnet::IpNet;
use smallvec::{SmallVec, smallvec};

use super::{
    Diagnostics, attributes, clock_attributes,
    lists::NamedLists,
    networks,
    node::{self, YamlNode, YamlValue},
    path_templates, pattern_syntax, regexes, time_of_day,
};
use crate::{
    policy::{Condition, Diagnostic, ValuePatterns},
    request::{
        AttributeId, AttributeKind, AttributeSchema, NormalizedValue, PHONE_TYPES, TextPatterns, WildcardSet,
        extract_plus_and_digits, other_path_interpretations,
    },
};

/// These territories have an ISO code and addresses, but no phone numbers of their own.
const COUNTRIES_WITHOUT_PHONES: [&str; 7] = ["AQ", "BV", "GS", "HM", "PN", "TF", "UM"];
const OPERATORS: [&str; 3] = ["regex", "in", "present"];

/// Reads a condition, which is a map from attributes to patterns, or a list of such maps.
pub fn read_condition_alternatives(
    node: &YamlNode,
    schema: &AttributeSchema,
    lists: &NamedLists<'_>,
    diagnostics: &mut Diagnostics,
) -> Result<Condition, Diagnostic> {
    let mut alternatives = SmallVec::new();
    // Alternatives that each test one and the same attribute are merged, so that a long list needs only one lookup.
    let mut single_tests = BTreeMap::<AttributeId, Vec<&YamlNode>>::new();
    for entry in node.items() {
        if entry.trimmed_text("").is_ok_and(networks::starts_with_network) {
            return Err(entry.error("a condition names its attribute", "put the networks under `ip`"));
        }
        match entry.entries("a map such as `{ path: /api/* }` or `{ ip: 192.0.2.0/24 }`")? {
            [] => {
                return Err(entry.error("an empty map would match every request", "name an attribute, or remove it"));
            }
            [(name, patterns)] => {
                single_tests
                    .entry(attributes::read_tested_attribute(name, schema)?)
                    .or_default()
                    .extend(pattern_nodes(patterns)?);
            }
            tests => {
                let test = |(name, patterns): &(YamlNode, YamlNode)| {
                    read_attribute_patterns(
                        attributes::read_tested_attribute(name, schema)?,
                        pattern_nodes(patterns)?.iter().collect(),
                        schema,
                        lists,
                        diagnostics,
                    )
                };
                alternatives.push(tests.iter().map(test).collect::<Result<_, _>>()?);
            }
        }
    }
    for (id, patterns) in single_tests {
        alternatives.push(smallvec![read_attribute_patterns(id, patterns, schema, lists, diagnostics)?]);
    }
    Ok(Condition { alternatives })
}

/// Returns the nodes of a list of patterns, or of a single pattern. Fails if the list is empty.
pub fn pattern_nodes(node: &YamlNode) -> Result<&[YamlNode], Diagnostic> {
    match &node.value {
        YamlValue::List(items) if items.is_empty() => Err(node.error("an empty list matches nothing", "add a pattern")),
        YamlValue::List(items) => Ok(items),
        _ => Ok(std::slice::from_ref(node)),
    }
}

fn read_attribute_patterns(
    id: AttributeId,
    patterns: Vec<&YamlNode>,
    schema: &AttributeSchema,
    lists: &NamedLists<'_>,
    diagnostics: &mut Diagnostics,
) -> Result<(AttributeId, ValuePatterns), Diagnostic> {
    if let Some((_, known)) = schema.known_values.iter().find(|(attribute, _)| *attribute == id) {
        let warnings = patterns.iter().filter_map(|pattern| unknown_value_warning(pattern, &schema[id].name, known));
        warnings.for_each(|warning| diagnostics.add(warning));
    }
    let (kind, mut any_of, mut plain) = (schema[id].kind, Vec::new(), Vec::new());
    for pattern in patterns {
        match read_operator(pattern, kind)? {
            Some(("present", value)) => {
                any_of.push(if value.read_bool()? { ValuePatterns::Present } else { ValuePatterns::Absent });
            }
            Some(("in", names)) => {
                for name in pattern_nodes(names)? {
                    any_of.push(lists.patterns(name, kind, diagnostics)?);
                }
            }
            _ => plain.push(pattern),
        }
    }
    check_pattern_syntax(plain.iter().copied(), kind, diagnostics);
    if !plain.is_empty() {
        any_of.push(read_patterns(plain, kind)?);
    }
    Ok((id, <[_; 1]>::try_from(any_of).map_or_else(ValuePatterns::AnyOf, |[only]| only)))
}

/// Returns the key and the value of a pattern such as `{ regex: … }`, or `None` for any other pattern.
fn read_operator(pattern: &YamlNode, kind: AttributeKind) -> Result<Option<(&'static str, &YamlNode)>, Diagnostic> {
    let is_operator = |(key, _): &(YamlNode, _)| OPERATORS.iter().any(|name| node::is_key(key, name));
    // A pasted list of networks may read as maps, and those have a message of their own.
    if !pattern.is_map() || (kind == AttributeKind::Address && !pattern.entries("")?.iter().any(is_operator)) {
        return Ok(None);
    }
    let fields = pattern.fields("a pattern such as `{ regex: … }`", &OPERATORS)?;
    let mut operators = OPERATORS.into_iter().filter_map(|name| Some((name, fields.get(name)?)));
    match (operators.next(), operators.next()) {
        (Some((name @ ("regex" | "in"), _)), None) if kind.is_time() => {
            Err(pattern.error(format!("a time cannot be matched with `{name}`"), "write the times or days themselves"))
        }
        (Some(("regex", _)), None) if kind == AttributeKind::Address => {
            Err(pattern.error("an address cannot be matched with `regex`", "write a network, such as `192.0.2.0/24`"))
        }
        (Some(operator), None) => Ok(Some(operator)),
        _ => {
            Err(pattern
                .error("a pattern has one of `regex`, `in` and `present`", "to match any of several, write a list"))
        }
    }
}

pub fn read_patterns<'n>(
    nodes: impl IntoIterator<Item = &'n YamlNode>,
    kind: AttributeKind,
) -> Result<ValuePatterns, Diagnostic> {
    Ok(match kind {
        AttributeKind::Address => {
            let lists = nodes.into_iter().map(networks::read_network_list).collect::<Result<Vec<_>, _>>()?;
            ValuePatterns::Addresses(lists.into_iter().flatten().collect())
        }
        AttributeKind::TimeOfDay => ValuePatterns::TimesOfDay(
            nodes.into_iter().map(time_of_day::read_time_of_day_range).collect::<Result<_, _>>()?,
        ),
        _ => ValuePatterns::Text(read_text_patterns(nodes, kind)?),
    })
}

/// Warns if a pattern names a value, such as a route, that the policy does not define. This is not an error, because
/// callers may supply values of their own.
fn unknown_value_warning(pattern: &YamlNode, attribute: &str, known: &[String]) -> Option<Diagnostic> {
    let value = pattern.text("a value").ok().filter(|value| !value.contains('*'))?;
    if known.iter().any(|known| known == value) {
        return None;
    }
    let help = node::suggest_spelling(value, known.iter().map(String::as_str));
    let help = help.unwrap_or_else(|| "correct it, unless callers supply it".into());
    Some(pattern.error(format!("the policy has no {attribute} `{value}`"), help).into_warning())
}

pub fn read_text_patterns<'n>(
    nodes: impl IntoIterator<Item = &'n YamlNode>,
    kind: AttributeKind,
) -> Result<TextPatterns, Diagnostic> {
    let mut patterns = TextPatterns::default();
    for node in nodes {
        match read_operator(node, kind)? {
            None => add_text_pattern(&mut patterns, node, kind)?,
            Some(("regex", sources)) => {
                for source in pattern_nodes(sources)? {
                    patterns.regexes.push(regexes::read_regex(source, kind)?);
                }
            }
            Some((name, _)) => {
                return Err(node.error(format!("only a condition can use `{name}`"), "write the patterns themselves"));
            }
        }
    }
    Ok(patterns)
}

/// Adds a pattern that is written as plain text.
pub fn add_text_pattern(patterns: &mut TextPatterns, node: &YamlNode, kind: AttributeKind) -> Result<(), Diagnostic> {
    let text = node.trimmed_text("a pattern")?;
    match kind {
        AttributeKind::Weekday => {
            clock_attributes::read_weekdays(node)?.for_each(|day| patterns.wildcards.insert(day.as_bytes()));
        }
        AttributeKind::Path if path_templates::is_template(text) => {
            patterns.templates.push(path_templates::read_template(node)?);
        }
        AttributeKind::Path => {
            // Backends parse a path such as `/files/a%2Fb` in different ways, and an exemption must match them all, so
            // each parsed form becomes a pattern.
            let pattern = normalize_pattern(node, kind)?;
            let others = other_path_interpretations(text.as_bytes(), &pattern).unwrap_or_default();
            for interpretation in [pattern].iter().chain(&others) {
                insert_path_pattern(&mut patterns.wildcards, interpretation, text.starts_with('*'));
            }
        }
        _ => patterns.wildcards.insert(&normalize_pattern(node, kind)?),
    }
    Ok(())
}

/// Normalizes a pattern in the same way as request values of the attribute's kind, so that the two can be compared.
pub fn normalize_pattern(node: &YamlNode, kind: AttributeKind) -> Result<Vec<u8>, Diagnostic> {
    let text = if kind == AttributeKind::Text { node.text("a pattern")? } else { node.trimmed_text("a pattern")? };
    pattern_syntax::diagnose_pattern_syntax(node, kind)?;
    match kind {
        AttributeKind::Country if COUNTRIES_WITHOUT_PHONES.contains(&&*text.to_ascii_uppercase()) => {
            Ok(text.to_ascii_uppercase().into())
        }
        AttributeKind::Country if !text.contains('*') => {
            Ok(attributes::read_phone_region(node)?.iso_country_code().into())
        }
        AttributeKind::Mailbox if text.contains('*') && text.contains('+') => {
            Err(node.error("a mailbox has no `+tag`", "test the email attribute itself"))
        }
        AttributeKind::PhoneType => read_phone_type_pattern(node, text),
        AttributeKind::PhonePrefix => read_partial_phone_number(node, text),
        AttributeKind::Phone(_) if text.contains('*') => read_partial_phone_number(node, text),
        // The error does not quote the pattern, which may hold private data.
        _ => match kind.normalize(text.as_bytes().into()) {
            Some(NormalizedValue::Text(pattern)) if !pattern.is_empty() => Ok(pattern.into()),
            _ => Err(node.error("no value of this attribute is spelled so", "correct or remove it")),
        },
    }
}

fn read_phone_type_pattern(node: &YamlNode, text: &str) -> Result<Vec<u8>, Diagnostic> {
    if let Some(NormalizedValue::Text(pattern)) = AttributeKind::PhoneType.normalize(text.as_bytes().into())
        && let wildcards = WildcardSet::from_iter([&*pattern])
        && PHONE_TYPES.iter().any(|name| wildcards.matches(name.as_bytes()))
    {
        return Ok(pattern.into());
    }
    let help = format!("use one of {}", node::join_quoted(PHONE_TYPES.into_iter()));
    Err(node.error(format!("`{text}` is no type of phone number"), help))
}

fn read_partial_phone_number(node: &YamlNode, text: &str) -> Result<Vec<u8>, Diagnostic> {
    let piece = |piece| {
        extract_plus_and_digits(piece).map(|(plus, digits)| [if plus { &b"+"[..] } else { b"" }, &digits].concat())
    };
    let pattern = text.split('*').map(piece).collect::<Option<Vec<_>>>().map(|pieces| pieces.join(&b'*'));
    pattern.filter(|pattern| matches!(pattern[..], [b'+' | b'*', ..])).ok_or_else(|| {
        node.error(
            "part of a number is matched in its international form",
            "start with the calling code, as in `+86138*`",
        )
    })
}

fn insert_path_pattern(wildcards: &mut WildcardSet, pattern: &[u8], starts_with_wildcard: bool) {
    // Normalization added a leading slash, which a pattern that starts with `*` must not keep.
    let pattern = if starts_with_wildcard { pattern.strip_prefix(b"/").unwrap_or(pattern) } else { pattern };
    wildcards.insert(pattern);
    // `/api/*` matches `/api/`, which is the same path as `/api`.
    if let Some(parent_path) = pattern.strip_suffix(b"/*") {
        wildcards.insert(parent_path);
    }
}

/// Warns about patterns that probably match nothing, and reports every invalid network. Other errors in patterns are
/// reported when the patterns are read.
pub fn check_pattern_syntax<'n>(
    patterns: impl IntoIterator<Item = &'n YamlNode>,
    kind: AttributeKind,
    diagnostics: &mut Diagnostics,
) {
    if kind == AttributeKind::Address {
        return networks::report_invalid_networks(patterns, diagnostics);
    }
    let warnings =
        patterns.into_iter().filter_map(|pattern| pattern_syntax::diagnose_pattern_syntax(pattern, kind).ok()?);
    warnings.for_each(|warning| diagnostics.add(warning));
}

/// Reads exactly one IP address or network.
pub fn read_network(node: &YamlNode) -> Result<IpNet, Diagnostic> {
    networks::read_single_network(node)
}
