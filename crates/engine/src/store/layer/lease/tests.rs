//! Tests the lease layer over a memory backend, under a clock that the tests move.

use std::{
    collections::BTreeMap,
    future,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use parking_lot::Mutex;
use proptest::{collection::vec, prelude::*};
use tidegate_testkit::seeded_proptest_config;

use super::{QuotaLeaseLayer, QuotaLeaseManager};
use crate::{
    limit::{Algorithm, Clock, FixedWindowLimit, PlanId, WaitTime, WindowCalendar},
    store::{
        Charge, ChargeEffect, ChargePlan, ChargePlanMode, CounterPlacement, CounterReading, CounterReadings, Key,
        KeyBuilder, MemoryStore, Receipt, RedeemedTicket, Store, StoreError, StoreFuture, TicketRenewalFn, TimeSource,
        ticket,
    },
    test_support::ManualClock,
};

#[derive(Clone, Copy, Debug, PartialEq)]
enum HomeStoreHealth {
    Up,
    Failing,
    Hanging,
}

/// Wraps a memory backend, records how much quota each lease call asks for, and fails on demand.
struct FlakyHomeStore {
    memory: MemoryStore,
    health: Mutex<HomeStoreHealth>,
    requested_chunk_sizes: Mutex<Vec<u64>>,
}

impl Store for FlakyHomeStore {
    fn apply<'a>(&'a self, charge_plan: &'a Arc<ChargePlan>, deadline: Instant) -> StoreFuture<'a, CounterReadings> {
        let chunks = charge_plan
            .charges
            .iter()
            .filter(|charge| charge_plan.mode == ChargePlanMode::Decide && charge.effect == ChargeEffect::Charge);
        self.requested_chunk_sizes.lock().extend(chunks.map(|chunk| chunk.cost));
        match *self.health.lock() {
            HomeStoreHealth::Up => self.memory.apply(charge_plan, deadline),
            HomeStoreHealth::Failing => Box::pin(future::ready(Err(unreachable_error()))),
            HomeStoreHealth::Hanging => Box::pin(future::pending()),
        }
    }

    fn redeem_ticket(&self, ticket: Key, deadline: Instant) -> StoreFuture<'_, Vec<RedeemedTicket<'_>>> {
        self.memory.redeem_ticket(ticket, deadline)
    }

    fn renew_ticket<'a>(
        &'a self,
        ticket: &'a Key,
        renewal: TicketRenewalFn<'a>,
        deadline: Instant,
    ) -> StoreFuture<'a, bool> {
        self.memory.renew_ticket(ticket, renewal, deadline)
    }

    fn get_and_set<'a>(
        &'a self,
        key: &'a Key,
        value: &'a [u8],
        lifetime: Duration,
        deadline: Instant,
    ) -> StoreFuture<'a, Option<Vec<u8>>> {
        self.memory.get_and_set(key, value, lifetime, deadline)
    }
}

fn unreachable_error() -> StoreError {
    StoreError::Unreachable("connection refused".into())
}

fn distant_deadline() -> Instant {
    Instant::now() + Duration::from_secs(30)
}

/// Holds three instances that lease quota from one per-minute counter. The clock starts as a minute begins.
struct LeasingFleet {
    instances: [QuotaLeaseLayer; 3],
    home: Arc<FlakyHomeStore>,
    clock: Arc<ManualClock>,
    limit: u64,
    chunk_size: u64,
}

impl LeasingFleet {
    fn new(limit: u64, chunk_size: u64) -> Self {
        let clock = ManualClock::new();
        let memory = MemoryStore::new(1000.try_into().unwrap(), clock.clone());
        let home = Arc::new(FlakyHomeStore {
            memory,
            health: Mutex::new(HomeStoreHealth::Up),
            requested_chunk_sizes: Mutex::default(),
        });
        let instances = [(); 3].map(|()| QuotaLeaseLayer {
            leases: QuotaLeaseManager::new(home.clone(), TimeSource::simulated(clock.clone())),
            home_store: home.clone(),
            ticket_store: home.clone(),
        });
        Self { instances, home, clock, limit, chunk_size }
    }

    fn charge(&self, cost: u64) -> Charge {
        let algorithm = Algorithm::Fixed(FixedWindowLimit::new(self.limit, WindowCalendar::Epoch(60)));
        let key = KeyBuilder::new("d:r:fixed.1m").finish();
        Charge { placement: CounterPlacement::Leased(self.chunk_size), ..Charge::new(key, algorithm, cost) }
    }

