//! Holds an instance's copy of the amounts that operators have set for single keys, in 32 bytes each.

use std::{
    fmt,
    ops::Range,
    str::FromStr,
    sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
};

use parking_lot::RwLock;
use xxhash_rust::xxh3::xxh3_64;

use crate::{
    limit::Time,
    store::{Key, OverrideList},
};

const BUCKET_COUNT: usize = OverrideList::KeyAmounts.bucket_count();
const LIMIT_GROUP_COUNT: usize = 0x1000;
/// A full bucket grows by this many entries, because doubling would waste up to half of the memory.
const BUCKET_GROWTH: usize = 8;

/// Identifies a counter by 112 bits of its name's hash, and 16 bits of the hash of its limit's name. Ids are stored.
///
/// The first hash is cryptographic, because clients choose their keys and must not be able to match another's id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct KeyAmountId([u8; 16]);

impl KeyAmountId {
    pub fn of(key: &Key) -> Self {
        let mut id = [0; 16];
        id[..14].copy_from_slice(&blake3::hash(key.name().as_bytes()).as_bytes()[..14]);
        id[14..].copy_from_slice(&hash_limit_name(key.limit_name()));
        Self(id)
    }

    fn bucket(self) -> usize {
        (usize::from(u16::from_be_bytes([self.0[0], self.0[1]])) * BUCKET_COUNT) >> u16::BITS
    }

    /// Uses a byte that has no part in choosing the bucket.
    fn presence_bit(self) -> (usize, u64) {
        (usize::from(self.0[2] / 64), 1 << (self.0[2] % 64))
    }

    fn limit_group(self) -> usize {
        limit_group([self.0[14], self.0[15]])
    }
}

fn hash_limit_name(name: &str) -> [u8; 2] {
    let [.., high, low] = xxh3_64(name.as_bytes()).to_be_bytes();
    [high, low]
}

fn limit_group(hash: [u8; 2]) -> usize {
    usize::from(u16::from_be_bytes(hash)) % LIMIT_GROUP_COUNT
}

impl fmt::Display for KeyAmountId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl FromStr for KeyAmountId {
    type Err = hex::FromHexError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        hex::FromHex::from_hex(text).map(Self)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct KeyAmount {
    pub id: KeyAmountId,
    pub amount: u64,
    pub ends_at: Time,
}

#[derive(Debug, Default)]
struct Bucket {
    /// The entries are sorted by id.
    entries: Vec<KeyAmount>,
    earliest_end: Option<Time>,
    /// Has a bit for each value of one byte of the ids. Most keys have no entry, and this spares them the search.
    present_bytes: [u64; 4],
}

impl Bucket {
    fn search(&self, id: KeyAmountId) -> Result<usize, usize> {
        self.entries.binary_search_by_key(&id, |entry| entry.id)
    }

    fn find(&self, id: KeyAmountId) -> Option<&KeyAmount> {
        let (word, bit) = id.presence_bit();
        (self.present_bytes[word] & bit != 0).then(|| self.entries.get(self.search(id).ok()?))?
    }

    fn summarize_entries(&mut self) {
        self.earliest_end = self.entries.iter().map(|entry| entry.ends_at).min();
        self.present_bytes = [0; 4];
        for (word, bit) in self.entries.iter().map(|entry| entry.id.presence_bit()) {
            self.present_bytes[word] |= bit;
        }
    }

    fn ended(&self, now: Time) -> impl Iterator<Item = KeyAmountId> {
        let entries = if self.earliest_end.is_some_and(|end| end <= now) { &self.entries[..] } else { &[] };
        entries.iter().filter(move |entry| entry.ends_at <= now).map(|entry| entry.id)
    }
}

/// Maps counters to amounts. It has the store's buckets, and a change or a lookup locks only one of them.
#[derive(Debug)]
pub struct KeyAmounts {
    buckets: Box<[RwLock<Bucket>]>,
    /// Counts the entries by the hash of their limit, so that a limit with none needs no lookup.
    counts_by_limit_group: Box<[AtomicUsize]>,
    count: AtomicUsize,
    /// Entries that end at or before this time no longer apply. Planning a request reads no clock of its own.
    now_micros: AtomicU64,
}

impl Default for KeyAmounts {
    fn default() -> Self {
        Self {
            buckets: (0..BUCKET_COUNT).map(|_| RwLock::default()).collect(),
            counts_by_limit_group: (0..LIMIT_GROUP_COUNT).map(|_| AtomicUsize::new(0)).collect(),
            count: AtomicUsize::new(0),
            now_micros: AtomicU64::new(0),
        }
    }
}

impl KeyAmounts {
    /// Returns the amount of a counter of the limit with this counter prefix, under the current or the previous secret.
    pub fn amount_for(&self, counter_prefix: &str, key: &Key) -> Option<u64> {
        if self.count.load(Relaxed) == 0
            || self.counts_by_limit_group[limit_group(hash_limit_name(counter_prefix))].load(Relaxed) == 0
        {
            return None;
        }
        self.get(KeyAmountId::of(key)).or_else(|| self.get(KeyAmountId::of(key.under_previous_secret()?)))
    }

    pub fn get(&self, id: KeyAmountId) -> Option<u64> {
        let bucket = self.buckets[id.bucket()].read();
        let entry = bucket.find(id)?;
        (entry.ends_at > self.now()).then_some(entry.amount)
    }

