//! The operators' list and the bans of one process.

use super::MemoryStore;
use crate::{
    limit::Time,
    store::{BanPage, Call, Cursor, Key, Listed, Upkeep, ready, upkeep::FULL_PAGE},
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

    fn remove_mark<'a>(&'a self, key: &'a Key) -> Call<'a, bool> {
        ready(self.shards[self.home(key)].lock().marks.take(key.name().as_bytes(), self.clock.now()).is_some())
    }
}
