//! Reads a policy's `challenge`, `alerts` and `alert_on` sections.

use std::time::Duration;

use super::{
    attributes,
    node::{YamlFields, YamlNode},
    quantities,
};
use crate::{
    limit::Period,
    policy::{
        AlertFormat, AlertWebhook, CaptchaConfig, CaptchaProvider, Diagnostic, EnvVariable, IncidentKind, Quota,
        WebhookAddress, is_http_url,
    },
    request::{AttributeDefinition, AttributeId, AttributeKind, AttributeSchema, AttributeSource},
};

const DEFAULT_CAPTCHA_PASS_DURATION: Duration = Duration::from_mins(10);
/// A captcha verification and the store calls around it must fit in the 3 s timeout of the shipped proxy configs.
const DEFAULT_CAPTCHA_TIMEOUT: Duration = Duration::from_millis(1500);
const DEFAULT_MAX_CAPTCHA_FAILURES: Quota = Quota { amount: 20, period: Period::Seconds(1) };
/// The reCAPTCHA documentation suggests this score as a starting threshold.
const DEFAULT_MIN_RECAPTCHA_SCORE: f64 = 0.5;

const CAPTCHA_YAML_KEYS: &[&str] = &[
    "provider",
    "verify_url",
    "secret_env",
    "token",
    "pass",
    "redirect",
    "timeout",
    "max_failures",
    "hostnames",
    "actions",
    "site_key",
    "min_score",
];

/// Reads the `challenge` section, and declares the attribute that holds the captcha token in `schema`.
pub fn read_captcha_config(node: &YamlNode, schema: &mut AttributeSchema) -> Result<CaptchaConfig, Diagnostic> {
    let fields = node.fields("`challenge`", CAPTCHA_YAML_KEYS)?;
    let (provider, default_url) =
        fields.require("provider", "add `provider: turnstile`, `hcaptcha` or `recaptcha`")?.read_choice(&[
            ("turnstile", (CaptchaProvider::Turnstile, "https://challenges.cloudflare.com/turnstile/v0/siteverify")),
            ("hcaptcha", (CaptchaProvider::Hcaptcha, "https://api.hcaptcha.com/siteverify")),
            ("recaptcha", (CaptchaProvider::Recaptcha, "https://www.google.com/recaptcha/api/siteverify")),
        ])?;
    for (key, only_for, name) in
        [("site_key", CaptchaProvider::Hcaptcha, "hcaptcha"), ("min_score", CaptchaProvider::Recaptcha, "recaptcha")]
    {
        if let Some((node, _)) = fields.entry(key).filter(|_| provider != only_for) {
            return Err(node.error(format!("only `{name}` can use `{key}`"), "remove it"));
        }
    }
    if let Some((node, _)) = fields.entry("actions").filter(|_| provider == CaptchaProvider::Hcaptcha) {
        return Err(node.error("`hcaptcha` does not say which action a token is for", "use `site_key` instead"));
    }
    let action = |node: &YamlNode| node.trimmed_text("an action's name").map(String::from);
    let hostname = |node: &YamlNode| node.trimmed_text("a host name").map(String::from);
    Ok(CaptchaConfig {
        provider,
        verify_url: fields.read("verify_url", read_http_url)?.unwrap_or_else(|| default_url.into()),
        secret: read_env_variable(
            fields.require("secret_env", "name the variable that holds the provider's secret key")?,
        )?,
        token_attribute: declare_captcha_token_attribute(&fields, schema)?,
        default_pass_duration: fields.read("pass", quantities::read_duration)?.unwrap_or(DEFAULT_CAPTCHA_PASS_DURATION),
        redirect_url: fields.read("redirect", read_captcha_redirect)?,
        verify_timeout: fields.read("timeout", quantities::read_positive_duration)?.unwrap_or(DEFAULT_CAPTCHA_TIMEOUT),
        failed_verification_quota: fields
            .read("max_failures", quantities::read_quota)?
            .unwrap_or(DEFAULT_MAX_CAPTCHA_FAILURES),
        allowed_hostnames: fields.list("hostnames").iter().map(hostname).collect::<Result<_, _>>()?,
        allowed_actions: fields.list("actions").iter().map(action).collect::<Result<_, _>>()?,
        site_key: fields.read("site_key", |node| node.trimmed_text("a site key"))?.map(String::from),
        min_score: fields.read("min_score", read_recaptcha_score)?.unwrap_or(DEFAULT_MIN_RECAPTCHA_SCORE),
    })
}

/// Reads the `alerts` section. Fails unless the section names at least one webhook.
pub fn read_alerts(node: &YamlNode) -> Result<Vec<AlertWebhook>, Diagnostic> {
    if node.items().is_empty() {
        return Err(node.error("`alerts` names no webhook", "add `webhook` or `webhook_env`"));
    }
    node.items().iter().map(read_alert_webhook).collect()
}

