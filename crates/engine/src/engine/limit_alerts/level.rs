//! Defines the levels at which a limit alerts, and says when a counter has reached one.

use std::fmt;

use crate::{
    limit::{Money, WaitTime},
    policy::Limit,
    store::CounterReading,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AlertLevel {
    Percent(u8),
    /// A balance has fallen to this many millionths.
    Left(u64),
    /// The limit is used up, or has refused a request because too little remains.
    Ceiling,
}

impl fmt::Display for AlertLevel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Percent(percent) => write!(f, "{percent}%"),
            Self::Left(amount) => write!(f, "{} left", Money(*amount)),
            Self::Ceiling => f.write_str("ceiling"),
        }
    }
}

impl AlertLevel {
    /// Returns the limit's levels, or none if it does not alert.
    pub(super) fn all_of(limit: &Limit) -> impl Iterator<Item = Self> {
        limit.alert_percentages.iter().flat_map(|percentages| {
            let amounts_left = limit.alert_amounts_left.iter().copied().map(Self::Left);
            percentages.iter().copied().map(Self::Percent).chain(amounts_left).chain([Self::Ceiling])
        })
    }

    /// Returns whether usage alone reaches the level. Nothing used reaches none, so a stranger with no credit is quiet.
    pub(super) fn is_reached_by(self, used: u64, ceiling: u64) -> bool {
        used > 0
            && match self {
                // An operator can stop all spending with a ceiling of zero, of which a percentage is meaningless.
                Self::Percent(percent) => {
                    ceiling > 0 && u128::from(used) * 100 >= u128::from(ceiling) * u128::from(percent)
                }
                // A balance that a top-up has left at or below the amount has not fallen to it.
                Self::Left(amount) => ceiling > amount && used >= ceiling - amount,
                Self::Ceiling => used >= ceiling,
            }
    }

    /// Returns whether the reading of a charge of `cost` shows the level reached, by usage or by a refusal.
    pub(super) fn is_reached(self, reading: &CounterReading, ceiling: u64, cost: u64) -> bool {
        // Refusing a cost that exceeds the whole limit does not show that the limit is used up.
        let could_have_fitted = || reading.retry_after != WaitTime::Never || (reading.used > 0 && cost <= ceiling);
        self.is_reached_by(reading.used, ceiling)
            || (self == Self::Ceiling && !reading.cost_fits && could_have_fitted())
    }

    /// Returns the level's part of a key's name, which is a stored format.
    pub(super) fn stored_name(self) -> String {
        match self {
            Self::Percent(percent) => percent.to_string(),
            Self::Left(amount) => format!("left{amount}"),
            Self::Ceiling => "ceiling".into(),
        }
    }
}
