//! Tests limits whose numbers come from a table, windows that start at each key's own time, and retained windows.

use std::time::Duration;

use super::{TestEngine, request_with_attributes};
use crate::{
    engine::{Domain, InspectedCounter, UsageReport, WindowChoice},
    limit::{Clock, Time},
    request::{NormalizedValue, RequestAttributes},
    store::{Charge, ChargeEffect, ChargePlan, ChargePlanMode, background_store_call_deadline},
    test_support::parse_time,
};

const BY_PLAN: &str = "by: plan, values: { free: 2, pro: 5, enterprise: unlimited }, default: 1";
const MONTH_FROM_SIZE: &str = "{ fixed: 2/month, starts: { from: size } }";

impl TestEngine {
    fn set_date(&self, time: &str) {
        self.set_time(parse_time(time));
    }

    /// Returns when the window of the request's first limit ends.
    async fn window_end(&self, attributes: &str) -> Time {
        let seconds = self.check(attributes).await.reset_seconds_per_limit[0];
        self.clock.now() + Duration::from_secs(seconds)
    }

    /// Returns what a user has used in each window, newest first.
    pub async fn used_by_window(&self, user: &str) -> Vec<u64> {
        let domain = self.inner.domains.single_domain().unwrap();
        let limits = &domain.policy.rules[0].limits;
        let report = UsageReport::new(&self.inner, &self.store_stack, limits, WindowChoice::All, self.clock.now());
        let page = report.page_of_key(&self.counters_of_user(&domain, user), None).await.unwrap();
        page.rows.iter().map(|row| row.used).collect()
    }

    fn counters_of_user<'d>(&self, domain: &'d Domain, user: &str) -> Vec<InspectedCounter<'d>> {
        let (schema, request) = (&domain.policy.schema, request_with_attributes(user));
        self.inner.find_counters(domain, &RequestAttributes::new(schema, &request), schema.find("user").as_slice())
    }

    /// Returns the label and the remainder of each of a user's counters, as an operator who names no plan sees them.
    async fn inspect_user(&self, user: &str) -> Vec<(String, u64)> {
        let domain = self.inner.domains.single_domain().unwrap();
        let counters = self.counters_of_user(&domain, user);
        let statuses =
            self.inner.read_counters(counters).await.unwrap().into_iter().map(|counter| counter.limit_status);
        statuses.map(|status| (status.effective.describe(), status.reading.unwrap().remaining)).collect()
    }
}

