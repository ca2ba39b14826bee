//! Reads a policy's `llm` section, and the costs that count or price tokens.

use super::{
    Diagnostics, conditions,
    node::{YamlFields, YamlNode},
    quantities, tables,
};
use crate::{
    limit::MAX_LIMIT_COUNT,
    llm::{Api, Endpoint, PerTokenKind, TokenKind},
    policy::{AmountUnit, CountedTokens, Diagnostic, TokenCost},
    request::{AttributeId, AttributeKind, AttributeSchema, AttributeSource, LlmConfig, RESERVATION_ATTRIBUTES},
};

/// Adds the `llm` section to the schema. A broken section still counts as present, so that it causes no further errors.
pub fn read_llm_section(node: &YamlNode, schema: &mut AttributeSchema, diagnostics: &mut Diagnostics) {
    let mut config = LlmConfig::default();
    let result = read_config(node, &mut config, diagnostics);
    diagnostics.record(result);
    schema.llm = Some(config);
    for (name, kind) in RESERVATION_ATTRIBUTES {
        schema.provide(name, AttributeKind::Text, AttributeSource::Reservation(kind));
    }
}

fn read_config(node: &YamlNode, config: &mut LlmConfig, diagnostics: &mut Diagnostics) -> Result<(), Diagnostic> {
    let fields = node.fields("`llm`", &["path", "default_max_tokens", "hidden_input_tokens", "reasoning_models"])?;
    if let Some(paths) = fields.read("path", conditions::pattern_nodes)? {
        conditions::check_pattern_syntax(paths, AttributeKind::Path, diagnostics);
        paths.iter().filter_map(warn_about_bare_prefix).for_each(|warning| diagnostics.add(warning));
        config.paths = Some(conditions::read_text_patterns(paths, AttributeKind::Path)?);
    }
    if let Some(tokens) = fields.read("default_max_tokens", read_token_count)? {
        config.default_max_tokens = tokens;
    }
    if let Some(tokens) = fields.get("hidden_input_tokens") {
        config.hidden_input_tokens = quantities::read_count_within(tokens, 0..=MAX_LIMIT_COUNT)?;
    }
    if let Some(models) = fields.get("reasoning_models") {
        config.reasoning_models = conditions::read_text_patterns(models.items(), AttributeKind::Text)?;
    }
    Ok(())
}

/// A base URL's path, such as `/v1`, would match no call, and so count nothing.
fn warn_about_bare_prefix(node: &YamlNode) -> Option<Diagnostic> {
    let path = node.trimmed_text("a path").ok()?.trim_end_matches('/');
    let is_endpoint = Endpoint::of_path(path.to_ascii_lowercase().as_bytes(), false) != Endpoint::Counted(Api::Other);
    let warning =
        || node.error("this matches only itself, and no path below it", format!("write `{path}/*`")).into_warning();
    (!is_endpoint && !path.contains(['*', '{'])).then(warning)
}

/// Reads the value of `tokens` in a cost.
pub fn read_counted_tokens(node: &YamlNode, unit: AmountUnit) -> Result<TokenCost, Diagnostic> {
    if unit == AmountUnit::Money {
        let help = "price them, as in `{ by: model, per: 1M, prices: { MODEL: { input: 3, output: 15 } } }`";
        return Err(node.error("this limit counts money, and not tokens", help));
    }
    node.read_choice(&CountedTokens::ALL.map(|counted| (counted.name(), counted))).map(TokenCost::Count)
}

/// Reads a cost whose `prices` are for tokens.
pub fn read_token_prices(
    cost: &YamlFields<'_>,
    by: AttributeId,
    prices: &YamlNode,
    unit: AmountUnit,
    schema: &AttributeSchema,
) -> Result<TokenCost, Diagnostic> {
    let per = read_token_count(cost.require("per", "say how many tokens a price is for, such as `per: 1M`")?)?;
    let prices = tables::read_table(by, prices, cost.get("default"), schema, |row| read_prices_of_model(row, unit))?;
    Ok(TokenCost::Priced { per, prices })
}

/// A kind of token with no price of its own costs as much as input, so that none is free by omission.
fn read_prices_of_model(node: &YamlNode, unit: AmountUnit) -> Result<PerTokenKind, Diagnostic> {
    let read_price = |node: &YamlNode| quantities::read_amount(node, unit);
    if !node.is_map() {
        return Ok(PerTokenKind([read_price(node)?; _]));
    }
    let fields = node.fields("a model's prices", &TokenKind::ALL.map(TokenKind::name))?;
    let mut prices = PerTokenKind([read_price(fields.require("input", "write `{ input: 3, output: 15 }`")?)?; _]);
    for kind in TokenKind::ALL {
        prices[kind] = fields.read(kind.name(), read_price)?.unwrap_or(prices[kind]);
    }
    Ok(prices)
}

fn read_token_count(node: &YamlNode) -> Result<u64, Diagnostic> {
    quantities::read_count_within(node, 1..=MAX_LIMIT_COUNT)
}
