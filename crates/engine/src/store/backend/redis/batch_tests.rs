//! Tests how batches reach Redis: what one call may hold, and what happens to a call that Redis cannot serve whole.

use std::{
    pin::pin,
    sync::{Arc, Barrier},
    thread,
    time::{Duration, Instant},
};

use futures_util::{FutureExt, future::join_all};
use tidegate_testkit::{cluster::RedisCluster, process::eventually, redis::RedisServer};
use tokio::{runtime::Runtime, sync::mpsc};

use super::{
    RedisStore, RedisStoreUser, job_queue::JobQueue, keyspace::RedisKeyspace, message_pack::MessagePackWriter,
    topology::RedisNode,
};
use crate::{
    limit::{Algorithm, Clock, ConversionLimit, DistinctLimit, RateLimit, SlidingWindowLimit},
    store::{Charge, ChargePlan, ChargePlanMode, Key, Store, StoreError},
    test_support::{ManualClock, redis_store},
};

const PERIOD: Duration = Duration::from_hours(1);

fn deadline() -> Instant {
    Instant::now() + Duration::from_mins(1)
}

fn single_thread_runtime() -> Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

fn sliding(amount: u64) -> Algorithm {
    SlidingWindowLimit { amount, period: PERIOD }.into()
}

fn plan_for(key: Key, algorithm: Algorithm) -> Arc<ChargePlan> {
    ChargePlan::from_charges(vec![Charge::new(key, algorithm, 1)], ChargePlanMode::Decide)
}

/// Applies the charge plans at once, and returns the usage that each one left.
async fn apply_together(store: &RedisStore, charge_plans: &[Arc<ChargePlan>]) -> Vec<Result<u64, StoreError>> {
    let readings = join_all(charge_plans.iter().map(|charge_plan| store.apply(charge_plan, deadline()))).await;
    readings.into_iter().map(|readings| Ok(readings?[0].unwrap().used)).collect()
}

/// Charges one counter in each of the 64 shards, with a ticket, and checks that each is counted exactly once.
struct EveryShardCharger<'c> {
    cluster: &'c RedisCluster,
    store: RedisStore,
    rounds: u64,
}

impl EveryShardCharger<'_> {
    /// Returns how many script calls the round took.
    async fn charge_round(&mut self) -> u64 {
        self.rounds += 1;
        let ticket = |shard| Key::new_internal(&format!("ticket:{}", self.rounds), shard);
        let charge_plan = |shard| {
            let charge = Charge::new(Key::new_internal("counter", shard), sliding(1_000_000), 1);
            Arc::new(ChargePlan {
                charges: vec![Charge { needs_receipt: true, ..charge }],
                ticket_key_and_lifetime: Some((ticket(shard), PERIOD)),
                ..ChargePlan::default()
            })
        };
        let (charge_plans, calls_before) =
            ((0..Key::SHARD_COUNT).map(charge_plan).collect::<Vec<_>>(), self.script_calls());
        assert_eq!(apply_together(&self.store, &charge_plans).await, vec![Ok(self.rounds); Key::SHARD_COUNT]);
        let calls = self.script_calls() - calls_before;
        for shard in 0..Key::SHARD_COUNT {
            assert_eq!(self.store.redeem_ticket(ticket(shard), deadline()).await.unwrap().len(), 1);
        }
        calls
    }

    /// Charges until a round takes one call for each node. The limit allows for probes that fall within the round.
    async fn charge_until_calls_span_slots(&mut self) {
        let give_up_at = deadline();
        while self.charge_round().await > 3 * self.cluster.nodes.len() as u64 {
            assert!(Instant::now() < give_up_at, "each slot still gets a call of its own");
        }
    }

    fn script_calls(&self) -> u64 {
        let calls = |node: &RedisServer| {
            let stats: String = node.query(&["INFO", "commandstats"]);
            stats.split_once("cmdstat_evalsha:calls=")?.1.split(',').next()?.parse::<u64>().ok()
        };
        self.cluster.nodes.iter().filter_map(calls).sum()
    }
}

