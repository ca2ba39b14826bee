//! Outcomes from NGINX's `access_log syslog:`, one to a datagram:
//!
//! ```text
//! <190>Dec 25 17:07:15 tidegate: {"ticket":"…","status":"401"}
//! ```

use std::sync::Arc;

use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::{net::UdpSocket, sync::Semaphore};

use super::{Doors, outcomes};
use crate::request::scalar_text;

/// Beyond this, datagrams wait in the socket's buffer.
const SETTLED_AT_ONCE: usize = 4096;
const DOOR: &str = "syslog";

#[derive(Deserialize)]
struct Line<'d> {
    #[serde(borrow)]
    ticket: &'d RawValue,
    #[serde(borrow)]
    status: &'d RawValue,
}

pub async fn serve_syslog(doors: Arc<Doors>, socket: UdpSocket) {
    let under_way = Arc::new(Semaphore::new(SETTLED_AT_ONCE));
    let mut datagram = vec![0; u16::MAX.into()];
    while let Ok(permit) = under_way.clone().acquire_owned().await {
        let Ok(length) = socket.recv(&mut datagram).await else {
            continue;
        };
        match parse(&datagram[..length]) {
            None => outcomes::note_unreadable(DOOR),
            // NGINX's ways to write a variable that has no value.
            Some((ticket, _)) if ticket.is_empty() || ticket == b"-" => {}
            Some((ticket, status)) => {
                let doors = doors.clone();
                tokio::spawn(async move {
                    doors.report(&ticket, status, DOOR).await.ok();
                    drop(permit);
                });
            }
        }
    }
}

/// The ticket and the status.
pub fn parse(datagram: &[u8]) -> Option<(Vec<u8>, Option<u64>)> {
    let line: Line<'_> = serde_json::from_slice(&datagram[memchr::memchr(b'{', datagram)?..]).ok()?;
    Some((
        scalar_text(line.ticket)?.into(),
        scalar_text(line.status).and_then(|status| outcomes::parse_status(&status)),
    ))
}
