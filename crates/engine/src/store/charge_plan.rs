//! Defines the charge plan that the engine sends to a store, and the counter readings that the store returns.

use std::{num::NonZeroU64, sync::Arc, time::Duration};

use smallvec::SmallVec;

use super::Key;
use crate::limit::{Algorithm, BanDurations, Kind, PlanId, Time, TimeWindow, WaitTime};

/// Holds all the charges of one request. No two charges have the same key.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ChargePlan {
    pub charges: Vec<Charge>,
    /// The charges refer to these keys of bans and captcha passes by index. Each key appears once.
    pub ban_and_pass_keys: Vec<Key>,
    /// Each entry pairs a ban's index in `ban_and_pass_keys` with an older form of key under which the ban may also be
    /// stored. Only Redis can hold data that old.
    pub legacy_ban_keys: Vec<(usize, Key)>,
    pub mode: ChargePlanMode,
    /// If the request passes, a record of what it was charged is kept under this key, for this long, to allow refunds.
    pub ticket_key_and_lifetime: Option<(Key, Duration)>,
    /// A charge is treated as over its limit if it would delay the request for longer than this.
    pub max_delay: Option<Duration>,
    /// If this is true, an open circuit breaker delays the call until its deadline, and does not fail it at once.
    pub waits_for_recovery: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ChargePlanMode {
    /// The request passes if every enforced charge fits.
    #[default]
    Decide,
    /// The request has already been refused elsewhere, so only [`ChargeEffect::Attempt`] charges are counted.
    Refused,
    /// The counters are read, but nothing is changed.
    DryRun,
}

#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent of each other")]
pub struct Charge {
    pub key: Key,
    pub algorithm: Algorithm,
    /// The amount to count or, for [`Algorithm::Distinct`], the nonzero fingerprint of the value to count.
    pub cost: u64,
    pub effect: ChargeEffect,
    /// If this is true, the request is refused when the charge does not fit.
    pub enforced: bool,
    /// A refund may free capacity at any moment, so a refusal by this charge must not be cached.
    pub refundable: bool,
    /// If this is true, the counted cost is recorded under the request's ticket, so that it can be refunded later.
    pub needs_receipt: bool,
    /// The receipt records this plan, so that the charge is settled under the same numbers.
    pub plan: PlanId,
    /// The receipt records this row of a table of token prices, so that the charge is settled at the same prices.
    pub price_row: PlanId,
    /// If this is true, a full memory store never evicts this counter to make room for ordinary counters.
    pub is_eviction_exempt: bool,
    pub on_store_error: OnStoreError,
    pub placement: CounterPlacement,
    /// This many Redis replicas must confirm the charge before it succeeds.
    pub required_replicas: u8,
    pub ban: Option<ChargeBanLink>,
    pub captcha_pass: Option<ChargeCaptchaPassLink>,
    /// For [`Algorithm::Distinct`], this field holds the value's fingerprint under the previous secret.
    pub previous_secret_fingerprint: Option<NonZeroU64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChargeEffect {
    /// Counts the cost if it fits and the request passes.
    Charge,
    /// Counts the cost even if the request is refused, unless the client is banned.
    Attempt,
    /// Counts the cost if the request passes, even if it does not fit, because the cost has already been spent.
    Add,
    /// Works like [`Self::Add`] for a cost that was spent at the given time, whose window may since have ended.
    AddAt(Time),
    /// Lowers a balance by the cost, even below zero. As after a top-up, the usage then starts again.
    TakeBack,
    /// Subtracts the cost from the most recent charges, if the request passes.
    Credit,
    /// Undoes a charge of the same cost that was made at the given time, if that charge still counts.
    Refund(Time),
    /// Tops up a balance, or gives a `conversion` counter room for more sends, if the request passes. The cost is in the
    /// counter's own units.
    Earn,
    /// Resets the counter to zero.
    Clear,
    /// Leaves the counter unchanged, but records under the ticket a cost already paid from leased quota.
    ReceiptOnly,
}

impl ChargeEffect {
    pub(super) fn time_of_original_charge(self) -> Option<Time> {
        if let Self::Refund(time) | Self::AddAt(time) = self { Some(time) } else { None }
    }
}

/// Selects the backend that stores a counter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CounterPlacement {
    #[default]
    Home,
    Region,
    /// The home backend stores the counter, but this process reserves quota in batches of the given size and spends it
    /// locally. This is valid only for a [`ChargeEffect::Charge`] on a fixed window, with no ban or captcha pass.
    Leased(u64),
}

