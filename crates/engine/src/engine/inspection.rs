//! Finds, reads and clears a client's counters for the admin API, regardless of which requests charged them.

use foldhash::HashMap;

use super::{
    Domain, Engine, LimitStatus, StoreDown,
    key_names::{self, StoreKeyNamer},
    planner::MAX_COUNTERS_PER_REQUEST,
};
use crate::{
    limit::PlanId,
    policy::{EffectiveLimit, Limit, OverLimitAction, RuleKeyPart},
    request::{AttributeId, RequestAttributes},
    store::{
        Charge, ChargeBanLink, ChargeCaptchaPassLink, ChargeEffect, ChargePlan, ChargePlanMode, Key,
        background_store_call_deadline,
    },
};

#[derive(Clone)]
pub struct InspectedCounter<'d> {
    pub limit_status: LimitStatus<'d>,
    /// Lists the key's attribute values for display, with private values masked.
    pub masked_key: String,
    /// Lists the store keys that may hold the client's ban: the current key, then those that older releases used. The
    /// list is empty if the limit does not ban.
    pub ban_keys: Vec<Key>,
    pub(super) charge: Charge,
    /// While a captcha pass is stored under this key, the counter lets the client through.
    pub(super) pass_key: Option<Key>,
    /// If this is true, the reading says what a request would meet: a ban refuses it, and a full counter bans it.
    pub(super) enforces_ban: bool,
    /// Until the plan is known, the counter has the default plan's numbers.
    pub(super) is_plan_known: bool,
}

impl<'d> InspectedCounter<'d> {
    /// Applies the plan and the renewal day that the operator has given, if any.
    pub(super) fn select_numbers(&mut self, attributes: &RequestAttributes<'_>) {
        let LimitStatus { limit, effective, .. } = self.limit_status;
        if let Ok(requested) = EffectiveLimit::for_request(limit, attributes) {
            self.is_plan_known |=
                limit.plan_attribute().is_some_and(|id| attributes.get(id).is_ok_and(|values| !values.is_empty()));
            self.set_numbers(requested.with_override_of(effective));
        }
    }

    fn set_numbers(&mut self, effective: EffectiveLimit<'d>) {
        (self.limit_status.effective, self.charge.algorithm) = (effective, effective.algorithm().into_owned());
    }

    pub fn key(&self) -> &Key {
        &self.charge.key
    }

    pub fn used(&self) -> u64 {
        self.limit_status.reading.map_or(0, |reading| reading.used)
    }
}

