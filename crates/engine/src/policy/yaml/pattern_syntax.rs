//! Detects patterns that use a web framework's route syntax or a bare regular expression, and so would match nothing.

use std::sync::LazyLock;

use regex::Regex;

use super::node::{YamlNode, find_value};
use crate::{policy::Diagnostic, request::AttributeKind};

const ROUTE_PARAMETER_UNSUPPORTED_MESSAGE: &str = "patterns take a parameter only as a whole segment, as in `/{id}`";
const REGEX_UNSUPPORTED_MESSAGE: &str = "patterns are regular expressions only inside `{ regex: … }`";

/// Matches route parameters such as `/:id`, `{id}` and `<int:id>`, but not a colon inside a segment, as in
/// `/v1/jobs:cancel`.
static ROUTE_PARAMETER_SYNTAX: LazyLock<Option<Regex>> = LazyLock::new(|| {
    Regex::new(r"(?<before>[/.-]):[A-Za-z_]\w*(\([^)]*\))?[?*+]?|\{[A-Za-z_*]([^{},]|\{[\d,]*\})*\}+|<[^<>/]+>").ok()
});

/// Matches a regex character class or wildcard with its quantifier, optionally in a group. Valid patterns such as
/// `/favicon.*` and `*/.*` do not match.
static REGEX_REPETITION: LazyLock<Option<Regex>> = LazyLock::new(|| {
    let class = r"(\[[^\]]+\]|\\[dwsDWS])([*+?]|\{[\d,]+\})?|\.\+";
    Regex::new(&format!(r"\((\?P?<\w+>)?({class}|\.\*)\)|{class}|(?<before>^|^/|[^*]/)\.\*")).ok()
});

/// Returns an error for a pattern that is certainly a mistake, and a warning for a pattern that probably is.
pub fn diagnose_pattern_syntax(node: &YamlNode, kind: AttributeKind) -> Result<Option<Diagnostic>, Diagnostic> {
    if let Some(sources) = find_value(node, "regex").filter(|_| kind == AttributeKind::Path) {
        return Ok(sources.items().iter().find_map(diagnose_path_regex));
    }
    let text = node.trimmed_text("a pattern")?;
    let diagnostic = |message: &str, help: &str| node.error(format!("`{text}`: {message}"), help);
    let looks_like_regex = || text.starts_with('^') || text.starts_with(".*") || text.contains(r"\.");
    match kind {
        AttributeKind::Path => match unsupported_path_syntax(text) {
            Some((message, help)) if text.starts_with(['^', '~']) || text.contains("/{") || text.contains('?') => {
                Err(diagnostic(message, &help))
            }
            None if text.contains('?') => {
                Err(diagnostic("a path has no query", "declare an attribute with a `query` source"))
            }
            found => Ok(found.map(|(message, help)| diagnostic(message, &help).into_warning())),
        },
        AttributeKind::Host if text.contains('/') => {
            Err(diagnostic("a host has no scheme or path", "write it like `api.example.com`"))
        }
        AttributeKind::Method if text.contains([',', '|', ' ']) => {
            Err(diagnostic("this is not one method", "write a list: `[GET, POST]`"))
        }
        AttributeKind::Host | AttributeKind::Text if looks_like_regex() => {
            Ok(Some(diagnostic(REGEX_UNSUPPORTED_MESSAGE, "use `*` for any text").into_warning()))
        }
        _ => Ok(None),
    }
}

/// Warns about an expression that asks for what no normalized path has.
fn diagnose_path_regex(node: &YamlNode) -> Option<Diagnostic> {
    let source = node.text("a regular expression").ok()?.trim_end_matches('$');
    let (message, help) = if source.ends_with('/') && source.trim_start_matches('^') != "/" {
        ("an expression must match the whole path, and no path ends in `/`", "add `.*`, or remove the slash")
    } else if source.contains(r"\?") {
        ("a path has no query", "declare an attribute with a `query` source")
    } else {
        return None;
    };
    Some(node.error(message, help).into_warning())
}

/// Returns a message and a suggested fix if a path pattern uses route parameters or regex syntax.
fn unsupported_path_syntax(text: &str) -> Option<(&'static str, String)> {
    // This early return saves most policies from ever compiling the regular expressions.
    if !text.contains([':', '{', '<', '[', '\\', '^', '~', '$', '|', '+']) && !text.contains(".*") {
        return None;
    }
    let (parameter, repetition) = ROUTE_PARAMETER_SYNTAX.as_ref().zip(REGEX_REPETITION.as_ref())?;
    let is_anchored = text.starts_with(['^', '~']) || text.ends_with('$');
    let unanchored = if text.starts_with(['^', '~']) { text.trim_start_matches(['^', '~', '*', ' ']) } else { text };
    let unanchored = unanchored.trim_end_matches('$');
    let path = unanchored.split('?').next().unwrap_or(unanchored);
    let has_alternatives = |text: &str| text.contains('|') || text.split('{').skip(1).any(|rest| rest.contains(','));
    let message = if is_anchored || path.contains(r"\.") || unanchored.contains("(?") {
        REGEX_UNSUPPORTED_MESSAGE
    } else if parameter.is_match(path) {
        ROUTE_PARAMETER_UNSUPPORTED_MESSAGE
    } else if repetition.is_match(path) || has_alternatives(path) {
        REGEX_UNSUPPORTED_MESSAGE
    } else if path.contains("/{") {
        ROUTE_PARAMETER_UNSUPPORTED_MESSAGE
    } else {
        return None;
    };

    let mut pattern = unanchored.to_owned();
    // The order of replacement matters: a regex group's name looks like a parameter, and a parameter may hold a regex.
    for syntax in
        if message == ROUTE_PARAMETER_UNSUPPORTED_MESSAGE { [parameter, repetition] } else { [repetition, parameter] }
    {
        pattern = syntax.replace_all(&pattern, "${before}*").into_owned();
    }
    let mut pattern: Vec<_> = pattern.replace(r"\.", ".").replace(r"\/", "/").chars().collect();
    pattern.dedup_by(|next, kept| *next == '*' && *kept == '*');
    let pattern = String::from_iter(pattern);
    let help = if has_alternatives(&pattern) {
        "write a list, with one pattern for each choice".into()
    } else if pattern.contains(['\\', '(', '{', '?']) || (is_anchored && pattern.contains(".*")) {
        "use `*` for any text".into()
    } else {
        format!("write `{pattern}`, where `*` stands for any text")
    };
    Some((message, help))
}
