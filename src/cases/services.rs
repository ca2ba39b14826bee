//! Stands in for the services that a policy names, so that a case needs no key and makes no call.

use std::{net::IpAddr, sync::Arc, time::Instant};

use tidegate_engine::{
    engine::{CaptchaResult, CaptchaVerifier, Domain, Observer, VerifyCaptchaFuture},
    policy::{Diagnostic, Policy, YamlNode},
};

/// The captcha provider accepts every token that starts with this word, and no other.
const SOLVED: &str = "solved";
const FAILED: &str = "failed";

/// Says whether the client has solved a captcha or failed one.
#[derive(Clone, Copy)]
pub struct CaptchaAnswer(&'static str);

impl CaptchaAnswer {
    pub fn read(node: &YamlNode, policy: &Policy) -> Result<Self, Diagnostic> {
        if policy.challenge.is_none() {
            return Err(
                node.error("the policy asks for no captchas", "remove `captcha`, or add `challenge` to the policy")
            );
        }
        node.read_choice(&[SOLVED, FAILED].map(|word| (word, Self(word))))
    }

    /// Returns the attribute that carries the answer. A token works once, so each request needs another `serial`.
    pub fn to_attribute(self, serial: usize) -> (String, String) {
        ("captcha_token".into(), format!("{}-{serial}", self.0))
    }
}

struct OfflineServices;

impl Observer for OfflineServices {}

impl CaptchaVerifier for OfflineServices {
    fn verify<'a>(&'a self, token: &'a str, _: Option<IpAddr>, _: Instant) -> VerifyCaptchaFuture<'a> {
        let result = if token.starts_with(SOLVED) { CaptchaResult::Solved } else { CaptchaResult::Failed };
        Box::pin(std::future::ready(result))
    }
}

/// Builds a domain with no metrics, logs or alerts, whose captcha tokens are judged by their text.
pub fn build_offline_domain(policy: Policy) -> Arc<Domain> {
    Arc::new(Domain::new(policy, Arc::new(OfflineServices), Some(Box::new(OfflineServices))))
}