    pub fn insert(&self, entry: KeyAmount) {
        let mut bucket = self.buckets[entry.id.bucket()].write();
        match bucket.search(entry.id) {
            Ok(index) => bucket.entries[index] = entry,
            Err(index) => {
                if bucket.entries.len() == bucket.entries.capacity() {
                    bucket.entries.reserve_exact(BUCKET_GROWTH);
                }
                bucket.entries.insert(index, entry);
                self.count_added(entry.id);
            }
        }
        bucket.summarize_entries();
    }

    pub fn remove(&self, id: KeyAmountId) {
        let mut bucket = self.buckets[id.bucket()].write();
        if let Ok(index) = bucket.search(id) {
            bucket.entries.remove(index);
            bucket.summarize_entries();
            self.count_removed(id);
        }
    }

    /// Makes `entries` the whole content of these buckets. An entry that stays is never missing meanwhile.
    pub fn replace_buckets(&self, numbers: Range<usize>, mut entries: Vec<KeyAmount>) {
        entries.sort_unstable_by_key(|entry| entry.id);
        let start_of = |number| entries.partition_point(|entry| entry.id.bucket() < number);
        for (number, bucket) in numbers.clone().zip(self.buckets.iter().skip(numbers.start)) {
            let mut new =
                Bucket { entries: entries[start_of(number)..start_of(number + 1)].into(), ..Bucket::default() };
            new.summarize_entries();
            new.entries.iter().for_each(|entry| self.count_added(entry.id));
            let old = std::mem::replace(&mut *bucket.write(), new);
            old.entries.iter().for_each(|entry| self.count_removed(entry.id));
        }
    }

    pub fn set_time(&self, now: Time) {
        self.now_micros.store(now.0, Relaxed);
    }

    /// Returns the entries that have ended, but have not been removed.
    pub fn ended(&self) -> impl Iterator<Item = KeyAmountId> {
        let (buckets, now) = (if self.count.load(Relaxed) == 0 { &[] } else { &self.buckets[..] }, self.now());
        buckets.iter().flat_map(move |bucket| bucket.read().ended(now).collect::<Vec<_>>())
    }

    pub fn count_in_force(&self) -> usize {
        self.count.load(Relaxed).saturating_sub(self.ended().count())
    }

    fn now(&self) -> Time {
        Time(self.now_micros.load(Relaxed))
    }

    fn count_added(&self, id: KeyAmountId) {
        self.counts_by_limit_group[id.limit_group()].fetch_add(1, Relaxed);
        self.count.fetch_add(1, Relaxed);
    }

    fn count_removed(&self, id: KeyAmountId) {
        self.counts_by_limit_group[id.limit_group()].fetch_sub(1, Relaxed);
        self.count.fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    const LIMITS: [&str; 2] = ["api:quota:fixed.1mo", "api:quota:rate"];

    fn key(limit: &str, customer: usize) -> Key {
        Key::with_values(limit, &format!("customer={customer}"))
    }

    #[test]
    fn an_id_keeps_its_stored_form_and_names_its_bucket() {
        let id = KeyAmountId::of(&Key::with_values("reports:quota:fixed.1mo", "customer=acme"));
        assert_eq!(id.to_string(), "7fefae40c76ab8523fc85bea2abf901d");
        assert_eq!((id.to_string().parse(), format!("{:03x}", id.bucket())), (Ok(id), id.to_string()[..3].into()));
    }

    #[test]
    fn the_table_agrees_with_a_plain_map() {
        let (table, mut model, mut random) = (KeyAmounts::default(), BTreeMap::new(), fastrand::Rng::with_seed(1));
        for step in 0..20_000 {
            let (limit, now) = (LIMITS[random.usize(..2)], Time(step));
            let key = key(limit, random.usize(..3000));
            let entry = KeyAmount { id: KeyAmountId::of(&key), amount: step, ends_at: Time(step + random.u64(..9000)) };
            table.set_time(now);
            let in_force = model.get(&entry.id).filter(|entry: &&KeyAmount| entry.ends_at > now);
            assert_eq!(table.amount_for(limit, &key), in_force.map(|entry| entry.amount));
            match random.u8(..100) {
                0 => {
                    let buckets = entry.id.bucket().saturating_sub(20)..entry.id.bucket() + 1;
                    model.retain(|id: &KeyAmountId, _| !buckets.contains(&id.bucket()));
                    model.insert(entry.id, entry);
                    table.replace_buckets(buckets, vec![entry]);
                    let ended = model.values().filter(|entry| entry.ends_at <= now).map(|entry| entry.id);
                    assert!(table.ended().eq(ended.clone()));
                    assert_eq!(table.count_in_force(), model.len() - ended.count());
                }
                1..25 => _ = (model.remove(&entry.id), table.remove(entry.id)),
                _ => _ = (model.insert(entry.id, entry), table.insert(entry)),
            }
        }
    }

    #[test]
    fn an_entry_takes_about_32_bytes() {
        let table = KeyAmounts::default();
        for number in 0..200_000_u32 {
            let id = KeyAmountId(xxhash_rust::xxh3::xxh3_128(&number.to_be_bytes()).to_be_bytes());
            table.insert(KeyAmount { id, amount: 1, ends_at: Time::NEVER });
        }
        let slots: usize = table.buckets.iter().map(|bucket| bucket.read().entries.capacity()).sum();
        assert!(slots * size_of::<KeyAmount>() < 200_000 * 36, "{slots}");
    }
}
