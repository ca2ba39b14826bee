//! Reads a limit's `cost`, which is a number, an attribute, a price table, the provider's price, tokens or a reported
//! usage.

use super::{
    PolicyParseContext, attributes, llm,
    node::{YamlFields, YamlNode},
    quantities, tables,
};
use crate::{
    limit::Money,
    policy::{AmountUnit, CostSource, Diagnostic, ValueTable},
    request::AttributeSchema,
};

/// A `cost` map may use the keys of only one of these groups.
const KEYS_BY_COST_FORM: [&[&str]; 4] =
    [&["from"], &["tokens"], &["reported", "estimate"], &["by", "prices", "default", "per"]];
const COST_SYNTAX_HELP: &str = "write `{ from: ATTRIBUTE }`, `{ tokens: total }`, `{ reported: NAME, estimate: N }` or `{ by: ATTRIBUTE, prices: { VALUE: PRICE }, default: PRICE }`";

/// Reads a cost and returns it with its unit. The unit is `unit`, unless the cost is a reported number of bytes.
pub fn read_cost_source(
    node: &YamlNode,
    unit: AmountUnit,
    context: &PolicyParseContext<'_>,
) -> Result<(CostSource, AmountUnit), Diagnostic> {
    let schema = context.schema;
    if node.read_choice(&[("provider", ())]).is_ok() {
        return match context.provider_prices {
            Some(prices) if unit == AmountUnit::Money => Ok((CostSource::Provider(prices), unit)),
            Some(_) => Err(node.error("only a `budget` counts money", "move this `cost` to the budget")),
            None => Err(node.error("no provider has prices", "give each provider `prices`, such as `{ US: 0.008 }`")),
        };
    }
    if node.read_choice(&[("tokens", ())]).is_ok() {
        return Err(node.error("this does not say which tokens count", "write `{ tokens: total }`"));
    }
    if !node.is_map() {
        return Ok((CostSource::Constant(quantities::read_amount(node, unit)?), unit));
    }
    let fields = node.fields("a cost", &KEYS_BY_COST_FORM.concat())?;
    let mut forms = KEYS_BY_COST_FORM.iter().filter_map(|keys| keys.iter().find_map(|key| fields.entry(key)));
    if let Some((key, _)) = forms.nth(1) {
        return Err(key.error("this cost mixes two forms", COST_SYNTAX_HELP));
    }
    let cost = if let Some(from) = fields.get("from") {
        CostSource::Attribute(attributes::read_attribute_reference(from, schema)?)
    } else if let Some(tokens) = fields.get("tokens") {
        CostSource::Tokens(llm::read_counted_tokens(tokens, unit)?.into())
    } else if fields.get("reported").or(fields.get("estimate")).is_some() {
        return read_reported_cost(&fields, unit);
    } else {
        read_prices(&fields, unit, schema)?
    };
    if matches!(cost, CostSource::Tokens(_)) && schema.llm.is_none() {
        return Err(node.error("tokens need an `llm` section", "add `llm: { path: /v1/* }` to the policy"));
    }
    Ok((cost, unit))
}

fn read_reported_cost(fields: &YamlFields<'_>, unit: AmountUnit) -> Result<(CostSource, AmountUnit), Diagnostic> {
    let name = fields
        .require("reported", COST_SYNTAX_HELP)?
        .read_name("a usage's name")?
        .to_ascii_lowercase()
        .replace('-', "_");
    let (unit, default_estimate) = match unit {
        AmountUnit::Money => (unit, Money::MICROS_PER_UNIT),
        _ if name.starts_with("bytes") => (AmountUnit::Bytes, 1),
        _ => (unit, 1),
    };
    let estimate = fields.read("estimate", |node| quantities::read_amount(node, unit))?.unwrap_or(default_estimate);
    Ok((CostSource::Reported { name: name.into(), estimate }, unit))
}

fn read_prices(fields: &YamlFields<'_>, unit: AmountUnit, schema: &AttributeSchema) -> Result<CostSource, Diagnostic> {
    let by = attributes::read_attribute_reference(fields.require("by", COST_SYNTAX_HELP)?, schema)?;
    let table = fields.require("prices", COST_SYNTAX_HELP)?;
    let entries = table.entries("a map of values to prices")?;
    if fields.get("per").is_some() || entries.iter().any(|(_, price)| price.is_map()) {
        return Ok(CostSource::Tokens(llm::read_token_prices(fields, by, table, unit, schema)?.into()));
    }
    let default = fields.read("default", |node| quantities::read_amount(node, unit))?;
    let prices = entries.iter().map(|(value, price)| Ok((value, quantities::read_amount(price, unit)?)));
    let prices: Vec<_> = prices.collect::<Result<_, Diagnostic>>()?;
    Ok(CostSource::Prices(ValueTable { default, ..tables::build_value_table(by, prices, schema)? }.into()))
}
