//! Keeps counts across policy edits, by deciding which existing counters each limit of the new policy uses.
//!
//! A limit's *declared* name is derived from its settings in the file, so most edits change it. The limit's *stored*
//! name is the name that its counters have in the store. An edited limit takes over the stored name of the previous
//! limit that counted the same thing. No counts are copied, and instances that have not yet reloaded share the same
//! counters.

mod entry;
mod match_previous_limits;

use std::{collections::BTreeMap, fmt};

use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};

use self::{
    entry::StoredCounterNameRecord,
    match_previous_limits::{ParsedCounterName, match_to_previous_limits},
};
use super::Policy;
use crate::limit::{Algorithm, Time};

/// Maps the counter name that each limit's settings imply to the name that its counters really have in the store, for
/// one domain. The serialized form is kept in the store, so it must stay compatible.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeclaredToStoredCounterNames(Vec<StoredCounterNameRecord>);

/// Describes how a policy edit affects the domain's counters.
#[derive(Default)]
pub struct PolicyEditEffects {
    pub new_counter_names: DeclaredToStoredCounterNames,
    pub restarted_limits: Vec<LimitRestartedByEdit>,
    /// Lists the stored name and algorithm of each `rate` limit that may now drain more slowly. The existing keys of
    /// such a limit would expire too soon.
    pub slower_draining_limits: Vec<(String, Algorithm)>,
    /// This is true if a limit's `retain` is new or longer. Its existing keys would expire too soon.
    pub has_longer_retention: bool,
}

/// Describes a limit whose count starts from zero after a policy edit.
#[derive(Debug)]
pub struct LimitRestartedByEdit {
    pub rule_name: String,
    pub limit_description: String,
    pub reason: CounterResetReason,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CounterResetReason {
    NewRule,
    NewLimit,
    Ambiguous,
    NewKey,
}

impl fmt::Display for CounterResetReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NewRule => "the rule is new or renamed",
            Self::NewLimit => "no earlier limit of this kind, period and unit is left for it",
            Self::Ambiguous => "it is unclear which earlier limit it continues",
            Self::NewKey => "its key or scope has changed",
        })
    }
}

impl DeclaredToStoredCounterNames {
    /// Rebuilds the limits' counter names from keys found in a store. Each item is the prefix of a key that identifies
    /// its limit, with the start of the key's time window if it has one.
    pub fn from_store_keys(keys: impl IntoIterator<Item = (String, Option<Time>)>) -> Self {
        let mut by_name = BTreeMap::<_, Vec<_>>::new();
        for (stored, start) in keys {
            by_name.entry(stored).or_default().extend(start);
        }
        let entry = |(stored, window_starts): (String, _)| {
            let declared = stored.split(',').next().unwrap_or_default().into();
            StoredCounterNameRecord { declared, stored, window_starts, ..StoredCounterNameRecord::default() }
        };
        Self(by_name.into_iter().map(entry).collect())
    }

    /// Returns whether any limit's stored name or window differs from what the policy file alone would give it.
    pub fn differ_from_declared(&self) -> bool {
        self.0.iter().any(|entry| {
            entry.retired_until.is_none() && (entry.declared != entry.stored || entry.transition.is_some())
        })
    }

    /// Makes the limits of a newly parsed policy use their existing counters, and finish any window that began before a
    /// change of time zone.
    pub fn apply_to(&self, policy: &mut Policy) {
        let by_name: HashMap<_, _> = self.active_entries().map(|entry| (entry.declared.as_str(), entry)).collect();
        for limit in policy.rules.iter_mut().flat_map(|rule| &mut rule.limits) {
            if let Some(entry) = by_name.get(limit.counter_prefix.as_str()) {
                limit.counter_prefix.clone_from(&entry.stored);
                let rows = limit.plans.iter_mut().flat_map(|plans| &mut plans.rows).map(|row| &mut row.numbers);
                for calendar in rows.chain([&mut limit.numbers]).filter_map(|numbers| numbers.algorithm.calendar_mut())
                {
                    *calendar = entry.with_time_zone_transition(calendar.clone());
                }
            }
        }
    }

