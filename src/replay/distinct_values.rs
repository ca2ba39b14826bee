//! Counts the different values that one key used in the last period. The engine's own counter cannot measure a peak,
//! because it remembers only enough values to show that its limit was exceeded.

use std::{collections::BTreeSet, time::Duration};

use foldhash::HashMap;
use tidegate_engine::limit::Time;

/// The count is exact up to this many values, which take about 7 MB. Above, it is an estimate within about 1%.
pub const MAX_REMEMBERED_VALUES: usize = 65_536;

#[derive(Default)]
pub struct RecentDistinctValues {
    uses_by_fingerprint: HashMap<u64, ValueUses>,
    fingerprints_by_latest_use: BTreeSet<(Time, u64)>,
    /// Only fingerprints that end in this many zero bits are remembered. They are a fair sample of the values.
    sampling_bits: u32,
}

struct ValueUses {
    latest: Time,
    unrefunded: u64,
}

impl RecentDistinctValues {
    /// Counts a use of a value, and forgets the values whose latest use was `period` ago or more.
    pub fn charge(&mut self, fingerprint: u64, now: Time, period: Duration) {
        while let Some(&(latest, oldest)) = self.fingerprints_by_latest_use.first()
            && latest + period <= now
        {
            self.forget(latest, oldest);
        }
        if fingerprint.trailing_zeros() < self.sampling_bits {
            return;
        }
        let uses = self.uses_by_fingerprint.entry(fingerprint).or_insert(ValueUses { latest: now, unrefunded: 0 });
        self.fingerprints_by_latest_use.remove(&(uses.latest, fingerprint));
        self.fingerprints_by_latest_use.insert((now, fingerprint));
        *uses = ValueUses { latest: now, unrefunded: uses.unrefunded + 1 };

        if self.uses_by_fingerprint.len() > MAX_REMEMBERED_VALUES {
            self.sampling_bits += 1;
            let is_sampled = |fingerprint: &u64| fingerprint.trailing_zeros() >= self.sampling_bits;
            self.uses_by_fingerprint.retain(|fingerprint, _| is_sampled(fingerprint));
            self.fingerprints_by_latest_use.retain(|(_, fingerprint)| is_sampled(fingerprint));
        }
    }

    /// Undoes one use of a value. The value stops counting when all of its uses have been undone.
    pub fn refund(&mut self, fingerprint: u64) {
        match self.uses_by_fingerprint.get_mut(&fingerprint) {
            Some(&mut ValueUses { latest, unrefunded: 1 }) => self.forget(latest, fingerprint),
            Some(uses) => uses.unrefunded -= 1,
            None => {}
        }
    }

    pub fn count(&self) -> u64 {
        (self.uses_by_fingerprint.len() as u64) << self.sampling_bits
    }

    pub fn is_estimate(&self) -> bool {
        self.sampling_bits > 0
    }

    fn forget(&mut self, latest_use: Time, fingerprint: u64) {
        self.uses_by_fingerprint.remove(&fingerprint);
        self.fingerprints_by_latest_use.remove(&(latest_use, fingerprint));
    }
}

#[cfg(test)]
mod tests {
    use tidegate_engine::limit::{Algorithm, Counter, DistinctLimit};

    use super::*;

    const PERIOD: Duration = Duration::from_secs(1);

    #[test]
    fn small_counts_equal_the_engines() {
        let algorithm = Algorithm::from(DistinctLimit { amount: 1000, period: PERIOD });
        let (mut values, mut random) = (RecentDistinctValues::default(), fastrand::Rng::with_seed(1));
        let mut counter = Counter::from_state(&algorithm, &[], Time(0)).unwrap();
        for _ in 0..5000 {
            let (now, fingerprint) = (Time(counter.now().0 + random.u64(0..3) * 10_000), random.u64(1..100));
            counter = Counter::from_state(&algorithm, &counter.snapshot().state, now).unwrap();
            counter.charge(fingerprint);
            values.charge(fingerprint, now, PERIOD);
            if random.bool() {
                counter.refund(fingerprint, now);
                values.refund(fingerprint);
            }
            assert_eq!(values.count(), counter.used());
        }
    }

    #[test]
    fn a_large_count_is_estimated_in_bounded_memory() {
        let (mut values, mut random) = (RecentDistinctValues::default(), fastrand::Rng::with_seed(1));
        (0..65_536).for_each(|_| values.charge(random.u64(1..1 << 48), Time(0), PERIOD));
        assert_eq!((values.count(), values.is_estimate()), (65_536, false));
        (65_536..300_000).for_each(|_| values.charge(random.u64(1..1 << 48), Time(0), PERIOD));
        assert!(values.is_estimate() && (297_000..303_000).contains(&values.count()), "{}", values.count());
        assert!(values.fingerprints_by_latest_use.len() <= MAX_REMEMBERED_VALUES);
    }
}
