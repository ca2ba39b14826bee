//! Defines the body of `GET /v1/history`, and the reason that an operator may give for any change.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// Says why an operator made a change. It is one line, with nothing that a terminal would act on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Reason(String);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("a reason may have at most {} characters", Reason::MAX_CHARACTERS)]
pub struct ReasonTooLong;

impl Reason {
    const MAX_CHARACTERS: usize = 500;

    /// Returns `None` for a blank reason, which a form with an empty field sends.
    pub fn into_text(self) -> Option<String> {
        Some(self.0).filter(|text| !text.is_empty())
    }
}

impl FromStr for Reason {
    type Err = ReasonTooLong;

    fn from_str(text: &str) -> Result<Self, ReasonTooLong> {
        let changes_direction = |character| matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        let is_gap =
            |character: char| character.is_whitespace() || character.is_control() || changes_direction(character);
        let line = text.split(is_gap).filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ");
        (line.chars().count() <= Self::MAX_CHARACTERS).then_some(Self(line)).ok_or(ReasonTooLong)
    }
}

impl TryFrom<String> for Reason {
    type Error = ReasonTooLong;

    fn try_from(text: String) -> Result<Self, ReasonTooLong> {
        text.parse()
    }
}

/// Names the command that makes a change. The names are also part of the stored history.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum ChangeKind {
    Override,
    Credit,
    Block,
    Unblock,
    Budget,
    Reset,
    Lift,
}

impl ChangeKind {
    pub const ALL: [Self; 7] =
        [Self::Override, Self::Credit, Self::Block, Self::Unblock, Self::Budget, Self::Reset, Self::Lift];

    pub fn name(self) -> &'static str {
        match self {
            Self::Override => "override",
            Self::Credit => "credit",
            Self::Block => "block",
            Self::Unblock => "unblock",
            Self::Budget => "budget",
            Self::Reset => "reset",
            Self::Lift => "lift",
        }
    }
}

/// Selects changes. `GET /v1/history` takes these as query parameters, except for `attributes`.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a JSON object")]
pub struct HistoryRequest {
    pub domain: Option<String>,
    /// A change is listed if its client has all of these values.
    #[serde(deserialize_with = "super::clients::texts_or_numbers")]
    pub attributes: super::AttributeValues,
    pub rule: Option<String>,
    /// The name of one [`ChangeKind`], or several with commas between them.
    pub kind: Option<String>,
    pub since: Option<String>,
    pub until: Option<String>,
    pub cursor: Option<String>,
}

/// Holds one page of changes, newest first. A page may be empty and still have a next one.
#[derive(Serialize, Deserialize)]
pub struct HistoryPage {
    pub changes: Vec<ChangeRow>,
    #[serde(rename = "next")]
    pub next_cursor: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct ChangeRow {
    /// The time is in RFC 3339, with the offset of the domain's time zone.
    pub at: String,
    pub kind: ChangeKind,
    pub domain: String,
    pub rule: Option<String>,
    pub limit: Option<String>,
    /// The label has private values masked. It is empty if the change concerns all clients.
    pub label: String,
    /// The key has private values as digests.
    pub key: String,
    pub before: Option<String>,
    pub after: Option<String>,
    /// A credit has the id that the operator gave it.
    pub id: Option<String>,
    pub reason: Option<String>,
}

/// Cuts a text that has more than `max_characters`, and marks the cut.
pub fn shorten(mut text: String, max_characters: usize) -> String {
    if let Some((end, _)) = text.char_indices().nth(max_characters) {
        text.replace_range(end.., "…");
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reason_is_one_bounded_line_that_a_terminal_only_prints() {
        let text = |typed: &str| typed.parse().map(Reason::into_text);
        assert_eq!(text(" ticket\r\n\t42 \u{1b}[2J\u{202e}退款 "), Ok(Some("ticket 42 [2J 退款".into())));
        assert_eq!(text(" \n"), Ok(None));
        assert_eq!(text(&"款".repeat(500)), Ok(Some("款".repeat(500))));
        assert_eq!(text(&"x".repeat(501)), Err(ReasonTooLong));
    }
}
