//! The operators' list is one hash, and bans are found with `SCAN`.

use futures_util::future::try_join_all;

use super::{RedisStore, clock::time_of, values};
use crate::{
    limit::Time,
    store::{BanPage, Call, Cursor, Key, Listed, StoreError, Upkeep, patience, upkeep::FULL_PAGE},
};

/// The field that no entry's id is.
const VERSION: &str = "version";
/// Each scan takes Redis about a millisecond.
const KEYS_IN_A_SCAN: usize = 1000;
const SCANS_IN_A_PAGE: usize = 100;

impl RedisStore {
    async fn scan_for_bans(&self, (node, mut cursor): Cursor) -> Result<(Vec<Key>, Option<Cursor>), StoreError> {
        let slots = self.router.slot_of_each_primary()?;
        let (Some(&slot), mut keys) = (slots.get(node), Vec::new()) else {
            return Ok((Vec::new(), None));
        };
        for _ in 0..SCANS_IN_A_PAGE {
            let mut scan = redis::cmd("SCAN");
            scan.arg(cursor).arg("MATCH").arg("*:ban*").arg("COUNT").arg(KEYS_IN_A_SCAN);
            let names: Vec<Vec<u8>>;
            (cursor, names) = self.query(slot, &scan, patience()).await?;
            keys.extend(names.iter().filter_map(|name| self.deployment.keyspace.read(name)).filter(Key::is_ban));
            if cursor == 0 {
                return Ok((keys, (node + 1 < slots.len()).then_some((node + 1, 0))));
            }
            if keys.len() >= FULL_PAGE {
                break;
            }
        }
        Ok((keys, Some((node, cursor))))
    }
}

fn list_key() -> Key {
    Key::own("orders", 0)
}

impl Upkeep for RedisStore {
    fn time(&self) -> Call<'_, Time> {
        let slot = self.deployment.slot(&list_key());
        Box::pin(async move { self.query(slot, &redis::cmd("TIME"), patience()).await.map(time_of) })
    }

    fn list_version(&self) -> Call<'_, Option<String>> {
        Box::pin(async move { self.on_key("HGET", &list_key(), &[VERSION], patience()).await })
    }

    fn list(&self) -> Call<'_, Vec<Listed>> {
        Box::pin(async move {
            let fields: Vec<Listed> = self.on_key("HGETALL", &list_key(), &[], patience()).await?;
            Ok(fields.into_iter().filter(|(id, _)| id != VERSION).collect())
        })
    }

    fn change_list<'a>(&'a self, add: Option<&'a Listed>, remove: &'a [String], version: &'a str) -> Call<'a, ()> {
        Box::pin(async move {
            // What is replaced goes only once its successor stands, and the version changes last.
            if let Some((id, text)) = add {
                self.on_key::<()>("HSET", &list_key(), &[id, text], patience()).await?;
            }
            if !remove.is_empty() {
                self.on_key::<()>(
                    "HDEL",
                    &list_key(),
                    &remove.iter().map(String::as_str).collect::<Vec<_>>(),
                    patience(),
                )
                .await?;
            }
            self.on_key("HSET", &list_key(), &[VERSION, version], patience()).await
        })
    }

    fn find_bans(&self, from: Cursor) -> Call<'_, BanPage> {
        Box::pin(async move {
            let (keys, next) = self.scan_for_bans(from).await?;
            let found: Vec<Option<Vec<u8>>> =
                try_join_all(keys.iter().map(|key| self.on_key("GET", key, &[], patience()))).await?;
            let marks = keys
                .into_iter()
                .zip(found)
                .filter_map(|(key, value)| Some((key, values::list_state(value.as_deref()).ok()?)));
            Ok(BanPage { marks: marks.collect(), next })
        })
    }

    fn remove_mark<'a>(&'a self, key: &'a Key) -> Call<'a, bool> {
        Box::pin(self.on_key("DEL", key, &[], patience()))
    }
}