impl Engine {
    /// Fills in each counter's reading from the store, without charging anything. Fails if any reading is missing.
    pub async fn read_counters<'d>(
        &self,
        mut counters: Vec<InspectedCounter<'d>>,
    ) -> Result<Vec<InspectedCounter<'d>>, StoreDown> {
        for chunk in counters.chunks_mut(MAX_COUNTERS_PER_REQUEST) {
            self.try_counters(chunk).await?;
            chunk.iter().try_for_each(|counter| counter.limit_status.reading.map(drop)).ok_or(StoreDown)?;
        }
        Ok(counters)
    }

    /// Works like [`Self::read_counters`], but leaves a counter without a reading if its store is down.
    pub async fn try_counters(&self, counters: &mut [InspectedCounter<'_>]) -> Result<(), StoreDown> {
        self.read_under_current_numbers(counters).await?;
        if adopt_recorded_plans(counters) {
            self.read_under_current_numbers(counters).await?;
        }
        Ok(())
    }

    async fn read_under_current_numbers(&self, counters: &mut [InspectedCounter<'_>]) -> Result<(), StoreDown> {
        for chunk in counters.chunks_mut(MAX_COUNTERS_PER_REQUEST) {
            let mut charge_plan = ChargePlan { mode: ChargePlanMode::DryRun, ..ChargePlan::default() };
            for InspectedCounter { limit_status, charge, ban_keys: flags, pass_key, enforces_ban, .. } in chunk.iter() {
                let ban = flags.split_first().map(|(flag, legacy_keys)| ChargeBanLink {
                    ban_key_index: charge_plan.add_ban_with_legacy_keys(flag.clone(), legacy_keys.to_vec()),
                    durations: match &limit_status.limit.action {
                        OverLimitAction::Ban { durations, .. } if *enforces_ban => Some(durations.clone()),
                        _ => None,
                    },
                });
                let captcha_pass = pass_key.clone().map(|key| ChargeCaptchaPassLink {
                    pass_key_index: charge_plan.add_ban_or_pass_key(key),
                    grant_for: None,
                });
                charge_plan.charges.push(Charge { ban, captcha_pass, ..charge.clone() });
            }
            let charge_plan = charge_plan.into();
            let readings = self.store.apply(&charge_plan, background_store_call_deadline()).await;
            for (counter, reading) in chunk.iter_mut().zip(readings.map_err(|_| StoreDown)?) {
                counter.limit_status.set_reading(reading);
            }
        }
        Ok(())
    }

    pub async fn clear_counters(&self, counters: &[InspectedCounter<'_>]) -> Result<(), StoreDown> {
        for chunk in counters.chunks(MAX_COUNTERS_PER_REQUEST) {
            let charges = chunk.iter().map(|counter| Charge { effect: ChargeEffect::Clear, ..counter.charge.clone() });
            let charge_plan = ChargePlan::from_charges(charges.collect(), ChargePlanMode::Decide);
            let readings = self.store.apply(&charge_plan, background_store_call_deadline()).await;
            readings.map_err(|_| StoreDown)?.iter().try_for_each(|reading| reading.map(drop)).ok_or(StoreDown)?;
        }
        Ok(())
    }

    /// Returns a list of store keys for each attribute in `ids` that has a value. Each list has the key built from that
    /// value alone, then the keys that older releases built from it.
    pub fn single_attribute_keys(
        &self,
        domain: &Domain,
        attributes: &RequestAttributes<'_>,
        ids: &[AttributeId],
    ) -> Vec<Vec<Key>> {
        let namer = StoreKeyNamer { schema: &domain.policy.schema, hasher: &self.hasher };
        ids.iter()
            .filter_map(|&id| Some(namer.current_and_legacy_keys("::", &[(id, attributes.get(id).ok()?.first()?)])))
            .collect()
    }

    /// Returns every counter whose key can be built from the attributes in `key_ids`. If `key_ids` is empty, returns
    /// the counters of the rules that have no key.
    pub fn find_counters<'d>(
        &self,
        domain: &'d Domain,
        attributes: &RequestAttributes<'_>,
        key_ids: &[AttributeId],
    ) -> Vec<InspectedCounter<'d>> {
        let policy = &domain.policy;
        let namer = StoreKeyNamer { schema: &policy.schema, hasher: &self.hasher };
        let key_part = |&attribute: &AttributeId| {
            let values =
                attributes.get(attribute).ok().filter(|values| !values.is_empty() && key_ids.contains(&attribute))?;
            Some(RuleKeyPart { attribute, values })
        };
        let mut counters = Vec::new();
        for (rule_index, rule) in
            policy.rules.iter().enumerate().filter(|(_, rule)| rule.key.is_empty() == key_ids.is_empty())
        {
            let key: Option<Vec<_>> = rule.key.iter().map(|choices| choices.iter().find_map(key_part)).collect();
            let Some(values) = key.map(|key| key_names::nth_key_value_combination(&key, 0)) else {
                continue;
            };
            for limit in &rule.limits {
                let key = namer.key(&limit.counter_prefix, &values);
                let bans = limit.ban_prefix().into_iter().flat_map(|ban| namer.current_and_legacy_keys(ban, &values));
                let mut counter = self.inspected_counter(domain, rule_index, limit, key, bans);
                counter.masked_key = attributes.describe(values.iter().copied());
                counter.select_numbers(attributes);
                counters.push(counter);
            }
        }
        counters
    }

    pub(super) fn inspected_counter<'d>(
        &self,
        domain: &'d Domain,
        rule_index: usize,
        limit: &'d Limit,
        key: Key,
        ban_keys: impl Iterator<Item = Key>,
    ) -> InspectedCounter<'d> {
        let effective = self.effective_limit(limit, &key);
        let charge = Charge::new(key, effective.algorithm().into_owned(), 1)
            .into_unenforced_eviction_exempt(limit.counter_placement.with_leased_as_home());
        InspectedCounter {
            limit_status: LimitStatus::new(rule_index, &domain.policy.rules[rule_index], limit, effective),
            masked_key: charge.key.attribute_values().into(),
            ban_keys: ban_keys.collect(),
            charge: Charge { is_eviction_exempt: limit.counts_money(), ..charge },
            pass_key: None,
            enforces_ban: false,
            is_plan_known: limit.plan_attribute().is_none(),
        }
    }
}

/// Gives each counter whose plan is unknown the plan that it has recorded, or else the one that another counter of the
/// same client has recorded. Returns whether any counter's numbers have changed.
fn adopt_recorded_plans(counters: &mut [InspectedCounter<'_>]) -> bool {
    let client_of = |counter: &InspectedCounter<'_>| {
        Some((counter.limit_status.limit.plan_attribute()?, counter.key().attribute_values().to_owned()))
    };
    let recorded_by = |counter: &InspectedCounter<'_>| counter.limit_status.reading?.recorded_plan;
    let listed = counters.iter().filter_map(|counter| Some((client_of(counter)?, recorded_by(counter)?)));
    let plans: HashMap<_, _> = listed.filter(|&(_, plan)| plan != PlanId::DEFAULT).collect();
    let mut has_changed = false;
    for counter in counters.iter_mut().filter(|counter| !counter.is_plan_known) {
        let effective = counter.limit_status.effective;
        let plan = recorded_by(counter).or_else(|| plans.get(&client_of(counter)?).copied()).unwrap_or_default();
        has_changed |= plan != effective.plan();
        counter.set_numbers(effective.with_plan(plan));
        counter.is_plan_known = true;
    }
    has_changed
}
