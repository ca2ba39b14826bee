//! Records in the main store which counter each limit uses ([`DeclaredToStoredCounterNames`]), so that limits keep
//! their counts across policy edits and restarts.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashSet;
use tidegate_engine::{
    limit::{Algorithm, Clock, SystemClock, Time},
    policy::{DeclaredToStoredCounterNames, LimitRestartedByEdit, Policy, PolicyEditEffects},
    store::{
        AdminStore, Charge, ChargeEffect, ChargePlan, ChargePlanMode, Key, StoreError, background_store_call_deadline,
        escape_name_for_key,
    },
};

use crate::admin::OperatorOverrideSync;

/// A policy cannot load while its domain's keys are being scanned, so in a huge store the scan stops after this long
/// and uses the keys found so far.
const STORE_KEY_SCAN_TIMEOUT: Duration = Duration::from_secs(10);

pub struct CounterNameRegistry {
    /// The main store, which all regions share, comes first, followed by this region's own store if there is one.
    stores: Vec<Arc<dyn AdminStore>>,
}

/// Holds the counter names that one loaded policy uses.
#[derive(Clone)]
pub struct RegisteredCounterNames {
    pub names: Arc<DeclaredToStoredCounterNames>,
    /// This is false if the store was unreachable at registration. The store may then have other names for the same
    /// counters.
    pub is_confirmed_by_store: bool,
    /// This is true if the names derive from names that the store confirmed, now or for an earlier version of the
    /// policy.
    was_ever_confirmed: bool,
    /// Lists the counter prefix and new algorithm of each rate limit that the policy edit lowered.
    lowered_rates: Arc<[(String, Algorithm)]>,
    /// This is true if the policy edit added or lengthened a limit's `retain`.
    pub has_longer_retention: bool,
}

impl CounterNameRegistry {
    pub fn new(stores: Vec<Arc<dyn AdminStore>>) -> Self {
        Self { stores }
    }

    pub async fn is_store_reachable(&self) -> bool {
        tokio::time::timeout(Duration::from_secs(1), self.stores[0].current_time()).await.is_ok_and(|time| time.is_ok())
    }

    /// Assigns counter names to a newly parsed policy, and logs the counters that restart from zero. `previous` holds
    /// the names that this instance has used for the domain so far.
    pub async fn register(
        &self,
        policy: &Policy,
        previous: Option<&RegisteredCounterNames>,
        is_reachable: bool,
    ) -> RegisteredCounterNames {
        // Names that the store never confirmed are only a guess, so they must not be written to the store as the
        // record.
        let trusted = previous.filter(|previous| previous.was_ever_confirmed).map(|previous| &*previous.names);
        let recorded = if is_reachable { self.update_stored_names(policy, trusted).await.ok() } else { None };
        // The policy edit's effect on counters is also computed locally, because the stored counter names show no
        // change if another instance has already recorded the same edit.
        let local = previous.map(|previous| previous.names.effects_of_edit(policy, SystemClock.now()));
        let (is_confirmed, was_ever_confirmed) = (recorded.is_some(), recorded.is_some() || trusted.is_some());

        let changes_to_log = if trusted.is_some() { local.as_ref() } else { recorded.as_ref().or(local.as_ref()) };
        for LimitRestartedByEdit { rule_name: rule, limit_description: limit, reason } in
            changes_to_log.iter().flat_map(|edit| &edit.restarted_limits)
        {
            tracing::warn!(domain = policy.domain, rule, limit, %reason, "a counter starts afresh");
        }
        let mut lowered: Vec<_> =
            local.iter().chain(&recorded).flat_map(|edit| edit.slower_draining_limits.clone()).collect();
        lowered.dedup();
        let has_longer_retention = local.iter().chain(&recorded).any(|edit| edit.has_longer_retention);
        let names = recorded
            .or(local)
            .unwrap_or_else(|| DeclaredToStoredCounterNames::default().effects_of_edit(policy, SystemClock.now()))
            .new_counter_names;
        RegisteredCounterNames {
            names: names.into(),
            is_confirmed_by_store: is_confirmed,
            was_ever_confirmed,
            lowered_rates: lowered.into(),
            has_longer_retention,
        }
    }

    /// Extends, in the background, the expiry of the keys whose rate was lowered. Call this after the new policy is
    /// active, when this instance no longer sets expiries from the old rates.
    pub fn extend_expiry_of_lowered_rates(&self, policy: &Policy, registration: &RegisteredCounterNames) {
        if !registration.lowered_rates.is_empty() {
            tokio::spawn(extend_rate_key_expiry(
                self.stores.clone(),
                domain_key_prefix(policy),
                registration.lowered_rates.clone(),
            ));
        }
    }

