//! Defines a limit: what it counts, and what happens to a request that exceeds it.

use std::{sync::Arc, time::Duration};

use super::{
    Diagnostic, Outcome, OutcomeSet, PlanTable, ProviderPriceSummary, RefusalBody, TokenCost, ValueTable, yaml,
};
use crate::{
    limit::{Algorithm, BanDurations, Kind, Money, Period, PlanId, UNLIMITED},
    request::AttributeId,
    store::{CounterPlacement, OnStoreError},
};

#[derive(Debug)]
pub struct Limit {
    /// This label identifies the limit to people, as in `sliding 1/60s` or `fixed N/month by plan`.
    pub label: String,
    /// The names of the limit's counters start with this prefix. The prefix leaves out the limit's amounts, so editing
    /// an amount keeps the counts.
    pub counter_prefix: String,
    /// Plans and overrides change a limit's numbers, so other modules read them through [`super::EffectiveLimit`].
    pub(super) numbers: LimitNumbers,
    pub(super) plans: Option<Box<PlanTable<LimitNumbers>>>,
    /// This attribute holds the day on which each key's windows start.
    pub(super) renewal_day_attribute: Option<AttributeId>,
    pub(super) period: Option<Period>,
    pub unit: AmountUnit,
    /// An alert is sent at each of these percentages, which ascend and are below 100, and at 100%. A limit without the
    /// list sends no alerts.
    pub alert_percentages: Option<Vec<u8>>,
    /// A balance also sends an alert when it falls to each of these amounts.
    pub alert_amounts_left: Vec<u64>,
    pub cost: CostSource,
    pub action: OverLimitAction,
    pub is_shadow_mode: bool,
    pub counts_refused_attempts: bool,
    pub settlement: Option<Box<SettlementConfig>>,
    pub refusal_status: Option<u16>,
    pub refusal_message: Option<String>,
    pub refusal_body: Option<Box<RefusalBody>>,
    pub on_store_error: OnStoreError,
    pub counter_placement: CounterPlacement,
    /// This many Redis replicas must acknowledge a charge before the request is allowed.
    pub required_replica_acks: u8,
}

impl Limit {
    /// Returns whether the limit is a budget or a balance.
    pub fn counts_money(&self) -> bool {
        self.unit == AmountUnit::Money
    }

    pub fn counts_tokens(&self) -> bool {
        matches!(self.cost, CostSource::Tokens(_))
    }

    pub fn is_budget(&self) -> bool {
        self.counts_money() && !self.is_balance()
    }

    pub fn is_balance(&self) -> bool {
        self.numbers.algorithm.kind() == Kind::Balance
    }

    /// Returns whether the limit is `fixed` or a budget, with or without `starts`.
    pub fn has_windows(&self) -> bool {
        matches!(self.numbers.algorithm.kind(), Kind::Fixed | Kind::Anchored)
    }

    pub fn is_retained(&self) -> bool {
        !self.numbers.algorithm.retention().is_zero()
    }

    /// Returns the attribute that selects a row of the limit's tables, if it has any.
    pub fn plan_attribute(&self) -> Option<AttributeId> {
        self.plans.as_ref().map(|plans| plans.attribute())
    }

    /// Returns whether the limit has numbers for a request that names no listed plan.
    pub fn has_default_plan(&self) -> bool {
        self.plans.as_ref().is_none_or(|plans| plans.row(PlanId::DEFAULT).is_some())
    }

    /// Returns the row's value as the policy writes it, or `None` for the default and for a row that is gone.
    pub fn plan_name(&self, plan: PlanId) -> Option<&str> {
        self.plans.as_ref()?.row(plan)?.name.as_deref()
    }

    /// Returns the attributes that select the limit's numbers and windows.
    pub fn number_attributes(&self) -> impl Iterator<Item = AttributeId> {
        self.plan_attribute().into_iter().chain(self.renewal_day_attribute)
    }

    /// Reads an amount that can take the place of this limit's, or `unlimited`.
    pub fn parse_amount(&self, text: &str) -> Result<u64, Diagnostic> {
        if text.contains('/') {
            let message = format!("`{}` has a period, which cannot be changed here", text.trim());
            return Err(yaml::YamlNode::from_text(text).error(message, "give only the amount"));
        }
        let amount = yaml::parse_limit_amount(text, self.unit)?;
        match self.numbers.algorithm.clone().with_amount(amount).amount() {
            nearest if nearest == amount => Ok(amount),
            nearest => Err(yaml::YamlNode::from_text(text).error(
                format!("`{}` is out of range for `{}`", text.trim(), self.label),
                format!("the nearest that it can count is {nearest}"),
            )),
        }
    }

    /// Returns whether the limit counts requests in flight.
    pub fn limits_concurrency(&self) -> bool {
        self.numbers.algorithm.has_concurrency_slots()
    }

    /// Returns the attribute that says whom a code is sent to, or `None` unless this is a `conversion` limit.
    pub fn conversion_recipient(&self) -> Option<AttributeId> {
        self.settlement.as_ref()?.conversion_recipient
    }

    /// Returns whether a one-time code's charge is refunded when its message is sent, or when it is verified.
    pub fn is_refunded_when_verified(&self) -> bool {
        self.settlement.as_ref().is_some_and(|settlement| settlement.refund_on.contains(Outcome::CODE_VERIFIED))
    }

    /// Returns the prefix of the keys of the bans that this limit sets, or `None` if it sets none.
    pub fn ban_prefix(&self) -> Option<&str> {
        if let OverLimitAction::Ban { flag_prefix, .. } = &self.action { Some(flag_prefix) } else { None }
    }

