//! Tells operators when a node goes down or comes up.

use parking_lot::Mutex;

use crate::store::StoreError;

/// How many of this process's ways to a node are down.
static DOWN: Mutex<usize> = Mutex::new(0);

pub struct Health {
    address: String,
    is_up: Option<bool>,
}

impl Health {
    pub fn new(address: String) -> Self {
        Self { address, is_up: None }
    }

    pub fn note(&mut self, error: Option<&StoreError>) {
        if self.is_up == Some(error.is_none()) {
            return;
        }
        self.set(Some(error.is_none()));
        let address = &self.address;
        if let Some(error) = error {
            tracing::warn!(%address, %error, "Redis is down; limits follow `on_store_error`");
        } else {
            tracing::info!(%address, "Redis is up; limits are shared");
        }
    }

    fn set(&mut self, is_up: Option<bool>) {
        let mut down = DOWN.lock();
        *down = *down + usize::from(is_up == Some(false)) - usize::from(self.is_up == Some(false));
        self.is_up = is_up;
        metrics::gauge!("tidegate_store_up").set(u8::from(*down == 0));
    }
}

/// A node that serves no keys any more is not missed.
impl Drop for Health {
    fn drop(&mut self) {
        self.set(None);
    }
}
