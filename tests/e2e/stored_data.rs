//! Tests that Redis data from a released version is still read. `stored_data/README.md` describes the data.

use std::{fmt::Write as _, io::Write as _, process::Stdio};

use jiff::{SignedDuration, Timestamp, ToSpan, tz::TimeZone};
use regex::{Captures, Regex};
use serde_json::{Value, json};
use tidegate_testkit::{
    cluster::RedisCluster,
    e2e::{
        http::{self, HttpMessage},
        mock_server::MockServer,
        tidegate::TidegateProcess,
    },
    process::{eventually, tool_command},
    redis::RedisServer,
};

const FIXTURE_REDIS_COMMANDS: &str = include_str!("stored_data/9deb1c6.redis");
const FIXTURE_POLICY_YAML: &str = include_str!("stored_data/policy.yaml");
const FIXTURE_TIDEGATE_SECRET: &str = "the secret of the stored-data test, 32+ bytes";
const FIXTURE_WRITTEN_AT: &str = "2026-12-29T22:56:59Z";
const FIXTURE_OUTCOME_TICKETS: [&str; 3] =
    ["1af6212efd2fbdc80f88aa3188b576a7e0", "1a526a3bd3342799e9f2c66d5abf6efa1f", "1a0c8213f0ce1ee047be93a995843052c2"];

struct TidegateOnOldData {
    tidegate: TidegateProcess,
    sms_provider: MockServer,
    _redis: RedisServer,
}

impl TidegateOnOldData {
    /// Starts the current binary on data that was written this many minutes ago.
    fn start_with_data_age(minutes: i64) -> Self {
        let (redis, provider) = (RedisServer::start(), MockServer::start());
        pipe_into_redis(&redis, &backdated_fixture_commands(SignedDuration::from_mins(minutes)));
        let tidegate = TidegateProcess::start(FIXTURE_POLICY_YAML, |command| {
            command
                .args(["--store", &redis.url(), "--store-timeout", "30s"])
                .env("TIDEGATE_SECRET", FIXTURE_TIDEGATE_SECRET);
            command.env("PROVIDER_URL", format!("http://127.0.0.1:{}", provider.port))
        });
        Self { tidegate, sms_provider: provider, _redis: redis }
    }

    fn check_limits(&self, case: &str, mut attributes: Value) -> Value {
        attributes["case"] = case.into();
        self.tidegate.post_check(&json!({ "domain": "shop", "attributes": attributes })).json()
    }

    /// Sends one request, and returns the remaining amount of each limit.
    fn remaining_after_request(&self, case: &str, attributes: Value) -> Value {
        remaining_quotas_in(&self.check_limits(case, attributes))
    }

    fn report_outcome(&self, outcome: &Value) -> u16 {
        http::post(self.tidegate.http_port, "/v1/report", outcome.to_string()).status()
    }

    fn call_otp(&self, operation: &str, phone: &str, code: Option<&str>) -> HttpMessage {
        let body = json!({ "domain": "shop", "purpose": "login", "attributes": { "phone": phone }, "code": code });
        http::post(self.tidegate.http_port, &format!("/v1/codes/{operation}"), body.to_string()).send()
    }

    fn otp_delivery_state(&self, id: &str) -> Value {
        http::get(self.tidegate.http_port, &format!("/v1/codes/{id}")).send().json()
    }
}

