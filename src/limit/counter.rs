//! What all algorithms share: a counter has a capacity, some of it used, and use falls with time.

use std::{num::NonZeroU32, time::Duration};

use smallvec::SmallVec;

use super::{
    Calendar, MAX_COUNT, Time, Window,
    concurrent::{Concurrent, Slots},
    distinct::Distinct,
    fixed::Fixed,
    rate::Rate,
    sliding::Sliding,
};

/// A limit's kind and numbers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Algorithm {
    Fixed { limit: u64, calendar: Calendar },
    Sliding { limit: u64, period: Duration },
    Rate { limit: u64, period: Duration, burst: u64, delay_beyond: Option<u64> },
    Distinct { limit: u64, period: Duration },
    Concurrent(Slots),
}

impl Algorithm {
    /// The most that fits at once.
    pub fn capacity(&self) -> u64 {
        match *self {
            Self::Fixed { limit, .. } | Self::Sliding { limit, .. } | Self::Distinct { limit, .. } => limit,
            Self::Rate { limit, burst, .. } => Rate::capacity(limit, burst),
            Self::Concurrent(slots) => slots.capacity(),
        }
    }

    /// Whether it makes some of the requests that it admits wait.
    pub fn delays(&self) -> bool {
        match *self {
            Self::Rate { burst, delay_beyond, .. } => delay_beyond.is_some_and(|undelayed| undelayed < burst),
            Self::Concurrent(slots) => slots.burst > 0 && !slots.delay.is_zero(),
            Self::Fixed { .. } | Self::Sliding { .. } | Self::Distinct { .. } => false,
        }
    }

    /// How one instance counts its own charges. Each has only its share of a rate's draining. And where
    /// there are others, it may never hear that a request has ended, so it keeps a slot only briefly.
    pub fn for_one_of(&self, instances: NonZeroU32) -> Self {
        let mut own = self.clone();
        match &mut own {
            Self::Rate { period, .. } => *period = period.saturating_mul(instances.get()),
            Self::Concurrent(slots) if instances.get() > 1 => slots.expire_after = Duration::from_secs(1),
            _ => {}
        }
        own
    }

    pub fn has_slots(&self) -> bool {
        matches!(self, Self::Concurrent(_))
    }

    /// The window at `now`, for an algorithm that keeps a separate count in each.
    pub fn window(&self, now: Time) -> Option<Window> {
        match self {
            Self::Fixed { calendar, .. } => Some(calendar.window(now)),
            Self::Sliding { .. } | Self::Rate { .. } | Self::Distinct { .. } | Self::Concurrent(_) => None,
        }
    }
}

/// What a store keeps of a counter. It is empty for a new one; each algorithm gives the layout.
pub type State = SmallVec<[u64; 3]>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub state: State,
    /// From then on the state means the same as an empty one.
    pub expires: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a stored value is not a counter of its kind")]
pub struct Malformed;

/// How long until a cost fits, if nothing else is charged meanwhile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Wait {
    For(Duration),
    /// The cost is larger than the capacity, or the ban has no end.
    Never,
}

impl Wait {
    pub const NONE: Self = Self::For(Duration::ZERO);
}

/// One algorithm's state, brought up to the present.
pub(super) trait Meter {
    /// May exceed the capacity, where refused attempts count or the limit was lowered.
    fn used(&self) -> u64;
    /// How much a cost would add to the use.
    fn needs(&self, cost: u64) -> u64 {
        cost
    }
    /// When a cost will fit, if ever.
    fn room_at(&self, cost: u64, capacity: u64) -> Option<Time> {
        capacity.checked_sub(cost).map(|level| self.falls_to(level))
    }
    /// How long a request must wait before it goes on. The cost is above zero and within the capacity.
    fn delay(&self, _cost: u64) -> Duration {
        Duration::ZERO
    }
    /// When such a cost's delay will be at most `longest`, if ever.
    fn delay_falls_to(&self, _cost: u64, _longest: Duration) -> Option<Time> {
        Some(Time(0))
    }
    /// Adds a cost above zero, whether or not it fits.
    fn charge(&mut self, cost: u64);
    /// Takes off at most what is used.
    fn give_back(&mut self, amount: u64);
    /// Undoes a charge from the time `charged` where it still counts, and tells whether it did.
    fn refund(&mut self, cost: u64, charged: Time) -> bool;
    /// When the use will have fallen to `level`.
    fn falls_to(&self, level: u64) -> Time;
    fn state(&self) -> State;
}

#[derive(Debug)]
enum Kind {
    Fixed(Fixed),
    Sliding(Sliding),
    Rate(Rate),
    Distinct(Distinct),
    Concurrent(Concurrent),
}

/// A stored counter, opened at one moment.
#[derive(Debug)]
pub struct Counter {
    kind: Kind,
    capacity: u64,
    now: Time,
    changed: bool,
}

impl Counter {
    pub fn open(algorithm: &Algorithm, state: &[u64], now: Time) -> Result<Self, Malformed> {
        let kind = match *algorithm {
            Algorithm::Fixed { ref calendar, .. } => Kind::Fixed(Fixed::open(calendar.window(now), state)?),
            Algorithm::Sliding { limit, period } => Kind::Sliding(Sliding::open(limit, period, state, now)?),
            Algorithm::Rate { limit, period, burst, delay_beyond } => {
                Kind::Rate(Rate::open(limit, period, burst, delay_beyond, state, now)?)
            }
            Algorithm::Concurrent(slots) => Kind::Concurrent(Concurrent::open(slots, state, now)?),
            Algorithm::Distinct { limit, period } => Kind::Distinct(Distinct::open(limit, period, state, now)?),
        };
        Ok(Self { kind, capacity: algorithm.capacity(), now, changed: false })
    }

