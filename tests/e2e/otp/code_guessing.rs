//! Tests when a code is accepted, and how wrong guesses lock a phone number.

use tidegate_testkit::e2e::{count_equal, in_parallel};

use super::*;

#[test]
fn a_code_survives_a_typo_and_works_once_for_its_purpose_and_number() {
    on_every_store(|start| {
        let provider = MockServer::start();
        let instances = start(&otp_policy(&[&provider], ["", ""], ""), &[]);
        let sent = instances[0].send_code("138 0000-0001");
        assert_eq!(sent.json()["expires_in"], 300);
        assert_eq!(instances[1].await_final_delivery_state(&sent), json!({ "state": "sent", "provider": "a" }));
        let code = codes_sent_to(&provider, &phone_number(1)).remove(0);
        assert!(code.len() == 6 && code.bytes().all(|digit| digit.is_ascii_digit()));
        assert_eq!(
            provider.received()[0].json(),
            json!({ "id": sent.json()["id"], "to": phone_number(1), "text": format!("码 {code}") })
        );

        let for_paying =
            json!({ "domain": "shop", "purpose": "pay", "attributes": { "phone": phone_number(1) }, "code": code });
        let wrong = [
            instances[0].verify_code(&phone_number(1), "x"),
            instances[1].verify_code(&phone_number(2), &code),
            instances[0].call_otp("verify", &for_paying),
        ];
        assert!(wrong.iter().all(|response| response.status() == 400 && response.body == wrong[0].body));

        let typed = format!(" {} {}\n", &code[..3], &code[3..]);
        let statuses = in_parallel(20, 20, |index| instances[index].verify_code(&phone_number(1), &typed).status());
        assert_eq!((count_equal(&statuses, &200), count_equal(&statuses, &400)), (1, 19));
        assert_eq!(
            instances.metric_total("tidegate_codes_verified_total{domain=\"shop\",purpose=\"login\",country=\"CN\"}"),
            1
        );
    });
}

#[test]
fn five_wrong_guesses_lock_the_number_even_in_parallel_or_after_a_resend() {
    on_every_store(|start| {
        let provider = MockServer::start();
        let instances = start(&otp_policy(&[&provider], ["", ""], ""), &[]);
        let code = instances[0].deliver_code(&phone_number(1), &provider);
        assert_eq!([0, 1].map(|index| instances[index].verify_code(&phone_number(1), "1").status()), [400, 400]);
        instances[1].deliver_code_in_new_message(&phone_number(1), &provider);
        assert_eq!(codes_sent_to(&provider, &phone_number(1)), [&*code, &code]);

        let statuses = in_parallel(30, 30, |index| instances[index].verify_code(&phone_number(1), "1").status());
        assert_eq!((count_equal(&statuses, &400), count_equal(&statuses, &429)), (3, 27));
        for locked in [instances[0].verify_code(&phone_number(1), &code), instances[1].send_code(&phone_number(1))] {
            assert_eq!(locked.status(), 429);
            assert!((1700..=1801).contains(&locked.header("retry-after").unwrap().parse::<u32>().unwrap()));
        }
        let for_paying = json!({ "domain": "shop", "purpose": "pay", "attributes": { "phone": phone_number(1) } });
        assert_eq!(instances[0].call_otp("send", &for_paying).status(), 202);

        assert_eq!(
            instances[0].run_admin_as_json("explain shop phone=13800000001 purpose=login operation=send")["decision"],
            "ban"
        );
        assert_eq!(instances[1].run_admin_as_json("inspect shop phone=13800000001")["counters"][0]["banned"], true);
        instances[0].run_admin_as_json("reset shop phone=13800000001");
        assert_eq!(instances[1].send_code(&phone_number(1)).status(), 202);
    });
}

