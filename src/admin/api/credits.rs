//! Defines the bodies of `POST /v1/credit`.

use serde::{Deserialize, Deserializer, Serialize, de::Error};
use serde_json::{Number, Value};

use super::{AttributeValues, Reason, amount_text};

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a JSON object")]
pub struct CreditRequest {
    pub domain: String,
    pub rule: String,
    #[serde(default, deserialize_with = "super::clients::texts_or_numbers")]
    pub attributes: AttributeValues,
    /// The amount is an exact decimal. A negative one takes back.
    #[serde(deserialize_with = "number_or_text")]
    pub add: String,
    /// A balance takes each id once.
    #[serde(deserialize_with = "number_or_text")]
    pub id: String,
    pub reason: Option<Reason>,
}

#[derive(Serialize, Deserialize)]
pub struct CreditResponse {
    pub domain: String,
    pub rule: String,
    pub key: String,
    pub id: String,
    pub add: Number,
    /// This is false if the id had already been credited, so that nothing changed.
    pub applied: bool,
    /// `before` and `balance` are `None` if the client's plan has an unlimited balance.
    pub before: Option<Number>,
    pub balance: Option<Number>,
}

fn number_or_text<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    match Value::deserialize(deserializer)? {
        value @ (Value::String(_) | Value::Number(_)) => Ok(amount_text(&value)),
        other => Err(D::Error::custom(format_args!("expected a number or a string, and found {other}"))),
    }
}
