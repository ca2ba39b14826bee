//! The outside services that a policy names.

use std::time::Duration;

use super::{Position, Problem, Quota};
use crate::request::AttributeId;

#[derive(Clone, Debug)]
pub struct Challenge {
    pub provider: Provider,
    pub verify_url: String,
    pub secret: Variable,
    pub token: AttributeId,
    /// The default for limits that have none of their own.
    pub pass: Duration,
    pub redirect: Option<String>,
    pub timeout: Duration,
    /// How many tokens may fail at the provider, over all clients.
    pub max_failures: Quota,
    /// If there are any, a captcha must have been solved on one of them.
    pub hostnames: Vec<String>,
    pub site_key: Option<String>,
    pub min_score: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Provider {
    Turnstile,
    Hcaptcha,
    Recaptcha,
}

#[derive(Debug)]
pub enum Webhook {
    Url(String),
    Variable(Variable),
}

impl Webhook {
    pub fn url(&self) -> Result<String, Problem> {
        match self {
            Self::Url(url) => Ok(url.clone()),
            Self::Variable(variable) => Some(variable.read()?).filter(|url| is_web_address(url)).ok_or_else(|| {
                let cause = format!("{} holds no web address", variable.name);
                Problem::error(variable.at, cause, "start it with `https://`")
            }),
        }
    }
}

/// An environment variable. It is read when a policy is put in service, not when it is validated.
#[derive(Clone, Debug)]
pub struct Variable {
    pub name: String,
    pub at: Position,
}

impl Variable {
    pub fn read(&self) -> Result<String, Problem> {
        let value = std::env::var(&self.name).unwrap_or_default();
        match value.trim() {
            "" => Err(Problem::error(self.at, format!("the variable {} is not set", self.name), "set it for `serve`")),
            value => Ok(value.into()),
        }
    }
}

pub fn is_web_address(text: &str) -> bool {
    text.parse::<http::Uri>()
        .is_ok_and(|uri| matches!(uri.scheme_str(), Some("http" | "https")) && uri.host().is_some())
}
