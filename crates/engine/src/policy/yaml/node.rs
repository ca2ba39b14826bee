//! Defines a YAML value with its position in the file, and accessors whose errors tell the user what to fix.

use std::ops::Range;

use crate::policy::{Diagnostic, SourcePosition};

pub const MAX_NAME_BYTES: usize = 128;

#[derive(Debug)]
pub struct YamlNode {
    pub at: SourcePosition,
    pub value: YamlValue,
    /// This is true if the node is a scalar that was written without quotes.
    pub is_unquoted: bool,
}

#[derive(Debug)]
pub enum YamlValue {
    /// A null keeps its original spelling, which is empty, `~` or `null`.
    Null(Box<str>),
    Text(Box<str>),
    List(Box<[YamlNode]>),
    Map(Box<[(YamlNode, YamlNode)]>),
    /// The YAML parser read this scalar as a number, boolean or null. This variant exists only during parsing, which
    /// replaces it with the source text at `span`.
    NonTextScalar {
        span: Range<usize>,
        null: bool,
    },
}

impl YamlNode {
    /// Returns the null node that stands for an empty file.
    pub fn empty() -> Self {
        Self { at: SourcePosition::START, value: YamlValue::Null("".into()), is_unquoted: true }
    }

    pub fn from_text(text: &str) -> Self {
        Self { value: YamlValue::Text(text.into()), ..Self::empty() }
    }

    pub fn error(&self, message: impl Into<String>, help: impl Into<String>) -> Diagnostic {
        Diagnostic::error(self.at, message, help)
    }

    pub fn is_map(&self) -> bool {
        matches!(self.value, YamlValue::Map(_))
    }

    /// Returns a scalar's text without trimming it. Fails if the node is blank, a list or a map. `what` names the
    /// expected value in the error message.
    pub fn text(&self, what: &str) -> Result<&str, Diagnostic> {
        match &self.value {
            YamlValue::Text(text) | YamlValue::Null(text) if !text.trim().is_empty() => Ok(text),
            YamlValue::List(_) => Err(self.error(format!("expected {what}, found a list"), "write a single value")),
            YamlValue::Map(_) => Err(self.error(
                format!("expected {what}, found a map"),
                "check the indentation, and quote text that holds `{` or `: `",
            )),
            _ => Err(self.error(format!("expected {what}, found nothing"), "add the value, or remove its key")),
        }
    }

    /// Returns a scalar's text without leading or trailing whitespace.
    pub fn trimmed_text(&self, what: &str) -> Result<&str, Diagnostic> {
        self.text(what).map(str::trim)
    }

    /// Reads a name that will appear in store keys, headers and metrics, and so must be short and on one line.
    pub fn read_name(&self, what: &str) -> Result<&str, Diagnostic> {
        let name = self.trimmed_text(what)?;
        if name.len() > MAX_NAME_BYTES || name.contains(char::is_control) {
            let message = format!("{what} must be one line of at most {MAX_NAME_BYTES} bytes");
            return Err(self.error(message, "choose a shorter name"));
        }
        Ok(name)
    }

    /// Returns the value of the option that the node names, ignoring letter case.
    pub fn read_choice<T: Copy>(&self, options: &[(&str, T)]) -> Result<T, Diagnostic> {
        let names = || options.iter().map(|&(name, _)| name);
        let word = self.trimmed_text(&format!("one of {}", join_quoted(names())))?;
        let chosen = options.iter().find(|(name, _)| keys_match_loosely(word, name));
        chosen
            .map(|&(_, option)| option)
            .ok_or_else(|| self.error(format!("unknown value `{word}`"), unknown_word_help(word, names())))
    }

    pub fn read_bool(&self) -> Result<bool, Diagnostic> {
        self.read_choice(&[
            ("true", true),
            ("false", false),
            ("yes", true),
            ("no", false),
            ("on", true),
            ("off", false),
        ])
    }

    /// Returns a list's items. A single value counts as a list of one item, and a null as an empty list.
    pub fn items(&self) -> &[Self] {
        match &self.value {
            YamlValue::List(items) => items,
            YamlValue::Null(_) => &[],
            _ => std::slice::from_ref(self),
        }
    }

    /// Returns the entries of a map whose keys the user chooses. A null counts as an empty map.
    pub fn entries(&self, what: &str) -> Result<&[(Self, Self)], Diagnostic> {
        match &self.value {
            YamlValue::Map(entries) => Ok(entries),
            YamlValue::Null(_) => Ok(&[]),
            YamlValue::List(_) => Err(self.error(format!("expected {what}, found a list"), "write a map, with no `-`")),
            _ => Err(self.error(
                format!("expected {what}, found plain text"),
                "write `key: value`, with an ASCII colon and a space after it",
            )),
        }
    }

