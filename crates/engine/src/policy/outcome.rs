//! Defines a request's outcome, and the sets of outcomes that `refund_on` and `reset_on` list.

use std::ops::RangeInclusive;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outcome {
    pub status: u16,
    pub name: Option<&'static str>,
}

impl Outcome {
    /// NGINX reports this status when a client disconnects. The class `4xx` excludes it, because otherwise a client
    /// could disconnect to get a refund for work that was done.
    pub const CLIENT_ABORT: u16 = 499;

    pub const VERIFIED: &str = "verified";
    pub const UNDELIVERED: &str = "undelivered";

    /// An application reports this outcome for a request that succeeded. The outcome also matches `200` and `2xx`.
    pub const SUCCESS: Self = Self { status: 200, name: Some("success") };
    /// The `failure` outcome matches no status, because a list such as `4xx` may be meant only for requests that the
    /// application never attempted.
    pub const FAILURE: Self = Self { status: 0, name: Some("failure") };
    /// A one-time code was entered. The outcome also matches `200` and `2xx`.
    pub const CODE_VERIFIED: Self = Self { status: 200, name: Some(Self::VERIFIED) };
    /// The message with a one-time code was not delivered. The outcome also matches `502` and `5xx`.
    pub const CODE_UNDELIVERED: Self = Self { status: 502, name: Some(Self::UNDELIVERED) };
    /// An unknown outcome matches no `refund_on` or `reset_on` list, so the request stays charged.
    pub const UNKNOWN: Self = Self { status: 0, name: None };

    /// Parses an outcome that an application reports explicitly: `success`, `failure` or an HTTP status.
    pub fn parse(text: &[u8]) -> Option<Self> {
        let text = str::from_utf8(text).ok()?.trim();
        let status = || text.parse().ok().filter(|status| (100..=599).contains(status)).map(u16::into);
        [Self::SUCCESS, Self::FAILURE].into_iter().find(|outcome| outcome.has_name(text.as_bytes())).or_else(status)
    }

    /// Parses what became of a one-time code: `verified` or `undelivered`.
    pub fn parse_for_code(text: &[u8]) -> Option<Self> {
        [Self::CODE_VERIFIED, Self::CODE_UNDELIVERED].into_iter().find(|outcome| outcome.has_name(text.trim_ascii()))
    }

    /// Parses any outcome that an application may state, of a request or of a one-time code.
    pub fn parse_any(text: &[u8]) -> Option<Self> {
        Self::parse(text).or(Self::parse_for_code(text))
    }

    fn has_name(self, text: &[u8]) -> bool {
        self.name.is_some_and(|name| name.as_bytes().eq_ignore_ascii_case(text))
    }
}

impl From<u16> for Outcome {
    fn from(status: u16) -> Self {
        Self { status, name: None }
    }
}

#[derive(Debug, Default)]
pub struct OutcomeSet {
    pub statuses: Vec<RangeInclusive<u16>>,
    pub names: Vec<&'static str>,
}

impl OutcomeSet {
    pub fn is_empty(&self) -> bool {
        self.statuses.is_empty() && self.names.is_empty()
    }

    pub fn contains(&self, outcome: Outcome) -> bool {
        self.statuses.iter().any(|range| range.contains(&outcome.status))
            || outcome.name.is_some_and(|name| self.names.contains(&name))
    }
}
