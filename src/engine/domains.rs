//! The policies in force, which a reload swaps as a whole.

use std::{
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use arc_swap::ArcSwap;
use foldhash::HashMap;

use super::Decision;
use crate::{policy::Policy, request::Request};

/// Hears of one domain's decisions. It runs on the request path, so it must not wait.
pub trait Observer: Send + Sync {
    /// `decision` is `None` where the store was down and the caller got an error.
    fn decided(&self, policy: &Policy, request: &Request<'_>, decision: Option<&Decision<'_>>, took: Duration);

    /// A rule has counted or tested this client address.
    fn saw_address(&self, policy: &Policy, address: IpAddr);
}

/// A policy in service.
pub struct Domain {
    pub policy: Policy,
    pub(super) observer: Box<dyn Observer>,
    /// For each rule, whether a caller has given cost back to it.
    refunded: Box<[AtomicBool]>,
}

impl Domain {
    pub fn new(policy: Policy, observer: Box<dyn Observer>) -> Self {
        let refunded = policy.rules.iter().map(|_| AtomicBool::new(false)).collect();
        Self { policy, observer, refunded }
    }

    /// Nothing in a policy says which rules get negative hits, so the first one tells.
    pub(super) fn is_refundable(&self, rule: usize, refunded_now: bool) -> bool {
        if refunded_now {
            self.refunded[rule].store(true, Ordering::Relaxed);
        }
        self.refunded[rule].load(Ordering::Relaxed)
    }
}

#[derive(Default)]
pub struct Domains(ArcSwap<HashMap<Box<[u8]>, Arc<Domain>>>);

impl Domains {
    pub fn replace(&self, domains: impl IntoIterator<Item = Arc<Domain>>) {
        let by_name = domains.into_iter().map(|domain| (domain.policy.domain.as_bytes().into(), domain));
        self.0.store(Arc::new(by_name.collect()));
    }

    pub fn get(&self, name: &[u8]) -> Option<Arc<Domain>> {
        self.0.load().get(name).cloned()
    }

    /// The domain, if exactly one is loaded.
    pub fn sole(&self) -> Option<Arc<Domain>> {
        let domains = self.0.load();
        domains.values().next().filter(|_| domains.len() == 1).cloned()
    }
}