    pub fn now(&self) -> Time {
        self.now
    }

    pub fn used(&self) -> u64 {
        self.meter().used()
    }

    /// How much a cost would add to the use.
    pub fn needs(&self, cost: u64) -> u64 {
        self.meter().needs(cost)
    }

    pub fn fits(&self, cost: u64) -> bool {
        self.used().saturating_add(self.needs(cost)) <= self.capacity
    }

    pub fn remaining(&self) -> u64 {
        self.capacity.saturating_sub(self.used())
    }

    pub fn wait(&self, cost: u64) -> Wait {
        if self.fits(cost) {
            return Wait::NONE;
        }
        self.meter().room_at(cost, self.capacity).map_or(Wait::Never, |time| Wait::For(time.since(self.now)))
    }

    /// How long a request of this cost must wait before it goes on, if it is charged now.
    pub fn delay(&self, cost: u64) -> Duration {
        if (1..=self.capacity).contains(&cost) { self.meter().delay(cost) } else { Duration::ZERO }
    }

    /// How long until [`Self::delay`] is at most `longest`.
    pub fn wait_for_delay(&self, cost: u64, longest: Duration) -> Wait {
        if self.delay(cost) <= longest {
            return Wait::NONE;
        }
        self.meter().delay_falls_to(cost, longest).map_or(Wait::Never, |time| Wait::For(time.since(self.now)))
    }

    /// How long until the cost fits, with a delay of at most `max_delay`.
    pub fn wait_within(&self, cost: u64, max_delay: Option<Duration>) -> Wait {
        let wait = self.wait(cost);
        max_delay.map_or(wait, |longest| wait.max(self.wait_for_delay(cost, longest)))
    }

    /// How long until [`Self::remaining`] next grows.
    pub fn reset(&self) -> Duration {
        let level = self.meter().used().min(self.capacity).saturating_sub(1);
        self.meter().falls_to(level).since(self.now)
    }

    /// Returns the cost, which is what a refund must undo.
    pub fn charge(&mut self, cost: u64) -> u64 {
        if cost > 0 {
            self.meter_mut().charge(cost);
            self.changed = true;
        }
        cost
    }

    /// Counts a cost whether or not it fits. A cost of 0 has a counter in use stored again, which
    /// sets its expiry by the present limit.
    pub fn add(&mut self, cost: u64) -> u64 {
        self.changed |= self.used() > 0;
        self.charge(cost)
    }

    /// Adds what `other` has counted, `times` over. A counter of another kind adds nothing.
    pub fn merge(&mut self, other: &Self, times: u64) {
        match (&mut self.kind, &other.kind) {
            _ if other.used() == 0 => {}
            (Kind::Fixed(meter), Kind::Fixed(other)) => meter.charge(other.used().saturating_mul(times).min(MAX_COUNT)),
            (Kind::Sliding(meter), Kind::Sliding(other)) => meter.merge(other, times),
            (Kind::Rate(meter), Kind::Rate(other)) => meter.merge(other, times),
            (Kind::Distinct(meter), Kind::Distinct(other)) => meter.merge(other, times),
            (Kind::Concurrent(meter), Kind::Concurrent(other)) => meter.merge(other, times),
            _ => {}
        }
        self.changed |= other.used() > 0;
    }

    /// The costs that would bring an empty counter to this one's use.
    pub fn costs(&self) -> Vec<u64> {
        match &self.kind {
            Kind::Distinct(meter) => meter.values().collect(),
            _ => Some(self.used()).filter(|&used| used > 0).into_iter().collect(),
        }
    }

    /// The state of an empty counter whose charges come after this one's. A rate drains them in order.
    pub fn empty_successor(&self) -> State {
        if let Kind::Rate(meter) = &self.kind { meter.empty_successor() } else { State::new() }
    }

    /// For a `distinct` counter: the value `old` is known as `new` from now on.
    pub fn rename_value(&mut self, old: u64, new: u64) {
        if let Kind::Distinct(meter) = &mut self.kind {
            self.changed |= meter.rename(old, new);
        }
    }

    pub fn give_back(&mut self, amount: u64) {
        let amount = amount.min(self.used());
        if amount > 0 {
            self.meter_mut().give_back(amount);
            self.changed = true;
        }
    }

    pub fn refund(&mut self, cost: u64, charged: Time) {
        self.changed |= cost > 0 && self.used() > 0 && self.meter_mut().refund(cost, charged);
    }

    pub fn clear(&mut self) {
        self.give_back(u64::MAX);
    }

    /// What to store, if anything changed.
    pub fn record(&self) -> Option<Record> {
        self.changed.then(|| self.snapshot())
    }

    pub fn snapshot(&self) -> Record {
        Record { state: self.meter().state(), expires: self.meter().falls_to(0) }
    }

    fn meter(&self) -> &dyn Meter {
        match &self.kind {
            Kind::Fixed(meter) => meter,
            Kind::Sliding(meter) => meter,
            Kind::Rate(meter) => meter,
            Kind::Distinct(meter) => meter,
            Kind::Concurrent(meter) => meter,
        }
    }

    fn meter_mut(&mut self) -> &mut dyn Meter {
        match &mut self.kind {
            Kind::Fixed(meter) => meter,
            Kind::Sliding(meter) => meter,
            Kind::Rate(meter) => meter,
            Kind::Distinct(meter) => meter,
            Kind::Concurrent(meter) => meter,
        }
    }
}
