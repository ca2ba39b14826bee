//! Tests several instances that share one Redis, during and after an outage.

use std::time::Duration;

use tidegate_testkit::redis::RedisServer;
use tokio::sync::mpsc;

use super::{STORE_TIMEOUT, TestEngine, conversion::phone};
use crate::{store::OutageCacheSync, test_support::ManualClock};

const LIMITS_ALLOWING_100_REQUESTS: [&str; 8] = [
    "fixed: 100/day",
    "sliding: 100/day",
    "rate: 1/day, burst: 99",
    "fixed: { by: plan, values: { pro: 500 }, default: 100, per: day }, retain: 9d",
    "fixed: 100/day, starts: first_request",
    "fixed: 100/month, starts: { from: size }, retain: 90d",
    "budget: 0.0001/day, cost: 0.000001, starts: first_request, on_store_error: local",
    "balance: 0.0001, cost: 0.000001, on_store_error: local",
];

struct EngineFleet {
    instances: [TestEngine; 3],
    cache_syncs: Vec<OutageCacheSync>,
    redis: RedisServer,
}

impl EngineFleet {
    /// Starts three instances with one rule, and lets each instance learn that there are three.
    async fn start(limits: &str) -> Self {
        Self::start_with(|engine| engine.load_limits(limits)).await
    }

    async fn start_with(load_policy: impl Fn(&mut TestEngine)) -> Self {
        let (clock, redis) = (ManualClock::new(), RedisServer::start());
        let instances = [(); 3].map(|()| {
            let mut engine = TestEngine::connect(&redis.url(), None, clock.clone());
            load_policy(&mut engine);
            engine
        });
        let syncs = instances
            .iter()
            .flat_map(|instance| instance.store_stack.new_outage_cache_syncs(&mpsc::channel(1).0))
            .collect();
        let mut fleet = Self { instances, cache_syncs: syncs, redis };
        fleet.sync_outage_caches().await;
        fleet
    }

    /// Runs the background synchronization until every instance has written back its counts and read all events.
    async fn sync_outage_caches(&mut self) {
        for _ in 0..3 {
            self.instances[0].advance_secs(0.1);
            for sync in &mut self.cache_syncs {
                sync.sync_once().await;
            }
        }
    }

    /// Makes every decision miss its deadline, so that Redis never receives it and the local fallback decides.
    fn start_outage(&mut self) {
        for instance in &mut self.instances {
            (instance.inner.store_timeout, instance.expects_outage) = (Duration::ZERO, true);
        }
    }

    fn end_outage(&mut self) {
        for instance in &mut self.instances {
            instance.inner.store_timeout = STORE_TIMEOUT;
        }
    }

    async fn end_outage_and_sync(&mut self) {
        self.end_outage();
        self.sync_outage_caches().await;
    }

    /// Sends requests to the instances in rotation, and returns how many are allowed.
    async fn count_allowed(&self, attributes: &str, requests: usize) -> usize {
        let mut passed = 0;
        for instance in self.instances.iter().cycle().take(requests) {
            passed += instance.count_allowed(attributes, 1).await;
        }
        passed
    }

    async fn verdict_per_instance(&self, attributes: &str) -> [String; 3] {
        let [a, b, c] = &self.instances;
        let decisions = [a.check(attributes).await, b.check(attributes).await, c.check(attributes).await];
        decisions.map(|decision| decision.summary.split(' ').next().unwrap().into())
    }
}

#[tokio::test]
async fn in_an_outage_each_instance_allows_its_share_of_the_remaining_quota() {
    for kind in LIMITS_ALLOWING_100_REQUESTS {
        let mut fleet = EngineFleet::start(&format!("{{ {kind} }}")).await;
        // The first instance learns of the other instances' charges only when it reads the counter again.
        for instance in &fleet.instances {
            assert_eq!(instance.count_allowed("user=a", 30).await, 30);
        }
        fleet.sync_outage_caches().await;
        fleet.start_outage();
        assert_eq!(
            [fleet.count_allowed("user=a", 300).await, fleet.count_allowed("user=new", 30).await],
            [12, 30],
            "{kind}"
        );
        fleet.end_outage_and_sync().await;
        assert_eq!(
            [fleet.count_allowed("user=a", 9).await, fleet.count_allowed("user=new", 300).await],
            [0, 70],
            "{kind}"
        );
    }
}

#[tokio::test]
async fn in_an_outage_all_instances_together_keep_to_the_rate() {
    let mut fleet = EngineFleet::start("{ rate: 60/minute, burst: 29 }").await;
    assert_eq!(fleet.count_allowed("user=a", 60).await, 30);
    fleet.start_outage();
    let mut passed = 0;
    for _ in 0..90 {
        fleet.instances[0].advance_secs(1.0);
        passed += fleet.count_allowed("user=a", 6).await;
    }
    assert_eq!(passed, 90);
}