async fn check_calls_span_slots_and_survive_a_move(program: &str) {
    let cluster = RedisCluster::start_with_server_binary(program, 2, false);
    let store = redis_store(&cluster.url(), "", &ManualClock::new());
    let mut charger = EveryShardCharger { cluster: &cluster, store, rounds: 0 };
    // Shard 0 holds the only key that the call declares, and shard 5 is in the middle of the call.
    for shard in [5, 0] {
        charger.charge_until_calls_span_slots().await;
        let slot = RedisKeyspace::new("").cluster_slot(&Key::new_internal("", shard), || None).to_string();
        cluster.move_slot(&slot, 0, 1, || {});
        charger.charge_round().await;
    }
    charger.charge_until_calls_span_slots().await;
}

#[tokio::test]
async fn one_call_serves_all_slots_of_a_node_and_a_moved_slot_loses_no_count() {
    check_calls_span_slots_and_survive_a_move("redis-server").await;
}

#[tokio::test]
#[ignore = "needs Redis 8 and Valkey; run scripts/test --all"]
async fn one_call_serves_all_slots_of_a_node_on_redis_8_and_valkey() {
    for program in RedisServer::ALTERNATIVE_SERVER_BINARIES {
        check_calls_span_slots_and_survive_a_move(program).await;
    }
}

/// The counter is still on the migrating node, but its new ticket may not be created there.
#[test]
fn a_ticket_in_a_migrating_slot_does_not_fail_a_call_halfway() {
    let runtime = single_thread_runtime();
    let cluster = RedisCluster::start(2, false);
    let store = runtime.block_on(async { redis_store(&cluster.url(), "", &ManualClock::new()) });
    let mut charger = EveryShardCharger { cluster: &cluster, store, rounds: 0 };
    runtime.block_on(charger.charge_until_calls_span_slots());

    let slot = RedisKeyspace::new("").cluster_slot(&Key::new_internal("", 5), || None).to_string();
    let errors = || cluster.nodes[0].query::<String>(&["INFO", "errorstats"]);
    let migration_has_begun = Barrier::new(2);
    thread::scope(|scope| {
        scope.spawn(|| {
            cluster.move_slot(&slot, 0, 1, || {
                let before = errors();
                migration_has_begun.wait();
                eventually("the node has refused a call", || errors() != before);
            });
        });
        migration_has_begun.wait();
        runtime.block_on(charger.charge_round());
    });
    runtime.block_on(charger.charge_round());
}

#[tokio::test]
async fn a_node_that_has_no_key_to_refuse_gets_a_call_for_each_slot() {
    let cluster = RedisCluster::start(1, false);
    let store = redis_store(&cluster.url(), "", &ManualClock::new());
    let mut charger = EveryShardCharger { cluster: &cluster, store, rounds: 0 };
    for _ in 0..3 {
        assert!(charger.charge_round().await >= 64);
    }
}

#[tokio::test]
async fn a_node_that_refuses_calls_across_slots_gets_a_call_for_each_slot() {
    // The first user is refused a command inside such a call, and the second is refused the probe.
    for restrictions in [&["-get"][..], &["resetkeys", "~*#counter", "~*#ticket*"]] {
        let cluster = RedisCluster::start(2, false);
        for node in &cluster.nodes {
            node.query::<()>(&[&["ACL", "SETUSER", "default"], restrictions].concat());
        }
        let store = redis_store(&cluster.url(), "", &ManualClock::new());
        let mut charger = EveryShardCharger { cluster: &cluster, store, rounds: 0 };
        for _ in 0..3 {
            assert!(charger.charge_round().await >= 64, "{restrictions:?}");
        }
    }
}

/// Returns two workers' stores for one deployment. Each runs only while its runtime is driven.
fn two_workers(cluster: &RedisCluster, runtimes: [&Runtime; 2]) -> [RedisStore; 2] {
    let first = runtimes[0].block_on(async { redis_store(&cluster.url(), "", &ManualClock::new()) });
    let second = runtimes[1].block_on(async { RedisStore::start(&first.deployment, RedisStoreUser::Worker) });
    [first, second]
}