/// Reads a policy's `alert_on` section, and returns the kinds of incident that it turns off.
pub fn read_muted_incidents(policy: &YamlFields<'_>) -> Result<Vec<IncidentKind>, Diagnostic> {
    let Some(node) = policy.get("alert_on") else { return Ok(Vec::new()) };
    let (fields, mut muted) = (node.fields("`alert_on`", &IncidentKind::ALL.map(IncidentKind::name))?, Vec::new());
    for kind in IncidentKind::ALL {
        if fields.read(kind.name(), YamlNode::read_bool)? == Some(false) {
            muted.push(kind);
        }
    }
    Ok(muted)
}

fn read_alert_webhook(node: &YamlNode) -> Result<AlertWebhook, Diagnostic> {
    let fields = node.fields("`alerts`", &["webhook", "webhook_env", "format", "secret_env"])?;
    let mut addresses = ["webhook", "webhook_env"].into_iter().filter_map(|key| fields.get(key));
    if let Some(list) = addresses.find(|address| address.items().len() > 1) {
        let help = "for several, make `alerts` a list: `[{ webhook: URL }, { webhook_env: NAME }]`";
        return Err(list.error("this takes one address", help));
    }
    let webhook = AlertWebhook {
        address: read_webhook_address(node, &fields, ["webhook", "webhook_env"])?,
        format: fields.read("format", |node| node.read_choice(AlertFormat::NAMES))?,
        signing_secret: fields.read("secret_env", read_env_variable)?,
    };
    match &webhook.address {
        WebhookAddress::Url(url) => _ = webhook.format_for_url(url)?,
        WebhookAddress::Variable(_) if webhook.format.is_some() => _ = webhook.format_for_url("")?,
        // The alert format cannot be checked until the environment variable with the URL is read.
        WebhookAddress::Variable(_) => {}
    }
    Ok(webhook)
}

/// Reads a webhook's address from exactly one of two keys. `keys[0]` holds a URL, and `keys[1]` names an environment
/// variable that holds the URL.
pub fn read_webhook_address(
    node: &YamlNode,
    fields: &YamlFields<'_>,
    keys: [&str; 2],
) -> Result<WebhookAddress, Diagnostic> {
    match keys.map(|key| fields.get(key)) {
        [Some(url), None] => read_http_url(url).map(WebhookAddress::Url),
        [None, Some(name)] => read_env_variable(name).map(WebhookAddress::Variable),
        _ => {
            let message = format!("this takes one of `{}` and `{}`", keys[0], keys[1]);
            Err(node.error(message, "give the address, or its variable"))
        }
    }
}

fn declare_captcha_token_attribute(
    fields: &YamlFields<'_>,
    schema: &mut AttributeSchema,
) -> Result<AttributeId, Diagnostic> {
    let mut token = AttributeDefinition {
        name: "captcha_token".into(),
        alias: None,
        kind: AttributeKind::Secret,
        sources: Vec::new(),
    };
    match fields.get("token") {
        Some(node) => {
            attributes::read_attribute_sources(
                &node.fields("`token`", attributes::ATTRIBUTE_SOURCE_KEYS)?,
                &mut token,
            )?;
        }
        None => token.sources.push(AttributeSource::Header("x-captcha-token".into())),
    }
    Ok(schema.declare(token))
}

/// Reads the name of an environment variable. The error does not quote the text, which may be a pasted secret.
pub fn read_env_variable(node: &YamlNode) -> Result<EnvVariable, Diagnostic> {
    let name = node.trimmed_text("a variable's name")?;
    if name.starts_with(|first: char| first.is_ascii_digit())
        || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
    {
        return Err(node.error("this is not a variable's name", "write it like `CAPTCHA_SECRET`, with no `$`"));
    }
    Ok(EnvVariable { name: name.into(), position_in_policy: node.at })
}

pub fn read_http_url(node: &YamlNode) -> Result<String, Diagnostic> {
    let text = node.trimmed_text("an address")?;
    is_http_url(text)
        .then(|| text.into())
        .ok_or_else(|| node.error("this is not a web address", "start it with `https://`"))
}

fn read_captcha_redirect(node: &YamlNode) -> Result<String, Diagnostic> {
    match node.trimmed_text("an address")? {
        path if path.starts_with('/') && path.bytes().all(|byte| byte.is_ascii_graphic()) => Ok(path.into()),
        _ => read_http_url(node),
    }
}

fn read_recaptcha_score(node: &YamlNode) -> Result<f64, Diagnostic> {
    let score = node.trimmed_text("a score")?.parse().ok().filter(|score| (0.0..=1.0).contains(score));
    score.ok_or_else(|| node.error("a score goes from 0 to 1", "write one like `0.5`"))
}