#[tokio::test]
async fn a_known_value_still_passes_a_full_distinct_limit() {
    let mut fleet = EngineFleet::start("{ distinct: 4/day, of: plan }").await;
    fleet.count_allowed("user=a plan=1", 3).await;
    fleet.start_outage();
    let first = &fleet.instances[0];
    for (plan, passes) in [(2, 1), (3, 0), (1, 1), (2, 1)] {
        assert_eq!(first.count_allowed(&format!("user=a plan={plan}"), 1).await, passes, "{plan}");
    }
    fleet.end_outage_and_sync().await;
    assert_eq!(fleet.instances[1].check("user=a plan=2").await.remaining_per_limit, [2]);
}

#[tokio::test]
async fn a_slot_whose_outcome_may_go_to_another_instance_lasts_a_second() {
    let mut fleet = EngineFleet::start("{ concurrent: 5 }").await;
    fleet.start_outage();
    for _ in 0..3 {
        assert_eq!(fleet.count_allowed("user=a", 9).await, 6);
        fleet.instances[0].advance_secs(1.0);
    }
}

#[tokio::test]
async fn exceeding_an_instances_share_rejects_and_exceeding_the_whole_limit_bans() {
    let mut fleet = EngineFleet::start("{ sliding: 6/day, action: ban, for: 1h }").await;
    fleet.start_outage();
    let mut verdicts = Vec::new();
    for _ in 0..8 {
        verdicts.push(fleet.instances[0].check("user=a").await.summary.split(' ').next().unwrap().to_owned());
    }
    assert_eq!(verdicts, ["allow", "allow", "reject", "reject", "reject", "reject", "ban", "ban"]);

    fleet.end_outage_and_sync().await;
    assert_eq!(fleet.verdict_per_instance("user=a").await, ["ban"; 3]);
    fleet.instances[0].advance_secs(3600.0);
    assert_eq!(fleet.count_allowed("user=a", 7).await, 6, "the ban has cleared its counter");
}

#[tokio::test]
async fn bans_and_counter_resets_reach_every_instance_before_an_outage() {
    let mut fleet = EngineFleet::start("{ sliding: 3/day, action: ban, for: 1h, reset_on: 2xx }").await;
    assert_eq!(fleet.instances[0].count_allowed("user=banned", 4).await, 3);
    fleet.count_allowed("user=cleared", 2).await;
    fleet.instances[2].check_and_report("user=cleared", 200).await;
    fleet.sync_outage_caches().await;
    fleet.start_outage();
    assert_eq!(fleet.verdict_per_instance("user=banned").await, ["ban"; 3]);
    assert_eq!(fleet.verdict_per_instance("user=cleared").await, ["allow"; 3]);
}

#[tokio::test]
async fn quota_spent_in_an_outage_stays_spent_before_the_write_back() {
    let mut fleet = EngineFleet::start("{ sliding: 1/minute }").await;
    fleet.start_outage();
    assert_eq!(fleet.instances[0].check("user=a").await, "allow");
    fleet.end_outage();
    assert_eq!(fleet.instances[0].check("user=a").await, "reject r 60");
}

#[tokio::test]
async fn a_ticket_from_an_outage_refunds_before_and_after_the_write_back() {
    for kind in LIMITS_ALLOWING_100_REQUESTS {
        let mut fleet = EngineFleet::start(&format!("{{ {kind}, refund_on: 5xx }}")).await;
        fleet.start_outage();
        fleet.instances[0].check_and_report("user=a", 500).await;
        fleet.instances[0].check_and_report("user=a", 200).await;
        let ticket = fleet.instances[0].check("user=a").await.ticket;
        fleet.end_outage_and_sync().await;
        assert!(fleet.instances[0].report_outcome(ticket.as_ref(), 500).await);
        assert_eq!(fleet.instances[1].check("user=a").await.remaining_per_limit, [98], "{kind}");
    }
}

#[tokio::test]
async fn what_a_past_window_admitted_is_not_charged_to_the_next() {
    let mut fleet = EngineFleet::start("{ fixed: 100/minute }, { sliding: 100/minute }, { fixed: 100/day }").await;
    fleet.start_outage();
    assert_eq!(fleet.count_allowed("user=a", 30).await, 30);
    fleet.instances[0].advance_secs(61.0);
    fleet.end_outage_and_sync().await;
    assert_eq!(fleet.instances[0].check("user=a").await.remaining_per_limit, [99, 99, 69]);
}

