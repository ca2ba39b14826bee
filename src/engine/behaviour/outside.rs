//! Stands in for the captcha provider, and records what the engine reports.

use std::{
    future,
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use crate::{
    engine::{Alert, Decision, Observer, Verification, Verifier, Verifying},
    policy::Policy,
    request::{AttributeId, Request},
};

#[derive(Clone, Default)]
pub struct Outside(Arc<Mutex<Vec<String>>>);

impl Outside {
    /// What has happened since the last look.
    pub fn events(&self) -> Vec<String> {
        std::mem::take(&mut self.0.lock())
    }
}

/// Like a provider's test keys, it judges a token by its name and accepts it any number of times.
impl Verifier for Outside {
    fn verify<'a>(&'a self, token: &'a str, _: Option<IpAddr>, _: Instant) -> Verifying<'a> {
        self.0.lock().push(format!("verify {token}"));
        Box::pin(future::ready(match token {
            _ if token.starts_with("good") => Verification::Solved,
            "slow" => Verification::Unavailable,
            _ => Verification::Failed,
        }))
    }
}

impl Observer for Outside {
    fn decided(&self, _: &Policy, _: &Request<'_>, _: Option<&Decision<'_>>, _: Duration) {}

    fn saw_address(&self, _: &Policy, _: IpAddr) {}

    fn missed_body(&self, policy: &Policy, attribute: AttributeId) {
        self.0.lock().push(format!("no body for {}", policy.schema[attribute].name));
    }

    fn verified(&self, _: &Policy, _: Verification) {}

    fn began_to_hold(&self, delay: Duration) {
        self.0.lock().push(format!("hold {delay:?}"));
    }

    fn ceased_to_hold(&self, _: bool) {}

    fn found_no_place_to_hold(&self) {}

    fn missed_usage(&self, _: &Policy, name: &str) {
        self.0.lock().push(format!("no usage {name}"));
    }

    fn alert(&self, _: &Policy, alert: &Alert) {
        self.0.lock().push(format!("{} at {} {}", alert.level, alert.spent, alert.key).trim().into());
    }

    fn outcomes_arrive(&self, _: &Policy, arrive: bool) {
        self.0.lock().push(format!("outcomes arrive: {arrive}"));
    }
}
