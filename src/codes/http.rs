//! `POST /v1/codes/send`, `POST /v1/codes/verify` and `GET /v1/codes/ID`.

use std::borrow::Cow;

use http::StatusCode;
use serde::{Deserialize, Serialize};

use super::{CodeError, Desk};
use crate::{
    doors::{self, HttpError, HttpRequest, HttpResponse, Scalar, admit_application, check},
    policy::Codes,
};

const PREFIX: &str = "/v1/codes/";

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with `domain`, `purpose` and `attributes`")]
struct Question<'b> {
    domain: Cow<'b, str>,
    purpose: Cow<'b, str>,
    #[serde(borrow)]
    attributes: check::JsonAttributes<'b>,
    #[serde(borrow)]
    captcha_token: Option<Scalar<'b>>,
    #[serde(borrow)]
    code: Option<Scalar<'b>>,
}

#[derive(Serialize)]
struct Reply<'d> {
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    expires_in: Option<u64>,
    #[serde(flatten)]
    answer: check::Answer<'d>,
}

impl Desk {
    pub fn serves(request: &HttpRequest) -> bool {
        request.uri().path().starts_with(PREFIX)
    }

    pub async fn serve_http(&self, call: HttpRequest) -> Result<HttpResponse, HttpError> {
        let verifies = match call.uri().path().strip_prefix(PREFIX).ok_or(HttpError::NoSuchRoute)? {
            Codes::SEND => false,
            Codes::VERIFY => true,
            id => {
                admit_application(&call, "GET")?;
                return Ok(doors::json_response(StatusCode::OK, &self.delivery_state(id).await?));
            }
        };
        admit_application(&call, "POST")?;
        let (head, body) = call.into_parts();
        let body = doors::read_body(body).await?;
        let question: Question<'_> = doors::parse_json(&body)?;

        let office = self.office(&question.domain)?;
        let request = check::http_request(&head.headers, &question.attributes, question.captcha_token.as_ref());
        let answer = match (verifies, &question.code) {
            (false, None) => self.send(&office, &question.purpose, request).await?,
            (true, Some(code)) => self.verify(&office, &question.purpose, &code.0, request).await?,
            (false, Some(_)) => return Err(HttpError::BadRequest("Tidegate makes the code; remove `code`".into())),
            (true, None) => return Err(HttpError::BadRequest("missing field `code`".into())),
        };
        let (id, expires_in) = answer.queued.map(|(id, seconds)| (id.to_string(), seconds)).unzip();
        let reply = Reply { id, expires_in, answer: check::Answer::of(&answer.decision) };
        Ok(check::http_response(&answer.decision, answer.status(), &reply))
    }
}

impl From<CodeError> for HttpError {
    fn from(error: CodeError) -> Self {
        match error {
            CodeError::UnknownDomain(error) => error.into(),
            CodeError::UnknownPurpose(_) => Self::NotFound("unknown_purpose", error.to_string()),
            CodeError::UnknownId => Self::NotFound("unknown_id", error.to_string()),
            CodeError::StoreDown(error) => error.into(),
        }
    }
}
