//! Evaluates the conditions in `when`, `unless`, `allow` and `block`. A condition is a list of alternatives, and an
//! alternative holds if all of its attribute tests hold.

use std::sync::Arc;

use foldhash::HashSet;
use smallvec::SmallVec;

use super::TimeOfDayRange;
use crate::request::{
    AttributeError, AttributeId, AttributeKind, IpAddressSet, NormalizedValue, RequestAttributes, TextPatterns,
    parse_minute_of_day,
};

pub type ConditionAlternative = SmallVec<[(AttributeId, ValuePatterns); 2]>;

/// A condition holds if any of its alternatives holds, so an empty condition holds for no request.
#[derive(Debug, Default)]
pub struct Condition {
    pub alternatives: SmallVec<[ConditionAlternative; 1]>,
}

#[derive(Debug)]
pub enum ValuePatterns {
    Text(TextPatterns),
    Addresses(IpAddressSet),
    TimesOfDay(Vec<TimeOfDayRange>),
    /// The patterns come from a list's file, and are shared with other conditions and with reloads of the policy.
    List(Arc<Self>),
    /// An email address matches if all that follows its last `@` is one of these.
    MailDomains(HashSet<Box<[u8]>>),
    Present,
    Absent,
    AnyOf(Vec<Self>),
}

/// Says which way a test goes if it is in doubt, as it is for a number whose time zones disagree.
#[derive(Clone, Copy)]
enum Certainty {
    /// The test holds if it may be true, which is enough to limit or block a request.
    Possible,
    /// The test holds only if it must be true, as an exemption requires.
    Certain,
}

impl Condition {
    /// Returns whether the condition holds for at least one way that a backend might parse the URL path, which is
    /// enough to limit or block a request. Fails only if the result depends on an unreadable or ambiguous value.
    pub fn holds(&self, attributes: &RequestAttributes<'_>) -> Result<bool, AttributeError> {
        // Empty conditions are common: most policies have no `block` or `allow`, and most rules no `unless`.
        if self.alternatives.is_empty() {
            return Ok(false);
        }
        combine_any_or_all(
            true,
            attributes
                .path_interpretations()
                .map(|interpretation| self.holds_in_path_interpretation(interpretation, attributes)),
        )
    }

    /// Returns whether the condition holds for every way that a backend might parse the URL path, without trying
    /// equivalent forms of a value, and in every time zone of a number. Exempting a request from limits requires this
    /// stricter check.
    pub fn holds_in_every_path_interpretation(
        &self,
        attributes: &RequestAttributes<'_>,
    ) -> Result<bool, AttributeError> {
        if self.alternatives.is_empty() {
            return Ok(false);
        }
        combine_any_or_all(
            false,
            attributes
                .path_interpretations()
                .map(|interpretation| self.evaluate(interpretation, attributes, Certainty::Certain)),
        )
    }

    pub fn holds_in_path_interpretation(
        &self,
        interpretation: u32,
        attributes: &RequestAttributes<'_>,
    ) -> Result<bool, AttributeError> {
        self.evaluate(interpretation, attributes, Certainty::Possible)
    }

    /// Returns each attribute that the condition tests, possibly more than once.
    pub fn tested_attributes(&self) -> impl Iterator<Item = AttributeId> {
        self.alternatives.iter().flatten().map(|&(id, _)| id)
    }

    /// Returns the fewest left-out attributes that could make the condition hold, or `None` if the attributes that the
    /// request does have rule that out.
    pub(super) fn attributes_needed(
        &self,
        attributes: &RequestAttributes<'_>,
        is_left_out: impl Fn(AttributeId) -> bool,
    ) -> Option<Vec<AttributeId>> {
        let is_needed =
            |(id, patterns): &&(AttributeId, ValuePatterns)| is_left_out(*id) && !patterns.matches_missing();
        let may_hold = |(id, patterns): &(AttributeId, ValuePatterns)| {
            is_left_out(*id) || patterns.matches_request(*id, attributes) == Ok(true)
        };
        let possible = self.alternatives.iter().filter(|tests| tests.iter().all(may_hold));
        let needed = possible.map(|tests| tests.iter().filter(is_needed).map(|&(id, _)| id).collect());
        needed.min_by_key(Vec::len)
    }

