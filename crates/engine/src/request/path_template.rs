//! Matches a path against a template such as `/users/{id}`, in which each parameter stands for one whole segment.

use super::{RequiredLiteral, WildcardSet};

#[derive(Debug)]
pub struct PathTemplate {
    /// Each parameter's name is paired with the normalized text before it, which begins and ends with a slash.
    pub parameters: Vec<(Box<[u8]>, String)>,
    /// These patterns match what follows the last parameter.
    pub rest: WildcardSet,
}

impl PathTemplate {
    pub fn matches(&self, path: &[u8]) -> bool {
        self.matches_visiting(path, |_, _| {})
    }

    /// Returns the segment that the parameter stands for, or `None` if there is no such parameter or no match.
    pub fn parameter<'p>(&self, name: &str, path: &'p [u8]) -> Option<&'p [u8]> {
        let mut found = None;
        let is_match = self.matches_visiting(path, |parameter, segment| {
            if parameter == name {
                found = Some(segment);
            }
        });
        found.filter(|_| is_match)
    }

    pub(super) fn required_literal(&self) -> Option<RequiredLiteral<'_>> {
        self.parameters.first().map(|(start, _)| RequiredLiteral::Start(start))
    }

    fn matches_visiting<'p>(&self, path: &'p [u8], mut visit: impl FnMut(&str, &'p [u8])) -> bool {
        let rest = self.parameters.iter().try_fold(path, |rest, (before, name)| {
            let rest = rest.strip_prefix(&**before)?;
            let (segment, rest) = rest.split_at(memchr::memchr(b'/', rest).unwrap_or(rest.len()));
            visit(name, segment);
            (!segment.is_empty()).then_some(rest)
        });
        rest.is_some_and(|rest| self.rest.matches(rest))
    }
}