fn pipe_into_redis(redis: &RedisServer, commands: &str) {
    let mut client = tool_command("redis-cli");
    client.args(["--no-raw", "-p", &redis.port.to_string()]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut client = client.spawn().unwrap();
    client.stdin.take().unwrap().write_all(commands.as_bytes()).unwrap();
    let replies = String::from_utf8(client.wait_with_output().unwrap().stdout).unwrap();
    assert!(!replies.contains("(error)") && !replies.contains("Invalid"), "{replies}");
}

/// Starts the current binary on Redis data from a version that did not normalize client identifiers, and so kept
/// separate state for each way of writing one.
fn start_on_unnormalized_keys(redis: &RedisServer, url: &str) -> TidegateProcess {
    pipe_into_redis(redis, include_str!("stored_data/9deb1c6-spellings.redis"));
    TidegateProcess::start(include_str!("stored_data/spellings.yaml"), |command| {
        command.args(["--store", url, "--store-timeout", "30s"]).env("TIDEGATE_SECRET", FIXTURE_TIDEGATE_SECRET);
        // The policy requires a provider URL, but these tests send no message.
        command.env("PROVIDER_URL", format!("http://127.0.0.1:{}", redis.port))
    })
}

fn verdict_for_attributes(tidegate: &TidegateProcess, attributes: &str) -> String {
    tidegate.verdict(&attributes.split(' ').map(|pair| pair.split_once('=').unwrap()).collect())
}

fn remaining_quotas_in(response: &Value) -> Value {
    response["limits"].as_array().unwrap().iter().map(|limit| limit["remaining"].clone()).collect()
}

/// Returns the stored commands with their times moved, so that the data is `age` old. Day and month boundaries move to
/// the current day and month.
fn backdated_fixture_commands(age: SignedDuration) -> String {
    let (written_at, now) = (FIXTURE_WRITTEN_AT.parse::<Timestamp>().unwrap(), Timestamp::now());
    let shift = now.duration_since(written_at) - age;
    let bounds = day_and_month_bounds(written_at).into_iter().zip(day_and_month_bounds(now));
    let moved = |time: Timestamp| {
        // A window's key expires a second after its end.
        let bound = bounds.clone().find(|&(old, _)| time == old || time == old + 1.second());
        bound.map_or(time + shift, |(old, new)| new + time.duration_since(old))
    };

    // A time is stored as decimal seconds, milliseconds or microseconds, or as microseconds in MessagePack.
    let times = Regex::new(r"\b179\d{7}(\d{3}){0,2}\b|\\xcf(?<packed>\\x00\\x06(\\x[0-9a-f]{2}){6})").unwrap();
    let replace = |found: &Captures<'_>| {
        if let Some(packed) = found.name("packed") {
            let micros = i64::from_str_radix(&packed.as_str().replace(r"\x", ""), 16).unwrap();
            let bytes = moved(Timestamp::from_microsecond(micros).unwrap()).as_microsecond().to_be_bytes();
            return bytes.iter().fold(String::from(r"\xcf"), |mut text, byte| {
                write!(text, r"\x{byte:02x}").unwrap();
                text
            });
        }
        let unit = 10_i64.pow(16 - u32::try_from(found[0].len()).unwrap());
        let time = Timestamp::from_microsecond(found[0].parse::<i64>().unwrap() * unit).unwrap();
        (moved(time).as_microsecond() / unit).to_string()
    };
    times.replace_all(FIXTURE_REDIS_COMMANDS, replace).into()
}

fn day_and_month_bounds(time: Timestamp) -> [Timestamp; 4] {
    let day = TimeZone::UTC.to_datetime(time).start_of_day();
    let month = day.first_of_month();
    [day + 1.day(), month + 1.month(), day, month].map(|bound| TimeZone::UTC.to_timestamp(bound).unwrap())
}

#[test]
fn stored_counts_of_every_kind_continue() {
    let upgraded = TidegateOnOldData::start_with_data_age(1);
    let remaining = upgraded.remaining_after_request("counts", json!({ "user": "ada", "size": 20 }));
    assert_eq!(remaining, json!([96, 130, 296, 396, 498, 596, 696, 792]));
    for (attributes, remaining) in [
        (json!({ "email": "ada@example.com" }), 8),
        (json!({ "phone": "+8613800138000" }), 7),
        (json!({ "ip": "2001:db8::2" }), 6),
        (json!({ "path": format!("/a%20b/{}", "x".repeat(70)) }), 5),
    ] {
        assert_eq!(upgraded.remaining_after_request("identities", attributes), json!([remaining]));
    }
}

#[test]
fn budgets_keep_their_spend_and_the_operators_ceiling() {
    let upgraded = TidegateOnOldData::start_with_data_age(1);
    let budget = || upgraded.tidegate.run_admin_as_json("budgets")["budgets"][0].clone();
    eventually("the ceiling is known", || budget()["ceiling"] == 150);
    assert_eq!(budget()["spent"], 90.045);
    assert_eq!(upgraded.remaining_after_request("spend", json!({ "size": "large" })), json!([14.955]));
    assert_eq!(upgraded.check_limits("spend", json!({ "size": "large" }))["decision"], "reject");

    let refused = upgraded.check_limits("customer-spend", json!({ "user": "acme" }));
    assert_eq!((&refused["decision"], remaining_quotas_in(&refused)), (&json!("reject"), json!([10])));
}

