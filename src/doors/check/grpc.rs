//! `tidegate.v1.Tidegate/Check`.

use tonic::{Response, Status};

use super::Answer;
use crate::{
    doors::{
        Doors, grpc,
        proto::tidegate::v1::{CheckRequest, CheckResponse, LimitStatus, tidegate_server::Tidegate},
        reply,
    },
    engine::Decision,
    request::{Cost, Field, Request},
};

#[tonic::async_trait]
impl Tidegate for Doors {
    async fn check(&self, call: tonic::Request<CheckRequest>) -> Result<Response<CheckResponse>, Status> {
        let message = call.get_ref();
        let domain = self.domain(message.domain.as_bytes(), "check")?;
        let request = Request {
            supplied: message
                .attributes
                .iter()
                .map(|(name, value)| Field::new(name.as_bytes(), value.as_bytes()))
                .collect(),
            costs: message.cost.map(Cost::of).into_iter().collect(),
            dry_run: message.dry_run,
            deadline: grpc::deadline(call.metadata()),
            id: grpc::request_id(call.metadata()),
            ..Request::default()
        };
        Ok(Response::new(response_of(&self.engine.decide(&domain, &request).await?)))
    }
}

fn response_of(decision: &Decision<'_>) -> CheckResponse {
    let answer = Answer::of(decision);
    let limits = answer.limits.iter().map(|status| LimitStatus {
        rule: status.rule.into(),
        limit: status.limit.into(),
        remaining: status.remaining,
        reset: status.reset,
        shadow: status.shadow,
    });
    let headers = reply::headers(decision);
    let headers = headers.iter().filter_map(|(name, value)| Some((name.to_string(), value.to_str().ok()?.into())));
    CheckResponse {
        decision: answer.decision.into(),
        status: decision.status().into(),
        rule: answer.rule.unwrap_or_default().into(),
        message: answer.message.unwrap_or_default().into(),
        retry_after: answer.retry_after,
        limits: limits.collect(),
        headers: headers.collect(),
    }
}
