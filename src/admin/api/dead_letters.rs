//! Defines the body of `GET /v1/dead-letters`.

use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct DeadLettersResponse {
    pub dead_letters: Vec<OtpDeadLetterRow>,
}

/// Describes a one-time code's message that could not be delivered.
#[derive(Serialize, Deserialize)]
pub struct OtpDeadLetterRow {
    pub at: String,
    pub id: String,
    pub domain: String,
    pub purpose: String,
    #[serde(rename = "to")]
    pub masked_number: String,
    pub state: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub provider: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}