#[test]
fn stored_bans_and_blocks_still_apply() {
    let upgraded = TidegateOnOldData::start_with_data_age(1);
    for banned in [json!({ "user": "bob" }), json!({ "email": "Eve@example.com" })] {
        let response = upgraded.check_limits("login", banned);
        assert_eq!(response["decision"], "ban");
        assert!((3400..=3540).contains(&response["retry_after"].as_u64().unwrap()), "{response}");
    }
    let bans = upgraded.tidegate.run_admin_as_json("bans")["bans"].take();
    let locks = bans.as_array().unwrap().iter().filter(|row| row["kind"] == "lock");
    assert_eq!((bans.as_array().unwrap().len(), locks.count()), (8, 1));
    assert_eq!(upgraded.check_limits("trap", json!({ "ip": "198.51.100.7" }))["decision"], "block");
    assert_eq!(upgraded.check_limits("login", json!({ "user": "carol" }))["decision"], "ban");

    let decision = |attributes| upgraded.check_limits("none", attributes)["decision"].clone();
    eventually("the blocks are known", || decision(json!({ "user": "mallory" })) == "block");
    for blocked in [json!({ "ip": "203.0.113.9" }), json!({ "ip": "2001:db8:1::1" }), json!({ "phone": "13900139000" })]
    {
        assert_eq!(decision(blocked), "block");
    }
    upgraded.tidegate.run_admin_as_json("unblock shop user=mallory");
    eventually("the block is lifted", || decision(json!({ "user": "mallory" })) == "allow");
}

#[test]
fn a_ban_that_has_ended_still_lengthens_the_next() {
    let upgraded = TidegateOnOldData::start_with_data_age(61);
    let responses = [(); 3].map(|()| upgraded.check_limits("login", json!({ "user": "bob" })));
    assert_eq!(responses.each_ref().map(|response| &response["decision"]), ["allow", "allow", "ban"]);
    assert_eq!(responses[2]["retry_after"], 86_400);
}

#[test]
fn tickets_are_settled_once() {
    let upgraded = TidegateOnOldData::start_with_data_age(1);
    let request = json!({ "domain": "shop", "attributes": { "case": "tickets", "user": "ada" }, "dry_run": true });
    let remaining = || remaining_quotas_in(&upgraded.tidegate.post_check(&request).json());
    assert_eq!(remaining(), json!([7, 17, 2, 44]));

    let failure = json!({ "ticket": FIXTURE_OUTCOME_TICKETS[0], "status": 500, "usage": { "spend": 0.5 } });
    assert_eq!([upgraded.report_outcome(&failure), upgraded.report_outcome(&failure)], [204, 404]);
    assert_eq!(remaining(), json!([8, 17, 3, 45.5]));
    assert_eq!(
        upgraded
            .report_outcome(&json!({ "ticket": FIXTURE_OUTCOME_TICKETS[1], "status": 200, "usage": { "spend": 12 } })),
        204
    );
    assert_eq!(upgraded.report_outcome(&json!({ "ticket": FIXTURE_OUTCOME_TICKETS[2], "alive": true })), 204);
    assert_eq!(remaining(), json!([8, 20, 4, 35.5]));
}

#[test]
fn queued_codes_are_delivered() {
    let upgraded = TidegateOnOldData::start_with_data_age(1);
    let (claimed, unclaimed) = ("be7a0f2798c52a40e73902d3abdbb9f7", "b87849d1232531c3cdd8a85cc3d273af");
    eventually("both are sent", || {
        [claimed, unclaimed].iter().all(|id| upgraded.otp_delivery_state(id)["state"] == "sent")
    });
    let mut messages: Vec<_> = upgraded.sms_provider.received().iter().map(HttpMessage::json).collect();
    messages.sort_by_key(|message| message["to"].to_string());
    assert_eq!(
        messages,
        [
            json!({ "id": claimed, "to": "+8613800138002", "text": "330429" }),
            json!({ "id": unclaimed, "to": "+8613800138003", "text": "540775" }),
        ]
    );
    assert_eq!(upgraded.call_otp("verify", "13800138003", Some("540775")).status(), 200);
}

#[test]
fn a_live_code_works_once_and_a_lock_holds() {
    let upgraded = TidegateOnOldData::start_with_data_age(1);
    assert_eq!(
        upgraded.otp_delivery_state("95f20aa23828ddb79df386480d5857f6"),
        json!({ "state": "sent", "provider": "hook" })
    );
    assert_eq!([(); 2].map(|()| upgraded.call_otp("verify", "13800138001", Some("930332")).status()), [200, 400]);
    assert_eq!(upgraded.call_otp("verify", "13800138004", Some("914977")).status(), 429);

    // The stored one-time code refers to the rate-limit charge for sending it, so verifying the code refunds that
    // charge.
    let attributes = json!({ "operation": "send", "phone": "13800138001" });
    let request = json!({ "domain": "shop", "attributes": attributes, "dry_run": true });
    eventually("it is refunded", || remaining_quotas_in(&upgraded.tidegate.post_check(&request).json()) == json!([5]));
}

