//! Tells which kind of limit an entry of a rule's `limits` is.

use super::node::{YamlFields, YamlNode, join_quoted};
use crate::{limit::Kind, policy::Diagnostic};

/// Says what an entry of `limits` is. Each entry has exactly one of these keys.
#[derive(Clone, Copy, PartialEq)]
pub enum LimitEntryKind {
    Limit(Kind),
    /// A budget is a fixed window that counts money.
    Budget,
    /// The proxy applies a bandwidth limit, so it has no counter.
    Bandwidth,
}

impl LimitEntryKind {
    /// Returns every kind in the order in which error messages list them, with those that have a period first.
    pub fn all() -> impl Iterator<Item = Self> {
        let without_period = [Kind::Balance, Kind::Concurrent];
        // A `fixed` limit becomes an anchored one through `starts`, so that kind has no key of its own.
        let with_period =
            Kind::ALL.iter().filter(move |&kind| *kind != Kind::Anchored && !without_period.contains(kind));
        let with_period = with_period.copied().map(Self::Limit).chain([Self::Budget]);
        with_period.chain(without_period.map(Self::Limit)).chain([Self::Bandwidth])
    }

    pub fn counts_money(self) -> bool {
        matches!(self, Self::Budget | Self::Limit(Kind::Balance))
    }

    pub fn policy_key(self) -> &'static str {
        match self {
            Self::Limit(kind) => kind.policy_key(),
            Self::Budget => "budget",
            Self::Bandwidth => "bandwidth",
        }
    }
}

pub fn read_limit_kind<'n>(
    node: &YamlNode,
    fields: &YamlFields<'n>,
) -> Result<(LimitEntryKind, &'n YamlNode), Diagnostic> {
    let mut kinds = LimitEntryKind::all().filter_map(|kind| Some((kind, fields.entry(kind.policy_key())?)));
    match (kinds.next(), kinds.next()) {
        (Some((kind, (_, value))), None) => Ok((kind, value)),
        (Some((first, _)), Some((second, (key, _)))) => {
            let message = format!("a limit cannot be both `{}` and `{}`", first.policy_key(), second.policy_key());
            Err(key.error(message, "give each its own `-` entry"))
        }
        (None, _) => {
            let help = format!("add one of {}", join_quoted(LimitEntryKind::all().map(LimitEntryKind::policy_key)));
            Err(node.error("this limit has no kind", help))
        }
    }
}
