//! `POST /v1/check`.

use std::{borrow::Cow, collections::BTreeMap};

use http::{HeaderValue, StatusCode};
use serde::{Deserialize, Deserializer, de::Error};
use serde_json::value::RawValue;

use super::Answer;
use crate::{
    doors::{
        Doors,
        http::{HttpError, HttpRequest, HttpResponse, json_response, read_body},
        reply,
    },
    request::{Cost, Field, Request},
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with `domain` and `attributes`")]
struct Question<'b> {
    domain: Cow<'b, str>,
    #[serde(borrow)]
    attributes: Option<BTreeMap<Cow<'b, str>, Scalar<'b>>>,
    #[serde(borrow)]
    cost: Option<Scalar<'b>>,
    dry_run: Option<bool>,
}

/// A JSON scalar as text. A number keeps its digits, however many; `null` is empty.
struct Scalar<'b>(Cow<'b, [u8]>);

impl<'de: 'b, 'b> Deserialize<'de> for Scalar<'b> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = <&RawValue>::deserialize(deserializer)?.get();
        match json.as_bytes() {
            b"null" => Ok(Self(Cow::Borrowed(b""))),
            [b'[' | b'{', ..] => Err(D::Error::custom("a value must be a string, number, boolean or null")),
            // As bytes, since an end user's text may hold half a surrogate pair.
            [b'"', ..] => serde_json::from_str::<bytes::Bytes>(json)
                .map(|text| Self(text.to_vec().into()))
                .map_err(D::Error::custom),
            literal => Ok(Self(literal.into())),
        }
    }
}

impl Doors {
    pub(in crate::doors) async fn check_over_http(&self, call: HttpRequest) -> Result<HttpResponse, HttpError> {
        let (head, body) = call.into_parts();
        let body = read_body(body).await?;
        let question: Question<'_> =
            serde_json::from_slice(&body).map_err(|error| HttpError::BadRequest(error.to_string()))?;
        let domain = self.domain(question.domain.as_bytes(), "check")?;

        let attributes = question.attributes.iter().flatten();
        let request = Request {
            supplied: attributes.map(|(name, value)| Field::new(name.as_bytes(), &value.0)).collect(),
            costs: question.cost.iter().map(|cost| Cost::parse(&cost.0)).collect(),
            dry_run: question.dry_run.unwrap_or(false),
            id: head.headers.get("x-request-id").map_or(&[], HeaderValue::as_bytes),
            ..Request::default()
        };
        let decision = self.engine.decide(&domain, &request).await?;

        let status = StatusCode::from_u16(decision.status()).unwrap_or(StatusCode::TOO_MANY_REQUESTS);
        let mut response = json_response(status, &Answer::of(&decision));
        for (name, value) in reply::headers(&decision) {
            response.headers_mut().insert(name, value);
        }
        Ok(response)
    }
}