    fn charge_plan(&self, cost: u64) -> Arc<ChargePlan> {
        ChargePlan::from_charges(vec![self.charge(cost)], ChargePlanMode::Decide)
    }

    async fn spend_with_deadline(
        &self,
        instance: usize,
        cost: u64,
        deadline: Instant,
    ) -> Result<CounterReading, StoreError> {
        Ok(self.instances[instance].apply(&self.charge_plan(cost), deadline).await?[0].unwrap())
    }

    /// Makes one request, and then waits for any refill that the request started.
    async fn spend(&self, instance: usize, cost: u64) -> Result<CounterReading, StoreError> {
        let reading = self.spend_with_deadline(instance, cost, distant_deadline()).await;
        self.instances[instance].leases.await_refills().await;
        reading
    }

    /// Makes `requests` requests of cost 1, one after another, and returns how many were allowed.
    async fn count_allowed(&self, instance: usize, requests: usize) -> usize {
        let mut allowed = 0;
        for _ in 0..requests {
            allowed += usize::from(self.spend(instance, 1).await.is_ok_and(|reading| reading.cost_fits));
        }
        allowed
    }

    async fn undo(&self, instance: usize, reading: CounterReading) {
        let charge_plan = self.charge_plan(reading.cost_added_by_charge);
        self.instances[instance].undo(&charge_plan, &[Some(reading)], distant_deadline()).await.unwrap();
    }

    async fn used_in_home_store(&self) -> u64 {
        let read = ChargePlan::from_charges(vec![self.charge(0)], ChargePlanMode::DryRun);
        self.home.memory.apply(&read, distant_deadline()).await.unwrap()[0].unwrap().used
    }

    fn take_requested_chunks(&self) -> Vec<u64> {
        std::mem::take(&mut self.home.requested_chunk_sizes.lock())
    }

    fn set_health(&self, health: HomeStoreHealth) {
        *self.home.health.lock() = health;
    }

    fn advance_millis(&self, millis: u64) {
        self.clock.set(self.clock.now() + Duration::from_millis(millis));
    }
}

fn new_runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap()
}

#[test]
fn a_refill_needs_neither_the_main_thread_nor_its_connection() {
    let (stalled_main_runtime, fleet) = (new_runtime(), LeasingFleet::new(1000, 100));
    let _guard = stalled_main_runtime.enter();
    let mut main_thread = LeasingFleet::new(1000, 100);
    main_thread.set_health(HomeStoreHealth::Hanging);
    main_thread.instances[0].home_store = fleet.home.clone();

    assert_eq!(new_runtime().block_on(main_thread.count_allowed(0, 120)), 120);
    assert_eq!((fleet.take_requested_chunks(), main_thread.take_requested_chunks()), (vec![100, 100], vec![]));
}

#[test]
fn a_worker_that_stops_during_a_refill_leaves_the_lease_usable() {
    let fleet = LeasingFleet::new(1000, 100);
    new_runtime().block_on(async {
        assert_eq!(fleet.count_allowed(0, 49).await, 49);
        fleet.set_health(HomeStoreHealth::Hanging);
        assert!(fleet.spend_with_deadline(0, 1, distant_deadline()).await.unwrap().cost_fits);
    });
    fleet.set_health(HomeStoreHealth::Up);
    new_runtime().block_on(async {
        assert_eq!(fleet.count_allowed(0, 70).await, 70);
        fleet.instances[0].leases.return_all().await;
        assert_eq!(fleet.used_in_home_store().await, 120);
    });
}

#[tokio::test]
async fn the_next_chunk_is_fetched_when_half_a_chunk_is_left() {
    let fleet = LeasingFleet::new(1000, 100);
    assert_eq!(fleet.count_allowed(0, 49).await, 49);
    assert_eq!((fleet.take_requested_chunks(), fleet.used_in_home_store().await), (vec![100], 100));
    assert_eq!(fleet.spend(0, 1).await.unwrap().remaining, 950);
    assert_eq!((fleet.take_requested_chunks(), fleet.used_in_home_store().await), (vec![100], 200));
}