    fn evaluate(
        &self,
        interpretation: u32,
        attributes: &RequestAttributes<'_>,
        certainty: Certainty,
    ) -> Result<bool, AttributeError> {
        let test = |(id, patterns): &(AttributeId, ValuePatterns)| {
            let values =
                attributes.get(*id)?.iter().filter(|value| value.occurs_in_path_interpretation(interpretation));
            let mut values = values.map(|value| &value.normalized);
            Ok(match (certainty, attributes.kind(*id)) {
                _ if values.clone().next().is_none() => patterns.matches_missing(),
                (Certainty::Possible, kind) => values.any(|value| patterns.matches_with_equivalents(kind, value)),
                (Certainty::Certain, AttributeKind::TimeOfDay) => values.all(|time| patterns.matches(time)),
                (Certainty::Certain, _) => values.any(|value| patterns.matches(value)),
            })
        };
        combine_any_or_all(
            true,
            self.alternatives.iter().map(|tests| combine_any_or_all(false, tests.iter().map(test))),
        )
    }
}

/// Combines results like `any` if `decisive` is true, and like `all` if it is false. A result equal to `decisive` wins
/// over errors; without such a result, the first error is returned.
pub fn combine_any_or_all(
    decisive: bool,
    results: impl Iterator<Item = Result<bool, AttributeError>>,
) -> Result<bool, AttributeError> {
    let mut combined = Ok(!decisive);
    for result in results {
        if result == Ok(decisive) {
            return result;
        }
        combined = combined.and(result);
    }
    combined
}

impl ValuePatterns {
    /// Returns whether the patterns match any of the request's values, in any interpretation of its path.
    pub fn matches_request(&self, id: AttributeId, attributes: &RequestAttributes<'_>) -> Result<bool, AttributeError> {
        Ok(match attributes.get(id)? {
            [] => self.matches_missing(),
            values => values.iter().any(|value| self.matches_with_equivalents(attributes.kind(id), &value.normalized)),
        })
    }

    pub fn matches_missing(&self) -> bool {
        match self {
            Self::Absent => true,
            Self::AnyOf(all) => all.iter().any(Self::matches_missing),
            _ => false,
        }
    }

    /// Returns whether any pattern matches the value or an equivalent form, such as the IPv4 address in an IPv6 one.
    /// An unknown time could be any time, so it matches every range.
    pub fn matches_with_equivalents(&self, kind: AttributeKind, normalized: &NormalizedValue<'_>) -> bool {
        self.matches(normalized)
            || (kind == AttributeKind::TimeOfDay && !matches!(self, Self::Absent) && minute_of(normalized).is_none())
            || kind.equivalents(normalized).iter().any(|equivalent| self.matches(equivalent))
    }

    pub fn matches(&self, normalized: &NormalizedValue<'_>) -> bool {
        match (self, normalized) {
            (Self::Text(patterns), NormalizedValue::Text(text)) => patterns.matches(text),
            (Self::Addresses(networks), NormalizedValue::Address(address)) => networks.contains(*address),
            (Self::TimesOfDay(ranges), time) => {
                minute_of(time).is_some_and(|minute| ranges.iter().any(|range| range.contains(minute)))
            }
            (Self::List(patterns), _) => patterns.matches(normalized),
            (Self::MailDomains(domains), NormalizedValue::Text(text)) => {
                memchr::memrchr(b'@', text).is_some_and(|at| domains.contains(&text[at + 1..]))
            }
            (Self::Present, _) => true,
            (Self::AnyOf(all), _) => all.iter().any(|patterns| patterns.matches(normalized)),
            _ => false,
        }
    }
}

fn minute_of(time: &NormalizedValue<'_>) -> Option<u16> {
    let NormalizedValue::Text(text) = time else { return None };
    parse_minute_of_day(str::from_utf8(text).ok()?)
}
