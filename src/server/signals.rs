//! The signals that end the process.

use std::{io, time::Duration};

use tokio::signal::unix::{Signal, SignalKind, signal};

pub struct StopSignals {
    terminate: Signal,
    interrupt: Signal,
}

impl StopSignals {
    /// With the signal that asks for a reload. Until this is called, each would end the process at once.
    pub fn take() -> io::Result<(Self, Signal)> {
        let stop = Self { terminate: signal(SignalKind::terminate())?, interrupt: signal(SignalKind::interrupt())? };
        Ok((stop, signal(SignalKind::hangup())?))
    }

    /// Returns how long to go on serving: `delay` for an orchestrator, and nothing for a person.
    pub async fn first(&mut self, delay: Duration) -> Duration {
        let delay = tokio::select! {
            _ = self.terminate.recv() => delay,
            _ = self.interrupt.recv() => Duration::ZERO,
        };
        tracing::info!("shutting down");
        delay
    }

    pub async fn wait_out(&mut self, delay: Duration) {
        tokio::time::timeout(delay, self.interrupt.recv()).await.ok();
    }
}
