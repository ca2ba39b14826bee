//! Finds the placeholders, such as `{limit}`, in a refusal's message or body.

use std::{fmt, iter};

use crate::limit::Money;

/// NGINX receives a refusal's message in a header, which must fit NGINX's buffer.
pub(super) const MAX_REFUSAL_MESSAGE_BYTES: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placeholder {
    Message,
    Status,
    RetryAfter,
    Rule,
    Verdict,
    Limit,
    Used,
    Remaining,
    Reset,
    Plan,
}

#[derive(Clone, Copy, Debug)]
pub enum PlaceholderValue<'v> {
    Text(&'v str),
    Count(u64),
    Money(Money),
}

impl fmt::Display for PlaceholderValue<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(text) => text.fmt(f),
            Self::Count(count) => count.fmt(f),
            Self::Money(money) => money.fmt(f),
        }
    }
}

impl Placeholder {
    pub(super) const SPELLINGS: [(&str, Self); 10] = [
        ("{message}", Self::Message),
        ("{status}", Self::Status),
        ("{retry_after}", Self::RetryAfter),
        ("{rule}", Self::Rule),
        ("{verdict}", Self::Verdict),
        ("{limit}", Self::Limit),
        ("{used}", Self::Used),
        ("{remaining}", Self::Remaining),
        ("{reset}", Self::Reset),
        ("{plan}", Self::Plan),
    ];

    /// Splits a template into runs of literal text, each with the placeholder that follows it. Any other braces are
    /// literal text.
    pub(super) fn split(template: &str) -> impl Iterator<Item = (&str, Option<Self>)> {
        let mut rest = Some(template);
        iter::from_fn(move || {
            let text = rest.take()?;
            let next = text.match_indices('{').find_map(|(start, _)| {
                let mut spellings = Self::SPELLINGS.into_iter();
                spellings.find_map(|(spelling, placeholder)| {
                    Some((&text[..start], Some(placeholder), Some(text[start..].strip_prefix(spelling)?)))
                })
            });
            let (literal, placeholder, after) = next.unwrap_or((text, None, None));
            rest = after;
            Some((literal, placeholder))
        })
    }
}

/// Fills in a limit's `message`, and cuts it to the longest allowed. Returns `None` if a placeholder has no value,
/// because a sentence with a gap would make no sense.
pub fn fill_in_message<'v>(
    template: &str,
    value_of: impl Fn(Placeholder) -> Option<PlaceholderValue<'v>>,
) -> Option<String> {
    let mut message = String::new();
    for (literal, placeholder) in Placeholder::split(template) {
        message.push_str(literal);
        if let Some(placeholder) = placeholder {
            message.push_str(&value_of(placeholder)?.to_string());
        }
    }
    message.truncate(message.floor_char_boundary(MAX_REFUSAL_MESSAGE_BYTES));
    Some(message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_is_filled_in_once_and_stays_within_its_length() {
        let value_of = |placeholder| match placeholder {
            Placeholder::Plan => Some(PlaceholderValue::Text("{used}请")),
            Placeholder::Used => Some(PlaceholderValue::Money(Money(250_000))),
            _ => None,
        };
        assert_eq!(fill_in_message("{ {plan}: ${used} {x}", value_of).unwrap(), "{ {used}请: $0.25 {x}");
        assert_eq!(fill_in_message("Wait {retry_after} s.", value_of), None);
        assert_eq!(fill_in_message(&"{plan}".repeat(170), value_of).unwrap().len(), 1023);
    }
}