#[test]
fn a_worker_sends_the_queued_requests_of_a_busy_worker() {
    let (cluster, [idle, busy]) = (RedisCluster::start(1, false), [(); 2].map(|()| single_thread_runtime()));
    let [idle_store, busy_store] = two_workers(&cluster, [&idle, &busy]);
    let charge_plans = [plan_for(Key::new_internal("counter", 0), sliding(10))];
    assert_eq!(idle.block_on(apply_together(&idle_store, &charge_plans)), [Ok(1)]);

    let mut queued = pin!(apply_together(&busy_store, &charge_plans));
    assert_eq!(busy.block_on(async { queued.as_mut().now_or_never() }), None);
    assert_eq!(idle.block_on(apply_together(&idle_store, &charge_plans)), [Ok(2)]);
    assert_eq!(busy.block_on(async { queued.now_or_never() }), Some(vec![Ok(3)]));
}

#[test]
fn a_worker_that_stalls_in_its_turn_does_not_stop_another() {
    let (cluster, [running, stalled]) = (RedisCluster::start(1, false), [(); 2].map(|()| single_thread_runtime()));
    let [running_store, stalled_store] = two_workers(&cluster, [&running, &stalled]);
    let charge_plans = [plan_for(Key::new_internal("counter", 0), sliding(10))];
    assert_eq!(running.block_on(apply_together(&running_store, &charge_plans)), [Ok(1)]);

    let group = stalled_store
        .deployment
        .job_queue_groups
        .get_or_create(&RedisNode { host: "127.0.0.1".into(), port: cluster.nodes[0].port });
    let stalled_queue = JobQueue::new(mpsc::channel(1).1, Some(group));
    let turn = stalled.block_on(stalled_queue.wait_for_turn());
    assert!(turn.is_some());
    assert_eq!(running.block_on(apply_together(&running_store, &charge_plans)), [Ok(2)]);
}

#[tokio::test]
async fn every_counter_of_a_batch_may_have_a_limit_of_its_own() {
    let redis = RedisServer::start();
    let store = redis_store(&redis.url(), "", &ManualClock::new());
    let charge_plan = |amount: u64| plan_for(Key::new_internal(&amount.to_string(), 0), sliding(amount));
    let charge_plans: Vec<_> = (0..500).map(charge_plan).collect();
    for round in 1..=3 {
        let expected: Vec<_> = (0..500).map(|amount: u64| Ok(amount.min(round))).collect();
        assert_eq!(apply_together(&store, &charge_plans).await, expected);
    }
}

#[tokio::test]
async fn a_value_that_only_resembles_a_counter_is_reported_and_left_alone() {
    let (redis, clock) = (RedisServer::start(), ManualClock::new());
    let store = redis_store(&redis.url(), "", &clock);
    let mut time = MessagePackWriter::default();
    time.write_number(clock.now().0);
    let time = &time.into_bytes()[..];
    let values: [&[&[u8]]; 10] = [
        &[b""],
        &[b"eleven byte"],
        &[b"\x92", time, b"\xff"],
        &[b"\x92", time, b"\xc3"],
        &[b"\x92", time, b"\x01\x01"],
        &[b"\x92", time, b"\xca\x3f\xc0\x00\x00"],
        &[b"\x94", time, b"\x01"],
        &[b"\x93\xff\x00", time],
        &[b"\x93\x01\xa1x", time],
        &[b"\xdc\xff\xff", time, b"\x01"],
    ];
    let rate = RateLimit::new(10, PERIOD, 10);
    let distinct = DistinctLimit { amount: 5, period: PERIOD };
    let conversion = ConversionLimit { percent: 30, after: 5, period: PERIOD };
    for algorithm in [sliding(10), sliding(1000), rate.into(), distinct.into(), conversion.into()] {
        for value in values.map(<[_]>::concat) {
            redis.query::<()>(&["FLUSHALL"]);
            let keys = ["before", "foreign", "after"].map(|name| Key::new_internal(name, 0));
            let name = RedisKeyspace::new("").redis_name(&keys[1]);
            redis::cmd("SET").arg(&name).arg(&value).exec(&mut redis.connect()).unwrap();

            let results = apply_together(&store, &keys.map(|key| plan_for(key, algorithm.clone()))).await;
            assert_eq!(
                results,
                [Ok(1), Err(StoreError::Malformed("#foreign".into())), Ok(1)],
                "{algorithm:?} {value:?}"
            );
            assert_eq!(redis::cmd("GET").arg(&name).query(&mut redis.connect()), Ok(value), "{algorithm:?}");
        }
    }
}