#[tokio::test]
async fn a_chunk_is_at_most_a_quarter_of_the_unleased_remainder() {
    let fleet = LeasingFleet::new(100, 100);
    assert_eq!(fleet.count_allowed(0, 120).await, 100);
    assert_eq!(fleet.take_requested_chunks(), [25, 19, 14, 11, 8, 6, 5, 3, 3, 2, 1, 1, 1, 1]);
}

#[tokio::test]
async fn a_cost_above_the_chunk_size_gets_a_chunk_that_covers_it() {
    let fleet = LeasingFleet::new(1000, 10);
    assert_eq!(fleet.spend(0, 35).await.unwrap().cost_added_by_charge, 35);
    assert_eq!(fleet.take_requested_chunks(), [35, 10]);
    assert_eq!(fleet.spend(0, 1001).await.unwrap().retry_after, WaitTime::Never);
}

#[tokio::test]
async fn waiting_requests_share_one_refill_and_enlarge_the_next_up_to_the_chunk_size() {
    let fleet = LeasingFleet::new(100, 50);
    let readings = join_all((0..60).map(|_| fleet.spend_with_deadline(0, 1, distant_deadline()))).await;
    assert!(readings.into_iter().all(|reading| reading.unwrap().cost_fits));
    assert_eq!(fleet.take_requested_chunks(), [25, 50]);
}

#[tokio::test]
async fn a_dry_run_takes_no_chunk_and_spends_nothing() {
    let fleet = LeasingFleet::new(1000, 100);
    let dry_run = ChargePlan::from_charges(vec![fleet.charge(1)], ChargePlanMode::DryRun);
    let remaining =
        async || fleet.instances[0].apply(&dry_run, distant_deadline()).await.unwrap()[0].unwrap().remaining;
    assert_eq!((remaining().await, fleet.used_in_home_store().await), (1000, 0));
    fleet.spend(0, 7).await.unwrap();
    assert_eq!([remaining().await, remaining().await], [993; 2]);
}

#[tokio::test]
async fn an_exhausted_counter_is_read_again_after_one_second() {
    let fleet = LeasingFleet::new(100, 10);
    assert_eq!([fleet.count_allowed(0, 1).await, fleet.count_allowed(1, 100).await], [1, 90]);
    fleet.instances[0].leases.return_all().await;
    fleet.take_requested_chunks();

    fleet.advance_millis(999);
    assert_eq!(fleet.spend(1, 1).await.unwrap().retry_after, WaitTime::For(Duration::from_millis(59_001)));
    assert_eq!(fleet.take_requested_chunks(), [0; 0]);
    fleet.advance_millis(1);
    assert_eq!(fleet.count_allowed(1, 100).await, 9);
}

#[tokio::test]
async fn a_lease_is_returned_once_five_seconds_after_its_last_use() {
    let fleet = LeasingFleet::new(1000, 100);
    fleet.count_allowed(0, 9).await;
    fleet.advance_millis(3000);
    fleet.count_allowed(0, 1).await;
    for (millis, used) in [(4999, 100), (1, 10), (5000, 10)] {
        fleet.advance_millis(millis);
        fleet.instances[0].leases.return_idle().await;
        assert_eq!(fleet.used_in_home_store().await, used, "{millis}");
    }
}

#[tokio::test]
async fn shutdown_also_returns_a_chunk_that_is_still_being_fetched() {
    let fleet = LeasingFleet::new(1000, 100);
    fleet.spend_with_deadline(0, 60, distant_deadline()).await.unwrap();
    assert_eq!(fleet.take_requested_chunks(), [100]);
    fleet.instances[0].leases.return_all().await;
    assert_eq!((fleet.take_requested_chunks(), fleet.used_in_home_store().await), (vec![100], 60));
}

#[tokio::test]
async fn a_lease_is_neither_spent_in_the_next_window_nor_returned_to_it() {
    let fleet = LeasingFleet::new(1000, 100);
    for instance in [0, 1] {
        fleet.count_allowed(instance, 10).await;
    }
    fleet.advance_millis(59_999);
    assert_eq!(fleet.spend(0, 1).await.unwrap().reset_after, Duration::from_millis(1));
    assert_eq!(fleet.take_requested_chunks(), [100, 100]);

    fleet.advance_millis(1);
    assert_eq!(fleet.spend(0, 1).await.unwrap().remaining, 999);
    assert_eq!(fleet.take_requested_chunks(), [100]);
    for instance in &fleet.instances {
        instance.leases.return_all().await;
    }
    assert_eq!(fleet.used_in_home_store().await, 1);
}

