//! Implements the policy file format. YAML is parsed into a tree of nodes with positions, and the tree is then
//! validated and converted into a [`Policy`].

mod actions;
mod alert_levels;
mod algorithms;
mod attributes;
mod bandwidth;
mod clock_attributes;
mod conditions;
mod costs;
mod counter_prefix;
mod digest;
mod geoip;
mod limit_entry_kind;
mod limit_warnings;
mod limits;
mod lists;
mod llm;
mod networks;
mod node;
mod options;
mod otp;
mod otp_routes;
mod path_templates;
mod pattern_syntax;
mod providers;
mod quantities;
mod refusal_body;
mod refusal_page;
mod regexes;
mod rules;
mod services;
mod storage;
mod tables;
mod text_to_nodes;
mod time_of_day;
mod written;

use std::time::Duration;

use ipnet::IpNet;
use jiff::tz::TimeZone;

use self::{lists::NamedLists, node::suggest_spelling};
pub use self::{
    node::{YamlFields, YamlNode, YamlValue as NodeValue, unknown_word_help},
    otp_routes::read_by_country,
    providers::{SmsProviderType, read_identifier},
    services::{read_env_variable, read_http_url, read_webhook_address},
    text_to_nodes::{OnDuplicateKey, parse_documents},
};
use super::{
    AmountUnit, CaptchaConfig, Condition, DataFiles, Diagnostic, LoadedPolicy, OverLimitAction, Policy,
    ProviderPriceSummary, RateLimitHeaderStyle, Rule, Severity, index::RuleIndex,
};
use crate::{
    limit::Money,
    request::{AttributeId, AttributeSchema, AttributeSource, load_phone_time_zones},
};

/// Parsing stops reporting after this many errors, because further errors usually repeat the same mistake.
const MAX_REPORTED_ERRORS: usize = 20;

const POLICY_YAML_KEYS: &[&str] = &[
    "domain",
    "timezone",
    "headers",
    "refusal_page",
    "refusal_body",
    "client_ip",
    "attributes",
    "routes",
    "lists",
    "geoip",
    "block",
    "allow",
    "rules",
    "challenge",
    "alerts",
    "alert_on",
    "providers",
    "codes",
    "llm",
];

/// Parses a policy. Returns the policy, or `None` if it has errors, together with the diagnostics in file order.
pub fn parse_policy(text: &str) -> (Option<LoadedPolicy>, Vec<Diagnostic>) {
    parse_with_providers(text, &[])
}

/// Parses a policy that may use the given types of SMS provider. [`parse_policy`] knows no types, and rejects any
/// provider.
pub fn parse_with_providers(text: &str, provider_types: &[SmsProviderType]) -> (Option<LoadedPolicy>, Vec<Diagnostic>) {
    parse_with_files(text, provider_types, &DataFiles::default())
}

/// Parses a policy whose lists and databases are read through `files`. The other parsers look for them in the working
/// directory.
pub fn parse_with_files(
    text: &str,
    provider_types: &[SmsProviderType],
    files: &DataFiles,
) -> (Option<LoadedPolicy>, Vec<Diagnostic>) {
    let mut diagnostics = Diagnostics::default();
    let loaded = files.during_load(|| {
        let read = |root| read_policy(&root, provider_types, files, &mut diagnostics);
        let loaded = text_to_nodes::parse_yaml(text).and_then(read);
        diagnostics.record(loaded).filter(|_| diagnostics.error_count == 0)
    });
    // Warnings are dropped if there are errors, because a warning may be only a side effect of an error.
    diagnostics.list.retain(|diagnostic| loaded.is_some() || diagnostic.severity == Severity::Error);
    diagnostics.list.sort_by_key(|diagnostic| diagnostic.at);
    diagnostics.list.dedup();
    (loaded, diagnostics.list)
}

/// Parses a positive duration in the policy's syntax, such as `10m`.
pub fn parse_duration(text: &str) -> Result<Duration, Diagnostic> {
    quantities::read_positive_duration(&YamlNode::from_text(text))
}

