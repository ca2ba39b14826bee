//! Runs the same random histories through the Rust algorithms and the Lua scripts. The readings, stored state and
//! tickets must be equal, whether or not decisions are batched.

mod random_histories;

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use proptest::{strategy::Strategy, test_runner::TestRunner};
use tidegate_testkit::{redis::RedisServer, seeded_proptest_config};

use self::random_histories::{ChargeHistory, HistoryStep};
use super::{keyspace::RedisKeyspace, value_encoding};
use crate::{
    limit::{
        Algorithm, Clock, ConcurrencyLimit, Counter, ExpiringCounterState, ExpiringFlag, RedisEncoding, Time,
        TimeWindow, WaitTime, ceil_seconds, whole_micros,
    },
    store::{
        Charge, ChargeEffect, ChargePlan, ChargePlanMode, ChargeReceipts, CounterReadings, Key, MemoryStore, Receipt,
        Store, TicketRenewal,
        transaction::{self, ReindexedSlice},
    },
    test_support::{ManualClock, redis_store},
};

/// A request's stored record of charges lives long enough that it never expires before the test's next step reads it.
const TICKET_LIFETIME: Duration = Duration::from_hours(10_000);

/// The reference model runs the Rust algorithms over a map whose keys never expire. The entry of a ban or captcha pass
/// has no algorithm.
#[derive(Default)]
struct ReferenceStore(HashMap<Vec<u8>, (Option<Algorithm>, ExpiringCounterState)>);

fn redis_name(key: &Key, window: Option<TimeWindow>) -> Vec<u8> {
    let mut name = Vec::new();
    RedisKeyspace::new("").write_name(&mut name, key, window);
    name
}

impl ReferenceStore {
    fn apply(&mut self, charge_plan: &ChargePlan, now: Time) -> (bool, CounterReadings) {
        let time_of = |charge: &Charge| charge.time_in_ended_window(now).unwrap_or(now);
        let counter_name = |charge: &Charge| redis_name(&charge.key, charge.algorithm.window(time_of(charge)));
        let state = |name| self.0.get(&name).map_or(&[][..], |(_, stored)| &stored.state);
        let open = |charge: &Charge| {
            Counter::from_state(&charge.algorithm, state(counter_name(charge)), time_of(charge)).unwrap()
        };
        let mut counters: Vec<_> = charge_plan.charges.iter().map(open).collect();
        let mut flags: Vec<_> = charge_plan
            .ban_and_pass_keys
            .iter()
            .map(|key| ExpiringFlag::from_state(state(redis_name(key, None)), now).unwrap())
            .collect();

        let result = transaction::apply_charge_plan(
            charge_plan,
            ReindexedSlice::in_order(&mut counters),
            ReindexedSlice::in_order(&mut flags),
        );
        for (charge, counter) in charge_plan.charges.iter().zip(&counters) {
            let stored = counter
                .changed_state()
                .map(|stored| ExpiringCounterState { expires_at: counter.kept_until(), ..stored });
            self.0.extend(stored.map(|stored| (counter_name(charge), (Some(charge.algorithm.clone()), stored))));
        }
        for (key, flag) in charge_plan.ban_and_pass_keys.iter().zip(&flags) {
            self.0.extend(flag.changed_state().map(|stored| (redis_name(key, None), (None, stored))));
        }
        result
    }

    fn renew(&mut self, receipts: &mut ChargeReceipts, renewal: TicketRenewal, now: Time) {
        for (key, amount, expire_after) in renewal.concurrency_slots {
            let slot = Charge::new(key, Algorithm::Concurrent(ConcurrencyLimit::unlimited(expire_after)), amount);
            for effect in [ChargeEffect::Refund(receipts.slots_renewed_at), ChargeEffect::Attempt] {
                self.apply(
                    &ChargePlan::from_charges(vec![Charge { effect, ..slot.clone() }], ChargePlanMode::Decide),
                    now,
                );
            }
        }
        receipts.slots_renewed_at = now;
    }

