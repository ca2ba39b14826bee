//! Implements a minimal HTTP/1.1 client, so that tests can send bytes that a client library would refuse.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{Ipv4Addr, TcpStream},
    time::Duration,
};

use serde_json::Value;

use super::http_body::{LAST_CHUNK, encode_chunk};

/// Holds an HTTP request or response.
#[derive(Clone, Debug, Default)]
pub struct HttpMessage {
    pub first_line: String,
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
}

impl HttpMessage {
    /// Reads one message. Returns `None` if the peer has closed the connection.
    pub fn read(stream: &mut impl BufRead) -> Option<Self> {
        let mut message = Self::read_head(stream)?;
        let length = message.header("content-length").map_or(0, |length| length.parse().unwrap());
        stream.take(length).read_to_end(&mut message.body).ok()?;
        Some(message)
    }

    /// Reads the first line and the headers, and leaves the body in the stream.
    pub(super) fn read_head(stream: &mut impl BufRead) -> Option<Self> {
        let mut line = || {
            let mut line = Vec::new();
            stream.read_until(b'\n', &mut line).ok()?;
            Some(String::from_utf8_lossy(&line).trim_end().to_owned()).filter(|line| !line.is_empty())
        };
        let mut message = Self { first_line: line()?, ..Self::default() };
        while let Some(header) = line() {
            let (name, value) = header.split_once(':')?;
            message.headers.push((name.to_lowercase(), value.trim().into()));
        }
        Some(message)
    }

    pub fn status(&self) -> u16 {
        self.first_line.split(' ').nth(1).unwrap().parse().unwrap()
    }

    /// Returns the value of a header. Panics if the header appears twice.
    #[track_caller]
    pub fn header(&self, name: &str) -> Option<&str> {
        let mut values = self.headers.iter().filter(|(known, _)| known == name).map(|(_, value)| value.as_str());
        let value = values.next();
        assert_eq!(values.next(), None, "{name} stands twice");
        value
    }

    pub fn body_text(&self) -> &str {
        str::from_utf8(&self.body).unwrap()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body)
            .unwrap_or_else(|_| panic!("not JSON: {} {}", self.first_line, self.body_text()))
    }
}

#[must_use]
pub struct RequestBuilder {
    pub(super) port: u16,
    request_line_and_headers: Vec<u8>,
    body: Vec<u8>,
}

pub fn get(port: u16, target: &str) -> RequestBuilder {
    RequestBuilder::new(port, "GET", target)
}

pub fn post(port: u16, target: &str, body: impl Into<Vec<u8>>) -> RequestBuilder {
    RequestBuilder::new(port, "POST", target).body(body)
}

impl RequestBuilder {
    pub fn new(port: u16, method: &str, target: &str) -> Self {
        let head = format!("{method} {target} HTTP/1.1\r\nhost: shop.example\r\nconnection: close\r\n");
        Self { port, request_line_and_headers: head.into(), body: Vec::new() }
    }

    pub fn header(mut self, name: &str, value: impl AsRef<[u8]>) -> Self {
        self.request_line_and_headers.extend([name.as_bytes(), b": ", value.as_ref(), b"\r\n"].concat());
        self
    }

    pub fn body(self, body: impl Into<Vec<u8>>) -> Self {
        let body = body.into();
        let call = self.header("content-length", body.len().to_string());
        Self { body, ..call }
    }

    /// Sets a body that has no declared length, and is sent in HTTP chunks of `chunk_bytes`.
    pub fn chunked_body(self, body: impl AsRef<[u8]>, chunk_bytes: usize) -> Self {
        let mut chunks: Vec<_> = body.as_ref().chunks(chunk_bytes).map(encode_chunk).collect();
        chunks.push(LAST_CHUNK.into());
        Self { body: chunks.concat(), ..self.header("transfer-encoding", "chunked") }
    }

    pub fn host(mut self, host: &str) -> Self {
        self.request_line_and_headers =
            String::from_utf8(self.request_line_and_headers).unwrap().replacen("shop.example", host, 1).into();
        self
    }

    pub fn user_id_header(self, user: impl AsRef<[u8]>) -> Self {
        self.header("x-user-id", user)
    }

    /// Returns the request's bytes without the header that asks the server to close the connection.
    pub(super) fn into_keep_alive_bytes(self) -> Vec<u8> {
        let lines = self.request_line_and_headers.split_inclusive(|&byte| byte == b'\n');
        let kept: Vec<_> = lines.filter(|line| line != b"connection: close\r\n").collect();
        [&kept.concat()[..], b"\r\n", &self.body].concat()
    }

    /// Sends the request and leaves the response unread. Dropping the returned stream disconnects the client.
    pub fn send_without_waiting(self) -> TcpStream {
        let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port)).unwrap();
        stream.set_read_timeout(Some(Duration::from_mins(1))).unwrap();
        // A server may refuse, and close, before it has read everything.
        stream.write_all(&[&self.request_line_and_headers[..], b"\r\n", &self.body].concat()).ok();
        stream
    }

    /// Returns `None` if the connection closes without a response, which is how a TCP proxy refuses a client.
    pub fn try_send(self) -> Option<HttpMessage> {
        HttpMessage::read(&mut BufReader::new(self.send_without_waiting()))
    }

    pub fn send(self) -> HttpMessage {
        self.try_send().expect("a response")
    }

    pub fn send_and_check_allowed(self) -> bool {
        self.try_send().is_some_and(|response| response.status() == 200)
    }

    pub fn status(self) -> u16 {
        self.send().status()
    }
}
