//! Serves the check API over HTTP, at `POST /v1/check` and `POST /v1/report`.

use std::{borrow::Cow, collections::BTreeMap};

use http::{HeaderMap, StatusCode};
use serde::{Deserialize, Serialize};
use tidegate_engine::{
    engine::{Decision, ReportedUsage},
    request::{Cost, Request, RequestField},
};

use super::{CheckResponseBody, captcha_token_field};
use crate::frontend::{
    Frontend, HttpError,
    http::{HttpRequest, HttpResponse, JsonScalar, base_request_from_headers, json_response, parse_json, read_body},
    outcome_reports::{self, OutcomeReport},
    response,
};

pub type JsonAttributes<'b> = Option<BTreeMap<Cow<'b, str>, JsonScalar<'b>>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with `domain` and `attributes`")]
struct CheckRequestBody<'b> {
    domain: Cow<'b, str>,
    #[serde(borrow)]
    attributes: JsonAttributes<'b>,
    #[serde(borrow)]
    cost: Option<JsonScalar<'b>>,
    #[serde(borrow)]
    captcha_token: Option<JsonScalar<'b>>,
    dry_run: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with `ticket` and `status`")]
struct OutcomeReportRequestBody<'b> {
    ticket: Option<Cow<'b, str>>,
    domain: Option<Cow<'b, str>>,
    #[serde(borrow)]
    attributes: JsonAttributes<'b>,
    #[serde(borrow)]
    status: Option<JsonScalar<'b>>,
    #[serde(borrow, rename = "outcome")]
    stated_outcome: Option<JsonScalar<'b>>,
    #[serde(borrow)]
    usage: Option<BTreeMap<Cow<'b, str>, Option<JsonScalar<'b>>>>,
    alive: Option<bool>,
}

pub fn request_from_http<'c>(
    headers: &'c HeaderMap,
    attributes: &'c JsonAttributes<'_>,
    captcha_token: Option<&'c JsonScalar<'_>>,
) -> Request<'c> {
    let named = attributes.iter().flatten().map(|(name, value)| RequestField::new(name.as_bytes(), &value.0));
    let supplied = named.chain(captcha_token.map(|token| captcha_token_field(&token.0))).collect();
    Request { supplied_attributes: supplied, ..base_request_from_headers(headers) }
}

/// Builds a JSON response that also carries the headers that the client should get.
pub fn http_response(decision: &Decision<'_>, status: u16, body: &impl Serialize) -> HttpResponse {
    let mut response = json_response(StatusCode::from_u16(status).unwrap_or(StatusCode::TOO_MANY_REQUESTS), body);
    for (name, value) in response::client_response_headers(decision) {
        response.headers_mut().insert(name, value);
    }
    response
}

impl Frontend {
    pub(in crate::frontend) async fn handle_http_check(&self, call: HttpRequest) -> Result<HttpResponse, HttpError> {
        let (head, body) = call.into_parts();
        let body = read_body(body).await?;
        let check: CheckRequestBody<'_> = parse_json(&body)?;
        let domain = self.domain(check.domain.as_bytes(), "check")?;

        let request = Request {
            descriptor_costs: check.cost.iter().map(|cost| Cost::parse(&cost.0)).collect(),
            dry_run: check.dry_run.unwrap_or(false),
            ..request_from_http(&head.headers, &check.attributes, check.captcha_token.as_ref())
        };
        let decision = self.engine.decide(&domain, &request).await?;

        let names = check.attributes.iter().flatten().map(|(name, _)| &**name);
        let response_body = CheckResponseBody {
            ignored: domain.policy.schema.undeclared_names(names),
            ..CheckResponseBody::new(&decision, request.dry_run)
        };
        Ok(http_response(&decision, decision.status(), &response_body))
    }

    pub(in crate::frontend) async fn handle_http_report(&self, call: HttpRequest) -> Result<HttpResponse, HttpError> {
        let (head, body) = call.into_parts();
        let body = read_body(body).await?;
        let report_body: OutcomeReportRequestBody<'_> = parse_json(&body)?;
        let mut usage = ReportedUsage::default();
        for (name, number) in report_body.usage.into_iter().flatten().filter_map(|(name, number)| Some((name, number?)))
        {
            usage.add(&*name, number.0);
        }
        let status = report_body.status.and_then(|status| outcome_reports::parse_http_status(&status.0));
        let stated_outcome = report_body.stated_outcome.map(|stated_outcome| stated_outcome.0).unwrap_or_default();
        let report =
            OutcomeReport::from_application(status, &stated_outcome, usage, report_body.alive.unwrap_or(false))?;
        let recipient = request_from_http(&head.headers, &report_body.attributes, None);
        self.report_from_application(report_body.ticket.as_deref(), report_body.domain.as_deref(), &recipient, &report)
            .await?;
        let mut response = HttpResponse::default();
        *response.status_mut() = StatusCode::NO_CONTENT;
        Ok(response)
    }
}