    /// Writes the domain's counter names to the store if the store has lost them.
    pub async fn restore_if_missing(
        &self,
        domain: &str,
        names: &DeclaredToStoredCounterNames,
    ) -> Result<(), StoreError> {
        if self.stores[0].read_document(&counter_names_document_name(domain)).await?.is_none() {
            self.stores[0].replace_document(&counter_names_document_name(domain), None, &to_json(names)).await?;
        }
        Ok(())
    }

    async fn update_stored_names(
        &self,
        policy: &Policy,
        previous: Option<&DeclaredToStoredCounterNames>,
    ) -> Result<PolicyEditEffects, StoreError> {
        let (home, name) = (&self.stores[0], counter_names_document_name(&policy.domain));
        loop {
            let old_text = home.read_document(&name).await?;
            let recorded =
                old_text.as_deref().and_then(|text| serde_json::from_str(text).ok()).or_else(|| previous.cloned());
            let has_record = recorded.is_some();
            let old = if let Some(old) = recorded { old } else { self.infer_names_from_keys(policy).await? };
            let mut edit = old.effects_of_edit(policy, home.current_time().await?);
            // Without stored names, a limit with no keys may just have had no requests, so no counter is reported as
            // restarted.
            edit.restarted_limits.retain(|_| has_record);

            let text = to_json(&edit.new_counter_names);
            if old_text.as_ref() == Some(&text) || home.replace_document(&name, old_text.as_deref(), &text).await? {
                return Ok(edit);
            }
        }
    }

    /// Infers counter names from existing keys and budget overrides, for a domain that has no stored names.
    async fn infer_names_from_keys(&self, policy: &Policy) -> Result<DeclaredToStoredCounterNames, StoreError> {
        let (prefix, deadline) = (domain_key_prefix(policy), Instant::now() + STORE_KEY_SCAN_TIMEOUT);
        let ceilings = OperatorOverrideSync::overridden_budget_prefixes(&*self.stores[0]).await?.into_iter();
        let mut found: HashSet<(String, Option<Time>)> = ceilings
            .filter(|counter_prefix| counter_prefix.starts_with(&prefix))
            .map(|counter_prefix| (counter_prefix, None))
            .collect();
        for (index, store) in self.stores.iter().enumerate() {
            let mut next = Some((0, 0));
            while let Some(from) = next.filter(|_| Instant::now() < deadline) {
                let page = match store.find_keys(&prefix, from).await {
                    // An unreachable regional store must not prevent the main store's counters from being found.
                    Err(_) if index > 0 => break,
                    page => page?,
                };
                let counters = page.keys.iter().filter(|(key, _)| key.is_counter());
                found.extend(counters.map(|(key, start)| (key.limit_name().to_owned(), *start)));
                next = page.next_cursor;
            }
        }
        Ok(DeclaredToStoredCounterNames::from_store_keys(found))
    }
}

/// Rewrites every key of the lowered rate limits with a zero-cost charge, so that a key does not expire before it has
/// drained at the lower rate.
async fn extend_rate_key_expiry(stores: Vec<Arc<dyn AdminStore>>, prefix: String, rates: Arc<[(String, Algorithm)]>) {
    let prefix = if let [(counter_prefix, _)] = &*rates { counter_prefix } else { &prefix };
    let rewrite = |key: Key| {
        let (_, algorithm) =
            rates.iter().find(|(counter_prefix, _)| counter_prefix == key.limit_name()).filter(|_| key.is_counter())?;
        Some(ChargePlan::from_charges(
            vec![Charge { effect: ChargeEffect::Add, ..Charge::new(key, algorithm.clone(), 0) }],
            ChargePlanMode::Decide,
        ))
    };
    for store in stores {
        let mut next = Some((0, 0));
        while let Some(from) = next {
            let Ok(page) = store.find_keys(prefix, from).await else {
                break;
            };
            let charge_plans: Vec<_> = page.keys.into_iter().filter_map(|(key, _)| rewrite(key)).collect();
            futures_util::future::join_all(
                charge_plans.iter().map(|charge_plan| store.apply(charge_plan, background_store_call_deadline())),
            )
            .await;
            next = page.next_cursor;
        }
    }
}

fn domain_key_prefix(policy: &Policy) -> String {
    format!("{}:", escape_name_for_key(&policy.domain))
}

fn counter_names_document_name(domain: &str) -> String {
    format!("counters:{}", escape_name_for_key(domain))
}

fn to_json(names: &DeclaredToStoredCounterNames) -> String {
    serde_json::to_string(names).unwrap_or_default()
}
