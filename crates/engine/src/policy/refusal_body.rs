//! Renders a refusal's body from the policy's own template, with each value escaped for the body's content type.

use std::fmt::Write;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::{Placeholder, PlaceholderValue};

const ESCAPED_IN_FORMS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum BodyFormat {
    Json,
    /// XML and HTML need the same escapes.
    Markup,
    Form,
    Text,
}

impl BodyFormat {
    /// Returns the format of a media type in lower case, or `None` if its escapes are not known.
    pub fn of_media_type(media_type: &str) -> Option<Self> {
        let (_, subtype) = media_type.split_once('/')?;
        match (media_type, subtype.rsplit('+').next()?) {
            (_, "json") => Some(Self::Json),
            (_, "xml") | ("text/html", _) => Some(Self::Markup),
            ("application/x-www-form-urlencoded", _) => Some(Self::Form),
            ("text/plain", _) => Some(Self::Text),
            _ => None,
        }
    }
}

#[derive(Debug)]
pub struct RefusalBody {
    /// The content type is a valid header value.
    pub content_type: String,
    pub(super) format: BodyFormat,
    pub(super) template: String,
}

impl RefusalBody {
    /// Returns the content type without its parameters.
    pub fn media_type(&self) -> &str {
        self.content_type.split(';').next().unwrap_or_default()
    }

    /// Fills in the template. A placeholder without a value becomes empty, or `null` where JSON needs a value.
    pub fn render<'v>(&self, value_of: impl Fn(Placeholder) -> Option<PlaceholderValue<'v>>) -> String {
        let (mut body, mut is_in_string) = (String::with_capacity(2 * self.template.len()), false);
        for (literal, placeholder) in Placeholder::split(&self.template) {
            body.push_str(literal);
            is_in_string ^= self.format == BodyFormat::Json && has_odd_quote_count(literal);
            let is_json_value = self.format == BodyFormat::Json && !is_in_string;
            match placeholder.map(&value_of) {
                Some(Some(PlaceholderValue::Text(text))) => {
                    let quote = if is_json_value { "\"" } else { "" };
                    body.push_str(quote);
                    self.push_escaped(&mut body, text);
                    body.push_str(quote);
                }
                Some(Some(number)) => _ = write!(body, "{number}"),
                Some(None) if is_json_value => body.push_str("null"),
                Some(None) | None => {}
            }
        }
        body
    }

    /// Appends a value. No escape takes more than six bytes for one byte of the value.
    fn push_escaped(&self, body: &mut String, text: &str) {
        if self.format == BodyFormat::Form {
            return body.extend(utf8_percent_encode(text, ESCAPED_IN_FORMS));
        }
        for character in text.chars() {
            let code = u32::from(character);
            match (self.format, character) {
                (BodyFormat::Json, '"' | '\\') => body.extend(['\\', character]),
                (BodyFormat::Json, '\0'..'\x20' | '\x7f') => _ = write!(body, "\\u{code:04x}"),
                (BodyFormat::Markup, '&') => body.push_str("&amp;"),
                (BodyFormat::Markup, '<') => body.push_str("&lt;"),
                (BodyFormat::Markup, '>') => body.push_str("&gt;"),
                (BodyFormat::Markup, '"' | '\'' | '\t' | '\n' | '\r') => _ = write!(body, "&#{code};"),
                // XML cannot hold these characters, even as references.
                (BodyFormat::Markup, '\0'..'\x20' | '\u{fffe}' | '\u{ffff}') => body.push(' '),
                _ => body.push(character),
            }
        }
    }
}

/// Returns whether a run of JSON text opens or closes one more string than it closes or opens.
fn has_odd_quote_count(json: &str) -> bool {
    let (mut bytes, mut is_odd) = (json.bytes(), false);
    while let Some(byte) = bytes.next() {
        is_odd ^= byte == b'"';
        if byte == b'\\' {
            bytes.next();
        }
    }
    is_odd
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;

    fn render(format: BodyFormat, template: &str, message: &str) -> String {
        RefusalBody { content_type: String::new(), format, template: template.into() }.render(|placeholder| {
            match placeholder {
                Placeholder::Message => Some(PlaceholderValue::Text(message)),
                Placeholder::Status => Some(PlaceholderValue::Count(402)),
                _ => None,
            }
        })
    }

    #[test]
    fn values_are_escaped_for_the_format_and_never_read_as_placeholders() {
        for (format, expected) in [
            (BodyFormat::Markup, "&lt;请&gt; &amp; &#34;&#39;{status}&#10; |402|"),
            (BodyFormat::Form, "%3C%E8%AF%B7%3E%20%26%20%22%27%7Bstatus%7D%0A%01|402|"),
            (BodyFormat::Text, "<请> & \"'{status}\n\x01|402|"),
        ] {
            assert_eq!(render(format, "{message}|{status}|{limit}", "<请> & \"'{status}\n\x01"), expected);
        }
    }

    proptest! {
        #![proptest_config(tidegate_testkit::seeded_proptest_config(256))]

        #[test]
        fn json_holds_any_message_inside_or_outside_a_string(message in "(?s)([\\x00-\\x7f]|.|\\{status\\}){0,12}") {
            let template = r#"{"a\\":{"b":{message}},"c":"\"{message}{limit} {status}","d":[{limit},{status}]}"#;
            let body: Value = serde_json::from_str(&render(BodyFormat::Json, template, &message)).unwrap();
            let expected = json!({ "a\\": { "b": message }, "c": format!("\"{message} 402"), "d": [null, 402] });
            prop_assert_eq!(body, expected);
        }
    }
}
