//! Stores the blocks and budget ceilings that operators set, and applies each change to the engine's index of them.

use std::{ops::Range, sync::Arc};

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tidegate_engine::{
    engine::{BlockCondition, Domains},
    limit::{Time, WaitTime},
    store::{AdminStore, OverrideChange, OverrideList, StoreError},
};

use super::{
    OperatorOverrideSync,
    follower::{OverrideCopy, StoredOverride},
};
use crate::admin::AdminError;

/// The number is limited because the list is one hash, which a starting instance reads in one call, and which version
/// 0.1.0 reads after each change. Longer block lists belong in the policy.
const MAX_BLOCKS_AND_CEILINGS: usize = 10_000;

/// Describes one block or budget ceiling.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct BlockOrBudgetOverride {
    pub domain: String,
    pub target: OverriddenClientOrBudget,
    /// The label describes the target to operators, with private values masked.
    #[serde(rename = "shown")]
    pub label: String,
    /// If several overrides have the same target, the one that was created last wins.
    #[serde(rename = "given")]
    pub created_at_micros: u64,
    #[serde(rename = "until")]
    pub ends_at_micros: Option<u64>,
    /// A budget's ceiling is in millionths of a currency unit. A block has no ceiling.
    pub ceiling: Option<u64>,
    /// Identifies the secret that the blocked client's attribute values were hashed with, if that secret is known.
    #[serde(rename = "secret", default, skip_serializing_if = "Option::is_none")]
    pub secret_id: Option<String>,
}

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OverriddenClientOrBudget {
    /// Matches a client by IP network and by other attributes. `digests` holds sorted pairs of an attribute's name and
    /// the keyed hash of its value.
    Client { network: Option<String>, digests: Vec<(String, String)> },
    /// Identifies a budget by the prefix that the store keys of its counters share.
    Budget(String),
}

impl BlockOrBudgetOverride {
    /// Returns what a request must have for this block to refuse it, or `None` if the override is not a block.
    pub fn block_conditions(&self) -> Option<Vec<BlockCondition>> {
        let OverriddenClientOrBudget::Client { network, digests } = &self.target else {
            return None;
        };
        let digests = digests.iter().cloned().map(|(attribute, digest)| BlockCondition::Digest { attribute, digest });
        Some(digests.chain(network.iter().flat_map(|network| network.parse()).map(BlockCondition::Network)).collect())
    }
}

impl StoredOverride for BlockOrBudgetOverride {
    fn ends_at(&self) -> Time {
        self.ends_at_micros.map_or(Time::NEVER, Time)
    }
}

impl OperatorOverrideSync {
    /// Returns each block and ceiling in force with its id and its remaining time, oldest first.
    pub(in crate::admin) fn active_overrides(&self) -> Vec<(String, BlockOrBudgetOverride, WaitTime)> {
        let (state, now) = (self.blocks.copy.state.lock(), self.blocks.now());
        let mut active: Vec<_> = (state.in_force.iter())
            .filter_map(|(id, entry)| Some((id.clone(), entry.clone(), entry.time_left(now)?)))
            .collect();
        active.sort_by_key(|(_, entry, _)| entry.created_at_micros);
        active
    }

    /// Stores a block or ceiling in place of any other with the same target, and returns the new and the old one.
    /// `build_override` receives the store's current time.
    pub(in crate::admin) async fn set(
        &self,
        build_override: impl FnOnce(Time) -> BlockOrBudgetOverride,
    ) -> Result<(BlockOrBudgetOverride, Option<BlockOrBudgetOverride>), AdminError> {
        self.blocks.catch_up().await?;
        let entry = build_override(self.blocks.store.current_time().await?);
        let replaced = self.ids_in_force(|_, old| (&old.domain, &old.target) == (&entry.domain, &entry.target));
        if replaced.is_empty() && self.blocks.copy.state.lock().in_force.len() >= MAX_BLOCKS_AND_CEILINGS {
            return Err(AdminError::BadRequest(format!(
                "{MAX_BLOCKS_AND_CEILINGS} blocks stand already; put long lists in the policy's `block`"
            )));
        }
        let old = self.replace(replaced, Some(&entry)).await?;
        Ok((entry, old))
    }

    /// Removes the blocks and ceilings that `should_remove` selects, and returns the latest of them.
    pub(in crate::admin) async fn remove(
        &self,
        should_remove: impl Fn(&str, &BlockOrBudgetOverride) -> bool,
    ) -> Result<Option<BlockOrBudgetOverride>, AdminError> {
        self.blocks.catch_up().await?;
        Ok(self.replace(self.ids_in_force(should_remove), None).await?)
    }

    /// Returns the store key prefix of each budget whose ceiling an operator has overridden.
    pub async fn overridden_budget_prefixes(store: &dyn AdminStore) -> Result<Vec<String>, StoreError> {
        let entries = store.read_overrides(OverrideList::BlocksAndCeilings, 0).await?.entries;
        let prefix = |(_, text): (_, String)| match BlockOrBudgetOverride::parse(&text)?.target {
            OverriddenClientOrBudget::Budget(counter_prefix) => Some(counter_prefix),
            OverriddenClientOrBudget::Client { .. } => None,
        };
        Ok(entries.into_iter().filter_map(prefix).collect())
    }

