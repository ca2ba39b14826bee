//! Tests the alerts of customers' quotas and balances.

use std::time::Instant;

use foldhash::HashSet;
use futures_util::future::join_all;

use super::TestEngine;
use crate::{
    limit::Money,
    policy::EffectiveLimit,
    request::Cost,
    store::{Charge, ChargeEffect, ChargePlan, ChargePlanMode, Key},
};

const NO_ALERTS: [&str; 0] = [];

impl TestEngine {
    /// Makes requests one after the other, each with a `size` of its own, and returns the alerts that they raise.
    async fn alerts_after(&self, attributes: &str, requests: usize) -> Vec<String> {
        for size in 0..requests {
            self.check(&format!("{attributes} size={size}")).await;
        }
        let mut events = self.dispatch_and_take_alert_events().await;
        events.sort();
        events
    }

    async fn top_up_first_limit(&self, user: &str, amount: u64) {
        let domain = self.inner.domains.single_domain().unwrap();
        let limit = &domain.policy.rules[0].limits[0];
        let algorithm = EffectiveLimit::without_overrides(limit).algorithm().into_owned();
        let charge =
            Charge::new(Key::with_values(&limit.counter_prefix, user), algorithm, amount * Money::MICROS_PER_UNIT);
        let charges = vec![Charge { effect: ChargeEffect::Earn, is_eviction_exempt: true, ..charge }];
        self.inner
            .apply(&ChargePlan::from_charges(charges, ChargePlanMode::Decide), Instant::now(), None)
            .await
            .unwrap();
    }
}

on_every_store! {
    async fn each_kind_of_quota_alerts_once_a_period_against_the_customers_own_limit(engine) {
        let table = "{ by: plan, values: { free: 4, pro: 8, top: unlimited }, per: day }";
        let rate = "burst: { by: plan, values: { free: 3, pro: 7, top: 9 } }, rate";
        for kind in ["fixed", "starts: first_request, fixed", "budget", "sliding", rate, "of: size, distinct"] {
            let policy = format!("{{ alert_at: 50%, {kind}: {table} }}");
            // Redis expires a claim by its own clock, which the test cannot move.
            for _ in 0..if engine.redis.is_some() { 1 } else { 2 } {
                engine.load_limits(&policy);
                assert_eq!(engine.alerts_after("user=a plan=free", 2).await, ["50% at 2 user=a"], "{kind}");
                assert_eq!(engine.alerts_after("user=b plan=pro", 4).await, ["50% at 4 user=b"], "{kind}");
                assert_eq!(engine.alerts_after("user=c plan=top", 9).await, NO_ALERTS, "{kind}");
                assert_eq!(engine.alerts_after("user=a plan=free", 6).await, ["ceiling at 4 user=a"], "{kind}");
                // A reload forgets what the instance has seen, as another instance would not know it.
                engine.load_limits(&policy);
                engine.advance_secs(7200.0);
                assert_eq!(engine.alerts_after("user=a plan=free", 6).await, NO_ALERTS, "{kind}");
                engine.advance_secs(3.0 * 86_400.0);
            }
        }
    }

    async fn an_upgrade_alerts_again_only_when_use_crosses_the_new_level(engine) {
        engine.load_limits("{ fixed: { by: plan, values: { free: 4, plus: 5, pro: 10 }, per: day }, alert_at: 50% }, { sliding: 5/day }");
        assert_eq!(engine.alerts_after("user=a plan=free", 3).await, ["50% at 2 user=a"]);
        assert_eq!(engine.alerts_after("user=a plan=plus", 1).await, NO_ALERTS);
        assert_eq!(engine.alerts_after("user=a plan=pro", 3).await, ["50% at 5 user=a"]);
    }

    async fn a_balance_alerts_when_low_and_again_after_a_top_up_but_not_for_a_stranger(engine) {
        engine.load_limits("{ balance: 0, cost: 1 }");
        assert_eq!(engine.alerts_after("user=a", 2).await, NO_ALERTS);
        for _ in 0..2 {
            engine.top_up_first_limit("user=a", 10).await;
            assert_eq!(engine.alerts_after("user=a", 9).await, ["90% at 9 user=a"]);
            assert_eq!(engine.alerts_after("user=a", 3).await, ["ceiling at 10 user=a"]);
            engine.advance_secs(0.001);
        }
        engine.load_limits("{ balance: 0, cost: 1.5, alert_at: [2, 50%, 20] }");
        engine.top_up_first_limit("user=a", 5).await;
        assert_eq!(engine.alerts_after("user=a", 2).await, ["2 left at 3 user=a", "50% at 3 user=a"]);
        assert_eq!(engine.alerts_after("user=a", 3).await, ["ceiling at 4.5 user=a"]);
    }
}

#[tokio::test]
async fn a_flood_of_customers_alerts_loses_none_and_does_not_delay_a_shared_budgets() {
    const CUSTOMERS: usize = 9000;
    for mut engine in [TestEngine::on_memory(), TestEngine::on_redis()] {
        engine.load(
            "
            alerts: { webhook: 'http://127.0.0.1/hook' }
            rules:
              - { name: each, key: user, limits: [{ fixed: { by: plan, values: { pro: 2 }, default: 9, per: day }, alert_at: 50% }] }
              - { name: all, when: { size: all }, limits: [{ budget: 5/day }] }",
        );
        let customers: Vec<_> = (0..CUSTOMERS).map(|user| format!("user={user} plan=pro")).collect();
        for customers in customers.chunks(500) {
            join_all(customers.iter().map(|customer| engine.check(customer))).await;
        }
        engine.check_with_cost("size=all", Cost::new(5)).await;

        let store = engine.store_stack.backends().remove(0);
        let (mut dispatcher, mut delivered) = (engine.new_alert_dispatcher().with_incident_store(store), Vec::new());
        for round in 0..40 {
            engine.set_webhook_status(if round < 3 { 503 } else { 200 });
            dispatcher.tick().await;
            dispatcher.wait_for_deliveries().await;
            let events = engine.services.take_events();
            assert!(round > 0 || events[0] == "ceiling at 5");
            delivered.extend(events.into_iter().filter(|event| round >= 3 && event.starts_with("post")));
            engine.advance_secs(30.0);
        }
        assert_eq!([delivered.len(), delivered.iter().collect::<HashSet<_>>().len()], [CUSTOMERS + 1; 2]);
    }
}
