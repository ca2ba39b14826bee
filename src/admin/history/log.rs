//! Keeps the history's entries, in the home Redis or else in memory.
//!
//! Each kind of change has its own numbered list with its own bound, so that a bulk of one kind drops no other kind.

use std::{collections::VecDeque, sync::LazyLock};

use parking_lot::Mutex;
use redis::Cmd;
use tidegate_engine::{
    join_lua,
    limit::{Clock, SystemClock, Time},
    store::{Key, LuaScript, RedisStore, StoreError, background_store_call_deadline},
};

use crate::admin::api::ChangeKind;

// The history is bounded, and operators must be able to act while Redis is full.
static APPEND_SCRIPT: LazyLock<LuaScript> = join_lua!(allow_oom: append_entries);
static READ_SCRIPT: LazyLock<LuaScript> = join_lua!(allow_oom: read_entries);

#[derive(Clone)]
pub struct LogEntry {
    /// The entries of each kind are numbered from 1.
    pub number: u64,
    pub added_at: Time,
    pub json: String,
}

/// Holds entries that are added in one step. Each writer numbers its batches, so that none is added twice.
pub struct Batch<'b> {
    pub writer_id: u64,
    pub number: u64,
    pub entries: Vec<(ChangeKind, &'b str)>,
}

enum Backend {
    Memory(Box<Mutex<[VecDeque<LogEntry>; ChangeKind::ALL.len()]>>),
    Redis(RedisStore),
}

pub struct HistoryLog {
    backend: Backend,
    max_entries_per_kind: usize,
}

impl HistoryLog {
    pub fn new(redis: Option<RedisStore>, max_entries_per_kind: usize) -> Self {
        Self { backend: redis.map_or_else(|| Backend::Memory(Box::default()), Backend::Redis), max_entries_per_kind }
    }

    pub async fn append(&self, batch: &Batch<'_>) -> Result<(), StoreError> {
        match &self.backend {
            Backend::Memory(lists) => {
                let mut lists = lists.lock();
                for &(kind, json) in &batch.entries {
                    let list = &mut lists[kind as usize];
                    let number = list.front().map_or(1, |latest| latest.number + 1);
                    list.truncate(self.max_entries_per_kind - 1);
                    list.push_front(LogEntry { number, added_at: SystemClock.now(), json: json.into() });
                }
                Ok(())
            }
            Backend::Redis(redis) => {
                let keys = [history_key(), Key::new_internal(&format!("history:writer:{:016x}", batch.writer_id), 0)];
                let arguments = |command: &mut Cmd| {
                    command.arg(batch.number).arg(self.max_entries_per_kind);
                    for (kind, json) in &batch.entries {
                        command.arg(kind.name()).arg(json);
                    }
                };
                redis.run_script(&APPEND_SCRIPT, &keys, arguments, background_store_call_deadline()).await
            }
        }
    }

    /// Returns up to `count` entries whose numbers are at most `highest`, newest first.
    pub async fn read(&self, kind: ChangeKind, highest: u64, count: usize) -> Result<Vec<LogEntry>, StoreError> {
        match &self.backend {
            Backend::Memory(lists) => {
                let list = &lists.lock()[kind as usize];
                let first = list.partition_point(|entry| entry.number > highest);
                Ok(list.range(first..).take(count).cloned().collect())
            }
            Backend::Redis(redis) => {
                let arguments = |command: &mut Cmd| _ = command.arg(kind.name()).arg(highest).arg(count);
                let entries: Vec<(u64, u64, String)> = redis
                    .run_script(&READ_SCRIPT, &[history_key()], arguments, background_store_call_deadline())
                    .await?;
                let entry = |(number, time, json)| LogEntry { number, added_at: Time(time), json };
                Ok(entries.into_iter().map(entry).collect())
            }
        }
    }
}

fn history_key() -> Key {
    Key::new_internal("history", 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn in_memory_a_full_kind_drops_only_its_own_oldest_entries() {
        let log = HistoryLog::new(None, 3);
        let overrides = ["a", "b", "c", "d", "e"].map(|json| (ChangeKind::Override, json));
        let entries = std::iter::once((ChangeKind::Block, "x")).chain(overrides).collect();
        log.append(&Batch { writer_id: 1, number: 1, entries }).await.unwrap();
        let read = async |kind, highest| -> String {
            log.read(kind, highest, 10).await.unwrap().into_iter().map(|entry| entry.json).collect()
        };
        assert_eq!(read(ChangeKind::Override, u64::MAX).await, "edc");
        assert_eq!(read(ChangeKind::Override, 4).await, "dc");
        assert_eq!(read(ChangeKind::Block, u64::MAX).await, "x");
    }
}
