//! Holds the usage that an outcome reports for a request, such as tokens or bytes, and converts it to costs.

use crate::{
    limit::{MAX_LIMIT_COUNT, Money},
    llm::{PerTokenKind, TokenKind},
    policy::{Limit, Outcome},
    request::Decimal,
};

/// Lists usage names with their decimal values. Names ignore letter case and treat `-` and `_` as equal.
#[derive(Debug, Default)]
pub struct ReportedUsage(Vec<(Vec<u8>, Vec<u8>)>);

impl ReportedUsage {
    pub const BYTES_SENT: &str = "bytes_sent";
    pub const BYTES_RECEIVED: &str = "bytes_received";

    pub fn add(&mut self, name: impl AsRef<[u8]>, number: impl Into<Vec<u8>>) {
        let normalize = |&byte: &u8| if byte == b'-' { b'_' } else { byte.to_ascii_lowercase() };
        self.0.push((name.as_ref().iter().map(normalize).collect(), number.into()));
    }

    pub fn add_tokens(&mut self, tokens: PerTokenKind) {
        for kind in TokenKind::ALL {
            self.add(kind.name(), tokens[kind].to_string());
        }
    }

    /// Returns the tokens that a model call has used, or `None` if they are unknown. A kind may be named as the header
    /// that carried it, such as `x-usage-input`. A call that the server answered with an error, and no usage, used none.
    pub fn tokens(&self, outcome: Outcome) -> Option<PerTokenKind> {
        let count = |name| self.scaled_value(name, 0).or_else(|| self.scaled_value(&format!("x_usage_{name}"), 0));
        let counts = TokenKind::ALL.map(|kind| count(kind.name()));
        let is_error = outcome.status >= 300 && outcome.status != Outcome::CLIENT_ABORT;
        let [input, .., output] = counts;
        // A kind that is left out counts as zero, unless another name suggests that it was misspelt.
        let is_complete =
            (input.is_some() && output.is_some()) || (counts.iter().any(Option::is_some) && !self.has_other_names());
        (is_error || is_complete).then(|| PerTokenKind(counts.map(Option::unwrap_or_default)))
    }

    fn has_other_names(&self) -> bool {
        let is_token_kind = |name: &[u8]| {
            TokenKind::ALL.iter().any(|kind| name.strip_prefix(b"x_usage_").unwrap_or(name) == kind.name().as_bytes())
        };
        self.0.iter().any(|(name, number)| {
            !is_token_kind(name) && !name.starts_with(b"bytes") && Decimal::parse(number).is_some()
        })
    }

    /// Returns the names and values as strings, or `None` if together they are longer than `max_bytes`.
    pub(super) fn to_string_pairs(&self, max_bytes: usize) -> Option<Vec<(String, String)>> {
        let size: usize = self.0.iter().map(|(name, number)| name.len() + number.len()).sum();
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        (size <= max_bytes).then(|| self.0.iter().map(|(name, number)| (text(name), text(number))).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns whether every value is a non-negative number.
    pub fn is_valid(&self) -> bool {
        self.0.iter().all(|(_, number)| parse_scaled_number(number, 0).is_some())
    }

    /// Returns the usage value `name` in the limit's unit: millionths of a currency unit for a budget, and whole units
    /// otherwise.
    pub fn cost(&self, name: &str, limit: &Limit) -> Option<u64> {
        self.scaled_value(name, if limit.counts_money() { Money::DECIMALS } else { 0 })
    }

    /// Returns the usage value `name` multiplied by 10^`decimals`. If `bytes` is not reported, it defaults to the sum
    /// of the bytes sent and received.
    pub(super) fn scaled_value(&self, name: &str, decimals: usize) -> Option<u64> {
        let reported = |name: &str| {
            let named = self.0.iter().filter(|(entry_name, _)| entry_name == name.as_bytes());
            named.filter_map(|(_, number)| parse_scaled_number(number, decimals)).max()
        };
        let total_bytes = || {
            [Self::BYTES_SENT, Self::BYTES_RECEIVED]
                .into_iter()
                .filter_map(reported)
                .reduce(|sent, received| sent + received)
        };
        reported(name).or_else(|| total_bytes().filter(|_| name == "bytes")).map(|amount| amount.min(MAX_LIMIT_COUNT))
    }
}

/// Parses a number and multiplies it by 10^`decimals`, capped at [`MAX_LIMIT_COUNT`]. Any remaining fraction is rounded
/// up, so that no usage is free.
fn parse_scaled_number(number: &[u8], decimals: usize) -> Option<u64> {
    Decimal::parse(number).map(|number| number.scale_rounding_up(decimals).min(MAX_LIMIT_COUNT))
}
