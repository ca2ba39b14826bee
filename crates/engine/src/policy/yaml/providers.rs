//! Reads a policy's `providers` section. The keys that all SMS providers share are read here, and each
//! [`SmsProviderType`] reads its own keys.

use std::{collections::BTreeSet, time::Duration};

use super::{
    Diagnostics,
    node::{YamlFields, YamlNode},
    otp_routes::read_by_country,
    quantities,
    services::{read_env_variable, read_http_url},
};
use crate::policy::{
    AmountUnit, Diagnostic, Quota, ReceiptSource, SmsProvider, SmsProviderSettings, SmsProviderWarning, otp::ByCountry,
};

/// The default timeout is long, because a message that is retried too early may arrive twice.
const DEFAULT_SMS_TIMEOUT: Duration = Duration::from_secs(20);
const DEFAULT_BREAKER_OPEN_TIME: Duration = Duration::from_secs(15);
const DEFAULT_SMS_CONCURRENCY: usize = 256;
const MAX_SMS_CONCURRENCY: u64 = 20_000;

const COMMON_SMS_PROVIDER_KEYS: &[&str] =
    &["type", "rate", "concurrency", "timeout", "rest", "receipts", "prices", "voice_prices"];

/// Tells the policy parser about one type of SMS provider. The engine has no types of its own: the caller of
/// [`parse_with_providers`](super::parse_with_providers) supplies them.
pub struct SmsProviderType {
    /// A provider selects this type by giving this name in its `type` key.
    pub name: &'static str,
    /// The type accepts these keys besides the keys that all providers share.
    pub extra_yaml_keys: &'static [&'static str],
    /// If true, the provider sends only pre-approved templates, so each message carries a template's id instead of a
    /// text. Such a type also lists `template` in `extra_yaml_keys`.
    pub takes_templates: bool,
    /// If true, the provider can also read a code out in a call.
    pub can_call: bool,
    /// The parser reports this warning for every provider of this type.
    pub warning: Option<SmsProviderWarning>,
    pub read_settings: SmsSettingsReader,
}

