//! Extends the expiry of stored windows when a reload adds or lengthens `retain`. Otherwise only a key's next request
//! would, and the usage of a customer who sends none would be lost.
//!
//! A document in the store says that the work has begun, so that it goes on if every instance restarts meanwhile.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use tidegate_engine::{
    engine::{Domain, Domains, WindowChoice},
    store::{CounterScanCursor, CounterScanError, StoreError, StoreStack, escape_name_for_key},
};

const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(1);
/// During a rolling restart, instances that still have the earlier policy write counters with the earlier expiry. A
/// second pass after this long finds those.
const TIME_FOR_ROLLOUT: Duration = Duration::from_mins(15);

const UNFINISHED: &str = "unfinished";
const FINISHED: &str = "finished";

/// Does nothing unless this instance's edit has lengthened `retain`, or the work for an earlier edit is unfinished.
pub async fn extend_retention(stores: Arc<StoreStack>, domains: Arc<Domains>, name: String, is_lengthened: bool) {
    let (home, document) = (&stores.backends()[0], format!("retention:{}", escape_name_for_key(&name)));
    // Each start has a state of its own, so that the end of an earlier one does not mark it finished.
    let started = format!("{UNFINISHED} since {}", Timestamp::now());
    let start = || async {
        let state = home.read_document(&document).await?;
        let is_due = is_lengthened || state.as_ref().is_some_and(|state| state.starts_with(UNFINISHED));
        if is_due {
            home.replace_document(&document, state.as_deref(), &started).await?;
        }
        Ok::<_, StoreError>(is_due)
    };
    loop {
        match start().await {
            Ok(true) => break,
            Ok(false) => return,
            Err(_) => tokio::time::sleep(PAUSE_AFTER_ERROR).await,
        }
    }
    renew_all(&stores, &domains, &name).await;
    tokio::time::sleep(TIME_FOR_ROLLOUT).await;
    renew_all(&stores, &domains, &name).await;
    home.replace_document(&document, Some(&started), FINISHED).await.ok();
}

/// Goes through the domain's retained counters. It starts again after an error, and if the policy changes meanwhile.
async fn renew_all(stores: &StoreStack, domains: &Domains, name: &str) {
    while let Some(domain) = domains.get(name.as_bytes()) {
        match renew_each_page(stores, domains, &domain).await {
            Ok(true) => return tracing::info!(domain = name, "the stored windows are kept as `retain` now says"),
            Ok(false) => {}
            Err(error) => {
                tracing::debug!(domain = name, %error, "cannot yet apply `retain` to the stored windows");
                tokio::time::sleep(PAUSE_AFTER_ERROR).await;
            }
        }
    }
}

/// Returns whether the domain's policy was the active one until the end.
async fn renew_each_page(
    stores: &StoreStack,
    domains: &Domains,
    domain: &Arc<Domain>,
) -> Result<bool, CounterScanError> {
    let now = stores.current_time().await?;
    let retained = domain.policy.rules.iter().flat_map(|rule| &rule.limits).filter(|limit| limit.is_retained());
    let sets: Vec<_> = retained.map(|limit| limit.counter_set(WindowChoice::All, now)).collect();
    let mut next = Some(CounterScanCursor::default());
    while let Some(cursor) = next {
        next = stores.renew_retention(&sets, cursor).await?;
        if domains.get(domain.policy.domain.as_bytes()).is_none_or(|active| !Arc::ptr_eq(&active, domain)) {
            return Ok(false);
        }
        // The memory store never waits, and this thread also answers the probes.
        tokio::task::yield_now().await;
    }
    Ok(true)
}
