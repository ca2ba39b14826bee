//! A load on one thread, in a closed or an open loop.

use std::{
    net::SocketAddr,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    time::{Duration, Instant},
};

use bytes::Bytes;
use tokio::task::JoinSet;

use crate::caller::{Caller, Door};

pub const UNTIL_DONE: Duration = Duration::from_hours(1);
const CLIENTS: u32 = 100_000;

/// Gives the next message, until there is none.
pub type Source = Arc<dyn Fn() -> Option<Bytes> + Send + Sync>;

/// The messages of clients chosen at random.
pub fn at_random(message: impl Fn(u32) -> Bytes) -> Source {
    let messages: Vec<_> = (0..CLIENTS).map(message).collect();
    Arc::new(move || fastrand::choice(&messages).cloned())
}

/// One message for each number.
pub fn in_turn(numbers: Range<u32>, message: impl Fn(u32) -> Bytes + Send + Sync + 'static) -> Source {
    let next = AtomicU32::new(numbers.start);
    Arc::new(move || Some(next.fetch_add(1, Ordering::Relaxed)).filter(|number| numbers.contains(number)).map(&message))
}

#[derive(Clone, Copy)]
pub struct Load {
    pub address: SocketAddr,
    pub door: Door,
    pub connections: usize,
    pub in_flight: usize,
    /// Calls a second in all. With none, each caller calls again at once.
    pub pace: Option<u32>,
}

#[derive(Clone, Copy)]
pub struct Call {
    pub due: Instant,
    pub latency: Duration,
    pub passed: bool,
}

pub struct Outcome {
    pub calls: Vec<Call>,
    pub elapsed: Duration,
}

impl Outcome {
    pub fn passed(&self) -> usize {
        self.calls.iter().filter(|call| call.passed).count()
    }
}

/// In milliseconds.
pub fn percentile(calls: &[Call], percent: usize) -> f64 {
    let mut latencies: Vec<_> = calls.iter().map(|call| call.latency).collect();
    latencies.select_nth_unstable(calls.len() * percent / 100).1.as_secs_f64() * 1e3
}

impl Load {
    pub fn closed(address: SocketAddr) -> Self {
        Self { address, door: Door::RATE_LIMIT, connections: 4, in_flight: 32, pace: None }
    }

    pub fn run(self, source: &Source, longest: Duration) -> Outcome {
        let count = u32::try_from(self.connections * self.in_flight).unwrap();
        let step = self.pace.map(|pace| Duration::from_secs(1) / pace);

        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            let mut callers = Vec::new();
            for _ in 0..self.connections {
                callers.extend(self.door.callers(self.address, self.in_flight).await.into_iter().enumerate());
            }
            // So that the connections take turns.
            callers.sort_by_key(|&(place, _)| place);
            let (start, mut calling) = (Instant::now(), JoinSet::new());
            for ((_, caller), number) in callers.into_iter().zip(0..count) {
                let turns = step.map(|step| (start + step * number, step * count));
                calling.spawn(call_until(start + longest, turns, caller, source.clone()));
            }
            Outcome { calls: calling.join_all().await.concat(), elapsed: start.elapsed() }
        })
    }
}

/// `turns` is when a paced caller's first call is due, and how often the next.
async fn call_until(
    end: Instant,
    mut turns: Option<(Instant, Duration)>,
    mut caller: Caller,
    source: Source,
) -> Vec<Call> {
    let (mut calls, mut due) = (Vec::new(), Instant::now());
    loop {
        if let Some((next, interval)) = &mut turns {
            tokio::time::sleep_until(end.min(*next).into()).await;
            // A call that waits for the one before it is late by that much. The timer's own lateness does not count.
            due = if due > *next { *next } else { Instant::now() };
            *next += *interval;
        }
        let Some(message) = (due < end).then(&*source).flatten() else {
            return calls;
        };
        let passed = caller.call(message).await;
        let answered = Instant::now();
        calls.push(Call { due, latency: answered - due, passed });
        due = answered;
    }
}
