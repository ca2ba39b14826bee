//! Spaces the calls to a provider evenly, across all instances.

use std::time::{Duration, Instant};

use tidegate_engine::{
    engine::{Engine, StoreDown},
    limit::{Algorithm, RateLimit},
    store::{Charge, ChargePlan, KeyBuilder, escape_name_for_key},
};

/// This burst exceeds the number of calls that fit in any caller's maximum wait, so that only the wait, never the
/// burst, limits how many calls can queue.
const PROVIDER_RATE_LIMIT_BURST: u64 = 1_000_000;

pub(super) struct SharedRate {
    /// Applying this charge reserves one call.
    charge: Charge,
}

impl SharedRate {
    /// `name` tells a provider's rates apart in the store.
    pub fn new(domain: &str, provider: &str, name: &str, amount: u64, period: Duration) -> Self {
        let key = format!("{}:#provider:{name}.{}", escape_name_for_key(domain), escape_name_for_key(provider));
        let limit = RateLimit { delay_beyond: Some(0), ..RateLimit::new(amount, period, PROVIDER_RATE_LIMIT_BURST) };
        Self { charge: Charge::new(KeyBuilder::new(&key).finish(), Algorithm::Rate(limit), 1) }
    }

    /// Reserves one call and returns how long to wait before making it, or `None` if that would exceed `max_wait`.
    pub async fn reserve(&self, engine: &Engine, max_wait: Duration) -> Result<Option<Duration>, StoreDown> {
        let plan =
            ChargePlan { charges: vec![self.charge.clone()], max_delay: Some(max_wait), ..ChargePlan::default() };
        let reservation = engine.apply(&plan.into(), Instant::now(), None).await?.pop().flatten().ok_or(StoreDown)?;
        Ok(reservation.cost_fits.then_some(reservation.delay))
    }
}
