//! Selects the rules that apply to a request, and finds the key values that each rule counts it under.
//!
//! Servers interpret some paths in different ways. A block or a rule applies if it matches any interpretation. `allow`,
//! `unless` and `replaces` exempt a request only if they match every interpretation.

use smallvec::SmallVec;

use super::{IfKeyMissing, Policy, Rule, condition::combine_any_or_all};
use crate::request::{
    AttributeError, AttributeId, AttributeSchema, AttributeValue, ModelCallError, Request, RequestAttributes,
};

#[expect(clippy::large_enum_variant, reason = "the large variant is the common case, and lives on the stack")]
pub enum RuleSelection<'v, 'a> {
    Blocked(BlockOrigin),
    /// The policy's `block` condition cannot be evaluated, because it depends on an unreadable or ambiguous value.
    Undecidable(AttributeError),
    /// The request is not blocked. If `allow` exempts the request, only the budgets of the matching rules apply.
    Rules {
        matches: SmallVec<[RuleMatch<'v, 'a>; 3]>,
        exempt: bool,
    },
}

pub enum BlockOrigin {
    /// The request matched the `block` list in the policy file.
    Policy,
    Operator,
}

pub struct RuleMatch<'v, 'a> {
    /// This index points into [`Policy::rules`]. A rule matches twice if backends might parse the URL path in ways that
    /// make the rule count by different attributes.
    pub rule_index: usize,
    pub key: Result<RuleKeyParts<'v, 'a>, InvalidRequestReason>,
}

type RuleKeyParts<'v, 'a> = SmallVec<[RuleKeyPart<'v, 'a>; 2]>;

#[derive(Clone, Copy)]
pub struct RuleKeyPart<'v, 'a> {
    pub attribute: AttributeId,
    /// The request has these values for the attribute. The slice is never empty.
    pub values: &'v [AttributeValue<'a>],
}

/// Says why a request is invalid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InvalidRequestReason {
    UnusableAttribute(AttributeError),
    MissingAttribute(AttributeId),
    /// A table of prices or plans has neither this attribute's value nor a default.
    Unlisted(AttributeId),
    /// The attribute in a limit's `starts` holds no day on which the limit's windows can start.
    UnreadableDay(AttributeId),
    InvalidCost,
    ModelCall(ModelCallError),
    TooManyCounters,
}

impl InvalidRequestReason {
    pub const BODY_TOO_LARGE: Self = Self::ModelCall(ModelCallError::PromptTooLarge);

    /// Returns the error message that is sent to the client.
    pub fn describe(self, schema: &AttributeSchema) -> String {
        let name = |id| &schema[id].name;
        match self {
            InvalidRequestReason::MissingAttribute(id) => format!("The request has no {}.", name(id)),
            InvalidRequestReason::UnusableAttribute(AttributeError::Unreadable(id)) => {
                format!("The request's {} cannot be read.", name(id))
            }
            InvalidRequestReason::UnusableAttribute(AttributeError::Ambiguous(id)) => {
                format!("The request has more than one {}.", name(id))
            }
            InvalidRequestReason::Unlisted(id) => format!("The request's {} is not served.", name(id)),
            InvalidRequestReason::UnreadableDay(id) => {
                format!("The request's {} is not a day of the month, or a date such as 2027-03-15.", name(id))
            }
            InvalidRequestReason::InvalidCost => "The request's cost is not a whole number from 0 to 10^15.".into(),
            InvalidRequestReason::ModelCall(error) => match error {
                ModelCallError::UnusablePath(error) => Self::from(error).describe(schema),
                ModelCallError::UnreadablePrompt => {
                    "The request's body is not uncompressed JSON that gives each setting once, in lower case.".into()
                }
                ModelCallError::PromptTooLarge => "The request's body is too large.".into(),
                ModelCallError::UncountableEndpoint => "This endpoint is not served, as it reports no tokens.".into(),
                ModelCallError::UnreadableReservation => "The request's tokens are not a whole number.".into(),
            },
            InvalidRequestReason::TooManyCounters => "The request has too many values to count.".into(),
        }
    }
}

impl From<AttributeError> for InvalidRequestReason {
    fn from(attribute_error: AttributeError) -> Self {
        Self::UnusableAttribute(attribute_error)
    }
}

