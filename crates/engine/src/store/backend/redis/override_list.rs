//! Implements [`OverrideStore`] for Redis. Each bucket is a hash, and all keys are in one shard, so that one script can
//! change a bucket and the log.

use redis::Cmd;

use super::{RedisStore, script};
use crate::store::{
    AppliedOverrideChanges, Key, OverrideChange, OverrideList, OverrideLogPage, OverrideLogPosition, OverridePage,
    OverrideStore, StoreError, StoreFuture, background_store_call_deadline,
    override_list::{LOG_CAPACITY, PAGE_SIZE},
};

/// No entry has this field's name as its id.
const VERSION_FIELD: &str = "version";
const MAX_BUCKETS_PER_PAGE: usize = 512;

fn key_of(list: OverrideList, suffix: &str) -> Key {
    let name = match list {
        OverrideList::BlocksAndCeilings => "orders",
        OverrideList::KeyAmounts => "overrides",
    };
    Key::new_internal(&format!("{name}{suffix}"), 0)
}

fn version_and_log_keys(list: OverrideList) -> [Key; 2] {
    [key_of(list, ""), key_of(list, ":log")]
}

/// A list with one bucket keeps its entries beside its version.
fn bucket_key(list: OverrideList, bucket: usize) -> Key {
    if list.bucket_count() == 1 { key_of(list, "") } else { key_of(list, &format!(":{bucket:03x}")) }
}

impl OverrideStore for RedisStore {
    fn overrides_version(&self, list: OverrideList) -> StoreFuture<'_, String> {
        Box::pin(async move {
            let (key, deadline) = (key_of(list, ""), background_store_call_deadline());
            self.query_key("HGET", &key, &[VERSION_FIELD], deadline).await.map(Option::unwrap_or_default)
        })
    }

    fn read_override<'a>(&'a self, list: OverrideList, id: &'a str) -> StoreFuture<'a, Option<String>> {
        Box::pin(async move {
            self.query_key("HGET", &bucket_key(list, list.bucket_of(id)), &[id], background_store_call_deadline()).await
        })
    }

    fn read_overrides(&self, list: OverrideList, first_bucket: usize) -> StoreFuture<'_, OverridePage> {
        Box::pin(async move {
            let buckets = (first_bucket..list.bucket_count()).take(MAX_BUCKETS_PER_PAGE);
            let keys: Vec<_> = buckets.map(|bucket| bucket_key(list, bucket)).collect();
            let arguments = |command: &mut Cmd| _ = command.arg(PAGE_SIZE);
            let read: Vec<Vec<(String, String)>> = self
                .run_script(&script::READ_OVERRIDES_SCRIPT, &keys, arguments, background_store_call_deadline())
                .await?;
            Ok(OverridePage {
                buckets: first_bucket..first_bucket + read.len(),
                entries: read.into_iter().flatten().filter(|(id, _)| id != VERSION_FIELD).collect(),
            })
        })
    }

    fn read_override_log<'a>(
        &'a self,
        list: OverrideList,
        after: &'a OverrideLogPosition,
    ) -> StoreFuture<'a, OverrideLogPage> {
        Box::pin(async move {
            let (keys, deadline) = (version_and_log_keys(list), background_store_call_deadline());
            let arguments = |command: &mut Cmd| {
                command.arg(after.sequence).arg(&after.version).arg(LOG_CAPACITY).arg(PAGE_SIZE);
            };
            let (sequence, version, has_more, changes): (_, _, _, Option<Vec<(String, String)>>) =
                self.run_script(&script::READ_OVERRIDE_LOG_SCRIPT, &keys, arguments, deadline).await?;
            let change = |(id, text): (_, String)| {
                if text.is_empty() { OverrideChange::remove(id) } else { OverrideChange::set(id, text) }
            };
            Ok(OverrideLogPage {
                changes: changes.map(|changes| changes.into_iter().map(change).collect()),
                position: OverrideLogPosition { sequence, version },
                has_more,
            })
        })
    }

    fn change_overrides<'a>(
        &'a self,
        list: OverrideList,
        changes: &'a [OverrideChange],
    ) -> StoreFuture<'a, Option<AppliedOverrideChanges>> {
        Box::pin(async move {
            let buckets = changes.iter().map(|change| bucket_key(list, list.bucket_of(&change.id)));
            let keys: Vec<_> = version_and_log_keys(list).into_iter().chain(buckets).collect();
            let version = format!("{:016x}", getrandom::u64().unwrap_or_else(|_| self.now().0));
            let arguments = |command: &mut Cmd| {
                command.arg(&version).arg(LOG_CAPACITY);
                for OverrideChange { id, text, expected_text } in changes {
                    command.arg(id).arg(&[text, expected_text].map(|text| text.as_deref().unwrap_or_default()));
                }
            };
            // A full Redis still takes blocks, whose number is bounded, and removals.
            let may_grow = list == OverrideList::KeyAmounts && changes.iter().any(|change| change.text.is_some());
            let script = if may_grow { &script::ADD_OVERRIDES_SCRIPT } else { &script::CHANGE_OVERRIDES_SCRIPT };
            let reply: Option<(bool, _, _)> =
                self.run_script(script, &keys, arguments, background_store_call_deadline()).await?;
            let (is_applied, sequence, previous_texts) = reply.ok_or(StoreError::TimedOut)?;
            Ok(is_applied.then_some(AppliedOverrideChanges { sequence, previous_texts }))
        })
    }
}
