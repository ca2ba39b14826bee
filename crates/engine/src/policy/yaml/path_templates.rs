//! Reads a path template, such as `/users/{id}/files/*`.

use super::{conditions, node::YamlNode};
use crate::{
    policy::Diagnostic,
    request::{AttributeKind, PathTemplate, TextPatterns},
};

pub fn is_template(text: &str) -> bool {
    text.contains('{') && text.split('/').any(|segment| parameter_name(segment).is_some())
}

fn parameter_name(segment: &str) -> Option<&str> {
    let name = segment.strip_prefix('{')?.strip_suffix('}')?.trim();
    let is_word = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-'));
    (is_word && name.starts_with(|first: char| !first.is_ascii_digit())).then_some(name)
}

pub fn read_template(node: &YamlNode) -> Result<PathTemplate, Diagnostic> {
    let text = node.trimmed_text("a pattern")?;
    let error = |message: &str, help: &str| node.error(format!("`{text}`: {message}"), help);
    let part = |literal: &str| YamlNode { at: node.at, ..YamlNode::from_text(literal) };
    let (mut parameters, mut literal) = (Vec::<(Box<[u8]>, String)>::new(), String::new());
    for segment in text.split('/').filter(|segment| !segment.is_empty()) {
        let Some(name) = parameter_name(segment) else {
            literal.extend(["/", segment]);
            continue;
        };
        if literal.contains('*') {
            return Err(error(
                "`*` may stand only after the last parameter",
                "use a parameter for each segment before it",
            ));
        } else if parameters.iter().any(|(_, earlier)| earlier == name) {
            return Err(error(&format!("`{{{name}}}` stands twice"), "rename one"));
        }
        let mut before =
            conditions::normalize_pattern(&part(&(std::mem::take(&mut literal) + "/")), AttributeKind::Path)?;
        before.extend((before != b"/").then_some(b'/'));
        parameters.push((before.into(), name.into()));
    }
    let mut rest = TextPatterns::default();
    if literal.is_empty() {
        rest.wildcards.insert(b"");
    } else {
        conditions::add_text_pattern(&mut rest, &part(&literal), AttributeKind::Path)?;
    }
    Ok(PathTemplate { parameters, rest: rest.wildcards })
}