    /// Reads a map whose keys must be in `known`. Keys that start with `x-` are ignored, so that users can define YAML
    /// anchors under them.
    pub fn fields<'n>(&'n self, what: &'n str, known: &[&'static str]) -> Result<YamlFields<'n>, Diagnostic> {
        let mut fields = YamlFields { map: self, name_in_errors: what, entries: Vec::new() };
        for (key, value) in self.entries(what)? {
            let word = key.trimmed_text("a key")?;
            match known.iter().find(|name| keys_match_loosely(word, name)) {
                Some(name) if fields.get(name).is_some() => {
                    return Err(key.error(format!("`{name}` stands twice in {what}"), "merge the two, or remove one"));
                }
                Some(name) => fields.entries.push((name, key, value)),
                None if word.starts_with("x-") => {}
                None if keys_match_loosely(word, "nodelay") => {
                    return Err(
                        key.error("there is no `nodelay`", "remove it: only `delay_beyond` makes a `rate` delay")
                    );
                }
                None if matches!(value.value, YamlValue::Null(_))
                    && !word.contains(':')
                    && suggest_spelling(word, known.iter().copied()).is_none() =>
                {
                    let help = "inside `{ }` a comma ends the value, so quote it, or write numbers like `1_000`";
                    return Err(key.error(format!("`{word}` is no key of {what}"), help));
                }
                None if word.contains([':', '：']) => {
                    return Err(
                        key.error(format!("unknown key `{word}`"), "put an ASCII colon and a space after the key")
                    );
                }
                None => {
                    return Err(key.error(
                        format!("unknown key `{word}` in {what}"),
                        unknown_word_help(word, known.iter().copied()),
                    ));
                }
            }
        }
        Ok(fields)
    }
}

/// Holds the entries of a YAML map whose keys have been checked against a list of known keys.
pub struct YamlFields<'n> {
    map: &'n YamlNode,
    name_in_errors: &'n str,
    entries: Vec<(&'static str, &'n YamlNode, &'n YamlNode)>,
}

impl<'n> YamlFields<'n> {
    /// Returns the key node and the value node of the field called `name`.
    pub fn entry(&self, name: &str) -> Option<(&'n YamlNode, &'n YamlNode)> {
        self.entries.iter().find(|(known, ..)| *known == name).map(|&(_, key, value)| (key, value))
    }

    pub fn get(&self, name: &str) -> Option<&'n YamlNode> {
        self.entry(name).map(|(_, value)| value)
    }

    pub fn list(&self, name: &str) -> &'n [YamlNode] {
        self.get(name).map_or(&[], YamlNode::items)
    }

    pub fn require(&self, name: &str, help: &str) -> Result<&'n YamlNode, Diagnostic> {
        self.get(name).ok_or_else(|| self.map.error(format!("{} needs `{name}`", self.name_in_errors), help))
    }

    pub fn read<T>(
        &self,
        name: &str,
        read: impl FnOnce(&'n YamlNode) -> Result<T, Diagnostic>,
    ) -> Result<Option<T>, Diagnostic> {
        self.get(name).map(read).transpose()
    }
}

/// Returns the value of a key in a map that has not been checked.
pub fn find_value<'n>(map: &'n YamlNode, name: &str) -> Option<&'n YamlNode> {
    map.entries("a map").ok()?.iter().find(|(key, _)| is_key(key, name)).map(|(_, value)| value)
}

pub fn is_key(key: &YamlNode, name: &str) -> bool {
    key.trimmed_text("a key").is_ok_and(|key| keys_match_loosely(key, name))
}

/// Compares two keys, ignoring letter case and treating `-` and `_` as equal.
pub fn keys_match_loosely(word: &str, name: &str) -> bool {
    let normalize = |byte: u8| if byte == b'-' { b'_' } else { byte.to_ascii_lowercase() };
    word.bytes().map(normalize).eq(name.bytes().map(normalize))
}

/// Returns a "did you mean" hint if `word` looks like a misspelling of one of the candidates.
pub fn suggest_spelling<'c>(word: &str, candidates: impl Iterator<Item = &'c str>) -> Option<String> {
    let word: String = word.to_lowercase().chars().take(MAX_NAME_BYTES).collect();
    let scored = candidates.map(|candidate| (strsim::osa_distance(&word, &candidate.to_lowercase()), candidate));
    let (distance, nearest) = scored.min_by_key(|&(distance, _)| distance)?;
    (distance <= word.chars().count().div_ceil(3).min(3)).then(|| format!("did you mean `{nearest}`?"))
}

/// Returns a "did you mean" hint for `word`, or lists all candidates if none is similar.
pub fn unknown_word_help<'c>(word: &str, candidates: impl Iterator<Item = &'c str> + Clone) -> String {
    suggest_spelling(word, candidates.clone()).unwrap_or_else(|| format!("use one of {}", join_quoted(candidates)))
}

pub fn join_quoted<'c>(names: impl Iterator<Item = &'c str>) -> String {
    names.map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ")
}
