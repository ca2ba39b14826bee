//! Splits a stream of server-sent events, which may be cut anywhere, without keeping any of it.

const DATA_FIELD: &[u8] = b"data:";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum EventPart {
    /// These bytes belong to the value of a `data` line.
    Data,
    /// These are field names, other fields' values, comments or line ends.
    Other,
    /// This is the empty line that ends an event.
    End,
    /// This line feed follows an empty line that a carriage return has already ended.
    AfterEnd,
}

#[derive(Default)]
pub struct EventSplitter {
    line: Line,
    /// If the last byte was a carriage return, a line feed would be this part.
    after_carriage_return: Option<EventPart>,
}

#[derive(Clone, Copy)]
enum Line {
    /// The line so far is this many bytes of [`DATA_FIELD`].
    FieldName(usize),
    Value(EventPart),
}

impl Default for Line {
    fn default() -> Self {
        Self::FieldName(0)
    }
}

impl EventSplitter {
    /// Takes the next part off `bytes`. Each byte of the stream is in exactly one part.
    pub fn next_part<'b>(&mut self, bytes: &mut &'b [u8]) -> Option<(EventPart, &'b [u8])> {
        let first = *bytes.first()?;
        let (part, length) = match (first, self.after_carriage_return.take(), self.line) {
            (b'\n', Some(part), _) => (part, 1),
            (b'\r' | b'\n', _, line) => {
                let is_empty = matches!(line, Line::FieldName(0));
                let line_feed = if is_empty { EventPart::AfterEnd } else { EventPart::Other };
                (self.line, self.after_carriage_return) = (Line::default(), (first == b'\r').then_some(line_feed));
                (if is_empty { EventPart::End } else { EventPart::Other }, 1)
            }
            (.., Line::Value(part)) => (part, memchr::memchr2(b'\r', b'\n', bytes).unwrap_or(bytes.len())),
            (.., Line::FieldName(matched)) => {
                self.line = match DATA_FIELD[matched..] {
                    [last] if last == first => Line::Value(EventPart::Data),
                    [next, ..] if next == first => Line::FieldName(matched + 1),
                    _ => Line::Value(EventPart::Other),
                };
                (EventPart::Other, 1)
            }
        };
        Some((part, bytes.split_off(..length)?))
    }
}
