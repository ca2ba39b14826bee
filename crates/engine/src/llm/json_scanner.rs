//! Reads JSON that arrives in pieces, in bounded memory.
//!
//! The usual incremental parsers collect each string, and one string can be a whole completion or image. This scanner
//! passes a string on as it arrives. It does not validate: malformed JSON only gives values that nobody looks for.

/// Keys, literals and the start of each string are cut at this length.
const MAX_WORD_BYTES: usize = 48;
/// Whatever is nested deeper is skipped.
const MAX_DEPTH: usize = 16;

pub enum JsonPiece<'p> {
    /// This is the next part of a string, with its escapes decoded.
    Text(&'p [u8]),
    /// A string has ended, and this was its start.
    String(&'p [u8]),
    /// This is a number, or a word such as `null`.
    Literal(&'p [u8]),
    ObjectStart,
}

#[derive(Default)]
pub struct JsonScanner {
    state: State,
    /// The keys that lead to the present value each follow a `/`. Arrays add nothing.
    path: Vec<u8>,
    containers: Vec<Container>,
    skipped_depth: usize,
    expects_key: bool,
    word: Vec<u8>,
}

#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    Structure,
    String,
    Escape,
    UnicodeEscape {
        digits: u8,
        code: u32,
    },
}

struct Container {
    is_object: bool,
    path_length: usize,
}

impl JsonScanner {
    /// Passes each piece of a value to `visit`, with its path.
    pub fn scan(&mut self, mut bytes: &[u8], mut visit: impl FnMut(&[u8], JsonPiece<'_>)) {
        loop {
            if matches!(self.state, State::String) {
                let text;
                (text, bytes) = bytes.split_at(memchr::memchr2(b'"', b'\\', bytes).unwrap_or(bytes.len()));
                self.read_text(text, &mut visit);
            }
            let Some(&byte) = bytes.split_off_first() else { return };
            self.state = match self.state {
                State::Structure => self.read_structure(byte, &mut visit),
                State::String if byte == b'\\' => State::Escape,
                State::String => self.end_string(&mut visit),
                State::Escape if byte == b'u' => State::UnicodeEscape { digits: 0, code: 0 },
                State::Escape => self.read_character(unescape(byte), &mut visit),
                State::UnicodeEscape { digits, code } => match (digits, code << 4 | hex_digit(byte)) {
                    (..3, code) => State::UnicodeEscape { digits: digits + 1, code },
                    (_, code) => self.read_character(char::from_u32(code).unwrap_or('\u{fffd}'), &mut visit),
                },
            };
        }
    }

    /// Prepares for another document, and keeps the buffers.
    pub fn reset(&mut self) {
        (self.state, self.skipped_depth, self.expects_key) = (State::Structure, 0, false);
        self.path.clear();
        self.containers.clear();
        self.word.clear();
    }

    fn read_structure(&mut self, byte: u8, visit: &mut impl FnMut(&[u8], JsonPiece<'_>)) -> State {
        if !matches!(byte, b'"' | b'{' | b'[' | b'}' | b']' | b',' | b':' | ..=b' ') {
            self.extend_word(&[byte]);
            return State::Structure;
        }
        if !self.word.is_empty() {
            self.emit(JsonPiece::Literal(&self.word), visit);
            self.word.clear();
        }
        match byte {
            b'"' => return State::String,
            b'{' | b'[' if self.containers.len() == MAX_DEPTH => self.skipped_depth += 1,
            b'}' | b']' if self.skipped_depth > 0 => self.skipped_depth -= 1,
            b'{' | b'[' => {
                let is_object = byte == b'{';
                if is_object {
                    self.emit(JsonPiece::ObjectStart, visit);
                }
                self.containers.push(Container { is_object, path_length: self.path.len() });
                self.expects_key = is_object;
            }
            b'}' | b']' => {
                self.path.truncate(self.containers.pop().map_or(0, |container| container.path_length));
                self.expects_key = false;
            }
            b',' if self.skipped_depth == 0 => {
                self.expects_key = self.containers.last().is_some_and(|container| container.is_object);
            }
            _ => {}
        }
        State::Structure
    }

    fn read_character(&mut self, character: char, visit: &mut impl FnMut(&[u8], JsonPiece<'_>)) -> State {
        self.read_text(character.encode_utf8(&mut [0; 4]).as_bytes(), visit);
        State::String
    }

    fn read_text(&mut self, text: &[u8], visit: &mut impl FnMut(&[u8], JsonPiece<'_>)) {
        self.extend_word(text);
        if !self.expects_key && !text.is_empty() {
            self.emit(JsonPiece::Text(text), visit);
        }
    }

    fn end_string(&mut self, visit: &mut impl FnMut(&[u8], JsonPiece<'_>)) -> State {
        if std::mem::take(&mut self.expects_key) {
            self.path.truncate(self.containers.last().map_or(0, |container| container.path_length));
            self.path.push(b'/');
            self.path.extend_from_slice(&self.word);
        } else {
            self.emit(JsonPiece::String(&self.word), visit);
        }
        self.word.clear();
        State::Structure
    }

    fn extend_word(&mut self, bytes: &[u8]) {
        self.word.extend(bytes.iter().take(MAX_WORD_BYTES - self.word.len()));
    }

    fn emit(&self, piece: JsonPiece<'_>, visit: &mut impl FnMut(&[u8], JsonPiece<'_>)) {
        if self.skipped_depth == 0 {
            visit(&self.path, piece);
        }
    }
}

fn unescape(letter: u8) -> char {
    match letter {
        b'n' => '\n',
        b'r' => '\r',
        b't' => '\t',
        _ => letter.into(),
    }
}

fn hex_digit(byte: u8) -> u32 {
    char::from(byte).to_digit(16).unwrap_or(0)
}
