//! What one worker does beside serving its connections.

use std::{
    net::UdpSocket,
    sync::Arc,
    time::{Duration, Instant},
};

use crate::{
    doors::{Doors, syslog::serve_syslog},
    engine::AlertDelivery,
    store::Outboxes,
};

const TENDING_INTERVAL: Duration = Duration::from_secs(1);
/// How long a try at a webhook may take at shutdown.
const DELIVERY_PATIENCE: Duration = Duration::from_secs(5);

pub struct Chores {
    pub syslog: Option<UdpSocket>,
    pub outboxes: Outboxes,
    pub doors: Arc<Doors>,
}

impl Chores {
    /// Runs until `work` is done, and then raises the alerts that it has left.
    pub async fn beside(self, work: impl Future<Output = ()> + Send + 'static) {
        let doors = self.doors;
        match self.syslog.map(tokio::net::UdpSocket::from_std) {
            Some(Ok(socket)) => drop(tokio::spawn(serve_syslog(doors.clone(), socket))),
            Some(Err(error)) => tracing::error!(%error, "cannot take outcomes from --syslog"),
            None => {}
        }
        let mut alerts = AlertDelivery::new(doors.engine.clone(), self.outboxes);
        let mut work = tokio::spawn(work);
        loop {
            let done = tokio::time::timeout(TENDING_INTERVAL, &mut work).await.is_ok();
            doors.engine.tend(Instant::now()).await;
            alerts.tick().await;
            if done {
                return alerts.finish(DELIVERY_PATIENCE).await;
            }
        }
    }
}
