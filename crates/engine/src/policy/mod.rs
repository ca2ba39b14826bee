//! Defines a policy, which is validated when it is loaded and is immutable afterwards. Only the `yaml` module knows the
//! file format.

mod bandwidth;
mod condition;
mod counter_names;
mod data_files;
mod diagnostic;
mod effective_limit;
mod files;
mod incidents;
mod index;
mod key_amounts;
mod limit;
mod limit_overrides;
mod matching;
mod otp;
mod outcome;
mod placeholder;
mod plan_table;
mod provider_prices;
mod refusal_body;
mod refusal_page;
mod rule;
mod services;
mod sms_provider;
mod time_of_day;
mod token_cost;
mod value_table;
mod written;
mod yaml;

pub use bandwidth::{Bandwidth, BandwidthLimit};
pub use condition::{Condition, ConditionAlternative, ValuePatterns};
pub use counter_names::{DeclaredToStoredCounterNames, LimitRestartedByEdit, PolicyEditEffects};
pub use data_files::{DataFileContent, DataFiles};
pub use diagnostic::{Diagnostic, FileDiagnostic, Severity, SourcePosition};
pub use effective_limit::EffectiveLimit;
pub use files::{FileVersion, LoadedPolicy, PolicyFilesByDomain, list_policy_files, read_policy_file};
pub use incidents::IncidentKind;
pub use key_amounts::{KeyAmount, KeyAmountId, KeyAmounts};
pub use limit::{AmountUnit, CostSource, Limit, LimitNumbers, OverLimitAction, Quota, SettlementConfig};
pub use limit_overrides::LimitOverrides;
pub use matching::{BlockOrigin, InvalidRequestReason, RuleKeyPart, RuleMatch, RuleSelection};
pub use otp::{ByCountry, Channel, OtpConfig, OtpPurpose, RouteOrder, SmsRouteStep, VoiceConfig};
pub use outcome::{Outcome, OutcomeSet};
pub use placeholder::{Placeholder, PlaceholderValue, fill_in_message};
pub use plan_table::{PlanRow, PlanTable};
pub use provider_prices::ProviderPriceSummary;
pub use refusal_body::RefusalBody;
pub use refusal_page::RefusalPage;
pub use rule::{IfKeyMissing, Rule};
pub use services::{
    AlertFormat, AlertWebhook, CaptchaConfig, CaptchaProvider, EnvVariable, WebhookAddress, is_http_url,
};
pub use sms_provider::{ReceiptSource, SmsProvider, SmsProviderSettings, SmsProviderWarning};
pub use time_of_day::TimeOfDayRange;
pub use token_cost::{CountedTokens, TokenCost};
pub use value_table::ValueTable;
pub use written::{WrittenEntry, WrittenPolicy, WrittenRule, WrittenValue};
pub use yaml::{
    NodeValue, OnDuplicateKey, SmsProviderType, YamlFields, YamlNode, parse_count, parse_documents, parse_duration,
    parse_money, parse_network, parse_policy, parse_with_files, parse_with_providers, read_by_country,
    read_env_variable, read_http_url, read_identifier, read_webhook_address, unknown_word_help,
};

use jiff::tz::TimeZone;

use crate::request::AttributeSchema;

#[derive(Debug)]
pub struct Policy {
    pub domain: String,
    pub time_zone: TimeZone,
    pub header_style: RateLimitHeaderStyle,
    pub refusal_page: RefusalPage,
    pub refusal_body: Option<RefusalBody>,
    pub schema: AttributeSchema,
    pub block_condition: Condition,
    pub allow_condition: Condition,
    pub rules: Vec<Rule>,
    rule_index: index::RuleIndex,
    /// This is true if any rule has a bandwidth limit.
    pub has_bandwidth_limits: bool,
    /// This is true if any condition tests the time of day or the weekday.
    pub tests_time: bool,
    pub challenge: Option<CaptchaConfig>,
    pub alert_webhooks: Option<Vec<AlertWebhook>>,
    /// These kinds of incident raise no alerts, because `alert_on` turns them off.
    muted_incidents: Vec<IncidentKind>,
    pub otp: Option<OtpConfig>,
    /// These eight hex digits change with any value in the file, but not with its comments, spacing or line ends.
    pub digest: String,
    pub written: WrittenPolicy,
}

impl Policy {
    /// Returns the name of an attribute whose values must not be recoverable from a store, if the policy has any. The
    /// captcha token does not count, because it is random and so needs no hashing secret.
    pub fn first_private_attribute_name(&self) -> Option<&str> {
        let token = self.challenge.as_ref().map(|challenge| challenge.token_attribute);
        let mut attributes = self.schema.iter().filter(|&(id, _)| Some(id) != token);
        attributes.find(|(_, attribute)| attribute.kind.is_private()).map(|(_, attribute)| attribute.name.as_str())
    }
}

/// Selects the response headers that tell clients about their quota.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RateLimitHeaderStyle {
    #[default]
    None,
    Ietf,
    Legacy,
}
