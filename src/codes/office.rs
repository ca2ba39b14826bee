//! A policy's codes in service, and those of all policies.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::{
    gateway::Gateway,
    vault::{Backlog, SHARDS},
};
use crate::{
    engine::Domain,
    outbound::Web,
    policy::{Problem, Purpose},
};

pub struct Office {
    pub(super) domain: Arc<Domain>,
    /// One for each of the policy's providers.
    pub(super) gateways: Vec<Gateway>,
    /// For each queue. They tell its courier here of a new message, ahead of its next look.
    pub(super) bells: [Notify; SHARDS],
    backlogs: Mutex<[Backlog; SHARDS]>,
}

impl Office {
    pub(super) fn name(&self) -> &str {
        &self.domain.policy.domain
    }

    pub(super) fn purposes(&self) -> &[Purpose] {
        self.domain.policy.codes.as_ref().map_or(&[], |codes| &codes.purposes)
    }

    pub(super) fn purpose(&self, name: &str) -> Option<&Purpose> {
        self.purposes().iter().find(|purpose| purpose.name == name)
    }

    pub(super) fn note_backlog(&self, shard: usize, backlog: Backlog) {
        let mut backlogs = self.backlogs.lock();
        backlogs[shard] = backlog;
        let depth: u32 = backlogs.iter().map(|backlog| backlog.depth).sum();
        let age: Duration = backlogs.iter().map(|backlog| backlog.age).max().unwrap_or_default();
        metrics::gauge!("tidegate_code_queue_depth", "domain" => self.name().to_owned()).set(depth);
        metrics::gauge!("tidegate_code_queue_age_seconds", "domain" => self.name().to_owned()).set(age);
    }
}

#[derive(Default)]
pub struct Offices {
    pub(super) by_domain: watch::Sender<HashMap<String, Arc<Office>>>,
}

impl Offices {
    /// `None` for a policy with no codes. Fails where a variable is not set.
    pub fn prepare(domain: &Arc<Domain>, web: &Web) -> Result<Option<Arc<Office>>, Problem> {
        let Some(codes) = &domain.policy.codes else {
            return Ok(None);
        };
        let gateways = codes.providers.iter().map(|provider| Gateway::new(&domain.policy.domain, provider, web));
        let (gateways, (bells, backlogs)) = (gateways.collect::<Result<_, _>>()?, Default::default());
        Ok(Some(Arc::new(Office { domain: domain.clone(), gateways, bells, backlogs })))
    }

    pub fn replace(&self, offices: impl Iterator<Item = Arc<Office>>) {
        self.by_domain.send_replace(offices.map(|office| (office.name().into(), office)).collect());
    }

    pub(super) fn get(&self, domain: &str) -> Option<Arc<Office>> {
        self.by_domain.borrow().get(domain).cloned()
    }
}
