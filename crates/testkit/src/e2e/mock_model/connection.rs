//! Reads the requests of one connection, and answers each in turn.

use std::{
    io::{self, BufRead, BufReader, Write},
    net::TcpStream,
};

use super::{ServerState, errors, options::ParsedOptions, routes, writer::ReplyWriter};
use crate::e2e::{http::HttpMessage, http_body::BodyReader};

/// This is above Tidegate's own limit, so that a test can tell whose 413 it got.
const MAX_BODY_BYTES: usize = 40 << 20;

/// Returns when the connection should be closed.
pub fn serve(mut stream: &TcpStream, state: &ServerState) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let mut reader = BufReader::new(stream);
    while let Some(mut request) = HttpMessage::read_head(&mut reader) {
        if request.header("expect") == Some("100-continue") {
            stream.write_all(b"HTTP/1.1 100 Continue\r\n\r\n")?;
        }
        let body = read_body(&request, &mut reader)?;
        // The generation is read before the request is recorded, so a test that sees the request can release it.
        let generation = state.pauses.generation();
        let options = ParsedOptions::from_request(&request);
        let writer = ReplyWriter { stream, state, generation, delivery: &options.delivery };
        let reply = match body {
            Some(body) => {
                request.body = body;
                if let Some(received) = &state.received {
                    received.lock().unwrap().push(request.clone());
                }
                routes::reply_to(&request, &options)
            }
            None => errors::reply(routes::vendor_of(&request), 413),
        };
        writer.write(&reply)?;
        if request.header("connection") == Some("close") {
            break;
        }
    }
    Ok(())
}

/// Returns `None` if the body is too large. It is read to its end even then, so that the connection stays usable.
fn read_body(head: &HttpMessage, stream: &mut impl BufRead) -> io::Result<Option<Vec<u8>>> {
    let (mut reader, mut body) = (BodyReader::new(head), Vec::new());
    while let Some(piece) = reader.read_piece(stream)? {
        if body.len() <= MAX_BODY_BYTES {
            body.extend(piece);
        }
    }
    Ok((body.len() <= MAX_BODY_BYTES).then_some(body))
}