pub fn parse_count(text: &str) -> Result<u64, Diagnostic> {
    quantities::read_count(&YamlNode::from_text(text))
}

pub fn parse_money(text: &str) -> Result<Money, Diagnostic> {
    quantities::read_amount(&YamlNode::from_text(text), AmountUnit::Money).map(Money)
}

pub(super) fn parse_limit_amount(text: &str, unit: AmountUnit) -> Result<u64, Diagnostic> {
    quantities::read_limit_amount(&YamlNode::from_text(text), unit)
}

pub fn parse_network(text: &str) -> Result<IpNet, Diagnostic> {
    conditions::read_network(&YamlNode::from_text(text))
}

/// Collects errors and warnings, so that one run can report all of them.
#[derive(Default)]
struct Diagnostics {
    list: Vec<Diagnostic>,
    error_count: usize,
}

impl Diagnostics {
    fn record<T>(&mut self, result: Result<T, Diagnostic>) -> Option<T> {
        result.map_err(|diagnostic| self.add(diagnostic)).ok()
    }

    fn add(&mut self, diagnostic: Diagnostic) {
        if !self.has_reached_error_limit() {
            self.error_count += usize::from(diagnostic.severity == Severity::Error);
            self.list.push(diagnostic);
        }
    }

    fn has_reached_error_limit(&self) -> bool {
        self.error_count >= MAX_REPORTED_ERRORS
    }
}

/// Holds the policy-wide settings that are needed to read a rule.
struct PolicyParseContext<'a> {
    domain: &'a str,
    schema: &'a AttributeSchema,
    lists: &'a NamedLists<'a>,
    challenge: Option<&'a CaptchaConfig>,
    /// This is the longest lifetime of any one-time code, or `None` if the policy has no codes.
    max_otp_ttl: Option<Duration>,
    provider_prices: Option<ProviderPriceSummary>,
}