#[tokio::test]
async fn a_budget_that_redis_loses_is_restored_to_the_highest_known_spend() {
    for loses_all in [true, false] {
        let mut fleet = EngineFleet::start("{ budget: 100/month }").await;
        assert_eq!(
            [
                fleet.instances[0].count_allowed("user=a", 50).await,
                fleet.instances[1].count_allowed("user=a", 40).await
            ],
            [50, 40]
        );
        let lost = if loses_all { vec!["FLUSHALL".into()] } else { [vec!["DEL".into()], fleet.redis.keys()].concat() };
        fleet.redis.query::<()>(&lost.iter().map(String::as_str).collect::<Vec<_>>());
        fleet.instances[0].advance_secs(0.01);
        // Instance 2 never saw the lost budget and restarts it from zero. Instance 0 then decides, having seen only 50
        // of the 90 that were spent.
        assert_eq!(
            [fleet.instances[2].count_allowed("user=a", 1).await, fleet.instances[0].count_allowed("user=a", 1).await],
            [1, 1]
        );
        fleet.sync_outage_caches().await;
        assert_eq!(fleet.count_allowed("user=a", 100).await, 10, "{loses_all}");
    }
}

#[tokio::test]
async fn a_spent_budget_that_redis_loses_admits_nothing_and_a_refund_stays() {
    let mut fleet = EngineFleet::start("{ budget: 3/month, refund_on: 5xx }").await;
    fleet.count_allowed("user=a", 2).await;
    let ticket = fleet.instances[2].check("user=a").await.ticket;
    fleet.sync_outage_caches().await;
    fleet.instances[2].report_outcome(ticket.as_ref(), 500).await;
    fleet.sync_outage_caches().await;
    assert_eq!(fleet.instances[0].count_allowed("user=a", 3).await, 1);
    fleet.redis.query::<()>(&["FLUSHALL"]);
    assert_eq!(fleet.instances[0].count_allowed("user=a", 3).await, 0);
}

#[tokio::test]
async fn earned_room_is_shared_out_in_an_outage_and_its_spending_is_written_back() {
    let mut fleet = EngineFleet::start_with(|engine| engine.load_conversion("conversion: 25%, after: 6")).await;
    for (number, instance) in fleet.instances.iter().cycle().take(9).enumerate() {
        assert_eq!(instance.send_to(number).await, "allow");
        assert!(instance.report_verified(number).await);
    }
    for instance in &fleet.instances {
        assert_eq!(instance.room().await, 6 + 9 * 3);
    }
    fleet.start_outage();
    assert_eq!(fleet.count_allowed(&phone(100), 60).await, 33);
    fleet.end_outage_and_sync().await;
    assert_eq!(fleet.instances[0].room().await, 0);
}

#[tokio::test]
async fn a_send_from_an_outage_earns_once_and_is_refunded_once() {
    let mut fleet = EngineFleet::start_with(|engine| engine.load_conversion("conversion: 25%, after: 9")).await;
    fleet.start_outage();
    assert_eq!(fleet.instances[0].send_to(0).await, "allow");
    let undelivered = fleet.instances[0].send_to(1).await.ticket;
    fleet.end_outage_and_sync().await;
    assert_eq!(fleet.instances[1].room().await, 7);

    assert_eq!(
        [fleet.instances[0].report_verified(0).await, fleet.instances[0].report_verified(0).await],
        [true, false]
    );
    assert!(fleet.instances[0].report_undelivered(undelivered).await);
    fleet.sync_outage_caches().await;
    assert_eq!(fleet.instances[1].room().await, 9 + 3);
}

#[tokio::test]
async fn usage_from_an_outage_reaches_a_retained_window_that_has_ended() {
    for starts in ["", ", starts: first_request"] {
        let mut fleet = EngineFleet::start(&format!("{{ fixed: 100/minute, retain: 1h{starts} }}")).await;
        assert_eq!(fleet.count_allowed("user=a", 20).await, 20);
        fleet.sync_outage_caches().await;
        fleet.start_outage();
        assert_eq!(fleet.count_allowed("user=a", 7).await, 7);
        fleet.instances[0].advance_secs(61.0);
        assert_eq!(fleet.count_allowed("user=a", 5).await, 5);
        fleet.end_outage_and_sync().await;
        fleet.sync_outage_caches().await;
        assert_eq!(fleet.instances[0].used_by_window("user=a").await, [5, 27], "{starts}");
    }
}

#[tokio::test]
async fn a_client_that_has_used_only_an_instances_share_waits_at_most_a_minute() {
    let mut fleet = EngineFleet::start("{ fixed: 30/month }").await;
    fleet.start_outage();
    assert_eq!(fleet.instances[0].count_allowed("user=a", 10).await, 10);
    assert_eq!(fleet.instances[0].check("user=a").await, "reject r 60");
}
