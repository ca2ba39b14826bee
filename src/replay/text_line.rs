//! NGINX's combined format, and Envoy's and Istio's default ones.

use std::borrow::Cow;

use memchr::{memchr, memmem};
use smallvec::SmallVec;

use super::entry::{Entry, Role, TimeReader, Vocabulary, byte_count, number};
use crate::request::Kind;

/// `ADDRESS - USER [TIME] "REQUEST" STATUS BYTES "REFERER" "AGENT"`, and perhaps `"X-FORWARDED-FOR"`.
pub fn combined(line: &[u8], vocabulary: &Vocabulary, times: &mut TimeReader) -> Option<Entry> {
    let (mut entry, (who, rest)) = bracketed_time(line, times)?;
    let mut who = who.trim_ascii().splitn(3, |&byte| byte == b' ');
    // With a container's name or the like in front, every request would seem to be invalid.
    entry.set(Role::Peer, who.next().filter(|&peer| Kind::Address.normalise(peer.into()).is_some())?);
    entry.set(vocabulary.role("remote_user"), who.nth(1)?);
    let [request, status, bytes, headers @ ..] = &words(rest)[..] else {
        return None;
    };
    entry.set_request_line(&unescaped(request));
    entry.set_status(status);
    entry.bytes_sent = byte_count(bytes);
    for (name, value) in ["referer", "user_agent", "x_forwarded_for"].into_iter().zip(headers) {
        if let Some(role) = vocabulary.role(name) {
            entry.set(role, &unescaped(value));
        }
    }
    entry.status.map(|_| entry)
}

/// `[TIME] "REQUEST" STATUS FLAGS RECEIVED SENT DURATION UPSTREAM_TIME "X-FORWARDED-FOR" "AGENT" "ID" "HOST" "UPSTREAM"`.
/// Istio has three more fields after the flags and six at the end, the third last of which is the peer.
pub fn envoy(line: &[u8], vocabulary: &Vocabulary, times: &mut TimeReader) -> Option<Entry> {
    let (mut entry, (_, rest)) = bracketed_time(line, times)?;
    let words = words(rest);
    let [request, status, _flags, rest @ ..] = &words[..] else {
        return None;
    };
    let rest = match rest {
        [details, _, _, rest @ .., _, _, _, peer, _, _] if number::<u64>(details).is_none() => {
            entry.set(Role::Peer, peer);
            rest
        }
        _ => rest,
    };
    // Envoy does not escape quotes, so an agent may be several words.
    let [received, sent, _, _, forwarded, agent, .., _id, host, _upstream] = rest else {
        return None;
    };
    entry.set_request_line(request);
    entry.set_status(status);
    (entry.bytes_received, entry.bytes_sent) = (byte_count(received), byte_count(sent));
    entry.set_forwarded(forwarded, vocabulary);
    entry.set(vocabulary.role("user_agent"), agent);
    entry.set(Role::Host, host);
    entry.status.map(|_| entry)
}

/// What stands before the time, and after it.
type Around<'l> = (&'l [u8], &'l [u8]);

fn bracketed_time<'l>(line: &'l [u8], times: &mut TimeReader) -> Option<(Entry, Around<'l>)> {
    let end = memmem::find(line, b"] \"")?;
    let start = memchr::memrchr(b'[', &line[..end])?;
    let mut entry = Entry::default();
    entry.time = times.read(&line[start + 1..end])?;
    Some((entry, (&line[..start], &line[end + 1..])))
}

/// Parted by spaces, but not within quotes, which are dropped.
fn words(mut rest: &[u8]) -> SmallVec<[&[u8]; 24]> {
    let mut words = SmallVec::new();
    loop {
        let (word, after) = match rest.trim_ascii_start() {
            [] => return words,
            [b'"', quoted @ ..] => {
                let closes = |&quote: &usize| quoted.get(quote + 1).is_none_or(|&next| next == b' ');
                quoted.split_at(memchr::memchr_iter(b'"', quoted).find(closes).unwrap_or(quoted.len()))
            }
            bare => bare.split_at(memchr(b' ', bare).unwrap_or(bare.len())),
        };
        words.push(word);
        rest = after.get(1..).unwrap_or_default();
    }
}

/// NGINX writes quotes, backslashes and all that is not printable ASCII as `\xHH`.
fn unescaped(text: &[u8]) -> Cow<'_, [u8]> {
    if !text.contains(&b'\\') {
        return text.into();
    }
    let mut pieces = text.split(|&byte| byte == b'\\');
    let mut bytes = pieces.next().unwrap_or_default().to_vec();
    for piece in pieces {
        let escape = piece.strip_prefix(b"x").and_then(|rest| rest.split_at_checked(2));
        let decoded =
            escape.and_then(|(hex, rest)| Some((u8::from_str_radix(str::from_utf8(hex).ok()?, 16).ok()?, rest)));
        let (byte, rest) = decoded.unwrap_or((b'\\', piece));
        bytes.push(byte);
        bytes.extend_from_slice(rest);
    }
    bytes.into()
}
