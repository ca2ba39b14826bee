//! Serves the check API over gRPC, as the service `tidegate.v1.Tidegate`.

use std::collections::HashMap;

use tidegate_engine::{
    engine::{Decision, ReportedUsage},
    request::{Cost, Request, RequestField},
};
use tonic::{Response, Status};

use super::{CheckResponseBody, LimitAmount, captcha_token_field};
use crate::frontend::{
    Frontend, grpc,
    outcome_reports::OutcomeReport,
    proto::tidegate::v1::{
        Bandwidth, CheckRequest, CheckResponse, LimitStatus, ReportRequest, ReportResponse, tidegate_server::Tidegate,
    },
    response,
};

#[tonic::async_trait]
impl Tidegate for Frontend {
    async fn check(&self, call: tonic::Request<CheckRequest>) -> Result<Response<CheckResponse>, Status> {
        let message = call.get_ref();
        let domain = self.domain(message.domain.as_bytes(), "check")?;
        let request = Request {
            descriptor_costs: message.cost.map(Cost::new).into_iter().collect(),
            dry_run: message.dry_run,
            ..request_from_grpc(&call, &message.attributes, &message.captcha_token)
        };
        let decision = self.engine.decide(&domain, &request).await.map_err(grpc::store_unavailable)?;
        let ignored = domain.policy.schema.undeclared_names(message.attributes.keys().map(String::as_str));
        let response = to_grpc_response(&decision, CheckResponseBody::new(&decision, message.dry_run));
        Ok(Response::new(CheckResponse { ignored, ..response }))
    }

    async fn report(&self, call: tonic::Request<ReportRequest>) -> Result<Response<ReportResponse>, Status> {
        let message = call.get_ref();
        let mut usage = ReportedUsage::default();
        for (name, number) in &message.usage {
            usage.add(name.as_str(), number.to_string());
        }
        // Protobuf gives 0 for a status that was left out, so 0 means that no status was reported.
        let status = (message.status > 0).then_some(message.status.into());
        let report = OutcomeReport::from_application(status, message.outcome.as_bytes(), usage, message.alive)?;
        let [ticket, domain] =
            [&*message.ticket, &*message.domain].map(|text| Some(text).filter(|text| !text.is_empty()));
        self.report_from_application(ticket, domain, &request_from_grpc(&call, &message.attributes, ""), &report)
            .await?;
        Ok(Response::new(ReportResponse {}))
    }
}

pub fn request_from_grpc<'c, T>(
    call: &'c tonic::Request<T>,
    attributes: &'c HashMap<String, String>,
    token: &'c str,
) -> Request<'c> {
    let attributes = attributes.iter().map(|(name, value)| RequestField::new(name.as_bytes(), value.as_bytes()));
    Request {
        supplied_attributes: attributes.chain([captcha_token_field(token.as_bytes())]).collect(),
        ..grpc::base_request_from_grpc(call)
    }
}

pub fn build_check_response(decision: &Decision<'_>) -> CheckResponse {
    to_grpc_response(decision, CheckResponseBody::from_decision(decision))
}

fn to_grpc_response(decision: &Decision<'_>, body: CheckResponseBody<'_>) -> CheckResponse {
    let limits = body.limits.iter().map(|status| {
        let (remaining, remaining_money) = status.remaining.whole_and_money();
        let (used, used_money) = status.usage.map(|usage| usage.used.whole_and_money()).unzip();
        let (quota, quota_money) = status.usage.and_then(|usage| usage.quota).map(LimitAmount::whole_and_money).unzip();
        LimitStatus {
            rule: status.rule.into(),
            limit: status.limit.to_string(),
            remaining,
            remaining_money,
            reset: status.reset,
            shadow: status.shadow,
            unlimited: status.unlimited,
            used,
            used_money: used_money.unwrap_or_default(),
            quota,
            quota_money: quota_money.unwrap_or_default(),
            plan: status.usage.and_then(|usage| usage.plan).unwrap_or_default().into(),
        }
    });
    let headers = response::client_response_headers(decision);
    let headers = headers.iter().filter_map(|(name, value)| Some((name.to_string(), value.to_str().ok()?.into())));
    CheckResponse {
        decision: body.decision.into(),
        status: decision.status().into(),
        rule: body.rule.unwrap_or_default().into(),
        message: body.message.unwrap_or_default().into(),
        retry_after: body.retry_after,
        redirect: body.redirect.unwrap_or_default().into(),
        tags: body.tags.iter().map(ToString::to_string).collect(),
        ticket: body.ticket.unwrap_or_default().into(),
        delay_ms: body.delay_ms,
        bandwidth: body.bandwidth.map(|rates| Bandwidth {
            download: rates.download.unwrap_or(0),
            upload: rates.upload.unwrap_or(0),
            after: rates.after.unwrap_or(0),
        }),
        limits: limits.collect(),
        headers: headers.chain(body.content_type.map(|own_type| ("content-type".into(), own_type.into()))).collect(),
        body: body.body.unwrap_or_default(),
        ignored: body.ignored,
    }
}
