//! Tests usage reports: which windows they cover, and that a scan has every counter exactly once.

use std::collections::BTreeSet;

use jiff::Timestamp;
use tidegate_testkit::{cluster::RedisCluster, process::eventually};

use super::{TestEngine, request_with_attributes};
use crate::{
    engine::{KeyUsage, MissingWindows, UsageReport, UsageReportError, WindowChoice, WindowChoice::*},
    limit::{Clock, Time},
    request::RequestAttributes,
    store::{CounterScanCursor, CounterScanError},
    test_support::{ManualClock, parse_time},
};

/// Holds a report on the first rule, and reads it a page at a time.
struct Pages<'e> {
    engine: &'e TestEngine,
    choice: WindowChoice,
    /// These attributes name one key. Without any, the report has all keys.
    attributes: &'e str,
    as_of: Time,
    position: Option<Vec<u64>>,
    rows: Vec<String>,
}

impl Pages<'_> {
    /// Returns whether another page follows.
    async fn read_next(&mut self) -> Result<bool, UsageReportError> {
        let (engine, stores) = (&self.engine.inner, &self.engine.store_stack);
        let domain = engine.domains.single_domain().unwrap();
        let (schema, rule) = (&domain.policy.schema, &domain.policy.rules[0]);
        let report = UsageReport::new(engine, stores, &rule.limits, self.choice, self.as_of);
        let page = if self.attributes.is_empty() {
            report.page_of_all_keys(self.position.as_deref()).await?
        } else {
            let request = request_with_attributes(self.attributes);
            let counters = engine.find_counters(&domain, &RequestAttributes::new(schema, &request), &rule.key[0]);
            report.page_of_key(&counters, self.position.as_deref()).await?
        };
        self.rows.extend(page.rows.iter().map(summarize));
        self.position = page.next_position;
        Ok(self.position.is_some())
    }

    async fn read_rest(&mut self) -> Result<(), UsageReportError> {
        while self.read_next().await? {}
        Ok(())
    }

    fn assert_has_each_user_once(&self, users: usize) {
        assert_eq!((self.rows.len(), self.rows.iter().collect::<BTreeSet<_>>().len()), (users, users));
    }
}

/// Writes a row such as `user=a 3/5 pro 01-15..02-15`.
fn summarize(KeyUsage { key, window, used, allowed, plan, .. }: &KeyUsage<'_>) -> String {
    let day = |time: Time| Timestamp::from_microsecond(time.0.cast_signed()).unwrap().strftime("%m-%d");
    let allowed = allowed.map_or_else(|| "unlimited".into(), |allowed| allowed.to_string());
    format!(
        "{} {used}/{allowed} {} {}..{}",
        key.attribute_values(),
        plan.unwrap_or("-"),
        day(window.start),
        day(window.end)
    )
}

fn month(first: &str, next: &str) -> WindowChoice {
    EndingBetween(parse_time(&format!("2080-{first}-01T00:00Z")), parse_time(&format!("2080-{next}-01T00:00Z")))
}

impl TestEngine {
    fn set_day(&self, day: &str) {
        self.set_time(parse_time(&format!("2080-{day}T12:00Z")));
    }

    fn pages<'e>(&'e self, choice: WindowChoice, attributes: &'e str) -> Pages<'e> {
        Pages { engine: self, choice, attributes, as_of: self.clock.now(), position: None, rows: Vec::new() }
    }

    async fn usage_of(&self, attributes: &str, choice: WindowChoice) -> Vec<String> {
        let mut pages = self.pages(choice, attributes);
        pages.read_rest().await.unwrap();
        pages.rows
    }

    async fn sorted_usage(&self, choice: WindowChoice) -> Vec<String> {
        let mut rows = self.usage_of("", choice).await;
        rows.sort();
        rows
    }

    fn omissions(&self, choice: WindowChoice) -> Vec<MissingWindows> {
        let domain = self.inner.domains.single_domain().unwrap();
        let limits = &domain.policy.rules[0].limits;
        let report = UsageReport::new(&self.inner, &self.store_stack, limits, choice, self.clock.now());
        report.omitted_limits.iter().map(|&(_, reason)| reason).collect()
    }

    async fn charge_users(&self, users: std::ops::Range<usize>) {
        let checks = users.map(|user| async move { self.check(&format!("user={user}")).await });
        assert!(futures_util::future::join_all(checks).await.iter().all(|decision| *decision == "allow"));
    }
}

