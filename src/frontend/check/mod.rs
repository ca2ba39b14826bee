//! Implements the check API, for callers that are not behind a proxy. Its HTTP and gRPC forms give the same response.

mod grpc;
mod http;

use std::borrow::Cow;

use serde::{Serialize, Serializer, ser::Error};
use serde_json::value::RawValue;
use tidegate_engine::{
    engine::Decision,
    limit::{Money, ceil_seconds, whole_micros},
    policy::Bandwidth,
    request::RequestField,
};

pub use self::{
    grpc::{build_check_response, request_from_grpc},
    http::{JsonAttributes, http_response, request_from_http},
};

/// Turns a call's `captcha_token` into the supplied attribute of that name.
fn captcha_token_field(token: &[u8]) -> RequestField<'_> {
    RequestField::new(b"captcha_token", token)
}

#[derive(Serialize)]
pub struct CheckResponseBody<'d> {
    decision: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    rule: Option<&'d str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<&'d str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    retry_after: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    redirect: Option<&'d str>,
    /// These two fields are the policy's `refusal_body`, for the caller to pass on.
    #[serde(skip_serializing_if = "Option::is_none")]
    content_type: Option<&'d str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    body: Option<String>,
    tags: Vec<&'d str>,
    delay_ms: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    bandwidth: Option<BandwidthLimitJson>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ticket: Option<&'d str>,
    limits: Vec<LimitSummary<'d>>,
    /// Lists the attribute names that the caller sent and the policy does not declare.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    ignored: Vec<String>,
}

#[derive(Clone, Copy, Serialize)]
struct BandwidthLimitJson {
    #[serde(skip_serializing_if = "Option::is_none")]
    download: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    upload: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    after: Option<u64>,
}

#[derive(Serialize)]
struct LimitSummary<'d> {
    rule: &'d str,
    limit: Cow<'d, str>,
    remaining: LimitAmount,
    reset: u64,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    shadow: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    unlimited: bool,
    /// Only a dry run has these.
    #[serde(flatten)]
    usage: Option<LimitUsage<'d>>,
}

#[derive(Clone, Copy, Serialize)]
struct LimitUsage<'d> {
    used: LimitAmount,
    /// This is `None` if the client is unlimited.
    quota: Option<LimitAmount>,
    #[serde(skip_serializing_if = "Option::is_none")]
    plan: Option<&'d str>,
}

#[derive(Clone, Copy)]
enum LimitAmount {
    Count(u64),
    Money(Money),
}

impl LimitAmount {
    /// Returns the amount in whole units, and for money also as an exact decimal.
    fn whole_and_money(self) -> (u64, String) {
        match self {
            Self::Count(count) => (count, String::new()),
            Self::Money(money) => (money.0 / Money::MICROS_PER_UNIT, money.to_string()),
        }
    }
}

/// Money is written as its exact digits, never through a float.
impl Serialize for LimitAmount {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Count(count) => count.serialize(serializer),
            Self::Money(money) => {
                RawValue::from_string(money.to_string()).map_err(S::Error::custom)?.serialize(serializer)
            }
        }
    }
}

impl<'d> CheckResponseBody<'d> {
    pub fn from_decision(decision: &'d Decision<'_>) -> Self {
        Self::new(decision, false)
    }

    fn new(decision: &'d Decision<'_>, is_dry_run: bool) -> Self {
        let refusal = decision.refusal.as_ref();
        let limits = decision.limit_statuses.iter().filter_map(|limit_status| {
            let (limit, effective, reading) = (limit_status.limit, limit_status.effective, limit_status.reading?);
            let amount = |amount| {
                if limit.counts_money() { LimitAmount::Money(Money(amount)) } else { LimitAmount::Count(amount) }
            };
            // During an outage the count is only this instance's estimate, which is no figure to show a customer.
            let usage = (is_dry_run && !reading.is_fallback).then(|| LimitUsage {
                used: amount(reading.used),
                quota: (!effective.is_unlimited()).then(|| amount(reading.capacity)),
                plan: effective.plan_name(),
            });
            Some(LimitSummary {
                rule: &limit_status.rule.name,
                limit: effective.label(),
                remaining: amount(reading.remaining),
                reset: if limit.is_balance() { 0 } else { ceil_seconds(limit_status.time_until_reset()?) },
                shadow: limit.is_shadow_mode,
                unlimited: effective.is_unlimited(),
                usage,
            })
        });
        let Bandwidth {
            download_bytes_per_second: download,
            upload_bytes_per_second: upload,
            unthrottled_bytes: after,
        } = decision.bandwidth;
        let (content_type, body) = super::response::templated_refusal_body(decision).unzip();
        Self {
            content_type,
            body,
            decision: decision.verdict().name(),
            rule: decision.refusing_rule_name(),
            message: refusal.map(|refusal| refusal.message.as_str()),
            retry_after: refusal.and_then(|refusal| refusal.retry_after_secs),
            redirect: refusal.and_then(|refusal| refusal.challenge_page_url),
            tags: decision.tagging_rule_names(),
            delay_ms: whole_micros(decision.delay()).div_ceil(1000),
            bandwidth: download.or(upload).map(|_| BandwidthLimitJson {
                download: download.map(u64::from),
                upload: upload.map(u64::from),
                after: (after > 0).then_some(after),
            }),
            ticket: decision.outcome_ticket.as_deref(),
            limits: limits.collect(),
            ignored: Vec::new(),
        }
    }
}