impl CounterPlacement {
    /// Returns the backend that stores the counter, which is the home backend for a leased counter.
    pub fn with_leased_as_home(self) -> Self {
        if self == Self::Region { self } else { Self::Home }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnStoreError {
    Local,
    Allow,
    Deny,
    Error,
}

/// Links a charge to a client's ban. While the ban is active, the charge's attempts are not counted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ChargeBanLink {
    /// The ban's key is at this index in [`ChargePlan::ban_and_pass_keys`].
    pub ban_key_index: usize,
    /// If durations are given, the charge enforces the ban: it does not fit while the ban is active, and an attempt
    /// over the limit starts a ban and clears the counter.
    pub durations: Option<Arc<BanDurations>>,
}

/// Links a charge to a captcha pass. While the pass is active, a request may exceed the charge's limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ChargeCaptchaPassLink {
    /// The captcha pass's key is at this index in [`ChargePlan::ban_and_pass_keys`].
    pub pass_key_index: usize,
    /// If a duration is given, the client gets a captcha pass for that long, even if the request is refused.
    pub grant_for: Option<Duration>,
}

impl Charge {
    /// Creates an enforced charge on the home backend, which is counted in this process if the store fails.
    pub fn new(key: Key, algorithm: Algorithm, cost: u64) -> Self {
        Self {
            key,
            algorithm,
            cost,
            effect: ChargeEffect::Charge,
            enforced: true,
            refundable: false,
            needs_receipt: false,
            plan: PlanId::DEFAULT,
            price_row: PlanId::DEFAULT,
            is_eviction_exempt: false,
            on_store_error: OnStoreError::Local,
            placement: CounterPlacement::Home,
            required_replicas: 0,
            ban: None,
            captcha_pass: None,
            previous_secret_fingerprint: None,
        }
    }

    /// Returns this charge changed so that it never refuses a request, its counter is exempt from eviction, and it is
    /// not counted locally when Redis fails.
    pub fn into_unenforced_eviction_exempt(self, placement: CounterPlacement) -> Self {
        Self { enforced: false, is_eviction_exempt: true, placement, on_store_error: OnStoreError::Allow, ..self }
    }

    /// Returns whether the cost must be checked against the limit.
    pub(super) fn needs_limit_check(&self) -> bool {
        matches!(self.effect, ChargeEffect::Charge | ChargeEffect::Attempt)
    }

    /// Returns the time of the original charge, if this changes a retained window whose key is no longer current.
    pub(super) fn time_in_ended_window(&self, now: Time) -> Option<Time> {
        let charged_at = self.effect.time_of_original_charge()?;
        let retention = Some(self.algorithm.retention()).filter(|retention| !retention.is_zero())?;
        let end = self.algorithm.window(charged_at)?.end;
        (end..end + retention).contains(&now).then_some(charged_at)
    }

    pub fn is_budget(&self) -> bool {
        self.is_eviction_exempt && self.algorithm.is_fixed_window()
    }

    /// Returns whether this charges a balance that instances may move between the keys of two secrets.
    pub fn is_movable_balance(&self) -> bool {
        self.algorithm.kind() == Kind::Balance && self.key.under_previous_secret().is_some()
    }

    /// Returns whether the request is refused when the store cannot count this charge.
    pub(super) fn fails_closed(&self) -> bool {
        self.enforced && self.on_store_error == OnStoreError::Deny
    }
}

impl ChargePlan {
    pub fn from_charges(charges: Vec<Charge>, mode: ChargePlanMode) -> Arc<Self> {
        Arc::new(Self { charges, mode, ..Self::default() })
    }

    /// Adds the key of a ban or captcha pass to the plan unless it is already there, and returns its index.
    pub fn add_ban_or_pass_key(&mut self, key: Key) -> usize {
        self.ban_and_pass_keys.iter().rposition(|existing| *existing == key).unwrap_or_else(|| {
            self.ban_and_pass_keys.push(key);
            self.ban_and_pass_keys.len() - 1
        })
    }

    /// Works like [`Self::add_ban_or_pass_key`], for a ban that may also be stored under `legacy_keys`.
    pub fn add_ban_with_legacy_keys(&mut self, key: Key, legacy_keys: impl IntoIterator<Item = Key>) -> usize {
        let flag = self.add_ban_or_pass_key(key);
        for entry in legacy_keys.into_iter().map(|key| (flag, key)) {
            if !self.legacy_ban_keys.contains(&entry) {
                self.legacy_ban_keys.push(entry);
            }
        }
        flag
    }

    pub fn allows_request_given(&self, readings: &[Option<CounterReading>]) -> bool {
        let allows_request = |(charge, reading): (&Charge, &Option<CounterReading>)| {
            reading.map_or(!charge.fails_closed(), |reading| reading.cost_fits || !charge.enforced)
        };
        self.mode == ChargePlanMode::Decide && self.charges.iter().zip(readings).all(allows_request)
    }

    pub fn takes_concurrency_slots(&self) -> bool {
        self.mode == ChargePlanMode::Decide
            && self.charges.iter().any(|charge| charge.algorithm.has_concurrency_slots())
    }

