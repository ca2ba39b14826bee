//! Keeps a value for each of the busiest clients, in bounded memory.

use std::cmp::Reverse;

use foldhash::HashMap;

/// A client's recent use is that of the current period of this many seconds, and of the period before.
const PERIOD_SECONDS: u64 = 10;

/// A full table forgets half of its clients. It keeps a quarter for their totals and a quarter for their recent use, so
/// neither a flood of new clients nor a crowd of old ones hides a busy client. A forgotten client starts from nothing.
pub struct ClientTable<T> {
    entries: HashMap<u64, (RecentUses, T)>,
}

impl<T> Default for ClientTable<T> {
    fn default() -> Self {
        Self { entries: HashMap::default() }
    }
}

#[derive(Clone, Copy, Default)]
struct RecentUses {
    period: u64,
    current: u64,
    previous: u64,
}

impl RecentUses {
    fn at(self, now: u64) -> Self {
        let period = now / PERIOD_SECONDS;
        match period.checked_sub(self.period) {
            Some(0) => self,
            Some(1) => Self { period, current: 0, previous: self.current },
            _ => Self { period, ..Self::default() },
        }
    }
}

impl<T> ClientTable<T> {
    pub fn contains(&self, client: u64) -> bool {
        self.entries.contains_key(&client)
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.entries.values().map(|(_, value)| value)
    }

    /// Counts one use by the client, and returns its value. `create` is called only if the client is new.
    pub fn touch(
        &mut self,
        client: u64,
        now: u64,
        capacity: usize,
        total: impl Fn(&T) -> u64,
        create: impl FnOnce() -> T,
    ) -> &mut T {
        if self.entries.len() >= capacity && !self.contains(client) {
            let mut entries: Vec<_> = self.entries.drain().collect();
            entries.sort_by_cached_key(|(_, (_, value))| Reverse(total(value)));
            entries[capacity / 4..].sort_by_key(|(_, (uses, _))| Reverse(uses.at(now).current + uses.at(now).previous));
            self.entries.extend(entries.into_iter().take(capacity / 2));
        }
        let (uses, value) = self.entries.entry(client).or_insert_with(|| (RecentUses::default(), create()));
        *uses = uses.at(now);
        uses.current += 1;
        value
    }
}
