//! Turns a model call's tokens into a limit's cost.

use super::{InvalidRequestReason, PlanRow, PlanTable};
use crate::{
    limit::{MAX_LIMIT_COUNT, PlanId},
    llm::{PerTokenKind, TokenKind},
    request::{AttributeId, RequestAttributes},
};

#[derive(Debug)]
pub enum TokenCost {
    Count(CountedTokens),
    /// Each price is for `per` tokens.
    Priced {
        per: u64,
        prices: PlanTable<PerTokenKind>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CountedTokens {
    Total,
    Input,
    Output,
}

impl CountedTokens {
    pub const ALL: [Self; 3] = [Self::Total, Self::Input, Self::Output];

    pub fn name(self) -> &'static str {
        match self {
            Self::Total => "total",
            Self::Input => "input",
            Self::Output => "output",
        }
    }

    fn weights(self) -> PerTokenKind {
        let counts = |kind| self == Self::Total || (self == Self::Output) == (kind == TokenKind::Output);
        PerTokenKind(TokenKind::ALL.map(|kind| counts(kind).into()))
    }
}

impl TokenCost {
    /// Returns the attribute that selects the prices, if there are any.
    pub fn price_attribute(&self) -> Option<AttributeId> {
        self.prices().map(PlanTable::attribute)
    }

    /// Returns the row of prices for a request. Its ticket records the row, since settlement has no request.
    pub fn price_row_for(&self, attributes: &RequestAttributes<'_>) -> Result<PlanId, InvalidRequestReason> {
        self.prices().map_or(Ok(PlanId::DEFAULT), |prices| Ok(prices.row_for(attributes)?.id))
    }

    /// Returns the model or pattern of a row, as the policy writes it.
    pub fn model_name(&self, row: PlanId) -> Option<&str> {
        self.prices()?.row(row)?.name.as_deref()
    }

    /// Returns the cost rounded up, or `None` if a reload has removed the row that it depends on.
    pub fn of(&self, tokens: PerTokenKind, row: PlanId) -> Option<u64> {
        let (prices, per) = match self {
            _ if tokens == PerTokenKind::default() => return Some(0),
            Self::Count(counted) => (counted.weights(), 1),
            Self::Priced { per, prices } => (prices.row(row).map(|PlanRow { numbers, .. }| *numbers)?, *per),
        };
        let costs = TokenKind::ALL.map(|kind| u128::from(tokens[kind]) * u128::from(prices[kind]));
        let cost = u64::try_from(costs.iter().sum::<u128>().div_ceil(per.into())).unwrap_or(u64::MAX);
        Some(cost.min(MAX_LIMIT_COUNT))
    }

    fn prices(&self) -> Option<&PlanTable<PerTokenKind>> {
        if let Self::Priced { prices, .. } = self { Some(prices) } else { None }
    }
}
