//! Charges the spending budgets for each call to an SMS provider before the call is made.
//!
//! The charge of the send request itself is the prepayment, and covers one call. The OTP store marks the prepayment as
//! used before that call begins, so an instance that takes the message over does not use it again. Every further call
//! is a repeat and is charged separately. A charge is refunded only if the provider certainly did not bill the call.
//!
//! If the prepayment is used for a provider with another price, the difference is charged before the call, or refunded
//! after it.

use serde::{Deserialize, Serialize};
use tidegate_engine::{
    engine::{Decision, RepeatedBudgetCharge, RepeatedChargeError, StoreDown},
    limit::Time,
    policy::{Channel, CostSource, OtpConfig, OtpPurpose},
    request::{Request, RequestField},
};

use super::{
    OtpDomain, OtpService,
    message_details::QueuedSmsDetails,
    store::{ClaimedSms, SmsQueueId},
};

/// A queued SMS stores at most this many bytes of the attributes of the request that asked for it.
const MAX_STORED_ATTRIBUTE_BYTES: usize = 2048;

/// Records what a send's budgets were charged. The JSON form is stored.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Prepayment {
    /// The budgets have a `cost` of their own, which is the same for every provider.
    Cost(u64),
    /// The budgets were charged the first provider's price, at this time on the store's clock.
    ProviderPrice { price: u64, charged_at: u64 },
}

impl Prepayment {
    /// Returns `None` if no budget was charged.
    pub fn from_decision(decision: &Decision<'_>) -> Option<Self> {
        let charges = decision.limit_statuses.iter().zip(&decision.charge_plan.charges);
        let budgets = charges.filter(|(status, _)| status.limit.counts_money());
        let (status, charge) =
            budgets.min_by_key(|(status, _)| !matches!(status.limit.cost, CostSource::Provider(_)))?;
        Some(match status.limit.cost {
            CostSource::Provider(_) => Self::ProviderPrice {
                price: charge.cost,
                charged_at: status.reading.map_or(0, |reading| reading.read_at.0),
            },
            _ => Self::Cost(charge.cost),
        })
    }
}

/// A message that is about to be given to a provider.
pub struct BilledMessage<'m> {
    pub otp_domain: &'m OtpDomain,
    pub queue: &'m SmsQueueId,
    pub claimed: &'m ClaimedSms,
    pub details: &'m QueuedSmsDetails,
    pub provider_price: Option<u64>,
    pub is_first_local_call: bool,
}

impl BilledMessage<'_> {
    /// Returns what the call costs its budgets, or its provider's price if it has no budget.
    pub fn cost(&self) -> u64 {
        match self.details.prepayment {
            Some(Prepayment::Cost(cost)) => cost,
            Some(Prepayment::ProviderPrice { price, .. }) => self.provider_price.unwrap_or(price),
            None => self.provider_price.unwrap_or(0),
        }
    }

    /// Rebuilds the send's request, with this channel and provider's price.
    ///
    /// A message without stored attributes still has its phone number and purpose, which is all that most budgets need.
    /// If a budget may need other attributes, only this instance's first call is allowed, so that the message is not
    /// lost when another instance dies.
    fn request(&self, channel: Channel, price: Option<u64>) -> Result<Request<'_>, SmsPaymentError> {
        let Self { otp_domain, details, .. } = self;
        let purpose = otp_domain.purpose(&details.purpose).ok_or(SmsPaymentError::UnknownBudgets)?;
        let implied_names = implied_attribute_names(otp_domain, purpose);
        let implied = implied_names.into_iter().zip([OtpConfig::SEND_OPERATION, &purpose.name, &details.number]);
        let stored = details.other_attributes.iter().flatten().map(|(name, value)| (&**name, &**value));
        let attributes = stored.filter(|(name, _)| !implied_names.contains(name)).chain(implied);
        let supplied = attributes.map(|(name, value)| RequestField::new(name.as_bytes(), value.as_bytes())).collect();
        let mut request = Request { supplied_attributes: supplied, provider_price: price, ..Request::default() };
        otp_domain.set_channel_attribute(&mut request, Some(channel));
        let is_complete = details.other_attributes.is_some() || otp_domain.domain.has_all_budget_attributes(&request);
        if is_complete || self.is_first_local_call { Ok(request) } else { Err(SmsPaymentError::UnknownBudgets) }
    }
}

/// Records how the spending budgets were charged for one call to an SMS provider.
pub enum SmsBudgetPayment {
    /// Nothing was charged, because the policy has no budget.
    Free,
    /// The provider call is covered by what the budgets were charged when the SMS was requested.
    Prepayment {
        /// This was charged on top, because the provider costs more than the one that was planned.
        increase: Option<Box<RepeatedBudgetCharge>>,
    },
    /// An earlier provider call used up the charge made when the SMS was requested, so this call was charged anew.
    Repeat(Box<RepeatedBudgetCharge>),
}

