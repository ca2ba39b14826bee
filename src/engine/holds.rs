//! Delays a request by holding its answer back. A held request is a timer, and no thread.

use std::time::{Duration, Instant};

use tokio::sync::{Semaphore, SemaphorePermit};

use super::{Decision, Observer};
use crate::{
    request::Request,
    store::{Mode, Plan},
};

/// The bounds on held requests, which all workers share.
pub struct Holds {
    longest: Duration,
    most: u32,
    places: Semaphore,
}

/// The right to be held.
pub struct Place<'h> {
    _permit: SemaphorePermit<'h>,
}

impl Holds {
    pub fn new(longest: Duration, most: u32) -> Self {
        Self { longest, most, places: Semaphore::new(most as usize) }
    }

    /// Has the store refuse a delay that could not be served: one that outlasts the caller's
    /// patience, which would make its proxy fail open, or any when there is no place.
    pub(super) fn reserve(&self, plan: &mut Plan, request: &Request<'_>, observer: &dyn Observer) -> Option<Place<'_>> {
        let may_delay = || plan.charges.iter().any(|charge| charge.enforced && charge.algorithm.delays());
        if !request.holds || plan.mode != Mode::Decide || !may_delay() {
            return None;
        }
        let Ok(permit) = self.places.try_acquire() else {
            observer.found_no_place_to_hold();
            plan.max_delay = Some(Duration::ZERO);
            return None;
        };
        let patience = request.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        plan.max_delay = Some(patience.map_or(self.longest, |patience| patience.min(self.longest)));
        Some(Place { _permit: permit })
    }

    /// Waits until nothing is held, and admits no more meanwhile.
    pub async fn drain(&self) {
        self.places.acquire_many(self.most).await.ok();
    }
}

impl Place<'_> {
    /// The store's own time to answer may have used up a little of the caller's.
    pub(super) async fn hold(self, decision: &Decision<'_>, deadline: Option<Instant>, observer: &dyn Observer) {
        let delay = decision.delay();
        if !delay.is_zero() {
            let end = Instant::now() + delay;
            let mut held = Held::begin(observer, delay);
            tokio::time::sleep_until(deadline.map_or(end, |deadline| deadline.min(end)).into()).await;
            held.hung_up = false;
        }
    }
}

/// Reports its end, also when the caller's future is dropped.
struct Held<'o> {
    observer: &'o dyn Observer,
    hung_up: bool,
}

impl<'o> Held<'o> {
    fn begin(observer: &'o dyn Observer, delay: Duration) -> Self {
        observer.began_to_hold(delay);
        Self { observer, hung_up: true }
    }
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        self.observer.ceased_to_hold(self.hung_up);
    }
}
