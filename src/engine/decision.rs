//! The verdict on a request, and how it follows from the store's readings.

use std::time::Duration;

use smallvec::SmallVec;

use super::StoreDown;
use crate::{
    limit::{Wait, seconds_up},
    policy::{Flaw, Limit, Policy, Rule},
    request::Unusable,
    store::{OnStoreError, Reading},
};

/// A guess, since nobody knows when the store returns.
const WAIT_FOR_STORE: Wait = Wait::For(Duration::from_secs(1));

/// From the mildest to the gravest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Allow,
    Unavailable,
    Reject,
    Invalid,
    Block,
}

impl Verdict {
    pub const COUNT: usize = Self::Block as usize + 1;

    pub fn name(self) -> &'static str {
        match self {
            Self::Allow => "allow",
            Self::Unavailable => "unavailable",
            Self::Reject => "reject",
            Self::Invalid => "invalid",
            Self::Block => "block",
        }
    }

    fn status(self) -> u16 {
        match self {
            Self::Allow => 200,
            Self::Unavailable => 503,
            Self::Reject => 429,
            Self::Invalid => 400,
            Self::Block => 403,
        }
    }

    fn message(self) -> &'static str {
        match self {
            Self::Allow => "",
            Self::Unavailable => "The service is unavailable. Try again shortly.",
            Self::Reject => "Too many requests.",
            Self::Invalid => "The request is invalid.",
            Self::Block => "Access is blocked.",
        }
    }
}

#[derive(Debug)]
pub struct Decision<'p> {
    pub policy: &'p Policy,
    /// `None` allows the request.
    pub refusal: Option<Refusal<'p>>,
    /// Every limit that applied, with those of one rule together.
    pub standings: SmallVec<[Standing<'p>; 3]>,
}

impl Decision<'_> {
    pub fn verdict(&self) -> Verdict {
        self.refusal.as_ref().map_or(Verdict::Allow, |refusal| refusal.verdict)
    }

    /// The HTTP status that the client should get.
    pub fn status(&self) -> u16 {
        self.refusal.as_ref().map_or(Verdict::Allow.status(), |refusal| refusal.status)
    }
}

#[derive(Debug)]
pub struct Refusal<'p> {
    pub verdict: Verdict,
    /// The rule, with its index, unless the refusal is the policy's own.
    pub rule: Option<(usize, &'p Rule)>,
    pub status: u16,
    pub message: String,
    /// Whole seconds, after which the same request passes if no other came between.
    pub retry_after: Option<u64>,
}

impl<'p> Refusal<'p> {
    fn plain(verdict: Verdict, rule: Option<(usize, &'p Rule)>) -> Self {
        Self { verdict, rule, status: verdict.status(), message: verdict.message().into(), retry_after: None }
    }

    pub(super) fn blocked() -> Self {
        Self::plain(Verdict::Block, None)
    }

    pub(super) fn invalid(policy: &'p Policy, rule: Option<usize>, flaw: Flaw) -> Self {
        let name = |id| &policy.schema[id].name;
        let message = match flaw {
            Flaw::Missing(id) => format!("The request has no {}.", name(id)),
            Flaw::Unusable(Unusable::Unreadable(id)) => format!("The request's {} cannot be read.", name(id)),
            Flaw::Unusable(Unusable::Ambiguous(id)) => format!("The request has more than one {}.", name(id)),
            Flaw::Cost => "The request's cost is not a whole number from 0 to 10^15.".into(),
            Flaw::TooManyCounters => "The request has too many values to count.".into(),
        };
        Self { message, ..Self::plain(Verdict::Invalid, rule.map(|index| (index, &policy.rules[index]))) }
    }

    /// `wait` is the whole request's, which may be longer than this limit's.
    fn by_limit(standing: &Standing<'p>, verdict: Verdict, wait: Wait) -> Self {
        let mut refusal = Self::plain(verdict, Some((standing.rule_index, standing.rule)));
        if let Wait::For(wait) = wait {
            refusal.retry_after = Some(seconds_up(wait).max(1));
        }
        // A limit's own words are about its quota, not about an outage.
        if verdict != Verdict::Unavailable {
            refusal.status = standing.limit.status.unwrap_or(refusal.status);
            match (&standing.limit.message, refusal.retry_after) {
                (Some(message), Some(seconds)) => {
                    refusal.message = message.replace("{retry_after}", &seconds.to_string());
                }
                (Some(message), None) if !message.contains("{retry_after}") => refusal.message.clone_from(message),
                _ => {}
            }
        }
        refusal
    }
}

/// How one counter stands after the decision.
#[derive(Clone, Copy, Debug)]
pub struct Standing<'p> {
    pub rule_index: usize,
    pub rule: &'p Rule,
    pub limit: &'p Limit,
    /// The part of the request that gave its key.
    pub part: usize,
    /// `None` where the store was down and nothing counted.
    pub reading: Option<Reading>,
    gives_back: bool,
}

impl<'p> Standing<'p> {
    pub(super) fn new(rule_index: usize, rule: &'p Rule, limit: &'p Limit, part: usize, gives_back: bool) -> Self {
        Self { rule_index, rule, limit, part, reading: None, gives_back }
    }

    /// What this limit alone would say, were it enforced.
    pub fn verdict(&self) -> Verdict {
        match self.reading {
            Some(reading) if !reading.fit => Verdict::Reject,
            None if self.fails_with(OnStoreError::Deny) => Verdict::Unavailable,
            _ => Verdict::Allow,
        }
    }

    fn wait(&self) -> Wait {
        match self.reading {
            Some(reading) => reading.wait,
            None if self.fails_with(OnStoreError::Deny) => WAIT_FOR_STORE,
            None => Wait::NONE,
        }
    }

    fn fails_with(&self, mode: OnStoreError) -> bool {
        self.reading.is_none() && !self.gives_back && self.limit.on_store_error == mode
    }
}

/// A decision that lacks the store's readings.
pub(super) struct Draft<'p> {
    policy: &'p Policy,
    refusal: Option<Refusal<'p>>,
    /// One for each charge of the plan.
    pub standings: SmallVec<[Standing<'p>; 3]>,
}

impl<'p> Draft<'p> {
    pub fn new(policy: &'p Policy) -> Self {
        Self { policy, refusal: None, standings: SmallVec::new() }
    }

    pub fn is_refused(&self) -> bool {
        self.refusal.is_some()
    }

    /// The first reason stands.
    pub fn refuse(&mut self, refusal: Refusal<'p>) {
        self.refusal.get_or_insert(refusal);
    }

    pub fn conclude(self, readings: &[Option<Reading>]) -> Result<Decision<'p>, StoreDown> {
        let Self { policy, refusal, mut standings } = self;
        for (standing, &reading) in standings.iter_mut().zip(readings) {
            standing.reading = reading;
        }
        let enforced = || standings.iter().filter(|standing| !standing.limit.shadow);

        let refusal = refusal.or_else(|| {
            // Reversed, so that the first in the file wins a tie.
            let gravest = enforced().rev().max_by_key(|standing| (standing.verdict(), standing.wait()))?;
            // A limit that counted this attempt may be full now, though it did not refuse.
            let wait = enforced().map(Standing::wait).max()?;
            (gravest.verdict() != Verdict::Allow).then(|| Refusal::by_limit(gravest, gravest.verdict(), wait))
        });
        if refusal.is_none() && enforced().any(|standing| standing.fails_with(OnStoreError::Error)) {
            return Err(StoreDown);
        }
        Ok(Decision { policy, refusal, standings })
    }
}
