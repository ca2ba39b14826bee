//! Which rules apply to a request, and under which key values.

use smallvec::SmallVec;

use super::{IfMissing, Policy, Rule, condition::settle};
use crate::request::{AttributeId, Attributes, Request, Schema, Unusable, Value};

#[expect(clippy::large_enum_variant, reason = "the large one is the usual one, and lives on the stack")]
pub enum Selection<'v, 'a> {
    Blocked(Blocker),
    /// Whether the request is blocked depends on a value that cannot be used.
    Doubtful(Unusable),
    /// Of an exempt request's rules only the budgets apply.
    Rules {
        matches: SmallVec<[Match<'v, 'a>; 3]>,
        exempt: bool,
    },
}

pub enum Blocker {
    /// The policy's `block`.
    List,
    Operator,
}

pub struct Match<'v, 'a> {
    /// The rule's index.
    pub rule: usize,
    pub key: Result<KeyParts<'v, 'a>, Flaw>,
}

type KeyParts<'v, 'a> = SmallVec<[KeyPart<'v, 'a>; 2]>;

#[derive(Clone, Copy)]
pub struct KeyPart<'v, 'a> {
    pub attribute: AttributeId,
    /// At least one.
    pub values: &'v [Value<'a>],
}

/// What makes a request invalid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flaw {
    Unusable(Unusable),
    Missing(AttributeId),
    /// A price table has no price for the value, and no default.
    Unpriced(AttributeId),
    Cost,
    TooManyCounters,
}

impl Flaw {
    /// In the words that the client gets.
    pub fn describe(self, schema: &Schema) -> String {
        let name = |id| &schema[id].name;
        match self {
            Flaw::Missing(id) => format!("The request has no {}.", name(id)),
            Flaw::Unusable(Unusable::Unreadable(id)) => format!("The request's {} cannot be read.", name(id)),
            Flaw::Unusable(Unusable::Ambiguous(id)) => format!("The request has more than one {}.", name(id)),
            Flaw::Unpriced(id) => format!("The request's {} is not served.", name(id)),
            Flaw::Cost => "The request's cost is not a whole number from 0 to 10^15.".into(),
            Flaw::TooManyCounters => "The request has too many values to count.".into(),
        }
    }
}

impl From<Unusable> for Flaw {
    fn from(unusable: Unusable) -> Self {
        Self::Unusable(unusable)
    }
}

impl Policy {
    pub fn select<'v, 'a>(&self, attributes: &'v Attributes<'a>) -> Selection<'v, 'a> {
        match self.block.holds(attributes) {
            Ok(true) => return Selection::Blocked(Blocker::List),
            Err(unusable) => return Selection::Doubtful(unusable),
            Ok(false) => {}
        }
        // A doubtful value earns no exemption.
        let exempt = self.allow.holds(attributes) == Ok(true);

        let mut matches = SmallVec::<[Match<'_, '_>; 3]>::new();
        let mut replaced = Vec::new();
        for index in self.index.candidates(attributes) {
            let rule = &self.rules[index];
            let Some(key) = rule.key_for(attributes).transpose() else {
                continue;
            };
            if key.is_ok() && !rule.shadow {
                replaced.extend_from_slice(&rule.replaces);
            }
            if (key.is_ok() || !rule.shadow) && (!exempt || rule.has_budget()) {
                matches.push(Match { rule: index, key });
            }
        }
        replaced.sort_unstable();
        matches.retain(|found| replaced.binary_search(&found.rule).is_err());
        Selection::Rules { matches, exempt }
    }

    /// A rule's key values for people, masked; with no rule or no usable key, the client's address.
    pub fn describe_key(&self, rule: Option<&Rule>, request: &Request<'_>) -> String {
        let attributes = Attributes::new(&self.schema, request);
        let address = || attributes.get(AttributeId::IP).ok()?.first().map(|address| (AttributeId::IP, address));
        match rule.map(|rule| rule.key_for(&attributes)) {
            Some(Ok(Some(key))) => attributes.describe(key.iter().map(|part| (part.attribute, &part.values[0]))),
            _ => attributes.describe(address()),
        }
    }
}

impl Rule {
    /// `None` where the rule does not apply.
    pub fn key_for<'v, 'a>(&self, attributes: &'v Attributes<'a>) -> Result<Option<KeyParts<'v, 'a>>, Flaw> {
        let when = || self.when.as_ref().map_or(Ok(true), |when| when.holds(attributes));
        let not_excepted = || self.unless.holds(attributes).map(|excepted| !excepted);
        let matches = settle(false, std::iter::once_with(when).chain(std::iter::once_with(not_excepted)));
        if matches == Ok(false) {
            return Ok(None);
        }

        let mut doubt = matches.err();
        let mut parts = KeyParts::new();
        for choices in &self.key {
            match first_present(choices, attributes) {
                Ok(Some(part)) => parts.push(part),
                Ok(None) if self.if_missing == IfMissing::Skip => return Ok(None),
                Ok(None) => return Err(Flaw::Missing(choices[0])),
                Err(unusable) => doubt = doubt.or(Some(unusable)),
            }
        }
        doubt.map_or(Ok(Some(parts)), |unusable| Err(unusable.into()))
    }
}

fn first_present<'v, 'a>(
    choices: &[AttributeId],
    attributes: &'v Attributes<'a>,
) -> Result<Option<KeyPart<'v, 'a>>, Unusable> {
    for &attribute in choices {
        let values = attributes.get(attribute)?;
        if !values.is_empty() {
            return Ok(Some(KeyPart { attribute, values }));
        }
    }
    Ok(None)
}
