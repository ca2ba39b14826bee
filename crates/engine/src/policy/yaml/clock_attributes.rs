//! Provides `time` and `weekday` to a policy that tests them, so that other policies pay nothing for them.

use super::node::{YamlFields, YamlNode, find_value};
use crate::{
    policy::Diagnostic,
    request::{AttributeKind, AttributeSchema, AttributeSource, WEEKDAYS, parse_weekday},
};

const CLOCK_ATTRIBUTES: [(&str, AttributeKind); 2] =
    [("time", AttributeKind::TimeOfDay), ("weekday", AttributeKind::Weekday)];

/// An attribute that the policy has declared under one of the names keeps its meaning.
pub fn provide_if_tested(policy: &YamlFields<'_>, schema: &mut AttributeSchema) {
    let of_rules = policy.list("rules").iter().flat_map(|rule| [find_value(rule, "when"), find_value(rule, "unless")]);
    let conditions = of_rules.flatten().chain(policy.get("block")).chain(policy.get("allow"));
    let alternatives = conditions.flat_map(YamlNode::items);
    for (name, kind) in CLOCK_ATTRIBUTES {
        let is_declared = schema.iter().any(|(_, attribute)| attribute.name.eq_ignore_ascii_case(name));
        if !is_declared && alternatives.clone().any(|tests| find_value(tests, name).is_some()) {
            schema.provide(name, kind, AttributeSource::Clock);
        }
    }
}

/// Reads one day, or a range such as `mon-fri`, which may cross the end of the week.
pub fn read_weekdays(node: &YamlNode) -> Result<impl Iterator<Item = &'static str>, Diagnostic> {
    let text = node.trimmed_text("a day of the week")?;
    let day = |name: &str| {
        parse_weekday(name.as_bytes()).ok_or_else(|| {
            node.error(format!("`{}` is not a day of the week", name.trim()), "write it like `[sat, sun]` or `mon-fri`")
        })
    };
    let (first, last) = text.split_once(['-', '–']).unwrap_or((text, text));
    let (first, last) = (day(first)?, day(last)?);
    Ok(WEEKDAYS.into_iter().cycle().skip(first).take((last + WEEKDAYS.len() - first) % WEEKDAYS.len() + 1))
}