    /// Returns the attribute that the limit's cost or distinct value is read from, if there is one.
    pub fn cost_attribute(&self) -> Option<AttributeId> {
        match &self.cost {
            CostSource::Attribute(id) | CostSource::DistinctValue(id) => Some(*id),
            _ => self.price_attribute(),
        }
    }

    /// Returns the attribute by which the limit's prices are listed, if it has prices.
    pub fn price_attribute(&self) -> Option<AttributeId> {
        match &self.cost {
            CostSource::Prices(prices) => Some(prices.attribute),
            CostSource::Tokens(cost) => cost.price_attribute(),
            CostSource::Provider(prices) => Some(prices.country_attribute),
            _ => None,
        }
    }

    /// Returns the limit's label, followed by its action unless that is `reject`, and by `shadow` if that is set.
    pub fn describe(&self) -> String {
        self.describe_with_label(&self.label)
    }

    pub(super) fn describe_with_label(&self, label: &str) -> String {
        let action = match self.action {
            OverLimitAction::Reject => "",
            OverLimitAction::Tag => ", tag",
            OverLimitAction::Challenge(_) => ", challenge",
            OverLimitAction::Ban { .. } => ", ban",
        };
        format!("{label}{action}{}", if self.is_shadow_mode { ", shadow" } else { "" })
    }

    /// Converts an amount of this limit for display. Millionths of money become currency units.
    pub fn display_amount(&self, amount: u64) -> serde_json::Number {
        let unit = if self.counts_money() { Money::MICROS_PER_UNIT } else { 1 };
        let fraction = (!amount.is_multiple_of(unit)).then(|| Money(amount).to_f64());
        fraction.and_then(serde_json::Number::from_f64).unwrap_or((amount / unit).into())
    }

    /// Returns whether end users may see the limit's numbers. The numbers of budgets, `conversion` limits, shadow
    /// limits and limits that do not reject stay hidden, because they would tell an abuser how much goes unnoticed.
    pub fn is_visible_to_clients(&self) -> bool {
        matches!(self.action, OverLimitAction::Reject)
            && !self.is_shadow_mode
            && !self.counts_money()
            && self.conversion_recipient().is_none()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quota {
    pub amount: u64,
    pub period: Period,
}

/// Holds what can differ between the plans of a limit.
#[derive(Debug)]
pub struct LimitNumbers {
    pub(super) algorithm: Algorithm,
    pub(super) label: String,
}

impl LimitNumbers {
    /// In every label the amount is the last word before the period.
    pub(super) fn replace_amount_in_label(label: &str, amount: &str) -> String {
        let (before_period, period) = label.split_at(label.find('/').unwrap_or(label.len()));
        format!("{} {amount}{period}", before_period.rsplit_once(' ').unwrap_or_default().0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AmountUnit {
    Count,
    /// Amounts are in millionths of a currency unit.
    Money,
    Bytes,
}

impl AmountUnit {
    /// Writes a limit's amount as a policy would.
    pub fn format_limit(self, amount: u64) -> String {
        match (amount, self) {
            (UNLIMITED, _) => "unlimited".into(),
            (_, Self::Money) => Money(amount).to_string(),
            _ => amount.to_string(),
        }
    }
}

#[derive(Debug)]
pub enum OverLimitAction {
    Reject,
    Tag,
    /// The client must solve a captcha, which lifts the limit for this duration, or for one request if it is zero.
    Challenge(Duration),
    /// The client's key is banned. All limits of a rule share one ban record per key, stored under a common prefix.
    Ban {
        durations: Arc<BanDurations>,
        flag_prefix: String,
    },
}

#[derive(Debug)]
pub enum CostSource {
    Caller,
    Constant(u64),
    Attribute(AttributeId),
    Prices(Box<ValueTable>),
    /// A send of a one-time code costs what its provider charges.
    Provider(ProviderPriceSummary),
    /// A `distinct` limit counts the different values of this attribute.
    DistinctValue(AttributeId),
    /// The estimate is charged up front, and is corrected when the outcome reports the usage called `name`.
    Reported {
        name: Box<str>,
        estimate: u64,
    },
    /// A model call's reservation is charged up front, and is corrected when the outcome reports its tokens.
    Tokens(Box<TokenCost>),
}

impl CostSource {
    /// Returns whether the cost is known only when the request has ended.
    pub fn is_settled_by_usage(&self) -> bool {
        matches!(self, Self::Reported { .. } | Self::Tokens(_))
    }
}

/// Says how a request's reported outcome changes what it was charged. Every outcome, listed or not, releases
/// concurrency slots and settles costs that were charged as estimates.
#[derive(Debug)]
pub struct SettlementConfig {
    pub refund_on: OutcomeSet,
    pub reset_on: OutcomeSet,
    /// For a `conversion` limit, this attribute says whom a code is sent to. The outcome `verified` then earns room.
    pub conversion_recipient: Option<AttributeId>,
    pub ticket_expires_after: Duration,
}

impl SettlementConfig {
    pub fn lists_outcome(&self, name: &str) -> bool {
        self.refund_on.names.contains(&name)
            || self.reset_on.names.contains(&name)
            || (self.conversion_recipient.is_some() && name == Outcome::VERIFIED)
    }

    /// Returns whether `refund_on` and `reset_on` list only the outcomes of one-time codes, such as `verified`. It is
    /// normal for such outcomes never to arrive.
    pub fn has_only_otp_outcomes(&self) -> bool {
        let outcome_sets = [&self.refund_on, &self.reset_on];
        let is_otp_outcome = |name| [Outcome::VERIFIED, Outcome::UNDELIVERED].contains(name);
        outcome_sets.iter().all(|outcomes| outcomes.statuses.is_empty() && outcomes.names.iter().all(is_otp_outcome))
            && outcome_sets.iter().any(|outcomes| !outcomes.is_empty())
    }
}