on_every_store! {
    async fn a_count_survives_an_upgrade_and_a_downgrade(engine) {
        for limit in ["fixed", "sliding", "budget"].map(|kind| format!("{kind}: {{ {BY_PLAN}, per: day }}")).into_iter().chain([
            format!("fixed: {{ {BY_PLAN}, per: day }}, starts: first_request"),
            format!("concurrent: {{ {BY_PLAN} }}"),
            format!("balance: {{ {BY_PLAN} }}"),
        ]) {
            engine.load_limits(&format!("{{ {limit} }}"));
            let mut allowed = Vec::new();
            for plan in ["plan=unlisted", "", "plan=free", "plan=pro", "plan=free", "plan=enterprise", "plan=pro"] {
                allowed.push(engine.count_allowed(&format!("user=a {plan}"), 9).await);
            }
            assert_eq!(allowed, [1, 0, 1, 3, 0, 9, 0], "{limit}");
            assert_eq!(engine.count_allowed("user=b plan=enterprise", 3).await, 3);
            assert_eq!(engine.count_allowed("user=b plan=pro", 9).await, 2, "{limit}");
        }
    }

    async fn a_plain_number_can_become_a_table_and_back_without_losing_the_count(engine) {
        let mut allowed = Vec::new();
        for limit in ["3/day".into(), format!("{{ {BY_PLAN}, per: day }}"), "6/day".into(), "8/day, retain: 9d".into()] {
            engine.load_limits(&format!("{{ fixed: {limit} }}"));
            allowed.push(engine.count_allowed("user=a plan=pro", 9).await);
        }
        assert_eq!(allowed, [3, 2, 1, 2]);
    }

    async fn a_rate_takes_its_burst_from_the_plan_and_is_refunded_under_that_plan(engine) {
        let burst = "{ by: plan, values: { pro: 19 }, default: 1 }";
        engine.load_limits(&format!("{{ rate: {{ {BY_PLAN}, per: hour }}, burst: {burst}, refund_on: 5xx }}"));
        assert_eq!(engine.count_allowed("user=a plan=free", 30).await, 2);
        assert_eq!(engine.count_allowed("user=b plan=enterprise", 30).await, 30);
        let ticket = engine.check("user=c plan=pro").await.ticket;
        assert_eq!(engine.count_allowed("user=c plan=pro", 30).await, 19);
        assert!(engine.report_outcome(ticket.as_ref(), 500).await);
        assert_eq!(engine.count_allowed("user=c plan=pro", 30).await, 1);
    }

    async fn an_unlimited_distinct_limit_passes_more_values_than_it_remembers(engine) {
        engine.load_limits(&format!("{{ distinct: {{ {BY_PLAN}, per: day }}, of: size }}"));
        for size in 0..1005 {
            assert_eq!(engine.check(&format!("user=a plan=enterprise size={size}")).await, "allow");
        }
        assert_eq!(engine.check("user=a plan=pro size=new").await.status, 429);
    }

    async fn a_table_without_a_default_serves_only_its_values(engine) {
        engine.load_limits("{ fixed: { by: plan, values: { 'pro-*': 5 }, per: day } }");
        assert_eq!(engine.check("user=a plan=pro-eu").await.remaining_per_limit, [4]);
        assert_eq!(engine.check("user=a plan=free").await.message, "The request's plan is not served.");
        assert_eq!(engine.check("user=a").await.message, "The request has no plan.");
    }

    async fn an_operator_sees_the_plan_of_the_latest_request_even_if_it_was_refused(engine) {
        engine.load_limits(&format!("{{ fixed: {{ {BY_PLAN}, per: day }} }}, {{ sliding: {{ {BY_PLAN}, per: day }} }}"));
        assert_eq!(engine.count_allowed("user=a plan=pro", 3).await, 3);
        let row = |label: &str, remaining| (label.to_owned(), remaining);
        assert_eq!(engine.inspect_user("user=a").await, [row("fixed 5/day (pro)", 2), row("sliding 5/day (pro)", 2)]);
        assert_eq!(engine.check("user=a plan=free").await.status, 429);
        assert_eq!(engine.inspect_user("user=a").await[0], row("fixed 2/day (free)", 0));
        assert_eq!(engine.inspect_user("user=a plan=pro").await[0], row("fixed 5/day (pro)", 2));
        assert_eq!(engine.inspect_user("user=b").await[0], row("fixed 1/day (default)", 1));
    }

    async fn changing_the_day_never_gives_a_free_window(engine) {
        engine.load_limits(MONTH_FROM_SIZE);
        engine.set_date("2081-01-20T00:00Z");
        assert_eq!(engine.window_end("user=a size=15").await, parse_time("2081-02-15T00:00Z"));
        assert_eq!(engine.count_allowed("user=a size=20", 5).await, 1);
        assert_eq!(engine.window_end("user=a size=2081-01-21").await, parse_time("2081-02-15T00:00Z"));

        // The refused request's day is stored, and applies to requests that name none.
        engine.set_date("2081-02-15T00:00Z");
        assert_eq!(engine.window_end("user=a").await, parse_time("2081-03-21T00:00Z"));
        engine.set_date("2081-02-21T00:00Z");
        assert_eq!(engine.count_allowed("user=a", 5).await, 1);
        engine.set_date("2081-09-01T00:00Z");
        assert_eq!(engine.window_end("user=a").await, parse_time("2081-09-21T00:00Z"));
        assert_eq!(engine.window_end("user=b").await, parse_time("2081-10-01T00:00Z"));
    }

    async fn an_unreadable_day_is_named_and_counts_nothing(engine) {
        engine.load_limits(MONTH_FROM_SIZE);
        let refused = engine.check("user=a size=32").await;
        assert_eq!((&*refused.summary, &*refused.message), ("invalid r", "The request's size is not a day of the month, or a date such as 2027-03-15."));
        assert_eq!(engine.count_allowed("user=a size=31", 5).await, 2);
    }

    async fn first_request_opens_the_window(engine) {
        engine.load_limits("{ fixed: 2/minute, starts: first_request }");
        engine.advance_secs(50.0);
        assert_eq!(engine.check("user=a").await, "allow");
        engine.advance_secs(45.0);
        assert_eq!(engine.check("user=a").await, "allow");
        assert_eq!(engine.check("user=a").await, "reject r 15");
        engine.advance_secs(40.0);
        assert_eq!(engine.count_allowed("user=a", 5).await, 2);
        assert_eq!(engine.check("user=a").await, "reject r 60");
    }

    async fn a_late_refund_reaches_the_retained_window_that_was_charged(engine) {
        for starts in ["", ", starts: first_request"] {
            engine.load_limits(&format!("{{ fixed: 3/minute, retain: 1h, refund_on: 5xx{starts} }}"));
            let ticket = engine.check("user=a").await.ticket;
            assert_eq!(engine.count_allowed("user=a", 5).await, 2);
            engine.advance_secs(60.0);
            assert_eq!(engine.count_allowed("user=a", 5).await, 3);
            assert!(engine.report_outcome(ticket.as_ref(), 500).await);
            assert_eq!(engine.check("user=a").await.status, 429);
            assert_eq!(engine.used_by_window("user=a").await, [3, 2], "{starts}");
        }
    }

    async fn a_balance_never_refills_and_an_edit_of_the_policy_leaves_it_alone(engine) {
        engine.load_limits("{ balance: 1, cost: 0.25, refund_on: 5xx }");
        let ticket = engine.check("user=a").await.ticket;
        assert_eq!(engine.count_allowed("user=a", 9).await, 3);
        assert!(engine.report_outcome(ticket.as_ref(), 500).await);
        engine.advance_secs(5.0 * 366.0 * 86400.0);
        engine.load_limits("{ balance: 50, cost: { from: size } }");
        let refused = engine.check("user=a size=1").await;
        assert_eq!((&*refused.summary, refused.status, refused.remaining_per_limit), ("reject r", 402, vec![250_000]));
        assert_eq!(engine.check("user=b size=50").await, "allow");
    }

    async fn a_change_of_plan_takes_no_money_from_a_balance_and_gives_the_difference_once(engine) {
        engine.load_limits(&format!("{{ balance: {{ {BY_PLAN} }} }}"));
        let mut remaining = Vec::new();
        for plan in ["free", "pro", "free", "pro"] {
            remaining.push(engine.check(&format!("user=a plan={plan}")).await.remaining_per_limit[0] / 1_000_000);
        }
        assert_eq!(remaining, [1, 3, 2, 1]);
    }

    async fn a_top_up_ends_a_refusal_at_once(engine) {
        engine.load_limits("{ balance: 0, cost: 0.25 }");
        let (domain, request) = (engine.inner.domains.single_domain().unwrap(), request_with_attributes("user=a"));
        let mut top_up = engine.inner.decide(&domain, &request).await.unwrap().charge_plan.charges[0].clone();
        (top_up.effect, top_up.cost) = (ChargeEffect::Earn, 1_100_000);
        let top_up = ChargePlan::from_charges(vec![top_up], ChargePlanMode::Decide);
        for expected in [4, 4, 5] {
            engine.inner.store.apply(&top_up, background_store_call_deadline()).await.unwrap();
            assert_eq!(engine.count_allowed("user=a", 9).await, expected);
        }
        engine.inner.store.apply(&top_up, background_store_call_deadline()).await.unwrap();
        let take_back = vec![Charge { effect: ChargeEffect::TakeBack, cost: 900_000, ..top_up.charges[0].clone() }];
        let take_back = ChargePlan::from_charges(take_back, ChargePlanMode::Decide);
        let reading = engine.inner.store.apply(&take_back, background_store_call_deadline()).await.unwrap()[0].unwrap();
        assert_eq!((reading.used, reading.capacity), (0, 250_000));
    }
}

