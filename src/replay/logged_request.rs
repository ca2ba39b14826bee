//! Holds one logged request, with only the fields that the policy can use.

use std::{net::IpAddr, ops::Range};

use smallvec::SmallVec;
use tidegate_engine::{
    engine::ReportedUsage,
    limit::Time,
    llm::TokenKind,
    policy::Outcome,
    request::{AttributeKind, Decimal, NormalizedValue, Request, RequestField},
};

use super::{
    log_field_roles::{LogFieldRole, LogFieldRoles},
    parse_guess::{LogParseGuess, LogParseGuesses},
};

#[derive(Default)]
pub struct LoggedRequest {
    pub time: Time,
    status: Option<u16>,
    stated_outcome: Option<Outcome>,
    /// This is true if the line's outcome is `verified`, which is about the latest code that its recipient was sent.
    pub verifies_code: bool,
    pub bytes_sent: Option<u64>,
    pub bytes_received: Option<u64>,
    pub peer_address: Option<IpAddr>,
    /// The log line has this address outside its client field. It may be the real client's if the peer is a proxy.
    pub possible_client_address: Option<IpAddr>,
    /// This is true if the line would show the request's query, had there been one.
    pub log_includes_query: bool,
    pub parse_guesses: LogParseGuesses,
    field_bytes: Vec<u8>,
    field_ranges: SmallVec<[(LogFieldRole, Range<usize>); 4]>,
}

impl LoggedRequest {
    pub fn set_field(&mut self, role: impl Into<Option<LogFieldRole>>, value: &[u8]) {
        if let Some(role) = role.into().filter(|_| !is_empty_or_placeholder(value)) {
            self.field_ranges.push((role, self.field_bytes.len()..self.field_bytes.len() + value.len()));
            self.field_bytes.extend_from_slice(value);
        }
    }

    /// Returns whether the line describes a request. Many other lines have a time and a host, so those do not suffice.
    pub fn is_request(&self) -> bool {
        self.field_ranges.iter().any(|(role, _)| *role != LogFieldRole::Host)
    }

    /// Returns how many bytes of memory the entry takes.
    pub fn memory_bytes(&self) -> usize {
        size_of::<Self>()
            + self.field_bytes.capacity()
            + self.field_ranges.capacity() * size_of::<(LogFieldRole, Range<usize>)>()
    }

    /// Returns the field that has this role. If several fields have it, the last one is returned.
    pub fn field(&self, role: LogFieldRole) -> Option<&[u8]> {
        self.field_ranges.iter().rfind(|(known, _)| *known == role).map(|(_, range)| &self.field_bytes[range.clone()])
    }

    /// Returns the values of all fields, joined together.
    pub fn field_bytes(&self) -> &[u8] {
        &self.field_bytes
    }

    pub fn has_field(&self, role: LogFieldRole) -> bool {
        self.field(role).is_some()
    }

    /// Sets the method and target from a line such as `GET /path HTTP/1.1`. Other text is ignored, because a malformed
    /// request still counts against its address.
    pub fn set_request_line(&mut self, line: &[u8]) {
        let mut words = line.split(|&byte| byte == b' ');
        if let (Some(method), Some(target)) = (words.next(), words.next()) {
            self.set_field(LogFieldRole::Method, method);
            self.set_field(LogFieldRole::RequestTarget, target);
            // A request line with no protocol was assembled by the log format, usually to leave the query out.
            self.log_includes_query = words.next().is_some() || target.contains(&b'?');
        }
    }

    /// Sets the peer from an address, or from a list that ends in the peer as `X-Forwarded-For` does. Returns `None` if
    /// the text is neither.
    pub fn set_peer(&mut self, list: &[u8], policy_fields: &LogFieldRoles) -> Option<()> {
        let start = memchr::memrchr(b',', list).map_or(0, |comma| comma + 1);
        let peer = list[start..].trim_ascii();
        self.peer_address = Some(parse_address(peer)?);
        self.set_field(LogFieldRole::PeerAddress, peer);
        self.set_forwarded_for(&list[..start.saturating_sub(1)], policy_fields);
        Some(())
    }

    pub fn set_forwarded_for(&mut self, header: &[u8], policy_fields: &LogFieldRoles) {
        if !is_empty_or_placeholder(header) {
            self.set_field(policy_fields.forwarded_for_role, header);
            self.record_possible_client_address(header, policy_fields);
        }
    }

