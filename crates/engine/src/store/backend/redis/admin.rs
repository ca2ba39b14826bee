//! Implements [`AdminStore`] for Redis. Keys are found with `SCAN`.

use std::time::Duration;

use futures_util::future::try_join_all;

use super::{RedisStore, clock::parse_time_reply, value_encoding};
use crate::{
    limit::{RawCounterState, Time, WaitTime},
    store::{
        AdminStore, BanPage, Key, KeyPage, ScanCursor, StoreError, StoreFuture, admin::SCAN_PAGE_SIZE,
        background_store_call_deadline, layer::fallback::InstanceEvent, ready_store_future,
    },
};

/// A `SCAN` over this many keys takes Redis about a millisecond.
const KEYS_PER_SCAN: usize = 1000;
const MAX_SCANS_PER_PAGE: usize = 100;

impl RedisStore {
    /// Returns a page of the keys whose full Redis names match `pattern` and that `is_wanted` accepts.
    async fn scan_keys(
        &self,
        pattern: &str,
        is_wanted: impl Fn(&Key) -> bool,
        (node_index, mut cursor): ScanCursor,
    ) -> Result<KeyPage, StoreError> {
        let (slots, mut keys) = (self.router.slot_of_each_primary()?, Vec::new());
        let Some(&slot) = slots.get(node_index) else {
            return Ok(KeyPage { keys, next_cursor: None });
        };
        for _ in 0..MAX_SCANS_PER_PAGE {
            let mut scan = redis::cmd("SCAN");
            scan.arg(cursor).arg("MATCH").arg(pattern).arg("COUNT").arg(KEYS_PER_SCAN);
            let names: Vec<Vec<u8>>;
            (cursor, names) = self.query(slot, &scan, background_store_call_deadline()).await?;
            let found = names
                .iter()
                .filter_map(|name| Some((self.deployment.keyspace.parse_name(name)?, Key::window_start(name))));
            keys.extend(found.filter(|(key, _)| is_wanted(key)));
            if cursor == 0 {
                return Ok(KeyPage {
                    keys,
                    next_cursor: (node_index + 1 < slots.len()).then_some((node_index + 1, 0)),
                });
            }
            if keys.len() >= SCAN_PAGE_SIZE {
                break;
            }
        }
        Ok(KeyPage { keys, next_cursor: Some((node_index, cursor)) })
    }
}

/// Turns glob characters into `?`, which matches any character. The caller's filter then compares exactly.
fn without_glob_characters(text: &str) -> String {
    text.replace(['*', '[', '\\'], "?")
}

