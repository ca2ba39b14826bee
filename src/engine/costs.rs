//! What a request costs a limit.

use super::keys::Namer;
use crate::{
    limit::{MAX_COUNT, Money},
    policy::{CostSource, Flaw, IfMissing, Limit, Rule},
    request::{Attributes, Cost, Datum, Unusable},
};

/// `None` where the limit has nothing to count. `callers` is the cost that the request states.
pub fn cost(
    rule: &Rule,
    limit: &Limit,
    callers: Cost,
    attributes: &Attributes<'_>,
    namer: Namer<'_>,
) -> Result<Option<Cost>, Flaw> {
    let value_of = |id| match attributes.get(id)? {
        [] if rule.if_missing == IfMissing::Refuse => Err(Flaw::Missing(id)),
        [] => Ok(None),
        [value] => Ok(Some(&value.datum)),
        _ => Err(Unusable::Ambiguous(id).into()),
    };
    let whole = |amount: u64| match limit.budget {
        _ if amount > MAX_COUNT => Err(Flaw::Cost),
        // Past every budget, a cost need only stay so.
        Some(_) => Ok(amount.saturating_mul(Money::UNIT).min(MAX_COUNT + 1)),
        None => Ok(amount),
    };
    let amount = match &limit.cost {
        CostSource::Caller => whole(callers.amount)?,
        // Only its ticket frees a slot.
        _ if callers.negative && limit.algorithm.has_slots() => return Ok(None),
        CostSource::Constant(amount) | CostSource::Reported { estimate: amount, .. } => *amount,
        CostSource::Attribute(id) => whole(match value_of(*id)? {
            Some(Datum::Text(digits)) => Cost::parse(digits).amount,
            Some(Datum::Address(_)) => Cost::UNREADABLE.amount,
            None => callers.amount,
        })?,
        CostSource::Prices(prices) => {
            value_of(prices.by)?.map_or(prices.default, |value| prices.of(value)).ok_or(Flaw::Unpriced(prices.by))?
        }
        CostSource::DistinctValue(id) => match value_of(*id)? {
            Some(value) if !callers.negative => namer.fingerprint(value),
            _ => return Ok(None),
        },
    };
    Ok(Some(Cost { amount, ..callers }))
}