    /// Uses a field that may be `X-Forwarded-For` as that header, and records the guess. The field is used only if the
    /// peer is a trusted proxy and the header has not been found.
    pub fn guess_forwarded_for(&mut self, field: &[u8], guess: LogParseGuess, policy_fields: &LogFieldRoles) {
        self.record_possible_client_address(field, policy_fields);
        if self.peer_address.is_some_and(|peer| policy_fields.trusted_proxies.contains(peer))
            && policy_fields.forwarded_for_role.is_some_and(|role| !self.has_field(role))
        {
            self.set_field(policy_fields.forwarded_for_role, field);
            self.parse_guesses.add(guess);
        }
    }

    pub fn record_possible_client_address(&mut self, list: &[u8], policy_fields: &LogFieldRoles) {
        let may_be_client =
            |&other: &IpAddr| Some(other) != self.peer_address && !policy_fields.trusted_proxies.contains(other);
        let mut addresses = list.split(|&byte| byte == b',').filter_map(parse_address);
        self.possible_client_address = self.possible_client_address.or_else(|| addresses.find(may_be_client));
    }

    /// Sets the status, or returns `None` if the text is neither a number nor a placeholder such as `-`. Envoy logs 0
    /// if the client hung up.
    pub fn set_status(&mut self, digits: &[u8]) -> Option<()> {
        self.status = parse_number(digits).map(|status| if status == 0 { Outcome::CLIENT_ABORT } else { status });
        (self.status.is_some() || is_empty_or_placeholder(digits)).then_some(())
    }

    pub fn set_stated_outcome(&mut self, text: &[u8]) {
        self.stated_outcome =
            (!is_empty_or_placeholder(text)).then(|| Outcome::parse(text).unwrap_or(Outcome::UNKNOWN));
        self.verifies_code = Outcome::parse_for_code(text) == Some(Outcome::CODE_VERIFIED);
    }

    /// Returns how the request ended, if the line says so.
    pub fn outcome(&self) -> Option<Outcome> {
        self.stated_outcome.or(self.status.map(Outcome::from))
    }

    pub fn to_engine_request<'a>(&'a self, policy_fields: &'a LogFieldRoles) -> Request<'a> {
        let mut request = Request::default();
        for (role, range) in &self.field_ranges {
            let value = &self.field_bytes[range.clone()];
            match *role {
                LogFieldRole::PeerAddress => request.peer_address = value,
                LogFieldRole::Method => request.method = value,
                LogFieldRole::Host => request.host = value,
                LogFieldRole::RequestTarget => request.path_and_query = value,
                LogFieldRole::Header(name) => {
                    request.headers.push(RequestField::new(policy_fields.name_in_policy(name).as_bytes(), value));
                }
                LogFieldRole::Attribute(name) => {
                    request
                        .supplied_attributes
                        .push(RequestField::new(policy_fields.name_in_policy(name).as_bytes(), value));
                }
                // Query parameters have already been added to the target, and tokens belong to the outcome.
                LogFieldRole::Parameter(_) | LogFieldRole::Tokens(_) => {}
            }
        }
        request
    }

    pub fn usage(&self) -> ReportedUsage {
        let mut usage = ReportedUsage::default();
        for (name, bytes) in
            [(ReportedUsage::BYTES_SENT, self.bytes_sent), (ReportedUsage::BYTES_RECEIVED, self.bytes_received)]
        {
            bytes.inspect(|bytes| usage.add(name, bytes.to_string()));
        }
        for (kind, tokens) in self.token_fields() {
            usage.add(kind.name(), tokens);
        }
        usage
    }

    pub fn token_fields(&self) -> impl Iterator<Item = (TokenKind, &[u8])> {
        TokenKind::ALL.into_iter().filter_map(|kind| Some((kind, self.field(LogFieldRole::Tokens(kind))?)))
    }
}

/// Returns whether a value is a placeholder. Proxies log `-` for a missing value, and Caddy and Traefik log `REDACTED`
/// for a hidden one.
pub fn is_empty_or_placeholder(value: &[u8]) -> bool {
    matches!(value, b"" | b"-" | b"REDACTED")
}

pub fn parse_address(text: &[u8]) -> Option<IpAddr> {
    match AttributeKind::Address.normalize(text.into())? {
        NormalizedValue::Address(address) => Some(address),
        NormalizedValue::Text(_) => None,
    }
}

pub fn parse_number<T: std::str::FromStr>(digits: &[u8]) -> Option<T> {
    str::from_utf8(digits).ok()?.parse().ok()
}

/// Parses a count of bytes. Envoy may write a large count with an exponent.
pub fn parse_byte_count(text: &[u8]) -> Option<u64> {
    Decimal::parse(text).map(|count| count.scale_rounding_up(0))
}