    fn assert_is_stored(&self, redis: &mut redis::Connection, prefix: &str) {
        for (name, (algorithm, stored)) in &self.0 {
            let name = [prefix.as_bytes(), name].concat();
            let (value, expires): (Option<Vec<u8>>, i64) =
                redis::pipe().get(&name).cmd("PEXPIRETIME").arg(&name).query(redis).unwrap();
            let state = match algorithm {
                Some(algorithm) => value_encoding::decode_counter(algorithm, value.as_deref()),
                None => value_encoding::decode_state_list(value.as_deref()),
            };
            assert_eq!(state.as_ref(), Ok(&stored.state), "{algorithm:?}");
            let kept_until = match algorithm.as_ref().map(Algorithm::redis_encoding) {
                Some(RedisEncoding::Log { period }) if !stored.state.is_empty() => {
                    let (period, step) = (whole_micros(period), whole_micros(period) / 64);
                    (stored.expires_at.0 - period) / step * step + step + period
                }
                _ => stored.expires_at.0,
            };
            assert!(kept_until >= stored.expires_at.0);
            let expected = if stored.expires_at == Time::NEVER { -1 } else { (kept_until / 1000 + 1000).cast_signed() };
            assert_eq!(expires, expected, "{algorithm:?}");
        }
        let stored: Vec<String> = redis::cmd("KEYS").arg(format!("{prefix}*")).query(redis).unwrap();
        assert_eq!(stored.iter().filter(|key| !key.contains("#ticket")).count(), self.0.len());
    }
}

/// Gives a generated charge plan its own ticket if it needs one, and sets each refund's time to that of an earlier
/// step.
fn assign_ticket_and_refund_times(charge_plan: &ChargePlan, number: usize, step_times: &[Time]) -> Arc<ChargePlan> {
    let mut charge_plan = charge_plan.clone();
    for charge in &mut charge_plan.charges {
        if let ChargeEffect::Refund(time) | ChargeEffect::AddAt(time) = &mut charge.effect {
            *time = *step_times.iter().rev().nth(time.0.try_into().unwrap()).unwrap_or(&step_times[0]);
        }
    }
    let needs_ticket = charge_plan.charges.iter().any(|charge| charge.needs_receipt);
    charge_plan.ticket_key_and_lifetime =
        needs_ticket.then(|| (Key::new_internal(&format!("ticket:{number}"), number), TICKET_LIFETIME));
    charge_plan.into()
}

fn expected_receipts(charge_plan: &ChargePlan, readings: &CounterReadings, now: Time) -> ChargeReceipts {
    let with_receipts =
        charge_plan.charges.iter().zip(readings.iter().flatten()).filter(|(charge, _)| charge.needs_receipt);
    let counters = with_receipts
        .map(|(charge, reading)| Receipt {
            key: charge.key.clone(),
            cost: reading.cost_added_by_charge,
            plan: charge.plan,
            price_row: charge.price_row,
        })
        .collect();
    ChargeReceipts { charged_at: now, slots_renewed_at: now, counted_costs: counters }
}

fn build_renewal(charge_plan: &ChargePlan, receipts: &ChargeReceipts) -> TicketRenewal {
    let charges = charge_plan.charges.iter().filter(|charge| charge.needs_receipt);
    let slots = charges.zip(&receipts.counted_costs).filter_map(|(charge, &Receipt { ref key, cost, .. })| {
        Some((key.clone(), cost, charge.algorithm.slot_lifetime().filter(|_| cost > 0)?))
    });
    TicketRenewal { lifetime: TICKET_LIFETIME, concurrency_slots: slots.collect() }
}

/// Renews the charge plan's ticket if `renewed_at` is set, and then redeems it in every store. `expected` is `None` if
/// the request did not pass.
async fn renew_and_redeem(
    stores: &[&dyn Store],
    model: &mut ReferenceStore,
    charge_plan: &ChargePlan,
    mut expected: Option<ChargeReceipts>,
    renewed_at: Option<Time>,
) {
    let Some((ticket, _)) = &charge_plan.ticket_key_and_lifetime else {
        return;
    };
    let (renewal_for, deadline) =
        (|receipts: &ChargeReceipts| build_renewal(charge_plan, receipts), Instant::now() + Duration::from_mins(1));
    if let (Some(receipts), Some(now)) = (&mut expected, renewed_at) {
        let renewal = renewal_for(receipts);
        model.renew(receipts, renewal, now);
    }
    for store in stores {
        if renewed_at.is_some() {
            assert_eq!(store.renew_ticket(ticket, &renewal_for, deadline).await, Ok(expected.is_some()));
        }
        let redeemed = store.redeem_ticket(ticket.clone(), deadline).await.unwrap();
        assert_eq!(redeemed.into_iter().next().map(|redeemed| redeemed.receipts), expected, "{charge_plan:?}");
    }
}

