//! Works out the tokens that a model call has used, from as much of its response as has passed.

use super::{
    Api, PerTokenKind, TokenKind,
    event_stream::{EventPart, EventSplitter},
    json_scanner::JsonScanner,
    observed_response::ObservedResponse,
};

/// Describes a request that uses a language model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent of each other")]
pub struct ModelCall {
    pub api: Api,
    /// The reservation is the prompt's estimate, and the most that the request can generate.
    pub reserved: PerTokenKind,
    /// This is false if the reserved output is only the policy's default, which the model may exceed.
    pub names_maximum: bool,
    pub is_stream: bool,
    /// This is true for a stream that would have no usage, because the client did not ask for it.
    pub omits_usage: bool,
    /// This is true if the call may use tokens that neither the request nor the output shows, such as reasoning.
    pub has_hidden_tokens: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ResponseFormat {
    Whole,
    EventStream,
}

pub struct ResponseMeter {
    call: ModelCall,
    format: ResponseFormat,
    events: EventSplitter,
    json: JsonScanner,
    observed: ObservedResponse,
}

impl ResponseMeter {
    /// Creates a meter that expects the format that the call asked for.
    pub fn new(call: ModelCall) -> Self {
        Self {
            call,
            format: if call.is_stream { ResponseFormat::EventStream } else { ResponseFormat::Whole },
            events: EventSplitter::default(),
            json: JsonScanner::default(),
            observed: ObservedResponse::default(),
        }
    }

    /// Takes the format from the response's `Content-Type` if that names one, and returns the format.
    pub fn read_content_type(&mut self, content_type: &[u8]) -> ResponseFormat {
        let media_type = content_type.split(|&byte| byte == b';').next().unwrap_or_default().trim_ascii();
        if media_type.eq_ignore_ascii_case(b"text/event-stream") {
            self.format = ResponseFormat::EventStream;
        } else if media_type.eq_ignore_ascii_case(b"application/json") {
            self.format = ResponseFormat::Whole;
        }
        self.format
    }

    /// Reads the next bytes of the body, after any decompression.
    pub fn read(&mut self, mut bytes: &[u8]) {
        let Self { events, json, observed, .. } = self;
        if self.format == ResponseFormat::Whole {
            return json.scan(bytes, |path, piece| observed.observe(path, &piece));
        }
        while let Some((part, bytes)) = events.next_part(&mut bytes) {
            match part {
                EventPart::Data => json.scan(bytes, |path, piece| observed.observe(path, &piece)),
                EventPart::End => {
                    json.reset();
                    observed.end_event();
                }
                EventPart::Other | EventPart::AfterEnd => {}
            }
        }
    }

    /// Notes that the rest of the response will not be seen.
    pub fn skip_rest(&mut self) {
        self.observed.has_hidden_output = true;
    }

    pub fn end_body(&mut self) {
        self.observed.has_ended = true;
    }

    /// Returns whether the body has ended, or a stream has had its last event.
    pub fn has_ended(&self) -> bool {
        self.observed.has_ended
    }

    /// Returns the tokens to charge if the response goes no further.
    pub fn used_tokens(&self) -> PerTokenKind {
        let Self { call, observed, .. } = self;
        let (reported, seen_output) = (observed.reported(), observed.estimated_output());
        let reserved_output = call.reserved[TokenKind::Output];
        // A little more than the maximum is the estimate's error. Much more shows that the server has ignored it.
        let is_maximum_obeyed = call.names_maximum && seen_output / 2 <= reserved_output;
        let estimated_output = if is_maximum_obeyed { seen_output.min(reserved_output) } else { seen_output };
        let (estimated_prompt, output) = if observed.has_reported_output() {
            (0, 0)
        } else if observed.has_error && seen_output == 0 && !observed.has_hidden_output {
            return PerTokenKind::default();
        } else if self.shows_all_tokens() {
            (0, estimated_output)
        } else {
            (call.reserved.prompt_total(), estimated_output.max(reserved_output))
        };
        let has_prompt = reported.prompt_total() > estimated_prompt;
        let mut used = if has_prompt { reported } else { call.reserved };
        used[TokenKind::Output] = output.max(reported[TokenKind::Output]);
        used
    }

    fn shows_all_tokens(&self) -> bool {
        let Self { call, observed, .. } = self;
        let is_readable = match self.format {
            ResponseFormat::EventStream => call.api != Api::Other,
            ResponseFormat::Whole => observed.has_ended && observed.estimated_output() > 0,
        };
        is_readable && !call.has_hidden_tokens && !observed.has_hidden_output
    }
}