    /// During a secret rotation, rewrites the blocks of recently seen clients with digests from the current secret. A
    /// rewrite that fails is retried after the client's next request.
    pub(super) async fn migrate_blocks_to_current_secret(&self) {
        let new_digests = self.domains.overrides.take_rotated_digests();
        if new_digests.is_empty() || self.blocks.catch_up().await.is_err() {
            return;
        }
        for (id, entry, _) in self.active_overrides() {
            let OverriddenClientOrBudget::Client { network, digests } = &entry.target else {
                continue;
            };
            let migrated =
                digests.iter().map(|(attribute, old)| Some((attribute.clone(), new_digests.get(old)?.clone())));
            if let Some(digests) = migrated.collect::<Option<Vec<_>>>().filter(|digests| !digests.is_empty()) {
                let target = OverriddenClientOrBudget::Client { network: network.clone(), digests };
                let new = BlockOrBudgetOverride { target, secret_id: Some(self.hashing_secret_id.clone()), ..entry };
                self.replace(vec![id], Some(&new)).await.ok();
            }
        }
    }

    fn ids_in_force(&self, is_wanted: impl Fn(&str, &BlockOrBudgetOverride) -> bool) -> Vec<String> {
        let state = self.blocks.copy.state.lock();
        state.in_force.iter().filter(|(id, entry)| is_wanted(id, entry)).map(|(id, _)| id.clone()).collect()
    }

    /// Each entry gets a new id and is never modified, so an instance of any version can remove it without a race.
    async fn replace(
        &self,
        old_ids: Vec<String>,
        new: Option<&BlockOrBudgetOverride>,
    ) -> Result<Option<BlockOrBudgetOverride>, StoreError> {
        let new = new.map(|new| new.to_change(format!("{:016x}", getrandom::u64().unwrap_or(new.created_at_micros))));
        // The new entry comes first, so that no instance is without both for a moment.
        let changes: Vec<_> = new.into_iter().chain(old_ids.into_iter().map(OverrideChange::remove)).collect();
        let previous = self.blocks.change(&changes).await?;
        Ok(previous.into_iter().flatten().flatten().max_by_key(|entry| entry.created_at_micros))
    }
}

pub(super) struct BlocksAndCeilings {
    domains: Arc<Domains>,
    state: Mutex<CopyState>,
}

#[derive(Default)]
struct CopyState {
    /// The engine applies exactly these entries.
    in_force: HashMap<String, BlockOrBudgetOverride>,
    ended_ids: HashSet<String>,
    now: Time,
    /// No entry in force ends before this time.
    next_end: Time,
}

impl BlocksAndCeilings {
    pub fn new(domains: Arc<Domains>) -> Self {
        Self { domains, state: Mutex::default() }
    }

    fn update(&self, state: &mut CopyState, id: String, entry: Option<BlockOrBudgetOverride>) {
        state.ended_ids.remove(&id);
        let old = match entry {
            Some(entry) if state.in_force.get(&id) == Some(&entry) => None,
            Some(entry) if entry.ends_at() > state.now => {
                state.next_end = state.next_end.min(entry.ends_at());
                let old = state.in_force.insert(id, entry.clone());
                self.publish(state, &entry, true);
                old
            }
            ended => {
                state.ended_ids.extend(ended.map(|_| id.clone()));
                state.in_force.remove(&id)
            }
        };
        if let Some(old) = old {
            self.publish(state, &old, false);
        }
    }

    /// Tells the engine of an entry that has just been added to the entries in force, or removed from them.
    fn publish(&self, state: &CopyState, entry: &BlockOrBudgetOverride, is_added: bool) {
        let overrides = &self.domains.overrides;
        if let OverriddenClientOrBudget::Budget(counter_prefix) = &entry.target {
            let ceilings = state.in_force.values().filter(|other| other.target == entry.target);
            let latest = ceilings.max_by_key(|other| other.created_at_micros);
            overrides.limits.set_budget_ceiling(counter_prefix, latest.and_then(|latest| latest.ceiling));
        } else if let Some(block) = entry.block_conditions() {
            overrides
                .change_blocks(&entry.domain, |index| if is_added { index.add(&block) } else { index.remove(&block) });
        }
    }
}

impl OverrideCopy for BlocksAndCeilings {
    type Entry = BlockOrBudgetOverride;
    const LIST: OverrideList = OverrideList::BlocksAndCeilings;

    fn set(&self, id: String, entry: Option<Self::Entry>) {
        self.update(&mut self.state.lock(), id, entry);
    }

    fn replace_buckets(&self, _only_bucket: Range<usize>, entries: impl Iterator<Item = (String, Self::Entry)>) {
        let mut state = self.state.lock();
        let mut missing: HashSet<_> = state.in_force.keys().chain(&state.ended_ids).cloned().collect();
        for (id, entry) in entries {
            missing.remove(&id);
            self.update(&mut state, id, Some(entry));
        }
        for id in missing {
            self.update(&mut state, id, None);
        }
    }

    fn set_time(&self, now: Time) {
        let mut state = self.state.lock();
        state.now = now;
        if state.next_end <= now {
            for (id, entry) in state.in_force.extract_if(|_, entry| entry.ends_at() <= now).collect::<Vec<_>>() {
                self.publish(&state, &entry, false);
                state.ended_ids.insert(id);
            }
            state.next_end = state.in_force.values().map(StoredOverride::ends_at).min().unwrap_or(Time::NEVER);
        }
    }

    fn ended_ids(&self, at_most: usize) -> Vec<String> {
        self.state.lock().ended_ids.iter().take(at_most).cloned().collect()
    }
}
