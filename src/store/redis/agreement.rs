//! Feeds the Rust algorithms and the Lua the same histories, and demands the same answers and the
//! same stored state, whether decisions share a call or not.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use jiff::tz::TimeZone;
use proptest::{collection::vec, prelude::*, sample::select, test_runner::TestRunner};

use super::{keyspace::Keyspace, reply::decode};
use crate::{
    limit::{Algorithm, Calendar, Clock, Counter, MAX_COUNT, Period, Record, Time, Wait, seconds_up},
    store::{Charge, Effect, Key, KeyBuilder, MemoryStore, Mode, OnStoreError, Plan, Readings, Store, transaction},
    testing::{ManualClock, Redis, redis_store, seeded},
};

const COUNTERS: usize = 4;
const TEN_YEARS: u64 = 3650 * Period::DAY;

/// Requests that arrive together.
#[derive(Clone, Debug)]
struct Step {
    /// How far the clock moves first, in millionths of the first counter's period.
    pause: i64,
    plans: Vec<Arc<Plan>>,
}

#[derive(Clone, Debug)]
struct History {
    steps: Vec<Step>,
    period: u64,
    /// The clock is never set back, and no limit changes.
    steady: bool,
}

fn count() -> impl Strategy<Value = u64> + Clone {
    prop_oneof![4 => 0..6_u64, 2 => 60..70_u64, 1 => 0..=MAX_COUNT, 1 => MAX_COUNT - 2..=MAX_COUNT]
}

fn algorithm(kind: usize, seconds: u64) -> impl Strategy<Value = Algorithm> + Clone {
    (count(), count()).prop_map(move |(limit, burst)| {
        let period = Duration::from_secs(seconds);
        let zone = TimeZone::get("America/New_York").unwrap();
        // The largest burst that a policy accepts drains in a hundred years.
        let most = u64::try_from(u128::from(limit) * u128::from(10 * TEN_YEARS / seconds)).unwrap_or(u64::MAX);
        match kind {
            0 => Algorithm::Fixed { limit, calendar: Calendar { period: Period::Seconds(seconds), zone } },
            1 => Algorithm::Sliding { limit, period },
            _ => Algorithm::Rate { limit, period, burst: burst.min(most.saturating_sub(1)) },
        }
    })
}

/// `versions` holds each counter's limit before and after a reload.
fn plan(versions: Vec<[Algorithm; 2]>, steady: bool) -> impl Strategy<Value = Arc<Plan>> {
    let cost = prop_oneof![6 => Just(1), 3 => count()];
    let effect = select(vec![Effect::Charge, Effect::Charge, Effect::Charge, Effect::Attempt, Effect::GiveBack]);
    let charge = proptest::option::of((cost, effect, proptest::bool::weighted(0.6), proptest::bool::weighted(0.2)));
    let mode = prop_oneof![8 => Just(Mode::Decide), 1 => Just(Mode::Refused), 1 => Just(Mode::DryRun)];
    let plan = (vec(charge, COUNTERS), mode).prop_map(move |(choices, mode)| {
        let charges = choices.into_iter().enumerate().filter_map(|(index, choice)| {
            let (cost, effect, enforced, reloaded) = choice?;
            let algorithm = versions[index][usize::from(reloaded && !steady)].clone();
            let (key, on_store_error) = (key(index), OnStoreError::Error);
            Some(Charge { key, algorithm, cost, effect, enforced, refundable: false, on_store_error })
        });
        Arc::new(Plan { charges: charges.collect(), mode })
    });
    plan.prop_filter("the engine sends no empty plan", |plan| !plan.charges.is_empty())
}

fn history() -> impl Strategy<Value = History> {
    let periods = select(vec![1, 7, 60, Period::DAY, 30 * Period::DAY, TEN_YEARS]);
    let counter = (0..3_usize, periods).prop_flat_map(|(kind, seconds)| {
        let algorithm = algorithm(kind, seconds);
        ([algorithm.clone(), algorithm], Just(seconds))
    });
    (vec(counter, COUNTERS), any::<bool>()).prop_flat_map(|(counters, steady)| {
        let period = counters[0].1.min(30 * Period::DAY);
        let versions = counters.into_iter().map(|(versions, _)| versions).collect();
        let earliest: i64 = if steady { 0 } else { -300_000 };
        let pause = prop_oneof![Just(0), Just(1_000_000), 0..30_000_i64, earliest..600_000];
        let step = (pause, vec(plan(versions, steady), 1..8)).prop_map(|(pause, plans)| Step { pause, plans });
        vec(step, 1..25).prop_map(move |steps| History { steps, period, steady })
    })
}