#[tokio::test]
async fn a_reload_applies_a_higher_limit_and_a_new_chunk_size_at_once() {
    let mut fleet = LeasingFleet::new(10, 5);
    assert_eq!(fleet.count_allowed(0, 20).await, 10);
    fleet.take_requested_chunks();
    (fleet.limit, fleet.chunk_size) = (100, 20);
    assert_eq!(fleet.count_allowed(0, 1).await, 1);
    assert_eq!(fleet.take_requested_chunks(), [20]);
    assert_eq!(fleet.count_allowed(0, 100).await, 89);
}

#[tokio::test]
async fn a_reload_to_a_lower_limit_keeps_the_held_chunk_and_leases_no_more() {
    let mut fleet = LeasingFleet::new(1000, 100);
    fleet.count_allowed(0, 1).await;
    fleet.limit = 50;
    assert_eq!([fleet.count_allowed(0, 200).await, fleet.count_allowed(1, 1).await], [99, 0]);
    assert_eq!(fleet.used_in_home_store().await, 100);
}

#[tokio::test]
async fn an_undone_charge_goes_back_to_the_lease_only_within_its_window() {
    let fleet = LeasingFleet::new(1000, 100);
    let (early, late) = (fleet.spend(0, 7).await.unwrap(), fleet.spend(0, 5).await.unwrap());
    fleet.undo(0, early).await;
    assert_eq!((fleet.spend(0, 1).await.unwrap().used, fleet.used_in_home_store().await), (6, 100));

    fleet.advance_millis(60_000);
    fleet.spend(0, 10).await.unwrap();
    fleet.undo(0, late).await;
    assert_eq!(fleet.spend(0, 1).await.unwrap().used, 11);
}

#[tokio::test]
async fn another_instance_can_refund_a_leased_charge_by_its_ticket() {
    let fleet = LeasingFleet::new(1000, 100);
    let charges = vec![Charge { needs_receipt: true, ..fleet.charge(7) }];
    let ticket = ticket::new_ticket_key(&charges).unwrap();
    let charge_plan = ChargePlan {
        charges,
        ticket_key_and_lifetime: Some((ticket.clone(), Duration::from_mins(1))),
        ..ChargePlan::default()
    };
    fleet.instances[0].apply(&charge_plan.into(), distant_deadline()).await.unwrap();

    let redeemed = fleet.instances[1].redeem_ticket(ticket.clone(), distant_deadline()).await.unwrap();
    let [RedeemedTicket { receipts, store }] = &redeemed[..] else { panic!("expected one ticket") };
    assert_eq!(
        receipts.counted_costs,
        [Receipt { key: fleet.charge(7).key, cost: 7, plan: PlanId::DEFAULT, price_row: PlanId::DEFAULT }]
    );
    let refund = Charge { effect: ChargeEffect::Refund(receipts.charged_at), ..fleet.charge(7) };
    store.apply(&ChargePlan::from_charges(vec![refund], ChargePlanMode::Decide), distant_deadline()).await.unwrap();
    assert_eq!(fleet.used_in_home_store().await, 93);
    assert!(fleet.instances[0].redeem_ticket(ticket, distant_deadline()).await.unwrap().is_empty());
}

#[tokio::test]
async fn a_failing_home_store_is_retried_after_a_pause_while_the_held_chunk_is_spent() {
    let fleet = LeasingFleet::new(1000, 100);
    fleet.count_allowed(0, 1).await;
    fleet.set_health(HomeStoreHealth::Failing);
    assert_eq!(fleet.count_allowed(0, 200).await, 99);
    assert_eq!(fleet.take_requested_chunks(), [100, 100]);

    fleet.set_health(HomeStoreHealth::Up);
    fleet.advance_millis(99);
    assert_eq!(fleet.spend(0, 1).await, Err(unreachable_error()));
    fleet.advance_millis(1);
    assert_eq!(fleet.spend(0, 1).await.unwrap().used, 101);
}

#[tokio::test]
async fn an_idle_lease_is_kept_while_the_home_store_fails() {
    let fleet = LeasingFleet::new(1000, 100);
    fleet.count_allowed(0, 10).await;
    fleet.advance_millis(5000);
    for (health, used) in [(HomeStoreHealth::Failing, 100), (HomeStoreHealth::Up, 10)] {
        fleet.set_health(health);
        fleet.instances[0].leases.return_idle().await;
        assert_eq!(fleet.used_in_home_store().await, used, "{health:?}");
    }
}

