//! Works out what a request costs a budget that is charged the providers' prices.

use super::{Channel, InvalidRequestReason, OtpConfig, RouteOrder};
use crate::request::{AttributeId, AttributeSchema, NormalizedValue, RequestAttributes, country_of};

/// Describes the providers' prices to code that has no request.
#[derive(Clone, Copy, Debug)]
pub struct ProviderPriceSummary {
    /// The prices depend on this attribute, which is the country of the first purpose's number.
    pub country_attribute: AttributeId,
    pub lowest_price: u64,
}

impl OtpConfig {
    /// Returns `None` if the providers have no prices.
    pub(super) fn price_summary(&self, schema: &AttributeSchema) -> Option<ProviderPriceSummary> {
        let steps =
            self.purposes.iter().flat_map(|purpose| Channel::ALL.map(|channel| purpose.all_route_steps(channel)));
        let lowest_price = steps.flatten().filter_map(|step| step.price).min()?;
        let phone = &schema[self.purposes.first()?.phone_attribute].name;
        Some(ProviderPriceSummary { country_attribute: schema.find(&format!("{phone}.country"))?, lowest_price })
    }

    /// Returns the price of the first provider on a send's route, which under `route: best` is taken to be the
    /// cheapest. If the request names no purpose, the highest such price is returned. A verification is free, as is a
    /// text that no provider would get. Returns `None` for a request with no number, which is not about a code.
    pub fn listed_price(&self, attributes: &RequestAttributes<'_>) -> Result<Option<u64>, InvalidRequestReason> {
        let text_of = |id| {
            Ok::<_, InvalidRequestReason>(match attributes.get(id)?.first().map(|value| &value.normalized) {
                Some(NormalizedValue::Text(text)) => Some(&**text),
                _ => None,
            })
        };
        if text_of(self.operation_attribute)? == Some(Self::VERIFY_OPERATION.as_bytes()) {
            return Ok(Some(0));
        }
        let wanted_purpose = text_of(self.purpose_attribute)?;
        let channel = if self.has_own_channel_attribute { None } else { text_of(self.channel_attribute)? };
        let channel = channel.and_then(Channel::from_name).unwrap_or_default();
        let (mut highest, mut is_served) = (None, false);
        for purpose in &self.purposes {
            if wanted_purpose.is_none_or(|name| name == purpose.name.as_bytes())
                && let Some(number) = text_of(purpose.phone_attribute)?
            {
                let route = purpose.route(channel, country_of(number).unwrap_or_default());
                let is_best = purpose.route_order == RouteOrder::Best && channel == Channel::Sms;
                let first = if is_best { route.iter().min_by_key(|step| step.price) } else { route.first() };
                is_served |= first.is_some();
                highest = highest.max(Some(first.and_then(|step| step.price).unwrap_or(0)));
            }
        }
        if channel == Channel::Voice && highest.is_some() && !is_served {
            return Err(InvalidRequestReason::Unlisted(self.channel_attribute));
        }
        Ok(highest)
    }
}
