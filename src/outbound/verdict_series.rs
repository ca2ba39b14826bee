//! Counters with a `verdict` label.

use std::sync::OnceLock;

use metrics::Counter;

use crate::engine::{Standing, Verdict};

/// The values of the `verdict` label, from the least notable to the most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Label {
    Allow,
    /// A shadow limit was over.
    Shadow,
    Tag,
    Refused(Verdict),
    /// The caller got an error.
    Error,
}

impl Label {
    const COUNT: usize = Verdict::COUNT + 3;

    pub fn of_verdict(verdict: Verdict) -> Self {
        if verdict == Verdict::Allow { Self::Allow } else { Self::Refused(verdict) }
    }

    pub fn of_standing(standing: &Standing<'_>) -> Self {
        match Self::of_verdict(standing.verdict()) {
            Self::Allow if !standing.is_over() => Self::Allow,
            _ if standing.limit.shadow => Self::Shadow,
            Self::Allow => Self::Tag,
            refused => refused,
        }
    }

    pub fn index_and_name(self) -> (usize, &'static str) {
        match self {
            Self::Allow => (Verdict::Allow as usize, Verdict::Allow.name()),
            Self::Refused(verdict) => (verdict as usize, verdict.name()),
            Self::Shadow => (Verdict::COUNT, "shadow"),
            Self::Tag => (Verdict::COUNT + 1, "tag"),
            Self::Error => (Verdict::COUNT + 2, "error"),
        }
    }
}

/// Handles are made at first use: a look-up by labels costs as much as a decision, and a rule
/// that never applies should add no series.
#[derive(Default)]
pub struct Series([OnceLock<Counter>; Label::COUNT]);

impl Series {
    pub fn increment(&self, label: Label, register: impl FnOnce(&'static str) -> Counter) {
        let (index, name) = label.index_and_name();
        self.0[index].get_or_init(|| register(name)).increment(1);
    }
}