    /// Works out the counter names for a newly parsed `policy`, which replaces the policy that `self` describes.
    pub fn effects_of_edit(&self, policy: &Policy, now: Time) -> PolicyEditEffects {
        let limits: Vec<_> =
            policy.rules.iter().flat_map(|rule| rule.limits.iter().map(move |limit| (rule, limit))).collect();
        let previous_entries: Vec<_> =
            self.0.iter().filter(|entry| entry.retired_until.is_none_or(|until| now.0 < until)).collect();
        let matches = match_to_previous_limits(
            &limits.iter().map(|(_, limit)| limit.counter_prefix.as_str()).collect::<Vec<_>>(),
            &previous_entries,
        );
        let continued: HashSet<_> = matches.iter().flatten().copied().collect();
        let unmatched: Vec<_> = (0..previous_entries.len())
            .filter(|index| !continued.contains(index))
            .map(|index| previous_entries[index])
            .collect();

        let previous_rules: HashSet<_> =
            self.active_entries().map(|entry| ParsedCounterName::parse(&entry.declared).rule).collect();
        let unclaimed = unmatched
            .iter()
            .filter(|entry| entry.retired_until.is_none())
            .map(|entry| ParsedCounterName::parse(&entry.declared));
        let unclaimed: HashSet<_> = unclaimed.map(|name| (name.rule, name.kind_period_unit)).collect();
        let mut used_names: HashSet<_> = previous_entries.iter().map(|entry| entry.stored.clone()).collect();
        let mut changes = PolicyEditEffects::default();
        for ((rule, limit), previous) in limits.into_iter().zip(matches) {
            let mut entry = StoredCounterNameRecord::from_limit(policy, rule, limit);
            let name = ParsedCounterName::parse(&limit.counter_prefix);
            let reason = if let Some(previous) = previous.map(|index| previous_entries[index]) {
                entry.continue_from(previous, limit, now);
                changes.has_longer_retention |= entry.retain_seconds > previous.retain_seconds;
                // A stored `rate` does not say which plan drains it, so a limit with a table cannot be refreshed.
                if entry.rate.is_some_and(|rate| previous.rate.is_none_or(|previous_rate| rate < previous_rate))
                    && limit.plans.is_none()
                {
                    changes.slower_draining_limits.push((entry.stored.clone(), limit.numbers.algorithm.clone()));
                }
                (previous.keyed_by.is_some() && previous.keyed_by != entry.keyed_by)
                    .then_some(CounterResetReason::NewKey)
            } else {
                // Names derived from a limit's settings never contain a comma, so adding `,2` cannot produce one of
                // them.
                let mut names = std::iter::once(entry.declared.clone())
                    .chain((2..u64::MAX).map(|n| format!("{},{n}", entry.declared)));
                entry.stored = names.find(|name| used_names.insert(name.clone())).unwrap_or_default();
                Some(
                    match (previous_rules.contains(name.rule), unclaimed.contains(&(name.rule, name.kind_period_unit)))
                    {
                        (false, _) => CounterResetReason::NewRule,
                        (true, false) => CounterResetReason::NewLimit,
                        (true, true) => CounterResetReason::Ambiguous,
                    },
                )
            };
            changes.restarted_limits.extend(reason.map(|reason| LimitRestartedByEdit {
                rule_name: rule.name.clone(),
                limit_description: limit.describe(),
                reason,
            }));
            changes.new_counter_names.0.push(entry);
        }
        changes.new_counter_names.0.extend(unmatched.into_iter().map(|entry| entry.to_retired(now)));
        changes
    }

    fn active_entries(&self) -> impl Iterator<Item = &StoredCounterNameRecord> {
        self.0.iter().filter(|entry| entry.retired_until.is_none())
    }
}

#[cfg(test)]
mod tests;
