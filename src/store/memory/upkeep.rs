//! The operators' list and the bans of one process.

use super::MemoryStore;
use crate::{
    limit::Time,
    store::{BanPage, Call, Cursor, Key, KeyPage, Listed, Upkeep, ready, upkeep::FULL_PAGE},
};

impl Upkeep for MemoryStore {
    fn time(&self) -> Call<'_, Time> {
        ready(self.clock.now())
    }

    fn list_version(&self) -> Call<'_, Option<String>> {
        ready(self.list.lock().1.clone())
    }

    fn list(&self) -> Call<'_, Vec<Listed>> {
        ready(self.list.lock().0.clone())
    }

    fn change_list<'a>(&'a self, add: Option<&'a Listed>, remove: &'a [String], version: &'a str) -> Call<'a, ()> {
        let (entries, known_version) = &mut *self.list.lock();
        entries.retain(|(id, _)| !remove.contains(id));
        entries.extend(add.cloned());
        *known_version = Some(version.into());
        ready(())
    }

    fn find_bans(&self, (first, _): Cursor) -> Call<'_, BanPage> {
        let mut page = BanPage { marks: Vec::new(), next: None };
        for (index, shard) in self.shards.iter().enumerate().skip(first) {
            if page.marks.len() >= FULL_PAGE {
                page.next = Some((index, 0));
                break;
            }
            let shard = shard.lock();
            let marks = shard
                .marks
                .entries()
                .map(|(name, state)| (Key::stored(String::from_utf8_lossy(name).into(), 0), state.clone()));
            page.marks.extend(marks.filter(|(key, _)| key.is_ban()));
        }
        ready(page)
    }

    fn find_keys<'a>(&'a self, prefix: &'a str, (index, _): Cursor) -> Call<'a, KeyPage> {
        let key = |name: &[u8]| {
            let name_alone = String::from_utf8_lossy(name).split('@').next().unwrap_or_default().into();
            (Key::stored(name_alone, 0), Key::window_start(name))
        };
        let keys = self.shards.get(index).map(|shard| {
            let shard = shard.lock();
            let names = shard.counters.entries().chain(shard.vital.entries()).map(|(name, _)| name);
            names.filter(|name| name.starts_with(prefix.as_bytes())).map(key).collect()
        });
        ready(KeyPage {
            keys: keys.unwrap_or_default(),
            next: (index + 1 < self.shards.len()).then_some((index + 1, 0)),
        })
    }

    fn document<'a>(&'a self, name: &'a str) -> Call<'a, Option<String>> {
        ready(self.documents.lock().get(name).cloned())
    }

    fn replace_document<'a>(&'a self, name: &'a str, old: Option<&'a str>, new: &'a str) -> Call<'a, bool> {
        let mut documents = self.documents.lock();
        let is_unchanged = documents.get(name).map(String::as_str) == old;
        documents.extend(is_unchanged.then(|| (name.into(), new.into())));
        ready(is_unchanged)
    }

    fn remove_mark<'a>(&'a self, key: &'a Key) -> Call<'a, bool> {
        ready(self.shards[self.home(key)].lock().marks.take(key.name().as_bytes(), self.clock.now()).is_some())
    }
}