async fn check_lua_matches_reference(redis: &RedisServer, history: &ChargeHistory) {
    redis.query::<()>(&["FLUSHALL"]);
    let mut inspector = redis.connect();
    let clock = ManualClock::new();
    let memory = MemoryStore::new(100_000.try_into().unwrap(), clock.clone());
    let (unbatched, batched) =
        (redis_store(&redis.url(), "alone:", &clock), redis_store(&redis.url(), "batched:", &clock));
    // The memory store drops expired keys, so it is compared only if the clock never goes back and no limit changes.
    let unbatched_stores = if history.has_steady_clock_and_limits {
        vec![&unbatched as &dyn Store, &memory]
    } else {
        vec![&unbatched as &dyn Store]
    };
    let deadline = Instant::now() + Duration::from_mins(1);
    let (mut model, mut step_times, mut last_refusal) = (ReferenceStore::default(), Vec::new(), None);
    let (all_stores, mut in_flight) =
        ([&unbatched_stores[..], &[&batched]].concat(), Vec::<(Arc<ChargePlan>, _)>::new());

    for HistoryStep { clock_advance_period_millionths: pause, charge_plans, renews_tickets: renews } in &history.steps {
        let now = Time(clock.now().0.saturating_add_signed(pause * history.period_seconds.cast_signed()));
        clock.set(now);
        step_times.push(now);
        for (charge_plan, receipts) in in_flight.drain(..) {
            renew_and_redeem(&all_stores, &mut model, &charge_plan, receipts, renews.then_some(now)).await;
        }
        let charge_plans: Vec<_> = charge_plans
            .iter()
            .enumerate()
            .map(|(number, charge_plan)| assign_ticket_and_refund_times(charge_plan, number, &step_times))
            .collect();
        let batched_results =
            join_all(charge_plans.iter().map(|charge_plan| batched.apply(charge_plan, deadline))).await;
        for (charge_plan, batched_result) in charge_plans.into_iter().zip(batched_results) {
            let (passed, expected) = model.apply(&charge_plan, now);
            assert_eq!(batched_result.as_ref(), Ok(&expected), "batched, {charge_plan:?}");
            in_flight.push((charge_plan.clone(), passed.then(|| expected_receipts(&charge_plan, &expected, now))));
            for &store in &unbatched_stores {
                assert_eq!(store.apply(&charge_plan, deadline).await.as_ref(), Ok(&expected), "{charge_plan:?}");
            }
            last_refusal = (!passed && charge_plan.mode == ChargePlanMode::Decide).then_some((charge_plan, expected));
        }
        model.assert_is_stored(&mut inspector, "alone:");
        model.assert_is_stored(&mut inspector, "batched:");
    }

    let Some((charge_plan, readings)) = last_refusal.filter(|_| history.has_steady_clock_and_limits) else {
        return;
    };
    let enforced = |readings: CounterReadings| {
        charge_plan.charges.iter().zip(readings).filter_map(|(charge, reading)| reading.filter(|_| charge.enforced))
    };
    if let Some(WaitTime::For(wait)) =
        enforced(readings).map(|reading| reading.retry_after.max(reading.ban_remaining.unwrap_or(WaitTime::NONE))).max()
    {
        clock.set(clock.now() + Duration::from_secs(ceil_seconds(wait)));
        for store in [&unbatched as &dyn Store, &batched, &memory] {
            let retried = store.apply(&charge_plan, deadline).await.unwrap();
            assert!(enforced(retried).all(|reading| reading.cost_fits), "a retry after {wait:?}, {charge_plan:?}");
        }
    }
}

fn check_random_histories(redis: &RedisServer, histories: &impl Strategy<Value = ChargeHistory>, cases: u32) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let result = TestRunner::new(seeded_proptest_config(cases)).run(histories, |history| {
        runtime.block_on(check_lua_matches_reference(redis, &history));
        Ok(())
    });
    result.unwrap();
}

#[test]
fn rust_and_lua_agree_and_a_retry_at_retry_after_passes() {
    check_random_histories(&RedisServer::start(), &random_histories::any_history(), 250);
}

#[test]
fn rust_and_lua_agree_on_long_logs_of_ordinary_charges() {
    let redis = RedisServer::start();
    let has_overwritten = || redis.query::<String>(&["INFO", "commandstats"]).contains("cmdstat_setrange");
    redis.query::<()>(&["ACL", "SETUSER", "default", "-setrange"]);
    check_random_histories(&redis, &random_histories::busy_history(), 5);
    assert!(!has_overwritten());

    redis.query::<()>(&["ACL", "SETUSER", "default", "+setrange"]);
    check_random_histories(&redis, &random_histories::busy_history(), 15);
    assert!(has_overwritten());
}

#[test]
#[ignore = "needs Redis 8 and Valkey; run scripts/test --all"]
fn rust_and_lua_agree_on_redis_8_and_valkey() {
    for program in RedisServer::ALTERNATIVE_SERVER_BINARIES {
        let redis = RedisServer::start_program(program, &[]);
        check_random_histories(&redis, &random_histories::any_history(), 50);
        check_random_histories(&redis, &random_histories::busy_history(), 5);
    }
}
