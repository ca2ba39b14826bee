//! Asks for a stream's usage on behalf of a client that did not, and keeps that usage from the client.

use std::ops::Range;

use serde_json::value::RawValue;

use super::{
    event_stream::{EventPart, EventSplitter},
    json_values::{for_each_item, for_each_member, member},
};

/// A longer event is passed on unchanged, so that no stream can take much memory.
const MAX_HELD_EVENT_BYTES: usize = 256 << 10;
const INCLUDE_USAGE: &str = r#""include_usage":true"#;

/// Returns the request with `stream_options.include_usage` set, and all else as it was.
pub fn request_with_stream_usage(body: &[u8]) -> Option<Vec<u8>> {
    let body = str::from_utf8(body).ok()?.trim_start_matches('\u{feff}');
    let end_of = |object: &str| span_within(body, object.trim_end()).end - 1;
    let (span, replacement) = match member(body, "stream_options").map(RawValue::get) {
        None => (end_of(body)..end_of(body), format!(r#","stream_options":{{{INCLUDE_USAGE}}}"#)),
        Some(options) => match member(options, "include_usage") {
            Some(flag) => (span_within(body, flag.get()), "true".into()),
            None if has_members(options) => (end_of(options)..end_of(options), format!(",{INCLUDE_USAGE}")),
            None => (span_within(body, options), format!("{{{INCLUDE_USAGE}}}")),
        },
    };
    Some([body.get(..span.start)?, &replacement, body.get(span.end..)?].concat().into_bytes())
}

/// Removes what `include_usage` adds to a stream: the last chunk, and the `usage` of the others.
#[derive(Default)]
pub struct UsageFilter {
    events: EventSplitter,
    held_event: Vec<u8>,
    /// This is the held event with spaces in place of all but its data, so that positions in both agree.
    held_data: Vec<u8>,
    is_passing_long_event: bool,
    has_dropped_latest_event: bool,
}

impl UsageFilter {
    /// Appends each event that `bytes` completes to `output`, and holds the start of any other.
    pub fn filter(&mut self, mut bytes: &[u8], output: &mut Vec<u8>) {
        while let Some((part, bytes)) = self.events.next_part(&mut bytes) {
            if part == EventPart::AfterEnd && self.has_dropped_latest_event {
                continue;
            }
            if self.held_event.len() + bytes.len() > MAX_HELD_EVENT_BYTES {
                output.append(&mut self.held_event);
                (self.held_data, self.is_passing_long_event) = (Vec::new(), true);
            }
            if self.is_passing_long_event || part == EventPart::AfterEnd {
                output.extend_from_slice(bytes);
            } else {
                self.held_event.extend_from_slice(bytes);
                self.held_data.extend(bytes.iter().map(|&byte| if part == EventPart::Data { byte } else { b' ' }));
            }
            if part == EventPart::End {
                self.release_event(output);
            }
        }
    }

    /// Appends the held event to `output` without its usage. Call this at the end of the body too.
    pub fn release_event(&mut self, output: &mut Vec<u8>) {
        let usage = str::from_utf8(&self.held_data).ok().and_then(find_usage);
        self.has_dropped_latest_event = matches!(usage, Some(UsageInChunk::Alone));
        match usage {
            Some(UsageInChunk::Alone) => self.held_event.clear(),
            Some(UsageInChunk::Member(span)) => drop(self.held_event.drain(span)),
            None => {}
        }
        output.append(&mut self.held_event);
        self.held_data.clear();
        self.is_passing_long_event = false;
    }

    pub fn holds_bytes(&self) -> bool {
        !self.held_event.is_empty()
    }
}

enum UsageInChunk {
    /// The chunk has no choices, and exists only for its usage.
    Alone,
    /// This span holds the member and one comma beside it.
    Member(Range<usize>),
}

fn find_usage(chunk: &str) -> Option<UsageInChunk> {
    let (mut previous_end, mut usage, mut has_content) = (None, None, false);
    for_each_member(chunk, |key, value| {
        let end = span_within(chunk, value.get()).end;
        match key {
            b"usage" => usage = Some((previous_end, end, value.get() == "null")),
            b"choices" => for_each_item(value.get(), |_| has_content = true).unwrap_or_default(),
            b"error" => has_content = true,
            _ => {}
        }
        previous_end = Some(end);
    })?;
    Some(match usage? {
        (.., false) if !has_content => UsageInChunk::Alone,
        (Some(start), end, _) => UsageInChunk::Member(start..end),
        (None, end, _) => UsageInChunk::Member(chunk.find('{')? + 1..end + chunk[end..].find(',')? + 1),
    })
}

fn has_members(json: &str) -> bool {
    let mut has_members = false;
    for_each_member(json, |_, _| has_members = true);
    has_members
}

/// Returns where `part`, which must be a slice of `whole`, lies in it.
fn span_within(whole: &str, part: &str) -> Range<usize> {
    let start = part.as_ptr().addr() - whole.as_ptr().addr();
    start..start + part.len()
}
