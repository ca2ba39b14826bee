//! Watches budgets, and raises each alert once in a window, across all instances.
//!
//! Any instance that sees a level reached tries to claim it in the store, off the request path.
//! The one whose claim fits raises the alert.

use std::{
    fmt,
    hash::BuildHasher,
    time::{Duration, Instant},
};

use foldhash::{HashSet, fast::RandomState};
use futures_util::future::join_all;
use parking_lot::Mutex;

use super::{Domain, Engine, Standing};
use crate::{
    limit::{Algorithm, Money, Wait, Window},
    policy::Budget,
    store::{Charge, KeyBuilder, Mode, Plan, Reading},
};

/// Forgetting a level only costs another claim, which fails.
const MAX_NOTICED: usize = 10_000;
/// A level that finds no room here is noticed again at its budget's next use.
const MAX_UNCLAIMED: usize = 512;
/// A claim outlives its window by this, in case it is made late.
const CLAIM_GRACE: Duration = Duration::from_mins(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Level {
    Percent(u8),
    /// The budget is spent, or has refused a request for want of money.
    Ceiling,
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Percent(percent) => write!(f, "{percent}%"),
            Self::Ceiling => f.write_str("ceiling"),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Alert {
    /// The same on every instance, and for no other alert.
    pub id: String,
    pub rule: String,
    pub limit: String,
    /// The key's values, masked. Empty for a budget that everybody shares.
    pub key: String,
    pub level: Level,
    pub spent: Money,
    pub ceiling: Money,
    pub window: Window,
    pub shadow: bool,
}

#[derive(Default)]
pub struct Alerts {
    hasher: RandomState,
    noticed: Mutex<HashSet<u64>>,
    unclaimed: Mutex<Vec<Unclaimed>>,
}

struct Unclaimed {
    identity: u64,
    /// The charge that saw the level reached.
    witness: Charge,
    claim: Charge,
    alert: Alert,
}

impl Alerts {
    /// Queues the levels that the counter has reached, unless this instance has seen them before.
    pub fn notice(&self, charge: &Charge, standing: &Standing<'_>, describe_key: impl Fn() -> String) {
        let (counter, Standing { rule, limit, .. }) = (&charge.key, standing);
        let (Some(budget), Some(reading)) = (&limit.budget, standing.reading) else {
            return;
        };
        // It is part of an alert's identity, so that a budget that is raised alerts again.
        let ceiling = standing.amount;
        for level in levels_reached(budget, ceiling, reading) {
            let window = limit.algorithm.window(reading.at).unwrap_or(Window::ALWAYS);
            let identity = self.hasher.hash_one((counter, level, ceiling, window.start));
            let mut noticed = self.noticed.lock();
            if noticed.contains(&identity) || self.unclaimed.lock().len() >= MAX_UNCLAIMED {
                continue;
            }
            if noticed.len() == MAX_NOTICED {
                noticed.clear();
            }
            noticed.insert(identity);

            let key = counter.suffixed(&format!(
                "alert.{}.{ceiling}.{}",
                level.to_string().trim_end_matches('%'),
                window.start.unix_seconds()
            ));
            let alert = Alert {
                id: key.name().into(),
                rule: rule.name.clone(),
                limit: limit.label.clone(),
                key: describe_key(),
                level,
                spent: Money(reading.used),
                ceiling: Money(ceiling),
                window,
                shadow: limit.shadow,
            };
            let once = Algorithm::Sliding { limit: 1, period: window.end.since(reading.at) + CLAIM_GRACE };
            let witness = Charge::new(counter.clone(), standing.algorithm(), charge.cost).off_path(charge.place);
            let claim = Charge::new(key, once, 1).off_path(limit.place.unleased());
            self.unclaimed.lock().push(Unclaimed { identity, witness, claim, alert });
        }
    }
}

impl Level {
    fn is_reached(self, ceiling: u64, reading: Reading) -> bool {
        let spent = reading.used;
        match self {
            Self::Percent(percent) => spent > 0 && spent * 100 >= ceiling * u64::from(percent),
            // A cost that no window could hold says nothing of what is left.
            Self::Ceiling => (spent > 0 && spent >= ceiling) || (!reading.fit && reading.wait != Wait::Never),
        }
    }
}

fn levels_reached(budget: &Budget, ceiling: u64, reading: Reading) -> impl Iterator<Item = Level> {
    let levels = budget.alert_at.iter().map(|&percent| Level::Percent(percent)).chain([Level::Ceiling]);
    levels.filter(move |level| level.is_reached(ceiling, reading))
}

impl Engine {
    /// Keeps the gauges true through refunds, new windows and other instances' spending. A budget
    /// with a key has no counter of this name, so its reading tells only of the window.
    pub async fn read_budgets<'d>(&self, domain: &'d Domain) -> Vec<Standing<'d>> {
        let standing = |(index, rule, limit)| Standing::new(index, rule, limit, self.amount_in_force(domain, limit));
        let mut standings: Vec<_> = domain.budgets().map(standing).collect();
        for standings in standings.chunks_mut(MAX_UNCLAIMED) {
            let read = |standing: &Standing<'_>| {
                let key = KeyBuilder::new(&standing.limit.key_stem).finish();
                Charge::new(key, standing.algorithm(), 0).off_path(standing.limit.place.unleased())
            };
            let plan = Plan::of(standings.iter().map(read).collect(), Mode::DryRun);
            let readings = self.apply(&plan, Instant::now(), None).await.unwrap_or_default();
            for ((standing, charge), reading) in standings.iter_mut().zip(&plan.charges).zip(readings) {
                standing.reading = reading;
                domain.review_budget(charge, standing, String::new);
            }
        }
        standings
    }

    /// Whether a level was reached only by charges that have been taken back since.
    async fn is_withdrawn(&self, Unclaimed { witness, alert, .. }: &Unclaimed) -> bool {
        let readings = self.apply(&Plan::of(vec![witness.clone()], Mode::DryRun), Instant::now(), None).await;
        let reading = readings.ok().and_then(|readings| *readings.first()?);
        reading
            .is_some_and(|reading| reading.at < alert.window.end && !alert.level.is_reached(alert.ceiling.0, reading))
    }

    pub(super) async fn raise_alerts(&self, domain: &Domain) {
        let mut unclaimed = std::mem::take(&mut *domain.alerts.unclaimed.lock());
        // A level that was forgotten may have been queued twice, and a plan has each key once.
        let mut identities = HashSet::default();
        unclaimed.retain(|entry| identities.insert(entry.identity));

        if !self.store.is_atomic() {
            let verdicts = join_all(unclaimed.iter().map(|entry| self.is_withdrawn(entry))).await;
            let mut withdrawn = verdicts.into_iter();
            for entry in unclaimed.extract_if(.., |_| withdrawn.next() == Some(true)) {
                domain.alerts.noticed.lock().remove(&entry.identity);
            }
        }

        let claims = Plan::of(unclaimed.iter().map(|entry| entry.claim.clone()).collect(), Mode::Decide);
        let mut readings = self.apply(&claims, Instant::now(), None).await.unwrap_or_default().into_iter();
        for entry in unclaimed {
            match readings.next().flatten() {
                Some(claim) if claim.fit => domain.observer.alert(&domain.policy, &entry.alert),
                Some(_) => {}
                None => domain.alerts.unclaimed.lock().push(entry),
            }
        }
    }
}
