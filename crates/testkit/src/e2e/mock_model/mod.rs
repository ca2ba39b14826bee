//! Provides a mock of the language-model APIs of OpenAI and Anthropic.
//!
//! Each request chooses its reply with the headers that [`ReplyOptions`] builds, so the usage does not depend on the
//! prompt, on `n` or on the maximum of tokens. The same request always gets the same bytes.

mod chat;
mod connection;
mod embeddings;
mod encoder;
mod errors;
mod json;
mod messages;
mod models;
mod options;
mod pauses;
mod reply;
mod responses;
mod routes;
mod writer;

use std::{
    mem,
    net::{Ipv4Addr, SocketAddr, TcpListener},
    sync::{Arc, Mutex},
    thread,
    time::Instant,
};

use socket2::{Domain, Socket, Type};

use self::pauses::Pauses;
pub use self::{encoder::Compression, options::ReplyOptions};
use super::http::HttpMessage;
use crate::process::eventually;

pub const CHAT_PATH: &str = "/v1/chat/completions";
pub const RESPONSES_PATH: &str = "/v1/responses";
pub const EMBEDDINGS_PATH: &str = "/v1/embeddings";
pub const MESSAGES_PATH: &str = "/v1/messages";
pub const MODELS_PATH: &str = "/v1/models";

/// The output repeats this text once for each token.
pub const TOKEN_TEXT: &str = " word";

/// Thousands of clients may connect at once, and a dropped connection is only retried after a second.
const LISTEN_BACKLOG: i32 = 4096;

/// The server runs until the process ends. Each open connection takes a thread and a file descriptor.
pub struct MockModel {
    pub port: u16,
    state: Arc<ServerState>,
}

#[derive(Default)]
struct ServerState {
    /// This is `None` if requests are not recorded.
    received: Option<Mutex<Vec<HttpMessage>>>,
    pauses: Pauses,
    token_write_times: Mutex<Vec<Instant>>,
}

impl MockModel {
    pub fn start() -> Self {
        Self::listen(ServerState { received: Some(Mutex::default()), ..ServerState::default() })
    }

    pub fn start_without_recording() -> Self {
        Self::listen(ServerState::default())
    }

    fn listen(state: ServerState) -> Self {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into()).unwrap();
        socket.listen(LISTEN_BACKLOG).unwrap();
        let (listener, state) = (TcpListener::from(socket), Arc::new(state));
        let model = Self { port: listener.local_addr().unwrap().port(), state: state.clone() };
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let state = state.clone();
                thread::spawn(move || connection::serve(&stream, &state));
            }
        });
        model
    }

    /// Returns the requests that have arrived in full, with any chunk framing removed from their bodies.
    pub fn received(&self) -> Vec<HttpMessage> {
        self.state.received.as_ref().expect("the server records requests").lock().unwrap().clone()
    }

    /// Returns how many replies wait for [`Self::release`], including those whose client has hung up.
    pub fn paused(&self) -> usize {
        self.state.pauses.waiting()
    }

    #[track_caller]
    pub fn await_paused(&self, count: usize) {
        eventually(&format!("{count} replies are paused"), || self.paused() == count);
    }

    /// Lets every request that has arrived run to its end, even if it has not reached its pause. Later requests pause.
    pub fn release(&self) {
        self.state.pauses.release();
    }

    /// Removes and returns the times that [`ReplyOptions::record_write_times`] asked for.
    pub fn take_token_write_times(&self) -> Vec<Instant> {
        mem::take(&mut self.state.token_write_times.lock().unwrap())
    }
}
