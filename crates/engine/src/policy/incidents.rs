//! Names the kinds of incident that raise alerts, and says which of them can happen under a policy.

use serde::{Deserialize, Serialize};

use super::{CostSource, Limit, Outcome, Policy};
use crate::request::{AttributeKind, AttributeSource};

/// An incident is a fault or an attack that lasts for a while. The names are stored, and so must not change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum IncidentKind {
    SendSurge,
    LowConversion,
    ProviderDown,
    BanWave,
}

impl IncidentKind {
    pub const ALL: [Self; 4] = [Self::SendSurge, Self::LowConversion, Self::ProviderDown, Self::BanWave];

    pub fn name(self) -> &'static str {
        match self {
            Self::SendSurge => "send_surge",
            Self::LowConversion => "low_conversion",
            Self::ProviderDown => "provider_down",
            Self::BanWave => "ban_wave",
        }
    }
}

impl Policy {
    /// Returns the kinds of incident that can happen under this policy, and that it has not turned off.
    pub fn watched_incidents(&self) -> Vec<IncidentKind> {
        let limits = || self.rules.iter().flat_map(|rule| &rule.limits);
        let can_happen = |kind: &IncidentKind| match kind {
            IncidentKind::SendSurge => self.otp.is_some() || limits().any(|limit| self.counts_messages(limit)),
            IncidentKind::LowConversion => self.otp.is_some() || limits().any(Limit::lists_verified),
            IncidentKind::ProviderDown => self.otp.is_some(),
            IncidentKind::BanWave => limits().any(|limit| limit.ban_prefix().is_some() && !limit.is_shadow_mode),
        };
        IncidentKind::ALL.into_iter().filter(|kind| !self.muted_incidents.contains(kind)).filter(can_happen).collect()
    }

    /// Returns whether each request that `limit` counts is a message that the application sends. That is so if the
    /// limit waits for a code to be verified, or is a budget that is priced by a phone number.
    pub fn counts_messages(&self, limit: &Limit) -> bool {
        let is_priced_by_phone = || match &limit.cost {
            CostSource::Prices(prices) => {
                let attribute = &self.schema[prices.attribute];
                matches!(attribute.kind, AttributeKind::Phone(_))
                    || matches!(attribute.sources[..], [AttributeSource::Phone(_)])
            }
            _ => false,
        };
        limit.lists_verified() || (limit.counts_money() && is_priced_by_phone())
    }
}

impl Limit {
    pub(crate) fn lists_verified(&self) -> bool {
        self.settlement.as_ref().is_some_and(|settlement| settlement.lists_outcome(Outcome::VERIFIED))
    }
}
