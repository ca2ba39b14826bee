//! Builds the response headers that tell a client its quota: the IETF `RateLimit` or the older `X-RateLimit-*`.

use std::{cmp::Reverse, time::Duration};

use http::{HeaderName, HeaderValue};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use tidegate_engine::{
    engine::{Decision, LimitStatus},
    limit::{WaitTime, ceil_seconds},
    policy::RateLimitHeaderStyle,
    store::CounterReading,
};

use super::response::Headers;

/// At most this many limits are listed, which keeps the headers within every proxy's buffers.
const MAX_LIMITS_IN_HEADERS: usize = 8;
/// An HTTP structured field cannot hold an integer larger than this value.
const MAX_STRUCTURED_FIELD_INTEGER: u64 = 999_999_999_999_999;
const ESCAPED_IN_HEADER_STRINGS: &AsciiSet = &CONTROLS.add(b'"').add(b'\\').add(b'%');

/// Pairs a limit that may be disclosed to the client with its counter reading.
#[derive(Clone, Copy)]
pub struct DisclosableQuota<'d> {
    pub limit_status: &'d LimitStatus<'d>,
    reading: &'d CounterReading,
}

impl<'d> DisclosableQuota<'d> {
    /// Returns `None` for a hidden limit, and for one that is `unlimited` and so has no numbers to show.
    pub fn from_status(limit_status: &'d LimitStatus<'d>) -> Option<Self> {
        let is_shown = limit_status.limit.is_visible_to_clients() && !limit_status.effective.is_unlimited();
        limit_status.reading.as_ref().filter(|_| is_shown).map(|reading| Self { limit_status, reading })
    }

    pub fn remaining(&self) -> u64 {
        self.reading.remaining
    }

    /// Returns the seconds until the remaining quota grows or, if the limit refused, until the request would fit.
    pub fn seconds_until_reset(&self) -> u64 {
        ceil_seconds(self.time_until_reset())
    }

    /// Returns a sort key that puts the most restrictive limit first: exceeded limits, then the least remaining quota,
    /// then the longest time until reset.
    pub fn restrictiveness_key(&self) -> impl Ord + use<> {
        (
            self.reading.cost_fits,
            if self.reading.cost_fits { self.reading.remaining } else { 0 },
            Reverse(self.time_until_reset()),
        )
    }

    fn time_until_reset(&self) -> Duration {
        match self.reading.retry_after {
            WaitTime::For(wait) if !self.reading.cost_fits => wait,
            _ => self.reading.reset_after,
        }
    }

    /// Returns the quoted name for the headers: the rule's name, with a suffix such as `.2` for each public limit after
    /// the rule's first.
    fn quoted_name(&self) -> String {
        let LimitStatus { rule, limit, .. } = self.limit_status;
        let name = utf8_percent_encode(&rule.name, ESCAPED_IN_HEADER_STRINGS);
        let mut public_limits = rule.limits.iter().filter(|limit| limit.is_visible_to_clients());
        match public_limits.position(|other| std::ptr::eq(other, *limit)) {
            Some(0) | None => format!("\"{name}\""),
            Some(index) => format!("\"{name}.{}\"", index + 1),
        }
    }
}

pub fn rate_limit_headers(decision: &Decision<'_>) -> Headers {
    let quotas = decision.limit_statuses.iter().filter_map(DisclosableQuota::from_status);
    match decision.policy.header_style {
        RateLimitHeaderStyle::None => Headers::new(),
        RateLimitHeaderStyle::Legacy => {
            quotas.min_by_key(DisclosableQuota::restrictiveness_key).map(x_ratelimit_headers).unwrap_or_default()
        }
        RateLimitHeaderStyle::Ietf => ietf_ratelimit_headers(quotas.collect()),
    }
}

fn x_ratelimit_headers(quota: DisclosableQuota<'_>) -> Headers {
    let limit = quota.limit_status.effective;
    let numbers = [
        // The limit header shows the capacity if a burst makes that larger, so that the remaining count never exceeds
        // the limit.
        ("x-ratelimit-limit", limit.amount().max(limit.algorithm().capacity())),
        ("x-ratelimit-remaining", quota.remaining()),
        ("x-ratelimit-reset", quota.seconds_until_reset()),
    ];
    numbers.into_iter().map(|(name, number)| (HeaderName::from_static(name), number.into())).collect()
}

/// Builds the IETF headers, which list each limit once with the most restrictive limit first.
fn ietf_ratelimit_headers(mut quotas: Vec<DisclosableQuota<'_>>) -> Headers {
    quotas.sort_by_key(DisclosableQuota::restrictiveness_key);
    let (mut policies, mut states, mut names) = (Vec::new(), Vec::new(), Vec::new());
    for quota in quotas {
        let name = quota.quoted_name();
        if names.contains(&name) {
            continue;
        }
        let limit = quota.limit_status.effective;
        let unit = match limit.period() {
            Some(period) => format!("w={}", period.duration().as_secs()),
            None => r#"qu="concurrent-requests""#.into(),
        };
        policies.push(format!("{name};q={};{unit}", limit.amount().min(MAX_STRUCTURED_FIELD_INTEGER)));
        states.push(format!(
            "{name};r={};t={}",
            quota.remaining().min(MAX_STRUCTURED_FIELD_INTEGER),
            quota.seconds_until_reset()
        ));
        names.push(name);
        if names.len() == MAX_LIMITS_IN_HEADERS {
            break;
        }
    }
    [("ratelimit-policy", policies), ("ratelimit", states)]
        .into_iter()
        .filter(|(_, items)| !items.is_empty())
        .filter_map(|(name, items)| {
            Some((HeaderName::from_static(name), HeaderValue::try_from(items.join(", ")).ok()?))
        })
        .collect()
}
