//! Adds entries to the history from one task, which keeps trying while the store is down.

use std::{sync::Arc, time::Duration};

use tokio::sync::{mpsc, oneshot};

use super::log::{Batch, HistoryLog};
use crate::admin::api::ChangeKind;

const MAX_WAITING_ENTRIES: usize = 16_384;
const MAX_BATCH_ENTRIES: usize = 128;
const RETRY_DELAY: Duration = Duration::from_millis(200);
/// An operator waits this long for an entry to be stored, which is enough for a failover.
const CONFIRMATION_TIMEOUT: Duration = Duration::from_secs(5);

struct WaitingEntry {
    kind: ChangeKind,
    json: String,
    stored: oneshot::Sender<()>,
}

pub struct HistoryWriter(mpsc::Sender<WaitingEntry>);

impl HistoryWriter {
    /// Starts the task. No other writer may ever have had this `id`.
    pub fn start(log: Arc<HistoryLog>, id: u64) -> Self {
        let (sender, queue) = mpsc::channel(MAX_WAITING_ENTRIES);
        tokio::spawn(write_queued(log, id, queue));
        Self(sender)
    }

    /// Returns whether the entry was stored in time. If not, it is stored later, unless too many entries wait.
    pub async fn write(&self, kind: ChangeKind, json: String) -> bool {
        let (stored, confirmation) = oneshot::channel();
        self.0.try_send(WaitingEntry { kind, json, stored }).is_ok()
            && tokio::time::timeout(CONFIRMATION_TIMEOUT, confirmation).await.is_ok_and(|result| result.is_ok())
    }
}

async fn write_queued(log: Arc<HistoryLog>, writer_id: u64, mut queue: mpsc::Receiver<WaitingEntry>) {
    let (mut waiting, mut number) = (Vec::new(), 0);
    while queue.recv_many(&mut waiting, MAX_BATCH_ENTRIES).await > 0 {
        number += 1;
        let entries = waiting.iter().map(|entry| (entry.kind, entry.json.as_str())).collect();
        let batch = Batch { writer_id, number, entries };
        while let Err(error) = log.append(&batch).await {
            tracing::debug!(%error, "cannot add to the history");
            tokio::time::sleep(RETRY_DELAY).await;
        }
        for entry in waiting.drain(..) {
            entry.stored.send(()).ok();
        }
    }
}