#[tokio::test]
async fn bandwidth_comes_from_the_plan() {
    let mut engine = TestEngine::on_memory();
    engine.load_limits("{ bandwidth: { download: { by: plan, values: { pro: 1M, top: unlimited }, default: 50k } } }");
    for (plan, expected) in [("free", Some(51_200)), ("pro", Some(1 << 20)), ("top", None)] {
        let rate = engine.check(&format!("user=a plan={plan}")).await.bandwidth.download_bytes_per_second;
        assert_eq!(rate.map(u64::from), expected);
    }
}

#[tokio::test]
async fn a_row_for_a_private_value_is_masked() {
    let mut engine = TestEngine::on_memory();
    engine.load(
        "
        attributes: { user: { type: email } }
        rules: [{ name: r, key: user, limits: [{ fixed: { by: user, values: { Ada@x.org: 7 }, per: day } }] }]",
    );
    assert_eq!(engine.inspect_user("user=ada@x.org").await, [("fixed 7/day (a***@x.org)".into(), 7)]);
}

#[test]
fn a_customers_name_keeps_its_letters_and_nothing_that_could_disturb_a_log() {
    let shown = |text: &[u8]| NormalizedValue::Text(text.into()).to_string();
    assert_eq!(shown("José 张三\n\u{202e}".as_bytes()), r"José 张三\n\u{202e}");
    assert_eq!(shown(b"a\xff"), r"a\xff");
}
