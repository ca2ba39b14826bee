//! Implements `POST /v1/customer`, which reports one customer's plan, and each limit that counts by the customer.

use std::collections::BTreeSet;

use futures_util::future::try_join_all;
use tidegate_engine::{
    engine::{Domain, InspectedCounter, LimitStatus},
    limit::{UNLIMITED, ceil_seconds},
    policy::{EffectiveLimit, Rule},
    request::{AttributeId, AttributeSchema, RequestAttributes},
};

use super::{
    AdminError, AdminService,
    api::{AttributeValues, ClientSelector, CustomerLimit, CustomerPlan, CustomerResponse, OverrideRow, UsageRow},
    client_selector,
    rule_key::require_values_or_digests,
    search::{
        candidate_rules::CandidateRule,
        client_reading::{ClientReading, values_for_request},
    },
};

/// With more limits than this, those that say nothing about the customer are left out.
const MAX_LIMITS_WITH_UNUSED: usize = 20;
const MAX_LIMITS: usize = 100;
/// The console's plot has room for about this many on a phone.
const MAX_WINDOWS: usize = 120;

/// Holds what the store has about one limit of the customer.
struct StoredLimit<'d> {
    counter: InspectedCounter<'d>,
    active_override: Option<OverrideRow>,
    windows: Option<Vec<UsageRow>>,
}

impl AdminService {
    pub(super) async fn report_customer(&self, customer: &ClientSelector) -> Result<CustomerResponse, AdminError> {
        let (domain, given) = (self.find_domain(&customer.domain)?, &customer.attributes);
        client_selector::require_at_least_one_attribute(given)?;
        let schema = &domain.policy.schema;
        let (unread, given_ids) = self.find_customer_counters(&domain, given)?;
        let client = ClientReading::from_values(&self.engine, &domain, given.clone());
        let client = client.ok_or_else(|| AdminError::BadRequest("these values name no client".into()))?;
        self.require_stores_up().await?;
        let read = self.engine.read_counters(unread.clone()).await?;

        // A rule that no request of the customer can meet matters only if it has counted them before.
        let mut counters: Vec<_> = read.into_iter().zip(&unread).collect();
        counters.retain(|(counter, _)| {
            is_notable(counter)
                || CandidateRule::find_in(&client.candidate_rules, counter.limit_status.rule_index).is_some()
        });
        let total = counters.len();
        counters.retain(|(counter, _)| total <= MAX_LIMITS_WITH_UNUSED || is_notable(counter));
        counters.truncate(MAX_LIMITS);
        let reads = counters.into_iter().map(|(counter, unread)| self.read_stored_limit(&domain, counter, unread));
        let limits = try_join_all(reads).await?;

        let by: BTreeSet<_> = limits.iter().filter_map(StoredLimit::plan_attribute).collect();
        let plans = by.into_iter().filter(|id| !given_ids.contains(id)).map(|id| find_plan(&limits, schema, id));
        let (plans, omitted) = (plans.collect::<Vec<_>>(), total - limits.len());
        Ok(CustomerResponse {
            is_stored: limits.iter().any(StoredLimit::is_stored),
            limits: limits.into_iter().map(|limit| limit.into_row(&client, &plans)).collect(),
            plans,
            omitted,
        })
    }

    /// Also returns the attributes that have a value, which include those that follow from the given ones.
    fn find_customer_counters<'d>(
        &self,
        domain: &'d Domain,
        given: &AttributeValues,
    ) -> Result<(Vec<InspectedCounter<'d>>, Vec<AttributeId>), AdminError> {
        let schema = &domain.policy.schema;
        let values = values_for_request(schema, given);
        let request = client_selector::request_from_attributes(&values);
        let attributes = RequestAttributes::new(schema, &request);
        let named = require_values_or_digests(given, schema, &attributes)?;
        let has_value = |&id: &AttributeId| attributes.get(id).is_ok_and(|values| !values.is_empty());
        let with_values = schema.iter().map(|(id, _)| id).filter(has_value).collect();
        Ok((self.counters_keyed_by(domain, given, &attributes, &named), with_values))
    }

    /// The windows are found through the unread counter, which takes the latest window's plan if the open one has none.
    async fn read_stored_limit<'d>(
        &self,
        domain: &Domain,
        counter: InspectedCounter<'d>,
        unread: &InspectedCounter<'_>,
    ) -> Result<StoredLimit<'d>, AdminError> {
        let mut windows = None;
        if counter.limit_status.limit.is_retained() {
            windows.insert(self.windows_of_counter(domain, unread).await?).truncate(MAX_WINDOWS);
        }
        Ok(StoredLimit { active_override: self.override_of(&counter).await?, windows, counter })
    }
}

