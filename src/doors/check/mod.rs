//! The check API, for callers that pass no proxy. Its two transports give the same answer.

mod grpc;
mod http;

use serde::Serialize;

use crate::{engine::Decision, limit::seconds_up};

#[derive(Serialize)]
struct Answer<'d> {
    decision: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    rule: Option<&'d str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<&'d str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    retry_after: Option<u64>,
    limits: Vec<LimitStatus<'d>>,
}

#[derive(Serialize)]
struct LimitStatus<'d> {
    rule: &'d str,
    limit: &'d str,
    remaining: u64,
    reset: u64,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    shadow: bool,
}

impl<'d> Answer<'d> {
    fn of(decision: &'d Decision<'_>) -> Self {
        let refusal = decision.refusal.as_ref();
        let limits = decision.standings.iter().filter_map(|standing| {
            let reading = standing.reading?;
            Some(LimitStatus {
                rule: &standing.rule.name,
                limit: &standing.limit.label,
                remaining: reading.remaining,
                reset: seconds_up(reading.reset),
                shadow: standing.limit.shadow,
            })
        });
        Self {
            decision: decision.verdict().name(),
            rule: refusal.and_then(|refusal| refusal.rule).map(|(_, rule)| rule.name.as_str()),
            message: refusal.map(|refusal| refusal.message.as_str()),
            retry_after: refusal.and_then(|refusal| refusal.retry_after),
            limits: limits.collect(),
        }
    }
}
