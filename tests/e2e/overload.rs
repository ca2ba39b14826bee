//! Redis is healthy, but decisions miss their deadlines.

use std::time::Duration;

use bytes::Bytes;
use envoy_types::pb::envoy::service::ratelimit::v3::RateLimitResponse;
use futures_util::{StreamExt, future::join_all, stream};
use h2::client::SendRequest;
use prost::Message;

use crate::{
    rig::{
        grpc::{SHOULD_RATE_LIMIT, descriptor, rate_limit_request},
        per_user,
        tidegate::Tidegate,
    },
    support::{process::eventually, redis::Redis, relay::Relay},
};

const LIMIT: usize = 100;
const OK: i32 = 1;
const CONNECTIONS: usize = 20;

/// `None` if the call failed. Only the server knows the deadline, so an answer that comes late still counts.
async fn is_admitted(connection: SendRequest<Bytes>, user: usize, deadline: &str) -> Option<bool> {
    let head = http::Request::post(format!("http://tidegate{SHOULD_RATE_LIMIT}")).header("grpc-timeout", deadline);
    let head = head.header("content-type", "application/grpc").body(()).unwrap();
    let (answer, mut body) = connection.ready().await.unwrap().send_request(head, false).unwrap();
    let message = rate_limit_request(vec![descriptor(&format!("user={user}"))]).encode_to_vec();
    body.send_data([&[0, 0, 0, 0, u8::try_from(message.len()).unwrap()], &message[..]].concat().into(), true).ok()?;

    let (mut body, mut frame) = (answer.await.ok()?.into_body(), Vec::new());
    while let Some(Ok(data)) = body.data().await {
        body.flow_control().release_capacity(data.len()).ok()?;
        frame.extend(data);
    }
    Some(RateLimitResponse::decode(frame.get(5..)?).ok()?.overall_code == OK)
}

/// Gets `total` answers, with `in_flight` calls at a time, and returns how many of each user's were admitted.
fn flood(
    instance: &Tidegate,
    total: usize,
    in_flight: usize,
    deadline: &str,
    user_of: fn(usize) -> usize,
) -> Vec<usize> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let connect = async |_| {
            let socket = tokio::net::TcpStream::connect(("127.0.0.1", instance.grpc)).await.unwrap();
            socket.set_nodelay(true).unwrap();
            // The library hangs up on more unread small frames than its window would explain.
            let mut builder = h2::client::Builder::new();
            let (connection, driver) =
                builder.initial_connection_window_size(16 << 20).handshake(socket).await.unwrap();
            tokio::spawn(driver);
            connection
        };
        let connections = join_all((0..CONNECTIONS).map(connect)).await;
        let call = async |number: usize| loop {
            if let Some(admitted) =
                is_admitted(connections[number % CONNECTIONS].clone(), user_of(number), deadline).await
            {
                return admitted.then_some(user_of(number));
            }
        };
        let mut admitted = vec![0; (0..total).map(user_of).max().unwrap() + 1];
        let users: Vec<_> = stream::iter(0..total).map(call).buffer_unordered(in_flight).collect().await;
        users.into_iter().flatten().for_each(|user| admitted[user] += 1);
        admitted
    })
}

fn one_worker(round_trip: Duration, redis: &Redis) -> Tidegate {
    let relay = Relay::start(redis.port, round_trip, b"nothing is dropped");
    Tidegate::with_flags(&per_user(&format!("{{ fixed: {LIMIT}/10y }}")), &["--store", &relay.url(), "--workers", "1"])
}

#[track_caller]
fn assert_limits_hold(admitted: &[usize]) {
    let (most, total) = (*admitted.iter().max().unwrap(), admitted.iter().sum::<usize>());
    assert!(most <= LIMIT * 11 / 10 && total >= admitted.len() * LIMIT * 3 / 4, "at most {most}, and {total} in all");
}

#[test]
fn late_decisions_get_no_second_allowance() {
    let [in_turn, in_runs]: [fn(usize) -> usize; 2] = [|call| call % 40, |call| call / 250];
    // Redis's round trip, the calls in flight and their deadline: some are late, all are, and some get no turn.
    for (round_trip, in_flight, deadline) in [(4, 100, "20m"), (50, 100, "20m"), (50, 4000, "400m")] {
        for user_of in [in_turn, in_runs] {
            let redis = Redis::start();
            let instance = one_worker(Duration::from_millis(round_trip), &redis);
            assert_limits_hold(&flood(&instance, 10_000, in_flight, deadline, user_of));
        }
    }
}

#[test]
fn sustained_lateness_is_logged_and_a_light_user_still_passes() {
    let redis = Redis::start();
    let instance = one_worker(Duration::from_millis(50), &redis);
    assert_eq!(flood(&instance, 9, 9, "20m", |_| 1), [0, 9]);
    eventually("it is logged", || {
        flood(&instance, 1, 1, "20m", |_| 0);
        !instance.log_lines("keep missing their deadline").is_empty()
    });
    assert_eq!(instance.metric("tidegate_store_up"), Some(1));
}

/// The sizes at which a release build is overloaded.
#[test]
#[ignore = "is slow in a debug build; run scripts/test --all"]
fn limits_hold_with_twenty_thousand_calls_in_flight() {
    let redis = Redis::start();
    let instance = one_worker(Duration::from_millis(50), &redis);
    assert_limits_hold(&flood(&instance, 60_000, 20_000, "30S", |call| call % 200));
}