impl AdminStore for RedisStore {
    fn current_time(&self) -> StoreFuture<'_, Time> {
        if let Some(time) = self.deployment.time_override() {
            return ready_store_future(time);
        }
        let slot = self.deployment.cluster_slot(&Key::new_internal("clock", 0));
        Box::pin(async move {
            self.query(slot, &redis::cmd("TIME"), background_store_call_deadline()).await.map(parse_time_reply)
        })
    }

    fn find_bans(&self, cursor: ScanCursor) -> StoreFuture<'_, BanPage> {
        Box::pin(async move {
            let KeyPage { keys, next_cursor: next } = self.scan_keys("*:ban*", Key::is_ban, cursor).await?;
            let stored_values =
                try_join_all(keys.iter().map(|(key, _)| self.get(key, background_store_call_deadline()))).await?;
            let flags = keys
                .into_iter()
                .zip(stored_values)
                .filter_map(|((key, _), value)| Some((key, value_encoding::decode_state_list(value.as_deref()).ok()?)));
            Ok(BanPage { bans: flags.collect(), next_cursor: next })
        })
    }

    fn find_keys<'a>(&'a self, prefix: &'a str, cursor: ScanCursor) -> StoreFuture<'a, KeyPage> {
        let pattern = format!("*}}:{}*", without_glob_characters(prefix));
        Box::pin(async move { self.scan_keys(&pattern, |key| key.name().starts_with(prefix), cursor).await })
    }

    fn find_keys_containing<'a>(&'a self, text: &'a str, cursor: ScanCursor) -> StoreFuture<'a, KeyPage> {
        let pattern = format!("*{}*", without_glob_characters(text));
        let is_wanted = move |key: &Key| key.name().contains(text) && (key.is_ban() || key.is_counter());
        Box::pin(async move { self.scan_keys(&pattern, is_wanted, cursor).await })
    }

    fn read_ban<'a>(&'a self, key: &'a Key) -> StoreFuture<'a, RawCounterState> {
        Box::pin(async move {
            let value = self.get(key, background_store_call_deadline()).await?;
            value_encoding::decode_state_list(value.as_deref()).map_err(|_| StoreError::Malformed(key.name().into()))
        })
    }

    fn write_label<'a>(&'a self, record: &'a str, label: &'a [u8], lifetime: WaitTime) -> StoreFuture<'a, ()> {
        let (key, mut command) = (Key::for_label_of(record), redis::cmd("SET"));
        command.arg(self.deployment.keyspace.redis_name(&key)).arg(label);
        if let WaitTime::For(lifetime) = lifetime {
            command.arg("EX").arg(lifetime.as_secs() + 1);
        }
        let slot = self.deployment.cluster_slot(&key);
        Box::pin(async move { self.query(slot, &command, background_store_call_deadline()).await })
    }

    fn read_label<'a>(&'a self, record: &'a str) -> StoreFuture<'a, Option<Vec<u8>>> {
        Box::pin(async move { self.get(&Key::for_label_of(record), background_store_call_deadline()).await })
    }

    fn remove_ban_or_pass<'a>(&'a self, key: &'a Key) -> StoreFuture<'a, bool> {
        Box::pin(async move {
            let value = match self.get(key, background_store_call_deadline()).await {
                // A key of another Redis type cannot be read, but it can still be deleted.
                Err(StoreError::Refused(_)) => None,
                value => value?,
            };
            let until = value_encoding::decode_state_list(value.as_deref()).ok().and_then(|ban| ban.first().copied());
            let existed = self.query_key("DEL", key, &[], background_store_call_deadline()).await?;
            self.announce(InstanceEvent::Lifted { key: key.name().into(), until });
            if existed && key.has_hashed_value() {
                for note in [key.secret_id_key(), Key::for_label_of(key.name())] {
                    self.query_key::<()>("DEL", &note, &[], background_store_call_deadline()).await?;
                }
            }
            Ok(existed)
        })
    }

    fn ban_secret_id<'a>(&'a self, ban: &'a Key) -> StoreFuture<'a, Option<String>> {
        Box::pin(
            async move { self.query_key("GET", &ban.secret_id_key(), &[], background_store_call_deadline()).await },
        )
    }

    fn propagation_delay(&self) -> Duration {
        self.deployment.outage_cache.as_ref().map_or(Duration::ZERO, |cache| cache.event_propagation_delay())
    }

    fn read_document<'a>(&'a self, name: &'a str) -> StoreFuture<'a, Option<String>> {
        Box::pin(async move {
            self.query_key("GET", &Key::new_internal(name, 0), &[], background_store_call_deadline()).await
        })
    }

    fn replace_document<'a>(&'a self, name: &'a str, old: Option<&'a str>, new: &'a str) -> StoreFuture<'a, bool> {
        self.replace_expiring_document(name, old, new, Duration::MAX)
    }

    fn replace_expiring_document<'a>(
        &'a self,
        name: &'a str,
        old: Option<&'a str>,
        new: &'a str,
        lifetime: Duration,
    ) -> StoreFuture<'a, bool> {
        Box::pin(async move {
            let (key, value) = (Key::new_internal(name, 0), (new.into(), self.now() + lifetime));
            self.compare_and_set(&key, old.map(str::as_bytes), &value, None, background_store_call_deadline()).await
        })
    }
}
