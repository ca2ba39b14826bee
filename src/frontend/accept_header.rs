//! Chooses between HTML and the type that programs get, by a request's `Accept` headers.

/// Says how much a client wants a media type: its weight in thousandths, and how specifically the client names it.
type MediaTypePreference = (u16, u8);

/// Returns whether the client prefers HTML to `media_type`. That type wins a tie, so that a program which accepts
/// anything gets what it can parse.
pub fn prefers_html<'h>(headers: impl Iterator<Item = &'h [u8]>, media_type: &str) -> bool {
    let ranges = headers.filter_map(|header| str::from_utf8(header).ok()).flat_map(|header| header.split(','));
    let (mut html, mut other) = (MediaTypePreference::default(), MediaTypePreference::default());
    let any_subtype = if media_type.starts_with("text/") { "text/*" } else { "application/*" };
    // A client that asks for JSON can read `application/problem+json` too.
    let base_type = if media_type.ends_with("+json") { "application/json" } else { media_type };
    for range in ranges {
        let mut parts = range.split(';').map(str::trim);
        let name = parts.next().unwrap_or_default();
        let weight = parts
            .find_map(|parameter| parameter.strip_prefix(['q', 'Q'])?.strip_prefix('='))
            .map_or(1000, parse_accept_q_value);
        for (preference, names) in [
            (&mut html, ["*/*", "text/*", "text/html", "text/html"]),
            (&mut other, ["*/*", any_subtype, base_type, media_type]),
        ] {
            let specificity = [1, 2, 3, 3]
                .into_iter()
                .zip(names)
                .find(|(_, known)| known.eq_ignore_ascii_case(name))
                .map_or(0, |(rank, _)| rank);
            if specificity > preference.1 {
                *preference = (weight, specificity);
            }
        }
    }
    html.0 > 0 && html > other
}

/// Parses a `q` weight into thousandths. A weight that cannot be parsed counts as 0.
fn parse_accept_q_value(weight: &str) -> u16 {
    let (whole, fraction) = weight.split_once('.').unwrap_or((weight, ""));
    format!("{whole}{fraction:0<3.3}").parse().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn browsers_get_html_and_programs_get_json() {
        for (accept, expected) in [
            ("text/html,application/xhtml+xml,application/xml;q=0.9,image/avif,*/*;q=0.8", true),
            ("text/vnd.turbo-stream.html, TEXT/HTML", true),
            ("text/html, */*", true),
            ("application/json;q=.5, text/html; level=1; q=0.51", true),
            ("", false),
            ("*/*", false),
            ("application/json, text/plain, */*", false),
            ("text/html, application/json", false),
            ("text/html;q=0.5, */*", false),
            ("text/html;q=0", false),
            ("text/html;q=much", false),
        ] {
            for media_type in ["application/json", "application/problem+json"] {
                assert_eq!(prefers_html([accept.as_bytes()].into_iter(), media_type), expected, "{accept}");
            }
        }
    }
}
