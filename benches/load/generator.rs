//! A gRPC load on one thread. It sends encoded messages over bare HTTP/2, to leave as
//! much of the machine as it can to the server.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::{BufMut, Bytes};
use h2::client::SendRequest;
use prost::Message;
use tokio::{net::TcpStream, task::JoinSet};

/// After the five bytes of gRPC's frame: field 1, `overall_code`, is OK.
const OVERALL_OK: &[u8] = &[0x08, 0x01];

/// Gives the next message, until there is none.
pub type Source = Arc<dyn Fn() -> Option<Bytes> + Send + Sync>;

#[derive(Clone, Copy)]
pub struct Load {
    pub address: SocketAddr,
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

pub fn percentile(calls: &[Call], percent: usize) -> Duration {
    let mut latencies: Vec<_> = calls.iter().map(|call| call.latency).collect();
    *latencies.select_nth_unstable(calls.len() * percent / 100).1
}

impl Load {
    pub fn closed(address: SocketAddr) -> Self {
        Self { address, connections: 4, in_flight: 32, pace: None }
    }

    pub fn run(self, source: &Source, longest: Duration) -> Outcome {
        let uri = format!("http://{}/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit", self.address);
        let head = http::Request::post(uri).header("content-type", "application/grpc").header("te", "trailers");
        let head = head.body(()).unwrap();
        let count = u32::try_from(self.connections * self.in_flight).unwrap();
        let step = self.pace.map(|pace| Duration::from_secs(1) / pace);

        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            let mut clients = Vec::new();
            for _ in 0..self.connections {
                clients.push(connect(self.address).await);
            }
            let (start, mut callers) = (Instant::now(), JoinSet::new());
            for (client, number) in clients.iter().cycle().zip(0..count) {
                let turns = step.map(|step| (start + step * number, step * count));
                callers.spawn(call_until(start + longest, turns, client.clone(), head.clone(), source.clone()));
            }
            Outcome { calls: callers.join_all().await.concat(), elapsed: start.elapsed() }
        })
    }
}

pub fn frame(message: &impl Message) -> Bytes {
    let mut frame = vec![0];
    frame.put_u32(message.encoded_len().try_into().unwrap());
    message.encode(&mut frame).unwrap();
    frame.into()
}

async fn connect(address: SocketAddr) -> SendRequest<Bytes> {
    let stream = TcpStream::connect(address).await.expect("the target listens");
    stream.set_nodelay(true).unwrap();
    // The library hangs up on more unread small frames than its window would explain.
    let (client, connection) =
        h2::client::Builder::new().initial_connection_window_size(16 << 20).handshake(stream).await.unwrap();
    tokio::spawn(connection);
    client
}

/// `turns` is when a paced caller's first call is due, and how often the next.
async fn call_until(
    end: Instant,
    mut turns: Option<(Instant, Duration)>,
    mut client: SendRequest<Bytes>,
    head: http::Request<()>,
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
        client = client.ready().await.unwrap();
        let (response, mut request) = client.send_request(head.clone(), false).unwrap();
        request.send_data(message, true).unwrap();
        let (head, mut body) = response.await.unwrap().into_parts();
        let mut reply = Vec::new();
        while let Some(data) = body.data().await.transpose().unwrap() {
            body.flow_control().release_capacity(data.len()).unwrap();
            reply.extend_from_slice(&data);
        }
        let message = reply.get(5..).unwrap_or_else(|| panic!("the target answered with an error: {:?}", head.headers));
        let answered = Instant::now();
        calls.push(Call { due, latency: answered - due, passed: message.starts_with(OVERALL_OK) });
        due = answered;
    }
}
