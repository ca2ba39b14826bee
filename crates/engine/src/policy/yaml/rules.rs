//! Reads a policy's `rules`: their names, conditions, keys and `replaces` lists.

use foldhash::{HashMap, HashSet};

use super::{
    Diagnostics, PolicyParseContext, attributes, conditions, limits,
    node::{YamlFields, YamlNode, suggest_spelling},
    options, refusal_body,
};
use crate::{
    policy::{Condition, Diagnostic, IfKeyMissing, Rule, rule::RuleKey},
    request::AttributeSchema,
};

const MAX_RULES: usize = 100_000;

const RULE_YAML_KEYS: &[&str] = &["name", "when", "unless", "key", "if_missing", "replaces", "limits"];

/// Maps each rule name to the index of the first rule with that name, and to the YAML node of the name.
type RulesByName<'n> = HashMap<&'n str, (usize, &'n YamlNode)>;

pub fn read_rules(
    nodes: &[YamlNode],
    context: &PolicyParseContext<'_>,
    diagnostics: &mut Diagnostics,
) -> Result<Vec<Rule>, Diagnostic> {
    if let Some(excess) = nodes.get(MAX_RULES) {
        return Err(excess.error("more than 100,000 rules", "split the policy by domain"));
    }
    let known_keys: Vec<_> = RULE_YAML_KEYS.iter().copied().chain(options::limit_option_names()).collect();
    let mut names = RulesByName::default();
    let mut entries = Vec::new();
    for (index, node) in nodes.iter().enumerate() {
        let fields = read_rule_fields(node, &known_keys);
        entries.extend(
            diagnostics.record(fields.and_then(|fields| Ok((register_rule_name(&fields, index, &mut names)?, fields)))),
        );
        if diagnostics.has_reached_error_limit() {
            break;
        }
    }
    // A rule's `replaces` list names other rules, so it is resolved only if every rule's name was read without error.
    let names = (entries.len() == nodes.len()).then_some(&names);

    let mut rules = Vec::with_capacity(nodes.len());
    for (name, fields) in &entries {
        if diagnostics.has_reached_error_limit() {
            break;
        }
        let rule = read_rule(name, fields, names, context, diagnostics);
        rules.extend(diagnostics.record(rule));
    }
    if rules.len() == nodes.len()
        && let Some(index) = find_rule_replacement_cycle(&rules)
    {
        let message = format!("the rule `{}` replaces itself, directly or through others", rules[index].name);
        let replaces = entries[index].1.get("replaces").unwrap_or(&nodes[index]);
        return Err(replaces.error(message, "let only the more specific rule replace the other"));
    }
    Ok(rules)
}

/// Reads a rule's fields. A key that belongs on a limit gets a specific error instead of "unknown key".
fn read_rule_fields<'n>(node: &'n YamlNode, known: &[&'static str]) -> Result<YamlFields<'n>, Diagnostic> {
    for (key, _) in node.entries("a rule")? {
        let word = key.trimmed_text("a key")?;
        if limits::limit_only_yaml_keys().any(|own| own == word) {
            let help = "move it into an entry of `limits`, such as `- { rate: 10/s, burst: 20 }`";
            return Err(key.error(format!("`{word}` belongs to a limit, not to a rule"), help));
        }
    }
    node.fields("a rule", known)
}

fn register_rule_name<'n>(
    fields: &YamlFields<'n>,
    index: usize,
    names: &mut RulesByName<'n>,
) -> Result<&'n str, Diagnostic> {
    let node = fields.require("name", "add one, such as `name: api`")?;
    let name = node.read_name("a rule's name")?;
    match *names.entry(name).or_insert((index, node)) {
        (first, _) if first == index => Ok(name),
        (_, first) => Err(node.error(
            format!("duplicate rule name `{name}`, first used on line {}", first.at.line),
            "rename one of them, or put their limits in one rule",
        )),
    }
}

fn read_rule(
    name: &str,
    fields: &YamlFields<'_>,
    names: Option<&RulesByName<'_>>,
    context: &PolicyParseContext<'_>,
    diagnostics: &mut Diagnostics,
) -> Result<Rule, Diagnostic> {
    let schema = context.schema;
    let mut condition = |key| -> Option<Condition> {
        let condition = fields.read(key, |node| read_condition(node, context, diagnostics));
        diagnostics.record(condition).flatten()
    };
    let (when, unless) = (condition("when"), condition("unless").unwrap_or_default());
    let key = diagnostics.record(read_rule_key(fields.list("key"), schema)).unwrap_or_default();
    let choices = [("skip", IfKeyMissing::Skip), ("refuse", IfKeyMissing::Refuse)];
    let if_missing = fields.read("if_missing", |node| node.read_choice(&choices))?.unwrap_or_default();
    let replaces = match names {
        Some(names) => {
            fields.list("replaces").iter().map(|node| find_rule_index(node, names)).collect::<Result<_, _>>()?
        }
        None => Vec::new(),
    };

    let limits::ParsedRuleLimits { limits, bandwidth, all_in_shadow_mode: shadow } =
        limits::read_rule_limits(fields, name, context, diagnostics);
    let rule = Rule {
        name: name.into(),
        when,
        unless,
        key,
        if_key_missing: if_missing,
        replaced_rules: replaces,
        limits: limits.into_iter().collect(),
        bandwidth,
        is_shadow_mode: shadow,
    };
    check_ineffective_settings(&rule, fields, diagnostics)?;
    check_price_patterns(fields, schema, diagnostics);
    refusal_body::message_warnings(fields).for_each(|warning| diagnostics.add(warning));
    Ok(rule)
}

