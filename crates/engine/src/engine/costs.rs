//! Computes how much a request costs each limit.

use smallvec::SmallVec;

use super::key_names::StoreKeyNamer;
use crate::{
    limit::{MAX_LIMIT_COUNT, Money},
    policy::{AmountUnit, CostSource, IfKeyMissing, InvalidRequestReason, Limit, Policy, Rule},
    request::{AttributeError, AttributeId, Cost, NormalizedValue, RequestAttributes},
};

/// Returns the request's cost for a limit, or `None` if the limit has nothing to count. `caller_cost` is the cost that
/// the request itself states.
pub fn cost_for_limit(
    policy: &Policy,
    rule: &Rule,
    limit: &Limit,
    caller_cost: Cost,
    attributes: &RequestAttributes<'_>,
    namer: StoreKeyNamer<'_>,
) -> Result<Option<Cost>, InvalidRequestReason> {
    let to_limit_units = |amount: u64| match limit.unit {
        _ if amount > MAX_LIMIT_COUNT => Err(InvalidRequestReason::InvalidCost),
        // A cost that exceeds every possible budget is capped at a value that still exceeds them all.
        AmountUnit::Money => Ok(amount.saturating_mul(Money::MICROS_PER_UNIT).min(MAX_LIMIT_COUNT + 1)),
        AmountUnit::Count | AmountUnit::Bytes => Ok(amount),
    };
    let amount = match &limit.cost {
        CostSource::Caller => to_limit_units(caller_cost.amount)?,
        // A negative cost cannot free a concurrency slot. Only the request's reported outcome or a timeout does.
        _ if caller_cost.is_refund && limit.limits_concurrency() => return Ok(None),
        CostSource::Constant(amount) | CostSource::Reported { estimate: amount, .. } => *amount,
        CostSource::Attribute(id) => {
            to_limit_units(max_cost_across_interpretations(rule, *id, attributes, |value| match value {
                Some(NormalizedValue::Text(digits)) => Ok(Cost::parse(digits).amount),
                Some(NormalizedValue::Address(_)) => Ok(Cost::UNREADABLE.amount),
                None => Ok(caller_cost.amount),
            })?)?
        }
        CostSource::Prices(prices) => max_cost_across_interpretations(rule, prices.attribute, attributes, |value| {
            value
                .map_or(prices.default, |value| prices.number_for(value))
                .ok_or(InvalidRequestReason::Unlisted(prices.attribute))
        })?,
        CostSource::Provider(_) => match (attributes.provider_price(), &policy.otp) {
            (Some(price), _) => price,
            (None, Some(codes)) if let Some(price) = codes.listed_price(attributes)? => price,
            _ => to_limit_units(caller_cost.amount)?,
        },
        CostSource::Tokens(_) if caller_cost.is_refund => return Ok(None),
        CostSource::Tokens(cost) => {
            let Some(call) = attributes.model_call().map_err(InvalidRequestReason::ModelCall)? else { return Ok(None) };
            cost.of(call.reserved, cost.price_row_for(attributes)?).ok_or(InvalidRequestReason::InvalidCost)?
        }
        CostSource::DistinctValue(id) => match distinct_value_fingerprint(rule, *id, attributes, namer)? {
            Some(fingerprint) if !caller_cost.is_refund => fingerprint,
            _ => return Ok(None),
        },
    };
    Ok(Some(Cost { amount, ..caller_cost }))
}

/// Returns the highest cost among the ways a backend might parse the URL path, counting only those the rule matches.
fn max_cost_across_interpretations(
    rule: &Rule,
    id: AttributeId,
    attributes: &RequestAttributes<'_>,
    cost_of: impl Fn(Option<&NormalizedValue<'_>>) -> Result<u64, InvalidRequestReason>,
) -> Result<u64, InvalidRequestReason> {
    values_per_interpretation(rule, id, attributes)?.try_fold(0, |highest, value| Ok(cost_of(value?)?.max(highest)))
}

/// Returns one hash of the attribute's values under every parsing of the URL path that the rule matches. A `distinct`
/// limit therefore counts the request as new unless it has seen the same set of values.
fn distinct_value_fingerprint(
    rule: &Rule,
    id: AttributeId,
    attributes: &RequestAttributes<'_>,
    namer: StoreKeyNamer<'_>,
) -> Result<Option<u64>, InvalidRequestReason> {
    let values = values_per_interpretation(rule, id, attributes)?.filter_map(Result::transpose);
    let mut fingerprints = values
        .map(|value| Ok(namer.fingerprint(id, value?)))
        .collect::<Result<SmallVec<[_; 1]>, InvalidRequestReason>>()?;
    fingerprints.sort_unstable();
    fingerprints.dedup();
    let combine =
        |combined: u64, next: u64| namer.hasher.fingerprint([combined, next].map(u64::to_be_bytes).as_flattened());
    Ok(fingerprints.into_iter().reduce(combine))
}

/// Yields the attribute's value, if any, for each way of parsing the URL path that the rule matches. Several values
/// under one parsing are an error.
fn values_per_interpretation<'v, 'a>(
    rule: &'v Rule,
    id: AttributeId,
    attributes: &'v RequestAttributes<'a>,
) -> Result<impl Iterator<Item = Result<Option<&'v NormalizedValue<'a>>, InvalidRequestReason>>, InvalidRequestReason> {
    let values = attributes.get(id)?;
    Ok(rule.matching_path_interpretations(attributes).map(move |interpretation| {
        let mut values = values.iter().filter(|value| value.occurs_in_path_interpretation(interpretation));
        match (values.next(), values.next()) {
            (None, _) if rule.if_key_missing == IfKeyMissing::Refuse => Err(InvalidRequestReason::MissingAttribute(id)),
            (value, None) => Ok(value.map(|value| &value.normalized)),
            _ => Err(AttributeError::Ambiguous(id).into()),
        }
    }))
}
