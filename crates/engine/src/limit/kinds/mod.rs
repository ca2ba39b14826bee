//! Lists the kinds of limit, and generates the enums that dispatch to them.
//!
//! A new kind needs a file here that implements [`LimitKind`], a file of the same name in `store/backend/redis/lua`,
//! and its line in `with_limit_kinds!`.

// The modules are declared outside the macro because rustfmt would not find them inside it.
mod anchored;
mod balance;
mod concurrent;
mod conversion;
mod distinct;
mod fixed;
mod rate;
mod sliding;

use super::{
    CountedQuantity, LimitParameter, LimitReader, MalformedCounterState, Time,
    kind_traits::{KindCounter, LimitKind},
};

/// Calls the macro `$callback` with every kind of limit, as `file name => enum variant(type)`. The Lua files are
/// joined in this order, so each may use the functions of those above it. `scripts/lint` reads these lines too.
macro_rules! with_limit_kinds {
    ($callback:ident) => {
        $callback! {
            fixed => Fixed(FixedWindowLimit),
            sliding => Sliding(SlidingWindowLimit),
            rate => Rate(RateLimit),
            distinct => Distinct(DistinctLimit),
            conversion => Conversion(ConversionLimit),
            concurrent => Concurrent(ConcurrencyLimit),
            anchored => Anchored(AnchoredWindowLimit),
            balance => Balance(BalanceLimit),
        }
    };
}
pub(crate) use with_limit_kinds;

macro_rules! define_kind_enums {
    ($($file:ident => $variant:ident($limit:ident),)*) => {
        $(pub use $file::$limit;)*

        /// Names a kind of limit, without any numbers.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Kind {
            $($variant,)*
        }

        /// Holds a limit's kind together with its numbers.
        #[derive(Clone, Debug, PartialEq, Eq, Hash)]
        pub enum Algorithm {
            $($variant($limit),)*
        }

        #[derive(Debug)]
        pub(super) enum AnyCounter {
            $($variant(<$limit as LimitKind>::Counter),)*
        }

        /// Evaluates `$body` with `$inner` bound to the contents of an `Algorithm` or an `AnyCounter`.
        macro_rules! dispatch {
            ($enum_name:ident, $value:expr, $inner:ident => $body:expr) => {
                match $value {
                    $($enum_name::$variant($inner) => $body,)*
                }
            };
        }
        pub(super) use dispatch;

        impl Kind {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            pub fn policy_key(self) -> &'static str {
                match self {
                    $(Self::$variant => $limit::POLICY_KEY,)*
                }
            }

            pub fn parameters(self) -> &'static [LimitParameter] {
                match self {
                    $(Self::$variant => $limit::PARAMETERS,)*
                }
            }

            pub fn measure(self) -> CountedQuantity {
                match self {
                    $(Self::$variant => $limit::COUNTED_QUANTITY,)*
                }
            }

            /// Reads the numbers of a limit of this kind from a policy.
            pub fn read_algorithm<R: LimitReader>(self, reader: &mut R) -> Result<Algorithm, R::Error> {
                match self {
                    $(Self::$variant => $limit::read(reader).map(Algorithm::$variant),)*
                }
            }

            #[cfg(test)]
            pub(crate) fn random_algorithm(self, numbers: super::RandomLimitNumbers) -> Algorithm {
                match self {
                    $(Self::$variant => Algorithm::$variant($limit::from_random(numbers)),)*
                }
            }
        }

        impl Algorithm {
            pub fn kind(&self) -> Kind {
                match self {
                    $(Self::$variant(_) => Kind::$variant,)*
                }
            }
        }

        $(impl From<$limit> for Algorithm {
            fn from(limit: $limit) -> Self {
                Self::$variant(limit)
            }
        })*

        impl AnyCounter {
            pub(super) fn open(algorithm: &Algorithm, state: &[u64], now: Time) -> Result<Self, MalformedCounterState> {
                match algorithm {
                    $(Algorithm::$variant(limit) => limit.counter_from_state(state, now).map(Self::$variant),)*
                }
            }

            /// Does nothing if the two counters are of different kinds.
            pub(super) fn merge(&mut self, other: &Self, multiplier: u64) {
                match (self, other) {
                    $((Self::$variant(counter), Self::$variant(other)) => counter.merge(other, multiplier),)*
                    _ => {}
                }
            }
        }
    };
}

with_limit_kinds!(define_kind_enums);