    /// Returns the charges to record under the request's ticket for later refunds, each with the cost that it counted.
    pub fn charges_with_receipts<'p>(
        &'p self,
        readings: &'p [Option<CounterReading>],
    ) -> impl Iterator<Item = (&'p Charge, u64)> {
        let charges = self.charges.iter().zip(readings).filter(|(charge, _)| charge.needs_receipt);
        charges.filter_map(|(charge, reading)| Some((charge, reading.as_ref()?.cost_added_by_charge)))
    }

    /// Returns the record of counted costs to store under the ticket of a request that passed at `now`.
    pub(super) fn receipts(&self, readings: &[Option<CounterReading>], now: Time) -> ChargeReceipts {
        let receipt = |(charge, cost): (&Charge, _)| Receipt {
            key: charge.key.clone(),
            cost,
            plan: charge.plan,
            price_row: charge.price_row,
        };
        let counted_costs = self.charges_with_receipts(readings).map(receipt).collect();
        ChargeReceipts { charged_at: now, slots_renewed_at: now, counted_costs }
    }

    /// Returns whether the charge plan only reads or settles charges, which a store allows even when it is out of
    /// memory.
    pub(super) fn is_allowed_when_store_full(&self) -> bool {
        self.mode == ChargePlanMode::DryRun
            || !self
                .charges
                .iter()
                .any(|charge| charge.needs_limit_check() || charge.effect == ChargeEffect::ReceiptOnly)
    }

    /// Returns a charge plan that refunds what this one's [`ChargeEffect::Charge`] charges counted. Attempts stay
    /// counted.
    pub fn undo_plan(&self, readings: &[Option<CounterReading>]) -> Arc<Self> {
        self.refund_plan(readings, |charge| charge.effect == ChargeEffect::Charge)
    }

    /// Returns a charge plan that refunds what was counted by the charges that `should_refund` selects.
    pub(super) fn refund_plan(
        &self,
        readings: &[Option<CounterReading>],
        should_refund: impl Fn(&Charge) -> bool,
    ) -> Arc<Self> {
        let refunds = self.charges.iter().zip(readings).filter_map(|(charge, reading)| {
            let CounterReading { cost_added_by_charge: counted, read_at: at, .. } =
                reading.filter(|reading| reading.cost_added_by_charge > 0)?;
            should_refund(charge).then(|| Charge {
                cost: counted,
                effect: ChargeEffect::Refund(at),
                needs_receipt: false,
                ban: None,
                captcha_pass: None,
                required_replicas: 0,
                ..charge.clone()
            })
        });
        Self::from_charges(refunds.collect(), ChargePlanMode::Decide)
    }
}

/// Holds one reading for each charge, in order. A reading is `None` if the store failed and nothing counted the charge.
pub type CounterReadings = SmallVec<[Option<CounterReading>; 1]>;

/// Describes a counter after a charge plan has been applied to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CounterReading {
    /// This is true if the charge allows the request to pass.
    pub cost_fits: bool,
    /// This is the charge's cost if it was counted, and 0 otherwise.
    pub cost_added_by_charge: u64,
    pub used: u64,
    /// This is the limit's capacity, or for a balance what it held after its latest top-up.
    pub capacity: u64,
    /// This is the open window, or for a balance the time since its latest top-up. It is [`TimeWindow::ALWAYS`] for a
    /// kind that has no windows.
    pub window: TimeWindow,
    /// The counter was last changed under this plan, if it records one.
    pub recorded_plan: Option<PlanId>,
    pub remaining: u64,
    /// The counter's remaining allowance next increases after this much time.
    pub reset_after: Duration,
    /// A request of the same cost is within the limit again after this wait.
    pub retry_after: WaitTime,
    /// The request must be delayed for this long before it proceeds.
    pub delay: Duration,
    /// If the charge's ban is active, it lasts for this much longer.
    pub ban_remaining: Option<WaitTime>,
    /// This is true if the charge has just set its ban or, in a dry run, would set it.
    pub starts_ban: bool,
    /// The reading was taken at this time, by the store's clock.
    pub read_at: Time,
    /// This is true if the local fallback produced the reading in place of Redis.
    pub is_fallback: bool,
}

impl CounterReading {
    /// Returns the reading as it would be after `age` has passed, with its waits shortened.
    pub fn with_waits_shortened_by(self, age: Duration) -> Self {
        let shortened =
            |wait| if let WaitTime::For(wait) = wait { WaitTime::For(wait.saturating_sub(age)) } else { wait };
        Self {
            reset_after: self.reset_after.saturating_sub(age),
            retry_after: shortened(self.retry_after),
            ban_remaining: self.ban_remaining.map(shortened),
            starts_ban: false,
            read_at: self.read_at + age,
            ..self
        }
    }
}

/// Records the charges of one ticket, so that they can be settled when the outcome is reported.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ChargeReceipts {
    pub charged_at: Time,
    /// The ticket's concurrency slots were last acquired or renewed at this time.
    pub slots_renewed_at: Time,
    pub counted_costs: Vec<Receipt>,
}

/// Records the cost that a request added to one counter.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Receipt {
    pub key: Key,
    pub cost: u64,
    pub plan: PlanId,
    pub price_row: PlanId,
}

/// Describes how to extend the ticket of a request that is still in progress.
#[derive(Debug, Default)]
pub struct TicketRenewal {
    pub lifetime: Duration,
    /// Each entry gives the counter key, amount and `expire_after` of concurrency slots to renew.
    pub concurrency_slots: Vec<(Key, u64, Duration)>,
}
