//! One call at a time, over bare HTTP/2 or HTTP/1.1, to leave as much of the machine as it can to the server.

use std::net::SocketAddr;

use bytes::{BufMut, Bytes};
use h2::client::SendRequest;
use memchr::memmem;
use prost::Message;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

#[derive(Clone, Copy)]
pub enum Door {
    /// With how the answer to a call that passed begins.
    Grpc { method: &'static str, passed: &'static [u8] },
    /// A message is a whole request. Answers must have no body.
    Http,
}

impl Door {
    pub const RATE_LIMIT: Self =
        Self::Grpc { method: "envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit", passed: b"\x08\x01" };
    pub const AUTHZ: Self = Self::Grpc { method: "envoy.service.auth.v3.Authorization/Check", passed: b"\x0a\x00" };
    pub const SEND: Self = Self::Grpc { method: "tidegate.v1.Codes/Send", passed: b"\x0a\x05allow" };

    /// Over gRPC they share a connection.
    pub async fn callers(self, address: SocketAddr, count: usize) -> Vec<Caller> {
        let connect = || async {
            let stream = TcpStream::connect(address).await.expect("the target listens");
            stream.set_nodelay(true).unwrap();
            stream
        };
        let Self::Grpc { method, passed } = self else {
            return futures_util::future::join_all((0..count).map(|_| async { Caller::Http(connect().await) })).await;
        };
        // The library hangs up on more unread small frames than its window would explain.
        let mut builder = h2::client::Builder::new();
        let (client, connection) =
            builder.initial_connection_window_size(16 << 20).handshake(connect().await).await.unwrap();
        tokio::spawn(connection);
        let head = http::Request::post(format!("http://{address}/{method}"));
        let head = head.header("content-type", "application/grpc").header("te", "trailers").body(()).unwrap();
        (0..count).map(|_| Caller::Grpc(client.clone(), head.clone().into(), passed)).collect()
    }
}

pub enum Caller {
    Grpc(SendRequest<Bytes>, Box<http::Request<()>>, &'static [u8]),
    Http(TcpStream),
}

impl Caller {
    /// Tells whether the call passed.
    pub async fn call(&mut self, message: Bytes) -> bool {
        let mut answer = Vec::with_capacity(512);
        match self {
            Self::Grpc(client, head, passed) => {
                std::future::poll_fn(|context| client.poll_ready(context)).await.unwrap();
                let (response, mut request) = client.send_request(*head.clone(), false).unwrap();
                request.send_data(message, true).unwrap();
                let (head, mut body) = response.await.unwrap().into_parts();
                while let Some(data) = body.data().await.transpose().unwrap() {
                    body.flow_control().release_capacity(data.len()).unwrap();
                    answer.extend_from_slice(&data);
                }
                answer
                    .get(5..)
                    .unwrap_or_else(|| panic!("the target gave an error: {:?}", head.headers))
                    .starts_with(passed)
            }
            Self::Http(stream) => {
                stream.write_all(&message).await.unwrap();
                while memmem::rfind(&answer, b"\r\n\r\n").is_none() {
                    assert!(stream.read_buf(&mut answer).await.unwrap() > 0, "the target has hung up");
                }
                answer.starts_with(b"HTTP/1.1 200")
            }
        }
    }
}

/// As gRPC sends it.
pub fn frame(message: &impl Message) -> Bytes {
    let mut frame = vec![0];
    frame.put_u32(message.encoded_len().try_into().unwrap());
    message.encode(&mut frame).unwrap();
    frame.into()
}