/// Returns whether the customer has used the limit, has an override of it, or is billed by it.
fn is_notable(counter: &InspectedCounter<'_>) -> bool {
    let LimitStatus { limit, effective, .. } = counter.limit_status;
    counter.used() > 0 || effective.is_overridden() || limit.is_balance() || limit.is_retained()
}

/// A present count outranks an ended window. A name outranks a default, because a table need not list every plan.
fn find_plan(limits: &[StoredLimit<'_>], schema: &AttributeSchema, attribute: AttributeId) -> CustomerPlan {
    let limits = || limits.iter().filter(|limit| limit.plan_attribute() == Some(attribute));
    let present = limits().filter(|limit| limit.has_recorded_plan());
    let present = present.map(|limit| limit.counter.limit_status.effective.plan_name()).max();
    let name =
        present.or_else(|| limits().filter_map(|limit| Some(limit.latest_ended_window()?.plan.as_deref())).max());
    CustomerPlan {
        attribute: schema[attribute].name.clone(),
        name: name.flatten().map(String::from),
        is_known: name.is_some(),
    }
}

impl StoredLimit<'_> {
    fn plan_attribute(&self) -> Option<AttributeId> {
        self.counter.limit_status.limit.plan_attribute()
    }

    fn has_recorded_plan(&self) -> bool {
        self.counter.limit_status.reading.is_some_and(|reading| reading.recorded_plan.is_some())
    }

    fn latest_ended_window(&self) -> Option<&UsageRow> {
        self.windows.as_ref()?.get(1)
    }

    fn is_stored(&self) -> bool {
        self.counter.used() > 0
            || self.has_recorded_plan()
            || self.active_override.is_some()
            || self.latest_ended_window().is_some()
    }

    fn into_row(mut self, client: &ClientReading, plans: &[CustomerPlan]) -> CustomerLimit {
        let (ClientReading { domain, client, given, .. }, key) = (client, self.counter.key().attribute_values());
        let (schema, used) = (&domain.policy.schema, self.counter.used());
        let LimitStatus { rule, limit, mut effective, reading, .. } = self.counter.limit_status;
        // Early in a window, only the ended ones may know the plan.
        let plan = self.plan_attribute().and_then(|id| plans.iter().find(|plan| plan.attribute == schema[id].name));
        if let Some(plan) = plan.filter(|_| !self.has_recorded_plan())
            && let Some(row) = EffectiveLimit::of_each_plan(limit).find(|row| row.plan_name() == plan.name.as_deref())
        {
            effective = effective.with_plan(row.plan());
            if let Some(open) = self.windows.iter_mut().flatten().next() {
                let amount = (!effective.is_unlimited()).then(|| effective.amount());
                open.limit = amount.map(|amount| limit.display_amount(amount));
                open.remaining = amount.map(|amount| super::usage::remaining_amount(limit, amount, used));
                open.plan.clone_from(&plan.name);
            }
        }
        let stored_balance = reading.filter(|_| limit.is_balance() && self.has_recorded_plan());
        let capacity = stored_balance.map_or_else(|| effective.algorithm().capacity(), |reading| reading.capacity);
        let (capacity, in_policy) = ((!effective.is_unlimited()).then_some(capacity), effective.amount_in_policy());
        let window = reading.filter(|_| limit.has_windows());
        CustomerLimit {
            domain: domain.policy.domain.clone(),
            rule: rule.name.clone(),
            limit: limit.describe(),
            attributes: values_in_key(rule, schema, given),
            own_limit: effective.describe(),
            counter_id: self.counter.key().operator_facing_id(),
            label: client.label_key(key),
            key: key.into(),
            is_balance: limit.is_balance(),
            used: limit.display_amount(used),
            capacity: capacity.map(|capacity| limit.display_amount(capacity)),
            remaining: capacity.map(|capacity| super::usage::remaining_amount(limit, capacity, used)),
            policy_amount: (in_policy != UNLIMITED).then(|| limit.display_amount(in_policy)),
            ends_in: window.map(|reading| ceil_seconds(reading.window.end.duration_since(reading.read_at))),
            active_override: self.active_override,
            windows: self.windows,
        }
    }
}

/// Returns those of the given values that make up the rule's key.
fn values_in_key(rule: &Rule, schema: &AttributeSchema, given: &AttributeValues) -> AttributeValues {
    let given_value = |&id: &AttributeId| given.iter().find(|(name, _)| schema.find(name) == Some(id));
    let parts = rule.key.iter().filter_map(|choices| choices.iter().find_map(given_value));
    parts.map(|(name, value)| (name.clone(), value.clone())).collect()
}