/// Checks the pattern syntax of the values listed in price tables, both on the rule and on its limits.
fn check_price_patterns(fields: &YamlFields<'_>, schema: &AttributeSchema, diagnostics: &mut Diagnostics) {
    fn find_map_value<'n>(map: &'n YamlNode, name: &str) -> Option<&'n YamlNode> {
        let is_named = |key: &YamlNode| key.trimmed_text("a key").is_ok_and(|word| word.eq_ignore_ascii_case(name));
        map.entries("a map").ok()?.iter().find(|(key, _)| is_named(key)).map(|(_, value)| value)
    }
    let limit_costs = fields.list("limits").iter().filter_map(|limit| find_map_value(limit, "cost"));
    for cost in fields.get("cost").into_iter().chain(limit_costs) {
        if let Some(Ok(by)) = find_map_value(cost, "by").map(|by| attributes::read_attribute_reference(by, schema))
            && let Some(Ok(prices)) = find_map_value(cost, "prices").map(|prices| prices.entries("a map"))
        {
            conditions::check_pattern_syntax(prices.iter().map(|(value, _)| value), schema[by].kind, diagnostics);
        }
    }
}

/// Fails if the rule does nothing, and warns if its `if_missing` or `replaces` has no effect.
fn check_ineffective_settings(
    rule: &Rule,
    fields: &YamlFields<'_>,
    diagnostics: &mut Diagnostics,
) -> Result<(), Diagnostic> {
    let has = |key| !fields.list(key).is_empty();
    if !has("limits") && !has("replaces") && rule.if_key_missing == IfKeyMissing::Skip {
        let message = format!("the rule `{}` has no limits", rule.name);
        return Err(fields.require("name", "")?.error(message, "add `limits`, such as `[{ fixed: 100/minute }]`"));
    }
    if let Some((key, _)) = fields.entry("if_missing")
        && !has("key")
        && !rule.limits.iter().any(|limit| limit.cost_attribute().is_some())
    {
        diagnostics.add(key.error("`if_missing` has no effect on a rule without a `key`", "add one").into_warning());
    }
    if let Some((key, _)) = fields.entry("replaces")
        && rule.is_shadow_mode
    {
        let diagnostic = key.error("a shadow rule replaces nothing", "the other rules apply until `shadow` is removed");
        diagnostics.add(diagnostic.into_warning());
    }
    Ok(())
}

fn read_condition(
    node: &YamlNode,
    context: &PolicyParseContext<'_>,
    diagnostics: &mut Diagnostics,
) -> Result<Condition, Diagnostic> {
    if node.items().is_empty() {
        return Err(
            node.error("this condition is empty", "name an attribute, such as `{ path: /api/* }`, or remove it")
        );
    }
    conditions::read_condition_alternatives(node, context.schema, context.lists, diagnostics)
}

fn read_rule_key(nodes: &[YamlNode], schema: &AttributeSchema) -> Result<RuleKey, Diagnostic> {
    let mut seen = HashSet::default();
    let mut parts = RuleKey::new();
    for node in nodes {
        for part in node.trimmed_text("an attribute")?.split(',') {
            let choice = |name| match attributes::resolve_attribute_name(node, name, schema)? {
                id if seen.insert(id) => Ok(id),
                id => Err(node.error(format!("`{}` stands twice in this key", schema[id].name), "remove one")),
            };
            parts.push(part.split('|').map(choice).collect::<Result<_, _>>()?);
        }
    }
    // The key's parts are sorted, so that reordering them in the policy does not change the counters' names.
    parts.sort_by_key(|choices| choices.first().map(|&id| &schema[id].name));
    Ok(parts)
}

fn find_rule_index(node: &YamlNode, names: &RulesByName<'_>) -> Result<usize, Diagnostic> {
    let name = node.trimmed_text("a rule's name")?;
    names.get(name).map(|&(index, _)| index).ok_or_else(|| {
        let help = suggest_spelling(name, names.keys().copied()).unwrap_or_else(|| "name a rule of this file".into());
        node.error(format!("there is no rule `{name}` to replace"), help)
    })
}

/// Returns the index of a rule on a cycle of `replaces`. A cycle is an error, because all its rules would be skipped.
fn find_rule_replacement_cycle(rules: &[Rule]) -> Option<usize> {
    #[derive(Clone, Copy, PartialEq)]
    enum CycleSearchState {
        Unvisited,
        InProgress,
        Done,
    }
    let mut visits = vec![CycleSearchState::Unvisited; rules.len()];
    for start in 0..rules.len() {
        let mut path = vec![(start, rules[start].replaced_rules.iter())];
        while let Some((current, replaced)) = path.last_mut() {
            visits[*current] = CycleSearchState::InProgress;
            match replaced.find(|&&next| visits[next] != CycleSearchState::Done) {
                Some(&next) if visits[next] == CycleSearchState::InProgress => return Some(next),
                Some(&next) => path.push((next, rules[next].replaced_rules.iter())),
                None => {
                    visits[*current] = CycleSearchState::Done;
                    path.pop();
                }
            }
        }
    }
    None
}
