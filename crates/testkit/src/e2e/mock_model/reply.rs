//! Describes what a reply says, apart from how it is written to the connection.

use super::json::{Object, merge, object, to_text};

/// Every timestamp has this value, so that replies do not depend on the clock.
pub const CREATED_AT: u64 = 1_700_000_000;

pub enum Reply {
    Whole { status: u16, body: Object },
    Stream(EventStream),
}

impl Reply {
    pub fn ok(body: Object) -> Self {
        Self::Whole { status: 200, body }
    }
}

/// Holds server-sent events, whose lines end in LF.
pub struct EventStream {
    pub opening: Vec<String>,
    /// There is one event for each visible token.
    pub tokens: Vec<String>,
    pub closing: Vec<String>,
}

pub fn unnamed_event(data: &Object) -> String {
    format!("data: {}\n\n", to_text(data))
}

/// Returns an event whose data repeats its name in a leading `type` field.
pub fn named_event(name: &str, fields: Object) -> String {
    format!("event: {name}\n{}", unnamed_event(&merge(object! { "type": name }, fields)))
}
