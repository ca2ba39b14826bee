//! Scans and reads Redis's counters for usage reports, where no counter may be missed or repeated.
//!
//! `SCAN` alone promises less:
//!
//! - It repeats keys when Redis's hash table shrinks, because the bucket at the cursor then takes in buckets that were
//!   just visited. So only the latest keys can come again, and the cursor remembers those.
//! - Its cursor depends on a seed that each Redis process chooses. So the scan fails if another process answers.
//! - It misses keys that move to another node. So each shard is taken from one node, and the scan fails if that node no
//!   longer has all of the shard at the end.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use foldhash::HashSet;
use futures_util::future::try_join_all;
use xxhash_rust::xxh3::xxh3_64;

use super::{
    RedisStore,
    connection::{NodeConnection, RedisCallError},
    keyspace::probe_keys,
    topology::RedisNode,
    url::RedisDeploymentKind,
    value_encoding,
};
use crate::{
    limit::{Algorithm, RawCounterState, Time},
    store::{
        BACKGROUND_STORE_CALL_TIMEOUT, COUNTERS_PER_PAGE, CounterAddress, CounterPage, CounterScanCursor,
        CounterScanError, Key, StoreError, StoredCounter, background_store_call_deadline, stored_counters::ScannedSets,
    },
};

/// A decision may have to wait for one `SCAN`, so each visits few keys.
const KEYS_PER_SCAN: usize = 500;
/// A page ends after this long, however few counters it has.
const MAX_PAGE_TIME: Duration = Duration::from_millis(500);
/// A shrunken table has about one key in a bucket, or up to seven in Valkey. This covers many times that.
const REMEMBERED_KEYS: usize = 48;

impl RedisStore {
    pub(in crate::store) async fn scan_counters(
        &self,
        sets: &ScannedSets<'_>,
        cursor: CounterScanCursor,
    ) -> Result<CounterPage, CounterScanError> {
        let shard = Key::new_internal("", cursor.finished_shards.trailing_ones() as usize);
        let (cursor, deadline) = (&cursor, background_store_call_deadline() + BACKGROUND_STORE_CALL_TIMEOUT);
        let scan = self.router.call(self.deployment.cluster_slot(&shard), 0, deadline, |client, redirect| async move {
            let connection = client.connection(redirect).await?;
            self.scan_node(&client.node, connection, sets, cursor.clone(), deadline).await
        });
        let (addresses, cursor) = scan.await?.ok_or(CounterScanError::Interrupted)?;

        let found: Vec<_> = addresses.into_iter().filter_map(|address| Some((sets.find(&address)?, address))).collect();
        let reads: Vec<_> = found.iter().map(|((_, set), address)| (address, &set.algorithm)).collect();
        let counters = self.read_states(&reads).await?.into_iter().zip(found).filter(|(state, _)| !state.is_empty());
        let counters = counters.map(|(state, ((set_index, _), address))| StoredCounter { set_index, address, state });
        let has_more = cursor.finished_shards != u64::MAX;
        Ok(CounterPage { counters: counters.collect(), next_cursor: has_more.then_some(cursor) })
    }

    /// Finds the next counters on one node. Returns `None` if the scan cannot go on.
    async fn scan_node(
        &self,
        node: &RedisNode,
        mut connection: NodeConnection,
        sets: &ScannedSets<'_>,
        mut cursor: CounterScanCursor,
        deadline: Instant,
    ) -> Result<Option<(Vec<CounterAddress>, CounterScanCursor)>, RedisCallError> {
        let server_id = server_id(node, &mut connection, deadline).await?;
        if cursor.current_shards == 0 {
            (cursor.current_shards, cursor.server_id) = (self.shards_on(node) & !cursor.finished_shards, server_id);
        }
        if cursor.current_shards == 0 || cursor.server_id != server_id {
            return Ok(None);
        }

        // A `?` matches any character, and the sets then compare exactly.
        let pattern = format!("*}}:{}*", sets.common_prefix().replace(['*', '[', '\\'], "?"));
        let (started, mut addresses) = (Instant::now(), Vec::new());
        let mut seen: HashSet<_> = cursor.latest_keys.iter().copied().collect();
        loop {
            let mut scan = redis::cmd("SCAN");
            scan.arg(cursor.position).arg("MATCH").arg(&pattern).arg("COUNT").arg(KEYS_PER_SCAN);
            let names: Vec<Vec<u8>>;
            (cursor.position, names) = connection.query(&scan, deadline).await?;
            for name in names {
                let Some(key) = self.deployment.keyspace.parse_name(&name) else { continue };
                let (address, hash) = (CounterAddress { key, window_start: Key::window_start(&name) }, xxh3_64(&name));
                if has_shard(cursor.current_shards, &address.key) && sets.find(&address).is_some() && seen.insert(hash)
                {
                    cursor.latest_keys.push(hash);
                    addresses.push(address);
                }
            }
            if cursor.position == 0 || addresses.len() >= COUNTERS_PER_PAGE || started.elapsed() > MAX_PAGE_TIME {
                break;
            }
        }
        cursor.latest_keys.drain(..cursor.latest_keys.len().saturating_sub(REMEMBERED_KEYS));

        if cursor.position == 0 {
            if !self.has_whole_shards(&connection, cursor.current_shards, deadline).await? {
                return Ok(None);
            }
            cursor.finished_shards |= std::mem::take(&mut cursor.current_shards);
        }
        Ok(Some((addresses, cursor)))
    }

