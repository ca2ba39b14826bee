//! Writes a refusal as the error that an API's own clients expect.

use serde_json::json;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorFormat {
    OpenAi,
    Anthropic,
}

impl ErrorFormat {
    pub fn body(self, status: u16, message: &str) -> String {
        let ((openai_type, code), anthropic_type) = match status {
            401 => (("invalid_request_error", Some("invalid_api_key")), "authentication_error"),
            402 => (("insufficient_quota", Some("insufficient_quota")), "billing_error"),
            403 => (("permission_error", None), "permission_error"),
            413 => (("invalid_request_error", Some("request_too_large")), "request_too_large"),
            429 => (("rate_limit_error", Some("rate_limit_exceeded")), "rate_limit_error"),
            500.. => (("server_error", None), "api_error"),
            _ => (("invalid_request_error", None), "invalid_request_error"),
        };
        match self {
            Self::OpenAi => {
                json!({ "error": { "message": message, "type": openai_type, "param": null, "code": code } })
            }
            Self::Anthropic => json!({ "type": "error", "error": { "type": anthropic_type, "message": message } }),
        }
        .to_string()
    }
}
