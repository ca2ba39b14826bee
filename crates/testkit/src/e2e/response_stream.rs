//! Implements a blocking HTTP/1.1 client that reads a response as it arrives.

use std::{
    io::{BufReader, ErrorKind, Write},
    net::{Ipv4Addr, TcpStream},
    time::Duration,
};

use memchr::memmem;

use super::{
    http::{HttpMessage, RequestBuilder},
    http_body::BodyReader,
};

/// The timeout is generous, because only a failing test waits this long.
const IO_TIMEOUT: Duration = Duration::from_mins(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BodyEnd {
    Complete,
    /// The connection closed before the last chunk or the declared length.
    Cut,
}

/// Holds the response to a request on a keep-alive connection. Dropping it hangs up.
pub struct ResponseStream {
    connection: BufReader<TcpStream>,
    received: HttpMessage,
    /// This is `None` until the headers have been read.
    body_reader: Option<BodyReader>,
    end: Option<BodyEnd>,
}

impl ResponseStream {
    /// Sends the request on a new connection, and returns without waiting for the response.
    pub fn open(request: RequestBuilder) -> Self {
        let connection = TcpStream::connect((Ipv4Addr::LOCALHOST, request.port)).unwrap();
        connection.set_nodelay(true).unwrap();
        connection.set_read_timeout(Some(IO_TIMEOUT)).unwrap();
        connection.set_write_timeout(Some(IO_TIMEOUT)).unwrap();
        Self::send(BufReader::new(connection), request)
    }

    /// Reads the rest of this response, and sends another request on the same connection.
    #[track_caller]
    pub fn send_next(mut self, request: RequestBuilder) -> Self {
        assert_eq!(self.read_to_end(), BodyEnd::Complete);
        Self::send(self.connection, request)
    }

    fn send(mut connection: BufReader<TcpStream>, request: RequestBuilder) -> Self {
        // A server may refuse, and close, before it has read everything.
        connection.get_mut().write_all(&request.into_keep_alive_bytes()).ok();
        Self { connection, received: HttpMessage::default(), body_reader: None, end: None }
    }

    /// Waits for the headers, and returns them with as much of the body as has been read. Panics if none come.
    #[track_caller]
    pub fn received(&mut self) -> &HttpMessage {
        if self.body_reader.is_none() {
            self.received = HttpMessage::read_head(&mut self.connection).expect("a response");
            self.body_reader = Some(BodyReader::new(&self.received));
        }
        &self.received
    }

    #[track_caller]
    pub fn status(&mut self) -> u16 {
        self.received().status()
    }

    /// Waits for more of the body, and returns at most one HTTP chunk of it. Returns `None` once the body has ended.
    #[track_caller]
    pub fn read_piece(&mut self) -> Option<Vec<u8>> {
        self.received();
        if self.end.is_some() {
            return None;
        }
        self.end = match self.body_reader.as_mut().unwrap().read_piece(&mut self.connection) {
            Ok(Some(piece)) => {
                self.received.body.extend(&piece);
                return Some(piece);
            }
            Ok(None) => Some(BodyEnd::Complete),
            Err(error) if matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset) => {
                Some(BodyEnd::Cut)
            }
            Err(error) => panic!("the response neither continued nor ended: {error}"),
        };
        None
    }

    /// Reads until the body contains `text`. Panics if the body ends first.
    #[track_caller]
    pub fn read_until(&mut self, text: &str) {
        self.read_until_count(text, 1);
    }

    /// Reads until the body, from its start, contains `text` at least `count` times. Panics if the body ends first.
    #[track_caller]
    pub fn read_until_count(&mut self, text: &str, count: usize) {
        while memmem::find_iter(&self.received().body, text).count() < count {
            assert!(
                self.read_piece().is_some(),
                "the body ended before {count} of `{text}`: {} {}",
                self.received.first_line,
                String::from_utf8_lossy(&self.received.body)
            );
        }
    }

    #[track_caller]
    pub fn read_to_end(&mut self) -> BodyEnd {
        while self.read_piece().is_some() {}
        self.end.unwrap()
    }

    /// Returns the whole response. Panics if it is cut off.
    #[track_caller]
    pub fn finish(mut self) -> HttpMessage {
        assert_eq!(self.read_to_end(), BodyEnd::Complete);
        self.received
    }
}
