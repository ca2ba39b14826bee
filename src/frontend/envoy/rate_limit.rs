//! Implements Envoy's rate-limit service (v3).

use std::sync::LazyLock;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use memchr::memmem::Finder;
use prost::Message;
use smallvec::SmallVec;
use tidegate_engine::{
    engine::{Decision, Domains, Refusal, ReportedUsage, Verdict},
    limit::Period,
    log_throttle::LogThrottle,
    request::{Body, Cost, RepeatedValueMode, Request, RequestField, split_joined_header},
};
use tonic::{Response, Status};

use super::metadata;
use crate::frontend::{
    Frontend, bandwidth_headers, grpc,
    outcome_reports::{self, OutcomeReport},
    proto::{
        envoy::service::ratelimit::v3::{
            RateLimitRequest, RateLimitResponse,
            rate_limit_response::{Code, DescriptorStatus, RateLimit, rate_limit::Unit},
        },
        google::protobuf::Duration,
    },
    quota_headers::DisclosableQuota,
    response,
    response_hold::attach_response_hold,
};

/// A descriptor entry with a key such as `header.cookie` holds one of the client's headers.
const HEADER_DESCRIPTOR_PREFIX: &[u8] = b"header.";
/// A call that has a descriptor entry with this key reports an outcome, and asks for no decision.
const TICKET_DESCRIPTOR_KEY: &str = "tidegate.ticket";
const STATUS_DESCRIPTOR_KEY: &str = "tidegate.status";
const OUTCOME_DESCRIPTOR_KEY: &str = "tidegate.outcome";
const USAGE_DESCRIPTOR_PREFIX: &[u8] = b"tidegate.usage.";

pub type RateLimitFuture<'a> = BoxFuture<'a, Result<RateLimitResponse, Status>>;

/// Handles rate-limit calls for domains that are configured by descriptor trees instead of policies.
pub trait DescriptorTreeCallHandler: Send + Sync {
    /// Returns `None` if the handler does not have the call's domain.
    fn handle<'a>(&'a self, call: &'a tonic::Request<RateLimitRequest>) -> Option<RateLimitFuture<'a>>;
}

impl Frontend {
    pub(in crate::frontend) async fn should_rate_limit(
        &self,
        call: tonic::Request<RateLimitRequest>,
    ) -> Result<Response<RateLimitResponse>, Status> {
        if let Some(response_future) = self.descriptor_handler.handle(&call) {
            return response_future.await.map(Response::new);
        }
        let message = call.get_ref();
        if let Some((ticket, report)) = parse_outcome_report(message) {
            // Envoy ignores the response to an outcome report, so a failure shows only in the metrics. The future is
            // boxed to keep the futures of ordinary decisions small.
            Box::pin(self.report_outcome(ticket, &report, "stream_done")).await.ok();
            return Ok(allowing_response(message));
        }
        let domain = self.domain(&message.domain, "rls")?;
        let request = request_from_descriptors(&call);
        let decision = self.engine.decide(&domain, &request).await.map_err(grpc::store_unavailable)?;
        let mut response = allowing_response(message);
        fill_rate_limit_response(&decision, &request, response.get_mut());
        attach_response_hold(decision, response.extensions_mut());
        Ok(response)
    }
}

/// Decodes only the domain of a [`RateLimitRequest`], and skips its descriptors.
#[derive(Message)]
struct RateLimitRequestDomain {
    #[prost(bytes = "bytes", tag = "1")]
    domain: Bytes,
}

/// Returns true only if an encoded request is for a policy's domain and reports no outcome. It also returns false for a
/// decision that merely contains the ticket's key, for example in a header.
pub(in crate::frontend) fn asks_policy_for_decision(domains: &Domains, message: Bytes) -> bool {
    static TICKET_KEY_FINDER: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new(TICKET_DESCRIPTOR_KEY));
    TICKET_KEY_FINDER.find(&message).is_none()
        && RateLimitRequestDomain::decode(message).is_ok_and(|request| domains.contains(&request.domain))
}

fn allowing_response(message: &RateLimitRequest) -> Response<RateLimitResponse> {
    Response::new(RateLimitResponse {
        overall_code: Code::Ok.into(),
        statuses: vec![DescriptorStatus { code: Code::Ok.into(), ..Default::default() }; message.descriptors.len()],
        ..Default::default()
    })
}

/// Builds the response for a call that is refused before its message is read.
pub(in crate::frontend) fn refusal_response(refusal: &Refusal<'_>) -> RateLimitResponse {
    RateLimitResponse {
        overall_code: Code::OverLimit.into(),
        response_headers_to_add: response::refusal_headers(refusal).map(Into::into).collect(),
        raw_body: response::refusal_json_body(refusal).into(),
        ..Default::default()
    }
}

fn parse_outcome_report(message: &RateLimitRequest) -> Option<(&[u8], OutcomeReport)> {
    let entries = || message.descriptors.iter().flat_map(|descriptor| &descriptor.entries);
    let ticket = entries().find(|entry| entry.key == TICKET_DESCRIPTOR_KEY)?;
    let status = entries()
        .find(|entry| entry.key == STATUS_DESCRIPTOR_KEY)
        .and_then(|status| outcome_reports::parse_http_status(&status.value));
    let stated_outcome =
        entries().find(|entry| entry.key == OUTCOME_DESCRIPTOR_KEY).map_or(&[][..], |outcome| &outcome.value);
    let mut usage = ReportedUsage::default();
    for entry in entries() {
        if let Some(name) = entry.key.strip_prefix(USAGE_DESCRIPTOR_PREFIX) {
            usage.add(name, &*entry.value);
        }
    }
    Some((&ticket.value, OutcomeReport::from_proxy(status, stated_outcome, usage)))
}