impl Policy {
    pub fn select_rules<'v, 'a>(&self, attributes: &'v RequestAttributes<'a>) -> RuleSelection<'v, 'a> {
        match self.block_condition.holds(attributes) {
            Ok(true) => return RuleSelection::Blocked(BlockOrigin::Policy),
            Err(attribute_error) => return RuleSelection::Undecidable(attribute_error),
            Ok(false) => {}
        }
        // A request is not exempt if `allow` depends on an unreadable or ambiguous value.
        let exempt = self.allow_condition.holds_in_every_path_interpretation(attributes) == Ok(true);

        let mut matches = SmallVec::<[RuleMatch<'_, '_>; 3]>::new();
        let mut replaced = Vec::new();
        for index in self.rule_index.candidates(attributes) {
            let rule = &self.rules[index];
            let Some(key) = rule.key_for(attributes).transpose() else {
                continue;
            };
            if !rule.replaced_rules.is_empty() && rule.replaces_others(attributes) {
                replaced.extend_from_slice(&rule.replaced_rules);
            }
            let has_key = key.is_ok();
            let mut add = |key: Result<_, _>| {
                if (key.is_ok() || !rule.is_shadow_mode) && (!exempt || rule.counts_money()) {
                    matches.push(RuleMatch { rule_index: index, key });
                }
            };
            add(key);
            if attributes.has_ambiguous_path() && has_key {
                rule.key_without_route(attributes).into_iter().for_each(add);
            }
        }
        replaced.sort_unstable();
        matches.retain(|rule_match| replaced.binary_search(&rule_match.rule_index).is_err());
        RuleSelection::Rules { matches, exempt }
    }

    /// Formats the request's key values for a rule, with private values masked. Falls back to the client's address if
    /// there is no rule or no usable key.
    pub fn describe_key(&self, rule: Option<&Rule>, request: &Request<'_>) -> String {
        let attributes = RequestAttributes::new(&self.schema, request);
        let address = || attributes.get(AttributeId::IP).ok()?.first().map(|address| (AttributeId::IP, address));
        match rule.map(|rule| rule.key_for(&attributes)) {
            Some(Ok(Some(key))) => attributes.describe(key.iter().map(|part| (part.attribute, &part.values[0]))),
            _ => attributes.describe(address()),
        }
    }

    /// Formats the key values of every counter that the request has under one limit of the rule. Private values are
    /// masked, and the results are in the same order as the charges.
    pub fn describe_keys(&self, rule: &Rule, request: &Request<'_>) -> Vec<String> {
        let attributes = RequestAttributes::new(&self.schema, request);
        let keys = [rule.key_for(&attributes).transpose(), rule.key_without_route(&attributes)];
        let mut described = Vec::new();
        for key in keys.into_iter().flatten().flatten() {
            let mut combinations = vec![Vec::new()];
            for part in key {
                let earlier = std::mem::take(&mut combinations);
                for value in part.values {
                    combinations.extend(earlier.iter().map(|start| [&start[..], &[(part.attribute, value)]].concat()));
                }
            }
            described.extend(combinations.into_iter().map(|values| attributes.describe(values)));
        }
        described
    }
}

impl Rule {
    /// Returns the request's key values for this rule, or `None` if the rule does not apply to the request.
    pub fn key_for<'v, 'a>(
        &self,
        attributes: &'v RequestAttributes<'a>,
    ) -> Result<Option<RuleKeyParts<'v, 'a>>, InvalidRequestReason> {
        let when = || self.when.as_ref().map_or(Ok(true), |when| when.holds(attributes));
        let not_excluded = || self.unless.holds_in_every_path_interpretation(attributes).map(|excluded| !excluded);
        let matches = combine_any_or_all(false, std::iter::once_with(when).chain(std::iter::once_with(not_excluded)));
        if matches == Ok(false) {
            return Ok(None);
        }

        match (self.key_from_attributes(attributes, |_| true), matches) {
            (Ok(Some(_)) | Err(InvalidRequestReason::UnusableAttribute(_)), Err(condition_error)) => {
                Err(condition_error.into())
            }
            (key, _) => key,
        }
    }

