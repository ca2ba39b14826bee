//! Sends each call to the node that has its keys, and follows Redis Cluster's redirections.

use std::{
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::sync::watch;

use super::{
    Deployment,
    batch::Detour,
    connection::CallError,
    directory::{Findings, Node},
    lane::Lane,
    url::Layout,
};
use crate::store::StoreError;

/// While a slot is moving, or two nodes disagree on who has it.
const RETRY_PAUSE: Duration = Duration::from_millis(2);

pub struct Router {
    deployment: Arc<Deployment>,
    lanes: Mutex<Vec<Arc<Lane>>>,
}

impl Router {
    /// On the current runtime, it keeps a lane open to each primary.
    pub fn start(deployment: Arc<Deployment>) -> Arc<Self> {
        let findings = deployment.directory.findings.subscribe();
        let router = Arc::new(Self { deployment, lanes: Mutex::default() });
        tokio::spawn(Self::follow_directory(Arc::downgrade(&router), findings));
        router
    }

    /// Makes `attempt` again only after an answer which proves that it did not run.
    pub async fn call<T, F: Future<Output = Result<T, CallError>>>(
        &self,
        slot: u16,
        replicas: u8,
        deadline: Instant,
        attempt: impl Fn(Arc<Lane>, Detour) -> F,
    ) -> Result<T, StoreError> {
        let following = async {
            let (mut lane, mut detour, mut attempts) = (self.lane_to_primary(slot, replicas).await?, Detour::None, 0);
            loop {
                let error = match attempt(lane.clone(), detour).await {
                    Ok(answer) => return Ok(answer),
                    Err(error) => error,
                };
                self.deployment.directory.doubt();
                // With no host, a redirection means the host that gave it.
                let lane_to = |named: Node| {
                    let host = if named.host.is_empty() { lane.node.host.clone() } else { named.host };
                    self.lane(&Node { host, port: named.port }, replicas)
                };
                (lane, detour) = match error {
                    _ if self.deployment.access.url.layout != Layout::Cluster => return Err(error.into()),
                    CallError::Moved(named) => (lane_to(named), Detour::None),
                    CallError::Ask(named) => (lane_to(named), Detour::Asking),
                    CallError::TryAgain => (self.lane_to_primary(slot, replicas).await?, Detour::Alone),
                    _ => return Err(error.into()),
                };
                attempts += 1;
                if attempts > 2 {
                    tokio::time::sleep(RETRY_PAUSE).await;
                }
            }
        };
        tokio::time::timeout_at(deadline.into(), following).await.unwrap_or(Err(StoreError::TimedOut))
    }

    pub fn slot_of_each_primary(&self) -> Result<Vec<u16>, StoreError> {
        let findings = self.deployment.directory.findings.borrow().clone();
        let map = findings.ok_or(StoreError::TimedOut)??;
        Ok(map.primaries().into_iter().map(|(_, slot)| slot).collect())
    }

    async fn lane_to_primary(&self, slot: u16, replicas: u8) -> Result<Arc<Lane>, StoreError> {
        let findings = &self.deployment.directory.findings;
        loop {
            if let Some(found) = &*findings.borrow() {
                let node = found.as_ref().map_err(StoreError::clone)?.primary(slot);
                let node = node.ok_or_else(|| StoreError::Unreachable("no node serves this slot".into()))?;
                return Ok(self.lane(node, replicas));
            }
            Box::pin(findings.subscribe().wait_for(Option::is_some)).await.ok();
        }
    }

    /// Calls that wait for replicas have lanes of their own, so that they hold up no others.
    fn lane(&self, node: &Node, replicas: u8) -> Arc<Lane> {
        let mut lanes = self.lanes.lock();
        let known = lanes.iter().find(|lane| lane.replicas == replicas && lane.node == *node).cloned();
        known.unwrap_or_else(|| {
            let lane = Arc::new(Lane::open(self.deployment.clone(), node.clone(), replicas));
            lanes.push(lane.clone());
            lane
        })
    }

    async fn follow_directory(router: Weak<Self>, mut findings: watch::Receiver<Findings>) {
        while let Some(router) = router.upgrade() {
            if let Some(Ok(map)) = &*findings.borrow_and_update() {
                let primaries = map.primaries();
                router.lanes.lock().retain(|lane| primaries.iter().any(|&(node, _)| *node == lane.node));
                for (node, _) in primaries {
                    router.lane(node, 0);
                }
            }
            drop(router);
            if findings.changed().await.is_err() {
                return;
            }
        }
    }
}
