//! Holds every form of pattern for text: wildcards, path templates and regular expressions.

use regex::Regex;

use super::{PathTemplate, RequiredLiteral, WildcardSet};

/// Matches a text if any of its patterns does.
#[derive(Debug, Default)]
pub struct TextPatterns {
    pub wildcards: WildcardSet,
    pub templates: Vec<PathTemplate>,
    pub regexes: Vec<Regex>,
}

impl TextPatterns {
    pub fn matches(&self, text: &[u8]) -> bool {
        self.wildcards.matches(text)
            || self.templates.iter().any(|template| template.matches(text))
            || (!self.regexes.is_empty() && self.matches_regex(text))
    }

    /// Yields the text that each pattern's matches must equal, start with or end with, or `None` if there is none.
    pub fn required_literals(&self) -> impl Iterator<Item = Option<RequiredLiteral<'_>>> {
        let templates = self.templates.iter().map(PathTemplate::required_literal);
        self.wildcards.required_literals().chain(templates).chain(self.regexes.iter().map(|_| None))
    }

    /// A byte that is not UTF-8 counts as a character, so that a client cannot use one to get past `.*`.
    fn matches_regex(&self, text: &[u8]) -> bool {
        let text = String::from_utf8_lossy(text);
        self.regexes.iter().any(|regex| regex.is_match(&text))
    }
}
