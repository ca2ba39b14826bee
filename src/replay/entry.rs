//! One logged request, with only the fields that the policy can use.

use std::ops::Range;

use foldhash::HashMap;
use jiff::Timestamp;
use smallvec::SmallVec;

use crate::{
    engine::Usage,
    limit::Time,
    policy::Outcome,
    request::{Decimal, Field, Request, Schema, Source},
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Peer,
    Method,
    Host,
    Target,
    /// By their places in the vocabulary's names.
    Header(usize),
    Attribute(usize),
}

/// The names under which a log may hold what a policy reads.
#[derive(Default)]
pub struct Vocabulary {
    names: Vec<String>,
    /// By names in lower case, with `_` for `-`.
    roles: HashMap<String, Role>,
}

impl Vocabulary {
    pub fn of(schema: &Schema) -> Self {
        let mut vocabulary = Self::default();
        vocabulary.add(&schema.client_ip.header, &["", "http_"], Role::Header);
        for (_, attribute) in schema.iter() {
            for source in &attribute.sources {
                match source {
                    Source::Header(name) => vocabulary.add(name, &["", "http_"], Role::Header),
                    Source::Cookie(name) => {
                        vocabulary.add("cookie", &["", "http_"], Role::Header);
                        vocabulary.add_as(&format!("cookie_{name}"), &attribute.name, Role::Attribute);
                    }
                    _ => {}
                }
            }
            let is_built_in =
                |source: &Source| matches!(source, Source::Peer | Source::Method | Source::Host | Source::Target);
            if !attribute.sources.iter().any(is_built_in) {
                vocabulary.add(&attribute.name, &[""], Role::Attribute);
            }
        }
        vocabulary
    }

    fn add(&mut self, name: &str, prefixes: &[&str], role: fn(usize) -> Role) {
        for prefix in prefixes {
            self.add_as(&format!("{prefix}{name}"), name, role);
        }
    }

    fn add_as(&mut self, logged: &str, name: &str, role: fn(usize) -> Role) {
        self.roles.insert(folded(logged), role(self.names.len()));
        self.names.push(name.into());
    }

    pub fn role(&self, folded_name: &str) -> Option<Role> {
        self.roles.get(folded_name).copied()
    }
}

pub fn folded(name: &str) -> String {
    name.trim_start_matches([':', '@']).to_ascii_lowercase().replace('-', "_")
}

#[derive(Default)]
pub struct Entry {
    pub time: Time,
    pub status: Option<u16>,
    pub bytes_sent: Option<u64>,
    pub bytes_received: Option<u64>,
    text: Vec<u8>,
    fields: SmallVec<[(Role, Range<usize>); 4]>,
}

impl Entry {
    /// A proxy logs `-` for what it does not have.
    pub fn set(&mut self, role: impl Into<Option<Role>>, value: &[u8]) {
        if let Some(role) = role.into().filter(|_| !matches!(value, b"" | b"-")) {
            self.fields.push((role, self.text.len()..self.text.len() + value.len()));
            self.text.extend_from_slice(value);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.fields.is_empty()
    }

    /// The memory that it takes.
    pub fn size(&self) -> usize {
        size_of::<Self>() + self.text.capacity() + self.fields.capacity() * size_of::<(Role, Range<usize>)>()
    }

    pub fn has(&self, role: Role) -> bool {
        self.fields.iter().any(|(known, _)| *known == role)
    }

    /// `GET /path HTTP/1.1`. What is no request line still came from its address.
    pub fn set_request_line(&mut self, line: &[u8]) {
        let mut words = line.split(|&byte| byte == b' ');
        if let (Some(method), Some(target)) = (words.next(), words.next()) {
            self.set(Role::Method, method);
            self.set(Role::Target, target);
        }
    }

    /// Envoy has added its peer to the header's end, unless the peer is logged by itself.
    pub fn set_forwarded(&mut self, header: &[u8], vocabulary: &Vocabulary) {
        let mut earlier = header;
        if !self.has(Role::Peer) {
            let start = memchr::memrchr(b',', header).map_or(0, |comma| comma + 1);
            self.set(Role::Peer, header[start..].trim_ascii());
            earlier = &header[..start.saturating_sub(1)];
        }
        self.set(vocabulary.role("x_forwarded_for"), earlier);
    }

    /// Envoy logs 0 where the client hung up first.
    pub fn set_status(&mut self, digits: &[u8]) {
        self.status = number(digits).map(|status| if status == 0 { Outcome::CLIENT_ABORT } else { status });
    }

    pub fn request<'a>(&'a self, vocabulary: &'a Vocabulary) -> Request<'a> {
        let mut request = Request::default();
        for (role, range) in &self.fields {
            let value = &self.text[range.clone()];
            match *role {
                Role::Peer => request.peer = value,
                Role::Method => request.method = value,
                Role::Host => request.host = value,
                Role::Target => request.target = value,
                Role::Header(name) => request.headers.push(Field::new(vocabulary.names[name].as_bytes(), value)),
                Role::Attribute(name) => request.supplied.push(Field::new(vocabulary.names[name].as_bytes(), value)),
            }
        }
        request
    }

    pub fn usage(&self) -> Usage {
        let mut usage = Usage::default();
        for (name, bytes) in [(Usage::BYTES_SENT, self.bytes_sent), (Usage::BYTES_RECEIVED, self.bytes_received)] {
            bytes.inspect(|bytes| usage.add(name, bytes.to_string()));
        }
        usage
    }
}

pub fn number<T: std::str::FromStr>(digits: &[u8]) -> Option<T> {
    str::from_utf8(digits).ok()?.parse().ok()
}

/// Envoy may write a large one with an exponent.
pub fn byte_count(text: &[u8]) -> Option<u64> {
    Decimal::parse(text).map(|count| count.scaled_up(0))
}

/// Neighbouring lines often have the same time, so the last one is remembered.
#[derive(Default)]
pub struct TimeReader(Vec<u8>, Option<Time>);

impl TimeReader {
    pub fn read(&mut self, text: &[u8]) -> Option<Time> {
        if self.0 != text {
            text.clone_into(&mut self.0);
            self.1 = str::from_utf8(text)
                .ok()
                .and_then(timestamp)
                .and_then(|time| time.as_microsecond().try_into().ok())
                .map(Time);
        }
        self.1
    }
}

/// NGINX's own form, RFC 3339, or seconds or milliseconds since the epoch.
fn timestamp(text: &str) -> Option<Timestamp> {
    if text.contains('/') {
        return Timestamp::strptime("%d/%b/%Y:%H:%M:%S %z", text).ok();
    }
    text.parse().ok().or_else(|| {
        let seconds = text.parse().ok().map(|number: f64| if number > 1e11 { number / 1e3 } else { number })?;
        Timestamp::from_duration(jiff::SignedDuration::try_from_secs_f64(seconds).ok()?).ok()
    })
}
