//! Keeps the instances' reports in the home Redis. All keys are in one shard, and all expire.

use std::{
    sync::LazyLock,
    time::{Duration, Instant},
};

use futures_util::future::try_join_all;
use redis::Cmd;
use tidegate_engine::{
    join_lua,
    limit::{Time, whole_micros},
    store::{Key, LuaScript, RedisStore, Store, StoreError},
};

use super::{
    WATCH_DURATION,
    report::{Details, InstanceReport, MissingDetails, SILENT_AFTER, Summary},
};
use crate::cipher::Cipher;

const CIPHER_KDF_CONTEXT: &str = "tidegate instance report cipher 1";
const SUMMARY_LIFETIME: Duration = Duration::from_mins(5);
const MAX_READ_INSTANCES: usize = 2000;

// These scripts write a small and bounded amount, so a full Redis still shows its instances.
static PUBLISH_SUMMARY_SCRIPT: LazyLock<LuaScript> = join_lua!(allow_oom: publish_summary);
static WATCH_INSTANCES_SCRIPT: LazyLock<LuaScript> = join_lua!(allow_oom: watch_instances);

pub struct RedisReports {
    redis: RedisStore,
    cipher: Cipher,
}

impl RedisReports {
    pub fn new(redis: RedisStore, secret: &[u8], previous_secret: Option<&[u8]>) -> Self {
        Self { redis, cipher: Cipher::new(CIPHER_KDF_CONTEXT, secret, previous_secret) }
    }

    /// Returns Redis's time, and whether somebody is watching.
    pub(super) async fn publish_summary(
        &self,
        id: &str,
        summary: &Summary,
        deadline: Instant,
    ) -> Result<(Time, bool), StoreError> {
        let json = serde_json::to_vec(summary).unwrap_or_default();
        let arguments = |command: &mut Cmd| _ = command.arg(id).arg(&json).arg(whole_micros(SUMMARY_LIFETIME) / 1000);
        let keys = [list_key(), summary_key(id), watch_key()];
        let reply: Option<_> = self.redis.run_script(&PUBLISH_SUMMARY_SCRIPT, &keys, arguments, deadline).await?;
        reply.map(|(now, is_watched)| (Time(now), is_watched)).ok_or(StoreError::TimedOut)
    }

    /// A full Redis refuses the details, so they never take memory from counters.
    pub(super) async fn publish_details(
        &self,
        id: &str,
        details: &Details,
        deadline: Instant,
    ) -> Result<(), StoreError> {
        if let Ok(encrypted) = self.cipher.encrypt(id.as_bytes(), serde_json::to_vec(details).unwrap_or_default()) {
            self.redis.get_and_set(&details_key(id), &encrypted, SILENT_AFTER, deadline).await?;
        }
        Ok(())
    }

    /// Returns the reports of the other instances, and asks all instances to keep publishing their details.
    pub(super) async fn read_others(&self, own_id: &str, deadline: Instant) -> Result<Vec<InstanceReport>, StoreError> {
        let arguments = |command: &mut Cmd| _ = command.arg(whole_micros(WATCH_DURATION) / 1000);
        let list: String =
            self.redis.run_script(&WATCH_INSTANCES_SCRIPT, &[list_key(), watch_key()], arguments, deadline).await?;
        let ids = list.split(' ').filter_map(|entry| Some(entry.split_once(':')?.0)).filter(|&id| id != own_id);
        let reports = try_join_all(ids.take(MAX_READ_INSTANCES).map(|id| self.read_report(id, deadline))).await?;
        Ok(reports.into_iter().flatten().collect())
    }

    async fn read_report(&self, id: &str, deadline: Instant) -> Result<Option<InstanceReport>, StoreError> {
        let get = async |key| self.redis.query_key::<Option<Vec<u8>>>("GET", &key, &[], deadline).await;
        let (summary, details) = tokio::try_join!(get(summary_key(id)), get(details_key(id)))?;
        Ok(summary.as_deref().and_then(parse_summary).map(|(reported_at, summary)| InstanceReport {
            id: id.into(),
            reported_at,
            summary,
            details: details.ok_or(MissingDetails::NotPublished).and_then(|encrypted| {
                let json = self.cipher.decrypt(id.as_bytes(), &encrypted).ok_or(MissingDetails::OtherSecret)?;
                serde_json::from_slice(&json).map_err(|_| MissingDetails::NotPublished)
            }),
        }))
    }
}

fn parse_summary(stored: &[u8]) -> Option<(Time, Summary)> {
    let (time, json) = str::from_utf8(stored).ok()?.split_once(' ')?;
    Some((Time(time.parse().ok()?), serde_json::from_str(json).ok()?))
}

fn list_key() -> Key {
    Key::new_internal("fleet", 0)
}

fn watch_key() -> Key {
    Key::new_internal("fleet:watched", 0)
}

fn summary_key(id: &str) -> Key {
    Key::new_internal(&format!("fleet:summary:{id}"), 0)
}

fn details_key(id: &str) -> Key {
    Key::new_internal(&format!("fleet:details:{id}"), 0)
}
