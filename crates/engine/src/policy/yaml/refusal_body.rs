//! Reads a `refusal_body`, and checks the placeholders in it and in messages.

use serde::de::IgnoredAny;

use super::{
    node::{MAX_NAME_BYTES, YamlFields, YamlNode, keys_match_loosely, suggest_spelling, unknown_word_help},
    options::LimitOptions,
};
use crate::policy::{
    Diagnostic, OverLimitAction, Placeholder, PlaceholderValue, RefusalBody, placeholder::MAX_REFUSAL_MESSAGE_BYTES,
    refusal_body::BodyFormat,
};

/// NGINX's `auth_request` receives the body in a header, which must fit the shipped config's buffer with any values.
const MAX_BODY_BYTES: usize = 48 << 10;
const MAX_ESCAPED_BYTES_PER_BYTE: usize = 6;
const MAX_NUMBER_BYTES: usize = 21;

/// Reads the body that a limit, or its rule, gives its refusals. A limit that only tags requests has none.
pub fn read_limit_refusal_body(
    options: &LimitOptions<'_, '_, '_>,
    action: &OverLimitAction,
) -> Result<Option<Box<RefusalBody>>, Diagnostic> {
    if matches!(action, OverLimitAction::Tag) {
        return Ok(None);
    }
    Ok(options.read("refusal_body", read_refusal_body)?.map(Box::new))
}

pub fn read_refusal_body(node: &YamlNode) -> Result<RefusalBody, Diagnostic> {
    let fields = node.fields("`refusal_body`", &["content_type", "template"])?;
    let (content_type, format) =
        fields.read("content_type", read_content_type)?.unwrap_or(("application/json".into(), BodyFormat::Json));
    let node = fields.require("template", r#"add one, such as `template: '{"error": "{message}"}'`"#)?;
    let body = RefusalBody { content_type, format, template: node.trimmed_text("a template")?.into() };

    // A page's styles and scripts have braces around words too, so there only a near miss is reported.
    let is_page = body.media_type().contains("html");
    let is_mistake = |text: &&str| suggest_placeholder(text).is_some() || !(is_page || text.contains(' '));
    if let Some(text) = unknown_placeholders(&body.template).find(is_mistake) {
        let help = suggest_placeholder(text).unwrap_or_else(|| unknown_word_help(text, placeholder_spellings()));
        return Err(node.error(format!("`{text}` would not be filled in"), help));
    }
    if longest_rendering(&body.template) > MAX_BODY_BYTES {
        return Err(node.error("the body could be larger than 48 KiB", "shorten it, or repeat fewer placeholders"));
    }
    if format == BodyFormat::Json {
        check_json(node, &body)?;
    }
    Ok(body)
}

fn read_content_type(node: &YamlNode) -> Result<(String, BodyFormat), Diagnostic> {
    let text = node.read_name("a content type")?;
    let (media_type, parameters) = text.split_at(text.find(';').unwrap_or(text.len()));
    let media_type = media_type.trim().to_ascii_lowercase();
    let is_well_formed = text.is_ascii() && !media_type.contains([' ', ',', '*']);
    let format = BodyFormat::of_media_type(&media_type).filter(|_| is_well_formed).ok_or_else(|| {
        node.error(
            format!("values cannot be escaped for the content type `{text}`"),
            "use a JSON or XML type, `text/html`, `text/plain` or `application/x-www-form-urlencoded`",
        )
    })?;
    let charset = parameters.split(';').filter_map(|parameter| parameter.split_once('=')).find_map(|(name, value)| {
        name.trim().eq_ignore_ascii_case("charset").then(|| value.trim_matches([' ', '"']).to_ascii_lowercase())
    });
    match charset.as_deref() {
        // Without a charset, many clients read a `text` type as Latin-1.
        None if media_type.starts_with("text/") => Ok((format!("{media_type}{parameters}; charset=utf-8"), format)),
        None | Some("utf-8" | "utf8") => Ok((format!("{media_type}{parameters}"), format)),
        Some(other) => Err(node.error(format!("the body is UTF-8, not `{other}`"), "write `charset=utf-8`")),
    }
}

/// A template that gives JSON with all values absent, and with all values text, gives JSON with any values.
fn check_json(node: &YamlNode, body: &RefusalBody) -> Result<(), Diagnostic> {
    for sample in [Some(PlaceholderValue::Text("x")), None] {
        if let Err(error) = serde_json::from_str::<IgnoredAny>(&body.render(|_| sample)) {
            let error = error.to_string();
            let reason = error.split(" column ").next().unwrap_or_default();
            return Err(node.error(
                format!("the template does not give valid JSON: {reason}"),
                "put each placeholder inside a string, or where a whole value belongs",
            ));
        }
    }
    Ok(())
}

fn longest_rendering(template: &str) -> usize {
    let longest_value = |placeholder| match placeholder {
        Placeholder::Message => MAX_REFUSAL_MESSAGE_BYTES * MAX_ESCAPED_BYTES_PER_BYTE,
        Placeholder::Rule | Placeholder::Plan => MAX_NAME_BYTES * MAX_ESCAPED_BYTES_PER_BYTE,
        _ => MAX_NUMBER_BYTES,
    };
    Placeholder::split(template)
        .map(|(literal, placeholder)| literal.len() + placeholder.map_or(0, longest_value))
        .sum()
}

/// Returns a warning for each `message` of a rule and its limits that seems to have a misspelt placeholder. That is no
/// error, because a message may have any braces.
pub fn message_warnings<'n>(rule: &YamlFields<'n>) -> impl Iterator<Item = Diagnostic> + use<'n> {
    let of_limits = rule.list("limits").iter().flat_map(|limit| limit.entries("a limit").unwrap_or_default());
    let of_limits =
        of_limits.filter(|(key, _)| key.trimmed_text("a key").is_ok_and(|key| keys_match_loosely(key, "message")));
    rule.get("message")
        .into_iter()
        .chain(of_limits.map(|(_, message)| message))
        .filter_map(misspelt_placeholder_warning)
}

fn misspelt_placeholder_warning(message: &YamlNode) -> Option<Diagnostic> {
    let mut unknown = unknown_placeholders(message.text("a message").ok()?);
    let (text, help) = unknown.find_map(|text| Some((text, suggest_placeholder(text)?)))?;
    Some(message.error(format!("`{text}` would not be filled in"), help).into_warning())
}

/// Returns the words in braces that are not placeholders, such as `{limt}` and `{{limit}}`.
fn unknown_placeholders(template: &str) -> impl Iterator<Item = &str> {
    let is_word = |character: char| character.is_ascii_alphanumeric() || "_-. ".contains(character);
    template.match_indices('{').filter_map(move |(start, _)| {
        let text = &template[start..];
        let (opening, closing) = if text.starts_with("{{") { ("{{", "}}") } else { ("{", "}") };
        let inside = &text[opening.len()..];
        let rest = inside.trim_start_matches(is_word).strip_prefix(closing)?;
        let text = &text[..text.len() - rest.len()];
        let is_unknown = placeholder_spellings().all(|spelling| spelling != text);
        (is_unknown && text.contains(char::is_alphabetic)).then_some(text)
    })
}

fn suggest_placeholder(braced: &str) -> Option<String> {
    suggest_spelling(&format!("{{{}}}", braced.trim_matches(['{', '}', ' '])), placeholder_spellings())
}

fn placeholder_spellings() -> impl Iterator<Item = &'static str> + Clone {
    Placeholder::SPELLINGS.into_iter().map(|(spelling, _)| spelling)
}