fn request_from_descriptors(call: &tonic::Request<RateLimitRequest>) -> Request<'_> {
    let message = call.get_ref();
    let mut request = Request {
        repeated_value_mode: RepeatedValueMode::EachCounts,
        body: Body::NotForwarded,
        can_hold_response: true,
        ..grpc::base_request_from_grpc(call)
    };
    let default_cost = u64::from(message.hits_addend.max(1));
    for (part, descriptor) in message.descriptors.iter().enumerate() {
        let amount = descriptor.hits_addend.map_or(default_cost, |hits| hits.value);
        request.descriptor_costs.push(Cost { amount, is_refund: descriptor.is_negative_hits });
        if descriptor.limit.is_some() {
            warn_of_ignored_limit_override();
        }
        for entry in &descriptor.entries {
            let field = RequestField { name: &entry.key, value: &entry.value, descriptor_index: part };
            match field.name.strip_prefix(HEADER_DESCRIPTOR_PREFIX) {
                Some(name) => {
                    request.headers.extend(
                        split_joined_header(name, field.value).into_iter().map(|value| RequestField {
                            name,
                            value,
                            descriptor_index: part,
                        }),
                    );
                }
                None => request.supplied_attributes.push(field),
            }
        }
    }
    if message.descriptors.is_empty() {
        request.descriptor_costs.push(Cost::new(default_cost));
    }
    request.id = request.header("x-request-id").unwrap_or(request.id);
    request
}

fn warn_of_ignored_limit_override() {
    static LOG: LogThrottle = LogThrottle::every_ten_seconds();
    if let Some(suppressed) = LOG.should_log() {
        tracing::warn!(suppressed, "a descriptor's own `limit` has no effect; the policy sets the limits");
    }
}

fn fill_rate_limit_response(decision: &Decision<'_>, request: &Request<'_>, response: &mut RateLimitResponse) {
    let mut quotas: SmallVec<[_; 4]> =
        decision.limit_statuses.iter().filter_map(DisclosableQuota::from_status).collect();
    quotas.sort_by_key(|quota| (quota.limit_status.descriptor_index, quota.restrictiveness_key()));
    quotas.dedup_by_key(|quota| quota.limit_status.descriptor_index);
    for tightest in quotas {
        if let Some(status) = response.statuses.get_mut(tightest.limit_status.descriptor_index) {
            *status = descriptor_status(tightest);
        }
    }
    let (headers, body) = response::client_headers_and_body(decision, request);
    response.response_headers_to_add = headers.into_iter().map(Into::into).collect();
    // A call without client headers is taken to be for a TCP connection. Envoy's network filter does not identify
    // itself, but the shipped HTTP configs always send headers.
    let is_connection = request.headers.is_empty();
    response.request_headers_to_add = response::upstream_request_headers(decision)
        .chain(bandwidth_headers::envoy_bandwidth_header(decision, is_connection))
        .map(Into::into)
        .collect();
    response.dynamic_metadata = metadata::encode_ticket_metadata(decision.outcome_ticket.as_deref());

    let Some(refusal) = &decision.refusal else {
        return;
    };
    response.overall_code = Code::OverLimit.into();
    response.raw_body = body.into();
    if refusal.status != http::StatusCode::TOO_MANY_REQUESTS {
        response.dynamic_metadata = metadata::encode_status_metadata(refusal.status);
    }
    // A refusal that no limit caused, such as a block, is reported on the first descriptor.
    let refusing = decision.limit_statuses.iter().filter(|s| !s.limit.is_shadow_mode && s.verdict() != Verdict::Allow);
    let first_descriptor = (!refusal.is_caused_by_limit).then_some(0);
    for part in refusing.map(|limit_status| limit_status.descriptor_index).chain(first_descriptor) {
        if let Some(status) = response.statuses.get_mut(part) {
            status.code = Code::OverLimit.into();
        }
    }
}

fn descriptor_status(quota: DisclosableQuota<'_>) -> DescriptorStatus {
    let saturate_u32 = |count: u64| u32::try_from(count).unwrap_or(u32::MAX);
    let limit = quota.limit_status.effective;
    DescriptorStatus {
        code: Code::Ok.into(),
        current_limit: Some(RateLimit {
            name: Bytes::copy_from_slice(quota.limit_status.rule.name.as_bytes()),
            requests_per_unit: saturate_u32(limit.amount()),
            unit: limit.period().map_or(Unit::Unknown, envoy_time_unit).into(),
        }),
        limit_remaining: saturate_u32(quota.remaining()),
        // Envoy drops fractions of a second, which would make a client come back too early.
        duration_until_reset: Some(Duration { seconds: quota.seconds_until_reset().cast_signed(), nanos: 0 }),
    }
}

fn envoy_time_unit(period: Period) -> Unit {
    match period {
        Period::Seconds(1) => Unit::Second,
        Period::Seconds(Period::MINUTE_SECONDS) => Unit::Minute,
        Period::Seconds(Period::HOUR_SECONDS) => Unit::Hour,
        Period::Seconds(Period::DAY_SECONDS) => Unit::Day,
        Period::Seconds(Period::WEEK_SECONDS) => Unit::Week,
        Period::Months(1) => Unit::Month,
        Period::Months(12) => Unit::Year,
        _ => Unit::Unknown,
    }
}
