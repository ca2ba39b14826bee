//! Tests budget alerts: which levels alert after a ceiling changes, and how alerts are delivered to the webhook.

use std::{
    sync::atomic::Ordering,
    time::{Duration, Instant},
};

use tidegate_testkit::redis::RedisServer;

use super::TestEngine;
use crate::{
    engine::ReportedUsage,
    limit::{Algorithm, Clock, Money, SlidingWindowLimit},
    request::Cost,
    store::{Charge, ChargePlan, ChargePlanMode, KeyBuilder},
};

const NO_ALERTS: [&str; 0] = [];
const WEBHOOK_POLICY: &str = "
    alerts: { webhook: 'http://127.0.0.1/hook' }
    rules:
      - { name: all, unless: { plan: own }, limits: [{ budget: 10/day, alert_at: [50%, 80%] }] }
      - { name: each, when: { plan: own }, key: user, limits: [{ budget: 1/day }] }";

impl TestEngine {
    pub fn set_webhook_status(&self, status: u16) {
        self.services.webhook_status.store(status, Ordering::Relaxed);
    }

    /// Runs one round of alert delivery, and returns the bodies that were posted to the webhook, sorted.
    async fn deliver_alerts(&self) -> Vec<String> {
        let events = self.dispatch_and_take_alert_events().await;
        let mut posts: Vec<String> =
            events.iter().filter_map(|event| Some(event.strip_prefix("post ")?.into())).collect();
        posts.sort();
        posts
    }

    async fn spend_and_deliver_alerts(&self, amount: u64) -> Vec<String> {
        self.check_with_cost("user=a", Cost::new(amount)).await;
        self.deliver_alerts().await
    }

    fn first_budget_counter_prefix(&self) -> String {
        self.inner.domains.single_domain().unwrap().policy.rules[0].limits[0].counter_prefix.clone()
    }

    fn set_budget_ceiling(&self, ceiling: u64) {
        let limits = &self.inner.domains.overrides.limits;
        limits.set_budget_ceiling(&self.first_budget_counter_prefix(), Some(ceiling * Money::MICROS_PER_UNIT));
    }
}

on_every_store! {
    async fn alerts_show_a_raised_ceiling_and_do_not_repeat_passed_levels(engine) {
        engine.set_webhook_status(200);
        for policy in [WEBHOOK_POLICY.into(), WEBHOOK_POLICY.replace("name: all", "name: keyed, key: user")] {
            engine.load(&policy);
            assert_eq!(engine.spend_and_deliver_alerts(7).await, ["50% of budget 10/day"].map(|post| append_user_if_keyed(post, &policy)));
            engine.set_budget_ceiling(12);
            assert_eq!([engine.deliver_alerts().await, engine.spend_and_deliver_alerts(1).await], [NO_ALERTS; 2]);
            assert_eq!(engine.spend_and_deliver_alerts(2).await, [append_user_if_keyed("80% of budget 12/day", &policy)]);
            assert_eq!(engine.spend_and_deliver_alerts(2).await, [append_user_if_keyed("ceiling of budget 12/day", &policy)]);

            engine.inner.domains.overrides.limits.set_budget_ceiling(&engine.first_budget_counter_prefix(), None);
            engine.load(&policy.replace("10/day", "20/day"));
            assert_eq!([engine.deliver_alerts().await, engine.spend_and_deliver_alerts(1).await], [NO_ALERTS; 2]);
            assert_eq!(engine.spend_and_deliver_alerts(3).await, [append_user_if_keyed("80% of budget 20/day", &policy)]);
        }
    }

    async fn a_zero_ceiling_alerts_once_and_a_lowered_ceiling_alerts_only_new_levels(engine) {
        engine.set_webhook_status(200);
        engine.load(WEBHOOK_POLICY);
        assert_eq!(engine.spend_and_deliver_alerts(5).await, ["50% of budget 10/day"]);
        engine.set_budget_ceiling(0);
        assert_eq!(engine.deliver_alerts().await, ["ceiling of budget 0/day"]);
        engine.set_budget_ceiling(10);
        assert_eq!(engine.deliver_alerts().await, NO_ALERTS);
        engine.set_budget_ceiling(6);
        assert_eq!(engine.deliver_alerts().await, ["80% of budget 6/day"]);
    }

    async fn a_reported_cost_that_crosses_a_level_of_a_raised_ceiling_alerts(engine) {
        engine.set_webhook_status(200);
        engine.load(&WEBHOOK_POLICY.replace("80%]", "80%], cost: { reported: price, estimate: 5 }"));
        let (ticket, mut usage) = (engine.check("").await.ticket.unwrap(), ReportedUsage::default());
        assert_eq!(engine.deliver_alerts().await, ["50% of budget 10/day"]);
        engine.set_budget_ceiling(100);
        assert_eq!(engine.deliver_alerts().await, NO_ALERTS);
        usage.add("price", "50");
        engine.inner.settle(ticket.as_bytes(), 200, &usage).await.unwrap();
        assert_eq!(engine.deliver_alerts().await, ["50% of budget 100/day"]);
    }

    async fn an_alert_is_retried_with_backoff_until_the_webhook_accepts_it(engine) {
        engine.set_webhook_status(404);
        engine.load(WEBHOOK_POLICY);
        engine.check("plan=own user=a").await;
        // This user makes no further request, so the pending alert must survive the policy reload.
        engine.load(WEBHOOK_POLICY);
        let mut attempts = Vec::new();
        for second in 0..100 {
            attempts.extend(engine.deliver_alerts().await.iter().map(|_| second));
            engine.advance_secs(1.0);
        }
        assert_eq!(attempts, [0, 1, 2, 4, 8, 16, 32, 62, 92]);
        assert_eq!(engine.services.undelivered_alerts.load(Ordering::Relaxed), 1);

        engine.advance_secs(30.0 * 86_400.0);
        engine.set_webhook_status(200);
        assert_eq!(engine.deliver_alerts().await, ["ceiling of budget 1/day user=a"]);
        engine.advance_secs(60.0);
        assert_eq!(engine.deliver_alerts().await, NO_ALERTS);
        assert_eq!(engine.services.undelivered_alerts.load(Ordering::Relaxed), 0);
        assert!(engine.redis.iter().flat_map(RedisServer::keys).all(|key| !key.contains("#alerts")));
    }

    async fn an_alert_is_retried_after_the_instance_delivering_it_crashes(engine) {
        engine.load(WEBHOOK_POLICY);
        engine.check_with_cost("", Cost::new(5)).await;
        let mut crashed_delivery = engine.new_alert_dispatcher();
        crashed_delivery.tick().await;
        drop(crashed_delivery);
        engine.set_webhook_status(200);
        engine.advance_secs(14.0);
        assert_eq!(engine.deliver_alerts().await, NO_ALERTS);
        engine.advance_secs(1.0);
        assert_eq!(engine.deliver_alerts().await, ["50% of budget 10/day"]);
    }

    async fn a_queue_full_of_per_key_alerts_still_accepts_a_shared_budgets_alert(engine) {
        engine.set_webhook_status(503);
        engine.load(WEBHOOK_POLICY);
        // On a cluster each shard has its own alert queue, and a budget without a key uses the first shard.
        let in_first_shard = |user: &String| {
            let mut key = KeyBuilder::new("");
            key.push_value("user", user.as_bytes());
            key.finish().shard() == 0
        };
        let users: Vec<_> = (0_u32..).map(|user| user.to_string()).filter(in_first_shard).take(1030).collect();
        for users in users.chunks(500) {
            let check = async |user| engine.check(&format!("plan=own user={user}")).await;
            futures_util::future::join_all(users.iter().map(check)).await;
            engine.dispatch_and_take_alert_events().await;
        }
        // An endpoint that hides its shards has not shown them, because all these keys are in one slot.
        let cluster_info = |redis: &RedisServer| redis::cmd("CLUSTER").arg("INFO").exec(&mut redis.connect());
        let is_cluster = engine.redis.as_ref().is_some_and(|redis| cluster_info(redis).is_ok());
        let unqueued = engine.inner.domains.single_domain().unwrap().alert_watcher.unqueued.lock().len();
        assert_eq!(1030 - unqueued, if is_cluster { 64 } else { 1024 });
        let posts = [engine.spend_and_deliver_alerts(5).await, engine.deliver_alerts().await].concat();
        assert!(posts.contains(&"50% of budget 10/day".into()));

        // An alert that does not fit in the queue is still sent, so a working webhook receives it.
        engine.set_webhook_status(200);
        let user = (1_000_000..2_000_000).map(|user| user.to_string()).find(in_first_shard).unwrap();
        engine.check(&format!("plan=own user={user}")).await;
        assert!(engine.deliver_alerts().await.contains(&format!("ceiling of budget 1/day user={user}")));
    }
}