/// Reads the keys of one type of provider, given the provider's YAML map and that map's checked fields.
type SmsSettingsReader = fn(&YamlNode, &YamlFields<'_>) -> Result<Box<dyn SmsProviderSettings>, Diagnostic>;

/// Reads one entry of a policy's `providers` section.
pub fn read_sms_provider(
    name: &YamlNode,
    node: &YamlNode,
    types: &[SmsProviderType],
    diagnostics: &mut Diagnostics,
) -> Result<SmsProvider, Diagnostic> {
    let is_type = |key: &YamlNode| key.trimmed_text("a key").is_ok_and(|key| key.eq_ignore_ascii_case("type"));
    let Some((_, type_node)) = node.entries("a provider")?.iter().find(|(key, _)| is_type(key)) else {
        // The `type` key may be misspelt, and the error for an unknown key suggests the right spelling.
        let own_keys = types.iter().flat_map(|provider_type| provider_type.extra_yaml_keys);
        let all_keys: BTreeSet<_> = own_keys.chain(COMMON_SMS_PROVIDER_KEYS).copied().collect();
        node.fields("a provider", &Vec::from_iter(all_keys))?;
        return Err(node.error("a provider needs `type`", "add one such as `type: webhook`"));
    };
    let types_by_name: Vec<_> = types.iter().map(|provider_type| (provider_type.name, provider_type)).collect();
    let provider_type = type_node.read_choice(&types_by_name)?;
    let fields =
        node.fields("a provider of this type", &[COMMON_SMS_PROVIDER_KEYS, provider_type.extra_yaml_keys].concat())?;
    let settings = (provider_type.read_settings)(node, &fields)?;
    if let Some(SmsProviderWarning { message, help }) = provider_type.warning {
        diagnostics.add(type_node.error(message, help).into_warning());
    }
    let concurrency =
        fields.read("concurrency", |node| quantities::read_count_within(node, 1..=MAX_SMS_CONCURRENCY))?;
    let receipts = fields.read("receipts", |node| read_receipt_source(node, &*settings))?;
    Ok(SmsProvider {
        name: name.read_name("a provider's name")?.into(),
        settings,
        takes_templates: provider_type.takes_templates,
        default_template_id: fields.read("template", read_template_id)?,
        send_quota: fields.read("rate", read_sms_send_rate)?,
        max_calls_in_flight: concurrency.and_then(|calls| calls.try_into().ok()).unwrap_or(DEFAULT_SMS_CONCURRENCY),
        timeout: fields.read("timeout", quantities::read_positive_duration)?.unwrap_or(DEFAULT_SMS_TIMEOUT),
        breaker_open_time: fields.read("rest", quantities::read_duration)?.unwrap_or(DEFAULT_BREAKER_OPEN_TIME),
        receipts: receipts.unwrap_or(ReceiptSource::Pull),
        can_call: provider_type.can_call,
        text_prices: fields.read("prices", read_prices)?.unwrap_or(ByCountry::EMPTY),
        call_prices: fields.read("voice_prices", read_prices)?.unwrap_or(ByCountry::EMPTY),
    })
}

fn read_prices(node: &YamlNode) -> Result<ByCountry<u64>, Diagnostic> {
    let read_price = |(country, price)| Ok((country, quantities::read_amount(price, AmountUnit::Money)?));
    read_by_country(node)?.0.into_iter().map(read_price).collect::<Result<_, _>>().map(ByCountry)
}

fn read_receipt_source(node: &YamlNode, settings: &dyn SmsProviderSettings) -> Result<ReceiptSource, Diagnostic> {
    let source = if node.is_map() {
        let fields = node.fields("`receipts`", &["url", "secret_env"])?;
        let read_url = |node: &YamlNode| match read_http_url(node)? {
            url if url.contains(['?', '#']) => Err(node.error("this address cannot have a query", "remove it")),
            url if url.contains("/receipts/") => {
                Err(node.error("Tidegate adds `/receipts/…` to this address", "give only the part before it"))
            }
            url => Ok(url.trim_end_matches('/').to_owned()),
        };
        ReceiptSource::Push {
            url: fields.read("url", read_url)?,
            secret: fields.read("secret_env", read_env_variable)?,
        }
    } else {
        let help = "write `pull`, `off`, or `{ url: ADDRESS, secret_env: NAME }` for receipts that are pushed";
        let choice = node.read_choice(&[("pull", &ReceiptSource::Pull), ("off", &ReceiptSource::Off)]);
        choice.map_err(|unknown| node.error(unknown.message, help))?.clone()
    };
    settings.check_receipts(&source).map_err(|problem| node.error(problem.message, problem.help))?;
    Ok(source)
}

pub fn read_template_id(node: &YamlNode) -> Result<String, Diagnostic> {
    read_identifier(node, "a template's id")
}

/// Reads an id made of ASCII letters, digits, `_` and `-`, which is safe in a URL or a header. `what` names the id in
/// error messages.
pub fn read_identifier(node: &YamlNode, what: &str) -> Result<String, Diagnostic> {
    let text = node.trimmed_text(what)?;
    let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-'));
    is_plain.then(|| text.into()).ok_or_else(|| node.error(format!("this is not {what}"), "copy it from the provider"))
}

fn read_sms_send_rate(node: &YamlNode) -> Result<Quota, Diagnostic> {
    let quota = quantities::read_quota(node)?;
    (quota.amount > 0).then_some(quota).ok_or_else(|| node.error("at this rate nothing is sent", "raise it"))
}

#[cfg(test)]
impl SmsProviderType {
    /// Lets the engine's tests parse a policy that has one-time codes. The type ignores its `url` and cannot send.
    pub const FAKE_WEBHOOK: Self = {
        #[derive(Debug)]
        struct EmptyProviderSettings;

        impl SmsProviderSettings for EmptyProviderSettings {
            fn check_purpose(
                &self,
                _: &crate::policy::OtpPurpose,
                _: &dyn Fn(&str) -> bool,
            ) -> Option<SmsProviderWarning> {
                None
            }
        }

        let read: SmsSettingsReader = |_, _| Ok(Box::new(EmptyProviderSettings));
        Self {
            name: "webhook",
            extra_yaml_keys: &["url"],
            takes_templates: false,
            can_call: true,
            warning: None,
            read_settings: read,
        }
    };
}