#[test]
fn waiting_earns_no_more_guesses_and_a_lock_ends_after_retry_after() {
    on_every_store(|start| {
        let provider = MockServer::start();
        let instances = start(&otp_policy(&[&provider], ["", "attempts: 2, lock: 1500ms, length: 10"], ""), &[]);
        let code = instances[0].deliver_code(&phone_number(1), &provider);
        assert_eq!(instances[0].verify_code(&phone_number(1), "1").status(), 400);
        // The guesser waits for longer than the policy's lockout time, which must not restore any guesses.
        thread::sleep(Duration::from_millis(1600));
        assert_eq!(instances[1].verify_code(&phone_number(1), "1").status(), 400);
        let wait = instances[0].verify_code(&phone_number(1), &code).json()["retry_after"].as_u64();
        // The client sleeps exactly as long as the response's `retry_after` says, which must be enough for the lockout
        // to end.
        thread::sleep(Duration::from_secs(wait.unwrap_or(0)));
        assert_eq!(instances[0].verify_code(&phone_number(1), &code).status(), 400);
        let next = instances[0].deliver_code(&phone_number(1), &provider);
        assert!(next.len() == 10 && next != code);
        assert_eq!(instances[1].verify_code(&phone_number(1), &next).status(), 200);
    });
}

#[test]
fn an_expired_code_gets_the_same_response_as_a_wrong_one() {
    on_every_store(|start| {
        let provider = MockServer::start();
        let instances = start(&otp_policy(&[&provider], ["", "ttl: 3s"], ""), &[]);
        let code = instances[0].deliver_code(&phone_number(1), &provider);
        // The test sleeps until the one-time code has expired.
        thread::sleep(Duration::from_millis(3100));
        let [expired, unknown] = [1, 2].map(|index| instances[1].verify_code(&phone_number(index), &code));
        assert_eq!((expired.status(), expired.body), (400, unknown.body));
    });
}

#[test]
fn neither_redis_nor_the_log_shows_a_code_or_a_number() {
    let (redis, provider) =
        (RedisServer::start_with(&["--rdbcompression", "no"]), MockServer::with_handler(|_| (500, String::new())));
    let rules = "{ name: r, key: [phone], limits: [{ fixed: 9/day, refund_on: verified }] }";
    let tidegate = start_otp_instance(
        &otp_policy(&[&provider], ["", "length: 10"], rules),
        &redis.url(),
        &["--log-level", "debug"],
    );
    tidegate.send_code("13800138000");
    eventually("the provider is tried", || !provider.received().is_empty());
    tidegate.verify_code("13800138000", "1");

    let keys = redis.keys();
    assert!(
        ["#code:", "#guesses:", "#message:", "#queue:"].iter().all(|kind| keys.iter().any(|key| key.contains(kind)))
    );
    let mut stored = tidegate.process.output();
    for key in keys {
        assert!(redis.query::<i64>(&["PTTL", &key]) > 0, "{key}");
        stored += &(String::from_utf8_lossy(&redis.query::<Vec<u8>>(&["DUMP", &key])) + &*key);
    }
    assert!(!stored.contains("13800138000") && !stored.contains(&codes_sent_to(&provider, "+8613800138000")[0]));
}

#[test]
fn a_verification_and_a_lock_each_log_one_masked_line() {
    let provider = MockServer::with_handler(|_| (200, String::new()));
    let tidegate = TidegateProcess::on_memory(&otp_policy(&[&provider], ["", "attempts: 2"], ""));
    let code = tidegate.deliver_code("+8613800138000", &provider);
    assert_eq!(tidegate.verify_code("+8613800138000", &code).status(), 200);
    tidegate.deliver_code("+8613900139000", &provider);
    assert_eq!([(); 4].map(|()| tidegate.verify_code("+8613900139000", "wrong").status()), [400, 400, 429, 429]);

    for (event, number) in [("code verified", "+86138****8000"), ("number locked", "+86139****9000")] {
        eventually("the line is logged", || !tidegate.log_lines_containing(event).is_empty());
        let lines = tidegate.log_lines_containing(event);
        assert!(lines.len() == 1 && lines[0].ends_with(&format!("purpose=\"login\" to=\"{number}\"")), "{lines:?}");
    }
}