fn read_policy(
    root: &YamlNode,
    provider_types: &[SmsProviderType],
    files: &DataFiles,
    diagnostics: &mut Diagnostics,
) -> Result<LoadedPolicy, Diagnostic> {
    let fields = root.fields("a policy", POLICY_YAML_KEYS)?;
    let domain_node = fields.require("domain", "add a line such as `domain: shop`")?;
    let domain = domain_node.read_name("a domain")?;
    let zone = diagnostics.record(fields.read("timezone", read_time_zone)).flatten().unwrap_or(TimeZone::UTC);
    let styles = [
        ("none", RateLimitHeaderStyle::None),
        ("ietf", RateLimitHeaderStyle::Ietf),
        ("legacy", RateLimitHeaderStyle::Legacy),
    ];
    let headers =
        diagnostics.record(fields.read("headers", |node| node.read_choice(&styles))).flatten().unwrap_or_default();
    let refusal_page =
        diagnostics.record(fields.read("refusal_page", refusal_page::read_refusal_page)).flatten().unwrap_or_default();

    let mut schema = attributes::read_schema(&fields, files, diagnostics);
    schema.time_zone = zone.clone();
    if let Some(section) = fields.get("llm") {
        llm::read_llm_section(section, &mut schema, diagnostics);
    }
    let lists = NamedLists::read(&fields, files, diagnostics);
    let challenge =
        diagnostics.record(fields.read("challenge", |node| services::read_captcha_config(node, &mut schema))).flatten();
    let webhook = diagnostics.record(fields.read("alerts", services::read_alerts)).flatten();
    let earlier_errors = diagnostics.error_count;
    let codes = otp::read_otp_config(&fields, provider_types, &mut schema, diagnostics);
    // Prices may be missing only because of an error in these sections, which must not be reported a second time.
    let unknown_prices = ProviderPriceSummary { country_attribute: AttributeId::IP, lowest_price: 0 };
    let unknown_prices = (diagnostics.error_count > earlier_errors).then_some(unknown_prices);
    let mut read_condition = |key| -> Condition {
        let condition =
            fields.read(key, |node| conditions::read_condition_alternatives(node, &schema, &lists, diagnostics));
        diagnostics.record(condition).flatten().unwrap_or_default()
    };
    let (block, allow) = (read_condition("block"), read_condition("allow"));

    let max_code_ttl =
        codes.as_ref().map(|codes| codes.purposes.iter().map(|purpose| purpose.ttl).max().unwrap_or_default());
    let context = PolicyParseContext {
        domain,
        schema: &schema,
        lists: &lists,
        challenge: challenge.as_ref(),
        max_otp_ttl: max_code_ttl,
        provider_prices: codes.as_ref().and_then(|codes| codes.price_summary(&schema)).or(unknown_prices),
    };
    let rule_nodes = fields.list("rules");
    if rule_nodes.is_empty() && block.alternatives.is_empty() {
        let diagnostic = domain_node.error("this policy lets every request pass", "add `rules` or a `block` list");
        diagnostics.add(diagnostic.into_warning());
    }
    let rules = rules::read_rules(rule_nodes, &context, diagnostics)?;
    lists.warn_about_unused(diagnostics);
    let has_challenge =
        |rule: &Rule| rule.limits.iter().any(|limit| matches!(limit.action, OverLimitAction::Challenge(_)));

    let sets_bandwidth = rules.iter().any(|rule| !rule.bandwidth.is_empty());
    let conditions = rules.iter().flat_map(|rule| rule.when.iter().chain([&rule.unless])).chain([&block, &allow]);
    let tested = conditions.flat_map(Condition::tested_attributes).map(|id| &schema[id]);
    let tested_times: Vec<_> = tested.filter(|attribute| attribute.kind.is_time()).collect();
    let tests_time = !tested_times.is_empty();
    if tested_times.iter().any(|attribute| attribute.sources != [AttributeSource::Clock]) {
        load_phone_time_zones();
    }
    let index = RuleIndex::new(&rules, &schema);
    let policy = Policy {
        domain: domain.into(),
        time_zone: zone,
        header_style: headers,
        refusal_page,
        refusal_body: diagnostics.record(fields.read("refusal_body", refusal_body::read_refusal_body)).flatten(),
        digest: digest::policy_digest(root),
        written: written::read_written_policy(&fields, &schema),
        schema,
        block_condition: block,
        allow_condition: allow,
        rules,
        rule_index: index,
        has_bandwidth_limits: sets_bandwidth,
        tests_time,
        challenge,
        alert_webhooks: webhook,
        muted_incidents: diagnostics.record(services::read_muted_incidents(&fields)).unwrap_or_default(),
        otp: codes,
    };
    let mut limits = policy.rules.iter().flat_map(|rule| &rule.limits);
    let can_alert = limits.any(|limit| limit.alert_percentages.is_some()) || !policy.watched_incidents().is_empty();
    let sections = [
        ("challenge", policy.rules.iter().any(has_challenge), "add `action: challenge` to a limit"),
        ("alerts", can_alert, "add a `budget`, `alert_at`, a ban or `codes`"),
    ];
    for (section, used, help) in sections {
        if let Some((key, _)) = fields.entry(section).filter(|_| !used) {
            diagnostics.add(key.error(format!("`{section}` has no effect"), help).into_warning());
        }
    }
    Ok(LoadedPolicy { policy, domain_position: domain_node.at })
}

fn read_time_zone(node: &YamlNode) -> Result<TimeZone, Diagnostic> {
    let name = node.trimmed_text("a time zone")?;
    TimeZone::get(name).map_err(|_| {
        let zones: Vec<_> = jiff::tz::db().available().map(|zone| zone.to_string()).collect();
        let by_city = zones.iter().find(|zone| zone.rsplit('/').next().is_some_and(|c| c.eq_ignore_ascii_case(name)));
        let help = suggest_spelling(by_city.map_or(name, String::as_str), zones.iter().map(String::as_str));
        node.error(
            format!("unknown time zone `{name}`"),
            help.unwrap_or_else(|| "use an IANA name such as `Asia/Shanghai`".into()),
        )
    })
}

#[cfg(test)]
mod tests;