#[test]
fn a_ban_under_either_spelling_holds_until_it_is_reset() {
    let (redis, cluster) = (RedisServer::start(), RedisCluster::start(1, false));
    for (redis, url) in [(&redis, redis.url()), (&cluster.nodes[0], cluster.url())] {
        let tidegate = start_on_unnormalized_keys(redis, &url);
        for (case, spellings) in [
            ("ip", &["ip=2002:cb00:7101::2"][..]),
            ("ip", &["ip=203.0.113.2", "ip=64:ff9b::203.0.113.2"]),
            ("phone", &["phone=+541123456789", "phone=+5491123456789"]),
            ("phone", &["phone=+5491123450000", "phone=+541123450000"]),
            ("phone", &["phone=+24106031234", "phone=+2416031234", "phone=+24166031234"]),
            ("prefix", &["phone.prefix=+54114321", "phone.prefix=+549114321"]),
            ("method", &["user=ada method=HEAD", "user=ada method=GET"]),
        ] {
            let verdict = |client| verdict_for_attributes(&tidegate, &format!("case={case} {client}"));
            for client in spellings {
                assert_eq!(verdict(client), "block", "{client}");
                let counter = &tidegate.run_admin_as_json(&format!("inspect quickstart {client}"))["counters"][0];
                assert_eq!((&counter["banned"], &counter["used"]), (&json!(true), &json!(0)), "{client}");
            }
            tidegate.run_admin_as_json(&format!("reset quickstart {}", spellings.last().unwrap()));
            eventually("the ban is lifted", || verdict(&spellings[0]) == "allow");
            assert_eq!(verdict(spellings.last().unwrap()), "block");
            tidegate.run_admin_as_json(&format!("reset quickstart {}", spellings[0]));
        }
        let bans = tidegate.run_admin_as_json("bans");
        assert!(bans["bans"].as_array().unwrap().iter().all(|row| row["kind"] != "ban"), "{bans}");
    }
}

#[test]
fn a_ban_under_another_spelling_holds_while_redis_is_down() {
    let redis = RedisServer::start();
    let tidegate = start_on_unnormalized_keys(&redis, &redis.url());
    assert_eq!(verdict_for_attributes(&tidegate, "case=phone phone=+5491123456789"), "block");
    drop(redis);
    assert_eq!(verdict_for_attributes(&tidegate, "case=phone phone=+541123456789"), "block");
    assert_eq!(verdict_for_attributes(&tidegate, "case=phone phone=+541123456780"), "allow");
}

#[test]
fn a_block_under_either_spelling_holds_until_it_is_lifted() {
    let redis = RedisServer::start();
    let tidegate = start_on_unnormalized_keys(&redis, &redis.url());
    eventually("the blocks are known", || verdict_for_attributes(&tidegate, "ip=198.51.100.8") == "block");
    assert_eq!(verdict_for_attributes(&tidegate, "user=eve method=GET"), "allow");
    for spellings in [
        &["phone=+541155550001", "phone=+5491155550001"][..],
        &["phone=+5491155550002", "phone=+541155550002"],
        &["ip=2002:c633:6407::1"],
        &["ip=198.51.100.8", "ip=64:ff9b::198.51.100.8"],
        &["user=eve method=HEAD"],
    ] {
        assert!(spellings.iter().all(|client| verdict_for_attributes(&tidegate, client) == "block"), "{spellings:?}");
        tidegate.run_admin_as_json(&format!("unblock quickstart {}", spellings.last().unwrap()));
        assert!(spellings.iter().all(|client| verdict_for_attributes(&tidegate, client) == "allow"), "{spellings:?}");
    }
}

#[test]
fn a_lock_under_either_spelling_holds_until_it_is_reset() {
    let redis = RedisServer::start();
    let tidegate = start_on_unnormalized_keys(&redis, &redis.url());
    let verify = |phone| {
        let body = json!({ "domain": "quickstart", "purpose": "login", "attributes": { "phone": phone }, "code": "0" });
        http::post(tidegate.http_port, "/v1/codes/verify", body.to_string()).status()
    };
    assert_eq!(["+5491166660000", "+541166660000"].map(verify), [429; 2]);
    tidegate.run_admin_as_json("reset quickstart phone=+5491166660000");
    assert_eq!(["+5491166660000", "+541166660000"].map(verify), [400; 2]);
}
