//! Orders a route's providers. For `route: best`, it shares each instance's results with the others through the store.

mod results;

use std::{sync::Arc, time::Duration};

use arc_swap::ArcSwap;
use foldhash::HashMap;
use parking_lot::Mutex;
use tidegate_engine::{
    limit::{Clock, Money, SystemClock},
    log_throttle::LogThrottle,
    policy::{Channel, OtpPurpose, SmsRouteStep},
    store::{AdminStore, StoreError, escape_name_for_key},
};

pub use self::results::Counts;
use self::results::RouteResults;
use super::{OtpDomain, OtpDomains, message_details::QueuedSmsDetails, store::LatestCall};
use crate::cipher::random_bytes;

const RESULT_SHARING_INTERVAL: Duration = Duration::from_secs(5);
/// One message in this many goes to another provider than the best, so that a provider's recovery is noticed.
const MESSAGES_PER_TRIAL: u32 = 20;

/// Holds the results of every domain that uses `route: best`. They outlast a reload of the policy.
#[derive(Default)]
pub struct Router {
    shared_results: ArcSwap<HashMap<String, RouteResults>>,
    unshared_counts: Mutex<HashMap<String, RouteResults>>,
}

impl Router {
    /// Returns the step to try first under `route: best`, or `None` if the route is empty.
    pub fn choose<'r>(
        &self,
        otp_domain: &OtpDomain,
        country: &str,
        route: &'r [SmsRouteStep],
    ) -> Option<&'r SmsRouteStep> {
        let random = random_bytes().map_or(1, u32::from_le_bytes);
        pick(&self.rank(otp_domain, country, route), random).copied()
    }

    /// Returns the steps that are left for a message, in the order in which to try them. The provider of the code's
    /// previous message goes last, since that message may not have arrived.
    pub fn order<'p>(
        &self,
        (otp_domain, purpose): (&OtpDomain, &'p OtpPurpose),
        details: &QueuedSmsDetails,
        previous_call: Option<&LatestCall>,
    ) -> Vec<&'p SmsRouteStep> {
        let route = purpose.route(details.channel, &details.country);
        let mut steps = if purpose.routes_by_results(details.channel) {
            self.rank(otp_domain, &details.country, route)
        } else {
            route.iter().collect()
        };
        let name_of = |step: &SmsRouteStep| &otp_domain.providers[step.provider_index].name;
        let previous = previous_call.filter(|call| call.channel == details.channel).map(|call| &call.provider);
        steps.retain(|step| !details.undelivered_by.contains(name_of(step)));
        steps.sort_by_key(|step| {
            (Some(name_of(step)) == previous, Some(name_of(step)) != details.chosen_provider.as_ref())
        });
        steps
    }

    /// Counts a text message that may have been billed, or its verification.
    pub fn count(&self, (domain, purpose): (&str, &OtpPurpose), country: &str, call: &LatestCall, counts: Counts) {
        if purpose.routes_by_results(call.channel) {
            let mut by_domain = self.unshared_counts.lock();
            by_domain.entry(domain.into()).or_default().add(country, &call.provider, call.unix_seconds, counts);
        }
    }

    fn rank<'r>(&self, otp_domain: &OtpDomain, country: &str, route: &'r [SmsRouteStep]) -> Vec<&'r SmsRouteStep> {
        let (by_domain, no_results) = (self.shared_results.load(), RouteResults::default());
        let results = by_domain.get(otp_domain.name()).unwrap_or(&no_results);
        rank(results, country, route, |step| &otp_domain.providers[step.provider_index].name)
    }
}

impl OtpDomains {
    /// Exchanges results with the other instances for as long as the process runs. While the store is down, routes keep
    /// their order and new counts are dropped.
    pub(super) async fn share_route_results(self: Arc<Self>, store: Arc<dyn AdminStore>) {
        static LOG: LogThrottle = LogThrottle::every_ten_seconds();
        loop {
            let mut new_counts = std::mem::take(&mut *self.router.unshared_counts.lock());
            let mut by_domain = HashMap::clone(&self.router.shared_results.load());
            for otp_domain in self.all() {
                if otp_domain.purposes().iter().any(|purpose| purpose.routes_by_results(Channel::Sms)) {
                    let domain = otp_domain.name();
                    match merge_into_store(&*store, domain, &new_counts.remove(domain).unwrap_or_default()).await {
                        Ok(results) => _ = by_domain.insert(domain.into(), publish_gauges(domain, results)),
                        Err(error) if let Some(suppressed) = LOG.should_log() => {
                            tracing::warn!(domain, %error, suppressed, "the providers' results cannot be shared");
                        }
                        Err(_) => {}
                    }
                }
            }
            self.router.shared_results.store(by_domain.into());
            tokio::time::sleep(RESULT_SHARING_INTERVAL).await;
        }
    }
}

/// Sorts a route by the price of a verified code. Providers without prices are compared as if they cost the same.
fn rank<'r, 'n>(
    results: &RouteResults,
    country: &str,
    route: &'r [SmsRouteStep],
    name_of: impl Fn(&SmsRouteStep) -> &'n str,
) -> Vec<&'r SmsRouteStep> {
    let cost = |step: &SmsRouteStep| {
        Money(step.price.unwrap_or(1).max(1)).to_f64() / results.conversion(country, name_of(step))
    };
    let mut costs: Vec<_> = route.iter().map(|step| (cost(step), step)).collect();
    costs.sort_by(|(left, _), (right, _)| left.total_cmp(right));
    costs.into_iter().map(|(_, step)| step).collect()
}

/// Returns the first of the ranked items or, for a few values of `random`, one of the others.
fn pick<T>(ranked: &[T], random: u32) -> Option<&T> {
    let (best, others) = ranked.split_first()?;
    let trial = ((random / MESSAGES_PER_TRIAL) as usize).checked_rem(others.len());
    Some(trial.filter(|_| random.is_multiple_of(MESSAGES_PER_TRIAL)).map_or(best, |index| &others[index]))
}

async fn merge_into_store(
    store: &dyn AdminStore,
    domain: &str,
    new_counts: &RouteResults,
) -> Result<RouteResults, StoreError> {
    let name = format!("routes:{}", escape_name_for_key(domain));
    loop {
        let stored = store.read_document(&name).await?;
        let earlier: RouteResults =
            stored.as_deref().and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default();
        let mut results = earlier.clone();
        results.merge(new_counts, SystemClock.now().unix_seconds());
        let json = serde_json::to_string(&results).unwrap_or_default();
        if results == earlier || store.replace_document(&name, stored.as_deref(), &json).await? {
            return Ok(results);
        }
    }
}

fn publish_gauges(domain: &str, results: RouteResults) -> RouteResults {
    for (country, provider) in results.routes() {
        let labels = [("domain", domain), ("country", country), ("provider", provider)];
        metrics::gauge!("tidegate_code_route_conversion", &labels.map(|(name, value)| (name, value.to_owned())))
            .set(results.conversion(country, provider));
    }
    results
}

#[cfg(test)]
mod simulation_tests;