#[tokio::test]
async fn a_slow_refill_causes_refusals_for_two_seconds_and_then_timeouts() {
    let fleet = LeasingFleet::new(1000, 100);
    fleet.count_allowed(0, 1).await;
    fleet.set_health(HomeStoreHealth::Hanging);
    fleet.advance_millis(1999);
    let refused = fleet.spend_with_deadline(0, 100, Instant::now()).await.unwrap();
    assert_eq!((refused.cost_fits, refused.retry_after), (false, WaitTime::For(Duration::from_secs(1))));
    fleet.advance_millis(1);
    assert_eq!(fleet.spend_with_deadline(0, 100, Instant::now()).await, Err(StoreError::TimedOut));
}

#[derive(Clone, Debug)]
enum LeasingFleetTestStep {
    /// The instance makes these requests concurrently, and does not wait for the refills that they start.
    Spend {
        instance: usize,
        costs: Vec<u64>,
    },
    SpendAndUndo {
        instance: usize,
        cost: u64,
    },
    ReturnIdle {
        instance: usize,
    },
    AdvanceMillis(u64),
    SetHealth(HomeStoreHealth),
}

fn any_fleet_action() -> impl Strategy<Value = LeasingFleetTestStep> {
    prop_oneof![
        8 => (0..3_usize, vec(1..12_u64, 1..8)).prop_map(|(instance, costs)| LeasingFleetTestStep::Spend { instance, costs }),
        1 => (0..3_usize, 1..12_u64).prop_map(|(instance, cost)| LeasingFleetTestStep::SpendAndUndo { instance, cost }),
        2 => (0..3_usize).prop_map(|instance| LeasingFleetTestStep::ReturnIdle { instance }),
        3 => (0..12_000_u64).prop_map(LeasingFleetTestStep::AdvanceMillis),
        1 => prop_oneof![3 => Just(HomeStoreHealth::Up), 1 => Just(HomeStoreHealth::Failing)].prop_map(LeasingFleetTestStep::SetHealth),
    ]
}

async fn check_spend_totals(limit: u64, chunk_size: u64, steps: Vec<LeasingFleetTestStep>) {
    let (fleet, mut allowed_by_minute) = (LeasingFleet::new(limit, chunk_size), BTreeMap::<_, u64>::new());
    let minute = || fleet.clock.now().unix_seconds() / 60;
    for step in steps {
        match step {
            LeasingFleetTestStep::Spend { instance, costs } => {
                let readings =
                    join_all(costs.iter().map(|&cost| fleet.spend_with_deadline(instance, cost, distant_deadline())));
                let allowed = readings
                    .await
                    .into_iter()
                    .zip(costs)
                    .filter(|(reading, _)| reading.as_ref().is_ok_and(|reading| reading.cost_fits));
                *allowed_by_minute.entry(minute()).or_default() += allowed.map(|(_, cost)| cost).sum::<u64>();
            }
            LeasingFleetTestStep::SpendAndUndo { instance, cost } => {
                if let Ok(reading) = fleet.spend(instance, cost).await {
                    fleet.undo(instance, reading).await;
                }
            }
            LeasingFleetTestStep::ReturnIdle { instance } => fleet.instances[instance].leases.return_idle().await,
            LeasingFleetTestStep::AdvanceMillis(millis) => fleet.advance_millis(millis),
            LeasingFleetTestStep::SetHealth(health) => fleet.set_health(health),
        }
    }
    assert!(allowed_by_minute.values().all(|&allowed| allowed <= limit), "{allowed_by_minute:?}");

    fleet.set_health(HomeStoreHealth::Up);
    for instance in &fleet.instances {
        instance.leases.return_all().await;
    }
    assert_eq!(fleet.used_in_home_store().await, allowed_by_minute.get(&minute()).copied().unwrap_or(0));
}

proptest! {
    #![proptest_config(seeded_proptest_config(300))]

    #[test]
    fn all_instances_together_never_exceed_the_limit_and_return_all_that_they_do_not_spend(
        limit in 1..400_u64,
        chunk_size in 1..80_u64,
        steps in vec(any_fleet_action(), 1..120),
    ) {
        new_runtime().block_on(check_spend_totals(limit, chunk_size, steps));
    }
}