on_every_store! {
    async fn an_ended_window_has_what_was_admitted_less_refunds_and_its_own_limit(engine) {
        let limits = |pro| format!(
            "{{ fixed: {{ by: plan, values: {{ pro: {pro}, top: unlimited }}, default: 2, per: month }}, retain: 60d,
                refund_on: 5xx }}, {{ sliding: 99/hour }}"
        ).replace('\n', "");
        engine.load_limits(&limits(5));
        let ticket = engine.check("user=a plan=pro").await.ticket;
        for attributes in ["user=a plan=pro", "user=b", "user=c plan=top"] {
            engine.count_allowed(attributes, 7).await;
        }
        assert!(engine.report_outcome(ticket.as_ref(), 500).await);
        engine.set_day("02-02");
        engine.check("user=a plan=pro").await;
        engine.load_limits(&limits(9));

        let january = ["user=a 4/5 pro 01-01..02-01", "user=b 2/2 - 01-01..02-01", "user=c 7/unlimited top 01-01..02-01"];
        let mid_january = parse_time("2080-01-15T00:00Z");
        for choice in [Previous, month("01", "02"), OpenBetween(mid_january, Time(mid_january.0 + 1))] {
            assert_eq!(engine.sorted_usage(choice).await, january, "{choice:?}");
        }
        assert_eq!(engine.sorted_usage(Current).await, ["user=a 1/9 pro 02-01..03-01"]);
        assert_eq!(engine.usage_of("user=a", All).await, ["user=a 1/9 pro 02-01..03-01", january[0]]);
        assert_eq!(engine.usage_of("user=a", Previous).await, [january[0]]);

        engine.set_day("04-02");
        assert_eq!(engine.sorted_usage(All).await, ["user=a 1/5 pro 02-01..03-01"]);
        assert_eq!(engine.sorted_usage(Previous).await, [""; 0]);
        assert_eq!(engine.omissions(month("01", "02")), [MissingWindows::Expired(parse_time("2080-02-02T12:00Z"))]);
    }

    async fn an_unused_window_has_the_given_plan_or_else_the_latest(engine) {
        let table = "by: plan, values: { pro: 5, top: 9 }, default: 2";
        engine.load_limits(&format!("{{ fixed: {{ {table}, per: day }} }}, {{ fixed: {{ {table}, per: month }}, retain: 60d }}"));
        engine.check("user=a plan=pro").await;
        engine.set_day("02-02");
        let rows = |text: &str| [format!("{text} 02-02..02-03"), format!("{text} 02-01..03-01")];
        assert_eq!(engine.usage_of("user=a", Current).await, rows("user=a 0/5 pro"));
        assert_eq!(engine.usage_of("user=a plan=top", Current).await, rows("user=a 0/9 top"));
        assert_eq!(engine.usage_of("user=b", Current).await, rows("user=b 0/2 -"));
        assert_eq!(engine.sorted_usage(Current).await, [""; 0]);
        assert_eq!(engine.omissions(Previous), [MissingWindows::NotRetained]);
    }

    async fn a_monthly_job_sees_each_customers_own_window_once(engine) {
        engine.load_limits("{ fixed: 9/month, starts: { from: size }, retain: 120d }");
        engine.set_day("01-20");
        engine.count_allowed("user=idle size=15", 2).await;
        engine.count_allowed("user=busy size=31", 3).await;
        engine.set_day("02-20");
        engine.count_allowed("user=busy", 4).await;

        let (idle, first, second) = ("user=idle 2/9 - 01-15..02-15", "user=busy 3/9 - 12-31..01-31", "user=busy 4/9 - 01-31..02-29");
        assert_eq!(engine.sorted_usage(Previous).await, [first, idle]);
        assert_eq!(engine.usage_of("user=idle", All).await, ["user=idle 0/9 - 02-15..03-15", idle]);
        assert_eq!(engine.usage_of("user=new size=7", Current).await, ["user=new 0/9 - 02-07..03-07"]);
        engine.set_day("03-30");
        assert_eq!(engine.sorted_usage(Previous).await, [second]);
        assert_eq!(engine.sorted_usage(month("01", "02")).await, [first]);
        assert_eq!(engine.sorted_usage(month("02", "03")).await, [second, idle]);
        assert_eq!(engine.sorted_usage(month("03", "04")).await, [""; 0]);
    }

    async fn a_window_from_a_first_request_is_previous_for_one_period(engine) {
        engine.load_limits("{ budget: 9/week, cost: 0.000001, starts: first_request, retain: 60d }");
        engine.set_day("01-03");
        engine.count_allowed("user=a", 3).await;
        let row = "user=a 3/9000000 - 01-03..01-10";
        for (day, previous) in [("01-09", vec![]), ("01-10", vec![row]), ("01-16", vec![row]), ("01-17", vec![])] {
            engine.set_day(day);
            assert_eq!(engine.sorted_usage(Previous).await, previous, "{day}");
            assert_eq!(engine.sorted_usage(All).await, [row]);
        }
    }

    async fn a_report_keeps_to_its_window_while_keys_come_and_go(engine) {
        engine.load_limits("{ fixed: 9/day, retain: 2d }, { rate: 1/second }");
        engine.charge_users(0..2500).await;
        let (mut pages, mut too_slow) = (engine.pages(Current, ""), engine.pages(Current, ""));
        assert!(pages.read_next().await.unwrap() && too_slow.read_next().await.unwrap());
        engine.set_day("01-02");
        engine.charge_users(2000..3000).await;
        pages.read_rest().await.unwrap();
        pages.assert_has_each_user_once(2500);
        assert!(pages.rows.iter().all(|row| row.ends_with(" 1/9 - 01-01..01-02")));

        engine.set_day("01-04");
        assert!(matches!(too_slow.read_rest().await, Err(UsageReportError::WindowExpired)));
    }

    async fn one_keys_many_windows_come_in_pages(engine) {
        engine.load_limits("{ fixed: 9/hour, retain: 100d }");
        for day in ["01-01", "02-10", "04-01"] {
            engine.set_day(day);
            engine.check("user=a").await;
        }
        let rows = ["04-01", "02-10", "01-01"].map(|day| format!("user=a 1/9 - {day}..{day}"));
        assert_eq!(engine.usage_of("user=a", All).await, rows);
    }
}