#[derive(Debug, thiserror::Error)]
pub enum SmsPaymentError {
    #[error(transparent)]
    Repeat(#[from] RepeatedChargeError),
    #[error("its budgets need attributes that were not kept")]
    UnknownBudgets,
}

/// Returns the names of the attributes that a queued message implies: its operation, purpose and phone number.
fn implied_attribute_names<'o>(otp_domain: &'o OtpDomain, purpose: &OtpPurpose) -> [&'o str; 3] {
    let phone = &otp_domain.domain.policy.schema[purpose.phone_attribute].name;
    [OtpConfig::OPERATION_ATTRIBUTE, OtpConfig::PURPOSE_ATTRIBUTE, phone]
}

/// Returns the request's attributes that a later call to a provider needs to find its budgets and its price, except
/// those that the message implies. Returns `None` if the policy has no budget, or if they are too long to store.
pub fn budget_attributes_to_store(
    otp_domain: &OtpDomain,
    purpose: &OtpPurpose,
    request: &Request<'_>,
) -> Option<Vec<(String, String)>> {
    let schema = otp_domain.domain.has_budgets().then_some(&otp_domain.domain.policy.schema)?;
    let implied_names = implied_attribute_names(otp_domain, purpose);
    let declared = request.supplied_attributes.iter().filter_map(|field| {
        let name =
            str::from_utf8(field.name).ok().filter(|name| *name != "captcha_token" && !implied_names.contains(name))?;
        schema.find(name).map(|_| (name.to_owned(), String::from_utf8_lossy(field.value).into_owned()))
    });
    let declared: Vec<_> = declared.collect();
    (declared.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>() <= MAX_STORED_ATTRIBUTE_BYTES)
        .then_some(declared)
}

impl OtpService {
    pub(super) async fn pay_for_provider_call(
        &self,
        message: &BilledMessage<'_>,
    ) -> Result<SmsBudgetPayment, SmsPaymentError> {
        let BilledMessage { otp_domain, queue, claimed, details, .. } = *message;
        if !otp_domain.domain.has_budgets() {
            return Ok(SmsBudgetPayment::Free);
        }
        // A message that is back in the queue after a receipt has used its prepayment, whatever its new entry says.
        let has_prepayment = details.undelivered_by.is_empty()
            && self
                .store
                .mark_upfront_charge_used(queue, claimed)
                .await
                .map_err(|_| RepeatedChargeError::from(StoreDown))?;
        if !has_prepayment {
            return Box::pin(self.charge_repeat(message)).await.map(|charge| SmsBudgetPayment::Repeat(charge.into()));
        }
        let increase = match details.prepayment {
            Some(Prepayment::ProviderPrice { price, .. }) if price < message.cost() => message.cost() - price,
            _ => return Ok(SmsBudgetPayment::Prepayment { increase: None }),
        };
        let charge_increase = async {
            Ok(self
                .engine
                .charge_price_increase(&otp_domain.domain, &message.request(details.decided_channel(), Some(increase))?)
                .await?
                .into())
        };
        let charged = Box::pin(charge_increase).await;
        if charged.is_err() {
            self.store.mark_upfront_charge_unused(queue, claimed).await.ok();
        }
        charged.map(|increase| SmsBudgetPayment::Prepayment { increase: Some(increase) })
    }

    /// Keeps the payment for a call that may have been billed, less what a cheaper provider has saved.
    pub(super) async fn keep_payment(&self, payment: SmsBudgetPayment, message: &BilledMessage<'_>) {
        if let SmsBudgetPayment::Prepayment { .. } = payment
            && let Some(Prepayment::ProviderPrice { price, charged_at }) = message.details.prepayment
            && price > message.cost()
            && let Ok(request) = message.request(message.details.decided_channel(), Some(price - message.cost()))
        {
            Box::pin(self.engine.refund_price_decrease(&message.otp_domain.domain, &request, Time(charged_at))).await;
        }
    }

    /// Refunds a call that the provider certainly did not bill. If the store fails, the charge is kept.
    pub(super) async fn refund_payment(&self, payment: SmsBudgetPayment, message: &BilledMessage<'_>) {
        let charge = match payment {
            SmsBudgetPayment::Free => None,
            SmsBudgetPayment::Prepayment { increase } => {
                self.store.mark_upfront_charge_unused(message.queue, message.claimed).await.ok();
                increase
            }
            SmsBudgetPayment::Repeat(charge) => Some(charge),
        };
        if let Some(charge) = charge {
            Box::pin(self.engine.undo_charges(&charge.charge_plan, &charge.readings)).await;
        }
    }

    async fn charge_repeat(&self, message: &BilledMessage<'_>) -> Result<RepeatedBudgetCharge, SmsPaymentError> {
        let domain = &message.otp_domain.domain;
        let charge_result = match message.request(message.details.channel, message.provider_price) {
            Ok(request) => self.engine.charge_budgets_again(domain, &request).await.map_err(Into::into),
            Err(error) => Err(error),
        };
        let result = match &charge_result {
            Ok(_) => "charged",
            Err(SmsPaymentError::Repeat(RepeatedChargeError::StoreDown(_))) => "unavailable",
            Err(_) => "refused",
        };
        metrics::counter!("tidegate_code_repeats_total", "domain" => domain.policy.domain.clone(), "result" => result)
            .increment(1);
        charge_result
    }
}