    /// Returns the attributes that the request would need for this rule to apply, or `None` if the rule cannot apply.
    /// `is_left_out` says whether a fuller description of the request could have an attribute.
    pub fn attributes_needed(
        &self,
        attributes: &RequestAttributes<'_>,
        is_left_out: impl Fn(AttributeId) -> bool,
    ) -> Option<Vec<AttributeId>> {
        if self.unless.holds_in_every_path_interpretation(attributes) == Ok(true) {
            return None;
        }
        let mut needed = match &self.when {
            Some(when) => when.attributes_needed(attributes, &is_left_out)?,
            None => Vec::new(),
        };
        for choices in &self.key {
            if first_present_attribute(choices.iter().copied(), attributes).ok()?.is_none() {
                needed.push(choices.iter().copied().find(|&id| is_left_out(id))?);
            }
        }
        Some(needed)
    }

    /// Returns whether the rules listed in `replaces` are skipped for this request. That requires this rule to be
    /// enforced, and to apply however a backend might parse the URL path.
    pub fn replaces_others(&self, attributes: &RequestAttributes<'_>) -> bool {
        let has_key = |interpretation| {
            let is_present = |&id: &AttributeId| has_value_in_path_interpretation(interpretation, id, attributes);
            self.key.iter().all(|choices| choices.iter().any(is_present))
        };
        !self.is_shadow_mode
            && self.when.as_ref().is_none_or(|when| when.holds_in_every_path_interpretation(attributes) == Ok(true))
            && self.unless.holds(attributes) == Ok(false)
            && matches!(self.key_from_attributes(attributes, |_| true), Ok(Some(_)))
            && attributes.path_interpretations().all(has_key)
    }

    /// Returns the ways of parsing the URL path under which the rule's `when` condition may hold. The rule must already
    /// be known to match.
    pub fn matching_path_interpretations(&self, attributes: &RequestAttributes<'_>) -> impl Iterator<Item = u32> {
        attributes.path_interpretations().filter(|&interpretation| {
            !attributes.has_ambiguous_path()
                || self
                    .when
                    .as_ref()
                    .is_none_or(|when| when.holds_in_path_interpretation(interpretation, attributes) != Ok(false))
        })
    }

    /// Returns a second key to count the request under, if the rule counts by route but a backend might parse the URL
    /// path so that it has no route. That key uses the attribute listed as the route's fallback, or else is missing.
    /// Only the route and its parameters can be present under one parsing of the path and absent under another.
    fn key_without_route<'v, 'a>(
        &self,
        attributes: &'v RequestAttributes<'a>,
    ) -> Option<Result<RuleKeyParts<'v, 'a>, InvalidRequestReason>> {
        let key = self.key_from_attributes(attributes, |_| true).ok()??;
        let is_always_present = |id| {
            let mut interpretations = self.matching_path_interpretations(attributes);
            interpretations.all(|interpretation| has_value_in_path_interpretation(interpretation, id, attributes))
        };
        key.iter().find(|part| !is_always_present(part.attribute))?;
        self.key_from_attributes(attributes, |id| attributes.get(id).is_err() || is_always_present(id)).transpose()
    }

    fn key_from_attributes<'v, 'a>(
        &self,
        attributes: &'v RequestAttributes<'a>,
        is_usable: impl Fn(AttributeId) -> bool,
    ) -> Result<Option<RuleKeyParts<'v, 'a>>, InvalidRequestReason> {
        let (mut parts, mut first_error) = (RuleKeyParts::new(), None);
        for choices in &self.key {
            match first_present_attribute(choices.iter().copied().filter(|&id| is_usable(id)), attributes) {
                Ok(Some(part)) => parts.push(part),
                Ok(None) if self.if_key_missing == IfKeyMissing::Skip => return Ok(None),
                Ok(None) => return Err(InvalidRequestReason::MissingAttribute(choices[0])),
                Err(attribute_error) => first_error = first_error.or(Some(attribute_error)),
            }
        }
        first_error.map_or(Ok(Some(parts)), |attribute_error| Err(attribute_error.into()))
    }
}

fn has_value_in_path_interpretation(interpretation: u32, id: AttributeId, attributes: &RequestAttributes<'_>) -> bool {
    attributes
        .get(id)
        .is_ok_and(|values| values.iter().any(|value| value.occurs_in_path_interpretation(interpretation)))
}

fn first_present_attribute<'v, 'a>(
    choices: impl Iterator<Item = AttributeId>,
    attributes: &'v RequestAttributes<'a>,
) -> Result<Option<RuleKeyPart<'v, 'a>>, AttributeError> {
    for attribute in choices {
        let values = attributes.get(attribute)?;
        if !values.is_empty() {
            return Ok(Some(RuleKeyPart { attribute, values }));
        }
    }
    Ok(None)
}
