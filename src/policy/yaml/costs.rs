//! `cost`: a number, an attribute or a price table.

use super::{
    attributes, conditions,
    node::{Fields, Node},
    quantities::{self, Unit},
};
use crate::{
    policy::{CostSource, Prices, Problem},
    request::{Kind, Schema},
};

pub fn read(node: &Node, unit: Unit, schema: &Schema) -> Result<CostSource, Problem> {
    if !node.is_map() {
        return quantities::amount(node, unit).map(CostSource::Constant);
    }
    let fields = node.fields("a cost", &["from", "by", "prices", "default"])?;
    let Some(from) = fields.get("from") else {
        return read_prices(&fields, unit, schema).map(|prices| CostSource::Prices(prices.into()));
    };
    match ["by", "prices", "default"].iter().find_map(|key| fields.entry(key)) {
        Some((key, _)) => {
            Err(key.problem("a cost is `from` an attribute or has a price table, not both", "remove one"))
        }
        None => attributes::reference(from, schema).map(CostSource::Attribute),
    }
}

fn read_prices(fields: &Fields<'_>, unit: Unit, schema: &Schema) -> Result<Prices, Problem> {
    const FORMS: &str = "write `{ from: ATTRIBUTE }`, or `{ by: ATTRIBUTE, prices: { VALUE: PRICE }, default: PRICE }`";
    let by = attributes::reference(fields.require("by", FORMS)?, schema)?;
    let default = fields.read("default", |node| quantities::amount(node, unit))?;
    let mut prices = Prices { by, exact: foldhash::HashMap::default(), patterns: Vec::new(), default };

    let kind = schema[by].kind;
    for (value, price) in fields.require("prices", FORMS)?.entries("a map of values to prices")? {
        let price = quantities::amount(price, unit)?;
        if kind == Kind::Address || value.text("a value")?.contains('*') {
            prices.patterns.push((conditions::patterns([value], kind)?, price));
        } else if prices.exact.insert(conditions::spelling(value, kind)?.into(), price).is_some() {
            return Err(value.problem("this value already has a price, in another spelling", "remove one"));
        }
    }
    Ok(prices)
}