fn key(index: usize) -> Key {
    let mut key = KeyBuilder::new("domain:rule:limit");
    key.value("counter", index.to_string().as_bytes());
    key.finish()
}

/// The Rust algorithms over a plain map, which forgets nothing.
#[derive(Default)]
struct Model(HashMap<Vec<u8>, (Algorithm, Record)>);

impl Model {
    fn apply(&mut self, plan: &Plan, now: Time) -> (bool, Readings) {
        let keyspace = Keyspace::new("");
        let name = |charge: &Charge| {
            let mut name = Vec::new();
            keyspace.write(&mut name, &charge.key, charge.algorithm.window(now));
            name
        };
        let open = |charge: &Charge| {
            let state = self.0.get(&name(charge)).map_or(&[][..], |(_, record)| &record.state);
            Counter::open(&charge.algorithm, state, now).unwrap()
        };
        let mut counters: Vec<_> = plan.charges.iter().map(open).collect();
        let outcome = transaction::run(plan, &mut counters, |index| index);
        for (charge, counter) in plan.charges.iter().zip(&counters) {
            self.0.extend(counter.record().map(|record| (name(charge), (charge.algorithm.clone(), record))));
        }
        outcome
    }

    fn assert_is_stored(&self, redis: &mut redis::Connection, prefix: &str) {
        for (name, (algorithm, record)) in &self.0 {
            let name = [prefix.as_bytes(), name].concat();
            let (value, expires): (Option<Vec<u8>>, u64) =
                redis::pipe().get(&name).cmd("PEXPIRETIME").arg(&name).query(redis).unwrap();
            assert_eq!(decode(algorithm, value.as_deref()).as_ref(), Ok(&record.state), "{algorithm:?}");
            assert_eq!(expires, record.expires.0 / 1000 + 1000, "{algorithm:?}");
        }
        let stored: Vec<String> = redis::cmd("KEYS").arg(format!("{prefix}*")).query(redis).unwrap();
        assert_eq!(stored.len(), self.0.len());
    }
}

async fn check(redis: &Redis, history: &History) {
    redis.query::<()>(&["FLUSHALL"]);
    let mut inspector = redis.connect();
    let clock = ManualClock::new();
    let memory = MemoryStore::new(100_000.try_into().unwrap(), clock.clone());
    let (alone, batched) = (redis_store(redis, "alone:", &clock), redis_store(redis, "batched:", &clock));
    let deadline = Instant::now() + Duration::from_mins(1);
    let mut model = Model::default();
    let mut last_refusal = None;

    for Step { pause, plans } in &history.steps {
        clock.set(Time(clock.now().0.saturating_add_signed(pause * history.period.cast_signed())));
        let together = join_all(plans.iter().map(|plan| batched.apply(plan, deadline))).await;
        for (plan, together) in plans.iter().zip(together) {
            let (passed, expected) = model.apply(plan, clock.now());
            assert_eq!(together.as_ref(), Ok(&expected), "batched, {plan:?}");
            assert_eq!(alone.apply(plan, deadline).await.as_ref(), Ok(&expected), "alone, {plan:?}");
            if history.steady {
                assert_eq!(memory.apply(plan, deadline).await.as_ref(), Ok(&expected), "memory, {plan:?}");
            }
            last_refusal = (!passed && plan.mode == Mode::Decide).then_some((plan, expected));
        }
        model.assert_is_stored(&mut inspector, "alone:");
        model.assert_is_stored(&mut inspector, "batched:");
    }

    let Some((plan, readings)) = last_refusal.filter(|_| history.steady) else {
        return;
    };
    let enforced = |readings: Readings| plan.charges.iter().zip(readings).filter_map(|(c, r)| r.filter(|_| c.enforced));
    if let Some(Wait::For(wait)) = enforced(readings).map(|reading| reading.wait).max() {
        clock.set(clock.now() + Duration::from_secs(seconds_up(wait)));
        for store in [&alone as &dyn Store, &batched, &memory] {
            let retried = store.apply(plan, deadline).await.unwrap();
            assert!(enforced(retried).all(|reading| reading.fit), "a retry after {wait:?}, {plan:?}");
        }
    }
}

#[test]
fn rust_and_lua_agree_and_a_retry_at_retry_after_passes() {
    let redis = Redis::start();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let outcome = TestRunner::new(seeded(250)).run(&history(), |history| {
        runtime.block_on(check(&redis, &history));
        Ok(())
    });
    outcome.unwrap();
}
