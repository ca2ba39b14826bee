//! A closed-loop gRPC load on one thread. It sends encoded messages over bare HTTP/2, to leave as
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

use crate::workload::{KEYS, Workload};

/// After the five bytes of gRPC's frame: field 1, `overall_code`, is OK.
const OVERALL_OK: &[u8] = &[0x08, 0x01];

pub struct Load {
    pub address: SocketAddr,
    pub workload: Workload,
    pub connections: usize,
    pub in_flight: usize,
}

#[derive(Default)]
pub struct Outcome {
    pub latencies: Vec<Duration>,
    pub refused: usize,
    pub elapsed: Duration,
}

impl Load {
    pub fn run(&self, duration: Duration) -> Outcome {
        let messages: Arc<[Bytes]> = (0..KEYS).map(|key| frame(&self.workload.request(key))).collect();
        let uri = format!("http://{}/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit", self.address);
        let head = http::Request::post(uri).header("content-type", "application/grpc").header("te", "trailers");
        let head = head.body(()).unwrap();

        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            let start = Instant::now();
            let mut callers = JoinSet::new();
            for _ in 0..self.connections {
                let client = connect(self.address).await;
                for _ in 0..self.in_flight {
                    callers.spawn(call_until(start + duration, client.clone(), head.clone(), messages.clone()));
                }
            }
            let mut total = Outcome::default();
            for outcome in callers.join_all().await {
                total.latencies.extend(outcome.latencies);
                total.refused += outcome.refused;
            }
            Outcome { elapsed: start.elapsed(), ..total }
        })
    }
}

fn frame(message: &impl Message) -> Bytes {
    let mut frame = vec![0];
    frame.put_u32(message.encoded_len().try_into().unwrap());
    message.encode(&mut frame).unwrap();
    frame.into()
}

async fn connect(address: SocketAddr) -> SendRequest<Bytes> {
    let stream = TcpStream::connect(address).await.expect("the target listens");
    stream.set_nodelay(true).unwrap();
    let (client, connection) = h2::client::handshake(stream).await.unwrap();
    tokio::spawn(connection);
    client
}

async fn call_until(
    end: Instant,
    mut client: SendRequest<Bytes>,
    head: http::Request<()>,
    messages: Arc<[Bytes]>,
) -> Outcome {
    let mut outcome = Outcome::default();
    let mut sent = Instant::now();
    while sent < end {
        client = client.ready().await.unwrap();
        let (response, mut request) = client.send_request(head.clone(), false).unwrap();
        request.send_data(messages[fastrand::usize(..messages.len())].clone(), true).unwrap();
        let (head, mut body) = response.await.unwrap().into_parts();
        let mut reply = Vec::new();
        while let Some(data) = body.data().await.transpose().unwrap() {
            body.flow_control().release_capacity(data.len()).unwrap();
            reply.extend_from_slice(&data);
        }
        let message = reply.get(5..).unwrap_or_else(|| panic!("the target answered with an error: {:?}", head.headers));
        outcome.refused += usize::from(!message.starts_with(OVERALL_OK));
        let answered = Instant::now();
        outcome.latencies.push(answered - sent);
        sent = answered;
    }
    outcome
}
