//! Renders the HTML page that a browser gets instead of JSON when its request is refused.

use std::borrow::Cow;

const DEFAULT_REFUSAL_PAGE: &str = concat!(
    r#"<!doctype html><html><meta charset="utf-8"><meta name="viewport" content="width=device-width">"#,
    r#"<meta name="color-scheme" content="light dark"><title>{message}</title>"#,
    r#"<body style="font:1.1rem/1.5 system-ui,sans-serif;max-width:34rem;margin:20vh auto;padding:0 1rem">"#,
    r#"<h1 style="font-size:1.4rem">{message}</h1><p>{wait}</p></body></html>"#,
);

/// Holds the page's template as a single line, because NGINX's `auth_request` receives the page in a header.
#[derive(Debug)]
pub struct RefusalPage(Cow<'static, str>);

impl Default for RefusalPage {
    fn default() -> Self {
        Self(DEFAULT_REFUSAL_PAGE.into())
    }
}

impl RefusalPage {
    pub const PLACEHOLDERS: [&str; 4] = ["{message}", "{wait}", "{retry_after}", "{status}"];
    /// Templates are capped so that the rendered page fits the header buffer of the shipped NGINX config, even with
    /// `MAX_MESSAGE_PLACEHOLDERS` messages filled in.
    pub const MAX_TEMPLATE_BYTES: usize = 8 << 10;
    pub const MAX_MESSAGE_PLACEHOLDERS: usize = 2;

    pub fn new(template: &str) -> Self {
        Self(replace_control_characters(template.trim()).into())
    }

    pub fn is_built_in(&self) -> bool {
        matches!(self.0, Cow::Borrowed(_))
    }

    /// Fills in the template. `retry_after` is in seconds; if it is `None`, `{retry_after}` and `{wait}` become empty.
    /// `{wait}` is also empty if the message already contains that number of seconds.
    pub fn render(&self, status: u16, message: &str, retry_after: Option<u64>) -> String {
        let wait_not_in_message = retry_after.filter(|seconds| {
            !message.split(|character: char| !character.is_ascii_digit()).any(|number| number.parse() == Ok(*seconds))
        });
        // The message is inserted last, so that nothing in the message is mistaken for a placeholder.
        self.0
            .replace("{status}", &status.to_string())
            .replace("{retry_after}", &retry_after.map(|seconds| seconds.to_string()).unwrap_or_default())
            .replace("{wait}", &wait_not_in_message.map(format_wait_sentence).unwrap_or_default())
            .replace("{message}", &html_escape::encode_quoted_attribute(&replace_control_characters(message)))
    }
}

fn replace_control_characters(text: &str) -> String {
    text.replace(|character: char| character.is_ascii_control(), " ")
}

/// The wait is rounded up, so that a person does not come back too early.
fn format_wait_sentence(seconds: u64) -> String {
    let (count, unit) = match seconds {
        0..=120 => (seconds, "second"),
        121..=7200 => (seconds.div_ceil(60), "minute"),
        7201..=172_800 => (seconds.div_ceil(3600), "hour"),
        _ => (seconds.div_ceil(86_400), "day"),
    };
    format!("You can try again in {count} {unit}{}.", if count == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn render_escapes_the_message_and_fills_in_placeholders() {
        let page = RefusalPage::new("<p title='{message}'>\r\n{status} {retry_after} {wait}\n");
        assert_eq!(
            page.render(429, "<b>'请' & {wait}\n", Some(1)),
            "<p title='&lt;b&gt;&#x27;请&#x27; &amp; {wait} '>  429 1 You can try again in 1 second."
        );
        assert_eq!(page.render(429, "Wait 9 s.", Some(9)), "<p title='Wait 9 s.'>  429 9 ");
        assert_eq!(page.render(403, "No.", None), "<p title='No.'>  403  ");
    }

    #[test]
    fn the_wait_is_rounded_up_to_a_unit_that_people_use() {
        for (seconds, expected) in [(60, "60 seconds"), (841, "15 minutes"), (86_400, "24 hours"), (172_801, "3 days")]
        {
            assert_eq!(format_wait_sentence(seconds), format!("You can try again in {expected}."));
        }
    }
}
