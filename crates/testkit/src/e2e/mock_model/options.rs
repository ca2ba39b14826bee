//! Carries a test's choice of reply to the server, in `x-mock-*` request headers.

use std::{collections::BTreeMap, fmt::Display, str::FromStr, time::Duration};

use serde_json::Value;

use super::encoder::Compression;
use crate::e2e::http::{self, HttpMessage, RequestBuilder};

const DEFAULT_INPUT_TOKENS: usize = 10;
const DEFAULT_OUTPUT_TOKENS: usize = 5;

/// Builds the headers that choose a reply. By default the reply succeeds, with 10 input and 5 output tokens.
///
/// In a stream, "after 0 tokens" is after all events that precede the text, including those of the reasoning. A reply
/// that is not streamed pauses or is cut after half of its body, whatever the number of tokens.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ReplyOptions {
    headers: BTreeMap<&'static str, String>,
}

impl ReplyOptions {
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the size of the whole prompt, which includes the tokens that are read from or written to the cache.
    pub fn input_tokens(self, count: usize) -> Self {
        self.set("x-mock-input-tokens", count)
    }

    pub fn cached_tokens(self, count: usize) -> Self {
        self.set("x-mock-cached-tokens", count)
    }

    pub fn cache_write_tokens(self, count: usize) -> Self {
        self.set("x-mock-cache-write-tokens", count)
    }

    /// Sets the number of visible tokens. The request's own maximum does not reduce it.
    pub fn output_tokens(self, count: usize) -> Self {
        self.set("x-mock-output-tokens", count)
    }

    /// Adds hidden tokens, which the usage counts as output on top of the visible ones.
    pub fn reasoning_tokens(self, count: usize) -> Self {
        self.set("x-mock-reasoning-tokens", count)
    }

    pub fn omit_usage(self) -> Self {
        self.set("x-mock-omit-usage", true)
    }

    /// Answers with this status and the API's error body.
    pub fn error_status(self, status: u16) -> Self {
        self.set("x-mock-error-status", status)
    }

    /// Ends a stream with the API's error event. It has no effect on a reply that is not streamed.
    pub fn error_after(self, tokens: usize) -> Self {
        self.set("x-mock-error-after", tokens)
    }

    /// Closes the connection without ending the body. A pause at the same place comes first.
    pub fn cut_after(self, tokens: usize) -> Self {
        self.set("x-mock-cut-after", tokens)
    }

    pub fn pause_before_headers(self) -> Self {
        self.set("x-mock-pause-before-headers", true)
    }

    pub fn pause_after(self, tokens: usize) -> Self {
        self.set("x-mock-pause-after", tokens)
    }

    /// Compresses the body whatever `Accept-Encoding` says. A stream is flushed after each event.
    pub fn compress(self, compression: Compression) -> Self {
        self.set("x-mock-compression", compression.name())
    }

    /// Ends the lines of a stream with CRLF.
    pub fn crlf(self) -> Self {
        self.set("x-mock-crlf", true)
    }

    /// Splits the bytes, after any compression, into HTTP chunks of at most this size that are written one by one.
    pub fn chunk_bytes(self, size: usize) -> Self {
        self.set("x-mock-chunk-bytes", size)
    }

    /// Waits this long between the events of two tokens.
    pub fn interval(self, interval: Duration) -> Self {
        self.set("x-mock-interval-us", interval.as_micros())
    }

    /// Makes the server note the time just before it writes each token's event.
    pub fn record_write_times(self) -> Self {
        self.set("x-mock-record-write-times", true)
    }

    fn set(mut self, name: &'static str, value: impl Display) -> Self {
        self.headers.insert(name, value.to_string());
        self
    }

    pub fn headers(&self) -> impl Iterator<Item = (&str, &str)> {
        self.headers.iter().map(|(name, value)| (*name, value.as_str()))
    }

    pub fn apply(&self, request: RequestBuilder) -> RequestBuilder {
        self.headers().fold(request, |request, (name, value)| request.header(name, value))
    }

    /// Builds a JSON POST that asks for this reply.
    pub fn post(&self, port: u16, path: &str, body: &Value) -> RequestBuilder {
        self.apply(http::post(port, path, body.to_string()).header("content-type", "application/json"))
    }
}

/// Holds the options as the server reads them. [`ReplyOptions`] describes each one.
#[derive(Default)]
pub struct ParsedOptions {
    pub tokens: TokenCounts,
    pub omit_usage: bool,
    pub error_status: Option<u16>,
    pub error_after: Option<usize>,
    pub delivery: Delivery,
}

#[derive(Default)]
pub struct TokenCounts {
    pub input: usize,
    pub cached: usize,
    pub cache_write: usize,
    pub visible: usize,
    pub reasoning: usize,
}

impl TokenCounts {
    pub fn output(&self) -> usize {
        self.visible + self.reasoning
    }
}

/// These options decide how the reply is written, and are the same for every API.
#[derive(Default)]
pub struct Delivery {
    pub cut_after: Option<usize>,
    pub pause_before_headers: bool,
    pub pause_after: Option<usize>,
    pub compression: Option<Compression>,
    pub crlf: bool,
    pub chunk_bytes: Option<usize>,
    pub interval: Duration,
    pub record_write_times: bool,
}

impl ParsedOptions {
    /// Panics on impossible options, because a test could mistake an error response for the reply that it asked for.
    pub fn from_request(request: &HttpMessage) -> Self {
        let flag = |name| parse_header(request, name).unwrap_or(false);
        let count = |name| parse_header::<usize>(request, name);
        let tokens = TokenCounts {
            input: count("x-mock-input-tokens").unwrap_or(DEFAULT_INPUT_TOKENS),
            cached: count("x-mock-cached-tokens").unwrap_or(0),
            cache_write: count("x-mock-cache-write-tokens").unwrap_or(0),
            visible: count("x-mock-output-tokens").unwrap_or(DEFAULT_OUTPUT_TOKENS),
            reasoning: count("x-mock-reasoning-tokens").unwrap_or(0),
        };
        assert!(tokens.cached + tokens.cache_write <= tokens.input, "the input tokens must include those of the cache");
        let position = |name| count(name).inspect(|&at| assert!(at <= tokens.visible, "{name} is beyond the output"));
        Self {
            omit_usage: flag("x-mock-omit-usage"),
            error_status: parse_header(request, "x-mock-error-status"),
            error_after: position("x-mock-error-after"),
            delivery: Delivery {
                cut_after: position("x-mock-cut-after"),
                pause_before_headers: flag("x-mock-pause-before-headers"),
                pause_after: position("x-mock-pause-after"),
                compression: parse_header(request, "x-mock-compression"),
                crlf: flag("x-mock-crlf"),
                chunk_bytes: count("x-mock-chunk-bytes"),
                interval: Duration::from_micros(parse_header(request, "x-mock-interval-us").unwrap_or(0)),
                record_write_times: flag("x-mock-record-write-times"),
            },
            tokens,
        }
    }

    /// Returns how many tokens a stream has before its end or its error event.
    pub fn streamed_tokens(&self) -> usize {
        self.error_after.unwrap_or(self.tokens.visible)
    }
}

fn parse_header<T: FromStr>(request: &HttpMessage, name: &str) -> Option<T> {
    request.header(name).map(|value| value.parse().unwrap_or_else(|_| panic!("`{value}` is not valid for {name}")))
}
