//! `POST /v1/check` and `POST /v1/report`.

use std::{borrow::Cow, collections::BTreeMap};

use http::StatusCode;
use serde::{Deserialize, Deserializer, de::Error};
use serde_json::value::RawValue;

use super::{Answer, token_field};
use crate::{
    doors::{
        Doors,
        http::{HttpError, HttpRequest, HttpResponse, json_response, read_body, request_of},
        outcomes::{self, Report},
        reply,
    },
    engine::Usage,
    request::{Cost, Field, Request, scalar_text},
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with `domain` and `attributes`")]
struct Question<'b> {
    domain: Cow<'b, str>,
    #[serde(borrow)]
    attributes: Option<BTreeMap<Cow<'b, str>, Scalar<'b>>>,
    #[serde(borrow)]
    cost: Option<Scalar<'b>>,
    #[serde(borrow)]
    captcha_token: Option<Scalar<'b>>,
    dry_run: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with `ticket` and `status`")]
struct Outcome<'b> {
    ticket: Cow<'b, str>,
    #[serde(borrow)]
    status: Option<Scalar<'b>>,
    #[serde(borrow)]
    usage: Option<BTreeMap<Cow<'b, str>, Option<Scalar<'b>>>>,
    alive: Option<bool>,
}

struct Scalar<'b>(Cow<'b, [u8]>);

impl<'de: 'b, 'b> Deserialize<'de> for Scalar<'b> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = scalar_text(<&RawValue>::deserialize(deserializer)?);
        text.map(Self).ok_or_else(|| D::Error::custom("a value must be a string, number, boolean or null"))
    }
}

fn parse<'b, T: Deserialize<'b>>(body: &'b [u8]) -> Result<T, HttpError> {
    serde_json::from_slice(body).map_err(|error| HttpError::BadRequest(error.to_string()))
}

impl Doors {
    pub(in crate::doors) async fn check_over_http(&self, call: HttpRequest) -> Result<HttpResponse, HttpError> {
        let (head, body) = call.into_parts();
        let body = read_body(body).await?;
        let question: Question<'_> = parse(&body)?;
        let domain = self.domain(question.domain.as_bytes(), "check")?;

        let attributes = question.attributes.iter().flatten();
        let token = question.captcha_token.as_ref().map(|token| token_field(&token.0));
        let request = Request {
            supplied: attributes.map(|(name, value)| Field::new(name.as_bytes(), &value.0)).chain(token).collect(),
            costs: question.cost.iter().map(|cost| Cost::parse(&cost.0)).collect(),
            dry_run: question.dry_run.unwrap_or(false),
            ..request_of(&head.headers)
        };
        let decision = self.engine.decide(&domain, &request).await?;

        let status = StatusCode::from_u16(decision.status()).unwrap_or(StatusCode::TOO_MANY_REQUESTS);
        let mut response = json_response(status, &Answer::of(&decision));
        for (name, value) in reply::headers(&decision) {
            response.headers_mut().insert(name, value);
        }
        Ok(response)
    }

    pub(in crate::doors) async fn report_over_http(&self, call: HttpRequest) -> Result<HttpResponse, HttpError> {
        let body = read_body(call.into_body()).await?;
        let outcome: Outcome<'_> = parse(&body)?;
        let mut usage = Usage::default();
        for (name, number) in outcome.usage.into_iter().flatten().filter_map(|(name, number)| Some((name, number?))) {
            usage.add(&*name, number.0);
        }
        let status = outcome.status.and_then(|status| outcomes::parse_status(&status.0));
        let report = Report::from_application(status, usage, outcome.alive.unwrap_or(false))?;
        self.report(outcome.ticket.as_bytes(), &report, "report").await?;
        let mut response = HttpResponse::default();
        *response.status_mut() = StatusCode::NO_CONTENT;
        Ok(response)
    }
}
