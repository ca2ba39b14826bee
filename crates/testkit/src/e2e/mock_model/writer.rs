//! Writes a reply to its connection, with the framing, pauses and faults that the request asked for.

use std::{
    io::{self, ErrorKind, Write},
    net::TcpStream,
    thread,
    time::Instant,
};

use http::StatusCode;

use super::{
    ServerState,
    encoder::Encoder,
    json::to_text,
    options::Delivery,
    pauses::Generation,
    reply::{EventStream, Reply},
};
use crate::e2e::http_body::{LAST_CHUNK, encode_chunk};

pub struct ReplyWriter<'a> {
    pub stream: &'a TcpStream,
    pub state: &'a ServerState,
    pub generation: Generation,
    pub delivery: &'a Delivery,
}

impl ReplyWriter<'_> {
    /// Returns an error if the reply is incomplete, whether the client hung up or asked for a cut.
    pub fn write(&self, reply: &Reply) -> io::Result<()> {
        if self.delivery.pause_before_headers {
            self.state.pauses.wait(self.generation);
        }
        match reply {
            Reply::Whole { status, body } => self.write_whole(*status, &to_text(body)),
            Reply::Stream(events) => self.write_stream(events),
        }
    }

    fn write_whole(&self, status: u16, text: &str) -> io::Result<()> {
        let mut encoder = Encoder::new(self.delivery.compression);
        let body = [encoder.encode(text), encoder.finish()].concat();
        let is_chunked = self.delivery.chunk_bytes.is_some();
        let write = |bytes| if is_chunked { self.write_chunks(bytes) } else { self.write_bytes(bytes) };
        self.write_head(status, "application/json", (!is_chunked).then_some(body.len()))?;

        let (pauses, cuts) = (self.delivery.pause_after.is_some(), self.delivery.cut_after.is_some());
        let (first, rest) = body.split_at(if pauses || cuts { body.len() / 2 } else { body.len() });
        write(first)?;
        self.interrupt(pauses, cuts)?;
        write(rest)?;
        if is_chunked { self.write_bytes(LAST_CHUNK) } else { Ok(()) }
    }

    fn write_stream(&self, events: &EventStream) -> io::Result<()> {
        let delivery = self.delivery;
        let mut encoder = Encoder::new(delivery.compression);
        let line_end = if delivery.crlf { "\r\n" } else { "\n" };
        let mut write_event = |event: &String| self.write_chunks(&encoder.encode(&event.replace('\n', line_end)));
        let interrupt_after =
            |tokens| self.interrupt(delivery.pause_after == Some(tokens), delivery.cut_after == Some(tokens));

        self.write_head(200, "text/event-stream; charset=utf-8", None)?;
        events.opening.iter().try_for_each(&mut write_event)?;
        interrupt_after(0)?;
        for (index, event) in events.tokens.iter().enumerate() {
            if index > 0 {
                thread::sleep(delivery.interval);
            }
            if delivery.record_write_times {
                self.state.token_write_times.lock().unwrap().push(Instant::now());
            }
            write_event(event)?;
            interrupt_after(index + 1)?;
        }
        events.closing.iter().try_for_each(write_event)?;
        self.write_chunks(&encoder.finish())?;
        self.write_bytes(LAST_CHUNK)
    }

    fn interrupt(&self, pauses: bool, cuts: bool) -> io::Result<()> {
        if pauses {
            self.state.pauses.wait(self.generation);
        }
        if cuts { Err(ErrorKind::ConnectionAborted.into()) } else { Ok(()) }
    }

    /// The body is chunked if it has no `length`.
    fn write_head(&self, status: u16, content_type: &str, length: Option<usize>) -> io::Result<()> {
        let reason = StatusCode::from_u16(status).unwrap().canonical_reason().unwrap_or("Error");
        let mut lines = vec![format!("HTTP/1.1 {status} {reason}"), format!("content-type: {content_type}")];
        lines.extend(self.delivery.compression.map(|compression| format!("content-encoding: {}", compression.name())));
        lines.push(length.map_or("transfer-encoding: chunked".into(), |length| format!("content-length: {length}")));
        self.write_bytes((lines.join("\r\n") + "\r\n\r\n").as_bytes())
    }

    fn write_chunks(&self, bytes: &[u8]) -> io::Result<()> {
        let mut chunks = bytes.chunks(self.delivery.chunk_bytes.unwrap_or(usize::MAX));
        chunks.try_for_each(|chunk| self.write_bytes(&encode_chunk(chunk)))
    }

    fn write_bytes(&self, bytes: &[u8]) -> io::Result<()> {
        let mut stream = self.stream;
        stream.write_all(bytes)
    }
}