#[tokio::test]
async fn a_longer_retention_reaches_counters_that_get_no_request() {
    for starts in ["", ", starts: first_request"] {
        let mut engine = TestEngine::on_memory();
        engine.load_limits(&format!("{{ fixed: 9/day{starts} }}"));
        engine.check("user=a").await;
        engine.load_limits(&format!("{{ fixed: 9/day{starts}, retain: 7d }}"));
        let domain = engine.inner.domains.single_domain().unwrap();
        let set = domain.policy.rules[0].limits[0].counter_set(All, engine.clock.now());
        let mut next = Some(CounterScanCursor::default());
        while let Some(cursor) = next {
            next = engine.store_stack.renew_retention(std::slice::from_ref(&set), cursor).await.unwrap();
        }
        engine.set_day("01-08");
        assert_eq!(engine.sorted_usage(All).await, ["user=a 1/9 - 01-01..01-02"]);
    }
}

/// About one shrink in three makes `SCAN` repeat a key.
#[tokio::test]
async fn no_key_repeats_when_redis_shrinks_its_table() {
    let redis = tidegate_testkit::redis::RedisServer::start_with(&["--enable-debug-command", "yes", "--hz", "100"]);
    let mut engine = TestEngine::connect(&redis.url(), None, ManualClock::new());
    engine.load_limits("{ fixed: 9/day }");
    engine.charge_users(0..4000).await;
    for _ in 0..4 {
        let (mut pages, mut has_more) = (engine.pages(Current, ""), true);
        while has_more {
            redis.query::<()>(&["DEBUG", "POPULATE", "40000"]);
            has_more = pages.read_next().await.unwrap();
            redis.query::<()>(&["EVAL", "for i = 0, 39999 do redis.call('DEL', 'key:' .. i) end", "0"]);
            eventually("the table shrinks", || {
                !redis.query::<String>(&["DEBUG", "HTSTATS", "0"]).contains("size: 65536")
            });
            has_more = has_more && pages.read_next().await.unwrap();
        }
        pages.assert_has_each_user_once(4000);
    }
}

fn is_interrupted(result: &Result<(), UsageReportError>) -> bool {
    matches!(result, Err(UsageReportError::Scan(CounterScanError::Interrupted)))
}

#[tokio::test]
async fn a_cursor_from_another_process_is_refused() {
    for start in [TestEngine::on_memory, TestEngine::on_redis] {
        let [mut engine, mut other] = [start(), start()];
        engine.load_limits("{ fixed: 9/day }");
        other.load_limits("{ fixed: 9/day }");
        engine.charge_users(0..2500).await;
        let mut pages = engine.pages(Current, "");
        assert!(pages.read_next().await.unwrap());
        assert!(is_interrupted(&Pages { engine: &other, ..pages }.read_rest().await));
    }
}

#[tokio::test]
async fn a_report_on_a_cluster_is_whole_or_fails_while_keys_move() {
    let cluster = RedisCluster::start(3, false);
    let mut engine = TestEngine::connect(&cluster.url(), None, ManualClock::new());
    engine.load_limits("{ fixed: 9/day }");
    engine.charge_users(0..600).await;
    let mut pages = engine.pages(Current, "");
    pages.read_rest().await.unwrap();
    pages.assert_has_each_user_once(600);

    // One key moves from the node that is scanned last to the one that was scanned first.
    let (source, target) = (&cluster.nodes[2], &cluster.nodes[0]);
    let key: String = source.query(&["RANDOMKEY"]);
    let slot = source.query::<u16>(&["CLUSTER", "KEYSLOT", &key]).to_string();
    let mut pages = engine.pages(Current, "");
    assert!(pages.read_next().await.unwrap());
    target.query::<()>(&["CLUSTER", "SETSLOT", &slot, "IMPORTING", &source.query::<String>(&["CLUSTER", "MYID"])]);
    source.query::<()>(&["CLUSTER", "SETSLOT", &slot, "MIGRATING", &target.query::<String>(&["CLUSTER", "MYID"])]);
    source.query::<()>(&["MIGRATE", "127.0.0.1", &target.port.to_string(), &key, "0", "30000"]);
    assert!(is_interrupted(&pages.read_rest().await));
}
