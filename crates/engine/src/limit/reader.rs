//! The interface through which a kind of limit reads its numbers, without knowing the policy's file format.

use std::time::Duration;

use jiff::tz::TimeZone;

use super::{Period, PlanId};

/// Reads one limit of a policy. The limit's "value" is what follows its kind, such as the `10/s` of `rate: 10/s`.
/// Each method that takes a `name` returns `None` if the limit has no such key.
pub trait LimitReader {
    type Error;

    /// Parses the limit's value as `N/PERIOD`.
    fn value_as_quota(&mut self) -> Result<(u64, Period), Self::Error>;
    /// Parses the limit's value as a plain number, in the unit of the limit's cost.
    fn value_as_amount(&mut self) -> Result<u64, Self::Error>;
    /// Parses the limit's value as a whole percentage from 1 to 100.
    fn value_as_percentage(&mut self) -> Result<u8, Self::Error>;
    /// Parses a quota that is written as two parameters. Each is given by its name and its default.
    fn quota_parameters(
        &mut self,
        count: (&'static str, u64),
        period: (&'static str, Period),
    ) -> Result<(u64, Period), Self::Error>;
    /// Returns whether the limit's value is written with a `/PERIOD`.
    fn has_period(&self) -> Result<bool, Self::Error>;

    /// Parses a parameter in the unit of the limit's cost, which may be requests, bytes or money.
    fn amount_parameter(&self, name: &'static str) -> Result<Option<u64>, Self::Error>;
    fn count_parameter(&self, name: &'static str) -> Result<Option<u64>, Self::Error>;
    fn duration_parameter(&self, name: &'static str) -> Result<Option<Duration>, Self::Error>;
    fn positive_duration_parameter(&self, name: &'static str) -> Result<Option<Duration>, Self::Error>;

    /// Returns whether the limit's action lets it delay requests. If not, the kind must leave its delay parameters
    /// unread, so that the policy reports them as having no effect.
    fn may_delay(&self) -> bool;
    /// Returns whether the limit's cost is a language model's tokens, or their price.
    fn counts_tokens(&self) -> bool;
    fn time_zone(&self) -> TimeZone;
    /// Returns whether `starts` names an attribute that holds each key's day.
    fn starts_on_a_given_day(&self) -> bool;
    /// Returns the row whose numbers are being read, or `None` if the limit has no table.
    fn plan(&self) -> Option<PlanId>;

    /// Makes an error that points at the named parameter, or at the limit's value if `parameter` is `None`.
    fn error(&self, parameter: Option<&'static str>, message: &str, help: &str) -> Self::Error;
}

/// Describes a policy key that only some kinds of limit accept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LimitParameter {
    pub name: &'static str,
    /// This text completes "it works …" in the error for a limit that cannot use the parameter.
    pub usage_hint: &'static str,
    /// This is true for a count or an amount, which a table may give for each plan.
    pub may_be_table: bool,
}

impl LimitParameter {
    pub(super) const BURST: Self =
        Self { name: "burst", usage_hint: "on a `rate` or `concurrent`", may_be_table: true };
}

/// Describes a setting that is valid but probably not what the policy's author meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LimitWarning {
    pub message: &'static str,
    pub help: &'static str,
}
