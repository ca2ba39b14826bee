//! Selects one of a rule's limits by the text that an operator gives as `--limit`.

use tidegate_engine::policy::Limit;

use super::AdminError;

/// Returns the only candidate whose limit has `wanted` in its label. `noun` is what an error calls a candidate.
pub(super) fn select_limit<'l, T: Copy>(
    candidates: Vec<T>,
    limit_of: impl Fn(T) -> &'l Limit,
    wanted: Option<&str>,
    noun: &str,
) -> Result<T, AdminError> {
    let labels: Vec<_> = candidates.iter().map(|&candidate| limit_of(candidate).describe()).collect();
    let text = wanted.unwrap_or_default().trim().to_lowercase();
    // A whole label may be part of another, as `budget 50/day` is of `budget 50/day, tag`.
    let is_whole_label = labels.iter().any(|label| label.to_lowercase() == text);
    let is_named = |label: String| if is_whole_label { label == text } else { label.contains(&text) };
    let mut named = candidates.into_iter().zip(&labels).filter(|(_, label)| is_named(label.to_lowercase()));
    let problem = match (named.next(), named.next(), wanted) {
        (Some((candidate, _)), None, _) => return Ok(candidate),
        _ if labels.is_empty() => return Err(AdminError::BadRequest(format!("the rule has no {noun} that counts"))),
        (None, _, Some(wanted)) => format!("no {noun} has `{wanted}` in its label; "),
        _ => String::new(),
    };
    Err(AdminError::BadRequest(format!("{problem}name one {noun} with `limit`: {}", labels.join("; "))))
}
