//! Reads the pattern `{ regex: … }`.

use regex::{Regex, RegexBuilder};

use super::node::YamlNode;
use crate::{policy::Diagnostic, request::AttributeKind};

/// Compiles an expression that must match a whole value. Letter case is ignored if the kind's values have lost theirs.
pub fn read_regex(node: &YamlNode, kind: AttributeKind) -> Result<Regex, Diagnostic> {
    let source = node.text("a regular expression")?;
    let compile = |source: &str| {
        let ignores_case = !matches!(kind, AttributeKind::Text | AttributeKind::Secret);
        RegexBuilder::new(source).case_insensitive(ignores_case).dot_matches_new_line(true).build()
    };
    // It is compiled alone first, because an unbalanced `)` would break out of the anchors.
    compile(source).and_then(|_| compile(&format!(r"\A(?:{source})\z"))).map_err(|error| {
        // The lines before the last quote the expression, which may hold private data.
        let text = error.to_string();
        let cause = text.lines().last().unwrap_or_default().trim_start_matches("error: ").trim_end_matches('.');
        let help = "put it in single quotes; there is no look-around and there are no backreferences";
        node.error(format!("this regular expression cannot be used: {cause}"), help)
    })
}