fn append_user_if_keyed(post: &str, policy: &str) -> String {
    format!("{post}{}", if policy.contains("keyed") { " user=a" } else { "" })
}

#[tokio::test]
async fn an_alert_claim_stored_as_a_sliding_counter_prevents_a_duplicate_alert() {
    for mut engine in [TestEngine::on_redis(), TestEngine::on_cluster()] {
        engine.set_webhook_status(200);
        engine.load(WEBHOOK_POLICY);
        let name = format!("alert.50.10000000.{}", engine.clock.now().unix_seconds());
        let once = Algorithm::Sliding(SlidingWindowLimit { amount: 1, period: Duration::from_hours(24) });
        let claim =
            Charge::new(KeyBuilder::new(&engine.first_budget_counter_prefix()).finish().with_suffix(&name), once, 1);
        engine
            .inner
            .apply(&ChargePlan::from_charges(vec![claim], ChargePlanMode::Decide), Instant::now(), None)
            .await
            .unwrap();
        assert_eq!(engine.spend_and_deliver_alerts(8).await, ["80% of budget 10/day"]);
        engine.set_budget_ceiling(11);
        assert_eq!(engine.deliver_alerts().await, NO_ALERTS);
    }
}

#[tokio::test]
async fn in_memory_a_waiting_alert_gets_a_last_try_at_shutdown() {
    for (status, events) in [(200, &["post 50% of budget 10/day"][..]), (503, &["post 50% of budget 10/day", "lost"])] {
        let mut engine = TestEngine::on_memory();
        engine.set_webhook_status(503);
        engine.load(WEBHOOK_POLICY);
        engine.spend_and_deliver_alerts(5).await;
        engine.set_webhook_status(status);
        engine.new_alert_dispatcher().shut_down(Duration::from_secs(30)).await;
        assert_eq!(engine.services.take_events(), events);
    }
}

#[tokio::test]
async fn a_charge_undone_because_a_leased_limit_refused_raises_no_alert() {
    let mut engine = TestEngine::on_redis();
    engine.load_limits("{ budget: 10/day, alert_at: 50% }, { budget: 0.5/week, lease: 0.1 }");
    // Each request is charged to the first budget before the leased budget refuses it. The concurrent requests
    // therefore push the first budget past its alert level until their charges are undone.
    assert_eq!(engine.count_allowed("user=a", 8).await, 0);
    assert_eq!(engine.dispatch_and_take_alert_events().await, NO_ALERTS);
}
