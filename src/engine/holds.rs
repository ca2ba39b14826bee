//! Delays a request by holding its answer back. A held request is a timer, and no thread.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{Observer, revocable::Revocable};
use crate::{
    request::Request,
    store::{Mode, Plan},
};

/// The bounds on held requests, which all workers share.
pub struct Holds {
    longest: Duration,
    most: u32,
    places: Arc<Semaphore>,
}

/// An answer's wait. It owns nothing of the request, so that many cost little. Dropped before its
/// end, it takes the request's charges back.
pub struct Hold {
    _place: OwnedSemaphorePermit,
    end: Instant,
    /// `None` once the wait is over.
    charges: Option<Revocable>,
    observer: Arc<dyn Observer>,
}

impl Holds {
    pub fn new(longest: Duration, most: u32) -> Self {
        Self { longest, most, places: Arc::new(Semaphore::new(most as usize)) }
    }

    /// Has the store refuse a delay that could not be served: one that outlasts the caller's
    /// patience, which would make its proxy fail open, or any when there is no place.
    pub(super) fn reserve(
        &self,
        plan: &mut Plan,
        request: &Request<'_>,
        observer: &dyn Observer,
    ) -> Option<OwnedSemaphorePermit> {
        let may_delay = || plan.charges.iter().any(|charge| charge.enforced && charge.algorithm.delays());
        if !request.holds || plan.mode != Mode::Decide || !may_delay() {
            return None;
        }
        let Ok(place) = self.places.clone().try_acquire_owned() else {
            observer.found_no_place_to_hold();
            plan.max_delay = Some(Duration::ZERO);
            return None;
        };
        let patience = request.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        plan.max_delay = Some(patience.map_or(self.longest, |patience| patience.min(self.longest)));
        Some(place)
    }

    /// Waits until nothing is held, and admits no more meanwhile.
    pub async fn drain(&self) {
        self.places.acquire_many(self.most).await.ok();
    }
}

impl Hold {
    pub(super) fn begin(
        place: OwnedSemaphorePermit,
        delay: Duration,
        deadline: Option<Instant>,
        charges: Revocable,
        observer: Arc<dyn Observer>,
    ) -> Self {
        observer.began_to_hold(delay);
        let end = Instant::now() + delay;
        // The store's own time to answer may have used up a little of the caller's.
        Self {
            _place: place,
            end: deadline.map_or(end, |deadline| deadline.min(end)),
            charges: Some(charges),
            observer,
        }
    }

    pub async fn wait(mut self) {
        tokio::time::sleep_until(self.end.into()).await;
        if let Some(charges) = self.charges.take() {
            charges.keep();
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.observer.ceased_to_hold(self.charges.is_some());
    }
}
