//! Logs when a Redis node goes down or comes up, and keeps the `tidegate_store_up` metric current.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use crate::store::StoreError;

/// Maps each node's address to the number of this process's connections to it that are down.
static DOWN_CONNECTIONS_BY_NODE: Mutex<BTreeMap<String, usize>> = Mutex::new(BTreeMap::new());

/// Returns what the metric shows, or `true` if this process uses no Redis.
pub fn is_every_redis_node_up() -> bool {
    DOWN_CONNECTIONS_BY_NODE.lock().values().all(|&down_count| down_count == 0)
}

/// Tracks the health of one connection to a node. The node is logged as down when its first connection fails, and as up
/// when its last failed connection recovers.
pub struct RedisNodeHealth {
    address: String,
    is_up: Option<bool>,
}

impl RedisNodeHealth {
    pub fn new(address: String) -> Self {
        Self { address, is_up: None }
    }

    /// Records the result of the latest call on this connection: its error, or `None` for a success.
    pub fn record(&mut self, error: Option<&StoreError>) {
        if self.is_up == Some(error.is_none()) {
            return;
        }
        let has_changed = self.set_state(Some(error.is_none()));
        let address = &self.address;
        match error {
            _ if !has_changed => {}
            Some(error) => tracing::warn!(%address, %error, "Redis is down; limits follow `on_store_error`"),
            None => tracing::info!(%address, "Redis is up; limits are shared"),
        }
    }

    /// Sets this connection's state, and returns `true` if the node as a whole is new or has changed state.
    fn set_state(&mut self, is_up: Option<bool>) -> bool {
        let mut nodes = DOWN_CONNECTIONS_BY_NODE.lock();
        let down_before = nodes.get(&self.address).copied();
        let down_count =
            down_before.unwrap_or(0) + usize::from(is_up == Some(false)) - usize::from(self.is_up == Some(false));
        nodes.insert(self.address.clone(), down_count);
        self.is_up = is_up;
        metrics::gauge!("tidegate_store_up").set(u8::from(nodes.values().all(|&down_count| down_count == 0)));
        down_before.is_none_or(|down_before| (down_before == 0) != (down_count == 0))
    }
}

/// Stops counting the connection, so that a node that no longer serves any keys is not reported as down.
impl Drop for RedisNodeHealth {
    fn drop(&mut self) {
        self.set_state(None);
    }
}
