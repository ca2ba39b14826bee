//! Keeps balances and the markers of their credits. They stand for money, so the store refuses new ones rather than
//! evict any.

use super::MemoryShard;
use crate::{
    limit::{Counter, Kind, RawCounterState, Time},
    log_throttle::LogThrottle,
    store::{Charge, OnStoreError},
};

impl MemoryShard {
    /// Returns whether the charge would create a balance for which there is no room.
    pub(super) fn lacks_room_for(&mut self, charge: &Charge, counter: &Counter) -> bool {
        static LOG: LogThrottle = LogThrottle::every_ten_seconds();
        let lacks_room = charge.algorithm.kind() == Kind::Balance
            && self.pinned_counters.lasting_count() >= self.max_balances
            && counter.changed_state().is_some()
            && self.pinned_counters.get_mut(charge.key.name().as_bytes(), counter.now()).is_none();
        if lacks_room {
            metrics::counter!("tidegate_store_errors_total", "cause" => "refused").increment(1);
            if let Some(suppressed) = LOG.should_log() {
                tracing::error!(suppressed, "the memory store has no room for another balance; raise --max-keys");
            }
        }
        lacks_room
    }

    /// An empty state is a balance that has been reset.
    pub(super) fn store_balance(&mut self, name: &[u8], state: RawCounterState, now: Time) {
        if state.is_empty() {
            self.pinned_counters.take(name, now);
        } else {
            self.pinned_counters.insert_lasting(name, state, now);
        }
    }
}

impl Charge {
    /// Returns whether the request may pass although the store cannot count this charge.
    pub(super) fn may_go_uncounted(&self) -> bool {
        !self.enforced || matches!(self.on_store_error, OnStoreError::Allow | OnStoreError::Local)
    }
}
