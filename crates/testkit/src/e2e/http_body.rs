//! Reads the body of an HTTP/1.1 message as it arrives, and writes HTTP chunks.

use std::io::{self, BufRead, ErrorKind};

use super::http::HttpMessage;

pub const LAST_CHUNK: &[u8] = b"0\r\n\r\n";

/// `data` must not be empty, because an empty chunk ends the body.
pub fn encode_chunk(data: &[u8]) -> Vec<u8> {
    [format!("{:x}\r\n", data.len()).as_bytes(), data, b"\r\n"].concat()
}

pub struct BodyReader {
    /// This counts the unread bytes of the current chunk, or of the whole body if it is not chunked.
    bytes_left: usize,
    has_more_chunks: bool,
}

impl BodyReader {
    /// A message that is not chunked and declares no length has an empty body.
    pub fn new(head: &HttpMessage) -> Self {
        Self {
            bytes_left: head.header("content-length").map_or(0, |length| length.parse().unwrap()),
            has_more_chunks: head.header("transfer-encoding").is_some_and(|name| name.eq_ignore_ascii_case("chunked")),
        }
    }

    /// Waits for more of the body, and returns at most one chunk of it. Returns `None` at the body's end, and an error
    /// if the connection closes before that.
    pub fn read_piece(&mut self, stream: &mut impl BufRead) -> io::Result<Option<Vec<u8>>> {
        if self.bytes_left == 0 && self.has_more_chunks {
            self.start_chunk(stream)?;
        }
        if self.bytes_left == 0 {
            return Ok(None);
        }
        let available = stream.fill_buf()?;
        if available.is_empty() {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        let piece = available[..available.len().min(self.bytes_left)].to_vec();
        stream.consume(piece.len());
        self.bytes_left -= piece.len();
        Ok(Some(piece))
    }

    fn start_chunk(&mut self, stream: &mut impl BufRead) -> io::Result<()> {
        let mut line = read_line(stream)?;
        // The line end after the previous chunk is read only now, so that its data never waits for it.
        if line.is_empty() {
            line = read_line(stream)?;
        }
        self.bytes_left = usize::from_str_radix(line.split(';').next().unwrap(), 16).expect("a chunk size");
        if self.bytes_left == 0 {
            // Any trailers end at an empty line.
            while !read_line(stream)?.is_empty() {}
            self.has_more_chunks = false;
        }
        Ok(())
    }
}

fn read_line(stream: &mut impl BufRead) -> io::Result<String> {
    let mut line = String::new();
    stream.read_line(&mut line)?;
    line.strip_suffix("\r\n").map(String::from).ok_or_else(|| ErrorKind::UnexpectedEof.into())
}
