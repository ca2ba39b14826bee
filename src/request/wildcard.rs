//! Text patterns, in which `*` stands for any run of bytes.

use foldhash::HashSet;
use memchr::memmem;

/// Matches a text that any of its patterns matches, in time linear in the text for each pattern
/// that has a wildcard. Patterns without one cost a single look-up together.
#[derive(Debug, Default)]
pub struct Wildcards {
    exact: HashSet<Box<[u8]>>,
    /// Each pattern's literal pieces, as its wildcards part them.
    pieces: Vec<Box<[Box<[u8]>]>>,
}

/// Text that whatever matches a pattern has.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Literal<'p> {
    Whole(&'p [u8]),
    Start(&'p [u8]),
    End(&'p [u8]),
}

impl Wildcards {
    pub fn insert(&mut self, pattern: &[u8]) {
        if pattern.contains(&b'*') {
            self.pieces.push(pattern.split(|&byte| byte == b'*').map(Box::from).collect());
        } else {
            self.exact.insert(pattern.into());
        }
    }

    /// One for each pattern, unless that both starts and ends with a wildcard.
    pub fn literals(&self) -> impl Iterator<Item = Option<Literal<'_>>> {
        let longer_end = self.pieces.iter().map(|pieces| match (pieces.first()?, pieces.last()?) {
            (first, last) if first.len() < last.len() => Some(Literal::End(last)),
            (first, _) => (!first.is_empty()).then_some(Literal::Start(first)),
        });
        self.exact.iter().map(|text| Some(Literal::Whole(text))).chain(longer_end)
    }

    pub fn matches(&self, text: &[u8]) -> bool {
        self.exact.contains(text) || self.pieces.iter().any(|pieces| rest_after(pieces, text).is_some())
    }
}

impl<'p> FromIterator<&'p [u8]> for Wildcards {
    fn from_iter<I: IntoIterator<Item = &'p [u8]>>(patterns: I) -> Self {
        let mut wildcards = Self::default();
        patterns.into_iter().for_each(|pattern| wildcards.insert(pattern));
        wildcards
    }
}

/// What the last wildcard stands for, if the pattern matches.
fn rest_after<'t>(pieces: &[Box<[u8]>], text: &'t [u8]) -> Option<&'t [u8]> {
    let [first, middle @ .., last] = pieces else {
        return None;
    };
    let between = text.strip_prefix(&**first)?.strip_suffix(&**last)?;
    middle.iter().try_fold(between, |rest, piece| Some(&rest[memmem::find(rest, piece)? + piece.len()..]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wildcards_match_any_run() {
        for (pattern, text, expected) in [
            ("abc", "abc", true),
            ("abc", "abcd", false),
            ("*", "anything", true),
            ("/a/*/z", "/a/b/c/z", true),
            ("ab*ba", "aba", false),
            ("*a**b*", "xaxbx", true),
            ("*a*b*", "ba", false),
        ] {
            let mut wildcards = Wildcards::default();
            wildcards.insert(pattern.as_bytes());
            assert_eq!(wildcards.matches(text.as_bytes()), expected, "{pattern} on {text}");
        }
    }
}
