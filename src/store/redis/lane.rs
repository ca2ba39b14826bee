//! A worker's way to one node: a queue, a batcher, and a breaker.

use std::{sync::Arc, time::Instant};

use tokio::sync::{mpsc, oneshot, watch};

use super::{
    Deployment,
    batch::{Detour, Job},
    batcher::Batcher,
    connection::{CallError, Connection},
    directory::Node,
};
use crate::store::{Plan, Readings, StoreError};

/// Far more than can be served within a deadline; it only bounds memory.
const MAX_QUEUED: usize = 16_384;

/// `None` until the batcher has first tried to connect. While it is an error the breaker is open:
/// calls fail at once, and only the batcher's probes reach the node.
pub type Link = Option<Result<Connection, StoreError>>;

pub struct Lane {
    pub node: Node,
    /// How many replicas must have each call's writes before it is answered.
    pub replicas: u8,
    jobs: mpsc::Sender<Job>,
    link: watch::Receiver<Link>,
}

impl Lane {
    /// Starts the batcher on the current runtime. It ends with the lane.
    pub fn open(deployment: Arc<Deployment>, node: Node, replicas: u8) -> Self {
        let ((jobs, queue), (publisher, link)) = (mpsc::channel(MAX_QUEUED), watch::channel(None));
        tokio::spawn(Batcher::new(deployment, node.clone(), replicas, queue, publisher).run());
        Self { node, replicas, jobs, link }
    }

    pub async fn apply(
        &self,
        plan: &Arc<Plan>,
        slot: u16,
        detour: Detour,
        deadline: Instant,
    ) -> Result<Readings, CallError> {
        if let Some(Err(error)) = &*self.link.borrow() {
            return Err(error.clone().into());
        }
        let (reply, answer) = oneshot::channel();
        self.jobs
            .try_send(Job { plan: plan.clone(), slot, detour, deadline, reply })
            .map_err(|_| StoreError::Overloaded)?;
        // The batcher drops a job whose deadline has passed.
        answer.await.unwrap_or(Err(StoreError::TimedOut.into()))
    }

    /// For single commands, beside the batches.
    pub async fn connection(&self, detour: Detour) -> Result<Connection, StoreError> {
        let mut link = self.link.clone();
        let is_usable = |link: &Link| link.as_ref().is_some_and(|link| !link.as_ref().is_ok_and(Connection::is_closed));
        let link = link.wait_for(is_usable).await.ok().and_then(|link| link.clone());
        Ok(link.ok_or(StoreError::TimedOut)??.asking(detour == Detour::Asking))
    }
}
