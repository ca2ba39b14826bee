//! Remembers what was admitted without Redis under limits that have `retain`, because people bill on it.
//!
//! A local counter ends with its window. If it has not been written back by then, its unsent count is sent from here.

use std::collections::BTreeMap;

use super::local_counter::ExpiringCharges;
use crate::{
    limit::{Counter, Time},
    store::{Charge, Key, expiring_map::ExpiringMap, report_live_key_eviction},
};

/// Holds a copy of one window's unsent count.
struct UnsentWindow {
    charge: Charge,
    ends_at: Time,
    kept_until: Time,
}

pub struct UnsentRetainedUsage {
    windows: ExpiringMap<UnsentWindow>,
    next_to_send: usize,
}

impl UnsentRetainedUsage {
    pub fn new(max_windows: usize) -> Self {
        Self { windows: ExpiringMap::new(max_windows, report_live_key_eviction), next_to_send: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.windows.is_empty()
    }

    /// Keeps the charge that would write back a local counter's unsent count.
    pub fn set(&mut self, charge: Charge, unsent: &Counter) {
        let (name, now, ends_at) = (name_of(&charge.key, unsent), unsent.now(), unsent.window().end);
        let kept_until = ends_at + charge.algorithm.retention();
        if charge.cost == 0 {
            self.windows.take(&name, now);
        } else {
            self.windows.insert(&name, UnsentWindow { charge, ends_at, kept_until }, kept_until, true, now);
        }
    }

    /// Drops the copy of a count that is being written back.
    pub fn remove(&mut self, key: &Key, unsent: &Counter) {
        if !self.is_empty() {
            self.windows.take(&name_of(key, unsent), unsent.now());
        }
    }

    /// Takes the ended windows among the next `max_visited`, each with the time until which it may be sent. They are
    /// grouped by `group_of` and by their end, so that no group has a key twice.
    pub fn take_ended(
        &mut self,
        max_visited: usize,
        group_of: impl Fn(&Key) -> usize,
        now: Time,
    ) -> BTreeMap<(usize, Time), Vec<ExpiringCharges>> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        self.windows.retain_next_page(&mut self.next_to_send, max_visited, now, |window| {
            let UnsentWindow { ref charge, ends_at, kept_until } = *window;
            if ends_at <= now {
                groups.entry((group_of(&charge.key), ends_at)).or_default().push((vec![charge.clone()], kept_until));
            }
            now < ends_at
        });
        groups
    }
}

fn name_of(key: &Key, counter: &Counter) -> Vec<u8> {
    [key.name().as_bytes(), &counter.window().end.0.to_be_bytes()].concat()
}
