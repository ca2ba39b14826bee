//! Holds a policy's settings for one-time codes: the purposes of the codes, and the routes by which they are sent.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{SmsProvider, TimeOfDayRange};
use crate::request::AttributeId;

#[derive(Debug)]
pub struct OtpConfig {
    pub purposes: Vec<OtpPurpose>,
    pub providers: Vec<SmsProvider>,
    pub(super) operation_attribute: AttributeId,
    pub(super) purpose_attribute: AttributeId,
    pub channel_attribute: AttributeId,
    /// This is true if the policy declares a `channel` of its own, whose value is then left to the caller.
    pub has_own_channel_attribute: bool,
}

impl OtpConfig {
    /// A policy with one-time codes has three built-in attributes, named `operation`, `purpose` and `channel`.
    pub const OPERATION_ATTRIBUTE: &str = "operation";
    pub const PURPOSE_ATTRIBUTE: &str = "purpose";
    pub const CHANNEL_ATTRIBUTE: &str = "channel";

    /// The `operation` attribute is either `send` or `verify`.
    pub const SEND_OPERATION: &str = "send";
    pub const VERIFY_OPERATION: &str = "verify";

    /// The code replaces this placeholder in a message's text or in a template's parameter.
    pub const CODE_PLACEHOLDER: &str = "{code}";
}

/// Says whether a code is sent as a text message or read out in a call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Channel {
    #[default]
    Sms,
    Voice,
}

impl Channel {
    pub const ALL: [Self; 2] = [Self::Sms, Self::Voice];

    pub fn name(self) -> &'static str {
        match self {
            Self::Sms => "sms",
            Self::Voice => "voice",
        }
    }

    /// Ignores letter case and surrounding spaces.
    pub fn from_name(name: &[u8]) -> Option<Self> {
        Self::ALL.into_iter().find(|channel| name.trim_ascii().eq_ignore_ascii_case(channel.name().as_bytes()))
    }
}

/// Holds the settings for one use of one-time codes, such as logging in or confirming a payment.
#[derive(Debug)]
pub struct OtpPurpose {
    pub name: String,
    /// This attribute holds the phone number that the code is sent to.
    pub phone_attribute: AttributeId,
    pub(super) text_routes: Routes,
    pub route_order: RouteOrder,
    /// The purpose makes no calls if this is `None`.
    pub voice: Option<VoiceConfig>,
    pub code_length: u32,
    pub ttl: Duration,
    /// This many wrong guesses lock the phone number for `lock_duration`.
    pub max_wrong_guesses: u64,
    pub lock_duration: Duration,
}

impl OtpPurpose {
    /// Returns the name under which operators see this purpose's wrong guesses, as if a rule counted them.
    pub fn rule_name(&self) -> String {
        format!("codes.{}", self.name)
    }

    /// Returns whether recent results decide which provider goes first. Calls always keep the listed order.
    pub fn routes_by_results(&self, channel: Channel) -> bool {
        self.route_order == RouteOrder::Best && channel == Channel::Sms
    }

    /// Returns the providers to try for a country, in the policy's order. An empty route means that the country is not
    /// served.
    pub fn route(&self, channel: Channel, country: &str) -> &[SmsRouteStep] {
        self.routes(channel).and_then(|routes| routes.get(Some(country))).map_or(&[], Vec::as_slice)
    }

    /// Returns every provider that this purpose may try in any country, each with its text or template.
    pub(super) fn all_route_steps(&self, channel: Channel) -> impl Iterator<Item = &SmsRouteStep> {
        self.routes(channel).into_iter().flat_map(|routes| &routes.0).flat_map(|(_, steps)| steps)
    }

    fn routes(&self, channel: Channel) -> Option<&Routes> {
        match channel {
            Channel::Sms => Some(&self.text_routes),
            Channel::Voice => self.voice.as_ref().map(|voice| &voice.routes),
        }
    }
}

/// Says which provider of a route is tried first for a text message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RouteOrder {
    #[default]
    AsListed,
    /// The provider that has lately cost the least for each verified code goes first.
    Best,
}

/// Says where and when a purpose reads its codes out in a call.
#[derive(Debug)]
pub struct VoiceConfig {
    /// There is a route for each country that may be called, and no default route.
    pub(super) routes: Routes,
    /// A send becomes a call once the code has had this many messages. If this is `None`, the caller must ask.
    pub after_messages: Option<u64>,
    /// A send becomes a call by itself only during these hours, in every time zone of the number.
    pub hours: TimeOfDayRange,
}

pub(super) type Routes = ByCountry<Vec<SmsRouteStep>>;

/// A country is a two-letter code such as `CN`. `None` stands for every country that has no entry of its own.
pub type CountryOrDefault<'c> = Option<&'c str>;

#[derive(Clone, Debug)]
pub struct ByCountry<T>(pub Vec<(CountryOrDefault<'static>, T)>);

impl<T> ByCountry<T> {
    pub const EMPTY: Self = Self(Vec::new());

    pub fn countries(&self) -> impl Iterator<Item = CountryOrDefault<'static>> {
        self.0.iter().map(|&(country, _)| country)
    }

    /// Returns the country's own value, or else the default value.
    pub fn get(&self, country: CountryOrDefault<'_>) -> Option<&T> {
        let find = |wanted| self.0.iter().find(|(country, _)| *country == wanted);
        find(country).or_else(|| find(None)).map(|(_, value)| value)
    }
}

/// Names one provider to try for a message, and the content to give that provider.
#[derive(Debug)]
pub struct SmsRouteStep {
    /// This index points into [`OtpConfig::providers`].
    pub provider_index: usize,
    /// The content is a text that contains `{code}`, or a template's id if the provider takes templates.
    pub text_or_template_id: String,
    /// The price is in millionths. Either every step of a policy has one, or none has.
    pub price: Option<u64>,
}