    /// Returns a bit for each shard that `node` serves.
    fn shards_on(&self, node: &RedisNode) -> u64 {
        let discovery = self.deployment.topology.discovered.borrow();
        let Some(Ok(slot_map)) = &*discovery else { return 0 };
        let served = probe_keys().filter(|key| slot_map.primary(self.deployment.cluster_slot(key)) == Some(node));
        served.map(|key| 1 << key.shard()).sum()
    }

    /// Returns whether none of `shards` has left the node, or is leaving. Redis would redirect a read of a missing key.
    async fn has_whole_shards(
        &self,
        connection: &NodeConnection,
        shards: u64,
        deadline: Instant,
    ) -> Result<bool, RedisCallError> {
        if self.deployment.config.url.kind != RedisDeploymentKind::Cluster {
            return Ok(true);
        }
        let probes = probe_keys().filter(|key| has_shard(shards, key)).map(|key| async move {
            let name = self.deployment.keyspace.redis_name(&key);
            connection.clone().query::<()>(redis::cmd("GET").arg(name), deadline).await
        });
        match try_join_all(probes).await {
            Err(error) if error.is_redirect() => Ok(false),
            result => result.map(|_| true),
        }
    }

    /// Returns each counter's state, with one `MGET` for each shard.
    pub(in crate::store) async fn read_states(
        &self,
        counters: &[(&CounterAddress, &Algorithm)],
    ) -> Result<Vec<RawCounterState>, StoreError> {
        let mut indices_by_shard = BTreeMap::<_, Vec<_>>::new();
        for (index, (address, _)) in counters.iter().enumerate() {
            indices_by_shard.entry(address.key.shard()).or_default().push(index);
        }
        let reads = indices_by_shard.into_values().map(|indices| async move {
            let mut read = redis::cmd("MGET");
            for &index in &indices {
                read.arg(self.deployment.keyspace.redis_name(&counters[index].0.stored_key()));
            }
            let slot = self.deployment.cluster_slot(&counters[indices[0]].0.key);
            let values: Vec<Option<Vec<u8>>> = self.query(slot, &read, background_store_call_deadline()).await?;
            Ok::<_, StoreError>(indices.into_iter().zip(values))
        });
        let mut states = vec![RawCounterState::new(); counters.len()];
        for (index, value) in try_join_all(reads).await?.into_iter().flatten() {
            let (address, algorithm) = counters[index];
            states[index] = value_encoding::decode_counter(algorithm, value.as_deref())
                .map_err(|_| StoreError::Malformed(address.stored_key().name().into()))?;
        }
        Ok(states)
    }

    /// Gives a counter the expiry that `expiry_of` returns for its state. The basic ACL has no `PEXPIREAT`, so the value
    /// is written again.
    pub(in crate::store) async fn set_expiry(
        &self,
        address: &CounterAddress,
        algorithm: &Algorithm,
        expiry_of: impl Fn(&[u64]) -> Option<Time> + Sync,
    ) -> Result<(), StoreError> {
        let rewrite = |value: Option<&[u8]>| {
            let state = value_encoding::decode_counter(algorithm, value)?;
            Ok(value.and_then(|value| Some((value.to_vec(), expiry_of(&state)?))))
        };
        self.update(&address.stored_key(), None, background_store_call_deadline(), rewrite).await
    }
}

fn has_shard(shards: u64, key: &Key) -> bool {
    shards >> key.shard() & 1 == 1
}

/// Identifies the Redis process by its `run_id`, or by its address if it hides that.
async fn server_id(
    node: &RedisNode,
    connection: &mut NodeConnection,
    deadline: Instant,
) -> Result<u64, RedisCallError> {
    let info = match connection.query::<String>(redis::cmd("INFO").arg("server"), deadline).await {
        Err(error) if error.is_refusal() => String::new(),
        info => info?,
    };
    let run_id = info.lines().find(|line| line.starts_with("run_id:"));
    Ok(xxh3_64(run_id.map_or_else(|| node.to_string(), String::from).as_bytes()))
}
