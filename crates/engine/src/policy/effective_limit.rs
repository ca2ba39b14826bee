//! Resolves the numbers that a limit has for one request: an operator's override, or else those of the request's plan.
//!
//! A [`Limit`]'s numbers are private to the policy module. All other code reads them from an [`EffectiveLimit`], so
//! what is decided here reaches the planner, the headers, the admin API and settlement alike.

use std::borrow::Cow;

use super::{InvalidRequestReason, Limit, LimitNumbers, LimitOverrides, PlanRow};
use crate::{
    limit::{Algorithm, Period, PlanId, RenewalDay, UNLIMITED},
    request::{AttributeError, AttributeValue, NormalizedValue, RequestAttributes},
    store::Key,
};

#[derive(Clone, Copy, Debug)]
pub struct EffectiveLimit<'p> {
    limit: &'p Limit,
    row: Option<&'p PlanRow<LimitNumbers>>,
    renewal_day: Option<RenewalDay>,
    overridden_amount: Option<u64>,
    /// This is false for a budget's ceiling, which applies to all keys.
    is_override_for_one_key: bool,
}

impl<'p> EffectiveLimit<'p> {
    /// Returns the numbers of one counter under a plan. A plan that the policy no longer lists gets the default's.
    pub fn resolve(limit: &'p Limit, plan: PlanId, key: &Key, overrides: &LimitOverrides) -> Self {
        Self::without_overrides(limit).with_plan(plan).with_override_for(key, overrides)
    }

    /// Returns the numbers that the policy file gives a request, by its plan and its renewal day.
    pub fn for_request(limit: &'p Limit, attributes: &RequestAttributes<'_>) -> Result<Self, InvalidRequestReason> {
        let row = limit.plans.as_ref().map(|plans| plans.row_for(attributes)).transpose()?;
        Ok(Self { row, renewal_day: requested_renewal_day(limit, attributes)?, ..Self::without_overrides(limit) })
    }

    /// Returns the default plan's numbers in the policy file, for reports about the policy rather than about a request.
    pub fn without_overrides(limit: &'p Limit) -> Self {
        Self { limit, row: None, renewal_day: None, overridden_amount: None, is_override_for_one_key: false }
    }

    /// Returns the numbers of each plan in the policy file.
    pub fn of_each_plan(limit: &'p Limit) -> impl Iterator<Item = Self> {
        let rows = limit.plans.iter().flat_map(|plans| &plans.rows).map(Some);
        let rows = rows.chain(limit.plans.is_none().then_some(None));
        rows.map(|row| Self { row, ..Self::without_overrides(limit) })
    }

    pub fn with_plan(self, plan: PlanId) -> Self {
        Self { row: self.limit.plans.as_ref().and_then(|plans| plans.row(plan)), ..self }
    }

    pub fn with_override_for(self, key: &Key, overrides: &LimitOverrides) -> Self {
        let overridden_amount = overrides.amount_for(self.limit, key);
        let is_override_for_one_key =
            overridden_amount.is_some() && overridden_amount != overrides.budget_ceiling(self.limit);
        Self { overridden_amount, is_override_for_one_key, ..self }
    }

    pub fn with_override_of(self, other: Self) -> Self {
        Self { row: self.row, renewal_day: self.renewal_day, ..other }
    }

    /// Returns the N of `N/PERIOD`, of `concurrent: N` or of `balance: N`.
    pub fn amount(self) -> u64 {
        self.overridden_amount.unwrap_or_else(|| self.amount_in_policy())
    }

    /// Returns the amount that the plan has without an override.
    pub fn amount_in_policy(self) -> u64 {
        self.numbers().algorithm.amount()
    }

    pub fn period(self) -> Option<Period> {
        self.limit.period
    }

    pub fn plan(self) -> PlanId {
        self.row.map_or(PlanId::DEFAULT, |row| row.id)
    }

    /// Returns the row of the limit's table that applies, or `None` for the default and for a limit without a table.
    pub fn plan_name(self) -> Option<&'p str> {
        self.row?.name.as_deref()
    }

    pub fn algorithm(self) -> Cow<'p, Algorithm> {
        let in_policy = &self.numbers().algorithm;
        match (self.overridden_amount, self.renewal_day) {
            (None, None) => Cow::Borrowed(in_policy),
            (None, day) => Cow::Owned(in_policy.clone().with_renewal_day(day)),
            (Some(amount), day) => Cow::Owned(in_policy.clone().with_amount(amount).with_renewal_day(day)),
        }
    }

    /// Returns the limit's label with these numbers, as in `fixed 5000/month`.
    pub fn label(self) -> Cow<'p, str> {
        let label = self.numbers().label.as_str();
        self.overridden_amount.map_or(label.into(), |amount| {
            LimitNumbers::replace_amount_in_label(label, &self.limit.unit.format_limit(amount)).into()
        })
    }

    /// Works like [`Limit::describe`], with these numbers and where they come from.
    pub fn describe(self) -> String {
        let source = match (self.overridden_amount, self.plan_name()) {
            (Some(_), _) => " (override)".into(),
            (None, Some(plan)) => format!(" ({plan})"),
            (None, None) if !self.limit.has_default_plan() => " (plan unknown)".into(),
            (None, None) if self.limit.plans.is_some() => " (default)".into(),
            (None, None) => String::new(),
        };
        self.limit.describe_with_label(&format!("{}{source}", self.label()))
    }

    pub fn is_unlimited(self) -> bool {
        self.amount() == UNLIMITED
    }

    /// Returns whether a plan or an override sets this key apart from those that have the limit's default.
    pub fn has_own_numbers(self) -> bool {
        self.is_override_for_one_key || self.plan() != PlanId::DEFAULT
    }

    pub fn is_overridden(self) -> bool {
        self.overridden_amount.is_some()
    }

    /// Returns whether an override has set the amount below the one in the policy file.
    pub fn is_lowered(self) -> bool {
        self.overridden_amount.is_some_and(|amount| amount < self.amount_in_policy())
    }

    fn numbers(self) -> &'p LimitNumbers {
        self.row.map_or(&self.limit.numbers, |row| &row.numbers)
    }
}

fn requested_renewal_day(
    limit: &Limit,
    attributes: &RequestAttributes<'_>,
) -> Result<Option<RenewalDay>, InvalidRequestReason> {
    let Some((id, cycle)) =
        limit.renewal_day_attribute.and_then(|id| Some((id, limit.numbers.algorithm.billing_cycle()?)))
    else {
        return Ok(None);
    };
    match attributes.get(id)? {
        [] => Ok(None),
        [AttributeValue { normalized: NormalizedValue::Text(text), .. }] => {
            cycle.parse_renewal_day(text).map(Some).ok_or(InvalidRequestReason::UnreadableDay(id))
        }
        [_] => Err(InvalidRequestReason::UnreadableDay(id)),
        _ => Err(AttributeError::Ambiguous(id).into()),
    }
}
